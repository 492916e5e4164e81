"""How far two rankings of the same heads agree."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from html import escape
from os.path import commonprefix
from typing import Any

import numpy as np

from locos._errors import InputError
from locos._heads import Head
from locos._options import MAX_DROP
from locos._presets import is_file
from locos._report.regression import Regression
from locos._report.results import RunReport
from locos._run.scores import Scores
from locos._stats import rank_correlations, ranks, top_set

# Settings that change a trial but cannot be seen in its question, answer or needle.
_SETTINGS = ("lengths", "filler", "forced", "thinking")


@dataclass(frozen=True, repr=False)
class Comparison:
    """Two rankings, ``a`` and ``b``, of the heads of models of the same shape.

    ``spearman`` and ``kendall`` (tau-b) are over all heads, and None if one side's scores are all
    equal. ``shared`` are the heads in the top ``k`` of both, ``overlap`` is their share of it, and
    ``chance`` is how many unrelated rankings would share. ``moved`` are the heads in either top
    ``k`` whose rank changed, the largest change first. A head that scores 0 is in no top ``k``.

    For two runs of the same trials, ``verdict`` and ``to_dict()`` say whether retrieval is worse.
    """

    a: Scores
    b: Scores
    k: int
    spearman: float | None
    kendall: float | None
    overlap: float
    chance: float
    shared: list[Head]
    moved: list[Head]
    max_drop: float = MAX_DROP

    @classmethod
    def of(cls, a: Scores, b: Scores, k: int, max_drop: float = MAX_DROP) -> "Comparison":
        heads = a.heads
        if heads != b.heads:
            raise InputError(f"Only models of one shape can be compared, not {a!r} and {b!r}.")
        if k < 1:
            raise InputError(f"k = {k}, but a comparison needs the top 1 or more.")
        first, second = top_set(a.values, k), top_set(b.values, k)
        shared = [heads[i] for i in sorted(first & second)]
        # Only top heads count as moved: below them, noise alone changes the ranks.
        change = np.abs(ranks(a.values) - ranks(b.values))
        moved = sorted((i for i in first | second if change[i]), key=lambda i: (-change[i], i))
        return cls(
            a,
            b,
            min(k, len(heads)),
            *rank_correlations(a.values, b.values),
            overlap=len(shared) / max(len(first), len(second), 1),
            chance=len(first) * len(second) / len(heads),
            shared=shared,
            moved=[heads[i] for i in moved],
            max_drop=max_drop,
        )

    @cached_property
    def note(self) -> str:
        """How the probes behind the two differ. Empty if they do not, or if that is not known."""
        return probe_differences(self.a, self.b)

    @cached_property
    def _regression(self) -> Regression | None:
        a, b = self.a._origin, self.b._origin
        if a is b or a is None or b is None:
            return None
        found = Regression(RunReport("a", a), RunReport("b", b), self.max_drop, self.a.detector)
        return found if found.pairs else None

    @property
    def verdict(self) -> str | None:
        """damaged, unharmed or cannot be told. None unless they are two runs that share trials."""
        return self._regression.conclusion[0] if self._regression else None

    def to_dict(self) -> dict[str, Any]:
        """What ``locos compare --json`` prints, with NaN for null."""
        if self._regression is None:
            raise InputError(f"These are not two runs of the same trials. {self.note}".strip())
        return self._regression.to_dict()

    def to_table(self) -> list[dict[str, float]]:
        """One row for each head, ``moved`` first. Ranks count from 1; ties share the best rank.

        If the runs' gates passed different trials, the scores are over those that both scored.
        """
        before, after = self.a.values, self.b.values
        if self._regression and self.a.detector == self.b.detector:
            before, after = self._regression.ungated_means or (before, after)
        columns = {"rank_a": ranks(self.a.values), "rank_b": ranks(self.b.values)}
        columns |= {"score_a": before, "score_b": after}
        index = {head: i for i, head in enumerate(self.a.heads)}
        return [
            head._asdict() | {name: values[index[head]].item() for name, values in columns.items()}
            for head in dict.fromkeys([*self.moved, *index])
        ]

    def __str__(self) -> str:
        rho, tau = ("none" if r is None else f"{r:.2f}" for r in (self.spearman, self.kendall))
        text = (
            f"{self.a.detector} against {self.b.detector}: Spearman {rho}, Kendall {tau}, "
            f"{len(self.shared)} of the top {self.k} shared ({self.chance:.1f} by chance)"
        )
        text = f"{text}. {self.note}" if self.note else text
        if self._regression and self.a.detector == self.b.detector:
            return "{}. {} {}".format(*self._regression.conclusion, text)
        return text

    def __repr__(self) -> str:
        return f"<Comparison of {self}>"

    def _repr_html_(self) -> str:
        line = (
            "<tr><td>{layer}-{head}</td><td>{rank_a} → {rank_b}</td>"
            "<td>{score_a:.4g} → {score_b:.4g}</td></tr>"
        )
        rows = "".join(map(line.format_map, self.to_table()[: min(10, len(self.moved))]))
        header = "<tr><th>moved most</th><th>rank</th><th>score</th></tr>"
        return f"<table><caption>{escape(str(self))}</caption>{header}{rows}</table>"


def probe_differences(a: Scores, b: Scores) -> str:
    """A sentence on how the probes behind two rankings differ, or an empty string."""
    if a._origin is None or b._origin is None:
        return ""
    first, second = a._origin.settings, b._origin.settings
    causes = [name for name in _SETTINGS if getattr(first, name) != getattr(second, name)]
    if (x := _contents(a)) != (y := _contents(b)):
        causes.append(f"trials ({x.total()} and {y.total()}, with {(x & y).total()} in common)")
    note = f"The probes differ in {', '.join(causes)}, which by itself can move heads."
    return note if causes else ""


def _contents(scores: Scores) -> Counter[tuple[object, ...]]:
    """The trials, identified in a way that does not depend on the model or its tokenizer."""
    trials = scores._trials()
    if scores._origin and is_file(scores._origin.settings.probes):
        # A file's ids are arbitrary, so compare the prompts, less the chat template's prefix.
        start = len(commonprefix([trial.asked for trial in trials]))  # noqa: RUF071
        return Counter((t.asked[start:], t.answer, t.needle, t.depth) for t in trials)
    # Generated filler varies with the tokenizer. The id names the level, length and depth.
    return Counter((t.question, t.answer, t.needle, t.id) for t in trials)
