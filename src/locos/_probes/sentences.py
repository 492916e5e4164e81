"""Where sentences begin and end."""

from itertools import pairwise

import regex

from locos._probes.probe import Span

BLANK_LINE = regex.compile(r"\n[^\S\n]*\n|\u2029")

_CLOSERS = r"""["'”’“»«›)\]_*]*+(?:[^\S\n]»(?!\w))?"""
# Titles and the like come before a name or a number, so a capital after them proves nothing.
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
# Signs of code, tables and settings. Prose has them too, but seldom on two lines running.
_NOT_PROSE = regex.compile(r"[={}|]|\S\t|\w\(|\p{L},\w|^\W*[\w .-]{1,30}: |[:;]\s*$|^\W*$")


def sentence_spans(text: str) -> list[Span]:
    """Character spans that cover all of the text but the whitespace between sentences.

    A line break ends a sentence in lists, records and code, but not in prose wrapped by hand.
    """
    ends = {match.end() for match in _END.finditer(text)} | {len(text)}
    for block in _BLOCK.finditer(text) if "\n" in text else ():
        inside, breaks = _by_lines(block[0], block.start())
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


def _by_lines(block: str, at: int) -> tuple[set[int], set[int]]:
    """The places in a run of lines at which no sentence ends, and those at which one does."""
    lines = block.removesuffix("\n").split("\n")
    width = max(map(len, lines))
    has_sentences = _END.search(f"{block} A") or block.rstrip().endswith((":", ",", "—"))
    # One line that begins with "2." or a dash may just have been wrapped there.
    is_list = sum(map(bool, map(_BULLET.match, lines))) > 1 or _BULLET.match(block)
    inside, breaks = set[int](), set[int]()
    for line, below in pairwise([*lines, ""]):
        record, bullet = _RECORD.match(line), is_list and _BULLET.match(line)
        inside.update(range(at + 1, at + (len(line) if record else bullet.end() if bullet else 0)))
        at += len(line) + 1
        # After a heading or an item, a line starts afresh though its first word had room above.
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
