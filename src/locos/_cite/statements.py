"""An answer's statements: where their tokens lie in the prompt, and whether they are supported.

A *statement* is a sentence of the answer. *Sentence* alone means one of the passages.
"""

from bisect import bisect_left, bisect_right
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from locos._cite.answers import sentences_of, statements_of
from locos._cite.records import Query
from locos._errors import InputError
from locos._text.encoding import Encoder, Trial
from locos._text.probe import Probe, Span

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
    """A query's prompt, with the token positions of its sentences and statements."""

    query: Query
    # Its tokens end with those of the answer, if the query has one.
    trial: Trial
    # For each token of the passages, its character offsets into the joined passages.
    spans: list[Span]
    sentences: list[Sentence]
    # For each token of the answer, its character offsets into the answer.
    answer_spans: list[Span]
    statements: list[Statement]

    @property
    def answer_start(self) -> int:
        return len(self.trial.tokens) - len(self.answer_spans)


def prompt_for(encoder: Encoder, query: Query) -> tuple[Trial, list[Span]]:
    """The trial, and each token's character offsets into its prompt."""
    assert not (encoder.thinks and query.answer), "A given answer follows no thinking."
    text, reply = BETWEEN_PASSAGES.join(query.texts), (query.answer or "").strip()
    # All the passages are marked as evidence, so that ``trial.needle`` gives their tokens.
    evidence = ((0, len(text)),) if text else ()
    trial, offsets = encoder.encode_with_offsets(
        Probe("the passages", text, query.question, (), evidence, "", reply=reply)
    )
    # An answer that is still to be written takes at least one token.
    size = len(trial.tokens) + (0 if reply else 1)
    if encoder.limit and size > encoder.limit:
        raise InputError(
            f"with its answer, the prompt is longer than the model's context: {size:,} tokens "
            f"against {encoder.limit:,}. Nothing is truncated: shorten it, or use another model."
        )
    return trial, offsets


def tokenised(encoder: Encoder, query: Query) -> Tokenised:
    trial, offsets = prompt_for(encoder, query)
    passages = offsets[trial.needle[0] : trial.needle[-1] + 1]
    spans = _within(passages, trial.shift, len(trial.probe.text))
    answer, first = query.answer or "", _answer_start(trial, offsets)
    # The prompt ends with the stripped answer, but offsets are into the answer as it was given.
    origin = len(trial.prompt) - len(trial.probe.reply) - (len(answer) - len(answer.lstrip()))
    answer_spans, statements = _within(offsets[first:], origin, len(answer)), []
    for (start, end), *_ in statements_of(answer, query.passages):
        begin = bisect_right(answer_spans, start, key=_end)
        stop = bisect_left(answer_spans, end, key=lambda span: span[0])
        statements.append(Statement((start, end), range(first + begin, first + stop)))
    sentences = _sentences(query, trial, spans)
    return Tokenised(query, trial, spans, sentences, answer_spans, statements)


def _answer_start(trial: Trial, offsets: list[Span]) -> int:
    return bisect_right(offsets, len(trial.prompt) - len(trial.probe.reply), key=_end)


def _sentences(query: Query, trial: Trial, tokens: list[Span]) -> list[Sentence]:
    origins = [0, *accumulate(len(text) + len(BETWEEN_PASSAGES) for text in query.texts)]
    found = [(n, span) for n, text in enumerate(query.texts) for span in sentences_of(text)]
    # A token belongs to the sentence of its last character, since it may begin with a space.
    starts = [bisect_right(tokens, origins[n] + span[0], key=_end) for n, span in found[1:]]
    bounds = [trial.needle[0] + at for at in (0, *starts, len(tokens))]
    return [Sentence(n, span, range(*bounds[i : i + 2])) for i, (n, span) in enumerate(found)]


def _within(offsets: list[Span], origin: int, size: int) -> list[Span]:
    """Offsets into the prompt as offsets into the ``size`` characters from ``origin`` on."""
    return [(max(start - origin, 0), min(end - origin, size)) for start, end in offsets]


def _end(span: Span) -> int:
    return span[1]
