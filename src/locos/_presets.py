"""Whole studies, as settings. What the user gives overrides them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from locos._settings import BUILTIN, AblateSettings, DetectSettings, as_list, split_probe_sets

Options = Mapping[str, Any]

# A preset's size for one stage gives way when the user sets the size that it stands beside.
_FOLLOWS = {"lengths": "also_lengths", "trials": "also_trials"}


@dataclass(frozen=True)
class Preset:
    detect: Options
    # Each sweep has tasks of its own.
    sweeps: tuple[Options, ...]

    def detection(self, given: Options, *, has_own_rows: bool) -> DetectSettings:
        # A preset sizes generated probes. A user's rows are all used.
        own = {} if has_own_rows else dict(self.detect)
        for name, follower in _FOLLOWS.items():
            if name in given:
                own.pop(follower, None)
        if "probes" in given:
            first, others = split_probe_sets(given["probes"])
            is_other_set = _base(first) != _base(own.get("probes", BUILTIN))
            if others or is_other_set:
                own.pop("also", None)
            if is_other_set:
                own.pop("preset", None)
        return DetectSettings.of(**own | dict(given))

    def ablations(self, given: Options, *, has_own_rows: bool) -> list[AblateSettings]:
        """A task that is asked for joins the sweep that knows it, or else the first."""
        tasks = [list(sweep.get("tasks", ["probes"])) for sweep in self.sweeps]
        if asked := as_list(given.get("tasks")):
            homes = {_base(task): at for at, own in enumerate(tasks) for task in own}
            tasks = [[t for t in asked if homes.get(_base(t), 0) == at] for at in range(len(tasks))]
        sweeps = [dict(sweep) for sweep in self.sweeps]
        if has_own_rows:
            sweeps[0].pop("trials", None)
        return [
            AblateSettings.of(**sweep | dict(given) | {"tasks": own})
            for sweep, own in zip(sweeps, tasks, strict=True)
            if own
        ]


def _base(spec: str) -> str:
    return spec.partition("=")[0].partition(":")[0]


def _spaced(first: int, last: int, count: int) -> tuple[int, ...]:
    return tuple(round(first + (last - first) * i / (count - 1)) for i in range(count))


PRESETS = {
    "quick": Preset(
        detect={"trials": 64, "lengths": (160,)},
        sweeps=({"trials": 60, "default_k": (5, 10, 20), "draws": 1},),
    ),
    "standard": Preset(
        detect={"most_trials": 640, "lengths": (500, 1000)},
        sweeps=(
            {
                "trials": 120,
                "default_heads": ("locos", "attention", "wu", "bottom", "random", "layer-random"),
            },
            {
                "tasks": ("cities", "arithmetic", "text"),
                "trials": 60,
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
                "trials": 800,
                "isolate": False,
                "default_heads": ("locos", "attention", "wu", "wu@niah", "bottom", "random"),
            },
            {
                "tasks": ("cities", "popqa", "arithmetic", "text"),
                "trials": 200,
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
    ),
}
