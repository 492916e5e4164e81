"""The one attention tap: our function in transformers' attention and mask interfaces."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from locos._errors import UnsupportedModelError
from locos._model.attention.kernels import wide_products
from locos._model.attention.tiles import FEW_ROWS, Tiler, attend_by_group, grouped

_UNDERSTOOD = {"scaling", "softcap", "s_aux", "dropout"}
# Some models hand all of their own arguments on to attention.
_UNDERSTOOD |= {"position_ids", "cache_position", "logits_to_keep"}


@dataclass(frozen=True)
class AttentionCall:
    """What one layer attended with: after norms, RoPE and the cache, before GQA repetition."""

    module: nn.Module
    query: Tensor  # [1, H, Q, D]
    key: Tensor  # [1, KV, K, D]
    value: Tensor  # [1, KV, K, Dv]
    mask: Tensor | None  # additive [1, 1 or H, Q, K]; None is plain causality
    options: dict[str, Any]
    output: Tensor  # [1, Q, H, Dv]


@dataclass(frozen=True)
class Layout:
    """Where the cached and the new tokens stand in their texts. The new ones come last."""

    positions: Tensor  # [K]
    # [Q, K]: whether a key is in the same text as a new token. None: there is one text.
    related: Tensor | None = None


class Tap:
    """Runs a model with attention in view. Use it through ``tapped``."""

    def __init__(self, model: PreTrainedModel) -> None:
        self.model = model
        self.device = input_device(model)
        # Sees every attention call, and may return another output for it.
        self.listener: Callable[[AttentionCall], Tensor | None] | None = None
        # The position of the first token in the latest call of forward.
        self.first_position = 0
        self.fused = bool(model._supports_sdpa)
        # The most tokens in one forward call of a prefill.
        self.rows = 512 if self.device.type == "cpu" else 2048
        self.layout: Layout | None = None
        self._tiler = Tiler()
        # The argument was renamed, and a wrong name is swallowed without an error.
        arguments = inspect.signature(model.forward).parameters
        self._cache_argument = "cache" if "cache" in arguments else "past_key_values"

    def forward(
        self, tokens: list[int], cache: Any, layout: Layout, logits: int | Tensor = 1
    ) -> tuple[Tensor, Any]:
        """The logits of the chosen rows (an int takes the last ones), and the cache."""
        positions = layout.positions[-len(tokens) :]
        # Given an int, some models also drop the other rows from their upper layers.
        rows = torch.arange(len(tokens))[-logits:] if isinstance(logits, int) else logits
        self.layout, self.first_position = layout, int(positions[0])
        try:
            result = self.model(
                input_ids=torch.tensor([tokens], device=self.device),
                position_ids=positions[None].to(self.device),
                use_cache=True,
                logits_to_keep=rows,
                return_dict=True,
                **{self._cache_argument: cache},
            )
        finally:
            self.layout = None
            self._tiler.forget()
        kept = result.logits[0]
        if len(kept) == len(tokens):  # Some models ignore logits_to_keep.
            kept = kept[rows]
        return kept.float(), result.get(self._cache_argument)

    @contextmanager
    def listening(self, listener: Callable[[AttentionCall], Tensor | None]) -> Iterator[None]:
        previous, self.listener = self.listener, listener
        try:
            yield
        finally:
            self.listener = previous

    def make_mask(self, **request: Any) -> Tensor | None:
        layout, device = self.layout, request["device"]
        # A model that never meets sdpa may count on having a mask.
        may_skip = self.fused and request.get("allow_is_causal_skip", True)
        if layout is None or layout.related is None:
            request["allow_is_causal_skip"] = may_skip
            visible = sdpa_mask(**request)
        else:
            # The model's own rule (causal, sliding, chunked), applied to positions in the text.
            keys = layout.positions.to(device)[None, None, None]
            rows = keys[..., -len(layout.related) :].mT
            first = keys.new_zeros(1, 1, 1, 1)
            visible = request["mask_function"](first, first, rows, keys) & layout.related.to(device)
            is_square = rows.numel() == keys.numel()
            if may_skip and is_square and visible.equal(torch.ones_like(visible).tril()):
                return None
        return None if visible is None else _additive(visible, request["dtype"])

    def attend(
        self,
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | None,
        **options: Any,
    ) -> tuple[Tensor, None]:
        mask = self._full_mask(module, query, key, attention_mask, options.pop("indices", None))
        _refuse_unknown(options)
        # sdpa raises on a soft-cap, but silently drops sinks.
        if options.get("softcap") is not None or options.get("s_aux") is not None:
            self.fused = False
        if self.fused and mask is not None and query.is_cpu:
            output = self._tiler.attend(query, key, value, mask, options.get("scaling"))
        elif self.fused and mask is not None and query.shape[2] <= FEW_ROWS:
            by_group = grouped(mask, query.shape[1] // key.shape[1])
            output = attend_by_group(query, key, value, by_group, options.get("scaling"))
        elif self.fused:
            output, _ = sdpa_attention_forward(module, query, key, value, mask, **options)
        else:
            eager = _own_eager_attention(module)
            output, _ = eager(module, query, key, value, explicit_mask(mask, query, key), **options)
        if self.listener is not None:
            changed = self.listener(AttentionCall(module, query, key, value, mask, options, output))
            output = output if changed is None else changed
        return output, None

    def _full_mask(
        self, module: nn.Module, query: Tensor, key: Tensor, mask: Tensor | None, top: Tensor | None
    ) -> Tensor | None:
        """The model's mask, less the keys that sparse attention (``top``) omits."""
        rows, keys = query.shape[2], key.shape[2]
        omitted = [] if top is None else [_unselected(top, keys)]
        # With fewer rows than keys, sdpa's own causality would align them at the top.
        if mask is None and not omitted and rows in (1, keys):
            return None
        mask = explicit_mask(mask, query, key)
        for hidden in omitted:
            mask = mask.masked_fill(hidden.to(mask.device), _floor(mask.dtype))
        return mask


@contextmanager
def tapped(model: PreTrainedModel) -> Iterator[Tap]:
    """Route the text model's attention through a Tap, and leave no trace afterwards."""
    tap = Tap(model)
    name = f"locos{id(tap)}"
    with ExitStack() as undo:
        # A name that the mask interface does not know gets no mask at all, without a warning.
        for interface, function in (
            (AttentionInterface, tap.attend),
            (AttentionMaskInterface, tap.make_mask),
        ):
            interface.register(name, function)
            undo.callback(interface._global_mapping.pop, name)
        undo.enter_context(attending_with(model, name))
        undo.enter_context(evaluating(model))
        undo.enter_context(wide_products(model))
        yield tap


@contextmanager
def attending_with(model: PreTrainedModel, name: str) -> Iterator[None]:
    # The public setter would validate the name, and change a vision tower too.
    config = model.config.get_text_config(decoder=True)
    before, config._attn_implementation_internal = config._attn_implementation_internal, name
    try:
        yield
    finally:
        config._attn_implementation_internal = before


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    training = [module for module in model.modules() if module.training]
    try:
        for module in training:
            module.training = False
        # A cache that was filled in inference mode could not be differentiated through.
        with torch.inference_mode(False), torch.no_grad():
            yield
    finally:
        for module in training:
            module.training = True


def input_device(model: Any) -> torch.device:
    device = next(model.get_input_embeddings().parameters(), torch.empty(0)).device
    # Offloaded weights lie on "meta"; accelerate moves the inputs to where they will run.
    return torch.device("cpu") if device.type == "meta" else device


def explicit_mask(mask: Tensor | None, query: Tensor, key: Tensor) -> Tensor:
    """The additive mask, with plain causality written out."""
    rows, keys = query.shape[2], key.shape[2]
    if mask is None:
        mask = torch.ones(1, 1, rows, keys, dtype=torch.bool, device=query.device).tril(keys - rows)
    return _additive(mask, query.dtype) if mask.dtype == torch.bool else mask


def _additive(visible: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, _floor(dtype))


def _unselected(top: Tensor, keys: int) -> Tensor:
    """From each row's chosen keys [1, (H,) Q, k], where an index out of range is padding."""
    chosen = top.long().where((top >= 0) & (top < keys), keys)
    unselected = chosen.new_ones(*top.shape[:-1], keys + 1, dtype=torch.bool)
    return unselected.scatter_(-1, chosen, False)[..., :keys]


def _floor(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).min


def _refuse_unknown(options: dict[str, Any]) -> None:
    for name, option in options.items():
        if name not in _UNDERSTOOD and isinstance(option, Tensor | float):
            raise UnsupportedModelError(
                f"Its attention takes an unknown score modifier, `{name}`, so the attention "
                "weights cannot be rebuilt."
            )


def _own_eager_attention(module: nn.Module) -> Callable[..., tuple[Tensor, Any]]:
    # "eager" is not in the registry: each modelling file has its own.
    for owner in type(module).__mro__:
        if eager := getattr(inspect.getmodule(owner), "eager_attention_forward", None):
            return eager
    raise UnsupportedModelError(
        f"{type(module).__name__} supports neither sdpa nor a standard eager attention function."
    )
