"""A row of a user's file, whatever its format, and the limits on rows."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any, TextIO

MAX_ROWS = 200_000
MAX_ROW_CHARACTERS = 10_000_000
MAX_NESTING = 32

TOO_MANY = f"this is over the limit of {MAX_ROWS:,} rows. Use a sample."
TOO_LONG = (
    f"the row is over the limit of {MAX_ROW_CHARACTERS:,} characters. "
    "Shorten it, or look for an unclosed quote."
)
TOO_DEEP = f"values are nested over the limit of {MAX_NESTING} levels. Flatten the row."

_MAX_NAME_CHARACTERS = 100


@dataclass(frozen=True)
class Row:
    # As the user would look for it: a spreadsheet's row, a line, or an item of an array.
    place: str
    fields: Mapping[str, Any] = field(default_factory=dict)
    # Why the row could not be read, with the remedy. It then has no fields.
    problem: str | None = None


class StopReading(Exception):
    """Nothing further can be read. The arguments are the place and the problem."""


class Clash:
    """Stands for a field that a row gives twice, with different values."""


def to_fields(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name, value in pairs:
        if _is_blank(fields.get(name)):
            fields[name] = value
        elif not _is_blank(value) and repr(value) != repr(fields[name]):
            fields[name] = Clash()
    return fields


def mapping_row(place: str, value: object) -> Row:
    if not isinstance(value, Mapping):
        return Row(place, problem='this is not an object. Write a row as {"field": value, ...}.')
    return Row(place, to_fields((field_name(str(name)), item) for name, item in value.items()))


def field_name(name: str) -> str:
    """One spelling for "Answer Start", "answerStart" and " answer_start:"."""
    return _snake_case(name.strip()[:_MAX_NAME_CHARACTERS])


def bounded_lines(file: TextIO) -> Iterator[str]:
    for number, line in enumerate(iter(partial(file.readline, MAX_ROW_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARACTERS and not line.endswith("\n"):
            raise StopReading(f"row {number}", TOO_LONG)
        # Joining files leaves their byte-order marks at the starts of lines.
        yield line.lstrip("\ufeff")


@lru_cache(maxsize=1024)
def _snake_case(name: str) -> str:
    return "_".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold()))


def _is_blank(value: object) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())
