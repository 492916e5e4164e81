"""Whether a reply answers a task's question."""

import regex

from locos._probes.probe import Probe
from locos._probes.words import fold

_TAGGED = regex.compile(r"<answer>((?:(?!</?answer>).)*+)</answer>", regex.I | regex.S)
_PUNCTUATION = regex.compile(r"[[:punct:]]")
_ARTICLE = regex.compile(r"\b(?:an?|the)\b")


def exact(reply: str, probe: Probe) -> bool:
    """The reply is an answer, but for case, outer whitespace and a final full stop."""
    return _bare(reply) in map(_bare, probe.answers)


def contains(reply: str, probe: Probe) -> bool:
    """An answer is a substring of the reply, once both are normalised."""
    said = _normalised(reply)
    return any(answer and answer in said for answer in map(_normalised, probe.answers))


def tagged(reply: str, probe: Probe) -> bool:
    """As ``contains``, on the last tagged answer. A reply without one is wrong."""
    answers = _TAGGED.findall(reply)
    return bool(answers) and contains(answers[-1], probe)


def _bare(text: str) -> str:
    return fold(text).removesuffix(".")


def _normalised(text: str) -> str:
    plain = _PUNCTUATION.sub("", fold(text))
    # An answer may be nothing but an article.
    return " ".join(_ARTICLE.sub(" ", plain).split() or plain.split())
