"""Masked attention on a CPU in tiles of rows, each over just the keys that its rows can see.

A fused kernel computes what a mask hides too, and in a pack of texts that is most of the work.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

# What a tile costs, in products of a row and a key: for its call, and for fetching each key.
_A_CALL, _A_KEY = 6000, 16
# Up to here, the query heads of a KV head are stacked as rows, to read its keys only once.
FEW_ROWS = 128
# A model has a mask for each kind of layer.
_MASKS_KEPT = 2


@dataclass(frozen=True)
class _Tile:
    rows: slice
    keys: slice | Tensor
    mask: Tensor


class Tiler:
    """Plans the tiles once for all the layers that share a mask."""

    def __init__(self) -> None:
        self._plans: list[tuple[Tensor, int, list[_Tile]]] = []

    def forget(self) -> None:
        self._plans = []

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scaling: float | None
    ) -> Tensor:
        outputs = []
        for tile in self._tiles(mask, query.shape[1] // key.shape[1]):
            keys, values = _of(key, tile.keys), _of(value, tile.keys)
            outputs.append(
                attend_by_group(query[:, :, tile.rows], keys, values, tile.mask, scaling)
            )
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=1)

    def _tiles(self, mask: Tensor, group: int) -> list[_Tile]:
        for known, size, tiles in self._plans:
            if known is mask and size == group:
                return tiles
        tiles = list(_plan(mask, group))
        self._plans = [(mask, group, tiles), *self._plans][:_MASKS_KEPT]
        return tiles


def grouped(mask: Tensor, group: int) -> Tensor:
    """The mask for ``attend_by_group``, with ``group`` query heads to a KV head."""
    _, masks, rows, keys = mask.shape
    by_group = mask.reshape(-1, min(masks, group), rows, keys)
    if rows > FEW_ROWS:
        return by_group
    return by_group.expand(-1, group, -1, -1).reshape(-1, 1, group * rows, keys)


def attend_by_group(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scaling: float | None
) -> Tensor:
    """sdpa with the KV heads as its batch, so that no key is copied for a query head."""
    _, heads, rows, width = query.shape
    query = query.reshape(key.shape[1], -1, mask.shape[2], width)
    key, value = (x.transpose(0, 1).expand(-1, query.shape[1], -1, -1) for x in (key, value))
    output = nn.functional.scaled_dot_product_attention(query, key, value, mask, scale=scaling)
    return output.reshape(1, heads, rows, -1).transpose(1, 2).contiguous()


def _plan(mask: Tensor, group: int) -> Iterator[_Tile]:
    visible = np.asarray((mask[0] > torch.finfo(mask.dtype).min).numpy().any(0))

    def cost(begin: int, end: int) -> int:
        return _A_CALL + (end - begin + _A_KEY) * int(visible[begin:end].any(0).sum())

    def split(begin: int, end: int, whole: int) -> Iterator[slice]:
        middle = (begin + end) // 2
        first, second = cost(begin, middle), cost(middle, end)
        if begin < middle and first + second < whole:
            yield from split(begin, middle, first)
            yield from split(middle, end, second)
        else:
            yield slice(begin, end)

    for rows in split(0, len(visible), cost(0, len(visible))):
        seen = np.flatnonzero(visible[rows].any(0))
        keys: slice | Tensor = slice(None)
        if len(seen):
            span, count = int(seen[-1] + 1 - seen[0]), rows.stop - rows.start
            # A few hidden keys cost less than a copy of the others.
            is_dense = count * span <= (count + _A_KEY) * len(seen)
            keys = slice(int(seen[0]), int(seen[-1]) + 1) if is_dense else torch.from_numpy(seen)
        yield _Tile(rows, keys, grouped(mask[:, :, rows][..., keys], group))


def _of(states: Tensor, keys: slice | Tensor) -> Tensor:
    return states[:, :, keys] if isinstance(keys, slice) else states.index_select(2, keys)
