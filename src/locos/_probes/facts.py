"""The built-in facts and names. A language model wrote and labelled them."""

import json
from dataclasses import dataclass
from functools import cache
from importlib import resources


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


def source() -> str:
    return (resources.files(__package__) / "data" / "facts.json").read_text(encoding="utf-8")


@cache
def names() -> tuple[str, ...]:
    return tuple(json.loads(source())["names"])


@cache
def facts() -> dict[Relation, tuple[Fact, ...]]:
    found = {}
    for name, fields in json.loads(source())["relations"].items():
        rows = fields.pop("facts")
        relation = Relation(name, **fields)
        found[relation] = tuple(Fact(relation, cue, tuple(answers)) for cue, *answers in rows)
    return found
