"""Confidence intervals, significance tests, and comparisons of rankings.

Trials about one fact are not independent. They form a group, and the bootstrap resamples groups.
With a single group, the bounds and the p-value are NaN.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

RESAMPLES = 1000
SPLITS = 50
ALPHA = 0.05
# The fewest groups that can give a significant result: the smallest p is 2 / 2**groups.
MIN_GROUPS = int(np.log2(2 / ALPHA)) + 1
# A sign-flip test is exact up to this many groups. Beyond that, it samples 2**12 sets of signs.
_EXACT_GROUPS = 12


class Difference(NamedTuple):
    """A mean paired difference over ``n`` trials, with its 95% interval and p-value."""

    value: float
    ci_low: float
    ci_high: float
    p: float
    n: int

    def is_clear(self, tests: int = 1) -> bool:
        """Whether it is significant, after a Bonferroni correction for ``tests`` values of k."""
        # With few trials that differ, the bootstrap interval alone excludes 0 too often.
        return self.p * tests < ALPHA and not self.ci_low <= 0 <= self.ci_high


def mean_interval(
    values: ArrayLike, groups: Sequence[str], seed: int = 0
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The mean over trials (axis 0) and its 95% percentile bootstrap interval."""
    sums, counts = _group_totals(values, groups)
    low, high = np.percentile(resampled_means(values, groups, seed), [2.5, 97.5], axis=0)
    mean = sums.sum(axis=0) / counts.sum()
    # Rounding must not push the mean outside an interval of zero width.
    return mean, np.minimum(low, mean), np.maximum(high, mean)


def proportion_interval(
    values: ArrayLike, groups: Sequence[str], seed: int = 0
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """As mean_interval, for values from 0 to 1. Groups that all agree get Wilson's bound."""
    mean, low, high = mean_interval(values, groups, seed)
    margin = 1.96**2 / (n + 1.96**2) if (n := len(set(groups))) > 1 else np.nan
    agree, least = high - low < 1e-9, mean * (1 - margin)
    return mean, np.where(agree, least, low), np.where(agree, least + margin, high)


def resampled_means(values: ArrayLike, groups: Sequence[str], seed: int = 0) -> np.ndarray:
    """[resamples, ...]: the mean over trials in each bootstrap resample of the groups."""
    sums, counts = _group_totals(values, groups)
    if len(counts) < 2:
        return np.full((RESAMPLES, *sums.shape[1:]), np.nan)
    draws = _draws(len(counts), seed)
    return np.tensordot(draws / (draws @ counts)[:, None], sums, axes=1)


def sign_flip_p(differences: ArrayLike, groups: Sequence[str], seed: int = 0) -> float:
    """The two-sided p-value of paired differences, if each group's sign were a coin toss."""
    sums, _ = _group_totals(differences, groups)
    if len(sums) < 2:
        return np.nan
    sums = sums[sums != 0]
    if len(sums) <= _EXACT_GROUPS:
        # Every set of signs, as the bits of a number.
        flips = np.arange(2 ** len(sums))[:, None] >> np.arange(len(sums)) & 1
    else:
        flips = np.random.default_rng(seed).integers(2, size=(2**_EXACT_GROUPS, len(sums)))
        # The observed signs count as one draw, so that p is never 0.
        flips[0] = 0
    totals = np.abs(sums.sum() - 2 * (flips @ sums))
    return float(np.mean(totals >= totals[0] - 1e-9))


def unseen_share(groups: int) -> float:
    """A 95% bound on how often an outcome occurs, if none of so many groups had it: about 3 / n."""
    return float(1 - ALPHA ** (1 / groups))


def paired_mean(
    differences: np.ndarray,
    groups: Sequence[str],
    seed: int = 0,
    limits: tuple[float, float] | None = None,
) -> Difference:
    """``limits`` are the least and greatest possible difference: (-1, 1) for accuracy.

    The bootstrap knows only the outcomes that it saw, so trials that all agree would give it no
    width. With limits, the interval also allows for unseen groups at either one.
    """
    mean, low, high = map(float, mean_interval(differences, groups, seed))
    if limits and (n := len(set(groups))) > 1:
        least, most = (mean + unseen_share(n) * (limit - mean) for limit in limits)
        low, high = min(low, least), max(high, most)
    return Difference(mean, low, high, sign_flip_p(differences, groups, seed), len(differences))


def loss_bound(
    full: ArrayLike, reduced: ArrayLike, groups: Sequence[str], seed: int = 0, times: float = 1
) -> float:
    """A one-sided 95% bound on 1 - mean(reduced) / mean(full), from paired outcomes of 0 or 1.

    It is a Bayesian bootstrap over the groups, with one added group that fails. Without that, a
    few groups that all agree would seem to prove no loss. If trials are independent and none
    improves, this is the Clopper-Pearson bound. ``times`` simulates that many times the groups.
    """
    sums, _ = _group_totals(np.stack([full, reduced], axis=1), groups)
    rng = np.random.default_rng(seed)
    full_sum, reduced_sum = (rng.gamma(times, size=(4 * RESAMPLES, len(sums))) @ sums).T
    added_failure = rng.exponential(
        sums[:, 0].sum() / max(np.count_nonzero(sums[:, 0]), 1), len(full_sum)
    )
    return float(np.quantile(1 - reduced_sum / (full_sum + added_failure), 1 - ALPHA))


def rank_correlations(x: np.ndarray, y: np.ndarray) -> tuple[float | None, float | None]:
    """Spearman's rho and Kendall's tau-b. Neither exists if one side is constant."""
    from scipy import stats  # It takes a second to load.

    if not (np.ptp(x) and np.ptp(y)):
        return None, None
    return float(stats.spearmanr(x, y).statistic), float(stats.kendalltau(x, y).statistic)


def ranks(scores: np.ndarray) -> np.ndarray:
    """1 for the highest score. Equal scores share the better rank."""
    return np.searchsorted(np.sort(-scores), -scores) + 1


def top_set(scores: np.ndarray, k: int) -> set[int]:
    """The top k, without scores of 0: those tie in index order, so any two would agree on them."""
    return {int(head) for head in best_first(scores)[:k] if scores[head] != 0}


def peak(values: np.ndarray) -> float:
    """The largest finite absolute value, or 1 if that is 0: the limit of a symmetric scale."""
    return float(np.abs(values[np.isfinite(values)]).max(initial=0)) or 1.0


def best_first(scores: np.ndarray) -> np.ndarray:
    """Indices by descending score; ties keep their order."""
    return np.argsort(-scores, kind="stable")


def best_first_at_random(scores: np.ndarray, seed: str) -> np.ndarray:
    """As best_first, but ties are shuffled: in their own order, the first layers would win."""
    shuffled = np.random.default_rng([*seed.encode()]).permutation(len(scores))
    return shuffled[best_first(scores[shuffled])]


def split_half_overlap(
    values: ArrayLike, groups: Sequence[str], k: int, seed: int = 0
) -> float | None:
    """The mean share of the top k that two random halves of the groups agree on. None for one."""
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


@lru_cache(maxsize=1)
def _draws(n: int, seed: int) -> np.ndarray:
    """[resamples, groups]: how often each is drawn. Cached, as one task has many intervals."""
    draws = np.random.default_rng(seed).multinomial(n, np.full(n, 1 / n), size=RESAMPLES)
    return draws.astype(np.uint8)


def _group_totals(values: ArrayLike, groups: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """Each group's sum over its trials, and its number of trials."""
    rows = np.asarray(values)
    _, index, counts = np.unique(np.asarray(groups), return_inverse=True, return_counts=True)
    sums = np.zeros((len(counts), *rows.shape[1:]))
    for group, row in zip(index, rows, strict=True):
        sums[group] += row
    return sums, counts
