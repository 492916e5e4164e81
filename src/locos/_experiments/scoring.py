"""One pass over detection trials: the reply, the gate, and every detector's score."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from torch import Tensor

from locos._detector_names import CAUSAL, TOTAL
from locos._detectors.one_pass import DETECTORS
from locos._experiments.corruption import causal_scores
from locos._experiments.lab import Lab, Read
from locos._experiments.ledger import Ledger
from locos._experiments.ledger import Scored as Scored
from locos._experiments.prompt_scores import PROMPT_DETECTORS, BranchOf, PromptScores
from locos._experiments.reply_scores import ReplyScores
from locos._experiments.total_scores import TotalScores, first_row
from locos._model.attention.effects import observe_effects
from locos._model.attention.observing import observe
from locos._model.decoding.engine import Batch, Request
from locos._model.decoding.stores import Store, chunk_size
from locos._model.structure.anatomy import require_finite
from locos._run.work import content_key
from locos._trials.encoding import Trial
from locos._trials.grading import gate, locate
from locos._trials.replies import Reply


def lens_hash(translators: list[Tensor] | None) -> str | None:
    if translators is None:
        return None
    return content_key([hashlib.sha256(a.numpy().tobytes()).hexdigest() for a in translators])


@dataclass
class _Task:
    """A trial that is not finished."""

    key: str
    trial: Trial
    lacking: list[str]
    # The verdict, once there is one, and the scores that are yet to be stored.
    result: Scored | None
    prompt: PromptScores | None = None

    def note(self, found: Mapping[str, Tensor | None]) -> None:
        assert self.result is not None
        for name, scores in found.items():
            if scores is None:
                self.result.declined.add(name)
            else:
                require_finite(scores, "head scores")
                self.result.scores[name] = scores.numpy()


@dataclass(frozen=True)
class Scorer:
    lab: Lab
    detectors: Sequence[str]
    forced: bool
    lens: list[Tensor] | None = None

    def score(self, trials: Sequence[Trial]) -> list[Scored]:
        keys = [self._key(trial) for trial in trials]
        # Of equal trials, one is scored.
        distinct = {key: index for index, key in enumerate(keys)}
        pending = {i for key, i in distinct.items() if self._task(key, trials[i])}

        def score_pack(members: Sequence[int], read: Read) -> Iterator[int]:
            # Made anew from what is stored, since a pack that ran out of memory is tried again.
            tasks = (self._task(keys[i], trials[i]) for i in members)
            return self._score_pack([task for task in tasks if task], read)

        self.lab.read_packs("Detecting", trials, pending, score_pack)
        return [self._stored(key) for key in keys]

    @cached_property
    def _ledger(self) -> Ledger:
        labels = {name: name for name in self.detectors}
        if "locos-lens" in labels:
            labels["locos-lens"] = f"locos-lens-{lens_hash(self.lens)}"
        return Ledger(self.lab.work, labels)

    def _key(self, trial: Trial) -> str:
        marked = trial.needle, trial.phrase, trial.question
        return content_key(self.lab.key(trial), marked, trial.probe.answers, self.forced)

    def _stored(self, key: str) -> Scored:
        result = self._ledger.get(key)
        assert result is not None
        return result

    def _task(self, key: str, trial: Trial) -> _Task | None:
        lacking = [name for name in self.detectors if name != "qr" or trial.question]
        known = self._ledger.get(key)
        if known is None:
            return _Task(key, trial, lacking, None)
        settled = {*known.scores, *known.declined, *((*DETECTORS, TOTAL) if known.reason else ())}
        lacking = [name for name in lacking if name not in settled]
        verdict = replace(known, scores={}, declined=set())
        return _Task(key, trial, lacking, verdict) if lacking else None

    def _score_pack(self, tasks: list[_Task], read: Read) -> Iterator[int]:
        """Score and store the trials, giving the number finished as it goes."""
        unread = [t for t in tasks if t.result is None or set(t.lacking) - set(CAUSAL)]
        if unread:
            for batch in read([self._request(task) for task in unread]):
                self._score_batch(batch, [unread[i] for i in batch.indices])
            self._store(unread)
        slow = [task for task in tasks if set(task.lacking) & set(CAUSAL)]
        if finished := len(tasks) - len(slow):
            yield finished
        for task in slow:
            tokenizer = self.lab.reader.encoder.tokenizer
            task.note(causal_scores(self.lab.engine, tokenizer, task.trial, task.lacking))
            self._store([task])
            yield 1

    def _store(self, tasks: list[_Task]) -> None:
        results = {task.key: task.result for task in tasks if task.result is not None}
        self._ledger.add(results)
        for result in results.values():
            result.scores = {}

    def _request(self, task: _Task) -> Request:
        request = self.lab.request(task.trial)
        cuts = [first_row(task.trial)] if TOTAL in task.lacking else []
        if set(task.lacking) & set(PROMPT_DETECTORS):
            task.prompt = PromptScores(self.lab.reader.encoder, task.lacking, task.trial)
            cuts.append(task.prompt.first)
        if self.lab.engine.shares_cache or not cuts:
            return request
        # A chain cannot be cut back, so it is read only as far as the rows that are fed again.
        cut = min(cuts)
        return replace(request, prompt=request.prompt[: cut + 1], context=min(request.context, cut))

    def _score_batch(self, batch: Batch, tasks: list[_Task]) -> None:
        engine, store = self.lab.engine, batch.store
        branches = [partial(store.branch, read) for read in batch.roots]
        roots = [of(task.trial.tokens[:-1]) for of, task in zip(branches, tasks, strict=True)]
        self._reply(store, tasks, roots)
        self._score_replies(store, tasks, roots)
        self._score_totals(store, tasks, branches)
        watches = [
            watch
            for task, of in zip(tasks, branches, strict=True)
            if task.prompt
            for watch in task.prompt.watches(of, chunk_size(engine.tap))
        ]
        observe(engine, store, watches)
        for task in tasks:
            if task.prompt:
                task.note(task.prompt.scores())

    def _reply(self, store: Store, tasks: list[_Task], roots: list[Any]) -> None:
        """Give each task that has none its reply and verdict."""
        fresh = [i for i, task in enumerate(tasks) if task.result is None]
        generated = [list(tasks[i].trial.gold) for i in fresh]
        if fresh and not self.forced:
            requests = [self.lab.request(tasks[i].trial) for i in fresh]
            batch = Batch(store, fresh, requests, [roots[i] for i in fresh])
            generated = [answer.tokens for answer in batch.answer()]
        for i, tokens in zip(fresh, generated, strict=True):
            reply, reason, steps = self._judge(tasks[i].trial, tokens)
            output = tasks[i].trial.probe.answers[0] if self.forced else reply.text
            tasks[i].result = Scored(output, reason, len(steps), tokens=tokens)

    def _score_replies(self, store: Store, tasks: list[_Task], roots: list[Any]) -> None:
        engine, encoder = self.lab.engine, self.lab.reader.encoder
        watches, readers = [], []
        for task, root in zip(tasks, roots, strict=True):
            assert task.result is not None
            names = [name for name in task.lacking if name in DETECTORS]
            if names and task.result.reason is None:
                reply, _, steps = self._judge(task.trial, task.result.tokens)
                reader = ReplyScores(encoder, names, task.trial, reply, steps)
                watches.append(reader.watch(engine, store, root, task.result.tokens))
                readers.append((task, reader))
        exact = any("locos-exact" in task.lacking for task, _ in readers)
        observe(engine, store, watches, ["exact"] if exact else [], self.lens)
        for task, reader in readers:
            task.note(reader.scores())

    def _score_totals(self, store: Store, tasks: list[_Task], branches: Sequence[BranchOf]) -> None:
        watches, readers = [], []
        for task, branch_of in zip(tasks, branches, strict=True):
            assert task.result is not None
            if TOTAL in task.lacking and task.result.reason is None:
                reply, _, steps = self._judge(task.trial, task.result.tokens)
                said = task.result.tokens[: reply.thought + steps[0]]
                reader = TotalScores(task.trial, said, reply.tokens[steps[0] : steps[-1] + 1])
                watches.append(reader.watch(branch_of))
                readers.append((task, reader))
        observe_effects(self.lab.engine, store, watches)
        for task, reader in readers:
            task.note({TOTAL: reader.scores()})

    def _judge(self, trial: Trial, tokens: list[int]) -> tuple[Reply, str | None, list[int]]:
        """The reply, why it fails the gate, and which of its tokens are the answer."""
        answers = trial.probe.answers
        if self.forced:
            return self.lab.reader.supplied(tokens), None, list(range(len(tokens)))
        reply = self.lab.reader.parse(trial, tokens)
        reason = gate(reply.text, answers)
        if reply.thought == len(tokens):
            reason = "the model was still thinking at the token limit"
        span = None if reason else locate(reply.text, answers)
        steps = reply.steps(span) if span else []
        if not steps:
            reason = reason or "no output token overlaps the answer"
        return reply, reason, steps
