"""The one way in which work is done: find what is missing, share it out, store it, read it back."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import astuple, dataclass, field, replace
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor

from locos._ablation import Ablation
from locos._experiments.ranks import Ranks
from locos._model.batching import Sampling
from locos._model.checks import context_limit
from locos._model.edits import Means
from locos._model.engine import Answer, Backoff, Engine, Request, room_for
from locos._model.loading import eos_ids
from locos._model.remembering import remembered_means
from locos._progress import Progress, silent
from locos._run.journal import Journal, content_key
from locos._trials.encoding import Encoder, Trial
from locos._trials.packing import BatchLimits, pack, unique_tokens
from locos._trials.replies import ReplyRules, StopTest

# Given a pack's number, some of its trials and the conditions that they lack, it yields the
# journal's records as they are ready, each time with the number of trials that they finish.
Work = Callable[[int, Sequence[int], Sequence[str]], Iterator[tuple[Mapping[str, Any], int]]]


class Answered(NamedTuple):
    output: str
    # None in a reply from a server.
    gold_logprob: float | None
    # None in a journal of format 1.
    ending: str | None = None


@dataclass(frozen=True)
class Runner:
    engine: Engine
    tokenizer: Any
    room: BatchLimits
    progress: Progress = silent
    journal: Journal = field(default_factory=Journal)
    ranks: Ranks = field(default_factory=Ranks)

    @classmethod
    def of(cls, engine: Engine, tokenizer: Any, progress: Progress = silent) -> "Runner":
        return cls(engine, tokenizer, room_for(engine), progress)

    def encoder(self, *, thinks: bool = False) -> Encoder:
        return Encoder(self.tokenizer, thinks, context_limit(self.engine.tap.model.config))

    def with_eos(self, rules: ReplyRules) -> ReplyRules:
        """Rules are made before the model is loaded, and only it knows all its end tokens."""
        return replace(rules, eos=eos_ids(self.engine.tap.model, self.tokenizer))

    def complete(
        self,
        label: str,
        trials: Sequence[Trial],
        packs: Sequence[Sequence[int]],
        conditions: Sequence[str],
        lacks: Callable[[int, str], bool],
        work: Work,
    ) -> None:
        """Afterwards no trial lacks a condition, in any process's journal.

        Rounding depends on the batch. So a condition's batch is just those of a pack that lack it,
        which is the same wherever an earlier attempt stopped.
        """
        due = []
        for number, members in enumerate(packs):
            batches: dict[tuple[int, ...], list[str]] = {}
            for condition in conditions:
                if batch := tuple(i for i in members if lacks(i, condition)):
                    batches.setdefault(batch, []).append(condition)
            for batch, lacking in batches.items():
                size = unique_tokens([trials[i].tokens for i in batch])
                due += [(number, batch, condition, size) for condition in lacking]
        own = self.ranks.share(due, lambda unit: unit[-1])

        def attempt(number: int, wanted: Sequence[str], part: Sequence[int]) -> None:
            # After running out of memory, some of it may be done already.
            lacking = [c for c in wanted if any(lacks(i, c) for i in part)]
            for records, finished in work(number, part, lacking) if lacking else ():
                self.journal.put(records)
                advance(finished)

        with self.progress(label, sum(len(unit[1]) for unit in own)) as advance:
            for (number, batch), same in groupby(own, lambda unit: unit[:2]):
                on_part = partial(attempt, number, [unit[2] for unit in same])
                Backoff(self.engine).run(batch, on_part, lambda i: len(trials[i].tokens))
        self._exchange()

    def answers(
        self,
        label: str,
        trials: Sequence[Trial],
        rules: ReplyRules,
        ablations: Sequence[Ablation] = (Ablation(),),
        calibration: Sequence[Trial] = (),
        sampling: Sampling | None = None,
    ) -> list[list[Answered]]:
        """Under each ablation, each trial's reply. They must be of one mode."""
        rules, journal = self.with_eos(rules), self.journal
        keys = [reply_key(trial, rules, sampling) for trial in trials]
        conditions = condition_keys(ablations, calibration)
        # Of equal trials, and of equal ablations, one is computed.
        by_key = dict(zip(keys, trials, strict=True))
        distinct, distinct_keys = list(by_key.values()), list(by_key)
        by_condition = dict(zip(conditions, ablations, strict=True))

        def lacks(index: int, condition: str) -> bool:
            return not journal.get(distinct_keys[index] + condition)

        averaged = [
            each
            for condition, each in by_condition.items()
            if each.heads and each.needs_means
            if any(lacks(index, condition) for index in range(len(distinct)))
        ]
        means = self.means(calibration, averaged[0]) if averaged else None

        def work(
            _pack: int, members: Sequence[int], lacking: Sequence[str]
        ) -> Iterator[tuple[dict[str, Answered], int]]:
            own = [distinct[i] for i in members]
            asked = [by_condition[condition] for condition in lacking]
            requests = [request_for(trial, rules, sampling) for trial in own]
            requests += [_gold_request(trial.forcing) for trial in own if trial.before_gold]
            for at, found in self.engine.sweep(requests, asked, means):
                stored = (distinct_keys[i] + lacking[at] for i in members)
                yield dict(zip(stored, _answered(own, found, rules), strict=True)), len(own)

        packs = pack(
            [t.tokens for t in distinct], self.room.sweeping(typical_reply(distinct, rules))
        )
        self.complete(label, distinct, packs, [*by_condition], lacks, work)
        return [[Answered(*journal.get(key + each)) for key in keys] for each in conditions]

    def means(self, calibration: Sequence[Trial], ablation: Ablation) -> Means:
        key = means_key(calibration, ablation)
        if stored := self.journal.get_arrays(key):
            return {int(layer): torch.tensor(mean) for layer, mean in stored.items()}
        requests, means = [_gold_request(trial) for trial in calibration], dict[int, Tensor]()

        def calibrate(_: object) -> None:
            with self.progress("Calibrating", len(calibration)) as advance:
                means.update(self.engine.calibrate(requests, ablation, advance))

        def compute() -> Means:
            Backoff(self.engine).run([requests], calibrate, len)
            return means

        found = remembered_means(self.engine, key, compute)
        if self.ranks.leads:
            self.journal.put_arrays(key, {str(i): mean.numpy() for i, mean in found.items()})
        return found

    def _exchange(self) -> None:
        news = self.journal.take_news()
        if self.ranks.size > 1:
            for rank, sent in enumerate(self.ranks.gather(json.dumps(news).encode())):
                if rank != self.ranks.rank:
                    self.journal.learn(json.loads(sent))
            self.ranks.wait()
            self.journal.drop_own_journal()


def typical_reply(trials: Sequence[Trial], rules: ReplyRules) -> int:
    """The tokens to leave room for. Most replies end long before their limit."""
    return max([rules.token_limit // 8, *(len(trial.gold) for trial in trials)])


# Stored runs rest on these keys. What is added must leave the earlier keys as they are.
def reply_key(trial: Trial, rules: ReplyRules, sampling: Sampling | None = None) -> str:
    """All that a trial's reply depends on, the run's model aside."""
    probe = trial.probe
    stop = {"line": False, "never": True, "answer": (probe.answers, probe.rivals)}[rules.stop]
    manner = rules.max_new_tokens, stop, rules.encoder.thinks
    drawn = sampling and astuple(sampling)[: 4 if sampling.top_k else 3]
    gold = trial.gold if trial.before_gold is None else (trial.before_gold, trial.gold)
    return content_key(trial.tokens, gold, manner, drawn)


def condition_keys(ablations: Sequence[Ablation], calibration: Sequence[Trial]) -> list[str]:
    prompts = content_key([trial.tokens for trial in calibration])
    return [
        content_key(each.heads, each.label, each.needs_means and prompts) * bool(each.heads)
        for each in ablations
    ]


def means_key(calibration: Sequence[Trial], ablation: Ablation) -> str:
    site = ablation.mode, ablation.isolate
    return content_key("means", site, [trial.tokens for trial in calibration])


def request_for(trial: Trial, rules: ReplyRules, sampling: Sampling | None = None) -> Request:
    # Each trial has random numbers of its own, the same under every ablation.
    if sampling is not None:
        sampling = replace(sampling, seed=int(reply_key(trial, rules, sampling)[:12], 16))
    stop_test = partial(StopTest, rules, trial)
    return Request(trial.tokens, trial.gold, stop_test, trial.context, sampling)


def _gold_request(trial: Trial) -> Request:
    return Request(trial.tokens, trial.gold, lambda: lambda _token: "limit", trial.context)


def _answered(
    trials: Sequence[Trial], found: Sequence[Answer], rules: ReplyRules
) -> Iterator[Answered]:
    """After the trials' own answers come those of the golds that change their prompt's end."""
    joined = iter(found[len(trials) :])
    for trial, answer in zip(trials, found, strict=False):
        gold_logprob = (next(joined) if trial.before_gold else answer).gold_logprob
        yield Answered(rules.text(trial, answer.tokens), gold_logprob, answer.ending)
