"""Sizing batches by the free memory, and backing off where that was too hopeful."""

import gc
import warnings
from collections.abc import Callable, Sequence
from typing import TypeVar

import psutil
import torch

from locos._model.engine import Engine
from locos._trials.packing import Room

T = TypeVar("T")

_ON_ACCELERATOR = Room(8192, 128)
_CPU_TOKENS, _TOKENS_A_PROMPT = (1024, 4096), 32
_SHARE_OF_FREE = 4
_FEWEST_ROWS = 32


def largest_room(weights: int, attention_width: int, *, on_cpu: bool) -> Room:
    """A row attends across its whole pack. On a CPU, that may add a quarter to its products.

    ``weights`` counts the layers' parameters, and ``attention_width`` the products for one key.
    """
    if not on_cpu:
        return _ON_ACCELERATOR
    least, most = _CPU_TOKENS
    tokens = min(max(_power_of_two(weights // attention_width // 4), least), most)
    return Room(tokens, tokens // _TOKENS_A_PROMPT)


def room_for(engine: Engine) -> Room:
    anatomy, layers = engine.anatomy, engine.anatomy.layers
    devices = {anatomy.input_of(layer.output.module).device for layer in layers}
    most = largest_room(
        sum(weight.numel() for block in anatomy.blocks for weight in block.parameters()),
        sum(2 * layer.heads * layer.output.width for layer in layers),
        on_cpu=all(device.type == "cpu" for device in devices),
    )
    per_token = sum(layer.kv_heads * layer.kv_bytes for layer in layers)
    fitting = min(map(_free_bytes, devices)) // (_SHARE_OF_FREE * per_token)
    # So that a little more or less free memory changes no batch.
    return most._replace(tokens=min(most.tokens, _power_of_two(fitting)))


class Backoff:
    """Out of memory, it halves the batch, and then the rows of a forward call. It remembers."""

    def __init__(self, engine: Engine) -> None:
        self._tap = engine.tap
        self._most: int | None = None

    def run(self, items: Sequence[T], work: Callable[[Sequence[T]], None]) -> None:
        while items:
            batch = items[: self._most]
            try:
                work(batch)
            except (RuntimeError, MemoryError) as error:
                if not _is_out_of_memory(error):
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
            self._most = failed // 2
        elif self._tap.rows > _FEWEST_ROWS:
            self._tap.rows //= 2
        else:
            return False
        warnings.warn("Out of memory: going on with smaller batches.", stacklevel=2)
        return True


def _power_of_two(most: int) -> int:
    return 1 << max(most.bit_length() - 1, 0)


def _is_out_of_memory(error: Exception) -> bool:
    # Only CUDA has an exception of its own; the CPU and MPS say it in words.
    phrases = ("out of memory", "can't allocate memory", "not enough memory")
    is_named = isinstance(error, torch.OutOfMemoryError | MemoryError)
    return is_named or any(phrase in str(error) for phrase in phrases)


def _free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    return psutil.virtual_memory().available
