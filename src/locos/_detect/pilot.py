"""Finding out, on detection data, which built-in probes a model can do."""

from collections.abc import Sequence
from dataclasses import replace
from math import comb
from statistics import fmean
from typing import Any

from locos._data.builtin import Design
from locos._errors import InputError
from locos._run.records import PilotResult
from locos._run.runner import Runner, reply_job
from locos._run.sources import ProbeSource
from locos._text.encoding import Encoder
from locos._text.grading import is_correct
from locos._text.probe import Probe

TRIALS = 16
# A design is within a model's reach when it is right half the time, and not by luck.
_OFTEN = 0.5
_LUCK = 0.01


def run_pilot(runner: Runner, source: ProbeSource, encoder: Encoder) -> list[PilotResult]:
    """Choose, for each kind, the hardest level within reach; failing all, the best design."""
    results = [*source.pilot]
    for designs in source.designs_to_try:
        for design in designs:
            if design == designs[-1] or _can_be_built(_only(source, design), encoder):
                results.append(_try(runner, source, encoder, design))
                if results[-1].chosen:
                    break
    if results and not any(result.chosen for result in results):
        # A tie goes to the easier design, which was tried later.
        min(reversed(results), key=_luck).chosen = True
    return results


def pilot_probes(source: ProbeSource, encoder: Encoder, design: Design) -> list[Probe]:
    """Facts of the detection split, in contexts like the shortest that the ablation will use."""
    settings = source.settings
    shortest = _only(source, design, stream="pilot", needles=settings.ablation_needles).changed(
        lengths=(min(settings.ablation_lengths or settings.lengths),)
    )
    return shortest.probes("detection", encoder, TRIALS)


def pilot_warnings(pilot: Sequence[PilotResult]) -> list[str]:
    if not pilot or any(_luck(result) < _LUCK for result in pilot):
        return []
    tried = "; ".join(f"{r.level} {r.kind} {r.accuracy:.2f}, chance {r.chance:.2f}" for r in pilot)
    return [f"The model can do none of the built-in probes ({TRIALS} pilot trials each: {tried})."]


def _only(source: Any, design: Design, stream: str = "", needles: int | None = None) -> ProbeSource:
    return replace(source, designs=[design], stream=stream, needles=needles or source.needles)


def _can_be_built(source: ProbeSource, encoder: Encoder) -> bool:
    """A split with few facts may have too few of any one relation for the hard level."""
    try:
        source.probes("detection", encoder, 1)
        source.probes("evaluation", encoder, 1)
    except InputError:
        return False
    return True


def _try(runner: Runner, source: ProbeSource, encoder: Encoder, design: Design) -> PilotResult:
    probes, label = pilot_probes(source, encoder, design), f"Pilot, {design.level} {design.kind}"
    (replies,) = runner.run(reply_job(label, encoder.encode_all(probes), source.rules(encoder)))
    pairs = zip(replies, probes, strict=True)
    result = PilotResult(
        kind=design.kind,
        level=design.level,
        accuracy=fmean(is_correct(reply.output, p) for reply, p in pairs),
        chance=fmean(probe.chance or 0 for probe in probes),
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
