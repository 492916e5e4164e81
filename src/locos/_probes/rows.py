"""A row of a user's file, whatever its format."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

# Stands for a field that a row gives twice, with different values.
CLASH = object()
# Fields that hold rows: {"data": [...]} and the levels of SQuAD's own file.
_CONTAINERS = ("probes", "rows", "items", "examples", "data", "paragraphs", "qas")


@dataclass(frozen=True)
class Row:
    # As the user would look for it: a spreadsheet's row, a line, or an item of an array.
    place: str
    fields: Mapping[str, Any] = field(default_factory=dict)
    # Why the row could not be read, with the remedy. It then has no fields.
    problem: str | None = None
    # A spreadsheet's cell has no way to hold a list but as text.
    has_cells: bool = False

    @property
    def named(self) -> dict[str, Any]:
        return to_fields((field_name(name), value) for name, value in self.fields.items())


def to_fields(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name, value in pairs:
        if plain(fields.get(name)) is None:
            fields[name] = value
        elif plain(value) is not None and repr(value) != repr(fields[name]):
            fields[name] = CLASH
    return fields


def plain(value: Any) -> Any:
    """Python's own types for NumPy's, and None for every kind of blank."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, str | list | tuple):
        return value if (value.strip() if isinstance(value, str) else value) else None
    return None if isinstance(value, float) and value != value else value


@lru_cache(maxsize=1024)
def field_name(name: object) -> str:
    """One spelling for "Answer Start", "answerStart" and " answer_start:"."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", str(name).strip()[:100])
    return "_".join(re.findall(r"[^\W_]+", spaced.casefold()))


def rows_in(value: object, place: str, columns: Collection[str]) -> Iterator[Row]:
    """An object as a row, or else the rows that it wraps, which inherit its context."""
    if not isinstance(value, Mapping):
        yield Row(place, problem='this is not an object. Write a row as {"field": value, ...}.')
        return
    named = Row(place, value).named
    holders = [name for name in _CONTAINERS if isinstance(named.get(name), list)]
    if len(holders) != 1 or named.keys() & set(columns) - {"context", "id"}:
        yield Row(place, value)
        return
    shared = {"context": named["context"]} if "context" in named else {}
    for number, item in enumerate(named[holders[0]], 1):
        inner = {**shared, **item} if isinstance(item, Mapping) else item
        yield from rows_in(inner, f"{place} > {holders[0]} {number}", columns)
