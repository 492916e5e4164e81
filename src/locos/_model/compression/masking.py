"""Streaming heads on a full cache, by hiding keys. One prefill then serves every budget."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from locos._kv import Budget
from locos._model.attention.kernels import additive
from locos._model.attention.tap import AttentionCall, Tap, explicit_mask
from locos._model.attention.tiles import Tile
from locos._model.compression.heads import HeadGroup
from locos._model.decoding.engine import Engine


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
