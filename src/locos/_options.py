"""Every option, declared once: its type, its default, its limits and its help text.

A field with an ``Option`` is a flag of the command and a keyword argument in Python. A field
without one is set by a preset or by the code. ``locos --help`` imports this, so keep it light.
"""

import inspect
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial, wraps
from inspect import Parameter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self, TypeVar, cast

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)

from locos._detectors import DEFAULT_DETECTORS, DETECTORS
from locos._errors import InputError, python_call
from locos._heads import BITS
from locos._names import CIRCUIT, KEEP_ONLY, Ablation, Mode, Scope, TestMode

if TYPE_CHECKING:
    from locos._data.fields import ReadOptions

Function = TypeVar("Function", bound=Callable[..., Any])
# By name, the options that the user gave. The others come from a preset, or keep their default.
Options = Mapping[str, Any]

BUILTIN = "builtin"
MAX_DROP = 0.05
# The sizes in DuoAttention's published patterns.
SINK, RECENT = 128, 256
# The defaults of keep-only. Its k are 2.5%, 5%, 10% and 20% of the heads.
SUFFICIENCY = {
    "mode": KEEP_ONLY,
    "scope": "question",
    "default_heads": (CIRCUIT, "locos", "random"),
    "default_k": (1, 2, 4, 8),
    "default_k_of": 40,
}
# Upper limits, by the last word of an option's name. Larger sizes would exhaust memory in planning.
_MOST = {"trials": 200_000} | dict.fromkeys(("depths", "names", "draws", "seeds"), 1000)
_MOST |= dict.fromkeys(("length", "lengths", "tokens", "reply"), 2**24)


@dataclass(frozen=True)
class Option:
    """What the user is told of a field."""

    # The heading that --help lists it under.
    panel: str | None
    help: str
    # The default in words, where its value says too little.
    usually: str = ""
    # Its names, where they are not the field's.
    flag: str = ""
    keyword: str = ""
    metavar: str | None = None
    # ``Settings.options`` copies these from the field.
    name: str = ""
    type: Any = None
    default: Any = None

    @property
    def shown_default(self) -> str:
        values = () if self.type is bool else as_list(self.default) or ()
        return self.usually or ",".join(map(str, values))


def as_list(value: Any) -> Any:
    """Take "a,b", a lone number or a path for a list, and drop repeats."""
    if isinstance(value, str):
        value = [part.strip() for part in value.split(",") if part.strip()]
    elif isinstance(value, int | float | os.PathLike):
        value = [value]
    if not isinstance(value, Iterable):
        return value
    return tuple(dict.fromkeys(os.fspath(v) if isinstance(v, os.PathLike) else v for v in value))


def split_probe_sets(probes: str) -> tuple[str, tuple[str, ...]]:
    """The run's own probe set, and any further ones. A file's name may hold a comma."""
    parts, sets = probes.split(","), list[str]()
    while parts:
        joined = (",".join(parts[:count]).strip() for count in range(len(parts), 1, -1))
        own = next(filter(_names_a_file, joined), parts[0].strip())
        sets, parts = [*sets, own], parts[own.count(",") + 1 :]
    first, *others = as_list(filter(None, sets)) or (probes,)
    return first, tuple(others)


def _names_a_file(spec: str) -> bool:
    name, _, path = spec.partition("=")
    # Unlike Path.exists, this takes a text too long to be a path.
    exists = os.path.exists
    return exists(spec) or ("," not in name and exists(path))


def _known_bits(bits: int) -> int:
    if bits not in BITS:
        raise ValueError("Input should be 4, 8 or 16")
    return bits


def _as_pairs(value: Any) -> Any:
    return as_list([f"{k}={v}" for k, v in value.items()] if isinstance(value, Mapping) else value)


_general, _model, _files = (partial(Option, panel) for panel in (None, "Model", "Your files"))
_probes, _detection = partial(Option, "Probes"), partial(Option, "Detection")
_ablation, _compression = partial(Option, "Ablation"), partial(Option, "Compression")

Listed, NotEmpty = BeforeValidator(as_list), Field(min_length=1)
Positive = Annotated[int, Field(gt=0)]
Count = Annotated[int, Field(ge=0)]
Share = Annotated[float, Field(gt=0, le=1)]
Needles = Annotated[int, Field(ge=2, le=10)]
Names = Annotated[tuple[str, ...], Listed, NotEmpty]
Lengths = Annotated[tuple[Positive, ...], Listed]

# Options that several jobs have.
Thinking = Annotated[bool, _model("Let it think; only the answer after that counts.")]
MaxNewTokens = Annotated[Positive | None, _model("The longest answer.", "50; built-in probes, 10")]
Encoding = Annotated[str | None, _files("Such as cp1250, if it is not Unicode.", "detected")]
_MODES = "query-mean, query-zero, output-mean or output-zero"
Isolate = Annotated[
    bool, _ablation("Replace q_proj even where that moves other heads (OLMo).", flag="--raw-query")
]


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    @classmethod
    def of(cls, **options: Any) -> Self:
        """From what the user asks for. Options that are None keep their default."""
        settings = cls.parse(options)
        for name, value in settings:
            most = _MOST.get(name.rpartition("_")[2])
            if most and value and max(as_list(value)) > most:
                raise InputError(f"--{name.replace('_', '-')} is over the limit of {most:,}.")
        return settings

    @classmethod
    def parse(cls, options: Options) -> Self:
        """As ``of``, with no limit on sizes: a stored run opens whatever it asked for."""
        try:
            return cls(**{name: value for name, value in options.items() if value is not None})
        except ValidationError as error:
            problems: dict[str, str] = {}
            for problem in error.errors():
                message = problem["msg"].removeprefix("Value error, ")
                name = str(problem["loc"][0]).replace("_", "-") if problem["loc"] else ""
                text = f"--{name}: {message}, not {problem['input']!r}." if name else message
                problems.setdefault(name, text)
            raise InputError("\n".join(problems.values())) from None

    @classmethod
    def options(cls, without: str = "") -> list[Option]:
        """The fields that the user can set, those for reading files last. ``without`` is "a,b"."""
        found = [
            replace(option, name=name, type=field.annotation, default=field.default)
            for name, field in cls.model_fields.items()
            for option in field.metadata
            if isinstance(option, Option) and name not in as_list(without)
        ]
        return sorted(found, key=lambda option: option.name in FileSettings.model_fields)


def takes_options(options: list[Option]) -> Callable[[Function], Function]:
    """Make a public function of one that ends in ``**options``.

    It accepts just these keywords, help() shows them, and its messages name them and not flags.
    """

    def decorate(function: Function) -> Function:
        signature = inspect.signature(function)
        *own, _ = signature.parameters.values()
        by_keyword = {option.keyword or option.name: option for option in options}
        added = {key: o for key, o in by_keyword.items() if key not in signature.parameters}
        parameters, lines = [], []
        for key, option in added.items():
            # A size is None until it is given, since a preset or a run may choose another.
            is_size = not isinstance(option.default, str | bool) and option.default != 0
            default = None if is_size else option.default
            parameters.append(Parameter(key, Parameter.KEYWORD_ONLY, default=default))
            usually = f" Default: {option.shown_default}." if option.shown_default else ""
            lines.append(f"{key}{'=False' * (default is True)}: {option.help}{usually}")
        parameters = sorted([*own, *parameters], key=lambda each: each.name == "progress")
        signature = signature.replace(parameters=parameters)

        @wraps(function)
        def call(*args: Any, **given: Any) -> Any:
            signature.bind(*args, **given)  # Raises Python's usual TypeError.
            named = {added[key].name if key in added else key: v for key, v in given.items()}
            with python_call():
                return function(*args, **named)

        call.__doc__ = "\n    ".join([f"{inspect.getdoc(function)}\n\nOptions:", *lines])
        call.__signature__ = signature  # type: ignore[attr-defined]
        return cast(Function, call)

    return decorate


class ModelSettings(Settings):
    """How the command loads a model."""

    name: Annotated[
        str | None, _model("Where the run's model is now, if it has moved.", flag="--model")
    ] = None
    revision: Annotated[str | None, _model("A Hub branch, tag or commit.")] = None
    device: Annotated[
        str | None, _model("cpu, cuda, cuda:N, mps, or auto to spread it.", "the best")
    ] = None
    dtype: Annotated[
        str | None, _model("float32, bfloat16, float16 or auto.", "suits the device")
    ] = None
    trust_remote_code: Annotated[bool, _model("Run code that comes with the model.")] = False


class FileSettings(Settings):
    """How the user's files are read."""

    field: Annotated[
        tuple[str, ...],
        BeforeValidator(_as_pairs),
        _files("The file's name for a field: answer=sub_answer. Repeatable.", keyword="fields"),
    ] = ()
    encoding: Encoding = None
    skip_bad_rows: Annotated[
        bool, _files("Leave out the rows that cannot be read, and list them.")
    ] = False

    @property
    def renamed(self) -> dict[str, str]:
        pairs = [text.partition("=") for text in self.field]
        if not all(ours.strip() and theirs.strip() for ours, _, theirs in pairs):
            raise InputError("--field takes OURS=THEIRS, as in --field answer=sub_answer.")
        return {ours.strip(): theirs.strip() for ours, _, theirs in pairs}

    @property
    def reading(self) -> "ReadOptions":
        from locos._data.fields import ReadOptions

        return ReadOptions(self.renamed, self.encoding, self.skip_bad_rows)


class DetectSettings(FileSettings):
    """run.json stores these, and a run resumes only with the same."""

    probes: Annotated[
        str,
        _probes(
            "builtin, nolima, niah (each also as NAME=PATH), or a file: JSON Lines, JSON, CSV, "
            "TSV, parquet or xlsx. Further sets follow after commas."
        ),
    ] = BUILTIN
    # Stored by name only: a user's own detector is never imported on a run folder's say-so.
    detectors: Annotated[
        Names,
        _detection(
            f"Some of {', '.join(DETECTORS)}; all, for those that share one pass; or "
            "package.module:name for your own."
        ),
    ] = DEFAULT_DETECTORS
    trials: Annotated[
        Positive | None, _detection("How many detection trials.", "until the ranking is stable")
    ] = None
    # Without ``trials``, generated probes stop here even if the ranking is not stable.
    most_trials: Positive = 256
    lengths: Annotated[Lengths, NotEmpty, _probes("Prompt lengths in tokens: 256,1024.")] = (256,)
    holdout: Annotated[
        float, Field(ge=0, lt=1), _probes("The share kept for ablation; 0 for none.")
    ] = 0.4
    forced: Annotated[bool, _detection("Supply the gold answer and apply no gate.")] = False
    seed: Annotated[Count, _probes("Seeds probes, splits and intervals.")] = 0
    filler: Annotated[Path | None, _probes("Your own filler: a text file or a folder.")] = None
    kinds: Annotated[
        tuple[Literal["what", "who"], ...],
        Listed,
        _probes("what, who, or what,who.", "a pilot picks"),
    ] = ()
    level: Annotated[Literal["easy", "hard"] | None, _probes("easy or hard.", "a pilot picks")] = (
        None
    )
    thinking: Thinking = False
    max_new_tokens: MaxNewTokens = None
    lens: Annotated[Path | None, _detection("A tuned lens, for locos-lens.")] = None
    needles: Annotated[
        Needles | None, _probes("Needles in a built-in context.", "4; 8 from 500 tokens")
    ] = None
    depths: Annotated[Positive, _probes("Depths of a nolima or niah grid.")] = 10
    names: Annotated[Positive, _probes("Names for each NoLiMa needle.")] = 3
    # Further probe sets, and their sizes where those differ.
    also: tuple[str, ...] = ()
    also_lengths: tuple[Positive, ...] = ()
    also_trials: Positive | None = None
    # The held-out probes, where they differ from those of detection.
    ablation_lengths: Annotated[
        Lengths, _probes("Lengths of held-out probes. A run can gain more.", "the same")
    ] = ()
    # Those that the run gained later. They add trials, and leave the earlier ones as they are.
    added_lengths: tuple[Positive, ...] = ()
    ablation_needles: Annotated[
        Needles | None, _probes("Needles in held-out probes.", "the same")
    ] = None
    ablation_depths: Positive | None = None
    ablation_names: Positive | None = None
    ablation_max_new_tokens: Positive | None = None
    # "paper" where the run is to be set beside the published figures, or "paper-small".
    preset: str | None = None
    # The preset's ablation lengths are fitted to the model, and published tasks to those lengths.
    scaled_down: bool = False
    # What the preset chose when the run began: the scope of a study's sweeps, and whether its
    # held-out probes have the lengths for a GPU.
    sweep_scope: Scope = "all"
    long_contexts: bool = False

    # The user typed the lengths, so they do not grow to make room for a long chat template.
    exact_lengths: bool = Field(default=False, exclude=True)
    exact_ablation_lengths: bool = Field(default=False, exclude=True)
    # Take a file's first rows, and not a seeded sample.
    first_rows: bool = Field(default=False, exclude=True)
    # A line break always ends a reply, even before the answer.
    stop_at_line_break: bool = Field(default=False, exclude=True)

    @property
    def fits_ablation_lengths(self) -> bool:
        """Whether held-out lengths that exceed the model's context are left out, or refused."""
        is_fitted = self.scaled_down or self.sweep_scope == "question"
        return is_fitted and not self.exact_ablation_lengths

    @property
    def follows_paper(self) -> bool:
        """Whether replies are gated, and means are taken, as the paper's authors do."""
        return self.preset in ("paper", "paper-small")

    @property
    def first_held_out_lengths(self) -> tuple[int, ...]:
        return self.ablation_lengths or self.lengths

    @model_validator(mode="before")
    @classmethod
    def _spell_out(cls, options: dict[str, Any]) -> dict[str, Any]:
        options = dict(options)
        if isinstance(options.get("probes"), str):
            options["probes"], others = split_probe_sets(options["probes"])
            options["also"] = others or options.get("also", ())
        return options

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if self.forced and self.thinking:
            raise ValueError("--forced supplies the answer at once, so it rules out --thinking.")
        return self


class AblateSettings(FileSettings):
    heads: Annotated[
        Names | None,
        _ablation(
            "Detectors, bottom, random, layer-random, consensus, locos-only, wu-only, or files.",
            "locos,locos-circuit,wu,bottom,random,layer-random",
        ),
    ] = None
    k: Annotated[
        Annotated[tuple[Count, ...], Listed, NotEmpty] | None, _ablation("How many heads: 5,20.")
    ] = None
    tasks: Annotated[
        Names,
        _ablation(
            "probes, probes:literal, text, cities, popqa, arithmetic, musique, babilong, nolima, "
            "niah, files, or package.module:name for your own rows."
        ),
    ] = ("probes",)
    grade: Annotated[
        str | Callable[..., object] | None,
        _ablation("package.module:name of your grade(reply, row)."),
    ] = None
    keep_overlap: Annotated[bool, _ablation("Also test on rows that chose the heads.")] = False
    mode: Annotated[
        TestMode,
        _ablation(f"{_MODES}; or keep-only, in which no other head can see the evidence."),
    ] = "query-mean"
    paths: Annotated[
        Count | None,
        _ablation(
            "Measure paths from this many top heads of the first ranking, on the probes.",
            "under keep-only, the k nearest to 5% of the heads, up to 24",
        ),
    ] = None
    trials: Annotated[
        Positive | None, _ablation("How many held-out trials.", "as many as the run has")
    ] = None
    # This and ``seed`` are for Python. The command's held-out probes are its run's.
    lengths: Annotated[Lengths, _probes("Prompt lengths in tokens.", "as in detection")] = ()
    draws: Annotated[Positive, _ablation("Draws of each random control.")] = 3
    scope: Annotated[
        Scope, _ablation("all; question, which reads each context once, intact; or decode.")
    ] = "all"
    isolate: Isolate = True
    thinking: Thinking = False
    max_new_tokens: MaxNewTokens = None
    seed: Annotated[Count | None, _probes("Seeds probes and intervals.", "as in detection")] = None
    temperature: Annotated[
        float,
        Field(ge=0, allow_inf_nan=False),
        _ablation("Sample on musique, babilong and files.", "greedy"),
    ] = 0
    top_p: Annotated[Share, _ablation("The nucleus to sample from.")] = 1
    top_k: Annotated[Count, _ablation("Sample from this many tokens.", "all")] = 0
    seeds: Annotated[Positive, _ablation("How many sampled runs.")] = 3
    serve: Annotated[
        str | None,
        _ablation(
            "Let a server write the replies: 'vllm serve {model} --port {port}'.", metavar="COMMAND"
        ),
    ] = None

    # Unlike ``heads`` and ``k``, these pass over what the run or the model does not have.
    default_heads: Names = ("locos", CIRCUIT, "wu", "bottom", "random", "layer-random")
    default_k: tuple[int, ...] = (1, 5, 10, 20, 50, 100)
    # If set, ``default_k`` is for a model of this many heads, and others get the same share.
    default_k_of: Positive | None = None
    # For a task that the run does not have yet. None: the task's own number.
    default_trials: Positive | None = None
    # False tests the rows that chose the heads too, under the task's plain name.
    drop_overlap: bool = True

    @property
    def template(self) -> Ablation:
        return Ablation((), self.mode, self.scope, self.isolate)

    @model_validator(mode="before")
    @classmethod
    def _for_keep_only(cls, options: dict[str, Any]) -> dict[str, Any]:
        if options.get("mode") != KEEP_ONLY:
            return options
        if options.get("scope", "question") != "question" or options.get("serve"):
            raise ValueError(
                "--mode keep-only blinds heads from the question on, so it rules out --serve and "
                "any other --scope."
            )
        if not options.get("isolate", True):
            raise ValueError("--mode keep-only replaces no query, so it rules out --raw-query.")
        return SUFFICIENCY | options


class CompareSettings(Settings):
    max_drop: Annotated[
        Share, _general("The fall in accuracy that `unharmed` must rule out: 0.05 is 5 points.")
    ] = MAX_DROP


class CompressSettings(FileSettings):
    heads: Annotated[
        Names | None,
        _compression("fisher, random, the run's detectors, or head files.", "all but files"),
    ] = None
    prompts: Annotated[
        Path | None,
        _compression("Your own prompts to calibrate and test on; no answers.", "probes and prose"),
    ] = None
    tasks: Annotated[
        tuple[str, ...],
        Listed,
        _compression("Further tasks to test on, as for ablate."),
    ] = ()
    max_kl: Annotated[
        float,
        Field(gt=0, allow_inf_nan=False),
        _compression("The most KL divergence from the full cache, in nats a token."),
    ] = 0.05
    shrink: Annotated[
        Annotated[float, Field(ge=1)] | None,
        _compression("Ask for a size instead: this many times smaller than in 16 bits."),
    ] = None
    budgets: Annotated[
        Annotated[tuple[Share, ...], Listed, NotEmpty] | None,
        _compression(
            "Shares of KV heads that keep their context, each tested in full.", "a search"
        ),
    ] = None
    bits: Annotated[
        tuple[Annotated[int, AfterValidator(_known_bits)], ...],
        Listed,
        NotEmpty,
        _compression("Bits to try for that context; 16 is unquantised."),
    ] = BITS
    prefill_chunk: Annotated[
        Positive | None,
        _compression("Read prompts this many tokens at a time, for a lower peak.", "whole"),
    ] = None
    sink: Annotated[Count, _compression("First tokens that every head keeps exactly.")] = SINK
    recent: Annotated[Count, _compression("Last tokens that every head keeps exactly.")] = RECENT
    length: Annotated[Positive | None, _compression("Tokens in a built-in prompt.", "2048")] = None
    trials: Annotated[Positive, _compression("Held-out trials a task.")] = 160
    calibration_trials: Annotated[Positive, _compression("The most prompts to calibrate on.")] = 64
    hold: Annotated[Share | None, _compression("Also prove that this share of accuracy holds.")] = (
        None
    )
    max_new_tokens: MaxNewTokens = None
    long_reply: Annotated[Positive, _compression("Tokens in a long reply.")] = 256
    project_length: Annotated[
        Positive | None,
        _compression("Give the cache's size at this many tokens.", "the context, up to 32768"),
    ] = None
    project_batch: Annotated[Positive, _compression("And for this many texts at once.")] = 1

    @model_validator(mode="after")
    def _one_aim(self) -> Self:
        if self.shrink and self.model_fields_set & {"max_kl", "hold"}:
            raise ValueError("--shrink fixes the size, so it rules out --max-kl and --hold.")
        return self


class CiteSettings(Settings):
    precise: Annotated[bool, _general("Check the best sources by hiding each of them.")] = False
    checker: Annotated[
        str, _general("The entailment model that judges support: a name, a folder or none.")
    ] = "MoritzLaurer/DeBERTa-v3-base-mnli-fever-anli"
    thinking: Thinking = False
    max_new_tokens: Annotated[
        Positive | None, _model("The longest answer that the model writes.", "512")
    ] = None


class ExplainSettings(Settings):
    answer: Annotated[str | None, _general("An answer to explain.", "the model's own")] = None
    k: Annotated[Positive, _general("How many top heads.")] = 10
    thinking: Thinking = False
    max_new_tokens: MaxNewTokens = None
    encoding: Encoding = None


class ExportSettings(Settings):
    detector: Annotated[
        str | None,
        _general("Whose scores to export.", "locos; for KV heads, as compress recommends"),
    ] = None
    k: Annotated[
        int | None, _general("Select the best K heads: KV heads for duoattention and kvpress.")
    ] = None
    fraction: Annotated[float | None, _general("Select this share of the heads, 0 to 1.")] = None
    significant: Annotated[bool, _general("Select heads whose interval lies above 0.")] = False
    reducer: Annotated[
        str | None, _general("A KV head's score from its query heads: max, mean.", "max")
    ] = None
    sink: Annotated[
        int | None, _general("First tokens a streaming head keeps.", "as in compress, or 128")
    ] = None
    recent: Annotated[
        int | None, _general("Last tokens a streaming head keeps.", "as in compress, or 256")
    ] = None
    # For a checkpoint.
    mode: Annotated[Mode, _ablation(f"{_MODES}.")] = "query-mean"
    isolate: Isolate = True
