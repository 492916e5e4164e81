"""locos export"""

import json
from pathlib import Path
from typing import Annotated

import typer

_SHOWN = 10


def export(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A folder made by `locos detect`.")],
    format: Annotated[
        str,
        typer.Option(
            help="csv, retrieval-head, headkv, duoattention, kvpress, qrhead, compresskv, core "
            "or locos-json."
        ),
    ],
    output: Annotated[
        Path,
        typer.Option("--output", "-o", help="A file; a folder for duoattention and kvpress."),
    ],
    detector: Annotated[
        str | None, typer.Option(help="Whose scores to export.", show_default="locos")
    ] = None,
    k: Annotated[
        int | None,
        typer.Option(help="Select the best K heads: KV heads for duoattention and kvpress."),
    ] = None,
    fraction: Annotated[
        float | None, typer.Option(help="Select this share of the heads, from 0 to 1.")
    ] = None,
    significant: Annotated[
        bool, typer.Option("--significant", help="Select heads whose interval lies above 0.")
    ] = False,
    reducer: Annotated[
        str | None,
        typer.Option(help="A KV head's score from its query heads: max, mean.", show_default="max"),
    ] = None,
    sink: Annotated[
        int | None,
        typer.Option(
            help="First tokens a streaming head keeps.", show_default="as in compress, or 128"
        ),
    ] = None,
    recent: Annotated[
        int | None,
        typer.Option(
            help="Last tokens a streaming head keeps.", show_default="as in compress, or 256"
        ),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
) -> None:
    """Write a run's heads in the format that another tool reads."""
    from locos._export.writing import export_heads
    from locos._run.folder import Run

    result = export_heads(
        Run.open(run),
        format,
        detector,
        output,
        k=k,
        fraction=fraction,
        significant=significant,
        reducer=reducer,
        sink=sink,
        recent=recent,
    )
    names = [str(head) for head in result.selected]
    if as_json:
        print(json.dumps({**vars(result), "path": str(result.path), "selected": names}))
        return
    unit = f"KV heads (the {result.reducer} of their query heads)" if result.reducer else "heads"
    best = ", ".join(names[:_SHOWN]) + (", ..." if len(names) > _SHOWN else "")
    print(f"Wrote {typer.format_filename(result.path)} as {result.format}.")
    print(f"{len(names)} of {result.total} {unit} by {result.detector}: {best}")
    print(result.advice)
