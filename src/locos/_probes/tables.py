"""The rows of a JSON Lines, JSON, CSV or TSV file. The content tells the format, not the name."""

import csv
import re
from collections.abc import Callable, Collection, Iterator
from functools import partial
from itertools import chain, count, islice
from pathlib import Path
from typing import TextIO

from locos._errors import InputError
from locos._probes.json_rows import COMMENTS, json_lines, json_values
from locos._probes.rows import (
    MAX_ROW_CHARACTERS,
    MAX_ROWS,
    TOO_LONG,
    TOO_MANY,
    Row,
    StopReading,
    bounded_lines,
    field_name,
    to_fields,
)
from locos._probes.text import open_text

MAX_TITLE_LINES = 50

_DELIMITERS = ",\t;|"
_PEEK = 2**14
_ARRAY = re.compile(r"""\[\s*(?:[\[\]{"]|\d+\s*,|$)""")

_Reader = Callable[[TextIO], Iterator[Row]]


def read_rows(path: Path, columns: Collection[str]) -> list[Row]:
    """Every row that is not blank, with its fields named as field_name spells them.

    The header of a CSV or TSV file is the line near the top that names most of the columns.
    """
    usual_limit = csv.field_size_limit(MAX_ROW_CHARACTERS + 1)
    try:
        with open_text(path) as file:
            # A first pass keeps nothing, so a file past a limit is refused in little memory.
            reader = min(_readers(_top(file), columns), key=partial(_count_problems, file))
            file.seek(0)
            return list(reader(file))
    except StopReading as stop:
        place, problem = stop.args
        raise InputError(f"{path}, {place}: {problem}") from None
    finally:
        csv.field_size_limit(usual_limit)


def _top(file: TextIO) -> list[str]:
    """The beginnings of the first lines."""
    top: list[str] = []
    while len(top) <= MAX_TITLE_LINES and (line := file.readline(MAX_ROW_CHARACTERS + 1)):
        top.append(line[:_PEEK].lstrip("\ufeff"))
        if not line.endswith("\n"):
            break
    return top


def _readers(top: list[str], columns: Collection[str]) -> list[_Reader]:
    """The ways in which the file may be meant, the usual one first."""
    content = [text for line in top if (text := line.strip()) and not text.startswith(COMMENTS)]
    first, second = [*content, "", ""][:2]
    if first.startswith("{"):
        # The first line of an indented object has neither the object's end nor a sibling below.
        sibling = second.startswith("{") and not first.endswith("[")
        return [json_lines if sibling or (second and first.endswith("}")) else json_values]
    if _ARRAY.match(first + second):
        return [json_values]

    def named(header: tuple[int, str]) -> int:
        line, delimiter = header
        return len({field_name(cell) for cell in top[line].split(delimiter)}.intersection(columns))

    headers = [(line, delimiter) for line in range(len(top)) for delimiter in _DELIMITERS]
    if header := max(filter(named, headers), key=named, default=None):
        title_lines, delimiter = header
        reader = partial(_delimited, title_lines=title_lines, delimiter=delimiter)
        # Tab-separated files are often written with no quoting at all.
        return [reader, partial(reader, quoted=False)] if delimiter == "\t" else [reader]
    if not content or any(line.startswith('{"') for line in content):
        return [json_lines]
    raise StopReading(
        "row 1",
        f"neither {first[:60]!r} nor any of the {MAX_TITLE_LINES} lines below it is a header. "
        "Add a row that names the columns.",
    )


def _count_problems(file: TextIO, reader: _Reader) -> int:
    file.seek(0)
    problems = 0
    for number, row in enumerate(reader(file), 1):
        if number > MAX_ROWS:
            raise StopReading(row.place, TOO_MANY)
        problems += row.problem is not None
    return problems


def _delimited(
    file: TextIO, title_lines: int, delimiter: str, quoted: bool = True
) -> Iterator[Row]:
    place, length = f"row {title_lines + 1}", 0

    def lines() -> Iterator[str]:
        nonlocal length
        for line in islice(bounded_lines(file), title_lines, None):
            length += len(line)  # A quoted cell can run over any number of lines.
            if length > MAX_ROW_CHARACTERS + 1:
                raise StopReading(place, TOO_LONG)
            yield line

    source = lines()
    first = next(source)
    parse = partial(
        csv.reader,
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        # A leading space is part of a prompt, unless the header shows that it is only layout.
        skipinitialspace=f"{delimiter} " in first,
    )
    header = [field_name(name) for name in next(parse(chain([first], source)))]
    records = parse(source, strict=True)
    for number in count(title_lines + 2):
        place, length = f"row {number}", 0
        try:
            cells = next(records)
        except StopIteration:
            return
        except csv.Error:
            yield Row(place, problem='a quote is out of place. In a quoted cell, write " as "".')
            continue
        if any(map(str.strip, cells[len(header) :])):
            yield Row(
                place,
                problem=f"there are {len(cells)} cells under {len(header)} headers. "
                f"Put quotes around a cell that holds {delimiter!r}.",
            )
        elif _holds_data(cells, header):
            yield Row(place, to_fields(zip(header, cells, strict=False)))


def _holds_data(cells: list[str], header: list[str]) -> bool:
    blank = not any(map(str.strip, cells))
    comment = len(cells) == 1 < len(header) and cells[0].startswith(COMMENTS)
    repeat = all(field_name(cell) == name for name, cell in zip(header, cells, strict=False))
    return not (blank or comment or repeat)
