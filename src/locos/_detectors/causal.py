"""The detectors that corrupt the needle and ask which head's clean output restores the answer.

They make passes of their own, so each is given the whole corrupted trial and scores all layers.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from locos._detectors.detector import Detector

if TYPE_CHECKING:
    from torch import Tensor

    from locos._model.attention.corruption import Corruption


def patching(trial: Corruption) -> list[Tensor]:
    """The gain in logit(gold) - logit(rival) from restoring one head at all positions."""
    runs = trial.each_head_restored()
    unpatched = next(runs)
    gold, rival = trial.gold, _rival(unpatched, trial.gold)
    before = unpatched[gold] - unpatched[rival]
    return [(logits[gold] - logits[rival] - before)[None] for logits in runs]


def atp(trial: Corruption) -> list[Tensor]:
    """(z_clean - z_corrupt) . d margin / dz, with the gradient taken in the corrupt run."""

    def margin(logits: Tensor) -> Tensor:
        return logits[-1, trial.gold] - logits[-1, _rival(logits[-1], trial.gold)]

    totals: dict[int, Tensor] = {}
    for layer, clean, corrupt, slope in trial.gradients(margin):
        totals[layer] = ((clean - corrupt) * slope).sum((0, 2)) + totals.get(layer, 0)
    return list(totals.values())


def _rival(logits: Tensor, gold: int) -> int:
    """The corrupt run's best token other than the gold."""
    best, second = logits.topk(2).indices.tolist()
    return int(second if best == gold else best)


FAMILY = (
    Detector(
        patching,
        description="How much of the answer a head brings back once the evidence is blanked out.",
        rows="corrupted",
        # Each run starts at the needle, and a patch runs half the layers, on average.
        cost=lambda heads: 2 + heads / 4,
    ),
    Detector(
        atp,
        description="Attribution patching: the first-order estimate of patching.",
        rows="corrupted",
        cost=lambda _heads: 2.5,
    ),
)
