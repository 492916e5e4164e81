"""Finding a phrase in a text as a reader would, whatever its case, spacing or normal form."""

import unicodedata
from collections.abc import Iterable, Iterator
from functools import lru_cache

import regex

from locos._probes.probe import Span

# Scripts without spaces between words; Korean joins its particles to the word before.
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}ー\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"
_LETTER = rf"[[\p{{L}}\p{{N}}\p{{M}}]--{_UNSPACED}]"
_IS_LETTER = regex.compile(_LETTER, regex.V1).match
_WORD = regex.compile(rf"{_LETTER}+|[{_UNSPACED}&&[\p{{L}}\p{{N}}]]\p{{M}}*", regex.V1)
_PIECE = regex.compile(r"\s+|\X")
_GROUPED = regex.compile(r"(?<!\d|\d[.,])[1-9]\d{0,2}(?:(,)\d{3})+(?!,?\d)")
_PLAIN = str.maketrans(
    dict.fromkeys("‘’‚‛ʼ´′", "'")
    | dict.fromkeys("“”„‟«»″", '"')
    | dict.fromkeys("‐‑‒–—−", "-")
    | dict.fromkeys("\u00ad\u200b\u2060\ufeff", "")
)


def fold(text: str) -> str:
    """The form in which two spellings of one phrase are equal."""
    return " ".join(_caseless(ungrouped(text)).split())


def ungrouped(text: str) -> str:
    """With 4,812 as 4812."""
    return _GROUPED.sub(lambda number: number[0].replace(",", ""), text) if "," in text else text


def words(text: str) -> list[str]:
    """Caseless words. In a script without spaces, each character is one."""
    return _WORD.findall(_caseless(text))


def mentions(text: str, phrases: Iterable[str]) -> bool:
    """Whether any phrase occurs as whole words, perhaps in the plural or the possessive."""
    return any(mentioned(text, phrases))


def mentioned(text: str, phrases: Iterable[str]) -> Iterator[str]:
    """Those of the phrases that the text mentions."""
    text = fold(text)
    for phrase in phrases:
        folded = _fold_phrase(phrase)
        if folded and folded in text and _whole(folded).search(text):
            yield phrase


def find(text: str, phrase: str, *, whole: bool = False, keep_case: bool = False) -> Iterator[Span]:
    """Every occurrence, overlapping ones too, as offsets into the text as given."""
    convert = _plain if keep_case else _caseless
    phrase = " ".join(_plain(phrase).split()) if keep_case else fold(phrase)
    commas = set() if keep_case else {at for n in _GROUPED.finditer(text) for at in n.starts(1)}
    if not phrase:
        return
    # Folding changes lengths, so each folded character remembers where it came from.
    characters: list[str] = []
    origins: list[Span] = []
    for piece in _PIECE.finditer(text):
        for character in "" if piece.start() in commas else convert(piece[0]):
            if not character.isspace():
                characters.append(character)
                origins.append(piece.span())
            elif characters and characters[-1] != " ":
                characters.append(" ")
                origins.append(piece.span())
    folded = "".join(characters)
    start = folded.find(phrase)
    while start >= 0:
        if not whole or _whole(phrase).match(folded, start):
            yield origins[start][0], origins[start + len(phrase) - 1][1]
        start = folded.find(phrase, start + 1)


def _plain(text: str) -> str:
    return text if text.isascii() else unicodedata.normalize("NFKC", text.translate(_PLAIN))


def _caseless(text: str) -> str:
    if text.isascii():
        return text.lower()
    # Turkish İ folds to i and a combining dot.
    return unicodedata.normalize("NFKC", _plain(text).casefold()).replace("i\u0307", "i")


_fold_phrase = lru_cache(maxsize=4096)(fold)


@lru_cache(maxsize=4096)
def _whole(phrase: str) -> regex.Pattern[str]:
    before = f"(?<!{_LETTER})" if _IS_LETTER(phrase[0]) else ""
    after = f"(?!{_LETTER}|'t\\b)" if _IS_LETTER(phrase[-1]) else ""
    if phrase[0].isdigit():
        before += r"(?<!\d[.,]|(?:^| )[-.])"
    if phrase[-1].isdigit():
        after += r"(?![.,]\d)"
    elif after and len(phrase) > 2:  # "as" is no plural of "a"
        plural = "e?s" if phrase.endswith(("s", "x", "z", "ch", "sh", "o")) else "s"
        after = f"(?:{plural})?{after}"
    return regex.compile(before + regex.escape(phrase) + after, regex.V1)
