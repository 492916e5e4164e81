"""Ablation results that are in memory and not in a run folder: as HTML, a figure or a test."""

from collections.abc import Sequence

from matplotlib.figure import Figure

from locos._errors import InputError
from locos._report import analyses, findings
from locos._report.charts import Chart, curves
from locos._report.figures import inline_svgs, paper_figure
from locos._report.panels import looks
from locos._report.results import GRADED, ModeResults, TopK, by_mode
from locos._report.tables import ablation_table
from locos._report.templates import render
from locos._report.words import mode_name, printable, task_name
from locos._run.records import AblationOutput, AblationRow
from locos._stats import Difference


def curves_html(rows: Sequence[AblationRow], outputs: Sequence[AblationOutput], seed: int) -> str:
    """A fragment without scripts, whose styles reach nothing outside it."""
    parts = []
    for results, task in _tasks(by_mode(rows, outputs, seed)):
        metric = results.metrics(task)[0]
        chart = Chart(task, "", "", curves("", results, task, metric))
        tables = [ablation_table(results, task)]
        if metric in GRADED and results.rankings(task):
            tables.append(analyses.differences(results, task, metric))
        finding = findings.finding(results, task) if results.intact(task) else None
        parts.append((finding, chart, tables))
    drawn = inline_svgs([chart for _, chart, _ in parts])
    return render("notebook.html", sections=zip(parts, drawn, strict=True))


def curves_figure(rows: Sequence[AblationRow], metric: str | None = None) -> Figure:
    """A panel for each task and mode, by default in the task's first metric."""
    panels = []
    for results, task in _tasks(by_mode(rows)):
        title = f"{printable(task_name(task))}\n{mode_name(results.mode)}"
        for each in [m for m in results.metrics(task) if metric in (m, None)][:1]:
            panels += curves(title, results, task, each)
    if not panels:
        held = dict.fromkeys(m for r, task in _tasks(by_mode(rows)) for m in r.metrics(task))
        raise InputError(f"There is no curve of {metric!r}. Measured: {', '.join(held)}.")
    chart = Chart("", "", "", panels)
    return paper_figure(chart, looks(chart.methods))


def paired_difference(
    rows: Sequence[AblationRow],
    outputs: Sequence[AblationOutput],
    a: TopK,
    b: TopK,
    metric: str | None,
    seed: int,
) -> Difference:
    """``a`` minus ``b`` on the trials that both answered. The intact model is ("none", 0)."""
    results, task = by_mode(rows, outputs, seed)[0], rows[0].task
    measured = results.metrics(task)
    if (metric := metric or measured[0]) not in (*measured, *GRADED * ("loss" not in measured)):
        raise InputError(f"{task} has no {metric!r}. Measured: {', '.join(measured)}.")
    if (found := results.difference(task, a, b, metric)) is None:
        raise InputError(f"No trial of {task!r} has a finite {metric} under both {a} and {b}.")
    return found


def _tasks(modes: Sequence[ModeResults]) -> list[tuple[ModeResults, str]]:
    return [
        (results, task) for results in modes for task in results.tasks if not results.is_part(task)
    ]
