"""What the numbers support, in plain words.

A difference is claimed only where a paired test supports it. docs/report.md has the rules.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from locos._names import INTACT, PARAMETRIC, PROBES, RANDOM_CONTROLS, TEXT, parse_ranking
from locos._report.formatting import (
    count,
    cut_count,
    estimate,
    interval,
    number,
    selection,
    task_name,
)
from locos._report.results import ModeResults, controls_for
from locos._run.analysis import probes_beside
from locos._run.records import AblationRow, Detection, Estimate, PilotResult, TrialRecord, is_cut
from locos._stats import groups_needed

# A bootstrap over fewer trials often gives an interval of no width, which proves nothing.
MIN_TRIALS = 10
# The grader's reasons for a failure, in the report's words.
_REASONS = {
    "the output is empty": "the reply is empty",
    "no output token overlaps the answer": "no token of the reply could be matched to the answer",
}


@dataclass(frozen=True)
class Finding:
    verdict: Literal[
        "clear effect", "unclear", "no effect shown", "no conclusion", "not tested", "KV cache"
    ]
    sentence: str
    # The trials and the paired difference behind the sentence.
    basis: str = ""


def why_unranked(detection: Detection) -> str:
    if detection.passed:
        return "None of this run's detectors ranks heads."
    return "No trial passed, so no head has a score."


def pilot_choice(pilot: Sequence[PilotResult]) -> str:
    def probes(chosen: bool) -> str:
        return ", ".join(
            f"{r.level} '{r.kind}' ({number(r.accuracy)} right, chance {number(r.chance)})"
            for r in pilot
            if r.chosen == chosen
        )

    if not pilot:
        return ""
    too_hard = f" The model could not do: {probes(False)}." if probes(False) else ""
    trials = count(pilot[0].n, "trial")
    return f"A pilot of {trials} each chose the probes: {probes(True)}.{too_hard}"


def why_failed(trial: TrialRecord) -> str:
    """Why a detection trial's reply counted as wrong, in plain words."""
    reason = trial.reason or "no reason was recorded"
    if is_cut(trial.ending) and "thinking" not in reason:
        return "a limit on tokens ended the reply before it gave the answer"
    if not (recall := re.match(r"ROUGE-1 recall is ([\d.]+)", reason)):
        return _REASONS.get(reason, reason)
    if float(recall[1]):
        return "the reply has only some of the answer's words"
    reply = trial.output.strip().strip('."').casefold()
    if len(reply) > 2 and reply in evidence(trial).casefold():
        return "the reply repeats words of the evidence, but not the answer"
    return "the reply has no word of the answer"


def early_cut_clause(trials: Sequence[TrialRecord]) -> str:
    """A clause that says how many of the truncated replies ended before their answer."""
    cut = [trial for trial in trials if is_cut(trial.ending)]
    return f", {sum(not trial.passed for trial in cut):,} of them before the answer" if cut else ""


def evidence(trial: TrialRecord) -> str:
    return " … ".join(trial.prompt[start:end] for start, end in trial.evidence)


def why_inconclusive(results: ModeResults, task: str) -> str | None:
    """Why ablation cannot show anything on this task, if that is so."""
    intact, chance, name = results.intact(task), results.chance(task), task_name(task)
    if intact is None:
        return None if task == TEXT else f"the intact model's accuracy on {name} was not measured"
    if math.isnan(intact.ci_low) or results.group_count(task) == 1:
        return f"all the trials of {name} come from one fact or group, which gives no interval"
    scored = f"the intact model's accuracy on {name}, {estimate(intact)},"
    if intact.ci_low <= (chance or 0):
        floor = f"chance ({number(chance)})" if chance else "0"
        return f"{scored} is not clearly above {floor}"
    no_needle = results.without_needle(task)
    if no_needle and not _interval_below(no_needle, intact):
        return f"{scored} is not clearly above its {estimate(no_needle)} without the needle"
    if intact.n < MIN_TRIALS:
        return f"the result on {name} rests on only {count(intact.n, 'trial')}"
    tests = max((len(results.ks(task, heads)) for heads in results.rankings(task)[:1]), default=1)
    if 0 < (facts := results.group_count(task)) < (needed := groups_needed(tests)):
        return (
            f"the trials of {name} come from only {count(facts, 'fact')}, "
            f"and a test at {count(tests, 'value')} of k needs {needed}"
        )
    return None


def finding(results: ModeResults, task: str | None = None, *, largest_k: bool = False) -> Finding:
    """Whether ablating the main ranking hurts a task, and hurts it more than random heads do."""
    task = task or results.main_tasks[0]
    if cause := why_inconclusive(results, task):
        return Finding("no conclusion", f"No conclusion can be drawn: {cause}.")
    name, intact = task_name(task), results.intact(task)
    heads = next(iter(results.rankings(task)), "")
    curve = results.curve(task, heads)[-1:] if largest_k else results.curve(task, heads)
    if intact is None or not curve:
        return Finding("no conclusion", f"No accuracy under ablation was measured on {name}.")

    def change(row: AblationRow) -> str:
        return f"accuracy on {name} from {number(intact.value)} to {number(row.value)}"

    def below(lower: AblationRow, upper: AblationRow) -> bool:
        found = results.difference(task, (lower.heads, lower.k), (upper.heads, upper.k))
        if found is None:
            return _interval_below(lower, upper)
        return found.value < 0 and found.is_clear(len(curve))

    drops = [row for row in curve if below(row, intact)]
    if not drops:
        row = curve[-1]
        rose = below(intact, row)
        judged = "a rise, not a drop" if rose else "which these trials cannot tell from no change"
        sentence = f"Ablating {selection(heads, row.k)} takes {change(row)}, {judged}."
        return Finding("no effect shown", sentence, _basis(results, intact, row))
    # The values of k at which these heads also do more damage than every random control.
    specific = [
        row
        for row in drops
        if (controls := _controls(results, row)) and all(below(row, other) for other in controls)
    ]
    row = (specific or drops)[0]
    effect = f"Ablating {selection(heads, row.k)} cuts {change(row)}"
    against = " and ".join(
        f"{number(other.value)} for {selection(other.heads, other.k)}"
        for other in _controls(results, row)
    )
    if specific:
        last = specific[-1]
        more = f" The top {last.k} bring it to {number(last.value)}." if last.k > row.k else ""
        rest = f", against {against}.{more}"
    elif against:
        rest = f", but not clearly below the controls: {against}."
    elif parse_ranking(heads).control:
        rest = "; only controls were ablated."
    else:
        rest = ", but no random control shows that these heads are special."
    basis = _basis(results, intact, row)
    return Finding("clear effect" if specific else "unclear", effect + rest, basis)


def _basis(results: ModeResults, intact: AblationRow, row: AblationRow) -> str:
    facts = f" from {count(n, 'fact')}" if (n := results.group_count(row.task)) else ""
    text = (
        f"Measured on {count(row.n, 'trial')}{facts}, with 95% intervals: "
        f"intact {estimate(intact)}, ablated {estimate(row)}"
    )
    if found := results.difference(row.task, (row.heads, row.k), (INTACT, 0)):
        p = "p < 0.001" if found.p < 0.001 else f"p = {found.p:.2g}"
        ends = interval(found.ci_low, found.ci_high)
        text += f", a change of {100 * found.value:+z.0f} points {ends} ({p})"
    before, after = results.cut(intact), results.cut(row)
    if before or after:
        text += (
            f". A limit cut {cut_count(before)} intact and {cut_count(after)} ablated replies short"
        )
    return text + "."


def dissociation_finding(results: ModeResults, task: str = PARAMETRIC) -> Finding | None:
    """Whether ablation hurts retrieval more than parametric recall, at the largest k."""
    curves = (results.curve(task, heads, "dissociation") for heads in results.rankings(task))
    curve = next(filter(None, curves), None)
    if curve is None:
        return None
    row = curve[-1]
    probes = probes_beside(task, (t for t in results.tasks if results.get(t, row.heads, row.k)))
    if cause := why_inconclusive(results, probes or PROBES) or why_inconclusive(results, task):
        return Finding("no conclusion", f"No conclusion can be drawn: {cause}.")
    clear, recall = row.ci_low > 0, "parametric recall" if task == PARAMETRIC else task_name(task)
    return Finding(
        "clear effect" if clear else "no effect shown",
        f"Ablating {selection(row.heads, row.k)} {'hurts' if clear else 'does not clearly hurt'} "
        f"retrieval more than {recall} (dissociation score {estimate(row, row.metric)}).",
    )


def _controls(results: ModeResults, row: AblationRow) -> list[AblationRow]:
    """The random controls that were measured at the same k. A control has none of its own."""
    kinds = () if parse_ranking(row.heads).control else RANDOM_CONTROLS
    names = controls_for(row.heads, results.rankings(row.task), kinds)
    return [found for heads in names if (found := results.get(row.task, heads, row.k))]


def _interval_below(lower: AblationRow | Estimate, upper: AblationRow) -> bool:
    return lower.ci_high < upper.ci_low
