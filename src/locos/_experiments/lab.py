"""A verified model with its tokenizer and its store of finished work."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch

from locos._ablation import Ablation
from locos._model.ablation import Means
from locos._model.engine import Answer, Engine, Request
from locos._progress import Progress
from locos._run.records import Estimate
from locos._run.work import Work, content_key
from locos._stats import mean_interval, proportion_interval
from locos._trials.encoding import Trial
from locos._trials.grading import is_correct, rouge_l
from locos._trials.packing import pack
from locos._trials.replies import Reader

INTACT = Ablation()


@dataclass(frozen=True)
class Outcome:
    trial: Trial
    output: str
    gold_logprob: float

    @property
    def accuracy(self) -> float:
        probe = self.trial.probe
        return float(is_correct(self.output, probe.answers, probe.rivals))

    @property
    def rouge_l(self) -> float:
        return rouge_l(self.output, self.trial.probe.answers)


def estimate(draws: Sequence[Sequence[Outcome]], metric: str, seed: int) -> Estimate:
    """A metric's mean over trials, each trial averaged over the draws first."""
    values = [
        sum(getattr(o, metric) for o in same) / len(same) for same in zip(*draws, strict=True)
    ]
    groups = [outcome.trial.probe.group for outcome in draws[0]]
    interval = proportion_interval if metric == "accuracy" else mean_interval
    value, low, high = map(float, interval(values, groups, seed))
    return Estimate(value=value, ci_low=low, ci_high=high, n=len(values))


@dataclass(frozen=True)
class Lab:
    engine: Engine
    reader: Reader
    work: Work
    progress: Progress

    def request(self, trial: Trial) -> Request:
        finished = partial(self.reader.finished, trial)
        return Request(trial.tokens, trial.gold, finished, trial.context)

    def key(self, trial: Trial) -> str:
        """All that a trial's reply depends on, the run's model aside."""
        reader = self.reader
        return content_key(trial.tokens, trial.gold, reader.max_new_tokens, reader.encoder.thinks)

    def record(self, trial: Trial, answer: Answer) -> tuple[str, float]:
        return self.reader.parse(trial, answer.tokens).text, answer.gold_logprob

    def answers(
        self,
        label: str,
        trials: Sequence[Trial],
        ablations: Sequence[Ablation] = (INTACT,),
        calibration: Sequence[Trial] = (),
    ) -> list[list[Outcome]]:
        """For each ablation, each trial's outcome. The ablations share their mode."""
        prompts = content_key([trial.tokens for trial in calibration])
        conditions = {
            a: content_key(a.heads, a.label, a.needs_means and prompts) if a.heads else ""
            for a in ablations
        }
        distinct = {key: ablation for ablation, key in conditions.items()}
        keys = [self.key(trial) for trial in trials]
        by_key = dict(zip(keys, trials, strict=True))
        pending = list(self._pending(by_key, list(distinct)))
        asked = (distinct[c] for _, lacking in pending for c in lacking)
        averaged = next((a for a in asked if a.heads and a.needs_means), None)
        means = self.means(calibration, averaged) if averaged else None
        with self.progress(label, sum(len(m) * len(lacking) for m, lacking in pending)) as advance:
            for members, lacking in pending:
                requests = [self.request(by_key[key]) for key in members]
                for at, found in self.engine.sweep(requests, [distinct[c] for c in lacking], means):
                    pairs = zip(members, found, strict=True)
                    self.work.put({k + lacking[at]: self.record(by_key[k], a) for k, a in pairs})
                    advance(len(members))
        return [
            [
                Outcome(t, *self.work.get(k + conditions[a]))
                for t, k in zip(trials, keys, strict=True)
            ]
            for a in ablations
        ]

    def _pending(
        self, trials: Mapping[str, Trial], conditions: Sequence[str]
    ) -> Iterator[tuple[tuple[str, ...], list[str]]]:
        """Batches of trials' keys, each with the conditions that it lacks.

        Rounding depends on the batch. So a condition's batch is just the trials that lack it,
        which is the same wherever an earlier attempt stopped.
        """
        keys = list(trials)
        for members in pack([trial.tokens for trial in trials.values()]):
            batches: dict[tuple[str, ...], list[str]] = {}
            for condition in conditions:
                batch = tuple(keys[i] for i in members if not self.work.get(keys[i] + condition))
                if batch:
                    batches.setdefault(batch, []).append(condition)
            yield from batches.items()

    def means(self, calibration: Sequence[Trial], ablation: Ablation) -> Means:
        site = ablation.mode, ablation.isolate
        key = content_key("means", site, [trial.tokens for trial in calibration])
        stored = self.work.get_arrays(key)
        if stored is None:
            with self.progress("Calibrating", len(calibration)) as advance:
                requests = [self.request(trial) for trial in calibration]
                means = self.engine.calibrate(requests, ablation, advance)
            stored = {str(layer): mean.numpy() for layer, mean in means.items()}
            self.work.put_arrays(key, stored)
        return {int(layer): torch.tensor(mean) for layer, mean in stored.items()}
