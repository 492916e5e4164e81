"""The dissociation score: whether an ablation hurts retrieval more than parametric recall."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from statistics import fmean

import numpy as np

from locos._names import PARAMETRIC, PARAMETRIC_TASKS, PROBES, parse_task
from locos._run.records import NOTHING_ABLATED, AblationOutput, AblationRow, Condition
from locos._stats import RESAMPLES, proportion_interval

# By condition and by id, a trial's outputs over the draws.
Results = dict[Condition, dict[str, list[AblationOutput]]]


def pooled(outputs: Iterable[AblationOutput]) -> Iterator[AblationOutput]:
    """The replies to the parametric tasks, as those of one task for each grader."""
    for output in outputs:
        name, options = parse_task(output.task)
        if name in PARAMETRIC_TASKS:
            own = {"id": f"{name}/{output.id}", "group": f"{name}/{output.group}", "kind": name}
            yield output.model_copy(update={"task": PARAMETRIC + options, **own})


def probes_beside(recall: str, tasks: Iterable[str]) -> str | None:
    """The probes with the same grader as ``recall``, or else any: no grader changes ROUGE-L."""
    same = PROBES + parse_task(recall).options
    probes = (task for task in tasks if parse_task(task).base == PROBES)
    return min(probes, key=lambda task: (task != same, task), default=None)


def parametric_rows(outputs: Sequence[AblationOutput], seed: int) -> list[AblationRow]:
    """Accuracy over all parametric tasks, and DS = (R0 - Rk) / R0 - (P0 - Pk) / P0.

    R is ROUGE-L on the probes and P the parametric accuracy.
    """
    asked, recalls = _by_task(outputs), _by_task(pooled(outputs)).items()
    return [row for task, recall in recalls for row in _rows(task, recall, asked, seed)]


def _rows(
    task: str, recall: Results, asked: dict[str, Results], seed: int
) -> Iterator[AblationRow]:
    kinds = {each: {draws[0].kind for draws in recall[each].values()} for each in recall}
    for condition, trials in recall.items():
        # Accuracies that pool different tasks cannot be compared.
        if kinds[condition] != kinds.get(NOTHING_ABLATED):
            continue
        right = [fmean(output.correct for output in draws) for draws in trials.values()]
        interval = proportion_interval(right, [draws[0].group for draws in trials.values()], seed)
        yield AblationRow.of(task, condition, "accuracy", interval, len(right))
        probes = probes_beside(task, (name for name in asked if condition in asked[name]))
        if condition == NOTHING_ABLATED or probes is None:
            continue
        rng = np.random.default_rng(seed)
        known = _ratio_to_intact(recall, condition, "correct", rng)
        scores = known - _ratio_to_intact(asked[probes], condition, "rouge_l", rng)
        # Where the intact model scores 0, there is no share to lose.
        if np.isfinite(scores[0]):
            resampled = scores[np.isfinite(scores)]
            low, high = np.percentile(resampled if len(resampled) > 1 else np.nan, [2.5, 97.5])
            found = scores[0], min(low, scores[0]), max(high, scores[0])
            yield AblationRow.of(task, condition, "dissociation", found, len(right))


def _ratio_to_intact(
    results: Results, condition: Condition, metric: str, rng: np.random.Generator
) -> np.ndarray:
    """Ablated over intact on the same trials: as measured, then in each resample of the groups."""
    totals: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(2))
    for trial, draws in results[condition].items():
        if intact := results[NOTHING_ABLATED].get(trial):
            pair = [fmean(getattr(o, metric) for o in each) for each in (draws, intact)]
            totals[draws[0].group] += pair
    if (n := len(totals)) < 2:
        ablated, whole = sum(totals.values(), np.zeros(2))
        return np.array([ablated / whole if whole else np.nan, *[np.nan] * RESAMPLES])
    weights = np.vstack([np.ones(n), rng.multinomial(n, np.full(n, 1 / n), size=RESAMPLES)])
    ablated, whole = (weights @ np.stack(list(totals.values()))).T
    return ablated / np.where(whole > 0, whole, np.nan)


def _by_task(outputs: Iterable[AblationOutput]) -> dict[str, Results]:
    found: dict[str, Results] = defaultdict(lambda: defaultdict(dict))
    for output in outputs:
        trials = found[output.task][Condition(output.heads, output.k, output.mode)]
        trials.setdefault(output.id, []).append(output)
    return found
