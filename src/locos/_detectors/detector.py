"""What a detector is: a function from one layer's rows to a score a head, and what it needs."""

import re
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

from locos._errors import InputError

RowsRead = Literal["reply", "lead-up", "question", "prompt-end", "corrupted"]
Readout = Literal["raw", "exact", "lens", "total"]

# The readouts that each kind of rows can have, the usual one first. Without a token to read
# towards there is no phi.
_READOUTS: dict[str, tuple[Readout | None, ...]] = {
    "reply": ("raw", "exact", "lens", "total"),
    "lead-up": ("total",),
    "question": (None,),
    "prompt-end": (None,),
    "corrupted": (None,),
}
# A name is also that of a file and of a row in a table.
_NAME = re.compile(r"[A-Za-z_][\w-]{0,63}")


@dataclass(frozen=True)
class Detector:
    """A way to score heads. ``score(view)`` is given one layer of one trial at a time.

    ``rows`` says which attention rows the view holds: those that wrote the "reply", the "lead-up"
    from the question to the answer, those of the "question", or the last of the prompt
    ("prompt-end"). The first two are read only where the model answers rightly.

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
    # Given the number of heads, the passes over a whole prompt that it takes. For --dry-run.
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
        """Whether it counts only the trials that pass the gate."""
        return self.rows in ("reply", "lead-up")

    @property
    def causal(self) -> bool:
        return self.rows == "corrupted"

    @property
    def is_one_pass(self) -> bool:
        return not self.causal and self.readout != "total"
