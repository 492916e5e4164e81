"""The one way to change attention.

An edit is a record that names query heads and what happens to them. It belongs to a sequence:
``Prefix.edited`` gives a cached text whose later tokens run under it. Sequences with different
edits share a forward call, in which ``BatchEdits`` knows the rows of each.

Edits compose, in the order in which they were added. Observers see the effect of all but
``Quantise``. Only ``locos.compressed`` goes without edits: it really drops keys (_cache/cache.py).
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, lru_cache, partial
from itertools import accumulate, pairwise, starmap
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from locos._errors import UnsupportedModelError
from locos._heads import BLOCK, EXACT, Budget, Cached, Head, Shape
from locos._model.kernels import Tile, explicit_mask
from locos._model.modules import HookPoint, Layer
from locos._model.packing import rounded
from locos._names import Ablation

# By layer index, the calibration mean at a hook point: [heads, width].
Means = Mapping[int, Tensor]
# The positions of a prompt's evidence.
Evidence = tuple[int, ...]
# Some tokens of a forward call: a slice of every sequence in the batch, or a mask [batch, tokens].
TokenSelection = slice | Tensor


@dataclass(frozen=True, eq=False)
class Edit:
    """A head gives (1 - strength) * its own result + strength * the edited one."""

    heads: Sequence[Head]
    # A number, or a tensor with no dimensions or an entry for each head. Gradients reach a tensor.
    strength: float | Tensor = field(default=1.0, kw_only=True)

    @property
    def is_full(self) -> bool:
        return not isinstance(self.strength, Tensor) and self.strength == 1

    @cached_property
    def by_layer(self) -> dict[int, dict[int, int]]:
        """For each layer that it changes, its heads there, each with its index in ``heads``."""
        return _indexed(tuple(self.heads))[0]

    @cached_property
    def places(self) -> tuple[Tensor, ...]:
        """The heads' layers, and their numbers there."""
        return tuple(map(torch.from_numpy, _indexed(tuple(self.heads))[1]))


# Each sequence may have an edit of its own that names all of a model's thousands of heads.
@lru_cache(maxsize=4)
def _indexed(heads: tuple[Head, ...]) -> tuple[dict[int, dict[int, int]], np.ndarray]:
    by_layer = defaultdict[int, dict[int, int]](dict)
    for index, (layer, head) in enumerate(heads):
        by_layer[layer][head] = index
    return dict(by_layer), np.array(heads).T


# The edits of one sequence, each with the first position that it changes.
Edits = tuple[tuple[Edit, int], ...]


@dataclass(frozen=True, eq=False)
class Replace(Edit):
    """Overwrite the heads' queries (before RoPE) or outputs, with their means or else with 0."""

    # "query", "raw_query" or "output", as ``Layer`` names them.
    hook_point: str = "output"
    means: Means | None = None
    # If given, the heads are multiplied and not overwritten: all alike, or each by its own entry.
    factor: float | Tensor | list[Tensor] | None = None
    _on_device: dict[Any, Any] = field(default_factory=dict, init=False)

    @classmethod
    def of(cls, ablation: Ablation, means: Means | None) -> Replace:
        assert means is not None or not (ablation.heads and ablation.needs_means)
        return cls(ablation.heads, ablation.hook_point, means if ablation.needs_means else None)

    @property
    def factors(self) -> float | Tensor | None:
        """A list is stacked at each use, since training changes its entries."""
        return torch.stack(self.factor) if isinstance(self.factor, list) else self.factor

    @property
    def key(self) -> str:
        """A string that identifies what the edit does, for memo keys."""
        means = [self.means[layer][head] for layer, head in self.heads] if self.means else []
        parts = self.heads, self.hook_point, self.factors, self.strength, *means
        return repr([part.tolist() if isinstance(part, Tensor) else part for part in parts])

    def hook_points(self, layers: Collection[Layer]) -> list[tuple[Layer, HookPoint]]:
        return [
            (layer, hook_point_of(layer, self)) for layer in layers if layer.index in self.by_layer
        ]

    def apply(self, layer: int, tokens: TokenSelection, by_head: Tensor) -> None:
        """Edit a layer's [batch, tokens, heads, width] in place."""
        heads, indices, new = self._tensors(layer, by_head)
        where = slice(None), tokens if isinstance(tokens, slice) else slice(None), heads
        if (factor := self.factors) is not None:
            if isinstance(factor, Tensor):
                factor = factor.to(by_head.device).expand(len(self.heads))[indices, None]
            new = by_head[where] * factor
        if not self.is_full:
            old, strength = by_head[where], torch.as_tensor(self.strength).to(by_head.device)
            new = old + strength.expand(len(self.heads))[indices, None] * (new - old)
        if isinstance(tokens, Tensor):
            # Some models run their upper layers on the last tokens only.
            mask = tokens[:, -by_head.shape[1] :, None, None].to(by_head.device)
            new = new.where(mask, by_head[where])
        by_head[where] = new.to(by_head.dtype)

    def _tensors(self, layer: int, like: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The layer's heads, their indices and their new values, sent to the device only once."""
        if (layer, like.device) not in self._on_device:
            with torch.inference_mode(False):  # A later call may need them for its gradient.
                heads, indices = torch.tensor([*self.by_layer[layer].items()]).to(like.device).T
                new = self.means[layer].to(like.device)[heads] if self.means else like.new_zeros(())
            self._on_device[layer, like.device] = heads, indices, new
        return self._on_device[layer, like.device]


@dataclass(frozen=True, eq=False)
class Hide(Edit):
    """The heads cannot see these positions. Their attention on the others is renormalised."""

    positions: Sequence[int]

    def hides(self, _queries: Tensor, keys: Tensor) -> Tensor:
        return torch.isin(keys, torch.tensor(self.positions, dtype=keys.dtype).to(keys.device))


def edit_of(ablation: Ablation, shape: Shape, means: Means | None) -> Callable[[Evidence], Edit]:
    """The ablation as an edit, for a prompt with this evidence."""
    if not (ablation.blinds and ablation.heads):
        edit = Replace.of(ablation, means)
        return lambda _evidence: edit
    # With strengths, attention runs twice a layer. As masks, it would run for every group of heads
    # that the sequences of a batch treat alike.
    blinded = set(ablation.heads)
    strength = torch.tensor([float(head in blinded) for head in shape.heads])
    return cache(partial(Hide, shape.heads, strength=strength))


@dataclass(frozen=True, eq=False)
class Window(Edit):
    """A token sees only its own chunk, the ``recent`` tokens before that and the first ``sink``."""

    sink: int
    recent: int
    chunk: int = 1

    def hides(self, queries: Tensor, keys: Tensor) -> Tensor:
        return (keys >= self.sink) & (keys < queries - queries % self.chunk - self.recent)


@dataclass(frozen=True, eq=False)
class Quantise(Edit):
    """The heads see in ``bits`` every whole block of tokens that ``window`` would hide."""

    window: Window
    bits: int


def cache_edits(
    shape: Shape, layers: Mapping[int, Cached], budget: Budget, chunk: int = 1
) -> tuple[Edit, ...]:
    """What a compressed cache does to tokens that are read in calls of ``chunk``."""
    streaming = [h for h in shape.heads if (h.layer, shape.kv_head(h)) in budget.streaming]
    kept = sorted({*shape.heads} - {*streaming})
    window = Window(streaming, budget.sink, budget.recent, chunk)
    packed = [head for head in kept if layers[head.layer].bits(budget) != EXACT]
    return window, Quantise(packed, window, budget.bits)


class CacheEdits(NamedTuple):
    """A compressed cache as edits: those of a context, and those from its question on."""

    context: Edits
    question: tuple[Edit, ...]

    @classmethod
    def of(cls, shape: Shape, layers: Mapping[int, Cached], budget: Budget) -> CacheEdits:
        chunked = cache_edits(shape, layers, budget, budget.chunk) if budget.chunk else ()
        return cls(tuple((edit, 0) for edit in chunked), cache_edits(shape, layers, budget))


@dataclass(frozen=True, eq=False)
class SwapQueries(Edit):
    """The heads attend with other queries (after RoPE). It holds for one forward call.

    Its strength blends the two outputs, whereas that of ``Replace`` would blend the queries.
    """

    # By layer index: [1, all heads, the edited tokens, width]. None stands for zeros.
    queries: Mapping[int, Tensor] | None = None


def hook_point_of(layer: Layer, ablation: Ablation | Replace) -> HookPoint:
    """Where the ablation acts in this layer. Refuses a query that cannot be isolated."""
    hook_point: HookPoint | None = getattr(layer, ablation.hook_point)
    if hook_point is None:
        raise UnsupportedModelError(
            f"One head's query cannot be singled out in layer {layer.index} of this model. "
            "Use the mode output-mean or output-zero."
        )
    return hook_point


@contextmanager
def replacing(
    layers: Collection[Layer], edits: Sequence[tuple[Replace, TokenSelection]]
) -> Iterator[None]:
    """Apply each edit to its tokens, in every forward call of the block."""
    by_hook_point = defaultdict[Any, list[Callable[[Tensor], None]]](list)
    for edit, tokens in edits:
        for layer, hook_point in edit.hook_points(layers):
            by_hook_point[hook_point].append(partial(edit.apply, layer.index, tokens))
    with ExitStack() as hooks:
        for hook_point, changes in by_hook_point.items():
            hooks.enter_context(hook_point.visiting(*changes))
        yield


class EditedRows:
    """An edit, and the tokens of a forward call that it changes: a mask [batch, tokens]."""

    def __init__(self, edit: Any, mask: Tensor) -> None:
        self.edit, self.mask = edit, mask
        self._mask_on = cache(mask.to)  # By device.

    def touches(self, tile: Tile) -> bool:
        return bool(self.mask.numpy().ravel()[tile.rows].any())

    def rows_of(self, tile: Tile) -> Tensor:
        """Which of the tile's rows it changes, in the shape of their positions."""
        queries = tile.query_positions
        return self._mask_on(queries.device).flatten()[tile.rows].view_as(queries)

    @property
    def tokens(self) -> TokenSelection:
        """The mask, or a slice if that says the same: a slice need not be sent to the device."""
        columns = np.flatnonzero(self.mask.numpy().any(0))
        span = slice(int(columns[0]), int(columns[-1]) + 1)
        return span if self.mask.numpy()[:, span].all() else self.mask


# Hide, Window and Quantise edits that are applied in full, as a mask on the attention scores.
Masks = tuple[EditedRows, ...]


class BatchEdits:
    """The edits of all the sequences in one forward call, whose tokens have these ``positions``."""

    def __init__(
        self, layers: Collection[Layer], sequences: Iterable[tuple[range, Edits]], positions: Tensor
    ) -> None:
        flat = positions.flatten().numpy()
        # Sequences whose n-th edit is the same object share one mask of tokens.
        masks = defaultdict[tuple[int, Edit], Any](lambda: np.zeros(len(flat), dtype=bool))
        for rows, edits in sequences:
            for order, (edit, start) in enumerate(edits):
                masks[order, edit][rows.start : rows.stop] = flat[rows.start : rows.stop] >= start
        self.replacements: list[tuple[Replace, TokenSelection]] = []
        self._masks: Masks = ()
        blended = defaultdict[int, list[EditedRows]](list)
        for (order, edit), mask in sorted(masks.items(), key=lambda item: item[0][0]):
            if not (edit.heads and mask.any()):
                continue
            edited = EditedRows(edit, torch.from_numpy(mask).view_as(positions))
            if isinstance(edit, Replace):
                self.replacements.append((edit, edited.tokens))
            elif edit.is_full and not isinstance(edit, SwapQueries):
                self._masks += (edited,)
            else:
                blended[order].append(edited)
        self._blends = [_Blend(layers, edits) for edits in blended.values()]

    def attention(
        self,
        layer: int,
        query: Tensor,
        attend: Callable[[Tensor, Masks], Tensor],
        rows: Callable[[Tensor], Tensor] = lambda by_row: by_row,
    ) -> Tensor:
        """``attend(query, masks)`` under the edits: [batch, rows, heads, any width].

        If ``attend`` computes only some of the call's rows, ``rows`` selects them from a tensor.
        """
        return _blended(self._blends, layer, query, self._masks, attend, rows)


class _Blend:
    """Edits whose result is mixed with the unedited one by a strength. No two share a row."""

    def __init__(self, layers: Collection[Layer], edits: list[EditedRows]) -> None:
        self.masks = tuple(edited for edited in edits if not isinstance(edited.edit, SwapQueries))
        self._swaps = [(edited.edit, edited.tokens) for edited in edits if edited not in self.masks]
        self.layers = {layer for edited in edits for layer in edited.edit.by_layer}
        zeros = torch.zeros(max(x.index for x in layers) + 1, max(x.heads for x in layers))
        strengths, owners = [zeros], torch.zeros(edits[0].mask.numel(), dtype=torch.long)
        for number, edited in enumerate(edits, 1):
            strength = torch.as_tensor(edited.edit.strength).to(zeros)
            strengths.append(zeros.index_put(edited.edit.places, strength))
            owners[edited.mask.flatten()] = number
        # [1 + edits, layers, heads]. ``owners`` is each row's index into it, 0 for no edit.
        table = torch.stack(strengths)
        self._table, self._owners = cache(table.to), cache(owners.to)
        self.is_zero: list[bool] = (~table.any(2).any(0)).tolist()  # By layer.

    def strengths(self, layer: int, device: torch.device) -> Tensor:
        """[rows, heads]"""
        return self._table(device)[:, layer][self._owners(device)]

    def queries(self, layer: int, query: Tensor) -> Tensor:
        """The layer's queries, with those of the ``SwapQueries`` edits put in."""
        query = query.clone() if self._swaps else query
        for edit, tokens in self._swaps:
            query[:, :, tokens] = edit.queries[layer] if edit.queries else 0
        return query


def _blended(
    blends: Sequence[_Blend],
    layer: int,
    query: Tensor,
    masks: Masks,
    attend: Callable[[Tensor, Masks], Tensor],
    rows: Callable[[Tensor], Tensor],
) -> Tensor:
    """Attend without the first blend's edits and with them, and mix the two by their strengths."""
    if not blends:
        return attend(query, masks)
    blend, rest, has_graph = blends[0], blends[1:], torch.is_grad_enabled()
    plain = _blended(rest, layer, query, masks, attend, rows)
    if layer not in blend.layers or (blend.is_zero[layer] and not has_graph):
        return plain
    # At a strength of 0 no gradient flows through the change, so it needs no graph.
    with torch.set_grad_enabled(has_graph and not blend.is_zero[layer]):
        query, masks = blend.queries(layer, query), masks + blend.masks
        change = _blended(rest, layer, query, masks, attend, rows).float() - plain
    strengths = rows(blend.strengths(layer, plain.device))[:, : plain.shape[2]]
    return (plain + strengths.reshape(*plain.shape[:3], 1) * change).to(plain.dtype)


def heads_by_masks(masks: Masks, layer: Layer) -> dict[Masks, list[int]]:
    """The layer's query heads, grouped by the masks that they are under."""
    groups = defaultdict[Masks, list[int]](list)
    members = [(edited, edited.edit.by_layer.get(layer.index, ())) for edited in masks]
    for head in range(layer.heads):
        groups[tuple(edited for edited, heads in members if head in heads)].append(head)
    return groups


def hidden_keys(masks: Masks, tile: Tile) -> Tensor:
    """Which of the tile's keys the masks hide from each of its rows."""
    queries, keys = tile.query_positions, tile.key_positions
    hidden = keys.new_zeros((), dtype=torch.bool)
    for edited in masks:
        if not isinstance(edited.edit, Quantise) and edited.touches(tile):
            hidden = hidden | (edited.rows_of(tile) & edited.edit.hides(queries, keys))
    return hidden


class RoundedTile(NamedTuple):
    """A tile under ``Quantise``. A row may see a key exactly that a later row sees rounded.

    So the tile's keys are some exact ones, followed by copies of whole blocks, which are rounded.
    """

    tile: Tile
    # For each ``Quantise`` edit, the place of its copies among the keys, and its bits.
    copies: list[tuple[slice, int]]

    @classmethod
    def of(cls, tile: Tile, masks: Masks, query: Tensor) -> RoundedTile | None:
        """None if the masks round no key of the tile."""
        mask = explicit_mask(tile.mask, query, tile.key_positions.view(1, 1, -1))
        lowest, positions = torch.finfo(mask.dtype).min, tile.key_positions.view(-1, mask.shape[-1])
        # In a batch, a column holds the same position in all the sequences that reach it.
        positions, visible = positions.amax(0), mask.amax(1, True) > lowest
        mask = mask.masked_fill(hidden_keys(masks, tile), lowest)
        columns, parts, bits = [], [], []
        for edited in (each for each in masks if isinstance(each.edit, Quantise)):
            window = edited.edit.window
            block_end = positions + BLOCK - 1 - (positions - window.sink) % BLOCK
            is_far = window.hides(tile.query_positions, block_end)
            is_far = is_far & visible & edited.rows_of(tile)
            # Sequences may share a block's start. Its last key tells their blocks apart.
            ends = (is_far & (positions == block_end)).flatten(0, -2)
            (last,) = ends.any(0).nonzero(as_tuple=True)
            of_a_reader = visible.flatten(0, -2)[ends[:, last].byte().argmax(0)]
            own = (of_a_reader & (block_end == positions[last, None])).nonzero()[:, 1]
            is_read = is_far[..., last].repeat_interleave(BLOCK, -1)
            if len(own):
                parts.append(mask[..., own].masked_fill(~is_read, lowest))
                mask = mask.masked_fill(is_far, lowest)
                columns.append(own)
                bits.append(edited.edit.bits)
        if not columns:
            return None
        (exact,) = (mask > lowest).flatten(0, -2).any(0).nonzero(as_tuple=True)
        places = starmap(slice, pairwise(accumulate(map(len, [exact, *columns]))))
        own, keys = torch.cat([exact, *columns]), tile.keys
        keys = own + (keys.start or 0) if isinstance(keys, slice) else keys[own]
        mask = torch.cat([mask[..., exact], *parts], -1)
        tile = replace(tile, keys=keys, mask=mask, key_positions=tile.key_positions[..., own])
        return cls(tile, [*zip(places, bits, strict=True)])

    def round(self, key: Tensor, value: Tensor) -> None:
        """Round the copies among the tile's keys and values, in place."""
        for place, bits in self.copies:
            blocks = [states[:, :, place].unflatten(2, (-1, BLOCK)) for states in (key, value)]
            for exact, new in zip(blocks, rounded(blocks[0], blocks[1], bits), strict=True):
                exact.copy_(new)
