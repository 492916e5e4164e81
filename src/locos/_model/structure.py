"""Finding a model's parts from a traced forward pass, with no list of class names."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from locos._errors import LocosError, UnsupportedModelError
from locos._heads import Shape
from locos._model.attention import AttentionCall, AttentionHook
from locos._model.modules import (
    HookPoint,
    Layer,
    ModuleCall,
    fit_scale,
    hooked,
    is_norm,
    is_plain_linear,
    is_quantised,
    recording,
    relative_error,
    same,
    weight_matrix,
)

# Columns from one head's query to the next, in query widths: [Q, K, V], [q, gate], [q, k, v].
_STRIDES = (1, 2, 3)

# The relative error that rounding alone can leave between two routes to one tensor.
_TOLERANCES = {torch.float16: 0.03, torch.bfloat16: 0.15}
_FULL_PRECISION_TOLERANCE = 5e-4
_QUANTISED_TOLERANCE = 0.15


@dataclass(frozen=True)
class Ending:
    """What lies between the last block and the unembedding."""

    norm: nn.Module | None
    # Several residual streams are weighted and summed, channel by channel (hyper-connections).
    merges_streams: bool = False


@dataclass(frozen=True)
class Structure:
    """A map of the model's modules."""

    blocks: list[nn.Module]
    layers: list[Layer]  # those with softmax attention
    ending: Ending
    unembedding: nn.Module
    # The largest relative error that the checks put down to rounding.
    tolerance: float
    # Each part's call in the traced pass, which can be repeated to test the part.
    calls: dict[nn.Module, ModuleCall]

    @cached_property
    def shape(self) -> Shape:
        counts = {layer.index: (layer.heads, layer.kv_heads) for layer in self.layers}
        query, kv = zip(*(counts.get(i, (0, 0)) for i in range(len(self.blocks))), strict=True)
        return Shape(query, kv)

    def matrix(self, module: nn.Module, rows: Tensor | None = None) -> Tensor:
        return weight_matrix(module, self.input_of(module), rows)

    def input_of(self, module: nn.Module) -> Tensor:
        tensor = self.calls[module].input
        assert tensor is not None
        return tensor


class NotFiniteError(LocosError):
    """Whoever opened the engine knows the model, and adds the cause."""


def require_finite(tensor: Tensor, what: str) -> None:
    if not tensor.isfinite().all():
        raise NotFiniteError(f"The model produced NaN or infinity in its {what}.")


def unwrap(model: nn.Module) -> PreTrainedModel:
    """The transformers model inside a PEFT, compile or data-parallel wrapper."""
    modules = model.modules() if isinstance(model, nn.Module) else ()
    inner = next((module for module in modules if isinstance(module, PreTrainedModel)), None)
    if inner is None:
        raise UnsupportedModelError(f"{type(model).__name__} is not a transformers model.")
    if getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", False):
        raise UnsupportedModelError("Its adapter adds virtual tokens, which no text accounts for.")
    if inner.config.is_encoder_decoder:
        raise UnsupportedModelError("It is an encoder-decoder model; locos measures decoders only.")
    if inner.get_output_embeddings() is None:
        raise UnsupportedModelError("It has no unembedding; load it with AutoModelForCausalLM.")
    if any(type(module).__name__ == "QuantizedKVCache" for module in inner.modules()):
        raise UnsupportedModelError(
            "Its checkpoint quantises the KV cache. In config.json, set kv_cache_scheme to null."
        )
    if any(type(parameter.data).__name__ == "DTensor" for parameter in inner.parameters()):
        raise UnsupportedModelError("It is tensor-parallel; split it with device_map instead.")
    return inner


def discover(hook: AttentionHook) -> Structure:
    """Trace one forward pass and find the model's parts in it, or refuse the model."""
    model = hook.model
    heads = getattr(model.config.get_text_config(decoder=True), "num_attention_heads", 0)
    # The token axis is told from the head axis by its length, so the two must differ.
    length = 5 if heads == 7 else 7
    observed: list[tuple[int, AttentionCall]] = []
    with (
        recording(model.modules()) as trace,
        hook.observing(lambda attended: observed.append((len(trace), attended))),
    ):
        logits = hook.sample_logits(length)
    if not observed:
        raise UnsupportedModelError(
            "No layer uses transformers' attention interface: it is a pure state-space or "
            "recurrent model, or it computes attention in code of its own."
        )
    require_finite(logits, "logits")
    calls = {call.module: call for call in trace}
    attentions = [attended.module for _, attended in observed]
    blocks = _blocks(model, attentions)
    _require_every_attention_once(blocks, attentions)
    for _, attended in observed:
        _require_causal_over_tokens(attended, length)
    layers = [
        _layer(hook, blocks, calls, trace[:at], trace[at:], attended) for at, attended in observed
    ]
    hook.layers = {layer.attention: layer for layer in layers}
    # Blocks that attend to an image are skipped on text.
    stack = [calls[block] for block in blocks if block in calls]
    unembedding = model.get_output_embeddings()
    tolerance = _tolerance(layers, calls)
    ending = _find_ending(trace, stack[-1], calls.get(unembedding), tolerance)
    # The structure is memoised, so keep only the calls that are used again.
    used = {model, unembedding, ending.norm, *blocks}
    used.update(part for x in layers for part in (x.attention, x.output.module, x.post_norm))
    calls = {module: call for module, call in calls.items() if module in used}
    return Structure(blocks, layers, ending, unembedding, tolerance, calls)


def _blocks(model: nn.Module, attentions: list[nn.Module]) -> list[nn.Module]:
    for module in model.modules():
        if isinstance(module, nn.ModuleList) and set(attentions) <= set(module.modules()):
            return list(module)
    raise UnsupportedModelError("Its attention layers do not form one stack.")


def _require_every_attention_once(blocks: list[nn.Module], attentions: list[nn.Module]) -> None:
    indices = [_block_index(blocks, attention) for attention in attentions]
    if indices != sorted(set(indices)):
        raise UnsupportedModelError(
            "A layer attends more than once (differential, cross or looped attention)."
        )
    kinds = tuple(set(map(type, attentions)))
    for index, block in enumerate(blocks):
        if index not in indices and any(isinstance(part, kinds) for part in block.modules()):
            raise UnsupportedModelError(f"Layer {index} bypasses the attention interface.")


def _block_index(blocks: list[nn.Module], attention: nn.Module) -> int:
    return next(index for index, block in enumerate(blocks) if attention in set(block.modules()))


def _require_causal_over_tokens(attended: AttentionCall, tokens: int) -> None:
    if attended.key.shape[2] != tokens:
        raise UnsupportedModelError(
            "It attends to keys that are not the text's tokens (compressed or virtual ones)."
        )
    if attended.mask is not None:
        is_causal = not (attended.mask == 0).triu(1).any()
    else:
        asked = attended.options.get("is_causal")
        is_causal = getattr(attended.module, "is_causal", True) if asked is None else asked
    if not is_causal:
        raise UnsupportedModelError(
            "Its attention is bidirectional, as in an encoder; locos measures causal decoders only."
        )


def _layer(
    hook: AttentionHook,
    blocks: list[nn.Module],
    calls: dict[nn.Module, ModuleCall],
    before: list[ModuleCall],
    after: list[ModuleCall],
    attended: AttentionCall,
) -> Layer:
    """``before`` and ``after`` are the module calls that finished before and after attention."""
    index = _block_index(blocks, attended.module)
    block = blocks[index]
    if attended.value.ndim != 4 or attended.module not in calls:
        raise UnsupportedModelError(f"Layer {index} calls attention in an unknown way.")
    heads, (_, kv_heads, _, value_width) = attended.query.shape[1], attended.value.shape
    parts = set(attended.module.children())
    projections = [x for x in after if x.module in parts and _projects(x, heads * value_width)]
    if not projections:
        raise UnsupportedModelError(
            f"The attention module of layer {index} holds no single output projection."
        )
    projection, attention = projections[-1], calls[attended.module]
    query, raw_query = find_query_hook_points(
        hook, attention, attended, [call for call in before if call.module in parts]
    )
    siblings = set(block.children())
    post_norms = [
        call.module
        for call in after
        if call.module in siblings and is_norm(call.module) and same(call.input, attention.output)
    ]
    features = {
        "gated output": not same(projection.input, attended.output),
        "attention sinks": attended.options.get("s_aux") is not None,
        "soft-capped scores": attended.options.get("softcap") is not None,
        "sliding window": attended.options.get("sliding_window") is not None,
        "norm after attention": bool(post_norms),
        "norm across all queries": query != raw_query,
        "quantised or adapted projection": not is_plain_linear(projection.module),
    }
    return Layer(
        index=index,
        block=block,
        attention=attended.module,
        heads=heads,
        kv_heads=kv_heads,
        kv_bytes=(attended.key.shape[-1] + value_width) * attended.value.itemsize,
        output=HookPoint(projection.module, heads, value_width, value_width, is_input=True),
        query=query,
        raw_query=raw_query,
        post_norm=post_norms[0] if post_norms else None,
        features=tuple(name for name, present in features.items() if present),
    )


def find_query_hook_points(
    hook: AttentionHook, attention: ModuleCall, attended: AttentionCall, earlier: list[ModuleCall]
) -> tuple[HookPoint | None, HookPoint | None]:
    """The first hook point that changes one head's query alone, and the first that sets it at all.

    They differ where a norm spans the whole projection (OLMo-2): there, replacing one head's
    projection rescales all the others. Both lie before RoPE.
    """
    raw = None
    for hook_point in _candidates(attended, earlier):
        zeroed, alone = _effect_of_zeroing(hook, attention, attended, hook_point)
        raw = raw or (hook_point if zeroed else None)
        if zeroed and alone:
            return hook_point, raw
    return None, raw


def _candidates(attended: AttentionCall, earlier: list[ModuleCall]) -> Iterator[HookPoint]:
    _, heads, tokens, width = attended.query.shape
    for call in earlier:
        if not isinstance(call.result, Tensor):
            continue
        shape = tuple(call.result.shape)
        if shape == (1, tokens, heads, width):
            yield HookPoint(call.module, heads, width, width, head_axis=2)
        elif shape == (1, heads, tokens, width):
            yield HookPoint(call.module, heads, width, width, head_axis=1)
        elif len(shape) == 3:
            for stride in _STRIDES:
                if heads * width * stride <= shape[-1]:
                    yield HookPoint(call.module, heads, width, width * stride)


def _effect_of_zeroing(
    hook: AttentionHook, attention: ModuleCall, clean: AttentionCall, hook_point: HookPoint
) -> tuple[bool, bool]:
    """Zero the odd heads here: are their queries 0, and is everything else untouched?"""
    chosen = slice(1 if hook_point.heads > 1 else 0, None, 2)
    others = slice(0, None if hook_point.heads > 1 else 0, 2)
    observed: list[AttentionCall] = []

    def zero(by_head: Tensor) -> None:
        by_head[:, :, chosen] = 0

    with hook_point.visiting(zero), hook.observing(observed.append):
        attention.repeat()
    (attended,) = observed
    kept = same(attended.key, clean.key) and same(attended.value, clean.value)
    zeroed = kept and not attended.query[:, chosen].any()
    return zeroed, same(attended.query[:, others], clean.query[:, others])


def _find_ending(
    trace: list[ModuleCall],
    last_block: ModuleCall,
    unembedding: ModuleCall | None,
    tolerance: float,
) -> Ending:
    """Refuses a model that mixes the residual stream's channels before its unembedding."""
    if unembedding is not None and unembedding.input is not None:
        norms = [
            call for call in trace if is_norm(call.module) and same(call.input, last_block.output)
        ]
        final = norms[-1] if norms else last_block
        if final.output is not None and fit_scale(final.output, unembedding.input)[1] <= tolerance:
            return Ending(final.module if norms else None)
        if _merges_streams(trace[-1], last_block, unembedding):
            return Ending(None, merges_streams=True)
    raise UnsupportedModelError(
        "More than a norm lies between its last layer and its unembedding, so a head has no "
        "direct path to the logits."
    )


def _merges_streams(model: ModuleCall, last_block: ModuleCall, unembedding: ModuleCall) -> bool:
    """Zero some channels in every stream: do just those reach the unembedding as 0?"""
    streams, merged = last_block.output, unembedding.input
    assert streams is not None and merged is not None
    count, left = divmod(streams.numel(), merged.numel())
    if count < 2 or left:
        return False
    zeroed = merged[(0,) * (merged.ndim - 1)] > 0  # An irregular pattern, about half of them.
    rest = streams.reshape(-1, len(zeroed)).masked_fill(zeroed.to(streams.device), 0)
    result: Any = rest.view_as(streams)
    if isinstance(last_block.result, tuple):
        result = (result, *last_block.result[1:])
    with hooked([last_block.module], lambda *_: result), recording([unembedding.module]) as calls:
        model.repeat()
    reached = calls[0].input
    assert reached is not None
    return bool(zeroed.any()) and same(reached.flatten(0, -2).any(0), ~zeroed)


def _projects(call: ModuleCall, width: int) -> bool:
    has_weights = bool(call.module.state_dict()) and not is_norm(call.module)
    return has_weights and call.input is not None and call.input.shape[-1] == width


def _tolerance(layers: list[Layer], calls: dict[nn.Module, ModuleCall]) -> float:
    result = calls[layers[0].output.module].output
    assert result is not None
    tolerance = _TOLERANCES.get(result.dtype, _FULL_PRECISION_TOLERANCE)
    # A projection that also rounds its input is linear only roughly.
    errors = (_rounding(call) for call in calls.values() if is_quantised(call.module))
    return _QUANTISED_TOLERANCE if any(error > tolerance for error in errors) else tolerance


def _rounding(projection: ModuleCall) -> float:
    """How far f(x) + f(y) is from f(x + y) + f(0)."""
    x, f = projection.args[0], projection.module.forward
    return relative_error(f(x) + f(x.flip(-1)), f(x + x.flip(-1)) + f(0 * x))
