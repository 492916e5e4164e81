"""A user's text file as a string, in whatever encoding it was saved."""

import codecs
import logging
from pathlib import Path

import regex

from locos._errors import InputError

MAX_FILE_BYTES = 512 * 2**20

_SNIFF_BYTES = 4096
# UTF-32 first: its little-endian mark begins with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_BINARY_STARTS = (b"%PDF-", b"PK\x03\x04", b"\x1f\x8b", b"PAR1", b"\xd0\xcf\x11\xe0", b"\x89PNG")
_LEGACY = ["cp1252", "cp1250", "cp1251", "koi8_r", "mac_roman", "cp932", "euc_jp", "gb18030"]
_LEGACY += ["big5", "cp949"]
# What other encodings look like when read as Windows-1252: long runs of accents and symbols,
# or a symbol or an accented capital inside a word.
_NOT_WESTERN = regex.compile(
    r"[^\x00-\x7f\xa0‘’“”«»–—…]{4}|\p{Ll}[À-ÖØ-ÞŠŒŽŸ]|\p{L}[\x80-\xbf--[\xa0\xad´·]]\p{Ll}",
    regex.V1,
)
_SAVE_AS_UTF8 = "Save it as UTF-8 text."

log = logging.getLogger(__name__)


class NotTextError(InputError):
    """The file is binary."""


def read_text(path: Path) -> str:
    """The file's text, without a byte-order mark and with every line ending as \\n."""
    try:
        with path.open("rb") as file:
            head = file.read(_SNIFF_BYTES)
            encoding = _unicode_encoding(head, path)
            _check_size(path.stat().st_size, path)
            data = bytearray(head)
            while chunk := file.read(2**20):  # A pipe has no size to check beforehand.
                data += chunk
                _check_size(len(data), path)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    text = _decode(data, encoding, path)
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def _check_size(size: int, path: Path) -> None:
    if size > MAX_FILE_BYTES:
        raise InputError(
            f"{path} is over the limit of {MAX_FILE_BYTES // 2**20} MiB. Use a part of it."
        )


def _unicode_encoding(head: bytes, path: Path) -> str | None:
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return encoding
    if not head.startswith(_BINARY_STARTS):
        if b"\0" not in head:
            return None
        # Without a mark, UTF-16 shows in the zero half of each space, comma and Latin letter.
        even, odd = head[::2].count(0), head[1::2].count(0)
        encoding = "utf-16-be" if even > odd else "utf-16-le"
        controls = regex.search(r"[\x00-\x08\x0e-\x19]", head.decode(encoding, "ignore"))
        if max(even, odd) > max(4 * min(even, odd), len(head) // 50) and not controls:
            return encoding
    raise NotTextError(
        f"{path} is not a text file. Unpack an archive, save a workbook as CSV UTF-8, "
        "or save a document as plain text."
    )


def _decode(data: bytearray, encoding: str | None, path: Path) -> str:
    try:
        return data.decode(encoding or "utf-8")
    except UnicodeDecodeError as error:
        if encoding or _mostly_utf8(data):
            line = data[: error.start].decode(encoding or "utf-8", "ignore").count("\n") + 1
            raise InputError(
                f"{path}, line {line}: the file is {(encoding or 'utf-8').upper()}, but a "
                f"character here is not. Retype it. {_SAVE_AS_UTF8}"
            ) from None
    return _decode_legacy(data, path)


def _mostly_utf8(data: bytearray) -> bool:
    text = data.decode("utf-8", "replace")
    broken = text.count("\ufffd")
    return len(text) - len(text.encode("ascii", "ignore")) - broken > broken


def _decode_legacy(data: bytearray, path: Path) -> str:
    # Detectors often mistake a few Western accents for another code page, so these come first.
    western = data.decode("cp1252", "replace")
    if "\ufffd" not in western and not _NOT_WESTERN.search(western):
        return western

    from charset_normalizer import from_bytes

    guess = from_bytes(data, cp_isolation=_LEGACY).best()
    if guess is None:
        raise InputError(f"Cannot tell the encoding of {path}. {_SAVE_AS_UTF8}")
    log.warning("%s is not UTF-8 and was read as %s, which is a guess.", path, guess.encoding)
    return str(guess)
