"""Groups prompts into batches that share prefixes, so that each prefix is prefilled once."""

import sys
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple, TypeVar

T = TypeVar("T")

# A shorter segment is not worth a forward call of its own: prefilling it again costs as much.
_SHORTEST_SEGMENT = 32
# From this many tokens, decoding a reply costs more than a sweep saves by skipping prompt layers.
LONG_REPLY = 64
# Continuous batching refills the decoding batch from a queue this many times its size.
_QUEUE_FACTOR = 8


class BatchLimits(NamedTuple):
    """What a batch of prompts may hold."""

    # Cached tokens, beyond those of the longest prompt.
    tokens: int = 1024
    prompts: int = 32
    # The KV cache's size when decoding long replies.
    reply_bytes: int = 1 << 30

    def for_replies(self, reply_tokens: int) -> "BatchLimits":
        """Long replies fill the cache too, so fewer prompts fit."""
        return self._replace(prompts=min(self.prompts, self.tokens // max(reply_tokens, 1)) or 1)

    def for_sweep(self, reply_tokens: int) -> "BatchLimits":
        """For a sweep of ablations, which decodes long replies with continuous batching."""
        if reply_tokens < LONG_REPLY:
            return self.for_replies(reply_tokens)
        return self._replace(tokens=sys.maxsize, prompts=_QUEUE_FACTOR * self.prompts)


def common_prefix(a: Sequence[object], b: Sequence[object]) -> int:
    unequal = (i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y)
    return next(unequal, min(len(a), len(b)))


def unique_tokens(prompts: Sequence[tuple[int, ...]]) -> int:
    """The size of the prompts' prefix tree."""
    return sum(len(b) - common_prefix(a, b) for a, b in pairwise([(), *sorted(prompts)]))


def runs_within(items: Iterable[T], size: Callable[[T], int], most: int) -> Iterator[list[T]]:
    """Consecutive items whose sizes add up to ``most`` or less. A larger item is alone."""
    run, total = list[T](), 0
    for item in items:
        if run and total + size(item) > most:
            yield run
            run, total = [], 0
        run.append(item)
        total += size(item)
    if run:
        yield run


def make_batches(prompts: Sequence[tuple[int, ...]], limits: BatchLimits) -> list[list[int]]:
    """Each batch's indices into ``prompts``, sorted so that shared prefixes are adjacent."""
    batches: list[list[int]] = []
    cached = longest = 0
    for index in sorted(range(len(prompts)), key=prompts.__getitem__):
        prompt = prompts[index]
        uncached = len(prompt) - (common_prefix(prompt, prompts[batches[-1][-1]]) if batches else 0)
        # A new context must leave space for its other questions, or it would be prefilled twice.
        is_new_context = uncached > len(prompt) // 2
        extra = limits.tokens * 3 // 4 if is_new_context else limits.tokens
        max_prompts = limits.prompts - limits.prompts // 8 if is_new_context else limits.prompts
        cached, longest = cached + uncached, max(longest, len(prompt))
        if batches and len(batches[-1]) < max_prompts and cached <= longest + extra:
            batches[-1].append(index)
        else:
            batches.append([index])
            cached = longest = len(prompt)
    return batches


def shared_prefixes(
    prompts: Sequence[tuple[int, ...]], batches: Sequence[list[int]]
) -> list[tuple[int, ...]]:
    """For each batch, the positions in its shared prefix where other batches branch off.

    A prefix that is always prefilled in these segments can stay cached from one batch to the next,
    and rounds the same whether it was cached or prefilled anew.
    """
    # Each batch's first and last prompt. A prompt's last token is not prefilled but decoded.
    ends = [(prompts[members[0]][:-1], prompts[members[-1]][:-1]) for members in batches]
    within = [common_prefix(*pair) for pair in ends]
    between = [common_prefix(a[1], b[0]) for a, b in pairwise(ends)]
    later = [*_shared_with_earlier(within[::-1], between[::-1])]
    found = []
    for earlier in _shared_with_earlier(within, between):
        boundaries = [0]
        for position in sorted(earlier + later.pop()):
            if position >= boundaries[-1] + _SHORTEST_SEGMENT:
                boundaries.append(position)
        found.append(tuple(boundaries[1:]))
    return found


def _shared_with_earlier(within: list[int], between: list[int]) -> Iterator[list[int]]:
    """For each batch, the distinct lengths of the prefixes that it shares with earlier ones."""
    shared: list[int] = []
    for at, own in enumerate(within):
        # In sorted order, two batches share the shortest prefix of any neighbours between them.
        for length in (within[at - 1], min(between[at - 1], own)) if at else ():
            shared = [*shared[: bisect_left(shared, length)], length]
        yield shared
