"""One answer with its marks, and their means."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from locos._probes.probe import Probe
from locos._run.records import Estimate
from locos._stats import mean_interval, proportion_interval
from locos._trials.encoding import Trial
from locos._trials.grading import is_correct, rouge_l

Grade = Callable[[str, Probe], bool]


def names_the_answer(output: str, probe: Probe) -> bool:
    return is_correct(output, probe.answers, probe.rivals)


@dataclass(frozen=True)
class Outcome:
    trial: Trial
    output: str
    gold_logprob: float
    grade: Grade = names_the_answer

    @property
    def accuracy(self) -> float:
        return float(self.grade(self.output, self.trial.probe))

    @property
    def rouge_l(self) -> float:
        return rouge_l(self.output, self.trial.probe.answers)

    @property
    def loss(self) -> float:
        return -self.gold_logprob / len(self.trial.gold)


def estimate(draws: Sequence[Sequence[Outcome]], metric: str, seed: int) -> Estimate:
    """A metric's mean over trials, each trial averaged over the draws first."""
    values = [
        sum(getattr(o, metric) for o in same) / len(same) for same in zip(*draws, strict=True)
    ]
    groups = [outcome.trial.probe.group for outcome in draws[0]]
    interval = proportion_interval if metric == "accuracy" else mean_interval
    value, low, high = map(float, interval(values, groups, seed))
    return Estimate(value=value, ci_low=low, ci_high=high, n=len(values))
