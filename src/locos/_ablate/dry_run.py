"""What an ablation will cost, for --dry-run."""

from collections.abc import Sequence
from dataclasses import replace

from locos._ablate.head_sets import FOLLOWING, HeadPlan
from locos._ablate.stage import AblationStage, ablation_jobs
from locos._ablate.workloads import TaskSet, Workload
from locos._detectors import main_of
from locos._names import CONTROLS, PROBES, parse_task
from locos._run.runner import means_key
from locos._run.sources import ProbeSource
from locos._run.workspace import GUESSED_LONG_REPLY, GUESSED_SHORT_REPLY, Planner
from locos._text.encoding import Trial
from locos._text.probe import Probe

# The share of the layers that a sweep recomputes for a set of heads that is not yet known. The
# heads of LOCOS lie in late layers, and so do the controls that follow its ranking.
_RERUN_LATE, _RERUN = 0.25, 0.7


def price_stage(planner: Planner, stage: AblationStage) -> None:
    journal, layers = planner.space.journal, planner.space.run.manifest.model.shape.layers
    stage.reuse_replies()
    for workload in stage.workloads:
        conditions, trials = stage.conditions(workload), stage.trials[workload.name]
        calibration, shares, due = stage.calibration(workload, conditions), [], set[int]()
        for job, *_ in ablation_jobs(workload, trials, conditions, calibration):
            missing = job.missing(journal)
            averaged = job.mean_ablation(missing)
            if averaged and journal.get_arrays(key := means_key(calibration, averaged)) is None:
                planner.add("calibration", calibration, reply=1)
                # So that they are priced once. A dry run's journal writes nothing to disk.
                journal.put_arrays(key, {})
            # A sweep's first prefill is whole. Each further one starts at its lowest head.
            ablated = (dict(job.conditions)[condition].heads for condition in missing)
            lowest = sorted(min((h.layer for h in heads), default=0) for heads in ablated)
            shares += [1.0] * bool(lowest) + [1 - layer / layers for layer in lowest[1:]]
            due.update(*missing.values())
        if due:
            _price_workload(planner, workload, [trials[i] for i in sorted(due)], shares)
        if due and stage.relay and parse_task(workload.name).base == PROBES:
            planner.add("attention", trials, 2 + stage.relay.draws, reply=1)


def _guessed_shares(planner: Planner, sweep: TaskSet, source: ProbeSource) -> list[float]:
    """For each set of heads, which are not yet known, the share of the layers to recompute."""
    own = source.settings
    sets = ["", *(f"@{spec.partition('=')[0]}" for spec in own.also)]
    rankings = [name + at for at in sets for name in own.detectors]
    rankings += [name for name in sweep.settings.heads or () if name not in CONTROLS]
    plan = HeadPlan.of(sweep.settings, planner.cost.shape, rankings, {})
    late = (main_of(own.detectors), *FOLLOWING)
    return [_RERUN_LATE if name in late else _RERUN for name, _, _ in plan.set_names()]


def _price_workload(
    planner: Planner, workload: Workload, prompts: Sequence[Probe | Trial], shares: Sequence[float]
) -> None:
    rules, name = workload.rules, "control" if workload.is_control else "ablation"
    name += f", {workload.name}" * (workload.name != PROBES)
    reply = min(
        GUESSED_LONG_REPLY if rules.stop == "never" else GUESSED_SHORT_REPLY, rules.max_new_tokens
    )
    reply += GUESSED_LONG_REPLY * rules.encoder.thinks
    planner.add(name, prompts, len(shares), sum(shares), reply=reply)


def price_sweeps(planner: Planner, sweeps: Sequence[TaskSet], source: ProbeSource) -> None:
    """For a study, whose heads are not known yet."""
    encoder = planner.encoder
    for sweep in sweeps:
        shares = _guessed_shares(planner, sweep, source)
        for workload in sweep.workloads(source, replace(encoder, limit=None)):
            if workload.calibration and sweep.settings.template.needs_means:
                planner.add(f"calibration, {workload.name}", workload.calibration, reply=1)
            own = [1.0] if workload.is_control else [1.0, *shares]
            _price_workload(planner, workload, workload.probes, own * len(workload.samplings))
