"""The detectors that read the rows which wrote the output. Each gives a score per head."""

from collections.abc import Callable

import torch
from torch import Tensor

from locos._detectors.steps import TOP, Steps, View
from locos._model.attention.rows import Rows


def contrast(phi: Tensor, steps: Steps) -> Tensor:
    """The mean of s over the answer steps."""
    return _mean(_by_row(phi, steps.needle), steps.answer)


def _by_row(phi: Tensor, needle: Tensor) -> Tensor:
    """s = sum_{j in N} phi_j - n / (K - n) * sum_{j not in N} phi_j, for a text's last rows."""
    n, (_, rows, positions) = needle.sum(), phi.shape
    lengths = torch.arange(positions - rows, positions, device=phi.device) + 1
    return _sum(phi, needle) - n / (lengths - n).clamp(min=1) * _sum(phi, ~needle)


def locos(view: View) -> Tensor:
    """phi_j = alpha_j * u_y . W_O v_j"""
    return contrast(view.rows.phi(), view.steps)


def locos_exact(view: View) -> Tensor:
    """u_y takes in the norms and multipliers on the way, so that phi adds up to the logit."""
    return contrast(view.rows.phi("exact"), view.steps)


def locos_lens(view: View) -> Tensor:
    """u_y becomes (I + A_l)^T u_y, with A_l from a tuned lens."""
    return contrast(view.rows.phi("lens"), view.steps)


def locos_total(rows: Rows, needle: Tensor) -> Tensor:
    """u_y W_O becomes d log-odds(answer) / d the head's output, and s is summed over the rows."""
    return _by_row(rows.phi("total"), needle).sum(-1)


def attention(view: View) -> Tensor:
    """phi_j = alpha_j"""
    return contrast(view.rows.alpha, view.steps)


def dla(view: View) -> Tensor:
    """sum_j phi_j, with no contrast."""
    return _mean(view.rows.phi().sum(-1), view.steps.answer)


def needle_phi(view: View) -> Tensor:
    """sum_{j in N} phi_j, with no contrast."""
    return _mean(_sum(view.rows.phi(), view.steps.needle), view.steps.answer)


def answer_phi(view: View) -> Tensor:
    """The same over the needle's tokens that spell the answer."""
    return _mean(_sum(view.rows.phi(), view.steps.spells_answer), view.steps.answer)


def wu(view: View) -> Tensor:
    """(1 / n) * the output steps whose most attended position is in N and holds the token."""
    return _copies(view, view.steps.same_text)


def wu_strict(view: View) -> Tensor:
    """As published: ids must be equal, so a name without its leading space never counts."""
    return _copies(view, view.steps.same_id)


def headkv_r2(view: View) -> Tensor:
    """(1 / n) * the attention, over all output steps, on the n most attended that lie in N."""
    n = view.steps.needle_size
    return view.top_in_needle[..., :n].sum((1, 2)) / n


def srh(view: View) -> Tensor:
    """The attention mass on N, summed over answer steps."""
    return _sum(_sum(view.rows.alpha, view.steps.needle), view.steps.answer)


def contrastive(view: View) -> Tensor:
    """R = max(a over answer steps - a over the others, 0); a is the share of the top 10 in N."""
    # A hidden position can tie for the top with a weight of 0, but it is not attended.
    share = (view.top_in_needle[..., :TOP] > 0).sum(-1) / TOP
    return (_mean(share, view.steps.answer) - _mean(share, ~view.steps.answer)).clamp(min=0)


def contrastive_shares(gains: Tensor, needle: int, prompt: int) -> Tensor | None:
    """R over its sum across all heads, or None if no head reaches twice the chance level."""
    # R is a ratio of small integers, so it often meets the bar exactly; rounding must not decide.
    return gains / gains.sum() if gains.max() >= 2 * needle / prompt * (1 - 1e-5) else None


def _copies(view: View, holds_token: Tensor) -> Tensor:
    return holds_token.gather(1, view.most_attended.T).sum(0) / view.steps.phrase_size


def _sum(values: Tensor, chosen: Tensor) -> Tensor:
    # A product, since indexing by a mask would copy the values and wait for the device.
    return values @ chosen.to(values.dtype)


def _mean(values: Tensor, chosen: Tensor) -> Tensor:
    """0 if none is chosen."""
    return _sum(values, chosen) / chosen.sum().clamp(min=1)


DETECTORS: dict[str, Callable[[View], Tensor]] = {
    "locos": locos,
    "attention": attention,
    "dla": dla,
    "wu": wu,
    "wu-strict": wu_strict,
    "contrastive": contrastive,
    "headkv-r2": headkv_r2,
    "srh": srh,
    "locos-exact": locos_exact,
    "locos-lens": locos_lens,
    "needle-phi": needle_phi,
    "answer-phi": answer_phi,
}
