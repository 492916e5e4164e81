"""How much some tokens' log-odds rest on each stretch of the context.

A head outputs z = sum_j alpha_j v_j. Let g be the gradient of the log-odds with respect to z, and
phi_j = alpha_j g . v_j. A stretch s has the attention m. Hiding it from the head spreads m over the
other positions, so that the log-odds fall, to first order in z, by

    sum_{j in s} phi_j  -  m / (1 - m) * sum_{j not in s} phi_j.

Times 1 - m, this is the gradient of a bias on the attention scores of s. That gradient vanishes in
a head that attends to nothing else, which is the head that matters most.

The falls of all heads and rows are squared and summed. In their plain sum, the few large ones that
fetch an answer are lost among thousands of small ones, and large ones of opposite sign cancel.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial

import torch
from torch import Tensor

from locos._model.anatomy import require_finite
from locos._model.engine import Engine
from locos._model.gradients import (
    Crossing,
    Gate,
    gated,
    log_odds,
    objectives,
    observe_effects,
    token_log_odds,
)
from locos._model.kernels import Tile, additive
from locos._model.observing import Rows, Watch, groups, slices
from locos._model.stores import Prefix, Store, chunk_size

# Below this, the attention that is left for the other positions is mostly rounding.
_LEAST_MASS = 1e-4


def read_on(
    store: Store, prefixes: Sequence[Prefix], texts: Sequence[tuple[int, ...]], last: Sequence[int]
) -> tuple[list[Prefix], list[Tensor]]:
    """Continue each prefix up to its text's last token; and the log-odds of the ``last`` tokens."""
    grown, found = list(prefixes), [[torch.zeros(0)] for _ in texts]
    while unread := [i for i, text in enumerate(texts) if len(grown[i]) < len(text) - 1]:
        # A row's logits take more memory than its other activations.
        room, chunks, targets = chunk_size(store.tap) // 2, [], []
        for i in unread:
            if room:
                begin = len(grown[i])
                chunks.append(texts[i][begin:-1][:room])
                first = max(begin + 1, len(texts[i]) - last[i])
                targets.append(texts[i][first : begin + 1 + len(chunks[-1])])
                room -= len(chunks[-1])
        taken, keep = unread[: len(chunks)], [len(own) or 1 for own in targets]
        longer, logits = store.extend([grown[i] for i in taken], chunks, keep)
        for i, prefix, rows, own in zip(taken, longer, logits, targets, strict=True):
            grown[i] = prefix
            found[i] += [token_log_odds(rows, own).cpu()] if own else []
    odds = [torch.cat(parts) for parts in found]
    require_finite(torch.cat(odds), "logits")
    return grown, odds


def squared_falls(
    engine: Engine, store: Store, watches: Sequence[Watch], edges: Sequence[Sequence[int]]
) -> list[Tensor]:
    """For each watch, the squared falls in its mean log-odds, by stretch between two edges.

    One backward pass gives them all, and its graph holds no attention weights. No edge is 0.
    """
    sums: dict[int, Tensor] = {}
    before_edges = [cache((torch.tensor(own) - 1).to) for own in edges]

    def add(index: int, rows: Rows) -> None:
        phi, places = rows.phi("total"), before_edges[index](rows.alpha.device)
        own, mass = (x.cumsum(-1).index_select(-1, places).diff() for x in (phi, rows.alpha))
        others = (phi.sum(-1, keepdim=True) - own) / (1 - mass).clamp(min=_LEAST_MASS)
        fall = (own - mass * others).square().sum((0, 1))
        sums[index] = fall + sums[index].to(fall.device) if index in sums else fall

    adding = [replace(watch, read=partial(add, i)) for i, watch in enumerate(watches)]
    # A rebuilt row holds several floats for each head and key, far more than a plain one.
    observe_effects(engine, store, adding, max(engine.tap.rows // 16, 1))
    falls = [sums[index].cpu() for index in range(len(watches))]
    for fall in falls:
        require_finite(fall, "gradients")
    return falls


def odds_without(
    engine: Engine, store: Store, watches: Sequence[Watch], hidden: Sequence[range]
) -> list[float]:
    """Each watch's mean log-odds when its rows cannot see its own ``hidden`` positions."""
    found: list[float] = []
    for group in groups(store, watches, weight=2):
        with gated(engine, group, _hiding(engine, group, hidden[len(found) :][: len(group)])):
            found += objectives(store, group, log_odds).tolist()
    return found


def _hiding(engine: Engine, watches: Sequence[Watch], hidden: Sequence[range]) -> Gate:
    @cache
    def bounds(count: int, device: torch.device) -> Tensor:
        """For each row of a call, its first hidden position and the one after its last."""
        by_row = torch.zeros(count, 2)
        for rows, positions in zip(slices(watches), hidden, strict=True):
            by_row[rows] = torch.tensor([positions.start, positions.stop])
        return by_row.to(device)

    def output(at: Crossing, by_row: Tensor) -> Tensor:
        def bias(tile: Tile) -> Tensor:
            start, stop = by_row[tile.rows].split(1, dim=1)
            is_hidden = (tile.positions >= start) & (tile.positions < stop)
            return additive(~is_hidden, at.call.query.dtype)

        return engine.tap.output(at.call, bias)

    return Gate(lambda at: bounds(at.call.query.shape[2], at.call.query.device), output)
