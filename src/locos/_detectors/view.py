"""What a detector is shown: one layer's attention rows, and what their positions hold."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from locos._errors import InputError

if TYPE_CHECKING:
    from torch import Tensor

    from locos._model.attention.rows import Rows


class View:
    """One layer of one trial. A row is a step of attention; a position is a token of the text."""

    def __init__(
        self,
        rows: Rows,
        readout: str | None,
        marks: Callable[[str], Tensor],
        shown: Callable[[Tensor], Tensor] = lambda tensor: tensor,
    ) -> None:
        self._rows, self._readout, self._find_marks, self._shown = rows, readout, marks, shown
        self.layer = rows.layer.index
        # [heads, rows, positions]: the attention weights.
        self.alpha = shown(rows.alpha)

    @property
    def phi(self) -> Tensor:
        """[heads, rows, positions]: what each position adds, through the head, to the readout."""
        if self._readout is None:
            raise InputError('Rows of the prompt have no phi. Use rows="reply" or "lead-up".')
        return self._shown(self._rows.phi(self._readout))

    @property
    def needle(self) -> Tensor:
        """[positions], bool: the evidence."""
        return self._marks("needle")

    @property
    def answer(self) -> Tensor:
        """[rows], bool: the row predicts a token of the answer."""
        return self._marks("answer")

    @property
    def needle_size(self) -> int:
        """``needle.sum()``, without waiting for the device."""
        return len(self._marks("needle_positions"))

    @property
    def spells_answer(self) -> Tensor:
        """[positions], bool: the part of the needle that is the answer, if any is."""
        return self._marks("spells_answer")

    @property
    def phrase(self) -> Tensor:
        """[positions], bool: the part of the needle that is there to be copied; else all of it."""
        return self._marks("phrase")

    def holds_token(self, *, strict: bool = False) -> Tensor:
        """[rows, positions], bool: a position of the phrase holds the token that the row predicts.

        Whitespace around a token is ignored, unless ``strict``.
        """
        return self._marks("same_id" if strict else "same_text")

    def _marks(self, name: str) -> Tensor:
        return self._shown(self._find_marks(name))


def total(values: Tensor, chosen: Tensor) -> Tensor:
    """The sum over the chosen of the last axis. Indexing by a mask would wait for the device."""
    return values @ chosen.to(values.dtype)


def mean(values: Tensor, chosen: Tensor) -> Tensor:
    """0 if none is chosen."""
    return total(values, chosen) / chosen.sum().clamp(min=1)
