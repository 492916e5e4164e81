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


def require_gradients(engine: Engine) -> None:
    if fault := remembered(engine.memory, "gradients", partial(_fault, engine)):
        raise _refusal(fault)


@contextmanager
def differentiating(engine: Engine) -> Iterator[None]:
    require_gradients(engine)
    with _refusing_errors(), torch.enable_grad():
        yield


def _fault(engine: Engine) -> str:
    # A new replica has none of the hooks of the job that is asking.
    model, steps = replica(engine.tap.model), list[Step]()
    names = {module: name for name, module in model.named_modules()}

    def record(module: nn.Module, *call: object) -> None:
        # Parts that only choose, as the indexer of sparse attention does, turn gradients off.
        if torch.is_grad_enabled():
            steps.append(Step(module, *call))  # type: ignore[arg-type]

    with _refusing_errors(), torch.enable_grad(), tapped(model) as tap:
        with hooked(names, record):
            model(torch.tensor([sample_tokens(model, 4)], device=tap.device), use_cache=False)
        is_precise = engine.anatomy.tolerance < _SMALL[0]
        for step in steps:
            if not _holds(step, is_precise=is_precise):
                return f"the gradient of {names[step.module]} does not match its output"
    return ""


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


@contextmanager
def _refusing_errors() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        raise _refusal(str(error).partition("\n")[0]) from error


def _refusal(cause: str) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"This needs gradients, and none could be taken through it ({cause}). Load it "
        "unquantised, and outside inference mode."
    )
