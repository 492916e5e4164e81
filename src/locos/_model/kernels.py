"""Which kernels a forward call runs: attention in tiles, and a faster linear layer for CPUs.

Many sequences share one call, and a ``Layout`` says where each lies. One mask over all rows and
keys would rule out flash attention, and waste work on the keys that it hides. So attention runs in
tiles: a few query rows, over just the keys that they need. A *row* is a query token, and a *column*
is an index along the token axis of the KV cache.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.attention.bias import causal_lower_right

from locos._model.modules import is_plain_linear, replaced
from locos._model.packing import Packed

Columns = NDArray[np.int64]

# A tile's overheads, in units of one query-key product: a kernel launch, and fetching one key.
_CPU_LAUNCH_COST, _GPU_LAUNCH_COST, _KEY_COST = 6000, 1 << 22, 16
# Up to this many rows, a KV head's query heads are stacked as rows, to read its keys only once.
FEW_ROWS = 128
# Below this many weights, oneDNN takes longer to choose a kernel than to multiply.
_LARGE = 1 << 16


class Segment(NamedTuple):
    """The rows of a call that continue one sequence, and that sequence's columns, theirs last."""

    rows: range
    columns: Columns


@dataclass(frozen=True)
class Layout:
    """One sequence in the model's own cache. ``positions`` covers cached tokens, then new ones."""

    positions: Tensor

    def batch(self, _tokens: int) -> int:
        """The size of the model's batch axis, along which a call's new tokens are divided."""
        return 1

    def rows(self, tokens: int) -> list[range]:
        """Which of a call's new tokens belong to each sequence."""
        return [range(tokens)]


@dataclass(frozen=True)
class TreeLayout(Layout):
    """Many sequences along the token axis of one cache, with each shared prefix stored once."""

    segments: Sequence[Segment]
    # The columns that the sliding layers have kept.
    sliding_columns: Columns
    # Recurrent layers need each segment in a row of the batch. Attention still sees one axis.
    is_stacked: bool = False

    def batch(self, _tokens: int) -> int:
        return len(self.segments) if self.is_stacked else 1

    def rows(self, _tokens: int) -> list[range]:
        return [segment.rows for segment in self.segments]


@dataclass(frozen=True)
class BatchedLayout(Layout):
    """A decode step of a batch. ``positions`` is [batch, 1]: each sequence's one new token.

    The cache is a ring buffer: with K columns, position p is in column p % K.
    """

    def batch(self, tokens: int) -> int:
        return tokens

    def rows(self, tokens: int) -> list[range]:
        return [range(row, row + 1) for row in range(tokens)]

    @cached_property
    def query_positions(self) -> Callable[[torch.device], Tensor]:
        return cache(self.positions[:, None, None].to)


@dataclass(frozen=True)
class Tile:
    """Some rows of a call and the keys that they attend to, for one kernel launch."""

    rows: slice
    keys: slice | Tensor
    # Additive [batch, 1 or H, rows, keys]. None: the rows are the last keys, and causal.
    mask: Tensor | None
    # Positions within their own sequences: [..., rows, 1] and [..., 1, keys].
    query_positions: Tensor
    key_positions: Tensor
    # What becomes of it, by the edits that hide or round its keys. Layers share their tiles.
    narrowed: dict[Any, Any] = field(default_factory=dict, init=False)

    def of(self, states: Tensor) -> Tensor:
        """The tile's columns of a layer's keys or values."""
        keys = self.keys
        return states[:, :, keys] if isinstance(keys, slice) else states.index_select(2, keys)

    @cached_property
    def grouped(self) -> Callable[[int], Tensor | None]:
        return cache(partial(grouped, self.mask))

    def without(self, hidden: Tensor, query: Tensor) -> "Tile | None":
        """The tile with more keys masked; None if its rows did not see them anyway."""
        mask = explicit_mask(self.mask, query, self.key_positions.view(1, 1, -1))
        lowest, keys = torch.finfo(mask.dtype).min, self.keys
        if not ((mask > lowest) & hidden).any():
            return None
        mask = mask.masked_fill(hidden, lowest)
        (needed,) = (mask > lowest).flatten(0, -2).any(0).nonzero(as_tuple=True)
        # Copying the keys that are left pays only if they are few.
        if not 0 < 2 * len(needed) <= mask.shape[-1]:
            return replace(self, mask=mask)
        keys = needed + (keys.start or 0) if isinstance(keys, slice) else keys[needed]
        positions = self.key_positions[..., needed]
        return replace(self, keys=keys, mask=mask[..., needed], key_positions=positions)


def unstacked(states: Tensor) -> Tensor:
    """[batch, heads, tokens, width] as a batch of one, with the sequences end to end."""
    return states.transpose(0, 1).flatten(1, 2)[None]


def dense_tile(query: Tensor, key: Tensor, mask: Tensor | None, end: int, rows: slice) -> Tile:
    """A tile over all keys, for a call on one sequence of ``end`` tokens without a LazyMask."""
    positions = torch.arange(end - key.shape[2], end, device=key.device)
    query_positions = positions[-query.shape[2] :][rows, None]
    return Tile(
        rows, slice(None), None if mask is None else mask[:, :, rows], query_positions, positions
    )


class LazyMask:
    """Stands in for an attention mask, and applies the model's mask function tile by tile.

    Its tiles are planned once for all the layers that share it and a device.
    """

    def __init__(self, layout: Layout, request: dict[str, Any]) -> None:
        self._layout: Any = layout
        self._mask_function, self._dtype = request["mask_function"], request["dtype"]
        self._window: int = request.get("local_size") or 1 << 40
        # Whether the mask function is plain causality within its window.
        self._is_causal: bool = request.get("allow_is_causal_skip", True)
        self._planned: dict[tuple[Any, ...], Any] = {}

    def tiles(self, key: Tensor) -> list[Tile]:
        place = key.shape[2], key.device
        if place not in self._planned:
            plan = self._plan if isinstance(self._layout, TreeLayout) else self._batched
            self._planned[place] = list(plan(*place))
        return self._planned[place]

    def sequence_tile(self, key: Tensor, rows: slice) -> Tile:
        """The tile of one segment, over exactly the keys of its own sequence."""
        segments = self._layout.segments
        wanted = range(segments[-1].rows.stop)[rows]
        place = key.shape[2], key.device, wanted
        if place not in self._planned:
            (segment,) = (segment for segment in segments if segment.rows == wanted)
            self._planned[place] = self._tile([segment], key.shape[2], key.device, exact=True)
        return self._planned[place]

    def _batched(self, key_count: int, device: torch.device) -> Iterator[Tile]:
        query_positions = self._layout.query_positions(device)
        columns = torch.arange(key_count, device=device)
        # The position that each column of the ring buffer holds; negative if it is still empty.
        positions = query_positions - (query_positions - columns) % key_count
        mask = self._mask(query_positions, positions, positions >= 0)
        yield Tile(slice(None), slice(None), mask, query_positions, positions)

    def _plan(self, key_count: int, device: torch.device) -> Iterator[Tile]:
        """Long segments get a tile each. Short neighbours share one where that is cheaper."""
        launch_cost = _CPU_LAUNCH_COST if device.type == "cpu" else _GPU_LAUNCH_COST
        for is_long, same in groupby(self._layout.segments, lambda s: len(s.rows) > FEW_ROWS):
            segments = list(same)
            if is_long or len(segments) == 1:
                parts = [[segment] for segment in segments]
            else:
                visible = self._visible_keys(segments, key_count)
                parts = list(_cheapest_split(segments, visible, launch_cost))
            yield from (self._tile(part, key_count, device, exact=is_long) for part in parts)

    def _visible_keys(self, segments: Sequence[Segment], key_count: int) -> NDArray[np.bool_]:
        """[segments, keys]: whether a key is in the segment's sequence and within its window."""
        visible = np.zeros((len(segments), key_count), dtype=bool)
        is_sliding = key_count < len(self._layout.positions)
        for own, segment in zip(visible, segments, strict=True):
            columns = segment.columns[1 - len(segment.rows) - self._window :]
            keys = self._layout.sliding_columns.searchsorted(columns) if is_sliding else columns
            own[keys] = True
        return visible

    def _tile(
        self, segments: Sequence[Segment], key_count: int, device: torch.device, *, exact: bool
    ) -> Tile:
        """One tile for these segments. Unless ``exact``, it may span keys that none of them see."""
        visible = self._visible_keys(segments, key_count)
        all_positions = self._layout.positions.numpy()
        rows = slice(segments[0].rows.start, segments[-1].rows.stop)
        seen = np.flatnonzero(visible.any(0))
        first, end, size = int(seen[0]), int(seen[-1]) + 1, rows.stop - rows.start
        # Masking a few keys in a slice costs less than gathering the others.
        is_dense = not exact and size * (end - first) <= (size + _KEY_COST) * len(seen)
        # Whether all of the tile's keys belong to its one sequence.
        is_alone = len(segments) == 1 and (not is_dense or end - first == len(seen))
        seen = np.arange(first, end) if is_dense else seen
        is_sliding = key_count < len(all_positions)
        parts = (
            seen,
            all_positions[self._layout.sliding_columns[seen] if is_sliding else seen],
            all_positions[-self._layout.segments[-1].rows.stop :][rows],
            np.arange(len(segments)).repeat([len(segment.rows) for segment in segments]),
        )
        # One transfer, since each makes the host wait.
        sent = torch.from_numpy(np.concatenate(parts)).to(device)
        indices, positions, query_positions, segment_of_row = sent.split([*map(len, parts)])
        keys = slice(first, end) if end - first == len(seen) else indices
        positions, query_positions = positions.view(1, 1, 1, -1), query_positions.view(1, 1, -1, 1)
        if is_alone and self._is_causal and len(segments[0].columns) <= self._window:
            return Tile(rows, keys, None, query_positions, positions)
        related = is_alone or torch.from_numpy(visible[:, seen]).to(device)[segment_of_row]
        mask = self._mask(query_positions, positions, related)
        return Tile(rows, keys, mask, query_positions, positions)

    def _mask(self, query_positions: Tensor, positions: Tensor, related: Tensor | bool) -> Tensor:
        zero = query_positions.new_zeros(1, 1, 1, 1)  # The batch index and the head index.
        visible = self._mask_function(zero, zero, query_positions, positions)
        return additive(visible & related, self._dtype)


def _cheapest_split(
    segments: list[Segment], visible: NDArray[np.bool_], launch_cost: int
) -> Iterator[list[Segment]]:
    """Halve the segments for as long as two tiles cost less than one."""

    def cost(part: slice) -> int:
        rows = sum(len(segment.rows) for segment in segments[part])
        return launch_cost + (rows + _KEY_COST) * int(np.count_nonzero(visible[part].any(0)))

    halves = slice(len(segments) // 2), slice(len(segments) // 2, None)
    if len(segments) > 1 and sum(map(cost, halves)) < cost(slice(None)):
        for half in halves:
            yield from _cheapest_split(segments[half], visible[half], launch_cost)
    else:
        yield segments


def fused_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float | None
) -> Tensor:
    """sdpa with GQA: [batch, H, rows, Dv]. ``mask`` comes from ``grouped``; None means causal."""
    (batch, heads, rows, width), keys = query.shape, key.shape[2]
    is_causal = mask is None and rows > 1
    if is_causal and rows < keys:
        if _can_merge(query, key, value):
            return _merged_attention(query, key, value, scale)
        if query.is_cuda and not torch.is_grad_enabled():
            # Flash attention accepts this mask, but it cannot be built in our backward passes.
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
    """The mask as ``fused_attention`` needs it, with ``group`` query heads to a KV head."""
    if mask is None:
        return None
    batch, masks, rows, keys = mask.shape
    by_group = mask.reshape(batch, -1, min(masks, group), rows, keys)
    if rows > FEW_ROWS:  # Only a batch of one has so many rows.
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
    """Causal attention after cached tokens, for which a CPU has no flash kernel.

    Attend to the cached keys and to the new ones separately, and merge by their log-sum-exp.
    """
    flash = partial(torch.ops.aten._scaled_dot_product_flash_attention_for_cpu, scale=scale)
    rows, stacked = query.shape[2], query.reshape(*key.shape[:2], -1, query.shape[-1])
    past, past_lse = flash(stacked, key[:, :, :-rows], value[:, :, :-rows])
    latest = _by_group(query, key[:, :, -rows:], value[:, :, -rows:])
    own, new_lse = (x.transpose(0, 1) for x in flash(*latest, 0.0, True))
    share = (new_lse - past_lse.reshape_as(new_lse)).sigmoid()[..., None]
    return past.reshape_as(own).lerp(own, share.to(own.dtype)).reshape_as(query)


class HeadGroup:
    """Some query heads of a layer, with the KV heads that serve them."""

    def __init__(self, heads: int, kv_heads: int, chosen: Sequence[int]) -> None:
        size = heads // kv_heads
        serving = [head // size for head in chosen]
        # Where only some query heads of a KV head are chosen, each gets its own copy of it.
        if len(chosen) == size * len(set(serving)):
            serving = serving[::size]
        self._has_all_heads = len(chosen) == heads
        self._kv, self._queries = (cache(torch.tensor(own).to) for own in (serving, chosen))

    def cached(self, states: Tensor) -> Tensor:
        """The group's KV heads of a layer's keys or values."""
        return states if self._has_all_heads else states.index_select(1, self._kv(states.device))

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor | None,
        options: Mapping[str, Any],
        packed: Packed | None = None,
    ) -> Tensor:
        """[batch, the group's heads, rows, Dv]. ``key`` and ``value`` come from ``cached``.

        ``packed`` holds earlier tokens, which are read as bytes. The mask covers them too.
        """
        sinks = options.get("s_aux")
        if not self._has_all_heads:
            own = self._queries(query.device)
            query, sinks = query.index_select(1, own), sinks if sinks is None else sinks[own]
            mask = mask if mask is None or mask.shape[1] == 1 else mask.index_select(1, own)
        scale, softcap, size = options.get("scaling"), options.get("softcap"), query.shape[1]
        if softcap is None and sinks is None and packed is None:
            return fused_attention(query, key, value, grouped(mask, size // key.shape[1]), scale)
        stacked = query.reshape(*key.shape[:2], -1, query.shape[-1])
        products = (stacked @ key.mT).float()
        products = torch.cat([packed.products(stacked), products], -1) if packed else products
        products = products.view(*query.shape[:3], -1)
        mask, options = explicit_mask(mask, query, key), {**options, "s_aux": sinks}
        weights = attention_weights(products, query.shape[-1], mask, options)
        weights = weights.reshape(*stacked.shape[:3], -1)
        output = weights[..., -key.shape[2] :].to(value.dtype) @ value
        output = output + packed.weighted(weights[..., : packed.tokens]) if packed else output
        return output.view(*query.shape[:3], -1)

    def place(self, part: Tensor, output: Tensor) -> None:
        """Write the result of ``attend`` into the layer's [batch, rows, heads, Dv]."""
        # Under autocast, attention gives another dtype than its queries have.
        output.index_copy_(2, self._queries(output.device), part.transpose(1, 2).to(output.dtype))


def explicit_mask(mask: Tensor | None, query: Tensor, key: Tensor) -> Tensor:
    """The additive mask, with plain causality written out."""
    rows, keys = query.shape[2], key.shape[2]
    if mask is None:
        mask = torch.ones(1, 1, rows, keys, dtype=torch.bool, device=query.device).tril(keys - rows)
    return additive(mask, query.dtype) if mask.dtype == torch.bool else mask


def attention_weights(
    products: Tensor, width: int, mask: Tensor, options: Mapping[str, Any]
) -> Tensor:
    """Softmax weights [..., heads, rows, keys], from the products of queries and keys."""
    scaling, softcap, sinks = (options.get(name) for name in ("scaling", "softcap", "s_aux"))
    scores = products * (scaling or width**-0.5)
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    scores += mask
    if sinks is not None:
        sink_scores = sinks.to(scores).view(-1, 1, 1).expand_as(scores[..., :1])
        scores = torch.cat([scores, sink_scores], dim=-1)
    return scores.softmax(-1)[..., : products.shape[-1]]


def has_wide_kernel() -> bool:
    """Whether oneDNN can use AVX-512. torch's default for fp32, MKL, does not on AMD CPUs."""
    return (
        torch.backends.cpu.get_cpu_capability() == "AVX512"
        and bool(torch.backends.mkldnn.enabled)
        and hasattr(torch.ops.mkldnn, "_linear_pointwise")
    )


@contextmanager
def wide_products(model: nn.Module) -> Iterator[None]:
    """Run the model's large fp32 linear layers on oneDNN's AVX-512 kernel, for the block."""
    with ExitStack() as undo:
        for module in filter(_suits_onednn, model.modules()) if has_wide_kernel() else ():
            undo.enter_context(replaced(module, "forward", partial(_onednn_forward, module)))
        yield


def _suits_onednn(module: nn.Module) -> bool:
    # accelerate puts a forward of its own on the instance.
    if not (isinstance(module, nn.Linear) and is_plain_linear(module)) or "forward" in vars(module):
        return False
    weight = module.weight
    return weight.is_cpu and weight.dtype == torch.float32 and weight.numel() >= _LARGE


def _onednn_forward(module: Any, inputs: Tensor) -> Tensor:
    if torch.is_autocast_enabled("cpu") or not inputs.numel():
        return nn.functional.linear(inputs, module.weight, module.bias)
    product = _OnednnLinear.apply if torch.is_grad_enabled() else _onednn_linear
    return product(inputs, module.weight, module.bias)


def _onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")


class _OnednnLinear(torch.autograd.Function):
    """Differentiable in its input alone, since nothing here trains a weight."""

    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.weight = weight
        # The kernel gives a view, which a model could then not edit in place.
        return _onednn_linear(inputs, weight, bias).detach()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return _onednn_linear(gradients[0], context.weight.T, None), None, None
