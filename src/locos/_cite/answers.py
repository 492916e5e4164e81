"""Cuts an answer in Markdown into statements, and finds what each claims and the marks it has.

A *statement* is a sentence, a table's row or a block of code in the answer. *Sentence* alone means
one of the passages. A *mark* is a reference to a passage, such as [2].
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Literal, NamedTuple

import regex
import sentencex
from markdown_it import MarkdownIt

from locos._cite.documents import Passage
from locos._text.encoding import THINKING_MARKS
from locos._text.probe import Span
from locos._text.words import sentence_spans

# A phrase answers the question without a whole sentence. Code and a bare "yes" stay unchecked.
Kind = Literal["claim", "phrase", "no-claim", "unchecked"]


class Mark(NamedTuple):
    span: Span
    # Counted from 0. None stands for a number that no passage has.
    passages: list[int | None]
    is_plain: bool


class Statement(NamedTuple):
    # Character offsets into the answer, with its marks.
    span: Span
    # What it asserts, in plain text for the checker.
    claim: str
    kind: Kind
    marks: Sequence[Mark] = ()


_MARKDOWN = MarkdownIt("commonmark", {"html": False}).enable("table")
_OPENS, _CLOSES = (
    "|".join(map(regex.escape, x)) for x in zip(*THINKING_MARKS.items(), strict=True)
)
# A chat template may have opened the first block, and a token limit may have cut the last.
THINKING = regex.compile(
    rf"(?s)(?:\A(?!.*?(?:{_OPENS}))(?=.*?(?<!`)(?:{_CLOSES}))|(?<!`)(?:{_OPENS})).*?(?:{_CLOSES}|\Z)"
)
_CODE_OR_ADDRESS = regex.compile(r"(`+).+?\1|(?<=\])\([^\s)]*\)|https?://\S*[\w/]")
_SOURCE = r"(?:source|passage|doc(?:ument)?|context|ref(?:erence)?|cit(?:e|ation))s?"
_RANGE = r"(?P<numbers>\d{1,3}(?: ?[-–] ?\d{1,3})?)"
_NUMBERS = rf"{_RANGE}(?:(?:[,;&]|,? and) ?(?:{_SOURCE} ?)?{_RANGE})*"
# Such as [2], [^2], [1, 3], [[2]](url), [Source 2], [kb-41], 【2】 and (see passage 2).
_MARK = (
    rf"\[(?P<twice>\[)?(?:\^|{_SOURCE}[:_ ]*)?(?:{_NUMBERS}|(?P<name>\L<names>)(?!\]\())"
    r"\](?(twice)\])(?:\([^\s)]*\))?(?:,(?= ?\[))?"
    rf"|【{_NUMBERS}(?:[:†][^】]*)?】|\( ?(?:[a-z]+:? ){{0,3}}{_SOURCE}:? ?{_NUMBERS}\)"
)
# A mark with no word, link or footnote to lose.
_PLAIN = regex.compile(rf"(?i)[\[(【]+(?=.*\d)(?:{_SOURCE}|and|[\d\s:†_,;&–-])+[\])】]+,?")
_STRUCK = regex.compile(r"(?s)~~\S.*?~~")
# sentencex cuts inside "ASP.NET", and does not cut after a closing bracket.
_INSIDE_WORD = regex.compile(r"(?<=[!-~])[0-9A-Za-z]")
_AFTER_BRACKET = regex.compile(r"[.!?]\)(?=\s+\p{Lu})")
# As in the '90s, or 5" tall.
_NOT_A_QUOTE = regex.compile(r"""(?<!\w)"[^"\n]*"(*SKIP)(*FAIL)|'(?=\d0s)|(?<=\d)\"""")
_ENCLOSING = regex.compile(r"""[\p{Ps}\p{Pe}\p{Quotation_Mark}<>`]""")
_CLOSERS = regex.compile(f"{_ENCLOSING.pattern}*")
_LONGEST = 600
_STOP = r"\p{Sentence_Terminal}"

_TEXTS = (
    r"\b(?:(?:the|these|this|one|some|(?:an)?other|given|provided|above|first|second|third) )*"
    rf"(?:{_SOURCE}|texts?|information)(?: {_NUMBERS})?(?: provided| given| above)?"
)
# Words around a claim that are no part of it.
_PREAMBLE = regex.compile(
    r"(?i)^(?:(?:yes|no|sure|however|therefore|additionally|also|overall|finally|lastly|so), "
    r"|(?:unfortunately|(?:I(?: am|'m) )?sorry|I apologi[sz]e),(?: but)? |here\b[^:\d]*: "
    r"|(?:(?:thanks for \w+|I hope \w+ helps),(?: and)?|(?:happy to \w+|remember) that) "
    r"|in (?:summary|conclusion|short|addition), |(?:the )?answer(?: to the question)?(?: is)?: "
    rf"|(?:please )?note(?::| that) |it(?:'s| is) \w+ (?:noting|to note) that |{_TEXTS}: "
    rf"|(?:based on|according to|as \w+ in|from|in) (?:the information \w* ?in )?{_TEXTS}, "
    rf"|{_TEXTS} (?:also )?(?:\w+ that|says?|states?|mentions?|suggests?) )+"
    rf"|,? (?:according to|as \w+ in) {_TEXTS}(?=[,.:]|$)|^according to, "
)
# How courtesies and refusals begin.
_OPENING = regex.compile(
    r"(?i)(?P<refusal>there is (?:no|not enough) (?:\w+ )?(?:information|mention)|unable to answer"
    r"|I (?:could|can|do|did)(?: ?not|n?'t) (?:find|know|answer|tell|say|see|provide|have)"
    rf"|{_TEXTS} (?:do|does|did)(?: not|n't) (?:provide|contain|mention|say|specify|give|include))"
    rf"|(?:{_TEXTS}|sure|certainly|of course|ok|okay|hello|hi|\w+ question)?\W*$|I can help"
    r"|(?:if [^,]*, )?(?:please )?(?:let me know|feel free|good luck|thank you|thanks for)"
    r"|(?:I(?: am|'m|'d be)? )?(?:sorry|apologi.e|hope \w+|unable to|not (?:sure|able)|happy to)"
)
_FUNCTION_WORDS = regex.compile(
    rf"(?i)\b(?:{_TEXTS}|I|me|your?|we|s?he|it|they|this|that|there|an?|the|and|or|if|to|for|with"
    r"|on|in|about|is|are|was|were|do|does|did|can|cannot|should|have|has|not|\w+n't"
    r"|yes|no|true|false|correct|absolutely|any\w*|else|more|other|further|need|questions?|ask\w*"
    r"|answer|find|help\w*|assist\w*|based|enough|please)\b|'\w+|\W"
)
_SECOND_CLAUSE = regex.compile(r"(?i)^(?:to|for|if) [^,]*,(*SKIP)(*F)|[,;—]|: | but |know that ")
_LEAD_IN = regex.compile(r"(?i)\b(?:(?:here|follow\w*|below)\b.*|includes?|are|is|by|to):$")
# A heading such as "Basic plan", and its last word. "Steps" and the like name no subject.
_SUBJECT = regex.compile(
    rf"(?i)(?!.*\b(?:{_SOURCE}|step|answer|summary|note|tip|instruction|direction|ingredient|method"
    r"|option|example|here|include|how|what|is|are)s?\b)((?:\S+ ){0,3}(\w+)):?"
)
_PHRASE = regex.compile(r"\S+(?: \S+)?|\S+ \S+ \S+(?<![.!])")
_UNFINISHED = regex.compile(r"(?i)(?!.*\b(?:here|follow|below)).* .*:$")
_BOLD = regex.compile(r"\*\*[^*]+(?<![.!])\*\*")
_BIBLIOGRAPHY = regex.compile(rf"(?i){_SOURCE}:?$")


def sentences_of(text: str) -> list[Span]:
    """The sentences of a passage, in any script."""
    return sentence_spans(text, _sentence_ends)


def _sentence_ends(text: str) -> set[int]:
    ends = {match.end() for match in _AFTER_BRACKET.finditer(text)}
    for found in sentencex.get_sentence_boundaries("en", _NOT_A_QUOTE.sub("x", text)):
        start, sentence = found["start_index"], found["text"].rstrip()
        ends.add(start + len(sentence))
        # sentencex never cuts between quotes or brackets, however far apart they are.
        if len(sentence) > _LONGEST and _ENCLOSING.search(sentence):
            inner = _sentence_ends(_ENCLOSING.sub(" ", sentence))
            ends |= {next(_CLOSERS.finditer(text, start + end)).end() for end in inner}
    return {end for end in ends if not _INSIDE_WORD.match(text, end)}


def statements_of(answer: str, passages: Sequence[Passage] = ()) -> list[Statement]:
    """In order. Thinking and the markup between blocks belong to no statement."""
    text = THINKING.sub(lambda thought: "\n" * len(thought[0]), answer)
    lines = [line.span() for line in regex.finditer(r"(?<![^\r\n])(?!(?<=\r)\n)[^\r\n]*", text)]
    tokens, found = _MARKDOWN.parse(text), list[Statement]()
    header, lead_in, subjects = list[str](), "", dict[int, str]()
    known = " ".join(f"{each.title or ''} {each.text}" for each in passages).casefold()
    for at, token in enumerate(tokens):
        own = lines[slice(*token.map)] if token.map else []
        if token.type in ("fence", "code_block") and token.content.strip():
            places = _places(text, own[token.type == "fence" :], token.content)
            found.append(Statement((places[0][0], places[-1][1]), "", "unchecked"))
        elif token.type == "tr_open":
            end = next(i for i in range(at, len(tokens)) if tokens[i].type == "tr_close")
            cells = [cell.content for cell in tokens[at:end] if cell.type == "inline"]
            if tokens[at + 1].type == "th_open":
                header = cells
            elif any(cells):
                row = _row(text, own[0], header, cells, passages)
                found.append(row._replace(claim=_about(row.claim, subjects.values())))
        elif token.type.endswith("list_close") and not token.level:
            subjects = {depth: name for depth, name in subjects.items() if depth < 7}
        elif token.type == "inline" and tokens[at - 1].type in ("paragraph_open", "heading_open"):
            is_item = token.level > 1
            is_bold = at + 2 < len(tokens) and _BOLD.fullmatch(token.content) and not is_item
            is_title = bool(is_bold) or tokens[at - 1].type == "heading_open"
            is_label = is_title or (token.content.rstrip("*").endswith(":") and not is_item)
            # Headings are at depths 1 to 6, other labels at 7, and paragraphs and items below.
            depth = int(tokens[at - 1].tag[1:] or (7 if is_label else 7 + token.level))
            subjects = {outer: name for outer, name in subjects.items() if outer < depth}
            for span, claim, marks in _prose(text, _places(text, own, token.content), passages):
                kind, name = _kind(claim, is_title, known), _SUBJECT.fullmatch(claim)
                is_listed = _BIBLIOGRAPHY.match(lead_in) and (is_item or marks)
                if is_listed or token.content.startswith("[^"):
                    kind = "no-claim"
                elif not is_item:
                    lead_in = claim if is_title or claim.endswith(":") else ""
                elif _UNFINISHED.match(lead_in) and _PHRASE.fullmatch(claim):
                    claim = f"{lead_in} {claim}"  # "Symptoms include:", then "- Bloating".
                before = found[-1].claim if found and regex.match(r"(Its?|They)\b", claim) else ""
                titles = [p.title for p in passages if p.title and p.title in before]
                about = subjects.values() or titles[:1]
                found.append(Statement(span, _about(claim, about), kind, marks))
                if name and name[2].casefold() in known:
                    subjects[depth] = name[1]
    if len(found) == 1 and found[0].kind == "claim" and _PHRASE.fullmatch(found[0].claim):
        return [found[0]._replace(kind="phrase")]
    return found


def _about(claim: str, subjects: Iterable[str]) -> str:
    return ": ".join([*(name for name in subjects if name.lower() not in claim.lower()), claim])


def _places(text: str, lines: Sequence[Span], content: str) -> list[Span]:
    """Where each line of a block's content lies. markdown-it gives only the block's lines."""
    parts = zip(lines, map(str.strip, content.split("\n")), strict=False)
    starts = [(max(text.rfind(part, *line), line[0]), part) for line, part in parts if part]
    return [(start, start + len(part)) for start, part in starts]


def _prose(
    text: str, lines: Sequence[Span], passages: Sequence[Passage]
) -> Iterator[tuple[Span, str, list[Mark]]]:
    """A paragraph's statements. They are cut on a copy in which markup cannot mislead the cut."""
    if not lines:
        return
    first, last = lines[0][0], lines[-1][1]
    marks = _marks(text, (first, last), passages)
    bare = _STRUCK.sub(lambda struck: " " * len(struck[0]), text[first:last])
    gaps = [(above[1], below[0]) for above, below in pairwise(lines)]
    for (start, end), filler in [*((m.span, " ") for m in marks), *((gap, "\n") for gap in gaps)]:
        bare = bare[: start - first] + filler.rjust(end - start) + bare[end - first :]
    plain = regex.sub(
        r"(?m)[*_]|\\$", " ", _CODE_OR_ADDRESS.sub(lambda code: "X" * len(code[0]), bare)
    )
    cuts = {first + end for _, end in sentences_of(plain)}
    cuts |= {first + match.start() for match in regex.finditer(r"(?<=:) *\n", plain)}
    for mark in marks:  # A mark after a full stop ends a statement, unless as in "et al. [1] say".
        before, after = plain[: mark.span[0] - first].rstrip(), plain[mark.span[1] - first :]
        if regex.search(rf"{_STOP}$", before) and not after.lstrip()[:1].islower():
            cuts.add(first + len(before))
    start, ends_of_marks = first, {mark.span[0]: mark.span[1] for mark in marks}
    for end in sorted(cuts):
        # Closing emphasis and marks belong to the statement before them.
        while tail := regex.compile(r"[*_]+|[ \t]*(?=[\[(【])").match(text, end, last):
            if tail.end() in ends_of_marks:
                end = ends_of_marks[tail.end()]
            elif tail[0].strip():
                end = tail.end()
            else:
                break
        if end > start:
            own = [mark for mark in marks if start <= mark.span[0] < end]
            yield (start, end), _plain(bare[start - first : end - first]), own
            rest = (max(a, end) for a, b in lines if b > end)
            start = next(regex.finditer(r"(?:\s|\\\n)*", text, pos=next(rest, last))).end()


def _row(
    text: str, line: Span, header: list[str], cells: list[str], passages: Sequence[Passage]
) -> Statement:
    span = next(regex.compile(r"[^\s|>](?:.*[^\s|])?").finditer(text, *line)).span()
    marks = _marks(text, span, passages)
    values = [f"{name}: {cell}" for name, cell in zip(header, cells, strict=True) if cell]
    claim = f"{cells[0]} {', '.join(values[bool(cells[0]) :])}"  # Express Cost: 12 euros
    for mark in marks:
        claim = claim.replace(text[slice(*mark.span)], "")
    return Statement(span, _plain(_STRUCK.sub("", claim)), "claim", marks)


def _marks(text: str, span: Span, passages: Sequence[Passage]) -> list[Mark]:
    names = {name.casefold(): n for n, p in enumerate(passages) for name in (p.title, p.id) if name}
    pattern = regex.compile(rf"(?fi)(`+|~~).+?\1(*SKIP)(*FAIL)|{_MARK}", names=[*names] or ["\0"])
    found, known = [], "\0".join(each.text for each in passages)
    for match in pattern.finditer(text, *span):
        ranges = [regex.findall(r"\d+", part) for part in match.captures("numbers")]
        numbers = [n for own in ranges for n in range(int(own[0]), int(own[-1]) + 1)]
        named = [n - 1 if 0 < n <= len(passages) else names.get(str(n)) for n in numbers]
        # These are values: items[0], [10, 20], an answer that is just [2], and a passage's own.
        is_value = 0 in numbers or named.count(None) > 1 or match[0] == text.strip()
        with_word = next(regex.finditer(r"(?r)\S*\s*$", text[: match.start()]))[0] + match[0]
        if not is_value and with_word not in known:
            is_plain = bool(_PLAIN.fullmatch(match[0])) and match[0] not in known
            named = named or [names.get((match["name"] or "").casefold())]
            found.append(Mark(match.span(), named, is_plain))
    return found


def _plain(markdown: str) -> str:
    parts = _MARKDOWN.parseInline(markdown)[0].children or []
    text = "".join(" " if part.type.endswith("break") else part.content for part in parts)
    text = regex.sub(r"\*\*|^\*|\*$|\s+(?=[.,;:!?](?:\s|$))", "", text).replace("’", "'")
    return _PREAMBLE.sub("", " ".join(text.split()))


def _kind(claim: str, is_title: bool, known: str) -> Kind:
    """Only what is wholly a courtesy, refusal, question, lead-in or label claims nothing."""
    opening, is_simple = _OPENING.match(claim), not _SECOND_CLAUSE.search(claim)
    words = _FUNCTION_WORDS.sub(" ", claim[opening.end() if opening else 0 :]).casefold().split()
    has_figure = regex.search(r"\d(?!\d*[.:)])", claim)
    if opening and not regex.search(r", but\b|;", claim):
        # A refusal may be false if the passages have every word of its topic.
        is_empty = opening["refusal"] and is_simple and not all(word in known for word in words)
    elif regex.search(r"[?？؟]\W*$", claim) or (_LEAD_IN.search(claim) and not has_figure):
        is_empty = is_simple
    elif (is_title or claim.endswith((":", "："))) and not has_figure:
        is_empty = len(words) < 3 and not regex.match(r"(?i)free |no |.* (?:is|are|can)\b", claim)
    else:  # "Yes, you can!" leaves its claim to the question.
        return "claim" if words else "unchecked"
    return "no-claim" if is_empty or not words else "unchecked"
