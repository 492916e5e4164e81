"""A KV cache that really shrinks, for a user's own calls of a model. Other uses are refused.

``compressing`` replaces the model's attention, and each layer of its cache with a ``SplitLayer``.
That has two dense tensors of keys, and of values: the full heads' and the streaming heads'.

A *column* is an index into the batch's attention mask, so padding has columns too. A *slot* is an
index into the cached keys. They differ once keys have been dropped.
"""

import inspect
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial, wraps
from itertools import product
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from transformers import Cache, DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from locos._cache.budgets import streaming_edit
from locos._errors import InputError, UnsupportedModelError
from locos._heads import Budget, Cached, Head
from locos._model.attention import attending_as, refuse_unknown
from locos._model.checks import refusing_crashes
from locos._model.engine import Engine
from locos._model.intervening import holding, options_in_force
from locos._model.kernels import (
    FEW_ROWS,
    HeadGroup,
    Layout,
    additive,
)
from locos._model.modules import (
    Layer,
    hooked,
    relative_error,
    replaced,
    sample_tokens,
    uncompiled,
    without_cudnn_attention,
)
from locos._model.replica import memo
from locos._model.structure import unwrap

# The column of a slot that holds no token, in a sequence that is shorter than the others.
EMPTY = -1
# Query rows in a masked tile on an accelerator, where few large calls beat many small ones.
_MANY_ROWS = 2048
_ALL = slice(None)

# A layer's full heads and its streaming ones. Either may be absent.
Groups = tuple[HeadGroup | None, HeadGroup | None]
# The tensors of a SplitLayer.
_PARTS = ("keys", "values", "streaming_keys", "streaming_values", "streaming_columns")

_USE_DEFAULT = "Let generate use its default cache."
_GOES_BACK = "undoes wrong draft tokens by going back, which a compressed cache cannot do"
_REFUSED = {
    "assistant_model": _GOES_BACK,
    "prompt_lookup_num_tokens": _GOES_BACK,
    "assistant_early_exit": _GOES_BACK,
    "prefill_chunk_size": "would trim the cache before the whole prompt is read",
}

# By the id of a model, a marker of the open ``locos.compressed`` block.
_BLOCKS: dict[int, object] = {}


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

    def view(self, held: Tensor | int, seen: int, key: Tensor) -> "KeyView":
        """``held`` gives the cached keys' columns, or their number if they are the latest ones."""
        place = held if isinstance(held, int) else None, key.device
        if place not in self._views:
            self._views[place] = KeyView(self.request, held, seen, key)
        return self._views[place]


class KeyView:
    """The columns and masks for some cached keys, followed by those of the new tokens."""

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
        """The attention call in tiles: sequences, query rows, the keys they need, and a mask."""
        if self._needs_no_mask and fused:
            yield _ALL, _ALL, _ALL, None
        elif self._rows <= FEW_ROWS:
            yield self._only_tile
        elif self._columns.is_cpu or not fused:
            yield from (self._tile(_ALL, at, FEW_ROWS) for at in range(0, self._rows, FEW_ROWS))
        else:
            for text, at in product(range(len(self._columns)), range(0, self._rows, _MANY_ROWS)):
                yield self._tile(slice(text, text + 1), at, _MANY_ROWS)

    def kept(self, sink: int, recent: int, most_tokens: int | None) -> tuple[Tensor | None, Tensor]:
        """The slots that a streaming head keeps (None for all), and their columns."""
        if self._kept is None:
            rank = self._is_token.cumsum(1)
            at_an_end = (rank <= sink) | (rank > rank[:, -1:] - recent)
            keeps = self._at_columns(at_an_end) & self._is_held
            keeps &= self._columns >= self._end - (most_tokens or self._end)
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
        queries = columns[..., held:][..., rows].mT
        seen = self._request["mask_function"](index[texts], index[:1], queries, columns[..., keys])
        mask = additive(seen & self._is_held[texts, None, None, keys], self._dtype)
        return texts, rows, keys, mask

    def _at_columns(self, by_column: Tensor) -> Tensor:
        return by_column.gather(1, self._columns.clamp(min=0))


class SplitLayer(DynamicLayer):
    """One layer's cache. ``keys`` and ``values`` are those of the full heads.

    ``update`` stores nothing. ``attend``, which the model calls next, does.
    """

    is_croppable = False
    streaming_keys: Tensor | None = None
    streaming_values: Tensor | None = None
    streaming_columns: Tensor | None = None

    def __init__(self, budget: Budget, most_tokens: int | None) -> None:
        super().__init__()
        self.budget, self._most_tokens = budget, most_tokens
        self.is_sliding, self._seen = most_tokens is not None, 0
        # Set just before each attention call within the block, to detect a use outside it.
        self.is_expected = False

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
        """Attend to the cached and the new keys, store them, and trim the streaming heads."""
        (full, streaming), (key, value) = groups, states
        output = query.new_empty(len(query), key.shape[2], query.shape[1], value.shape[-1])
        if full is not None:
            view = mask.view(self._held, self._seen, key)
            both = _appended(full, (self.keys, self.values), states)
            attend_in_tiles(full, query, both, view, options, output)
            first = max(both[0].shape[2] - (self._most_tokens or both[0].shape[2]), 0)
            self.keys, self.values = (_owned(x[:, :, first:]) for x in both)
        if streaming is not None:
            columns = self.streaming_columns
            view = mask.view(0 if columns is None else columns, self._seen, key)
            both = _appended(streaming, (self.streaming_keys, self.streaming_values), states)
            attend_in_tiles(streaming, query, both, view, options, output)
            slots, self.streaming_columns = view.kept(
                self.budget.sink, self.budget.recent, self._most_tokens
            )
            self.streaming_keys, self.streaming_values = (
                _owned(x) if slots is None else x.take_along_dim(slots[:, None, :, None], 2)
                for x in both
            )
        self._seen, self.is_initialized, self.device = self._seen + key.shape[2], True, key.device
        return output

    def get_seq_length(self) -> int:
        """All tokens seen, dropped ones too, since the model derives positions from it."""
        return self._seen

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self._held + query_length, self._seen - self._held

    def reset(self) -> None:
        vars(self).update(dict.fromkeys(_PARTS), _seen=0, is_initialized=False)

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
        """The number of keys that a full head holds."""
        return min(self._seen, self._most_tokens or self._seen)

    def _change(self, change: Callable[[Tensor], Tensor]) -> None:
        for name in _PARTS:
            if (part := getattr(self, name)) is not None:
                setattr(self, name, change(part))


def attend_in_tiles(
    group: HeadGroup,
    query: Tensor,
    states: tuple[Tensor, ...],
    view: KeyView,
    options: Mapping[str, Any],
    output: Tensor,
) -> None:
    fused = options.get("softcap") is None and options.get("s_aux") is None
    for texts, rows, keys, mask in view.tiles(fused):
        key, value = (x[texts, :, keys] for x in states)
        part = group.attend(query[texts, :, rows], key, value, mask, options)
        group.place(part, output[texts, rows])


def _appended(
    group: HeadGroup, held: tuple[Tensor | None, ...], new: tuple[Tensor, ...]
) -> tuple[Tensor, ...]:
    pairs = zip(held, map(group.cached, new), strict=True)
    return tuple(own if old is None else torch.cat([old, own], dim=2) for old, own in pairs)


def _owned(states: Tensor) -> Tensor:
    """Copy a slice, which would otherwise keep all of its storage alive."""
    return states if states.untyped_storage().nbytes() == states.nbytes else states.clone()


# --- Installing it in a model ---


@contextmanager
def only_block(model: nn.Module) -> Iterator[None]:
    """Refuse a second block on the same model, as in two threads: each would undo the other."""
    key, mine = id(unwrap(model)), object()
    if _BLOCKS.setdefault(key, mine) is not mine:
        raise InputError("This model is compressed already. Start all threads within one block.")
    try:
        with holding(unwrap(model)):
            yield
    finally:
        del _BLOCKS[key]


@contextmanager
def compressing(
    model: Any, layers: list[Layer], cached: Mapping[int, Cached], budget: Budget
) -> Iterator[None]:
    """Within the block, every cache that the model fills is compressed to the budget."""
    attention = _Attention(layers, cached, budget)
    with ExitStack() as undo:
        undo.enter_context(uncompiled())
        undo.enter_context(without_cudnn_attention())
        undo.enter_context(attending_as(model, attention.name, attention.attend, MaskRequest))
        modules = [layer.attention for layer in layers]
        undo.enter_context(hooked(modules, attention.take_cache, before=True))
        undo.enter_context(replaced(model, "generate", _guarded(model.generate, model)))
        yield


class _Attention:
    """The attention function of a compressed model, and the hook that hands it its cache."""

    def __init__(self, layers: list[Layer], cached: Mapping[int, Cached], budget: Budget) -> None:
        self.name = f"locos{id(self)}"
        self._cached, self._budget, self._call = cached, budget, threading.local()
        self._layers = {layer.attention: layer for layer in layers}
        self._groups: dict[nn.Module, Groups] = {}
        for layer in layers:
            full, streams = budget.split_heads(layer.index, layer.kv_heads)
            self._groups[layer.attention] = _served_by(layer, full), _served_by(layer, streams)

    def take_cache(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        """Find the module's layer of the cache, and make it a ``SplitLayer`` if it is empty."""
        self._call.held = None
        cache = next((x for x in (*args, *kwargs.values()) if isinstance(x, Cache)), None)
        if cache is None:
            return
        _require_dynamic(cache)
        index = self._layers[module].index
        cache.layers += [DynamicLayer() for _ in range(len(cache.layers), index + 1)]
        held: Any = cache.layers[index]
        if type(held) not in (DynamicLayer, DynamicSlidingWindowLayer, SplitLayer):
            raise UnsupportedModelError(
                f"Its cache has a {type(held).__name__}, which holds more than keys and values."
            )
        if not held.get_seq_length():
            held = cache.layers[index] = SplitLayer(self._budget, self._cached[index].most_tokens)
        if not isinstance(held, SplitLayer) or held.budget != self._budget:
            raise InputError(
                "This cache was filled outside locos.compressed, or under another budget. Read "
                "its text again within this block."
            )
        held.is_expected, self._call.held = True, held

    def attend(
        self,
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Any,
        **options: Any,
    ) -> tuple[Tensor, None]:
        refuse_unknown(options)
        if not isinstance(mask, MaskRequest):
            raise InputError("A compressed cache takes an attention mask of [batch, tokens] only.")
        if options.get("dropout"):
            raise InputError("A compressed cache is for inference. Call model.eval() first.")
        held, self._call.held = self._call.held, None
        if held is not None:
            return held.attend(self._groups[module], query, (key, value), mask, options), None
        # Without a cache, the call is a whole prompt, which is read with full attention.
        layer = self._layers[module]
        output = query.new_empty(len(query), key.shape[2], layer.heads, value.shape[-1])
        every = HeadGroup(layer.heads, layer.kv_heads, range(layer.heads))
        attend_in_tiles(every, query, (key, value), mask.view(0, 0, key), options, output)
        return output, None


def _served_by(layer: Layer, kv_heads: list[int]) -> HeadGroup | None:
    """The query heads that use these KV heads."""
    heads = [
        head for head in range(layer.heads) if head * layer.kv_heads // layer.heads in kv_heads
    ]
    return HeadGroup(layer.heads, layer.kv_heads, heads) if heads else None


def _guarded(generate: Callable[..., Any], model: Any) -> Callable[..., Any]:
    """``generate``, but refusing the options that a compressed cache cannot serve."""

    @wraps(generate)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(generate).bind_partial(*args).arguments | kwargs
        options = options_in_force(model, given.get("generation_config"), given)
        for name, reason in _REFUSED.items():
            if options.get(name) is not None:
                raise InputError(f"{name} {reason}. Leave it out within locos.compressed.")
        if options.get("use_cache") is False:
            raise InputError("There is no cache to compress. Give generate use_cache=True.")
        # transformers takes "hybrid" for its default.
        if (kind := options.get("cache_implementation")) not in (None, "dynamic", "hybrid"):
            raise InputError(f"The {kind} cache cannot be compressed. {_USE_DEFAULT}")
        for cache in (value for value in given.values() if isinstance(value, Cache)):
            _require_dynamic(cache)
        return generate(*args, **kwargs)

    return guarded


def _require_dynamic(cache: Cache) -> None:
    if type(cache) is not DynamicCache or cache.offloading:
        kind = "offloaded cache" if cache.offloading else type(cache).__name__
        raise InputError(f"The {kind} cannot be compressed. {_USE_DEFAULT}")


# --- Whether a model's cache can be compressed ---


def checked_layers(engine: Engine) -> dict[int, Cached]:
    """What each layer caches, once it is shown that this model runs on a compressed cache."""
    return memo(engine.memos, "compressible", partial(_check, engine))


def _check(engine: Engine) -> dict[int, Cached]:
    """Decode a few tokens on a compressed cache, and compare with a masked full cache."""
    cached, model, structure = cached_layers(engine), engine.hook.model, engine.structure
    budget = Budget(frozenset(Head(index, 0) for index in cached), sink=2, recent=3)
    prompt, reply = sample_tokens(model, 9), sample_tokens(model, 2, seed=1)
    cache, found = None, []
    with (
        refusing_crashes("runs on a compressed cache"),
        compressing(model, structure.layers, cached, budget),
    ):
        for tokens in (prompt, reply[:1], reply[1:]):
            ids = torch.tensor([tokens], device=engine.hook.device)
            given = {engine.hook.cache_argument: cache}
            result = model(input_ids=ids, use_cache=True, return_dict=True, **given)
            cache = result[engine.hook.cache_argument]
            found.append(result.logits[0, -1])
    prefix_cache = engine.prefix_cache()
    texts, first = prefix_cache.extend(prefix_cache.prefill([prompt[:-1]]), [prompt[-1:]], [1])
    masked = texts[0].edited(streaming_edit(structure.shape, budget))
    _, rest = prefix_cache.extend([masked], [reply], [len(reply)])
    error = relative_error(torch.stack(found), torch.cat([*first, *rest]))
    was_split = cache is not None and all(isinstance(cache.layers[i], SplitLayer) for i in cached)
    if not (was_split and error <= structure.tolerance):
        raise UnsupportedModelError(
            "Its logits on a compressed cache differ from those with the same heads masked "
            f"(relative error {error:.2g}), so it must use its cache for more than attention."
        )
    return cached


def cached_layers(engine: Engine) -> dict[int, Cached]:
    """What each attention layer caches. A model whose heads share their cache is refused."""
    tokens = sample_tokens(engine.hook.model, 2)
    _, filled = engine.hook.forward(tokens, None, Layout(torch.arange(len(tokens))))
    found = {}
    for layer in engine.structure.layers:
        held = filled.layers[layer.index] if layer.index < len(filled.layers) else None
        keys, values = getattr(held, "keys", None), getattr(held, "values", None)
        per_token = layer.kv_heads * layer.kv_bytes
        if keys is None or values is None or keys.nbytes + values.nbytes != per_token * len(tokens):
            raise UnsupportedModelError(
                f"In layer {layer.index} the heads share what is cached (latent attention, or "
                "another layer's cache), so shortening one head's cache would save nothing."
            )
        window = getattr(held, "sliding_window", None)
        found[layer.index] = Cached(layer.kv_heads, layer.kv_bytes, window and window - 1)
    return found
