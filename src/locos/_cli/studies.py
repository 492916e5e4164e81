"""locos detect, ablate and study"""

import warnings
from typing import TYPE_CHECKING, Any

from locos._cli import common
from locos._cli import options as o
from locos._cli.plans import print_plan
from locos._errors import InputError

if TYPE_CHECKING:
    from collections.abc import Iterable, Sequence

    from locos._experiments.head_sets import HeadPlan
    from locos._experiments.lab import Lab
    from locos._experiments.material import Material
    from locos._experiments.task_sources import Sweep
    from locos._heads import Shape
    from locos._presets import Preset
    from locos._settings import AblateSettings, DetectSettings

_SAMPLING = ("temperature", "top_p", "seeds")


def detect(
    model: o.Model,
    output: o.RunOut,
    preset: o.Preset = None,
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
    needles: o.Needles = None,
    depths: o.Depths = None,
    names: o.Names = None,
    ablation_lengths: o.AblationLengths = None,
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
    settings = _detect_settings(dict(locals()), _preset(preset))
    source = common.source(model, revision, device, dtype, trust_remote_code)
    if dry_run:
        print_plan(source, settings, [], as_json)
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
    temperature: o.Temperature = None,
    top_p: o.TopP = None,
    seeds: o.Seeds = None,
    thinking: o.Thinking = False,
    max_new_tokens: o.MaxNewTokens = None,
    model: o.MovedModel = None,
    device: o.Device = None,
    trust_remote_code: o.Trust = False,
    as_json: o.Json = False,
) -> None:
    """Ablate a run's heads on held-out probes, beside controls."""
    given = dict(locals())
    from locos._run.folder import Run
    from locos._settings import AblateSettings, DetectSettings

    settings = AblateSettings.of(**_ablate_options(given))
    stored = Run.open(run)
    stored.require_scores()
    plan = _head_plan(settings, stored.manifest.model.shape, stored.detection.detectors)

    from locos._experiments.task_sources import Sweep

    sweep = Sweep.read(settings, DetectSettings.of(**stored.manifest.settings))
    _warn_of_idle(given, [sweep], (*_SAMPLING, "thinking", "max_new_tokens"))

    from locos._experiments import ablation
    from locos._experiments.job import reopened
    from locos._progress import visible
    from locos._report.terminal import ablation_summary

    changes = common.changes(model, device, trust_remote_code)
    with reopened(run, changes, common.command_line(run), visible) as job:
        ablation.ablate(job, sweep, plan)
        common.refresh_report(job.run)
    common.show(job.run, ablation_summary, as_json)


def study(
    model: o.Model,
    output: o.RunOut,
    preset: o.Preset = "quick",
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
    needles: o.Needles = None,
    depths: o.Depths = None,
    names: o.Names = None,
    ablation_lengths: o.AblationLengths = None,
    lens: o.Lens = None,
    heads: o.Heads = None,
    k: o.K = None,
    tasks: o.Tasks = None,
    mode: o.Mode = None,
    scope: o.Scope = None,
    ablation_trials: o.HeldOutTrials = None,
    draws: o.Draws = None,
    raw_query: o.RawQuery = False,
    temperature: o.Temperature = None,
    top_p: o.TopP = None,
    seeds: o.Seeds = None,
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
    from locos._experiments.material import is_file
    from locos._experiments.task_sources import Sweep

    settings = _detect_settings(given, _preset(preset))
    chosen = _ablate_options(given | {"trials": ablation_trials})
    ablations = _preset(preset).ablations(chosen, has_own_rows=is_file(settings.probes))
    sweeps = [Sweep.read(each, settings) for each in ablations]
    _warn_of_idle(given, sweeps, _SAMPLING)
    source = common.source(model, revision, device, dtype, trust_remote_code)
    if dry_run:
        print_plan(source, settings, sweeps, as_json)
        return

    from locos._experiments import ablation
    from locos._experiments.job import detected
    from locos._progress import visible
    from locos._report.terminal import summary

    def precheck(lab: "Lab", material: "Material", detectors: list[str]) -> None:
        for sweep in sweeps:
            ablation.require_feasible(lab, material, sweep)
            _head_plan(sweep.settings, lab.engine.anatomy.shape, detectors)

    with detected(source, output, settings, common.command_line(output), visible, precheck) as job:
        shape, found = job.run.manifest.model.shape, job.run.detection.detectors
        for sweep in sweeps:
            ablation.ablate(job, sweep, _head_plan(sweep.settings, shape, found))
        common.refresh_report(job.run, create=True)
    common.show(job.run, summary, as_json)


def _preset(name: str | None) -> "Preset":
    from locos._presets import PRESETS, Preset

    if name is not None and name not in PRESETS:
        raise InputError(f"There is no preset {name!r}; choose one of {', '.join(PRESETS)}.")
    return Preset({}, ()) if name is None else PRESETS[name]


def _chosen(given: dict[str, Any], names: "Iterable[str]") -> dict[str, Any]:
    """The options that the user gave. A flag that is off leaves a preset's choice alone."""
    return {n: given[n] for n in names if given.get(n) is not None and given[n] is not False}


def _detect_settings(given: dict[str, Any], preset: "Preset") -> "DetectSettings":
    from locos._experiments.material import is_file
    from locos._settings import BUILTIN, DetectSettings, split_probe_sets

    chosen = _chosen(given | {"preset": None}, DetectSettings.model_fields)
    first, others = split_probe_sets(chosen.get("probes", BUILTIN))
    if all(map(is_file, (first, *others))) and {"lengths", "ablation_lengths"} & set(chosen):
        raise InputError("--lengths applies to generated probes; yours are used as they are.")
    return preset.detection(chosen, has_own_rows=is_file(first))


def _ablate_options(given: dict[str, Any]) -> dict[str, Any]:
    from locos._settings import AblateSettings

    chosen = _chosen(given, AblateSettings.model_fields)
    return chosen | {"isolate": False} if given["raw_query"] else chosen


def _warn_of_idle(given: dict[str, Any], sweeps: "Sequence[Sweep]", names: "Iterable[str]") -> None:
    from locos._run.records import PARAMETRIC_TASKS

    tasks = [(task.name, sweep.settings) for sweep in sweeps for task in sweep.tasks.values()]
    free = [settings for name, settings in tasks if name not in PARAMETRIC_TASKS]
    sampled = any(settings.temperature for settings in free)
    applies = {"max_new_tokens": bool(tasks), "top_p": sampled, "seeds": sampled}
    for name in _chosen(given, names):
        if not applies.get(name, bool(free)):
            warnings.warn(
                f"--{name.replace('_', '-')} changes nothing here. The probes are answered as in "
                "detection, and only musique, babilong and task files are sampled.",
                stacklevel=2,
            )


def _head_plan(
    settings: "AblateSettings", shape: "Shape", detectors: "Sequence[str]"
) -> "HeadPlan":
    from locos._experiments.head_sets import CONSENSUS, HeadPlan
    from locos._run.records import CONTROLS, INTACT

    files = common.head_files(settings.heads, (*detectors, *CONTROLS, CONSENSUS, INTACT), shape)
    return HeadPlan.of(settings, shape, detectors, files)
