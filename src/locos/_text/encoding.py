"""The one way in which a probe becomes tokens, for detection, calibration and ablation alike."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from copy import copy, deepcopy
from dataclasses import dataclass, replace
from datetime import date
from functools import cache, cached_property, lru_cache
from itertools import chain, cycle
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import regex
from jinja2 import TemplateError
from tokenizers import AddedToken

from locos._errors import InputError
from locos._text.probe import Framing, Probe, Span


class Marks(NamedTuple):
    opening: str
    closing: str


THINKING_MARKS = (
    Marks("<think>", "</think>"),
    Marks("<seed:think>", "</seed:think>"),
    Marks("[THINK]", "[/THINK]"),
    Marks("<|channel>", "<channel|>"),
    Marks("<|channel|>analysis", "<|channel|>final<|message|>"),
)
_LONGEST_MARK = max(len(mark) for marks in THINKING_MARKS for mark in marks)
# In the harmony format a reply has to name its channel before it can say anything.
_HARMONY_TURN = "<|start|>assistant"


def skip_thinking(prompt: str) -> str:
    """Close the thinking that some templates open whether or not it is asked for."""
    if prompt.endswith(_HARMONY_TURN):
        return prompt + THINKING_MARKS[-1].closing
    marks = left_open(prompt)
    return f"{prompt}{marks.closing}\n\n" if marks else prompt


def left_open(prompt: str) -> Marks | None:
    prompt = prompt.rstrip()
    return next((marks for marks in THINKING_MARKS if prompt.endswith(marks.opening)), None)


class Tracker:
    """Follows a reply, token by token, to where its thinking ends."""

    def __init__(self, prompt: str) -> None:
        self._is_open = left_open(prompt) is not None
        self._start = self._end = ""
        self._count = self._thought = 0

    def follow(self, piece: str) -> int | None:
        """How many of the tokens so far are thinking; None while it is still going on."""
        if self._thought:
            return self._thought
        self._count += 1
        self._start = (self._start + piece).lstrip()[:_LONGEST_MARK]
        self._end = self._end[-_LONGEST_MARK:] + piece
        if any(marks.closing in self._end for marks in THINKING_MARKS):
            self._thought = self._count
            return self._thought
        # An opening mark may take several tokens to spell.
        opens = any(
            opening.startswith(self._start[: len(opening)]) for opening, _ in THINKING_MARKS
        )
        return None if self._is_open or (self._start and opens) else 0


# Some templates print today's date, which would change every prompt overnight.
_TEMPLATE_DATE = date(2025, 1, 1)
_TODAY = regex.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")
_QUESTION = "{question}"
# The characters of a prompt that are tokenised again with its answer.
_TAIL = 200
# A token of our own, in characters that Unicode keeps out of texts.
_BREAK = "\ufdd0\ufdef"
_LISTED = 5
_BACKENDS: WeakKeyDictionary[Any, tuple[Any, Any]] = WeakKeyDictionary()
_SHORTEN = "Nothing is truncated: use shorter texts, or another model."
# More than a token of prose has.
_CHARACTERS_PER_TOKEN = 16
# Such as </think>, [INST] or ◁think▷, but not C++ or .NET. SentencePiece writes a space as ▁.
_BRACKETED = regex.compile(r"[\s▁]*[^\w\s▁].*\w.*[^\w\s▁]\s*")
_NEVER_SPACED = regex.compile(
    r"[\s\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Ps}\p{Pi}：？。，、！；ー]$"
)
# key=, path/, <tag>, $, #, and the start of a quotation or of emphasis.
_BINDS = regex.compile(r"""(?:\w[=/\\_>-]|[\p{Sc}#@]|(?<![^\s(\[{=:,])'|(?<!\S)\*\*?)$""")


@dataclass(frozen=True)
class Trial:
    probe: Probe
    prompt: str
    tokens: tuple[int, ...]
    # Where the probe's text starts in prompt; below 0 if leading whitespace was dropped.
    shift: int
    # Character offsets into prompt.
    evidence: list[Span]
    # The positions of the tokens that overlap the evidence.
    needle: tuple[int, ...]
    # Likewise for what Wu's detector watches, and for the question; a verbatim prompt has none.
    phrase: tuple[int, ...]
    question: tuple[int, ...]
    # The first answer, as it would follow the prompt.
    gold: tuple[int, ...]
    # Tokens before the question; 0 in a verbatim prompt.
    context: int
    # The prompt's tokens where the answer follows, if they differ: it may take in a final space.
    before_gold: tuple[int, ...] | None = None

    @property
    def forcing(self) -> "Trial":
        """The trial whose tokens and gold together are the tokens of the joined text."""
        if self.before_gold is None:
            return self
        last = len(self.before_gold) - 1
        needle, phrase, question = (
            tuple(sorted({min(at, last) for at in positions}))
            for positions in (self.needle, self.phrase, self.question)
        )
        moved = replace(self, needle=needle, phrase=phrase, question=question, before_gold=None)
        return replace(moved, tokens=self.before_gold, context=min(self.context, last))


@dataclass
class Encoder:
    tokenizer: Any
    thinks: bool = False
    # The model's context, in tokens.
    limit: int | None = None
    # A prompt is tokenised as written. An ordinary text also gets BOS, where the tokenizer has one.
    plain_texts: bool = False

    def __post_init__(self) -> None:
        if not getattr(self.tokenizer, "is_fast", False):
            raise InputError(
                f"{type(self.tokenizer).__name__} gives no character offsets, so evidence cannot "
                "be mapped to tokens. Load a fast tokenizer (tokenizer.json)."
            )
        self.measure = lru_cache(maxsize=20_000)(self._measure)
        self.piece = cache(lambda token: self.decode([token], special=True))
        self._added = self.tokenizer.added_tokens_decoder
        self._specials = tuple(token.content for token in self._added.values() if token.special)
        # One int object for each token id keeps thousands of long prompts small.
        self._interned: dict[int, int] = {}

    @cached_property
    def frame(self) -> str:
        """A prompt with no context and no question."""
        return self.added_bos + self._render("", "", "", Framing())[0]

    @cached_property
    def added_bos(self) -> str:
        """The BOS token, if it is put before a context's prompt since the template has none."""
        return self.missing_bos(self._render("", "", "", Framing())[0])

    def missing_bos(self, prompt: str) -> str:
        """The BOS token, if the tokenizer starts every text with it and this one lacks it."""
        bos = self.tokenizer.bos_token
        return bos if self._adds_bos and not prompt.startswith(bos) else ""

    def decode(self, tokens: Sequence[int], *, special: bool = False) -> str:
        return self.tokenizer.decode(
            list(tokens), skip_special_tokens=not special, clean_up_tokenization_spaces=False
        )

    def encode_all(self, probes: Sequence[Probe]) -> list[Trial]:
        trials, long = [], []
        for trial in map(self.encode, probes):
            trials.append(trial)
            if self.limit and (size := len(trial.tokens) + len(trial.gold)) > self.limit:
                long.append(f"{trial.probe.id} ({size} tokens)")
            if len(long) == _LISTED:
                break
        if long:
            raise InputError(
                f"{'At least ' * (len(trials) < len(probes))}{len(long)} of {len(probes)} prompts, "
                f"with their answers, are longer than the model's context of {self.limit} tokens: "
                f"{', '.join(long)}.\n{_SHORTEN}"
            )
        return trials

    def is_far_too_long(self, probe: Probe) -> bool:
        """Tokenises ever longer prefixes, since the whole would take 200 bytes a character."""
        parts = probe.text.strip(), probe.question or "", probe.reply, *probe.answers[:1]
        text, end = " ".join(parts), _CHARACTERS_PER_TOKEN * (self.limit or 0)
        while self.limit and end < len(text):
            if len(self._encoded(text[:end])[0]) > 2 * self.limit:
                return True
            end *= 2
        return False

    def encode(self, probe: Probe) -> Trial:
        return self.encode_with_offsets(probe)[0]

    def encode_with_offsets(self, probe: Probe) -> tuple[Trial, list[Span]]:
        """Also gives each token's character span in the prompt."""
        if self.is_far_too_long(probe):
            cause = f"are far longer than the model's context of {self.limit} tokens"
            raise InputError(f"The prompt and answer of {probe.id} {cause}. {_SHORTEN}")
        if probe.question is None:
            body = probe.text + _space_between(probe.text, probe.reply, typed=True) + probe.reply
            bos = self.missing_bos(body) * self.plain_texts
            typed, first, shift, size = list[Span](), 0, 0, len(probe.text)
        else:
            # Templates trim their content, so the offsets must not count on outer whitespace.
            text, question = probe.text.strip(), probe.question.strip()
            body, typed, first = self._render(text, question, probe.reply, probe.framing)
            bos, shift, size = self.missing_bos(body), first - probe.text.find(text), len(text)
        # BOS is added as a token: spelt out, it would take the space from the first word.
        tokens, offsets = self._tokenise(body, typed)
        if bos:
            tokens = [self.tokenizer.bos_token_id, *tokens]
            offsets = [(0, len(bos)), *((a + len(bos), b + len(bos)) for a, b in offsets)]
        first, shift, last = first + len(bos), shift + len(bos), first + len(bos) + size
        context, asked = 0, []
        if probe.question is not None:
            context = sum(end <= last for _, end in offsets[:-1])
            at = last + probe.framing.after.find(_QUESTION)
            asked = [(at, at + len(question))]

        def in_prompt(spans: Sequence[Span]) -> list[Span]:
            return [(max(a + shift, first), min(b + shift, last)) for a, b in spans]

        evidence = in_prompt(probe.evidence)
        needle = _overlapping(offsets, evidence)
        if not tokens or (probe.evidence and not needle):
            raise InputError(f"Probe {probe.id}: the tokenizer drops all of its evidence.")
        before, gold = self._join(body, typed, tokens, probe) if probe.answers else (tokens, [])
        if probe.answers and not gold:
            raise InputError(f"Probe {probe.id}: the tokenizer drops all of its answer.")
        trial = Trial(
            probe=probe,
            prompt=bos + body,
            tokens=tuple(map(self._interned.setdefault, tokens, tokens)),
            shift=shift,
            evidence=evidence,
            needle=needle,
            phrase=_overlapping(offsets, in_prompt(probe.phrase)) or needle,
            question=_overlapping(offsets, asked),
            gold=tuple(gold),
            context=context,
            before_gold=None if before == tokens else tuple(before),
        )
        return trial, offsets

    def conversation(self, messages: Sequence[Mapping[str, Any]]) -> str:
        return self.tokenizer.apply_chat_template(
            messages,
            chat_template=self._template,
            tokenize=False,
            add_generation_prompt=True,
            enable_thinking=self.thinks,
        )

    def _render(
        self, text: str, question: str, reply: str, framing: Framing
    ) -> tuple[str, list[Span], int]:
        """The prompt without BOS, the parts that the user wrote, and where the text starts."""
        content = framing.before + text + framing.after.replace(_QUESTION, question, 1)
        if not self.tokenizer.chat_template:
            shown = [f"{asked}\nAnswer: {answer}" for asked, answer in framing.examples]
            prompt = "\n\n".join(filter(None, [framing.system, *shown, f"{content}\nAnswer:"]))
        elif self.thinks:
            # Words put in a model's mouth would leave it no room to think.
            prompt, reply = self._chat(content, framing), ""
        else:
            prompt = skip_thinking(self._chat(content, framing))
        start = prompt.rfind(content.strip())
        if start < 0:
            raise InputError(
                "The chat template changes the text that it is given, so the evidence cannot be "
                "located. Use probes of the `prompt` shape, which are tokenised as written."
            )
        lead = len(content) - len(content.lstrip())
        whole = prompt + self._gap(prompt, reply, typed=False) + reply
        typed = [(start, start + len(content.strip())), (len(prompt), len(whole))]
        return whole, typed, start - lead + len(framing.before)

    def _chat(self, content: str, framing: Framing) -> str:
        texts = [*chain.from_iterable(framing.examples), content]

        def rendered(first: list[dict[str, str]]) -> str:
            turns = zip(cycle(["user", "assistant"]), texts)
            return self.conversation([*first, *({"role": r, "content": text} for r, text in turns)])

        if framing.system:
            with suppress(TemplateError):
                prompt = rendered([{"role": "system", "content": framing.system}])
                if framing.system.strip() in prompt:
                    return prompt
            # The template rejects or drops a system turn.
            texts[0] = f"{framing.system}\n\n{texts[0]}"
        return rendered([])

    @cached_property
    def _template(self) -> str:
        template = self.tokenizer.get_chat_template()
        return _TODAY.sub(
            lambda call: call[1] + _TEMPLATE_DATE.strftime(call[2]) + call[1], template
        )

    @cached_property
    def _adds_bos(self) -> bool:
        with_special = self.tokenizer("a")["input_ids"]
        bos = [self.tokenizer.bos_token_id]
        return bool(with_special[:1] == bos and with_special != self._encoded("a")[0])

    @cached_property
    def _controls(self) -> dict[int, str]:
        """The added tokens, special or not, except whitespace and ordinary words."""
        template = str(self.tokenizer.chat_template)
        return {
            index: token.content
            for index, token in self._added.items()
            if token.special
            or _BRACKETED.fullmatch(token.content)
            or (regex.search(r"\w[^\w\s]|[^\w\s]\w", token.content) and token.content in template)
        }

    @cached_property
    def _spelling(self) -> Any:
        """A copy of the tokenizer that spells out control tokens. Only special ones can be."""
        tokenizer = deepcopy(self.tokenizer)
        tokenizer.backend_tokenizer.add_special_tokens([*self._controls.values()])
        tokenizer.backend_tokenizer.add_tokens([AddedToken(_BREAK, normalized=False)])
        tokenizer.split_special_tokens = True
        return tokenizer

    def _measure(self, text: str) -> int:
        """The tokens of the frame, or of a text that goes into it."""
        return len(self._tokenise(text, [] if text == self.frame else [(0, len(text))])[0])

    def _gap(self, text: str, words: str, *, typed: bool) -> str:
        return "" if text.endswith(self._specials) else _space_between(text, words, typed=typed)

    def _join(
        self, body: str, typed: list[Span], tokens: list[int], probe: Probe
    ) -> tuple[list[int], list[int]]:
        """The tokens of the prompt followed by its answer, parted where the answer begins."""
        answer = probe.answers[0]
        words = self._gap(body, answer, typed=probe.question is None or bool(probe.reply)) + answer
        # The end of a long prompt serves, if its last tokens are those of the whole.
        for start in (max(len(body) - _TAIL, 0), 0):
            tail, spans = body[start:], [(a - start, b - start) for a, b in typed]
            alone = self._tokenise(tail, spans)[0]
            own = len(alone) // 2 if start else len(alone)
            if not start or (own > 4 and alone[-own:] == tokens[-own:]):
                break
        joined, offsets = self._tokenise(tail + words, [*spans, (len(tail), len(tail + words))])
        if joined[: len(alone)] == alone:
            return tokens, joined[len(alone) :]
        first = next((i for i, (_, end) in enumerate(offsets) if end > len(tail)), len(joined))
        before = tokens[: len(tokens) - own] + joined[len(alone) - own : first]
        # Where the whole prompt and the answer make one token, no row is left to predict it.
        return (before, joined[first:]) if before else (tokens, self._further_on(words)[0])

    def _tokenise(self, text: str, typed: Sequence[Span]) -> tuple[list[int], list[Span]]:
        """A control token that is spelt out in a part that the user typed stays text."""
        ids, spans = self._encoded(text)

        def is_typed(at: int) -> bool:
            # A control token may take in the whitespace around it.
            start = spans[at][1] - len(text[slice(*spans[at])].lstrip())
            return any(a <= start < b for a, b in typed)

        controls = [at for at, token in enumerate(ids) if token in self._controls]
        if len(real := [at for at in controls if not is_typed(at)]) == len(controls):
            return ids, spans
        # A tokenizer takes the stretches between control tokens one by one, and so does this.
        tokens, offsets, at = [], [], 0
        for mark in (*real, len(ids)):
            start, end = spans[mark] if mark < len(ids) else (len(text), len(text))
            stretch = text[at:start]
            own, within = self._further_on(stretch) if at else self._encoded(stretch, as_text=True)
            tokens += own + ids[mark : mark + 1]
            offsets += [(a + at, b + at) for a, b in within] + spans[mark : mark + 1]
            at = end
        return tokens, offsets

    def _further_on(self, text: str) -> tuple[list[int], list[Span]]:
        """Tokenise as if in mid-text: SentencePiece puts a space before the start of a text."""
        ids, spans = self._encoded(_BREAK + text, as_text=True)
        return ids[1:], [(start - len(_BREAK), end - len(_BREAK)) for start, end in spans[1:]]

    def _encoded(self, text: str, *, as_text: bool = False) -> tuple[list[int], list[Span]]:
        encoded = (self._spelling if as_text else self.tokenizer)(
            text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        return encoded["input_ids"], encoded["offset_mapping"]


def _overlapping(offsets: Sequence[Span], spans: Sequence[Span]) -> tuple[int, ...]:
    found = (
        at for a, b in spans for at, (start, end) in enumerate(offsets) if start < b and end > a
    )
    return tuple(sorted(set(found)))


def _space_between(text: str, words: str, *, typed: bool) -> str:
    """A space if prose needs one. ``typed``: the user wrote the text, so it may end in any sign."""
    end = text[-1:]
    if not end or not words or words[0].isspace() or _NEVER_SPACED.match(end):
        return ""
    if not typed or end.isalnum():
        return " "
    line = text[text.rfind("\n") + 1 :]
    if end in '"`':
        return "" if line.count(end) % 2 else " "
    # After "key=", the words follow as they do elsewhere in the text.
    if f"{end} {words}" in text:
        return " "
    return "" if end + words in text or _BINDS.search(line[-3:]) else " "


def private_copy(tokenizer: Any) -> Any:
    """A copy whose padding and truncation no call in another thread can set, nor ours unset."""
    if (shared := getattr(tokenizer, "backend_tokenizer", None)) is None:
        return tokenizer
    # Copying the vocabulary can take a second, so it is kept until the tokenizer is changed.
    steps = shared.normalizer, shared.pre_tokenizer, shared.post_processor, shared.decoder
    rules = id(shared), str(steps), str(shared.get_added_tokens_decoder())
    known, backend = _BACKENDS.get(tokenizer, (None, shared))
    if known != rules:
        backend = deepcopy(shared)
        backend.no_padding()
        backend.no_truncation()
        _BACKENDS[tokenizer] = rules, backend
    own = copy(tokenizer)
    own._tokenizer = backend
    return own
