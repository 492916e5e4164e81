"""Answering from a cache in which some heads keep only the two ends of the context."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache

import torch
from torch import Tensor

from locos._heads import Head
from locos._model.attention.tap import AttentionCall, Tap, hiding
from locos._model.attention.tiles import Tile
from locos._model.structure.anatomy import Anatomy


@dataclass(frozen=True)
class Streaming:
    """Heads that keep only the first ``sink`` and last ``recent`` tokens of a context."""

    heads: tuple[Head, ...]
    sink: int
    recent: int


@contextmanager
def streaming(tap: Tap, anatomy: Anatomy, budget: Streaming, context: int) -> Iterator[None]:
    """The rows after the first ``context`` tokens see them as the budget has left them."""
    heads = set(budget.heads)
    streams = {
        layer.attention: cache(torch.tensor(own)[:, None].to)
        for layer in anatomy.layers
        if any(own := [Head(layer.index, head) in heads for head in range(layer.heads)])
    }

    def shortened(call: AttentionCall, tile: Tile) -> Tile:
        dropped = (tile.positions >= budget.sink) & (tile.positions < context - budget.recent)
        query, key = call.query[:, :, tile.rows], call.key[:, :, : tile.positions.shape[-1]]
        return replace(tile, mask=hiding(tile.mask, query, key, dropped & (tile.asking >= context)))

    def attend_again(call: AttentionCall) -> Tensor | None:
        assert tap.layout is not None
        if call.module not in streams or tap.layout.positions.max() < context:
            return None
        short = tap.output(call, [shortened(call, tile) for tile in call.tiles])
        return short.where(streams[call.module](short.device), call.output)

    with tap.listening(attend_again):
        yield
