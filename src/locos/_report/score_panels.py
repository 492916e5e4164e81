"""The panels that show detectors' scores."""

from dataclasses import dataclass

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap, to_rgba
from matplotlib.ticker import MaxNLocator

from locos._heads import Head
from locos._report.grids import peak
from locos._report.looks import GREY, INK, NEGATIVE, POSITIVE
from locos._report.panels import Looks, Panel, Rows, short
from locos._stats import best_first, top_set


@dataclass
class HeatMap(Panel):
    detector: str
    grid: np.ndarray
    unit: str

    def draw(self, axes: Axes, looks: Looks) -> None:
        signed = LinearSegmentedColormap.from_list("signed", [NEGATIVE, "white", POSITIVE], N=255)
        scale = signed.with_extremes(bad=to_rgba(GREY, 0.3))
        end = peak(self.grid)
        image = axes.imshow(
            self.grid.T, scale, vmin=-end, vmax=end, aspect="auto", interpolation="none"
        )
        axes.figure.colorbar(image, ax=axes, label=f"{short(self.detector)} score")
        axes.set(xlabel="layer", ylabel=self.unit.replace("kv_", "KV "))
        axes.spines[:].set_visible(True)
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))

    def rows(self) -> Rows:
        return [
            {"layer": layer, self.unit: head, "score": float(score)}
            for (layer, head), score in np.ndenumerate(self.grid)
            if not np.isnan(score)
        ]


@dataclass
class ReadWrite(Panel):
    """Each head's attention contrast against its LOCOS score, with the top k of both marked."""

    heads: list[Head]
    attention: np.ndarray
    locos: np.ndarray
    k: int

    @property
    def size(self) -> tuple[float, float]:
        return 3.3, 2.9

    @property
    def methods(self) -> list[str]:
        return ["locos", "attention"]

    def draw(self, axes: Axes, looks: Looks) -> None:
        x, y = self.attention, self.locos
        for line in (axes.axhline, axes.axvline):
            line(0, color=INK, alpha=0.3, linewidth=0.6)
        # Thousands of vector dots would weigh more than the rest of the page.
        axes.scatter(x, y, 7, GREY, alpha=0.55, linewidths=0, rasterized=len(x) > 1000)
        writers, readers = best_first(y)[: self.k], best_first(x)[: self.k]
        axes.scatter(x[writers], y[writers], 14, looks["locos"].colour, linewidths=0)
        ring = looks["attention"]
        axes.scatter(x[readers], y[readers], 30, "none", marker=ring.marker, ec=ring.colour, lw=0.8)
        labelled: list[np.ndarray] = []
        for i in (*writers[:4], *readers[:2]):
            place = np.array([x[i] / peak(x), y[i] / peak(y)])
            if all((np.abs(place - other) > (0.2, 0.08)).any() for other in labelled):
                labelled.append(place)
                axes.annotate(
                    str(self.heads[i]), (x[i], y[i]), (5, 3), textcoords="offset points", size=7.5
                )
        axes.margins(0.12)
        axes.set(xlabel="reads: attention contrast", ylabel="writes: LOCOS score")

    def rows(self) -> Rows:
        return [
            {**head._asdict(), "attention": float(x), "locos": float(y)}
            for head, x, y in zip(self.heads, self.attention, self.locos, strict=True)
        ]


@dataclass
class Overlap(Panel):
    """How many of their top k heads each pair of detectors share."""

    scores: dict[str, np.ndarray]
    k: int

    @property
    def size(self) -> tuple[float, float]:
        return max(3.3, 1.1 + 0.24 * len(self.scores)), max(2.9, 1.1 + 0.21 * len(self.scores))

    @property
    def chance(self) -> float:
        return self.k**2 / len(next(iter(self.scores.values())))

    def shared(self) -> np.ndarray:
        tops = [top_set(values, self.k) for values in self.scores.values()]
        return np.array([[len(first & second) for second in tops] for first in tops])

    def draw(self, axes: Axes, looks: Looks) -> None:
        shared, names = self.shared(), [short(name) for name in self.scores]
        # Shading by opacity keeps the numbers legible on a light page and on a dark one.
        shade = np.tile(to_rgba(NEGATIVE), (*shared.shape, 1))
        shade[..., 3] = 0.04 + 0.56 * shared / self.k
        axes.imshow(shade, aspect="auto", interpolation="none")
        for (row, column), n in np.ndenumerate(shared):
            axes.text(column, row, str(n), ha="center", va="center", size=8)
        axes.set_xticks(range(len(names)), names, rotation=40, ha="right", rotation_mode="anchor")
        axes.set_yticks(range(len(names)), names)
        axes.set_xlabel(f"shared of the top {self.k} ({self.chance:.1f} by chance)")
        axes.tick_params(length=0)
        axes.spines[:].set_visible(False)

    def rows(self) -> Rows:
        names, shared = list(self.scores), self.shared()
        # A detector that scored fewer than k heads has fewer to share.
        chance = np.outer(shared.diagonal(), shared.diagonal()) * self.chance / self.k**2
        return [
            {"first": names[i], "second": names[j], "k": self.k, "shared": n}
            | {"chance": float(chance[i, j])}
            for (i, j), n in np.ndenumerate(shared)
        ]
