"""Attention heads, a model's grid of them, and which KV heads keep a full cache."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from typing import NamedTuple

from locos._errors import InputError


class Head(NamedTuple):
    """A query head, counted from 0 and written ``layer-head``."""

    layer: int
    head: int

    def __str__(self) -> str:
        return f"{self.layer}-{self.head}"


HeadLike = Head | tuple[int, int] | str


def as_head(value: object) -> Head:
    """Accept ``"3-7"`` or any pair of whole numbers."""
    parts = value.split("-") if isinstance(value, str) else value
    try:
        layer, head = (int(str(part)) for part in parts)  # type: ignore[attr-defined]
    except (TypeError, ValueError):
        raise InputError(f"{value!r} is not a head; write '3-7' or (3, 7).") from None
    return Head(layer, head)


def query_heads(heads: Iterable[HeadLike]) -> list[Head]:
    """Parse the one head or many that a user passes from Python."""
    if hasattr(heads, "top") and not isinstance(heads, list):
        raise InputError("These are the scores of all heads. Give scores.top(k).")
    if getattr(heads, "is_kv", False):
        raise InputError("These are KV heads. locos.load_heads(path, model) gives query heads.")
    return [as_head(head) for head in ([heads] if isinstance(heads, str | Head) else heads)]


def share_of(total: int, share: float) -> int:
    """The nearest number of heads, and at least one unless the share is 0."""
    return max(math.floor(share * total + 0.5), int(share > 0))


@dataclass(frozen=True)
class Shape:
    """Query and KV heads in each layer. A layer without softmax attention has 0 of both."""

    query_heads: tuple[int, ...]
    kv_heads: tuple[int, ...]

    @property
    def layers(self) -> int:
        return len(self.query_heads)

    @cached_property
    def heads(self) -> list[Head]:
        """Every head, layer by layer: the order of all score vectors."""
        return [Head(layer, h) for layer, n in enumerate(self.query_heads) for h in range(n)]

    @cached_property
    def kv(self) -> "Shape":
        """The grid of the KV heads."""
        return Shape(self.kv_heads, self.kv_heads)

    @cached_property
    def kv_groups(self) -> dict[Head, list[int]]:
        """For each KV head, the indices in ``heads`` of the query heads that it serves."""
        groups: dict[Head, list[int]] = {}
        for index, head in enumerate(self.heads):
            groups.setdefault(Head(head.layer, self.kv_head(head)), []).append(index)
        return groups

    def kv_head(self, head: Head) -> int:
        return head.head // (self.query_heads[head.layer] // self.kv_heads[head.layer])

    def require(self, *heads: Head) -> None:
        own = set(self.heads)
        if foreign := [head for head in heads if head not in own]:
            raise InputError(f"There is no head {foreign[0]} in a model of {self}, counted from 0.")

    def __str__(self) -> str:
        text = f"{self.layers} layers x {max(self.query_heads)} heads ({max(self.kv_heads)} KV)"
        without = self.query_heads.count(0)
        return f"{text}, {without} layers without attention" if without else text


# --- KV cache budgets ---


# The bits of a head that is not quantised, whatever the model's dtype.
EXACT = 16
BITS = (4, 8, EXACT)
# Tokens are quantised in blocks of this many.
BLOCK = 64
# A cache is tested as it is when the question comes. Without one, this many last tokens stand in.
QUESTION_TOKENS = 32


@dataclass(frozen=True)
class Budget:
    """Every KV head caches the first ``sink`` and the last ``recent`` tokens exactly.

    The ``streaming`` heads drop the tokens between. The others keep them, in ``bits``.
    """

    streaming: frozenset[Head]
    sink: int
    recent: int
    bits: int = EXACT
    # The tokens in each call of a prefill. None: a prompt is read in one call.
    chunk: int | None = None

    def split_heads(self, layer: int, kv_heads: int) -> tuple[list[int], list[int]]:
        """A layer's KV heads that keep their context, and its streaming ones."""
        streaming = [kv for kv in range(kv_heads) if Head(layer, kv) in self.streaming]
        return [kv for kv in range(kv_heads) if kv not in streaming], streaming

    @property
    def is_full(self) -> bool:
        return not self.streaming and self.bits == EXACT


class Cached(NamedTuple):
    """What one layer caches."""

    kv_heads: int
    # Of one head's key and of its value.
    widths: tuple[int, int]
    # The bytes of a number that is not quantised.
    itemsize: int
    # The most tokens that a sliding-window layer keeps; None for full attention.
    most_tokens: int | None

    def bits(self, budget: Budget) -> int:
        """A sliding window's cache does not grow with the context, and is not quantised."""
        return EXACT if self.most_tokens else budget.bits


@dataclass(frozen=True)
class KVRanking:
    """KV heads, ordered by how much each needs its whole context."""

    name: str
    heads: Sequence[Head]
    sink: int
    recent: int
    # How many should keep their context, if that is known; and what to tell the user if not.
    recommended: int | None = None
    advice: str = ""
    # The model that it was measured on, if that is known.
    model: str = ""
    # The bits that go with ``recommended``, and the prefill's chunks that it was tested with.
    bits: int = EXACT
    chunk: int | None = None

    def budget(self, shape: Shape, keep: float | None = None, bits: int | None = None) -> Budget:
        """The top ``keep`` share of KV heads keep their context, and the others stream."""
        if keep is None and self.recommended is None:
            raise InputError(f"{self.advice}\nGive keep, the share of KV heads with a full cache.")
        if keep is not None and not (isinstance(keep, Real) and 0 <= keep <= 1):
            raise InputError(f"keep is a share of the KV heads, from 0 to 1, not {keep!r}.")
        if bits not in (None, *BITS):
            raise InputError(f"bits is 4, 8, or 16 for no quantisation, not {bits!r}.")
        count = self.recommended if keep is None else kv_head_count(keep, shape)
        kept = shape.kv.heads if count == len(shape.kv.heads) else self.heads[:count]
        if (count or 0) > len(kept):
            raise InputError(f"{self.name} ranks only {len(self.heads)} KV heads. Lower keep.")
        bits = int(bits or (self.bits if keep is None else EXACT))
        return Budget(frozenset(shape.kv.heads) - {*kept}, self.sink, self.recent, bits, self.chunk)


def kv_head_count(share: float, shape: Shape) -> int:
    return share_of(sum(shape.kv_heads), share)


def kv_order(query_heads: Iterable[Head], shape: Shape) -> list[Head]:
    """Turn a ranking of query heads into one of KV heads, each at its best query head's rank."""
    return [*dict.fromkeys(Head(head.layer, shape.kv_head(head)) for head in query_heads)]


def cache_bytes(layers: Mapping[int, Cached], budget: Budget, tokens: int) -> int:
    """The size of one sequence's cached keys and values."""
    total = 0
    for index, layer in layers.items():
        # The oldest position in a sliding window, and the tokens that a streaming head evicts.
        first = max(tokens - (layer.most_tokens or tokens), 0)
        far = max(tokens - budget.recent - max(first, budget.sink), 0)
        kept, streaming = map(len, budget.split_heads(index, layer.kv_heads))
        bits = layer.bits(budget)
        blocks = 0 if bits == EXACT else kept * (far // BLOCK)
        exact = layer.kv_heads * (tokens - first) - streaming * far - blocks * BLOCK
        # Each key channel and each value has a scale and an offset, of ``bits`` bytes together.
        packed = BLOCK * sum(layer.widths) * bits // 8 + (layer.widths[0] + BLOCK) * bits
        total += exact * sum(layer.widths) * layer.itemsize + blocks * packed
    return total


def bytes_in_16_bits(layers: Mapping[int, Cached], budget: Budget, tokens: int) -> int:
    """Its size if the model runs in 16 bits, as it would on a GPU."""
    return cache_bytes({i: x._replace(itemsize=2) for i, x in layers.items()}, budget, tokens)


def shrink_of(layers: Mapping[int, Cached], budget: Budget, tokens: int) -> float:
    """How many times smaller than the full cache it is, if the model runs in 16 bits."""
    full = Budget(frozenset(), budget.sink, budget.recent)
    return bytes_in_16_bits(layers, full, tokens) / bytes_in_16_bits(layers, budget, tokens)
