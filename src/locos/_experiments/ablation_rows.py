"""Outcomes as the rows of ablation.csv and the lines beside it."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from locos._experiments.detection import chance_of
from locos._experiments.head_sets import HeadSet
from locos._experiments.outcomes import Outcome, estimate
from locos._experiments.workloads import Workload
from locos._run.folder import Run
from locos._run.records import INTACT, LITERAL, NO_NEEDLE, PROBES, AblationOutput, AblationRow
from locos._stats import mean_interval

Draws = Sequence[Sequence[Outcome]]


class Condition(NamedTuple):
    heads: str
    k: int
    mode: str


def summaries(
    workload: Workload, condition: Condition, draws: Draws, seed: int
) -> Iterator[AblationRow]:
    task = workload.name
    parts = {task: draws}
    kinds = dict.fromkeys(outcome.trial.probe.kind for outcome in draws[0])
    for kind in kinds if task not in (LITERAL, NO_NEEDLE) and len(kinds) > 1 else ():
        parts[f"{task}:{kind}"] = [[o for o in d if o.trial.probe.kind == kind] for d in draws]
    for name, part in parts.items():
        for metric in workload.metrics:
            found = estimate(part, metric, seed).model_dump()
            yield AblationRow(task=name, metric=metric, **condition._asdict(), **found)
        chance = chance_of([outcome.trial for outcome in part[0]])
        if condition.heads == INTACT and chance is not None:
            yield row(name, condition, "chance", [chance] * 3, len(part[0]))


def contributions(run: Run, sets: Sequence[HeadSet], mode: str) -> Iterator[AblationRow]:
    """How much the ablated heads wrote towards or against the answer, on the detection trials."""
    if "dla" not in run.detection.detectors:
        return
    sizes = np.abs(run.trial_scores("dla"))
    groups = [trial.group for trial in run.trials() if trial.passed]
    column = {head: index for index, head in enumerate(run.manifest.model.shape.heads)}
    for (name, k), draws in groupby(sets, lambda each: (each.name, each.k)):
        if columns := [column[head] for each in draws for head in each.heads]:
            interval = mean_interval(sizes[:, columns].mean(1), groups, run.manifest.seed)
            yield row(PROBES, Condition(name, k, mode), "contribution", interval, len(groups))


def row(task: str, condition: Condition, metric: str, interval: Any, n: int) -> AblationRow:
    value, low, high = map(float, interval)
    return AblationRow(
        task=task, metric=metric, value=value, ci_low=low, ci_high=high, n=n, **condition._asdict()
    )


def outputs(task: str, condition: Condition, draws: Draws) -> Iterator[AblationOutput]:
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
                **condition._asdict(),
            )
