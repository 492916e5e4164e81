"""Computing attention in tiles: some query rows, over just the keys that they need.

A mask of every row and key would keep flash attention out, and a kernel computes what it hides.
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

from locos._model.modules import is_plain_linear

Columns = NDArray[np.int64]

# What a tile costs, in products of a row and a key: for its call, and for fetching each key.
_A_CALL_ON_CPU, _A_CALL, _A_KEY = 6000, 1 << 22, 16
# Up to here, the query heads of a KV head are stacked as rows, to read its keys only once.
FEW_ROWS = 128


class TextRows(NamedTuple):
    """Consecutive rows of a call that continue one text, and its columns up to the last of them."""

    rows: range
    columns: Columns


@dataclass(frozen=True)
class Layout:
    """One text in the model's own cache: the positions of the cached tokens, then of the new."""

    positions: Tensor

    def rows(self, tokens: int) -> list[range]:
        """Which of a call's new tokens belong to each sequence."""
        return [range(tokens)]


@dataclass(frozen=True)
class TreeLayout(Layout):
    """Many texts in one row of a cache."""

    runs: Sequence[TextRows]
    # The columns that the sliding layers have kept.
    held: Columns

    def rows(self, _tokens: int) -> list[range]:
        return [run.rows for run in self.runs]


@dataclass(frozen=True)
class BatchedLayout(Layout):
    """A text in each row of a batch, with the position of its one new token: [texts, 1].

    Of K keys, that of position p is in column p % K.
    """

    def rows(self, tokens: int) -> list[range]:
        return [range(row, row + 1) for row in range(tokens)]

    @cached_property
    def query_positions(self) -> Callable[[torch.device], Tensor]:
        return cache(self.positions[:, None, None].to)


@dataclass(frozen=True)
class Tile:
    rows: slice
    keys: slice | Tensor
    # Additive [batch, 1 or H, rows, keys]. None: the rows are the last keys, and causal.
    mask: Tensor | None
    # Where the rows [..., rows, 1] and the keys [..., 1, keys] stand in their texts.
    query_positions: Tensor
    key_positions: Tensor
    # The results of ``without``, by the edits that hide the keys. Layers share their tiles.
    narrowed: dict[Any, "Tile | None"] = field(default_factory=dict, init=False)

    def of(self, states: Tensor) -> Tensor:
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


def whole(query: Tensor, key: Tensor, mask: Tensor | None, end: int, rows: slice) -> Tile:
    """Some last rows of one text, which has ``end`` tokens, under a mask that is written out."""
    positions = torch.arange(end - key.shape[2], end, device=key.device)
    query_positions = positions[-query.shape[2] :][rows, None]
    return Tile(
        rows, slice(None), None if mask is None else mask[:, :, rows], query_positions, positions
    )


class LazyMask:
    """Stands in for a mask: the model's own rule (causal, sliding, chunked), yet to be applied.

    Its tiles are planned once for all the layers that share it and a device.
    """

    def __init__(self, layout: Layout, request: dict[str, Any]) -> None:
        self._layout: Any = layout
        self._rule, self._dtype = request["mask_function"], request["dtype"]
        self._window: int = request.get("local_size") or 1 << 40
        # Within its window, the rule is then causality and no more.
        self._is_plain: bool = request.get("allow_is_causal_skip", True)
        self._planned: dict[tuple[Any, ...], Any] = {}

    def tiles(self, key: Tensor) -> list[Tile]:
        place = key.shape[2], key.device
        if place not in self._planned:
            plan = self._plan if isinstance(self._layout, TreeLayout) else self._batched
            self._planned[place] = list(plan(*place))
        return self._planned[place]

    def text(self, key: Tensor, rows: slice) -> Tile:
        """The tile of one run, over the last keys of its text and no others."""
        runs = self._layout.runs
        wanted = range(runs[-1].rows.stop)[rows]
        place = key.shape[2], key.device, wanted
        if place not in self._planned:
            (run,) = (run for run in runs if run.rows == wanted)
            self._planned[place] = self._tile([run], key.shape[2], key.device, exact=True)
        return self._planned[place]

    def _batched(self, count: int, device: torch.device) -> Iterator[Tile]:
        query_positions = self._layout.query_positions(device)
        positions = query_positions - (query_positions - torch.arange(count, device=device)) % count
        mask = self._mask(query_positions, positions, positions >= 0)
        yield Tile(slice(None), slice(None), mask, query_positions, positions)

    def _plan(self, count: int, device: torch.device) -> Iterator[Tile]:
        a_call = _A_CALL_ON_CPU if device.type == "cpu" else _A_CALL
        for is_long, same in groupby(self._layout.runs, lambda run: len(run.rows) > FEW_ROWS):
            runs = list(same)
            if is_long or len(runs) == 1:
                yield from (self._tile([run], count, device, exact=is_long) for run in runs)
            else:
                parts = _cheapest(runs, self._members(runs, count), a_call)
                yield from (self._tile(part, count, device, exact=False) for part in parts)

    def _members(self, runs: Sequence[TextRows], count: int) -> NDArray[np.bool_]:
        """[runs, keys]: whether a key is of the run's text, and within its window."""
        members = np.zeros((len(runs), count), dtype=bool)
        is_sliding = count < len(self._layout.positions)
        for own, run in zip(members, runs, strict=True):
            columns = run.columns[1 - len(run.rows) - self._window :]
            own[self._layout.held.searchsorted(columns) if is_sliding else columns] = True
        return members

    def _tile(
        self, runs: Sequence[TextRows], count: int, device: torch.device, *, exact: bool
    ) -> Tile:
        members, everywhere = self._members(runs, count), self._layout.positions.numpy()
        rows = slice(runs[0].rows.start, runs[-1].rows.stop)
        seen = np.flatnonzero(members.any(0))
        first, end, size = int(seen[0]), int(seen[-1]) + 1, rows.stop - rows.start
        # A few hidden keys cost less than a copy of the others.
        is_dense = not exact and size * (end - first) <= (size + _A_KEY) * len(seen)
        is_alone = len(runs) == 1 and (not is_dense or end - first == len(seen))
        seen = np.arange(first, end) if is_dense else seen
        parts = (
            seen,
            everywhere[self._layout.held[seen] if count < len(everywhere) else seen],
            everywhere[-self._layout.runs[-1].rows.stop :][rows],
            np.arange(len(runs)).repeat([len(run.rows) for run in runs]),
        )
        # One transfer, since each makes the host wait.
        sent = torch.from_numpy(np.concatenate(parts)).to(device).split([*map(len, parts)])
        keys = slice(first, end) if end - first == len(seen) else sent[0]
        positions, query_positions = sent[1].view(1, 1, 1, -1), sent[2].view(1, 1, -1, 1)
        if is_alone and self._is_plain and len(runs[0].columns) <= self._window:
            return Tile(rows, keys, None, query_positions, positions)
        related = is_alone or torch.from_numpy(members[:, seen]).to(device)[sent[3]]
        return Tile(
            rows, keys, self._mask(query_positions, positions, related), query_positions, positions
        )

    def _mask(self, query_positions: Tensor, positions: Tensor, related: Tensor | bool) -> Tensor:
        first = query_positions.new_zeros(1, 1, 1, 1)
        return additive(self._rule(first, first, query_positions, positions) & related, self._dtype)


def _cheapest(
    runs: list[TextRows], members: NDArray[np.bool_], a_call: int
) -> Iterator[list[TextRows]]:
    """Halve the runs for as long as two tiles cost less than one."""

    def cost(part: slice) -> int:
        rows = sum(len(run.rows) for run in runs[part])
        return a_call + (rows + _A_KEY) * int(np.count_nonzero(members[part].any(0)))

    halves = slice(len(runs) // 2), slice(len(runs) // 2, None)
    if len(runs) > 1 and sum(map(cost, halves)) < cost(slice(None)):
        for half in halves:
            yield from _cheapest(runs[half], members[half], a_call)
    else:
        yield runs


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


class HeadGroup:
    """Some query heads of a layer, with the KV heads that serve them."""

    def __init__(self, heads: int, kv_heads: int, chosen: Sequence[int]) -> None:
        size = heads // kv_heads
        serving = [head // size for head in chosen]
        # Where only some query heads of a KV head are chosen, each gets its own copy of it.
        if len(chosen) == size * len(set(serving)):
            serving = serving[::size]
        self._is_whole = len(chosen) == heads
        self._kv, self._queries = (cache(torch.tensor(own).to) for own in (serving, chosen))

    def cached(self, states: Tensor) -> Tensor:
        """Its part of keys or values."""
        return states if self._is_whole else states.index_select(1, self._kv(states.device))

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor | None,
        options: Mapping[str, Any],
    ) -> Tensor:
        """[batch, its query heads, rows, Dv], from the layer's queries and its own keys."""
        sinks = options.get("s_aux")
        if not self._is_whole:
            own = self._queries(query.device)
            query, sinks = query.index_select(1, own), sinks if sinks is None else sinks[own]
            mask = mask if mask is None or mask.shape[1] == 1 else mask.index_select(1, own)
        scale, softcap, size = options.get("scaling"), options.get("softcap"), query.shape[1]
        if softcap is None and sinks is None:
            return fused_attention(query, key, value, grouped(mask, size // key.shape[1]), scale)
        products = query.reshape(*key.shape[:2], -1, query.shape[-1]) @ key.mT
        products, mask = (
            products.view(*query.shape[:3], -1).float(),
            explicit_mask(mask, query, key),
        )
        own_options = {**options, "s_aux": sinks}
        weights = attention_weights(products, query.shape[-1], mask, own_options).to(value.dtype)
        output = weights.reshape(*key.shape[:2], -1, key.shape[2]) @ value
        return output.view(*query.shape[:3], -1)

    def place(self, part: Tensor, output: Tensor) -> None:
        """Write what it attended into the layer's [batch, rows, heads, Dv]."""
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
    """From the products of queries and keys of this ``width``: [..., heads, rows, keys]."""
    scaling, softcap, sinks = (options.get(name) for name in ("scaling", "softcap", "s_aux"))
    scores = products * (scaling or width**-0.5)
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    scores += mask
    if sinks is not None:
        sink_scores = sinks.to(scores).view(-1, 1, 1).expand_as(scores[..., :1])
        scores = torch.cat([scores, sink_scores], dim=-1)
    return scores.softmax(-1)[..., : products.shape[-1]]


# Below this many weights, choosing a kernel takes longer than the product.
_LARGE = 1 << 16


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
    if not (isinstance(module, nn.Linear) and is_plain_linear(module)) or "forward" in vars(module):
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
