"""Whether a reply answers a task's question."""

from collections import Counter

import regex

from locos._probes.probe import Probe
from locos._probes.words import fold, mentions, words
from locos._trials.grading import short_answer

_TAGGED = regex.compile(r"<answer>((?:(?!</?answer>).)*+)</answer>", regex.I | regex.S)
_PUNCTUATION = regex.compile(r"[[:punct:]]")
_ARTICLE = regex.compile(r"\b(?:an?|the)\b")
_NOT_CODE = regex.compile(r"\s*(?:$|```|#|//)")
# The surest form first: "A" also begins many a sentence.
_CHOICES = [
    regex.compile(rf"(?<={lead})[A-D]\b") for lead in (r"(?i:answer)(?: is)?\W*", r"\(", r"\b")
]


def exact(reply: str, probe: Probe) -> bool:
    """The reply is an answer, but for case, emphasis and what follows its full stop."""
    return _bare(short_answer(reply, probe) or reply) in map(_bare, probe.answers)


def contains(reply: str, probe: Probe) -> bool:
    """An answer is a substring of the reply, once both are normalised."""
    said = _normalised(reply)
    return any(answer and answer in said for answer in map(_normalised, probe.answers))


def tagged(reply: str, probe: Probe) -> bool:
    """As ``contains``, on the last tagged answer or, if there is none, on the whole reply."""
    return contains([reply, *_TAGGED.findall(reply)][-1], probe)


def contains_all(reply: str, probe: Probe) -> bool:
    """The answers are the parts of one, and each is a substring of the reply."""
    return all(fold(answer) in fold(reply) for answer in probe.answers)


def overlaps(reply: str, probe: Probe) -> bool:
    """The reply names an answer, or its word-level F1 with one is above a half."""
    said = Counter(words(_normalised(reply)))
    golds = (Counter(words(_normalised(answer))) for answer in probe.answers)
    return mentions(reply, probe.answers) or any(
        4 * (said & gold).total() > said.total() + gold.total() for gold in golds
    )


def next_line(reply: str, probe: Probe) -> bool:
    """The reply's first line of code is the answer, but for spacing."""
    lines = (line.split() for line in reply.splitlines() if not _NOT_CODE.match(line))
    return "".join(next(lines, [])) in ("".join(answer.split()) for answer in probe.answers)


def choice(reply: str, probe: Probe) -> bool:
    """The letter that the reply picks is the answer."""
    picked = next(filter(None, (form.search(reply) for form in _CHOICES)), None)
    return picked is not None and picked[0] in probe.answers


def _bare(text: str) -> str:
    return fold(text).strip("*_`").rstrip("*_`.")


def _normalised(text: str) -> str:
    plain = _PUNCTUATION.sub("", fold(text))
    # An answer may be nothing but an article.
    return " ".join(_ARTICLE.sub(" ", plain).split() or plain.split())
