"""The search for a plan: budgets are tested on more and more trials, until one is chosen.

Each round reads some further contexts, and tests on them only the budgets that may still be chosen.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from locos._cache.budgets import compare
from locos._cache.prompts import Questions, trial_key
from locos._detect.ranking import chance_of
from locos._heads import EXACT, Budget
from locos._options import CompressSettings
from locos._run.journal import content_key
from locos._run.records import OWN_PROMPTS, Estimate
from locos._run.runner import Job, JobBatch, request_for, typical_reply
from locos._stats import loss_bound, mean_interval, paired_mean, proportion_interval

# The share of each task's contexts that has been read after each round.
_ROUNDS = (0.05, 0.2, 0.5, 1.0)
# With fewer held-out texts of the user's, a bootstrap's upper bound means little.
FEWEST_TEXTS = 8


class Outcome(NamedTuple):
    """One trial under one budget."""

    kl: float
    agreement: float
    tokens: int
    # Empty where the task has no right answer.
    output: str = ""
    ending: str = ""


class Paired(NamedTuple):
    """Whether each trial is right, with the full cache and under a budget."""

    full: np.ndarray
    own: np.ndarray
    groups: list[str]


@dataclass
class Search:
    settings: CompressSettings
    tasks: Mapping[str, Questions]
    # Each budget to test, and how many times smaller it is. The full cache comes first.
    sizes: Mapping[Budget, float]
    # For --shrink, the budgets to choose among.
    sized: Sequence[Budget]
    seed: int

    def __post_init__(self) -> None:
        self.full = next(iter(self.sizes))
        self._done = dict.fromkeys(self.sizes, 0)
        # By budget, task and the trial's index in its task.
        self.outcomes: dict[Budget, dict[str, dict[int, Outcome]]] = {}
        self._right: dict[tuple[Budget, str], dict[int, bool]] = {}
        self._rounds = _rounds(self.tasks)

    def run(self, run_job: Callable[[Job], list[list[Any]]]) -> Budget:
        """Test budgets until all are decided, and return the plan."""
        while undecided := self.undecided():
            done = min(self._done[budget] for budget in undecided)
            budgets = [each for each in undecided if self._done[each] == done]
            chosen = self._rounds[done]
            # The tasks are run together, since some of them share their contexts.
            job = budget_job([self._part(task, chosen[task]) for task in chosen], budgets)
            for budget, records in zip(budgets, map(iter, run_job(job)), strict=True):
                self._done[budget] += 1
                self.outcomes[budget] = {}
                for task, indices in chosen.items():
                    own = (Outcome(*record) for record in islice(records, len(indices)))
                    self._store(budget, task, dict(zip(indices, own, strict=True)))
        if self.settings.shrink:
            return min(self._contenders(), key=self._mean_kl)
        return next(each for each in self._contenders() if self._fits(each) and self._holds(each))

    def undecided(self) -> list[Budget]:
        """Budgets that the user names are all tested in full."""
        every = self.settings.budgets or not self.outcomes
        wanted = dict.fromkeys([self.full, *(self.sizes if every else self._contenders())])
        return [budget for budget in wanted if self._done[budget] < len(self._rounds)]

    def next_round(self, task: str) -> list[int]:
        return self._rounds[min(self._done[budget] for budget in self.undecided())][task]

    @cached_property
    def deciding(self) -> list[str]:
        """The tasks whose KL counts."""
        own = self.tasks[OWN_PROMPTS].trials if OWN_PROMPTS in self.tasks else ()
        return [OWN_PROMPTS] if len({t.probe.group for t in own}) >= FEWEST_TEXTS else [*self.tasks]

    @property
    def graded(self) -> list[str]:
        return [name for name, task in self.tasks.items() if task.grade]

    def kl(self, budget: Budget, task: str, less: Budget | None = None) -> Estimate:
        """The mean KL, or its difference from that of ``less`` on the trials that both have."""
        own, other = self.outcomes[budget][task], self.outcomes[less or self.full][task]
        shared = [i for i in own if i in other]
        groups = [self.tasks[task].trials[i].probe.group for i in shared]
        values = [own[i].kl - other[i].kl for i in shared]
        return Estimate.of(mean_interval(values, groups, self.seed), len(shared))

    def kl_bound(self, budget: Budget, task: str) -> float:
        """Trials of one group have no interval, so the worst of them stands in."""
        high = self.kl(budget, task).ci_high
        return max(o.kl for o in self.outcomes[budget][task].values()) if math.isnan(high) else high

    def paired(self, budget: Budget, task: str) -> Paired:
        full, own = self._right[self.full, task], self._right[budget, task]
        groups = [self.tasks[task].trials[i].probe.group for i in own]
        return Paired(np.array([full[i] for i in own]), np.array([*own.values()]), groups)

    def loses_accuracy(self, budget: Budget, task: str) -> bool:
        full, own, groups = self.paired(budget, task)
        change = paired_mean(own.astype(float) - full, groups, self.seed)
        return change.value < 0 and change.is_clear()

    @cached_property
    def above_chance(self) -> list[str]:
        """The tasks on which --hold can be shown. Read it only once all trials are done."""
        pairs = {task: self.paired(self.full, task) for task in self.graded}
        return [
            task
            for task, (full, _, groups) in pairs.items()
            if proportion_interval(full, groups, self.seed)[1]
            > (chance_of([trial.probe for trial in self.tasks[task].trials]) or 0)
        ]

    def within_limits(self) -> list[Budget]:
        """The budgets that would do without --hold, the smallest first."""
        return [*filter(self._fits, self._contenders())]

    def _contenders(self) -> list[Budget]:
        """The budgets that may yet be the plan, the smallest first."""
        if self.settings.shrink:
            best = min(self.sized, key=lambda each: (-self._done[each], self._mean_kl(each)))
            gaps = {b: [self.kl(b, task, best) for task in self.deciding] for b in self.sized}
            return [b for b in self.sized if not self._is_worse(gaps[b]) or b == best]
        found, fitting = [], 0
        for budget in sorted(self.sizes, key=lambda b: (-self.sizes[b], self._mean_kl(b))):
            if self._is_out(budget):
                continue
            found.append(budget)
            # Keep a spare until the end: to take it up later, every context would be read again.
            fitting += self._fits(budget) * (1 + (self._done[budget] == len(self._rounds)))
            if fitting > 1 and not self.settings.hold:
                break
        return found

    @staticmethod
    def _is_worse(gaps: Sequence[Estimate]) -> bool:
        return any(gap.ci_low > 0 for gap in gaps) and all(gap.value > 0 for gap in gaps)

    def _is_out(self, budget: Budget) -> bool:
        too_far = any(self.kl(budget, t).ci_low > self.settings.max_kl for t in self.deciding)
        return too_far or any(self.loses_accuracy(budget, task) for task in self.graded)

    def _fits(self, budget: Budget) -> bool:
        return all(self.kl_bound(budget, task) <= self.settings.max_kl for task in self.deciding)

    def _holds(self, budget: Budget) -> bool:
        """To rule out luck, every budget that keeps more of the same heads must hold too."""
        if not (hold := self.settings.hold) or budget.is_full:
            return True
        return bool(self.above_chance) and all(
            loss_bound(*self.paired(each, task), self.seed) <= 1 - hold
            for each in self._contenders()
            if each.bits == budget.bits and each.streaming <= budget.streaming and not each.is_full
            for task in self.above_chance
        )

    def _mean_kl(self, budget: Budget) -> float:
        by_task = (self.outcomes[budget][task].values() for task in self.deciding)
        return fmean(fmean(outcome.kl for outcome in own) for own in by_task)

    def _part(self, task: str, indices: Sequence[int]) -> Questions:
        return self.tasks[task]._replace(trials=[self.tasks[task].trials[i] for i in indices])

    def _store(self, budget: Budget, task: str, outcomes: dict[int, Outcome]) -> None:
        self.outcomes[budget][task], (trials, _, grade) = outcomes, self.tasks[task]
        if grade is not None:
            graded = {i: bool(grade(each.output, trials[i].probe)) for i, each in outcomes.items()}
            self._right[budget, task] = graded


def _rounds(tasks: Mapping[str, Questions]) -> list[dict[str, list[int]]]:
    """For each round and task, the trials so far. A context's trials are all in one round."""
    share: dict[tuple[int, ...], float] = {}
    contexts = {name: [t.tokens[: t.context] for t in task.trials] for name, task in tasks.items()}
    for own in contexts.values():
        distinct = dict.fromkeys(own)
        for at, context in enumerate(distinct):
            share[context] = min(share.get(context, at / len(distinct)), 1 if at else 0)
    rounds = [
        {name: [i for i, c in enumerate(own) if share[c] < end] for name, own in contexts.items()}
        for end in _ROUNDS
    ]
    return [each for at, each in enumerate(rounds) if each not in rounds[:at]]


def budget_job(tasks: Sequence[Questions], budgets: Sequence[Budget]) -> Job:
    """Under each budget, the fields of an ``Outcome`` for each trial, task after task."""
    trials = [trial for task in tasks for trial in task.trials]
    task_of = [task for task in tasks for _ in task.trials]

    def compute(batch: JobBatch) -> Iterator[dict[str, Any]]:
        rules = [batch.runner.with_eos(task_of[i].rules) for i in batch.indices]
        requests = [replace(each, gold=()) for each in map(request_for, batch.trials, rules)]
        graded = [bool(task_of[i].grade) for i in batch.indices]
        found = compare(batch.runner.engine, requests, [*batch.conditions.values()], graded)
        records = {}
        for condition, results in zip(batch.conditions, found, strict=True):
            for at, (answer, *divergence) in enumerate(results):
                trial = batch.trials[at]
                reply = (rules[at].text(trial, answer.tokens), answer.ending) if answer else ()
                records[batch.keys[at] + condition] = [*divergence, *reply]
        yield records

    keys = [*map(trial_key, task_of, trials)]
    reply_tokens = max(typical_reply(task.trials, task.rules) for task in tasks)
    conditions = [(_budget_key(budget), budget) for budget in budgets]
    return Job("Compressing", trials, keys, compute, reply_tokens, conditions)


def _budget_key(budget: Budget) -> str:
    window = () if budget.is_full else (budget.sink, budget.recent)
    newer = () if (budget.bits, budget.chunk) == (EXACT, None) else (budget.bits, budget.chunk)
    return content_key("budget", sorted(budget.streaming), window, *newer)
