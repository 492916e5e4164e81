"""Presets: the settings of a whole study. Options that the user gives override them."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from locos._data.builtin import needles_for
from locos._data.haystack import is_needle_set
from locos._data.published import Spec
from locos._errors import InputError
from locos._names import KEEP_ONLY, Scope
from locos._options import (
    BUILTIN,
    SUFFICIENCY,
    AblateSettings,
    DetectSettings,
    Options,
    as_list,
    split_probe_sets,
)


@dataclass(frozen=True)
class Preset:
    detect: Options
    # The options of each ablation sweep. Each has tasks of its own.
    sweeps: tuple[Options, ...]
    # By a prefix of ``config.model_type``, sampling options for the sweeps that set a temperature.
    sampling: Mapping[str, Options] = field(default_factory=dict)
    # Detection on built-in probes uses this length, and only ablation uses the preset's lengths.
    short_length: int | None = None
    # A study that sweeps from the question on confirms one point under the scope "all".
    scope: Scope = "all"
    # With ``long_contexts``, the held-out probes have these lengths, as far as the model allows.
    long_lengths: tuple[int, ...] = ()
    long_contexts: bool = False
    # Whether a study also tests which heads are enough.
    sufficiency: bool = False

    def detection(self, given: Options) -> DetectSettings:
        """The preset overridden by the user's ``given`` options. It does not apply to a file."""
        given = {name: value for name, value in given.items() if value is not None}
        first, others = split_probe_sets(given.get("probes", BUILTIN))
        if all(map(is_file, (first, *others))) and {"lengths", "ablation_lengths"} & {*given}:
            raise InputError("--lengths applies to generated probes; yours are used as they are.")
        defaults = {} if is_file(first) else dict(self.detect)
        # --lengths and --trials also apply to extra probe sets.
        for name in given.keys() & {"lengths", "trials"}:
            defaults.pop(f"also_{name}", None)
        if "probes" in given:
            # The preset's extra probe sets, and its grading rules, go with its own main set.
            is_other_set = Spec.family_of(first) != Spec.family_of(defaults.get("probes", BUILTIN))
            if others or is_other_set:
                defaults.pop("also", None)
            if is_other_set:
                defaults.pop("preset", None)
        is_long = self.long_contexts and bool(self.long_lengths) and not is_file(first)
        defaults |= {"sweep_scope": self.scope, "long_contexts": is_long}
        if is_long and "lengths" not in given:
            defaults["ablation_lengths"] = self.long_lengths
        exact = {f"exact_{name}": name in given for name in ("lengths", "ablation_lengths")}
        settings = DetectSettings.of(**defaults | given, **exact)
        return self._shortened(settings) if self.shortens(given) else settings

    def shortens(self, given: Options) -> bool:
        """Whether ``short_length`` applies: to built-in probes alone, if the user set no size."""
        is_sized = any(given.get(name) is not None for name in ("lengths", "needles"))
        first, others = split_probe_sets(given.get("probes") or BUILTIN)
        return bool(self.short_length) and first == BUILTIN and not (others or is_sized)

    def ablations(self, given: Options, probes: str, model_type: str = "") -> list[AblateSettings]:
        """Each of the user's ``--tasks`` joins the sweep that has it, or else the first."""
        sweeps = [{"tasks": ("probes",), **sweep} for sweep in self.sweeps]
        if given.get("mode") == KEEP_ONLY:  # Only the first sweep's tasks mark their evidence.
            sweeps = [{**sweep, "isolate": True, **SUFFICIENCY} for sweep in sweeps[:1]]
        if asked := as_list(given.get("tasks")):
            index = {Spec.family_of(t): i for i, sweep in enumerate(sweeps) for t in sweep["tasks"]}
            for i, sweep in enumerate(sweeps):
                sweep["tasks"] = [task for task in asked if index.get(Spec.family_of(task), 0) == i]
        if sweeps and is_file(probes):
            sweeps[0].pop("default_trials", None)
        family = next((name for name in self.sampling if model_type.startswith(name)), "")
        for sweep in sweeps:
            if family and "temperature" in sweep:
                sweep.update(self.sampling[family])
        return [
            AblateSettings.of(**{**sweep, **given, "tasks": list(sweep["tasks"])})
            for sweep in sweeps
            if sweep["tasks"]
        ]

    def _shortened(self, settings: DetectSettings) -> DetectSettings:
        ablation_lengths = settings.ablation_lengths or settings.lengths
        changes = {
            "lengths": (self.short_length,),
            "ablation_lengths": ablation_lengths,
            "ablation_needles": settings.ablation_needles or needles_for(ablation_lengths),
        }
        return settings.model_copy(update=changes)


def preset_named(name: str | None) -> Preset:
    if name is not None and name not in PRESETS:
        raise InputError(f"There is no preset {name!r}; choose one of {', '.join(PRESETS)}.")
    return Preset({}, ()) if name is None else PRESETS[name]


def is_file(probes: str) -> bool:
    """Whether ``--probes`` names the user's own rows, and not probes that are generated."""
    return probes != BUILTIN and not is_needle_set(probes)


def _spaced(first: int, last: int, count: int) -> tuple[int, ...]:
    return tuple(round(first + (last - first) * i / (count - 1)) for i in range(count))


_COMPARED = "locos", "attention", "wu", "wu@niah"
PRESETS = {
    "quick": Preset(
        detect={"trials": 64, "lengths": (160,)},
        sweeps=({"default_trials": 60, "default_k": (5, 10, 20), "draws": 1},),
    ),
    "standard": Preset(
        detect={"most_trials": 640, "lengths": (500, 1000)},
        short_length=160,
        scope="question",
        sufficiency=True,
        long_lengths=(1000, 4000, 8000, 16_000),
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
                "default_heads": (*_COMPARED, "dla", "bottom", "random"),
            },
            {
                "tasks": ("cities", "popqa", "arithmetic", "text"),
                "default_trials": 200,
                "isolate": False,
                "default_heads": ("locos", "wu", "wu@niah", "random"),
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
_FEW_TRIALS = {"trials": 200, "lengths": _spaced(1000, 50_000, 20), "names": 1}
PRESETS["paper-short"] = replace(
    PRESETS["paper"], detect={**PRESETS["paper"].detect, **_FEW_TRIALS}
)
# The paper's k are shares of Qwen3-8B's 1,152 heads.
_SCALED = {"default_trials": 96, "default_k": (5, 10, 20, 50), "default_k_of": 1152}
_RQ1_TO_3, _RQ4, _RQ5 = PRESETS["paper"].sweeps
PRESETS["paper-small"] = Preset(
    detect={
        **PRESETS["paper"].detect,
        "preset": "paper-small",
        "scaled_down": True,
        "trials": 192,
        "lengths": _spaced(400, 1000, 4),
        "also_lengths": _spaced(400, 1000, 4),
        "also_trials": 60,
        "ablation_lengths": _spaced(400, 1200, 5),
    },
    sweeps=(
        {**_RQ1_TO_3, **_SCALED, "default_heads": (*_COMPARED, "bottom", "random")},
        {**_RQ4, **_SCALED, "tasks": ("cities", "popqa", "arithmetic")},
        # Answered at once: reasoning is most of the work, and small models never finish it.
        {
            **_SCALED,
            **{name: _RQ5[name] for name in ("isolate", "default_heads", "default_k", "draws")},
            "tasks": ("musique", "babilong"),
        },
    ),
)
