"""Heads chosen together, so that a head is judged with those before it already ablated.

Let a head output g z + (1 - g) z', where z' is its output under the ablation. Its *effect* is the
gradient of the gold's log-odds with respect to g: to first order, what ablating it would take away.
The head with the largest effect is chosen and really ablated, and the effects are measured again.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import ceil
from typing import TYPE_CHECKING, NamedTuple, get_args

from locos._detectors.detector import Detector
from locos._names import Ablation, Mode

if TYPE_CHECKING:
    import numpy as np

NAME = "locos-joint"
# Only the heads that attend most to the needle may be chosen. Others would break the model too.
_CANDIDATES = 1 / 4
# Choosing goes on to about the share of the heads that the paper ablates.
_SHARE, _FEWEST = 1 / 25, 5


class Round(NamedTuple):
    """Each is [trials, heads]."""

    effects: np.ndarray
    # On the needle.
    attention: np.ndarray


def round_sizes(heads: int) -> list[int]:
    """How many heads each round chooses. Later ones matter less, and take more."""
    sizes: list[int] = []
    while sum(sizes) < max(int(heads * _SHARE), _FEWEST):
        sizes.append(max(sum(sizes) // 2, 1))
    return sizes


def choose(measure: Callable[[Sequence[int]], Round]) -> tuple[np.ndarray, np.ndarray]:
    """By trial and head, the scores and the first round's effects. ``measure`` ablates some heads.

    A chosen head's score is its effect plus those of the heads chosen after it. So the mean scores
    give the order of choice, although a backup's effect may exceed that of the head it backs up.
    """
    # Here, since `import locos` lists the detectors and must stay quick.
    import numpy as np

    from locos._stats import best_first

    first, attention = measure([])
    heads = first.shape[1]
    is_open = np.isin(range(heads), best_first(attention.mean(0))[: ceil(heads * _CANDIDATES)])
    first = effects = first * is_open
    chosen, gains = list[int](), list[np.ndarray]()
    # The last round orders all the candidates that are left.
    for size in [*round_sizes(heads)[:-1], 0]:
        means = effects.mean(0)
        taken = [int(head) for head in best_first(means)[: size or 1] if means[head] > 0]
        chosen += taken
        gains += [effects[:, head] for head in taken]
        is_open[taken] = False
        if not (size and taken and is_open.any()):
            break
        effects = measure(chosen).effects * is_open
    scores = effects * is_open
    for head, total in zip(chosen[::-1], np.cumsum(gains[::-1], axis=0), strict=True):
        scores[:, head] = total
    return scores, first


@dataclass(frozen=True)
class Joint(Detector):
    """It is given all trials at once, and counts each of them."""

    ablation: Ablation = Ablation()  # noqa: RUF009 (it is frozen)

    @property
    def gated(self) -> bool:
        return False


FAMILY = tuple(
    Joint(
        choose,
        NAME if mode == Ablation().mode else f"{NAME}-{mode}",
        Ablation(mode=mode),
        description=f"Heads chosen one after another, each for what its {mode} ablation takes from "
        "the answer once those before it are ablated. The scores give that order.",
        rows="lead-up",
    )
    for mode in get_args(Mode)
)
