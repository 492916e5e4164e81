"""A run's conclusion: whether each of the paper's five claims, RQ1 to RQ5, holds on it.

docs/report.md has the rules. The mode and the k that decide a claim follow from what was run,
never from what came out.
"""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import product

from locos._detectors import main_of
from locos._names import (
    INTACT,
    KEEP_ONLY,
    PARAMETRIC,
    PARAMETRIC_TASKS,
    PROBES,
    TEXT,
    parse_ranking,
    parse_task,
)
from locos._report import findings, remedies
from locos._report.findings import FAILS, HOLDS, UNTESTED, UNTOLD, Finding, hurts_more
from locos._report.formatting import difference, mode_name, number, selection, task_name
from locos._report.results import ModeResults, RunReport, controls_for, unique, whole_tasks
from locos._run.analysis import probes_beside

# The paper ablates 50 heads. Qwen3-8B, on which it reports most, has 1,152.
PAPER_K, PAPER_HEADS = 50, 1152
# What should do no harm is not harmless if it costs this share of the accuracy.
GENERAL_DAMAGE = 0.2
SETTLE = "To settle it:"
# Judges a claim at one k.
Rule = Callable[[ModeResults, int], Finding]


@dataclass(frozen=True)
class Claim:
    claim: str
    # What is claimed, in a few words.
    about: str
    verdict: str
    sentence: str
    task: str
    rival: str | None
    k: int
    mode: str
    # What would settle a claim that cannot be told or was not tested.
    command: str | None

    def __str__(self) -> str:
        return f"{self.claim} ({self.about}): {self.verdict}. {self.sentence}"


def nearest_k(ks: Collection[int], heads: int) -> int:
    """The k whose share of the heads is nearest to the paper's. No model needs more than 50."""
    target = min(PAPER_K, PAPER_K * heads / PAPER_HEADS)
    return min(sorted(ks), key=lambda k: abs(math.log(k / target)), default=max(round(target), 1))


class Conclusion:
    """``folder`` stands for the run in commands. With ``k``, no other k is looked at."""

    def __init__(self, report: RunReport, folder: str | None = None, k: int | None = None) -> None:
        self._run, self._folder, self._k = report.run, folder or str(report.run.path), k
        self._leader = main_of(list(report.scores)) or "locos"
        self._heads = len(report.run.manifest.model.shape.heads)
        self._modes = [results for results in report.modes if any(row.k for row in results.rows)]
        self._tasks = unique(t for r in self._modes for t in r.tasks if not r.is_part(t))
        self._kept = [report.kept] if report.kept else []
        self._retrieval = self._named(PROBES, "nolima") or [PROBES]

    @cached_property
    def claims(self) -> list[Claim]:
        found = []
        for task in self._retrieval:
            found += [self._against("RQ1", task, rival) for rival in self._rivals(task, "wu")]
            if self._leader != "attention":
                found.append(self._against("RQ2", task, "attention"))
            else:
                found.append(self._against("RQ2", task, "attention", "locos"))
            found.append(self._bottom(task))
        options = unique(parse_task(task).options for task in self._named(*PARAMETRIC_TASKS))
        found += [claim for each in options or [""] for claim in self._specificity(each)]
        for task in [t for t in self._tasks if parse_task(t).is_downstream] or ["babilong"]:
            found += [self._against("RQ5", task, rival) for rival in self._rivals(task)]
        return sorted(found, key=lambda claim: claim.claim)

    @cached_property
    def notes(self) -> list[str]:
        """The ablation mode, what the controls showed, and whether other modes agree."""
        if not self._modes:
            return []
        sweep, *others = self._modes
        notes = [] if others else [f"Ablation: {mode_name(sweep.mode)}."]
        for task in self._retrieval:
            notes += [findings.controls(sweep, task), *(self._agreement(o, task) for o in others)]
        return list(filter(None, notes))

    @cached_property
    def sufficiency(self) -> list[Claim]:
        """Whether the top heads are enough, by task and ranking. The paper makes no such claim."""
        return [
            self._is_enough(results, task, name)
            for results, task in whole_tasks(self._kept)
            for name in results.rankings(task)
            if not parse_ranking(name).control
        ]

    @cached_property
    def other_test(self) -> str:
        """How to test necessity or sufficiency, where the leading heads had only the other."""
        for results, task in whole_tasks(self._kept or self._modes)[:1]:
            leader = next(iter(results.rankings(task)), "")
            is_lacking = leader not in self._rankings(task) or not results.keeps
            has_evidence = results.keeps or parse_task(task).has_needles
            if is_lacking and has_evidence and leader in self._run.detection.detectors:
                mode = self._where_to_test()[1] if results.keeps else KEEP_ONLY
                ks = ",".join(map(str, results.ks(task, leader)))
                _, command = self._remedy([task], [leader, "random"], ks, mode)
                aim = "needed" if results.keeps else "enough"
                return f"To test if they are {aim}: {command}" if command else ""
        return ""

    def _is_enough(self, results: ModeResults, task: str, leader: str) -> Claim:
        k, found = findings.is_enough(results, task, leader)
        about = f"{findings.ENOUGH:.0%} of the accuracy with only {selection(leader, k)}"
        caveats, command = [findings.weak_lengths(results, task)], None
        if found.remedy and leader in self._run.detection.detectors:
            ks = ",".join(str(each) for each in results.ks(task, leader) if each >= k)
            more, command = self._remedy([task], [leader], ks, KEEP_ONLY, found.remedy)
            caveats += more
        sentence = " ".join(filter(None, [found.sentence, *caveats]))
        verdict = found.verdict
        return Claim("Sufficiency", about, verdict, sentence, task, None, k, KEEP_ONLY, command)

    def _named(self, *bases: str) -> list[str]:
        return [task for task in self._tasks if parse_task(task).base in bases]

    def _rankings(self, task: str) -> list[str]:
        return unique(name for results in self._modes for name in results.rankings(task))

    def _rivals(self, task: str, *required: str) -> list[str]:
        """Random heads, and Wu's and layer-matched ones where they were ablated."""
        names = self._rankings(task)
        wu = [name for name in names if name.partition("@")[0] == "wu"] or required
        matched = [name for name in self._controls(task, "layer-random") if name in names]
        return [name for name in ("random", *matched, *wu) if name != self._leader]

    def _controls(self, task: str, kind: str) -> list[str]:
        """The control that follows the leader. The run's default one may follow another ranking."""
        if self._run.manifest.controls_follow in (None, self._leader):
            return controls_for(self._leader, self._rankings(task), [kind])
        return [f"{kind}:{self._leader}"]

    def _against(self, claim: str, task: str, rival: str, leader: str = "") -> Claim:
        leader = leader or self._leader
        where = "" if parse_task(task).base == PROBES else f" on {task_name(task)}"
        return self._judge(
            (claim, f"{leader} heads matter more than {rival} heads{where}", rival),
            [[task]],
            [leader, rival],
            lambda results, k: hurts_more(results, task, (leader, k), (rival, k)),
        )

    def _bottom(self, task: str) -> Claim:
        (bottom,) = self._controls(task, "bottom")
        rule = partial(_bottom_is_harmless, task, self._leader, bottom)
        label = "RQ3", "the bottom heads matter little", bottom
        return self._judge(label, [[task]], [self._leader, bottom], rule, also=["random"])

    def _specificity(self, options: str) -> Iterator[Claim]:
        pool, leader = PARAMETRIC + options, self._leader
        parts = [t for t in self._named(*PARAMETRIC_TASKS) if parse_task(t).options == options]
        probes = probes_beside(pool, self._tasks) or self._retrieval[0]
        tasks = [probes, *(parts or ["cities", "arithmetic"])]
        # One parametric task is enough to show that the damage is general.
        first = self._judge(
            ("RQ4", "the damage is specific to retrieval", None),
            [tasks, *([part] for part in parts)],
            [leader],
            partial(_is_specific, tasks, pool, leader),
        )
        yield first
        if first.verdict not in (HOLDS, UNTOLD):
            return
        wu = [name for name in self._rivals(probes) if name.partition("@")[0] == "wu"]
        for rival in unique([*self._rivals(pool), *wu]):
            label = "RQ4", f"{leader} heads are more specific than {rival} heads", rival
            rule = partial(_is_more_specific, probes, pool, leader, rival)
            yield self._judge(label, [tasks], [leader, rival], rule)

    def _judge(
        self,
        label: tuple[str, str, str | None],
        choices: Sequence[Sequence[str]],
        heads: Sequence[str],
        rule: Rule,
        also: Sequence[str] = (),
    ) -> Claim:
        """Apply a rule in the first mode that has all the ``heads`` on one choice of tasks."""
        tasks, (name, about, rival) = choices[0], label
        for measured, results in product(choices, self._modes):
            if ks := self._shared_ks(results, measured, heads):
                (k, found), mode = self._at_one_k(results, ks, rule), results.mode
                caveats = [*self._ties(heads, k), findings.weak_lengths(results, measured[0])]
                break
        else:
            k, mode = self._where_to_test()
            names = ", ".join(map(task_name, tasks))
            lack = f"It needs {' and '.join(heads)} heads ablated at one k on {names}."
            found, caveats = Finding(UNTESTED, lack), []
        command, asked, heads = None, found.tasks or tasks, [*heads, *also]
        caveats += [f"Ablation: {mode_name(mode)}."] * (len(self._modes) > 1)
        if found.verdict in (UNTOLD, UNTESTED):
            more, command = self._remedy(asked, heads, str(k), mode, found.remedy)
            caveats += more
        sentence = " ".join(filter(None, [found.sentence, *caveats]))
        return Claim(name, about, found.verdict, sentence, tasks[0], rival, k, mode, command)

    def _remedy(
        self, tasks: Sequence[str], heads: list[str], ks: str, mode: str, more: Sequence[str] = ()
    ) -> tuple[list[str], str | None]:
        """What must be done first, if anything, and the command that measures these heads."""
        sizes = (r.intact(task) for r in [*self._modes, *self._kept][:1] for task in tasks)
        used = (row for row in sizes if row and "--trials" in more)
        whole = [row.task for row in used if remedies.is_used_whole(self._run, row)]
        # A run refuses a task's file that has changed, but takes other probes as a new run.
        how = {t: "" if parse_task(t).base == PROBES else ", under a new file name" for t in whole}
        first = [
            f"All rows of {task_name(t)} are used: first add more rows{how[t]}." for t in whole
        ]
        more = *self._draws(tasks[0], heads, mode), *more
        is_anew = any(parse_task(task).base == PROBES for task in whole)
        return first, remedies.command(
            self._run, self._folder, tasks, heads, ks, mode, more, is_anew
        )

    def _ties(self, heads: Sequence[str], k: int) -> Iterator[str]:
        for each in self._run.ablated_heads():
            if each.tied and each.k == k and each.heads in heads:
                yield f"Of {selection(each.heads, k)}, {each.tied} only won a tie at random."

    def _draws(self, task: str, heads: Sequence[str], mode: str) -> tuple[str, ...]:
        """The option that keeps the random controls as they are, on this task if it has any."""
        both = whole_tasks([*self._modes, *self._kept])
        found = [(t != task, r.mode != mode, n) for r, t in both for n in r.draws(t)]
        is_needed = any("random" in name for name in heads)
        return ("--draws", str(min(found)[2])) if found and is_needed else ()

    def _shared_ks(
        self, results: ModeResults, tasks: Sequence[str], heads: Sequence[str]
    ) -> set[int]:
        ks = set.intersection(*({*results.ks(*each)} for each in product(tasks, heads)))
        return ks & {self._k} if self._k else ks

    def _at_one_k(self, results: ModeResults, ks: set[int], rule: Rule) -> tuple[int, Finding]:
        """A larger k can only count against a claim, so trying many makes none hold by luck."""
        k = nearest_k(ks, self._heads)
        found = rule(results, k)
        larger = {each: rule(results, each) for each in sorted(ks) if each > k}
        against = [each for each in larger if larger[each].is_opposite]
        if found.is_opposite or not against:
            return k, found
        if PAPER_K in against:
            sentence = f"{larger[PAPER_K].sentence} At k = {k} alone: {found.verdict}."
            return PAPER_K, replace(larger[PAPER_K], sentence=sentence)
        sentence = f"{found.sentence} It fails at k = {against[0]}. {larger[against[0]].sentence}"
        return k, replace(found, sentence=sentence)

    def _where_to_test(self) -> tuple[int, str]:
        """The k and the mode of the run's sweep, so that its results are used again."""
        ks = self._modes[0].ks(self._retrieval[0], self._leader) if self._modes else []
        mode = self._modes[0].mode if self._modes else "query-mean"
        return self._k or nearest_k(ks, self._heads), mode

    def _agreement(self, other: ModeResults, task: str) -> str:
        """The leader against random heads at one k, in the sweep's mode and in another."""
        both, heads = (self._modes[0], other), (self._leader, "random")
        if not (ks := set.intersection(*(self._shared_ks(r, [task], heads) for r in both))):
            return ""
        top, random = ((name, nearest_k(ks, self._heads)) for name in heads)
        verdicts = [hurts_more(results, task, top, random).verdict for results in both]
        sides = " and ".join(
            f"{findings.accuracy(results, task, top)} and "
            f"{findings.accuracy(results, task, random)} ({mode_name(results.mode)}: RQ1 {verdict})"
            for results, verdict in zip(both, verdicts, strict=True)
        )
        gap = findings.clear_gap(*(results.outputs(task, *top) for results in both))
        agree = verdicts[0] == verdicts[1] and not gap
        ending = "agree" if agree else "disagree"
        if agree and verdicts[0] not in (HOLDS, FAILS):
            ending = "settle nothing"
        return (
            f"On {task_name(task)}, {selection(*top)} and {selection(*random)} leave {sides}, "
            f"so the two ablations {ending}."
        )


def _bottom_is_harmless(
    task: str, leader: str, bottom: str, results: ModeResults, k: int
) -> Finding:
    """RQ3: the bottom heads do less damage than the top ones, and no more than random ones."""
    baseline = ("random", k) if results.get(task, "random", k) else (INTACT, 0)
    harm, found = (
        hurts_more(results, task, *sets)
        for sets in (((bottom, k), baseline), ((leader, k), (bottom, k)))
    )
    gap, likelihood = (
        results.difference(task, (bottom, k), baseline, metric)
        for metric in ("accuracy", "gold_logprob")
    )
    if gap and gap.is_clear() and gap.value <= -findings.WORTHWHILE:
        if harm.verdict == HOLDS:
            return replace(harm, verdict=FAILS, is_opposite=True)
        # A damaged model often rambles up to the token limit, which cannot move a log-probability.
        is_conclusive = not findings.why_inconclusive(results, task)
        if likelihood and likelihood.is_clear() and likelihood.value < 0 and is_conclusive:
            fall = f"The gold's log-probability falls too: {difference(likelihood, 'gold_logprob')}"
            change = findings.change(results, task, (bottom, k), baseline)
            return Finding(FAILS, f"{change} {fall}.", is_opposite=True)
        return harm
    kept = results.get(task, *baseline)
    if found.verdict == HOLDS and gap and kept and gap.value <= -GENERAL_DAMAGE * kept.value:
        return findings.too_few(results, [task], harm.sentence)
    beside = f" With {selection(*baseline)} it is {findings.accuracy(results, task, baseline)}."
    return replace(found, sentence=found.sentence + beside) if baseline[1] else found


def _is_specific(
    tasks: Sequence[str], pool: str, leader: str, results: ModeResults, k: int
) -> Finding:
    """RQ4: retrieval falls, and no parametric task does. Pooling could hide one that collapses."""
    (probes, *parts), top, intact = tasks, (leader, k), (INTACT, 0)
    changes, damaged, unclear, unknown = [], list[str](), list[str](), []
    for task in tasks:
        before, after = results.intact(task), results.get(task, *top)
        if not (before and after):
            continue
        changes.append(f"on {task_name(task)} from {number(before.value)} to {number(after.value)}")
        if task in parts and findings.why_inconclusive(results, task):
            unknown.append(task)
        elif task in parts and after.value <= (1 - GENERAL_DAMAGE) * before.value:
            is_clear = hurts_more(results, task, top, intact).verdict == HOLDS
            (damaged if is_clear else unclear).append(task)
    if loss := results.get(TEXT, *top, "loss"):
        ends = (number(row.value, "loss") for row in (results.intact(TEXT, "loss"), loss) if row)
        changes.append(f"and the loss on ordinary text from {' to '.join(ends)}")
    fall = f"Ablating {selection(*top)} takes accuracy {', '.join(changes)}"
    if damaged:
        sentence = f"{fall}: the damage is not specific to retrieval, as {damaged[0]} shows."
        return Finding(FAILS, sentence, is_opposite=True)
    found = findings.dissociates_more(results, probes, pool, top, intact)
    if found.verdict == HOLDS and unclear:
        found = findings.too_few(results, tasks, f"The fall on {unclear[0]} may be real.")
    elif found.verdict == HOLDS and unknown == parts:
        found = findings.too_few(results, tasks, "")
    causes = [findings.why_inconclusive(results, task) for task in unknown]
    note = f"No conclusion on {' or '.join(unknown)}: {'; '.join(map(str, causes))}." * bool(causes)
    return replace(found, sentence=" ".join(filter(None, [f"{fall}.", found.sentence, note])))


def _is_more_specific(
    probes: str, pool: str, leader: str, rival: str, results: ModeResults, k: int
) -> Finding:
    return findings.dissociates_more(results, probes, pool, (leader, k), (rival, k))
