"""The fields of one row of a probe file, whatever their column names and types.

Also undoes what pandas and spreadsheets do to lists, numbers and dates when they write a cell.
"""

import ast
import dataclasses
import json
import re
import warnings
from collections.abc import Collection, Mapping
from contextlib import suppress
from datetime import date, time
from decimal import Context, Decimal
from typing import Annotated, Any, Self

import numpy as np
from pydantic import AfterValidator, BaseModel, BeforeValidator, ValidationError

from locos._data.formats import CLASH, field_name, plain
from locos._errors import InputError
from locos._text.words import ungrouped

_QUOTED_ITEMS = re.compile(r"""[\[({]\s*(?:["'\[({]|np\.)|\[(?:[A-Z]\w+|\w+\.\w+|array|list)\(""")
_QUOTED_TEXTS = re.compile(r"""(?s)[\[(]\s*(?:np\.str_\(|\{)?["'].*["'}][),\s]*[\])]""")
# What NumPy and pandas print that is not a Python literal. Strings match only to be skipped.
_PRINTED = re.compile(
    r"""(?P<string>'(?:[^'\\]++|\\.)*+'?|"(?:[^"\\]++|\\.)*+"?)|(?P<missing>\bnan\b|<NA>)
    | (?P<type>,\s*+dtype=[^)]*+|\b(?:array|list|Decimal|np\.\w++)(?=\())
    | (?P<gap>(?<=[^\s\[({,:])\s++(?=[^\])},:]))""",
    re.VERBOSE,
)
# Python's parser takes about a kilobyte of memory for each item.
_MAX_WRITTEN_ITEMS = 200_000
_SPREADSHEET_ERROR = re.compile(r"#(?:N/A|NAME\?|REF!|VALUE!|DIV/0!|NUM!|ERROR!)")


def quote(value: object) -> str:
    """A user's value, short and with no control characters, for a message."""
    shown = repr(value)
    return shown if len(shown) <= 60 else f"{shown[:45]}...{shown[-12:]}"


def cell_text(value: Any) -> str:
    """A scalar as text. A ValueError's message continues a sentence that names the field."""
    # The file's reader leaves an error in place of a cell that it could not read.
    if isinstance(value, ValueError):
        raise value
    if value is ...:
        raise ValueError("was shortened with ... as it was written. Write a list, not an array.")
    if isinstance(value, bool) or not isinstance(value, str | int | float | Decimal | date | time):
        raise ValueError(f"is {quote(value)}, which is not text. Give it as a string.")
    text = str(int(value) if isinstance(value, float) and value.is_integer() else value)
    if re.search("[\ud800-\udfff]", text):
        raise ValueError("holds half of a character (a lone surrogate). Retype it.")
    if _SPREADSHEET_ERROR.fullmatch(text):
        raise ValueError(f"is the spreadsheet error {text}. Enter the cell as text.")
    return text.removesuffix(" 00:00:00") if isinstance(value, date) else text


def _offset(value: object) -> int:
    if not (whole := re.fullmatch(r"(\d{1,12})(?:[.,]0{1,2})?", str(value).strip())):
        raise ValueError(f"has {quote(value)} as an offset. Give a whole number, counting from 0.")
    return int(whole[1])


def _evidence(items: list[Any]) -> list[object]:
    """Quotations and [start, end] pairs. Two bare numbers are one pair."""
    if len(items) == 2 and all(isinstance(item, int | float) for item in items):
        items = [items]
    if any(isinstance(item, list | tuple) and len(item) != 2 for item in items):
        raise ValueError(f"has {quote(items)} as offsets. Give [start, end].")
    return [[*map(_offset, i)] if isinstance(i, list | tuple) else cell_text(i) for i in items]


_Text = Annotated[str, BeforeValidator(cell_text)]
_Answer = Annotated[_Text, AfterValidator(lambda answer, info: _as_entered(answer, info.context))]
_Offset = Annotated[int, BeforeValidator(_offset)]


class Fields(BaseModel):
    context: _Text = ""
    question: _Text = ""
    prompt: _Text = ""
    input: _Text = ""
    answer: list[_Answer] = []
    aliases: list[_Answer] = []
    answer_start: list[_Offset] = []
    answer_prefix: _Text = ""
    evidence: Annotated[list[str | tuple[int, int]], BeforeValidator(_evidence)] = []
    distractors: list[_Answer] = []
    id: _Text = ""
    group: _Text = ""

    @classmethod
    def of(cls, row: Mapping[str, Any], has_cells: bool) -> Self:
        given = {field: value for field in NAMES if (value := _pick(row, field)) is not None}
        text = " ".join(str(given.get(field, "")) for field in ("context", "prompt", "input"))
        # Outside a cell, a string is one answer whatever it looks like, unless its name is plural.
        is_text = not has_cells and not row.keys() & {"answers", "targets", "answers_text"}
        for field in ("answer", "aliases", "answer_start", "evidence", "distractors"):
            given[field] = _items(given.get(field), field, text, is_text and field == "answer")
        answers, given["answer"] = given["answer"], []
        for item in answers:
            if isinstance(item, date | time) and cell_text(item) not in text:
                raise InputError(
                    "`answer` is a date, so its spelling is unknown. Enter it as text."
                )
            squad = item if isinstance(item, Mapping) and "text" in item else {"text": [item]}
            given["answer"] += _items(squad["text"], "answer", text, is_text=True)
            given["answer_start"] += _items(squad.get("answer_start"), "answer_start", "")
        try:
            return cls.model_validate(given, context=text)
        except ValidationError as error:
            cause = error.errors()[0]["msg"].removeprefix("Value error, ")
            raise InputError(f"`{error.errors()[0]['loc'][0]}` {cause}") from None


# A field's first name wins over its synonyms, which are then extra columns.
NAMES = {name: [name] for name in Fields.model_fields} | {
    "context": ["context", "haystack", "passage", "document", "paragraph", "text"],
    "question": ["question", "query"],
    "answer": ["answer", "answers", "target", "targets", "gold", "answer_text", "answers_text"],
    "aliases": ["aliases", "answer_aliases"],
    "answer_start": ["answer_start", "answers_answer_start"],
    "evidence": ["evidence", "needle", "needles"],
    "distractors": ["distractors", "distractor"],
}


@dataclasses.dataclass(frozen=True)
class ReadOptions:
    # Our name for a field, and the file's: a column, or a path such as steps.0.answer.
    fields: Mapping[str, str] = dataclasses.field(default_factory=dict)
    encoding: str | None = None
    skip_bad_rows: bool = False

    def __post_init__(self) -> None:
        for ours, theirs in self.fields.items():
            if ours not in NAMES or not field_name(theirs):
                remedy = f"Write OURS=THEIRS, where OURS is one of {', '.join(NAMES)}."
                raise InputError(f"--field {ours}={theirs} is not understood. {remedy}")


def renamed_fields(
    fields: dict[str, Any], row: dict[str, Any], renamed: Mapping[str, str]
) -> dict[str, Any]:
    """Apply --field: ``fields``, with each renamed one looked up in ``row``."""
    # If --field takes the answer from another column, the aliases and the offset no longer apply.
    replaces_answer = "answer" in renamed and row.keys() & NAMES["answer"]
    stale = [*renamed, "aliases", "answer_start"] if replaces_answer else renamed
    gone = {*map(field_name, renamed.values()), *(name for field in stale for name in NAMES[field])}
    fields = {name: value for name, value in fields.items() if name not in gone}
    for ours, theirs in renamed.items():
        is_plural = ours == "answer" and theirs.endswith("s")
        fields["answers" if is_plural else ours] = value_at(row, theirs)
    return fields


def value_at(row: dict[str, Any], path: str) -> Any:
    """A field, or a value inside one, as in steps.0.answer. None if there is none."""
    value: Any = row
    for step in [path] if field_name(path) in row else path.split("."):
        items = enumerate(value) if isinstance(value := plain(value), list) else ()
        named = {field_name(k): v for k, v in (value.items() if isinstance(value, dict) else items)}
        value = named.get(field_name(step))
    return value


def _pick(row: Mapping[str, Any], field: str) -> Any:
    """The field's value, under its own name or a synonym."""
    given = {name: value for name in NAMES[field] if (value := plain(row.get(name))) is not None}
    given = {field: given[field]} if field in given else given
    if CLASH in given.values():
        raise InputError(f"`{field}` is given twice, with different values. Keep one.")
    if len(given) > 1 and len(set(map(repr, given.values()))) > 1:
        names = " and ".join(given)
        raise InputError(f"{names} could each be the {field}. Rename one to `{field}`.")
    return next(iter(given.values()), None)


def _items(value: Any, field: str, text: str, is_text: bool = False) -> list[Any]:
    """The items of a list, or of one written as a string, or a single value as the only item."""
    # A string that occurs in the probe's text is a quotation, even if it looks like a list.
    if isinstance(value := plain(value), str) and not is_text and value.strip() not in text:
        value = written_list(value, field)
    items = value if isinstance(value, list | tuple) else [value]
    return [item for item in map(plain, items) if item is not None]


def written_list(value: Any, field: str) -> Any:
    """Parse a list or object in a cell, in JSON or as pandas prints it. Other values are kept."""
    if not isinstance(value, str) or not (cell := value.strip()).startswith(("[", "(", "{")):
        return value
    with suppress(ValueError, RecursionError):
        return json.loads(cell, strict=False)
    parts = {"missing": "None", "type": "", "gap": ","}
    source = _PRINTED.sub(lambda part: parts.get(str(part.lastgroup), part[0]), cell)
    if sum(map(_PRINTED.sub("", source).count, ",[({+-")) > _MAX_WRITTEN_ITEMS:
        raise InputError(f"`{field}` has over {_MAX_WRITTEN_ITEMS:,} items. Write it as JSON.")
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        with warnings.catch_warnings(action="ignore"):
            parsed = ast.literal_eval(source)
        # (3, 4) is one answer, and (12, 38) a pair of offsets.
        is_list = isinstance(parsed, list) or field == "evidence" or _QUOTED_ITEMS.match(cell)
        return parsed if is_list and isinstance(parsed, list | tuple | dict | set) else value
    if _QUOTED_ITEMS.match(cell):
        cause = f"`{field}` looks like a list but cannot be parsed: {quote(cell)}."
        raise InputError(f'{cause} Write ["a", "b"].')
    return value


def written_texts(value: Any, keys: Collection[str] = ()) -> Any:
    """Parse a context that is a list of strings, or of objects with one of ``keys``.

    Anything else stays text, since a context may be code that only looks like a list.
    """
    if not isinstance(value, str) or not _QUOTED_TEXTS.fullmatch(value.strip()):
        return value
    items = written_list(value, "context")
    is_text = (i.keys() & keys if isinstance(i, dict) else isinstance(i, str | None) for i in items)
    return items if all(is_text) else value


# --- Spreadsheets respell numbers (007 as 7, 3.50 as 3,5), but a model copies the evidence ---

_NUMBER = re.compile(r"(?<![0-9a-z.])-?[0-9]+(?: [0-9]{3}(?![0-9]))*(?:[.,'][0-9]+)*")
_EXPONENT = re.compile(r"-?[0-9](?:[.,][0-9]+)?e[+-]?[0-9]{1,3}")
_PLAIN_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]*[1-9])?")


def spellings(answer: str, evidence: str) -> list[str]:
    """The answer as typed and, if it is a number that the evidence spells otherwise, that too."""
    typed = answer.strip().lower()
    if not (_NUMBER.fullmatch(typed) or _EXPONENT.fullmatch(typed)):
        return [answer]
    same = {number for number in _NUMBER.findall(evidence.lower()) if _same_number(typed, number)}
    if len(same) != 1 or typed in same:
        return [answer]
    # A plain number may have lost its formatting, so the evidence's spelling becomes the gold.
    return [*same, answer] if _PLAIN_NUMBER.fullmatch(typed) else [answer, *same]


def _same_number(written: str, number: str) -> bool:
    """Whether the two are equal, to the precision of ``written`` if that has an exponent."""
    if not _EXPONENT.fullmatch(written):
        return not _values(written).isdisjoint(_values(number))
    rounded = Decimal(written.replace(",", "."))
    return rounded in map(Context(prec=len(rounded.as_tuple().digits)).plus, _values(number))


def _values(number: str) -> set[Decimal]:
    """What the number may mean, with a decimal point and with a decimal comma. 1,000 is not 1."""
    number = ungrouped(number)
    values = set()
    for point, separator in ((".", "[,' ]"), (",", "[.' ]")):
        if re.fullmatch(rf"-?\d{{1,99}}(?:{separator}\d{{3}}){{0,33}}(?:[{point}]\d+)?", number):
            values.add(Decimal(re.sub(separator, "", number).replace(point, ".")))
    return values


def _as_entered(answer: str, text: str) -> str:
    """Restore a date or a float32 that pandas respelt, unless the text spells it that way too."""
    if answer in text:
        return answer
    if re.fullmatch(r"-?\d{5,8}00000", answer):  # In JSON, a date is in milliseconds by default.
        day = str(np.datetime64(int(answer), "ms")).removesuffix("T00:00:00.000")
        return day if day in text else answer
    if re.fullmatch(r"-?\d{1,6}\.\d{4,20}[1-9](?:e-\d+)?", answer):
        wide = float(single := np.float32(answer))
        short = np.format_float_positional(single, trim="-")
        was_single = float(answer) in (wide, float(f"{wide:.16g}"), round(wide, 10))
        # An exact fraction such as 16384.0625 is a float32 too, but hardly shorter as one.
        return short if was_single and len(short) <= len(answer) - 4 else answer
    return re.sub(r"(?<=^\d{4}-\d\d-\d\d)[T ]00:00:00(?:\.0+)?$", "", answer)
