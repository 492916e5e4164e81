"""The detectors that choose a set of heads, and so are fitted to all trials at once.

locos-joint: a greedy choice of heads, each judged with the earlier ones already ablated.

Let a head output g z + (1 - g) z', where z' is its output under the ablation. Its *effect* is the
gradient of the answer's log-odds with respect to g: to first order, what its ablation would cost.
The head with the largest effect is chosen and really ablated, and the effects are measured again.

locos-circuit: the heads that are enough, ranked for every k by one learned mask.

Each head has a score. For a set size k, a soft top-k turns the scores into gates that sum to k, and
a head sees the needle as far as its gate is open. The scores are fitted so that, at random k, the
model predicts what the intact one does. The idea is from Matryoshka Attribution (arXiv 2609.25518).
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import ceil
from typing import TYPE_CHECKING, NamedTuple, get_args

from locos._detectors.detector import Fitted
from locos._names import CIRCUIT, Ablation, Mode

if TYPE_CHECKING:
    import numpy as np
    from torch import Tensor

JOINT = "locos-joint"
# Only the heads that attend most to the needle are candidates. This excludes heads that the model
# needs for everything.
_CANDIDATE_SHARE = 1 / 4
# About the share of the heads that the paper ablates.
_CHOSEN_SHARE, _MIN_CHOSEN = 1 / 25, 5
# locos-circuit's sizes k are log-uniform between these shares of the heads.
_SMALLEST, _LARGEST = 1 / 60, 1 / 4
_TEMPERATURE, _BISECTIONS = 0.5, 30


class Round(NamedTuple):
    """What one round measures. Each is [trials, heads]."""

    effects: np.ndarray
    # Attention on the needle.
    attention: np.ndarray


def round_sizes(heads: int) -> list[int]:
    """How many heads each round chooses. Later heads matter less, so later rounds choose more."""
    sizes: list[int] = []
    while sum(sizes) < max(int(heads * _CHOSEN_SHARE), _MIN_CHOSEN):
        sizes.append(max(sum(sizes) // 2, 1))
    return sizes


def choose(measure: Callable[[Sequence[int]], Round]) -> tuple[np.ndarray, np.ndarray]:
    """The scores and the first round's effects, each [trials, heads].

    ``measure(heads)`` runs one round with those heads ablated.

    A chosen head's score is its effect plus those of the heads chosen after it. So the mean scores
    give the order of choice, although a backup's effect may exceed that of the head it backs up.
    """
    # Imported here, since `import locos` lists the detectors and must stay quick.
    import numpy as np

    from locos._stats import best_first

    first, attention = measure([])
    heads = first.shape[1]
    most_attentive = best_first(attention.mean(0))[: ceil(heads * _CANDIDATE_SHARE)]
    is_candidate = np.isin(range(heads), most_attentive)
    first = effects = first * is_candidate
    chosen, gains = list[int](), list[np.ndarray]()
    # The last round need choose only one head: its effects already order the other candidates.
    sizes = [*round_sizes(heads)[:-1], 1]
    for number, size in enumerate(sizes, 1):
        means = effects.mean(0)
        taken = [int(head) for head in best_first(means)[:size] if means[head] > 0]
        chosen += taken
        gains += [effects[:, head] for head in taken]
        is_candidate[taken] = False
        if number == len(sizes) or not taken or not is_candidate.any():
            break
        effects = measure(chosen).effects * is_candidate
    scores = effects * is_candidate
    for head, total in zip(chosen[::-1], np.cumsum(gains[::-1], axis=0), strict=True):
        scores[:, head] = total
    return scores, first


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


@dataclass(frozen=True)
class Joint(Fitted):
    """It also counts the trials that were answered wrongly."""

    ablation: Ablation = Ablation()  # noqa: RUF009 (it is frozen)

    @property
    def gated(self) -> bool:
        return False


_JOINT = tuple(
    Joint(
        choose,
        JOINT if mode == Ablation().mode else f"{JOINT}-{mode}",
        Ablation(mode=mode),
        description=f"Heads chosen one after another, each for what its {mode} ablation takes from "
        "the answer once those before it are ablated. The scores give that order.",
        rows="lead-up",
    )
    for mode in get_args(Mode)
)
FAMILY = (
    *_JOINT,
    Fitted(
        gates_at,
        CIRCUIT,
        description="The heads that are enough to see the evidence, by a learned mask. A score is "
        "the head's mean gate over the sizes of set.",
        rows="lead-up",
    ),
)
