"""Replacing or scaling heads' queries or outputs."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from locos._ablation import Ablation
from locos._errors import UnsupportedModelError
from locos._heads import Head
from locos._model.anatomy import Anatomy, Layer, Site

# By layer index, the calibration mean at a site: [heads, width].
Means = Mapping[int, Tensor]
# Some tokens of a forward call: the same in every text of a batch, or a mask [batch, tokens].
Chosen = slice | Tensor
# A function is asked anew in each forward call.
Tokens = Chosen | Callable[[], Chosen]


@dataclass(frozen=True, eq=False)
class Edit:
    """Some heads of one layer, whose values at a site are replaced, or else multiplied."""

    layer: Layer
    site: Site
    heads: Tensor
    replacement: Tensor | None = None
    factor: float | Tensor = 1.0

    @property
    def key(self) -> str:
        """All that it does, to tell results under it from others."""
        parts = self.layer.index, self.site, self.heads, self.replacement, self.factor
        return repr([part.tolist() if isinstance(part, Tensor) else part for part in parts])

    def apply(self, tokens: Tokens, by_head: Tensor) -> None:
        chosen, heads = tokens() if callable(tokens) else tokens, self.heads.to(by_head.device)
        where = slice(None), chosen if isinstance(chosen, slice) else slice(None), heads
        if self.replacement is None:
            new = by_head[where] * self.factor
        else:
            new = self.replacement.to(by_head)
        if isinstance(chosen, Tensor):
            # Some models run their upper layers on the last tokens only.
            mask = chosen[:, -by_head.shape[1] :, None, None].to(by_head.device)
            new = new.where(mask, by_head[where])
        by_head[where] = new


def site_of(layer: Layer, ablation: Ablation) -> Site:
    site: Site | None = getattr(layer, ablation.site)
    if site is None:
        raise UnsupportedModelError(
            f"One head's query cannot be singled out in layer {layer.index} of this model. "
            "Use the mode output-mean or output-zero."
        )
    return site


def ablation_edits(anatomy: Anatomy, ablation: Ablation, means: Means | None) -> list[Edit]:
    edits = []
    for layer, heads in _by_layer(anatomy, ablation.heads):
        replacement = torch.zeros((), device=heads.device)
        if ablation.needs_means:
            assert means is not None
            replacement = means[layer.index].to(heads.device)[heads]
        edits.append(Edit(layer, site_of(layer, ablation), heads, replacement))
    return edits


def scaling_edits(anatomy: Anatomy, heads: Collection[Head], factor: float | Tensor) -> list[Edit]:
    return [Edit(x, x.output, own, factor=factor) for x, own in _by_layer(anatomy, heads)]


@contextmanager
def editing(edits: Iterable[Edit], tokens: Tokens = slice(None)) -> Iterator[None]:
    """Edit the given tokens of every forward call in the block."""
    with ExitStack() as hooks:
        for edit in edits:
            hooks.enter_context(edit.site.visiting(partial(edit.apply, tokens)))
        yield


def ablating(
    anatomy: Anatomy, ablation: Ablation, means: Means | None, tokens: Tokens = slice(None)
) -> AbstractContextManager[None]:
    return editing(ablation_edits(anatomy, ablation, means), tokens)


def _by_layer(anatomy: Anatomy, heads: Collection[Head]) -> Iterator[tuple[Layer, Tensor]]:
    """The heads' numbers lie where their layer runs, so that no forward call waits for a copy."""
    for layer in anatomy.layers:
        if own := sorted({head.head for head in heads if head.layer == layer.index}):
            yield layer, torch.tensor(own, device=anatomy.input_of(layer.output.module).device)
