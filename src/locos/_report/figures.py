"""Which figures a set of runs supports, drawn as files for a paper or as SVG for a page."""

import io
import math
import re
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from markupsafe import Markup
from matplotlib import style
from matplotlib.figure import Figure

from locos._errors import InputError, warn
from locos._files import csv_bytes, has_checksum, write_with_checksum
from locos._names import INTACT, PARAMETRIC, PROBES, TEXT, parse_ranking, parse_task
from locos._report.formatting import Data, mode_name, printable, task_name
from locos._report.panels import (
    INK,
    Bars,
    Curves,
    HeatMap,
    Overlap,
    Panel,
    ReadWrite,
    Styles,
    series_styles,
)
from locos._report.results import (
    GRADED,
    ModeResults,
    RunReport,
    by_mode,
    controls_for,
    load_reports,
    unique,
    whole_tasks,
)
from locos._report.tables import READS, WRITES, between_runs, by_key, run_statistics
from locos._run.folder import Run
from locos._run.outputs import require_replaceable
from locos._run.records import CUT, AblationRow
from locos._run.scores import kv_scores, layer_grid

_QUESTIONS = {
    "rq1": "Top heads against the baselines (RQ1)",
    "rq2": "LOCOS against attention alone (RQ2)",
    "rq3": "Top heads against bottom heads (RQ3)",
}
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


@dataclass(frozen=True)
class Chart:
    # Names its files. It must differ from a run's own CSV files, or --figures RUN replaces those.
    name: str
    section: str
    title: str
    panels: Sequence[Panel]
    # Set where the page offers the same figure in several metrics.
    metric: str | None = None

    @property
    def methods(self) -> list[str]:
        return unique(name for panel in self.panels for name in panel.methods)


def charts(reports: Sequence[RunReport]) -> list[Chart]:
    """Every figure but the heat maps, which the page draws itself."""
    found = (*_detectors(reports), *_ablation(reports), *_compression(reports))
    return [chart for chart in found if chart.panels]


def heat_maps(reports: Sequence[RunReport]) -> Iterator[Chart]:
    detectors = dict.fromkeys(name for report in reports for name in report.scores)
    for detector in detectors:
        # A user's detector may itself end in -kv.
        kv_suffix = ".kv" if f"{detector}-kv" in detectors else "-kv"
        for suffix, unit in (("", "head"), (kv_suffix, "kv_head")):
            panels = []
            for report in (r for r in reports if detector in r.scores):
                scores, shape = report.scores[detector], report.run.manifest.model.shape
                scores = kv_scores(scores, shape, "mean") if suffix else scores
                grid = layer_grid(scores, scores.values, shape.layers, np.nan)
                panels.append(HeatMap(report.label, detector, grid, unit))
            yield Chart(f"heatmap-{detector}{suffix}", "heads", detector, panels)


def curves(
    title: str, results: ModeResults, task: str, metric: str, question: str = ""
) -> list[Panel]:
    """A panel of curves for every ranking, or for those of one research question. [] if no data."""
    rankings, intact = results.rankings(task), results.curve(task, INTACT, metric)
    chance = {"chance": level} if metric == "accuracy" and (level := results.chance(task)) else {}
    data = [
        row.model_dump(exclude={"task", "mode"}) | {"heads": heads, CUT: results.cut(row)} | chance
        for heads in (_compared(rankings)[question] if question else rankings)
        if (curve := results.curve(task, heads, metric))
        for row in (*intact, *curve)
    ]
    return [Curves(title, data)] if data else []


def _detectors(reports: Sequence[RunReport]) -> Iterator[Chart]:
    scatters = [
        ReadWrite(r.label, r.scores[READS], r.scores[WRITES], r.top_k)
        for r in reports
        if {READS, WRITES} <= r.scores.keys()
    ]
    overlaps = [
        Overlap(r.label, {name: scores.values for name, scores in r.scores.items()}, r.top_k)
        for r in reports
        if len(r.scores) > 1
    ]
    yield Chart("read-write", "detectors", "Where heads read, and what they write", scatters)
    yield Chart("overlap", "detectors", "Top heads shared between detectors", overlaps)


def _ablation(reports: Sequence[RunReport]) -> Iterator[Chart]:
    titled = [(f"{r.label}\n{mode_name(m.mode)}", m) for r in reports for m in r.modes]

    def panels(name: str | None, metric: str, question: str = "") -> list[Panel]:
        """For each run and mode, the panels of the task ``name``, or of the main tasks."""
        found = []
        for title, results in titled:
            for task in results.named(name) if name else results.main_tasks:
                on = "" if task == (name or PROBES) else f", on {printable(task_name(task))}"
                found += curves(title + on, results, task, metric, question)
        return found

    for metric in GRADED:
        for name, title in _QUESTIONS.items():
            yield Chart(f"{name}-{metric}", "ablation", title, panels(None, metric, name), metric)
    sizes = panels(PROBES, "contribution", "rq3")
    yield Chart("rq3-contribution", "ablation", "How much the ablated heads write (RQ3)", sizes)
    tasks = (parse_task(task).base for _, results in titled for task in results.probe_kinds)
    for index, task in enumerate(dict.fromkeys(tasks)):
        kind = parse_task(task).probe_kind or task
        name = f"probes-{kind if kind.isascii() and kind.isalpha() else index}"
        yield Chart(name, "kinds", f"On {printable(task_name(task))}", panels(task, "accuracy"))
    for name, title, task, metric in (
        ("rq4-dissociation", "Dissociation score", PARAMETRIC, "dissociation"),
        ("rq4-parametric", "Parametric recall", PARAMETRIC, "accuracy"),
        ("text-loss", "Loss on ordinary text", TEXT, "loss"),
    ):
        yield Chart(name, "dissociation", title, panels(task, metric))
    bars = [Bars(title, rows) for title, results in titled if (rows := _downstream(results))]
    yield Chart("rq5-downstream", "downstream", "Accuracy at the largest k", bars)


def _downstream(results: ModeResults) -> Data:
    return [
        row.model_dump() | {CUT: results.cut(row)}
        for task in results.downstream
        if results.rankings(task)
        for heads in (INTACT, *results.rankings(task))
        for row in results.curve(task, heads)[-1:]
    ]


def _compression(reports: Sequence[RunReport]) -> Iterator[Chart]:
    panels = []
    for report in reports:
        budgets = sorted(report.run.compression(), key=lambda row: row.kv_fraction)
        for task in unique(row.task for row in budgets):
            rows = [row for row in budgets if row.task == task]
            full = next((row.accuracy for row in rows if row.heads == INTACT), None)
            data = [
                {"heads": heads, "kv_fraction": row.kv_fraction, "metric": "accuracy"}
                | {"value": row.accuracy, **row.model_dump(include={"ci_low", "ci_high", "n", CUT})}
                | {"full cache": full}
                for heads in dict.fromkeys(row.heads for row in rows if row.heads != INTACT)
                for row in rows
                if row.heads in (heads, INTACT)
            ]
            title = f"{report.label}\n{printable(task_name(task))}"
            if data:
                panels.append(Curves(title, data, "kv_fraction", "full cache"))
    yield Chart("kv-compression", "compression", "Accuracy against KV cache kept", panels)


def _compared(rankings: list[str]) -> dict[str, list[str]]:
    """The rankings that each of the first three research questions compares."""
    has_both = {WRITES, READS} <= set(rankings)
    top = [name for name in rankings if not parse_ranking(name).control][:1]
    bottom, *random = controls_for("".join(top), rankings)
    baselines = [name for name in rankings if parse_ranking(name).control != "bottom"]
    return {
        "rq1": [name for name in baselines if not (has_both and name == READS)],
        "rq2": [WRITES, READS] if has_both else [],
        "rq3": [*top, bottom, *random] if bottom in rankings else [],
    }


def write_figures(runs: Sequence[Run], folder: Path, overwrite: bool, page: Path) -> list[Path]:
    """Write each figure as PDF, SVG and PNG, with its data and the statistics as CSV."""
    reports = load_reports(runs)
    all_charts = [*heat_maps(reports), *charts(reports)]
    styles = series_styles(name for chart in all_charts for name in chart.methods)
    csvs: dict[str, Data] = by_key(between_runs(reports))
    for chart in all_charts:
        titled = [(panel.title.replace("\n", "; "), panel.rows()) for panel in chart.panels]
        csvs[chart.name] = [{"panel": title, **row} for title, rows in titled for row in rows]
    for report in reports:
        for name, rows in run_statistics(report).items():
            csvs.setdefault(name, []).extend({"run": report.label, **row} for row in rows)
    files = [folder / f"{chart.name}.{form}" for chart in all_charts for form in _METADATA]
    files += [folder / f"{name}.csv" for name in csvs]
    for file in files:
        require_replaceable(file, has_checksum, overwrite, [page, *(run.path for run in runs)])
    for chart in all_charts:
        figure = _titled_figure(chart, styles)
        for form in _METADATA:
            write_with_checksum(folder / f"{chart.name}.{form}", _saved(figure, form))
            figure.set_layout_engine("none")  # The other formats reuse the first layout.
    for name, rows in csvs.items():
        header = unique(column for row in rows for column in row)
        cells = ([row.get(column) for column in header] for row in rows)
        write_with_checksum(folder / f"{name}.csv", csv_bytes(header, cells))
    if stale := sorted(f.stem for f in folder.glob("*.pdf") if f not in files and has_checksum(f)):
        warn(f"{folder} still holds figures of an earlier report: {', '.join(stale)}.")
    return files


def inline_svgs(all_charts: Sequence[Chart]) -> list[tuple[Chart, list[Markup]]]:
    """An SVG for each panel, with a legend and no title, so that a page can reflow the panels."""
    styles = series_styles(name for chart in all_charts for name in chart.methods)

    def drawn(chart: Chart, panel: Panel) -> Markup:
        with warnings.catch_warnings():
            # The browser draws the text with its own fonts.
            warnings.filterwarnings("ignore", "Glyph .* missing from")
            figure = _figure([panel], chart.methods, styles, columns=1)
            svg = _saved(figure, "svg", _INLINE).decode()
        # Group ids would repeat from panel to panel. matplotlib has escaped the text.
        svg = re.sub(r'<g id="[^"]*"', "<g", svg[svg.index("<svg") :])
        return Markup(svg.replace(f": {INK}", ": currentColor"))

    return [(chart, [drawn(chart, panel) for panel in chart.panels]) for chart in all_charts]


def _titled_figure(chart: Chart, styles: Styles) -> Figure:
    columns = 2 if len(chart.panels) == 4 else min(3, len(chart.panels))
    return _figure(chart.panels, chart.methods, styles, columns, titled=True)


def _figure(
    panels: Sequence[Panel], methods: list[str], styles: Styles, columns: int, titled: bool = False
) -> Figure:
    rows = math.ceil(len(panels) / columns)
    width, height = (max(side) for side in zip(*(panel.size for panel in panels), strict=True))
    # Some options exist only as global rcParams, so they are set for this block alone.
    with style.context(["default", _STYLE]):
        keys = [panels[0].legend_entry(name, styles[name]) for name in methods]
        labels = [str(key.get_label()) for key in keys]
        per_line = _legend_columns(labels, columns * width)
        legend_height = 0.18 * math.ceil(len(labels) / per_line)
        size = (columns * width, rows * (height + 0.3 if titled else height) + legend_height)
        figure = Figure(size, layout="constrained")
        for place, panel in enumerate(panels, 1):
            axes = figure.add_subplot(rows, columns, place)
            panel.draw(axes, styles)
            if titled:
                lines = (textwrap.fill(line, 42) for line in panel.title.split("\n"))
                axes.set_title("\n".join(lines), pad=11)
        if methods:
            figure.legend(keys, labels, loc="outside lower center", ncols=per_line, borderpad=0)
    return figure


def _legend_columns(labels: list[str], inches: float) -> int:
    """How many legend columns fit, if a symbol takes about 0.42 inches and a letter 0.068."""
    lengths = np.array([len(label) for label in labels])
    for columns in range(len(labels), 1, -1):
        if sum(0.42 + 0.068 * part.max() for part in np.array_split(lengths, columns)) <= inches:
            return math.ceil(len(labels) / math.ceil(len(labels) / columns))
    return 1


def _saved(figure: Figure, form: str, *overrides: dict[str, Any]) -> bytes:
    file = io.BytesIO()
    with style.context(["default", _STYLE, *overrides]):
        figure.savefig(file, format=form, dpi=300, metadata=_METADATA[form])
    return file.getvalue()


def curves_figure(rows: Sequence[AblationRow], metric: str | None = None) -> Figure:
    """A panel for each task and mode, by default in the task's first metric."""
    panels, tasks = [], whole_tasks(by_mode(rows))
    for results, task in tasks:
        title = f"{printable(task_name(task))}\n{mode_name(results.mode)}"
        if shown := [m for m in results.metrics(task) if metric in (m, None)]:
            panels += curves(title, results, task, shown[0])
    if not panels:
        measured = unique(m for results, task in tasks for m in results.metrics(task))
        raise InputError(f"There is no curve of {metric!r}. Measured: {', '.join(measured)}.")
    chart = Chart("", "", "", panels)
    return _titled_figure(chart, series_styles(chart.methods))
