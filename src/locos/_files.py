"""Writing files so that a crash leaves the old version or the new one, never half."""

import csv
import io
import math
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

PARTIAL = ".partial"
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n", "'")


def write_atomic(path: Path, content: str | bytes | Iterable[bytes]) -> None:
    if isinstance(content, str):
        content = content.encode()
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}{PARTIAL}")
    try:
        with partial.open("wb") as file:
            file.writelines([content] if isinstance(content, bytes) else content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Iterable[object]]) -> None:
    """Floats keep full precision; text that a spreadsheet would run gets a leading apostrophe."""
    write_atomic(path, "".join(_csv_line(row) for row in (header, *rows)))


def read_csv(path: Path) -> list[dict[str, str]]:
    """Read back what write_csv wrote."""
    with path.open(newline="", encoding="utf-8") as file:
        return [
            {name: (cell or "").removeprefix("'") for name, cell in row.items() if name}
            for row in csv.DictReader(file)
        ]


def _csv_line(row: Iterable[object]) -> str:
    # csv quotes a lone carriage return only if its own line ending has one.
    line = io.StringIO()
    csv.writer(line, lineterminator="\r\n").writerow(map(_defuse, row))
    return line.getvalue().removesuffix("\r\n") + "\n"


def _defuse(cell: object) -> object:
    if isinstance(cell, float) and math.isnan(cell):
        return ""
    risky = isinstance(cell, str) and cell.lstrip(" ").startswith(_FORMULA_STARTS)
    return f"'{cell}" if risky else cell
