"""The ``with`` block in which a user's own calls run on a compressed cache, or are refused."""

import inspect
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import cache, partial, wraps
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from transformers import Cache, DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from locos._cache.cache import MaskRequest, SplitLayer, attend_in_tiles
from locos._errors import InputError, UnsupportedModelError, warn
from locos._heads import Budget, Cached, Head
from locos._model.attention import (
    AttentionCall,
    attending_as,
    masked_attention,
    own_config,
    refuse_unknown,
)
from locos._model.checks import refusing_crashes
from locos._model.edits import CacheEdits, EditedRows
from locos._model.engine import Engine
from locos._model.intervening import COMPRESSED, holding
from locos._model.kernels import FEW_ROWS, HeadGroup, Layout, additive, dense_tile
from locos._model.modules import (
    hooked,
    relative_error,
    replaced,
    sample_tokens,
    uncompiled,
    without_cudnn_attention,
)
from locos._model.replica import memo
from locos._model.structure import Structure

_USE_DEFAULT = "Let generate use its default cache."


class Block:
    """While it is ``open``, every cache that the model fills is compressed to the budget."""

    def __init__(
        self, model: Any, structure: Structure, cached: Mapping[int, Cached], budget: Budget
    ) -> None:
        self._model, self._cached, self._budget = model, cached, budget
        self._edits = CacheEdits.of(structure.shape, cached, budget)
        self._layers = {layer.attention: layer for layer in structure.layers}
        self._call, self._head_group = threading.local(), cache(HeadGroup)
        # Whether the block is open, and how many generate calls are under way in it.
        self._is_open, self._running = False, 0
        self._changed = threading.Condition()
        # The columns at which generate cuts the prompt that it reads into a cache.
        self._chunks = WeakKeyDictionary[Cache, range]()
        self._groups: dict[nn.Module, Any] = {}
        for layer in structure.layers:
            size = layer.heads // layer.kv_heads
            group = partial(HeadGroup, layer.heads, layer.kv_heads)
            split = budget.split_heads(layer.index, layer.kv_heads)
            served = ([head for head in range(layer.heads) if head // size in kv] for kv in split)
            self._groups[layer.attention] = tuple(group(own) if own else None for own in served)

    @contextmanager
    def open(self) -> Iterator[None]:
        model = self._model
        with holding(model), ExitStack() as undo:
            require_uncompressed(model)
            COMPRESSED[model] = self._edits
            undo.callback(COMPRESSED.pop, model)
            undo.enter_context(uncompiled())
            undo.enter_context(without_cudnn_attention())
            undo.enter_context(own_config(model))
            undo.enter_context(attending_as(model, f"locos{id(self)}", self._attend, MaskRequest))
            undo.enter_context(hooked(self._layers, self._take_cache, before=True))
            for name, wrap in (
                ("forward", self._forward),
                ("generate", self._generate),
                # generate calls these on itself, so a reference from before the block reaches them.
                ("_validate_generation_mode", self._validate_mode),
                ("_prepare_cache_for_generation", self._prepare_cache),
            ):
                undo.enter_context(replaced(model, name, wrap(getattr(model, name))))
            self._is_open = True
            try:
                yield
            finally:
                # Another thread may still be streaming a reply, which needs this cache to its end.
                with self._changed:
                    self._changed.wait_for(lambda: not self._running)
                    self._is_open = False

    def _generate(self, generate: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(generate)
        def counted(*args: Any, **kwargs: Any) -> Any:
            with _ending(kwargs.get("streamer")), self._generating():
                return generate(*args, **kwargs)

        return counted

    def _validate_mode(self, validate: Callable[..., Any]) -> Callable[..., Any]:
        """A ``generate`` from before the block neither holds it open nor ends its streamer."""
        owner = threading.current_thread()

        def checked(mode: Any, options: Any, extras: dict[str, Any]) -> Any:
            is_safe = threading.current_thread() is owner and "streamer" not in extras
            if not (is_safe or hasattr(self._call, "counted")):
                with _ending(extras.get("streamer")):
                    raise InputError(
                        "This generate was taken before locos.compressed began. For a thread or a "
                        "streamer, look up model.generate within the block."
                    )
            return validate(mode, options, extras)

        return checked

    @contextmanager
    def _generating(self) -> Iterator[None]:
        """Hold the block open. A thread that was started in it may begin only after its end."""
        with self._changed:
            is_open = self._is_open
            self._running += is_open
        try:
            with nullcontext() if is_open else self.open(), replaced(self._call, "counted", True):
                yield
        finally:
            with self._changed:
                self._running -= is_open
                self._changed.notify_all()

    def _prepare_cache(self, prepare: Callable[..., Any]) -> Callable[..., Any]:
        """Refuse the options of ``generate`` that this cache cannot serve, and set its chunks."""

        def checked(
            options: Any, inputs: dict[str, Any], mode: Any, *more: Any, **named: Any
        ) -> Any:
            if mode == "assisted_generation":
                raise InputError(
                    "Assisted and prompt-lookup decoding undo wrong draft tokens by going back, "
                    "which a compressed cache cannot do. Leave them out within locos.compressed."
                )
            if options.use_cache is False:
                raise InputError("There is no cache to compress. Give generate use_cache=True.")
            # transformers takes "hybrid" for its default.
            if (kind := options.cache_implementation) not in (None, "dynamic", "hybrid"):
                raise InputError(f"The {kind} cache cannot be compressed. {_USE_DEFAULT}")
            caches = [value for value in inputs.values() if isinstance(value, Cache)]
            for given in caches:
                _require_dynamic(given)
            tested, chunk = self._budget.chunk, options.prefill_chunk_size
            if chunk and chunk < (tested or chunk + 1) and self._budget.streaming:
                warn(
                    f"With prefill_chunk_size={chunk}, heads stream earlier than the plan was "
                    f"tested for. To test that, run `locos compress RUN --prefill-chunk {chunk}`."
                )
            # transformers splits only token ids, and 5.17 would read the cached ones again.
            if inputs.get("inputs_embeds") is None and not any(c.get_seq_length() for c in caches):
                options.prefill_chunk_size = chunk or tested
            result = prepare(options, inputs, mode, *more, **named)
            mask, size = inputs.get("attention_mask"), options.prefill_chunk_size
            for own in (value for value in inputs.values() if isinstance(value, Cache)):
                end = mask.shape[1] if size and mask is not None else 0
                self._chunks[own] = range(own.get_seq_length(), end, size or 1)
            return result

        return checked

    def _forward(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        signature = inspect.signature(forward)

        @wraps(forward)
        def noting_labels(*args: Any, **kwargs: Any) -> Any:
            given = signature.bind_partial(*args).arguments | kwargs
            with replaced(self._call, "wants_loss", given.get("labels") is not None):
                return forward(*args, **kwargs)

        return noting_labels

    def _take_cache(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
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
            held = cache.layers[index] = SplitLayer(self._budget, self._cached[index])
        if not isinstance(held, SplitLayer) or held.budget != self._budget:
            raise InputError(
                "This cache was filled outside locos.compressed, or under another budget. Read "
                "its text again within this block."
            )
        held.is_expected, self._call.held = True, held
        self._call.chunks = self._chunks.get(cache, range(0))

    def _attend(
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
        if options.get("output_attentions", self._model.config.output_attentions):
            raise InputError("A compressed cache gives no attention weights for output_attentions.")
        layer, held, self._call.held = self._layers[module], self._call.held, None
        if held is not None:
            outputs = []
            for rows, part in mask.parts(self._call.chunks, held.get_seq_length()):
                own, states = query[:, :, rows], (key[:, :, rows], value[:, :, rows])
                outputs.append(held.attend(self._groups[module], own, states, part, options))
            output = torch.cat(outputs, 1) if len(outputs) > 1 else outputs[0]
        else:  # The call is a whole prompt, which is read with full attention.
            output = query.new_empty(len(query), key.shape[2], layer.heads, value.shape[-1])
            every = self._head_group(layer.heads, layer.kv_heads, range(layer.heads))
            view = mask.view("all", 0, 0, key)
            attend_in_tiles(every, query, (key, value), view, options, output)
        if getattr(self._call, "wants_loss", False):
            if held is not None and held.get_seq_length() > key.shape[2]:
                raise InputError("For a loss within locos.compressed, give the text in one call.")
            call = AttentionCall(module, query, key, value, mask, options, output, [], None)
            self._as_if_decoded(call)
        return output, None

    def _as_if_decoded(self, call: AttentionCall) -> None:
        """Make the output that of feeding a token at a time, so that a loss measures the cache."""
        layer, request = self._layers[call.module], call.mask.request
        if not request.get("allow_is_causal_skip", True):
            raise InputError("For a loss within locos.compressed, give each text a row of its own.")
        for text, is_token in enumerate(call.mask.view("all", 0, 0, call.key).is_token):
            (columns,) = is_token.nonzero(as_tuple=True)
            states = [x[text : text + 1, :, columns] for x in (call.query, call.key, call.value)]
            index = columns.new_full((1, 1, 1, 1), text)
            for first in range(0, len(columns), 4 * FEW_ROWS):
                own = columns[: first + 4 * FEW_ROWS].view(1, 1, 1, -1)
                query, key, value = (x[:, :, : own.numel()] for x in states)
                query, rows = query[:, :, first:], own[..., first:].mT
                mask = additive(request["mask_function"](index, 0 * index, rows, own), key.dtype)
                tiles = [dense_tile(query, key, mask, own.numel(), slice(None))]
                every = torch.ones(rows.numel(), dtype=torch.bool)
                masks = tuple(EditedRows(edit, every) for edit in self._edits.question)
                part = replace(call, key=key, value=value, tiles=tiles)
                found = masked_attention(layer, part, query, masks, self._head_group)
                if found is not None:
                    call.output[text, rows.flatten()] = found[0]


@contextmanager
def _ending(streamer: Any) -> Iterator[None]:
    """End the streamer of a call that fails, or its reader would wait for ever."""
    try:
        yield
    except Exception:
        if streamer is not None:
            streamer.end()
        raise


def require_uncompressed(model: nn.Module) -> None:
    """Refuse a second block on the same model, as in two threads: each would undo the other."""
    if model in COMPRESSED:
        raise InputError("This model is compressed already. Start all threads within one block.")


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
        Block(model, structure, cached, budget).open(),
    ):
        for tokens in (prompt, reply[:1], reply[1:]):
            ids = torch.tensor([tokens], device=engine.hook.device)
            given = {engine.hook.cache_argument: cache}
            result = model(input_ids=ids, use_cache=True, return_dict=True, **given)
            cache = result[engine.hook.cache_argument]
            found.append(result.logits[0, -1])
    prefix_cache = engine.prefix_cache()
    texts, first = prefix_cache.extend(prefix_cache.prefill([prompt[:-1]]), [prompt[-1:]], [1])
    masked = texts[0].edited(*CacheEdits.of(structure.shape, cached, budget).question)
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
    return memo(engine.memos, "cached", partial(_cached_layers, engine))


def _cached_layers(engine: Engine) -> dict[int, Cached]:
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
        widths = keys.shape[-1], values.shape[-1]
        found[layer.index] = Cached(layer.kv_heads, widths, keys.itemsize, window and window - 1)
    return found
