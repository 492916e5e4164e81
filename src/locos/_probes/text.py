"""A user's text file, in whatever encoding it was saved."""

import codecs
import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, TextIO

import regex

from locos._errors import InputError

MAX_FILE_BYTES = 512 * 2**20

_CHUNK = 2**20
_HEAD = 4096
# UTF-32 first: its little-endian mark begins with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_BINARY_STARTS = (b"%PDF-", b"PK\x03\x04", b"\x1f\x8b", b"PAR1", b"\xd0\xcf\x11\xe0", b"\x89PNG")
_CONTROL = regex.compile(r"[\x01-\x08\x0e-\x19]")
_LEGACY = ["cp1252", "cp1250", "cp1251", "koi8_r", "mac_roman"]
_LEGACY += ["cp932", "euc_jp", "gb18030", "big5", "cp949"]
# A symbol or an accented capital inside a word.
_GARBLED = regex.compile(r"\p{Ll}[À-ÖØ-ÞŠŒŽŸ]|\p{L}[¡-ª¬®-³¸-º¼-¿]\p{Ll}")
# Read as Windows-1252, other encodings also show undefined bytes and long runs of accents.
_NOT_WESTERN = regex.compile(rf"\ufffd|[^\x00-\x7f\xa0‘’“”«»–—…•€£]{{4}}|{_GARBLED.pattern}")


class NotTextError(InputError):
    """The file is binary."""


def read_text(path: Path, encoding: str | None = None) -> str:
    """The file's text, without a byte-order mark and with every line ending as \\n."""
    with open_text(path) as file:
        return file.read()


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """What read_text returns, as a stream that can be rewound and is sure to decode."""
    try:
        with path.open("rb") as opened:
            file = opened if opened.seekable() else io.BytesIO(opened.read(MAX_FILE_BYTES + 1))
            if file.seek(0, io.SEEK_END) > MAX_FILE_BYTES:
                raise InputError(
                    f"{path} is over the limit of {MAX_FILE_BYTES // 2**20} MiB. Use a part of it."
                )
            encoding = _encoding(file, path)
            file.seek(0)
            with io.TextIOWrapper(file, encoding) as text:
                yield text
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error


def _encoding(file: BinaryIO, path: Path) -> str:
    file.seek(0)
    declared = _from_first_bytes(file.read(_HEAD), path)
    encoding = declared or "utf-8"
    line = _undecodable_line(file, encoding)
    if line and not declared and not _mostly_utf8(sample := _non_ascii_sample(file)):
        encoding = _legacy_encoding(sample, path)
        line = _undecodable_line(file, encoding)
    if line:
        raise InputError(
            f"{path}, line {line}: a character is not {encoding.removesuffix('-sig').upper()}, "
            "unlike the rest of the file. Retype it, and save the file as UTF-8."
        )
    return encoding


def _from_first_bytes(head: bytes, path: Path) -> str | None:
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return encoding
    if not head.startswith(_BINARY_STARTS):
        if b"\0" not in head:
            return None
        if head.count(0) < len(head) / 50 and not _CONTROL.search(head.decode("latin-1")):
            return None  # Text with a stray NUL, as fixed-width exports leave.
        # Without a mark, UTF-16 shows in the zero half of each space, comma and Latin letter.
        even, odd = head[::2].count(0), head[1::2].count(0)
        encoding = "utf-16-be" if even > odd else "utf-16-le"
        controls = _CONTROL.search(head.decode(encoding, "ignore").replace("\0", "\1"))
        if max(even, odd) > max(4 * min(even, odd), len(head) // 50) and not controls:
            return encoding
    raise NotTextError(
        f"{path} is not a text file. Unpack an archive, save a workbook as CSV UTF-8, "
        "or save a document as plain text."
    )


def _undecodable_line(file: BinaryIO, encoding: str) -> int | None:
    file.seek(0)
    decoder = codecs.getincrementaldecoder(encoding)()
    line = 1
    try:
        while chunk := file.read(_HEAD):
            line += decoder.decode(chunk).count("\n")
        decoder.decode(b"", final=True)
    except UnicodeDecodeError as error:
        return line + error.object[: error.start].count(b"\n")
    return None


def _non_ascii_sample(file: BinaryIO) -> bytes:
    file.seek(0)
    sample = bytearray()
    while len(sample) < _CHUNK and (line := file.readline(_CHUNK)):
        if not line.isascii():
            sample += line
    return bytes(sample)


def _mostly_utf8(sample: bytes) -> bool:
    text = sample.decode("utf-8", "replace")
    return 2 * text.count("\ufffd") <= _count_non_ascii(text)


def _count_non_ascii(text: str) -> int:
    return len(text) - len(text.encode("ascii", "ignore"))


def _legacy_encoding(sample: bytes, path: Path) -> str:
    # Detectors often mistake a few Western accents for another code page, so these come first.
    western = sample.decode("cp1252", "replace")
    if 20 * len(_NOT_WESTERN.findall(western)) < _count_non_ascii(western):
        return "cp1252"

    from charset_normalizer import from_bytes

    # Among equally good readings, prefer one that does not look garbled.
    guess = min(
        from_bytes(sample, cp_isolation=_LEGACY),
        key=lambda match: (match.chaos, len(_GARBLED.findall(str(match)))),
        default=None,
    )
    if guess is None:
        raise InputError(f"Cannot tell the encoding of {path}. Save it as UTF-8.")
    warnings.warn(
        f"{path} was read as {guess.encoding}, which is a guess. Save it as UTF-8 to be sure.",
        stacklevel=1,
    )
    return guess.encoding
