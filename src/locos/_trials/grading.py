"""Whether an output holds the answer, and where."""

from collections.abc import Sequence
from functools import cache
from typing import Any

from locos._probes.probe import Span
from locos._probes.words import find, mentioned, mentions, words

__all__ = ["gate", "is_correct", "locate", "mentions", "rouge_l"]

MIN_RECALL = 0.5


def locate(output: str, answers: Sequence[str]) -> Span | None:
    """The first match of any alias: whole words before substrings, the longer of two that tie."""
    spans = _spans(output, answers, whole=True) or _spans(output, answers, whole=False)
    return min(spans, key=lambda span: (span[0], -span[1]), default=None)


def gate(output: str, answers: Sequence[str]) -> str | None:
    """Why a detection trial does not count, or None if it does."""
    if not output.strip():
        return "the output is empty"
    recalls = {answer: _rouge("rouge1", output, answer).recall for answer in answers}
    recalled = [answer for answer, recall in recalls.items() if recall > MIN_RECALL]
    if not recalled:
        return f"ROUGE-1 recall is {max(recalls.values()):.2f}, not above {MIN_RECALL}"
    if locate(output, recalled) is None:
        return "the output has the answer's words, but not the answer as written"
    return None


def is_correct(output: str, answers: Sequence[str], rivals: Sequence[str] = ()) -> bool:
    """The output names an answer, and no rival other than as a part of that answer."""
    named = _spans(output, answers, whole=True)
    return bool(named) and all(
        any(start <= rival_start and rival_end <= end for start, end in named)
        for rival_start, rival_end in _spans(output, rivals, whole=True)
    )


def rouge_l(output: str, answers: Sequence[str]) -> float:
    """Stemmed ROUGE-L F1 against the alias that scores best."""
    return float(max(_rouge("rougeL", output, answer).fmeasure for answer in answers))


def _spans(output: str, phrases: Sequence[str], *, whole: bool) -> list[Span]:
    if whole:
        phrases = list(mentioned(output, phrases))
    return [span for phrase in phrases for span in find(output, phrase, whole=whole)]


class _Tokenizer:
    """rouge-score's stemming tokeniser, except that it keeps letters beyond a-z."""

    def __init__(self) -> None:
        from nltk.stem.porter import PorterStemmer

        self._stem = PorterStemmer().stem

    def tokenize(self, text: str) -> list[str]:
        return [self._stem(word) if len(word) > 3 else word for word in words(text)]


def _rouge(metric: str, output: str, answer: str) -> Any:
    return _scorer(metric).score(answer, output)[metric]


@cache
def _scorer(metric: str) -> Any:
    # Imported on first use: nltk is slow to load, and reports never need it.
    from rouge_score.rouge_scorer import RougeScorer

    return RougeScorer([metric], tokenizer=_Tokenizer())
