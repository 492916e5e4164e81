"""Rows from JSON, read a piece at a time."""

import json
import re
from collections.abc import Iterator
from typing import TextIO

from locos._probes.rows import (
    MAX_NESTING,
    MAX_ROW_CHARACTERS,
    TOO_DEEP,
    TOO_LONG,
    Row,
    StopReading,
    bounded_lines,
    mapping_row,
    to_fields,
)

COMMENTS = ("#", "//", "```")

_BETWEEN_VALUES = re.compile(rf"(?:[\s,\ufeff]+|(?:{'|'.join(COMMENTS)}).*)*+")
# Not strict: a tab or a line break typed into a string means itself.
_DECODER = json.JSONDecoder(strict=False, object_pairs_hook=to_fields)


def json_lines(file: TextIO) -> Iterator[Row]:
    """An object a line. A broken line does not hide the ones after it."""
    for number, line in enumerate(bounded_lines(file), 1):
        place, line = f"row {number}", line.rstrip()
        start = _skip(line, 0)
        while start < len(line):
            try:
                value, end = _decode(line, start, place)
            except ValueError as error:
                yield _invalid(place, error, f"column {getattr(error, 'colno', 1)}")
                break
            yield mapping_row(place, value)
            start = _skip(line, end)


def json_values(file: TextIO) -> Iterator[Row]:
    """The objects of an array, or objects one after another, however they are indented."""
    text, start, line, count, in_array = "", 0, 1, 0, False
    while True:
        # The longest row allowed always fits into what lies ahead.
        if len(text) - start <= MAX_ROW_CHARACTERS and (more := file.read(MAX_ROW_CHARACTERS + 1)):
            text, start = text[start:] + more, 0
        place = f"row {count + 1} (line {line})"
        if start == len(text):
            break
        end = _skip(text, start)
        if end == start and text[start] == ("]" if in_array else "["):
            in_array, end = not in_array, start + 1
        elif end == start:
            try:
                value, end = _decode(text, start, place)
            except ValueError as error:
                end = len(text) if "Unterminated" in str(error) else getattr(error, "pos", start)
                if end - start <= MAX_ROW_CHARACTERS:
                    line += text.count("\n", start, end)
                    yield _invalid(place, error, f"line {line}")
                    return
            if end - start > MAX_ROW_CHARACTERS:
                raise StopReading(place, TOO_LONG)
            count += 1
            yield mapping_row(place, value)
        line += text.count("\n", start, end)
        start = end
    if in_array:
        yield Row(place, problem="the array has no closing ]. Check that the file is complete.")


def _skip(text: str, start: int) -> int:
    match = _BETWEEN_VALUES.match(text, start)
    return match.end() if match else start


def _decode(text: str, start: int, place: str) -> tuple[object, int]:
    try:
        value, end = _DECODER.raw_decode(text, start)
    except RecursionError:
        raise StopReading(place, TOO_DEEP) from None
    level = [value]
    for _ in range(MAX_NESTING):
        level = [
            child
            for parent in level
            if isinstance(parent, dict | list)
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(child, dict | list)
        ]
        if not level:
            return value, end
    raise StopReading(place, TOO_DEEP)


def _invalid(place: str, error: ValueError, where: str) -> Row:
    cause = getattr(error, "msg", "A number is too long").removesuffix(" at")
    return Row(place, problem=f"invalid JSON. {cause} at {where}. Check its quotes and commas.")
