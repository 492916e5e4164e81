"""A gate on attention in the rows after a context, and the gradient with respect to it.

The context is read once, with no graph. Only the rows that continue it run forward and backward,
on its cache, so the cost hardly depends on its length.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.autograd.graph import allow_mutation_on_saved_tensors

from locos._errors import UnsupportedModelError
from locos._model.anatomy import Layer, require_finite
from locos._model.engine import Engine, is_out_of_memory
from locos._model.linear import is_quantised
from locos._model.observing import Watch, groups, rows_of, slices
from locos._model.remembering import remembered, replica
from locos._model.stores import Store
from locos._model.tap import AttentionCall, tapped
from locos._model.tracing import Step, first_tensor, hooked, sample_tokens

# A row's graph takes several times the memory of a row that is only run forward.
_GRAPH_OVER_FORWARD = 4

# One number from the logits of a watch's last rows, which predict its targets.
Objective = Callable[[Tensor, Sequence[int]], Tensor]


# Sizes of a finite difference, relative to the input. One of them must fit: a single try may
# cross a jump of a router, or of rounding.
_SMALL, _LARGE = (1e-3, 3e-4, 3e-3), (1.0, 1.0, 1.0)
_TOLERANCE = 0.1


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


# It adds to each head's output, and stands at 0: its gradient is that of the output itself.
_SHIFT = Gate(
    setting=lambda crossing: torch.zeros_like(crossing.call.output[0]),
    output=lambda crossing, shift: crossing.call.output + shift,
)


def observe_effects(
    engine: Engine, store: Store, watches: Sequence[Watch], most_rows: int = 1 << 30
) -> None:
    """As ``observe``, with the readout "total": the gradient of the targets' mean log-odds.

    Here the targets belong to a watch's last rows, and it reads ``most_rows`` at a time.
    """
    for at, slope in gate_gradients(engine, store, watches, _SHIFT):
        for watch, rows in at.watches:
            for first in range(0, len(watch.fed), most_rows):
                part = slice(first, first + most_rows)
                total = {"total": slope[rows][part].float}
                watch.read(rows_of(watch, at.layer, at.call, rows, total, part))


def gradient_fault(engine: Engine) -> str:
    """Why the model's gradients cannot be relied on. Empty if they can."""
    return remembered(engine.memory, "gradients", partial(_fault, engine))


def require_gradients(engine: Engine) -> None:
    if fault := gradient_fault(engine):
        raise UnsupportedModelError(
            f"This needs gradients, but {fault}. Load it unquantised, and outside inference mode."
        )


@contextmanager
def differentiating(engine: Engine) -> Iterator[None]:
    require_gradients(engine)
    with torch.enable_grad():
        yield


def _fault(engine: Engine) -> str:
    # A new replica has none of the hooks of the job that is asking.
    model, steps = replica(engine.tap.model), list[Step]()
    names = {module: name for name, module in model.named_modules()}

    def record(module: nn.Module, *call: object) -> None:
        # Parts that only choose, as the indexer of sparse attention does, turn gradients off.
        if torch.is_grad_enabled():
            steps.append(Step(module, *call))  # type: ignore[arg-type]

    is_precise = engine.anatomy.tolerance < _SMALL[0]
    try:
        with torch.enable_grad(), tapped(model) as tap:
            with hooked(names, record):
                model(torch.tensor([sample_tokens(model, 4)], device=tap.device), use_cache=False)
            wrong = next((step for step in steps if not _holds(step, is_precise=is_precise)), None)
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        return "its backward pass fails: " + str(error).partition("\n")[0]
    return f"the gradient of {names[wrong.module]} does not match its output" if wrong else ""


def _holds(step: Step, *, is_precise: bool) -> bool:
    """Without full precision, only a projection is tested for more than passing a gradient."""
    given = step.input
    if not all(x is not None and x.is_floating_point() for x in (given, step.output)):
        return True
    assert given is not None
    generator = torch.Generator().manual_seed(0)
    for size in _SMALL if is_precise else _LARGE:
        start = given.detach().requires_grad_()
        # Towards 0, since a quantised projection may clip what is larger.
        nudge = -size * torch.rand(given.shape, generator=generator).to(given) * given.detach()
        output = _output(step, start)
        change = (_output(step, start.detach() + nudge) - output).detach()
        if change.float().norm() <= size / 100 * output.detach().float().norm():
            return True  # Its output hardly depends on this input.
        if not output.requires_grad:
            return False
        (slope,) = torch.autograd.grad(output, start, change, materialize_grads=True)
        # change . J nudge over change . change, which is 1 for the true J.
        ratio = float((slope.float() * nudge).sum()) / float(change.float().square().sum())
        if abs(ratio - 1) < _TOLERANCE if is_precise or is_quantised(step.module) else ratio:
            return True
    return False


def _output(step: Step, given: Tensor) -> Tensor:
    def swapped(argument: object) -> object:
        return given.clone() if argument is step.input else argument

    kwargs = {name: swapped(argument) for name, argument in step.kwargs.items()}
    output = first_tensor(step.module(*map(swapped, step.args), **kwargs))
    assert output is not None
    return output
