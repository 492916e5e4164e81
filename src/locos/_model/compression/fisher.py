"""How much a reply depends on each KV head's reach: the Fisher information of a gate.

In the rows after a context, a KV head's query heads give g z + (1 - g) z', where z' sees the sink
and recent tokens only. At g = 1, the Fisher information of g is, to second order, twice the KL
divergence that streaming this head would cause.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from locos._kv import Budget
from locos._model.attention.gates import Crossing, Gate, gate_gradients
from locos._model.attention.observing import Watch
from locos._model.compression.masking import Masking
from locos._model.decoding.engine import Engine, Request
from locos._model.structure.anatomy import require_finite


def fisher_scores(
    engine: Engine, requests: Sequence[Request], sink: int, recent: int
) -> list[list[float]]:
    """For each request, an unbiased estimate for every KV head, along the model's own reply."""
    every = engine.anatomy.shape.kv.heads
    streamed = Masking(engine, Budget(frozenset(every), sink, recent))

    def setting(at: Crossing) -> Tensor:
        return at.call.output.new_zeros(at.call.output.shape[1], at.layer.kv_heads).float()

    def output(at: Crossing, shift: Tensor) -> Tensor:
        # The shift is g - 1. At 0, nothing flows back through z'.
        with torch.no_grad():
            reach = at.call.output - streamed.output(at.call)
        by_head = shift.repeat_interleave(at.layer.heads // at.layer.kv_heads, dim=1)
        return at.call.output + by_head[..., None] * reach

    scores: dict[int, list[float]] = {}
    for batch in engine.read(requests):
        watches = [
            Watch(
                batch.store.branch(root, request.prompt[: request.context]),
                (*request.prompt[request.context :], *answer.tokens[:-1]),
                answer.tokens,
            )
            for request, root, answer in zip(
                batch.requests, batch.roots, batch.answer(), strict=True
            )
        ]
        slopes: dict[int, list[Tensor]] = {id(watch): [] for watch in watches}
        for at, slope in gate_gradients(engine, batch.store, watches, Gate(setting, output), probe):
            for watch, rows in at.watches:
                slopes[id(watch)].append(slope[rows].sum(0).to(engine.tap.device))
        squares = torch.stack([torch.cat(own) for own in slopes.values()]).square().cpu()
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
