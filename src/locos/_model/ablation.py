"""Replacing heads' queries or outputs."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor

from locos._ablation import Ablation
from locos._errors import UnsupportedModelError
from locos._model.structure.anatomy import Anatomy, Layer
from locos._model.structure.sites import Site

# By layer index, the calibration mean at a site: [heads, width].
Means = Mapping[int, Tensor]
# A function is asked anew in each forward call.
Tokens = slice | Callable[[], slice]


def site_of(layer: Layer, ablation: Ablation) -> Site:
    if ablation.mode.startswith("output"):
        return layer.output
    site = layer.query if ablation.isolate else layer.raw_query
    if site is None:
        raise UnsupportedModelError(
            f"One head's query cannot be singled out in layer {layer.index} of this model. "
            "Use the mode output-mean or output-zero."
        )
    return site


@contextmanager
def ablating(
    anatomy: Anatomy, ablation: Ablation, means: Means | None, tokens: Tokens = slice(None)
) -> Iterator[None]:
    """Ablate at the given tokens of every forward call in the block."""
    with ExitStack() as hooks:
        for layer in anatomy.layers:
            heads = [head.head for head in ablation.heads if head.layer == layer.index]
            if not heads:
                continue
            replacement = torch.zeros(())
            if ablation.needs_means:
                assert means is not None
                replacement = means[layer.index][heads]
            replace = partial(_replace, tokens, heads, replacement)
            hooks.enter_context(site_of(layer, ablation).visiting(replace))
        yield


def _replace(tokens: Tokens, heads: list[int], replacement: Tensor, by_head: Tensor) -> None:
    by_head[:, tokens() if callable(tokens) else tokens, heads] = replacement.to(by_head)
