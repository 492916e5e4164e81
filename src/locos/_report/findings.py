"""What the numbers support, in plain words: whether one set of heads does more damage than another.

A difference is claimed only where a paired test supports it. docs/report.md has the rules.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from statistics import fmean

import numpy as np

from locos._names import INTACT, NO_HEAD, PROBES, TEXT, parse_ranking, parse_task
from locos._report.formatting import (
    count,
    difference,
    estimate,
    number,
    points,
    selection,
    task_name,
)
from locos._report.results import ModeResults, Replies, RunReport, TopK, length_bins
from locos._run.analysis import BY_ACCURACY, is_untagged
from locos._run.records import AblationOutput, Detection, PilotResult, TrialRecord, is_cut
from locos._stats import MIN_GROUPS, loss_bound, paired_mean, proportion_interval

HOLDS, FAILS, UNTOLD, UNTESTED = "holds", "does not hold", "cannot be told", "not tested"
# Of accuracy. A claim also fails where a lead of this size is ruled out.
WORTHWHILE = 0.05
# Heads are enough if they alone keep this share of the intact accuracy.
ENOUGH = 0.8
# Prompts count as of several lengths if the longest is this many times the shortest.
_LENGTHS_DIFFER = 1.5
# Fewer trials allow no conclusion.
MIN_TRIALS = 10
GIVEN_SCORES = "The scores were given to locos.evaluate, and not measured in this run."
# A reply is a loop if its second half, of at least this length, also occurs earlier in it.
_LOOP_CHARACTERS = 6
# How detection's warnings begin, in any release, if they doubt that the model can do the probes.
_DOUBTS = (
    "In the pilot, the model did none",
    "The model can do none",
    "Accuracy is not clearly above chance",
    "The model does about as well without the needle",
)
# The grader's reasons for a failure, in the report's words.
_REASONS = {
    "the output is empty": "the reply is empty",
    "no output token overlaps the answer": "no token of the reply could be matched to the answer",
}


@dataclass(frozen=True)
class Finding:
    verdict: str
    sentence: str
    # Whether the opposite of the claim is clear.
    is_opposite: bool = False
    # The options of `locos ablate` that would settle it, and their tasks if not the claim's own.
    remedy: tuple[str, ...] = ()
    tasks: tuple[str, ...] = ()


def why_unranked(detection: Detection) -> str:
    if not detection.trials:
        return "The run has no detection, so no head has a score."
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
    if _is_mostly_untagged(results, task):
        return f"most of the intact model's replies on {name} close no answer tag"
    scored = f"the intact model's accuracy on {name}, {estimate(intact)},"
    if intact.ci_low <= (chance or 0):
        floor = f"chance ({number(chance)})" if chance else "0"
        return f"{scored} is not clearly above {floor}"
    no_needle = results.without_needle(task)
    if no_needle and not no_needle.ci_high < intact.ci_low:
        return f"{scored} is not clearly above its {estimate(no_needle)} without the needle"
    if intact.n < MIN_TRIALS:
        return f"the result on {name} rests on only {count(intact.n, 'trial')}"
    if 0 < (facts := results.group_count(task)) < MIN_GROUPS:
        few = count(facts, "fact")
        return f"the trials of {name} come from only {few}; a test needs {MIN_GROUPS}"
    return None


def detection_warnings(report: RunReport) -> list[str]:
    """Without the doubts that the model retrieves, once held-out trials have shown that it does."""
    tasks = ((results, task) for results in report.all_modes for task in results.named(PROBES))
    retrieves = any(not why_inconclusive(*each) for each in tasks)
    given = report.run.detection.warnings
    return [each for each in given if not (retrieves and each.startswith(_DOUBTS))]


def warnings(report: RunReport) -> list[str]:
    return [*detection_warnings(report), *report.run.manifest.ablation_warnings]


def accuracy(results: ModeResults, task: str, heads: TopK) -> str:
    row = results.get(task, *heads)
    return number(row.value) if row else "not measured"


def controls(results: ModeResults, task: str) -> str:
    """The intact model without the needle, and on a question that the needle does not answer."""
    asked = results.unanswerable(task)
    parts = [f"{estimate(row)} without the needle" for row in [results.without_needle(task)] if row]
    if asked:
        parts.append(f"{estimate(asked)} when asked a question that the needle does not answer")
    if not parts:
        return ""
    rates = f"{estimate(results.intact(task))} of {task_name(task)}, against {' and '.join(parts)}"
    copies = " So it may copy that answer whatever is asked." * _may_copy(results, task)
    return f"The intact model gives the needle's answer on {rates}.{copies}"


def hurts_more(results: ModeResults, task: str, a: TopK, b: TopK) -> Finding:
    """Whether ablating ``a`` costs more accuracy than ablating ``b``."""
    found = _test(results, {task: 1.0}, a, b)
    text = change(results, task, a, b, says_cut="--max-new-tokens" not in found.remedy)
    return replace(found, sentence=f"{text} {found.sentence}".strip())


def change(results: ModeResults, task: str, a: TopK, b: TopK, says_cut: bool = True) -> str:
    before, after, other = (accuracy(results, task, each) for each in ((INTACT, 0), a, b))
    text = f"Ablating {selection(*a)} takes accuracy on {task_name(task)} from {before} to {after}"
    text += f", against {other} for {selection(*b)}" if b[1] else ""
    return f"{text}{_gap(results, task, a, b, says_cut)}."


def _gap(results: ModeResults, task: str, a: TopK, b: TopK, says_cut: bool = True) -> str:
    """The paired difference in accuracy, in brackets."""
    if not (gap := results.difference(task, a, b)):
        return ""
    value, _, ends = difference(gap, "accuracy", WORTHWHILE).partition(" ")
    trials = (draws for each in (a, b) for draws in results.outputs(task, *each).values())
    cut = [is_cut(reply.ending) for draws in trials for reply in draws]
    cuts = f", with {sum(cut):,} of {len(cut):,} replies cut" * (says_cut and any(cut))
    return f" ({points(value)} {ends} on {count(gap.n, 'trial')}{cuts})"


def is_enough(results: ModeResults, task: str, leader: str) -> tuple[int, Finding]:
    """Whether a ranking's top k heads alone keep the accuracy, and at which k."""
    rivals = [name for name in results.rankings(task) if parse_ranking(name).control]
    ks, intact = results.ks(task, leader), results.intact(task)
    found = {k: _keeps(results, task, (leader, k)) for k in ks}
    # Going down from the largest k until one fails, trying many makes none hold by luck.
    shown = list(takewhile(lambda k: found[k].verdict == HOLDS, reversed(ks)))
    rows = results.curve(task, leader)
    reaching = [row.k for row in rows if intact and row.value >= ENOUGH * intact.value > 0]
    k = min(shown or reaching or ks[-1:])
    others = [(NO_HEAD, 0), *((name, k) for name in rivals if results.get(task, name, k))]
    beside = "; ".join(
        f"{selection(*each) if each[1] else 'no head'}, {accuracy(results, task, each)}"
        for each in others
    )
    text = (
        f"With only {selection(leader, k)} seeing the evidence, accuracy on {task_name(task)} is "
        f"{accuracy(results, task, (leader, k))}, against {accuracy(results, task, (INTACT, 0))} "
        f"intact{_gap(results, task, (leader, k), (INTACT, 0))}. With {beside}."
    )
    verdict = found[k]
    if verdict.verdict == HOLDS and not shown:
        verdict = too_few(results, [task], "Larger sets are not shown to be enough.")
    elif reaching and reaching[0] < k:
        fewer = f"{reaching[0]} keep {accuracy(results, task, (leader, reaching[0]))}"
        text += f" Fewer may do: {fewer}, with too wide an interval."
    return k, replace(verdict, sentence=f"{text} {verdict.sentence}".strip())


def _keeps(results: ModeResults, task: str, kept: TopK) -> Finding:
    """Whether ``kept`` has ENOUGH of the intact accuracy, however the replies in doubt go."""
    sets = [kept, (INTACT, 0), (NO_HEAD, 0)]
    if cause := why_inconclusive(results, task):
        return too_few(results, [task], f"{cause[0].upper()}{cause[1:]}.")
    if not (paired := results.paired(task, sets, "accuracy")):
        return Finding(UNTESTED, f"The run lacks the replies to compare on {task_name(task)}.")
    if not paired.contrast([0, -ENOUGH, 1]).ci_high < 0:
        return too_few(results, [task], "The model may do as well with no head seeing it.")
    own, intact = (results.outputs(task, *each) for each in sets[:2])
    pairs = [(own[trial], intact[trial]) for trial in own if trial in intact]
    groups, verdicts = [x[0].group for x, _ in pairs], set()
    for lenient in (True, False):
        part, full = np.array([(_mark(x, lenient), _mark(y, not lenient)) for x, y in pairs]).T
        short = paired_mean(part - ENOUGH * full, groups, results.seed, (-ENOUGH, 1)).ci_high < 0
        holds = loss_bound(full, part, groups, results.seed) <= 1 - ENOUGH
        verdicts.add(HOLDS if holds else FAILS if short else UNTOLD)
    if verdicts == {UNTOLD}:
        return too_few(results, [task], "The interval is too wide.")
    if len(verdicts) > 1:
        return _in_doubt(results, task, [reply for x, y in pairs for reply in (*x, *y)])
    return Finding(verdicts.pop(), "")


def weak_lengths(results: ModeResults, task: str) -> str:
    """A sentence on the lengths at which the intact model fails a task that it can do overall."""
    own = [o for o, *_ in results.outputs(task, INTACT, 0).values() if o.prompt_tokens]
    if not own or parse_task(task).is_parametric or why_inconclusive(results, task):
        return ""
    columns = zip(*((o.correct, o.group, o.chance or 0, o.prompt_tokens) for o in own), strict=True)
    right, groups, chance, tokens = map(np.array, columns)
    if tokens.max() < _LENGTHS_DIFFER * tokens.min():
        return ""
    weak = [
        f"{name} tokens ({number(right[at].mean())} right)"
        for name, at in length_bins(tokens).items()
        if not proportion_interval(right[at], groups[at].tolist(), results.seed)[1]
        > chance[at].mean()
    ]
    text = "This pools lengths, and the intact model is not clearly above chance at"
    return f"{text} {' or '.join(weak)}." * bool(weak)


def dissociates_more(results: ModeResults, probes: str, pool: str, a: TopK, b: TopK) -> Finding:
    """Whether ``a`` has a higher dissociation score than ``b``. The intact model's is 0."""
    # A score is the share of retrieval lost, less the share of parametric accuracy lost.
    retrieval, recall = (row.value if (row := results.intact(t)) else 0 for t in (probes, pool))
    found = _test(results, {probes: 1 / (retrieval or 1), pool: -1 / (recall or 1)}, a, b)
    # Parametric accuracy that rises makes no set of heads a set of retrieval heads.
    if found.verdict == HOLDS:
        lost = _test(results, {probes: 1}, a, (INTACT, 0))
        found = found if lost.verdict == HOLDS else lost
    scores = [
        f"{estimate(row, BY_ACCURACY)} for {selection(*each)} (by ROUGE-L, as in the paper, "
        f"{estimate(results.get(pool, *each, 'dissociation'), 'dissociation') or 'none'})"
        for each in (a, b)
        if (row := results.get(pool, *each, BY_ACCURACY))
    ]
    text = f"The dissociation score by accuracy is {', against '.join(scores)}." * bool(scores)
    return replace(found, sentence=f"{text} {found.sentence}".strip())


def clear_gap(first: Replies, second: Replies) -> float:
    """The difference in accuracy on the trials that both have, or 0 if it is not clear."""
    shared = [trial for trial in first if trial in second]
    gaps = [first[trial][0].correct - second[trial][0].correct for trial in shared]
    groups = [first[trial][0].group for trial in shared]
    return gap.value if shared and (gap := paired_mean(np.array(gaps), groups)).is_clear() else 0


def too_few(results: ModeResults, tasks: Sequence[str], sentence: str) -> Finding:
    """Four times the trials halve an interval. They cannot make a model tag its answers."""
    if _is_mostly_untagged(results, tasks[0]):
        return Finding(UNTOLD, sentence, tasks=(_without_steps(tasks[0]),))
    sizes = (4 * row.n for task in tasks if (row := results.intact(task)))
    return Finding(UNTOLD, sentence, remedy=("--trials", str(max([6 * MIN_TRIALS, *sizes]))))


def _test(results: ModeResults, weights: dict[str, float], a: TopK, b: TopK) -> Finding:
    """Whether the weighted sum over tasks of ``a``'s accuracy minus ``b``'s is below 0.

    No verdict rests on a reply whose grade is in doubt: it must stand whichever way those go.
    """
    pairs: dict[str, list[tuple[list[AblationOutput], list[AblationOutput]]]] = {}
    for task in weights:
        own, other = results.outputs(task, *a), results.outputs(task, *b)
        pairs[task] = [(own[trial], other[trial]) for trial in own if trial in other]
        if not pairs[task]:
            return Finding(UNTESTED, f"The run lacks the replies to compare on {task_name(task)}.")
    first = next(iter(weights))
    for task in weights:
        if cause := why_inconclusive(results, task):
            return too_few(results, [*weights], f"{cause[0].upper()}{cause[1:]}.")

    # Scaled so that the mean over all the trials is the weighted sum of the tasks' means.
    total = sum(map(len, pairs.values()))
    scale = {task: weight * total / len(pairs[task]) for task, weight in weights.items()}
    trials = [(task, *pair) for task in pairs for pair in pairs[task]]
    groups = [f"{task}/{own[0].group}" for task, own, _ in trials]
    limit = max(map(abs, scale.values()))
    verdicts, opposite = set(), []
    for lenient in (True, False):
        gaps = [scale[t] * (_mark(x, lenient) - _mark(y, not lenient)) for t, x, y in trials]
        gap = paired_mean(np.round(gaps, 12), groups, results.seed, (-limit, limit))
        opposite.append(gap.is_clear() and gap.value > 0)
        if gap.is_clear() and gap.value < 0:
            verdicts.add(HOLDS)
        else:
            verdicts.add(FAILS if opposite[-1] or gap.ci_low > -WORTHWHILE else UNTOLD)

    if verdicts == {UNTOLD}:
        found = too_few(results, [*weights], "The interval is too wide.")
    elif len(verdicts) == 1:
        found = Finding(verdicts.pop(), "", all(opposite))
    else:
        found = _in_doubt(results, first, [o for _, x, y in trials for o in (*x, *y)])
    if _may_copy(results, first):
        caveat = "This may be copying, and is not shown to be non-literal retrieval."
        return replace(found, sentence=f"{found.sentence} {caveat}".strip())
    return found


def _mark(draws: Sequence[AblationOutput], lenient: bool) -> float:
    """A trial's accuracy, if the replies in doubt are all right or else all wrong."""
    return fmean(lenient if is_untagged(o) or _may_go_on(o) else o.correct for o in draws)


def _may_go_on(output: AblationOutput) -> bool:
    """Whether a reply was cut before it could come right. A loop or an exact match never would."""
    if output.correct or not is_cut(output.ending) or parse_task(output.task).is_parametric:
        return False
    half = len(output.output) // 2
    return half < _LOOP_CHARACTERS or output.output.find(output.output[half:]) == half


def _in_doubt(results: ModeResults, task: str, outputs: Sequence[AblationOutput]) -> Finding:
    cut, untagged = (sum(map(test, outputs)) for test in (_may_go_on, is_untagged))
    whole = f"of {len(outputs):,} replies"
    if untagged > cut:
        sentence = f"{untagged:,} {whole} close no answer tag, and could change the verdict."
        return Finding(UNTOLD, sentence, tasks=(_without_steps(task),))
    # A token is seldom less than a character, so this is well above the limit that cut them.
    limit = max(512, 2 * max(len(o.output) for o in outputs if _may_go_on(o)))
    limit = max(limit, 16_384 * any(o.ending == "thinking-limit" for o in outputs))
    sentence = f"The token limit cut {cut:,} {whole} too early, which could change the verdict."
    return Finding(UNTOLD, sentence, remedy=("--max-new-tokens", str(limit)), tasks=(task,))


def _is_mostly_untagged(results: ModeResults, task: str) -> bool:
    return bool((intact := results.intact(task)) and results.untagged(intact) > intact.n / 2)


def _without_steps(task: str) -> str:
    """The same questions, to be answered directly and so without tags."""
    return task.replace(":steps", "")


def _may_copy(results: ModeResults, task: str) -> bool:
    """Whether the model gives the needle's answer about as often when asked something else."""
    if not (control := results.unanswerable(task)) or why_inconclusive(results, task):
        return False
    return clear_gap(*(results.outputs(each, INTACT, 0) for each in (task, control.task))) <= 0
