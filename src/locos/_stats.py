"""Intervals, tests and agreement. Trials of one fact are not independent, so groups are drawn."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import ArrayLike

RESAMPLES = 1000
SPLITS = 50
# A sign-flip test is exact for this many groups, and samples as many flips for more.
_EXACT_GROUPS = 12


def mean_interval(
    values: ArrayLike, groups: Sequence[str], seed: int = 0
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The mean over trials (axis 0) and its 95% percentile bootstrap interval."""
    sums, counts = _group_totals(values, groups)
    low, high = np.percentile(_resampled(sums, counts, seed), [2.5, 97.5], axis=0)
    mean = sums.sum(axis=0) / counts.sum()
    # Rounding must not push the mean outside an interval of no width.
    return mean, np.minimum(low, mean), np.maximum(high, mean)


def proportion_interval(
    values: ArrayLike, groups: Sequence[str], seed: int = 0
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """As mean_interval, but all-right and all-wrong get Wilson's bound in place of no width."""
    mean, low, high = mean_interval(values, groups, seed)
    margin = 1.96**2 / (len(set(groups)) + 1.96**2)
    return mean, np.where(mean == 1, 1 - margin, low), np.where(mean == 0, margin, high)


def resampled_means(values: ArrayLike, groups: Sequence[str], seed: int = 0) -> np.ndarray:
    """[resamples, ...]: the mean over trials in each bootstrap resample of the groups."""
    return _resampled(*_group_totals(values, groups), seed)


def sign_flip_p(differences: ArrayLike, groups: Sequence[str], seed: int = 0) -> float:
    """The two-sided p-value of paired differences, if each group's sign were a coin toss."""
    sums, _ = _group_totals(differences, groups)
    sums = sums[sums != 0]
    if len(sums) <= _EXACT_GROUPS:
        flips = np.arange(2 ** len(sums))[:, None] >> np.arange(len(sums)) & 1
    else:
        flips = np.random.default_rng(seed).integers(2, size=(2**_EXACT_GROUPS, len(sums)))
        # The observed signs count as one draw, so that p is never 0.
        flips[0] = 0
    totals = np.abs(sums.sum() - 2 * (flips @ sums))
    return float(np.mean(totals >= totals[0] - 1e-9))


def spearman(x: np.ndarray, y: np.ndarray) -> float | None:
    """Ties share their mean rank. None if either side is constant."""
    a, b = (_ranks(values) - (len(values) + 1) / 2 for values in (x, y))
    return _cosine(a @ b, a @ a, b @ b)


def kendall(x: np.ndarray, y: np.ndarray) -> float | None:
    """Tau-b, which allows for ties. None if either side is constant."""
    x, y, totals = _ranks(x), _ranks(y), np.zeros(3)
    for i in range(len(x)):
        a, b = np.sign(x[:i] - x[i]), np.sign(y[:i] - y[i])
        totals += a @ b, a @ a, b @ b
    return _cosine(*totals)


def top_set(scores: np.ndarray, k: int) -> set[int]:
    """Heads that never scored are left out: they would tie in one order, and seem shared."""
    return {int(head) for head in best_first(scores)[:k] if scores[head] != 0}


def best_first(scores: np.ndarray) -> np.ndarray:
    """Indices by falling score; ties keep their order."""
    return np.argsort(-scores, kind="stable")


def split_half_overlap(
    values: ArrayLike, groups: Sequence[str], k: int, seed: int = 0
) -> float | None:
    """The share of the top k that two random halves of the groups agree on, if there are two."""
    sums, counts = _group_totals(values, groups)
    if len(counts) < 2:
        return None
    rng = np.random.default_rng(seed)
    shared = 0.0
    for _ in range(SPLITS):
        halves = np.array_split(rng.permutation(len(counts)), 2)
        first, second = (top_set(sums[half].sum(axis=0), k) for half in halves)
        shared += len(first & second) / max(len(first), len(second), 1)
    return shared / SPLITS


def _resampled(sums: np.ndarray, counts: np.ndarray, seed: int) -> np.ndarray:
    draws = _draws(len(counts), seed)
    return np.tensordot(draws / (draws @ counts)[:, None], sums, axes=1)


@lru_cache(maxsize=1)
def _draws(n: int, seed: int) -> np.ndarray:
    """How often each resample takes each group. One task's many intervals share these."""
    draws = np.random.default_rng(seed).multinomial(n, np.full(n, 1 / n), size=RESAMPLES)
    return draws.astype(np.uint8)


def _ranks(values: np.ndarray) -> np.ndarray:
    _, index, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (counts.cumsum() - (counts - 1) / 2)[index]


def _cosine(product: float, first: float, second: float) -> float | None:
    return float(product / np.sqrt(first * second)) if first and second else None


def _group_totals(values: ArrayLike, groups: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    rows = np.asarray(values)
    _, index, counts = np.unique(np.asarray(groups), return_inverse=True, return_counts=True)
    sums = np.zeros((len(counts), *rows.shape[1:]))
    for group, row in zip(index, rows, strict=True):
        sums[group] += row
    return sums, counts
