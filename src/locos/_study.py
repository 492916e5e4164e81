"""The study job: detect and then ablate, with the sizes of a preset, and write the report."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from locos._ablate.head_sets import FOLLOWING, HeadPlan
from locos._ablate.job import parametric_check, price_paths, price_workload, read_tasks
from locos._ablate.mediation import senders_plan
from locos._ablate.stage import AblationStage
from locos._ablate.workloads import TaskSet
from locos._data.haystack import is_needle_set, local_books, read_needle_set
from locos._data.published import local_copies, require_downloads
from locos._data.tasks import is_task, load_task
from locos._detect.detector_list import DetectorList
from locos._detect.job import price_detection, read_request, run_detection
from locos._detectors import is_joint, main_of
from locos._errors import InputError
from locos._heads import Shape
from locos._model.edits import hook_point_of
from locos._names import CIRCUIT, CONTROLS, PARAMETRIC_TASKS, PROBES, TEXT, parse_task
from locos._options import SUFFICIENCY, AblateSettings, DetectSettings, Options
from locos._presets import Preset, preset_named
from locos._report.claims import nearest_k
from locos._run.dry_run import Plan, Planner
from locos._run.sources import ProbeSource
from locos._run.workspace import Workspace

# A dry run's guess at the share of the layers to recompute for heads that are not known yet.
# LOCOS's heads lie in late layers, and so do the controls that follow its ranking.
_SHARE_IF_LATE, _SHARE = 0.25, 0.7


def run_study(
    space: Workspace,
    preset_name: str | None,
    detection: Options,
    ablation: Options,
    data: Path | None = None,
) -> Plan | None:
    """Detection takes long, so whatever the ablation would refuse is refused before it starts."""
    preset = preset_named(preset_name)
    settings = preset.detection({**detection, "detectors": None})
    family = _model_type(space) if preset.sampling else ""
    requests = preset.ablations(ablation, settings.probes, family)
    if data:
        detection, requests = _with_local_copies(data, settings, detection, requests)
        settings = preset.detection({**detection, "detectors": None})
    require_downloads(_data_sets(settings, requests), partial(_download, settings))
    detector_list, source = read_request(
        space.found, detection, preset_name, on_gpu=space.model.is_on_gpu
    )
    if "scope" not in ablation and not requests[0].template.blinds:
        scope = {"scope": source.settings.sweep_scope}
        requests = [each.model_copy(update=scope) for each in requests]
    requests = _with_extra_rankings(requests, detector_list)
    if preset.sufficiency or CIRCUIT in detector_list.detectors:
        requests = _with_sufficiency(requests)
    task_sets = read_tasks(space, requests, source.settings, given_options=ablation)
    if space.read_only:
        planner = Planner(space, thinks=source.settings.thinking)
        calibrates = any(settings.template.needs_means for settings in requests)
        fitted = price_detection(planner, detector_list, source, calibrates=calibrates)
        for tasks in task_sets:
            is_repeat = tasks is not task_sets[0] and tasks.settings.template.blinds
            _price_ablation(planner, tasks, fitted, is_repeat=is_repeat)
        for tasks in _confirming(space, preset, requests[0], source.settings, planner.cost.shape):
            _price_ablation(planner, tasks, fitted, is_repeat=True)
        return planner.plan()
    check_tasks = partial(_check_tasks, space, task_sets)
    check_heads = partial(_check_heads, space, requests)
    run_detection(space, detector_list, source, check_tasks, check_heads)
    for tasks in task_sets:
        AblationStage(space, tasks).run()
        space.save_results()
    run = space.run
    for tasks in _confirming(space, preset, requests[0], run.settings, run.manifest.model.shape):
        AblationStage(space, tasks).run()
        space.save_results()
    return None


def _confirming(
    space: Workspace, preset: Preset, sweep: AblateSettings, detection: DetectSettings, shape: Shape
) -> list[TaskSet]:
    """One point of a sweep from the question on, again with the heads ablated at every token.

    It has the k that decides the claims.
    """
    has_context = sweep.tasks[0].partition("=")[0] not in (*PARAMETRIC_TASKS, TEXT)
    if not (preset.scope == sweep.scope == "question" and has_context) or sweep.template.blinds:
        return []
    plan = _head_plan(sweep, detection, shape)
    if not any(plan.ks):
        return []
    k = nearest_k({*plan.ks} - {0}, len(shape.heads))
    heads = tuple(dict.fromkeys([plan.reference, "random"]))
    everywhere = {"scope": "all", "tasks": sweep.tasks[:1], "heads": heads, "k": (k,), "draws": 1}
    request = sweep.model_copy(update=everywhere | {"paths": 0})
    return read_tasks(space, [request], detection, given_options=())


def _head_plan(settings: AblateSettings, detection: DetectSettings, shape: Shape) -> HeadPlan:
    """The plan as far as it can be known before there are scores."""
    suffixes = ["", *(f"@{spec.partition('=')[0]}" for spec in detection.also)]
    rankings = [name + suffix for suffix in suffixes for name in detection.detectors]
    rankings += [name for name in settings.heads or () if not _is_control_or_file(name)]
    return HeadPlan.of(settings, shape, rankings)


def _is_control_or_file(name: str) -> bool:
    return name in CONTROLS or Path(name).is_file()


def _with_local_copies(
    data: Path, settings: DetectSettings, detection: Options, requests: Sequence[AblateSettings]
) -> tuple[Options, list[AblateSettings]]:
    """The same study, with a path for each data set that the folder holds."""
    copies = local_copies(_data_sets(settings, requests), data)
    main, *also = (copies[spec] for spec in (settings.probes, *settings.also))
    changes: dict[str, object] = {"probes": ",".join([main, *also])}
    if not settings.filler and (books := local_books(main, data)):
        changes["filler"] = books
    local = [r.model_copy(update={"tasks": tuple(map(copies.get, r.tasks))}) for r in requests]
    return {**detection, **changes}, local


def _data_sets(settings: DetectSettings, requests: Sequence[AblateSettings]) -> list[str]:
    return [settings.probes, *settings.also, *(task for each in requests for task in each.tasks)]


def _download(settings: DetectSettings, spec: str) -> None:
    if is_needle_set(spec):
        read_needle_set(spec, settings.filler, settings.encoding)
    elif is_task(spec):
        load_task(spec, 1, 0)


def _model_type(space: Workspace) -> str:
    # A bad model is reported when it is loaded, after any fault in the tasks.
    with suppress(InputError):
        return getattr(space.model.config(), "model_type", "")
    return ""


def _with_extra_rankings(
    requests: Sequence[AblateSettings], detector_list: DetectorList
) -> list[AblateSettings]:
    """By default, also ablate joint rankings on every task, and other added ones on the first."""
    joint, extended = [detector.name for detector in detector_list.joint], []
    for settings in requests:
        extra = [*joint, CIRCUIT, *detector_list.own] if settings is requests[0] else joint
        defaults = tuple(dict.fromkeys([*settings.default_heads, *extra]))
        extended.append(settings.model_copy(update={"default_heads": defaults}))
    tested = [name for name in requests[0].heads or joint if is_joint(name)]
    return extended + parametric_check(extended, tested)


def _with_sufficiency(requests: list[AblateSettings]) -> list[AblateSettings]:
    """Also test the first sweep's probes under keep-only, which then measures the only paths."""
    first = requests[0]
    if first.template.blinds or PROBES not in first.tasks:
        return requests
    kept = first.model_copy(update={**SUFFICIENCY, "tasks": (PROBES,), "isolate": True})
    return [*(each.model_copy(update={"paths": None}) for each in requests), kept]


def _check_tasks(space: Workspace, task_sets: Sequence[TaskSet], source: ProbeSource) -> None:
    """Tokenising a prompt raises if it is too long. Generated probes were made to fit."""
    encoder = space.encoder(thinks=source.settings.thinking)
    for workload in (w for tasks in task_sets for w in tasks.workloads(source, encoder)):
        if workload.contents or source.rows:
            workload.rules.encoder.encode_all(workload.probes)
    if source.rows and any(tasks.settings.template.needs_means for tasks in task_sets):
        source.calibration(encoder)


def _check_heads(
    space: Workspace, requests: Sequence[AblateSettings], rankings: Sequence[str]
) -> None:
    """Raises if the model cannot be ablated in a mode, or if --heads or --k does not fit it."""
    structure = space.load_engine().structure
    for settings in requests:
        for layer in () if settings.template.blinds else structure.layers:
            hook_point_of(layer, settings.template)
        HeadPlan.of(settings, structure.shape, rankings)


def _price_ablation(
    planner: Planner, tasks: TaskSet, source: ProbeSource, *, is_repeat: bool = False
) -> None:
    """Add to a dry run's estimate. There are no scores yet, so the heads' layers are guessed.

    In a repeat under another scope, the intact model and its controls have answered already.
    """
    detection, settings, blinds = source.settings, tasks.settings, tasks.settings.template.blinds
    plan = _head_plan(settings, detection, planner.cost.shape)
    late = (main_of(detection.detectors), *FOLLOWING)
    ablated = [_SHARE_IF_LATE if name in late else _SHARE for name, _, _ in plan.set_names()]
    for workload in tasks.workloads(source, replace(planner.encoder, limit=None)):
        if workload.calibration and settings.template.needs_means:
            planner.add(f"calibration, {workload.name}", workload.calibration, reply=1)
        if is_repeat and workload.is_control:
            continue
        # The first set, which is otherwise the intact model, runs every layer.
        shares = [1.0] if workload.is_control else [1.0, *ablated[int(is_repeat and not blinds) :]]
        shares, from_question = shares * len(workload.samplings), settings.scope == "question"
        price_workload(
            planner, workload, workload.probes, shares, from_question=from_question, blinds=blinds
        )
        if parse_task(workload.name).base == PROBES:
            price_paths(planner, workload.probes, senders_plan(plan, settings))
