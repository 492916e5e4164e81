"""The places where one head's query or output can be read and replaced."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from locos._model.attention.tap import AttentionCall, Tap
from locos._model.structure.tracing import Step, hooked, same

# Columns from one head's query to the next, in query widths: [Q, K, V], [q, gate], [q, k, v].
_STRIDES = (1, 2, 3)


@dataclass(frozen=True)
class Site:
    module: nn.Module
    heads: int
    width: int
    stride: int
    is_input: bool = False
    # The axis that already separates the heads, if one does.
    head_axis: int | None = None

    def by_head(self, tensor: Tensor) -> Tensor:
        """A [batch, tokens, heads, width] view."""
        if self.head_axis is not None:
            return tensor.movedim(self.head_axis, 2)
        columns = tensor[..., : self.heads * self.stride]
        return columns.unflatten(-1, (self.heads, self.stride))[..., : self.width]

    def visiting(self, visit: Callable[[Tensor], None]) -> AbstractContextManager[None]:
        """Let ``visit`` read or overwrite the by-head view on every call."""

        def edit(tensor: Tensor) -> Tensor:
            tensor = tensor.clone()
            visit(self.by_head(tensor))
            return tensor

        def on_input(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            return (edit(args[0]), *args[1:]), kwargs

        if self.is_input:
            return hooked([self.module], on_input, before=True)
        return hooked([self.module], lambda _module, _args, _kwargs, result: edit(result))


def find_query_sites(
    tap: Tap, attention: Step, call: AttentionCall, earlier: list[Step]
) -> tuple[Site | None, Site | None]:
    """The first site that isolates a head's query, and the first that sets it at all.

    They differ where a norm spans the whole projection (OLMo-2): there, replacing one head's
    projection rescales all the others. Both lie before RoPE.
    """
    raw = None
    for site in _candidates(call, earlier):
        zeroed, alone = _effect_of_zeroing(tap, attention, call, site)
        raw = raw or (site if zeroed else None)
        if zeroed and alone:
            return site, raw
    return None, raw


def _candidates(call: AttentionCall, earlier: list[Step]) -> Iterator[Site]:
    _, heads, tokens, width = call.query.shape
    for step in earlier:
        if not isinstance(step.result, Tensor):
            continue
        shape = tuple(step.result.shape)
        if shape == (1, tokens, heads, width):
            yield Site(step.module, heads, width, width, head_axis=2)
        elif shape == (1, heads, tokens, width):
            yield Site(step.module, heads, width, width, head_axis=1)
        elif len(shape) == 3:
            for stride in _STRIDES:
                if heads * width * stride <= shape[-1]:
                    yield Site(step.module, heads, width, width * stride)


def _effect_of_zeroing(
    tap: Tap, attention: Step, clean: AttentionCall, site: Site
) -> tuple[bool, bool]:
    """Zero the odd heads at the site: are their queries 0, and is everything else untouched?"""
    chosen = slice(1 if site.heads > 1 else 0, None, 2)
    others = slice(0, None if site.heads > 1 else 0, 2)
    calls: list[AttentionCall] = []

    def zero(by_head: Tensor) -> None:
        by_head[:, :, chosen] = 0

    with site.visiting(zero), tap.listening(calls.append):
        attention.repeat()
    (call,) = calls
    kept = same(call.key, clean.key) and same(call.value, clean.value)
    zeroed = kept and not call.query[:, chosen].any()
    return zeroed, same(call.query[:, others], clean.query[:, others])
