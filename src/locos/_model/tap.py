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

_UNDERSTOOD = {"scaling", "softcap", "s_aux", "dropout", "position_ids", "cache_position"}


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
        # Given a layer's attention module and the keys' positions, [H, K] keys to hide.
        self.hidden_keys: Callable[[nn.Module, Tensor], Tensor | None] | None = None
        self.fused = bool(model._supports_sdpa)
        self._layout: Layout | None = None
        # The argument was renamed, and a wrong name is swallowed without an error.
        arguments = inspect.signature(model.forward).parameters
        self._cache_argument = "cache" if "cache" in arguments else "past_key_values"

    def forward(
        self, tokens: list[int], cache: Any, layout: Layout, logits: int | Tensor = 1
    ) -> tuple[Tensor, Any]:
        """The logits of the chosen rows (an int takes the last ones), and the cache."""
        self._layout = layout
        try:
            result = self.model(
                input_ids=torch.tensor([tokens], device=self.device),
                position_ids=layout.positions[None, -len(tokens) :].to(self.device),
                use_cache=True,
                logits_to_keep=logits,
                return_dict=True,
                **{self._cache_argument: cache},
            )
        finally:
            self._layout = None
        kept = result.logits[0]
        if len(kept) == len(tokens):  # Some models ignore logits_to_keep.
            kept = kept[-logits:] if isinstance(logits, int) else kept[logits]
        return kept.float(), result.get(self._cache_argument)

    @contextmanager
    def listening(self, listener: Callable[[AttentionCall], Tensor | None]) -> Iterator[None]:
        previous, self.listener = self.listener, listener
        try:
            yield
        finally:
            self.listener = previous

    def make_mask(self, **request: Any) -> Tensor | None:
        layout, device = self._layout, request["device"]
        if layout is None or layout.related is None:
            visible = sdpa_mask(**request)
        else:
            # The model's own rule (causal, sliding, chunked), applied to positions in the text.
            keys = layout.positions.to(device)[None, None, None]
            rows = keys[..., -len(layout.related) :].mT
            first = keys.new_zeros(1, 1, 1, 1)
            visible = request["mask_function"](first, first, rows, keys) & layout.related.to(device)
            if rows.numel() == keys.numel() and visible.equal(torch.ones_like(visible).tril()):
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
        _refuse_unknown(options)
        mask = attention_mask
        # sdpa raises on a soft-cap, but silently drops sinks.
        if options.get("softcap") is not None or options.get("s_aux") is not None:
            self.fused = False
        if self.hidden_keys is not None and self._layout is not None:
            hidden = self.hidden_keys(module, self._layout.positions[-key.shape[2] :])
            if hidden is not None:
                mask = explicit_mask(mask, query, key)
                mask = mask.masked_fill(hidden[None, :, None].to(mask.device), _floor(mask.dtype))
        if self.fused:
            output, _ = sdpa_attention_forward(module, query, key, value, mask, **options)
        else:
            eager = _own_eager_attention(module)
            output, _ = eager(module, query, key, value, explicit_mask(mask, query, key), **options)
        if self.listener is not None:
            changed = self.listener(AttentionCall(module, query, key, value, mask, options, output))
            output = output if changed is None else changed
        return output, None


@contextmanager
def tapped(model: PreTrainedModel) -> Iterator[Tap]:
    """Route the text model's attention through a Tap, and leave no trace afterwards."""
    tap = Tap(model)
    name = f"locos{id(tap)}"
    config = model.config.get_text_config(decoder=True)
    with ExitStack() as undo:
        # A name that the mask interface does not know gets no mask at all, without a warning.
        for interface, function in (
            (AttentionInterface, tap.attend),
            (AttentionMaskInterface, tap.make_mask),
        ):
            interface.register(name, function)
            undo.callback(interface._global_mapping.pop, name)
        attribute = "_attn_implementation_internal"
        undo.callback(setattr, config, attribute, getattr(config, attribute))
        setattr(config, attribute, name)
        undo.enter_context(evaluating(model))
        yield tap


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    training = [module for module in model.modules() if module.training]
    try:
        for module in training:
            module.training = False
        with torch.no_grad():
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
