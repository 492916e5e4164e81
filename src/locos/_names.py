"""What labels a result: its task, its ranking of heads and its ablation.

Run folders store each as a string, which is parsed only here.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Final, Literal, NamedTuple, cast, get_args

from locos._errors import InputError
from locos._heads import Head, Shape

# The ranking and the mode of the model with no head ablated.
INTACT = "none"
# The mode in which only a ranking's heads see the evidence, and the ranking that leaves none.
KEEP_ONLY: Final = "keep-only"
NO_HEAD = "no-head"
# The detector that learns which heads are enough.
CIRCUIT = "locos-circuit"
RANDOM_CONTROLS = ("random", "layer-random")
CONTROLS = ("bottom", *RANDOM_CONTROLS)
# The heads in the first ranking's top k that are (True) or are not (False) in the second's.
COMBINED = {
    "consensus": ("locos", "wu", True),
    "locos-only": ("locos", "wu", False),
    "wu-only": ("wu", "locos", False),
}
# Names that a detector or a head file cannot have.
RESERVED = (INTACT, NO_HEAD, *CONTROLS, *COMBINED)

# The held-out probes. "probes:<variant>" is one kind of them, or a control made from them.
PROBES = "probes"
NO_NEEDLE = "probes:no-needle"
# The same contexts, with questions that their needles do not answer. Its accuracy is how often the
# reply still gives the needle's answer.
UNANSWERABLE = "probes:unanswerable"
LITERAL = "probes:literal"
# What a model knows without a context; the task "parametric" pools them.
PARAMETRIC_TASKS = ("cities", "popqa", "arithmetic")
PARAMETRIC = "parametric"
TEXT = "text"

# dataset[+option...][:kind]. A plus inside a file's name does not begin an option.
_TASK = re.compile(r"((?:.*\.(?:jsonl?|[ct]sv|xlsx|parquet)(?![^+:]))?[^+]*)([^:]*)(.*)", re.S)


class TaskName(NamedTuple):
    """``probes+mine:who`` has the base ``probes:who`` and the options ``+mine``."""

    # The questions: a data set, and perhaps one kind of question in it.
    base: str
    # How it is answered and graded: thinking, a temperature, a grader. Each begins with a plus.
    options: str

    @property
    def probe_kind(self) -> str | None:
        """``who`` for ``probes:who``."""
        family, colon, kind = self.base.partition(":")
        return kind if family == PROBES and colon else None

    @property
    def has_needles(self) -> bool:
        return self.base.partition(":")[0] in (PROBES, "niah", "nolima")

    @property
    def is_parametric(self) -> bool:
        return self.base in (*PARAMETRIC_TASKS, PARAMETRIC)

    @property
    def is_downstream(self) -> bool:
        return not (self.has_needles or self.is_parametric or self == (TEXT, ""))


def parse_task(name: str) -> TaskName:
    _, dataset, options, kind, _ = _TASK.split(name, maxsplit=1)
    return TaskName(dataset + kind, options)


def parent_task(name: str) -> str | None:
    """The task that would pool this one: ``babilong`` for ``babilong:qa2``."""
    parent, _, kind = name.rpartition(":")
    # Reasoning step by step, or any option, makes a task of its own.
    return None if kind == "steps" or "+" in kind else parent


class RankingName(NamedTuple):
    """A detector (``wu``, ``wu@niah``) or a control (``random``, ``layer-random:wu``)."""

    # The detector, the control or the file of heads.
    method: str
    # The extra probe set that a detector was scored on, if any.
    probe_set: str = ""
    # The ranking that a control follows, if it is not the run's default.
    follows: str = ""

    @property
    def control(self) -> str | None:
        return self.method if self.method in CONTROLS else None


def parse_ranking(name: str) -> RankingName:
    control, _, follows = name.partition(":")
    if control in CONTROLS:
        return RankingName(control, follows=follows)
    method, _, probe_set = name.partition("@")
    return RankingName(method, probe_set)


def without_probe_set(name: str) -> str:
    """``wu`` for ``wu@niah``, and ``bottom:wu`` for ``bottom:wu@niah``."""
    return name.partition("@")[0]


Mode = Literal["query-mean", "query-zero", "output-mean", "output-zero"]
# The test of sufficiency needs marked evidence, so only ablate and evaluate have it.
TestMode = Literal[Mode, "keep-only"]
Scope = Literal["all", "question", "decode"]


def parse_mode(label: str) -> tuple[str, Scope, bool]:
    """A label such as ``query-mean+decode+raw``: its mode, its scope and whether it is raw."""
    mode, *options = label.split("+")
    scope = next((each for each in get_args(Scope) if each in options), "all")
    return mode, cast(Scope, scope), "raw" in options


@dataclass(frozen=True)
class Ablation:
    """Which heads are ablated, and how: their queries or outputs become a mean or zero.

    Under keep-only they are blinded to the evidence, always from the question on. So there
    ``heads`` are all but those that are kept.
    """

    heads: tuple[Head, ...] = ()
    mode: TestMode = "query-mean"
    # Where it starts: at the first token, at the question, or at the prompt's last position
    # ("decode"), which predicts the reply's first token.
    scope: Scope = "all"
    # False replaces the raw query projection, even if a norm across heads then changes the others.
    isolate: bool = True

    def __post_init__(self) -> None:
        for name, value, choices in (("mode", self.mode, TestMode), ("scope", self.scope, Scope)):
            if value not in get_args(choices):
                raise InputError(f"No {name} {value!r}; choose {', '.join(get_args(choices))}.")
        object.__setattr__(self, "heads", tuple(sorted(set(self.heads))))
        if self.blinds:
            object.__setattr__(self, "scope", "question")

    @classmethod
    def of_label(cls, label: str, chosen: Iterable[Head], shape: Shape) -> "Ablation":
        """The test of a ranking's ``chosen`` heads in the mode that results name so."""
        mode, scope, raw = parse_mode(label)
        heads = {*shape.heads} - {*chosen} if mode == KEEP_ONLY else chosen
        ablation = cls(tuple(heads), mode, scope, not raw)  # type: ignore[arg-type]
        if ablation.label != label:
            raise InputError(f"{label!r} does not name an ablation.")
        return ablation

    @property
    def blinds(self) -> bool:
        return self.mode == KEEP_ONLY

    @property
    def needs_means(self) -> bool:
        return self.mode in ("query-mean", "output-mean")

    @property
    def hook_point(self) -> Literal["output", "query", "raw_query"]:
        """The activation that is replaced, as an attribute of a layer's structure."""
        if self.mode in ("output-mean", "output-zero"):
            return "output"
        return "query" if self.isolate else "raw_query"

    @property
    def label(self) -> str:
        """The mode as results name it, which ``parse_mode`` reads."""
        scope = "" if self.scope == "all" or self.blinds else f"+{self.scope}"
        raw = "+raw" if self.hook_point == "raw_query" else ""
        return self.mode + scope + raw
