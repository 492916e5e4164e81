"""Answering from a cache in which some heads keep only the two ends of the context."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial

import torch
from torch import Tensor

from locos._heads import Head
from locos._model.attention.kernels import additive
from locos._model.attention.tap import AttentionCall, Tap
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

    def bias(dtype: torch.dtype, tile: Tile) -> Tensor:
        kept = (tile.positions < budget.sink) | (tile.positions >= context - budget.recent)
        return additive(kept | (tile.asking < context), dtype)

    def attend_again(call: AttentionCall) -> Tensor | None:
        assert tap.layout is not None
        if call.module not in streams or tap.layout.positions.max() < context:
            return None
        short = tap.output(call, partial(bias, call.query.dtype))
        return short.where(streams[call.module](short.device), call.output)

    with tap.listening(attend_again):
        yield
