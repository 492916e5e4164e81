"""Scoring `locos-total`, on the rows from the question to the answer."""

import torch
from torch import Tensor

from locos._detectors.one_pass import locos_total
from locos._experiments.prompt_scores import BranchOf
from locos._experiments.reply_scores import join
from locos._model.attention.observing import Watch
from locos._model.attention.rows import Rows
from locos._trials.encoding import Trial

# Rows before the answer's first. The limit keeps the backward pass short.
LEAD = 64


def first_row(trial: Trial, said: int = 0) -> int:
    """The first row that is scored, if ``said`` tokens are generated before the answer."""
    answering = len(trial.tokens) - 1 + said
    return min(max(answering - LEAD, trial.context, trial.needle[-1] + 1), answering)


class TotalScores:
    """Collects one trial's scores. The generated tokens are ``said`` and then ``answer``."""

    def __init__(self, trial: Trial, said: list[int], answer: list[int]) -> None:
        self._text, self._answer = (*trial.tokens, *said, *answer[:-1]), answer
        self._first = first_row(trial, len(said))
        self._needle = torch.zeros(len(self._text), dtype=torch.bool)
        self._needle[list(trial.needle)] = True
        self._layers: list[Tensor] = []

    def watch(self, branch_of: BranchOf) -> Watch:
        before, fed = self._text[: self._first], self._text[self._first :]
        return Watch(branch_of(before), fed, self._answer, self._read)

    def scores(self) -> Tensor:
        return join(self._layers)

    def _read(self, rows: Rows) -> None:
        self._needle = self._needle.to(rows.alpha.device)
        self._layers.append(locos_total(rows, self._needle))
