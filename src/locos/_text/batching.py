"""Grouping prompts that are cheap to run together."""

import sys
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

# A forward call on fewer tokens costs about as much as prefilling them again.
_SHORTEST_SEGMENT = 32
# From here on, a reply costs more than the layers that a sweep can skip for its prompt.
LONG_REPLY = 64
# The decoding batch empties as its last replies end, so it is refilled from this many times as
# many prompts as it holds.
_BATCHES = 8


class BatchLimits(NamedTuple):
    """What a batch of prompts may hold."""

    # Tokens in its cache beyond those of its longest prompt.
    tokens: int = 1024
    prompts: int = 32
    # For the cache of a batch of long replies.
    reply_bytes: int = 1 << 30

    def for_replies(self, reply_tokens: int) -> "BatchLimits":
        """Long replies fill the cache too, so fewer prompts fit."""
        return self._replace(prompts=min(self.prompts, self.tokens // max(reply_tokens, 1)) or 1)

    def for_sweep(self, reply_tokens: int) -> "BatchLimits":
        """For a sweep of ablations, which decodes long replies with continuous batching."""
        if reply_tokens < LONG_REPLY:
            return self.for_replies(reply_tokens)
        return self._replace(tokens=sys.maxsize, prompts=_BATCHES * self.prompts)


def common_prefix(a: Sequence[object], b: Sequence[object]) -> int:
    unequal = (i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y)
    return next(unequal, min(len(a), len(b)))


def unique_tokens(prompts: Sequence[tuple[int, ...]]) -> int:
    """The size of the prompts' prefix tree."""
    return sum(len(b) - common_prefix(a, b) for a, b in pairwise([(), *sorted(prompts)]))


def make_batches(
    prompts: Sequence[tuple[int, ...]], limits: BatchLimits | None = None
) -> list[list[int]]:
    """Indices in groups, with prompts that share a prefix side by side."""
    limits = limits or BatchLimits()
    batches: list[list[int]] = []
    held = longest = 0
    for index in sorted(range(len(prompts)), key=prompts.__getitem__):
        prompt = prompts[index]
        fresh = len(prompt) - (common_prefix(prompt, prompts[batches[-1][-1]]) if batches else 0)
        # A new context needs room for the questions that follow it, or it would be read twice.
        is_new = fresh > len(prompt) // 2
        extra = limits.tokens * 3 // 4 if is_new else limits.tokens
        most = limits.prompts - limits.prompts // 8 if is_new else limits.prompts
        held, longest = held + fresh, max(longest, len(prompt))
        if batches and len(batches[-1]) < most and held <= longest + extra:
            batches[-1].append(index)
        else:
            batches.append([index])
            held = longest = len(prompt)
    return batches


def shared_prefixes(
    prompts: Sequence[tuple[int, ...]], batches: Sequence[list[int]]
) -> list[tuple[int, ...]]:
    """For each batch, the positions in its shared prefix where other batches branch off.

    A prefix that is always prefilled in these segments can stay cached from one batch to the next,
    and rounds the same whether it was cached or prefilled anew.
    """
    # A prompt's last token is read with its reply.
    ends = [(prompts[members[0]][:-1], prompts[members[-1]][:-1]) for members in batches]
    within = [common_prefix(*pair) for pair in ends]
    between = [common_prefix(a[1], b[0]) for a, b in pairwise(ends)]
    later = [*_shared_with_earlier(within[::-1], between[::-1])]
    found = []
    for earlier in _shared_with_earlier(within, between):
        cuts = [0]
        for place in sorted(earlier + later.pop()):
            if place >= cuts[-1] + _SHORTEST_SEGMENT:
                cuts.append(place)
        found.append(tuple(cuts[1:]))
    return found


def _shared_with_earlier(within: list[int], between: list[int]) -> Iterator[list[int]]:
    """For each pack, the distinct lengths of the prefixes that it shares with those before it."""
    shared: list[int] = []
    for at, own in enumerate(within):
        # The prefix that two packs share is the least along the way from one to the other.
        for length in (within[at - 1], min(between[at - 1], own)) if at else ():
            shared = [*shared[: bisect_left(shared, length)], length]
        yield shared
