"""A KV cache that really shrinks. block.py puts it into a user's model.

Each layer of the model's cache becomes a ``SplitLayer``. That has dense tensors of keys, and of
values: for the streaming heads, for the heads that keep their context, and for what those have
packed.

A *column* is an index into the batch's attention mask, so padding has columns too. A *slot* is an
index into the cached keys. They differ once keys have been dropped or packed.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import pairwise, product
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers.cache_utils import DynamicLayer

from locos._errors import InputError
from locos._heads import BLOCK, EXACT, Budget, Cached
from locos._model.kernels import FEW_ROWS, HeadGroup, additive
from locos._model.packing import Packed, sums_packed_rows

# The column of a slot that holds no token, in a sequence that is shorter than the others.
EMPTY = -1
# Query rows in a masked tile on an accelerator, where few large calls beat many small ones.
_MANY_ROWS = 2048
# Each query row reads the packed bytes anew. For more rows than this, unpacking once is faster.
_PACKED_ROWS = 8
_ALL = slice(None)

# A layer's heads that keep their context, and its streaming ones. Either may be absent.
Groups = tuple[HeadGroup | None, HeadGroup | None]


class MaskRequest:
    """Takes the place of an attention mask, and keeps the arguments that would have built it.

    transformers makes one in each forward call for each kind of layer, such as full or sliding.
    """

    def __init__(self, **request: Any) -> None:
        if request.get("use_vmap"):
            raise InputError("A compressed cache serves causal attention only, as in plain text.")
        self.request: Mapping[str, Any] = request
        # Layers of one kind share these, since they all hold the same columns.
        self._views: dict[tuple[Any, ...], KeyView] = {}
        self._parts: list[tuple[slice, MaskRequest]] = []

    def parts(self, chunks: range, seen: int) -> list[tuple[slice, "MaskRequest"]]:
        """The call's rows, cut wherever a sequence ends a chunk of its own tokens.

        transformers cuts a prompt at the columns ``chunks``, so padding would move a sequence's
        chunks. Instead, those of its tokens that fill no chunk yet are ``pending``: they stay.
        """
        given = self.request.get("attention_mask")
        if given is None or seen >= chunks.stop:
            return [(_ALL, self)]
        if not self._parts:
            pending = (given[:, chunks.start :].cumsum(1) % chunks.step)[:, seen - chunks.start :]
            (ends,) = ((pending == 0) & given[:, seen:].bool()).any(0).nonzero(as_tuple=True)
            for first, end in pairwise(sorted({0, *(ends + 1).tolist(), pending.shape[1]})):
                own = {"attention_mask": given[:, : seen + end]}
                own |= {"pending": pending[:, end - 1, None]} if seen + end < chunks.stop else {}
                self._parts.append((slice(first, end), MaskRequest(**{**self.request, **own})))
        return self._parts

    def view(self, heads: str, held: Tensor | int, seen: int, key: Tensor) -> "KeyView":
        """``held`` gives the cached keys' columns, or their number if they are the latest ones."""
        place = heads, held if isinstance(held, int) else None, key.device
        if place not in self._views:
            self._views[place] = KeyView(self.request, held, seen, key)
        return self._views[place]


class Eviction(NamedTuple):
    """What stays exact after a call, and what is packed."""

    # The slots that stay; None for all of them.
    slots: Tensor | None
    # The columns of all that is cached afterwards: packed tokens first.
    columns: Tensor
    # For each block that is packed, its sequence, its place among that one's blocks, and its slots.
    blocks: tuple[Tensor, Tensor, Tensor] | None = None


class KeyView:
    """The columns and masks for some cached keys, followed by those of the new tokens."""

    def __init__(
        self, request: Mapping[str, Any], held: Tensor | int, seen: int, key: Tensor
    ) -> None:
        (batch, _, self._rows, _), device = key.shape, key.device
        self._request, self._dtype, self._end = request, key.dtype, seen + self._rows
        self._is_causal = request.get("allow_is_causal_skip", True)
        self._window = request.get("local_size") or 1 << 40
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
        self.is_token = everything if given is None else given.to(device).bool()
        self._is_held = self._at_columns(self.is_token) & (self._columns != EMPTY)
        self._pending = request["pending"].to(device) if "pending" in request else 0
        self._eviction: Eviction | None = None

    def tiles(self, fused: bool) -> Iterator[tuple[slice, slice, slice, Tensor | None]]:
        """The attention call in tiles: sequences, query rows, the keys they need, and a mask."""
        if self._needs_no_mask and fused:
            yield _ALL, _ALL, _ALL, None
        elif self._rows <= FEW_ROWS:
            yield self.only_tile
        elif self._columns.is_cpu or not fused:
            yield from (self._tile(_ALL, at, FEW_ROWS) for at in range(0, self._rows, FEW_ROWS))
        else:
            for text, at in product(range(len(self._columns)), range(0, self._rows, _MANY_ROWS)):
                yield self._tile(slice(text, text + 1), at, _MANY_ROWS)

    def dropping(self, budget: Budget, most_tokens: int | None) -> Eviction:
        """For streaming heads."""
        if self._eviction is None:
            rank = self.is_token.cumsum(1)
            last = rank[:, -1:] - self._pending
            at_an_end = (rank <= budget.sink) | (rank > last - budget.recent)
            keeps = self._at_columns(at_an_end) & self._is_held
            keeps &= self._columns >= self._end - (most_tokens or self._end)
            self._eviction = _keeping(self._columns, keeps)
        return self._eviction

    def packing(self, budget: Budget, packed: int) -> Eviction:
        """For quantised heads, whose first ``packed`` slots are packed already.

        Blocks are counted in each sequence's own tokens, so padding changes no result.
        """
        if self._eviction is None:
            old, exact = self._columns[:, :packed], self._columns[:, packed:]
            is_held = self._is_held[:, packed:]
            # Each token's place among the exact ones after the sink.
            rank = is_held.cumsum(1) - budget.sink - 1
            count = (rank[:, -1:] + 1 - self._pending - budget.recent) // BLOCK * BLOCK
            leaves = is_held & (rank >= 0) & (rank < count)
            texts, slots = (x.view(-1, BLOCK) for x in leaves.nonzero(as_tuple=True))
            blocks = None
            if len(texts):
                places = (old != EMPTY).sum(1)[texts] + rank[texts, slots]
                old = pad(old, (0, max(int(places.max()) + 1 - packed, 0)), value=EMPTY)
                old[texts, places] = exact[texts, slots]
                blocks = texts[:, 0], places[:, 0] // BLOCK, slots
            stays = _keeping(exact, is_held & ~leaves)
            self._eviction = Eviction(stays.slots, torch.cat([old, stays.columns], 1), blocks)
        return self._eviction

    @cached_property
    def _needs_no_mask(self) -> bool:
        return self._is_causal and self._end <= self._window and bool(self._is_held.all())

    @cached_property
    def only_tile(self) -> tuple[slice, slice, slice, Tensor]:
        return self._tile(_ALL, 0, FEW_ROWS)

    def _tile(self, texts: slice, first: int, size: int) -> tuple[slice, slice, slice, Tensor]:
        rows = slice(first, min(first + size, self._rows))
        held, keys = self._columns.shape[1] - self._rows, _ALL
        if self._is_causal:
            # Slots are in order, so a key lies at least as far back as its slot does.
            keys = slice(max(held + first + 1 - self._window, 0), held + rows.stop)
        columns = self._columns[texts, None, None]
        index = torch.arange(len(self._columns), device=columns.device).view(-1, 1, 1, 1)
        queries = columns[..., held:][..., rows].mT
        seen = self._request["mask_function"](index[texts], index[:1], queries, columns[..., keys])
        mask = additive(seen & self._is_held[texts, None, None, keys], self._dtype)
        return texts, rows, keys, mask

    def _at_columns(self, by_column: Tensor) -> Tensor:
        return by_column.gather(1, self._columns.clamp(min=0))


def _keeping(columns: Tensor, keeps: Tensor) -> Eviction:
    columns, dropped = columns.where(keeps, EMPTY), int((~keeps).sum(1).min())
    slots = keeps.byte().argsort(dim=1, stable=True)[:, dropped:]
    return Eviction(slots, columns.gather(1, slots)) if dropped else Eviction(None, columns)


class SplitLayer(DynamicLayer):
    """One layer's cache. ``update`` stores nothing: ``attend``, which is called next, does."""

    is_croppable = False
    # The annotated attributes are its tensors, each with a row for every sequence.
    kept_keys: Any = None
    kept_values: Any = None
    # Only if the heads that keep their context are quantised.
    kept_columns: Any = None
    packed_keys: Any = None
    packed_values: Any = None
    streaming_keys: Any = None
    streaming_values: Any = None
    streaming_columns: Any = None

    def __init__(self, budget: Budget, cached: Cached) -> None:
        super().__init__()
        self.budget, self._most_tokens, self._bits = budget, cached.most_tokens, cached.bits(budget)
        self.is_sliding, self._seen = cached.most_tokens is not None, 0
        # Set just before each attention call within the block, to detect a use outside it.
        self.is_expected = False

    def _of_no_head(self) -> Tensor:
        return torch.empty(1, 0, self._seen, 0)

    def _refuse_change(self, states: Tensor | None) -> None:
        if states is not None:
            raise InputError(
                "A compressed cache's keys and values cannot be sliced or replaced. To ask several "
                "questions about one text, give each a copy.deepcopy of the cache."
            )

    # No one tensor holds a layer's keys, so code that expects one must not get a part of them.
    keys = values = property(_of_no_head, _refuse_change)

    def update(
        self, key_states: Tensor, value_states: Tensor, *_args: Any, **_kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        if not self.is_expected:
            raise InputError("A compressed cache can be continued only within locos.compressed.")
        self.is_expected = False
        return key_states, value_states

    def attend(
        self,
        groups: Groups,
        query: Tensor,
        states: tuple[Tensor, Tensor],
        mask: MaskRequest,
        options: Mapping[str, Any],
    ) -> Tensor:
        """Attend to the cached and the new keys, store them, and drop or pack the far ones."""
        (kept, streaming), (key, value) = groups, states
        output = query.new_empty(len(query), key.shape[2], query.shape[1], value.shape[-1])
        if kept is not None and self._bits == EXACT:
            view = mask.view("exact", self._held, self._seen, key)
            both = _appended(kept, (self.kept_keys, self.kept_values), states)
            attend_in_tiles(kept, query, both, view, options, output)
            first = max(both[0].shape[2] - (self._most_tokens or both[0].shape[2]), 0)
            self.kept_keys, self.kept_values = (_owned(x[:, :, first:]) for x in both)
        elif kept is not None:
            view = mask.view("packed", self.kept_columns if self._seen else 0, self._seen, key)
            both = _appended(kept, (self.kept_keys, self.kept_values), states)
            packed = Packed(self.packed_keys, self.packed_values, self._bits)
            if packed.tokens and _reads_bytes(query, value, self._bits):
                part = kept.attend(query, both[0], both[1], view.only_tile[-1], options, packed)
                kept.place(part, output)
            else:
                every = packed.unpacked_before(*both) if packed.tokens else both
                attend_in_tiles(kept, query, every, view, options, output)
            self._pack(both, view.packing(self.budget, packed.tokens))
        if streaming is not None:
            columns = self.streaming_columns if self._seen else 0
            view = mask.view("streaming", columns, self._seen, key)
            both = _appended(streaming, (self.streaming_keys, self.streaming_values), states)
            attend_in_tiles(streaming, query, both, view, options, output)
            slots, self.streaming_columns, _ = view.dropping(self.budget, self._most_tokens)
            self.streaming_keys, self.streaming_values = _at_slots(both, slots)
        self._seen, self.is_initialized, self.device = self._seen + key.shape[2], True, key.device
        return output

    def _pack(self, exact: Sequence[Tensor], eviction: Eviction) -> None:
        self.kept_keys, self.kept_values = _at_slots(exact, eviction.slots)
        self.kept_columns = eviction.columns
        if eviction.blocks:
            texts, places, slots = eviction.blocks
            keys, values = (x[texts[:, None], :, slots].transpose(1, 2) for x in exact)
            new, grown = Packed.of(keys, values, self._bits), []
            count = (self.kept_columns.shape[1] - self.kept_keys.shape[2]) // BLOCK
            for old, rows in ((self.packed_keys, new.keys), (self.packed_values, new.values)):
                grown.append(rows.new_zeros(*exact[0].shape[:2], count, *rows.shape[2:]))
                if old is not None:
                    grown[-1][:, :, : old.shape[2]] = old
                grown[-1][texts, :, places] = rows
            self.packed_keys, self.packed_values = grown

    def get_seq_length(self) -> int:
        """All tokens seen, dropped ones too, since the model derives positions from it."""
        return self._seen

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self._held + query_length, self._seen - self._held

    def reset(self) -> None:
        vars(self).update(dict.fromkeys(SplitLayer.__annotations__), _seen=0, is_initialized=False)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_select_indices(self, indices: Tensor) -> None:
        self._change(lambda part: part[torch.as_tensor(indices).to(part.device)])

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._change(lambda part: part.repeat_interleave(repeats, dim=0))

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove:
            self.activate_past_recording()

    def activate_past_recording(self, **_options: Any) -> NoReturn:
        raise InputError(
            "A compressed cache cannot go back, since it has dropped the keys that it would need."
        )

    @property
    def _held(self) -> int:
        """The number of tokens that a head holds if it keeps its context."""
        return min(self._seen, self._most_tokens or self._seen)

    def _change(self, change: Callable[[Tensor], Tensor]) -> None:
        for name in SplitLayer.__annotations__:
            if (part := getattr(self, name)) is not None:
                setattr(self, name, change(part))


def attend_in_tiles(
    group: HeadGroup,
    query: Tensor,
    states: Sequence[Tensor],
    view: KeyView,
    options: Mapping[str, Any],
    output: Tensor,
) -> None:
    fused = options.get("softcap") is None and options.get("s_aux") is None
    for texts, rows, keys, mask in view.tiles(fused):
        key, value = (x[texts, :, keys] for x in states)
        part = group.attend(query[texts, :, rows], key, value, mask, options)
        group.place(part, output[texts, rows])


def _reads_bytes(query: Tensor, value: Tensor, bits: int) -> bool:
    """Whether to attend on the packed bytes. The CUDA kernels for that are not optimised."""
    suits = query.is_cpu and query.shape[2] <= _PACKED_ROWS and not query.requires_grad
    return suits and sums_packed_rows(bits, query.shape[-1], value.shape[-1])


def _at_slots(states: Sequence[Tensor], slots: Tensor | None) -> list[Tensor]:
    """Each sequence's own slots. Copying whole rows is many times faster than ``gather``."""
    if slots is None:
        return [*map(_owned, states)]
    batch, heads, held, _ = states[0].shape
    starts = torch.arange(0, batch * heads * held, held, device=slots.device).view(batch, heads, 1)
    rows = (starts + slots[:, None]).flatten()
    return [x.flatten(0, 2).index_select(0, rows).unflatten(0, (batch, heads, -1)) for x in states]


def _appended(
    group: HeadGroup, held: tuple[Tensor | None, ...], new: tuple[Tensor, ...]
) -> tuple[Tensor, ...]:
    pairs = zip(held, map(group.cached, new), strict=True)
    return tuple(own if old is None else torch.cat([old, own], dim=2) for old, own in pairs)


def _owned(states: Tensor) -> Tensor:
    """Copy a slice, which would otherwise keep all of its storage alive."""
    return states if states.untyped_storage().nbytes() == states.nbytes else states.clone()
