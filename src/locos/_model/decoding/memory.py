"""Sizing batches by the free memory, and backing off where that was too hopeful."""

import gc
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import TYPE_CHECKING, TypeVar

import psutil
import torch

from locos._errors import warn
from locos._trials.packing import BatchLimits

if TYPE_CHECKING:
    from locos._model.decoding.engine import Engine

T = TypeVar("T")

# Larger packs would decode little faster, and hold more memory.
ON_CPU, ON_ACCELERATOR = BatchLimits(4096, 64, 1 << 32), BatchLimits(8192, 128, 1 << 40)
# Of the free memory: a pack's tokens beyond its longest prompt, and a batch of long replies.
_FOR_A_PACK, _FOR_REPLIES = 1 / 4, 3 / 5
_FEWEST_ROWS = 32
_OUT_OF_MEMORY = (
    "out of memory",
    "can't allocate memory",
    "not enough memory",
    "Invalid buffer size",
    "CUBLAS_STATUS_ALLOC_FAILED",
)


def room_for(engine: "Engine") -> BatchLimits:
    per_token = Counter[torch.device]()
    for layer in engine.anatomy.layers:
        device = engine.anatomy.input_of(layer.output.module).device
        per_token[device] += layer.kv_heads * layer.kv_bytes
    # Each device holds its own layers' part of the cache.
    tokens = min(free_bytes(device) // own for device, own in per_token.items())
    return room_of(tokens, per_token.total(), all(device.type == "cpu" for device in per_token))


def room_of(free_tokens: int, bytes_per_token: int, on_cpu: bool) -> BatchLimits:
    """In coarse steps, so that a little more or less free memory changes no batch."""

    def coarse(share: float, bits: int) -> int:
        tokens = max(int(share * free_tokens), 1)
        lost = max(tokens.bit_length() - bits, 0)
        return tokens >> lost << lost

    most = ON_CPU if on_cpu else ON_ACCELERATOR
    replies = min(most.reply_bytes, coarse(_FOR_REPLIES, 2) * bytes_per_token)
    return BatchLimits(min(most.tokens, coarse(_FOR_A_PACK, 1)), most.prompts, replies)


class Backoff:
    """Out of memory, it halves the tokens of a batch, and then the rows of a forward call. The
    engine remembers both.
    """

    def __init__(self, engine: "Engine") -> None:
        self._engine, self._tap = engine, engine.tap

    def run(
        self, items: Sequence[T], work: Callable[[Sequence[T]], None], tokens: Callable[[T], int]
    ) -> None:
        while items:
            totals = [*accumulate(map(tokens, items))]
            batch = items[: bisect_right(totals, self._engine.most_tokens or totals[-1]) or 1]
            try:
                work(batch)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                if not self._shrink(len(batch), totals[len(batch) - 1]):
                    raise MemoryError(str(error)) from error
            else:
                items = items[len(batch) :]
                continue
            # Only here, outside the handler, are the failed call's tensors out of reach.
            gc.collect()
            torch.cuda.empty_cache()

    def _shrink(self, items: int, tokens: int) -> bool:
        if items > 1:
            engine = self._engine
            engine.most_tokens = tokens // 2
            engine.room = engine.room._replace(reply_bytes=engine.room.reply_bytes // 2)
        elif self._tap.rows > _FEWEST_ROWS:
            self._tap.rows //= 2
        else:
            return False
        warn("Out of memory: going on with smaller batches.")
        return True


def is_out_of_memory(error: Exception) -> bool:
    # Only CUDA's allocator has an exception of its own; the others say it in words.
    is_named = isinstance(error, torch.OutOfMemoryError | MemoryError)
    return is_named or any(phrase in str(error) for phrase in _OUT_OF_MEMORY)


def free_bytes(device: torch.device) -> int:
    """What torch has cached but does not use is free too."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    if device.type == "mps":
        return torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
    return psutil.virtual_memory().available
