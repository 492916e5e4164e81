"""A detector's score for every head."""

import math
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from html import escape

import numpy as np

from locos._errors import InputError
from locos._heads import Head, Shape
from locos._stats import best_first

_SHOWN = 10


class TieWarning(UserWarning):
    """A selection of heads ends inside a run of equal scores."""


@dataclass(frozen=True, eq=False, repr=False)
class Scores:
    """One detector's mean score for each of ``heads``, with its 95% interval.

    ``scores["wu"]`` gives another detector from the same pass, and ``scores.by_kind`` the same
    detector on each kind of probe.
    """

    detector: str
    _shape: Shape
    values: np.ndarray
    ci_low: np.ndarray
    ci_high: np.ndarray
    trials: int
    by_kind: Mapping[str, "Scores"] = field(default_factory=dict)
    _siblings: Mapping[str, "Scores"] = field(default_factory=dict)

    @property
    def heads(self) -> list[Head]:
        return list(self._shape.heads)

    def top(
        self, k: int | None = None, *, fraction: float | None = None, significant: bool = False
    ) -> list[Head]:
        """The best heads, best first: ``k`` of them, a ``fraction`` of all, or every one.

        With ``significant``, only those whose interval lies above 0. Ties go to the earlier head.
        """
        order = self._cut(best_first(self.values), k, fraction)
        return [self._shape.heads[i] for i in order if not significant or self.ci_low[i] > 0]

    def bottom(self, k: int) -> list[Head]:
        """The ``k`` heads with the lowest scores, lowest first."""
        return [self._shape.heads[i] for i in self._cut(best_first(-self.values), k, None)]

    def to_table(self) -> list[dict[str, float]]:
        """A row a head, best first; ``pandas.DataFrame`` takes it as it is."""
        return [
            {
                **self._shape.heads[i]._asdict(),
                "score": float(self.values[i]),
                "ci_low": float(self.ci_low[i]),
                "ci_high": float(self.ci_high[i]),
            }
            for i in best_first(self.values)
        ]

    def __getitem__(self, detector: str) -> "Scores":
        if detector == self.detector:
            return self
        if detector not in self._siblings:
            held = ", ".join(self._siblings or [self.detector])
            raise InputError(f"No scores for detector {detector!r}; these have: {held}.")
        return replace(self._siblings[detector], _siblings=self._siblings)

    def __repr__(self) -> str:
        best = ", ".join(str(self._shape.heads[i]) for i in best_first(self.values)[:5])
        return f"<Scores {self.detector}: {self._shape}, {self.trials} trials, top {best}>"

    def _repr_html_(self) -> str:
        rows = "".join(
            f"<tr><td>{row['layer']}-{row['head']}</td><td>{row['score']:.4g}</td>"
            f"<td>{row['ci_low']:.4g} to {row['ci_high']:.4g}</td></tr>"
            for row in self.to_table()[:_SHOWN]
        )
        caption = escape(f"Top heads by {self.detector}: {self._shape}, {self.trials} trials")
        header = "<tr><th>head</th><th>score</th><th>95% interval</th></tr>"
        return f"<table><caption>{caption}</caption>{header}{rows}</table>"

    def _cut(self, order: np.ndarray, k: int | None, fraction: float | None) -> np.ndarray:
        total = len(order)
        if fraction is not None:
            if k is not None:
                raise InputError("Select heads by k or by fraction, not both.")
            if not 0 < fraction <= 1:
                raise InputError(f"The fraction of heads must lie in (0, 1], not {fraction}.")
            k = max(1, math.floor(fraction * total + 0.5))
        if k is None:
            return order
        if not 0 <= k <= total:
            raise InputError(f"k = {k}, but the model has {total} heads; choose 0 to {total}.")
        if 0 < k < total and (last := self.values[order[k - 1]]) == self.values[order[k]]:
            warnings.warn(
                f"The cut at k = {k} falls inside a tie: {np.sum(self.values == last)} heads have "
                f"the {self.detector} score {last:.4g}, and the earlier ones were taken.",
                TieWarning,
                stacklevel=3,
            )
        return order[:k]
