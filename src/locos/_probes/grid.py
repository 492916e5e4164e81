"""One needle in a haystack, at each point of a grid of needles, names, lengths and depths."""

import math
import random
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle

from locos._errors import InputError
from locos._probes.haystack import Measure
from locos._probes.probe import Framing, Probe, Span
from locos._probes.words import find, mentions

# Stands for the name in a needle, its question and its answer.
NAME = "{CHAR}"

# In tokens. A longer sentence is passed over, so a haystack ends less than this short of its room.
LONGEST_SENTENCE = 80
# Texts can take more tokens joined than apart, and a system turn has marks of its own.
_JOINTS = 4
_SYSTEM_TURN = 12


@dataclass(frozen=True)
class Needle:
    id: str
    # Needles that state the same thing share this.
    fact: str
    kind: str
    text: str
    question: str
    answer: str
    framing: Framing
    # Empty where the needle takes no name.
    names: tuple[str, ...] = ()

    def named(self, name: str) -> tuple[str, str, str]:
        """The text, the question and the answer."""
        text, question, answer = (
            part.replace(NAME, name) for part in (self.text, self.question, self.answer)
        )
        return text, question, answer

    def size(self, measure: Measure) -> int:
        """The most tokens that it takes with its question and framing."""
        framing = self.framing
        system = measure(framing.system) + _SYSTEM_TURN if framing.system else 0
        own = (
            _either_way(text, measure) + measure(framing.after.replace("{question}", question, 1))
            for text, question, _ in map(self.named, self.names or [""])
        )
        return system + measure(framing.before) + max(own) + _JOINTS


@dataclass(frozen=True)
class Haystack:
    """Sentences that every context takes from the first on, so that prompts share their starts."""

    sentences: list[str]
    # Tokens before each sentence, and after the last.
    bounds: list[int]

    @classmethod
    def of(
        cls, sentences: Sequence[str], tokens: int, measure: Measure, avoid: Sequence[str]
    ) -> "Haystack":
        """At least ``tokens`` long. A short filler repeats."""
        usable = (
            sentence
            for sentence in sentences
            if 0 < measure(f" {sentence}") <= LONGEST_SENTENCE and not mentions(sentence, avoid)
        )
        chosen: list[str] = []
        bounds = [0]
        for sentence in cycle(usable):
            size = measure(f" {sentence}") if chosen else _either_way(sentence, measure)
            chosen.append(sentence)
            bounds.append(bounds[-1] + size)
            if bounds[-1] >= tokens:
                return cls(chosen, bounds)
        raise InputError(
            f"Each sentence of the filler is over {LONGEST_SENTENCE} tokens or mentions an answer. "
            "Give --filler ordinary prose."
        )

    def around(self, tokens: int, depth: float) -> tuple[str, str]:
        """At most ``tokens``, cut at the last sentence end before ``depth``."""
        count = bisect_right(self.bounds, tokens) - 1
        cut = bisect_right(self.bounds, depth * self.bounds[count]) - 1
        before, after = self.sentences[:cut], self.sentences[cut:count]
        return " ".join([*before, ""]), " ".join(["", *after])


def evenly_spaced(depths: int) -> list[float]:
    """From 0 to 1. A lone depth is the middle."""
    return [step / (depths - 1) for step in range(depths)] if depths > 1 else [0.5]


def balanced_order(sizes: Sequence[int], rng: random.Random) -> list[tuple[int, ...]]:
    """Each point of a grid once. In any prefix, the counts along an axis differ by 2 at most."""
    order: list[tuple[int, ...]] = [()]
    for size in sizes:
        count = len(order)
        # A diagonal, moved on by one whenever it would repeat, visits each pair once.
        period = math.lcm(count, size)
        # Shuffling its whole turns keeps the balance, and stops two axes from moving in step.
        turns = [rng.sample(range(size), size) for _ in range(count // size)] + [[*range(size)]]
        order = [
            (*order[at % count], turns[at % count // size][(at + at // period) % size])
            for at in range(count * size)
        ]
    labels = [rng.sample(range(size), size) for size in sizes]
    return [tuple(axis[at] for axis, at in zip(labels, point, strict=True)) for point in order]


def hide(needle: Needle, name: str, around: tuple[str, str], label: str) -> Probe:
    text, question, answer = needle.named(name)
    before, after = around
    start = len(before)
    phrase: tuple[Span, ...] = ()
    if not needle.names:
        first, last = next(find(text, answer))
        phrase = ((start + first, start + last),)
    return Probe(
        id=label,
        text=before + text + after,
        question=question,
        answers=(answer,),
        evidence=((start, start + len(text)),),
        group=needle.fact,
        kind=needle.kind,
        framing=needle.framing,
        phrase=phrase,
    )


def _either_way(text: str, measure: Measure) -> int:
    """A context's first sentence has no space before it."""
    return max(measure(text), measure(f" {text}"))
