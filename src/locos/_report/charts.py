"""Which figures a set of runs supports, and the numbers in each panel."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import PurePath
from typing import Any

import numpy as np

from locos._names import (
    INTACT,
    NO_HEAD,
    PARAMETRIC,
    PARAMETRIC_TASKS,
    PROBES,
    TEXT,
    parse_mode,
    parse_ranking,
    parse_task,
)
from locos._report.circuit import Circuit
from locos._report.claims import nearest_k
from locos._report.compression import LEVELS, points
from locos._report.formatting import (
    Data,
    metric_name,
    mode_contrast,
    plain_name,
    printable,
    task_name,
)
from locos._report.panels import (
    Bars,
    Binned,
    Bounded,
    Curves,
    Dissociation,
    HeatMap,
    Overlap,
    Panel,
    ReadWrite,
    Trajectory,
)
from locos._report.regression import regressions
from locos._report.results import (
    GRADED,
    ModeResults,
    RunReport,
    controls_for,
    depth_bins,
    length_bins,
    unique,
)
from locos._report.tables import READS, WRITES
from locos._run.analysis import BY_ACCURACY
from locos._run.records import CUT, AblationRow, Estimate
from locos._run.scores import kv_scores, layer_grid
from locos._stats import proportion_interval

_QUESTIONS = {
    "rq1": "Top heads against the baselines (RQ1)",
    "rq2": "LOCOS against attention alone (RQ2)",
    "rq3": "Top heads against bottom heads (RQ3)",
}
_SIZES = {"rq3": "How much the ablated heads write (RQ3)"}


@dataclass(frozen=True)
class Chart:
    name: str
    section: str
    title: str
    panels: Sequence[Panel]
    # Set where the page offers the same figure in several metrics.
    metric: str | None = None
    # Charts that name the same file are printed as one figure. By default, each has its own.
    file: str = ""

    @property
    def methods(self) -> list[str]:
        return unique(name for panel in self.panels for name in panel.methods)


def charts(reports: Sequence[RunReport]) -> list[Chart]:
    """Every figure but the heat maps, which the page draws itself."""
    found = (
        *trajectory(reports),
        *_detectors(reports),
        *_ablation(reports),
        *_sufficiency(reports),
        *_compression(reports),
    )
    return [chart for chart in found if chart.panels]


def trajectory(reports: Sequence[RunReport]) -> Iterator[Chart]:
    """For three or more runs of the same trials, such as the checkpoints of a fine-tune."""
    first = reports[0]
    steps = [step for step in regressions(reports) if step.a is first and step.pairs]
    panels = []
    for metric in steps[0].rows[None] if len(steps) > 1 else ():
        rows = [{"run": step.b.label, **step.rows[None][metric]._asdict()} for step in steps]
        if any(row["n"] for row in rows):
            start = {"run": first.label, "change": 0, "ci_low": 0, "ci_high": 0}
            data = [{"metric": metric, **row} for row in (start, *rows)]
            panels.append(Trajectory(metric_name(metric), data))
    yield Chart("trajectory", "compared", f"Changes from {first.label}, on its trials", panels)


def heat_maps(reports: Sequence[RunReport]) -> Iterator[Chart]:
    """Each run's main detector, by head and by KV group, and then its other detectors."""
    panels: dict[str, list[Panel]] = {"heatmap": [], "heatmap-kv": [], "heatmap-others": []}
    for report in reports:
        shape = report.run.manifest.model.shape
        for detector, scores in report.scores.items():
            maps = {"heatmap-others": (scores, "head")}
            if detector == report.run.detection.main_detector:
                by_group = kv_scores(scores, shape, "mean")
                maps = {"heatmap": (scores, "head"), "heatmap-kv": (by_group, "kv_head")}
            for name, (own, unit) in maps.items():
                grid = layer_grid(own, own.values, shape.layers, np.nan)
                panels[name].append(HeatMap(report.label, detector, grid, unit))
    return (Chart(name, "heads", "", own) for name, own in panels.items() if own)


def curves(
    title: str, results: ModeResults, task: str, metric: str, question: str = ""
) -> list[Curves]:
    """A panel of curves for every ranking, or for those of one research question. [] if no data."""
    rankings = results.rankings(task)
    start = results.curve(task, NO_HEAD if results.keeps else INTACT, metric)
    chance = {"chance": level} if metric == "accuracy" and (level := results.chance(task)) else {}
    data = [
        _point(results, row) | {"heads": heads} | chance
        for heads in (_compared(rankings)[question] if question else rankings)
        if (curve := results.curve(task, heads, metric))
        for row in (*start, *curve)
    ]
    if data and results.keeps:
        ends = {"intact": INTACT, "no_head": NO_HEAD}
        bounds = {n: row.value for n in ends for row in results.curve(task, ends[n], metric)}
        return [Bounded(title, data, level="", bounds=bounds)]
    return [Curves(title, data)] if data else []


def _point(results: ModeResults, row: AblationRow) -> dict[str, Any]:
    return row.model_dump() | {CUT: results.cut(row)}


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


@dataclass(frozen=True)
class _Sweep:
    """One task of one run, under one mode. Its methods give the panels that it has data for."""

    report: RunReport
    results: ModeResults
    task: str
    # What tells its mode from the others in the report.
    mode: str

    def title(self, *details: str) -> str:
        lines = self.report.label, ", ".join(filter(None, details)), self.mode
        return "\n".join(filter(None, lines))

    @property
    def subject(self) -> str:
        """The task in words. Two runs' probes may be different tasks, so they are spelt out."""
        (base, options), manifest = parse_task(self.task), self.report.run.manifest
        if base != PROBES:
            return plain_name(task_name(self.task).removeprefix("the "))
        name = plain_name(probe_set([self.report]))
        designs = [f"{each.level} '{each.kind}'" for each in manifest.pilot if each.chosen]
        notes = ", ".join([*designs, *printable(options).split("+")[1:]])
        return f"{name} ({notes})" if notes else name

    def confirms(self, other: "_Sweep") -> bool:
        """Whether it repeats one point of the other's curves, under another scope."""
        rankings = self.results.rankings(self.task)
        (mode, _, raw), (other_mode, _, other_raw) = (
            parse_mode(s.results.mode) for s in (self, other)
        )
        return (
            (self.report, self.task, mode, raw) == (other.report, other.task, other_mode, other_raw)
            and len({k for heads in rankings for k in self.results.ks(self.task, heads)}) == 1
            and {*rankings} <= {*_compared(other.results.rankings(self.task))["rq1"]}
        )

    def curves(self, metric: str, question: str = "", checks: Sequence["_Sweep"] = ()) -> list[Any]:
        intact = self.results.intact(self.task, metric)
        title = self.title(self.subject, f"n = {intact.n:,}" if intact else "")
        points = {
            mode_contrast(check.results.mode, [self.results.mode]): [
                row for panel in check.curves(metric) for row in panel.data if row["k"]
            ]
            for check in checks
            if question == "rq1" and check.confirms(self)
        }
        panels = curves(title, self.results, self.task, metric, question)
        return [replace(panel, points=points) for panel in panels]

    def dissociation(self, metric: str) -> list[Panel]:
        results, task = self.results, self.task
        rankings = INTACT, *results.rankings(task)
        lines, bars = (
            [_point(results, row) for name in rankings for row in results.curve(task, name, each)]
            for each in (metric, "accuracy")
        )
        title = self.title(self.subject * (task != PARAMETRIC))
        return [Dissociation(title, lines, bars)] if lines else []

    def binned(self) -> list[Panel]:
        """Accuracy by length and by depth: intact, and under the main ranking and random heads."""
        results, task = self.results, self.task
        trials = [draws[0] for draws in results.outputs(task, INTACT, 0).values()]
        rankings = results.rankings(task)
        if not (trials and rankings) or any(trial.depth is None for trial in trials):
            return []
        random, ks = controls_for(rankings[0], rankings, ["random"]), results.ks(task, rankings[0])
        total = len(self.report.run.manifest.model.shape.heads)
        k = nearest_k({*ks} & {*results.ks(task, random[0])} or {*ks}, total)
        sets = [(INTACT, 0), *((heads, k) for heads in unique([rankings[0], *random]))]
        lengths = length_bins(np.array([trial.prompt_tokens for trial in trials]))
        within = f" in about {min(lengths)} tokens" if len(lengths) == 1 else ""
        splits = {
            "prompt length (tokens)": lengths,
            f"depth of the needle{within}": depth_bins(np.array([t.depth for t in trials])),
        }
        title = self.title(self.subject, f"k = {k}")
        # One bin makes no curve.
        return [
            Binned(title, [row for each in sets for row in self._by_bin(*each, bins)], across)
            for across, bins in splits.items()
            if len(bins) > 1
        ]

    def _by_bin(self, heads: str, k: int, bins: dict[str, np.ndarray]) -> Iterator[dict[str, Any]]:
        outputs = self.results.outputs(self.task, heads, k)
        ids = np.array([*self.results.outputs(self.task, INTACT, 0)])
        for name, mask in bins.items():
            if own := [outputs[trial] for trial in ids[mask] if trial in outputs]:
                right = [np.mean([reply.correct for reply in draws]) for draws in own]
                groups, seed = [draws[0].group for draws in own], self.report.run.manifest.seed
                found = Estimate.of(proportion_interval(right, groups, seed), len(own))
                yield {"heads": heads, "k": k, "bin": name, "metric": "accuracy"} | dict(found)


def _ablation(reports: Sequence[RunReport]) -> Iterator[Chart]:
    modes = [results.mode for report in reports for results in report.modes]

    def sweeps(tasks: Callable[[ModeResults], Sequence[str]]) -> list[_Sweep]:
        return [
            _Sweep(report, results, task, mode_contrast(results.mode, modes))
            for report in reports
            for results in report.modes
            for task in tasks(results)
        ]

    def of_task(name: str, metric: str) -> list[Panel]:
        return [panel for s in sweeps(lambda r: r.named(name)) for panel in s.curves(metric)]

    # Another task stands in for the probes only in a run that never ablated on them.
    probed = {s.report.label for s in sweeps(lambda results: results.named(PROBES))}
    main = sweeps(lambda results: results.main_tasks)
    main = [s for s in main if parse_task(s.task).base == PROBES or s.report.label not in probed]
    checks = [s for i, s in enumerate(main) if any(map(s.confirms, main[:i]))]
    main = [s for s in main if s not in checks]
    for metric in (*GRADED, "contribution"):
        for name, title in (_QUESTIONS if metric in GRADED else _SIZES).items():
            panels = [panel for s in main for panel in s.curves(metric, name, checks)]
            option = metric if metric in GRADED else None
            yield Chart(f"{name}-{metric}", "ablation", title, panels, option, file=metric)
    panels = [panel for s in main for panel in s.binned()]
    yield Chart("length-depth", "ablation", "Accuracy by length and depth", panels)
    panels = [panel for s in sweeps(lambda r: r.probe_kinds) for panel in s.curves("accuracy")]
    yield Chart("probe-kinds", "kinds", "Accuracy on each kind of probe", panels)
    for metric in (BY_ACCURACY, "dissociation"):
        panels = [p for s in sweeps(lambda r: r.named(PARAMETRIC)) for p in s.dissociation(metric)]
        name, title = f"rq4-{metric}", f"Parametric accuracy, and the {metric_name(metric)}"
        yield Chart(name, "dissociation", title, panels)
    panels = [panel for task in PARAMETRIC_TASKS for panel in of_task(task, "accuracy")]
    panels += of_task(TEXT, "loss")
    yield Chart("general-ability", "dissociation", "General ability, task by task", panels)
    bars = [
        Bars(s.title(), rows)
        for s in sweeps(lambda results: results.downstream[:1])
        if (rows := _downstream(s.results))
    ]
    yield Chart("rq5-downstream", "downstream", "Accuracy at the largest k", bars)


def _sufficiency(reports: Sequence[RunReport]) -> Iterator[Chart]:
    sweeps = [
        _Sweep(report, kept, task, "Sufficiency: only these heads")
        for report in reports
        if (kept := report.kept)
        for task in kept.main_tasks
    ]
    pairs = [panel for sweep in sweeps for panel in _beside_necessity(sweep)]
    yield Chart("necessity-sufficiency", "sufficiency", "Necessity and sufficiency", pairs)
    panels = [panel for sweep in sweeps for panel in sweep.curves("kl")]
    yield Chart("sufficiency-kl", "sufficiency", "Divergence from the intact model", panels)
    circuits = [Circuit.of(r.label, r.senders, r.run.paths()) for r in reports if r.senders]
    yield Chart("circuit", "circuit", "", circuits)


def _beside_necessity(kept: _Sweep) -> list[Bounded]:
    """Accuracy without the top heads, in the mode that has most of them, and with only those."""
    panels, modes = kept.curves("accuracy"), kept.report.modes
    names = {*kept.results.rankings(kept.task)}
    if panels and (ablated := [results for results in modes if results.rankings(kept.task)]):
        best = max(ablated, key=lambda results: len(names & {*results.rankings(kept.task)}))
        how = mode_contrast(best.mode, [results.mode for results in modes])
        sweep = _Sweep(kept.report, best, kept.task, f"Necessity: {how or 'without these heads'}")
        for panel in sweep.curves("accuracy"):
            data = [row for row in panel.data if row["heads"] in {*names, panel.methods[0]}]
            panels.insert(0, replace(panels[0], title=panel.title, data=data))
    top = np.nanmax([0, *(row["ci_high"] for panel in panels for row in panel.data)])
    return [replace(panel, top=top) for panel in panels]


def probe_set(reports: Sequence[RunReport]) -> str:
    """The name of the runs' main probes, without any path. Empty if they differ."""
    specs = (report.run.manifest.settings.get("probes", "") for report in reports)
    name, *others = unique(PurePath(spec.partition("=")[0]).name for spec in specs) or [""]
    return "" if others else name


def _downstream(results: ModeResults) -> Data:
    return [
        _point(results, row) | _over_runs(results, row)
        for task in results.downstream
        if results.rankings(task) and not results.is_part(task)
        for heads in (INTACT, *results.rankings(task))
        for row in results.curve(task, heads)[-1:]
    ]


def _over_runs(results: ModeResults, row: AblationRow) -> dict[str, float | None]:
    """The number of sampled runs, and the standard deviation of their accuracies."""
    # The intact model answers once a run. Other replies are stored run by run, then draw by draw.
    runs = max(map(len, results.outputs(row.task, INTACT, 0).values()), default=1)
    trials = results.outputs(row.task, row.heads, row.k).values()
    if runs == 1 or not trials:
        return {"runs": 1, "sd": None}
    right = np.mean([[reply.correct for reply in draws] for draws in trials], axis=0)
    by_run = [draws.mean() for draws in np.array_split(right, runs)]
    return {"runs": runs, "sd": float(np.std(by_run, ddof=1))}


def _compression(reports: Sequence[RunReport]) -> Iterator[Chart]:
    for name, metric, title in (
        ("kv-divergence", "kl", "KL divergence against the cache's size"),
        ("kv-compression", "accuracy", "Accuracy against the cache's size"),
    ):
        panels = [
            Curves(
                f"{each.label}\n{printable(task_name(task))}", data, "kv_fraction", LEVELS[metric]
            )
            for each in reports
            for task, data in points(each.run, metric).items()
        ]
        yield Chart(name, "compression", title, panels)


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
