"""What ablating each head would do to an answer, to first order: the gradient of a fade.

In the watched rows a head outputs z + s (z - z'), where z' is its output under the ablation. So
s = -1 is the ablation itself, and the gradient at s = 0 estimates what it takes away.
"""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from locos._ablation import Ablation
from locos._model.ablation import Edit, Means, ablating, ablation_edits
from locos._model.attention.gates import Crossing, Gate, gate_gradients, gated, log_odds, objectives
from locos._model.attention.observing import Watch, groups, rows_of
from locos._model.decoding.engine import Engine
from locos._model.decoding.stores import Store
from locos._model.structure.anatomy import require_finite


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
