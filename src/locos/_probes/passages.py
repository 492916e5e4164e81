"""Ordinary text, on which a model's loss shows whether an ablation has simply broken it."""

from locos._probes.filler import read_filler
from locos._probes.probe import Probe

_GIVEN_WORDS, _SCORED_WORDS = 8, 48


def passages(count: int) -> list[Probe]:
    """Openings of the built-in filler's paragraphs, each with its next words as the answer.

    They come from the filler's end, which detection sees only if little is held out.
    """
    found = []
    for number, sentences in reversed(list(enumerate(read_filler(None)))):
        words = " ".join(sentences).split()[: _GIVEN_WORDS + _SCORED_WORDS]
        given, scored = " ".join(words[:_GIVEN_WORDS]), " ".join(words[_GIVEN_WORDS:])
        if scored:
            found.append(Probe(f"text-{number}", given, None, (scored,), (), f"text-{number}"))
    return found[:count]
