"""The causal test: held-out accuracy with sets of heads ablated."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

from locos._ablation import Ablation
from locos._errors import InputError
from locos._experiments import ablation_rows
from locos._experiments.ablation_rows import Condition
from locos._experiments.caveats import ablation_warnings
from locos._experiments.dissociation import parametric_rows
from locos._experiments.head_sets import FOLLOWING, HeadPlan, HeadSet
from locos._experiments.job import Job
from locos._experiments.lab import Lab
from locos._experiments.material import Material
from locos._experiments.outcomes import Outcome
from locos._experiments.pilot import designs_of
from locos._experiments.task_sources import Sweep
from locos._experiments.workloads import Workload, workloads
from locos._model.ablation import site_of
from locos._run.folder import Run
from locos._run.records import INTACT, PARAMETRIC, PROBES, AblatedHeads, AblationOutput, AblationRow
from locos._run.work import content_key
from locos._trials.encoding import Trial

T = TypeVar("T")

_INTACT = HeadSet(INTACT, 0, 0, [])


def require_feasible(lab: Lab, material: Material, sweep: Sweep) -> None:
    """Refuse before detection what the sweep would refuse after it."""
    for layer in lab.engine.anatomy.layers:
        site_of(layer, sweep.settings.template)
    for workload in workloads(sweep, material, lab.reader, designs_of(material.settings, [])):
        # The run's own probes were made to fit.
        if workload.content is not None:
            workload.reader.encoder.encode_all(workload.probes)


def ablate(job: Job, sweep: Sweep, plan: HeadPlan) -> None:
    """Add to the run's ablation results, replacing only what is measured again."""
    run, template = job.run, sweep.settings.template
    require_feasible(job.lab, job.material, sweep)
    loads = list(workloads(sweep, job.material, job.lab.reader, job.designs))
    _bind_names(run, {**plan.files, **{w.name: w.content for w in loads if w.content}})
    sets = _bind_controls(run, plan).sets(run.scores)
    calibration = job.calibration() if template.needs_means else []
    rows: list[AblationRow] = []
    outputs: list[AblationOutput] = []
    for workload in loads:
        for condition, draws in _answers(job.lab, workload, template, sets, calibration).items():
            rows += ablation_rows.summaries(workload, condition, draws, run.manifest.seed)
            outputs += ablation_rows.outputs(workload.name, condition, draws)
    if PROBES in sweep.settings.tasks:
        rows += ablation_rows.contributions(run, sets, template.label)
    if job.lab.team.leads:
        _save(job, sets, rows, outputs)
    job.finish()


def _answers(
    lab: Lab,
    workload: Workload,
    template: Ablation,
    sets: Sequence[HeadSet],
    calibration: Sequence[Trial],
) -> dict[Condition, list[list[Outcome]]]:
    """For each condition, the outcomes of every draw of heads under every sampling seed."""
    asked = [_INTACT] if workload.is_control else [_INTACT, *sets]
    ablations = [replace(template, heads=tuple(each.heads)) for each in asked]
    label = f"{'Control' if workload.is_control else 'Ablating'}, {workload.name}"
    trials = workload.reader.encoder.encode_all(workload.probes)
    draws = defaultdict(list)
    for sampling in workload.samplings:
        answering = replace(lab, reader=workload.reader, sampling=sampling)
        results = answering.answers(label, trials, ablations, calibration, workload.grade)
        for each, outcomes in zip(asked, results, strict=True):
            mode = INTACT if each is _INTACT else template.label
            draws[Condition(each.name, each.k, mode)].append(outcomes)
    return draws


def _save(
    job: Job, sets: Sequence[HeadSet], rows: list[AblationRow], outputs: list[AblationOutput]
) -> None:
    run = job.run
    heads = [
        AblatedHeads(heads=s.name, k=s.k, draw=s.draw, ablated=list(map(str, s.heads)))
        for s in sets
    ]
    run.save_manifest()  # What the names stand for comes before any row that uses them.
    run.save_ablated_heads(_merged(run.ablated_heads(), heads, lambda s: (s.heads, s.k, s.draw)))
    outputs = _merged(run.ablation_outputs(), outputs, _condition)
    measured = [row for row in run.ablation() if row.task != PARAMETRIC]
    rows = _merged(measured, rows, _condition) + parametric_rows(outputs, run.manifest.seed)
    run.save_ablation(rows, outputs)
    run.manifest.ablation_warnings = ablation_warnings(run, rows, holds_out=job.material.holds_out)


def _bind_names(run: Run, contents: Mapping[str, object]) -> None:
    """In one run's results, the name of a file or a task stands for one content."""
    for name, content in contents.items():
        found = content_key(content)
        if run.manifest.ablation_files.setdefault(name, found) != found:
            raise InputError(
                f"{name} has changed since {run.path} ablated with it, or --max-new-tokens has, "
                "and the results would be mixed. Give a new version of a file another name."
            )


def _bind_controls(run: Run, plan: HeadPlan) -> HeadPlan:
    """In one run's results, the controls follow one detector."""
    following = [name for name in plan.names if name in FOLLOWING]
    if not following:
        return plan
    run.manifest.controls_follow = reference = run.manifest.controls_follow or plan.reference
    if reference not in plan.names and plan.reference in plan.names:
        warnings.warn(
            f"As earlier in this run, {' and '.join(following)} will follow the {reference} "
            f"ranking, not {plan.reference}.",
            stacklevel=2,
        )
    return replace(plan, reference=reference)


def _condition(record: AblationRow | AblationOutput) -> Hashable:
    return record.task, record.heads, record.k, record.mode


def _merged(old: Sequence[T], new: Sequence[T], key: Callable[[T], Hashable]) -> list[T]:
    """Records measured again take the place of the old ones; the rest come last."""
    groups: dict[Hashable, list[T]] = {}
    for records in (old, new):
        fresh: dict[Hashable, list[T]] = {}
        for record in records:
            fresh.setdefault(key(record), []).append(record)
        groups |= fresh
    return [record for group in groups.values() for record in group]
