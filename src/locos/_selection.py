"""Selecting heads, and how query heads' scores become KV heads' scores."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from locos._errors import InputError
from locos._heads import Head, Shape
from locos._scores import Scores
from locos._stats import best_first, best_first_at_random

REDUCERS: dict[str, Callable[[np.ndarray], float]] = {"max": np.max, "mean": np.mean}


@dataclass(frozen=True)
class Selection:
    """The selected heads, best first. ``cut`` is false if no limit was set, and so all are."""

    scores: Scores
    heads: list[Head]
    cut: bool
    unit: str = "heads"

    @cached_property
    def mask(self) -> np.ndarray:
        """Whether each head is selected, in the order of the scores."""
        selected = set(self.heads)
        return np.array([head in selected for head in self.scores.heads])

    @cached_property
    def order(self) -> np.ndarray:
        """Indices of all heads: the selected ones by falling score, then the rest likewise."""
        # Other tools choose their own number of KV heads, so ties are broken as in `compress`.
        values, seed = self.scores.values, self.scores.detector
        order = best_first(values) if self.unit == "heads" else best_first_at_random(values, seed)
        return order[np.argsort(~self.mask[order], kind="stable")]

    @cached_property
    def quantiles(self) -> np.ndarray:
        """Each head's place in ``order``, spread evenly over (0, 1]. The best has 1."""
        return 1 - np.argsort(self.order) / len(self.order)


def select(
    scores: Scores, k: int | None, fraction: float | None, significant: bool, unit: str = "heads"
) -> Selection:
    if not np.isfinite(scores.values).all():
        raise InputError(
            f"Some {scores.detector} scores are not finite, so they cannot be ranked.\n"
            "Detect again with --dtype float32."
        )
    total = len(scores.values)
    if k is not None and not 1 <= k <= total:
        raise InputError(f"k = {k}, but the model has {total} {unit}; choose 1 to {total}.")
    if significant and np.isnan(scores.ci_low).all():
        raise InputError(
            f"The {scores.detector} scores have no interval, since all their trials come from one "
            "fact or group.\nDetect on more groups, or select by k or by fraction alone."
        )
    heads = scores.top(k, fraction=fraction, significant=significant)
    if not (heads or significant):
        raise InputError(f"No head has a {scores.detector} score above 0. Use another detector.")
    if not heads:
        raise InputError(
            f"No head is selected: no {scores.detector} interval among them lies above 0.\n"
            "Detect with more trials, or select by k or by fraction alone."
        )
    return Selection(scores, heads, significant or k is not None or fraction is not None, unit)


def layer_grid(scores: Scores, values: np.ndarray, layers: int, fill: float) -> np.ndarray:
    """[layers, heads] of a value for each scored head, with ``fill`` where a layer has none."""
    layer, head = np.transpose(scores.heads)
    grid = np.full((layers, head.max() + 1), float(fill))
    grid[layer, head] = values
    return grid


def kv_scores(scores: Scores, shape: Shape, reducer: str) -> Scores:
    """A score for each KV head. It is significant if one of its query heads is."""
    if reducer not in REDUCERS:
        raise InputError(f"There is no reducer {reducer!r}; choose {' or '.join(REDUCERS)}.")

    def reduced(values: np.ndarray, reduce: Callable[[np.ndarray], float]) -> np.ndarray:
        return np.array([reduce(values[group]) for group in shape.kv_groups.values()])

    return Scores(
        scores.detector,
        shape.kv,
        reduced(scores.values, REDUCERS[reducer]),
        reduced(scores.ci_low, np.max),
        reduced(scores.ci_high, np.max),
        scores.trials,
    )
