"""The attention hook: our function in transformers' attention interface.

Every attention call goes through ``AttentionHook.attend``. It splits the call into tiles, applies
the edits that change what a head sees, and shows the result to observers. ``Replace`` edits, and so
ablations, act on a module's input or output instead: ``AttentionHook.forward`` hooks them in.
"""

import copy
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import (
    AttentionInterface,
    AttentionMaskInterface,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.masking_utils import causal_mask_function, sdpa_mask

from locos._errors import UnsupportedModelError
from locos._model.edits import (
    BatchEdits,
    Edits,
    Masks,
    Quantise,
    RoundedTile,
    heads_by_masks,
    hidden_keys,
    replacing,
)
from locos._model.kernels import (
    BatchedLayout,
    HeadGroup,
    Layout,
    LazyMask,
    Tile,
    TreeLayout,
    additive,
    dense_tile,
    explicit_mask,
    fused_attention,
    unstacked,
    wide_products,
)
from locos._model.loading import input_device
from locos._model.modules import (
    Layer,
    replaced,
    sample_tokens,
    straight_through,
    without_cudnn_attention,
)

_KNOWN_OPTIONS = {"scaling", "softcap", "s_aux", "dropout"}
# Some models hand all of their own arguments on to attention.
_KNOWN_OPTIONS |= {"position_ids", "cache_position", "logits_to_keep"}
# The most edited masks that a tile caches for later layers. Each is as large as one head's scores.
_KEPT_MASKS = 8


@dataclass(frozen=True)
class AttentionCall:
    """One layer's attention call: after norms, RoPE and the KV cache, before GQA repetition."""

    module: nn.Module
    query: Tensor  # [B, H, Q, D]; B is 1 unless long replies are decoded
    key: Tensor  # [B, KV, K, D]
    value: Tensor  # [B, KV, K, Dv]
    mask: Any  # additive [1, 1 or H, Q, K], or a LazyMask; None is plain causality
    options: dict[str, Any]
    output: Tensor  # [B, Q, H, Dv]
    tiles: list[Tile]
    # The query and the mask are from before these edits, and the output from after them.
    edits: BatchEdits | None

    def sequence_tile(self, rows: slice, length: int) -> Tile:
        """The tile of the ``rows`` that end one sequence of ``length`` tokens."""
        if isinstance(self.mask, LazyMask):
            return self.mask.sequence_tile(self.key, rows)
        return dense_tile(self.query, self.key, self.mask, length, rows)


class AttentionHook:
    """Runs a model with our attention function in place. Get one from ``hooked_attention``."""

    def __init__(self, model: PreTrainedModel) -> None:
        self.model = model
        self.device = input_device(model)
        # By attention module. Empty until the model's structure is known; edits need it.
        self.layers: dict[nn.Module, Layer] = {}
        self.observers: list[Callable[[AttentionCall], None]] = []
        self._edits: BatchEdits | None = None
        self._head_group = cache(HeadGroup)
        # Whether attention runs in sdpa's fused kernels, and not in the model's eager function.
        self.fused = bool(model._supports_sdpa)
        # The most tokens in one forward call of a prefill.
        self.rows = 1024 if self.device.type == "cpu" else 2048
        # Set only during a call of ``forward``.
        self.layout: Layout | None = None
        # The argument was renamed, and a wrong name is swallowed without an error.
        arguments = inspect.signature(model.forward).parameters
        self.cache_argument = "cache" if "cache" in arguments else "past_key_values"

    def forward(
        self,
        tokens: list[int],
        cache: Any,
        layout: Layout,
        logits: int | list[int] = 1,
        edits: Sequence[Edits] = (),
    ) -> tuple[Tensor, Any]:
        """One forward call. Returns the logits of some rows, and the model's KV cache.

        ``logits`` lists those rows, or counts the last ones. ``edits`` has an entry for each
        sequence in the layout.
        """
        positions = layout.positions[-len(tokens) :]
        batch = layout.batch(len(tokens))
        # Stacked, so that one transfer takes both to the device.
        inputs = torch.stack([torch.tensor(tokens), positions.flatten()]).view(2, batch, -1)
        # logits_to_keep gets a list. Given an int, some models drop the other rows from their upper
        # layers too; a tensor would be moved to the first device, and fail on the last.
        rows = [*range(inputs.shape[2])][-logits:] if isinstance(logits, int) else logits
        input_ids, position_ids = inputs.to(self.device)
        self.layout = layout
        try:
            hooks: Any = nullcontext()
            if any(edits):
                sequences = zip(layout.rows(len(tokens)), edits, strict=True)
                self._edits = BatchEdits(self.layers.values(), sequences, inputs[1])
                hooks = replacing(self.layers.values(), self._edits.replacements)
            with hooks:
                result = self.model(
                    input_ids=input_ids,
                    position_ids=position_ids,
                    use_cache=True,
                    logits_to_keep=rows,
                    return_dict=True,
                    **{self.cache_argument: cache},
                )
        finally:
            self.layout = self._edits = None
        kept = result.logits
        if kept.shape[1] > len(rows):  # Some models ignore logits_to_keep.
            kept = kept[:, rows]
        return kept.flatten(0, 1).float(), result.get(self.cache_argument)

    def sample_logits(self, length: int) -> Tensor:
        """The logits of a fixed arbitrary text, from a forward call without a cache."""
        tokens = torch.tensor([sample_tokens(self.model, length)], device=self.device)
        return self.model(input_ids=tokens, use_cache=False, return_dict=True).logits

    @contextmanager
    def observing(self, observer: Callable[[AttentionCall], None]) -> Iterator[None]:
        """Call ``observer`` after each attention call in the block.

        With gradients on, a call's keys, values and output are graph nodes of that call alone.
        """
        self.observers.append(observer)
        try:
            yield
        finally:
            self.observers.remove(observer)

    def make_mask(self, **request: Any) -> Tensor | LazyMask | None:
        """Our function in transformers' mask interface. None stands for plain causality."""
        if isinstance(self.layout, TreeLayout | BatchedLayout):
            return LazyMask(self.layout, request)
        # A model without sdpa support may rely on getting a mask.
        may_skip = self.fused and request.get("allow_is_causal_skip", True)
        if may_skip and self.layout and request["mask_function"] is causal_mask_function:
            return None
        request["allow_is_causal_skip"] = may_skip
        visible = sdpa_mask(**request)
        return None if visible is None else additive(visible, request["dtype"])

    def attend(
        self,
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Any,
        **options: Any,
    ) -> tuple[Tensor, None]:
        """Our function in transformers' attention interface."""
        if len(query) > len(key):  # The sequences of a stacked layout share one cache.
            output, _ = self.attend(module, unstacked(query), key, value, attention_mask, **options)
            return output[0].unflatten(0, (len(query), -1)), None
        mask = sparse_mask(attention_mask, options.pop("indices", None), query, key)
        refuse_unknown(options)
        # sdpa raises on a soft-cap, but silently drops sinks.
        if options.get("softcap") is not None or options.get("s_aux") is not None:
            self.fused = False
        if isinstance(mask, LazyMask):
            tiles = mask.tiles(key)
        else:
            mask = None if mask is None else explicit_mask(mask, query, key)
            end = len(self.layout.positions) if self.layout else key.shape[2]
            tiles = [dense_tile(query, key, mask, end, slice(None))]
        if self.observers and torch.is_grad_enabled():
            key, value = _alias(key), _alias(value)
        call = AttentionCall(module, query, key, value, mask, options, query, tiles, self._edits)
        if call.edits is None:
            output = self._plain(call, query)
        else:
            attend = partial(self._masked, call)
            output = call.edits.attention(self.layers[module].index, query, attend)
        for observer in self.observers:
            observer(replace(call, output=output))
        return output, None

    def _plain(self, call: AttentionCall, queries: Tensor) -> Tensor:
        parts = []
        for tile in call.tiles:
            query, key, value = queries[:, :, tile.rows], tile.of(call.key), tile.of(call.value)
            if self.fused:
                mask = tile.grouped(query.shape[1] // key.shape[1])
                part = fused_attention(query, key, value, mask, call.options.get("scaling"))
                parts.append(part.transpose(1, 2))
            else:
                eager, mask = eager_function(call.module), explicit_mask(tile.mask, query, key)
                parts.append(eager(call.module, query, key, value, mask, **call.options)[0])
        return torch.cat(parts, dim=1) if len(parts) > 1 else parts[0].contiguous()

    def _masked(self, call: AttentionCall, query: Tensor, masks: Masks) -> Tensor:
        """Attention under edits that hide or round keys."""
        layer = self.layers[call.module]
        output = masked_attention(layer, call, query, masks, self._head_group) if masks else None
        # If the masks change nothing, run the unedited call, so that not even the rounding differs.
        return self._plain(call, query) if output is None else output


def masked_attention(
    layer: Layer,
    call: AttentionCall,
    query: Tensor,
    masks: Masks,
    head_group: Callable[..., HeadGroup],
) -> Tensor | None:
    """None if the masks change nothing. Heads with the same masks attend together."""
    parts = [
        (heads, tile, _narrowed(tile, head_masks, query))
        for head_masks, heads in heads_by_masks(masks, layer).items()
        for tile in call.tiles
    ]
    if not any(narrowed for *_, narrowed in parts):
        return None
    output = query.new_empty(len(query), query.shape[2], layer.heads, call.value.shape[-1])
    for heads, whole_tile, narrowed in parts:
        group = head_group(layer.heads, layer.kv_heads, tuple(heads))
        tile = narrowed.tile if isinstance(narrowed, RoundedTile) else narrowed or whole_tile
        key, value = (group.cached(tile.of(states)) for states in (call.key, call.value))
        if isinstance(narrowed, RoundedTile):
            narrowed.round(key, value)
        part = group.attend(query[:, :, tile.rows], key, value, tile.mask, call.options)
        group.place(part, output[:, tile.rows])
    return output


def _narrowed(tile: Tile, masks: Masks, query: Tensor) -> Tile | RoundedTile | None:
    """The tile under the masks, or None if they change none of its keys."""
    if masks and masks not in tile.narrowed:
        if len(tile.narrowed) == _KEPT_MASKS:
            tile.narrowed.clear()
        rows, rounds = query[:, :, tile.rows], any(isinstance(m.edit, Quantise) for m in masks)
        rounded = RoundedTile.of(tile, masks, rows) if rounds else None
        tile.narrowed[masks] = rounded or tile.without(hidden_keys(masks, tile), rows)
    return tile.narrowed.get(masks)


def _alias(tensor: Tensor) -> Tensor:
    """Layers may share their keys, and each needs the gradient of its own use of them."""
    return tensor.view_as(tensor) if tensor.requires_grad else tensor.detach().requires_grad_()


@contextmanager
def hooked_attention(model: PreTrainedModel) -> Iterator[AttentionHook]:
    """Route the attention of a ``replica`` through a new ``AttentionHook``."""
    hook = AttentionHook(model)
    # glibc keeps freed memory only up to twice the largest block that it has freed, of at most
    # 32 MiB. Without one, every layer's activations go back to the system and are faulted in again.
    bytes(31 << 20)
    with (
        attending_as(model, f"locos{id(hook)}", hook.attend, hook.make_mask),
        wide_products(model),
        straight_through(model),
        without_cudnn_attention(),
    ):
        yield hook


@contextmanager
def attending_as(
    model: PreTrainedModel, name: str, attend: Callable[..., Any], make_mask: Callable[..., Any]
) -> Iterator[None]:
    """Register an attention implementation and make the model use it, for the block."""
    with ExitStack() as undo:
        # A name that the mask interface does not know gets no mask at all, without a warning.
        for interface, function in (
            (AttentionInterface, attend),
            (AttentionMaskInterface, make_mask),
        ):
            interface.register(name, function)
            undo.callback(interface._global_mapping.pop, name)
        undo.enter_context(attending_with(model, name))
        yield


def attention_name(model: Any) -> str | None:
    return model.config.get_text_config(decoder=True)._attn_implementation


def attending_with(model: PreTrainedModel, name: str) -> AbstractContextManager[None]:
    """Make the model use a registered attention implementation, for the block."""
    # The public setter would validate the name, and change a vision tower too.
    config = model.config.get_text_config(decoder=True)
    return replaced(config, "_attn_implementation_internal", name)


@contextmanager
def own_config(model: nn.Module) -> Iterator[None]:
    """Give the model a copy of its config, which names its attention and may be shared."""
    copies: dict[int, Any] = {}
    with ExitStack() as undo:
        for module in model.modules():
            if isinstance(config := vars(module).get("config"), PreTrainedConfig):
                undo.enter_context(replaced(module, "config", copy.deepcopy(config, copies)))
        yield


def sparse_mask(mask: Any, top: Tensor | None, query: Tensor, key: Tensor) -> Any:
    """Sparse attention sees only the keys ``top`` [B, (H,) Q, k]. One out of range is padding."""
    if top is None:
        return mask
    mask, keys = explicit_mask(mask, query, key), key.shape[2]
    chosen = top.long().where((top >= 0) & (top < keys), keys).view(len(top), -1, *top.shape[-2:])
    unselected = chosen.new_ones(*chosen.shape[:-1], keys + 1, dtype=torch.bool)
    unselected = unselected.scatter_(-1, chosen, False)[..., :keys]
    return mask.masked_fill(unselected, torch.finfo(mask.dtype).min)


def refuse_unknown(options: dict[str, Any]) -> None:
    for name, option in options.items():
        if name not in _KNOWN_OPTIONS and isinstance(option, Tensor | float):
            raise UnsupportedModelError(
                f"Its attention takes an unknown score modifier, `{name}`, so the attention "
                "weights cannot be rebuilt."
            )


def eager_function(module: nn.Module) -> Callable[..., tuple[Tensor, Any]]:
    # "eager" is not in the registry: each modelling file has its own.
    for owner in type(module).__mro__:
        if eager := getattr(inspect.getmodule(owner), "eager_attention_forward", None):
            return eager
    raise UnsupportedModelError(
        f"{type(module).__name__} supports neither sdpa nor a standard eager attention function."
    )
