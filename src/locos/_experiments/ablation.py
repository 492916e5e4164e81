"""The causal test: held-out accuracy with sets of heads ablated."""

import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from itertools import groupby
from typing import Any, TypeVar

from locos._ablation import Ablation
from locos._errors import InputError
from locos._experiments.detection import chance_of
from locos._experiments.head_sets import FOLLOWING, HeadPlan, HeadSet
from locos._experiments.job import Job
from locos._experiments.lab import Lab, Outcome, estimate
from locos._experiments.material import Material
from locos._model.ablation import site_of
from locos._probes.probe import Probe
from locos._probes.splits import without_evidence
from locos._run.folder import Run
from locos._run.records import (
    INTACT,
    LITERAL,
    NO_NEEDLE,
    PROBES,
    AblatedHeads,
    AblationOutput,
    AblationRow,
)
from locos._run.work import content_key
from locos._settings import AblateSettings
from locos._trials.encoding import Trial

T = TypeVar("T")

METRICS = ("accuracy", "rouge_l", "gold_logprob")
_INTACT = HeadSet(INTACT, 0, 0, [])
_OVERLAP = (
    "Nothing was held out: heads were ablated on the trials that found them, which overstates "
    "their effect."
)


def require_feasible(
    lab: Lab, material: Material, settings: AblateSettings, files: Mapping[str, Sequence[Probe]]
) -> None:
    """Refuse before detection what the sweep would refuse after it."""
    for layer in lab.engine.anatomy.layers:
        site_of(layer, Ablation((), settings.mode, settings.scope, settings.isolate))
    for probes in files.values():
        lab.reader.encoder.encode_all(probes[: settings.trials])
    if LITERAL in settings.tasks and material.rows is not None:
        raise InputError("Only the built-in probes have literal twins.")


def _task_trials(
    job: Job, settings: AblateSettings, files: Mapping[str, Sequence[Probe]]
) -> dict[str, list[Trial]]:
    """The tasks that were asked for, and after them the controls of the held-out probes."""
    material, encoder = job.material, job.lab.reader.encoder

    def held_out(*, literal: bool = False) -> list[Probe]:
        return material.probes("evaluation", encoder, job.designs, settings.trials, literal=literal)

    tasks = {
        name: files[name][: settings.trials] if name in files else held_out(literal=name == LITERAL)
        for name in settings.tasks
    }
    if PROBES in tasks:
        tasks[NO_NEEDLE] = without_evidence(tasks[PROBES])
        if material.rows is None:
            tasks[LITERAL] = held_out(literal=True)
    return {name: encoder.encode_all(probes) for name, probes in tasks.items()}


def ablate(
    job: Job, settings: AblateSettings, plan: HeadPlan, files: Mapping[str, Sequence[Probe]]
) -> None:
    """Add to the run's ablation results, replacing only what is measured again."""
    run, lab = job.run, job.lab
    require_feasible(lab, job.material, settings, files)
    template = Ablation((), settings.mode, settings.scope, settings.isolate)
    _bind_files(run, plan, files)
    sets = _bind_controls(run, plan).sets(run.scores)
    calibration = job.calibration() if template.needs_means else []
    rows: list[AblationRow] = []
    outputs: list[AblationOutput] = []
    for task, trials in _task_trials(job, settings, files).items():
        asked = [_INTACT, *sets] if task in settings.tasks else [_INTACT]
        ablations = [replace(template, heads=tuple(each.heads)) for each in asked]
        label = f"Ablating, {task}" if task in settings.tasks else f"Control, {task}"
        results = zip(asked, lab.answers(label, trials, ablations, calibration), strict=True)
        for (name, k), same in groupby(results, lambda result: result[0][:2]):
            draws = [outcomes for _, outcomes in same]
            condition = {
                "heads": name,
                "k": k,
                "mode": INTACT if name == INTACT else template.label,
            }
            rows += _rows(task, condition, draws, run.manifest.seed)
            outputs += _outputs(task, condition, draws)

    heads = [
        AblatedHeads(heads=s.name, k=s.k, draw=s.draw, ablated=list(map(str, s.heads)))
        for s in sets
    ]
    run.save_manifest()  # What the names stand for comes before any row that uses them.
    run.save_ablated_heads(_merged(run.ablated_heads(), heads, lambda s: (s.heads, s.k, s.draw)))
    rows = _merged(run.ablation(), rows, _condition)
    run.save_ablation(rows, _merged(run.ablation_outputs(), outputs, _condition))
    run.manifest.ablation_warnings = _warnings(job, rows)
    job.finish()


def _bind_files(run: Run, plan: HeadPlan, tasks: Mapping[str, Sequence[Probe]]) -> None:
    """In one run's results, a file's name stands for one content."""
    hashes = {name: content_key(heads) for name, heads in plan.files.items()}
    hashes |= {name: content_key(list(map(asdict, rows))) for name, rows in tasks.items()}
    for name, found in hashes.items():
        if run.manifest.ablation_files.setdefault(name, found) != found:
            raise InputError(
                f"{name} has changed since {run.path} ablated with it, and the results would be "
                "mixed. Give the new version another name."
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


def _rows(
    task: str, condition: dict[str, Any], draws: Sequence[Sequence[Outcome]], seed: int
) -> Iterator[AblationRow]:
    parts = {task: draws}
    kinds = dict.fromkeys(outcome.trial.probe.kind for outcome in draws[0])
    for kind in kinds if task == PROBES and len(kinds) > 1 else ():
        parts[f"{task}:{kind}"] = [[o for o in d if o.trial.probe.kind == kind] for d in draws]
    for name, part in parts.items():
        for metric in METRICS:
            found = estimate(part, metric, seed).model_dump()
            yield AblationRow(task=name, metric=metric, **condition, **found)
        chance = chance_of([outcome.trial for outcome in part[0]])
        if condition["heads"] == INTACT and chance is not None:
            exact: dict[str, Any] = dict.fromkeys(("value", "ci_low", "ci_high"), chance)
            yield AblationRow(task=name, metric="chance", n=len(part[0]), **condition, **exact)


def _outputs(
    task: str, condition: dict[str, Any], draws: Sequence[Sequence[Outcome]]
) -> Iterator[AblationOutput]:
    for draw, outcomes in enumerate(draws):
        for outcome in outcomes:
            probe = outcome.trial.probe
            yield AblationOutput(
                task=task,
                id=probe.id,
                draw=draw,
                group=probe.group,
                kind=probe.kind,
                question=probe.question,
                evidence=" ".join(probe.text[start:end] for start, end in probe.evidence),
                answer=probe.answers[0],
                output=outcome.output,
                correct=bool(outcome.accuracy),
                rouge_l=outcome.rouge_l,
                gold_logprob=outcome.gold_logprob,
                chance=probe.chance,
                **condition,
            )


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


def _warnings(job: Job, rows: Sequence[AblationRow]) -> list[str]:
    sizes = sorted({row.n for row in rows if row.task == PROBES})
    found = [_OVERLAP] if sizes and not job.material.holds_out else []
    if len(sizes) > 1:
        found.append(
            f"The rows come from different numbers of trials ({', '.join(map(str, sizes))}). "
            "To compare them, ablate again with one --trials."
        )
    return found
