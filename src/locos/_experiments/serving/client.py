"""Asking a server for replies, and reading them by the rules of our own engine."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from locos._experiments.runner import Answered, request_for
from locos._experiments.serving.server import Server
from locos._model.decoding.sampling import Sampling
from locos._trials import thinking
from locos._trials.encoding import Encoder, Trial
from locos._trials.replies import ReplyRules, StopTest

Tokens = tuple[int, ...]


class Asked(NamedTuple):
    trial: Trial
    rules: ReplyRules
    sampling: Sampling | None


def as_text(encoder: Encoder, tokens: Tokens) -> str | None:
    """A text that a server will turn into just these tokens. It may add the first one itself."""
    texts = (encoder.decode(tokens[start:], special=True) for start in (0, 1))
    return next((t for t in texts if tuple(encoder.tokenizer(t).input_ids) == tokens), None)


class Client:
    """vLLM and SGLang take token ids. ``transformers serve`` refuses those, and their fields."""

    def __init__(self, server: Server, encoder: Encoder) -> None:
        self._server, self._encoder = server, encoder
        self._takes_ids = True
        self._takes_ids = server.accepts(self._body(self._tokens("a"), 1, None))
        # In a reply that comes as text, special tokens are left out.
        closings = (marks.closing for marks in thinking.KNOWN)
        self._hides_marks = any(
            encoder.decode(tokens) != encoder.decode(tokens, special=True)
            for tokens in map(self._tokens, closings)
        )

    def can_answer(self, asked: Asked) -> bool:
        if self._takes_ids:
            return True
        hidden = asked.rules.encoder.thinks and self._hides_marks
        return not hidden and as_text(self._encoder, asked.trial.tokens) is not None

    def next_words(self, prompts: Sequence[Tokens]) -> list[str]:
        """The text of the likeliest token after each prompt."""
        found = dict(self._choices(prompts, [1] * len(prompts), [None] * len(prompts)))
        return [found[at]["text"] for at in range(len(prompts))]

    def answers(self, every: Sequence[Asked]) -> Iterator[tuple[int, Answered]]:
        prompts, samplings = (
            [a.trial.tokens for a in every],
            [request_for(*a).sampling for a in every],
        )
        for at, choice in self._choices(prompts, [*map(_budget, every)], samplings):
            yield at, self._answered(every[at], choice)

    def _choices(
        self, prompts: Sequence[Tokens], limits: Sequence[int], samplings: Sequence[Sampling | None]
    ) -> Iterator[tuple[int, Any]]:
        server = self._server
        for at, response in server.completions([*map(self._body, prompts, limits, samplings)]):
            choice, read = response["choices"][0], response["usage"]["prompt_tokens"]
            if read != len(prompts[at]):
                raise server.failure(f"read {read} tokens in a prompt of {len(prompts[at])}")
            if choice["finish_reason"] not in ("stop", "length"):
                raise server.failure(f"broke a reply off ({choice['finish_reason']})")
            yield at, choice

    def _body(self, prompt: Tokens, limit: int, sampling: Sampling | None) -> dict[str, Any]:
        temperature, top_p, top_k, seed = 0.0, 1.0, 0, 0
        if sampling:
            temperature, top_p, top_k = sampling.temperature, sampling.top_p, sampling.top_k
            seed = sampling.seed % 2**31
        body = {"max_tokens": limit, "temperature": temperature, "top_p": top_p, "seed": seed}
        if self._takes_ids:
            wishes = {"return_token_ids": True, "skip_special_tokens": False}
            return {**body, "prompt": prompt, "top_k": top_k or -1, **wishes}
        settings = json.dumps({"do_sample": bool(sampling), "top_k": top_k})
        return {**body, "prompt": as_text(self._encoder, prompt), "generation_config": settings}

    def _answered(self, asked: Asked, choice: Any) -> Answered:
        """The server writes on past our stop rules, so they are applied afterwards."""
        trial, rules, _ = asked
        if not (tokens := choice.get("token_ids")):
            tokens = self._tokens(choice["text"])
            # A text may split into more tokens than it was written in. The server has counted.
            if not rules.encoder.thinks:
                rules = replace(rules, max_new_tokens=len(tokens) + 1)
        for count, ending in enumerate(map(StopTest(rules, trial), tokens), 1):
            if ending:
                return Answered(rules.text(trial, tokens[:count]), None, ending)
        is_full = len(trial.tokens) + _budget(asked) == rules.encoder.limit
        cut = "context-limit" if is_full else "limit"
        ended = choice["finish_reason"] == "stop"
        return Answered(rules.text(trial, tokens), None, "end" if ended else cut)

    def _tokens(self, text: str) -> Tokens:
        return tuple(self._encoder.tokenizer(text, add_special_tokens=False).input_ids)


def _budget(asked: Asked) -> int:
    most, context = asked.rules.token_limit, asked.rules.encoder.limit
    return min(most, context - len(asked.trial.tokens)) if context else most
