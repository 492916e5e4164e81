"""A circuit: its heads by layer, and the paths by which one leads another to the evidence."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import FancyArrowPatch

from locos._heads import as_head
from locos._report.formatting import Data, count
from locos._report.panels import GREY, INK, NEGATIVE, POSITIVE, Panel, Styles
from locos._run.records import PathRow, Sender

ROLES = {
    "writer": "adds to the answer's logit",
    "feeder": "makes later heads do so",
    "unclear": "not shown to do either",
}
_LOOKS: dict[str, dict[str, Any]] = {
    "writer": {"marker": "s", "mfc": "#f6b27f", "mec": POSITIVE},
    "feeder": {"marker": "o", "mfc": "#bfe0f5", "mec": NEGATIVE},
    "unclear": {"marker": "h", "mfc": "#eceef1", "mec": GREY},
}
# By whether the receiver attends less to the evidence when the sender is blind.
_ARROWS: dict[bool, tuple[str, dict[str, Any]]] = {
    True: ("draws its attention to the evidence", {"color": "#4a90c2", "ls": "-"}),
    False: ("keeps its attention away", {"color": GREY, "ls": (0, (2, 1.5))}),
}
_STRONGEST = 20
# In inches: the width of the layers, the height of a row, and the room that a head needs.
_WIDTH, _ROW, _ROOM = 6.8, 0.4, 0.39


@dataclass
class Circuit(Panel):
    senders: Sequence[Sender]
    paths: Sequence[PathRow]

    @classmethod
    def of(cls, title: str, senders: Sequence[Sender], paths: Sequence[PathRow]) -> Self:
        """With only the paths of these senders' ranking."""
        return cls(title, senders, [path for path in paths if path.heads == senders[0].heads])

    @cached_property
    def clear(self) -> list[PathRow]:
        """The paths whose interval excludes 0, strongest first."""
        found = (p for p in self.paths if p.attention_ci_high < 0 or p.attention_ci_low > 0)
        return sorted(found, key=lambda path: -abs(path.attention_change))

    @cached_property
    def between(self) -> list[PathRow]:
        return [p for p in self.clear if any(p.receiver == each.head for each in self.senders)]

    @cached_property
    def drawn(self) -> list[PathRow]:
        """The strongest paths, and each head's strongest, or a few heads would have them all."""
        found, seen = [], set[str]()
        for rank, path in enumerate(self.between):
            if rank < _STRONGEST or not {path.sender, path.receiver} <= seen:
                found.append(path)
            seen |= {path.sender, path.receiver}
        return found

    @property
    def height(self) -> int:
        """In rows of heads."""
        layers = Counter(as_head(each.head).layer for each in self.senders)
        return max(1 + max(layers.values()), len(self.senders) // 3, len(self.drawn) // 4)

    @property
    def size(self) -> tuple[float, float]:
        return 7.0, 0.7 + _ROW * self.height

    def rows(self) -> Data:
        return [path.model_dump() for path in self.drawn]

    def legend(self, styles: Styles) -> Mapping[str, Artist]:
        roles, signs = {s.role for s in self.senders}, {p.attention_change < 0 for p in self.drawn}
        keys = {f"{r}: {ROLES[r]}": {**_LOOKS[r], "ls": "", "ms": 8} for r in ROLES if r in roles}
        keys |= dict(_ARROWS[sign] for sign in _ARROWS if sign in signs)
        return {label: Line2D([], [], **look, label=label) for label, look in keys.items()}

    def draw(self, axes: Axes, styles: Styles) -> None:
        layers, columns = np.unique([as_head(s.head)[0] for s in self.senders], return_inverse=True)
        ticks = (np.arange(len(layers)) + 0.5) * _WIDTH / len(layers)
        points = self._place(ticks[columns])
        places = {each.head: point for each, point in zip(self.senders, points, strict=True)}
        most = max((abs(path.attention_change) for path in self.drawn), default=0)
        for path in reversed(self.drawn):
            share = abs(path.attention_change) / most
            start, stop = places[path.sender], places[path.receiver]
            arrow = FancyArrowPatch(
                (start.real, start.imag),
                (stop.real, stop.imag),
                connectionstyle=f"arc3,rad={_bend(start, stop, points)}",
                arrowstyle="-|>",
                mutation_scale=7 + 2 * share,
                shrinkA=11,
                shrinkB=14,
                linewidth=0.3 + 2.4 * share,
                joinstyle="miter",
                clip_on=False,
                gid=f"heads:{path.sender} {path.receiver}",
                **_ARROWS[path.attention_change < 0][1],
            )
            axes.add_patch(arrow)
        for each, x, y in zip(self.senders, points.real, points.imag, strict=True):
            size = 21 if each.role == "writer" else 23.5
            axes.plot(x, y, **_LOOKS[each.role], ms=size, gid=f"head:{each.head}", clip_on=False)
            axes.text(x, y, each.head, size=6.5, color="black", ha="center", va="center_baseline")
        axes.set(xlim=(0, _WIDTH), ylim=(-_ROW / 2, _ROW * (self.height - 0.5)), yticks=[])
        axes.set_xticks(ticks, map(str, layers), size=7.5)
        axes.tick_params(length=0)
        axes.grid(axis="x", color=INK)
        axes.spines[:].set_visible(False)
        axes.set_xlabel(f"layer\n{self._caption(most)}", size=8, linespacing=1.6)

    def _caption(self, most: float) -> str:
        if not self.drawn:
            return "No path between these heads has an interval that excludes 0."
        return (
            f"{len(self.drawn)} of {count(len(self.between), 'clear path')}: the strongest, and "
            f"each head's strongest. The widest moves {most:.1%} of a head's attention."
        )

    def _place(self, xs: np.ndarray) -> np.ndarray:
        """Anneal the heads' rows, so that arrows are level and cross no head and few others."""
        index = {each.head: i for i, each in enumerate(self.senders)}
        pairs = [(index[path.sender], index[path.receiver]) for path in self.drawn]
        ends = np.array(pairs, int).reshape(-1, 2)
        rng, rows = (
            np.random.default_rng(0),
            np.linspace(0, _ROW * (self.height - 1), 4 * self.height - 3),
        )

        def cost(points: np.ndarray) -> float:
            start, stop = points[ends.T][..., None]
            # Points are complex, so a division gives each head's place along and across an arrow.
            at = (points - start) / (stop - start)
            gaps = np.abs(at - at.real.clip(0, 1)) * np.abs(stop - start)
            straddles = at.imag[:, ends].prod(axis=-1) < -1e-9
            crowded = (np.abs(points - points[:, None]) < _ROOM).sum()
            hits = (0.24 - gaps).clip(0, 0.08).sum() / 0.08
            spread = (stop - start).imag ** 2, (points.imag - rows.mean()) ** 2 / 5
            faults = 30 * crowded + 20 * hits + (straddles & straddles.T).sum() / 2
            return float(faults + sum(map(np.sum, spread)) / 2)

        points = xs + 1j * rng.choice(rows, len(xs))
        least = cost(points)
        for heat in np.geomspace(20, 0.1, 6000):
            tried, moved = points.copy(), rng.integers(len(xs))
            place = xs[moved] + 1j * rng.choice(rows)
            # A head of the same layer that is in the way takes the free place.
            tried[(xs == xs[moved]) & (abs(points - place) < _ROW / 2)] = points[moved]
            tried[moved] = place
            if (new := cost(tried)) < least + heat * rng.exponential():
                points, least = tried, new
        return np.asarray(points)


def _bend(start: complex, stop: complex, points: np.ndarray) -> float:
    """The least curve that takes an arrow round the other heads. Else it seems to be theirs."""
    at = (points - start) / (stop - start)
    at, bends = at[(at.real > 0.01) & (at.real < 0.99)], sorted(np.arange(-15, 16) / 50, key=abs)
    gaps = abs(at.imag + np.outer(bends, 2 * at.real * (1 - at.real))) * abs(stop - start)
    return float(bends[gaps.min(axis=1, initial=0.21).argmax()])
