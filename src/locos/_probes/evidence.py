"""From a row's account of its evidence to character spans of its text."""

from collections.abc import Iterable
from itertools import islice

from locos._errors import InputError
from locos._probes.probe import Span
from locos._probes.reading import quote
from locos._probes.sentences import sentence_spans
from locos._probes.words import find, fold


def span_of(text: str, evidence: str | Span) -> Span:
    if not isinstance(evidence, str):
        if evidence[1] <= len(text) and text[slice(*evidence)].strip():
            return evidence
        cause = f"the evidence {list(evidence)} marks no words in a text of {len(text)} characters."
        raise InputError(f"{cause} Give character offsets from 0, with the end excluded.")
    indent, length = len(evidence) - len(evidence.lstrip()), len(evidence.rstrip())
    exact = {text.find(evidence), text.rfind(evidence)} - {-1}
    spans = [(start + indent, start + length) for start in exact]
    spans = spans or list(islice(find(text, evidence, keep_case=True), 2))
    if len(spans) > 1:
        cause = f"the evidence {quote(evidence)} occurs more than once in the text."
        raise InputError(f"{cause} Quote the whole sentence, or give [start, end] offsets.")
    if not spans:
        but_for_case = ", except in another case" if fold(evidence) in fold(text) else ""
        cause = f"the evidence {quote(evidence)} is not in the text{but_for_case}."
        raise InputError(f"{cause} Copy the words that support the answer.")
    return spans[0]


def sentence_of_answer(text: str, answer: str, start: int) -> Span:
    """SQuAD marks only the answer. The evidence is the sentence, or sentences, that it lies in."""
    end = start + len(answer)
    if fold(text[start:end]) != fold(answer):
        cause = f"`answer_start` {start} points at {quote(text[start:end])}, not at {quote(answer)}"
        raise InputError(f"{cause}. Count characters from 0, or give `evidence` instead.")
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
