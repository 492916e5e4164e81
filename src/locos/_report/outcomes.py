"""Each trial's result under each set of heads, so that two sets can be compared trial by trial."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from locos._run.records import INTACT, AblationOutput
from locos._stats import mean_interval, sign_flip_p

GRADED = ("accuracy", "rouge_l", "gold_logprob")
ALPHA = 0.05
# What was ablated, and how many heads of it.
Condition = tuple[str, int]


class Difference(NamedTuple):
    value: float
    ci_low: float
    ci_high: float
    p: float
    n: int

    def is_clear(self, looks: int = 1) -> bool:
        """``looks`` is the number of k at which the difference had a chance to show."""
        # With few trials that differ, the bootstrap alone leaves 0 out too often.
        return self.p * looks < ALPHA and not self.ci_low <= 0 <= self.ci_high


def facts_needed(looks: int) -> int:
    """With fewer, not even a loss on every fact is clear: its p is 2 / 2**facts."""
    return math.floor(math.log2(2 * looks / ALPHA)) + 1


class Paired(NamedTuple):
    """[trials, conditions], on the trials that every condition answered."""

    values: np.ndarray
    groups: list[str]
    seed: int

    def contrast(self, weights: Sequence[float] | np.ndarray) -> Difference:
        """The mean of a weighted sum of the conditions."""
        # Weights that cancel must give 0, not a rounding error with a sign.
        values = np.round(self.values @ np.asarray(weights), 12)
        mean, low, high = map(float, mean_interval(values, self.groups, self.seed))
        return Difference(mean, low, high, sign_flip_p(values, self.groups, self.seed), len(values))


class Outcomes:
    """The outputs of one mode and of the intact model. A trial is the mean of its draws."""

    def __init__(self, mode: str, outputs: Sequence[AblationOutput], seed: int) -> None:
        self._seed = seed
        tasks = {output.task for output in outputs}
        draws: dict[tuple[str, str, int], dict[tuple[str, str], list[tuple[float, ...]]]]
        draws = defaultdict(lambda: defaultdict(list))
        for output in (o for o in outputs if o.mode == mode or o.heads == INTACT):
            grades = (output.correct, output.rouge_l, output.gold_logprob)
            # Rows for one kind have no outputs of their own.
            for task in {output.task} | ({f"{output.task}:{output.kind}"} - tasks):
                draws[task, output.heads, output.k][output.id, output.group].append(grades)
        self._draws = dict(draws)

    def facts(self, task: str) -> int:
        """How many independent groups the intact model answered; 0 without outputs."""
        return len({group for _, group in self._draws.get((task, INTACT, 0), ())})

    def paired(self, task: str, conditions: Sequence[Condition], metric: str) -> Paired | None:
        columns = [self._draws.get((task, *condition), {}) for condition in conditions]
        shared = [trial for trial in columns[0] if all(trial in column for column in columns)]
        at = GRADED.index(metric)
        values = np.array(
            [[sum(draw[at] for draw in c[t]) / len(c[t]) for c in columns] for t in shared]
        )
        if not shared or not np.isfinite(values).all():
            return None
        return Paired(values, [group for _, group in shared], self._seed)

    def difference(
        self, task: str, first: Condition, second: Condition, metric: str = "accuracy"
    ) -> Difference | None:
        paired = self.paired(task, [first, second], metric)
        return paired.contrast([1, -1]) if paired else None
