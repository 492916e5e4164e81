"""The study job: detect, ablate and report, with the sizes of a preset."""

import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from locos._ablate.dry_run import price_sweeps
from locos._ablate.job import ablation_stage, head_plan, sweeps_of
from locos._ablate.workloads import TaskSet, recall_beside
from locos._detect.detector_list import DetectorList
from locos._detect.job import price_detection, read_request, run_detection
from locos._errors import InputError, warn
from locos._model.edits import hook_point_of
from locos._options import AblateSettings, Options
from locos._presets import preset_named
from locos._run.outputs import is_page, require_replaceable
from locos._run.sources import ProbeSource
from locos._run.workspace import Plan, Planner, Workspace


def run_study(
    space: Workspace, preset_name: str | None, detection: Options, ablation: Options
) -> Plan | None:
    """Whatever the ablation would refuse is refused before the first detection trial."""
    preset = preset_named(preset_name)
    detector_list, source = read_request(space.found, detection, preset_name)
    family = _model_type(space) if preset.sampling else ""
    asked = preset.ablations(ablation, source.settings.probes, family)
    sweeps = sweeps_of(
        space, _with_detectors(asked, detector_list), source.settings, typed=ablation
    )
    if space.read_only:
        planner = Planner(space, thinks=source.settings.thinking)
        calibrates = any(sweep.settings.template.needs_means for sweep in sweeps)
        fitted = price_detection(planner, detector_list, source, calibrates=calibrates)
        price_sweeps(planner, sweeps, fitted)
        return planner.plan()
    checks = partial(_check_tasks, space, sweeps), partial(_check_heads, space, sweeps)
    run_detection(space, detector_list, source, *checks)
    for sweep in sweeps:
        ablation_stage(space, sweep).run()
        space.save_results()
    return None


def _check_tasks(space: Workspace, sweeps: Sequence[TaskSet], source: ProbeSource) -> None:
    encoder = space.encoder(thinks=source.settings.thinking)
    for workload in (w for sweep in sweeps for w in sweep.workloads(source, encoder)):
        # Generated probes were made to fit.
        if workload.contents or source.rows:
            workload.rules.encoder.encode_all(workload.probes)
    if source.rows and any(sweep.settings.template.needs_means for sweep in sweeps):
        source.calibration(encoder)


def _check_heads(space: Workspace, sweeps: Sequence[TaskSet], rankings: Sequence[str]) -> None:
    structure = space.load_engine().structure
    for sweep in sweeps:
        for layer in structure.layers:
            hook_point_of(layer, sweep.settings.template)
        head_plan(sweep.settings, structure.shape, rankings)


def update_report(space: Workspace, *, create: bool) -> None:
    """After any job: a page that is there must not go stale."""
    page = space.run.path / "report.html"
    if create or page.exists():
        from locos._report.page import write_report

        try:
            require_replaceable(page, is_page, own=space.run.path.resolve() / page.name)
        except InputError:
            warn(f"{page} is yours or read-only, so it is left as it was.")
        else:
            write_report([space.run], page)
            print(f"Report: {page}", file=sys.stderr)


def _with_detectors(
    asked: Sequence[AblateSettings], detector_list: DetectorList
) -> list[AblateSettings]:
    """Whoever brings a detector, or pays for a joint one, wants it tested."""
    joint, each = [detector.name for detector in detector_list.joint], []
    for settings in asked:
        own = [*joint, *detector_list.own] if settings is asked[0] else joint
        usual = tuple(dict.fromkeys([*settings.default_heads, *own]))
        each.append(settings.model_copy(update={"default_heads": usual}))
    return each + recall_beside(each, each[0].heads or joint)


def _model_type(space: Workspace) -> str:
    with suppress(InputError):  # It is said when the model is loaded, after faults in the tasks.
        return getattr(space.model.config(), "model_type", "")
    return ""
