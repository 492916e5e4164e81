"""The fastest of torch's kernels for attention, and for linear layers on a CPU."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention.bias import causal_lower_right

from locos._model.structure.linear import is_plain

# Below this many weights, choosing a kernel takes longer than the product.
_LARGE = 1 << 16
# Up to here, the query heads of a KV head are stacked as rows, to read its keys only once.
FEW_ROWS = 128


def fused_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float | None
) -> Tensor:
    """[batch, H, rows, Dv]. The mask is ``grouped``; without one, the rows are the last keys."""
    (batch, heads, rows, width), keys = query.shape, key.shape[2]
    is_causal = mask is None and rows > 1
    if is_causal and rows < keys:
        if _can_merge(query, key, value):
            return _merged_attention(query, key, value, scale)
        if query.is_cuda and not torch.is_grad_enabled():
            # It names the pattern to flash attention, but cannot be made under autograd's guards.
            mask = causal_lower_right(rows, keys)
        else:
            mask = query.new_ones(rows, keys, dtype=torch.bool).tril_(keys - rows)
    attend = partial(nn.functional.scaled_dot_product_attention, scale=scale)
    if is_causal or rows > FEW_ROWS:
        output = attend(*_by_group(query, key, value), mask, is_causal=mask is None).transpose(0, 1)
    else:
        output = attend(query.reshape(batch, key.shape[1], -1, width), key, value, mask)
    return output.reshape(batch, heads, rows, -1)


def grouped(mask: Tensor | None, group: int) -> Tensor | None:
    """The mask, with ``group`` query heads to a KV head. Many rows are one text's."""
    if mask is None:
        return None
    batch, masks, rows, keys = mask.shape
    by_group = mask.reshape(batch, -1, min(masks, group), rows, keys)
    if rows > FEW_ROWS:
        return by_group.flatten(0, 1).transpose(0, 1)
    return by_group.expand(-1, -1, group, -1, -1).flatten(2, 3)


def additive(visible: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.full_like(visible, torch.finfo(dtype).min, dtype=dtype).masked_fill_(visible, 0)


def _by_group(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """A KV head's query heads become the batch, so that they share its keys without a copy.

    They must not share them as heads: given a head stride of 0, CUDA's memory-efficient kernel
    reads the wrong row of a mask for a row that is alone in its block.
    """
    group = query.shape[1] // key.shape[1]
    key, value = (x.flatten(0, 1).expand(group, -1, -1, -1) for x in (key, value))
    return query.reshape(-1, group, *query.shape[2:]).transpose(0, 1), key, value


def _can_merge(*states: Tensor) -> bool:
    is_simple = all(x.is_cpu and x.stride(-1) == 1 and not x.requires_grad for x in states)
    return is_simple and len({(x.dtype, x.shape[-1]) for x in states}) == 1


def _merged_attention(query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
    """A CPU has no kernel for rows that follow a cache: attend to it and to them, and weigh."""
    flash = partial(torch.ops.aten._scaled_dot_product_flash_attention_for_cpu, scale=scale)
    rows, stacked = query.shape[2], query.reshape(*key.shape[:2], -1, query.shape[-1])
    past, past_mass = flash(stacked, key[:, :, :-rows], value[:, :, :-rows])
    latest = _by_group(query, key[:, :, -rows:], value[:, :, -rows:])
    own, own_mass = (x.transpose(0, 1) for x in flash(*latest, 0.0, True))
    share = (own_mass - past_mass.reshape_as(own_mass)).sigmoid()[..., None]
    return past.reshape_as(own).lerp(own, share.to(own.dtype)).reshape_as(query)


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
