"""Published detectors, based on attention weights or on patching. N is the needle, of n tokens."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

from locos._detectors.detector import Detector, View, mean, total

if TYPE_CHECKING:
    from torch import Tensor

    from locos._model.gradients import Corruption

# How many of the most attended positions `contrastive` looks at.
_TOP = 10


def wu(view: View, *, strict: bool = False) -> Tensor:
    """(1 / n) * the output steps whose most attended position is in N and has that token."""
    copies = view.holds_token(strict=strict).gather(1, view.alpha.argmax(-1).T)
    return copies.sum(0) / view.phrase.sum()


def headkv_r2(view: View) -> Tensor:
    """(1 / n) * the attention, over all output steps, on the n most attended that lie in N."""
    return _top_in_needle(view, view.needle_size).sum((1, 2)) / view.needle_size


def contrastive(view: View) -> Tensor:
    """R = max(a over answer steps - a over the others, 0); a is the share of the top 10 in N."""
    # A masked position can tie for the top with a weight of 0, but it is not attended.
    share = (_top_in_needle(view, _TOP) > 0).sum(-1) / _TOP
    return (mean(share, view.answer) - mean(share, ~view.answer)).clamp(min=0)


def contrastive_shares(gains: Tensor, chance: float) -> Tensor | None:
    """R over its sum across all heads, or None if no head reaches twice the chance level."""
    # R is a ratio of small integers, so it often equals the threshold; rounding must not decide.
    return gains / gains.sum() if gains.max() >= 2 * chance * (1 - 1e-5) else None


def _top_in_needle(view: View, count: int) -> Tensor:
    """Each row's largest weights, with 0 for those outside the needle."""
    weights, positions = view.alpha.topk(min(count, view.alpha.shape[-1]))
    return weights * view.needle[positions]


# The two causal detectors corrupt the needle, and ask which head's clean output restores the
# answer. They run the model themselves, so each scores all layers of a trial at once.


def patching(trial: Corruption) -> list[Tensor]:
    """The gain in logit(gold) - logit(best wrong token) from restoring one head everywhere."""
    runs = trial.each_head_restored()
    unpatched = next(runs)
    gold, wrong = trial.gold, _best_wrong_token(unpatched, trial.gold)
    before = unpatched[gold] - unpatched[wrong]
    return [(logits[gold] - logits[wrong] - before)[None] for logits in runs]


def atp(trial: Corruption) -> list[Tensor]:
    """(z_clean - z_corrupt) . d margin / dz, with the gradient taken in the corrupt run."""

    def margin(logits: Tensor) -> Tensor:
        return logits[-1, trial.gold] - logits[-1, _best_wrong_token(logits[-1], trial.gold)]

    totals: dict[int, Tensor] = {}
    for layer, clean, corrupt, gradient in trial.gradients(margin):
        totals[layer] = ((clean - corrupt) * gradient).sum((0, 2)) + totals.get(layer, 0)
    return list(totals.values())


def _best_wrong_token(logits: Tensor, gold: int) -> int:
    best, second = logits.topk(2).indices.tolist()
    return int(second if best == gold else best)


FAMILY = (
    Detector(wu, description="Wu et al.: how often a head looks at the very token being copied."),
    Detector(
        partial(wu, strict=True),
        "wu-strict",
        description="Wu et al. as published, where a token with another space is no copy.",
    ),
    Detector(
        contrastive,
        description="How much more of a head's top attention is on the evidence while answering.",
        finish=contrastive_shares,
    ),
    Detector(
        lambda view: total(view.alpha, view.needle).amax(-1),
        "window",
        description="The most attention on the evidence from the last tokens of the prompt.",
        rows="prompt-end",
    ),
    Detector(headkv_r2, "headkv-r2", description="HeadKV: top attention that is on the evidence."),
    Detector(
        lambda view: total(total(view.alpha, view.needle), view.answer),
        "srh",
        description="CompressKV: attention on the evidence, summed over the answer.",
    ),
    Detector(
        lambda view: total(view.alpha, view.needle).mean(-1),
        "qr",
        description="QRHead: the question's attention on the evidence, less an empty question's.",
        rows="question",
        null_question="N/A",
    ),
    Detector(
        patching,
        description="How much of the answer a head brings back once the evidence is blanked out.",
        rows="corrupted",
        # On average a patched run covers half the prompt (from the needle on) and half the layers.
        cost=lambda heads: 2 + heads / 4,
    ),
    Detector(
        atp,
        description="Attribution patching: the first-order estimate of patching.",
        rows="corrupted",
        cost=lambda _heads: 2.5,
    ),
)
