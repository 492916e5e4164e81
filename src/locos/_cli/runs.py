"""locos detect, ablate, study and compress"""

import json
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from locos._cli import options as o
from locos._errors import InputError
from locos._options import AblateSettings, CompressSettings, DetectSettings, Options
from locos._run.records import without_server

if TYPE_CHECKING:
    from locos._run.workspace import Plan, Workspace

RunOut = Annotated[
    Path,
    typer.Option(
        "--output", "-o", metavar="RUN", help="The run folder; an unfinished one resumes."
    ),
]
Preset = Annotated[
    str | None,
    typer.Option(
        help="quick (minutes), standard, paper or paper-short. Other options override it."
    ),
]
DryRun = Annotated[
    bool, typer.Option("--dry-run", help="Print trials, tokens, memory and time; run nothing.")
]
# In a study, --trials is detection's.
_STUDY_ABLATION = [
    replace(option, flag="--ablation-trials") if option.name == "trials" else option
    for option in AblateSettings.options(without="lengths,seed,serve")
]


@o.with_flags
def detect(
    model: o.Model,
    output: RunOut,
    options: Annotated[Options, DetectSettings.options()],
    loading: o.NamedModel,
    preset: Preset = None,
    dry_run: DryRun = False,
    as_json: o.Json = False,
) -> None:
    """Score every attention head of a model."""
    from locos._detect.job import read_request, run_detection
    from locos._report import terminal

    with _opened(output, loading, dry_run, model) as space:
        plan = run_detection(space, *read_request(space.found, options, preset))
        _show(space, plan, terminal.detection_summary, as_json)


@o.with_flags
def ablate(
    run: o.RunIn,
    options: Annotated[Options, AblateSettings.options(without="lengths,seed")],
    loading: o.RunModel,
    dry_run: DryRun = False,
    as_json: o.Json = False,
) -> None:
    """Ablate a run's heads on held-out probes, beside controls."""
    settings = AblateSettings.of(**options)
    from locos._ablate.job import run_ablation
    from locos._report import terminal

    with _opened(run, loading, dry_run) as space:
        result: Any = run_ablation(space, settings)
        _show(space, result, lambda run: terminal.ablation_summary(run, result), as_json)


@o.with_flags
def study(
    model: o.Model,
    output: RunOut,
    detection: Annotated[Options, DetectSettings.options()],
    ablation: Annotated[Options, _STUDY_ABLATION],
    loading: o.NamedModel,
    preset: Preset = "quick",
    dry_run: DryRun = False,
    as_json: o.Json = False,
) -> None:
    """Detect, ablate and report, in one go."""
    from locos._report import terminal
    from locos._study import run_study

    with _opened(output, loading, dry_run, model) as space:
        plan = run_study(space, preset, detection, ablation)
        _show(space, plan, terminal.summary, as_json, report=True)


@o.with_flags
def compress(
    target: Annotated[
        str, typer.Argument(metavar="MODEL|RUN", help="A model, with -o; or a run folder.")
    ],
    options: Annotated[Options, CompressSettings.options()],
    loading: o.AnyModel,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="RUN", help="The run folder for MODEL.")
    ] = None,
    dry_run: DryRun = False,
    as_json: o.Json = False,
) -> None:
    """Find the KV heads that need the whole context, and recommend a smaller cache."""
    from locos._run.folder import MANIFEST

    is_run = (Path(target) / MANIFEST).exists()
    if is_run and (output or "revision" in loading or "dtype" in loading):
        raise InputError(f"{target} is a run, so leave out -o, --revision and --dtype.")
    if not is_run and ("name" in loading or not output):
        raise InputError(
            f"{target} is not a run folder. For a model, write `locos compress MODEL -o RUN`."
        )
    settings, model = CompressSettings.of(**options), None if is_run else target
    from locos._cache.job import run_compression
    from locos._report import terminal

    with _opened(output or Path(target), loading, dry_run, model, needs_scores=False) as space:
        _show(space, run_compression(space, settings), terminal.compression_summary, as_json)


@contextmanager
def _opened(
    run: Path, loading: Options, dry_run: bool, model: str | None = None, needs_scores: bool = True
) -> Iterator["Workspace"]:
    """Without ``model``, the run must exist, and its own is used."""
    from locos._model.loading import quieten
    from locos._run.workspace import workspace

    quieten()
    loading = loading if model is None else {**loading, "name": model}
    with workspace(
        run, loading, read_only=dry_run, model_of_run=model is None, needs_scores=needs_scores
    ) as space:
        space.command = _command_line(run)
        yield space


def _command_line(run: Path) -> list[str]:
    """This command as a run records it: the folder is called RUN, since it may move."""
    words = without_server([word for word in sys.argv[1:] if word not in ("--json", "--debug")])
    for at, word in enumerate(words):
        if word in (f"--output={run}", f"-o{run}"):
            words[at : at + 1] = ["-o", "RUN"]
            break
        introduced = words[at - 1] in ("-o", "--output") or words[0] not in ("detect", "study")
        if at and introduced and Path(word) == run:
            words[at] = "RUN"
            break
    return ["locos", *words]


def _show(
    space: "Workspace", plan: Any, summary: Callable[..., str], as_json: bool, report: bool = False
) -> None:
    """Print a dry run's plan; or else bring the report up to date, and print the results."""
    from locos._report import terminal
    from locos._study import update_report

    if space.read_only:
        print(json.dumps(asdict(plan)) if as_json else _plan_text(plan))
    elif space.ranks.leads:
        update_report(space, create=report)
        print(json.dumps(terminal.as_json(space.run)) if as_json else summary(space.run))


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
