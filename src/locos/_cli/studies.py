"""locos detect, ablate and study"""

import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from locos._cli import common
from locos._cli import options as o
from locos._errors import InputError

if TYPE_CHECKING:
    from locos._experiments.head_sets import HeadPlan
    from locos._experiments.lab import Lab
    from locos._experiments.material import Material
    from locos._heads import Shape
    from locos._model.loading import Source
    from locos._probes.probe import Probe
    from locos._settings import AblateSettings, DetectSettings


def detect(
    model: o.Model,
    output: o.RunOut,
    probes: o.Probes = None,
    detectors: o.Detectors = None,
    trials: o.Trials = None,
    lengths: o.Lengths = None,
    holdout: o.Holdout = None,
    forced: o.Forced = False,
    seed: o.Seed = None,
    filler: o.Filler = None,
    kinds: o.Kinds = None,
    level: o.Level = None,
    lens: o.Lens = None,
    thinking: o.Thinking = False,
    max_new_tokens: o.MaxNewTokens = None,
    revision: o.Revision = None,
    device: o.Device = None,
    dtype: o.Dtype = None,
    trust_remote_code: o.Trust = False,
    dry_run: o.DryRun = False,
    as_json: o.Json = False,
) -> None:
    """Score every attention head of a model."""
    settings = _detect_settings(locals(), {})
    source = common.source(model, revision, device, dtype, trust_remote_code)
    if dry_run:
        _print_plan(source, settings, None, {}, as_json)
        return

    from locos._experiments.job import detected
    from locos._progress import visible
    from locos._report.terminal import detection_summary

    with detected(source, output, settings, common.command_line(output), visible) as job:
        common.refresh_report(job.run)
    common.show(job.run, detection_summary, as_json)


def ablate(
    run: o.RunIn,
    heads: o.Heads = None,
    k: o.K = None,
    tasks: o.Tasks = None,
    mode: o.Mode = None,
    scope: o.Scope = None,
    trials: o.HeldOutTrials = None,
    draws: o.Draws = None,
    raw_query: o.RawQuery = False,
    model: o.MovedModel = None,
    device: o.Device = None,
    trust_remote_code: o.Trust = False,
    as_json: o.Json = False,
) -> None:
    """Ablate a run's heads on held-out probes, beside controls."""
    settings = _ablate_settings(locals(), {})
    from locos._run.folder import Run

    stored = Run.open(run)
    stored.require_scores()
    files = _task_files(settings)
    plan = _head_plan(settings, stored.manifest.model.shape, stored.detection.detectors)

    from locos._experiments import ablation
    from locos._experiments.job import reopened
    from locos._progress import visible
    from locos._report.terminal import ablation_summary

    changes = common.changes(model, device, trust_remote_code)
    with reopened(run, changes, common.command_line(run), visible) as job:
        ablation.ablate(job, settings, plan, files)
        common.refresh_report(job.run)
    common.show(job.run, ablation_summary, as_json)


def study(
    model: o.Model,
    output: o.RunOut,
    preset: Annotated[
        str,
        typer.Option(help="quick (minutes on a laptop) or standard. Other options override it."),
    ] = "quick",
    probes: o.Probes = None,
    detectors: o.Detectors = None,
    trials: o.Trials = None,
    lengths: o.Lengths = None,
    holdout: o.Holdout = None,
    forced: o.Forced = False,
    seed: o.Seed = None,
    filler: o.Filler = None,
    kinds: o.Kinds = None,
    level: o.Level = None,
    lens: o.Lens = None,
    heads: o.Heads = None,
    k: o.K = None,
    tasks: o.Tasks = None,
    mode: o.Mode = None,
    scope: o.Scope = None,
    ablation_trials: o.HeldOutTrials = None,
    draws: o.Draws = None,
    raw_query: o.RawQuery = False,
    thinking: o.Thinking = False,
    max_new_tokens: o.MaxNewTokens = None,
    revision: o.Revision = None,
    device: o.Device = None,
    dtype: o.Dtype = None,
    trust_remote_code: o.Trust = False,
    dry_run: o.DryRun = False,
    as_json: o.Json = False,
) -> None:
    """Detect, ablate and report, in one go."""
    given = dict(locals())
    from locos._settings import BUILTIN, PRESETS

    if preset not in PRESETS:
        raise InputError(f"There is no preset {preset!r}; choose {' or '.join(PRESETS)}.")
    settings = _detect_settings(given, PRESETS[preset].detect)
    own_rows = {} if settings.probes == BUILTIN else {"trials": None}
    sweep = _ablate_settings(given | {"trials": ablation_trials}, PRESETS[preset].ablate | own_rows)
    files = _task_files(sweep)
    source = common.source(model, revision, device, dtype, trust_remote_code)
    if dry_run:
        _print_plan(source, settings, sweep, files, as_json)
        return

    from locos._experiments import ablation
    from locos._experiments.job import detected
    from locos._progress import visible
    from locos._report.terminal import summary

    def precheck(lab: "Lab", material: "Material") -> None:
        ablation.require_feasible(lab, material, sweep, files)
        _head_plan(sweep, lab.engine.anatomy.shape, material.settings.detectors)

    with detected(source, output, settings, common.command_line(output), visible, precheck) as job:
        plan = _head_plan(sweep, job.run.manifest.model.shape, job.run.detection.detectors)
        ablation.ablate(job, sweep, plan, files)
        common.refresh_report(job.run, create=True)
    common.show(job.run, summary, as_json)


def _chosen(given: dict[str, Any], names: Iterable[str], preset: dict[str, Any]) -> dict[str, Any]:
    return preset | {name: given[name] for name in names if given.get(name) is not None}


def _detect_settings(given: dict[str, Any], preset: dict[str, Any]) -> "DetectSettings":
    from locos._settings import BUILTIN, DetectSettings

    if given["probes"] not in (None, BUILTIN):
        if given["lengths"] is not None:
            raise InputError("--lengths applies to built-in probes; yours are used as they are.")
        # A preset sizes the built-in probes. A user's rows are all used.
        preset = {}
    return DetectSettings.of(**_chosen(given, DetectSettings.model_fields, preset))


def _ablate_settings(given: dict[str, Any], preset: dict[str, Any]) -> "AblateSettings":
    from locos._settings import AblateSettings

    chosen = _chosen(given, AblateSettings.model_fields, preset)
    return AblateSettings.of(**chosen, isolate=not given["raw_query"])


def _task_files(settings: "AblateSettings") -> dict[str, list["Probe"]]:
    from locos._probes.files import read_probes
    from locos._run.records import LITERAL, PROBES

    names = [name for name in settings.tasks if name not in (PROBES, LITERAL)]
    if unknown := [name for name in names if not Path(name).exists()]:
        raise InputError(f"--tasks {unknown[0]} is not {PROBES}, {LITERAL} or a probe file.")
    return {name: read_probes(Path(name)) for name in names}


def _head_plan(settings: "AblateSettings", shape: "Shape", detectors: Sequence[str]) -> "HeadPlan":
    from locos._experiments.head_sets import HeadPlan
    from locos._run.records import CONTROLS, INTACT

    files = common.head_files(settings.heads, (*detectors, *CONTROLS, INTACT), shape)
    return HeadPlan.of(settings, shape, detectors, files)


def _print_plan(
    source: "Source",
    settings: "DetectSettings",
    sweep: "AblateSettings | None",
    files: dict[str, list["Probe"]],
    as_json: bool,
) -> None:
    from locos._experiments.planning import plan
    from locos._report.words import printable

    found = plan(source, settings, sweep, files)
    if as_json:
        print(json.dumps(asdict(found)))
        return
    width = max(len(stage.name) for stage in found.stages) + 1
    print(f"{'stage':<{width}}{'trials':>8}{'prompt tokens':>16}{'computed':>14}{'time':>10}")
    for stage in found.stages:
        sizes = f"{stage.trials:>8,}{stage.prompt_tokens:>16,}{stage.computed_tokens:>14,}"
        time = timedelta(seconds=round(stage.seconds))
        print(printable(f"{stage.name:<{width}}{sizes}{time!s:>10}"))
    total = timedelta(seconds=round(sum(stage.seconds for stage in found.stages)))
    weights, cache = found.weight_bytes / 2**30, found.cache_bytes / 2**30
    print(f"Memory: {weights:.2f} GiB of weights and {cache:.2f} GiB of KV cache.")
    print(f"Estimated time: {total}, downloads aside.")
