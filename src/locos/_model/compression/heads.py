"""Attention in some of a layer's heads, and whether a model's cache can be parted by head."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from locos._errors import UnsupportedModelError
from locos._kv import Cached
from locos._model.attention.kernels import fused_attention, grouped
from locos._model.attention.rows import attention_weights
from locos._model.attention.tap import Layout, explicit_mask
from locos._model.decoding.engine import Engine
from locos._model.structure.anatomy import Layer
from locos._model.structure.tracing import sample_tokens


class HeadGroup:
    """Some KV heads of a layer, with the query heads that they serve."""

    def __init__(self, layer: Layer, kv_heads: Sequence[int]) -> None:
        size = layer.heads // layer.kv_heads
        served = [kv * size + head for kv in kv_heads for head in range(size)]
        self._is_whole = len(kv_heads) == layer.kv_heads
        self._kv, self._queries = (cache(torch.tensor(own).to) for own in (kv_heads, served))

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


def cached_layers(engine: Engine) -> dict[int, Cached]:
    """What each attention layer caches. A model whose heads share their cache is refused."""
    tokens = sample_tokens(engine.tap.model, 2)
    _, filled = engine.tap.forward(tokens, None, Layout(torch.arange(len(tokens))))
    found = {}
    for layer in engine.anatomy.layers:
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
