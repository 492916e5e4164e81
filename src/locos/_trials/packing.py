"""Grouping prompts that are cheap to run together."""

from collections.abc import Sequence
from itertools import pairwise

# Beyond its longest prompt, a pack's cache holds at most this many tokens.
EXTRA_TOKENS = 1024
MOST_PROMPTS = 32


def common_prefix(a: Sequence[object], b: Sequence[object]) -> int:
    unequal = (i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y)
    return next(unequal, min(len(a), len(b)))


def unique_tokens(prompts: Sequence[tuple[int, ...]]) -> int:
    """The size of the prompts' prefix tree."""
    return sum(len(b) - common_prefix(a, b) for a, b in pairwise([(), *sorted(prompts)]))


def pack(prompts: Sequence[tuple[int, ...]]) -> list[list[int]]:
    """Indices in groups, with prompts that share a prefix side by side."""
    packs: list[list[int]] = []
    held = longest = 0
    for index in sorted(range(len(prompts)), key=prompts.__getitem__):
        prompt = prompts[index]
        fresh = len(prompt) - (common_prefix(prompt, prompts[packs[-1][-1]]) if packs else 0)
        # A new context needs room for the questions that follow it, or it would be read twice.
        room = EXTRA_TOKENS * 3 // 4 if fresh > len(prompt) // 2 else EXTRA_TOKENS
        held, longest = held + fresh, max(longest, len(prompt))
        if packs and len(packs[-1]) < MOST_PROMPTS and held <= longest + room:
            packs[-1].append(index)
        else:
            packs.append([index])
            held = longest = len(prompt)
    return packs
