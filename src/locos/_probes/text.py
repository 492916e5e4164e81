"""A user's file, gzipped or not, as bytes or as text in whatever encoding it was saved."""

import gzip
import io
import re
import warnings
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain, filterfalse
from pathlib import Path
from typing import Any, BinaryIO, TextIO

from charset_normalizer import from_bytes

from locos._errors import InputError

MAX_FILE_BYTES = 512 * 2**20
TOO_LARGE = f"the file is over the limit of {MAX_FILE_BYTES >> 20} MiB, unpacked. Use a part of it."

_ENCODINGS = ["utf_8", "utf_16", "utf_32", "utf_16_le", "utf_16_be", "cp1252", "cp1250", "cp1254"]
_ENCODINGS += ["cp1251", "koi8_r", "mac_roman", "cp932", "euc_jp", "gb18030", "big5", "cp949"]
# How much odder than a rival a reading may look and still win. Most files are in one of these.
_HEAD_START = {"utf_8": 1, "utf_16": 1, "utf_32": 1, "cp1252": 0.1}
_MAX_ODDNESS = 0.3
_SAMPLE_BYTES = 2**20
# Both count in fours, which keeps UTF-16 and UTF-32 in step.
_WHOLE_CHARACTERS = re.compile(rb"(?s)(?:....)*(?<=[\0-/])|.*")
_LONG_ASCII = re.compile(rb"(?<=[\t-~]{32})(?:[\t-~]{4})+(?=[\t-~]{32})")
_BINARY_STARTS = (b"%PDF-", b"PK\x03\x04", b"PAR1", b"\xd0\xcf\x11\xe0", b"\x89PNG")


class NotTextError(InputError):
    """The file is binary."""


def read_text(path: Path, encoding: str | None = None) -> str:
    """The file's text, without a byte-order mark and with every line ending as \\n."""
    with open_bytes(path) as file, as_text(file, path, encoding) as text:
        return text.read().removeprefix("\ufeff")


@contextmanager
def open_bytes(path: Path) -> Iterator[BinaryIO]:
    """A stream that can be rewound. What goes wrong in reading it becomes an InputError."""
    try:
        with path.open("rb") as opened:
            file: Any = opened if opened.seekable() else io.BytesIO(opened.read(MAX_FILE_BYTES + 1))
            if begins(file, b"\x1f\x8b"):
                file.seek(0)
                file = gzip.GzipFile(fileobj=file)
            file.seek(MAX_FILE_BYTES)
            if file.read(1):
                raise InputError(f"{path}: {TOO_LARGE}")
            yield file
    except UnicodeError as error:
        raise InputError(f"{path} is not all in one encoding: {error}. Save it as UTF-8.") from None
    except MemoryError:
        raise InputError(f"{path} does not fit into memory. Use a part of it.") from None
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"Cannot read {path}: {cause}. Check the path and the file.") from error


def begins(file: BinaryIO, *starts: bytes) -> bool:
    file.seek(0)
    return file.read(8).startswith(starts)


def as_text(file: BinaryIO, path: Path, encoding: str | None) -> TextIO:
    if begins(file, *_BINARY_STARTS) or not (encoding := encoding or _encoding(file, path)):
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
    file.seek(0)
    # Only what is not ASCII tells encodings apart.
    pieces = chain([head := file.read(_SAMPLE_BYTES)], iter(partial(file.read, _SAMPLE_BYTES), b""))
    piece = next(filterfalse(bytes.isascii, pieces), head)
    sample = _LONG_ASCII.sub(b"", _WHOLE_CHARACTERS.findall(piece)[0] if file.read(1) else piece)
    matches = from_bytes(sample, cp_isolation=_ENCODINGS, threshold=9, preemptive_behaviour=False)
    readings = [
        (match.chaos - _HEAD_START.get(name, 0), -match.coherence, _ENCODINGS.index(name), name)
        for match in matches
        for name in match.could_be_from_charset
    ]
    encoding = min(readings)[-1] if readings and min(readings)[0] <= _MAX_ODDNESS else None
    if encoding and not encoding.startswith("utf"):
        words = dict.fromkeys(w[:20] for w in sample.decode(encoding).split() if not w.isascii())
        warnings.warn(
            f"{path} was read as {encoding}, which is a guess. If {' '.join([*words][:5])!r} is "
            "garbled, give --encoding (such as cp1250, cp1254 or mac_roman) or save it as UTF-8.",
            stacklevel=1,
        )
    return encoding
