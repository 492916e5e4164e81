"""A detector's score for every head, and selecting heads by it."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from html import escape
from typing import TYPE_CHECKING, Any

import numpy as np

from locos._errors import InputError
from locos._heads import Head, Shape, as_head, share_of
from locos._names import CIRCUIT, parse_ranking
from locos._run.records import TrialRecord
from locos._stats import best_first, best_first_at_random

if TYPE_CHECKING:
    from locos._run.folder import Run

_HTML_ROWS = 10
REDUCERS: dict[str, Callable[[np.ndarray], float]] = {"max": np.max, "mean": np.mean}


class TieWarning(UserWarning):
    """A selection of heads ends among heads with equal scores."""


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
    _origin: "Run | None" = None

    @property
    def heads(self) -> list[Head]:
        return list(self._shape.heads)

    def top(
        self, k: int | None = None, *, fraction: float | None = None, significant: bool = False
    ) -> list[Head]:
        """The best heads, best first: ``k`` of them, a ``fraction`` of all, or every one.

        Heads that score 0 are not used to reach ``k`` or ``fraction``. Ties go to the earlier
        head. With ``significant``, only those whose interval lies above 0.
        """
        if significant and np.isnan(self.ci_low).all():
            why = "come from one fit" if self._is_one_fit else "are all of one group"
            raise InputError(f"The scores have no intervals, since they {why}.")
        order = self._take(best_first(self.values), k, fraction, scored_only=True)
        return [self._shape.heads[i] for i in order if not significant or self.ci_low[i] > 0]

    def bottom(self, k: int) -> list[Head]:
        """The ``k`` heads with the lowest scores, lowest first."""
        return [self._shape.heads[i] for i in self._take(best_first(-self.values), k, None)]

    def to_table(self) -> list[dict[str, float]]:
        """One row per head, best first, ready for ``pandas.DataFrame``."""
        return [
            {
                **self._shape.heads[i]._asdict(),
                "score": float(self.values[i]),
                "ci_low": float(self.ci_low[i]),
                "ci_high": float(self.ci_high[i]),
            }
            for i in best_first(self.values)
        ]

    @property
    def by_trial(self) -> np.ndarray:
        """[passed trials, heads], with NaN where the detector skipped a trial.

        A detector that does not need a correct answer has a row for every trial.
        """
        if self._is_one_fit:
            raise InputError(f"{CIRCUIT} is one fit to all trials, so it has no scores by trial.")
        if self._origin is None or parse_ranking(self.detector).probe_set:
            raise InputError("Scores by trial are kept for a run's first probe set, as a whole.")
        return self._origin.trial_scores(self.detector)

    def best_trials(self, head: Head | tuple[int, int] | str, n: int = 5) -> list[dict[str, Any]]:
        """The trials on which a head scores highest: lines of trials.jsonl, with their ``score``.

        Each can be passed to ``locos.trace``.
        """
        self._shape.require(chosen := as_head(head))
        own = self.by_trial[:, self._shape.heads.index(chosen)]
        trials = self._trials()
        trials = [trial for trial in trials if trial.passed or len(own) == len(trials)]
        best = [i for i in best_first(own) if not np.isnan(own[i])][:n]
        return [{"score": float(own[i]), **trials[i].model_dump()} for i in best]

    def __getitem__(self, detector: str) -> "Scores":
        if detector == self.detector:
            return self
        held = self._origin.detection.detectors if self._origin else [self.detector]
        if self._origin is None or detector not in held:
            raise InputError(f"No scores for detector {detector!r}; these have: {', '.join(held)}.")
        return self._origin.scores(detector)

    @property
    def _is_one_fit(self) -> bool:
        return parse_ranking(self.detector).method == CIRCUIT

    def _trials(self) -> list[TrialRecord]:
        """The trials that were scored, or none if their run is unknown."""
        return self._origin.trials(parse_ranking(self.detector).probe_set) if self._origin else []

    def _scored(self, k: int) -> list[Head]:
        """The top ``k`` less any trailing zeros: ``top(k)`` without its checks and warnings."""
        order = best_first(self.values)[:k]
        return [self._shape.heads[i] for i in order[: len(np.trim_zeros(self.values[order], "b"))]]

    def __repr__(self) -> str:
        best = ", ".join(map(str, self._scored(5))) or "none"
        return f"<Scores {self.detector}: {self._shape}, {self.trials} trials, top {best}>"

    def _repr_html_(self) -> str:
        rows = ""
        for row in self.to_table()[:_HTML_ROWS]:
            interval = f"{row['ci_low']:.4g} to {row['ci_high']:.4g}"
            if np.isnan(row["ci_low"]):
                interval = "one fit: none" if self._is_one_fit else "one group: none"
            if row["score"]:
                head = f"{row['layer']}-{row['head']}"
                rows += f"<tr><td>{head}</td><td>{row['score']:.4g}</td><td>{interval}</td></tr>"
        caption = escape(f"Top heads by {self.detector}: {self._shape}, {self.trials} trials")
        header = "<tr><th>head</th><th>score</th><th>95% interval</th></tr>"
        return f"<table><caption>{caption}</caption>{header}{rows}</table>"

    def _take(
        self, order: np.ndarray, k: int | None, fraction: float | None, *, scored_only: bool = False
    ) -> np.ndarray:
        """The first ``k`` or ``fraction`` of ``order``. Warns if they end in a tie or in zeros."""
        total = len(order)
        if fraction is not None:
            if k is not None:
                raise InputError("Select heads by k or by fraction, not both.")
            if not 0 < fraction <= 1:
                raise InputError(f"The fraction of heads must lie in (0, 1], not {fraction}.")
            k = share_of(total, fraction)
        if k is None:
            return order
        if not 0 <= k <= total:
            raise InputError(f"k = {k}, but the model has {total} heads; choose 0 to {total}.")
        taken, note = order[: len(self._scored(k)) if scored_only else k], ""
        if len(taken) < k:
            note = f"Only {len(taken)} of the top {k} are taken: {self.detector} gives the rest 0."
        elif 0 < k < total and (last := self.values[order[k - 1]]) == self.values[order[k]]:
            note = (
                f"The cut at k = {k} falls inside a tie: {np.sum(self.values == last)} heads have "
                f"the {self.detector} score {last:.4g}, and the earlier ones were taken."
            )
        if note:
            warnings.warn(note, TieWarning, stacklevel=3)
        return taken


@dataclass(frozen=True)
class Selection:
    """The selected heads, best first. All are selected unless ``is_limited``."""

    scores: Scores
    heads: list[Head]
    is_limited: bool
    unit: str = "heads"

    @cached_property
    def mask(self) -> np.ndarray:
        """Whether each head is selected, in the order of the scores."""
        selected = set(self.heads)
        return np.array([head in selected for head in self.scores.heads])

    @cached_property
    def order(self) -> np.ndarray:
        """Indices of all heads: the selected ones by descending score, then the rest likewise."""
        # Other tools take any number of KV heads from this order, so break ties as `compress` does.
        values, seed = self.scores.values, self.scores.detector
        order = best_first(values) if self.unit == "heads" else best_first_at_random(values, seed)
        return order[np.argsort(~self.mask[order], kind="stable")]

    @cached_property
    def quantiles(self) -> np.ndarray:
        """Each head's position in ``order``, spread evenly over (0, 1]. The best has 1."""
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
    if significant and np.isnan(scores.ci_low).all() and not scores._is_one_fit:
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
