"""A KV cache that is not copied whole for each new token."""

from typing import Any

from torch import Tensor
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer

# Capacity is a multiple of this, so that every head lies aligned, and rounds the same, in any.
_BLOCK = 256


class GrowingCache(DynamicCache):
    """Every layer keeps all of its keys, sliding layers too."""

    def __init__(self) -> None:
        super().__init__()
        self.layer_class_to_replicate = _GrowingLayer


class _GrowingLayer(DynamicLayer):
    """Its keys and values are views of the start of buffers with room to spare."""

    _buffers: tuple[Tensor, ...] = ()

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        keys, values = key_states, value_states
        if not self.is_initialized:
            self.lazy_initialization(keys, values)
        held = self.get_seq_length()
        end = held + keys.shape[-2]
        if not self._buffers or end > self._buffers[0].shape[-2]:
            capacity = ((end + end // 16) // _BLOCK + 1) * _BLOCK
            grown = tuple(x.new_empty(*x.shape[:-2], capacity, x.shape[-1]) for x in (keys, values))
            for new, old in zip(grown, self._buffers, strict=False):
                new[..., :held, :] = old[..., :held, :]
            self._buffers = grown
        # Written through aliases, so that a graph goes to the caller and none stays in the cache.
        all_keys, all_values = (buffer[..., :end, :].detach() for buffer in self._buffers)
        all_keys[..., held:, :], all_values[..., held:, :] = keys, values
        self.keys, self.values = all_keys.detach(), all_values.detach()
        return all_keys, all_values
