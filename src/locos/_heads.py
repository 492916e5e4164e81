"""Names for attention heads and for a model's grid of them."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from locos._errors import InputError


class Head(NamedTuple):
    """A query head, counted from 0 and written ``layer-head``."""

    layer: int
    head: int

    def __str__(self) -> str:
        return f"{self.layer}-{self.head}"


def as_head(value: object) -> Head:
    """Accept ``"3-7"`` or any pair of whole numbers."""
    parts = value.split("-") if isinstance(value, str) else value
    try:
        layer, head = (int(str(part)) for part in parts)  # type: ignore[attr-defined]
    except (TypeError, ValueError):
        raise InputError(f"{value!r} is not a head; write '3-7' or (3, 7).") from None
    return Head(layer, head)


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

    def require(self, head: Head) -> None:
        if not (0 <= head.layer < self.layers and 0 <= head.head < self.query_heads[head.layer]):
            raise InputError(f"There is no head {head} in a model of {self}, counted from 0.")

    def __str__(self) -> str:
        text = f"{self.layers} layers x {max(self.query_heads)} heads ({max(self.kv_heads)} KV)"
        without = self.query_heads.count(0)
        return f"{text}, {without} layers without attention" if without else text
