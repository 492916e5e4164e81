"""The kinds of panel that figures are made of. Each draws itself and gives its data as rows."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap, to_rgba
from matplotlib.ticker import MaxNLocator, NullLocator, PercentFormatter

from locos._heads import Head
from locos._report.grids import peak
from locos._report.looks import GREY, INK, NEGATIVE, POSITIVE, Look
from locos._report.words import METRICS, printable
from locos._run.records import INTACT, AblationRow
from locos._stats import best_first, top_set

Looks = Mapping[str, Look]
Rows = list[dict[str, object]]


class Point(NamedTuple):
    x: float
    value: float
    ci_low: float
    ci_high: float
    n: int


@dataclass
class Panel(ABC):
    title: str

    @property
    def size(self) -> tuple[float, float]:
        """Inches: one column of a two-column paper, or the width of a phone."""
        return 3.3, 2.4

    @property
    def methods(self) -> list[str]:
        """What the legend must name."""
        return []

    @abstractmethod
    def draw(self, axes: Axes, looks: Looks) -> None: ...

    @abstractmethod
    def rows(self) -> Rows: ...


@dataclass
class Curves(Panel):
    """A metric with its band, against k or against the share of the KV cache kept."""

    metric: str
    series: dict[str, list[Point]]
    # A dotted line to compare with.
    level: float | None = None
    level_name: str = "chance"
    x: str = "k"

    @property
    def methods(self) -> list[str]:
        return list(self.series)

    def draw(self, axes: Axes, looks: Looks) -> None:
        for depth, (name, points) in enumerate(self.series.items()):
            x, value, low, high, _ = np.array(points).T
            colour, marker, dashes, _ = looks[name]
            axes.fill_between(x, low, high, color=colour, alpha=0.13, linewidth=0)
            if len(points) == 1:
                axes.vlines(x, low, high, color=colour)
            axes.plot(x, value, color=colour, marker=marker, ls=dashes, zorder=3 - depth / 100)
        if self.x == "k":
            ks = sorted({int(point.x) for points in self.series.values() for point in points})
            axes.set_xscale("symlog", linthresh=1, linscale=0.35)
            axes.set_xticks(ks, [str(k) for k in ks])
            axes.xaxis.set_minor_locator(NullLocator())
            axes.set_xlabel("heads ablated (k)")
        else:
            axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
            axes.set_xlabel("KV cache bytes kept")
        if self.level is not None:
            axes.axhline(self.level, color=INK, alpha=0.6, linewidth=0.8, linestyle=":")
            where = axes.get_yaxis_transform()
            axes.text(
                0.02, self.level + 0.01, self.level_name, transform=where, size=7.5, va="bottom"
            )
        _metric_axis(axes, self.metric)

    def rows(self) -> Rows:
        return [
            {"heads": name, self.x: x, "metric": self.metric, "value": value}
            | {"ci_low": low, "ci_high": high, "n": n}
            | ({} if self.level is None else {self.level_name: self.level})
            for name, points in self.series.items()
            for x, value, low, high, n in points
        ]


@dataclass
class Bars(Panel):
    """Accuracy on each task, intact and under each set of heads."""

    results: list[AblationRow]

    @property
    def tasks(self) -> list[str]:
        return list(dict.fromkeys(row.task for row in self.results))

    @property
    def size(self) -> tuple[float, float]:
        return max(3.3, 0.7 + max(1.1, 0.22 * len(self.methods)) * len(self.tasks)), 2.4

    @property
    def methods(self) -> list[str]:
        return list(dict.fromkeys(row.heads for row in self.results))

    @staticmethod
    def paint(heads: str, look: Look) -> dict[str, Any]:
        fill = "none" if heads == INTACT or look.hatch else look.colour
        return {"facecolor": fill, "edgecolor": look.colour, "linewidth": 0.6, "hatch": look.hatch}

    def draw(self, axes: Axes, looks: Looks) -> None:
        labels = []
        for place, task in enumerate(self.tasks):
            group = [row for row in self.results if row.task == task]
            width = 0.8 / len(self.methods)
            for index, row in enumerate(group):
                x = place + (index - (len(group) - 1) / 2) * width
                axes.bar(x, row.value, width * 0.85, **self.paint(row.heads, looks[row.heads]))
                axes.vlines(x, row.ci_low, row.ci_high, color=INK, linewidth=0.9)
            ks = ", ".join(str(k) for k in sorted({row.k for row in group} - {0}))
            labels.append(f"{_short(task)}\nk = {ks}")
        axes.set_xticks(range(len(labels)), labels)
        axes.set_xlim(-0.6, len(labels) - 0.4)
        _metric_axis(axes, "accuracy")
        axes.set_ylim(bottom=0)

    def rows(self) -> Rows:
        return [row.model_dump() for row in self.results]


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
        axes.figure.colorbar(image, ax=axes, label=f"{_short(self.detector)} score")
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
        shared, names = self.shared(), [_short(name) for name in self.scores]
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


def _metric_axis(axes: Axes, metric: str) -> None:
    axes.set_ylabel(METRICS[metric])
    axes.grid(axis="y")
    if metric in ("accuracy", "rouge_l"):
        axes.set_ylim(-0.03, 1.03)
    if metric == "accuracy":
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))


def _short(name: str) -> str:
    return printable(name if len(name) <= 18 else f"…{name[-17:]}")
