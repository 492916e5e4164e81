"""Scoring the rows that wrote a reply."""

from collections.abc import Collection
from functools import cache
from typing import Any

import torch
from torch import Tensor

from locos._detectors.one_pass import DETECTORS, contrastive_shares
from locos._detectors.steps import Steps, View
from locos._model.attention.observing import Watch
from locos._model.attention.rows import Rows
from locos._model.decoding.engine import Engine
from locos._model.decoding.stores import Store
from locos._probes.words import find
from locos._trials.encoding import Encoder, Trial
from locos._trials.replies import Reply


class ReplyScores:
    """Collects one trial's scores, layer by layer. ``answer`` indexes the reply's tokens."""

    def __init__(
        self,
        encoder: Encoder,
        detectors: Collection[str],
        trial: Trial,
        reply: Reply,
        answer: list[int],
    ) -> None:
        self._trial, self._reply = trial, reply
        spelling = _spelling(encoder, trial) if "answer-phi" in detectors else []
        self._steps = _steps(encoder, trial, reply, answer, spelling)
        self._layers: dict[str, list[Tensor]] = {name: [] for name in detectors}

    def watch(self, engine: Engine, store: Store, root: Any, generated: list[int]) -> Watch:
        reply, fed = self._reply, [self._trial.tokens[-1], *generated]
        branch = store.advance(root, fed[: reply.thought])
        return Watch(branch, fed[reply.thought :][: len(reply.tokens)], reply.tokens, self._read)

    def scores(self) -> dict[str, Tensor | None]:
        joined = {name: join(layers) for name, layers in self._layers.items()}
        if "contrastive" not in joined:
            return {**joined}
        sizes = len(self._trial.needle), len(self._trial.tokens)
        return {**joined, "contrastive": contrastive_shares(joined["contrastive"], *sizes)}

    def _read(self, rows: Rows) -> None:
        self._steps = self._steps.to(rows.alpha)
        view = View(rows, self._steps)
        for name, layers in self._layers.items():
            layers.append(DETECTORS[name](view))


def join(layers: list[Tensor]) -> Tensor:
    """The layers' heads side by side, fetched from the device at once."""
    return torch.cat([layer.to(layers[0].device) for layer in layers]).float().cpu()


def _steps(
    encoder: Encoder, trial: Trial, reply: Reply, answer: list[int], spelling: list[int]
) -> Steps:
    @cache
    def text_of(token: int) -> str | int:
        text = encoder.tokenizer.decode([token]).strip()
        # Whitespace and the pieces of a split character have no text to compare.
        return text if text and "\ufffd" not in text else token

    rows, first = len(reply.tokens), len(trial.tokens) + reply.thought
    needle, spells_answer = torch.zeros(2, first + rows - 1, dtype=torch.bool)
    needle[list(trial.needle)] = True
    spells_answer[spelling] = True
    phrase, held = list(trial.phrase), [trial.tokens[j] for j in trial.phrase]
    same_text, same_id = needle.new_zeros(2, rows, len(needle))
    texts = [[text_of(x) == text_of(y) for x in held] for y in reply.tokens]
    same_text[:, phrase] = torch.tensor(texts)
    same_id[:, phrase] = torch.tensor(reply.tokens)[:, None] == torch.tensor(held)
    return Steps(
        needle=needle,
        spells_answer=spells_answer,
        answer=torch.tensor([row in answer for row in range(rows)]),
        same_text=same_text,
        same_id=same_id,
        needle_size=len(trial.needle),
        phrase_size=len(phrase),
    )


def _spelling(encoder: Encoder, trial: Trial) -> list[int]:
    """The needle's positions that overlap a mention of the answer or an alias."""
    mentions = [
        (start + a, start + b)
        for start, end in trial.evidence
        for answer in trial.probe.answers
        for a, b in find(trial.prompt[start:end], answer, whole=True)
    ]
    _, offsets = encoder.encode_with_offsets(trial.probe)
    return [
        j for j in trial.needle if any(offsets[j][0] < b and offsets[j][1] > a for a, b in mentions)
    ]
