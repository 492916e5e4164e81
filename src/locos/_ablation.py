"""What an ablation is: which heads, replaced by what, and when."""

from dataclasses import dataclass
from typing import Literal, get_args

from locos._errors import InputError
from locos._heads import Head

Mode = Literal["query-mean", "query-zero", "output-mean", "output-zero"]
Scope = Literal["all", "decode"]


@dataclass(frozen=True)
class Ablation:
    heads: tuple[Head, ...] = ()
    mode: Mode = "query-mean"
    # "decode" leaves the prompt's rows alone, but for the last, which predicts the first token.
    scope: Scope = "all"
    # False replaces the raw query projection even where a shared norm then moves other heads.
    isolate: bool = True

    def __post_init__(self) -> None:
        for name, value, choices in (("mode", self.mode, Mode), ("scope", self.scope, Scope)):
            if value not in get_args(choices):
                raise InputError(f"No {name} {value!r}; choose {', '.join(get_args(choices))}.")
        object.__setattr__(self, "heads", tuple(sorted(set(self.heads))))

    @property
    def needs_means(self) -> bool:
        return self.mode.endswith("mean")

    @property
    def label(self) -> str:
        """The mode as results name it."""
        raw = not self.isolate and self.mode.startswith("query")
        return self.mode + "+decode" * (self.scope == "decode") + "+raw" * raw
