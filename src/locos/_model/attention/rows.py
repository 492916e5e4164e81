"""A few attention rows, rebuilt in fp32, and what each position adds to a logit."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from locos._model.attention.tap import AttentionCall, explicit_mask
from locos._model.structure.anatomy import Layer


@dataclass
class Rows:
    """One text's tapped rows in one layer. Column j is position j of that text."""

    layer: Layer
    alpha: Tensor  # [heads, rows, positions]; with sinks a row sums to less than 1
    _values: Tensor  # [KV heads, the last positions, Dv]
    # By readout, u W_O for each row and head, times the gate: [rows, heads, Dv].
    _directions: Mapping[str, Callable[[], Tensor]]
    _phi: dict[str, Tensor] = field(default_factory=dict)

    def phi(self, readout: str = "raw") -> Tensor:
        """phi_j = alpha_j * (v_j . u W_O), shaped like alpha."""
        if readout not in self._phi:
            direction = self._directions[readout]().transpose(0, 1)
            written = _grouped_product(direction, self._values.mT)
            self._phi[readout] = self.alpha * _pad_left(written, self.alpha.shape[-1])
        return self._phi[readout]

    def output(self) -> Tensor:
        """alpha @ v: [rows, heads, Dv]."""
        visible = self.alpha[..., -self._values.shape[1] :]
        return _grouped_product(visible, self._values).transpose(0, 1)


def rebuild(
    layer: Layer,
    call: AttentionCall,
    rows: slice,
    length: int,
    directions: Mapping[str, Callable[[], Tensor]],
    part: slice = slice(None),
) -> Rows:
    """A ``part`` of the call's ``rows``, which end a text of ``length`` tokens."""
    tile = call.text(rows, length)
    query, key = call.query[0, :, rows].float(), tile.of(call.key)[0].float()
    query, mask = query[:, part], explicit_mask(tile.mask, query[None], key[None])[0, :, part]
    alpha = attention_weights(_grouped_product(query, key.mT), query.shape[-1], mask, call.options)
    return Rows(layer, _pad_left(alpha, length), tile.of(call.value)[0].float(), directions)


def attention_weights(
    products: Tensor, width: int, mask: Tensor, options: Mapping[str, Any]
) -> Tensor:
    """From the products of queries and keys of this ``width``: [..., heads, rows, keys]."""
    scaling, softcap, sinks = (options.get(name) for name in ("scaling", "softcap", "s_aux"))
    scores = products * (scaling or width**-0.5)
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    scores += mask
    if sinks is not None:
        sink_scores = sinks.to(scores).view(-1, 1, 1).expand_as(scores[..., :1])
        scores = torch.cat([scores, sink_scores], dim=-1)
    return scores.softmax(-1)[..., : products.shape[-1]]


def gate(call: AttentionCall, projected: Tensor) -> Tensor:
    """The per-channel factor between attention and its projection: [rows, heads, Dv]."""
    attended = call.output[0].float()
    projected = projected.reshape(attended.shape).to(attended)
    return torch.where(attended == 0, 1.0, projected / attended)


def _grouped_product(per_head: Tensor, per_kv_head: Tensor) -> Tensor:
    """[H, R, X] @ [KV, X, Y] -> [H, R, Y], without repeating the KV heads."""
    heads, rows, width = per_head.shape
    return (per_head.reshape(len(per_kv_head), -1, width) @ per_kv_head).view(heads, rows, -1)


def _pad_left(tensor: Tensor, length: int) -> Tensor:
    # A sliding cache has dropped the early keys; no attention falls on them.
    return torch.nn.functional.pad(tensor, (length - tensor.shape[-1], 0))
