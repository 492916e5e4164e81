"""A verified model with its tokenizer and its store of finished work."""

import json
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import astuple, dataclass, field, replace
from functools import cached_property, partial
from itertools import groupby

import torch
from torch import Tensor

from locos._ablation import Ablation
from locos._experiments.outcomes import Grade, Outcome, names_the_answer
from locos._experiments.team import Team
from locos._model.ablation import Means
from locos._model.decoding.engine import Answer, Batch, Engine, Request
from locos._model.decoding.memory import Backoff
from locos._model.decoding.sampling import Sampling
from locos._progress import Advance, Progress
from locos._run.work import Work, content_key
from locos._trials.encoding import Trial
from locos._trials.packing import Room, pack, trunks, unique_tokens
from locos._trials.replies import ReplyRules, StopTest

Read = Callable[[Sequence[Request]], Iterator[Batch]]

INTACT = Ablation()
# Most replies end long before their limit.
_LIMIT_OVER_TYPICAL = 8


@dataclass(frozen=True)
class Lab:
    engine: Engine
    reader: ReplyRules
    work: Work
    progress: Progress
    team: Team = field(default_factory=Team)
    room: Room = field(default_factory=Room)
    # None is greedy.
    sampling: Sampling | None = None

    @cached_property
    def backoff(self) -> Backoff:
        return Backoff(self.engine)

    def request(self, trial: Trial) -> Request:
        finished = partial(StopTest, self.reader, trial)
        # Each trial has random numbers of its own, the same under every ablation.
        sampling = self.sampling and replace(self.sampling, seed=int(self.key(trial)[:12], 16))
        return Request(trial.tokens, trial.gold, finished, trial.context, sampling)

    def key(self, trial: Trial) -> str:
        """All that a trial's reply depends on, the run's model aside."""
        reader = self.reader
        manner = reader.max_new_tokens, reader.stop == "never", reader.encoder.thinks
        sampling = self.sampling and astuple(self.sampling)
        return content_key(trial.tokens, trial.gold, manner, sampling)

    def record(self, trial: Trial, answer: Answer) -> tuple[str, float]:
        return self.reader.text(trial, answer.tokens), answer.gold_logprob

    @contextmanager
    def stage(self, label: str, total: int) -> Iterator[Advance]:
        """This process's share of some work. Afterwards every process has all of its records."""
        with self.progress(label, total) as advance:
            yield advance
        news = self.work.take_news()
        if self.team.size > 1:
            for rank, sent in enumerate(self.team.gather(json.dumps(news).encode())):
                if rank != self.team.rank:
                    self.work.learn(json.loads(sent))
            self.team.wait()
            self.work.drop_own_journal()

    def read_packs(
        self,
        label: str,
        trials: Sequence[Trial],
        pending: Collection[int],
        work_on: Callable[[Sequence[int], Read], Iterator[int]],
    ) -> None:
        """Hand the pending trials' indices, a pack at a time, to work that stores its results.

        The work is given a prefill that reuses the last pack's, and yields its progress.
        """
        prompts, packs = [trial.tokens for trial in trials], self._packs(trials)
        units = [
            (lacking, cuts)
            for members, cuts in zip(packs, trunks(prompts, packs), strict=True)
            if (lacking := [i for i in members if i in pending])
        ]
        own = self.team.share(units, lambda unit: unique_tokens([prompts[i] for i in unit[0]]))
        store = self.engine.store()

        def read(cuts: Sequence[int], members: Sequence[int]) -> None:
            for count in work_on(members, partial(self.engine.read, store=store, cuts=cuts)):
                advance(count)

        with self.stage(label, sum(len(members) for members, _ in own)) as advance:
            for members, cuts in own:
                self.backoff.run(members, partial(read, cuts))

    def answers(
        self,
        label: str,
        trials: Sequence[Trial],
        ablations: Sequence[Ablation] = (INTACT,),
        calibration: Sequence[Trial] = (),
        grade: Grade = names_the_answer,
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
        units = list(self._pending(by_key, list(distinct)))
        asked = (distinct[condition] for _, condition in units)
        averaged = next((a for a in asked if a.heads and a.needs_means), None)
        means = self.means(calibration, averaged) if averaged else None
        own = self.team.share(units, lambda unit: sum(len(by_key[k].tokens) for k in unit[0]))

        def sweep(wanted: Sequence[str], members: Sequence[str]) -> None:
            lacking = [c for c in wanted if not all(self.work.get(k + c) for k in members)]
            requests = [self.request(by_key[key]) for key in members]
            for at, found in self.engine.sweep(requests, [distinct[c] for c in lacking], means):
                pairs = zip(members, found, strict=True)
                self.work.put({k + lacking[at]: self.record(by_key[k], a) for k, a in pairs})
                advance(len(members))

        with self.stage(label, sum(len(members) for members, _ in own)) as advance:
            for members, same in groupby(own, lambda unit: unit[0]):
                self.backoff.run(members, partial(sweep, [condition for _, condition in same]))
        return [
            [self.outcome(t, k + conditions[a], grade) for t, k in zip(trials, keys, strict=True)]
            for a in ablations
        ]

    def outcome(self, trial: Trial, key: str, grade: Grade = names_the_answer) -> Outcome:
        output, gold_logprob = self.work.get(key)
        return Outcome(trial, output, gold_logprob, grade)

    def means(self, calibration: Sequence[Trial], ablation: Ablation) -> Means:
        site = ablation.mode, ablation.isolate
        key = content_key("means", site, [trial.tokens for trial in calibration])
        stored = self.work.get_arrays(key)
        if stored is None:
            requests, means = [self.request(trial) for trial in calibration], dict[int, Tensor]()

            def calibrate(_: object) -> None:
                with self.progress("Calibrating", len(calibration)) as advance:
                    means.update(self.engine.calibrate(requests, ablation, advance))

            self.backoff.run([requests], calibrate)
            stored = {str(layer): mean.numpy() for layer, mean in means.items()}
            if self.team.leads:
                self.work.put_arrays(key, stored)
        return {int(layer): torch.tensor(mean) for layer, mean in stored.items()}

    def _packs(self, trials: Sequence[Trial]) -> list[list[int]]:
        golds = (len(trial.gold) for trial in trials)
        reply = max(self.reader.token_limit // _LIMIT_OVER_TYPICAL, max(golds, default=0))
        return pack([trial.tokens for trial in trials], self.room.answering(reply))

    def _pending(
        self, trials: Mapping[str, Trial], conditions: Sequence[str]
    ) -> Iterator[tuple[tuple[str, ...], str]]:
        """Batches of trials' keys, each with a condition that it lacks.

        Rounding depends on the batch. So a condition's batch is just the trials that lack it,
        which is the same wherever an earlier attempt stopped.
        """
        keys = list(trials)
        for members in self._packs(list(trials.values())):
            batches: dict[tuple[str, ...], list[str]] = {}
            for condition in conditions:
                batch = tuple(keys[i] for i in members if not self.work.get(keys[i] + condition))
                if batch:
                    batches.setdefault(batch, []).append(condition)
            yield from ((batch, each) for batch, lacking in batches.items() for each in lacking)
