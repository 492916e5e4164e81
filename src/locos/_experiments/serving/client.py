"""Asking a server for replies, and reading them by the rules of our own engine."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple

from pydantic import AliasPath, BaseModel, Field, ValidationError

from locos._experiments.runner import Answered, request_for
from locos._experiments.serving.server import Server, ServerError
from locos._model.batching import Sampling
from locos._trials import thinking
from locos._trials.encoding import Encoder, Trial
from locos._trials.replies import ReplyRules, StopTest

Tokens = tuple[int, ...]


class Asked(NamedTuple):
    trial: Trial
    rules: ReplyRules
    sampling: Sampling | None


class _Piece(BaseModel, strict=True):
    id: int
    token: str


def _in_choice(*path: str, **default: Any) -> Any:
    return Field(validation_alias=AliasPath("choices", 0, *path), **default)


class _Response(BaseModel, strict=True):
    error: None = None
    choices: tuple[Any]
    text: str = _in_choice("text")
    finish_reason: Literal["stop", "length"] = _in_choice("finish_reason")
    # vLLM gives the first, llama.cpp the second, and transformers neither.
    token_ids: Tokens | None = _in_choice("token_ids", default=None)
    pieces: tuple[_Piece, ...] = _in_choice("logprobs", "content", default=())
    read: int = Field(validation_alias=AliasPath("usage", "prompt_tokens"))
    written: int | None = Field(None, validation_alias=AliasPath("usage", "completion_tokens"))


class _Reply(NamedTuple):
    tokens: Tokens
    # The server's own tokens, and not those of its text.
    is_exact: bool
    has_ended: bool


def as_text(encoder: Encoder, tokens: Tokens) -> str | None:
    """A text that a server will turn into just these tokens. It may add the first one itself."""
    texts = (encoder.decode(tokens[start:], special=True) for start in (0, 1))
    return next((t for t in texts if tuple(encoder.tokenizer(t).input_ids) == tokens), None)


class Client:
    """Most servers take token ids. ``transformers serve`` refuses those, and their fields."""

    def __init__(self, server: Server, encoder: Encoder, vocabulary: int) -> None:
        self._server, self._encoder, self._vocabulary = server, encoder, vocabulary
        self._takes_ids = self._gives_ids = True
        first = server.first(self._body(self._tokens("a"), 1, None))
        self._takes_ids = first is not None
        self._gives_ids = bool(first and re.search(r'"token_ids":\s*\[', first))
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
        found = dict(self._replies(prompts, [1] * len(prompts), [None] * len(prompts)))
        return [self._encoder.decode(found[at].tokens) for at in range(len(prompts))]

    def answers(self, every: Sequence[Asked]) -> Iterator[tuple[int, Answered]]:
        prompts = [a.trial.tokens for a in every]
        samplings = [request_for(*a).sampling for a in every]
        for at, reply in self._replies(prompts, [*map(_budget, every)], samplings):
            if answered := _answered(every[at], reply):
                yield at, answered

    def _replies(
        self, prompts: Sequence[Tokens], limits: Sequence[int], samplings: Sequence[Sampling | None]
    ) -> Iterator[tuple[int, _Reply]]:
        for at, content in self._server.completions([*map(self._body, prompts, limits, samplings)]):
            yield at, self._validated(content, len(prompts[at]), limits[at])

    def _validated(self, content: str, length: int, limit: int) -> _Reply:
        """Every reply passes through here."""
        try:
            got = _Response.model_validate_json(content)
        except ValidationError as error:
            fault = error.errors()[0]
            field = ".".join(map(str, fault["loc"])) or "body"
            raise ServerError(f"gave no completion ({field}: {fault['msg']})", content) from None
        ids = got.token_ids or tuple(piece.id for piece in got.pieces)
        written = len(ids) if got.written is None else got.written
        ended = got.finish_reason == "stop"
        if got.read != length:
            raise ServerError(f"read {got.read} tokens in a prompt of {length}")
        if not all(0 <= token < self._vocabulary for token in ids):
            raise ServerError(f"gave a token outside the vocabulary of {self._vocabulary}", content)
        if not ended and written < limit:
            raise ServerError(f"cut a reply at {written} of {limit} tokens. Raise its context size")
        miscounted = len(ids) > written or (got.token_ids is not None and len(ids) < written)
        if miscounted or not 0 < written <= limit or not (ended or ids or got.text):
            raise ServerError(f"did not give 1 to {limit} tokens and their count", content)
        if len(ids) == written:
            return _Reply(ids, True, ended)
        # llama.cpp lists only the last token of a split character, and no text for a special one.
        pieces = (p.token or self._encoder.decode([p.id], special=True) for p in got.pieces)
        return _Reply(self._tokens("".join(pieces) or got.text), False, ended)

    def _body(self, prompt: Tokens, limit: int, sampling: Sampling | None) -> dict[str, Any]:
        temperature, top_p, top_k, seed = 0.0, 1.0, 0, 0
        if sampling:
            temperature, top_p, top_k = sampling.temperature, sampling.top_p, sampling.top_k
            seed = sampling.seed % 2**31
        body: dict[str, Any] = {"max_tokens": limit, "seed": seed}
        body |= {"temperature": temperature, "top_p": top_p}
        if self._takes_ids:
            body |= {"return_token_ids": True, "skip_special_tokens": False}
            body |= {} if self._gives_ids else {"logprobs": 1}
            # llama.cpp has more samplers by default, and applies the temperature last.
            body |= {"min_p": 0.0, "samplers": ["temperature", "top_k", "top_p"]}
            return {**body, "prompt": prompt, "top_k": top_k or -1}
        settings = json.dumps({"do_sample": bool(sampling), "top_k": top_k})
        return {**body, "prompt": as_text(self._encoder, prompt), "generation_config": settings}

    def _tokens(self, text: str) -> Tokens:
        return tuple(self._encoder.tokenizer(text, add_special_tokens=False).input_ids)


def _answered(asked: Asked, reply: _Reply) -> Answered | None:
    """The server writes on past our stop rules, so they are applied afterwards."""
    (trial, rules, _), tokens = asked, reply.tokens
    # A text may split into more tokens than it was written in. The server has counted.
    if not (reply.is_exact or rules.encoder.thinks):
        rules = replace(rules, max_new_tokens=len(tokens) + 1)
    for count, ending in enumerate(map(StopTest(rules, trial), tokens), 1):
        if ending:
            return Answered(rules.text(trial, tokens[:count]), None, ending)
    if reply.is_exact:
        # It stopped at a token that is no end to our engine, which will write this reply.
        return None
    is_full = len(trial.tokens) + _budget(asked) == rules.encoder.limit
    cut = "context-limit" if is_full else "limit"
    return Answered(rules.text(trial, tokens), None, "end" if reply.has_ended else cut)


def _budget(asked: Asked) -> int:
    most, context = asked.rules.token_limit, asked.rules.encoder.limit
    return min(most, context - len(asked.trial.tokens)) if context else most
