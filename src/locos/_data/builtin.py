"""The built-in probes: several needles a context, each the target of one question.

A language model wrote and labelled the facts and names in data/facts.json.
"""

import json
import random
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from importlib import resources
from itertools import chain, cycle, islice
from typing import Literal, NamedTuple

from locos._data.haystack import Filler, Measure, place, read_filler
from locos._errors import InputError
from locos._text.probe import Probe, Side, scrambled, split
from locos._text.words import mentioned, mentions

Kind = Literal["what", "who"]
Level = Literal["easy", "hard"]

NEEDLES = 4
# From this length a context has room for twice the needles, and one prefill serves them all.
_ROOMY = 500
# Answers are a word or two, and come first.
REPLY_TOKENS = 10
WHO_INSTRUCTION = "Answer with the name only."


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


# The name and the fact of each needle in a context.
_Cast = list[tuple[str, Fact]]


def facts_json() -> str:
    return (resources.files(__package__) / "built_in" / "facts.json").read_text(encoding="utf-8")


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


def needles_for(lengths: Sequence[int]) -> int:
    return NEEDLES * (2 if min(lengths) >= _ROOMY else 1)


class Design(NamedTuple):
    """What is asked, and whether a context's needles share one relation (hard) or not (easy)."""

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
        by_relation = {
            relation: split(scrambled(all_facts, lambda fact: fact.id), holdout)[side]
            for relation, all_facts in facts().items()
        }
        people = split(scrambled(names()), holdout)[side]
        return cls(side, by_relation, people, filler.part(side, holdout))


def builtin_probes(
    pool: Pool,
    designs: Sequence[Design],
    trials: int,
    *,
    needles: int,
    lengths: Sequence[int],
    seed: int | str,
    measure: Measure,
    overhead: int,
    literal: bool = False,
) -> list[Probe]:
    """Contexts take the designs in turn. Asking for more keeps the earlier probes as they are.

    ``lengths`` are of whole prompts, of which the chat template takes ``overhead`` tokens.
    ``literal`` gives the twins: the same in all but needles that state their value.
    """
    if not 0 < needles <= len(pool.names):
        raise InputError(
            f"--holdout leaves too few facts and names for {pool.side}. Change it, or "
            "lower --needles."
        )
    if min(lengths) < (needed := overhead + _most_without_filler(designs, needles, measure)):
        raise InputError(
            f"A length of {min(lengths)} tokens is too short: the template, {needles} needles and "
            f"the question can take {needed}. Use --lengths {needed} or more."
        )

    def contexts(design: Design) -> Iterator[list[Probe]]:
        label = f"{pool.side}-{design.kind}-{design.level}"
        rng = random.Random(f"{seed}-{label}")
        draws = zip(
            _names_in_turn(pool.names, needles, rng),
            _facts_in_turn(pool, design.level, needles, rng),
            _rounds(lengths, rng),
            strict=True,
        )
        for number, (people, chosen, length) in enumerate(draws):
            cast = list(zip(people, chosen, strict=True))
            yield context(f"{label}-{number}", design, cast, length)

    def context(label: str, design: Design, cast: _Cast, length: int) -> list[Probe]:
        questions = [_question(design, name, fact, cast) for name, fact in cast]
        implied = [fact.fill(fact.relation.needle, name) for name, fact in cast]
        stated = [fact.fill(fact.relation.literal, name) for name, fact in cast]
        # Room is left for the longer of the two wordings, so that twins get the same filler.
        fixed = overhead + max(measure(" " + " ".join(texts)) for texts in (implied, stated))
        fixed += max(measure(f" {asked.question} {asked.reply}") for asked in questions)
        avoid = [word for name, fact in cast for word in (name, *fact.answers)]
        rng = random.Random(f"{seed}-{label}")
        sentences = pool.filler.sentences(length - fixed, measure, avoid, rng)
        depths = [(slot + rng.random()) / needles for slot in range(needles)]
        text, spans = place(sentences, stated if literal else implied, depths)
        return [
            replace(asked, id=f"{label}-{slot}", text=text, evidence=(spans[slot],))
            for slot, asked in enumerate(questions)
        ]

    in_turn = map(next, cycle([contexts(design) for design in designs]))
    return list(islice(chain.from_iterable(in_turn), trials))


def _most_without_filler(designs: Sequence[Design], needles: int, measure: Measure) -> int:
    """The tokens of the longest needles and the longest question."""
    name = max(names(), key=lambda name: measure(f" {name}"))
    every = list(chain.from_iterable(facts().values()))
    sizes = [measure(" " + fact.fill(fact.relation.needle, name)) for fact in every]
    asked = (_wording(design, name, fact) for design in designs for fact in every)
    question = max(measure(f" {text} {reply}") for text, reply in asked)
    return sum(sorted(sizes)[-needles:]) + question


def _wording(design: Design, name: str, fact: Fact) -> tuple[str, str]:
    """The question, and the first words of the reply."""
    if design.kind == "who":
        return f"{fact.fill(fact.relation.who, name)} {WHO_INSTRUCTION}", ""
    return fact.fill(fact.relation.what, name), fact.fill(fact.relation.what_reply, name)


def _question(design: Design, name: str, fact: Fact, cast: _Cast) -> Probe:
    """The probe of one needle, as yet without an id or a context."""
    question, reply = _wording(design, name, fact)
    asked = Probe("", "", question, fact.answers, (), fact.id, design.kind, reply)
    if design.kind == "who":
        others = tuple(other for other, _ in cast if other != name)
        return replace(asked, answers=(name,), rivals=others, chance=1 / len(cast))
    values = Counter(other.answers[0] for other in facts()[fact.relation])
    innocent = set(mentioned(" ".join([fact.cue, *fact.answers]), values))
    rivals = tuple(value for value in values if value not in innocent)
    # The best blind guess is the commonest value; at the hard level, any one needle's.
    chance = 1 / len(cast) if design.level == "hard" else max(values.values()) / values.total()
    return replace(asked, rivals=rivals, chance=chance)


def _names_in_turn(names: list[str], needles: int, rng: random.Random) -> Iterator[list[str]]:
    """A Latin square: each name takes each place in a context once."""
    while True:
        order = rng.sample(names, len(names))
        for start in range(0, len(order) - needles + 1, needles):
            people = order[start : start + needles]
            yield from (people[shift:] + people[:shift] for shift in range(needles))


def _facts_in_turn(
    pool: Pool, level: Level, needles: int, rng: random.Random
) -> Iterator[list[Fact]]:
    """In a round each relation takes each place once; its facts come up in turn."""
    decks = {r: deque(rng.sample(own, len(own))) for r, own in pool.facts.items()}
    steps = range(needles) if level == "easy" else [0] * needles
    while True:
        order = rng.sample(list(decks), len(decks))
        hands = [
            _deal([decks[order[(first + step) % len(order)]] for step in steps])
            for first in range(len(order))
        ]
        if not any(hands):
            raise InputError(
                f"--holdout leaves too few facts for {level} {pool.side}. Change it, or "
                "lower --needles."
            )
        yield from filter(None, hands)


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


_GIVEN_WORDS, _SCORED_WORDS = 8, 48


def prose_probes(count: int) -> list[Probe]:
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
