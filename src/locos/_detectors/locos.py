"""The LOCOS score and its variants (Gema, Alex and Minervini 2026).

For the attention row that predicts the token y, what position j adds to y's logit through a head is

    phi_j = alpha_j * u_y . W_O v_j

With n needle positions N among the K up to the row's own, the head's score at that step is

    s = sum_{j in N} phi_j  -  n / (K - n) * sum_{j not in N} phi_j

and its score on a trial is the mean of s over the steps of the answer. The variants change only the
readout, which stands in the place of u_y:

    raw     u_y, the token's row of the unembedding
    exact   u_y with the norms and multipliers folded in, so that phi adds up to the logit
    lens    (I + A_l)^T u_y, with A_l from a tuned lens, whose bias adds alpha_j u_y . b_l to phi_j
    total   in place of u_y W_O, d log-odds(answer) / d the head's output
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from locos._detectors.detector import Detector, View, mean, total

if TYPE_CHECKING:
    from torch import Tensor


def contrast(phi: Tensor, needle: Tensor) -> Tensor:
    """s for each of a text's last rows: [heads, rows, positions] -> [heads, rows]."""
    n = needle.sum()
    k = needle.new_ones(len(needle)).cumsum(0)[-phi.shape[1] :]
    return total(phi, needle) - n / (k - n).clamp(min=1) * total(phi, ~needle)


def locos(view: View) -> Tensor:
    return mean(contrast(view.phi, view.needle), view.answer)


FAMILY = (
    Detector(locos, description="What a head writes towards the answer from the evidence."),
    Detector(
        lambda view: mean(contrast(view.alpha, view.needle), view.answer),
        "attention",
        description="How much more a head attends to the evidence than to the rest.",
    ),
    Detector(
        lambda view: mean(view.phi.sum(-1), view.answer),
        "dla",
        description="Direct logit attribution: all that a head writes towards the answer.",
    ),
    Detector(
        locos,
        "locos-exact",
        description="LOCOS with the model's norms folded in.",
        readout="exact",
    ),
    Detector(locos, "locos-lens", description="LOCOS read through a tuned lens.", readout="lens"),
    Detector(
        lambda view: contrast(view.phi, view.needle).sum(-1),
        "locos-total",
        description="LOCOS with a head's effect through all later layers, from the question on.",
        rows="lead-up",
    ),
    Detector(
        lambda view: mean(total(view.phi, view.needle), view.answer),
        "needle-phi",
        description="What a head writes from the evidence, with nothing subtracted.",
        ranks=False,
    ),
    Detector(
        lambda view: mean(total(view.phi, view.spells_answer), view.answer),
        "answer-phi",
        description="The part of that which comes from tokens that spell the answer.",
        ranks=False,
    ),
)
