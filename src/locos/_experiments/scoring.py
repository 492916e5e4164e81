"""One pass over detection trials: the reply, the gate, and every detector's score."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from locos._detectors.one_pass import DETECTORS
from locos._detectors.steps import Steps
from locos._experiments.lab import Lab
from locos._model.anatomy import require_finite
from locos._model.engine import Batch
from locos._model.observing import Watch, observe
from locos._model.rows import Rows
from locos._run.work import content_key
from locos._trials.encoding import Trial
from locos._trials.grading import gate, locate
from locos._trials.packing import pack
from locos._trials.replies import Reply


def lens_hash(translators: list[Tensor] | None) -> str | None:
    if translators is None:
        return None
    return content_key([hashlib.sha256(a.numpy().tobytes()).hexdigest() for a in translators])


@dataclass
class Scored:
    output: str
    # Why the trial does not count; None if it does.
    reason: str | None
    answer_steps: int = 0
    # By detector, a score for each head.
    scores: dict[str, np.ndarray] = field(default_factory=dict)


@dataclass(frozen=True)
class Scorer:
    lab: Lab
    detectors: Sequence[str]
    forced: bool
    lens: list[Tensor] | None = None

    def score(self, trials: Sequence[Trial]) -> list[Scored]:
        lens = lens_hash(self.lens)
        keys = [
            content_key(self.lab.key(trial), trial.needle, trial.probe.answers, self.forced, lens)
            for trial in trials
        ]
        done = self._recall(keys)
        with self.lab.progress("Detecting", len(set(keys) - set(done))) as advance:
            for members in pack([trial.tokens for trial in trials]):
                if pending := [i for i in members if keys[i] not in done]:
                    results = self._score_pack([trials[i] for i in pending])
                    fresh = {keys[i]: result for i, result in zip(pending, results, strict=True)}
                    self._remember(fresh)
                    done |= fresh
                    advance(len(fresh))
        return [done[key] for key in keys]

    def _score_pack(self, trials: list[Trial]) -> list[Scored]:
        results = []
        for batch in self.lab.engine.read([self.lab.request(trial) for trial in trials]):
            results += self._score_batch(batch, [trials[i] for i in batch.indices])
        return results

    def _score_batch(self, batch: Batch, trials: list[Trial]) -> list[Scored]:
        generated = (
            [list(t.gold) for t in trials] if self.forced else [a.tokens for a in batch.answer()]
        )
        results, watches, readers = [], [], []
        for trial, root, tokens in zip(trials, batch.roots, generated, strict=True):
            reply, result, answer = self._judge(trial, tokens)
            results.append(result)
            if result.reason is None:
                fed = [trial.tokens[-1], *tokens]
                branch = self.lab.engine.advance(batch.store, root, fed[: reply.thought])
                reader = _Reader(self.detectors, self._steps(trial, reply, answer))
                watches.append(
                    Watch(branch, fed[reply.thought :][: len(reply.tokens)], reply.tokens, reader)
                )
                readers.append((result, reader))
        readouts = ["exact"] if "locos-exact" in self.detectors else []
        observe(self.lab.engine, batch.store, watches, readouts, self.lens)
        for result, reader in readers:
            result.scores = reader.scores()
        return results

    def _judge(self, trial: Trial, tokens: list[int]) -> tuple[Reply, Scored, list[int]]:
        """The reply, the verdict on it, and which of its tokens are the answer."""
        answers = trial.probe.answers
        if self.forced:
            steps = list(range(len(tokens)))
            return self.lab.reader.spell(tokens), Scored(answers[0], None, len(steps)), steps
        reply = self.lab.reader.parse(trial, tokens)
        reason = gate(reply.text, answers)
        if reply.thought == len(tokens):
            reason = "the model was still thinking at the token limit"
        span = None if reason else locate(reply.text, answers)
        steps = reply.steps(span) if span else []
        if not steps:
            reason = reason or "no output token overlaps the answer"
        return reply, Scored(reply.text, reason, len(steps)), steps

    def _steps(self, trial: Trial, reply: Reply, answer: list[int]) -> Steps:
        @cache
        def text_of(token: int) -> str | int:
            text = self.lab.reader.encoder.tokenizer.decode([token]).strip()
            # Whitespace and the pieces of a split character have no text to compare.
            return text if text and "\ufffd" not in text else token

        rows, first = len(reply.tokens), len(trial.tokens) + reply.thought
        positions, held = list(trial.needle), [trial.tokens[j] for j in trial.needle]
        needle = torch.zeros(first + rows - 1, dtype=torch.bool)
        needle[positions] = True
        same_text, same_id = (needle.new_zeros(rows, len(needle)) for _ in range(2))
        texts = [[text_of(x) == text_of(y) for x in held] for y in reply.tokens]
        same_text[:, positions] = torch.tensor(texts)
        same_id[:, positions] = torch.tensor(reply.tokens)[:, None] == torch.tensor(held)
        is_answer = torch.tensor([row in answer for row in range(rows)])
        return Steps(needle, is_answer, torch.arange(rows) + first, same_text, same_id)

    def _remember(self, results: dict[str, Scored]) -> None:
        file = content_key(list(results), self.detectors)
        arrays = {f"{key}/{d}": s for key, r in results.items() for d, s in r.scores.items()}
        self.lab.work.put_arrays(file, arrays)
        self.lab.work.put(
            {k: [file, r.output, r.reason, r.answer_steps] for k, r in results.items()}
        )

    def _recall(self, keys: Sequence[str]) -> dict[str, Scored]:
        arrays_in = cache(lambda file: self.lab.work.get_arrays(file) or {})
        done = {}
        for key in keys:
            record: list[Any] | None = self.lab.work.get(key)
            if record is None:
                continue
            result, arrays = Scored(*record[1:]), arrays_in(record[0])
            result.scores = {d: arrays[n] for d in self.detectors if (n := f"{key}/{d}") in arrays}
            if result.reason is not None or len(result.scores) == len(self.detectors):
                done[key] = result
        return done


class _Reader:
    """Collects one trial's scores, layer by layer."""

    def __init__(self, detectors: Sequence[str], steps: Steps) -> None:
        self._steps = steps
        self._layers: dict[str, list[Tensor]] = {name: [] for name in detectors}

    def __call__(self, rows: Rows) -> None:
        steps = self._steps.to(rows.alpha)
        for name, layers in self._layers.items():
            layers.append(DETECTORS[name](rows, steps).float().cpu())

    def scores(self) -> dict[str, np.ndarray]:
        joined = {name: torch.cat(layers) for name, layers in self._layers.items()}
        for scores in joined.values():
            require_finite(scores, "head scores")
        return {name: scores.numpy() for name, scores in joined.items()}
