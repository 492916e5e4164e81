"""Sizing batches by the free memory, and backing off where that was too hopeful."""

import gc
import warnings
from collections.abc import Callable, Sequence
from typing import TypeVar

import psutil
import torch

from locos._model.decoding.engine import Engine
from locos._trials.packing import Room

T = TypeVar("T")

# Larger packs would decode little faster, and hold more memory.
ON_CPU, ON_ACCELERATOR = Room(4096, 64), Room(8192, 128)
_SHARE_OF_FREE = 4
_FEWEST_ROWS = 32


def room_for(engine: Engine) -> Room:
    """In powers of two, so that a little more or less free memory changes no batch."""
    devices = {engine.anatomy.input_of(x.output.module).device for x in engine.anatomy.layers}
    most = ON_CPU if all(device.type == "cpu" for device in devices) else ON_ACCELERATOR
    per_token = sum(layer.kv_heads * layer.kv_bytes for layer in engine.anatomy.layers)
    fitting = min(map(_free_bytes, devices)) // (_SHARE_OF_FREE * per_token)
    return most._replace(tokens=min(most.tokens, 1 << max(fitting.bit_length() - 1, 0)))


class Backoff:
    """Out of memory, it halves the batch, and then the rows of a forward call. The engine
    remembers both.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine, self._tap = engine, engine.tap

    def run(self, items: Sequence[T], work: Callable[[Sequence[T]], None]) -> None:
        while items:
            batch = items[: self._engine.most_items]
            try:
                work(batch)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                if not self._shrink(len(batch)):
                    raise MemoryError(str(error)) from error
            else:
                items = items[len(batch) :]
                continue
            # Only here, outside the handler, are the failed call's tensors out of reach.
            gc.collect()
            torch.cuda.empty_cache()

    def _shrink(self, failed: int) -> bool:
        if failed > 1:
            self._engine.most_items = failed // 2
        elif self._tap.rows > _FEWEST_ROWS:
            self._tap.rows //= 2
        else:
            return False
        warnings.warn("Out of memory: going on with smaller batches.", stacklevel=2)
        return True


def is_out_of_memory(error: Exception) -> bool:
    # Only CUDA has an exception of its own; the CPU and MPS say it in words.
    phrases = ("out of memory", "can't allocate memory", "not enough memory")
    is_named = isinstance(error, torch.OutOfMemoryError | MemoryError)
    return is_named or any(phrase in str(error) for phrase in phrases)


def _free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    return psutil.virtual_memory().available
