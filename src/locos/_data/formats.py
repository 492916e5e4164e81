"""Reads a user's file, gzipped or not, as text or as rows. The format is told from the content.

Rows come from JSON Lines, JSON, CSV, TSV, xlsx or parquet.
"""

import csv
import gzip
import io
import json
import re
import warnings
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from decimal import Decimal
from functools import cached_property, lru_cache, partial
from itertools import chain, count, islice, product
from pathlib import Path
from typing import Any, BinaryIO, TextIO
from zipfile import ZipFile

import numpy as np

from locos._errors import InputError, warn

# --- Bytes and text ---

MAX_FILE_BYTES = 512 * 2**20
_TOO_LARGE = (
    f"the file is over the limit of {MAX_FILE_BYTES >> 20} MiB, unpacked. Use a part of it."
)

# chardet looks at only the first 16 kB, so long runs of ASCII are removed from its sample.
# They are removed 8 bytes at a time, which keeps UTF-16 and UTF-32 aligned.
_PLAIN_ASCII = re.compile(rb"\A[\1-\x7f]++\Z|(?<=[\1-\x7f]{32})(?:[\1-\x7f]{8}(?=[\1-\x7f]{32}))++")
_BINARY_STARTS = (b"%PDF-", b"PK\x03\x04", b"PAR1", b"\xd0\xcf\x11\xe0", b"\x89PNG")


class NotTextError(InputError):
    """The file is binary."""


def read_text(path: Path, encoding: str | None = None) -> str:
    """The file's text, without a byte-order mark and with every line ending as \\n."""
    with _open_bytes(path) as file, _as_text(file, path, encoding) as text:
        return text.read().removeprefix("\ufeff")


@contextmanager
def _open_bytes(path: Path) -> Iterator[BinaryIO]:
    """A seekable stream of the decompressed file. Errors in reading it become InputError."""
    try:
        with path.open("rb") as opened:
            file: Any = opened if opened.seekable() else io.BytesIO(opened.read(MAX_FILE_BYTES + 1))
            if _begins(file, b"\x1f\x8b"):
                file.seek(0)
                file = gzip.GzipFile(fileobj=file)
            file.seek(MAX_FILE_BYTES)
            if file.read(1):
                raise InputError(f"{path}: {_TOO_LARGE}")
            yield file
    except UnicodeError as error:
        raise InputError(f"{path} is not all in one encoding: {error}. Save it as UTF-8.") from None
    except MemoryError:
        raise InputError(f"{path} does not fit into memory. Use a part of it.") from None
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"Cannot read {path}: {cause}. Check the path and the file.") from error


def _begins(file: BinaryIO, *starts: bytes) -> bool:
    file.seek(0)
    return file.read(8).startswith(starts)


def _as_text(file: BinaryIO, path: Path, encoding: str | None) -> TextIO:
    if _begins(file, *_BINARY_STARTS) or not (encoding := encoding or _encoding(file, path)):
        raise NotTextError(
            f"{path} is not a text file, or is in an unusual encoding. Unpack an archive, save a "
            "document as plain text and an old workbook as xlsx, or give --encoding."
        )
    file.seek(0)
    try:
        return io.TextIOWrapper(file, encoding)
    except LookupError:
        raise InputError(f"There is no encoding {encoding!r}. Use one such as cp1250.") from None


def _encoding(file: BinaryIO, path: Path) -> str | None:
    import chardet

    file.seek(0)
    sample = _PLAIN_ASCII.sub(b"", file.read())
    found = chardet.detect(sample, max_bytes=MAX_FILE_BYTES, prefer_superset=True)
    if (encoding := found["encoding"]) and not encoding.lower().startswith("utf"):
        text = sample[:100_000].decode(encoding, "ignore")
        words = dict.fromkeys(word[:20] for word in text.split() if not word.isascii())
        warn(
            f"{path} was read as {encoding}, which is a guess. If {' '.join([*words][:5])!r} is "
            "garbled, give --encoding (such as cp1250, cp1254 or mac_roman) or save it as UTF-8."
        )
    return encoding


# --- A row, whatever its format ---

# Stands for a field that a row gives twice, with different values.
CLASH = object()
# Fields that hold rows: {"data": [...]} and the levels of SQuAD's own file.
_CONTAINERS = ("probes", "rows", "items", "examples", "data", "paragraphs", "qas")


@dataclass(frozen=True)
class Row:
    # Where the user will find it, for messages: a spreadsheet's row, a line, or an array's item.
    place: str
    fields: Mapping[str, Any] = field(default_factory=dict)
    # Why the row could not be read, with the remedy. It then has no fields.
    problem: str | None = None
    # Whether it is from a spreadsheet, in which a list can only be written as text.
    has_cells: bool = False

    @cached_property
    def named(self) -> dict[str, Any]:
        """The fields, with normalised names and Python's own types."""
        return to_fields((field_name(name), native(value)) for name, value in self.fields.items())


def to_fields(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Like ``dict(pairs)``, but a name with two different values that are not blank gets CLASH."""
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


# --- The reader of each format ---

MAX_ROWS = 200_000
MAX_ROW_CHARACTERS = 10_000_000
MAX_NESTING = 32
MAX_TITLE_LINES = 50
# The most values parsed at once. A value takes far more space in memory than in a file.
MAX_VALUES = 20_000_000
# The characters that a workbook's cell can hold. Spreadsheets cut off what is longer.
_FULL_CELL = 32_767

_TOO_LONG = f"a row is over the limit of {MAX_ROW_CHARACTERS:,} characters. Is a quote left open?"
_TOO_DEEP = f"values are nested over the limit of {MAX_NESTING} levels. Flatten the row."
_TOO_MANY = f"this is over the limit of {MAX_VALUES:,} values. Use fewer, or JSON Lines."
_TOO_MANY_ROWS = f"this is over the limit of {MAX_ROWS:,} rows. Use fewer."
_COMMENTS = ("#", "//", "```")
_BETWEEN_VALUES = re.compile(rf"(?:[\s,\ufeff]+|(?:{'|'.join(_COMMENTS)}).*)*+")
_ARRAY = re.compile(r"""\[\s*(?:[\[\]{"]|\d+\s*,|$)""")
_MERGED = re.compile(rb"""<(?:\w+:)?mergeCell\s+ref=["']([A-Z]+)(\d+):[A-Z]+(\d+)""")
# A formula whose result is a text may rightly have an empty one.
_FORMULA = re.compile(rb"""<(?:\w+:)?c r=["']([A-Z]+)(\d+)(?![^>]*t=.str)[^>]*>\s*<(?:\w+:)?f\b""")
# Not strict: a tab or a line break typed into a string means itself.
_JSON = json.JSONDecoder(strict=False, object_pairs_hook=to_fields)

_Reader = Callable[[], Iterable[Row]]


class _Unreadable(Exception):
    """The rest of the file cannot be read. Arguments: the place, if any, and the problem."""


def read_rows(path: Path, columns: Collection[str], encoding: str | None = None) -> list[Row]:
    """Every row that is not blank. A header is the row near the top that names most columns."""
    usual_limit = csv.field_size_limit(MAX_ROW_CHARACTERS)
    try:
        with _open_bytes(path) as file:
            if _begins(file, b"PAR1", b"PK\x03\x04"):
                return _best_rows([partial(_binary_rows, file, columns)])
            with _as_text(file, path, encoding) as text:
                return _best_rows(_text_readers(text, columns))
    except _Unreadable as stop:
        *place, problem = stop.args
        raise InputError(f"{', '.join([str(path), *place])}: {problem}") from None
    finally:
        csv.field_size_limit(usual_limit)


def _best_rows(readers: list[_Reader]) -> list[Row]:
    """The rows of the first reader with the fewest bad rows."""
    return list(min(readers, key=_count_problems)())


def _count_problems(reader: _Reader) -> int:
    """Also enforces the limits. It keeps no rows, so a huge file is refused in little memory."""
    problems = total = 0
    for number, row in enumerate(reader(), 1):
        # Measured on the values, since a file may store one long text for many rows.
        total += (size := _size(row.fields, row.place, 0))
        problems += row.problem is not None
        if number > MAX_ROWS:
            raise _Unreadable(row.place, _TOO_MANY_ROWS)
        if size > MAX_ROW_CHARACTERS or total > MAX_FILE_BYTES:
            raise _Unreadable(row.place, _TOO_LONG if size > MAX_ROW_CHARACTERS else _TOO_LARGE)
    return problems


def _size(value: object, place: str, depth: int) -> int:
    if not isinstance(value, dict | list | tuple):
        return len(value) if isinstance(value, str | bytes) else 1
    if depth == MAX_NESTING:
        raise _Unreadable(place, _TOO_DEEP)
    items = value.values() if isinstance(value, dict) else value
    return 1 + sum(_size(item, place, depth + 1) for item in items)


def _text_readers(file: TextIO, columns: Collection[str]) -> list[_Reader]:
    """Each plausible way to parse the file, the usual one first."""
    top: list[str] = []
    while len(top) <= MAX_TITLE_LINES and (line := file.readline(MAX_ROW_CHARACTERS + 1)):
        top.append(line[: 2**14].lstrip("\ufeff"))
        if not line.endswith("\n"):
            break
    content = [text for line in top if (text := line.strip()) and not text.startswith(_COMMENTS)]
    first, second = [*content, "", ""][:2]
    # Tell JSON Lines from one indented object, whose first line neither ends nor has a sibling.
    is_row = not first.endswith("[") and (second[:1] == "{" or (second and first.endswith("}")))
    if (first[:1] == "{" and not is_row) or _ARRAY.match(first + second):
        return [partial(iter, list(islice(_json_document(file, columns), MAX_ROWS + 1)))]
    # The header is the line and delimiter that name most columns; the earliest, if several tie.
    candidates = product(range(len(top)), ",\t;|")
    headers = {(n, mark): _count_known(top[n].split(mark), columns) for n, mark in candidates}
    if first[:1] != "{" and any(headers.values()):
        titles, delimiter = max(headers, key=lambda c: (headers[c], -c[0], c[1] in top[c[0]]))
        reader = partial(_delimited, file, titles, delimiter)
        if delimiter not in top[titles]:  # A lone column does not show its delimiter.
            return [reader, partial(_delimited, file, titles, "\t")]
        # Tab-separated files are often written with no quoting at all.
        return [reader, partial(reader, quoted=False)] if delimiter == "\t" else [reader]
    if first[:1] in "{" or any(line.startswith('{"') for line in content):
        return [lambda: (r for at, line in _lines(file) for r in _json(line.rstrip(), columns, at))]
    raise _Unreadable(
        f"no row near the top has a column name that locos knows; the first is {first[:200]!r}. "
        "Rename the columns, or map them, as in --field question=YOUR_COLUMN."
    )


def _lines(file: TextIO) -> Iterator[tuple[str, str]]:
    file.seek(0)
    for number, line in enumerate(iter(partial(file.readline, MAX_ROW_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARACTERS and not line.endswith("\n"):
            raise _Unreadable(f"row {number}", _TOO_LONG)
        # Joining files leaves their byte-order marks at the starts of lines.
        yield f"row {number}", line.lstrip("\ufeff")


def _json_document(file: TextIO, columns: Collection[str]) -> Iterator[Row]:
    file.seek(0)
    values = 0
    for piece in iter(partial(file.read, MAX_ROW_CHARACTERS + 1), ""):
        values += sum(map(piece.count, ",[{"))
        if values > MAX_VALUES or (len(piece) > MAX_ROW_CHARACTERS and "}" not in piece):
            raise _Unreadable(_TOO_MANY if values > MAX_VALUES else _TOO_LONG)
    file.seek(0)
    return _json(file.read(), columns)


def _json(text: str, columns: Collection[str], place: str = "") -> Iterator[Row]:
    """Objects and arrays of them, one after another, up to the first syntax error."""
    end, numbers = 0, count(1)
    try:
        while (gap := _BETWEEN_VALUES.match(text, end)) and gap.end() < len(text):
            value, end = _JSON.raw_decode(text, gap.end())
            alone = [value] if place else records(value, columns)
            for item in value if isinstance(value, list) else alone:
                yield from rows_in(item, place or f"row {next(numbers)}", columns)
    except RecursionError:
        raise _Unreadable(place or "row 1", _TOO_DEEP) from None
    except ValueError as error:
        cause = re.sub(r"( at)?: line \d+ (column \d+).*", r" at \2", str(error))[:80]
        place = place or f"line {getattr(error, 'lineno', 1)} and all after it"
        yield Row(place, problem=f"invalid JSON. {cause}. Check its quotes, commas and brackets.")


def _delimited(file: TextIO, titles: int, delimiter: str, quoted: bool = True) -> Iterator[Row]:
    """CSV or TSV, whose header follows ``titles`` other lines."""
    place, length = "its header", 0

    def bounded() -> Iterator[str]:
        nonlocal length
        for _, line in islice(_lines(file), titles, None):
            if (length := length + len(line)) > MAX_ROW_CHARACTERS:  # A row can span many lines.
                raise _Unreadable(place, _TOO_LONG)
            yield line

    first = next(lines := bounded())
    parse = partial(
        csv.reader,
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        # A leading space is part of a prompt, unless the header shows that it is only layout.
        skipinitialspace=f"{delimiter} " in first,
    )
    header, rows = next(parse(chain([first], lines))), parse(lines, strict=True)
    for number in count(titles + 2):
        place, length = f"row {number}", 0
        try:
            cells = next(rows)
        except StopIteration:
            return
        except csv.Error:
            yield Row(place, problem='a quote is out of place. In a quoted cell, write " as "".')
            continue
        if any(map(str.strip, cells[len(header) :])):
            cause = f"there are {len(cells)} cells under {len(header)} headers."
            yield Row(place, problem=f"{cause} Put quotes around a cell that holds {delimiter!r}.")
        elif not (len(cells) == 1 < len(header) and cells[0].startswith(_COMMENTS)):
            yield from _table_row(header, cells, place)


def _binary_rows(file: BinaryIO, columns: Collection[str]) -> Iterator[Row]:
    try:
        yield from (_parquet if _begins(file, b"PAR1") else _workbook)(file, columns)
    except (_Unreadable, MemoryError):
        raise
    except Exception as error:  # A damaged file raises all kinds, from deep in either library.
        cause = f"this is not a valid xlsx or parquet file: {str(error)[:100]!r}."
        raise _Unreadable(f"{cause} Unpack an archive, or save the file again.") from None


def _parquet(file: BinaryIO, columns: Collection[str]) -> Iterator[Row]:
    from pyarrow import types
    from pyarrow.parquet import ParquetFile

    table = ParquetFile(file, pre_buffer=False)
    groups = [table.metadata.row_group(index) for index in range(table.num_row_groups)]
    if sum(group.total_byte_size for group in groups) > MAX_FILE_BYTES:
        raise _Unreadable(_TOO_LARGE)
    if any(g.column(n).num_values > MAX_VALUES for g in groups for n in range(g.num_columns)):
        raise _Unreadable(_TOO_MANY)
    if table.metadata.num_rows > MAX_ROWS:
        raise _Unreadable(_TOO_MANY_ROWS)
    schema = table.schema_arrow
    # Dictionary columns are read once, since each batch would copy all of their categories.
    coded = table.read([field.name for field in schema if types.is_dictionary(field.type)])
    others = [name for name in schema.names if name not in coded.column_names]
    # pandas stores a RangeIndex in the metadata, not as a column.
    indexes = (schema.pandas_metadata or {}).get("index_columns", ())
    ranges = [index for index in indexes if isinstance(index, dict) and index["name"]]
    # One row at a time: rows can share one long text, so a batch could be of any size.
    for at, batch in enumerate(table.iter_batches(1, columns=others, use_threads=False)):
        row = {index["name"]: index["start"] + at * index["step"] for index in ranges}
        row |= coded.slice(at, 1).to_pylist()[0] if coded.num_columns else {}
        for name, cell in zip(batch.schema.names, batch.columns, strict=True):
            is_narrow = str(cell.type).rstrip(">").endswith("float")  # Or a list of such.
            row[name] = native(cell.to_numpy(False)[0]) if is_narrow else cell[0].as_py()
        yield from rows_in(row, f"row {at + 1}", columns)


def _workbook(file: BinaryIO, columns: Collection[str]) -> Iterator[Row]:
    from openpyxl import load_workbook

    if sum(part.file_size for part in ZipFile(file).infolist()) > MAX_FILE_BYTES:
        raise _Unreadable(_TOO_LARGE)
    with warnings.catch_warnings(action="ignore"):  # About styles that it does not know.
        book = load_workbook(file, read_only=True, data_only=True)
    sheets = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
    found = []
    for sheet in sheets:
        sheet.reset_dimensions()  # Some programs state them wrongly.
        top = list(islice(sheet.values, MAX_TITLE_LINES + 1))
        header = max(top, key=lambda cells: _count_known(cells, columns), default=())
        if known := min(_count_known(header, columns), 2):
            found.append((known, sheet, [name or "" for name in header], top.index(header) + 2))
    for known, sheet, names, start in found:
        # Beside a sheet with more, one known word is too few: a sheet of notes may well have one.
        if known == max(each[0] for each in found):
            yield from _sheet(sheet, names, start)


def _sheet(sheet: Any, names: list[str], start: int) -> Iterator[Row]:
    """A sheet's rows. A vertically merged cell, as in a pandas index, repeats in each row."""
    from openpyxl.utils import column_index_from_string as column

    with sheet._get_source() as source:  # Read-only sheets do not list their merged cells.
        xml = source.read()
    merges = _MERGED.findall(xml)
    formulas = {(int(row), column(left.decode())) for left, row in _FORMULA.findall(xml)}
    last_row = {(int(top), column(left.decode())): int(bottom) for left, top, bottom in merges}
    # For each column: the last row that its current cell covers, and that cell's value.
    above: dict[int, tuple[int, object]] = {}
    for n, cells in enumerate(sheet.iter_rows(start, 2**20, max_col=len(names)), start):
        if any(cell.value is not None for cell in cells):
            for at, cell in enumerate(cells, 1):
                if at not in above or above[at][0] < n:
                    above[at] = last_row.get((n, at), n), _cell_value(cell, (n, at) in formulas)
            yield from _table_row(names, [v for _, v in above.values()], f"{sheet.title!r} row {n}")


def _cell_value(cell: Any, is_formula: bool) -> object:
    """The value as the spreadsheet displays it, or an error to raise if the cell is used."""
    if is_formula and cell.value is None:
        return ValueError("is a formula with no stored value. Open the workbook and save it.")
    if isinstance(cell.value, str) and len(cell.value) == _FULL_CELL:
        return ValueError(f"was cut off at a cell's {_FULL_CELL:,} characters. Use CSV or parquet.")
    if isinstance(cell.value, str):  # Excel writes a carriage return as _x000D_.
        return re.sub(r"(?:_x000D_|\r)\n?", "\n", cell.value)
    is_percentage = isinstance(cell.value, int | float) and cell.number_format.endswith("%")
    return f"{100 * cell.value:.12g}%" if is_percentage else cell.value


def _count_known(cells: Iterable[object], columns: Collection[str]) -> int:
    return len(set(map(field_name, cells)).intersection(columns))


def _table_row(header: Sequence[str], cells: Sequence[object], place: str) -> Iterator[Row]:
    """The row, unless it is blank or repeats the header."""
    pairs = list(zip(header, cells, strict=False))
    repeats = all(field_name(str(cell or "")[:100]) == field_name(name) for name, cell in pairs)
    if not repeats and any(plain(cell) is not None for cell in cells):
        yield Row(place, to_fields(pairs), has_cells=True)
