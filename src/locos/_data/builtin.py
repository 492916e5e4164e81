"""The built-in probes: each context has several needles, and one question about each.

A language model wrote and labelled the facts and names in built_in/facts.json.
"""

import json
import random
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from importlib import resources
from itertools import accumulate, chain, cycle, islice
from typing import Literal, NamedTuple, cast

from locos._data.haystack import Filler, Measure, read_filler
from locos._errors import InputError
from locos._text.probe import Probe, Side, Span, scrambled, split
from locos._text.words import mentioned, mentions

Kind = Literal["what", "who"]
Level = Literal["easy", "hard"]

NEEDLES = 4
# A context of this many tokens gets twice the needles, since one prefill serves them all.
_LONG_CONTEXT = 500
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
_Needles = list[tuple[str, Fact]]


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
    return NEEDLES * (2 if min(lengths) >= _LONG_CONTEXT else 1)


class Design(NamedTuple):
    """The kind of question, and whether a context's needles share a relation (hard) or not."""

    kind: Kind
    level: Level


@dataclass(frozen=True)
class Pool:
    """The facts, names and filler of one side of the split, which ignores the seed."""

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
    ``literal`` gives the same probes, but with needles that state their value outright.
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
            _lengths_in_turn(lengths, rng),
            strict=True,
        )
        for number, (people, chosen, length) in enumerate(draws):
            contents = list(zip(people, chosen, strict=True))
            yield context(f"{label}-{number}", design, contents, length)

    def context(label: str, design: Design, contents: _Needles, length: int) -> list[Probe]:
        questions = [_question(design, name, fact, contents) for name, fact in contents]
        implied = [fact.fill(fact.relation.needle, name) for name, fact in contents]
        stated = [fact.fill(fact.relation.literal, name) for name, fact in contents]
        # Leave space for the longer wording, so that the literal probes get the same filler.
        fixed = overhead + max(measure(" " + " ".join(texts)) for texts in (implied, stated))
        fixed += max(measure(f" {asked.question} {asked.reply}") for asked in questions)
        avoid = [word for name, fact in contents for word in (name, *fact.answers)]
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


def _question(design: Design, name: str, fact: Fact, contents: _Needles) -> Probe:
    """The probe for one needle. The caller adds its id, context and evidence."""
    question, reply = _wording(design, name, fact)
    asked = Probe("", "", question, fact.answers, (), group=fact.id, kind=design.kind, reply=reply)
    if design.kind == "who":
        others = tuple(other for other, _ in contents if other != name)
        return replace(asked, answers=(name,), rivals=others, chance=1 / len(contents))
    values = Counter(other.answers[0] for other in facts()[fact.relation])
    # A value that the cue or the answer mentions may well appear in a right reply.
    allowed = set(mentioned(" ".join([fact.cue, *fact.answers]), values))
    rivals = tuple(value for value in values if value not in allowed)
    # The best blind guess is the commonest value; at the hard level, any one needle's.
    chance = 1 / len(contents) if design.level == "hard" else max(values.values()) / values.total()
    return replace(asked, rivals=rivals, chance=chance)


def unanswerable(probe: Probe) -> Probe:
    """Ask who has a value that no needle implies, or something else about the needle's person."""
    relations = list(facts())
    own = next(f for f in chain.from_iterable(facts().values()) if f.id == probe.group)
    if probe.kind == "who":
        stated = [fact for fact in facts()[own.relation] if fact.cue in probe.text]
        shuffled = scrambled(facts()[own.relation], lambda fact: fact.id, probe.id)
        others = (f for f in shuffled if not _clash(f, own))
        fact = min(others, key=lambda other: any(other.answers == f.answers for f in stated))
        name = ""
    else:
        fact = facts()[relations[relations.index(own.relation) - 1]][0]
        name = next(iter(mentioned(probe.question or "", names())))
    question, reply = _wording(Design(cast(Kind, probe.kind), "easy"), name, fact)
    return replace(probe, question=question, reply=reply, chance=None)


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
    """Each context's facts. In a round, each relation takes each place in a context once."""
    queues = {r: deque(rng.sample(own, len(own))) for r, own in pool.facts.items()}
    steps = range(needles) if level == "easy" else [0] * needles
    while True:
        order = rng.sample(list(queues), len(queues))
        draws = [
            _draw_facts([queues[order[(first + step) % len(order)]] for step in steps])
            for first in range(len(order))
        ]
        if not any(draws):
            raise InputError(
                f"--holdout leaves too few facts for {level} {pool.side}. Change it, or "
                "lower --needles."
            )
        yield from filter(None, draws)


def _lengths_in_turn(lengths: Sequence[int], rng: random.Random) -> Iterator[int]:
    while True:
        yield from rng.sample(lengths, len(lengths))


def _draw_facts(queues: list[deque[Fact]]) -> list[Fact]:
    """From each queue, the first fact that clashes with none chosen so far. Empty on failure."""
    chosen: list[Fact] = []
    for queue in queues:
        fact = next((f for f in queue if not any(_clash(f, other) for other in chosen)), None)
        if fact is None:
            return []
        queue.remove(fact)
        queue.append(fact)
        chosen.append(fact)
    return chosen


def _clash(a: Fact, b: Fact) -> bool:
    """Whether either fact mentions the other's answer."""
    return any(
        mentions(" ".join([one.cue, *one.answers]), other.answers)
        for one, other in ((a, b), (b, a))
    )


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


# --- Ordinary text, to measure what an ablation does to language modelling ---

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
