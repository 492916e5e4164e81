"""What the numbers support, in plain words.

A difference is claimed only where a paired test supports it. docs/report.md has the rules.
"""

from dataclasses import dataclass
from typing import Literal

from locos._report.ablation import Sweep
from locos._report.outcomes import facts_needed
from locos._report.words import count, estimate, number, selection, task_name
from locos._run.folder import Run
from locos._run.records import (
    CONTROLS,
    NO_NEEDLE,
    PARAMETRIC,
    PROBES,
    RANDOM_CONTROLS,
    TEXT,
    AblationRow,
    Detection,
)

# A bootstrap over fewer trials often gives an interval of no width, which proves nothing.
MIN_TRIALS = 10


@dataclass(frozen=True)
class Finding:
    verdict: Literal["clear effect", "unclear", "no effect shown", "no conclusion", "not tested"]
    sentence: str


def why_unranked(detection: Detection) -> str:
    if detection.passed:
        return "None of this run's detectors ranks heads."
    return "No trial passed, so no head has a score."


def warnings(run: Run) -> list[str]:
    return [*run.detection.warnings, *run.manifest.ablation_warnings]


def obstacle(sweep: Sweep, task: str) -> str | None:
    """Why ablation cannot show anything on this task, if that is so."""
    intact, chance, name = sweep.intact(task), sweep.chance(task), task_name(task)
    if intact is None:
        return None if task == TEXT else f"the intact model's accuracy on {name} was not measured"
    scored = f"the intact model's accuracy on {name}, {estimate(intact)},"
    if intact.ci_low <= (chance or 0):
        floor = f"chance ({number(chance)})" if chance else "0"
        return f"{scored} is not clearly above {floor}"
    blind = sweep.intact(NO_NEEDLE) if task == PROBES else None
    if blind and not _apart(blind, intact):
        return f"{scored} is not clearly above its {estimate(blind)} without the needle"
    if intact.n < MIN_TRIALS:
        return f"the result on {name} rests on only {count(intact.n, 'trial')}"
    looks = max((len(sweep.ks(task, heads)) for heads in sweep.rankings(task)[:1]), default=1)
    if 0 < (facts := sweep.outcomes.facts(task)) < (needed := facts_needed(looks)):
        return (
            f"the trials of {name} come from only {count(facts, 'fact')}, "
            f"and a test at {count(looks, 'value')} of k needs {needed}"
        )
    return None


def finding(sweep: Sweep, task: str | None = None, *, largest_k: bool = False) -> Finding:
    """Whether ablating the leading ranking hurts a task, and more than random heads do."""
    task = task or sweep.main_task
    if cause := obstacle(sweep, task):
        return Finding("no conclusion", f"No conclusion can be drawn: {cause}.")
    name, intact = task_name(task), sweep.intact(task)
    heads = next(iter(sweep.rankings(task)), "")
    curve = sweep.curve(task, heads)[-1 if largest_k else 0 :]
    if intact is None or not curve:
        return Finding("no conclusion", f"No accuracy under ablation was measured on {name}.")

    def change(row: AblationRow) -> str:
        return f"accuracy on {name} from {number(intact.value)} to {number(row.value)}"

    def below(lower: AblationRow, upper: AblationRow) -> bool:
        found = sweep.outcomes.difference(task, (lower.heads, lower.k), (upper.heads, upper.k))
        if found is None:
            return _apart(lower, upper)
        return found.value < 0 and found.is_clear(len(curve))

    drops = [row for row in curve if below(row, intact)]
    if not drops:
        row = curve[-1]
        rose = below(intact, row)
        judged = "a rise, not a drop" if rose else "which these trials cannot tell from no change"
        return Finding(
            "no effect shown", f"Ablating {selection(heads, row.k)} takes {change(row)}, {judged}."
        )
    specific = [
        row
        for row in drops
        if (controls := _controls(sweep, row)) and all(below(row, other) for other in controls)
    ]
    row = (specific or drops)[0]
    cut = f"Ablating {selection(heads, row.k)} cuts {change(row)}"
    against = " and ".join(
        f"{number(other.value)} for {selection(other.heads, other.k)}"
        for other in _controls(sweep, row)
    )
    if specific:
        last = specific[-1]
        more = f" The top {last.k} bring it to {number(last.value)}." if last.k > row.k else ""
        return Finding("clear effect", f"{cut}, against {against}.{more}")
    if against:
        return Finding("unclear", f"{cut}, but not clearly below the controls: {against}.")
    if heads in CONTROLS:
        return Finding("unclear", f"{cut}; only controls were ablated.")
    return Finding("unclear", f"{cut}, but no random control shows that these heads are special.")


def dissociation_finding(sweep: Sweep) -> Finding | None:
    """Whether retrieval suffers more than what the model knows, at the largest k."""
    curves = (
        sweep.curve(PARAMETRIC, heads, "dissociation") for heads in sweep.rankings(PARAMETRIC)
    )
    curve = next(filter(None, curves), None)
    if curve is None:
        return None
    if cause := obstacle(sweep, PROBES) or obstacle(sweep, PARAMETRIC):
        return Finding("no conclusion", f"No conclusion can be drawn: {cause}.")
    row = curve[-1]
    lead = f"Ablating {selection(row.heads, row.k)}"
    score = f"(dissociation score {estimate(row, 'dissociation')})"
    if row.ci_low > 0:
        return Finding(
            "clear effect", f"{lead} hurts retrieval more than parametric recall {score}."
        )
    return Finding(
        "no effect shown",
        f"{lead} does not clearly hurt retrieval more than parametric recall {score}.",
    )


def _controls(sweep: Sweep, row: AblationRow) -> list[AblationRow]:
    if row.heads in CONTROLS:
        return []
    return [found for heads in RANDOM_CONTROLS if (found := sweep.get(row.task, heads, row.k))]


def _apart(lower: AblationRow, upper: AblationRow) -> bool:
    return lower.ci_high < upper.ci_low
