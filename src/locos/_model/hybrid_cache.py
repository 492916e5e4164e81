"""A prefix cache for models that have both attention and recurrent layers.

Keys and values lie in one tree, as in ``TreePrefixCache``. Recurrent states cannot be shared, so
each ``Prefix`` holds its own, and each sequence of a forward call takes a row of the batch.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from locos._model.decoding import FALSE_LENGTH, KVState
from locos._model.edits import Edits
from locos._model.kernels import TreeLayout, unstacked
from locos._model.prefix_cache import (
    NO_REUSE,
    GrowingCache,
    Prefix,
    Reuse,
    Tokens,
    TreePrefixCache,
    recurrent_states,
)


class _StackedCache(DynamicCache):
    """The model's own layers hold the recurrent states. Keys and values go to the tree."""

    def __init__(self, config: Any, tree: GrowingCache) -> None:
        super().__init__(config=config)
        self._tree = tree

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *_args: Any, **_kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        return self._tree.update(unstacked(key_states), unstacked(value_states), layer_idx)

    def get_seq_length(self, *_args: Any, **_kwargs: Any) -> int:
        """There is no single length. A model that relies on one fails the check of this cache."""
        return FALSE_LENGTH


class HybridPrefixCache(TreePrefixCache):
    """Holds one text at a time. It only answers: observers and gradients need another kind."""

    can_truncate = False
    _stacked: _StackedCache

    def read(
        self,
        texts: Sequence[Tokens],
        contexts: Sequence[int],
        reuse: Reuse = NO_REUSE,
        edits: Edits = (),
    ) -> Iterator[dict[int, Prefix]]:
        for text in dict.fromkeys(map(tuple, texts)):
            self._crop(0)
            self.size, self._cache.expected = len(text), len(text) + reuse.room
            prefix = self.advance(Prefix(edits=edits), text)
            yield {i: prefix for i, other in enumerate(texts) if tuple(other) == text}

    def extend(
        self, prefixes: Sequence[Prefix], chunks: Sequence[Tokens], keep: Sequence[int]
    ) -> tuple[list[Prefix], list[Tensor]]:
        """One forward call for each length of chunk, since padding would change the states."""
        alike, results = defaultdict(list), dict[int, tuple[Prefix, Tensor]]()
        for i, (prefix, chunk) in enumerate(zip(prefixes, chunks, strict=True)):
            alike[len(chunk), keep[i], not prefix.tokens].append(i)
        for members in alike.values():
            own = [[values[i] for i in members] for values in (prefixes, chunks, keep)]
            results.update(zip(members, self._extend_alike(*own), strict=True))
        ordered = [results[i] for i in range(len(prefixes))]
        return [prefix for prefix, _ in ordered], [logits for _, logits in ordered]

    def kv_state(self, prefix: Prefix) -> KVState:
        state = super().kv_state(prefix)
        return replace(state, parts=state.parts | prefix.cache, layers=self._stacked.layers)

    def _extend_alike(
        self, prefixes: Any, chunks: Any, keep: Any
    ) -> Iterator[tuple[Prefix, Tensor]]:
        if not prefixes[0].tokens:
            self._stacked = _StackedCache(self.hook.model.config, self._cache)
        for part in prefixes[0].cache or ():
            # The model updates its states in place, so even a single one is copied.
            layer, name, number = part
            states = torch.cat([prefix.cache[part] for prefix in prefixes])
            getattr(self._stacked.layers[layer], name)[number] = states
        grown, logits = super().extend(prefixes, chunks, keep)
        by_part = recurrent_states(self._stacked.layers)
        self.state_bytes = sum(states[0].nbytes for states in by_part.values())
        for row, prefix in enumerate(grown):
            own = {part: states[row : row + 1] for part, states in by_part.items()}
            yield replace(prefix, cache=own), logits[row]

    def _forward(
        self, tokens: list[int], layout: TreeLayout, kept: list[int], edits: Sequence[Edits]
    ) -> Tensor:
        # Every row of the batch keeps the same tokens as the first.
        in_first = [row for row in kept if row in layout.segments[0].rows]
        stacked = replace(layout, is_stacked=True)
        return self.hook.forward(tokens, self._stacked, stacked, in_first, edits)[0]
