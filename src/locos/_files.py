"""Atomic writes of files and folders, checksums that mark our own files, and CSV."""

import csv
import hashlib
import io
import math
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from locos._errors import InputError

PARTIAL = ".partial"
# Lists the SHA-256 and name of each file that locos wrote in a folder, and so may replace.
CHECKSUMS = ".locos-checksums"
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n", "'")


def write_atomic(path: Path, content: str | bytes | Iterable[bytes]) -> None:
    """A crash leaves the old file or the new one. Symlinks are followed, and permissions kept."""
    if isinstance(content, str):
        content = content.encode()
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}{PARTIAL}")
    partial.unlink(missing_ok=True)
    try:
        partial.touch(0o600 if path.exists() else 0o666)
        with partial.open("wb") as file:
            _copy_permissions(path, partial)
            file.writelines([content] if isinstance(content, bytes) else content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_with_checksum(path: Path, content: bytes) -> None:
    path, checksum = path.resolve(), hashlib.sha256(content).hexdigest()
    write_atomic(path, content)
    # If the checksum cannot be recorded, replacing the file later just needs --overwrite.
    with suppress(OSError), path.with_name(CHECKSUMS).open("ab") as lines:
        if not has_checksum(path):
            lines.write(os.fsencode(f"{checksum}  {path.name}\n"))


def has_checksum(file: Path) -> bool | None:
    """Whether the file is as ``write_with_checksum`` left it; None if that never wrote it."""
    name, record = os.fsencode(file.name), file.with_name(CHECKSUMS)
    lines = record.read_bytes().splitlines() if record.is_file() else []
    if not (known := [line[:64] for line in lines if line[66:] == name]):
        return None
    return hashlib.sha256(file.read_bytes()).hexdigest().encode() in known


def first_bytes(file: Path) -> bytes:
    """The start of a file, where locos marks its own. Empty if the file cannot be read."""
    if not (os.access(file, os.R_OK) and file.is_file()):
        return b""
    with file.open("rb") as opened:
        return opened.read(4096)


@contextmanager
def staged_folder(path: Path) -> Iterator[Path]:
    """A temporary folder whose files are moved to ``path`` on success. Other files there stay."""
    path = path.resolve()
    # Staging inside an existing folder stays on its file system even if it is a mount point.
    beside = path if path.exists() else path.parent
    beside.mkdir(parents=True, exist_ok=True)
    for left in list(beside.glob(f".*{PARTIAL}/*/")):
        # Remove what a killed export left behind. A running export still holds its lock.
        if (lock := left.with_name("lock")).is_file():
            with suppress(OSError):
                FileLock(lock, blocking=False).acquire().lock.release()
                shutil.rmtree(left.parent)
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(PARTIAL, ".", beside)))
        with suppress(OSError):  # Some file systems give no locks.
            stack.enter_context(FileLock(scratch / "lock"))
        yield (staged := scratch / "staged")
        if not path.exists():
            staged.rename(path)
        for file in sorted(filter(Path.is_file, staged.rglob("*"))):
            target = (path / file.relative_to(staged)).resolve()
            target.parent.mkdir(parents=True, exist_ok=True)
            _copy_permissions(target, file)
            shutil.move(file, target)


def _copy_permissions(old: Path, new: Path) -> None:
    if old.exists() and not old.is_file():  # A link may lead to a device.
        raise InputError(f"{old} is not an ordinary file, so it cannot be replaced.")
    # There may be no old file, and not every user or system can change a file's owner.
    with suppress(OSError, AttributeError):
        os.chown(new, -1, old.stat().st_gid)
        os.chown(new, old.stat().st_uid, -1)
    with suppress(OSError):
        shutil.copymode(old, new)


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Iterable[object]]) -> None:
    write_atomic(path, csv_bytes(header, rows))


def csv_bytes(header: Sequence[str], rows: Iterable[Iterable[object]]) -> bytes:
    """Floats keep full precision; text that a spreadsheet would run gets a leading apostrophe."""
    return "".join(_csv_line(row) for row in (header, *rows)).encode()


def read_csv(path: Path) -> list[dict[str, str]]:
    """Read back what write_csv wrote."""
    with path.open(newline="", encoding="utf-8") as file:
        return [
            {name: (cell or "").removeprefix("'") for name, cell in row.items() if name}
            for row in csv.DictReader(file)
        ]


def _csv_line(row: Iterable[object]) -> str:
    # The csv module quotes a cell with a lone \r only if the line terminator contains one.
    line = io.StringIO()
    csv.writer(line, lineterminator="\r\n").writerow(map(_csv_cell, row))
    return line.getvalue().removesuffix("\r\n") + "\n"


def _csv_cell(cell: object) -> object:
    if isinstance(cell, float) and math.isnan(cell):
        return ""
    risky = isinstance(cell, str) and cell.lstrip(" ").startswith(_FORMULA_STARTS)
    return f"'{cell}" if risky else cell
