"""What the user can choose, checked before anything slow starts."""

import os
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from locos._ablation import Ablation, Mode, Scope
from locos._detectors import DEFAULT_DETECTORS
from locos._errors import InputError
from locos._probes.reading import ReadOptions

BUILTIN = "builtin"
# The sizes in DuoAttention's published patterns.
SINK, RECENT = 128, 256
# The most that can be asked for, by an option's last word. Work is laid out before it begins.
_MOST = {"trials": 200_000} | dict.fromkeys(("depths", "names", "draws", "seeds"), 1000)
_MOST |= dict.fromkeys(("length", "lengths", "tokens", "reply"), 2**24)


def as_list(value: Any) -> Any:
    """Take "a,b" and a lone number for a list, and drop repeats."""
    if isinstance(value, str):
        value = [part.strip() for part in value.split(",") if part.strip()]
    elif isinstance(value, int):
        value = [value]
    return tuple(dict.fromkeys(value)) if isinstance(value, list | tuple) else value


def split_probe_sets(probes: str) -> tuple[str, tuple[str, ...]]:
    """The run's own probe set, and any further ones. A file's name may hold a comma."""
    name, _, path = probes.partition("=")
    # Unlike Path.exists, this takes a text too long to be a path.
    exists = os.path.exists
    whole = "," not in probes or exists(probes) or ("," not in name and exists(path))
    first, *others = (probes,) if whole else as_list(probes) or (probes,)
    return first, tuple(others)


Listed = BeforeValidator(as_list)
Positive = Annotated[int, Field(gt=0)]
Needles = Annotated[int, Field(ge=2, le=10)]
Names = Annotated[tuple[str, ...], Listed, Field(min_length=1)]


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    @classmethod
    def of(cls, **options: Any) -> Self:
        """Options that are None keep their default."""
        try:
            settings = cls(**{name: value for name, value in options.items() if value is not None})
        except ValidationError as error:
            problems: dict[str, str] = {}
            for problem in error.errors():
                message = problem["msg"].removeprefix("Value error, ")
                name = str(problem["loc"][0]).replace("_", "-") if problem["loc"] else ""
                text = f"--{name}: {message}, not {problem['input']!r}." if name else message
                problems.setdefault(name, text)
            raise InputError("\n".join(problems.values())) from None
        # Only a stored run has a format, and it opens whatever it asked for.
        for name, value in () if "format_1" in options else settings:
            most = _MOST.get(name.rpartition("_")[2])
            if most and value and max(as_list(value)) > most:
                raise InputError(f"--{name.replace('_', '-')} is over the limit of {most:,}.")
        return settings


class FileSettings(Settings):
    """How the user's files are read."""

    # Each is OURS=THEIRS.
    field: Annotated[tuple[str, ...], Listed] = ()
    encoding: str | None = None
    skip_bad_rows: bool = False

    @property
    def reading(self) -> ReadOptions:
        pairs = [text.partition("=") for text in self.field]
        if not all(ours.strip() and theirs.strip() for ours, _, theirs in pairs):
            raise InputError("--field takes OURS=THEIRS, as in --field answer=sub_answer.")
        fields = {ours.strip(): theirs.strip() for ours, _, theirs in pairs}
        return ReadOptions(fields, self.encoding, self.skip_bad_rows)


class DetectSettings(FileSettings):
    probes: str = BUILTIN
    # Names only: a user's own detector is never imported on a run folder's say-so.
    detectors: Names = DEFAULT_DETECTORS
    # None: all the rows of a file; or generated probes, until the ranking is stable.
    trials: Positive | None = None
    most_trials: Positive = 256
    lengths: Annotated[tuple[Positive, ...], Listed, Field(min_length=1)] = (256,)
    holdout: Annotated[float, Field(ge=0, lt=1)] = 0.4
    forced: bool = False
    seed: Annotated[int, Field(ge=0)] = 0
    filler: Path | None = None
    kinds: Annotated[tuple[Literal["what", "who"], ...], Listed] = ()
    level: Literal["easy", "hard"] | None = None
    thinking: bool = False
    max_new_tokens: Positive | None = None
    lens: Path | None = None

    # In each built-in context. None: 4, or 8 where every length has the room.
    needles: Needles | None = None
    # The grid of a public needle set.
    depths: Positive = 10
    names: Positive = 3
    # Further probe sets, and their sizes where those differ.
    also: tuple[str, ...] = ()
    also_lengths: tuple[Positive, ...] = ()
    also_trials: Positive | None = None
    # The held-out probes, where they differ from those of detection.
    ablation_lengths: Annotated[tuple[Positive, ...], Listed] = ()
    ablation_needles: Needles | None = None
    ablation_depths: Positive | None = None
    ablation_names: Positive | None = None
    ablation_max_new_tokens: Positive | None = None
    # "paper" where the run is to be set beside the published figures.
    preset: str | None = None

    # The user typed the lengths, so they do not grow to make room for a long chat template.
    exact_lengths: bool = Field(default=False, exclude=True)
    exact_ablation_lengths: bool = Field(default=False, exclude=True)
    # A run begun in format 1 takes a file's first rows, and ends replies at a line break.
    format_1: bool = Field(default=False, exclude=True)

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
    # None: those of default_heads that the run has.
    heads: Names | None = None
    default_heads: Names = ("locos", "wu", "bottom", "random", "layer-random")
    # None: those of default_k that the model has heads for.
    k: Annotated[tuple[Annotated[int, Field(ge=0)], ...], Listed, Field(min_length=1)] | None = None
    default_k: tuple[int, ...] = (1, 5, 10, 20, 50, 100)
    tasks: Names = ("probes",)
    mode: Mode = "query-mean"
    scope: Scope = "all"
    isolate: bool = True
    # None: as many as the run has of the task; or else default_trials; or else the task's own.
    trials: Positive | None = None
    default_trials: Positive | None = None
    draws: Positive = 3
    max_new_tokens: Positive | None = None
    # How tasks other than the probes are answered. A temperature of 0 is greedy.
    thinking: bool = False
    temperature: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 0
    top_p: Annotated[float, Field(gt=0, le=1)] = 1
    # 0 is no limit.
    top_k: Annotated[int, Field(ge=0)] = 0
    seeds: Positive = 3

    @property
    def template(self) -> Ablation:
        return Ablation((), self.mode, self.scope, self.isolate)


class CompressSettings(FileSettings):
    # None: fisher, every detector of the run, and random.
    heads: Names | None = None
    prompts: Path | None = None
    calibration_trials: Positive = 64
    # Beside the probes.
    tasks: Annotated[tuple[str, ...], Listed] = ()
    # Shares of the KV heads that keep a full cache.
    budgets: Annotated[
        tuple[Annotated[float, Field(gt=0, lt=1)], ...], Listed, Field(min_length=1)
    ] = (0.25, 0.5, 0.75, 0.9)
    sink: Annotated[int, Field(ge=0)] = SINK
    recent: Annotated[int, Field(ge=0)] = RECENT
    # None: 2048 tokens, or the model's limit.
    length: Positive | None = None
    trials: Positive = 160
    max_new_tokens: Positive | None = None
    hold: Annotated[float, Field(gt=0, le=1)] = 0.95
    long_reply: Positive = 256
    # None: 32,768 tokens, or the model's limit.
    project_length: Positive | None = None
    project_batch: Positive = 1
