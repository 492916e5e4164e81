"""Requests for a reply, and answering those whose prompts are in a prefix cache."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import chain

import torch
from torch import Tensor

from locos._model.decoding import Batcher, Generation, Sampling, append_tokens
from locos._model.edits import Evidence
from locos._model.prefix_cache import Prefix, PrefixCache
from locos._model.structure import require_finite

# Only this many tokens of a reply are compared with another model's, which bounds the logits held.
COMPARED_TOKENS = 1024


@dataclass(frozen=True)
class Request:
    prompt: tuple[int, ...]
    # The right answer, whose log-probability after the prompt is measured.
    gold: tuple[int, ...]
    # Makes a reply's stop test, which takes each new token and returns a reason to stop, or None.
    stop_test: Callable[[], Callable[[int], str | None]]
    # The number of tokens before the question, which other requests may share.
    context: int = 0
    # None is greedy.
    sampling: Sampling | None = None
    # Another question on the same context, for the intact model. Only a sweep from the question on
    # answers it, while it has the context cached.
    follow_up: "Request | None" = None
    # What keep-only hides from the heads that it blinds.
    evidence: Evidence = ()


@dataclass(frozen=True)
class Answer:
    tokens: list[int]
    gold_logprob: float
    ending: str
    follow_up: "Answer | None" = None
    # Under keep-only: from the intact model's predictions along its reply, in nats a token.
    kl: float | None = None


@dataclass(frozen=True)
class Batch:
    """Requests that are cached together, each prefilled up to its last prompt token, exclusive."""

    cache: PrefixCache
    indices: list[int]
    requests: list[Request]
    prefixes: list[Prefix]

    def answer(self) -> list[Answer]:
        """The replies, all decoded together."""
        return decode(self.cache, [self], len(self.requests))

    def begin(self, batcher: Batcher | None, shared_steps: int) -> list[Generation]:
        """Decode ``shared_steps`` steps in the prefix cache, and leave the rest to the batcher."""
        cache, count = self.cache, len(self.requests)
        last = [request.prompt[-1:] for request in self.requests]
        # A reply's first logits also score a one-token gold. A longer gold needs its own branch.
        longer = [i for i, request in enumerate(self.requests) if len(request.gold) > 1]
        chunks = [*last, *(last[i] + self.requests[i].gold[:-1] for i in longer)]
        starts = [*self.prefixes, *(self.prefixes[i] for i in longer)]
        prefixes, logits = cache.extend(starts, chunks, [len(chunk) for chunk in chunks])
        along_gold = dict(zip([*range(count), *longer], logits, strict=True))
        logprobs = _logprobs([*along_gold.values()], [request.gold for request in self.requests])
        live = generations = [
            Generation(request.sampling, request.stop_test(), logprob)
            for request, logprob in zip(self.requests, logprobs, strict=True)
        ]
        while True:
            append_tokens(live, torch.cat(logits[: len(live)]))
            prefixes = [
                p for p, generation in zip(prefixes, live, strict=False) if not generation.ending
            ]
            live = [generation for generation in live if not generation.ending]
            if not live or (batcher and len(live[0].tokens) > shared_steps):
                break
            prefixes, logits = cache.extend(
                prefixes, [g.tokens[-1:] for g in live], [1] * len(live)
            )
        for generation, prefix in zip(live, prefixes, strict=True):
            assert batcher is not None
            batcher.add(generation, cache.kv_state(prefix))
        cache.rewind()
        return generations


def decode(
    cache: PrefixCache, batches: Iterable[Batch], count: int, reply_tokens: int = 0
) -> list[Answer]:
    """Decode the batches, which hold ``count`` requests in all. The answers keep their order.

    At least ``reply_tokens`` tokens are decoded in the prefix cache, if there is one batch.
    """
    limits = cache.limits and cache.limits._replace(prompts=min(cache.limits.prompts, count))
    batcher = limits and Batcher(cache.hook, cache.windows, limits)
    generations: list[Generation] = []
    for batch in batches:
        # Short replies are decoded in the prefix cache, where prompts share their keys. Once they
        # outgrow the prompts, or if more prompts are waiting, continuous batching is cheaper.
        shared_steps = max(cache.size, reply_tokens) // count if len(batch.requests) == count else 0
        generations += batch.begin(batcher, shared_steps)
    if batcher:
        batcher.finish()
    return [Answer(each.tokens, each.gold_logprob, each.ending) for each in generations]


def _logprobs(logits: Sequence[Tensor], golds: Sequence[Sequence[int]]) -> list[float]:
    tokens = torch.tensor([*chain(*golds)], dtype=torch.long).to(logits[0].device)
    picked = [
        rows[: len(gold)].log_softmax(-1).gather(1, gold[:, None]).sum()
        for rows, gold in zip(logits, tokens.split([*map(len, golds)]), strict=True)
    ]
    sums = torch.stack(picked).cpu()
    require_finite(sums, "logits")
    return sums.tolist()


def divergence(reference: Tensor, logits: Tensor) -> Tensor:
    """For each row, the KL divergence of ``logits`` from the ``reference`` logits."""
    reference, logits = reference.log_softmax(-1), logits.log_softmax(-1)
    # A token that the model rules out has a log-probability of minus infinity under both.
    return (reference.exp() * (reference - logits).masked_fill(reference.isneginf(), 0)).sum(-1)
