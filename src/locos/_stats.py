"""Intervals and stability. Trials of one fact are not independent, so groups are resampled."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

RESAMPLES = 1000
SPLITS = 50


def mean_interval(
    values: ArrayLike, groups: Sequence[str], seed: int = 0
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The mean over trials (axis 0) and its 95% percentile bootstrap interval."""
    sums, counts = _group_totals(values, groups)
    n = len(counts)
    draws = np.random.default_rng(seed).multinomial(n, np.full(n, 1 / n), size=RESAMPLES)
    means = np.tensordot(draws / (draws @ counts)[:, None], sums, axes=1)
    low, high = np.percentile(means, [2.5, 97.5], axis=0)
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
    shared = 0
    for _ in range(SPLITS):
        halves = np.array_split(rng.permutation(len(counts)), 2)
        first, second = (best_first(sums[half].sum(axis=0))[:k] for half in halves)
        shared += len(np.intersect1d(first, second))
    return shared / (SPLITS * k)


def _group_totals(values: ArrayLike, groups: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    rows = np.asarray(values)
    _, index, counts = np.unique(np.asarray(groups), return_inverse=True, return_counts=True)
    sums = np.zeros((len(counts), *rows.shape[1:]))
    for group, row in zip(index, rows, strict=True):
        sums[group] += row
    return sums, counts
