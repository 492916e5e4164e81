"""A user's file, gzipped or not, as bytes or as text in whatever encoding it was saved."""

import gzip
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, TextIO

from locos._errors import InputError, warn

MAX_FILE_BYTES = 512 * 2**20
TOO_LARGE = f"the file is over the limit of {MAX_FILE_BYTES >> 20} MiB, unpacked. Use a part of it."

# chardet weighs only the first 16 kB, so ASCII that is far from any other byte is left out.
# It goes in blocks, which keeps UTF-16 and UTF-32 in step.
_PLAIN_ASCII = re.compile(rb"\A[\1-\x7f]++\Z|(?<=[\1-\x7f]{32})(?:[\1-\x7f]{8}(?=[\1-\x7f]{32}))++")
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
