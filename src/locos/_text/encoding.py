"""Tokenises a probe: renders the chat template and maps the evidence to token positions.

Detection, calibration and ablation all encode their prompts here.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from copy import copy, deepcopy
from dataclasses import dataclass, replace
from datetime import date
from functools import cache, cached_property, lru_cache
from itertools import chain, cycle
from typing import Any
from weakref import WeakKeyDictionary

import regex
from jinja2 import TemplateError
from tokenizers import AddedToken

from locos._errors import InputError
from locos._heads import QUESTION_TOKENS
from locos._text.probe import Framing, Probe, Span

# Some templates print today's date, which would change every prompt overnight.
_TEMPLATE_DATE = date(2025, 1, 1)
_STRFTIME_NOW = regex.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")
_QUESTION = "{question}"
# How many of a prompt's last characters are tokenised again together with its answer.
_TAIL_CHARACTERS = 200
# A separator token that no text contains: these are Unicode noncharacters.
_SEPARATOR = "\ufdd0\ufdef"
_LONG_PROMPTS_LISTED = 5
_SHORTEN = "Nothing is truncated: use shorter texts, or another model."
# A generous bound for prose.
_CHARACTERS_PER_TOKEN = 16
# Such as </think>, [INST] or ◁think▷, but not C++ or .NET. SentencePiece writes a space as ▁.
_BRACKETED = regex.compile(r"[\s▁]*[^\w\s▁].*\w.*[^\w\s▁]\s*")
_NEVER_SPACED = regex.compile(
    r"[\s\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Ps}\p{Pi}：？。，、！；ー]$"
)
# Endings that take no space after them: key=, path/, <tag>, $, #, an opening quote or emphasis.
_NO_SPACE_AFTER = regex.compile(r"""(?:\w[=/\\_>-]|[\p{Sc}#@]|(?<![^\s(\[{=:,])'|(?<!\S)\*\*?)$""")

# The opening and closing marks of a reasoning model's thinking, in each format.
THINKING_MARKS = {
    "<think>": "</think>",
    "<seed:think>": "</seed:think>",
    "[THINK]": "[/THINK]",
    "<|channel>": "<channel|>",
    "<|channel|>analysis": "<|channel|>final<|message|>",
}


@dataclass(frozen=True)
class Trial:
    """A tokenised probe."""

    probe: Probe
    prompt: str
    tokens: tuple[int, ...]
    # Where the probe's text starts in prompt; below 0 if leading whitespace was dropped.
    shift: int
    # Character offsets into prompt.
    evidence: list[Span]
    # The positions of the tokens that overlap the evidence.
    needle: tuple[int, ...]
    # The same for Probe.phrase, and for the question (none in a verbatim prompt).
    phrase: tuple[int, ...]
    question: tuple[int, ...]
    # The first answer, as it would follow the prompt.
    gold: tuple[int, ...]
    # Tokens before the question; 0 in a verbatim prompt.
    context: int
    # The prompt's tokens when the answer follows, if they differ: it may absorb a trailing space.
    before_gold: tuple[int, ...] | None = None

    @property
    def forcing(self) -> "Trial":
        """The trial for teacher forcing: ``tokens + gold`` is how the joined text tokenises."""
        if self.before_gold is None:
            return self
        last = len(self.before_gold) - 1
        needle, phrase, question = (
            tuple(sorted({min(at, last) for at in positions}))
            for positions in (self.needle, self.phrase, self.question)
        )
        moved = replace(self, needle=needle, phrase=phrase, question=question, before_gold=None)
        return replace(moved, tokens=self.before_gold, context=min(self.context, last))

    @property
    def for_blinding(self) -> "Trial":
        """The trial with a context that holds its whole needle. Heads are blinded after that."""
        context = self.context or len(self.tokens) - QUESTION_TOKENS
        return replace(self, context=min(max(context, self.needle[-1] + 1), len(self.tokens) - 1))

    @property
    def hidden(self) -> tuple[int, ...]:
        """The needle's positions in the context. Every later token can still see itself."""
        return tuple(at for at in self.needle if at < self.context)


@dataclass
class Encoder:
    """Turns probes into trials for one tokenizer."""

    tokenizer: Any
    thinks: bool = False
    # The model's context, in tokens.
    limit: int | None = None
    # Whether verbatim prompts get the tokenizer's BOS. By default they are tokenised as written.
    plain_texts: bool = False

    def __post_init__(self) -> None:
        if not getattr(self.tokenizer, "is_fast", False):
            raise InputError(
                f"{type(self.tokenizer).__name__} gives no character offsets, so evidence cannot "
                "be mapped to tokens. Load a fast tokenizer (tokenizer.json)."
            )
        # measure(text) counts a text's tokens, and piece(token) decodes one token.
        self.measure = lru_cache(maxsize=20_000)(self._measure)
        self.piece = cache(lambda token: self.decode([token], special=True))
        self._added = self.tokenizer.added_tokens_decoder
        self._specials = tuple(token.content for token in self._added.values() if token.special)
        # One int object for each token id keeps thousands of long prompts small.
        self._interned: dict[int, int] = {}

    @cached_property
    def frame(self) -> str:
        """The template alone: a prompt with no context and no question."""
        prompt = self._render("", "", "", Framing())[0]
        return self.missing_bos(prompt) + prompt

    def missing_bos(self, prompt: str) -> str:
        """The BOS token, if the tokenizer starts every text with it and this one lacks it."""
        bos = self.tokenizer.bos_token
        return bos if self._adds_bos and not prompt.startswith(bos) else ""

    def decode(self, tokens: Sequence[int], *, special: bool = False) -> str:
        return self.tokenizer.decode(
            list(tokens), skip_special_tokens=not special, clean_up_tokenization_spaces=False
        )

    def encode_all(self, probes: Sequence[Probe]) -> list[Trial]:
        """Refuses prompts that do not fit the model's context."""
        trials, long = [], []
        for trial in map(self.encode, probes):
            trials.append(trial)
            if self.limit and (size := len(trial.tokens) + len(trial.gold)) > self.limit:
                long.append(f"{trial.probe.id} ({size} tokens)")
            if len(long) == _LONG_PROMPTS_LISTED:
                break
        if long:
            count = f"At least {len(long)}" if len(trials) < len(probes) else len(long)
            raise InputError(
                f"{count} of {len(probes)} prompts, with their answers, are longer than the "
                f"model's context of {self.limit} tokens: {', '.join(long)}.\n{_SHORTEN}"
            )
        return trials

    def is_far_too_long(self, probe: Probe) -> bool:
        """Checks growing prefixes, since tokenising takes 200 bytes of memory per character."""
        parts = probe.text.strip(), probe.question or "", probe.reply, *probe.answers[:1]
        text, end = " ".join(parts), _CHARACTERS_PER_TOKEN * (self.limit or 0)
        while self.limit and end < len(text):
            if len(self._encoded(text[:end])[0]) > 2 * self.limit:
                return True
            end *= 2
        return False

    def require_plausible_length(self, probe: Probe) -> None:
        if self.is_far_too_long(probe):
            cause = f"are far longer than the model's context of {self.limit} tokens"
            raise InputError(f"The prompt and answer of {probe.id} {cause}. {_SHORTEN}")

    def encode(self, probe: Probe) -> Trial:
        return self.encode_with_offsets(probe)[0]

    def encode_with_offsets(self, probe: Probe) -> tuple[Trial, list[Span]]:
        """Also gives each token's character span in the prompt."""
        self.require_plausible_length(probe)
        if probe.question is None:
            body = probe.text + _space_between(probe.text, probe.reply, typed=True) + probe.reply
            bos = self.missing_bos(body) if self.plain_texts else ""
            typed, first, shift, size = list[Span](), 0, 0, len(probe.text)
        else:
            # Templates trim their content, so the offsets must not count on outer whitespace.
            text, question = probe.text.strip(), probe.question.strip()
            body, typed, first = self._render(text, question, probe.reply, probe.framing)
            bos = self.missing_bos(body)
            shift, size = first - probe.text.find(text), len(text)
        # BOS is added as an id: as text, it would cost the first word its leading space.
        tokens, offsets = self._tokenise(body, typed)
        if bos:
            tokens = [self.tokenizer.bos_token_id, *tokens]
            offsets = [(0, len(bos)), *((a + len(bos), b + len(bos)) for a, b in offsets)]
        # The probe's text lies at prompt[first:last].
        first, shift = first + len(bos), shift + len(bos)
        last = first + size
        context, question_spans = 0, []
        if probe.question is not None:
            context = sum(end <= last for _, end in offsets[:-1])
            at = last + probe.framing.after.find(_QUESTION)
            question_spans = [(at, at + len(question))]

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
            question=_overlapping(offsets, question_spans),
            gold=tuple(gold),
            context=context,
            before_gold=None if before == tokens else tuple(before),
        )
        return trial, offsets

    def tokenise_chat(
        self, prompt: str, typed: Sequence[Span], reply: str
    ) -> tuple[str, tuple[int, ...], list[Span]]:
        """A prompt from ``chat`` joined to its reply, with its tokens and their offsets."""
        whole = prompt + self._gap(prompt, reply, typed=False) + reply
        tokens, offsets = self._tokenise(whole, [*typed, (len(prompt), len(whole))])
        if self.missing_bos(whole):
            tokens, offsets = [self.tokenizer.bos_token_id, *tokens], [(0, 0), *offsets]
        return whole, tuple(map(self._interned.setdefault, tokens, tokens)), offsets

    def chat(self, messages: Sequence[Mapping[str, Any]], tools: Any = None) -> str:
        """The prompt, without BOS, after which the model's reply begins."""
        if not self.tokenizer.chat_template:
            leads = ["\nAnswer: " if turn["role"] == "assistant" else "\n\n" for turn in messages]
            turns = (lead + turn["content"] for lead, turn in zip(leads, messages, strict=True))
            return "".join(turns).removeprefix("\n\n") + "\nAnswer:"
        prompt = self._with_system(messages, tools)
        return prompt if self.thinks else skip_thinking(prompt)

    def conversation(self, messages: Sequence[Mapping[str, Any]], tools: Any = None) -> str:
        return self.tokenizer.apply_chat_template(
            messages,
            tools=tools,
            chat_template=self._template,
            tokenize=False,
            add_generation_prompt=True,
            enable_thinking=self.thinks,
        )

    def _render(
        self, text: str, question: str, reply: str, framing: Framing
    ) -> tuple[str, list[Span], int]:
        """The prompt without BOS, the spans that the user typed, and where ``text`` starts."""
        content = framing.before + text + framing.after.replace(_QUESTION, question, 1)
        texts = [*chain.from_iterable(framing.examples), content]
        turns = [("system", framing.system)] if framing.system else []
        turns += zip(cycle(["user", "assistant"]), texts)
        prompt = self.chat([{"role": role, "content": own} for role, own in turns])
        if self.thinks and self.tokenizer.chat_template:
            reply = ""  # A prefilled reply would stop the model from thinking.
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

    def _with_system(self, messages: Sequence[Mapping[str, Any]], tools: Any) -> str:
        """If the template rejects or drops a system turn, its text goes into the next turn."""
        if messages[0]["role"] != "system" or len(messages) == 1:
            return self.conversation(messages, tools)
        system, first, *rest = messages
        with suppress(TemplateError):
            prompt = self.conversation(messages, tools)
            # A template may edit the text, as to take out a switch such as /no_think.
            if system["content"].strip() in prompt or prompt != self.conversation(
                messages[1:], tools
            ):
                return prompt
        merged = {**first, "content": f"{system['content']}\n\n{first['content']}"}
        return self.conversation([merged, *rest], tools)

    @cached_property
    def _template(self) -> str:
        template = self.tokenizer.get_chat_template()
        return _STRFTIME_NOW.sub(
            lambda call: call[1] + _TEMPLATE_DATE.strftime(call[2]) + call[1], template
        )

    @cached_property
    def _adds_bos(self) -> bool:
        with_special = self.tokenizer("a")["input_ids"]
        bos = [self.tokenizer.bos_token_id]
        return bool(with_special[:1] == bos and with_special != self._encoded("a")[0])

    @cached_property
    def _controls(self) -> dict[int, str]:
        """The control tokens: all added tokens except whitespace and ordinary words."""
        template = str(self.tokenizer.chat_template)
        return {
            index: token.content
            for index, token in self._added.items()
            if token.special
            or _BRACKETED.fullmatch(token.content)
            or (regex.search(r"\w[^\w\s]|[^\w\s]\w", token.content) and token.content in template)
        }

    @cached_property
    def _text_tokenizer(self) -> Any:
        """A copy of the tokenizer that treats control tokens as ordinary text."""
        tokenizer = deepcopy(self.tokenizer)
        # split_special_tokens only applies to tokens that are marked as special.
        tokenizer.backend_tokenizer.add_special_tokens([*self._controls.values()])
        tokenizer.backend_tokenizer.add_tokens([AddedToken(_SEPARATOR, normalized=False)])
        tokenizer.split_special_tokens = True
        return tokenizer

    def _measure(self, text: str) -> int:
        """Control tokens count as such in the frame, and as ordinary text in anything else."""
        return len(self._tokenise(text, [] if text == self.frame else [(0, len(text))])[0])

    def _gap(self, text: str, words: str, *, typed: bool) -> str:
        return "" if text.endswith(self._specials) else _space_between(text, words, typed=typed)

    def _join(
        self, body: str, typed: list[Span], tokens: list[int], probe: Probe
    ) -> tuple[list[int], list[int]]:
        """Tokenise the prompt and its answer together, and split where the answer begins."""
        answer = probe.answers[0]
        words = self._gap(body, answer, typed=probe.question is None or bool(probe.reply)) + answer
        # The tail of a long prompt is enough, if it ends in the same tokens as the whole.
        for start in (max(len(body) - _TAIL_CHARACTERS, 0), 0):
            tail, spans = body[start:], [(a - start, b - start) for a, b in typed]
            alone = self._tokenise(tail, spans)[0]
            overlap = len(alone) // 2 if start else len(alone)
            if not start or (overlap > 4 and alone[-overlap:] == tokens[-overlap:]):
                break
        joined, offsets = self._tokenise(tail + words, [*spans, (len(tail), len(tail + words))])
        if joined[: len(alone)] == alone:
            return tokens, joined[len(alone) :]
        first = next((i for i, (_, end) in enumerate(offsets) if end > len(tail)), len(joined))
        before = tokens[: len(tokens) - overlap] + joined[len(alone) - overlap : first]
        # If the whole prompt merges into the answer's first token, nothing is left to predict it.
        return (before, joined[first:]) if before else (tokens, self._mid_text(words)[0])

    def _tokenise(self, text: str, typed: Sequence[Span]) -> tuple[list[int], list[Span]]:
        """Ids and offsets. A control token inside a ``typed`` span is tokenised as plain text."""
        ids, spans = self._encoded(text)

        def is_typed(at: int) -> bool:
            # A control token may absorb the whitespace around it.
            start = spans[at][1] - len(text[slice(*spans[at])].lstrip())
            return any(a <= start < b for a, b in typed)

        controls = [at for at, token in enumerate(ids) if token in self._controls]
        real = [at for at in controls if not is_typed(at)]
        if real == controls:
            return ids, spans
        # Tokenise the text between the real control tokens piece by piece, as tokenizers do.
        tokens, offsets, at = [], [], 0
        for mark in (*real, len(ids)):
            start, end = spans[mark] if mark < len(ids) else (len(text), len(text))
            piece = text[at:start]
            own, within = self._mid_text(piece) if at else self._encoded(piece, as_text=True)
            tokens += own + ids[mark : mark + 1]
            offsets += [(a + at, b + at) for a, b in within] + spans[mark : mark + 1]
            at = end
        return tokens, offsets

    def _mid_text(self, text: str) -> tuple[list[int], list[Span]]:
        """Tokenise as if in mid-text: SentencePiece puts a space before the start of a text."""
        ids, spans = self._encoded(_SEPARATOR + text, as_text=True)
        return ids[1:], [
            (start - len(_SEPARATOR), end - len(_SEPARATOR)) for start, end in spans[1:]
        ]

    def _encoded(self, text: str, *, as_text: bool = False) -> tuple[list[int], list[Span]]:
        encoded = (self._text_tokenizer if as_text else self.tokenizer)(
            text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        return encoded["input_ids"], encoded["offset_mapping"]


def skip_thinking(prompt: str) -> str:
    """Close the thinking block that some templates open even when thinking is off."""
    # In the harmony format a reply has to name its channel before it can say anything.
    if prompt.endswith("<|start|>assistant"):
        return prompt + THINKING_MARKS["<|channel|>analysis"]
    closing = pending_closing_mark(prompt)
    return f"{prompt}{closing}\n\n" if closing else prompt


def pending_closing_mark(prompt: str) -> str | None:
    """If the prompt ends by opening a thinking block, the mark that would close it."""
    prompt = prompt.rstrip()
    return next((end for start, end in THINKING_MARKS.items() if prompt.endswith(start)), None)


def _overlapping(offsets: Sequence[Span], spans: Sequence[Span]) -> tuple[int, ...]:
    found = (
        at for a, b in spans for at, (start, end) in enumerate(offsets) if start < b and end > a
    )
    return tuple(sorted(set(found)))


def _space_between(text: str, words: str, *, typed: bool) -> str:
    """A space if one is needed. A text that the user ``typed`` may be code rather than prose."""
    end = text[-1:]
    if not end or not words or words[0].isspace() or _NEVER_SPACED.match(end):
        return ""
    if not typed or end.isalnum():
        return " "
    line = text[text.rfind("\n") + 1 :]
    if end in '"`':
        return "" if line.count(end) % 2 else " "
    # After a sign such as "=", copy the spacing that these words have elsewhere in the text.
    if f"{end} {words}" in text:
        return " "
    return "" if end + words in text or _NO_SPACE_AFTER.search(line[-3:]) else " "


# For each tokenizer, its settings when it was last copied, and that copy of its backend.
_BACKENDS: WeakKeyDictionary[Any, tuple[Any, Any]] = WeakKeyDictionary()


def private_copy(tokenizer: Any) -> Any:
    """A copy with its own backend, since every call sets a backend's padding and truncation."""
    if (shared := getattr(tokenizer, "backend_tokenizer", None)) is None:
        return tokenizer
    # Copying the vocabulary can take a second, so the copy is reused until the tokenizer changes.
    steps = shared.normalizer, shared.pre_tokenizer, shared.post_processor, shared.decoder
    settings = id(shared), str(steps), str(shared.get_added_tokens_decoder())
    known, backend = _BACKENDS.get(tokenizer, (None, shared))
    if known != settings:
        backend = deepcopy(shared)
        backend.no_padding()
        backend.no_truncation()
        _BACKENDS[tokenizer] = settings, backend
    own = copy(tokenizer)
    own._tokenizer = backend
    return own
