"""The prose that needles are hidden in."""

from collections.abc import Iterator
from contextlib import suppress
from importlib.resources import files
from pathlib import Path

import regex

from locos._errors import InputError
from locos._probes.sentences import BLANK_LINE, sentence_spans
from locos._probes.text import NotTextError, read_text

_GUTENBERG_START = regex.compile(
    r"^\*{3} ?START OF (?:THE|THIS) PROJECT GUTENBERG[^*]{0,300}\*{3}"
    r"(?:\s*(?:Produced|E-?text prepared) by(?:.+\n)+)?",
    regex.IGNORECASE | regex.MULTILINE,
)
_GUTENBERG_END = regex.compile(
    r"^(?:\*{3} ?)?End of (?:the |this )?Project Gutenberg", regex.IGNORECASE | regex.MULTILINE
)
_CJK = r"[\p{Han}\p{Hiragana}\p{Katakana}ー、，。]"
_WRAP_IN_CJK = regex.compile(rf"(?<={_CJK})\n(?={_CJK})")


def read_filler(path: Path | None, encoding: str | None = None) -> list[list[str]]:
    """Paragraphs of sentences from a text file or a folder of them; None is the built-in text."""
    paragraphs = [
        sentences
        for text in _texts(path, encoding)
        for paragraph in BLANK_LINE.split(_without_gutenberg(text))
        if (sentences := _sentences(paragraph))
    ]
    if not paragraphs:
        raise InputError(f"{path} holds no text. Give a text file, or a folder of text files.")
    return paragraphs


def _texts(path: Path | None, encoding: str | None) -> Iterator[str]:
    if path is None:
        yield (files("locos._probes") / "data" / "filler.txt").read_text(encoding="utf-8")
    elif not path.is_dir():
        yield read_text(path, encoding)
    else:
        for parts in sorted(file.relative_to(path).parts for file in path.rglob("*")):
            file = path.joinpath(*parts)
            is_hidden = any(part.startswith(".") for part in parts)
            if file.is_file() and not is_hidden and file.suffix != ".gz":
                with suppress(NotTextError):
                    yield read_text(file, encoding)


def _without_gutenberg(text: str) -> str:
    # One file may hold several books, each between its own header and licence.
    books = _GUTENBERG_START.split(text)[1:] or [text]
    return "\n\n".join(_GUTENBERG_END.split(book, maxsplit=1)[0] for book in books)


def _sentences(paragraph: str) -> list[str]:
    paragraph = " ".join(_WRAP_IN_CJK.sub("", paragraph).split())
    return [paragraph[start:end] for start, end in sentence_spans(paragraph)]
