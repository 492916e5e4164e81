"""What the user can choose, checked before anything slow starts."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from locos._ablation import Mode, Scope
from locos._errors import InputError

Detector = Literal["locos", "attention", "dla", "wu", "wu-strict", "locos-exact", "locos-lens"]

BUILTIN = "builtin"
DEFAULT_DETECTORS: tuple[Detector, ...] = ("locos", "attention", "dla", "wu")


def _as_list(value: Any) -> Any:
    """Take "a,b" and a lone number for a list, and drop repeats."""
    if isinstance(value, str):
        value = [part.strip() for part in value.split(",") if part.strip()]
    elif isinstance(value, int):
        value = [value]
    return tuple(dict.fromkeys(value)) if isinstance(value, list | tuple) else value


Listed = BeforeValidator(_as_list)
Positive = Annotated[int, Field(gt=0)]
Names = Annotated[tuple[str, ...], Listed, Field(min_length=1)]


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    @classmethod
    def of(cls, **options: Any) -> Self:
        """Options that are None keep their default."""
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


class DetectSettings(Settings):
    probes: str = BUILTIN
    detectors: Annotated[tuple[Detector, ...], Listed, Field(min_length=1)] = DEFAULT_DETECTORS
    # None: all the rows of a file, or 120 built-in probes.
    trials: Positive | None = None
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

    @model_validator(mode="before")
    @classmethod
    def _spell_out_all(cls, options: dict[str, Any]) -> dict[str, Any]:
        if _as_list(options.get("detectors")) != ("all",):
            return options
        usable = [name for name in get_args(Detector) if name != "locos-lens" or "lens" in options]
        return options | {"detectors": usable}

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if ("locos-lens" in self.detectors) != (self.lens is not None):
            raise ValueError("The detector locos-lens and --lens PATH go together.")
        if self.forced and self.thinking:
            raise ValueError("--forced supplies the answer at once, so it rules out --thinking.")
        if self.probes != BUILTIN and (self.filler or self.kinds or self.level):
            raise ValueError("--filler, --kinds and --level apply to the built-in probes only.")
        return self


class AblateSettings(Settings):
    # None: LOCOS and Wu where the run has them, and the three controls.
    heads: Names | None = None
    # None: those of default_k that the model has heads for.
    k: Annotated[tuple[Annotated[int, Field(ge=0)], ...], Listed, Field(min_length=1)] | None = None
    default_k: tuple[int, ...] = (1, 5, 10, 20, 50, 100)
    tasks: Names = ("probes",)
    mode: Mode = "query-mean"
    scope: Scope = "all"
    isolate: bool = True
    # None: all the held-out rows of a file, or 120 built-in probes.
    trials: Positive | None = None
    draws: Positive = 3


class CompressSettings(Settings):
    # None: every detector of the run, and random.
    heads: Names | None = None
    # Shares of the KV heads that keep a full cache.
    budgets: Annotated[
        tuple[Annotated[float, Field(gt=0, lt=1)], ...], Listed, Field(min_length=1)
    ] = (0.25, 0.5, 0.75, 0.9)
    sink: Annotated[int, Field(ge=0)] = 128
    recent: Annotated[int, Field(ge=0)] = 256
    # None: 2048 tokens, or the model's limit.
    length: Positive | None = None
    trials: Positive = 48
    hold: Annotated[float, Field(gt=0, le=1)] = 0.95


class Preset(Settings):
    detect: dict[str, Any]
    ablate: dict[str, Any]


PRESETS = {
    "quick": Preset(
        detect={"trials": 64, "lengths": (160,)},
        ablate={"trials": 60, "default_k": (5, 10, 20), "draws": 1},
    ),
    "standard": Preset(
        detect={"trials": 360, "lengths": (256, 512, 1000)},
        ablate={"trials": 120},
    ),
}
