"""locos export"""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from locos._ablation import Ablation
from locos._cli import common
from locos._cli import options as o
from locos._cli.report import Overwrite
from locos._errors import InputError

_SHOWN = 10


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
    detector: Annotated[
        str | None,
        typer.Option(
            help="Whose scores to export.",
            show_default="locos; for KV heads, as compress recommends",
        ),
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
    mode: o.Mode = None,
    raw_query: o.RawQuery = False,
    model: o.MovedModel = None,
    device: o.Device = None,
    trust_remote_code: o.Trust = False,
    overwrite: Overwrite = False,
    as_json: o.Json = False,
) -> None:
    """Write a run's heads in the format that another tool reads."""
    from locos._export.writing import KV_FORMATS, export_heads
    from locos._run.claiming import require_replaceable
    from locos._run.folder import Run
    from locos._selection import select

    if format == "checkpoint":
        from locos._api.commands import export_checkpoint
        from locos._model.checkpoint import is_checkpoint

        if (reducer, sink, recent) != (None, None, None):
            raise InputError("--reducer, --sink and --recent do not apply to a checkpoint.")
        opened = Run.open(run)
        scores = opened.scores(detector or opened.main_detector)
        selection = select(scores, k, fraction, significant)
        if not selection.cut:
            raise InputError("Say which heads to ablate: --k, --fraction or --significant.")
        chosen: Any = mode or "query-mean"
        ablation = Ablation(tuple(selection.heads), chosen, isolate=not raw_query)
        require_replaceable(output, is_checkpoint, overwrite, [run, model], folder=True)
        loading = common.changes(model, device, trust_remote_code)
        biased = export_checkpoint(run, loading, ablation, output)
        _show_checkpoint(output, ablation.label, [*map(str, selection.heads)], biased, as_json)
        return
    if mode or raw_query or model or device or trust_remote_code:
        raise InputError(
            "--mode, --raw-query and the model's options apply to --format checkpoint only."
        )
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
        overwrite=overwrite,
    )
    names = [str(head) for head in result.selected]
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
