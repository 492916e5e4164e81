"""``with locos.blinded(...)``: hiding positions from some heads of the user's own model.

Each forward call gains a keyword that says what is hidden in it. transformers hands that down to
the attention function, also when gradient checkpointing runs a layer again.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import Cache
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import eager_mask, sdpa_mask

from locos._errors import InputError, warn
from locos._model.attention import (
    attending_as,
    attention_name,
    eager_function,
    own_config,
    sparse_mask,
)
from locos._model.edits import Hide
from locos._model.intervening import COMPRESSED, OpenBlock, first_given, named_arguments
from locos._model.kernels import FEW_ROWS, HeadGroup, explicit_mask
from locos._model.modules import Layer, hooked, is_from

_KEYWORD = "locos_blinding"


class _Hidden(NamedTuple):
    """What one block hides in one forward call. The masks are functions of a device."""

    # [batch, all columns so far], and [batch, the call's tokens].
    keys: Callable[[torch.device], Tensor]
    rows: Callable[[torch.device], Tensor]
    # The number of the call's tokens from the first blinded one on.
    last: int
    # Whether a token is hidden from itself. Only then can it be left with no key.
    hides_own: bool


class Blinding(OpenBlock):
    """``fused`` says whether sdpa computes the model's attention rightly."""

    refusal = (
        "locos.blinded hides positions of your own texts, which mean nothing in the prompts that "
        'locos builds. Use evaluate(mode="keep-only") or paths, outside the block.'
    )

    def __init__(
        self, model: Any, layers: Sequence[Layer], edit: Hide, start: int, *, fused: bool
    ) -> None:
        super().__init__(model, layers, edit)
        self._start, self._longest = start, 0
        self._fused = fused and attention_name(model) != "eager"
        self.by_module = {layer.attention: layer for layer in layers}
        self._require_uncompressed()

    def _hooks(self, decoder: nn.Module) -> Iterator[AbstractContextManager[Any]]:
        yield self._rerunning()
        # A wrapper, as for vision, may turn the padding into a full mask before the decoder runs.
        callers = [part for part in self._model.modules() if decoder in part.modules()]
        yield hooked(callers, self._add_keyword, before=True)
        yield hooked(self.by_module, self._require_keyword, before=True)

    def warn_if_unused(self) -> None:
        if 0 < self._longest <= max(self._start, min(self.edit.positions)):
            warn(f"locos.blinded hid nothing: its longest text had only {self._longest} tokens.")

    @contextmanager
    def _rerunning(self, *_: Any) -> Iterator[None]:
        """Make the model use ``_attend``, unless an open block has done so."""
        model, name = self._model, f"locos{id(self._model)}"
        if attention_name(model) == name:
            yield
            return
        attend, make_mask = partial(_attend, self._fused), sdpa_mask if self._fused else eager_mask
        with own_config(model), attending_as(model, name, attend, make_mask):
            yield

    def _add_keyword(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        if self in (blocks := kwargs.get(_KEYWORD, {})):
            return None
        self._require_uncompressed()
        positions, width = _positions(named_arguments(module, args, kwargs))
        keys, rows = self.edit.hides(positions, positions), positions[:, -width:] >= self._start
        self._longest = max(self._longest, int(positions.max()) + 1)
        last, hides_own = int(rows.any(0).cumsum(0).count_nonzero()), keys[:, -width:] & rows
        hidden = _Hidden(cache(keys.to), cache(rows.to), last, bool(hides_own.any()))
        return args, kwargs | {_KEYWORD: blocks | {self: hidden}}

    def _require_keyword(self, module: nn.Module, _args: Any, kwargs: dict[str, Any]) -> None:
        # A checkpointed layer may be repeating a forward call from before the block.
        if self not in kwargs.get(_KEYWORD, ()) and not self.by_module[module].is_checkpointed:
            raise _no_positions("in a layer that is run by itself")

    def _require_uncompressed(self) -> None:
        if self._model in COMPRESSED:
            raise _no_positions("within locos.compressed, which drops keys")


def _positions(call: Mapping[str, Any]) -> tuple[Tensor, int]:
    """[batch, columns] on the CPU, with -1 for padding; and how many columns the call adds."""
    batch, width = first_given(call, "inputs_embeds", "input_ids").shape[:2]
    held = next((value for value in call.values() if isinstance(value, Cache)), None)
    parts = [] if held is None else [held, *held.layers]
    if parts and (parts[0].is_compileable or not all(is_from(x, "transformers.") for x in parts)):
        raise _no_positions(f"in this {type(held).__name__}. Use a plain DynamicCache")
    columns = torch.arange(width + (0 if held is None else held.get_seq_length()))
    mask = call.get("attention_mask")
    mask = torch.ones(batch, len(columns)) if mask is None else mask
    if getattr(mask, "shape", None) != (batch, len(columns)):
        raise _no_positions("unless the attention mask is [batch, cached and new tokens]")
    is_real = mask.bool().cpu()
    positions = (is_real.cumsum(1) - 1).where(is_real, -1)
    if (given := call.get("position_ids")) is not None:
        given, own = given.cpu(), positions[:, -width:]
        if not ((given == own) | (given == columns[-width:]) | (own < 0)).all():
            raise _no_positions("where position_ids jump, as in packed texts or a pruned cache")
    return positions, width


def _attend(
    fused: bool, module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, **options: Any
) -> tuple[Tensor, Tensor | None]:
    """Our function in transformers' attention interface."""
    mask = sparse_mask(mask, options.pop("indices", None), query, key)
    hiding = []
    for block, hidden in options.pop(_KEYWORD, {}).items():
        if layer := block.by_module.get(module):
            block.note_edit(layer)
            hiding += [(block.edit.by_layer[layer.index].keys(), hidden)] * bool(hidden.last)
    if not fused or options.get("dropout"):
        mask = _narrowed(mask, hiding, query, key, slice(0, query.shape[2]))
        return eager_function(module)(module, query, key, value, mask, **options)
    output, _ = sdpa_attention_forward(module, query, key, value, mask, **options)
    if hiding:
        # A mask for every head and row would rule out flash attention, and fill the memory.
        heads = sorted({head for own, _ in hiding for head in own})
        group, count = HeadGroup(query.shape[1], key.shape[1], heads), query.shape[2]
        output, states = output.clone(), (group.cached(key), group.cached(value))
        for first in range(max(count - max(each.last for _, each in hiding), 0), count, FEW_ROWS):
            rows = slice(first, min(first + FEW_ROWS, count))
            narrowed = _narrowed(mask, hiding, query, key, rows)
            part = group.attend(query[:, :, rows], *states, narrowed, options)
            group.place(part, output[:, rows])
    return output, None


def _narrowed(
    mask: Tensor | None, hiding: list[tuple[Any, _Hidden]], query: Tensor, key: Tensor, rows: slice
) -> Tensor:
    """The additive mask of these rows, for each head. The keys are the latest columns."""
    (_, heads, count, _), keys, device = query.shape, key.shape[2], key.device
    if mask is None:
        columns = torch.arange(keys, device=device)
        mask = (columns <= columns[-count:][rows, None])[None, None]
    else:
        mask = mask[:, :, rows]
    narrowed = mask = explicit_mask(mask, query, key)
    lowest = torch.finfo(mask.dtype).min
    for own, hidden in hiding:
        is_blind = hidden.rows(device)[:, None, -count:, None][:, :, rows]
        is_blind = is_blind & _head_mask(heads, tuple(own), device)
        narrowed = narrowed.where(~(is_blind & hidden.keys(device)[:, None, None, -keys:]), lowest)
    may_be_empty = any(hidden.hides_own for _, hidden in hiding)
    if may_be_empty and ((narrowed.amax(-1) <= lowest) & (mask.amax(-1) > lowest)).any():
        raise InputError(
            "locos.blinded leaves a token with no position to see. Hide fewer, or give a start "
            "that lies after them."
        )
    return narrowed


@lru_cache(maxsize=1024)
def _head_mask(heads: int, chosen: tuple[int, ...], device: torch.device) -> Tensor:
    return torch.tensor([head in chosen for head in range(heads)]).to(device).view(-1, 1, 1)


def _no_positions(where: str) -> InputError:
    return InputError(f"locos.blinded cannot tell each token's position {where}.")
