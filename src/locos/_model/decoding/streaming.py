"""Answering from a cache in which some heads keep only the two ends of the context."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from locos._heads import Head
from locos._model.attention.tap import Layout
from locos._model.decoding.engine import Answer, Batch, Engine, Request
from locos._model.decoding.stores import TreeStore
from locos._trials.packing import Room


@dataclass(frozen=True)
class Streaming:
    """Heads that keep only the first ``sink`` and last ``recent`` tokens of a context."""

    heads: tuple[Head, ...]
    sink: int
    recent: int


def compressed(
    engine: Engine, requests: Sequence[Request], budgets: Sequence[Streaming], room: Room
) -> Iterator[list[Answer]]:
    """Per budget, the answers to questions on one context, compressed before they are seen."""
    context = requests[0].prompt[: requests[0].context]
    questions = [request.prompt[len(context) : -1] for request in requests]
    store = engine.store()
    (trunk,) = store.prefill([context])
    # In a shared cache several budgets are decoded at once. A row's question tells its budget.
    together = 1
    if isinstance(store, TreeStore) and all(questions):
        together = max(
            min(room.prompts // len(requests), room.tokens // sum(map(len, questions))), 1
        )
    for first in range(0, len(budgets), together):
        group, roots = budgets[first : first + together], []
        for budget in group:
            with _hiding(engine, [budget], len(context)):
                roots += [engine.advance(store, trunk, question) for question in questions]
        marks = [int(root[len(context)]) for root in roots] if len(group) > 1 else []
        with _hiding(engine, group, len(context), marks):
            answers = Batch(store, [*range(len(roots))], [*requests] * len(group), roots).answer()
        yield from (answers[at : at + len(requests)] for at in range(0, len(roots), len(requests)))


@contextmanager
def _hiding(
    engine: Engine, budgets: Sequence[Streaming], context: int, marks: Sequence[int] = ()
) -> Iterator[None]:
    """``marks`` are cache columns, equally many for each budget, that only its rows see."""
    sets = [set(budget.heads) for budget in budgets]
    streams = {
        layer.attention: torch.tensor(
            [[Head(layer.index, head) in own for own in sets] for head in range(layer.heads)]
        )
        for layer in engine.anatomy.layers
    }
    kept = torch.tensor([[budget.sink, context - budget.recent] for budget in budgets])

    def hidden(attention: nn.Module, layout: Layout, rows: int, keys: int) -> Tensor | None:
        if not streams[attention].any():
            return None
        owners = torch.zeros(rows, dtype=torch.long)
        if marks and layout.related is not None:
            owners = layout.related[:, marks].int().argmax(1) * len(budgets) // len(marks)
        asking, positions = layout.positions[-rows:, None] >= context, layout.positions[-keys:]
        dropped = asking & (positions >= kept[owners, :1]) & (positions < kept[owners, 1:])
        return streams[attention][:, owners, None] & dropped

    engine.tap.hidden_keys = hidden
    try:
        yield
    finally:
        engine.tap.hidden_keys = None
