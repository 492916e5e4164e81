"""The tables of statistics: rankings against each other, and runs against each other."""

import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from locos._comparison import Comparison, unlike_probes
from locos._detectors import main_of
from locos._names import INTACT
from locos._report import findings, paper
from locos._report.results import GRADED, ModeResults, Paired
from locos._report.subjects import Subject
from locos._report.tables import Data, Table
from locos._report.words import estimate, heads_name, metric_name, number, signed, tally, task_name
from locos._stats import resampled_means

_CLEAR = "A star means p<0.05 in a paired sign-flip test"
_MOVED = 10


def of_run(subject: Subject) -> Iterator[Table]:
    """Every metric on the main task and accuracy on the others, where a conclusion is possible."""
    yield from paper.appendix(subject)
    for results in subject.modes:
        for task in results.tasks:
            for metric in GRADED if task in results.main_tasks else GRADED[:1]:
                yield from of_task(results, task, metric)
        yield from paper.beside_published(subject.run.manifest, results)


def by_key(tables: Iterable[Table]) -> dict[str, Data]:
    found: dict[str, Data] = {}
    for table in (table for table in tables if table.key):
        found.setdefault(table.key, []).extend(table.data)
    return found


def of_task(results: ModeResults, task: str, metric: str = "accuracy") -> list[Table]:
    """The curves' summaries and their paired differences, where a conclusion is possible."""
    measured = metric in results.metrics(task) and results.rankings(task)
    if not measured or findings.obstacle(results, task):
        return []
    tables = curve_summaries(results, task, metric), differences(results, task, metric)
    if most := max(results.cut(row) or 0 for row in results.rows if row.task == task):
        for table in tables:
            table.note += f" Up to {tally(most)} replies of a set were cut short by a limit."
    return [table for table in tables if table.data]


def differences(results: ModeResults, task: str, metric: str = "accuracy") -> Table:
    """The leading ranking minus the intact model and each other ranking, at each of its k."""
    leader, *others = results.rankings(task)
    ks = results.ks(task, leader)
    unit = "In percentage points. " if metric == "accuracy" else ""
    table = Table(
        f"Paired differences in {metric_name(metric)} on {task_name(task)}",
        [f"{leader} compared with", *(f"k = {k}" for k in ks)],
        [],
        f"{unit}Below 0, ablating {leader} does more damage. {_CLEAR}, "
        "corrected for the number of k.",
        key="paired-differences",
    )
    about = {"mode": results.mode, "task": task, "metric": metric, "heads": leader}
    for other in (INTACT, *others):
        gaps = [
            results.difference(task, (leader, k), (other, 0 if other == INTACT else k), metric)
            for k in ks
        ]
        table.rows.append([heads_name(other), *(signed(gap, metric, len(ks)) for gap in gaps)])
        table.data += [
            {**about, "minus": other, "k": k, **gap._asdict(), "clear": gap.is_clear(len(ks))}
            for k, gap in zip(ks, gaps, strict=True)
            if gap
        ]
    return table


def curve_summaries(results: ModeResults, task: str, metric: str = "accuracy") -> Table:
    """Each ranking's area under its curve, and the heads that it needs to halve the metric."""
    leader, name = results.rankings(task)[0], metric_name(metric)
    ks = [k for k in results.ks(task, leader) if k]
    table = Table(
        f"Area under each {name} curve on {task_name(task)}",
        ["heads", "area", "difference", f"heads to halve {name}"],
        [],
        f"Area is the curve's mean height over log(1 + k), k = 0 to {max(ks, default=0)}; lower is "
        f"more damage. A difference below 0 means that ablating {leader} does more damage than "
        f"the row's heads. {_CLEAR}.",
        key="curve-summaries",
    )
    # The trapezoid rule, scaled to sum to 1.
    widths = np.diff(np.log1p([0, *ks]))
    weights = (np.append(widths, 0) + np.append(0, widths)) / (2 * widths.sum() or 1)
    curves = {heads: [(INTACT, 0), *((heads, k) for k in ks)] for heads in results.rankings(task)}
    for heads, curve in curves.items():
        # Areas are comparable only over the same k, so a ranking that lacks one is left out.
        own = results.paired(task, curve, metric)
        both = results.paired(task, curves[leader] + curve, metric)
        if not (ks and own and both):
            continue
        area = own.contrast(weights)
        gap = None if heads == leader else both.contrast([*weights, *-weights])
        # A log-probability has no half.
        halving = None if metric == "gold_logprob" else _halving(own, ks)
        needed = _needed(*halving, ks[-1]) if halving else ""
        table.rows.append([heads, estimate(area, metric), signed(gap, metric), needed])
        table.data.append(
            {"mode": results.mode, "task": task, "metric": metric, "heads": heads}
            | {"largest_k": ks[-1], "n": area.n, **_columns("area", area), "leader": leader}
            | {**_columns("leader_minus", gap), "leader_minus_p": gap.p if gap else None}
            | _columns("k_to_halve", halving)
        )
    return table


def between_runs(subjects: Sequence[Subject]) -> Iterator[Table]:
    """Each run against the first one of its shape, on the detectors that both have."""
    firsts: dict[tuple[int, ...], Subject] = {}
    for b in subjects:
        a = firsts.setdefault(b.run.manifest.model.query_heads, b)
        shared = [name for name in a.scores if name in b.scores]
        if a is b or (main := main_of(shared)) is None:
            # Its curves still stand beside those of the first run.
            both = [s for s in (subjects[0], b) if s.scores]
            if both[1:] and (note := unlike_probes(*(s.scores[s.run.main_detector] for s in both))):
                rows = [[s.label, f"{s.run.detection.trials:,}"] for s in both]
                yield Table("Runs on other probes", ["run", "trials"], rows, note)
            continue
        found = {name: Comparison.of(a.scores[name], b.scores[name], a.top_k) for name in shared}
        pair, unlike = {"a": a.label, "b": b.label}, found[main].note and f"{found[main].note} "
        data: Data = [
            {**pair, "detector": name, "spearman": c.spearman, "kendall": c.kendall, "k": c.k}
            | {"overlap": c.overlap, "shared": len(c.shared), "chance": c.chance, "note": c.note}
            for name, c in found.items()
        ]
        yield Table(
            f"From {a.label} to {b.label}",
            ["detector", "Spearman", "Kendall", f"top {a.top_k}"],
            [[name, *paper.agreement_cells([c])] for name, c in found.items()],
            f"{unlike}Rank correlations over all heads, and top heads shared (expected by chance).",
            key="run-agreement",
            data=data,
        )
        moved = found[main].to_table()[: len(found[main].moved)]
        if moved:
            yield Table(
                f"The {main} heads that moved most from {a.label} to {b.label}",
                ["head", "rank before", "rank after", "score before", "score after"],
                [
                    [f"{r['layer']}-{r['head']}", str(r["rank_a"]), str(r["rank_b"])]
                    + [number(r[side], "score") for side in ("score_a", "score_b")]
                    for r in moved[:_MOVED]
                ],
                f"{unlike}Of the heads in the top {a.top_k} of either run.",
                key="moved-heads",
                data=[{**pair, "detector": main, **row} for row in moved],
            )


def _halving(curve: Paired, ks: list[int]) -> tuple[float, float, float]:
    """The smallest k that halves the intact value, and its interval. Infinite where none does."""

    def smallest(means: np.ndarray) -> np.ndarray:
        halved = means[..., 1:] <= means[..., :1] / 2 + 1e-9
        return np.where(halved, ks, math.inf).min(axis=-1)

    found = float(smallest(curve.values.mean(axis=0)))
    low, high = np.percentile(smallest(resampled_means(*curve)), [2.5, 97.5], method="nearest")
    k, low, high = (
        int(k) if k < math.inf else k for k in (found, min(low, found), max(high, found))
    )
    return k, low, high


def _needed(found: float, low: float, high: float, largest: int) -> str:
    if found == math.inf:
        return f"more than {largest}" if low == high else f"probably more than {largest}"
    if high == math.inf:
        return f"{found}, perhaps more"
    return f"{found}" if low == high else f"{found} [{low}, {high}]"


def _columns(name: str, values: Sequence[float] | None) -> dict[str, float | None]:
    names = (name, f"{name}_ci_low", f"{name}_ci_high")
    ends = zip(names, values or [math.nan] * 3, strict=False)
    return {n: v if math.isfinite(v) else None for n, v in ends}
