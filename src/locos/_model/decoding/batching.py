"""Replies side by side in a batch, where a finished one makes room for the next."""

import sys
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from locos._model.attention.tap import Tap
from locos._model.attention.tiles import Abreast
from locos._model.decoding.cache import capacity
from locos._model.decoding.sampling import Sampling, choose
from locos._trials.packing import BatchLimits

# A layer of the cache, and one of its tensors: "keys", "values", or a numbered recurrent state.
Part = tuple[int, str, int | None]
_FAR = 1 << 20


@dataclass(frozen=True)
class Past:
    """What a cache holds of one text: the keys and values of its last tokens, and its states."""

    length: int
    parts: dict[Part, Tensor]
    # The cache's layers, where they are the model's own. A recurrent one knows how to go on.
    layers: Sequence[Any] = ()


@dataclass
class Draft:
    """A reply that is being written. Its last token has not been read yet."""

    sampling: Sampling | None
    stop_test: Callable[[int], str | None]
    gold_logprob: float
    tokens: list[int] = field(default_factory=list)
    ending: str = ""


def write(drafts: Sequence[Draft], logits: Tensor) -> None:
    """Give each draft its next token."""
    tokens = choose(logits, [d.sampling for d in drafts], [len(d.tokens) for d in drafts])
    for draft, token in zip(drafts, tokens, strict=True):
        draft.tokens.append(token)
        draft.ending = draft.stop_test(token) or ""


class Batcher:
    """Finishes drafts, as many at a time as ``room`` allows at the length of the longest."""

    def __init__(self, tap: Tap, windows: Sequence[int | None], room: BatchLimits) -> None:
        self._tap, self._room, self._rows = tap, room, BatchCache(windows)
        self._drafts: list[Draft] = []
        self._waiting: deque[tuple[Draft, Past]] = deque()

    def add(self, draft: Draft, past: Past) -> None:
        """Decodes until the draft has a row."""
        self._waiting.append((draft, past))
        self._admit()
        while self._waiting:
            self._step()

    def finish(self) -> None:
        while self._drafts:
            self._step()

    def _admit(self) -> None:
        while self._waiting and self._rows.put(self._waiting[0][1], self._room):
            self._drafts.append(self._waiting.popleft()[0])

    def _step(self) -> None:
        rows, drafts = self._rows, self._drafts
        while not rows.make_room(rows.lengths, self._room):
            # The replies have outgrown the memory, so one waits on the host.
            self._waiting.appendleft((drafts.pop(), rows.take_last()))
        write(drafts, rows.step(self._tap, [draft.tokens[-1] for draft in drafts]))
        for row in reversed(range(len(drafts))):
            if drafts[row].ending:
                rows.drop(row)
                drafts[row] = drafts[-1]
                drafts.pop()
        self._admit()


class BatchCache(DynamicCache):
    """A cache with a text in each row, each of its own length. A sliding layer is a ring."""

    def __init__(self, windows: Sequence[int | None]) -> None:
        super().__init__()
        self.lengths: list[int] = []
        self._windows = {layer: window for layer, window in enumerate(windows) if window}
        self._buffers: dict[Part, Tensor] = {}
        self._size = self._capacity = 0

    def put(self, past: Past, room: BatchLimits) -> bool:
        """Give a text the next row, if there is room."""
        if not self._buffers:
            self._buffers = {part: x[:0] for part, x in past.parts.items()}
            self.layers = list(past.layers)
        if not self.make_room([*self.lengths, past.length], room):
            return False
        for part, buffer in self._buffers.items():
            row, held = buffer[len(self.lengths)], past.parts[part][0].to(buffer.device)
            if part[2] is None:
                columns = self._columns(part, past.length)
                row.index_copy_(1, columns, held[:, -len(columns) :])
            else:
                row.copy_(held)
        self.lengths.append(past.length)
        return True

    def take_last(self) -> Past:
        length, parts = self.lengths.pop(), {}
        for part, buffer in self._buffers.items():
            row = buffer[len(self.lengths)][None]
            held = row.index_select(2, self._columns(part, length)) if part[2] is None else row
            parts[part] = held.to("cpu", copy=True)
        return Past(length, parts)

    def drop(self, row: int) -> None:
        """The last row takes its place."""
        last = len(self.lengths) - 1
        for buffer in self._buffers.values() if row < last else ():
            buffer[row] = buffer[last]
        self.lengths[row] = self.lengths[last]
        self.lengths.pop()

    def make_room(self, lengths: Sequence[int], room: BatchLimits) -> bool:
        """Whether texts of these lengths can take another token. One always can."""
        if len(lengths) <= self._size and max(lengths) < self._capacity:
            return True
        columns = capacity(max(lengths))
        shapes = {part: [*buffer.shape[1:]] for part, buffer in self._buffers.items()}
        for part, shape in shapes.items():
            shape[1] = self._width(part[0], columns) if part[2] is None else shape[1]
        each = sum(torch.Size(shapes[p]).numel() * x.itemsize for p, x in self._buffers.items())
        size = max(min(room.prompts, room.reply_bytes // each), 1)
        if len(lengths) > size:
            return False
        for part, old in self._buffers.items():
            # Zeros, since a masked column must still be finite.
            new = self._buffers[part] = old.new_zeros(size, *shapes[part])
            common = slice(len(self.lengths)), slice(None), slice(min(old.shape[2], new.shape[2]))
            new[common] = old[common]
        self._size, self._capacity = size, columns
        return True

    def step(self, tap: Tap, tokens: list[int]) -> Tensor:
        """Read a token in each row, and give their logits."""
        for (layer, name, number), buffer in self._buffers.items():
            if number is not None:
                getattr(self.layers[layer], name)[number] = buffer[: len(tokens)]
        layout = Abreast(torch.tensor(self.lengths)[:, None])
        self._slots = cache(lambda device, width: layout.asking(device) % width)
        self.lengths = [length + 1 for length in self.lengths]
        return tap.forward(tokens, self, layout)[0]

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
        """The rows have no one length. A model that goes by it fails the check of batches."""
        return _FAR

    def _width(self, layer: int, length: int) -> int:
        return min(length, self._windows.get(layer, sys.maxsize))

    def _columns(self, part: Part, length: int) -> Tensor:
        """Where the tokens lie that a text's next one can see."""
        width = self._width(part[0], length + 1)
        return torch.arange(length + 1 - width, length, device=self._buffers[part].device) % width
