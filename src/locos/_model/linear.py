"""Linear layers: reading a matrix however it is stored, its gradient, and a faster CPU kernel."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from accelerate.utils import align_module_device
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from locos._model.hooks import hooked

_IDENTITY_ROWS = 1024
# A large probe keeps a low-precision bias from rounding the weights away.
_PROBE = 16.0

# Below this many weights, choosing a kernel takes longer than the product.
_LARGE = 1 << 16


def is_plain(module: nn.Module) -> bool:
    """Whether ``.weight`` is the whole truth: no packing, scale or adapter."""
    return _has_matrix(module) and not _is_simulated(module)


def is_quantised(module: nn.Module) -> bool:
    """Whether it is a projection that stores its weights, or rounds its input, in few bits."""
    is_adapter = any(map(is_plain, module.children()))
    return hasattr(module, "in_features") and not is_adapter and not is_plain(module)


def matrix(module: nn.Module, like: Tensor, rows: Tensor | None = None) -> Tensor:
    """The fp32 [out, in] matrix, or some of its rows. ``like`` is an input that it has taken."""
    pick = slice(None) if rows is None else rows.cpu()
    if _has_matrix(module):
        with align_module_device(module):
            weight: Tensor = module.weight  # type: ignore[assignment]
            return (weight.T if isinstance(module, Conv1D) else weight)[pick].float()
    # Quantised or adapted: see what it does to each basis vector. forward() fires no hooks.
    width = like.shape[-1]
    offset = bias(module, like)[pick]
    columns = []
    for indices in torch.arange(width, device=like.device).split(_IDENTITY_ROWS):
        basis = nn.functional.one_hot(indices, width).to(like.dtype) * _PROBE
        columns.append((module.forward(basis[None])[0][:, pick].float() - offset) / _PROBE)
    return torch.cat(columns).T


def bias(module: nn.Module, like: Tensor) -> Tensor:
    return module.forward(like.new_zeros(1, 1, like.shape[-1]))[0, 0].float()


def straight_through(model: nn.Module) -> AbstractContextManager[None]:
    """Give a quantised projection the gradient of its matrix, where rounding leaves it none."""

    def attach(module: nn.Module, args: Any, _kwargs: Any, output: Tensor) -> Tensor | None:
        is_wanted = torch.is_grad_enabled() and args[0].requires_grad
        if is_wanted and (_is_simulated(module) or not output.requires_grad):
            return _StraightThrough.apply(args[0], output.detach(), module)
        return None

    return hooked(filter(is_quantised, model.modules()), attach)


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, output: Tensor, module: nn.Module) -> Tensor:
        context.module, context.like = module, inputs.new_empty(0, inputs.shape[-1])
        return output.clone()

    @staticmethod
    def backward(context: Any, *slopes: Tensor) -> tuple[Tensor, None, None]:
        weights = matrix(context.module, context.like).to(slopes[0])
        return (slopes[0] @ weights).to(context.like), None, None


def _has_matrix(module: nn.Module) -> bool:
    if type(module) not in (nn.Linear, Conv1D):
        return False
    weight = module.weight
    return type(weight) is nn.Parameter and weight.is_floating_point() and weight.itemsize > 1


def _is_simulated(module: nn.Module) -> bool:
    """compressed-tensors keeps an nn.Linear with unpacked weights, and rounds in its forward."""
    return hasattr(module, "quantization_scheme")


def has_wide_kernel() -> bool:
    """oneDNN's, for fp32. torch's default, MKL, leaves AVX-512 unused on AMD CPUs."""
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
