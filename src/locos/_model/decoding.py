"""Decoding: sampling tokens, and continuous batching of long replies."""

import random
import sys
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, lru_cache
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from locos._model.attention import AttentionHook
from locos._model.edits import Edits
from locos._model.kernels import BatchedLayout
from locos._model.structure import require_finite
from locos._text.batching import BatchLimits

# The number of offsets into the table of Gumbel noise.
_DRAWS = 1 << 21
# A cache length that no text of the checks has, to expose models that take positions from it.
FALSE_LENGTH = 1 << 20
# Capacities are multiples of this, so that memory alignment, and so rounding, is the same in all.
_BLOCK = 256

# Names a tensor of a cache: (layer, "keys" or "values", None), or (layer, name, number) for a
# recurrent state.
Part = tuple[int, str, int | None]


@dataclass(frozen=True)
class Sampling:
    temperature: float
    top_p: float
    seed: int
    # 0 is no limit.
    top_k: int = 0


def choose(logits: Tensor, samplings: Sequence[Sampling | None], steps: Sequence[int]) -> list[int]:
    """Each row's next token, with one host sync. None is greedy.

    A draw depends only on the seed and the step within the reply, and so not on the batch.
    """
    best, tokens = logits.max(-1)
    by_sampling: dict[Sampling, list[tuple[int, int]]] = {}
    for row, (sampling, step) in enumerate(zip(samplings, steps, strict=True)):
        if sampling:
            draw = random.Random(f"{sampling.seed} {step}").randrange(_DRAWS)
            by_sampling.setdefault(replace(sampling, seed=0), []).append((row, draw))
    for sampling, pairs in by_sampling.items():
        rows, draws = torch.tensor(pairs).to(logits.device).T
        tokens[rows] = _sample(logits[rows] / sampling.temperature, sampling, draws)
    chosen = tokens.masked_fill(~best.isfinite(), -1).tolist()
    if min(chosen) < 0:
        require_finite(best, "logits")
    return chosen


def _sample(scores: Tensor, sampling: Sampling, draws: Tensor) -> Tensor:
    """The Gumbel-max trick: after adding Gumbel noise, the argmax is a draw from the softmax."""
    size = scores.shape[-1]
    noise = _gumbel_noise(size, scores.device)
    if not sampling.top_k and sampling.top_p >= 1:
        return (scores + noise.unfold(0, size, 1)[draws]).max(-1).indices
    scores, tokens = scores.topk(min(sampling.top_k or size, size))
    probabilities = scores.softmax(-1)
    scores = scores.masked_fill(
        probabilities.cumsum(-1) - probabilities > sampling.top_p, -torch.inf
    )
    return tokens.gather(-1, (scores + noise[draws[:, None] + tokens]).argmax(-1, True))[:, 0]


@lru_cache(maxsize=1)
def _gumbel_noise(size: int, device: torch.device) -> Tensor:
    """A table from which each draw takes a slice. Made on the CPU, to be the same on any device."""
    generator = torch.Generator().manual_seed(0)
    uniform = torch.rand(_DRAWS + size, generator=generator, dtype=torch.float64)
    return uniform.log_().neg_().log_().neg_().float().to(device)


@dataclass(frozen=True)
class KVState:
    """One sequence's part of a cache: keys and values, and any recurrent states."""

    length: int
    parts: dict[Part, Tensor]
    edits: Edits
    # The layer objects of the model's own cache, if it used one. Recurrent layers update by them.
    layers: Sequence[Any] = ()


@dataclass
class Generation:
    """A reply that is being decoded. Its last token is not in the KV cache yet."""

    sampling: Sampling | None
    stop_test: Callable[[int], str | None]
    gold_logprob: float
    tokens: list[int] = field(default_factory=list)
    ending: str = ""


def append_tokens(generations: Sequence[Generation], logits: Tensor) -> None:
    """Give each generation its next token."""
    tokens = choose(logits, [g.sampling for g in generations], [len(g.tokens) for g in generations])
    for generation, token in zip(generations, tokens, strict=True):
        generation.tokens.append(token)
        generation.ending = generation.stop_test(token) or ""


class Batcher:
    """Continuous batching: when a generation ends, a waiting one takes its row of the batch."""

    def __init__(
        self, hook: AttentionHook, windows: Sequence[int | None], limits: BatchLimits
    ) -> None:
        self._hook, self._limits, self._cache = hook, limits, BatchCache(windows)
        self._generations: list[Generation] = []
        self._waiting: deque[tuple[Generation, KVState]] = deque()

    def add(self, generation: Generation, state: KVState) -> None:
        """Queue a generation, and decode until it has a row in the batch."""
        self._waiting.append((generation, state))
        self._admit()
        while self._waiting:
            self._step()

    def finish(self) -> None:
        while self._generations:
            self._step()

    def _admit(self) -> None:
        while self._waiting and self._cache.put(self._waiting[0][1], self._limits):
            self._generations.append(self._waiting.popleft()[0])

    def _step(self) -> None:
        rows, generations = self._cache, self._generations
        while not rows.reserve(rows.lengths, self._limits):
            # The replies have outgrown the memory limit, so one is swapped out to the CPU.
            self._waiting.appendleft((generations.pop(), rows.take_last()))
        append_tokens(generations, rows.step(self._hook, [g.tokens[-1] for g in generations]))
        for row in reversed(range(len(generations))):
            if generations[row].ending:
                rows.drop(row)
                generations[row] = generations[-1]
                generations.pop()
        self._admit()


class BatchCache(DynamicCache):
    """A KV cache for a batch of sequences of unequal length. Sliding layers are ring buffers."""

    def __init__(self, windows: Sequence[int | None]) -> None:
        super().__init__()
        self.lengths: list[int] = []
        self._edits: list[Edits] = []
        self._windows = {layer: window for layer, window in enumerate(windows) if window}
        self._buffers: dict[Part, Tensor] = {}
        self._max_rows = self._capacity = 0

    def put(self, state: KVState, limits: BatchLimits) -> bool:
        """Copy a sequence into the next row. Returns False if it does not fit the limits."""
        if not self._buffers:
            self._buffers = {part: x[:0] for part, x in state.parts.items()}
            self.layers = list(state.layers)
        if not self.reserve([*self.lengths, state.length], limits):
            return False
        for part, buffer in self._buffers.items():
            row, states = buffer[len(self.lengths)], state.parts[part][0].to(buffer.device)
            if part[2] is None:
                columns = self._columns(part, state.length)
                row.index_copy_(1, columns, states[:, -len(columns) :])
            else:
                row.copy_(states)
        self.lengths.append(state.length)
        self._edits.append(state.edits)
        return True

    def take_last(self) -> KVState:
        """Remove the last sequence, and return its state on the CPU."""
        length, parts = self.lengths.pop(), {}
        for part, buffer in self._buffers.items():
            row = buffer[len(self.lengths)][None]
            states = row.index_select(2, self._columns(part, length)) if part[2] is None else row
            parts[part] = states.to("cpu", copy=True)
        return KVState(length, parts, self._edits.pop())

    def drop(self, row: int) -> None:
        """Remove a sequence. The last one moves into its row."""
        last = len(self.lengths) - 1
        for buffer in self._buffers.values() if row < last else ():
            buffer[row] = buffer[last]
        self.lengths[row], self._edits[row] = self.lengths[last], self._edits[last]
        del self.lengths[last], self._edits[last]

    def reserve(self, lengths: Sequence[int], limits: BatchLimits) -> bool:
        """Grow the buffers so that sequences of these lengths can each take one more token.

        Returns False if that would exceed the limits. A single sequence always fits.
        """
        if len(lengths) <= self._max_rows and max(lengths) < self._capacity:
            return True
        columns = capacity(max(lengths))
        shapes = {part: [*buffer.shape[1:]] for part, buffer in self._buffers.items()}
        for part, shape in shapes.items():
            shape[1] = self._width(part[0], columns) if part[2] is None else shape[1]
        row_bytes = sum(
            torch.Size(shapes[p]).numel() * x.itemsize for p, x in self._buffers.items()
        )
        size = max(min(limits.prompts, limits.reply_bytes // row_bytes), 1)
        if len(lengths) > size:
            return False
        for part, old in self._buffers.items():
            # Zeros, since a masked column must still be finite.
            new = self._buffers[part] = old.new_zeros(size, *shapes[part])
            common = slice(len(self.lengths)), slice(None), slice(min(old.shape[2], new.shape[2]))
            new[common] = old[common]
        self._max_rows, self._capacity = size, columns
        return True

    def step(self, hook: AttentionHook, tokens: list[int]) -> Tensor:
        """One decode step: feed a token to each sequence, and return their logits."""
        for (layer, name, number), buffer in self._buffers.items():
            if number is not None:
                getattr(self.layers[layer], name)[number] = buffer[: len(tokens)]
        layout = BatchedLayout(torch.tensor(self.lengths)[:, None])
        self._slots = cache(lambda device, width: layout.query_positions(device) % width)
        self.lengths = [length + 1 for length in self.lengths]
        return hook.forward(tokens, self, layout, edits=self._edits)[0]

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *_args: Any, **_kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        width = self._width(layer_idx, max(self.lengths))
        slots = self._slots(key_states.device, width)
        keys, values = (
            self._buffers[layer_idx, name, None][: len(new), :, :width].scatter_(
                2, slots.expand_as(new), new
            )
            for name, new in (("keys", key_states), ("values", value_states))
        )
        return keys, values

    def get_seq_length(self, *_args: Any, **_kwargs: Any) -> int:
        """There is no single length. A model that relies on one fails the check of batching."""
        return FALSE_LENGTH

    def _width(self, layer: int, length: int) -> int:
        return min(length, self._windows.get(layer, sys.maxsize))

    def _columns(self, part: Part, length: int) -> Tensor:
        """The columns of the cached tokens that a sequence's next token can see."""
        width = self._width(part[0], length + 1)
        return torch.arange(length + 1 - width, length, device=self._buffers[part].device) % width


def capacity(length: int) -> int:
    """The columns to allocate for ``length`` tokens, with some to spare."""
    return ((length + length // 16) // _BLOCK + 1) * _BLOCK
