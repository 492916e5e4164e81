"""A query's sentences and statements as tokens, and whether the passages support a statement."""

import math
import re
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from locos._cite.records import Query
from locos._errors import InputError
from locos._text.encoding import Encoder, Trial
from locos._text.probe import Probe, Span
from locos._text.replies import stems
from locos._text.words import sentence_spans

BETWEEN_PASSAGES = "\n\n"


class Sentence(NamedTuple):
    passage: int
    # Character offsets into that passage.
    span: Span
    positions: range


class Statement(NamedTuple):
    # Character offsets into the answer.
    span: Span
    positions: range


@dataclass(frozen=True)
class Tokenised:
    query: Query
    # Its tokens end with those of the answer, if the query has one.
    trial: Trial
    # For each token of the passages, its characters in their joined text.
    spans: list[Span]
    sentences: list[Sentence]
    # Likewise for each token of the answer.
    answer_spans: list[Span]
    statements: list[Statement]

    @property
    def answer_start(self) -> int:
        return len(self.trial.tokens) - len(self.answer_spans)


def prompt_for(encoder: Encoder, query: Query) -> tuple[Trial, list[Span]]:
    """The trial, and each token's characters in its prompt. A given answer needs no thinking."""
    assert not (encoder.thinks and query.answer)
    text, reply = BETWEEN_PASSAGES.join(query.passages), (query.answer or "").strip()
    evidence = ((0, len(text)),) if text else ()
    trial, offsets = encoder.encode_with_offsets(
        Probe("the passages", text, query.question, (), evidence, "", reply=reply)
    )
    if encoder.limit and (size := len(trial.tokens) + (not reply)) > encoder.limit:
        raise InputError(
            f"with its answer, the prompt is longer than the model's context: {size:,} tokens "
            f"against {encoder.limit:,}. Nothing is truncated: shorten it, or use another model."
        )
    return trial, offsets


def tokenised(encoder: Encoder, query: Query) -> Tokenised:
    trial, offsets = prompt_for(encoder, query)
    passages = offsets[trial.needle[0] : trial.needle[-1] + 1]
    spans = _within(passages, trial.shift, len(trial.probe.text))
    answer, begins = query.answer or "", len(trial.prompt) - len(trial.probe.reply)
    first = _answer_start(trial, offsets)
    said = _within(offsets[first:], begins - (len(answer) - len(answer.lstrip())), len(answer))
    statements = [
        Statement(
            (start, end),
            range(
                first + bisect_right(said, start, key=_end),
                first + bisect_left(said, end, key=lambda span: span[0]),
            ),
        )
        for start, end in sentence_spans(answer)
    ]
    return Tokenised(query, trial, spans, _sentences(query, trial, spans), said, statements)


def without_passages(encoder: Encoder, text: Tokenised) -> Tokenised:
    """The same tokens of the answer, after the question alone. No statements are marked."""
    query = replace(text.query, passages=())
    trial, offsets = prompt_for(encoder, query)
    tokens = trial.tokens[: _answer_start(trial, offsets)] + text.trial.tokens[text.answer_start :]
    return Tokenised(query, replace(trial, tokens=tokens), [], [], text.answer_spans, [])


def _answer_start(trial: Trial, offsets: list[Span]) -> int:
    return bisect_right(offsets, len(trial.prompt) - len(trial.probe.reply), key=_end)


def _sentences(query: Query, trial: Trial, tokens: list[Span]) -> list[Sentence]:
    origins = [0, *accumulate(len(text) + len(BETWEEN_PASSAGES) for text in query.passages)]
    found = [(n, span) for n, text in enumerate(query.passages) for span in sentence_spans(text)]
    # By its last character: a token often begins with the space before its sentence.
    starts = [bisect_right(tokens, origins[n] + span[0], key=_end) for n, span in found[1:]]
    bounds = [trial.needle[0] + at for at in (0, *starts, len(tokens))]
    return [Sentence(n, span, range(*bounds[i : i + 2])) for i, (n, span) in enumerate(found)]


def _within(offsets: list[Span], origin: int, size: int) -> list[Span]:
    return [(max(start - origin, 0), min(end - origin, size)) for start, end in offsets]


def _end(span: Span) -> int:
    return span[1]


# --- Support: by a statement's words, and by how the passages change its likelihood ---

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
# experiments/citations.py gives it; docs/results.md says on what.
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
