"""Running endings of one text, each time with one head's output taken from another run."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import DynamicCache

from locos._ablation import Ablation
from locos._model.anatomy import Layer, require_finite
from locos._model.edits import Edit, Means, ablating, ablation_edits
from locos._model.engine import Engine
from locos._model.gradients import (
    Crossing,
    Gate,
    differentiating,
    gate_gradients,
    gated,
    log_odds,
    objectives,
)
from locos._model.kernels import Layout
from locos._model.observing import Watch, groups, rows_of
from locos._model.stores import Store, Tokens, _returning, chunk_size
from locos._model.tap import AttentionCall
from locos._model.tracing import hooked

Metric = Callable[[Tensor], Tensor]


class Corruption:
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
    """The rows from ``first`` on, in parts, the last part first.

    ``metric`` makes a scalar of the last ``logits`` rows' logits; they start at ``first`` or later.
    """
    text = _Text(engine, tokens, logits)
    if not engine.shares_cache:
        # A recurrent state would carry gradient between chunks unseen, so there is only one.
        whole = text.differentiate(0, len(tokens), metric)
        outputs, slopes = ([t[first:] for t in ts] for ts in (whole.outputs, whole.slopes))
        yield Gradients(first, outputs, slopes)
        return
    size = max(chunk_size(engine.tap), logits)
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
            for layer in self._engine.anatomy.layers:
                hooks.enter_context(layer.output.visiting(add_zeros))
            if self._cache is not None:
                self._cut_back(begin)
                hooks.enter_context(self._exposing(attended))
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
        return self._engine.tap.forward(tokens, self._cache, layout, logits)[0]

    def _cut_back(self, length: int) -> None:
        for layer in self._cache.layers:
            if layer.get_seq_length():
                layer.keys = layer.keys.detach()[..., :length, :]
                layer.values = layer.values.detach()[..., :length, :]

    @contextmanager
    def _exposing(self, attended: list[Tensor]) -> Iterator[None]:
        """Collect each layer's keys and values, as tensors that only its attention uses."""
        tap = self._engine.tap

        def attend_again(call: AttentionCall) -> Tensor:
            # Layers may share their keys, and a gradient would then be carried once for each.
            key, value = _alias(call.key), _alias(call.value)
            attended.extend((key, value))
            return tap.output(replace(call, key=key, value=value))

        with tap.listening(attend_again):
            yield


def _alias(tensor: Tensor) -> Tensor:
    return tensor.view_as(tensor) if tensor.requires_grad else tensor.detach().requires_grad_()


class Faded(NamedTuple):
    """Each is [watches, heads]."""

    # The estimated fall in the targets' log-odds.
    effects: Tensor
    # On the needle, as a mean over the rows.
    attention: Tensor


def fade(
    engine: Engine,
    store: Store,
    watches: Sequence[Watch],
    needles: Sequence[Sequence[int]],
    ablation: Ablation,
    means: Means | None,
) -> Faded:
    """Of ``ablation``, only the mode counts. A head that is ablated already has no effect."""
    every = replace(ablation, heads=tuple(engine.anatomy.shape.heads))
    places = {id(w): torch.tensor(own) for w, own in zip(watches, needles, strict=True)}
    found: dict[int, list[Tensor]] = {id(watch): [] for watch in watches}
    with _fading(engine, store, watches, every, means) as gate:
        for at, slope in gate_gradients(engine, store, watches, gate):
            for watch, rows in at.watches:
                alpha = rows_of(watch, at.layer, at.call, rows, {}).alpha
                mass = alpha[..., places[id(watch)].to(alpha.device)].sum(-1).mean(-1)
                found[id(watch)].append(
                    torch.stack([slope[rows].sum(0), mass]).to(engine.tap.device)
                )
    both = torch.stack([torch.cat(layers, dim=1) for layers in found.values()], dim=1).cpu()
    require_finite(both, "gradients")
    return Faded(*both)


def _fading(
    engine: Engine, store: Store, watches: Sequence[Watch], every: Ablation, means: Means | None
) -> AbstractContextManager[Gate]:
    if every.site == "output":
        return _of_outputs(ablation_edits(engine.anatomy, every, means))
    queries = _ablated_queries(engine, store, watches, every, means) if every.needs_means else {}

    def output(at: Crossing, shift: Tensor) -> Tensor:
        # At a shift of 0, nothing flows back through z - z'.
        with torch.no_grad():
            query = torch.zeros_like(at.call.query)
            for watch, rows in at.watches if queries else ():
                query[:, :, rows] = queries[id(watch), at.layer.index]
            change = at.call.output - engine.tap.output(replace(at.call, query=query))
        return at.call.output + shift[..., None] * change

    return nullcontext(Gate(_no_shift, output))


def _ablated_queries(
    engine: Engine, store: Store, watches: Sequence[Watch], every: Ablation, means: Means | None
) -> dict[tuple[int, int], Tensor]:
    """By watch and layer. They depend on a row's position alone, so the model can rotate them."""
    queries = {}

    def keep(at: Crossing, _shift: Tensor) -> Tensor:
        for watch, rows in at.watches:
            queries[id(watch), at.layer.index] = at.call.query[:, :, rows].clone()
        return at.call.output

    for group in groups(store, watches):
        with ablating(engine.anatomy, every, means), gated(engine, group, Gate(_no_shift, keep)):
            objectives(store, group, log_odds)
    return queries


@contextmanager
def _of_outputs(edits: Sequence[Edit]) -> Iterator[Gate]:
    """An output is replaced at the projection, which may lie behind a gate of the model's own."""
    shifts: dict[int, tuple[Tensor, int]] = {}

    def note(at: Crossing, shift: Tensor) -> Tensor:
        shifts[at.layer.index] = shift, sum(len(watch.fed) for watch, _ in at.watches)
        return at.call.output

    def apply(edit: Edit, by_head: Tensor) -> None:
        assert edit.replacement is not None
        shift, rows = shifts.pop(edit.layer.index)
        change = by_head[:, -rows:].detach() - edit.replacement.to(by_head)
        by_head[:, -rows:] += shift[-rows:, :, None].to(by_head) * change

    with ExitStack() as hooks:
        for edit in edits:
            hooks.enter_context(edit.site.visiting(partial(apply, edit)))
        yield Gate(_no_shift, note)


def _no_shift(at: Crossing) -> Tensor:
    return at.call.output.new_zeros(at.call.output.shape[1:3]).float()
