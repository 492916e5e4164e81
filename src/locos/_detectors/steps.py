"""What a detector knows about a trial besides its attention rows."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Steps:
    """Row r is the one that predicts output token r. Columns are positions in the text."""

    needle: Tensor  # [positions], bool
    answer: Tensor  # [rows], bool: the output token is part of the answer
    lengths: Tensor  # [rows]: the positions up to and including the row
    # [rows, positions], bool: a needle position holds the output token, whitespace aside or not.
    same_text: Tensor
    same_id: Tensor

    def to(self, like: Tensor) -> "Steps":
        return Steps(*(tensor.to(like.device) for tensor in vars(self).values()))
