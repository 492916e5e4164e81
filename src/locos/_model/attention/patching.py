"""Running endings of one text, each time with one head's output taken from another run."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from locos._model.decoding.engine import Engine
from locos._model.decoding.stores import Tokens, _returning, chunk_size
from locos._model.structure.anatomy import Layer
from locos._model.structure.tracing import hooked


class Patcher:
    """Reads a prefix once. Outputs are [the ending's rows, heads, width], a layer each."""

    def __init__(self, engine: Engine, prefix: Tokens) -> None:
        self._engine, self._first = engine, len(prefix)
        self._store = engine.store()
        self._root = self._store.prefill([prefix])[0]

    def outputs(self, ending: Tokens) -> list[Tensor]:
        """Every head's output on the ending, held on the CPU."""
        layers = self._engine.anatomy.layers
        kept: dict[int, Tensor] = {}

        def keep(index: int, rows: slice, by_head: Tensor) -> None:
            if index not in kept:
                kept[index] = torch.zeros(len(ending), *by_head.shape[1:], dtype=by_head.dtype)
            kept[index][rows] = by_head.cpu()

        with ExitStack() as hooks:
            for layer in layers:
                hooks.enter_context(self._visiting(layer, partial(keep, layer.index)))
            self._run(ending)
        return [kept[layer.index] for layer in layers]

    def each_head_restored(self, ending: Tokens, outputs: Sequence[Tensor]) -> Iterator[Tensor]:
        """The last row's logits: unchanged, then with each head in turn set to ``outputs``."""
        anatomy = self._engine.anatomy
        # By block, its result on each chunk. A patch changes nothing in the blocks below it.
        results: dict[Any, list[Any]] = {block: [] for block in anatomy.blocks}
        recorded = anatomy.blocks[:-1] if self._engine.reuses_layers else []
        with hooked(recorded, lambda block, *call: results[block].append(call[-1])):
            unchanged = self._run(ending)
        yield unchanged
        for layer, source in zip(anatomy.layers, outputs, strict=True):
            below = recorded[: layer.index]
            for head in range(layer.heads):
                with self._visiting(layer, partial(_restore, source, head)):
                    logits = self._run(ending, below, results[below[-1]] if below else ())
                yield logits

    def _run(
        self, ending: Tokens, skipped: Sequence[Any] = (), results: Sequence[Any] = ()
    ) -> Tensor:
        size = len(ending) if self._engine.rereads else chunk_size(self._engine.tap)
        branch = self._root
        for chunk, begin in enumerate(range(0, len(ending), size)):
            with _returning(skipped, results[chunk] if skipped else None):
                (branch,), (logits,) = self._store.extend([branch], [ending[begin:][:size]], [1])
        self._store.rewind()
        return logits[-1]

    def _visiting(
        self, layer: Layer, visit: Callable[[slice, Tensor], None]
    ) -> AbstractContextManager[None]:
        """Show ``visit`` which of the ending's rows a call holds, and their outputs."""

        def on_call(by_head: Tensor) -> None:
            # A store may read the prefix again.
            at = self._engine.tap.first_position - self._first
            visit(slice(max(at, 0), at + by_head.shape[1]), by_head[0, max(-at, 0) :])

        return layer.output.visiting(on_call)


def _restore(source: Tensor, head: int, rows: slice, by_head: Tensor) -> None:
    by_head[:, head] = source[rows, head].to(by_head)
