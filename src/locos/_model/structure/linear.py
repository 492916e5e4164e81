"""Reading the matrix of a projection, however it is stored."""

import torch
from accelerate.utils import align_module_device
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

_IDENTITY_ROWS = 1024
# A large probe keeps a low-precision bias from rounding the weights away.
_PROBE = 16.0


def is_plain(module: nn.Module) -> bool:
    """Whether ``.weight`` is the whole truth: no packing, scale or adapter."""
    if type(module) not in (nn.Linear, Conv1D):
        return False
    weight = module.weight
    return type(weight) is nn.Parameter and weight.is_floating_point() and weight.itemsize > 1


def matrix(module: nn.Module, like: Tensor, rows: Tensor | None = None) -> Tensor:
    """The fp32 [out, in] matrix, or some of its rows. ``like`` is an input that it has taken."""
    pick = slice(None) if rows is None else rows.cpu()
    if is_plain(module):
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
