"""fp32 linear layers through oneDNN. torch's default, MKL, leaves AVX-512 unused on AMD CPUs."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from locos._model.structure.linear import is_plain

# Below this many weights, choosing a kernel takes longer than the product.
_LARGE = 1 << 16


def has_wide_kernel() -> bool:
    return (
        torch.backends.cpu.get_cpu_capability() == "AVX512"
        and bool(torch.backends.mkldnn.enabled)
        and hasattr(torch.ops.mkldnn, "_linear_pointwise")
    )


@contextmanager
def wide_products(model: nn.Module) -> Iterator[None]:
    with ExitStack() as undo:
        for module in filter(_gains, model.modules()) if has_wide_kernel() else ():
            undo.callback(delattr, module, "forward")
            module.forward = partial(_forward, module)
        yield


def _gains(module: nn.Module) -> bool:
    # accelerate puts a forward of its own on the instance.
    if not (isinstance(module, nn.Linear) and is_plain(module)) or "forward" in vars(module):
        return False
    weight = module.weight
    return weight.is_cpu and weight.dtype == torch.float32 and weight.numel() >= _LARGE


def _forward(module: Any, inputs: Tensor) -> Tensor:
    if torch.is_autocast_enabled("cpu") or not inputs.numel():
        return nn.functional.linear(inputs, module.weight, module.bias)
    product = _Product.apply if torch.is_grad_enabled() else _product
    return product(inputs, module.weight, module.bias)


def _product(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")


class _Product(torch.autograd.Function):
    """Differentiable in its input alone, since nothing here trains a weight."""

    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.weight = weight
        # The kernel gives a view, which a model could then not edit in place.
        return _product(inputs, weight, bias).detach()

    @staticmethod
    def backward(context: Any, *slopes: Tensor) -> tuple[Tensor, None, None]:
        return _product(slopes[0], context.weight.T, None), None, None
