"""Gradients of an answer, with respect to heads' outputs and to the strengths of edits.

The context is read once, with no graph. Only the rows that continue it run forward and backward,
on its cache, so the cost hardly depends on its length.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn
from torch.autograd.graph import allow_mutation_on_saved_tensors

from locos._errors import UnsupportedModelError
from locos._model.attention import AttentionCall, tapped
from locos._model.edits import Edit
from locos._model.engine import Engine, is_out_of_memory
from locos._model.hooks import ModuleCall, first_tensor, hooked, sample_tokens
from locos._model.linear import is_quantised
from locos._model.observing import Capture, groups, rebuild, run_rows, slices
from locos._model.prefix_cache import PrefixCache
from locos._model.replica import memo, replica
from locos._model.structure import require_finite

# A row's graph takes several times the memory of a row that is only run forward.
_GRAPH_OVER_FORWARD = 4
_ALL_ROWS = 1 << 30

# One number from the logits of a watch's last rows, which predict its targets.
Objective = Callable[[Tensor, Sequence[int]], Tensor]


# Sizes of a finite difference, relative to the input. One of them must fit: a single try may
# cross a jump of a router, or of rounding.
_SMALL, _LARGE = (1e-3, 3e-4, 3e-3), (1.0, 1.0, 1.0)
_TOLERANCE = 0.1


def log_odds(logits: Tensor, targets: Sequence[int]) -> Tensor:
    """The mean of log p / (1 - p), whose gradient does not vanish where the model is sure."""
    return token_log_odds(logits, targets).mean()


def token_log_odds(logits: Tensor, targets: Sequence[int]) -> Tensor:
    picked = torch.tensor(targets, device=logits.device)[:, None]
    return logits.gather(1, picked)[:, 0] - logits.scatter(1, picked, -torch.inf).logsumexp(1)


def objectives(
    store: PrefixCache, captures: Sequence[Capture], objective: Objective = log_odds
) -> Tensor:
    _, logits = run_rows(store, captures)
    found = torch.stack([objective(x, w.targets) for x, w in zip(logits, captures, strict=True)])
    require_finite(found.detach(), "logits")
    return found


def observe_effects(
    engine: Engine, store: PrefixCache, captures: Sequence[Capture], most_rows: int = _ALL_ROWS
) -> None:
    """As ``observe``, with the readout "total": the gradient of the targets' mean log-odds.

    Here the targets belong to a watch's last rows, and it reads ``most_rows`` at a time.
    """
    for group in groups(store, captures, _GRAPH_OVER_FORWARD):
        _backward(engine, store, group, log_odds, [], most_rows)


def strength_gradients(
    engine: Engine,
    store: PrefixCache,
    captures: Sequence[Capture],
    edits: Sequence[Edit],
    objective: Objective = log_odds,
) -> Tensor:
    """[watches, heads]: with each watch under its edit, the gradient of each head's strength.

    Watches that read are handed their rows too.
    """
    ones = torch.ones(len(edits[0].heads), device=engine.hook.device)
    strengths = [(ones * edit.strength).detach().requires_grad_() for edit in edits]
    edited = [
        capture.edited(replace(edit, strength=strength))
        for capture, edit, strength in zip(captures, edits, strengths, strict=True)
    ]
    found: list[Tensor] = []
    for group in groups(store, edited, _GRAPH_OVER_FORWARD):
        found += _backward(engine, store, group, objective, strengths[len(found) :][: len(group)])
    gradients = torch.stack(found).cpu()
    require_finite(gradients, "gradients")
    return gradients


def _backward(
    engine: Engine,
    store: PrefixCache,
    captures: Sequence[Capture],
    objective: Objective,
    strengths: Sequence[Tensor],
    most_rows: int = _ALL_ROWS,
) -> Sequence[Tensor]:
    """The gradients of the strengths, from one pass in which the watches also get their rows."""
    calls: list[AttentionCall] = []
    reading = [
        (w, w.read, rows) for w, rows in zip(captures, slices(captures), strict=True) if w.read
    ]
    with (
        differentiating(engine),
        # A recurrent layer overwrites the state that its gradient needs.
        nullcontext() if store.cuts_back else allow_mutation_on_saved_tensors(),
        engine.hook.observing(calls.append) if reading else nullcontext(),
    ):
        # The texts do not see each other, so one backward pass gives each its own gradient.
        total = objectives(store, captures, objective).sum()
        gradients = torch.autograd.grad(total, [*(call.output for call in calls), *strengths])
    for call, gradient in zip(calls, gradients, strict=False):
        layer = engine.hook.layers[call.module]
        for capture, read, rows in reading:
            for first in range(0, len(capture.fed), most_rows):
                part = slice(first, first + most_rows)
                directions = {"total": gradient[0, rows][part].float}
                read(rebuild(layer, call, rows, capture.length, directions, part))
    return gradients[len(calls) :]


def gradient_fault(engine: Engine) -> str:
    """Why the model's gradients cannot be relied on. Empty if they can.

    Rounding or a kernel with no backward pass can cut a path without an error. A test of the whole
    model would lose that in the noise of 16 bits, so each module is tested by itself.
    """
    return memo(engine.memory, "gradients", partial(_fault, engine))


def require_gradients(engine: Engine) -> None:
    if fault := gradient_fault(engine):
        raise UnsupportedModelError(
            f"This needs gradients, but {fault}. Load it unquantised, outside inference mode and "
            "without hooks or wrappers that stop gradients."
        )


@contextmanager
def differentiating(engine: Engine) -> Iterator[None]:
    require_gradients(engine)
    with torch.enable_grad():
        yield


def _fault(engine: Engine) -> str:
    # A new replica has none of the hooks of the job that is asking.
    model, steps = replica(engine.hook.model), list[ModuleCall]()
    names = {module: name for name, module in model.named_modules()}

    def record(module: nn.Module, *call: object) -> None:
        # Parts that only choose, as the indexer of sparse attention does, turn gradients off.
        if torch.is_grad_enabled():
            steps.append(ModuleCall(module, *call))  # type: ignore[arg-type]

    is_precise = engine.structure.tolerance < _SMALL[0]
    try:
        with torch.enable_grad(), tapped(model) as hook:
            with hooked(names, record):
                model(torch.tensor([sample_tokens(model, 4)], device=hook.device), use_cache=False)
            if not any(step.module is model.get_output_embeddings() for step in steps):
                return "its forward switches them off"
            wrong = next((step for step in steps if not _holds(step, is_precise=is_precise)), None)
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        return "its backward pass fails: " + str(error).partition("\n")[0]
    return f"the gradient of {names[wrong.module]} does not match its output" if wrong else ""


def _holds(step: ModuleCall, *, is_precise: bool) -> bool:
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


def _output(step: ModuleCall, given: Tensor) -> Tensor:
    def swapped(argument: object) -> object:
        return given.clone() if argument is step.input else argument

    kwargs = {name: swapped(argument) for name, argument in step.kwargs.items()}
    output = first_tensor(step.module(*map(swapped, step.args), **kwargs))
    assert output is not None
    return output
