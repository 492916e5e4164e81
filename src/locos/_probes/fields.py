"""What one row of a probe file says, under whichever names and in whichever types."""

import ast
import json
import math
import re
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from locos._errors import InputError
from locos._probes.rows import Clash

# The documented name first. It wins over its synonyms, which are then extra columns.
NAMES = {
    "context": ("context", "haystack", "passage", "document", "paragraph", "text"),
    "question": ("question", "query"),
    "prompt": ("prompt",),
    "input": ("input",),
    "answer": ("answer", "answers", "target", "targets", "gold", "answer_text", "answers_text"),
    "aliases": ("aliases", "answer_aliases"),
    "answer_start": ("answer_start", "answers_answer_start"),
    "evidence": ("evidence", "needle", "needles"),
    "distractors": ("distractors", "distractor"),
    "id": ("id",),
    "group": ("group",),
}
COLUMNS = frozenset(name for names in NAMES.values() for name in names)

_MAX_LITERAL_CHARACTERS = 100_000
_STRUCTURED = re.compile(r"""[\[({]\s*["'\[({]""")
_SURROGATE = re.compile("[\ud800-\udfff]")
_SPREADSHEET_ERROR = re.compile(r"#(?:N/A|NAME\?|REF!|VALUE!|DIV/0!|NUM!|ERROR!)")


def quote(value: object) -> str:
    """A user's value, short and with no control characters, for a message."""
    shown = repr(value)
    return shown if len(shown) <= 60 else f"{shown[:45]}...{shown[-12:]}"


def pick(row: Mapping[str, Any], field: str) -> Any:
    """The field's value under any of its names, or None if it is blank."""
    given = {name: value for name in NAMES[field] if (value := _plain(row.get(name))) is not None}
    if field in given:
        given = {field: given[field]}
    for name, value in given.items():
        if isinstance(value, Clash):
            raise InputError(f"`{name}` is given twice, with different values. Keep one.")
    if len({repr(value) for value in given.values()}) > 1:
        names = " and ".join(f"`{name}`" for name in given)
        raise InputError(f"{names} could each be the {field}. Rename one to `{field}`.")
    return next(iter(given.values()), None)


def as_text(value: object, field: str) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise InputError(f"`{field}` is {quote(value)}, which is not text. Give it as a string.")
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    text = str(value)
    if _SURROGATE.search(text):
        raise InputError(f"`{field}` holds half of a character (a lone surrogate). Retype it.")
    if _SPREADSHEET_ERROR.fullmatch(text):
        raise InputError(f"`{field}` is the spreadsheet error {text}. Enter the cell as text.")
    return text


def as_offset(value: object, field: str) -> int:
    if not (whole := re.fullmatch(r"(\d{1,12})(?:[.,]0{1,2})?", str(value).strip())):
        raise InputError(
            f"`{field}` has {quote(value)} as an offset. Give a whole number, counting from 0."
        )
    return int(whole[1])


def as_list(value: object, field: str, text: str) -> list[Any]:
    """The items of a list, of a list written into a cell, or a single value as the only item."""
    # What the probe's own text holds is quoted from it, however much it looks like a list.
    if isinstance(value, str) and value.lstrip()[:1] in "[({" and value.strip() not in text:
        value = _parse_cell(value.strip(), field)
    items = value if isinstance(value, list | tuple) else [value]
    return [item for item in map(_plain, items) if item is not None]


def _parse_cell(cell: str, field: str) -> object:
    """JSON, or the Python notation that pandas writes."""
    parsers: list[Callable[[str], object]] = [json.loads]
    if len(cell) < _MAX_LITERAL_CHARACTERS:
        parsers.append(ast.literal_eval)
    for parse in parsers:
        try:
            with warnings.catch_warnings(action="ignore"):
                value = parse(cell)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
        # NumPy prints ['a' 'b'], which Python would read as ['ab'].
        run_together = parse is ast.literal_eval and re.search(r"""['"]\s+['"]""", cell)
        if isinstance(value, list | tuple | dict) and not run_together:
            return value
    if _STRUCTURED.match(cell):
        raise InputError(
            f'`{field}` looks like a list but cannot be read: {quote(cell)}. Write ["a", "b"].'
        )
    return cell


def _plain(value: Any) -> Any:
    """Python's own types for NumPy's, and None for every kind of blank."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, str):
        return value if value.strip() else None
    if isinstance(value, float):
        return None if math.isnan(value) else value
    return None if isinstance(value, list | tuple) and not value else value
