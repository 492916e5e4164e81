"""Which KV heads keep a full cache, and how many bytes that leaves in the cache."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import NamedTuple

from locos._errors import InputError
from locos._heads import Head, Shape, share_of


@dataclass(frozen=True)
class Budget:
    """These KV heads *stream*: they keep only the first ``sink`` and the last ``recent`` tokens."""

    streaming: frozenset[Head]
    sink: int
    recent: int

    def parted(self, layer: int, kv_heads: int) -> tuple[list[int], list[int]]:
        """A layer's full KV heads, and its streaming ones."""
        streaming = [kv for kv in range(kv_heads) if Head(layer, kv) in self.streaming]
        return [kv for kv in range(kv_heads) if kv not in streaming], streaming


class Cached(NamedTuple):
    """What one layer caches."""

    kv_heads: int
    # For one KV head and one token.
    token_bytes: int
    # The most tokens that a sliding layer keeps.
    most_tokens: int | None


@dataclass(frozen=True)
class KVRanking:
    """KV heads, ordered by how much each needs a full cache."""

    name: str
    heads: Sequence[Head]
    sink: int
    recent: int
    # How many should keep a full cache, if that is known; and what to tell the user if not.
    recommended: int | None = None
    advice: str = ""
    # The model that it was measured on, if that is known.
    model: str = ""

    def budget(self, shape: Shape, keep: float | None = None) -> Budget:
        if keep is None and self.recommended is None:
            raise InputError(f"{self.advice}\nGive keep, the share of KV heads with a full cache.")
        if keep is not None and not (isinstance(keep, Real) and 0 <= keep <= 1):
            raise InputError(f"keep is a share of the KV heads, from 0 to 1, not {keep!r}.")
        count = self.recommended if keep is None else count_of(keep, shape)
        if (count or 0) > len(self.heads):
            raise InputError(f"{self.name} ranks only {len(self.heads)} KV heads. Lower keep.")
        return Budget(frozenset(shape.kv.heads) - {*self.heads[:count]}, self.sink, self.recent)


def count_of(share: float, shape: Shape) -> int:
    return share_of(sum(shape.kv_heads), share)


def kv_order(query_heads: Iterable[Head], shape: Shape) -> list[Head]:
    """A KV head ranks where the best of its query heads does."""
    return [*dict.fromkeys(Head(head.layer, shape.kv_head(head)) for head in query_heads)]


def cache_bytes(layers: Mapping[int, Cached], budget: Budget, tokens: int) -> int:
    """The size of one sequence's cached keys and values."""
    total = 0
    for index, layer in layers.items():
        first = max(tokens - (layer.most_tokens or tokens), 0)
        dropped = max(tokens - budget.recent - max(first, budget.sink), 0)
        _, streaming = budget.parted(index, layer.kv_heads)
        total += layer.token_bytes * (layer.kv_heads * (tokens - first) - len(streaming) * dropped)
    return total
