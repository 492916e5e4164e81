"""locos export"""

import json
from pathlib import Path
from typing import Annotated

import typer

from locos._cli import options as o
from locos._settings import ExportSettings, Options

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
    from locos._api.export import Checkpoint, run_export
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
