"""Which figures a set of runs supports. A figure has a panel for each run that has its data."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from locos._report.ablation import Sweep, is_downstream, is_probe_kind
from locos._report.grids import head_grid, kv_grid
from locos._report.outcomes import GRADED
from locos._report.panels import Bars, Curves, Panel, Point
from locos._report.score_panels import HeatMap, Overlap, ReadWrite
from locos._report.subjects import Subject
from locos._report.words import mode_name, printable, task_name
from locos._run.records import (
    CONTROLS,
    INTACT,
    PARAMETRIC,
    PROBES,
    RANDOM_CONTROLS,
    TEXT,
    AblationRow,
    CompressionRow,
)

Pick = Callable[[list[str]], list[str]]


@dataclass(frozen=True)
class Chart:
    # The stem of its files. None may be that of a run's own CSV, which --figures RUN would replace.
    name: str
    section: str
    title: str
    panels: list[Panel]
    # Set where the page offers the same figure in several metrics.
    metric: str | None = None

    @property
    def methods(self) -> list[str]:
        return list(dict.fromkeys(name for panel in self.panels for name in panel.methods))


def charts(subjects: Sequence[Subject]) -> list[Chart]:
    """Every figure but the heat maps, which the page draws itself."""
    found = (*_detectors(subjects), *_ablation(subjects), *_compression(subjects))
    return [chart for chart in found if chart.panels]


def heat_maps(subjects: Sequence[Subject]) -> Iterator[Chart]:
    for detector in dict.fromkeys(name for subject in subjects for name in subject.scores):
        for suffix, unit, lay_out in (("", "head", head_grid), ("-kv", "kv_head", kv_grid)):
            panels: list[Panel] = [
                HeatMap(s.label, detector, lay_out(s.scores[detector].values, shape), unit)
                for s in subjects
                if detector in s.scores and (shape := s.run.manifest.model.shape)
            ]
            yield Chart(f"heatmap-{detector}{suffix}", "heads", detector, panels)


def _detectors(subjects: Sequence[Subject]) -> Iterator[Chart]:
    scatters: list[Panel] = []
    overlaps: list[Panel] = []
    for subject in subjects:
        heads = subject.run.manifest.model.shape.heads
        values = {name: scores.values for name, scores in subject.scores.items()}
        k = max(1, min(20, len(heads) // 10))
        if {"locos", "attention"} <= values.keys():
            scatters.append(
                ReadWrite(subject.label, heads, values["attention"], values["locos"], k)
            )
        if len(values) > 1:
            overlaps.append(Overlap(subject.label, values, k))
    yield Chart("read-write", "detectors", "Where heads read, and what they write", scatters)
    yield Chart("overlap", "detectors", "Top heads shared between detectors", overlaps)


def _ablation(subjects: Sequence[Subject]) -> Iterator[Chart]:
    titled = [
        (f"{subject.label}\n{mode_name(sweep.mode)}", sweep)
        for subject in subjects
        for sweep in subject.sweeps
    ]

    def curves(task: str, metric: str, pick: Pick = list) -> list[Panel]:
        panels = (_curves(title, sweep, task, metric, pick) for title, sweep in titled)
        return [panel for panel in panels if panel.series]

    questions = (
        ("rq1", "Top heads against the baselines (RQ1)", _baselines),
        ("rq2", "LOCOS against attention alone (RQ2)", _attention),
        ("rq3", "Top heads against bottom heads (RQ3)", _bottom),
    )
    for metric in GRADED:
        for name, title, pick in questions:
            yield Chart(f"{name}-{metric}", "ablation", title, curves(PROBES, metric, pick), metric)
    sizes = curves(PROBES, "contribution", _bottom)
    yield Chart("rq3-contribution", "ablation", "How much the ablated heads write (RQ3)", sizes)
    tasks = dict.fromkeys(task for _, sweep in titled for task in sweep.tasks)
    for index, task in enumerate(filter(is_probe_kind, tasks)):
        kind = task.removeprefix(f"{PROBES}:")
        name = f"probes-{kind if kind.isascii() and kind.isalpha() else index}"
        yield Chart(name, "kinds", f"On {printable(task_name(task))}", curves(task, "accuracy"))
    for name, title, task, metric in (
        ("rq4-dissociation", "Dissociation score", PARAMETRIC, "dissociation"),
        ("rq4-parametric", "Parametric recall", PARAMETRIC, "accuracy"),
        ("text-loss", "Loss on ordinary text", TEXT, "loss"),
    ):
        yield Chart(name, "dissociation", title, curves(task, metric))
    bars: list[Panel] = [Bars(title, rows) for title, s in titled if (rows := _downstream(s))]
    yield Chart("rq5-downstream", "downstream", "Accuracy at the largest k", bars)


def _baselines(rankings: list[str]) -> list[str]:
    shown_elsewhere = {"bottom", "attention"} if "locos" in rankings else {"bottom"}
    return [name for name in rankings if name not in shown_elsewhere]


def _attention(rankings: list[str]) -> list[str]:
    return ["locos", "attention"] if {"locos", "attention"} <= set(rankings) else []


def _bottom(rankings: list[str]) -> list[str]:
    top = [name for name in rankings if name not in CONTROLS][:1]
    return [*top, "bottom", *RANDOM_CONTROLS] if "bottom" in rankings else []


def _curves(title: str, sweep: Sweep, task: str, metric: str, pick: Pick) -> Curves:
    start = [row] if (row := sweep.intact(task, metric)) else []
    series = {
        heads: [Point(r.k, r.value, r.ci_low, r.ci_high, r.n) for r in (*start, *curve)]
        for heads in pick(sweep.rankings(task))
        if (curve := sweep.curve(task, heads, metric))
    }
    chance = sweep.chance(task) if metric == "accuracy" else None
    return Curves(title, metric, series, chance or None)


def _downstream(sweep: Sweep) -> list[AblationRow]:
    rows = []
    for task in filter(is_downstream, sweep.tasks):
        rankings = [INTACT, *sweep.rankings(task)]
        if len(rankings) > 1:
            rows += [curve[-1] for heads in rankings if (curve := sweep.curve(task, heads))]
    return rows


def _compression(subjects: Sequence[Subject]) -> Iterator[Chart]:
    panels: list[Panel] = []
    for subject in subjects:
        rows = subject.run.compression()
        for task in dict.fromkeys(row.task for row in rows):
            title = f"{subject.label}\n{printable(task_name(task))}"
            panels.append(_budgets(title, [row for row in rows if row.task == task]))
    yield Chart("kv-compression", "compression", "Accuracy against KV cache kept", panels)


def _budgets(title: str, rows: list[CompressionRow]) -> Curves:
    series = {
        heads: sorted(
            Point(row.kv_fraction, row.accuracy, row.ci_low, row.ci_high, row.n)
            for row in rows
            if row.heads in (heads, INTACT)
        )
        for heads in dict.fromkeys(row.heads for row in rows if row.heads != INTACT)
    }
    full = next((row.accuracy for row in rows if row.heads == INTACT), None)
    return Curves(title, "accuracy", series, full, "full cache", x="kv_fraction")
