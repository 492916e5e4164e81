"""The study job: detect, ablate and report, with the sizes of a preset."""

import sys
from collections.abc import Sequence
from contextlib import suppress

from locos._api.ablate import ablation_stage, sweeps_of
from locos._api.detect import read_request, run_detection
from locos._errors import InputError, warn
from locos._experiments.plan import Plan
from locos._experiments.roster import Roster
from locos._experiments.workloads import recall_beside
from locos._experiments.workspace import Workspace
from locos._presets import preset_named
from locos._run.claiming import is_page, require_replaceable
from locos._settings import AblateSettings, Options


def run_study(
    space: Workspace, preset_name: str | None, detection: Options, ablation: Options
) -> Plan | None:
    """Whatever the ablation would refuse is refused before the first detection trial."""
    preset = preset_named(preset_name)
    roster, source = read_request(space.found, detection, preset_name)
    family = _model_type(space) if preset.sampling else ""
    asked = preset.ablations(ablation, source.settings.probes, family)
    sweeps = sweeps_of(space, _with_detectors(asked, roster), source.settings, typed=ablation)
    if plan := run_detection(space, roster, source, sweeps):
        return plan
    for sweep in sweeps:
        ablation_stage(space, sweep).run()
        space.save_results()
    return None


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


def _with_detectors(asked: Sequence[AblateSettings], roster: Roster) -> list[AblateSettings]:
    """Whoever brings a detector, or pays for a joint one, wants it tested."""
    joint, each = [detector.name for detector in roster.joint], []
    for settings in asked:
        own = [*joint, *roster.own] if settings is asked[0] else joint
        usual = tuple(dict.fromkeys([*settings.default_heads, *own]))
        each.append(settings.model_copy(update={"default_heads": usual}))
    return each + recall_beside(each, each[0].heads or joint)


def _model_type(space: Workspace) -> str:
    with suppress(InputError):  # It is said when the model is loaded, after faults in the tasks.
        return getattr(space.model.config(), "model_type", "")
    return ""
