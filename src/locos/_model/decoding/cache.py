"""A KV cache that is not copied whole for each new token."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer

# Capacity is a multiple of this, so that every head lies aligned, and rounds the same, in any.
_BLOCK = 256


def capacity(length: int) -> int:
    return ((length + length // 16) // _BLOCK + 1) * _BLOCK


class GrowingCache(DynamicCache):
    """``windows`` says, by layer, how many tokens a row sees, where that is limited."""

    def __init__(self, windows: Sequence[int | None] = ()) -> None:
        super().__init__()
        self.layer_class_to_replicate = _GrowingLayer
        self.windows, self.window = windows, max(filter(None, windows), default=0)
        self.sliding = {layer for layer, window in enumerate(windows) if window}
        # The tokens that are about to be read. BatchLimits for all of them is made at once.
        self.expected = 0
        self._kept: Callable[[torch.device], Tensor] | None = None

    @contextmanager
    def keeping(self, is_kept: NDArray[np.bool_]) -> Iterator[None]:
        """In a forward call, each sliding layer lets go of its other keys as soon as it can."""
        self._kept = None if is_kept.all() else cache(torch.from_numpy(is_kept.nonzero()[0]).to)
        try:
            yield
        finally:
            self._kept = None

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *_args: Any, **_kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        expected = 0 if layer_idx in self.sliding else self.expected
        states = super().update(key_states, value_states, layer_idx, expected)
        if self._kept and layer_idx in self.sliding:
            layer: Any = self.layers[layer_idx]
            layer.buffers = [x.index_select(2, self._kept(x.device)) for x in states]
            layer.keys, layer.values = layer.buffers
        return states


class _GrowingLayer(DynamicLayer):
    """Its keys and values are views of the start of buffers with room to spare."""

    buffers: Sequence[Tensor] = ()

    def update(
        self,
        key_states: Tensor,
        value_states: Tensor,
        expected: int = 0,
        *_args: Any,
        **_kwargs: Any,
    ) -> tuple[Tensor, Tensor]:
        keys, values = key_states, value_states
        if not self.is_initialized:
            self.lazy_initialization(keys, values)
        held = self.get_seq_length()
        end = held + keys.shape[-2]
        if not self.buffers or end > self.buffers[0].shape[-2]:
            size = capacity(max(end, expected))
            grown = [x.new_empty(*x.shape[:-2], size, x.shape[-1]) for x in (keys, values)]
            for new, old in zip(grown, self.buffers, strict=False):
                new[..., :held, :] = old[..., :held, :]
            self.buffers = grown
        # Written through aliases, so that a graph goes to the caller and none stays in the cache.
        all_keys, all_values = (buffer[..., :end, :].detach() for buffer in self.buffers)
        all_keys[..., held:, :], all_values[..., held:, :] = keys, values
        self.keys, self.values = all_keys.detach(), all_values.detach()
        return all_keys, all_values
