"""locos detect, ablate, study and compress"""

import json
from collections.abc import Callable
from dataclasses import asdict
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from locos._cli import common
from locos._cli import options as o
from locos._errors import InputError

if TYPE_CHECKING:
    from locos._api.commands import Done, Invocation
    from locos._experiments.plan import Plan


@o.flattened
def detect(
    model: o.Model,
    output: o.RunOut,
    preset: o.Preset = None,
    *,
    detection: o.DetectionOptions,
    answering: o.Answering,
    files: o.Files,
    loading: o.Loading,
    dry_run: o.DryRun = False,
    as_json: o.Json = False,
) -> None:
    """Score every attention head of a model."""
    from locos._api import commands
    from locos._report import terminal

    call = _invocation(output, {"name": model, **asdict(loading)}, dry_run)
    done = commands.study(call, preset, o.typed(detection, answering, files), None)
    _show(done, lambda done: terminal.detection_summary(done.run), as_json)


@o.flattened
def ablate(
    run: o.RunIn,
    *,
    ablation: o.AblationOptions,
    trials: o.HeldOutTrials = None,
    serve: o.Serve = None,
    answering: o.Answering,
    files: o.Files,
    loading: o.Reloading,
    dry_run: o.DryRun = False,
    as_json: o.Json = False,
) -> None:
    """Ablate a run's heads on held-out probes, beside controls."""
    from locos._api import commands
    from locos._report import terminal

    options = ablation.options(trials) | o.typed(answering, files)
    done = commands.ablate(_invocation(run, loading.changes(), dry_run), options, serve)
    _show(done, lambda done: terminal.ablation_summary(done.run, done.measured), as_json)


@o.flattened
def study(
    model: o.Model,
    output: o.RunOut,
    preset: o.Preset = "quick",
    *,
    detection: o.DetectionOptions,
    ablation: o.AblationOptions,
    ablation_trials: o.HeldOutTrials = None,
    answering: o.Answering,
    files: o.Files,
    loading: o.Loading,
    dry_run: o.DryRun = False,
    as_json: o.Json = False,
) -> None:
    """Detect, ablate and report, in one go."""
    from locos._api import commands
    from locos._report import terminal

    call = _invocation(output, {"name": model, **asdict(loading)}, dry_run)
    options = o.typed(detection, answering, files)
    done = commands.study(call, preset, options, ablation.options(ablation_trials))
    _show(done, lambda done: terminal.summary(done.run), as_json)


@o.flattened
def compress(
    target: Annotated[
        str, typer.Argument(metavar="MODEL|RUN", help="A model, with -o; or a run folder.")
    ],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="RUN", help="The run folder for MODEL.")
    ] = None,
    *,
    compression: o.CompressionOptions,
    files: o.Files,
    model: o.MovedModel = None,
    loading: o.Loading,
    dry_run: o.DryRun = False,
    as_json: o.Json = False,
) -> None:
    """Find the KV heads that need the whole context, and recommend a smaller cache."""
    from locos._run.folder import MANIFEST

    is_run = (Path(target) / MANIFEST).exists()
    if is_run and (output or loading.revision or loading.dtype):
        raise InputError(f"{target} is a run, so leave out -o, --revision and --dtype.")
    if not is_run and (model or not output):
        raise InputError(
            f"{target} is not a run folder. For a model, write `locos compress MODEL -o RUN`."
        )
    from locos._api import commands
    from locos._report import terminal

    name = model if is_run else target
    call = _invocation(output or Path(target), {"name": name, **asdict(loading)}, dry_run)
    done = commands.compress(call, o.typed(compression, files), names_model=not is_run)
    _show(done, lambda done: terminal.compression_summary(done.run), as_json)


def _invocation(run: Path, loading: dict[str, Any], dry_run: bool) -> "Invocation":
    from locos._api.commands import Invocation
    from locos._model.loading import quieten

    quieten()
    return Invocation(run, loading, common.command_line(run), dry_run)


def _show(result: "Done | Plan", summary: Callable[["Done"], str], as_json: bool) -> None:
    from locos._experiments.plan import Plan
    from locos._report import terminal

    if not common.leads():
        return
    if isinstance(result, Plan):
        print(json.dumps(asdict(result)) if as_json else _plan_text(result))
    else:
        print(json.dumps(terminal.as_json(result.run)) if as_json else summary(result))


def _plan_text(plan: "Plan") -> str:
    from locos._report.formatting import printable

    if not plan.stages:
        return "Nothing is left to compute: the run has all of it."
    width = max(len(stage.name) for stage in plan.stages) + 1

    def line(name: str, trials: str, runs: str, prompt: str, computed: str, time: object) -> str:
        sizes = f"{trials:>8}{runs:>6}{prompt:>16}{computed:>14}"
        return printable(f"{name:<{width}}{sizes}{time!s:>19}")

    lines = [line("stage", "trials", "runs", "prompt tokens", "computed", "time")]
    for stage in plan.stages:
        counts = stage.trials, stage.runs, stage.prompt_tokens, stage.computed_tokens
        trials, runs, prompt, computed = (f"{count:,}" for count in counts)
        time = timedelta(seconds=round(stage.seconds))
        lines.append(line(stage.name, trials, runs, prompt, computed, time))
    total = timedelta(seconds=round(sum(stage.seconds for stage in plan.stages)))
    weights, cache = plan.weight_bytes / 2**30, plan.cache_bytes / 2**30
    memory = f"Memory: {weights:.2f} GiB of weights and {cache:.2f} GiB of KV cache."
    return "\n".join([*lines, memory, f"Estimated time: {total}, downloads aside."])
