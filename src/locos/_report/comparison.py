"""How far two rankings of the same heads agree."""

import os
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from html import escape
from os.path import commonprefix

import numpy as np

from locos._errors import InputError
from locos._heads import Head
from locos._presets import is_file
from locos._run.folder import load_scores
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

    @classmethod
    def of(cls, a: Scores, b: Scores, k: int) -> "Comparison":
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
        )

    @cached_property
    def note(self) -> str:
        """How the probes behind the two differ. Empty if they do not, or if that is not known."""
        return probe_differences(self.a, self.b)

    def to_table(self) -> list[dict[str, float]]:
        """One row for each head, ``moved`` first. Ranks count from 1; ties share the best rank."""
        columns = {"rank_a": ranks(self.a.values), "rank_b": ranks(self.b.values)}
        columns |= {"score_a": self.a.values, "score_b": self.b.values}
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
        return f"{text}. {self.note}" if self.note else text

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


def compare(
    a: Scores | str | os.PathLike[str],
    b: Scores | str | os.PathLike[str],
    k: int = 20,
    *,
    detector: str | None = None,
) -> Comparison:
    """Rank correlation, overlap of the top ``k`` and the heads that moved most, from a to b.

    Each is a ``Scores`` or a run folder, and their models must have the same shape. Without
    ``detector``, a folder is read for the other side's detector, or else as in ``load_scores``.
    """

    def scores(side: Scores | str | os.PathLike[str], default: str | None) -> Scores:
        if isinstance(side, Scores):
            return side[detector] if detector else side
        if not isinstance(side, str | os.PathLike):
            raise InputError("compare takes Scores or run folders. A list of heads has no scores.")
        return load_scores(side, detector or default)

    first = scores(a, b.detector if isinstance(b, Scores) else None)
    return Comparison.of(first, scores(b, first.detector), k)
