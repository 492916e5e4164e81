"""Whether an output holds the answer, and where."""

from collections import Counter
from collections.abc import Sequence

from locos._probes.probe import Span
from locos._probes.words import find, mentioned, mentions, ungrouped, words
from locos._trials.stemming import stem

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
    recalls = {answer: _recall(output, answer) for answer in answers}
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
    said = _tokens(output)
    return max(_subsequence_f1(said, _tokens(answer)) for answer in answers)


def _spans(output: str, phrases: Sequence[str], *, whole: bool) -> list[Span]:
    if whole:
        phrases = list(mentioned(output, phrases))
    return [span for phrase in phrases for span in find(output, phrase, whole=whole)]


def _tokens(text: str) -> list[str]:
    """As rouge-score stems and splits a text, except that letters beyond a-z are kept."""
    return [stem(word) if len(word) > 3 else word for word in words(text)]


def _recall(output: str, answer: str) -> float:
    said, wanted = (Counter(_tokens(ungrouped(text))) for text in (output, answer))
    return (said & wanted).total() / max(wanted.total(), 1)


def _subsequence_f1(said: list[str], wanted: list[str]) -> float:
    lengths = [0] * (len(wanted) + 1)
    for word in filter(set(wanted).__contains__, said):
        above = lengths.copy()
        for at, other in enumerate(wanted):
            lengths[at + 1] = above[at] + 1 if word == other else max(above[at + 1], lengths[at])
    if not lengths[-1]:
        return 0.0
    precision, recall = lengths[-1] / len(said), lengths[-1] / len(wanted)
    return 2 * precision * recall / (precision + recall)
