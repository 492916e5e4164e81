"""Where in its context one answer came from."""

from dataclasses import dataclass

import numpy as np

from locos._heads import Head


@dataclass(frozen=True, eq=False)
class Explanation:
    context: str
    question: str
    answer: str
    answer_tokens: list[str]
    # Character offsets into context, one pair for each of its tokens.
    spans: list[tuple[int, int]]
    # The top heads, best first.
    heads: list[Head]
    # Both [heads, answer tokens, context tokens].
    phi: np.ndarray
    attention: np.ndarray
    # The sentence that the answer most came from, as character offsets into context.
    source: tuple[int, int]
    source_by_attention: tuple[int, int]
