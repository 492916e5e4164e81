"""Charts drawn as files for a paper, or as SVG for a page."""

import io
import math
import re
import textwrap
import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path, PurePath
from typing import Any

import numpy as np
from markupsafe import Markup
from matplotlib import style
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.legend_handler import HandlerTuple
from matplotlib.textpath import text_to_path

from locos._errors import InputError, warn
from locos._files import csv_bytes, has_checksum, write_with_checksum
from locos._report.charts import Chart, charts, curves, heat_maps, probe_set
from locos._report.circuit import Circuit
from locos._report.formatting import (
    Data,
    mode_contrast,
    printable,
    task_name,
)
from locos._report.panels import (
    INK,
    Panel,
    Styles,
    series_styles,
)
from locos._report.results import (
    RunReport,
    by_mode,
    load_reports,
    unique,
    whole_tasks,
)
from locos._report.tables import between_runs, by_key, run_statistics
from locos._run.folder import Run
from locos._run.outputs import require_replaceable
from locos._run.records import AblationRow, PathRow, Sender

# The subfolder for everything but the paper's five figures and the two of a circuit.
_MORE = "more"
# The width of a paper's text, in inches.
_PAGE_WIDTH = 7.0
_STYLE = {
    "font.size": 8.5,
    "axes.titlesize": 8,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.linewidth": 0.6,
    "axes.axisbelow": True,
    "lines.linewidth": 1.5,
    "lines.markersize": 4.5,
    "grid.alpha": 0.12,
    "hatch.linewidth": 0.6,
    "figure.constrained_layout.h_pad": 0.07,
    "legend.frameon": False,
    "legend.fontsize": 8,
    "legend.borderpad": 0,
    "legend.handlelength": 3,
    "legend.columnspacing": 1.1,
    "legend.handletextpad": 0.5,
    **{f"{part}color": INK for part in ("text.", "axes.edge", "axes.label", "xtick.", "ytick.")},
    "grid.color": INK,
    # A dollar sign in a name must not start a formula.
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


def printed(reports: Sequence[RunReport]) -> dict[PurePath, list[Panel]]:
    """The panels of each file: first the paper's five figures, with one panel a run."""
    left = [*charts(reports), *heat_maps(reports)]
    # The paper measures ROUGE-L. Other runs lead with accuracy, as their verdicts do.
    follows_paper = all(report.run.manifest.settings.get("preset") for report in reports)
    files: dict[PurePath, list[Panel]] = {}
    for question in ("rq1", "rq2", "rq3", "rq4", "rq5"):
        if own := [chart for chart in left if chart.name.startswith(question)]:
            chart = min(own, key=lambda chart: chart.name.endswith("accuracy") == follows_paper)
            firsts = {panel.title.partition("\n")[0]: panel for panel in reversed(chart.panels)}
            files[PurePath(chart.name)] = [*firsts.values()][::-1]
            others = [panel for panel in chart.panels if panel not in firsts.values()]
            left[left.index(chart)] = replace(chart, panels=others, file="other-sweeps")
    for chart in left:
        for panel in chart.panels:
            titled = replace(panel, title=f"{panel.title}\n{chart.title}") if chart.file else panel
            folder = "" if chart.name in ("necessity-sufficiency", "circuit") else _MORE
            files.setdefault(PurePath(folder, chart.file or chart.name), []).append(titled)
    return files


def write_figures(runs: Sequence[Run], folder: Path, overwrite: bool, page: Path) -> list[Path]:
    """Write each figure with its data, and the statistics as CSV."""
    reports = load_reports(runs)
    figures = {folder / name: panels for name, panels in printed(reports).items()}
    names = (name for panels in figures.values() for panel in panels for name in panel.methods)
    styles = series_styles(names, probe_set(reports))
    csvs: dict[Path, Data] = {}
    for path, panels in figures.items():
        titled = [(panel.title.replace("\n", "; "), panel.rows()) for panel in panels]
        csvs[path] = [{"panel": title, **row} for title, rows in titled for row in rows]
    csvs |= {folder / _MORE / name: rows for name, rows in by_key(between_runs(reports)).items()}
    for report in reports:
        for name, rows in run_statistics(report).items():
            labelled = ({"run": report.label, **row} for row in rows)
            csvs.setdefault(folder / _MORE / name, []).extend(labelled)
    forms = {path: _METADATA if path.parent == folder else ("pdf", "png") for path in figures}
    files = [
        path.with_suffix(f".{form}") for path in csvs for form in (*forms.get(path, ()), "csv")
    ]
    for file in files:
        require_replaceable(file, has_checksum, overwrite, [page, *(run.path for run in runs)])
    for path, panels in figures.items():
        figure = _figure(panels, styles)
        for form in forms[path]:
            write_with_checksum(path.with_suffix(f".{form}"), _saved(figure, form))
            figure.set_layout_engine("none")  # The other formats reuse the first layout.
    for path, rows in csvs.items():
        header = unique(column for row in rows for column in row)
        cells = ([row.get(column) for column in header] for row in rows)
        write_with_checksum(path.with_suffix(".csv"), csv_bytes(header, cells))
    present = (*folder.glob("*.pdf"), *folder.glob(f"{_MORE}/*.pdf"))
    if stale := sorted(f.stem for f in present if f not in files and has_checksum(f)):
        warn(f"{folder} still holds figures of an earlier report: {', '.join(stale)}.")
    return files


def inline_svgs(
    all_charts: Sequence[Chart], reports: Sequence[RunReport] = ()
) -> list[tuple[Chart, list[Markup]]]:
    """An SVG for each panel, with a legend and no title, so that a page can reflow the panels."""
    styles = series_styles((n for chart in all_charts for n in chart.methods), probe_set(reports))

    def drawn(panel: Panel) -> Markup:
        with warnings.catch_warnings():
            # The browser draws the text with its own fonts.
            warnings.filterwarnings("ignore", "Glyph .* missing from")
            figure = _figure([panel], styles, titled=False)
            svg = _saved(figure, "svg", _INLINE).decode()
        # Group ids would repeat from panel to panel. matplotlib has escaped the text.
        svg = re.sub(r'<g id="(heads?):', r'<g data-\1="', svg)
        svg = re.sub(r'<g id="[^"]*"', "<g", svg[svg.index("<svg") :])
        return Markup(svg.replace(f": {INK}", ": currentColor"))

    return [(chart, [drawn(panel) for panel in chart.panels]) for chart in all_charts]


def _figure(panels: Sequence[Panel], styles: Styles, titled: bool = True) -> Figure:
    """As many panels in a row as a paper's page has room for, above one legend."""
    width, height = (max(side) for side in zip(*(panel.size for panel in panels), strict=True))
    most = int(_PAGE_WIDTH / max(panel.size[0] * panel.squeeze for panel in panels)) or 1
    rows = math.ceil(len(panels) / most)
    columns = math.ceil(len(panels) / rows)
    width = min(width, _PAGE_WIDTH / columns) if columns > 1 else width
    titles = [
        "\n".join(textwrap.fill(line, int(15 * (width - 0.5))) for line in panel.title.split("\n"))
        for panel in panels
    ]
    height += titled * 0.14 * max(title.count("\n") + 1 for title in titles)
    # Some options exist only as global rcParams, so they are set for this block alone.
    with style.context(["default", _STYLE]):
        entries = {name: key for panel in panels for name, key in panel.legend(styles).items()}
        keys = [entries[name] for name in sorted(entries, key=lambda name: name not in styles)]
        labels = [str((key[0] if isinstance(key, tuple) else key).get_label()) for key in keys]
        per_line = _legend_columns(labels, columns * width)
        legend_height = 0.18 * math.ceil(len(labels) / per_line)
        figure = Figure((columns * width, rows * height + legend_height), layout="constrained")
        for place, (panel, title) in enumerate(zip(panels, titles, strict=True), 1):
            axes = figure.add_subplot(rows, columns, place)
            panel.draw(axes, styles)
            if titled:
                axes.set_title(title, pad=10)
        if keys:
            # A tuple is a bar and a line, side by side.
            options = {"ncols": per_line, "handler_map": {tuple: HandlerTuple(None)}}
            figure.legend(keys, labels, loc="outside lower center", **options)
    return figure


def _legend_columns(labels: list[str], inches: float) -> int:
    """How many legend columns fit, if a symbol and its margins take 0.52 inches."""
    measure, font = text_to_path.get_text_width_height_descent, FontProperties(size=8)
    widths = np.array([0.52 + measure(label, font, ismath=False)[0] / 72 for label in labels])
    for columns in range(len(labels), 1, -1):
        if sum(part.max() for part in np.array_split(widths, columns)) <= inches:
            return math.ceil(len(labels) / math.ceil(len(labels) / columns))
    return 1


def _saved(figure: Figure, form: str, *overrides: dict[str, Any]) -> bytes:
    file = io.BytesIO()
    with style.context(["default", _STYLE, *overrides]):
        figure.savefig(file, format=form, dpi=300, metadata=_METADATA[form])
    return file.getvalue()


def circuit_figure(senders: Sequence[Sender], paths: Sequence[PathRow]) -> Figure:
    """The senders by layer, with the strongest clear paths between them."""
    return _figure([Circuit.of("", senders, paths)], {}, titled=False)


def curves_figure(rows: Sequence[AblationRow], metric: str | None = None) -> Figure:
    """A panel for each task and mode, by default in the task's first metric."""
    panels, tasks = [], whole_tasks(by_mode(rows))
    modes = [results.mode for results, _ in tasks]
    for results, task in tasks:
        title = f"{printable(task_name(task))}\n{mode_contrast(results.mode, modes)}".strip()
        if shown := [m for m in results.metrics(task) if metric in (m, None)]:
            panels += curves(title, results, task, shown[0])
    if not panels:
        measured = unique(m for results, task in tasks for m in results.metrics(task))
        raise InputError(f"There is no curve of {metric!r}. Measured: {', '.join(measured)}.")
    return _figure(panels, series_styles(name for panel in panels for name in panel.methods))
