"""From a row's account of its evidence to character spans of its text."""

from collections.abc import Iterable
from itertools import islice
from typing import Any

from locos._errors import InputError
from locos._probes.fields import as_list, as_offset, as_text, quote
from locos._probes.probe import Span
from locos._probes.sentences import sentence_spans
from locos._probes.words import find, fold


def evidence_spans(text: str, evidence: object) -> list[Span]:
    """Evidence is a substring, a pair of offsets, or a list of either."""
    items = as_list(evidence, "evidence", text)
    if len(items) == 2 and all(isinstance(item, int | float) for item in items):
        items = [items]
    return [
        _from_offsets(text, item)
        if isinstance(item, list | tuple)
        else _from_substring(text, as_text(item, "evidence"))
        for item in items
    ]


def sentence_of_answer(text: str, answer: str, start: int) -> Span:
    """SQuAD marks only the answer. The evidence is the sentence, or sentences, that it lies in."""
    end = start + len(answer)
    if fold(text[start:end]) != fold(answer):
        raise InputError(
            f"`answer_start` {start} points at {quote(text[start:end])}, not at {quote(answer)}. "
            "Count characters from 0, or give `evidence` instead."
        )
    around = [span for span in sentence_spans(text) if span[0] < end and start < span[1]]
    return around[0][0], around[-1][1]


def merged(spans: Iterable[Span]) -> tuple[Span, ...]:
    """In order and without overlaps, so that no token counts twice."""
    result: list[Span] = []
    for start, end in sorted(spans):
        if result and start < result[-1][1]:
            start, end = result[-1][0], max(end, result.pop()[1])
        result.append((start, end))
    return tuple(result)


def _from_offsets(text: str, pair: list[Any] | tuple[Any, ...]) -> Span:
    if len(pair) != 2:
        raise InputError(f"`evidence` has {quote(pair)} as offsets. Give [start, end].")
    start, end = (as_offset(offset, "evidence") for offset in pair)
    if end > len(text) or not text[start:end].strip():
        raise InputError(
            f"the evidence [{start}, {end}] marks no words in a text of {len(text)} characters. "
            "Give character offsets from 0, with the end excluded."
        )
    return start, end


def _from_substring(text: str, evidence: str) -> Span:
    spans = _exact(text, evidence) or list(islice(find(text, evidence, keep_case=True), 2))
    if len(spans) > 1:
        raise InputError(
            f"the evidence {quote(evidence)} occurs more than once in the text. "
            "Quote the whole sentence, or give [start, end] offsets."
        )
    if not spans:
        but_for_case = ", except in another case" if fold(evidence) in fold(text) else ""
        raise InputError(
            f"the evidence {quote(evidence)} is not in the text{but_for_case}. "
            "Copy the words of the context or prompt that support the answer."
        )
    return spans[0]


def _exact(text: str, evidence: str) -> list[Span]:
    """The first and the last occurrence, without the whitespace around them."""
    indent = len(evidence) - len(evidence.lstrip())
    starts = {text.find(evidence), text.rfind(evidence)} - {-1}
    return [(start + indent, start + len(evidence.rstrip())) for start in starts]
