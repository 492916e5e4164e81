"""What a detector is: a function from a view of one layer's attention to a score for each head."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any, Literal

from locos._errors import InputError

if TYPE_CHECKING:
    from torch import Tensor

    from locos._model.observing import Rows

RowsRead = Literal["reply", "lead-up", "question", "prompt-end", "corrupted"]
Readout = Literal["raw", "exact", "lens", "total"]

# The readouts that each kind of rows allows, the default first. Rows of the prompt predict no
# token of the reply, and so have no phi.
_READOUTS: dict[str, tuple[Readout | None, ...]] = {
    "reply": ("raw", "exact", "lens", "total"),
    "lead-up": ("total",),
    "question": (None,),
    "prompt-end": (None,),
    "corrupted": (None,),
}
# A detector's name is also used as a file name.
_NAME = re.compile(r"[A-Za-z_][\w-]{0,63}")


@dataclass(frozen=True)
class Detector:
    """A way to score heads. ``score(view)`` is given one layer of one trial at a time.

    ``rows`` says which query positions the view holds: those that predict the "reply", the
    "lead-up" from the question to the answer, those of the "question", or the last of the prompt
    ("prompt-end"). The first two are scored only on trials that the model answers correctly.
    The last two have no ``view.phi``, and the lead-up's readout is always "total".

    ``readout`` says what ``view.phi`` measures: the direct effect on the token's logit ("raw"), the
    same with the norms folded in ("exact") or through a tuned "lens", or the "total" effect on the
    answer's log-odds, through all later layers.
    """

    score: Callable[[Any], Any]
    name: str = ""
    _: KW_ONLY
    description: str = ""
    rows: RowsRead = "reply"
    readout: Readout | None = None
    # With this question in place of the trial's, the score is taken again and subtracted.
    null_question: str | None = None
    # Given all layers' scores and the needle's share of the prompt: the trial's scores, or None
    # to leave the trial out.
    finish: Callable[[Any, float], Any] | None = None
    # False for a quantity that is for analysis, not for ranking heads.
    ranks: bool = True
    # Given the number of heads, how many passes over a prompt it takes. For --dry-run.
    cost: Callable[[int], float] | None = None

    def __post_init__(self) -> None:
        if not callable(self.score):
            raise InputError(f"A detector is a name or a function of a view, not {self.score!r}.")
        if self.rows not in _READOUTS:
            raise InputError(f"No rows {self.rows!r}; choose one of {', '.join(_READOUTS)}.")
        if self.readout not in (None, *_READOUTS[self.rows]):
            raise InputError(f"The rows {self.rows!r} cannot have the readout {self.readout!r}.")
        if self.null_question is not None and self.rows != "question":
            raise InputError('A null question goes with rows="question".')
        name = self.name or getattr(self.score, "__name__", "").strip("<>")
        if not _NAME.fullmatch(name):
            raise InputError(
                f"{name!r} cannot name a detector. Use letters, digits, - and _, as in "
                'locos.Detector(function, "mine").'
            )
        documented = self.score.__doc__ if hasattr(self.score, "__name__") else None
        first_line = (documented or "").strip().partition("\n")[0]
        object.__setattr__(self, "name", name)
        object.__setattr__(self, "description", self.description or first_line)
        object.__setattr__(self, "readout", self.readout or _READOUTS[self.rows][0])

    @property
    def gated(self) -> bool:
        """Whether it counts only the trials that the model answers correctly."""
        return self.rows in ("reply", "lead-up")

    @property
    def causal(self) -> bool:
        """Whether it patches a corrupted run, and so is given no ``View``."""
        return self.rows == "corrupted"


@dataclass(frozen=True)
class Fitted(Detector):
    """A detector that is fitted to all trials at once, and so is given no ``View``."""

    score: Callable[..., Any]


class View:
    """One layer of one trial. A row is a query position; a position is a key position."""

    def __init__(
        self,
        rows: Rows,
        readout: str | None,
        masks: Callable[[str], Tensor],
        copy: Callable[[Tensor], Tensor] = lambda tensor: tensor,
    ) -> None:
        self._rows, self._readout, self._masks, self._copy = rows, readout, masks, copy
        self.layer = rows.layer.index
        # [heads, rows, positions]: the attention weights.
        self.alpha = copy(rows.alpha)

    @property
    def phi(self) -> Tensor:
        """[heads, rows, positions]: what each position adds, through the head, to the readout."""
        if self._readout is None:
            raise InputError('Rows of the prompt have no phi. Use rows="reply" or "lead-up".')
        return self._copy(self._rows.phi(self._readout))

    @property
    def needle(self) -> Tensor:
        """[positions], bool: the evidence."""
        return self._mask("needle")

    @property
    def answer(self) -> Tensor:
        """[rows], bool: the row predicts a token of the answer."""
        return self._mask("answer")

    @property
    def needle_size(self) -> int:
        """``needle.sum()``, without waiting for the device."""
        return len(self._mask("needle_positions"))

    @property
    def spells_answer(self) -> Tensor:
        """[positions], bool: the part of the needle that is the answer, if any is."""
        return self._mask("spells_answer")

    @property
    def phrase(self) -> Tensor:
        """[positions], bool: the part of the needle that is there to be copied; else all of it."""
        return self._mask("phrase")

    def holds_token(self, *, strict: bool = False) -> Tensor:
        """[rows, positions], bool: a position of the phrase holds the token that the row predicts.

        Whitespace around a token is ignored, unless ``strict``.
        """
        return self._mask("same_id" if strict else "same_text")

    def _mask(self, name: str) -> Tensor:
        return self._copy(self._masks(name))


def total(values: Tensor, mask: Tensor) -> Tensor:
    """The masked sum over the last axis. Indexing by the mask would wait for the device."""
    return values @ mask.to(values.dtype)


def mean(values: Tensor, mask: Tensor) -> Tensor:
    """The masked mean over the last axis, or 0 if the mask is empty."""
    return total(values, mask) / mask.sum().clamp(min=1)
