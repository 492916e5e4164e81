"""Whether an ablation hurts retrieval more than it hurts what the model knows."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

import numpy as np

from locos._run.records import (
    NOTHING_ABLATED,
    PARAMETRIC,
    PARAMETRIC_TASKS,
    PROBES,
    AblationOutput,
    AblationRow,
    Condition,
)
from locos._stats import RESAMPLES, proportion_interval

# By (task, id), a trial's outputs over the draws.
Trials = dict[tuple[str, str], list[AblationOutput]]


def parametric_rows(outputs: Sequence[AblationOutput], seed: int) -> list[AblationRow]:
    """Accuracy over all parametric tasks, and DS = (R0 - Rk) / R0 - (P0 - Pk) / P0.

    R is ROUGE-L on the probes and P the parametric accuracy.
    """
    recall, retrieval = _by_condition(outputs, PARAMETRIC_TASKS), _by_condition(outputs, [PROBES])
    rows = []
    for condition, trials in recall.items():
        # Accuracies that pool different tasks cannot be compared.
        if {task for task, _ in trials} != {task for task, _ in recall[NOTHING_ABLATED]}:
            continue
        right = [fmean(output.correct for output in draws) for draws in trials.values()]
        interval = proportion_interval(right, [_group(draws) for draws in trials.values()], seed)
        rows.append(AblationRow.of(PARAMETRIC, condition, "accuracy", interval, len(right)))
        if condition == NOTHING_ABLATED or condition not in retrieval:
            continue
        rng = np.random.default_rng(seed)
        scores = _kept(recall, condition, "correct", rng) - _kept(
            retrieval, condition, "rouge_l", rng
        )
        # Where the intact model scores 0, there is no share to lose.
        if np.isfinite(scores[0]):
            resampled = scores[np.isfinite(scores)]
            low, high = np.percentile(resampled if len(resampled) > 1 else np.nan, [2.5, 97.5])
            found = scores[0], min(low, scores[0]), max(high, scores[0])
            rows.append(AblationRow.of(PARAMETRIC, condition, "dissociation", found, len(right)))
    return rows


def _kept(
    results: dict[Condition, Trials], condition: Condition, metric: str, rng: np.random.Generator
) -> np.ndarray:
    """Ablated over intact on the same trials: as measured, then in each resample of the groups."""
    totals: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(2))
    for trial, draws in results[condition].items():
        if intact := results[NOTHING_ABLATED].get(trial):
            pair = [fmean(getattr(o, metric) for o in each) for each in (draws, intact)]
            totals[_group(draws)] += pair
    if (n := len(totals)) < 2:
        ablated, whole = sum(totals.values(), np.zeros(2))
        return np.array([ablated / whole if whole else np.nan, *[np.nan] * RESAMPLES])
    weights = np.vstack([np.ones(n), rng.multinomial(n, np.full(n, 1 / n), size=RESAMPLES)])
    ablated, whole = (weights @ np.stack(list(totals.values()))).T
    return ablated / np.where(whole > 0, whole, np.nan)


def _by_condition(
    outputs: Sequence[AblationOutput], tasks: Sequence[str]
) -> dict[Condition, Trials]:
    found: dict[Condition, Trials] = {}
    for output in outputs:
        if output.task in tasks:
            trials = found.setdefault(Condition(output.heads, output.k, output.mode), {})
            trials.setdefault((output.task, output.id), []).append(output)
    return found


def _group(draws: Sequence[AblationOutput]) -> str:
    return f"{draws[0].task}/{draws[0].group}"
