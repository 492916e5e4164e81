"""Answering from a cache in which some heads keep only the two ends of the context."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from locos._heads import Head
from locos._model.attention.tap import AttentionCall, Tap, explicit_mask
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
        layer.attention: torch.tensor([Head(layer.index, h) in heads for h in range(layer.heads)])
        for layer in anatomy.layers
    }

    def attend_again(call: AttentionCall) -> Tensor | None:
        assert tap.layout is not None
        positions = tap.layout.positions[-call.key.shape[2] :]
        asking = positions[-call.query.shape[2] :, None] >= context
        if not (streams[call.module].any() and asking.any()):
            return None
        dropped = asking & (positions >= budget.sink) & (positions < context - budget.recent)
        mask = explicit_mask(call.mask, call.query, call.key)
        mask = mask.masked_fill(dropped.to(mask.device), torch.finfo(mask.dtype).min)
        with tap.listening(lambda _: None):
            short, _ = tap.attend(
                call.module, call.query, call.key, call.value, mask, **call.options
            )
        return short.where(streams[call.module][:, None].to(mask.device), call.output)

    with tap.listening(attend_again):
        yield
