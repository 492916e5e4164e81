"""locos-circuit: the heads that are enough, ranked for every k by one learned mask.

Each head has a score. For a set size k, a soft top-k turns the scores into gates that sum to k, and
a head sees the needle as far as its gate is open. The scores are fitted so that, at random k, the
model predicts what the intact one does. The idea is from Matryoshka Attribution (arXiv 2609.25518).
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from locos._detectors.detector import Fitted
from locos._names import CIRCUIT

if TYPE_CHECKING:
    from torch import Tensor

# The sizes k are log-uniform between these shares of the heads.
_SMALLEST, _LARGEST = 1 / 60, 1 / 4
_TEMPERATURE, _BISECTIONS = 0.5, 30


def gates_at(scores: Tensor, quantiles: Tensor) -> Tensor:
    """[sizes, heads]: the gates for the sizes at these quantiles of their distribution."""
    smallest = max(len(scores) * _SMALLEST, 1)
    largest = max(len(scores) * _LARGEST, min(8, len(scores) * 3 / 4))
    sizes = smallest * (largest / smallest) ** quantiles
    # Squared, so that many heads that see a little gain less than one that sees all.
    return soft_top_k(scores.expand(len(sizes), -1), sizes).square()


def soft_top_k(scores: Tensor, k: Tensor) -> Tensor:
    """[masks, heads] of scores and [masks] of sizes -> gates from 0 to 1 that sum to each size."""
    logits = scores / _TEMPERATURE
    fixed = logits.detach()
    low, high = fixed.amin(1, keepdim=True) - 20, fixed.amax(1, keepdim=True) + 20
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        is_over = (fixed - middle).sigmoid().sum(1, keepdim=True) > k[:, None]
        low, high = middle.where(is_over, low), high.where(is_over, middle)
    # The threshold moves with the scores, as it must to keep the sum. This gives it that gradient.
    slopes = (fixed - low).sigmoid() * (low - fixed).sigmoid()
    moved = (slopes * (logits - fixed)).sum(1, keepdim=True) / slopes.sum(1, keepdim=True)
    return (logits - low - moved).sigmoid()


FAMILY = (
    Fitted(
        gates_at,
        CIRCUIT,
        description="The heads that are enough to see the evidence, by a learned mask. A score is "
        "the head's mean gate over the sizes of set.",
        rows="lead-up",
    ),
)
