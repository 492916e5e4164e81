"""What a detector knows about a trial: its steps, and one layer's rows at those steps."""

from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from locos._model.attention.rows import Rows

# How many of the most attended positions `contrastive` looks at.
TOP = 10


@dataclass(frozen=True)
class Steps:
    """Row r is the one that predicts output token r. Columns are positions in the text."""

    needle: Tensor  # [positions], bool
    spells_answer: Tensor  # [positions], bool: the part of the needle that is the answer
    answer: Tensor  # [rows], bool: the output token is part of the answer
    # [rows, positions], bool: a phrase position holds the output token, whitespace aside or not.
    same_text: Tensor
    same_id: Tensor
    needle_size: int
    phrase_size: int

    def to(self, like: Tensor) -> "Steps":
        fields = vars(self).values()
        return Steps(*(x.to(like.device) if isinstance(x, Tensor) else x for x in fields))  # type: ignore[arg-type]


@dataclass
class View:
    """One layer's rows, with what several detectors would each work out from them."""

    rows: Rows
    steps: Steps

    @cached_property
    def most_attended(self) -> Tensor:
        """[heads, rows]"""
        return self.rows.alpha.argmax(-1)

    @cached_property
    def top_in_needle(self) -> Tensor:
        """Each row's largest weights in falling order, with 0 for those outside the needle."""
        alpha = self.rows.alpha
        weights, positions = alpha.topk(min(max(TOP, self.steps.needle_size), alpha.shape[-1]))
        return weights * self.steps.needle[positions]
