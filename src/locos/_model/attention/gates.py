"""A gate on attention in the rows after a context, and the gradient with respect to it.

The context is read once, with no graph. Only the rows that continue it run forward and backward,
on its cache, so the cost hardly depends on its length.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.autograd.graph import allow_mutation_on_saved_tensors

from locos._model.attention.observing import Watch, groups, slices
from locos._model.attention.tap import AttentionCall
from locos._model.decoding.engine import Engine
from locos._model.decoding.stores import Store
from locos._model.gradient_check import differentiating
from locos._model.structure.anatomy import Layer, require_finite

# A row's graph takes several times the memory of a row that is only run forward.
_GRAPH_OVER_FORWARD = 4

# One number from the logits of a watch's last rows, which predict its targets.
Objective = Callable[[Tensor, Sequence[int]], Tensor]


@dataclass(frozen=True)
class Crossing:
    """Some watches on their way through one layer."""

    layer: Layer
    call: AttentionCall
    # Each with its rows of the call.
    watches: list[tuple[Watch, slice]]


@dataclass(frozen=True)
class Gate:
    # Where the gate stands in a layer: [the call's rows, ...].
    setting: Callable[[Crossing], Tensor]
    # The attention's output there. ``tap.output`` gives it for other queries or masks.
    output: Callable[[Crossing, Tensor], Tensor]


def log_odds(logits: Tensor, targets: Sequence[int]) -> Tensor:
    """The mean of log p / (1 - p), whose gradient does not vanish where the model is sure."""
    return token_log_odds(logits, targets).mean()


def token_log_odds(logits: Tensor, targets: Sequence[int]) -> Tensor:
    picked = torch.tensor(targets, device=logits.device)[:, None]
    return logits.gather(1, picked)[:, 0] - logits.scatter(1, picked, -torch.inf).logsumexp(1)


def gate_gradients(
    engine: Engine,
    store: Store,
    watches: Sequence[Watch],
    gate: Gate,
    objective: Objective = log_odds,
) -> Iterator[tuple[Crossing, Tensor]]:
    """Layer by layer, the gradient of each watch's objective, shaped like the gate's setting."""
    # A recurrent layer overwrites the state that its gradient needs.
    guard = nullcontext if store.cuts_back else allow_mutation_on_saved_tensors
    for group in groups(store, watches, _GRAPH_OVER_FORWARD):
        with differentiating(engine), guard(), gated(engine, group, gate) as settings:
            # The texts do not see each other, so one backward pass gives each its own gradient.
            total = objectives(store, group, objective).sum()
            slopes = torch.autograd.grad(total, [setting for _, setting in settings])
        yield from zip((crossing for crossing, _ in settings), slopes, strict=True)


def objectives(store: Store, watches: Sequence[Watch], objective: Objective) -> Tensor:
    prefixes, kept = [watch.branch for watch in watches], [len(w.targets) for w in watches]
    _, logits = store.extend(prefixes, [watch.fed for watch in watches], kept)
    found = torch.stack([objective(x, w.targets) for x, w in zip(logits, watches, strict=True)])
    require_finite(found.detach(), "logits")
    return found


@contextmanager
def gated(
    engine: Engine, watches: Sequence[Watch], gate: Gate
) -> Iterator[list[tuple[Crossing, Tensor]]]:
    """The gate stands in the watches' rows of one forward call. Collects each layer's setting."""
    layers = {layer.attention: layer for layer in engine.anatomy.layers}
    placed = list(zip(watches, slices(watches), strict=True))
    rows = sum(len(watch.fed) for watch in watches)
    settings: list[tuple[Crossing, Tensor]] = []

    def pass_through(call: AttentionCall) -> Tensor:
        crossing = Crossing(layers[call.module], call, placed)
        setting = gate.setting(crossing).detach().requires_grad_()
        settings.append((crossing, setting))
        output = gate.output(crossing, setting).to(call.output.dtype)
        # A store may read the context again, and that stays as it was.
        return torch.cat([call.output[:, :-rows], output[:, -rows:]], dim=1)

    with engine.tap.listening(pass_through):
        yield settings
