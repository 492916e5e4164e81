"""The kinds of panel that figures are made of. Each draws itself and gives its numbers."""

import textwrap
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import count
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap, to_rgba
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator, NullLocator, PercentFormatter

from locos._detectors import DEFAULT_DETECTORS, DETECTORS
from locos._names import INTACT, parse_task, without_probe_set
from locos._report.formatting import Data, heads_name, metric_name, printable
from locos._report.results import unique
from locos._run.records import CUT
from locos._run.scores import Scores
from locos._stats import best_first, peak, top_set

# The page swaps this for its own text colour, which follows the reader's theme.
INK = "#1f2329"
GREY, POSITIVE, NEGATIVE = "#8a8f98", "#d55e00", "#0072b2"
# Close to the colour-blind palettes of Okabe-Ito and Tol, and visible on white and on black.
# Markers differ too. The two lists differ in length, so a repeated colour gets another marker.
_COLOURS = [POSITIVE, NEGATIVE, "#cc79a7", "#009e73", "#e69f00", "#56b4e9", "#aa4499", "#999933"]
_COLOURS += ["#44aa99", "#ee3377", "#a6761d", "#117733", "#cc6677", "#6699cc", "#ee8866"]
_MARKERS = "osD^PX<>ph*dH8"


class Style(NamedTuple):
    colour: str
    marker: str
    dashes: Any = "-"
    hatch: str = ""


Styles = Mapping[str, Style]
_CONTROLS = {
    "bottom": Style("#8866cc", "v"),
    "random": Style(GREY, "x", "--"),
    "layer-random": Style("#a89274", "+", "-.", "xxx"),
    INTACT: Style(INK, "o"),
}


def series_styles(names: Iterable[str]) -> Styles:
    """A built-in detector always has the same colour and marker; others take those left over.

    On another probe set (``name@set``) a detector keeps its colour.
    """
    names = sorted(set(names) - _CONTROLS.keys())
    methods = {without_probe_set(name) for name in names}
    built_in = dict.fromkeys([*DEFAULT_DETECTORS, *DETECTORS])
    places = {name: place for place, name in enumerate(built_in) if name in methods}
    free = (place for place in count() if place not in places.values())
    places |= dict(zip(sorted(methods - places.keys()), free, strict=False))
    styles = dict(_CONTROLS)
    for index, name in enumerate(names):
        place = places[without_probe_set(name)]
        colour, marker = _COLOURS[place % len(_COLOURS)], _MARKERS[place % len(_MARKERS)]
        other_set = Style(colour, "1234"[index % 4], ":", "///")
        styles[name] = Style(colour, marker) if name == without_probe_set(name) else other_set
    return styles


@dataclass
class Panel(ABC):
    title: str

    @property
    def size(self) -> tuple[float, float]:
        """Width and height in inches. It fits one column of a two-column paper, or a phone."""
        return 3.3, 2.4

    @property
    def methods(self) -> list[str]:
        """The rankings that the legend lists."""
        return []

    def legend_entry(self, name: str, style: Style) -> Line2D | Patch:
        label = _short(heads_name(name), 36)
        return Line2D([], [], color=style.colour, marker=style.marker, ls=style.dashes, label=label)

    @abstractmethod
    def draw(self, axes: Axes, styles: Styles) -> None: ...

    @abstractmethod
    def rows(self) -> Data: ...


@dataclass
class Measurements(Panel):
    """Rows with the heads, a metric's value and its interval, as the figure's CSV holds them."""

    data: Data

    @property
    def methods(self) -> list[str]:
        return unique(row["heads"] for row in self.data)

    def rows(self) -> Data:
        return self.data

    def label(self, axes: Axes) -> None:
        metric = self.data[0]["metric"]
        axes.set_ylabel(printable(metric_name(metric)))
        axes.grid(axis="y")
        if metric in ("accuracy", "rouge_l"):
            axes.set_ylim(-0.03, 1.03)
        if metric == "accuracy":
            axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        caveats = {
            "no interval: one group": any(np.isnan(row["ci_low"]) for row in self.data),
            "some replies were cut": any(row[CUT] for row in self.data),
        }
        if note := "; ".join(text for text, applies in caveats.items() if applies):
            axes.text(1, 1, note, transform=axes.transAxes, size=7, ha="right", va="bottom")


@dataclass
class Curves(Measurements):
    """A metric with its band, against k or against the share of the KV cache kept."""

    x: str = "k"
    # The column of ``data`` that holds the height of the dotted reference line.
    level: str = "chance"

    def draw(self, axes: Axes, styles: Styles) -> None:
        for depth, name in enumerate(self.methods):
            own = [row for row in self.data if row["heads"] == name]
            x, value, low, high = (
                [r[c] for r in own] for c in (self.x, "value", "ci_low", "ci_high")
            )
            colour, marker, dashes, _ = styles[name]
            axes.fill_between(x, low, high, color=colour, alpha=0.13, linewidth=0)
            if len(own) == 1:
                axes.vlines(x, low, high, color=colour)
            axes.plot(x, value, color=colour, marker=marker, ls=dashes, zorder=3 - depth / 100)
        if self.x == "k":
            ks = sorted({row["k"] for row in self.data})
            # The scale that the area under the curve is taken over.
            axes.set_xscale("function", functions=(np.log1p, np.expm1))
            axes.set_xticks(ks, [str(k) for k in ks])
            axes.xaxis.set_minor_locator(NullLocator())
            axes.set_xlabel("heads ablated (k, log scale)")
        else:
            axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
            axes.set_xlabel("KV cache bytes kept")
        if level := self.data[0].get(self.level):
            axes.axhline(level, color=INK, alpha=0.6, linewidth=0.8, linestyle=":")
            where = axes.get_yaxis_transform()
            axes.text(0.02, level + 0.01, self.level, transform=where, size=7.5, va="bottom")
        self.label(axes)


class Bars(Measurements):
    """Accuracy on each task, intact and under each set of heads."""

    @property
    def tasks(self) -> list[str]:
        return unique(row["task"] for row in self.data)

    @property
    def size(self) -> tuple[float, float]:
        return max(3.3, 0.7 + max(1.1, 0.22 * len(self.methods)) * len(self.tasks)), 2.4

    def legend_entry(self, name: str, style: Style) -> Patch:
        return Patch(**_paint(name, style), label=_short(heads_name(name), 36))

    def draw(self, axes: Axes, styles: Styles) -> None:
        labels, width = [], 0.8 / len(self.methods)
        for place, task in enumerate(self.tasks):
            group = [row for row in self.data if row["task"] == task]
            for index, row in enumerate(group):
                x = place + (index - (len(group) - 1) / 2) * width
                paint = _paint(row["heads"], styles[row["heads"]])
                axes.bar(x, row["value"], width * 0.85, **paint)
                axes.vlines(x, row["ci_low"], row["ci_high"], color=INK, linewidth=0.9)
            ks = ", ".join(str(k) for k in sorted({row["k"] for row in group} - {0}))
            base, options = parse_task(task)
            option_lines = textwrap.wrap(printable(options).replace("+", " "), 16)
            labels.append("\n".join([_short(base), *option_lines, f"k = {ks}"]))
        axes.set_xticks(range(len(labels)), labels)
        axes.set_xlim(-0.6, len(labels) - 0.4)
        self.label(axes)
        axes.set_ylim(bottom=0)


@dataclass
class HeatMap(Panel):
    detector: str
    grid: np.ndarray
    unit: str

    def draw(self, axes: Axes, styles: Styles) -> None:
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

    def rows(self) -> Data:
        return [
            {"layer": layer, self.unit: head, "score": float(score)}
            for (layer, head), score in np.ndenumerate(self.grid)
            if not np.isnan(score)
        ]


@dataclass
class ReadWrite(Panel):
    """Each head's attention contrast against its LOCOS score, with the top k of both marked."""

    reads: Scores
    writes: Scores
    k: int

    @property
    def size(self) -> tuple[float, float]:
        return 3.3, 2.9

    @property
    def methods(self) -> list[str]:
        return [self.writes.detector, self.reads.detector]

    def legend_entry(self, name: str, style: Style) -> Line2D:
        fill, label = style.colour if name == self.writes.detector else "none", f"top by {name}"
        return Line2D([], [], color=style.colour, marker=style.marker, ls="", mfc=fill, label=label)

    def draw(self, axes: Axes, styles: Styles) -> None:
        x, y, heads = self.reads.values, self.writes.values, self.writes.heads
        for line in (axes.axhline, axes.axvline):
            line(0, color=INK, alpha=0.3, linewidth=0.6)
        # Thousands of vector dots would be larger than the rest of the page.
        axes.scatter(x, y, 7, GREY, alpha=0.55, linewidths=0, rasterized=len(x) > 1000)
        writers, readers = best_first(y)[: self.k], best_first(x)[: self.k]
        axes.scatter(x[writers], y[writers], 14, styles[self.writes.detector].colour, linewidths=0)
        ring = styles[self.reads.detector]
        axes.scatter(x[readers], y[readers], 30, "none", marker=ring.marker, ec=ring.colour, lw=0.8)
        # Name the best few heads, unless the label would overlap an earlier one.
        labelled: list[np.ndarray] = []
        for i in (*writers[:4], *readers[:2]):
            place = np.array([x[i] / peak(x), y[i] / peak(y)])
            if all((np.abs(place - other) > (0.2, 0.08)).any() for other in labelled):
                labelled.append(place)
                name = str(heads[i])
                axes.annotate(name, (x[i], y[i]), (5, 3), textcoords="offset points", size=7.5)
        axes.margins(0.12)
        axes.set(xlabel="reads: attention contrast", ylabel="writes: LOCOS score")

    def rows(self) -> Data:
        return [
            head._asdict() | {s.detector: float(s.values[i]) for s in (self.reads, self.writes)}
            for i, head in enumerate(self.writes.heads)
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

    def draw(self, axes: Axes, styles: Styles) -> None:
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

    def rows(self) -> Data:
        names, shared = list(self.scores), self.shared()
        # A detector that scored fewer than k heads has fewer to share.
        chance = np.outer(shared.diagonal(), shared.diagonal()) * self.chance / self.k**2
        return [
            {"first": names[i], "second": names[j], "k": self.k, "shared": n}
            | {"chance": float(chance[i, j])}
            for (i, j), n in np.ndenumerate(shared)
        ]


def _paint(heads: str, style: Style) -> dict[str, Any]:
    fill = "none" if heads == INTACT or style.hatch else style.colour
    return {"facecolor": fill, "edgecolor": style.colour, "linewidth": 0.6, "hatch": style.hatch}


def _short(name: str, limit: int = 18) -> str:
    return printable(name if len(name) <= limit else f"…{name[1 - limit :]}")
