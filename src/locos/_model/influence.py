"""How much some tokens' log-odds rest on each span of the context.

A head outputs z = sum_j alpha_j v_j. Let g be the gradient of the log-odds with respect to z, and
phi_j = alpha_j g . v_j. A span s has the attention m. Hiding it from the head spreads m over the
other positions, so that the log-odds drop, to first order in z, by

    sum_{j in s} phi_j  -  m / (1 - m) * sum_{j not in s} phi_j.

Times 1 - m, this is the gradient of a bias on the attention scores of s. That gradient vanishes in
a head that attends to nothing else, which is the head that matters most.

The drops of all heads and rows are squared and summed. In their plain sum, the few large ones that
fetch an answer are lost among thousands of small ones, and large ones of opposite sign cancel.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial

import torch
from torch import Tensor

from locos._model.anatomy import require_finite
from locos._model.edits import Hide
from locos._model.engine import Engine
from locos._model.gradients import (
    objectives,
    observe_effects,
    token_log_odds,
)
from locos._model.observing import Rows, Watch, groups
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
    """For each watch, the squared drops in its mean log-odds, by span between two edges.

    One backward pass gives them all, and its graph holds no attention weights. No edge is 0.
    """
    sums: dict[int, Tensor] = {}
    before_edges = [cache((torch.tensor(own) - 1).to) for own in edges]

    def add(index: int, rows: Rows) -> None:
        phi, places = rows.phi("total"), before_edges[index](rows.alpha.device)
        own, mass = (x.cumsum(-1).index_select(-1, places).diff() for x in (phi, rows.alpha))
        others = (phi.sum(-1, keepdim=True) - own) / (1 - mass).clamp(min=_LEAST_MASS)
        drop = (own - mass * others).square().sum((0, 1))
        sums[index] = drop + sums[index].to(drop.device) if index in sums else drop

    adding = [replace(watch, read=partial(add, i)) for i, watch in enumerate(watches)]
    # A rebuilt row holds several floats for each head and key, far more than a plain one.
    observe_effects(engine, store, adding, max(engine.tap.rows // 16, 1))
    drops = [sums[index].cpu() for index in range(len(watches))]
    for drop in drops:
        require_finite(drop, "gradients")
    return drops


def odds_without(
    engine: Engine, store: Store, watches: Sequence[Watch], hidden: Sequence[range]
) -> list[float]:
    """Each watch's mean log-odds when its rows cannot see its own ``hidden`` positions."""
    heads = engine.anatomy.shape.heads
    edited = [w.edited(Hide(heads, own)) for w, own in zip(watches, hidden, strict=True)]
    return [
        x for group in groups(store, edited, weight=2) for x in objectives(store, group).tolist()
    ]
