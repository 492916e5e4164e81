"""A sweep from the question on: each context is read once, for all questions and ablations.

Ablations share its keys, which are copied only under LongRoPE, on Jamba and Qwen4, and for a reply
that outgrows its prompt or the memory. The intact reply is no draft for speculative decoding: a
batch runs until its last reply ends, and some set of heads nearly always changes one.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from locos._model.answering import COMPARED_TOKENS, Answer, Batch, Request, decode, divergence
from locos._model.edits import CacheEdits, Means, edit_of
from locos._model.observing import Capture, logits_of
from locos._model.prefix_cache import Prefix, PrefixCache, Reuse
from locos._model.structure import Structure, require_finite
from locos._names import Ablation
from locos._text.batching import BatchLimits, common_prefix, make_batches

# A sequence holds its recurrent states three times: after its prompt, and before and after a step.
_STATE_COPIES = 3
# The tokens of each reply that are allocated in advance. Longer replies grow the cache.
_SHORT_REPLY = 8


class _Question(NamedTuple):
    request: Request
    # Its cached context, with the edits of all that follows.
    context: Prefix
    # Under keep-only, the intact model's answer and the logits that predict its tokens.
    intact: tuple[Answer, Tensor] | None = None


class QuestionSweep:
    def __init__(
        self,
        cache: PrefixCache,
        structure: Structure,
        limits: BatchLimits,
        ablations: Sequence[Ablation],
        means: Means | None,
    ) -> None:
        self._cache, self._limits, self._ablations = cache, limits, ablations
        self._edits = [edit_of(each, structure.shape, means) for each in ablations]
        self._token_bytes = sum(layer.kv_heads * layer.kv_bytes for layer in structure.layers)

    def answers(
        self, requests: Sequence[Request], compression: CacheEdits
    ) -> Iterator[tuple[int, list[Answer]]]:
        """The answers under each ablation, with its index, as soon as they are complete."""
        self._limits = self._limits.for_replies(max(len(request.gold) for request in requests))
        answers: list[dict[int, Answer]] = [{} for _ in self._ablations]
        blinds = any(each.blinds and each.heads for each in self._ablations)
        for asked in self._read(requests, compression):
            more = {i: _Question(r.follow_up, at) for i, (r, at, _) in asked.items() if r.follow_up}
            follow_ups = dict(zip(more, self._answer([*more.values()]), strict=True))
            for part in self._with_intact(asked) if blinds else [asked]:
                for ablation, found in self._under_each_ablation(part):
                    for i, answer in zip(part, found, strict=True):
                        answers[ablation][i] = replace(answer, follow_up=follow_ups.get(i))
                    if len(answers[ablation]) == len(requests):
                        yield ablation, [answers[ablation][i] for i in range(len(requests))]

    def _read(
        self, requests: Sequence[Request], compression: CacheEdits
    ) -> Iterator[dict[int, _Question]]:
        """By the request's index, the questions whose contexts are cached together."""
        for members in make_batches([request.prompt for request in requests], self._limits):
            own = [requests[i] for i in members]
            texts = [request.prompt[: request.context] for request in own]
            room = sum(len(request.prompt) - request.context + _SHORT_REPLY for request in own)
            reuse = Reuse(room=room * min(self._at_once(own), len(self._ablations)))
            for prefixes in self._cache.read(texts, [*map(len, texts)], reuse, compression.context):
                yield {
                    members[at]: _Question(own[at], prefix.edited(*compression.question))
                    for at, prefix in prefixes.items()
                }

    def _with_intact(self, asked: Mapping[int, _Question]) -> Iterator[dict[int, _Question]]:
        """The questions with the intact model's results, in parts, to bound the logits held."""
        answers = dict(zip(asked, self._answer([*asked.values()]), strict=True))
        captures = {i: _along(asked[i].request, asked[i].context, answers[i]) for i in asked}
        size = max(COMPARED_TOKENS // max(len(each.targets) for each in captures.values()), 1)
        for first in range(0, len(asked), size):
            part = [*asked][first : first + size]
            logits = logits_of(self._cache, [captures[i] for i in part])
            yield {
                i: asked[i]._replace(intact=(answers[i], own))
                for i, own in zip(part, logits, strict=True)
            }

    def _under_each_ablation(
        self, asked: Mapping[int, _Question]
    ) -> Iterator[tuple[int, list[Answer]]]:
        questions, pending = [*asked.values()], [*range(len(self._ablations))]
        known = [each.intact[0] for each in questions if each.intact]
        for index in [at for at in pending if known and not self._ablations[at].heads]:
            pending.remove(index)
            yield index, known
        at_once = self._at_once([each.request for each in questions])
        for first in range(0, len(pending), at_once):
            group = pending[first : first + at_once]
            found = self._answer([self._edited(*pair) for pair in product(group, questions)])
            for at, index in enumerate(group):
                yield index, found[at * len(questions) :][: len(questions)]

    def _edited(self, ablation: int, question: _Question) -> _Question:
        request, context, _ = question
        is_late = self._ablations[ablation].scope == "decode"
        edit = self._edits[ablation](request.evidence)
        edits = *context.edits, (edit, len(request.prompt) - 1 if is_late else len(context))
        return question._replace(context=replace(context, edits=edits))

    def _answer(self, asked: Sequence[_Question]) -> list[Answer]:
        cache, kls = self._cache, list[float | None]()

        def batch(questions: Sequence[_Question]) -> Batch:
            prompts = self._prompts(questions)
            kls.extend(self._divergences(questions, prompts))
            return Batch(cache, [*range(len(prompts))], [q.request for q in questions], prompts)

        if not (cache.shares_keys and asked):
            # Each sequence copies its context's cache, so make one copy at a time.
            answers = decode(cache, (batch([each]) for each in asked), len(asked))
        else:
            # Batched decoding copies each prompt, which pays only for replies that are as long.
            # Until then, the replies may take half of the memory that is allowed for replies.
            copied = sum(len(each.request.prompt) for each in asked)
            reply_tokens = min(copied, self._limits.reply_bytes // (2 * self._token_bytes))
            answers = decode(cache, [batch(asked)], len(asked), reply_tokens)
        return [replace(answer, kl=kl) for answer, kl in zip(answers, kls, strict=True)]

    def _prompts(self, asked: Sequence[_Question]) -> list[Prefix]:
        """Read each question, but for its last token."""
        questions = [request.prompt[request.context : -1] for request, *_ in asked]
        # Questions begin alike, and those tokens are read once for each context and edit.
        alike = common_prefix(min(questions), max(questions))
        keys = [(each.context.tokens, each.context.edits) for each in asked]
        contexts = {key: each.context for key, each in zip(keys, asked, strict=True)}
        starts = self._cache.advance_all(
            [*contexts.values()], [questions[0][:alike]] * len(contexts)
        )
        begun = dict(zip(contexts, starts, strict=True))
        return self._cache.advance_all([begun[key] for key in keys], [q[alike:] for q in questions])

    def _divergences(
        self, asked: Sequence[_Question], prompts: Sequence[Prefix]
    ) -> Sequence[float | None]:
        if not (intact := [each.intact for each in asked if each.intact]):
            return [None] * len(asked)
        answers, references = zip(*intact, strict=True)
        captures = map(_along, (each.request for each in asked), prompts, answers)
        logits = logits_of(self._cache, [*captures])
        kls = torch.stack([rows.mean() for rows in map(divergence, references, logits)]).cpu()
        require_finite(kls, "logits")
        return kls.clamp(min=0).tolist()

    def _at_once(self, requests: Sequence[Request]) -> int:
        """How many ablations share a batch."""
        tokens = sum(len(request.prompt) - request.context for request in requests)
        held = tokens * self._token_bytes + len(requests) * _STATE_COPIES * self._cache.state_bytes
        limits = self._limits
        fitting = limits.prompts // len(requests), limits.tokens // tokens
        return max(min(*fitting, limits.reply_bytes // held), 1)


def _along(request: Request, start: Prefix, answer: Answer) -> Capture:
    """The rest of the prompt, and then the answer, teacher-forced."""
    reply = answer.tokens[:COMPARED_TOKENS]
    return Capture(start, (*request.prompt[len(start) :], *reply[:-1]), reply)
