"""locos compress"""

from typing import Annotated

import typer

from locos._cli import common
from locos._cli import options as o
from locos._errors import InputError


def compress(
    run: o.RunIn,
    heads: Annotated[
        str | None,
        typer.Option(help="Detectors, random, or head files.", show_default="all, and random"),
    ] = None,
    budgets: Annotated[
        str | None,
        typer.Option(
            help="Shares of KV heads with a full cache.", show_default="0.25,0.5,0.75,0.9"
        ),
    ] = None,
    sink: Annotated[
        int | None, typer.Option(help="First tokens that the others keep.", show_default="128")
    ] = None,
    recent: Annotated[
        int | None, typer.Option(help="Last tokens that the others keep.", show_default="256")
    ] = None,
    length: Annotated[
        int | None, typer.Option(help="Tokens in a built-in prompt.", show_default="2048")
    ] = None,
    trials: Annotated[
        int | None, typer.Option(help="Held-out trials a task.", show_default="48")
    ] = None,
    hold: Annotated[
        float | None, typer.Option(help="The share of the accuracy to hold.", show_default="0.95")
    ] = None,
    model: o.MovedModel = None,
    device: o.Device = None,
    trust_remote_code: o.Trust = False,
    as_json: o.Json = False,
) -> None:
    """Measure accuracy against the KV cache kept, and recommend a budget."""
    from locos._run.folder import Run
    from locos._settings import CompressSettings

    settings = CompressSettings.of(
        heads=heads,
        budgets=budgets,
        sink=sink,
        recent=recent,
        length=length,
        trials=trials,
        hold=hold,
    )
    stored = Run.open(run)
    stored.require_scores()
    known = [*stored.detection.detectors, "random"]
    files = common.head_files(settings.heads, known, stored.manifest.model.shape)
    if unknown := [name for name in settings.heads or () if name not in (*known, *files)]:
        raise InputError(f"--heads {unknown[0]} is neither a file nor one of: {', '.join(known)}.")

    from locos._experiments import compression
    from locos._experiments.job import reopened
    from locos._progress import visible
    from locos._report.terminal import compression_summary

    changes = common.changes(model, device, trust_remote_code)
    with reopened(run, changes, common.command_line(run), visible) as job:
        compression.compress(job, settings, files)
        common.refresh_report(job.run)
    common.show(job.run, compression_summary, as_json)
