"""The detectors that read the rows which wrote the output. Each gives a score per head."""

from collections.abc import Callable

from torch import Tensor

from locos._detectors.steps import Steps
from locos._model.rows import Rows


def contrast(phi: Tensor, steps: Steps) -> Tensor:
    """s = sum_{j in N} phi_j - n / (K - n) * sum_{j not in N} phi_j, averaged over answer steps."""
    n = steps.needle.sum()
    inside, outside = phi[..., steps.needle].sum(-1), phi[..., ~steps.needle].sum(-1)
    return (inside - n / (steps.lengths - n).clamp(min=1) * outside)[:, steps.answer].mean(-1)


def locos(rows: Rows, steps: Steps) -> Tensor:
    """phi_j = alpha_j * u_y . W_O v_j"""
    return contrast(rows.phi(), steps)


def locos_exact(rows: Rows, steps: Steps) -> Tensor:
    """u_y takes in the norms and multipliers on the way, so that phi adds up to the logit."""
    return contrast(rows.phi("exact"), steps)


def locos_lens(rows: Rows, steps: Steps) -> Tensor:
    """u_y becomes (I + A_l)^T u_y, with A_l from a tuned lens."""
    return contrast(rows.phi("lens"), steps)


def attention(rows: Rows, steps: Steps) -> Tensor:
    """phi_j = alpha_j"""
    return contrast(rows.alpha, steps)


def dla(rows: Rows, steps: Steps) -> Tensor:
    """sum_j phi_j, with no contrast."""
    return rows.phi()[:, steps.answer].sum(-1).mean(-1)


def wu(rows: Rows, steps: Steps) -> Tensor:
    """(1 / n) * the output steps whose most attended position is in N and holds the token."""
    return _copies(rows.alpha, steps.same_text) / steps.needle.sum()


def wu_strict(rows: Rows, steps: Steps) -> Tensor:
    """As published: ids must be equal, so a name without its leading space never counts."""
    return _copies(rows.alpha, steps.same_id) / steps.needle.sum()


def _copies(alpha: Tensor, holds_token: Tensor) -> Tensor:
    return holds_token.gather(1, alpha.argmax(-1).T).sum(0)


DETECTORS: dict[str, Callable[[Rows, Steps], Tensor]] = {
    "locos": locos,
    "attention": attention,
    "dla": dla,
    "wu": wu,
    "wu-strict": wu_strict,
    "locos-exact": locos_exact,
    "locos-lens": locos_lens,
}
