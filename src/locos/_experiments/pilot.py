"""Finding out, on detection data, which built-in probes a model can do."""

from collections.abc import Sequence
from math import comb
from statistics import fmean
from typing import get_args

from locos._experiments.lab import Lab
from locos._experiments.material import Material
from locos._probes.builtin import Design, Kind, Level
from locos._run.records import PilotResult
from locos._settings import DetectSettings
from locos._trials.encoding import Encoder, Trial

TRIALS = 16
# A design is within a model's reach when it is right half the time, and not by luck.
_OFTEN = 0.5
_LUCK = 0.01


def is_needed(material: Material) -> bool:
    settings = material.settings
    return material.is_builtin and not settings.forced and not (settings.kinds and settings.level)


def trials_for(material: Material, encoder: Encoder, design: Design) -> list[Trial]:
    shortest = [min(material.settings.lengths)]
    return encoder.encode_all(
        material.probes("detection", encoder, [design], TRIALS, lengths=shortest, stream="pilot")
    )


def run_pilot(lab: Lab, material: Material) -> list[PilotResult]:
    """Choose, for each kind, the hardest level within reach; failing all, the best design."""
    settings, encoder = material.settings, lab.reader.encoder
    if not is_needed(material):
        return []
    levels: list[Level] = [settings.level] if settings.level else ["hard", "easy"]
    results = []
    for kind in settings.kinds or get_args(Kind):
        for level in levels:
            if level != levels[-1] and not material.can_build(encoder, Design(kind, level)):
                continue
            result = _try(lab, material, Design(kind, level))
            results.append(result)
            if result.chosen:
                break
    if not any(result.chosen for result in results):
        # Of equals the easier, which came later.
        min(reversed(results), key=_luck).chosen = True
    return results


def designs_of(settings: DetectSettings, pilot: Sequence[PilotResult]) -> list[Design]:
    if pilot:
        return [Design(r.kind, r.level) for r in pilot if r.chosen]  # type: ignore[arg-type]
    return [Design(kind, settings.level or "easy") for kind in settings.kinds or get_args(Kind)]


def pilot_warnings(pilot: Sequence[PilotResult]) -> list[str]:
    if not pilot or any(_luck(result) < _LUCK for result in pilot):
        return []
    tried = "; ".join(f"{r.level} {r.kind} {r.accuracy:.2f}, chance {r.chance:.2f}" for r in pilot)
    return [f"The model can do none of the built-in probes ({TRIALS} pilot trials each: {tried})."]


def _try(lab: Lab, material: Material, design: Design) -> PilotResult:
    trials = trials_for(material, lab.reader.encoder, design)
    (outcomes,) = lab.answers(f"Pilot, {design.level} {design.kind}", trials)
    result = PilotResult(
        kind=design.kind,
        level=design.level,
        accuracy=fmean(outcome.accuracy for outcome in outcomes),
        chance=fmean(trial.probe.chance or 0 for trial in trials),
        n=TRIALS,
        chosen=False,
    )
    result.chosen = result.accuracy >= _OFTEN and _luck(result) < _LUCK
    return result


def _luck(result: PilotResult) -> float:
    """The probability that guessing does at least this well."""
    n, p = result.n, result.chance
    right = round(result.accuracy * n)
    return 1 - sum(comb(n, i) * p**i * (1 - p) ** (n - i) for i in range(right))
