"""Measuring KV budgets: how far each moves the model's output, and which heads matter most.

A budget is simulated by edits on a full cache. So one prefill serves every budget, unless the
prefill itself is chunked.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from locos._cache.block import cached_layers
from locos._heads import Budget
from locos._model.answering import COMPARED_TOKENS, Answer, Batch, Request, divergence
from locos._model.edits import CacheEdits, Edit, Edits, Window
from locos._model.engine import Engine
from locos._model.gradients import strength_gradients
from locos._model.kernels import FEW_ROWS
from locos._model.observing import Capture, groups, run_rows
from locos._model.prefix_cache import Prefix, PrefixCache
from locos._model.structure import require_finite


class Compared(NamedTuple):
    """One request under one budget, against the full cache."""

    # The reply under the budget, or None if only the divergence was asked for.
    answer: Answer | None
    # Means over the tokens of the full cache's reply: the KL divergence from that cache's
    # predictions, in nats, and whether the two have the same top token.
    kl: float
    agreement: float
    tokens: int


class _Reference(NamedTuple):
    """A request with the reply that the full cache gives."""

    number: int
    request: Request
    answer: Answer
    # The question and that reply, to be teacher-forced after the cached context.
    capture: Capture


def compare(
    engine: Engine, requests: Sequence[Request], budgets: Sequence[Budget], answered: Sequence[bool]
) -> list[list[Compared]]:
    """By budget and request. The cache is compressed before a request's question is read.

    The full cache's reply is teacher-forced under each budget. Where ``answered`` is set, the
    budget's own greedy reply is wanted too, and is decoded from the first token that differs.
    """
    found: list[dict[int, Compared]] = [{} for _ in budgets]
    layers, shape = cached_layers(engine), engine.structure.shape
    # The budgets, by the edits under which they read a context.
    by_prefill = defaultdict[Edits, list[tuple[CacheEdits, dict[int, Compared]]]](list)
    for budget, results in zip(budgets, found, strict=True):
        edits = CacheEdits((), ()) if budget.is_full else CacheEdits.of(shape, layers, budget)
        by_prefill[edits.context].append((edits, results))
    for batch in engine.read(requests):
        references = _references(batch, COMPARED_TOKENS)
        for prefill, members in by_prefill.items():
            cache = engine.prefix_cache() if prefill else batch.cache
            pending = _reread(cache, references, prefill)
            # Two sets of logits are held: the full cache's and a budget's.
            for captures in groups(cache, [each.capture for each in references], weight=2):
                group, pending = pending[: len(captures)], pending[len(captures) :]
                # Not the logits from decoding: a call of another shape would round differently.
                full_logits = _teacher_force(batch.cache, captures)[1]
                batch.cache.rewind()
                for edits, results in members:
                    results |= _compare_group(cache, group, full_logits, edits.question, answered)
                del full_logits  # Free them before the next group's are computed.
    return [[results[index] for index in range(len(requests))] for results in found]


def _reread(cache: PrefixCache, references: list[_Reference], edits: Edits) -> list[_Reference]:
    """The same requests, with their contexts read into ``cache`` under the edits, if any."""
    if not edits:
        return references
    texts = [each.capture.prefix.tokens for each in references]
    parts = cache.read(texts, [*map(len, texts)], edits=edits)
    contexts = [prefix for part in parts for prefix in part.values()]
    return [
        each._replace(capture=replace(each.capture, prefix=context))
        for each, context in zip(references, contexts, strict=True)
    ]


def _references(batch: Batch, max_tokens: int | None = None) -> list[_Reference]:
    found = []
    for index, request, prefix, answer in zip(
        batch.indices, batch.requests, batch.prefixes, batch.answer(), strict=True
    ):
        prompt, reply = request.prompt, answer.tokens[:max_tokens]
        context = batch.cache.branch(prefix, prompt[: request.context])
        capture = Capture(context, (*prompt[len(context) :], *reply[:-1]), reply)
        found.append(_Reference(index, request, answer, capture))
    return found


def _teacher_force(
    cache: PrefixCache, captures: Sequence[Capture]
) -> tuple[list[Prefix], list[Tensor]]:
    """The prompts with their replies, and the replies' logits in chunks, to bound the softmax."""
    texts, logits = run_rows(cache, captures)
    return texts, [chunk for reply in logits for chunk in reply.split(FEW_ROWS)]


def _divergence(full: Tensor, own: Tensor) -> Tensor:
    """[2, rows]: the KL divergence between two sets of logits, and whether they agree."""
    return torch.stack([divergence(full, own), own.argmax(-1) == full.argmax(-1)])


def _compare_group(
    cache: PrefixCache,
    group: Sequence[_Reference],
    full_logits: list[Tensor],
    edits: Sequence[Edit],
    answered: Sequence[bool],
) -> dict[int, Compared]:
    sizes = [len(full.capture.targets) for full in group]
    captures = [full.capture.edited(*edits) for full in group]
    if edits:
        texts, logits = _teacher_force(cache, captures)
        by_token = torch.cat(list(map(_divergence, full_logits, logits)), dim=1).cpu()
        require_finite(by_token, "logits")
    else:  # The cache is full, so the KL divergence is 0 and every token agrees.
        texts, by_token = [], torch.tensor([[0.0], [1.0]]).expand(2, sum(sizes))
    found, diverged, requests, prefixes = {}, {}, [], []
    for i, (full, (kl, agrees)) in enumerate(zip(group, by_token.split(sizes, 1), strict=True)):
        answer = full.answer if answered[full.number] else None
        mean_kl = max(float(kl.mean()), 0)
        found[full.number] = Compared(answer, mean_kl, float(agrees.mean()), len(kl))
        shared = full.answer.tokens[: int(agrees.cumprod(0).sum())]
        if answer and edits and len(shared) < len(answer.tokens):
            diverged[full.number], prompt = shared, (*full.request.prompt, *shared)
            stop_test = partial(_stop_test_after, full.request, shared)
            requests.append(replace(full.request, prompt=prompt, stop_test=stop_test))
            start = texts[i] if cache.can_truncate else captures[i].prefix
            prefixes.append(cache.branch(start, prompt[:-1]))
    if diverged:
        rests = Batch(cache, [*diverged], requests, prefixes).answer()
        for (index, shared), rest in zip(diverged.items(), rests, strict=True):
            found[index] = found[index]._replace(answer=replace(rest, tokens=shared + rest.tokens))
    cache.rewind()
    return found


def _stop_test_after(request: Request, tokens: Sequence[int]) -> Callable[[int], str | None]:
    """The request's stop test, which has seen these tokens of the reply already."""
    stop_test = request.stop_test()
    for token in tokens:
        stop_test(token)
    return stop_test


def fisher_scores(
    engine: Engine, requests: Sequence[Request], sink: int, recent: int
) -> list[list[float]]:
    """For each request and KV head, an estimate of how much streaming would change the reply.

    Let a strength blend full attention (0) with streaming (1). This is the Fisher information of
    that strength at 0, along the model's own reply. To second order, it is twice the KL divergence
    that streaming this head alone would cause.
    """
    scores: dict[int, list[float]] = {}
    window = Window(engine.structure.shape.heads, sink, recent, strength=0.0)
    # For each KV head, the number of query heads that share it.
    sizes = [x.heads // x.kv_heads for x in engine.structure.layers for _ in range(x.kv_heads)]
    for batch in engine.read(requests):
        captures = [each.capture for each in _references(batch)]
        windows = [window] * len(captures)
        by_head = strength_gradients(engine, batch.cache, captures, windows, fisher_objective)
        squares = torch.stack([own.sum(1) for own in by_head.split(sizes, 1)], 1).square()
        require_finite(squares, "gradients")
        scores.update(zip(batch.indices, squares.tolist(), strict=True))
    return [scores[index] for index in range(len(requests))]


def fisher_objective(logits: Tensor, reply: Sequence[int]) -> Tensor:
    """The logits along a random direction whose covariance is their Fisher matrix, diag p - p p'.

    Its squared gradient is an unbiased estimate of the Fisher information. So is that of a sampled
    token's log-probability, but where the model is sure, that is nearly always 0 and rarely huge.
    """
    p = logits.detach().softmax(-1)
    generator = torch.Generator().manual_seed(hash(tuple(reply)))
    signs = torch.randint(2, logits.shape, generator=generator, dtype=torch.int8) * 2 - 1
    spread = p.sqrt() * signs.to(logits.device)
    return (logits * (spread - p * spread.sum(-1, keepdim=True))).sum()
