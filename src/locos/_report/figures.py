"""Turning charts into files for a paper, and into SVG for the page."""

import io
import math
import re
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import style
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from locos._files import write_atomic, write_csv
from locos._report.analyses import rows_by_name
from locos._report.charts import Chart, charts, heat_maps
from locos._report.looks import INK, looks
from locos._report.panels import Bars, Looks, Panel, Rows
from locos._report.score_panels import ReadWrite
from locos._report.subjects import load
from locos._report.words import heads_name, printable
from locos._run.folder import Run

_COLUMNS = 3
_STYLE = {
    "font.size": 8.5,
    "axes.titlesize": 8.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.linewidth": 0.6,
    "axes.axisbelow": True,
    "lines.linewidth": 1.5,
    "lines.markersize": 4.5,
    "grid.alpha": 0.12,
    "hatch.linewidth": 0.6,
    "legend.frameon": False,
    "legend.columnspacing": 1.1,
    "legend.handletextpad": 0.5,
    **{f"{part}color": INK for part in ("text.", "axes.edge", "axes.label", "xtick.", "ytick.")},
    "grid.color": INK,
    # A dollar sign in a name is not mathematics.
    "text.parse_math": False,
    # Publishers refuse Type 3 fonts.
    "pdf.fonttype": 42,
    "svg.hashsalt": "locos",
}
# Without dates, the same run gives the same bytes.
_METADATA: dict[str, dict[str, Any]] = {
    "pdf": {"CreationDate": None},
    "svg": dict.fromkeys(("Date", "Creator", "Format", "Type")),
    "png": {},
}


def write_figures(runs: Sequence[Run], folder: Path) -> list[Path]:
    """Write each figure as PDF, SVG and PNG, with its data and the statistics as CSV."""
    subjects = load(runs)
    every = [*heat_maps(subjects), *charts(subjects)]
    chosen = looks_for(every)
    files = []
    for chart in every:
        with _styled():
            figure = _paper_figure(chart, chosen)
            for form in _METADATA:
                files.append(folder / f"{chart.name}.{form}")
                write_atomic(files[-1], _saved(figure, form))
                figure.set_layout_engine("none")
        rows = [
            {"panel": panel.title.replace("\n", "; "), **row}
            for panel in chart.panels
            for row in panel.rows()
        ]
        files.append(_write_rows(folder / f"{chart.name}.csv", rows))
    tables: dict[str, Rows] = {}
    for subject in subjects:
        for name, rows in rows_by_name(subject).items():
            tables.setdefault(name, []).extend({"run": subject.label, **row} for row in rows)
    return files + [_write_rows(folder / f"{name}.csv", rows) for name, rows in tables.items()]


def _write_rows(file: Path, rows: Rows) -> Path:
    header = list(dict.fromkeys(column for row in rows for column in row))
    write_csv(file, header, ([row.get(column, "") for column in header] for row in rows))
    return file


def looks_for(every: Sequence[Chart]) -> Looks:
    return looks(name for chart in every for name in chart.methods)


def inline_svg(chart: Chart, panel: Panel, chosen: Looks) -> str:
    """One panel with its legend and no title, so that a page can wrap panels to its width."""
    with _styled({"svg.fonttype": "none"}), warnings.catch_warnings():
        # The browser sets the text, in fonts of its own.
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        figure = _figure([panel], chart.methods, chosen, columns=1)
        svg = _saved(figure, "svg", transparent=True).decode()
    svg = svg[svg.index("<svg") :]
    # Group ids would repeat from panel to panel.
    return re.sub(r'<g id="[^"]*"', "<g", svg).replace(f": {INK}", ": currentColor")


def _paper_figure(chart: Chart, chosen: Looks) -> Figure:
    columns = 2 if len(chart.panels) == 4 else min(_COLUMNS, len(chart.panels))
    return _figure(chart.panels, chart.methods, chosen, columns, titled=True)


def _figure(
    panels: Sequence[Panel], methods: list[str], chosen: Looks, columns: int, titled: bool = False
) -> Figure:
    rows = math.ceil(len(panels) / columns)
    width, height = (max(side) for side in zip(*(panel.size for panel in panels), strict=True))
    labels = [_legend_label(panels[0], name) for name in methods]
    per_line = _legend_columns(labels, columns * width)
    legend_height = 0.18 * math.ceil(len(labels) / per_line)
    size = (columns * width, rows * (height + 0.3 * titled) + legend_height)
    figure = Figure(size, layout="constrained")
    for place, panel in enumerate(panels, 1):
        axes = figure.add_subplot(rows, columns, place)
        panel.draw(axes, chosen)
        if titled:
            axes.set_title("\n".join(textwrap.fill(line, 42) for line in panel.title.split("\n")))
    if methods:
        handles = [_legend_handle(panels[0], name, chosen) for name in methods]
        figure.legend(handles, labels, loc="outside lower center", ncols=per_line, borderpad=0)
    return figure


def _legend_columns(labels: list[str], inches: float) -> int:
    """As many as fit, by an estimate: a key takes 0.42 inches and a letter 0.068."""
    lengths = np.array([len(label) for label in labels])
    for columns in range(len(labels), 1, -1):
        if sum(0.42 + 0.068 * part.max() for part in np.array_split(lengths, columns)) <= inches:
            return math.ceil(len(labels) / math.ceil(len(labels) / columns))
    return 1


def _legend_label(panel: Panel, name: str) -> str:
    label = printable(heads_name(name))
    label = label if len(label) <= 36 else f"…{label[-35:]}"
    return f"top by {label}" if isinstance(panel, ReadWrite) else label


def _legend_handle(panel: Panel, name: str, chosen: Looks) -> Line2D | Patch:
    look = chosen[name]
    if isinstance(panel, Bars):
        return Patch(**Bars.paint(name, look))
    line = Line2D([], [], color=look.colour, marker=look.marker, linestyle=look.dashes)
    if isinstance(panel, ReadWrite):
        line.set(linestyle="none", fillstyle="full" if name == "locos" else "none")
    return line


def _saved(figure: Figure, form: str, transparent: bool = False) -> bytes:
    file = io.BytesIO()
    figure.savefig(file, format=form, dpi=300, metadata=_METADATA[form], transparent=transparent)
    return file.getvalue()


@contextmanager
def _styled(extra: dict[str, Any] | None = None) -> Iterator[None]:
    """Fonts and file options have no object API, so they are set for the block and put back."""
    with style.context(["default", _STYLE, extra or {}]):
        yield
