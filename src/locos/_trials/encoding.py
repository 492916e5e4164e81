"""The one way in which a probe becomes tokens, for detection, calibration and ablation alike."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from functools import cache, cached_property, lru_cache
from itertools import chain, cycle
from typing import Any

import regex
from jinja2 import TemplateError

from locos._errors import InputError
from locos._probes.probe import Framing, Probe, Span
from locos._trials import thinking

# Some templates print today's date, which would change every prompt overnight.
_TEMPLATE_DATE = date(2025, 1, 1)
_TODAY = regex.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")
_NO_SPACE_AFTER = regex.compile(r"[\s\p{Han}\p{Hiragana}\p{Katakana}\p{Ps}\p{Pi}：？。]$")
_QUESTION = "{question}"
_TAIL = 64
_LISTED = 5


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


class Encoder:
    def __init__(self, tokenizer: Any, *, thinks: bool = False, limit: int | None = None) -> None:
        if not getattr(tokenizer, "is_fast", False):
            raise InputError(
                f"{type(tokenizer).__name__} gives no character offsets, so evidence cannot be "
                "mapped to tokens. Load a fast tokenizer (tokenizer.json)."
            )
        self.tokenizer = tokenizer
        self.thinks = thinks
        self.limit = limit
        self.measure = lru_cache(maxsize=20_000)(lambda text: len(self._ids(text)))
        self.piece = cache(lambda token: self.decode([token], special=True))
        # One int object for each token id keeps thousands of long prompts small.
        self._interned: dict[int, int] = {}

    @cached_property
    def frame(self) -> str:
        """A prompt with no context and no question."""
        return self._render("", "", "", Framing())[0]

    def decode(self, tokens: Sequence[int], *, special: bool = False) -> str:
        return self.tokenizer.decode(
            list(tokens), skip_special_tokens=not special, clean_up_tokenization_spaces=False
        )

    def encode_all(self, probes: Sequence[Probe]) -> list[Trial]:
        trials = [self.encode(probe) for probe in probes]
        long = [t for t in trials if self.limit and len(t.tokens) + len(t.gold) > self.limit]
        if long:
            sizes = (f"{t.probe.id} ({len(t.tokens) + len(t.gold)} tokens)" for t in long[:_LISTED])
            raise InputError(
                f"{len(long)} of {len(trials)} prompts, with their answers, are longer than the "
                f"model's context of {self.limit} tokens: {', '.join(sizes)}.\n"
                "Nothing is truncated: shorten them, lower --lengths, or use another model."
            )
        return trials

    def encode(self, probe: Probe) -> Trial:
        return self.encode_with_offsets(probe)[0]

    def encode_with_offsets(self, probe: Probe) -> tuple[Trial, list[Span]]:
        """Also gives each token's character span in the prompt."""
        if probe.question is None:
            prompt, shift, context = probe.text, 0, 0
            first, last, asked = 0, len(prompt), []
            tokens, offsets = self._tokenise(prompt, 0)
        else:
            # Templates trim their content, so the offsets must not count on outer whitespace.
            text, question = probe.text.strip(), probe.question.strip()
            prompt, content, first = self._render(text, question, probe.reply, probe.framing)
            shift, last = first - probe.text.find(text), first + len(text)
            tokens, offsets = self._tokenise_around(prompt, content)
            context = sum(end <= last for _, end in offsets[:-1])
            at = last + probe.framing.after.find(_QUESTION)
            asked = [(at, at + len(question))]

        def in_prompt(spans: Sequence[Span]) -> list[Span]:
            return [(max(a + shift, first), min(b + shift, last)) for a, b in spans]

        evidence = in_prompt(probe.evidence)
        needle = _overlapping(offsets, evidence)
        if not tokens or (probe.evidence and not needle):
            raise InputError(f"Probe {probe.id}: the tokenizer drops all of its evidence.")
        gold = self._continuation(prompt, tokens[-1], probe) if probe.answers else ()
        if probe.answers and not gold:
            raise InputError(f"Probe {probe.id}: the tokenizer drops all of its answer.")
        trial = Trial(
            probe=probe,
            prompt=prompt,
            tokens=tuple(map(self._interned.setdefault, tokens, tokens)),
            shift=shift,
            evidence=evidence,
            needle=needle,
            phrase=_overlapping(offsets, in_prompt(probe.phrase)) or needle,
            question=_overlapping(offsets, asked),
            gold=gold,
            context=context,
        )
        return trial, offsets

    def _render(
        self, text: str, question: str, reply: str, framing: Framing
    ) -> tuple[str, Span, int]:
        """The prompt, where the user's last turn stands in it, and where the text starts."""
        content = framing.before + text + framing.after.replace(_QUESTION, question, 1)
        if self.tokenizer.chat_template:
            prompt = self._chat(content, framing)
            # Words put in a model's mouth would leave it no room to think.
            prompt = prompt if self.thinks else thinking.skip(prompt) + reply
        else:
            shown = [f"{asked}\nAnswer: {answer}" for asked, answer in framing.examples]
            turns = filter(None, [framing.system, *shown, f"{content}\nAnswer: {reply}"])
            prompt = "\n\n".join(turns).rstrip()
        if self._adds_bos and not prompt.startswith(self.tokenizer.bos_token):
            prompt = self.tokenizer.bos_token + prompt
        start = prompt.rfind(content.strip())
        if start < 0:
            raise InputError(
                "The chat template changes the text that it is given, so the evidence cannot be "
                "located. Use probes of the `prompt` shape, which are tokenised as written."
            )
        lead = len(content) - len(content.lstrip())
        return prompt, (start, start + len(content.strip())), start - lead + len(framing.before)

    def _chat(self, content: str, framing: Framing) -> str:
        texts = [*chain.from_iterable(framing.examples), content]

        def rendered(first: list[dict[str, str]]) -> str:
            turns = zip(cycle(["user", "assistant"]), texts)
            return self.tokenizer.apply_chat_template(
                [*first, *({"role": role, "content": text} for role, text in turns)],
                chat_template=self._template,
                tokenize=False,
                add_generation_prompt=True,
                enable_thinking=self.thinks,
            )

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
        return bool(with_special[:1] == bos and with_special != self._ids("a"))

    @cached_property
    def _special(self) -> dict[int, str]:
        added = self.tokenizer.added_tokens_decoder
        return {index: token.content for index, token in added.items() if token.special}

    def _tokenise_around(self, prompt: str, content: Span) -> tuple[list[int], list[Span]]:
        start, end = content
        if not any(mark in prompt[start:end] for mark in self._special.values()):
            return self._tokenise(prompt, 0)
        # A control token spelt out in the user's text stays text.
        parts = [
            self._tokenise(prompt[:start], 0),
            self._tokenise(prompt[start:end], start, split_special_tokens=True),
            self._tokenise(prompt[end:], end),
        ]
        return [t for ids, _ in parts for t in ids], [s for _, spans in parts for s in spans]

    def _tokenise(self, text: str, at: int, **options: bool) -> tuple[list[int], list[Span]]:
        encoded = self.tokenizer(
            text, add_special_tokens=False, return_offsets_mapping=True, verbose=False, **options
        )
        return encoded["input_ids"], [(a + at, b + at) for a, b in encoded["offset_mapping"]]

    def _ids(self, text: str) -> list[int]:
        return self._tokenise(text, 0)[0]

    def _continuation(self, prompt: str, last: int, probe: Probe) -> tuple[int, ...]:
        answer, end = probe.answers[0], prompt[-1:]
        joined = last in self._special or _NO_SPACE_AFTER.search(end) or answer[0].isspace()
        # After the user's "key=", the answer follows as it does elsewhere in their prompt.
        if probe.question is None and not end.isalnum() and f"{end} {answer}" not in prompt:
            joined = joined or end + answer in prompt
        spaced = answer if joined else f" {answer}"
        before, after = self._ids(prompt[-_TAIL:]), self._ids(prompt[-_TAIL:] + spaced)
        return tuple(after[len(before) :] if after[: len(before)] == before else self._ids(spaced))


def _overlapping(offsets: Sequence[Span], spans: Sequence[Span]) -> tuple[int, ...]:
    found = (
        at for a, b in spans for at, (start, end) in enumerate(offsets) if start < b and end > a
    )
    return tuple(sorted(set(found)))
