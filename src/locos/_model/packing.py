"""Keys and values in 8 or 4 bits, rounded as in KIVI (arXiv 2402.02750), in blocks of tokens.

Each *row* has its own scale and offset. A row is one channel of a block's keys, since a few key
channels are far larger than the rest, or one token's value. Its bytes are the codes, then the scale
and the offset. That is the layout of torch's quantised embedding tables, whose CPU kernels sum
rows without unpacking them.
"""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from locos._heads import BLOCK
from locos._model.modules import relative_error

_SCALE_TYPES = {4: torch.float16, 8: torch.float32}
_ROW_SUMS = {4: "embedding_bag_4bit_rowwise_offsets", 8: "embedding_bag_byte_rowwise_offsets"}
# In [..., BLOCK, width], the dimension along which a row of keys runs, and one of values.
_ROW_DIMS = -2, -1


def _quantised(states: Tensor, bits: int, dim: int) -> tuple[Tensor, Tensor, Tensor]:
    """The codes, and each row's scale and offset."""
    states, top, limits = states.detach().float(), 2**bits - 1, torch.finfo(_SCALE_TYPES[bits])
    offset = states.amin(dim, True).clamp(limits.min, limits.max).to(_SCALE_TYPES[bits])
    scale = ((states.amax(dim, True) - offset) / top).clamp(limits.tiny, limits.max).to(offset)
    return (states - offset.float()).div_(scale.float()).round_().clamp_(0, top), scale, offset


def rounded(keys: Tensor, values: Tensor, bits: int) -> list[Tensor]:
    """What packing would leave of blocks of keys and of values: [..., BLOCK, width]."""
    parts = (_quantised(x, bits, dim) for x, dim in zip((keys, values), _ROW_DIMS, strict=True))
    return [c.mul_(scale.float()).add_(offset.float()).to(keys.dtype) for c, scale, offset in parts]


class Packed(NamedTuple):
    """Blocks of keys and of values, each [batch, KV heads, blocks, rows, a row's bytes]."""

    keys: Tensor
    values: Tensor
    bits: int

    @classmethod
    def of(cls, keys: Tensor, values: Tensor, bits: int) -> "Packed":
        """From [..., BLOCK, width]."""

        def pack(states: Tensor, dim: int) -> Tensor:
            codes, *levels = (x.transpose(dim, -1) for x in _quantised(states, bits, dim))
            codes = codes[..., ::2] + 16 * codes[..., 1::2] if bits == 4 else codes
            tail = torch.cat(levels, -1).contiguous().view(torch.uint8)
            return torch.cat([codes.to(torch.uint8), tail], -1)

        return cls(pack(keys, _ROW_DIMS[0]), pack(values, _ROW_DIMS[1]), bits)

    @property
    def tokens(self) -> int:
        return 0 if self.keys is None else self.keys.shape[2] * BLOCK

    def unpacked_before(self, keys: Tensor, values: Tensor) -> list[Tensor]:
        """These tokens unpacked, followed by the given ones: [batch, KV heads, tokens, width]."""
        dtype, found = _SCALE_TYPES[self.bits], []
        for rows, later, dim in zip(self[:2], (keys, values), _ROW_DIMS, strict=True):
            codes, tail = rows[..., : -2 * dtype.itemsize], rows[..., -2 * dtype.itemsize :]
            if self.bits == 4:  # Move each upper half into a byte of its own.
                codes = codes.short()
                codes = codes.bitwise_or_(codes * 16).bitwise_and_(0x0F0F).view(torch.uint8)
            levels = tail.contiguous().view(dtype).transpose(dim, -1)
            scale, offset = levels.contiguous().float().split(1, dim)
            states = codes.transpose(dim, -1).contiguous().float().mul_(scale).add_(offset)
            found.append(torch.cat([states.flatten(2, 3).to(later.dtype), later], 2))
        return found

    def products(self, queries: Tensor) -> Tensor:
        """queries @ keys.mT: a query's channels weigh the rows of each block."""
        return self._sums(
            self.keys, queries[:, :, :, None].expand(-1, -1, -1, *self.keys.shape[2:4])
        )

    def weighted(self, weights: Tensor) -> Tensor:
        """weights @ values."""
        return self._sums(self.values, weights)

    def _sums(self, table: Tensor, weights: Tensor) -> Tensor:
        """Weighted sums of each head's rows, one over each last dimension of ``weights``."""
        rows = torch.arange(table.shape[:-1].numel(), dtype=torch.int32)
        rows = rows.view(*table.shape[:2], 1, -1).expand(*weights.shape[:3], -1).flatten()
        starts = torch.arange(0, len(rows), weights.shape[-1], dtype=torch.int32)
        sums = getattr(torch.ops.quantized, _ROW_SUMS[self.bits])(
            table.flatten(0, -2),
            rows,
            starts,
            per_sample_weights=weights.float().contiguous().view(-1),
        )
        return sums.view(*weights.shape[:3], -1)


@cache
def sums_packed_rows(bits: int, key_width: int, value_width: int) -> bool:
    """Whether torch's undocumented CPU kernels give what unpacking does."""
    generator = torch.Generator().manual_seed(0)
    shapes = (2, BLOCK, key_width), (2, BLOCK, value_width), (3, key_width), (3, 2 * BLOCK)
    keys, values, queries, weights = (torch.randn(2, 2, *x, generator=generator) for x in shapes)
    packed = Packed.of(keys, values, bits)
    keys, values = (x.flatten(2, 3) for x in rounded(keys, values, bits))
    try:
        found = packed.products(queries), packed.weighted(weights)
    except (RuntimeError, AttributeError):
        return False
    with torch.autocast("cpu", enabled=False):
        return max(map(relative_error, found, (queries @ keys.mT, weights @ values))) < 1e-4
