"""The rankings of a sweep against each other: at each k, and as one number each."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from locos._report import findings
from locos._report.ablation import Sweep
from locos._report.outcomes import GRADED, Difference, Paired
from locos._report.tables import Analysis, Table
from locos._report.words import METRICS, estimate, heads_name, points, task_name
from locos._run.records import INTACT, Estimate
from locos._stats import resampled_means

_CLEAR = "A star means p<0.05 in a paired sign-flip test"


def comparisons(sweep: Sweep) -> Iterator[Analysis]:
    """Every metric on the main task and accuracy on the others, where a conclusion is possible."""
    for task in sweep.tasks:
        for metric in GRADED if task == sweep.main_task else GRADED[:1]:
            found = (curve_summaries(sweep, task, metric), differences(sweep, task, metric))
            yield from filter(None, found)


def differences(sweep: Sweep, task: str, metric: str = "accuracy") -> Analysis | None:
    """The leading ranking minus the intact model and each other ranking, at each of its k."""
    if not _comparable(sweep, task, metric):
        return None
    leader, *others = sweep.rankings(task)
    ks = sweep.ks(task, leader)
    rows, cells = [], []
    for other in (INTACT, *others):
        line = [heads_name(other)]
        for k in ks:
            against = (other, 0 if other == INTACT else k)
            found = sweep.outcomes.difference(task, (leader, k), against, metric)
            line.append(_marked(found, metric, len(ks)))
            if found:
                names = {"heads": leader, "minus": other, "k": k}
                clear = {"clear": found.is_clear(len(ks))}
                rows.append(_about(sweep, task, metric) | names | found._asdict() | clear)
        cells.append(line)
    if not rows:
        return None
    unit = "In percentage points. " if metric == "accuracy" else ""
    return Analysis(
        "paired-differences",
        f"Paired differences in {METRICS[metric]} on {task_name(task)}",
        f"{unit}Below 0, ablating {heads_name(leader)} hurts more. "
        f"{_CLEAR}, corrected for the number of k.",
        Table([f"{heads_name(leader)} minus", *(f"k = {k}" for k in ks)], cells),
        rows,
    )


def curve_summaries(sweep: Sweep, task: str, metric: str = "accuracy") -> Analysis | None:
    """Each ranking's area under its curve, and the heads that it needs to halve the metric."""
    if not _comparable(sweep, task, metric):
        return None
    leader = sweep.rankings(task)[0]
    ks = [k for k in sweep.ks(task, leader) if k]
    if not ks:
        return None
    weights = area_weights(ks)
    # A log-probability has no half.
    halves = metric != "gold_logprob"

    def curve(heads: str) -> list[tuple[str, int]]:
        return [(INTACT, 0), *((heads, k) for k in ks)]

    rows, cells = [], []
    for heads in sweep.rankings(task):
        # Areas are comparable only over the same k, so a ranking that lacks one is left out.
        own = sweep.outcomes.paired(task, curve(heads), metric)
        both = sweep.outcomes.paired(task, [*curve(leader), *curve(heads)], metric)
        if own is None or both is None:
            continue
        area = Estimate(**own.contrast(weights)._asdict())
        gap = None if heads == leader else both.contrast([*weights, *-weights])
        halving = _halving(own, ks) if halves else (math.inf,) * 3
        rows.append(
            _about(sweep, task, metric)
            | {"heads": heads, "largest_k": ks[-1], "n": area.n}
            | _columns("area", (area.value, area.ci_low, area.ci_high))
            | {"leader": leader}
            | _columns("leader_minus", gap[:3] if gap else (math.nan,) * 3)
            | {"leader_minus_p": gap.p if gap else None}
            | _columns("k_to_halve", halving)
        )
        line = [heads_name(heads), estimate(area, metric), _marked(gap, metric)]
        cells.append([*line, _needed(halving, ks[-1])] if halves else line)
    if not rows:
        return None
    header = [
        "heads",
        "area",
        f"{heads_name(leader)} minus this",
        f"heads to halve {METRICS[metric]}",
    ]
    return Analysis(
        "curve-summaries",
        f"Area under each {METRICS[metric]} curve on {task_name(task)}",
        f"Area is the curve's mean height over log(1 + k), k = 0 to {ks[-1]}; lower is more "
        f"damage. {_CLEAR}.",
        Table(header if halves else header[:-1], cells),
        rows,
    )


def area_weights(ks: list[int]) -> np.ndarray:
    """The trapezoid rule over log(1 + k), for k = 0 and then ``ks``, scaled to sum to 1."""
    widths = np.diff(np.log1p([0, *ks]))
    return (np.append(widths, 0) + np.append(0, widths)) / (2 * widths.sum())


def _comparable(sweep: Sweep, task: str, metric: str) -> bool:
    measured = metric in sweep.metrics(task) and bool(sweep.rankings(task))
    return measured and not findings.obstacle(sweep, task)


def _halving(curve: Paired, ks: list[int]) -> tuple[float, ...]:
    """The smallest k that halves the intact value, and its interval. Infinite where none does."""

    def smallest(means: np.ndarray) -> np.ndarray:
        halved = means[..., 1:] <= means[..., :1] / 2 + 1e-9
        return np.where(halved, ks, math.inf).min(axis=-1)

    found = float(smallest(curve.values.mean(axis=0)))
    low, high = np.percentile(smallest(resampled_means(*curve)), [2.5, 97.5], method="nearest")
    return tuple(int(k) if k < math.inf else k for k in (found, min(low, found), max(high, found)))


def _needed(halving: tuple[float, ...], largest: int) -> str:
    found, low, high = halving
    text = f"{found}" if found < math.inf else f"more than {largest}"
    if low == high:
        return text
    return f"{text} [{low}, {high}]" if high < math.inf else f"{text} [{low} or more]"


def _marked(found: Difference | None, metric: str, looks: int = 1) -> str:
    if found is None:
        return ""
    value, low, high = (points(number, metric) for number in found[:3])
    return f"{value}{'*' if found.is_clear(looks) else ''} [{low}, {high}]"


def _about(sweep: Sweep, task: str, metric: str) -> dict[str, Any]:
    return {"mode": sweep.mode, "task": task, "metric": metric}


def _columns(name: str, values: tuple[float, ...]) -> dict[str, float | None]:
    names = (name, f"{name}_ci_low", f"{name}_ci_high")
    return {n: v if math.isfinite(v) else None for n, v in zip(names, values, strict=True)}
