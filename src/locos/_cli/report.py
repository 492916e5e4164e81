"""locos report"""

import json
from pathlib import Path
from typing import Annotated

import typer

from locos._cli import options as o
from locos._options import ExportSettings, Options


def report(
    runs: Annotated[
        list[Path], typer.Argument(metavar="RUN...", help="Run folders. Several are compared.")
    ],
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            metavar="PAGE",
            help="The page to write.",
            show_default="RUN/report.html; for several, comparison.html in the first",
        ),
    ] = None,
    figures: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Also write each figure as PDF, SVG, PNG and CSV."),
    ] = None,
    overwrite: o.Overwrite = False,
    as_json: o.Json = False,
) -> None:
    """Write the results as one HTML page that needs no network."""
    from locos._report import terminal
    from locos._report.figures import write_figures
    from locos._report.formatting import count, printable
    from locos._report.page import write_report
    from locos._run.folder import Run
    from locos._run.outputs import is_page, require_replaceable

    opened = [Run.open(path) for path in runs]
    page = output or runs[0] / ("report.html" if len(runs) == 1 else "comparison.html")
    own = runs[0].resolve() / "report.html" if len(runs) == 1 else None
    require_replaceable(page, is_page, overwrite, runs, own=own)
    files = write_figures(opened, figures, overwrite, page) if figures else []
    write_report(opened, page)
    if as_json:
        results = {"runs": list(map(terminal.as_json, opened))}
        between = {"comparison": terminal.comparison_json(opened)} if len(runs) > 1 else {}
        written = {"page": str(page), "figures": list(map(str, files))}
        typer.echo(json.dumps({**written, **results, **between}))
        return
    for text in filter(None, [*map(terminal.summary, opened), terminal.comparison_summary(opened)]):
        typer.echo(text + "\n")
    typer.echo(printable(f"Report: {page}"))
    if figures:
        typer.echo(printable(f"Figures: {count(len(files), 'file')} in {figures}"))


_SHOWN = 10


@o.with_flags
def export(
    run: o.RunIn,
    format: Annotated[
        str,
        typer.Option(
            help="csv, retrieval-head, headkv, duoattention, kvpress, qrhead, compresskv, core, "
            "locos-json, or checkpoint: the model with the heads ablated in "
            "its weights."
        ),
    ],
    output: Annotated[
        Path,
        typer.Option(
            "--output", "-o", help="A file; a folder for duoattention, kvpress and checkpoint."
        ),
    ],
    options: Annotated[Options, ExportSettings.options()],
    loading: o.RunModel,
    overwrite: o.Overwrite = False,
    as_json: o.Json = False,
) -> None:
    """Write a run's heads in the format that another tool reads."""
    from locos._export.job import Checkpoint, run_export
    from locos._export.writing import KV_FORMATS

    result = run_export(run, format, output, ExportSettings.of(**options), loading, overwrite)
    names = [str(head) for head in result.selected]
    if isinstance(result, Checkpoint):
        _show_checkpoint(output, result.mode, names, result.added_biases, as_json)
        return
    if as_json:
        print(json.dumps({**vars(result), "path": str(result.path), "selected": names}))
        return
    unit = "KV heads" if result.format in KV_FORMATS else "heads"
    unit += f" (the {result.reducer} of their query heads)" if result.reducer else ""
    print(f"Wrote {typer.format_filename(result.path)} as {result.format}.")
    print(f"{len(names)} of {result.total} {unit} by {result.detector}: {_first(names)}")
    print(result.advice)


def _show_checkpoint(
    output: Path, mode: str, names: list[str], biased: bool, as_json: bool
) -> None:
    if as_json:
        result = {"format": "checkpoint", "path": str(output), "mode": mode}
        print(json.dumps(result | {"selected": names, "added_biases": biased}))
        return
    print(f"Wrote {typer.format_filename(output)} as a checkpoint.")
    print(f"{len(names)} heads are ablated by {mode}: {_first(names)}")
    if biased:
        print("A mean needs a bias, so attention_bias is now true in its config.")


def _first(names: list[str]) -> str:
    return ", ".join(names[:_SHOWN]) + (", ..." if len(names) > _SHOWN else "")
