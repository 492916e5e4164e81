"""The detectors that read rows of the prompt. ``mass`` is the attention on N: [heads, rows]."""

from torch import Tensor

WINDOW_ROWS = 8
NULL_QUESTION = "N/A"


def window(mass: Tensor) -> Tensor:
    """The largest mass in the prompt's last rows."""
    return mass[:, -WINDOW_ROWS:].amax(-1)


def qr(mass: Tensor, null_mass: Tensor) -> Tensor:
    """The mean mass over the question's rows, less that over the null question's."""
    return mass.mean(-1) - null_mass.mean(-1)
