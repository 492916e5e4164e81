"""One layer of a cache, as two dense stores: its full heads' and its streaming heads'."""

from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer

from locos._errors import InputError
from locos._kv import Budget
from locos._model.compression.columns import Step, View
from locos._model.compression.heads import HeadGroup

# A layer's full heads and its streaming ones. Either may be none.
Groups = tuple[HeadGroup | None, HeadGroup | None]
_PARTS = ("keys", "values", "streaming_keys", "streaming_values", "streaming_columns")


class SplitLayer(DynamicLayer):
    """``keys`` and ``values`` are the full heads'. New ones are stored as they are attended to."""

    is_croppable = False
    streaming_keys: Tensor | None = None
    streaming_values: Tensor | None = None
    streaming_columns: Tensor | None = None

    def __init__(self, budget: Budget, most_tokens: int | None) -> None:
        super().__init__()
        self.budget, self._most = budget, most_tokens
        self.is_sliding, self._seen = most_tokens is not None, 0
        # Set just before a compressed model's attention runs.
        self.is_expected = False

    def update(
        self, key_states: Tensor, value_states: Tensor, *_args: Any, **_kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        if not self.is_expected:
            raise InputError("A compressed cache can be continued only within locos.compressed.")
        self.is_expected = False
        return key_states, value_states

    def attend(
        self,
        groups: Groups,
        query: Tensor,
        states: tuple[Tensor, Tensor],
        step: Step,
        options: Mapping[str, Any],
    ) -> Tensor:
        """New rows see all that is held, and each other. Then the streaming heads are trimmed."""
        (full, streaming), (key, value) = groups, states
        output = query.new_empty(len(query), key.shape[2], query.shape[1], value.shape[-1])
        if full is not None:
            view = step.view(self._held, self._seen, key)
            both = _joined(full, (self.keys, self.values), states)
            attend_in_tiles(full, query, both, view, options, output)
            first = max(both[0].shape[2] - (self._most or both[0].shape[2]), 0)
            self.keys, self.values = (_owned(x[:, :, first:]) for x in both)
        if streaming is not None:
            columns = self.streaming_columns
            view = step.view(0 if columns is None else columns, self._seen, key)
            both = _joined(streaming, (self.streaming_keys, self.streaming_values), states)
            attend_in_tiles(streaming, query, both, view, options, output)
            slots, self.streaming_columns = view.kept(
                self.budget.sink, self.budget.recent, self._most
            )
            self.streaming_keys, self.streaming_values = (
                _owned(x) if slots is None else x.take_along_dim(slots[:, None, :, None], 2)
                for x in both
            )
        self._seen, self.is_initialized, self.device = self._seen + key.shape[2], True, key.device
        return output

    def get_seq_length(self) -> int:
        """The tokens seen, since positions go by it."""
        return self._seen

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self._held + query_length, self._seen - self._held

    def reset(self) -> None:
        vars(self).update(dict.fromkeys(_PARTS), _seen=0, is_initialized=False)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_select_indices(self, indices: Tensor) -> None:
        self._change(lambda part: part[torch.as_tensor(indices).to(part.device)])

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._change(lambda part: part.repeat_interleave(repeats, dim=0))

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove:
            self.activate_past_recording()

    def activate_past_recording(self, **_options: Any) -> NoReturn:
        raise InputError(
            "A compressed cache cannot go back, since it has dropped the keys that it would need."
        )

    @property
    def _held(self) -> int:
        """The columns of a full head."""
        return min(self._seen, self._most or self._seen)

    def _change(self, change: Callable[[Tensor], Tensor]) -> None:
        for name in _PARTS:
            if (part := getattr(self, name)) is not None:
                setattr(self, name, change(part))


def attend_in_tiles(
    group: HeadGroup,
    query: Tensor,
    states: tuple[Tensor, ...],
    view: View,
    options: Mapping[str, Any],
    output: Tensor,
) -> None:
    fused = options.get("softcap") is None and options.get("s_aux") is None
    for texts, rows, keys, mask in view.tiles(fused):
        key, value = (x[texts, :, keys] for x in states)
        part = group.attend(query[texts, :, rows], key, value, mask, options)
        group.place(part, output[texts, rows])


def _joined(
    group: HeadGroup, held: tuple[Tensor | None, ...], new: tuple[Tensor, ...]
) -> tuple[Tensor, ...]:
    pairs = zip(held, map(group.cached, new), strict=True)
    return tuple(own if old is None else torch.cat([old, own], dim=2) for old, own in pairs)


def _owned(states: Tensor) -> Tensor:
    """A slice would keep all of its storage alive."""
    return states if states.untyped_storage().nbytes() == states.nbytes else states.clone()
