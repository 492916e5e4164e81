"""The kinds of panel that figures are made of. Each draws itself and gives its data as rows."""

import textwrap
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import NullLocator, PercentFormatter

from locos._report.looks import INK, Look
from locos._report.words import METRICS, printable
from locos._run.records import INTACT, AblationRow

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
            # The scale that the area under the curve is taken over.
            axes.set_xscale("function", functions=(np.log1p, np.expm1))
            axes.set_xticks(ks, [str(k) for k in ks])
            axes.xaxis.set_minor_locator(NullLocator())
            axes.set_xlabel("heads ablated (k, log scale)")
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
            labels.append("\n".join([*_task_lines(task), f"k = {ks}"]))
        axes.set_xticks(range(len(labels)), labels)
        axes.set_xlim(-0.6, len(labels) - 0.4)
        _metric_axis(axes, "accuracy")
        axes.set_ylim(bottom=0)

    def rows(self) -> Rows:
        return [row.model_dump() for row in self.results]


def _metric_axis(axes: Axes, metric: str) -> None:
    axes.set_ylabel(METRICS[metric])
    axes.grid(axis="y")
    if metric in ("accuracy", "rouge_l"):
        axes.set_ylim(-0.03, 1.03)
    if metric == "accuracy":
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))


def _task_lines(task: str) -> list[str]:
    """babilong:steps+thinking+T0.6:qa2 as the task with its kind, and then its options."""
    name, _, rest = task.partition("+")
    options, colon, kind = rest.partition(":")
    return [short(name + colon + kind), *textwrap.wrap(printable(options).replace("+", " "), 16)]


def short(name: str) -> str:
    return printable(name if len(name) <= 18 else f"…{name[-17:]}")
