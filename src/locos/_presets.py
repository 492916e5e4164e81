"""Whole studies, as settings. What the user gives overrides them."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from locos._data.builtin import needles_for
from locos._data.haystack import is_needle_set
from locos._errors import InputError
from locos._options import (
    BUILTIN,
    AblateSettings,
    DetectSettings,
    Options,
    as_list,
    split_probe_sets,
)

# --lengths and --trials also apply to extra probe sets, whatever sizes a preset has for those.
_FOLLOWS = {"lengths": "also_lengths", "trials": "also_trials"}


@dataclass(frozen=True)
class Preset:
    detect: Options
    # Each sweep has tasks of its own.
    sweeps: tuple[Options, ...]

    # By the start of a model's type, the sampling of the sweeps that sample.
    sampling: Mapping[str, Options] = field(default_factory=dict)
    # Built-in probes are detected on at this length, and only tested at the preset's own.
    short_length: int | None = None

    def detection(self, given: Options) -> DetectSettings:
        """``given`` holds what the user typed. A preset sizes generated probes, not a file's."""
        given = {name: value for name, value in given.items() if value is not None}
        first, others = split_probe_sets(given.get("probes", BUILTIN))
        if all(map(is_file, (first, *others))) and {"lengths", "ablation_lengths"} & {*given}:
            raise InputError("--lengths applies to generated probes; yours are used as they are.")
        own = {} if is_file(first) else dict(self.detect)
        for name, follower in _FOLLOWS.items():
            if name in given:
                own.pop(follower, None)
        if "probes" in given:
            is_other_set = _base(first) != _base(own.get("probes", BUILTIN))
            if others or is_other_set:
                own.pop("also", None)
            if is_other_set:
                own.pop("preset", None)
        exact = {f"exact_{name}": name in given for name in ("lengths", "ablation_lengths")}
        settings = DetectSettings.of(**own | given, **exact)
        return self._shortened(settings) if self.shortens(given) else settings

    def shortens(self, given: Options) -> bool:
        """Only built-in probes, and only those whose size the user left open."""
        is_sized = any(given.get(name) is not None for name in ("lengths", "needles"))
        first, others = split_probe_sets(given.get("probes") or BUILTIN)
        return bool(self.short_length) and first == BUILTIN and not (others or is_sized)

    def ablations(self, given: Options, probes: str, model_type: str = "") -> list[AblateSettings]:
        """A task that is asked for joins the sweep that knows it, or else the first."""
        tasks = [list(sweep.get("tasks", ["probes"])) for sweep in self.sweeps]
        if asked := as_list(given.get("tasks")):
            homes = {_base(task): at for at, own in enumerate(tasks) for task in own}
            tasks = [[t for t in asked if homes.get(_base(t), 0) == at] for at in range(len(tasks))]
        sweeps = [dict(sweep) for sweep in self.sweeps]
        if sweeps and is_file(probes):
            sweeps[0].pop("default_trials", None)
        family = next(
            (own for name, own in self.sampling.items() if model_type.startswith(name)), {}
        )
        sweeps = [sweep | dict(family) if "temperature" in sweep else sweep for sweep in sweeps]
        return [
            AblateSettings.of(**sweep | dict(given) | {"tasks": own})
            for sweep, own in zip(sweeps, tasks, strict=True)
            if own
        ]

    def _shortened(self, settings: DetectSettings) -> DetectSettings:
        held_out = settings.ablation_lengths or settings.lengths
        changes = {
            "lengths": (self.short_length,),
            "ablation_lengths": held_out,
            "ablation_needles": settings.ablation_needles or needles_for(held_out),
        }
        return settings.model_copy(update=changes)


def preset_named(name: str | None) -> Preset:
    if name is not None and name not in PRESETS:
        raise InputError(f"There is no preset {name!r}; choose one of {', '.join(PRESETS)}.")
    return Preset({}, ()) if name is None else PRESETS[name]


def is_file(probes: str) -> bool:
    return probes != BUILTIN and not is_needle_set(probes)


def _base(spec: str) -> str:
    return spec.partition("=")[0].partition(":")[0]


def _spaced(first: int, last: int, count: int) -> tuple[int, ...]:
    return tuple(round(first + (last - first) * i / (count - 1)) for i in range(count))


PRESETS = {
    "quick": Preset(
        detect={"trials": 64, "lengths": (160,)},
        sweeps=({"default_trials": 60, "default_k": (5, 10, 20), "draws": 1},),
    ),
    "standard": Preset(
        detect={"most_trials": 640, "lengths": (500, 1000)},
        short_length=160,
        sweeps=(
            {
                "default_trials": 120,
                "default_heads": ("locos", "attention", "wu", "bottom", "random", "layer-random"),
            },
            {
                "tasks": ("cities", "arithmetic", "text"),
                "default_trials": 60,
                "default_heads": ("locos", "random"),
                "draws": 1,
            },
        ),
    ),
    "paper": Preset(
        detect={
            "preset": "paper",
            "probes": "nolima",
            "holdout": 0,
            "trials": 9600,
            "lengths": _spaced(1000, 5000, 10),
            "also": ("niah",),
            "also_lengths": _spaced(1000, 50_000, 20),
            "also_trials": 600,
            "ablation_lengths": _spaced(1000, 16_000, 5),
            "ablation_depths": 5,
            "ablation_names": 1,
            "ablation_max_new_tokens": 100,
        },
        sweeps=(
            {
                "default_trials": 800,
                "isolate": False,
                "default_heads": ("locos", "attention", "wu", "wu@niah", "bottom", "random"),
            },
            {
                "tasks": ("cities", "popqa", "arithmetic", "text"),
                "default_trials": 200,
                "isolate": False,
                "default_heads": ("locos", "random"),
            },
            {
                "tasks": ("musique:steps", "babilong:steps"),
                "isolate": False,
                "default_heads": ("locos", "wu@niah", "random"),
                "default_k": (50,),
                "draws": 1,
                "thinking": True,
                "temperature": 0.6,
                "top_p": 0.95,
                "seeds": 3,
            },
        ),
        sampling={
            "qwen3": {"temperature": 0.6, "top_p": 0.95, "top_k": 20},
            "gemma3": {"temperature": 1.0, "top_p": 0.95, "top_k": 64},
            "olmo": {"temperature": 1.0, "top_p": 0.95},
        },
    ),
}
# The authors' second protocol for detection: few trials, at lengths of up to 50,000 tokens.
_SHORT = {"trials": 200, "lengths": _spaced(1000, 50_000, 20), "names": 1}
PRESETS["paper-short"] = replace(PRESETS["paper"], detect={**PRESETS["paper"].detect, **_SHORT})
