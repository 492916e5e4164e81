"""Whether the passages support a statement: by its words, and by how they change its likelihood."""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from locos._probes.words import ungrouped, words
from locos._trials.citing import Tokenised
from locos._trials.stemming import stem

# The number of an item in a list, and references such as [2]. They claim nothing.
_NUMBERING = re.compile(r"^\(?\d{1,3}[.)]\s|\[\d{1,2}(?:, ?\d{1,2})*\]")


class Signs(NamedTuple):
    """Each speaks against a statement. A word is new if neither passages nor question have it."""

    # log(1 + their count)
    new_words: float
    new_share: float
    has_new_number: float
    # log of (1 + its surprisal with the passages) / (1 + its surprisal without them)
    surprisal_left: float


# A logistic regression in which both kinds of statement weigh the same. `fit` in
# experiments/citations.py gives it; docs/citations.md says on what.
WEIGHTS, INTERCEPT = Signs(0.62, 2.18, 2.21, 1.66), -1.05
THRESHOLD = 0.5


def support(text: Tokenised, odds: Sequence[float], bare: Sequence[float]) -> list[float]:
    """From 0 to 1 for each statement, given its tokens' log-odds with the passages and without."""
    doubts = (np.dot(WEIGHTS, each) + INTERCEPT for each in signs(text, odds, bare))
    return [1 / (1 + math.exp(doubt)) for doubt in doubts]


def signs(text: Tokenised, odds: Sequence[float], bare: Sequence[float]) -> list[Signs]:
    query, found = text.query, []
    known = set(stems("\n".join([*query.passages, query.question])))
    surprisals = np.logaddexp(0, np.negative([odds, bare]))
    for (start, end), positions in text.statements:
        said = stems(_NUMBERING.sub(" ", (query.answer or "")[start:end]))
        new = [word for word in said if word not in known]
        own = surprisals[:, positions.start - text.answer_start :][:, : len(positions)]
        left, before = np.log1p(own.sum(1))
        share, has_number = len(new) / max(len(said), 1), any(map(str.isdigit, new))
        found.append(Signs(math.log1p(len(new)), share, has_number, left - before))
    return found


def stems(text: str) -> list[str]:
    return [stem(word) if len(word) > 3 else word for word in words(ungrouped(text))]
