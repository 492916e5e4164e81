"""Activation patching of heads' outputs, and its first-order estimate, attribution patching."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import DynamicCache

from locos._model.attention import AttentionCall
from locos._model.edits import Means, Replace, SwapQueries
from locos._model.engine import Engine
from locos._model.gradients import (
    differentiating,
    strength_gradients,
)
from locos._model.hooks import hooked
from locos._model.kernels import Layout
from locos._model.observing import Capture, Rows, groups, run_rows, slices
from locos._model.prefix_cache import PrefixCache, Tokens, _returning, chunk_size
from locos._model.structure import Layer
from locos._names import Ablation

Metric = Callable[[Tensor], Tensor]


class Corruption:
    """A prompt whose needle is overwritten, beside the heads' outputs on the prompt as it was."""

    def __init__(
        self, engine: Engine, tokens: Sequence[int], needle: Sequence[int], blank: int, gold: int
    ) -> None:
        self.gold = gold
        # Before the needle the two runs are the same, so only the rows from it on can matter.
        self._engine, self._first, hidden = engine, needle[0], set(needle)
        self._tokens = [blank if at in hidden else token for at, token in enumerate(tokens)]
        self._patcher: Patcher | None = Patcher(engine, tokens[: self._first])
        self._clean = self._patcher.outputs(tokens[self._first :])

    def each_head_restored(self) -> Iterator[Tensor]:
        """The last row's logits: as they are, then with each head in turn made clean."""
        patcher = self._patcher or Patcher(self._engine, self._tokens[: self._first])
        return patcher.each_head_restored(self._tokens[self._first :], self._clean)

    def gradients(
        self, metric: Callable[[Tensor], Tensor]
    ) -> Iterator[tuple[int, Tensor, Tensor, Tensor]]:
        """For some rows of a layer: its number, its clean and corrupt outputs, and the gradient."""
        self._patcher = None  # Its cache is not needed beside the gradients' own.
        for part in head_gradients(self._engine, self._tokens, metric, self._first):
            layers = zip(self._clean, part.outputs, part.slopes, strict=True)
            for layer, (clean, corrupt, slope) in enumerate(layers):
                rows = clean[part.first - self._first :][: len(corrupt)].to(corrupt.device)
                yield layer, rows.float(), corrupt.float(), slope.float()


class Patcher:
    """Reads a prefix once. Outputs are [the ending's rows, heads, width], a layer each."""

    def __init__(self, engine: Engine, prefix: Tokens) -> None:
        self._engine, self._first = engine, len(prefix)
        self._store = engine.store()
        self._root = self._store.prefill([prefix])[0]

    def outputs(self, ending: Tokens) -> list[Tensor]:
        """Every head's output on the ending, held on the CPU."""
        layers = self._engine.structure.layers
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
        structure = self._engine.structure
        # By block, its result on each chunk. A patch changes nothing in the blocks below it.
        results: dict[Any, list[Any]] = {block: [] for block in structure.blocks}
        recorded = structure.blocks[:-1] if self._engine.reuses_layers else []
        with hooked(recorded, lambda block, *call: results[block].append(call[-1])):
            unchanged = self._run(ending)
        yield unchanged
        for layer, source in zip(structure.layers, outputs, strict=True):
            below = recorded[: layer.index]
            for head in range(layer.heads):
                with self._visiting(layer, partial(_restore, source, head)):
                    logits = self._run(ending, below, results[below[-1]] if below else ())
                yield logits

    def _run(
        self, ending: Tokens, skipped: Sequence[Any] = (), results: Sequence[Any] = ()
    ) -> Tensor:
        size = len(ending) if self._engine.rereads else chunk_size(self._engine.hook)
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
            at = self._engine.hook.first_position - self._first
            visit(slice(max(at, 0), at + by_head.shape[1]), by_head[0, max(-at, 0) :])

        return layer.output.visiting(on_call)


def _restore(source: Tensor, head: int, rows: slice, by_head: Tensor) -> None:
    by_head[:, head] = source[rows, head].to(by_head)


@dataclass(frozen=True)
class Gradients:
    """For the rows from position ``first`` on, by attention layer: [rows, heads, width]."""

    first: int
    # The input of the output projection, and the metric's gradient with respect to it.
    outputs: list[Tensor]
    slopes: list[Tensor]


def head_gradients(
    engine: Engine, tokens: Tokens, metric: Metric, first: int = 0, logits: int = 1
) -> Iterator[Gradients]:
    """The gradient of ``metric`` at every head's output in the rows from ``first`` on, in parts.

    ``metric`` makes a scalar of the last ``logits`` rows' logits; they start at ``first`` or later.
    The text is differentiated a chunk at a time, from its end. A chunk reaches later ones only
    through its keys and values, so their gradients are all that is carried, and one chunk's graph
    all that is held.
    """
    text = _Text(engine, tokens, logits)
    if not engine.shares_cache:
        # A recurrent state would carry gradient between chunks unseen, so there is only one.
        whole = text.differentiate(0, len(tokens), metric)
        outputs, slopes = ([t[first:] for t in ts] for ts in (whole.outputs, whole.slopes))
        yield Gradients(first, outputs, slopes)
        return
    size = max(chunk_size(engine.hook), logits)
    chunks = [(max(end - size, first), end) for end in range(len(tokens), first, -size)]
    text.read(chunks[0][0], size)
    for begin, end in chunks:
        yield text.differentiate(begin, end, metric if end == len(tokens) else None)


class _Text:
    def __init__(self, engine: Engine, tokens: Tokens, logits: int) -> None:
        self._engine, self._tokens, self._logits = engine, tokens, logits
        self._cache: Any = DynamicCache() if engine.shares_cache else None
        # The later chunks' gradient with respect to each layer's keys and values.
        self._carried: list[Tensor] = []

    def read(self, end: int, size: int) -> None:
        for begin in range(0, end, size):
            self._forward(begin, min(begin + size, end))

    def differentiate(self, begin: int, end: int, metric: Metric | None) -> Gradients:
        outputs: list[Tensor] = []
        zeros: list[Tensor] = []
        attended: list[Tensor] = []

        def add_zeros(by_head: Tensor) -> None:
            zeros.append(torch.zeros_like(by_head[0], requires_grad=True))
            by_head.add_(zeros[-1])
            outputs.append(by_head[0].detach())

        with differentiating(self._engine), ExitStack() as hooks:
            for layer in self._engine.structure.layers:
                hooks.enter_context(layer.output.visiting(add_zeros))
            if self._cache is not None:
                self._cut_back(begin)
                hook = self._engine.hook
                hooks.enter_context(hook.observing(lambda x: attended.extend((x.key, x.value))))
            logits = self._forward(begin, end, self._logits if metric else 1)
            found = torch.autograd.grad(
                [metric(logits)] if metric else attended,
                [*zeros, *attended],
                None if metric else [carried[:, :, :end] for carried in self._carried],
                # The last layer's earlier rows affect nothing.
                materialize_grads=metric is None,
            )
        self._carried = list(found[len(zeros) :])
        return Gradients(begin, outputs, list(found[: len(zeros)]))

    def _forward(self, begin: int, end: int, logits: int = 1) -> Tensor:
        tokens, layout = list(self._tokens[begin:end]), Layout(torch.arange(end))
        return self._engine.hook.forward(tokens, self._cache, layout, logits)[0]

    def _cut_back(self, length: int) -> None:
        for layer in self._cache.layers:
            if layer.get_seq_length():
                layer.keys = layer.keys.detach()[..., :length, :]
                layer.values = layer.values.detach()[..., :length, :]


class AblationEffects(NamedTuple):
    """Each is [watches, heads]."""

    # The estimated drop in the targets' log-odds.
    effects: Tensor
    # On the needle, as a mean over the rows.
    attention: Tensor


def fade(
    engine: Engine,
    store: PrefixCache,
    captures: Sequence[Capture],
    needles: Sequence[Sequence[int]],
    ablation: Ablation,
    means: Means | None,
) -> AblationEffects:
    """What ablating each head in the watched rows would do, to first order in its output.

    Of ``ablation``, only the mode counts. A head that is ablated already has no effect.
    """
    every = Replace.of(replace(ablation, heads=tuple(engine.structure.shape.heads)), means)
    edits: list[Any] = [replace(every, strength=0.0)] * len(captures)
    if every.hook_point != "output":
        queries = (
            _rotated(engine, store, captures, every) if every.means else [None] * len(captures)
        )
        edits = [SwapQueries(every.heads, own, strength=0.0) for own in queries]
    masses: list[list[Tensor]] = [[] for _ in captures]

    def note(mass: list[Tensor], needle: Callable[..., Tensor], rows: Rows) -> None:
        mass.append(
            rows.alpha[..., needle(rows.alpha.device)].sum(-1).mean(-1).to(engine.hook.device)
        )

    reading = [
        replace(capture, read=partial(note, mass, cache(torch.tensor(needle).to)))
        for capture, mass, needle in zip(captures, masses, needles, strict=True)
    ]
    effects = -strength_gradients(engine, store, reading, edits)
    return AblationEffects(effects, torch.stack([*map(torch.cat, masses)]).cpu())


def _rotated(
    engine: Engine, store: PrefixCache, captures: Sequence[Capture], every: Replace
) -> list[dict[int, Tensor]]:
    """By watch and layer, the mean queries after RoPE, which a pass under the ablation shows."""
    found: list[dict[int, Tensor]] = []

    def keep(group: Sequence[Capture], call: AttentionCall) -> None:
        for queries, rows in zip(found[-len(group) :], slices(group), strict=True):
            queries[engine.hook.layers[call.module].index] = call.query[:, :, rows].clone()

    for group in groups(store, [capture.edited(every) for capture in captures]):
        found += [{} for _ in group]
        with engine.hook.observing(partial(keep, group)):
            run_rows(store, group)
    return found
