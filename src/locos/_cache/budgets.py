"""Streaming heads simulated on a full cache, so that one prefill serves every budget and score."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from locos._heads import Budget, Shape
from locos._model.edits import Window
from locos._model.engine import Answer, Batch, Engine, Request
from locos._model.gradients import strength_gradients
from locos._model.kernels import FEW_ROWS
from locos._model.observing import Capture, groups, run_rows
from locos._model.prefix_cache import Prefix, PrefixCache
from locos._model.structure import require_finite

# Of a reply. It bounds the logits that are held.
_COMPARED_TOKENS = 1024


class Compared(NamedTuple):
    # None where only the divergence was asked for.
    answer: Answer | None
    # Means over the tokens of the full cache's reply: the KL divergence from that cache's
    # predictions, in nats, and whether the two put the same token first.
    kl: float
    agreement: float
    tokens: int


class _Case(NamedTuple):
    number: int
    request: Request
    full: Answer
    # The question and the full cache's reply, after the context.
    capture: Capture


def streaming_edit(shape: Shape, budget: Budget) -> Window:
    """The edit that hides from each streaming head what its cache would have dropped."""
    heads = [h for h in shape.heads if (h.layer, shape.kv_head(h)) in budget.streaming]
    return Window(heads, budget.sink, budget.recent)


def compare(
    engine: Engine, requests: Sequence[Request], budgets: Sequence[Budget], answered: Sequence[bool]
) -> list[list[Compared]]:
    """By budget and request. The heads stream from the end of a request's context on.

    Replies are greedy, so a budget that agrees with the full cache throughout has given its reply.
    Those that are to be ``answered`` go on by themselves from where they part.
    """
    found: list[dict[int, Compared]] = [{} for _ in budgets]
    windows = [streaming_edit(engine.structure.shape, budget) for budget in budgets]
    for batch in engine.read(requests):
        cache, cases = batch.cache, _cases(batch, _COMPARED_TOKENS)
        # Two sets of logits are held: the full cache's and a budget's.
        for captures in groups(cache, [case.capture for case in cases], weight=2):
            own, cases = cases[: len(captures)], cases[len(captures) :]
            # The same call as under a budget, since one of another shape would round otherwise.
            full = _along(cache, captures)[1]
            cache.rewind()
            for window, results in zip(windows, found, strict=True):
                results.update(_beside(cache, own, full, window, answered))
            del full  # Before the next group's are made.
    return [[results[index] for index in range(len(requests))] for results in found]


def _cases(batch: Batch, most_tokens: int | None = None) -> list[_Case]:
    cases = []
    for index, request, prefix, full in zip(
        batch.indices, batch.requests, batch.prefixes, batch.answer(), strict=True
    ):
        prompt, reply = request.prompt, full.tokens[:most_tokens]
        context = batch.cache.branch(prefix, prompt[: request.context])
        capture = Capture(context, (*prompt[len(context) :], *reply[:-1]), reply)
        cases.append(_Case(index, request, full, capture))
    return cases


def _along(cache: PrefixCache, captures: Sequence[Capture]) -> tuple[list[Prefix], list[Tensor]]:
    """The texts with their replies, and views of the replies' logits, a few rows each."""
    texts, logits = run_rows(cache, captures)
    return texts, [part for reply in logits for part in reply.split(FEW_ROWS)]


def _divergence(full: Tensor, own: Tensor) -> Tensor:
    """[2, rows]: the KL divergence between two sets of logits, and whether they agree."""
    full, own = full.log_softmax(-1), own.log_softmax(-1)
    # A token that the model rules out has a log-probability of minus infinity under both.
    kl = (full.exp() * (full - own)).masked_fill_(full.isneginf(), 0).sum(-1)
    return torch.stack([kl, own.argmax(-1) == full.argmax(-1)])


def _beside(
    cache: PrefixCache,
    cases: Sequence[_Case],
    full: list[Tensor],
    window: Window,
    answered: Sequence[bool],
) -> dict[int, Compared]:
    sizes = [len(case.capture.targets) for case in cases]
    captures = [case.capture.edited(window) for case in cases]
    if window.heads:
        texts, own = _along(cache, captures)
        by_token = torch.cat([*map(_divergence, full, own)], dim=1).cpu()
        require_finite(by_token, "logits")
    else:
        texts, by_token = [], torch.tensor([[0.0], [1.0]]).expand(2, sum(sizes))
    found, parted = {}, {}
    for at, (case, (kl, agrees)) in enumerate(zip(cases, by_token.split(sizes, 1), strict=True)):
        answer = case.full if answered[case.number] else None
        found[case.number] = Compared(
            answer, max(float(kl.mean()), 0), float(agrees.mean()), len(kl)
        )
        shared = case.full.tokens[: int(agrees.cumprod(0).sum())]
        if answer and texts and len(shared) < len(answer.tokens):
            prompt = (*case.request.prompt, *shared)
            stop_test = partial(_resumed, case.request, shared)
            prefix = cache.branch(
                texts[at] if cache.can_truncate else captures[at].branch, prompt[:-1]
            )
            request = replace(case.request, prompt=prompt, stop_test=stop_test)
            parted[case.number] = shared, request, prefix
    if parted:
        beginnings, requests, prefixes = map(list, zip(*parted.values(), strict=True))
        rests = Batch(cache, [*parted], requests, prefixes).answer()
        for index, begun, rest in zip(parted, beginnings, rests, strict=True):
            found[index] = found[index]._replace(answer=replace(rest, tokens=begun + rest.tokens))
    cache.rewind()
    return found


def _resumed(request: Request, tokens: Sequence[int]) -> Callable[[int], str | None]:
    stop_test = request.stop_test()
    for token in tokens:
        stop_test(token)
    return stop_test


def fisher_scores(
    engine: Engine, requests: Sequence[Request], sink: int, recent: int
) -> list[list[float]]:
    """For each request and KV head, the Fisher information of the strength of its streaming.

    It is an unbiased estimate at a strength of 0, along the model's own reply. To second order,
    that is twice the KL divergence that streaming this head alone would cause.
    """
    scores: dict[int, list[float]] = {}
    window = Window(engine.structure.shape.heads, sink, recent, strength=0.0)
    sizes = [x.heads // x.kv_heads for x in engine.structure.layers for _ in range(x.kv_heads)]
    for batch in engine.read(requests):
        captures = [case.capture for case in _cases(batch)]
        by_head = strength_gradients(engine, batch.cache, captures, [window] * len(captures), probe)
        squares = torch.stack([own.sum(1) for own in by_head.split(sizes, 1)], 1).square()
        require_finite(squares, "gradients")
        scores.update(zip(batch.indices, squares.tolist(), strict=True))
    return [scores[index] for index in range(len(requests))]


def probe(logits: Tensor, reply: Sequence[int]) -> Tensor:
    """The logits along a random direction whose covariance is their Fisher matrix, diag p - p p'.

    The log-probability of a drawn token has that covariance too, but where the model is sure, its
    gradient is nearly always 0 and rarely huge. This one takes in every token each time.
    """
    chances = logits.detach().softmax(-1)
    generator = torch.Generator().manual_seed(hash(tuple(reply)))
    signs = torch.randint(2, logits.shape, generator=generator, dtype=torch.int8) * 2 - 1
    spread = chances.sqrt() * signs.to(logits.device)
    return (logits * (spread - chances * spread.sum(-1, keepdim=True))).sum()
