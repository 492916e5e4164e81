"""The built-in probes: several needles a context, each the target of one question.

A language model wrote and labelled the facts and names in data/facts.json.
"""

import json
import random
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from importlib import resources
from itertools import chain, cycle, islice
from typing import Literal, NamedTuple

from locos._errors import InputError
from locos._probes.filler import Filler, Measure, place
from locos._probes.probe import Probe, scrambled, sides
from locos._probes.words import mentioned, mentions


@dataclass(frozen=True)
class Relation:
    """Sentence templates over {name}, {cue}, {value} and {a_value}."""

    name: str
    needle: str
    literal: str
    what: str
    what_reply: str
    who: str


@dataclass(frozen=True)
class Fact:
    """A cue, such as a landmark, and the value that it implies, such as a country."""

    relation: Relation
    cue: str
    # The value, then its aliases.
    answers: tuple[str, ...]

    @property
    def id(self) -> str:
        return f"{self.relation.name}/{self.cue}"

    def fill(self, template: str, name: str) -> str:
        value = self.answers[0]
        article = "an" if value[0].lower() in "aeiou" else "a"
        return template.format(name=name, cue=self.cue, value=value, a_value=f"{article} {value}")


def facts_json() -> str:
    return (resources.files(__package__) / "data" / "facts.json").read_text(encoding="utf-8")


@cache
def names() -> tuple[str, ...]:
    return tuple(json.loads(facts_json())["names"])


@cache
def facts() -> dict[Relation, tuple[Fact, ...]]:
    found = {}
    for name, fields in json.loads(facts_json())["relations"].items():
        rows = fields.pop("facts")
        relation = Relation(name, **fields)
        found[relation] = tuple(Fact(relation, cue, tuple(answers)) for cue, *answers in rows)
    return found


Kind = Literal["what", "who"]
Level = Literal["easy", "hard"]
Side = Literal["detection", "calibration", "evaluation"]

NEEDLES = 4
# From this length a context has room for twice the needles, and one prefill serves them all.
_ROOMY = 500
# Answers are a word or two, and come first.
REPLY_TOKENS = 10
WHO_INSTRUCTION = "Answer with the name only."


def needles_for(lengths: Sequence[int]) -> int:
    return NEEDLES * (2 if min(lengths) >= _ROOMY else 1)


class Design(NamedTuple):
    kind: Kind
    level: Level


@dataclass(frozen=True)
class Pool:
    """The facts, names and filler of one side of the split. The seed has no say in it."""

    side: Side
    facts: dict[Relation, list[Fact]]
    names: list[str]
    filler: Filler

    @classmethod
    def of(cls, side: Side, filler: Filler, holdout: float) -> "Pool":
        def part(size: int) -> slice:
            return getattr(sides(size, holdout), side)

        by_relation = {
            relation: scrambled(all_facts, lambda fact: fact.id)[part(len(all_facts))]
            for relation, all_facts in facts().items()
        }
        people = scrambled(names())[part(len(names()))]
        paragraphs = filler.paragraphs[part(len(filler.paragraphs))]
        if not paragraphs:
            raise InputError("The filler is too short to split; give --filler a longer text.")
        return cls(side, by_relation, people, Filler(paragraphs, filler.continuous))


@dataclass(frozen=True)
class Builder:
    pool: Pool
    # Of whole prompts, in tokens.
    lengths: Sequence[int]
    seed: int | str
    measure: Measure
    # Tokens that the template adds to a context and a question.
    overhead: int
    needles: int = NEEDLES

    def probes(
        self, designs: Sequence[Design], trials: int, *, literal: bool = False
    ) -> list[Probe]:
        """Contexts take the designs in turn. Asking for more keeps the earlier probes as they are.

        ``literal`` gives the twins: the same in all but needles that state their value.
        """
        if not 0 < self.needles <= len(self.pool.names):
            raise InputError(
                f"--holdout leaves too few facts and names for {self.pool.side}. Change it, or "
                "lower --needles."
            )
        if min(self.lengths) < (needed := self._most_without_filler(designs)):
            raise InputError(
                f"A length of {min(self.lengths)} tokens is too short: the template, "
                f"{self.needles} needles and the question can take {needed}. "
                f"Use --lengths {needed} or more."
            )
        streams = [self._contexts(design, literal) for design in designs]
        contexts = (next(stream) for stream in cycle(streams))
        return list(islice(chain.from_iterable(contexts), trials))

    def _most_without_filler(self, designs: Sequence[Design]) -> int:
        name = max(names(), key=lambda name: self.measure(f" {name}"))
        every = list(chain.from_iterable(facts().values()))
        sizes = [self.measure(" " + fact.fill(fact.relation.needle, name)) for fact in every]
        asked = (_asking(design, name, fact) for design in designs for fact in every)
        question = max(self.measure(f" {text} {reply}") for text, reply in asked)
        return self.overhead + sum(sorted(sizes)[-self.needles :]) + question

    def _contexts(self, design: Design, literal: bool) -> Iterator[list[Probe]]:
        label = f"{self.pool.side}-{design.kind}-{design.level}"
        rng = random.Random(f"{self.seed}-{label}")
        streams = self._names(rng), self._facts(design.level, rng), _rounds(self.lengths, rng)
        for number, (people, chosen, length) in enumerate(zip(*streams, strict=True)):
            cast = list(zip(people, chosen, strict=True))
            yield self._context(f"{label}-{number}", design, cast, length, literal)

    def _names(self, rng: random.Random) -> Iterator[list[str]]:
        """A Latin square: each name takes each place once."""
        while True:
            order = rng.sample(self.pool.names, len(self.pool.names))
            for start in range(0, len(order) - self.needles + 1, self.needles):
                people = order[start : start + self.needles]
                yield from (people[shift:] + people[:shift] for shift in range(self.needles))

    def _facts(self, level: Level, rng: random.Random) -> Iterator[list[Fact]]:
        """In a round each relation takes each place once; its facts come up in turn."""
        decks = {r: deque(rng.sample(own, len(own))) for r, own in self.pool.facts.items()}
        steps = range(self.needles) if level == "easy" else [0] * self.needles
        while True:
            order = rng.sample(list(decks), len(decks))
            hands = [
                _deal([decks[order[(first + step) % len(order)]] for step in steps])
                for first in range(len(order))
            ]
            if not any(hands):
                raise InputError(
                    f"--holdout leaves too few facts for {level} {self.pool.side}. Change it, or "
                    "lower --needles."
                )
            yield from filter(None, hands)

    def _context(
        self, label: str, design: Design, cast: list[tuple[str, Fact]], length: int, literal: bool
    ) -> list[Probe]:
        questions = [_question(design, name, fact, cast) for name, fact in cast]
        needles = [fact.fill(fact.relation.needle, name) for name, fact in cast]
        twins = [fact.fill(fact.relation.literal, name) for name, fact in cast]
        fixed = self.overhead + max(self.measure(" " + " ".join(n)) for n in (needles, twins))
        fixed += max(self.measure(f" {asked.text} {asked.reply}") for asked in questions)
        avoid = [word for name, fact in cast for word in (name, *fact.answers)]
        rng = random.Random(f"{self.seed}-{label}")
        sentences = self.pool.filler.sentences(length - fixed, self.measure, avoid, rng)
        depths = [(slot + rng.random()) / self.needles for slot in range(self.needles)]
        text, spans = place(sentences, twins if literal else needles, depths)
        return [
            Probe(
                id=f"{label}-{slot}",
                text=text,
                question=asked.text,
                answers=asked.answers,
                evidence=(spans[slot],),
                group=fact.id,
                kind=design.kind,
                reply=asked.reply,
                rivals=asked.rivals,
                chance=asked.chance,
            )
            for slot, ((_, fact), asked) in enumerate(zip(cast, questions, strict=True))
        ]


class _Question(NamedTuple):
    text: str
    reply: str
    answers: tuple[str, ...]
    rivals: tuple[str, ...]
    chance: float


def _asking(design: Design, name: str, fact: Fact) -> tuple[str, str]:
    """The question, and the first words of the reply."""
    if design.kind == "who":
        return f"{fact.fill(fact.relation.who, name)} {WHO_INSTRUCTION}", ""
    return fact.fill(fact.relation.what, name), fact.fill(fact.relation.what_reply, name)


def _question(design: Design, name: str, fact: Fact, cast: list[tuple[str, Fact]]) -> _Question:
    text, reply = _asking(design, name, fact)
    if design.kind == "who":
        others = tuple(other for other, _ in cast if other != name)
        return _Question(text, reply, (name,), others, 1 / len(cast))
    values = Counter(other.answers[0] for other in facts()[fact.relation])
    innocent = set(mentioned(" ".join([fact.cue, *fact.answers]), values))
    rivals = tuple(value for value in values if value not in innocent)
    # The best blind guess is the commonest value; at the hard level, any one needle's.
    chance = 1 / len(cast) if design.level == "hard" else max(values.values()) / values.total()
    return _Question(text, reply, fact.answers, rivals, chance)


def _rounds(lengths: Sequence[int], rng: random.Random) -> Iterator[int]:
    while True:
        yield from rng.sample(lengths, len(lengths))


def _deal(decks: list[deque[Fact]]) -> list[Fact]:
    """From each deck the first fact that clashes with none before it; nothing if there is none."""
    hand: list[Fact] = []
    for deck in decks:
        fact = next((f for f in deck if not any(_clash(f, held) for held in hand)), None)
        if fact is None:
            return []
        deck.remove(fact)
        deck.append(fact)
        hand.append(fact)
    return hand


def _clash(a: Fact, b: Fact) -> bool:
    return any(
        mentions(" ".join([one.cue, *one.answers]), other.answers)
        for one, other in ((a, b), (b, a))
    )
