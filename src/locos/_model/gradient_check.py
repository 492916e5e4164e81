"""Testing a model's gradients before any result rests on one.

Rounding or a kernel with no backward pass can cut a path without an error. A test of the whole
model would lose that in the noise of 16 bits, so each module is tested by itself.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from locos._errors import UnsupportedModelError
from locos._model.attention.tap import tapped
from locos._model.decoding.engine import Engine
from locos._model.decoding.memory import is_out_of_memory
from locos._model.remembering import remembered
from locos._model.replica import replica
from locos._model.structure.linear import is_quantised
from locos._model.structure.tracing import Step, first_tensor, hooked, sample_tokens

# Sizes of a finite difference, relative to the input. One of them must fit: a single try may
# cross a jump of a router, or of rounding.
_SMALL, _LARGE = (1e-3, 3e-4, 3e-3), (1.0, 1.0, 1.0)
_TOLERANCE = 0.1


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
