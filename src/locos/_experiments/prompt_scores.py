"""Scoring the last rows of a prompt, which are fed again on the cache of all before them."""

from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from locos._detectors.prompt import NULL_QUESTION, WINDOW_ROWS, qr, window
from locos._experiments.reply_scores import join
from locos._model.attention.observing import Watch
from locos._model.attention.rows import Rows
from locos._trials.encoding import Encoder, Trial
from locos._trials.packing import common_prefix

PROMPT_DETECTORS = ("window", "qr")
# Gives the branch of a text that starts as the prompt does, up to ``PromptScores.first``.
BranchOf = Callable[[tuple[int, ...]], Any]


class PromptScores:
    """Collects one trial's `window` and `qr`."""

    def __init__(self, encoder: Encoder, detectors: Collection[str], trial: Trial) -> None:
        self._trial, self._wants_window = trial, "window" in detectors
        first, end, self._null = len(trial.tokens), 0, None
        if self._wants_window:
            first, end = max(first - WINDOW_ROWS, 0), first
        if "qr" in detectors:
            null = encoder.encode(replace(trial.probe, question=NULL_QUESTION))
            fork = min(common_prefix(null.tokens, trial.tokens), null.question[0])
            self._null = _Masses(null, fork, null.question[-1] + 1)
            first, end = min(first, fork, trial.question[0]), max(end, trial.question[-1] + 1)
        # The first position that is fed again.
        self.first = first
        self._own = _Masses(trial, first, end)

    def watches(self, branch_of: BranchOf, most_rows: int) -> list[Watch]:
        parts = filter(None, [self._own, self._null])
        return [watch for part in parts for watch in part.watches(branch_of, most_rows)]

    def scores(self) -> dict[str, Tensor | None]:
        found: dict[str, Tensor | None] = {}
        if self._wants_window:
            found["window"] = window(self._own.by_row())
        if self._null is not None:
            found["qr"] = qr(self._own.on_question(), self._null.on_question())
        return found


class _Masses:
    """The attention on the needle from a trial's rows ``first`` to ``end``."""

    def __init__(self, trial: Trial, first: int, end: int) -> None:
        self._trial, self._first, self._end = trial, first, end
        self._needle = torch.zeros(len(trial.tokens))
        self._needle[list(trial.needle)] = 1
        self._pieces: list[list[Tensor]] = []

    def watches(self, branch_of: BranchOf, most_rows: int) -> list[Watch]:
        text, found = self._trial.tokens[: self._end], []
        for at in range(self._first, self._end, most_rows):
            self._pieces.append([])
            read = partial(self._read, self._pieces[-1])
            found.append(Watch(branch_of(text[:at]), text[at : at + most_rows], (), read))
        return found

    def by_row(self) -> Tensor:
        return torch.cat([join(layers) for layers in self._pieces], dim=-1)

    def on_question(self) -> Tensor:
        return self.by_row()[:, [at - self._first for at in self._trial.question]]

    def _read(self, layers: list[Tensor], rows: Rows) -> None:
        self._needle = self._needle.to(rows.alpha)
        layers.append(rows.alpha @ self._needle[: rows.alpha.shape[-1]])
