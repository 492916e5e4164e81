"""Reading tapped rows by their first-order effect on an answer, through every later layer."""

from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial

import torch
from torch import Tensor
from torch.autograd.graph import allow_mutation_on_saved_tensors

from locos._model.attention.gradients import differentiating
from locos._model.attention.observing import Watch, groups, rows_of, slices
from locos._model.attention.tap import AttentionCall
from locos._model.decoding.engine import Engine
from locos._model.decoding.stores import Store, chunk_size
from locos._model.structure.anatomy import require_finite

# A row's graph takes several times the memory of a row that is only run forward.
_GRAPH_OVER_FORWARD = 4


def observe_effects(engine: Engine, store: Store, watches: Sequence[Watch]) -> None:
    """As ``observe``, with the readout "total": the gradient of the targets' mean log-odds.

    Here the targets belong to a watch's last rows.
    """
    most = chunk_size(engine.tap) // _GRAPH_OVER_FORWARD if store.cuts_back else 0
    for group in groups(watches, most):
        calls, slopes = _differentiate(engine, store, group)
        for layer, call, slope in zip(engine.anatomy.layers, calls, slopes, strict=True):
            for watch, rows in zip(group, slices(group), strict=True):
                directions = {"total": partial(Tensor.float, slope[0, rows])}
                watch.read(rows_of(engine, store, watch, layer, call, rows, directions)[0])


def _differentiate(
    engine: Engine, store: Store, watches: Sequence[Watch]
) -> tuple[list[AttentionCall], Sequence[Tensor]]:
    """Each layer's attention call, and the gradient with respect to its output."""
    calls: list[AttentionCall] = []
    zeros: list[Tensor] = []

    def add_zeros(call: AttentionCall) -> Tensor:
        calls.append(call)
        zeros.append(torch.zeros_like(call.output, requires_grad=True))
        return call.output + zeros[-1]

    branches = [watch.branch for watch in watches]
    # A recurrent layer overwrites the state that its gradient needs.
    guard = nullcontext if store.cuts_back else allow_mutation_on_saved_tensors
    with differentiating(), guard(), engine.tap.listening(add_zeros):
        _, logits = store.extend(
            branches, [watch.fed for watch in watches], [len(watch.targets) for watch in watches]
        )
        # The texts do not see each other, so one backward pass gives each its own gradient.
        odds = torch.stack([_log_odds(x, w.targets) for x, w in zip(logits, watches, strict=True)])
        require_finite(odds.detach(), "logits")
        return calls, torch.autograd.grad(odds.sum(), zeros)


def _log_odds(logits: Tensor, targets: Sequence[int]) -> Tensor:
    """log p / (1 - p), whose gradient does not vanish where the model is sure."""
    picked = torch.tensor(targets, device=logits.device)[:, None]
    others = logits.scatter(1, picked, -torch.inf).logsumexp(1, keepdim=True)
    return (logits.gather(1, picked) - others).mean()
