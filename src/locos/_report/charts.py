"""Which figures a set of runs supports. A figure has a panel for each run that has its data."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from locos._names import INTACT, PARAMETRIC, PROBES, TEXT, parse_task
from locos._report import paper
from locos._report.panels import Bars, Curves, HeatMap, Overlap, Panel, ReadWrite
from locos._report.results import GRADED, ModeResults
from locos._report.subjects import Subject
from locos._report.tables import Data
from locos._report.words import mode_name, printable, task_name
from locos._run.records import CUT
from locos._selection import kv_scores, layer_grid

_QUESTIONS = {
    "rq1": "Top heads against the baselines (RQ1)",
    "rq2": "LOCOS against attention alone (RQ2)",
    "rq3": "Top heads against bottom heads (RQ3)",
}


@dataclass(frozen=True)
class Chart:
    # The stem of its files. None may be that of a run's own CSV, which --figures RUN would replace.
    name: str
    section: str
    title: str
    panels: Sequence[Panel]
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
    detectors = dict.fromkeys(name for subject in subjects for name in subject.scores)
    for detector in detectors:
        # A user's detector may itself end in -kv.
        by_group = ".kv" if f"{detector}-kv" in detectors else "-kv"
        for suffix, unit in (("", "head"), (by_group, "kv_head")):
            panels = []
            for subject in (s for s in subjects if detector in s.scores):
                scores, shape = subject.scores[detector], subject.run.manifest.model.shape
                scores = kv_scores(scores, shape, "mean") if suffix else scores
                grid = layer_grid(scores, scores.values, shape.layers, np.nan)
                panels.append(HeatMap(subject.label, detector, grid, unit))
            yield Chart(f"heatmap-{detector}{suffix}", "heads", detector, panels)


def curves(
    title: str, results: ModeResults, task: str, metric: str, question: str = ""
) -> list[Panel]:
    """One panel of every ranking, or of those that a research question is about; or none."""
    rankings, intact = results.rankings(task), results.curve(task, INTACT, metric)
    chance = {"chance": level} if metric == "accuracy" and (level := results.chance(task)) else {}
    data = [
        row.model_dump(exclude={"task", "mode"}) | {"heads": heads, CUT: results.cut(row)} | chance
        for heads in (paper.questions(rankings)[question] if question else rankings)
        if (curve := results.curve(task, heads, metric))
        for row in (*intact, *curve)
    ]
    return [Curves(title, data)] if data else []


def _detectors(subjects: Sequence[Subject]) -> Iterator[Chart]:
    scatters = [
        ReadWrite(s.label, s.scores[paper.READS], s.scores[paper.WRITES], s.top_k)
        for s in subjects
        if {paper.READS, paper.WRITES} <= s.scores.keys()
    ]
    overlaps = [
        Overlap(s.label, {name: scores.values for name, scores in s.scores.items()}, s.top_k)
        for s in subjects
        if len(s.scores) > 1
    ]
    yield Chart("read-write", "detectors", "Where heads read, and what they write", scatters)
    yield Chart("overlap", "detectors", "Top heads shared between detectors", overlaps)


def _ablation(subjects: Sequence[Subject]) -> Iterator[Chart]:
    titled = [(f"{s.label}\n{mode_name(r.mode)}", r) for s in subjects for r in s.modes]

    def panels(name: str | None, metric: str, question: str = "") -> list[Panel]:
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
    bars = [Bars(title, rows) for title, s in titled if (rows := _downstream(s))]
    yield Chart("rq5-downstream", "downstream", "Accuracy at the largest k", bars)


def _downstream(results: ModeResults) -> Data:
    return [
        row.model_dump() | {CUT: results.cut(row)}
        for task in results.downstream
        if results.rankings(task)
        for heads in (INTACT, *results.rankings(task))
        for row in results.curve(task, heads)[-1:]
    ]


def _compression(subjects: Sequence[Subject]) -> Iterator[Chart]:
    panels = []
    for subject in subjects:
        every = sorted(subject.run.compression(), key=lambda row: row.kv_fraction)
        for task in dict.fromkeys(row.task for row in every):
            rows = [row for row in every if row.task == task]
            full = next((row.accuracy for row in rows if row.heads == INTACT), None)
            data = [
                {"heads": heads, "kv_fraction": row.kv_fraction, "metric": "accuracy"}
                | {"value": row.accuracy, **row.model_dump(include={"ci_low", "ci_high", "n", CUT})}
                | {"full cache": full}
                for heads in dict.fromkeys(row.heads for row in rows if row.heads != INTACT)
                for row in rows
                if row.heads in (heads, INTACT)
            ]
            title = f"{subject.label}\n{printable(task_name(task))}"
            panels += [Curves(title, data, "kv_fraction", "full cache")] if data else []
    yield Chart("kv-compression", "compression", "Accuracy against KV cache kept", panels)
