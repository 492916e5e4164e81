"""Filling a context to a length, and placing needles in it at given depths."""

import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain, islice

from locos._errors import InputError
from locos._probes.probe import Span
from locos._probes.words import mentions

# Tokens in a text.
Measure = Callable[[str], int]

# Sentences in a row that may be passed over before a context counts as full.
_PATIENCE = 40
_LONGEST_PARAGRAPH = 12


@dataclass(frozen=True)
class Filler:
    paragraphs: list[list[str]]
    # A book reads on from a random paragraph; unrelated paragraphs are shuffled.
    continuous: bool

    @classmethod
    def of(cls, paragraphs: list[list[str]], *, continuous: bool) -> "Filler":
        """Long paragraphs are cut, so that even a text of one can be split three ways."""
        size = min(_LONGEST_PARAGRAPH, max(sum(map(len, paragraphs)) // 10, 1))
        pieces = [p[i : i + size] for p in paragraphs for i in range(0, len(p), size)]
        return cls(pieces, continuous)

    def sentences(
        self, budget: int, measure: Measure, avoid: Sequence[str], rng: random.Random
    ) -> list[str]:
        """Whole sentences of nearly ``budget`` tokens that mention nothing in ``avoid``."""
        chosen: list[str] = []
        stream = self._endless(rng)
        while budget > 0:
            sized = ((s, measure(f" {s}")) for s in islice(stream, _PATIENCE))
            fitting = ((s, n) for s, n in sized if 0 < n <= budget and not mentions(s, avoid))
            sentence, size = next(fitting, (None, 0))
            if sentence is None:
                break
            chosen.append(sentence)
            budget -= size
        if budget > 200:
            raise InputError(
                f"The filler leaves a context {budget} tokens short: its sentences are too long, "
                "or all mention an answer. Give --filler ordinary prose."
            )
        return chosen

    def _endless(self, rng: random.Random) -> Iterator[str]:
        while True:
            if self.continuous:
                start = rng.randrange(len(self.paragraphs))
                order = self.paragraphs[start:] + self.paragraphs[:start]
            else:
                order = rng.sample(self.paragraphs, len(self.paragraphs))
            yield from chain.from_iterable(order)


def place(
    sentences: Sequence[str], needles: Sequence[str], depths: Sequence[float]
) -> tuple[str, list[Span]]:
    """Put each needle at the sentence boundary nearest its depth. Depths rise from 0 to 1."""
    boundaries = [0, *accumulate(len(sentence) + 1 for sentence in sentences)]
    slots = [
        min(range(len(boundaries)), key=lambda i: abs(boundaries[i] - depth * boundaries[-1]))
        for depth in depths
    ]
    pieces = list(sentences)
    spans = []
    inserted = 0
    for earlier, (slot, needle) in enumerate(zip(slots, needles, strict=True)):
        pieces.insert(slot + earlier, needle)
        start = boundaries[slot] + inserted
        spans.append((start, start + len(needle)))
        inserted += len(needle) + 1
    return " ".join(pieces), spans
