"""The gradient of a function of the logits with respect to every head's output.

The text is differentiated a chunk at a time, from its end. A chunk reaches later ones only through
its keys and values, so their gradients are all that is carried, and one chunk's graph all that is
held. No parameter is touched: the gradients are those of zeros added to the heads' outputs.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from locos._model.attention.tap import AttentionCall, Layout
from locos._model.decoding.engine import Engine
from locos._model.decoding.stores import Tokens, chunk_size
from locos._model.gradient_check import differentiating

Metric = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Gradients:
    """For the rows from position ``first`` on, by attention layer: [rows, heads, width]."""

    first: int
    # The input of the output projection, and the metric's gradient with respect to it.
    outputs: list[Tensor]
    slopes: list[Tensor]


def head_gradients(
    engine: Engine, tokens: Tokens, metric: Metric, first: int = 0, logits: int = 1
) -> Iterator[Gradients]:
    """The rows from ``first`` on, in parts, the last part first.

    ``metric`` makes a scalar of the last ``logits`` rows' logits; they start at ``first`` or later.
    """
    text = _Text(engine, tokens, logits)
    if not engine.shares_cache:
        # A recurrent state would carry gradient between chunks unseen, so there is only one.
        whole = text.differentiate(0, len(tokens), metric)
        outputs, slopes = ([t[first:] for t in ts] for ts in (whole.outputs, whole.slopes))
        yield Gradients(first, outputs, slopes)
        return
    size = max(chunk_size(engine.tap), logits)
    chunks = [(max(end - size, first), end) for end in range(len(tokens), first, -size)]
    text.read(chunks[0][0], size)
    for begin, end in chunks:
        yield text.differentiate(begin, end, metric if end == len(tokens) else None)


class _Text:
    def __init__(self, engine: Engine, tokens: Tokens, logits: int) -> None:
        self._engine, self._tokens, self._logits = engine, tokens, logits
        self._cache: Any = DynamicCache() if engine.shares_cache else None
        # The later chunks' gradient with respect to each layer's keys and values.
        self._carried: list[Tensor] = []

    def read(self, end: int, size: int) -> None:
        for begin in range(0, end, size):
            self._forward(begin, min(begin + size, end))

    def differentiate(self, begin: int, end: int, metric: Metric | None) -> Gradients:
        outputs: list[Tensor] = []
        zeros: list[Tensor] = []
        attended: list[Tensor] = []

        def add_zeros(by_head: Tensor) -> None:
            zeros.append(torch.zeros_like(by_head[0], requires_grad=True))
            by_head.add_(zeros[-1])
            outputs.append(by_head[0].detach())

        with differentiating(self._engine), ExitStack() as hooks:
            for layer in self._engine.anatomy.layers:
                hooks.enter_context(layer.output.visiting(add_zeros))
            if self._cache is not None:
                self._cut_back(begin)
                hooks.enter_context(self._exposing(attended))
            logits = self._forward(begin, end, self._logits if metric else 1)
            found = torch.autograd.grad(
                [metric(logits)] if metric else attended,
                [*zeros, *attended],
                None if metric else [carried[:, :, :end] for carried in self._carried],
                # The last layer's earlier rows affect nothing.
                materialize_grads=metric is None,
            )
        self._carried = list(found[len(zeros) :])
        return Gradients(begin, outputs, list(found[: len(zeros)]))

    def _forward(self, begin: int, end: int, logits: int = 1) -> Tensor:
        tokens, layout = list(self._tokens[begin:end]), Layout(torch.arange(end))
        return self._engine.tap.forward(tokens, self._cache, layout, logits)[0]

    def _cut_back(self, length: int) -> None:
        for layer in self._cache.layers:
            if layer.get_seq_length():
                layer.keys = layer.keys.detach()[..., :length, :]
                layer.values = layer.values.detach()[..., :length, :]

    @contextmanager
    def _exposing(self, attended: list[Tensor]) -> Iterator[None]:
        """Collect each layer's keys and values, as tensors that only its attention uses."""
        tap = self._engine.tap

        def attend_again(call: AttentionCall) -> Tensor:
            # Layers may share their keys, and a gradient would then be carried once for each.
            key, value = _alias(call.key), _alias(call.value)
            attended.extend((key, value))
            return tap.output(replace(call, key=key, value=value))

        with tap.listening(attend_again):
            yield


def _alias(tensor: Tensor) -> Tensor:
    return tensor.view_as(tensor) if tensor.requires_grad else tensor.detach().requires_grad_()
