"""Finds phrases in a text and splits it into words and sentences, in any script."""

import unicodedata
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from itertools import pairwise

import regex

from locos._text.probe import Span

# --- Phrases, whatever their case, spacing or normal form ---

# Scripts without spaces between words; Korean joins its particles to the word before.
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}ー\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"
_LETTER = rf"[[\p{{L}}\p{{N}}\p{{M}}]--{_UNSPACED}]"
_IS_LETTER = regex.compile(_LETTER, regex.V1).match
_WORD = regex.compile(rf"{_LETTER}+|[{_UNSPACED}&&[\p{{L}}\p{{N}}]]\p{{M}}*", regex.V1)
_PIECE = regex.compile(r"\s+|\X")
_GROUPED = regex.compile(r"(?<!\d|\d[.,])[1-9]\d{0,2}(?:(,)\d{3})+(?!,?\d)")
_ASCII_PUNCTUATION = str.maketrans(
    dict.fromkeys("‘’‚‛ʼ´′", "'")
    | dict.fromkeys("“”„‟«»″", '"')
    | dict.fromkeys("‐‑‒–—−", "-")
    | dict.fromkeys("\u00ad\u200b\u2060\ufeff", "")
)


def fold(text: str) -> str:
    """Normalise case, spacing, Unicode form and thousands separators, for comparing phrases."""
    return " ".join(_caseless(ungrouped(text)).split())


def ungrouped(text: str) -> str:
    """Remove thousands separators: 4,812 becomes 4812."""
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
        if folded and folded in text and _whole_word_pattern(folded).search(text):
            yield phrase


def find(text: str, phrase: str, *, whole: bool = False, keep_case: bool = False) -> Iterator[Span]:
    """Every occurrence, overlapping ones too, as offsets into the text as given."""
    convert = _normalised if keep_case else _caseless
    phrase = " ".join(_normalised(phrase).split()) if keep_case else fold(phrase)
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
        if not whole or _whole_word_pattern(phrase).match(folded, start):
            yield origins[start][0], origins[start + len(phrase) - 1][1]
        start = folded.find(phrase, start + 1)


def _normalised(text: str) -> str:
    return (
        text
        if text.isascii()
        else unicodedata.normalize("NFKC", text.translate(_ASCII_PUNCTUATION))
    )


def _caseless(text: str) -> str:
    if text.isascii():
        return text.lower()
    # Turkish İ folds to i and a combining dot.
    return unicodedata.normalize("NFKC", _normalised(text).casefold()).replace("i\u0307", "i")


_fold_phrase = lru_cache(maxsize=4096)(fold)


@lru_cache(maxsize=4096)
def _whole_word_pattern(phrase: str) -> regex.Pattern[str]:
    """Matches a folded phrase or its plural, but not inside a longer word or number."""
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


# --- Where sentences begin and end ---

BLANK_LINE = regex.compile(r"\n[^\S\n]*\n|\u2029")

_CLOSERS = r"""["'”’“»«›)\]_*]*+(?:[^\S\n]»(?!\w))?"""
# Titles and the like come before a name or a number, so a capital after them starts no sentence.
_ABBREVIATIONS = (
    "Mr|Mrs|Ms|Messrs|Dr|Prof|St|Mt|Capt|Col|Gen|Lt|Sgt|Rev|Hon|Mme|Mlle|Sr|Sra|Hr|Fr|Nr"
    r"|vs|cf|e\.g|i\.e|ул|им|проф|тов|т\.\s?е|(?<!\d\s?)г"
)
_INITIAL = r"(?!I\.)\p{Lu}\p{M}*"
_FULL_STOP = rf"(?<!(?<![\w'’°])(?:{_ABBREVIATIONS}|{_INITIAL}))\.(?!(?<=\b(?:No|Fig|pp?)\.)\s+\d)"
_END = regex.compile(
    rf"""
      (?=[.!?…؟।]) (?<![.!?…]) (?:{_FULL_STOP}|[!?…؟।]) [.!?…]*+ {_CLOSERS}
      (?= \s++ (?![\s\p{{Pd}}]*+[\p{{Ll}}.]) | (?<=[!?])[\p{{Han}}\p{{Hiragana}}\p{{Katakana}}] )
    | [。！？｡]++ [」』”’）】》"]*+ (?! (?<=[」』])(?:と|って) )
    | {BLANK_LINE.pattern}
    """,
    regex.VERBOSE,
)
_BLOCK = regex.compile(r"(?m)(?:^[^\S\n]*+\S.*+\n?)+")
_BULLET = regex.compile(r"\s*(?:[-*+•‣▪]|#+|\(?(?:\d{1,3}|[a-z])[.)])[^\S\n]")
# A line of JSON or of a log is one statement, whatever full stops it holds.
_RECORD = regex.compile(
    r"""\s*(?:\[?\{\s*["']|\[?(?:\d{4}[-/]\d\d[-/]\d\d[ T]|\w{3} +\d+ )?\d\d:\d\d:\d\d"""
    r"|\[?(?:TRACE|DEBUG|INFO|WARN(?:ING)?|ERROR|FATAL)\b)"
)
# Signs of code, tables and settings. Prose seldom has them on two consecutive lines.
_NOT_PROSE = regex.compile(r"[={}|]|\S\t|\w\(|\p{L},\w|^\W*[\w .-]{1,30}: |[:;]\s*$|^\W*$")


def _fixed_ends(text: str) -> set[int]:
    """For probes. A stored run is resumed on the same cuts, so no library may decide them."""
    return {match.end() for match in _END.finditer(text)}


def sentence_spans(text: str, find_ends: Callable[[str], set[int]] = _fixed_ends) -> list[Span]:
    """Character spans that cover all of the text but the whitespace between sentences.

    A line break ends a sentence in lists, records and code, but not in prose wrapped by hand.
    """
    ends = find_ends(text) | {len(text)}
    for block in _BLOCK.finditer(text) if "\n" in text else ():
        inside, breaks = _line_boundaries(block[0], block.start())
        ends -= inside
        ends |= breaks
    spans = []
    start = 0
    for end in sorted(ends):
        piece = text[start:end]
        if sentence := piece.strip():
            first = end - len(piece.lstrip())
            spans.append((first, first + len(sentence)))
        start = end
    return spans


def _line_boundaries(block: str, at: int) -> tuple[set[int], set[int]]:
    """For a block of lines at offset ``at``: where no sentence may end, and where one must."""
    lines = block.removesuffix("\n").split("\n")
    width = max(map(len, lines))
    has_sentences = _END.search(f"{block} A") or block.rstrip().endswith((":", ",", "—"))
    # One line that begins with "2." or a dash may just have been wrapped there.
    is_list = sum(map(bool, map(_BULLET.match, lines))) > 1 or _BULLET.match(block)
    inside, breaks = set[int](), set[int]()
    for line, below in pairwise([*lines, ""]):
        record, bullet = _RECORD.match(line), is_list and _BULLET.match(line)
        unsplit = len(line) if record else bullet.end() if bullet else 0
        inside.update(range(at + 1, at + unsplit))
        at += len(line) + 1
        # A list item or a heading: the next word would have fitted, so this line was not wrapped.
        is_whole = bullet or len(line) + len(below.partition(" ")[0]) < width / 2
        if (
            not has_sentences
            or record
            or _RECORD.match(below)
            or (is_list and _BULLET.match(below))
            or (_NOT_PROSE.search(line) and _NOT_PROSE.search(below))
            or (is_whole and below[:1].isupper())
        ):
            breaks.add(at - 1)
    return inside, breaks
