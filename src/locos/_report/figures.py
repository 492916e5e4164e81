"""Turning charts into files for a paper, and into SVG for the page."""

import io
import math
import re
import textwrap
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from markupsafe import Markup
from matplotlib import style
from matplotlib.figure import Figure

from locos._files import csv_bytes, has_checksum, write_with_checksum
from locos._report import analyses
from locos._report.charts import Chart, charts, heat_maps
from locos._report.panels import INK, Looks, Panel, looks
from locos._report.subjects import load
from locos._report.tables import Data
from locos._run.claiming import require_replaceable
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
_INLINE = {"svg.fonttype": "none", "savefig.transparent": True}
# Without dates, the same run gives the same bytes.
_METADATA: dict[str, dict[str, Any]] = {
    "pdf": {"CreationDate": None},
    "svg": dict.fromkeys(("Date", "Creator", "Format", "Type")),
    "png": {},
}


def write_figures(runs: Sequence[Run], folder: Path, overwrite: bool, page: Path) -> list[Path]:
    """Write each figure as PDF, SVG and PNG, with its data and the statistics as CSV."""
    subjects = load(runs)
    every = [*heat_maps(subjects), *charts(subjects)]
    chosen = looks(name for chart in every for name in chart.methods)
    tables: dict[str, Data] = analyses.by_key(analyses.between_runs(subjects))
    for chart in every:
        titled = [(panel.title.replace("\n", "; "), panel.rows()) for panel in chart.panels]
        tables[chart.name] = [{"panel": title, **row} for title, rows in titled for row in rows]
    for subject in subjects:
        for name, rows in analyses.by_key(analyses.of_run(subject)).items():
            tables.setdefault(name, []).extend({"run": subject.label, **row} for row in rows)
    files = [folder / f"{chart.name}.{form}" for chart in every for form in _METADATA]
    files += [folder / f"{name}.csv" for name in tables]
    for file in files:
        require_replaceable(file, has_checksum, overwrite, [page, *(run.path for run in runs)])
    for chart in every:
        figure = paper_figure(chart, chosen)
        for form in _METADATA:
            write_with_checksum(folder / f"{chart.name}.{form}", _saved(figure, form))
            figure.set_layout_engine("none")
    for name, rows in tables.items():
        header = list(dict.fromkeys(column for row in rows for column in row))
        cells = ([row.get(column) for column in header] for row in rows)
        write_with_checksum(folder / f"{name}.csv", csv_bytes(header, cells))
    return files


def inline_svgs(every: Sequence[Chart]) -> list[tuple[Chart, list[Markup]]]:
    """Each panel with its legend and no title, so that a page can wrap panels to its width."""
    chosen = looks(name for chart in every for name in chart.methods)

    def drawn(chart: Chart, panel: Panel) -> Markup:
        with warnings.catch_warnings():
            # The browser sets the text, in fonts of its own.
            warnings.filterwarnings("ignore", "Glyph .* missing from")
            figure = _figure([panel], chart.methods, chosen, columns=1)
            svg = _saved(figure, "svg", _INLINE).decode()
        # Group ids would repeat from panel to panel. matplotlib has escaped the text.
        svg = re.sub(r'<g id="[^"]*"', "<g", svg[svg.index("<svg") :])
        return Markup(svg.replace(f": {INK}", ": currentColor"))

    return [(chart, [drawn(chart, panel) for panel in chart.panels]) for chart in every]


def paper_figure(chart: Chart, chosen: Looks) -> Figure:
    columns = 2 if len(chart.panels) == 4 else min(_COLUMNS, len(chart.panels))
    return _figure(chart.panels, chart.methods, chosen, columns, titled=True)


def _figure(
    panels: Sequence[Panel], methods: list[str], chosen: Looks, columns: int, titled: bool = False
) -> Figure:
    rows = math.ceil(len(panels) / columns)
    width, height = (max(side) for side in zip(*(panel.size for panel in panels), strict=True))
    # Fonts and file options have no object API, so they are set for the block and put back.
    with style.context(["default", _STYLE]):
        keys = [panels[0].key(name, chosen[name]) for name in methods]
        labels = [str(key.get_label()) for key in keys]
        per_line = _legend_columns(labels, columns * width)
        legend_height = 0.18 * math.ceil(len(labels) / per_line)
        size = (columns * width, rows * (height + 0.3 * titled) + legend_height)
        figure = Figure(size, layout="constrained")
        for place, panel in enumerate(panels, 1):
            axes = figure.add_subplot(rows, columns, place)
            panel.draw(axes, chosen)
            if titled:
                lines = (textwrap.fill(line, 42) for line in panel.title.split("\n"))
                axes.set_title("\n".join(lines), pad=11)
        if methods:
            figure.legend(keys, labels, loc="outside lower center", ncols=per_line, borderpad=0)
    return figure


def _legend_columns(labels: list[str], inches: float) -> int:
    """As many as fit, by an estimate: a key takes 0.42 inches and a letter 0.068."""
    lengths = np.array([len(label) for label in labels])
    for columns in range(len(labels), 1, -1):
        if sum(0.42 + 0.068 * part.max() for part in np.array_split(lengths, columns)) <= inches:
            return math.ceil(len(labels) / math.ceil(len(labels) / columns))
    return 1


def _saved(figure: Figure, form: str, *styles: dict[str, Any]) -> bytes:
    file = io.BytesIO()
    with style.context(["default", _STYLE, *styles]):
        figure.savefig(file, format=form, dpi=300, metadata=_METADATA[form])
    return file.getvalue()
