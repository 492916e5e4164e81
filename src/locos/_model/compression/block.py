"""A user's own calls of a model, on a cache that really shrinks: right, or refused."""

import inspect
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache, DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from locos._errors import InputError, UnsupportedModelError
from locos._heads import Head
from locos._kv import Budget, Cached
from locos._model.attention.tap import attending_as, refuse_unknown
from locos._model.checks import refusing_crashes
from locos._model.compression.columns import Step
from locos._model.compression.heads import HeadGroup, cached_layers
from locos._model.compression.layer import Groups, SplitLayer, attend_in_tiles
from locos._model.compression.masking import masked
from locos._model.decoding.engine import Engine
from locos._model.generate_options import options_in_force
from locos._model.remembering import remembered
from locos._model.structure.anatomy import Layer, unwrap
from locos._model.structure.tracing import hooked, relative_error, replaced, sample_tokens
from locos._model.threads import holding, uncompiled, without_cudnn_attention

_USE_DEFAULT = "Leave generate its default cache."
_GOES_BACK = "checks guesses by going back, which a compressed cache cannot"
_REFUSED = {
    "assistant_model": _GOES_BACK,
    "prompt_lookup_num_tokens": _GOES_BACK,
    "assistant_early_exit": _GOES_BACK,
    "prefill_chunk_size": "would trim the cache before the whole prompt is read",
}


_BLOCKS: dict[int, object] = {}


@contextmanager
def only_block(model: nn.Module) -> Iterator[None]:
    """Blocks that overlap, as in two threads, would restore each other's attention."""
    key, mine = id(unwrap(model)), object()
    if _BLOCKS.setdefault(key, mine) is not mine:
        raise InputError("This model is compressed already. Put one block around all its threads.")
    try:
        with holding(unwrap(model)):
            yield
    finally:
        del _BLOCKS[key]


@contextmanager
def compressing(
    model: Any, layers: list[Layer], cached: Mapping[int, Cached], budget: Budget
) -> Iterator[None]:
    attention = _Attention(layers, cached, budget)
    with ExitStack() as undo:
        undo.enter_context(uncompiled())
        undo.enter_context(without_cudnn_attention())
        undo.enter_context(attending_as(model, attention.name, attention.attend, Step))
        modules = [layer.attention for layer in layers]
        undo.enter_context(hooked(modules, attention.take_cache, before=True))
        undo.enter_context(replaced(model, "generate", _guarded(model.generate, model)))
        yield


def checked_layers(engine: Engine) -> dict[int, Cached]:
    """What each layer caches, once it is shown that this model runs on a compressed cache."""
    return remembered(engine.memory, "compressible", partial(_check, engine))


class _Attention:
    def __init__(self, layers: list[Layer], cached: Mapping[int, Cached], budget: Budget) -> None:
        self.name = f"locos{id(self)}"
        self._cached, self._budget, self._call = cached, budget, threading.local()
        self._layers = {layer.attention: layer for layer in layers}
        self._groups: dict[nn.Module, Groups] = {}
        for layer in layers:
            parts = budget.parted(layer.index, layer.kv_heads)
            full, streaming = (HeadGroup(layer, own) if own else None for own in parts)
            self._groups[layer.attention] = full, streaming

    def take_cache(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        """Whoever made the cache, a layer of it becomes ours while it is still empty."""
        self._call.held = None
        cache = next((x for x in (*args, *kwargs.values()) if isinstance(x, Cache)), None)
        if cache is None:
            return
        _require_dynamic(cache)
        index = self._layers[module].index
        cache.layers += [DynamicLayer() for _ in range(len(cache.layers), index + 1)]
        held: Any = cache.layers[index]
        if type(held) not in (DynamicLayer, DynamicSlidingWindowLayer, SplitLayer):
            raise UnsupportedModelError(f"Its {type(held).__name__} holds more than attention.")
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
        if not isinstance(mask, Step):
            raise InputError("A compressed cache takes an attention mask of [batch, tokens] only.")
        if options.get("dropout"):
            raise InputError("A compressed cache is for inference. Call model.eval() first.")
        held, self._call.held = self._call.held, None
        if held is not None:
            return held.attend(self._groups[module], query, (key, value), mask, options), None
        # Without a cache, the call is one prompt.
        layer = self._layers[module]
        output = query.new_empty(len(query), key.shape[2], layer.heads, value.shape[-1])
        every = HeadGroup(layer, range(layer.kv_heads))
        attend_in_tiles(every, query, (key, value), mask.view(0, 0, key), options, output)
        return output, None


def _guarded(generate: Callable[..., Any], model: Any) -> Callable[..., Any]:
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


def _check(engine: Engine) -> dict[int, Cached]:
    cached, model, anatomy = cached_layers(engine), engine.tap.model, engine.anatomy
    budget = Budget(frozenset(Head(index, 0) for index in cached), sink=2, recent=3)
    prompt, reply = sample_tokens(model, 9), sample_tokens(model, 2, seed=1)
    cache, found = None, []
    with (
        refusing_crashes("runs on a compressed cache"),
        compressing(model, anatomy.layers, cached, budget),
    ):
        for tokens in (prompt, reply[:1], reply[1:]):
            ids = torch.tensor([tokens], device=engine.tap.device)
            given = {engine.tap.cache_argument: cache}
            result = model(input_ids=ids, use_cache=True, return_dict=True, **given)
            cache = result[engine.tap.cache_argument]
            found.append(result.logits[0, -1])
    store = engine.store()
    texts, first = store.extend(store.prefill([prompt[:-1]]), [prompt[-1:]], [1])
    with masked(engine, budget, len(prompt)):
        _, rest = store.extend(texts, [reply], [len(reply)])
    error = relative_error(torch.stack(found), torch.cat([*first, *rest]))
    is_taken = cache is not None and all(isinstance(cache.layers[i], SplitLayer) for i in cached)
    if not (is_taken and error <= anatomy.tolerance):
        raise UnsupportedModelError(
            "On a compressed cache it does not give the logits of the same heads masked "
            f"(relative error {error:.2g}): it uses its cache otherwise than for attention."
        )
    return cached
