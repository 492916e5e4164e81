"""What each budget makes of a prompt, beside the full cache. The context is read only once."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from locos._kv import Budget
from locos._model.anatomy import require_finite
from locos._model.engine import Answer, Batch, Engine, Request
from locos._model.gradients import Crossing, Gate, gate_gradients
from locos._model.kernels import FEW_ROWS, HeadGroup, Tile, additive, explicit_mask
from locos._model.observing import Watch, groups
from locos._model.stores import Prefix, Store
from locos._model.tap import AttentionCall, Tap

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


@dataclass(frozen=True)
class _Case:
    index: int
    request: Request
    full: Answer
    # The question and the full cache's reply, after the context.
    watch: Watch


def compare(
    engine: Engine, requests: Sequence[Request], budgets: Sequence[Budget], answered: Sequence[bool]
) -> list[list[Compared]]:
    """By budget and request. The heads stream from the end of a request's context on.

    Replies are greedy, so a budget that agrees with the full cache throughout has given its reply.
    Those that are to be ``answered`` go on by themselves from where they part.
    """
    found: list[dict[int, Compared]] = [{} for _ in budgets]
    for batch in engine.read(requests):
        store, cases = batch.store, {id(case.watch): case for case in _cases(batch)}
        # Two sets of logits are held: the full cache's and a budget's.
        for watches in groups(store, [case.watch for case in cases.values()], weight=2):
            own = [cases[id(watch)] for watch in watches]
            # The same call as under a budget, since one of another shape would round otherwise.
            full = _along(store, watches)[1]
            store.rewind()
            for budget, results in zip(budgets, found, strict=True):
                # Only a store that holds one text at a time ever reads a context again.
                with masked(engine, budget, 0 if store.cuts_back else own[0].request.context):
                    results.update(_beside(store, own, full, budget, answered))
            del full  # Before the next group's are made.
    return [[results[index] for index in range(len(requests))] for results in found]


def _cases(batch: Batch) -> Iterator[_Case]:
    for index, request, root, full in zip(
        batch.indices, batch.requests, batch.roots, batch.answer(), strict=True
    ):
        prompt, reply = request.prompt, full.tokens[:_COMPARED_TOKENS]
        context = batch.store.branch(root, prompt[: request.context])
        watch = Watch(context, (*prompt[len(context) :], *reply[:-1]), reply)
        yield _Case(index, request, full, watch)


def _along(store: Store, watches: Sequence[Watch]) -> tuple[list[Prefix], list[Tensor]]:
    """The texts with their replies, and views of the replies' logits, a few rows each."""
    kept = [len(watch.targets) for watch in watches]
    texts, logits = store.extend([w.branch for w in watches], [w.fed for w in watches], kept)
    return texts, [part for reply in logits for part in reply.split(FEW_ROWS)]


def _divergence(full: Tensor, own: Tensor) -> Tensor:
    """[2, rows]: the KL divergence between two sets of logits, and whether they agree."""
    full, own = full.log_softmax(-1), own.log_softmax(-1)
    # A token that the model rules out has a log-probability of minus infinity under both.
    kl = (full.exp() * (full - own)).masked_fill_(full.isneginf(), 0).sum(-1)
    return torch.stack([kl, own.argmax(-1) == full.argmax(-1)])


def _beside(
    store: Store,
    cases: Sequence[_Case],
    full: list[Tensor],
    budget: Budget,
    answered: Sequence[bool],
) -> dict[int, Compared]:
    sizes = [len(case.watch.targets) for case in cases]
    if budget.streaming:
        texts, own = _along(store, [case.watch for case in cases])
        by_token = torch.cat([*map(_divergence, full, own)], dim=1).cpu()
        require_finite(by_token, "logits")
    else:
        texts, by_token = [], torch.tensor([[0.0], [1.0]]).expand(2, sum(sizes))
    found, parted = {}, {}
    for at, (case, (kl, agrees)) in enumerate(zip(cases, by_token.split(sizes, 1), strict=True)):
        answer = case.full if answered[case.index] else None
        found[case.index] = Compared(
            answer, max(float(kl.mean()), 0), float(agrees.mean()), len(kl)
        )
        shared = case.full.tokens[: int(agrees.cumprod(0).sum())]
        if answer and texts and len(shared) < len(answer.tokens):
            prompt = (*case.request.prompt, *shared)
            stop_test = partial(_resumed, case.request, shared)
            root = store.branch(texts[at] if store.cuts_back else case.watch.branch, prompt[:-1])
            request = replace(case.request, prompt=prompt, stop_test=stop_test)
            parted[case.index] = shared, request, root
    if parted:
        beginnings, requests, roots = map(list, zip(*parted.values(), strict=True))
        rests = Batch(store, [*parted], requests, roots).answer()
        for index, begun, rest in zip(parted, beginnings, rests, strict=True):
            found[index] = found[index]._replace(answer=replace(rest, tokens=begun + rest.tokens))
    store.rewind()
    return found


def _resumed(request: Request, tokens: Sequence[int]) -> Callable[[int], str | None]:
    stop_test = request.stop_test()
    for token in tokens:
        stop_test(token)
    return stop_test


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


class Masking:
    """From position ``first`` on, a streaming head sees its sink, recent and own tokens only."""

    def __init__(self, engine: Engine, budget: Budget, first: int = 0) -> None:
        self._tap, self._budget, self._first = engine.tap, budget, first
        self._groups = {
            layer.attention: [
                (HeadGroup(layer, own), streams)
                for streams, own in enumerate(budget.parted(layer.index, layer.kv_heads))
                if own
            ]
            for layer in engine.anatomy.layers
        }
        # The layers of one forward call share their tiles.
        self._layout = self._tap.layout
        self._narrowed: dict[int, tuple[Tile, Tensor, Tensor, bool]] = {}

    def output(self, call: AttentionCall) -> Tensor:
        has_streaming = any(streams for _, streams in self._groups[call.module])
        if not (has_streaming and any(self._narrow(call, tile)[2] for tile in call.tiles)):
            # The full cache's own call, so that not even the rounding differs.
            return self._tap.output(call)
        batch, heads, rows, _ = call.query.shape
        output = call.query.new_empty(batch, rows, heads, call.value.shape[-1])
        for tile in call.tiles:
            query, states = call.query[:, :, tile.rows], (call.key, call.value)
            for group, streams in self._groups[call.module]:
                mask = tile.mask
                if streams:
                    keys, mask, _ = self._narrow(call, tile)
                    key, value = (group.cached(x.index_select(2, keys)) for x in states)
                else:
                    key, value = (tile.of(group.cached(x)) for x in states)
                part = group.attend(query, key, value, mask, call.options)
                group.place(part, output[:, tile.rows])
        return output

    def _narrow(self, call: AttentionCall, tile: Tile) -> tuple[Tensor, Tensor, bool]:
        """The keys that some row of the tile still sees, their mask, and whether any is hidden."""
        if self._layout is not self._tap.layout or len(self._narrowed) > 2 * len(call.tiles):
            self._layout, self._narrowed = self._tap.layout, {}
        if id(tile) not in self._narrowed:
            budget, query = self._budget, call.query[:, :, tile.rows]
            keys = torch.arange(call.key.shape[2], device=query.device)[tile.keys]
            seen = explicit_mask(tile.mask, query, keys.view(1, 1, -1)) == 0
            kept = (tile.positions < budget.sink) | (tile.positions >= tile.asking - budget.recent)
            kept = kept | (tile.asking < self._first)
            seen, hides = seen & kept, bool((seen & ~kept).any())
            (needed,) = seen.flatten(0, -2).any(0).nonzero(as_tuple=True)
            mask = additive(seen[..., needed], query.dtype)
            self._narrowed[id(tile)] = tile, keys[needed], mask, hides
        return self._narrowed[id(tile)][1:]


@contextmanager
def masked(engine: Engine, budget: Budget, first: int = 0) -> Iterator[None]:
    tap: Tap = engine.tap
    before, tap.attention = tap.attention, Masking(engine, budget, first).output
    try:
        yield
    finally:
        tap.attention = before
