"""Where sentences begin and end."""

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


def sentence_spans(text: str) -> list[Span]:
    """Character spans that cover all of the text but the whitespace between sentences."""
    spans = []
    start = 0
    for end in (*(match.end() for match in _END.finditer(text)), len(text)):
        piece = text[start:end]
        if sentence := piece.strip():
            first = end - len(piece.lstrip())
            spans.append((first, first + len(sentence)))
        start = end
    return spans
