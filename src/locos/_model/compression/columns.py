"""Which tokens a store of keys holds, which of them each new row sees, and which it then keeps.

A *column* is a place in the attention mask of a batch, so padding has columns too.
"""

from collections.abc import Iterator, Mapping
from functools import cached_property
from itertools import product
from typing import Any

import torch
from torch import Tensor

from locos._errors import InputError
from locos._model.attention.kernels import FEW_ROWS, additive

# A slot that holds no token, in a text that is shorter than the others.
EMPTY = -1
# Of a masked tile on an accelerator, where a call costs more than the keys that it hides.
_MANY_ROWS = 2048
_ALL = slice(None)


class Step:
    """One forward call, for the layers of one kind. It stands in for their mask."""

    def __init__(self, **request: Any) -> None:
        if request.get("use_vmap"):
            raise InputError("A compressed cache serves causal attention only, as in plain text.")
        self.request: Mapping[str, Any] = request
        # The layers share them, since they all hold the same columns.
        self._views: dict[tuple[Any, ...], View] = {}

    def view(self, held: Tensor | int, seen: int, key: Tensor) -> "View":
        """``held`` is a store's columns, or the number of the last ones that it has."""
        place = held if isinstance(held, int) else None, key.device
        if place not in self._views:
            self._views[place] = View(self.request, held, seen, key)
        return self._views[place]


class View:
    """A store's keys followed by those of the new tokens."""

    def __init__(
        self, request: Mapping[str, Any], held: Tensor | int, seen: int, key: Tensor
    ) -> None:
        (batch, _, self._rows, _), device = key.shape, key.device
        self._request, self._dtype, self._end = request, key.dtype, seen + self._rows
        self._is_causal = request.get("allow_is_causal_skip", True)
        self._window = request.get("local_size") or self._end
        if isinstance(held, int):
            self._columns = torch.arange(seen - held, self._end, device=device).expand(batch, -1)
        else:
            new = torch.arange(seen, self._end, device=device).expand(batch, -1)
            self._columns = torch.cat([held, new], dim=1)
        given = request.get("attention_mask")
        if given is not None and given.shape[1] != self._end:
            raise InputError(
                f"The attention mask has {given.shape[1]} columns, but the cache has seen {seen} "
                f"tokens and {self._rows} are new. It must cover them all."
            )
        everything = self._columns.new_ones(batch, self._end, dtype=torch.bool)
        self._is_token = everything if given is None else given.to(device).bool()
        self._is_held = self._at_columns(self._is_token) & (self._columns != EMPTY)
        self._kept: tuple[Tensor | None, Tensor] | None = None

    def tiles(self, fused: bool) -> Iterator[tuple[slice, slice, slice, Tensor | None]]:
        """Texts, rows, the keys that they need, and their mask."""
        if self._needs_no_mask and fused:
            yield _ALL, _ALL, _ALL, None
        elif self._rows <= FEW_ROWS:
            yield self._only_tile
        elif self._columns.is_cpu or not fused:
            yield from (self._tile(_ALL, at, FEW_ROWS) for at in range(0, self._rows, FEW_ROWS))
        else:
            for text, at in product(range(len(self._columns)), range(0, self._rows, _MANY_ROWS)):
                yield self._tile(slice(text, text + 1), at, _MANY_ROWS)

    def kept(self, sink: int, recent: int, most: int | None) -> tuple[Tensor | None, Tensor]:
        """The slots that a streaming head keeps (None for all), and their columns."""
        if self._kept is None:
            rank = self._is_token.cumsum(1)
            at_an_end = (rank <= sink) | (rank > rank[:, -1:] - recent)
            keeps = self._at_columns(at_an_end) & self._is_held
            keeps &= self._columns >= self._end - (most or self._end)
            columns, dropped = self._columns.where(keeps, EMPTY), int((~keeps).sum(1).min())
            slots = keeps.byte().argsort(dim=1, stable=True)[:, dropped:]
            self._kept = (slots, columns.gather(1, slots)) if dropped else (None, columns)
        return self._kept

    @cached_property
    def _needs_no_mask(self) -> bool:
        return self._is_causal and self._end <= self._window and bool(self._is_held.all())

    @cached_property
    def _only_tile(self) -> tuple[slice, slice, slice, Tensor]:
        return self._tile(_ALL, 0, FEW_ROWS)

    def _tile(self, texts: slice, first: int, size: int) -> tuple[slice, slice, slice, Tensor]:
        rows = slice(first, min(first + size, self._rows))
        held, keys = self._columns.shape[1] - self._rows, _ALL
        if self._is_causal:
            # Slots are in order, so a key lies at least as far back as its slot does.
            keys = slice(max(held + first + 1 - self._window, 0), held + rows.stop)
        columns = self._columns[texts, None, None]
        index = torch.arange(len(self._columns), device=columns.device).view(-1, 1, 1, 1)
        asking = columns[..., held:][..., rows].mT
        seen = self._request["mask_function"](index[texts], index[:1], asking, columns[..., keys])
        mask = additive(seen & self._is_held[texts, None, None, keys], self._dtype)
        return texts, rows, keys, mask

    def _at_columns(self, by_column: Tensor) -> Tensor:
        return by_column.gather(1, self._columns.clamp(min=0))
