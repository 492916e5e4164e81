"""A row of a user's file, whatever its format."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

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

    @cached_property
    def named(self) -> dict[str, Any]:
        return to_fields((field_name(name), native(value)) for name, value in self.fields.items())


def to_fields(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name, value in pairs:
        if plain(fields.get(name)) is None:
            fields[name] = value
        elif plain(value) is not None and repr(value) != repr(fields[name]):
            fields[name] = CLASH
    return fields


def native(value: Any) -> Any:
    """Python's own types for NumPy's, and None for a missing value."""
    if value is None or type(value) is str:
        return value
    if isinstance(value, np.ndarray) and value.ndim:
        return [*map(native, value)]
    if isinstance(value, np.floating):
        value = float(str(value))  # As a float32, 19.99 would widen to 19.989999771118164.
    elif isinstance(value, np.datetime64 | np.timedelta64):
        value = value.astype(f"{value.dtype.char}8[us]")  # Nanoseconds would become a number.
    value = value.tolist() if hasattr(value, "tolist") else value
    is_nan = isinstance(value, float | Decimal) and value != value
    return None if is_nan or type(value).__name__ in ("NAType", "NaTType") else value


def plain(value: Any) -> Any:
    """As ``native``, with None for every kind of blank."""
    if isinstance(value := native(value), str | list | tuple):
        return value if (value.strip() if isinstance(value, str) else value) else None
    return value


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
    row = Row(place, value)
    named = row.named
    holders = [name for name in _CONTAINERS if isinstance(named.get(name), list)]
    if len(holders) != 1 or named.keys() & set(columns) - {"context", "id"}:
        yield row
        return
    shared = {"context": named["context"]} if "context" in named else {}
    for number, item in enumerate(named[holders[0]], 1):
        inner = {**shared, **item} if isinstance(item, Mapping) else item
        yield from rows_in(inner, f"{place} > {holders[0]} {number}", columns)


def records(table: Any, columns: Collection[str]) -> Iterable[Any]:
    """The rows of a whole table as pandas lays it out in an object. Any other value is one row."""
    match table:
        case {"columns": [*names], "data": [*rows]} if all(isinstance(row, list) for row in rows):
            return (to_fields(zip(map(str, names), row, strict=True)) for row in rows)
        case {} if table and all(isinstance(part, Mapping) and part for part in table.values()):
            if not any(field_name(name) in columns for name in table):
                return table.values()
            labels = dict.fromkeys(label for column in table.values() for label in column)
            return ({name: column.get(at) for name, column in table.items()} for at in labels)
    return [table]
