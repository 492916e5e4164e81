"""What an ablation is: which heads, replaced by what, and when."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

from locos._errors import InputError
from locos._heads import Head
from locos._names import ModeLabel, parse_mode

Mode = Literal["query-mean", "query-zero", "output-mean", "output-zero"]
Scope = Literal["all", "decode"]


class _Replacement(NamedTuple):
    of_query: bool
    by_mean: bool


_REPLACEMENTS: dict[Mode, _Replacement] = {
    "query-mean": _Replacement(of_query=True, by_mean=True),
    "query-zero": _Replacement(of_query=True, by_mean=False),
    "output-mean": _Replacement(of_query=False, by_mean=True),
    "output-zero": _Replacement(of_query=False, by_mean=False),
}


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

    @classmethod
    def of_label(cls, heads: Iterable[Head], label: str) -> "Ablation":
        mode, decode, raw = parse_mode(label)
        scope: Scope = "decode" if decode else "all"
        ablation = cls(tuple(heads), mode, scope, not raw)  # type: ignore[arg-type]
        if ablation.label != label:
            raise InputError(f"{label!r} does not name an ablation.")
        return ablation

    @property
    def needs_means(self) -> bool:
        return _REPLACEMENTS[self.mode].by_mean

    @property
    def site(self) -> Literal["output", "query", "raw_query"]:
        """What is replaced, as a layer of the anatomy names it."""
        if not _REPLACEMENTS[self.mode].of_query:
            return "output"
        return "query" if self.isolate else "raw_query"

    @property
    def label(self) -> str:
        """The mode as results name it."""
        return str(ModeLabel(self.mode, self.scope == "decode", self.site == "raw_query"))
