"""Ablation and cache compression as plain hooks, with each family's layout written out."""

import sys
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
from transformers import AttentionInterface, AttentionMaskInterface, DynamicCache
from transformers.masking_utils import eager_mask

from support import oracle

HEADS = 4
# The module that gives the queries, a query's width, and the columns from one to the next.
_QUERIES = {
    "qwen3-next": ("q_proj", 16, 32),
    "qwen3.5": ("q_proj", 16, 32),
    "qwen4": ("q_proj", 16, 32),
    "olmo2": ("q_norm", 16, 16),
    "olmo3": ("q_norm", 16, 16),
    "phi3": ("qkv_proj", 16, 16),
    "phi3-longrope": ("qkv_proj", 8, 8),
    "gpt2": ("c_attn", 8, 8),
    "gpt-neox": ("query_key_value", 8, 24),
    "deepseek-v2": ("q_proj", 14, 14),
    "deepseek-v3": ("q_b_proj", 14, 14),
    "deepseek-v3.2": ("q_b_proj", 14, 14),
}
_OUTPUTS = {"gpt2": "c_proj", "gpt-neox": "dense"}


def attentions(model):
    """By layer, the text model's softmax attention module."""
    return {
        int(name.split(".")[-2]): module
        for name, module in model.get_decoder().named_modules()
        if name.endswith((".self_attn", ".attn", ".attention"))
    }


def output_projection(attention, family):
    return getattr(attention, _OUTPUTS.get(family, "o_proj"))


@contextmanager
def ablated(model, family, heads, mode, means=None, first=0):
    """Ablate from position ``first`` on, in forward calls over whole texts."""

    def replace(layer, head, columns):
        if (layer, head) in heads:
            columns[first:] = means[layer, head] if mode.endswith("mean") else 0

    with _visiting(model, family, mode, replace):
        yield


@torch.no_grad()
def means(model, family, mode, texts):
    """By head, the mean over each text's positions, and then over the texts."""
    found = {}

    def add(layer, head, columns):
        found[layer, head] = found.get((layer, head), 0) + columns.mean(0) / len(texts)

    with _visiting(model, family, mode, add):
        for tokens in texts:
            oracle.logits(model, tokens)
    return found


@contextmanager
def streaming(model, kv_heads, sink, recent, *turns):
    """Each turn is a range of rows that are read in one call; every other row has its own call.

    A row of these KV heads sees the first ``sink`` tokens, the ``recent`` ones before its call,
    and those of its call.
    """
    layers = {module: layer for layer, module in attentions(model).items()}
    config = model.config.get_text_config(decoder=True)
    size = HEADS // (getattr(config, "num_key_value_heads", None) or HEADS)

    def hide(module, args, kwargs):
        mask = kwargs["attention_mask"].repeat(1, HEADS, 1, 1)
        heads = [head for head in range(HEADS) if (layers[module], head // size) in kv_heads]
        for row in range(mask.shape[2]):
            call = next((turn.start for turn in turns if row in turn), row)
            mask[0, heads, row, sink : max(call - recent, 0)] = -torch.inf
        return args, kwargs | {"attention_mask": mask}

    with oracle.eager(model), ExitStack() as hooks:
        for module in layers:
            hooks.enter_context(module.register_forward_pre_hook(hide, with_kwargs=True))
        yield


def _rounded(states, bits, dim):
    """Evenly spaced levels from the least to the greatest. 4 bits store them in half precision."""
    stored = torch.float16 if bits == 4 else torch.float32
    low = states.amin(dim, True).to(stored).float()
    step = ((states.amax(dim, True) - low) / (2**bits - 1)).to(stored).float()
    return low + step * ((states - low) / step).round().clamp(0, 2**bits - 1)


@contextmanager
def quantised(model, kv_heads, sink, recent, bits, *turns):
    """As ``streaming``. In layers with no window, the other heads see far tokens in ``bits``.

    Those are the whole blocks of 64 after the sink that a streaming head would not see.
    """
    config = model.config.get_text_config(decoder=True)
    slides = DynamicCache(config=config).is_sliding

    def attend(module, query, key, value, mask, **options):
        eager, rows = sys.modules[type(module).__module__].eager_attention_forward, []
        size, length = query.shape[1] // key.shape[1], key.shape[2]
        kept = [kv for kv in range(key.shape[1]) if (module.layer_idx, kv) not in kv_heads]
        far_keys, far_values = key.clone(), value.clone()
        for at in range(sink, 0 if slides[module.layer_idx] else length - 63, 64):
            far_keys[:, kept, at : at + 64] = _rounded(key[:, kept, at : at + 64], bits, 2)
            far_values[:, kept, at : at + 64] = _rounded(value[:, kept, at : at + 64], bits, 3)
        mask = mask.repeat(1, query.shape[1], 1, 1)
        streams = [head for head in range(query.shape[1]) if head // size not in kept]
        for row in range(length):
            edge = max(next((turn.start for turn in turns if row in turn), row) - recent, sink)
            mask[0, streams, row, sink:edge] = -torch.inf
            end = sink + (edge - sink) // 64 * 64
            pairs = (far_keys, key), (far_values, value)
            seen = (torch.cat([far[:, :, :end], near[:, :, end:]], 2) for far, near in pairs)
            own = slice(row, row + 1)
            rows.append(eager(module, query[:, :, own], *seen, mask[:, :, own], **options)[0])
        return torch.cat(rows, 1), None

    AttentionInterface.register("by_hand", attend)
    AttentionMaskInterface.register("by_hand", eager_mask)
    with mock.patch.object(config, "_attn_implementation_internal", "by_hand"):
        yield


@contextmanager
def _visiting(model, family, mode, visit):
    name, width, stride = _QUERIES.get(family, ("q_proj", 16, 16))

    def edited(layer, tensor, width, stride):
        tensor = tensor.clone()
        for head in range(HEADS):
            visit(layer, head, tensor[0, :, head * stride : head * stride + width])
        return tensor

    with ExitStack() as hooks:
        for layer, attention in attentions(model).items():

            def on_query(_module, _args, result, layer=layer):
                return edited(layer, result, width, stride)

            def on_output(_module, args, layer=layer):
                each = args[0].shape[-1] // HEADS
                return edited(layer, args[0], each, each)

            if mode.startswith("query"):
                hooks.enter_context(getattr(attention, name).register_forward_hook(on_query))
            else:
                projection = output_projection(attention, family)
                hooks.enter_context(projection.register_forward_pre_hook(on_output))
        yield


@contextmanager
def blinded(model, heads, positions, first=0):
    """From position ``first`` on, these query heads cannot see ``positions``."""
    layers = {module: layer for layer, module in attentions(model).items()}

    def hide(module, args, kwargs):
        mask = kwargs["attention_mask"].expand(-1, HEADS, -1, -1).clone()
        for layer, head in heads:
            if layer == layers[module]:
                mask[0, head, first:, list(positions)] = -torch.inf
        return args, kwargs | {"attention_mask": mask}

    with oracle.eager(model), ExitStack() as hooks:
        for module in layers:
            hooks.enter_context(module.register_forward_pre_hook(hide, with_kwargs=True))
        yield
