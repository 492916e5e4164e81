"""A query's prompt, and where its sentences and statements lie among the tokens.

A *statement* is a sentence of the answer. *Sentence* alone means one of the passages.
"""

import html
import json
import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from operator import itemgetter
from typing import NamedTuple

from jinja2 import TemplateError

from locos._cite.answers import THINKING, sentences_of, statements_of
from locos._cite.documents import Message
from locos._cite.records import Query
from locos._errors import InputError
from locos._text.encoding import Encoder, Trial
from locos._text.probe import Framing, Probe, Span

_BETWEEN_PASSAGES = "\n\n"
# How many characters of markup may stand between a title and its passage.
_TITLE_GAP = 40
# Whitespace, and what JSON, Python's repr and XML make of a character, perhaps more than once.
_ESCAPE = re.compile(
    r"(?P<space>\s++|\\++[nrtf])|(?P<codes>(?:\\++(?:u[0-9a-fA-F]{4}|x[0-9a-f]{2}))++)|\\++|&#?\w+;"
)


class Sentence(NamedTuple):
    passage: int
    # Character offsets into that passage.
    span: Span
    # Of every copy of it in the prompt. A passage's title goes with its first sentence.
    positions: list[int]


class Statement(NamedTuple):
    # Character offsets into the answer.
    span: Span
    positions: range


@dataclass(frozen=True)
class Tokenised:
    query: Query
    # Its tokens end with those of the answer, if there is one. Its context ends with the passages.
    trial: Trial
    # For a query with one passage, the character offsets into it of each of its tokens.
    spans: list[Span]
    sentences: list[Sentence]
    # For each token of the answer, its character offsets into the answer.
    answer_spans: list[Span]
    statements: list[Statement]

    @property
    def answer_start(self) -> int:
        return len(self.trial.tokens) - len(self.answer_spans)


def tokenised(encoder: Encoder, query: Query) -> Tokenised:
    assert not (encoder.thinks and query.answer), "A given answer follows no thinking."
    answer = query.answer or ""
    claims = [claim.span for claim in statements_of(answer, query.passages)]
    # The model would copy from the answer's thinking, and look less at the passages.
    thought = THINKING.match(answer.strip())
    reply = answer.strip()[thought.end() if thought else 0 :].lstrip()
    messages = query.messages or (*query.history, _own_turn(query))
    content = "\n".join(each.content for each in messages)
    probe = Probe("the passages", content, "", (), (), "", reply=reply)
    encoder.require_plausible_length(probe)
    prompt = _rendered(encoder, messages, query.tools)
    search, cuts = _Search(prompt), [sentences_of(text) for text in query.texts]
    copies = _found(search, query, cuts) if query.messages else _placed(prompt, query, cuts)
    typed = [span for each in messages for span in search.spans(each.content)]
    typed += [(bounds[0], bounds[-1]) for own in copies for bounds in own]
    whole, tokens, offsets = encoder.tokenise_chat(prompt, typed, reply)
    # An answer that is still to be written takes at least one token.
    size = len(tokens) + (query.answer is None)
    if encoder.limit and size > encoder.limit:
        raise InputError(
            f"with its answer, the prompt is longer than the model's context: {size:,} tokens "
            f"against {encoder.limit:,}. Nothing is truncated: shorten it, or use another model."
        )
    sentences = [*_sentences(prompt, query, cuts, copies, offsets)]
    first = _covering(offsets, (len(whole) - len(reply), len(whole))).start
    # The prompt ends with the stripped answer, but offsets are into the answer as it was given.
    answer_spans = _within(offsets[first:], len(whole) - len(answer.rstrip()), len(answer))
    own = [_covering(answer_spans, span) for span in claims]
    statements = [
        Statement(span, range(first + at.start, first + at.stop))
        for span, at in zip(claims, own, strict=True)
    ]
    needle = tuple(sorted({at for each in sentences for at in each.positions}))
    context = min(max(needle, default=0) + 1, first - 1)
    trial = Trial(probe, whole, tokens, 0, [], needle, needle, (), (), context)
    spans = []
    if len(copies) == 1 and copies[0]:
        origin = copies[0][0][0] - cuts[0][0][0]
        spans = _within([offsets[at] for at in needle], origin, len(query.texts[0]))
    return Tokenised(query, trial, spans, sentences, answer_spans, statements)


def _within(offsets: Sequence[Span], origin: int, size: int) -> list[Span]:
    """Offsets into the prompt as offsets into the ``size`` characters from ``origin`` on."""
    return [(max(start - origin, 0), min(end - origin, size)) for start, end in offsets]


def _covering(offsets: Sequence[Span], span: Span) -> range:
    """The tokens that overlap these characters."""
    begin = bisect_right(offsets, span[0], key=itemgetter(1))
    return range(begin, bisect_left(offsets, span[1], key=itemgetter(0)))


def _blocks(query: Query) -> list[str]:
    return [f"{each.title}\n{each.text}" if each.title else each.text for each in query.passages]


def _own_turn(query: Query) -> Message:
    question = Framing().after.format(question=query.question.strip())
    return Message("user", (_BETWEEN_PASSAGES.join(_blocks(query)).strip() + question).lstrip())


def chat_prompt(
    encoder: Encoder, messages: Sequence[Message], tools: str
) -> tuple[str, list[Span]]:
    """The prompt, and where the messages' own texts are in it."""
    search = _Search(prompt := _rendered(encoder, messages, tools))
    return prompt, [span for each in messages for span in search.spans(each.content)]


def _rendered(encoder: Encoder, messages: Sequence[Message], tools: str) -> str:
    """The prompt. What the chat template rejects or leaves out is refused."""
    turns, listed = [each.for_template() for each in messages], json.loads(tools or "null")
    try:
        prompt = encoder.chat(turns, listed)
        ignored = ["`tools`"] if listed and prompt == encoder.chat(turns) else []
        plain = [{key: turn[key] for key in turn.keys() - {"tool_calls"}} for turn in turns]
        if any(turn.get("tool_calls") for turn in turns) and prompt == encoder.chat(plain, listed):
            ignored.append("`tool_calls`")
        for at, each in enumerate(messages):
            # A template may rewrite a message, as it does to take out earlier thinking.
            if each.content.strip() not in prompt:
                other = [*turns[:at], turns[at] | {"content": "?"}, *turns[at + 1 :]]
                ignored += [f"the {each.role} message"] * (prompt == encoder.chat(other, listed))
    except (TemplateError, TypeError, ValueError) as error:
        raise InputError(f"the model's chat template rejects the messages: {error}") from None
    if ignored:
        raise InputError(
            f"the model's chat template ignores {ignored[0]}. Leave it out, or use another model."
        )
    return prompt


# A copy of a passage in the prompt: where each of its sentences starts, and where the last ends.
_Bounds = list[int]


def _placed(prompt: str, query: Query, cuts: list[list[Span]]) -> list[list[_Bounds]]:
    """By passage, its one copy in the prompt that we built."""
    blocks, start = _blocks(query), prompt.rfind(_own_turn(query).content.strip())
    if start < 0:
        raise InputError("the chat template changes the passages, so they cannot be located.")
    joined = _BETWEEN_PASSAGES.join(blocks)
    start -= len(joined) - len(joined.lstrip()) + len(_BETWEEN_PASSAGES)
    ends = [*accumulate((len(_BETWEEN_PASSAGES + block) for block in blocks), initial=start)][1:]
    return [
        [[end - len(text) + at for at in _edges(own)]] if own else []
        for text, end, own in zip(query.texts, ends, cuts, strict=True)
    ]


def _found(search: "_Search", query: Query, cuts: list[list[Span]]) -> list[list[_Bounds]]:
    """By passage, its copies in the application's prompt."""
    every = [
        search.copies(text, _edges(own)) if own else []
        for text, own in zip(query.texts, cuts, strict=True)
    ]
    spans = {(bounds[0], bounds[-1]) for copies in every for bounds in copies}

    def stands_alone(bounds: _Bounds) -> bool:
        start, end = own = bounds[0], bounds[-1]
        return not any(a <= start and end <= b and (a, b) != own for a, b in spans)

    for number, (copies, text) in enumerate(zip(every, query.texts, strict=True)):
        if cuts[number] and not copies:
            raise InputError(
                f"`passages[{number}]`, {text.strip()[:40]!r}, is not in `messages` in full. If "
                "the prompt shortens or leaves out a passage, do the same in `passages`."
            )
    # The words of a short passage may also be part of a longer one.
    return [[*filter(stands_alone, copies)] or copies for copies in every]


def _edges(spans: list[Span]) -> list[int]:
    return [*(start for start, _ in spans), spans[-1][1]]


def _sentences(
    prompt: str,
    query: Query,
    cuts: list[list[Span]],
    copies: list[list[_Bounds]],
    offsets: list[Span],
) -> Iterator[Sentence]:
    for number, (_, _, title) in enumerate(query.passages):
        own = [Sentence(number, span, []) for span in cuts[number]]
        for bounds in copies[number]:
            near = max(bounds[0] - len(title or "") - _TITLE_GAP, 0)
            if title and (at := prompt.rfind(title, near, bounds[0])) >= 0:
                own[0].positions.extend(_covering(offsets, (at, at + len(title))))
            # A token belongs to the sentence of its last character: it may begin with a space.
            tokens = [_covering(offsets, span) for span in pairwise(bounds)]
            edges = [*(each.start for each in tokens), tokens[-1].stop]
            for sentence, (start, stop) in zip(own, pairwise(edges), strict=True):
                sentence.positions.extend(range(start, stop))
        yield from own


class _Search:
    """Finds texts in a prompt, however its spaces and escapes differ from theirs."""

    def __init__(self, prompt: str) -> None:
        self._text, self._origins = _unescaped(prompt)

    def spans(self, text: str) -> list[Span]:
        return [(start, end) for start, end in self.copies(text, [0, len(text)])]

    def copies(self, text: str, edges: list[int]) -> list[list[int]]:
        """For each copy of the text, where these offsets into it lie in the prompt."""
        plain, origins = _unescaped(text)
        wanted, lead = plain.strip(), len(plain) - len(plain.lstrip())
        steps = [min(max(bisect_left(origins, at) - lead, 0), len(wanted)) for at in edges]
        between = self._text.split(wanted)[:-1] if wanted else []
        ends = accumulate(len(before) + len(wanted) for before in between)
        found = [(end - len(wanted), end) for end in ends]
        whole = [span for span in found if not any(map(self._is_in_word, span))]
        return [[self._origins[start + at] for at in steps] for start, _ in whole or found]

    def _is_in_word(self, at: int) -> bool:
        pair = self._text[at - 1 : at + 1]
        return len(pair) == 2 and pair.isascii() and pair.isalnum()


def _unescaped(text: str) -> tuple[str, list[int]]:
    """The text with single spaces and no escapes, and the origin of each character and the end."""
    plain, origins, done = list[str](), list[int](), 0
    for match in _ESCAPE.finditer(text):
        new = " " if match["space"] else html.unescape(match[0].replace("\\", ""))
        if match["codes"]:
            new = json.loads('"{}"'.format(new.replace("x", "u00").replace("u", r"\u")))
        plain += text[done : match.start()]
        new = re.sub(r"\s+", " ", new).removeprefix(" " if plain[-1:] == [" "] else "")
        plain += new
        origins += [*range(done, match.start()), *[match.start()] * len(new)]
        done = match.end()
    return "".join(plain) + text[done:], [*origins, *range(done, len(text) + 1)]
