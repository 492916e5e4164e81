"""The kinds of panel that figures are made of. Each draws itself and gives its numbers."""

import textwrap
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import cycle
from typing import Any, ClassVar, NamedTuple

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap, to_rgba
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from locos._names import CIRCUIT, INTACT, KEEP_ONLY, parse_task, without_probe_set
from locos._report.formatting import Data, metric_name, plain_name, printable
from locos._report.results import unique
from locos._run.records import CUT
from locos._run.scores import Scores
from locos._stats import best_first, peak, top_set

# The page swaps this for its own text colour, which follows the reader's theme.
INK = "#1f2329"
GREY, POSITIVE, NEGATIVE = "#8a8f98", "#d55e00", "#0072b2"


class Style(NamedTuple):
    colour: str
    marker: str
    dashes: Any
    hatch: str
    label: str = ""

    @property
    def line(self) -> dict[str, Any]:
        return {"color": self.colour, "marker": self.marker, "ls": self.dashes}

    @property
    def bar(self) -> dict[str, Any]:
        fill = "none" if self.colour == INK else self.colour
        return {"facecolor": fill, "edgecolor": INK, "linewidth": 0.5, "hatch": self.hatch}


Styles = Mapping[str, Style]
# In greyscale, the paper's rankings still differ: in lightness, marker, dashes and hatching.
_STYLES = {
    INTACT: Style(INK, "s", (0, (1, 1)), ""),
    "locos": Style(POSITIVE, "o", "-", ""),
    CIRCUIT: Style("#c2298a", "P", (0, (8, 0.7)), "++"),
    "attention": Style("#5cc29c", "s", (0, (6, 1.5)), "++++"),
    "wu": Style("#6bbcee", "D", (0, (4, 1, 1, 1)), "////"),
    "wu@niah": Style("#2257a8", "^", (0, (1, 1)), r"\\\\"),
    "bottom": Style("#7445b5", "v", (0, (4, 1, 1, 1, 1, 1)), "----"),
    "random": Style(GREY, "x", (0, (3, 2)), "xxxx"),
    "layer-random": Style("#c9b48e", "+", (0, (8, 2)), "...."),
}
# For other rankings. The lists differ in length, so a repeated colour gets another marker.
_OTHERS = (
    ["#e6b400", "#117733", "#e58fc0", "#a8326e", "#44aa99", "#8c6218", "#999933", "#ee8866"],
    "P<*>Xphd8",
    [(0, (2, 1)), "-", (0, (6, 1, 2, 1)), (0, (1, 2)), (0, (10, 1))],
    ["||||", "oo", "//", "**", "xx", "--", "OO"],
)
_BOUNDS: dict[str, dict[str, Any]] = {
    "intact": {"color": INK, "linewidth": 0.8, "ls": (0, (5, 2))},
    "no_head": {"color": INK, "linewidth": 0.8, "ls": (0, (1, 1.5))},
}


def series_styles(names: Iterable[str], probes: str = "") -> Styles:
    """The paper's rankings and the controls always look the same, and no two rankings do.

    Beside ``wu@niah``, the label of ``wu`` names ``probes``, the set that it was scored on.
    """
    names = set(names)
    others = zip(sorted(names - _STYLES.keys()), *map(cycle, _OTHERS), strict=False)
    styles = _STYLES | {name: Style(*look) for name, *look in others}
    twins = {without_probe_set(name) for name in names if "@" in name and probes}
    labels = {n: _short(plain_name(f"{n}@{probes}" if n in twins else n), 36) for n in styles}
    return {name: style._replace(label=labels[name]) for name, style in styles.items()}


@dataclass
class Panel(ABC):
    # The run's label and, on a second line, what the panel shows of it.
    title: str
    # The share of its width that it needs in print, where three may stand side by side.
    squeeze: ClassVar[float] = 1

    @property
    def size(self) -> tuple[float, float]:
        """Width and height in inches. It fits one column of a two-column paper, or a phone."""
        return 3.3, 2.4

    @property
    def methods(self) -> list[str]:
        """The rankings that it draws."""
        return []

    def legend(self, styles: Styles) -> Mapping[str, Artist]:
        """Panels of one figure share the entries that have the same key."""
        return {n: Line2D([], [], **styles[n].line, label=styles[n].label) for n in self.methods}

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

    def series(self, name: str, x: str) -> list[list[Any]]:
        own = [row for row in self.data if row["heads"] == name]
        return [[row[column] for row in own] for column in (x, "value", "ci_low", "ci_high")]

    def label(self, axes: Axes) -> None:
        metric = self.data[0]["metric"]
        axes.set_ylabel(printable(metric_name(metric)))
        axes.grid(axis="y")
        axes.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
        if metric in ("accuracy", "rouge_l"):
            top = axes.dataLim.ymax or 1
            axes.set_ylim(-0.04 * top, 1.06 * top)
        if metric == "accuracy":
            axes.yaxis.set_major_formatter(_percent)
        if metric == "kl" and self.data[0].get("mode") != KEEP_ONLY:
            axes.set_yscale("symlog", linthresh=0.001, linscale=0.5)
            axes.set_ylim(0, 2 * max(axes.dataLim.ymax, 0.001))
            axes.yaxis.set_major_formatter("{x:g}")
        caveats = {
            "no interval: one group": any(np.isnan(row["ci_low"]) for row in self.data),
            "some replies were cut": any(row.get(CUT) for row in self.rows()),
        }
        if note := "; ".join(text for text, applies in caveats.items() if applies):
            axes.text(1, 1, note, transform=axes.transAxes, size=6.5, ha="right", va="bottom")


@dataclass
class Curves(Measurements):
    """A metric with its band, against k or against the share of the KV cache kept."""

    x: str = "k"
    # The column of ``data`` that holds the height of the dotted reference line.
    level: str = "chance"
    # By their name in the legend, points that were measured under another scope.
    points: Mapping[str, Data] = field(default_factory=dict)
    squeeze = 0.7

    def rows(self) -> Data:
        return self.data + [row for rows in self.points.values() for row in rows]

    def legend(self, styles: Styles) -> Mapping[str, Artist]:
        names = [*self.points, *("plan" for row in self.data if row.get("plan"))]
        rings = {name: Line2D([], [], **_ring(INK), ls="", label=name) for name in names}
        return {**super().legend(styles), **rings}

    def draw(self, axes: Axes, styles: Styles) -> None:
        for depth, name in enumerate(self.methods):
            x, value, low, high = self.series(name, self.x)
            # Many dark bands would hide the lines.
            alpha = 0.5 / max(len(self.methods), 3)
            if np.isfinite(low).any():
                axes.fill_between(x, low, high, color=styles[name].colour, alpha=alpha, linewidth=0)
            if len(x) == 1:
                axes.vlines(x, low, high, color=styles[name].colour)
            axes.plot(x, value, **styles[name].line, zorder=3 - depth / 100)
        for row in self.rows()[len(self.data) :]:
            colour, marker, *_ = styles[row["heads"]]
            axes.vlines(row["k"], row["ci_low"], row["ci_high"], color=colour, linewidth=0.9)
            for look in (_ring(colour), {"color": colour, "marker": marker}):
                axes.plot(row["k"], row["value"], **look, zorder=4, clip_on=False)
        for row in (row for row in self.data if row.get("plan")):
            axes.plot(row[self.x], row["value"], **_ring(INK), zorder=4, clip_on=False)
        if self.x == "k":
            # The scale that the area under the curve is taken over.
            axes.set_xscale("function", functions=(np.log1p, np.expm1))
            ks = sorted({row["k"] for row in self.rows()})
            _label_ks(axes, ks, ks, np.log1p(ks))
            axes.set_xlabel("heads ablated (k, log scale)")
        else:
            axes.xaxis.set_major_formatter(_percent)
            axes.set_xlabel("bytes, against 16 bits")
        if level := self.data[0].get(self.level):
            axes.axhline(level, color=INK, alpha=0.6, linewidth=0.6, linestyle=":")
            where = axes.get_yaxis_transform()
            axes.text(0.02, level, self.level, transform=where, size=7, va="bottom")
        self.label(axes)


@dataclass
class Bounded(Curves):
    """Curves between two levels: the intact model's, and that with no head seeing the evidence."""

    bounds: Mapping[str, float] = field(default_factory=dict)
    # The top of the axis, where two panels stand side by side.
    top: float = 0
    squeeze = 1

    def rows(self) -> Data:
        return [row | dict(self.bounds) for row in self.data]

    def legend(self, styles: Styles) -> Mapping[str, Artist]:
        lines = {n: Line2D([], [], **_BOUNDS[n], label=n.replace("_", " ")) for n in self.bounds}
        return {**super().legend(styles), **lines}

    def draw(self, axes: Axes, styles: Styles) -> None:
        for name, level in self.bounds.items():
            axes.axhline(level, **_BOUNDS[name])
        axes.update_datalim([(0, self.top)])
        super().draw(axes, styles)
        if self.data[0]["mode"] == KEEP_ONLY:
            axes.set_xlabel("heads that see the evidence (k, log scale)")


@dataclass
class Dissociation(Measurements):
    """Lines of the dissociation score against k, above bars of parametric accuracy."""

    bars: Data
    squeeze = 0.7
    size = 3.3, 2.7

    def rows(self) -> Data:
        return self.data + self.bars

    def legend(self, styles: Styles) -> Mapping[str, Any]:
        lines = super().legend(styles)
        bars = {n: Patch(**styles[n].bar, label=styles[n].label) for n in (INTACT, *lines)}
        return {n: (bar, lines[n]) if n in lines else bar for n, bar in bars.items()}

    def draw(self, axes: Axes, styles: Styles) -> None:
        ks = sorted({0, *(row["k"] for row in self.rows())})
        for depth, name in enumerate(self.methods):
            # The score is 0 by definition where nothing is ablated.
            k, value, low, high = ([0, *column] for column in self.series(name, "k"))
            x = np.searchsorted(ks, k)
            axes.fill_between(x, low, high, color=styles[name].colour, alpha=0.12, linewidth=0)
            axes.plot(x, value, **styles[name].line, zorder=3 - depth / 100)
        self.label(axes)
        # The lines take the upper part of the panel and the bars the lower, so that neither hides.
        bottom, top = axes.get_ylim()
        axes.set_yticks([tick for tick in axes.get_yticks() if bottom <= tick <= top])
        axes.set_ylim(bottom - 0.65 * (top - bottom), top)
        axes.spines.left.set_bounds(bottom, top)
        lower = axes.twinx()
        _draw_bars(lower, [[row for row in self.bars if row["k"] == k] for k in ks], styles)
        lower.set(ylim=(0, 2.9), yticks=[0, 0.5, 1], xlim=(-0.4, len(ks) - 0.45))
        lower.yaxis.set(ticks_position="left", label_position="left", major_formatter=_percent)
        # In a row of panels, the bars need the room that repeated labels would take.
        is_first = (place := axes.get_subplotspec()) is None or place.is_first_col()
        axes.set_ylabel(axes.get_ylabel().replace(" (", "\n(") * is_first, y=0.7)
        lower.set_ylabel("parametric\naccuracy" * is_first, y=0.17)
        lower.spines.left.set_bounds(0, 1)
        _label_ks(axes, ks, range(len(ks)), np.arange(len(ks)))
        axes.set_xlabel("heads ablated (k)")


class Bars(Measurements):
    """Accuracy on each task, intact and under each set of heads."""

    @property
    def tasks(self) -> list[str]:
        return unique(row["task"] for row in self.data)

    @property
    def size(self) -> tuple[float, float]:
        return max(3.3, 0.7 + max(1.1, 0.12 * len(self.methods)) * len(self.tasks)), 2.4

    def legend(self, styles: Styles) -> Mapping[str, Artist]:
        bars = {n: Patch(**styles[n].bar, label=styles[n].label) for n in self.methods}
        whiskers = {"95% interval": 0.7}
        if any(row["runs"] > 1 for row in self.data):
            whiskers["SD over runs"] = 2.5
        return bars | {n: Line2D([], [], color=INK, lw=lw, label=n) for n, lw in whiskers.items()}

    def draw(self, axes: Axes, styles: Styles) -> None:
        groups = [[row for row in self.data if row["task"] == task] for task in self.tasks]
        _draw_bars(axes, groups, styles)
        names, labels = [parse_task(task) for task in self.tasks], []
        for (base, options), group in zip(names, groups, strict=True):
            # How a task was sampled or graded is named only to tell it from another.
            is_repeated = sum(other.base == base for other in names) > 1
            name = _short(plain_name(base), 30) + printable(options).replace("+", " ") * is_repeated
            ks = ", ".join(str(k) for k in sorted({row["k"] for row in group} - {0}))
            lines = (line for part in name.split(", ") for line in textwrap.wrap(part, 17))
            labels.append("\n".join([*lines, f"k = {ks}, n = {group[0]['n']:,}"]))
        axes.set_xticks(range(len(labels)), labels, size=7.5)
        axes.set_xlim(-0.55, len(labels) - 0.45)
        self.label(axes)
        axes.set_ylim(bottom=0)


@dataclass
class Binned(Measurements):
    """Accuracy in each bin of length or depth, with its number of trials."""

    across: str

    def draw(self, axes: Axes, styles: Styles) -> None:
        trials = {row["bin"]: row["n"] for row in self.data}
        for index, name in enumerate(self.methods):
            bins, value, low, high = self.series(name, "bin")
            # Side by side, since equal accuracies would hide each other.
            x = [[*trials].index(b) + 0.1 * (index - (len(self.methods) - 1) / 2) for b in bins]
            axes.vlines(x, low, high, color=styles[name].colour, linewidth=0.8, alpha=0.6)
            axes.plot(x, value, **styles[name].line)
        axes.set_xticks(range(len(trials)), [f"{b}\nn = {n:,}" for b, n in trials.items()], size=7)
        axes.set(xlabel=self.across, xlim=(-0.4, len(trials) - 0.6))
        self.label(axes)


@dataclass
class Trajectory(Panel):
    """A change from the first run to each of the others, in the order given."""

    data: Data

    def draw(self, axes: Axes, styles: Styles) -> None:
        runs, change, low, high = (
            [row[column] for row in self.data] for column in ("run", "change", "ci_low", "ci_high")
        )
        x, metric = range(len(runs)), self.data[0]["metric"]
        axes.axhline(0, color=INK, alpha=0.3, linewidth=0.6)
        axes.vlines(x, low, high, color=NEGATIVE, linewidth=0.9)
        axes.plot(x, change, color=NEGATIVE, marker="o")
        axes.set_xticks(x, map(_short, runs), rotation=25, ha="right", rotation_mode="anchor")
        axes.set_ylabel(textwrap.fill(f"change in {metric_name(metric)}", 20))
        if metric == "accuracy":
            axes.yaxis.set_major_formatter(_percent)

    def rows(self) -> Data:
        return self.data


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
        axes.figure.colorbar(image, ax=axes, label=_short(plain_name(self.detector), 28))
        axes.set(xlabel="layer", ylabel=self.unit.replace("kv_", "KV "))
        axes.spines[:].set_visible(True)
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))

    def rows(self) -> Data:
        return [
            {"detector": self.detector, "layer": layer, self.unit: head, "score": float(score)}
            for (layer, head), score in np.ndenumerate(self.grid)
            if not np.isnan(score)
        ]


@dataclass
class ReadWrite(Panel):
    """Each head's attention contrast against its LOCOS score, with the top k of both marked."""

    reads: Scores
    writes: Scores
    k: int
    size = 3.3, 2.9

    @property
    def methods(self) -> list[str]:
        return [self.writes.detector, self.reads.detector]

    def legend(self, styles: Styles) -> Mapping[str, Artist]:
        return {
            name: Line2D([], [], c=colour, marker=marker, ls="", mfc=fill, label=f"top by {name}")
            for name, fill in zip(self.methods, (None, "none"), strict=True)
            for colour, marker, *_ in [styles[name]]
        }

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


def _draw_bars(axes: Axes, groups: Sequence[Data], styles: Styles) -> None:
    """A group of bars at each of 0, 1, 2 and so on."""
    width = 0.8 / max(map(len, groups))
    for place, group in enumerate(groups):
        for index, row in enumerate(group):
            x, value = place + (index - (len(group) - 1) / 2) * width, row["value"]
            axes.bar(x, value, width * 0.85, **styles[row["heads"]].bar)
            axes.vlines(x, row["ci_low"], row["ci_high"], color=INK, linewidth=0.7)
            if deviation := row.get("sd"):
                axes.vlines(x, value - deviation, value + deviation, color=INK, linewidth=2.5)


def _label_ks(axes: Axes, ks: Sequence[int], ticks: Sequence[int], places: np.ndarray) -> None:
    """A tick for each k. From the largest down, a label is left out if it would touch the last."""
    labels, last = [""] * len(ks), np.inf
    for i in reversed(range(len(ks))):
        if last - places[i] >= 0.05 * len(str(ks[-1])) * places[-1]:
            labels[i], last = str(ks[i]), places[i]
    axes.set_xticks(ticks, labels)


def _ring(colour: str) -> dict[str, Any]:
    return {"marker": "o", "ms": 11, "mfc": "none", "mec": colour, "mew": 1.3}


def _percent(share: float, _: object) -> str:
    return f"{100 * share:g}%"


def _short(name: str, limit: int = 18) -> str:
    return printable(name if len(name) <= limit else f"…{name[1 - limit :]}")
