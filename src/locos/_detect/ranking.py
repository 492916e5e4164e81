"""From scored trials to a ranking of heads, with the evidence for trusting it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from math import comb
from statistics import fmean
from typing import Any

import numpy as np

from locos._data.builtin import Design
from locos._detect.detector_list import DetectorList
from locos._detect.scoring import (
    Scorer,
    measure_round,
)
from locos._errors import InputError, LocosError
from locos._heads import Shape
from locos._run.analysis import ONE_GROUP
from locos._run.journal import Scored
from locos._run.records import Detection, Estimate, PilotResult, ProbeSet, TrialRecord, is_cut
from locos._run.runner import (
    Answered,
    Runner,
    reply_job,
)
from locos._run.scores import Scores
from locos._run.sources import ProbeSource
from locos._stats import mean_interval, proportion_interval, split_half_overlap
from locos._text.encoding import Encoder, Trial
from locos._text.probe import Probe, without_evidence
from locos._text.replies import graded_ending, is_correct

_ENOUGH_GROUPS = 10
_STABILITY_K = 20
# The share of the top heads that two halves of the trials agree on: to stop at, to warn below.
_SETTLED, _STABLE = 0.8, 0.5
_SAMPLES = 3


@dataclass(frozen=True)
class Detected:
    """What a detection found, to be saved in a run."""

    pilot: list[PilotResult]
    detection: Detection
    records: list[TrialRecord]
    # By detector: its scores, and those by trial, with NaN where it left one out.
    found: dict[str, tuple[Scores, np.ndarray]]
    # By further probe set.
    other_records: dict[str, list[TrialRecord]] = field(default_factory=dict)

    def add_set(self, accumulator: "Accumulator") -> None:
        """The same detectors on a further probe set, as in Wu/NIAH beside Wu/NoLiMa."""
        other, label, summary = accumulator.detected(), accumulator.source.name, self.detection
        own = other.detection
        self.other_records[label] = other.records
        summary.other_sets[label] = ProbeSet(
            data_hash=accumulator.source.hash, trials=own.trials, passed=own.passed
        )
        for detector, (scores, by_trial) in other.found.items():
            name = f"{detector}@{label}"
            # Rows by trial stand for those of trials.jsonl, and it has none of these.
            self.found[name] = replace(scores, detector=name, by_kind={}), by_trial[:0]
            summary.detectors.append(name)
        summary.stability |= {f"{name}@{label}": share for name, share in own.stability.items()}
        empty = [f"0 of {own.trials} trials passed, so it has no scores."] * (not other.found)
        summary.warnings += [f"On {label}: {note}" for note in own.warnings + empty]

    def require_scores(self) -> None:
        summary = self.detection
        if summary.detectors:
            return
        if summary.passed:
            raise LocosError("\n".join(["There are no scores.", *summary.warnings]))
        samples = [
            f"  {t.id}: expected {t.answer!r}, got {t.output[:80]!r}; {t.reason}"
            for t in self.records[:_SAMPLES]
        ]
        lines = [
            f"0 of {summary.trials} passed the correctness gate, so there are no scores.",
            *summary.warnings,
            *samples,
            "Try easier probes, shorter --lengths, a stronger model, or --forced, which supplies "
            "the answer and applies no gate (in a new run folder).",
        ]
        raise LocosError("\n".join(lines))


@dataclass
class Accumulator:
    """The trials of one probe set, as they come in."""

    source: ProbeSource
    detector_list: DetectorList
    pilot: list[PilotResult]
    shape: Shape
    most_trials: int
    records: list[TrialRecord] = field(default_factory=list)
    _results: list[Scored] = field(default_factory=list)
    _probes: list[Probe] = field(default_factory=list)
    _no_needle: Estimate | None = None
    _no_needle_cut: int | None = None
    # By joint detector, its first round's effects on each trial.
    _first_rounds: dict[str, np.ndarray] = field(default_factory=dict)

    @property
    def passed(self) -> list[Scored]:
        return [result for result in self._results if result.reason is None]

    def add(self, trials: Sequence[Trial], results: Sequence[Scored]) -> None:
        forced = self.source.settings.forced
        self.records += [_record(t, r, forced) for t, r in zip(trials, results, strict=True)]
        self._results += results
        self._probes += [trial.probe for trial in trials]

    def add_joint(self, detector: str, scores: np.ndarray, first_round: np.ndarray) -> None:
        self._first_rounds[detector] = first_round
        for result, own in zip(self._results, scores, strict=True):
            result.scores[detector] = own

    def add_control(self, probes: Sequence[Probe], replies: Sequence[Answered]) -> None:
        self._no_needle = self._accuracy(probes, [reply.output for reply in replies])
        pairs = zip(replies, probes, strict=True)
        self._no_needle_cut = count_cut([graded_ending(r.ending, r.output, p) for r, p in pairs])

    def is_stable(self) -> bool:
        joint = [each.name for each in self.detector_list.joint]
        first = next((d for d in self.source.settings.detectors if d not in joint), None)
        if first is None:  # A joint choice comes after the last trial.
            return True
        groups = {probe.group for probe in self._counted(first)[1]}
        return len(groups) >= _ENOUGH_GROUPS and (self._overlap(first) or 0) >= _SETTLED

    def detected(self) -> Detected:
        settings, passed, detector_list = self.source.settings, self.passed, self.detector_list
        # A detector whose code this command does not name stands only if no trial is new to it.
        whole = [
            name
            for name in settings.detectors
            if name in detector_list.detectors or all(r.tried(name) for r in self._shown_to(name))
        ]
        names = [name for name in whole if self._counted(name)[1]]
        summary = Detection(
            detectors=names,
            trials=len(self.records),
            passed=len(passed),
            forced=settings.forced,
            chance=chance_of(self._probes),
            stability={d: share for d in names if (share := self._overlap(d)) is not None},
            stability_k=self._k,
            stopped_early=len(self.records) < self.most_trials,
            descriptions={
                d: detector_list.detectors[d].description
                for d in {*detector_list.own} & {*detector_list.detectors}
            },
            no_needle=self._no_needle,
            no_needle_cut=self._no_needle_cut,
        )
        if not settings.forced:
            summary.accuracy = self._accuracy(self._probes, [r.output for r in self.records])
            summary.cut = count_cut([record.ending for record in self.records])
        summary.warnings = pilot_warnings(self.pilot) + list(self._warnings(summary))
        if (passed or names) and (empty := [name for name in whole if name not in names]):
            why = "" if passed else f" 0 of {summary.trials} passed the correctness gate."
            summary.warnings.append(
                f"No trial counted for {', '.join(empty)}, which has no scores.{why}"
            )
        found = {name: (self._aggregate(name), self._by_trial(name)) for name in names}
        return Detected(self.pilot, summary, self.records, found)

    def _shown_to(self, detector: str) -> list[Scored]:
        """The trials that passed; or all, for a detector with no gate."""
        has_no_gate = any(result.reason and result.tried(detector) for result in self._results)
        return self._results if has_no_gate else self.passed

    def _by_trial(self, detector: str) -> np.ndarray:
        absent = np.full(len(self.shape.heads), np.nan, dtype=np.float32)
        rows = [result.scores.get(detector, absent) for result in self._shown_to(detector)]
        return np.stack(rows)

    def _aggregate(self, detector: str) -> Scores:
        """The mean over trials, with an interval from resampling their groups."""
        values, probes = self._counted(detector)

        def of(rows: Sequence[int], by_kind: dict[str, Scores]) -> Scores:
            groups = [probes[i].group for i in rows]
            interval = mean_interval(values[rows], groups, self.source.settings.seed)
            return Scores(detector, self.shape, *interval, len(rows), by_kind)

        kinds = dict.fromkeys(probe.kind for probe in probes if probe.kind not in ("", "custom"))
        rows = {kind: [i for i, probe in enumerate(probes) if probe.kind == kind] for kind in kinds}
        return of(list(range(len(probes))), {kind: of(own, {}) for kind, own in rows.items()})

    @property
    def _k(self) -> int:
        return max(min(_STABILITY_K, len(self.shape.heads) // 4), 1)

    def _counted(self, detector: str) -> tuple[np.ndarray, list[Probe]]:
        rows = [i for i, result in enumerate(self._results) if detector in result.scores]
        values = np.array([self._results[i].scores[detector] for i in rows])
        return values, [self._probes[i] for i in rows]

    def _overlap(self, detector: str) -> float | None:
        values, probes = self._counted(detector)
        # A joint choice was made on both halves, so they would agree on its scores.
        values = self._first_rounds.get(detector, values)
        groups, seed = [probe.group for probe in probes], self.source.settings.seed
        return split_half_overlap(values, groups, self._k, seed) if probes else None

    def _accuracy(self, probes: Sequence[Probe], outputs: Sequence[str]) -> Estimate:
        right = [is_correct(o, p) for o, p in zip(outputs, probes, strict=True)]
        interval = proportion_interval(right, [p.group for p in probes], self.source.settings.seed)
        return Estimate.of(interval, len(probes))

    def _warnings(self, summary: Detection) -> Iterator[str]:
        if lost := sum(is_cut(record.ending) and not record.passed for record in self.records):
            yield (
                f"{lost} of {summary.trials} replies were cut at the token limit before they gave "
                "the answer, and count as wrong. To let them finish, raise --max-new-tokens, in a "
                "new run folder."
            )
        if not summary.detectors:
            return
        counted = self._counted(name := summary.detectors[0])[1]
        groups = len({probe.group for probe in counted})
        if groups < _ENOUGH_GROUPS:
            yield (
                f"Too few trials to support a ranking: {len(counted)} counted, from {groups} "
                f"independent facts or groups. Use more --trials, for at least {_ENOUGH_GROUPS}."
            )
        if groups == 1:
            yield f"The scores have no interval: {ONE_GROUP}"
        if (overlap := summary.stability.get(name, 1)) < _STABLE:
            yield (
                f"The {name} ranking is unstable: two halves of the trials share {overlap:.0%} of "
                f"their top {summary.stability_k}. Use more --trials."
            )
        if (
            summary.passed
            and summary.accuracy
            and summary.accuracy.ci_low <= (summary.chance or -1)
        ):
            yield "Accuracy is not clearly above chance, so passing trials may be guesses."
        blind = summary.no_needle.value if summary.no_needle else 0
        if summary.accuracy and blind and blind >= summary.accuracy.ci_low:
            yield "The model does about as well without the needle: it may not retrieve."


def chance_of(probes: Sequence[Probe]) -> float | None:
    known = [probe.chance for probe in probes if probe.chance is not None]
    return fmean(known) if len(known) == len(probes) else None


def count_cut(endings: Sequence[str | None]) -> int | None:
    """None if some replies were stored without the reason why they ended."""
    return None if None in endings else sum(map(is_cut, endings))


def _record(trial: Trial, result: Scored, forced: bool) -> TrialRecord:
    probe = trial.probe
    first, last = probe.evidence[0]
    return TrialRecord(
        id=probe.id,
        prompt=trial.prompt,
        answer=probe.answers[0],
        output=result.output,
        passed=result.reason is None,
        reason=result.reason,
        correct=None if forced else is_correct(result.output, probe),
        aliases=list(probe.answers[1:]),
        question=probe.question,
        evidence=trial.evidence,
        group=probe.group,
        kind=probe.kind,
        prompt_tokens=len(trial.tokens),
        depth=first / max(len(probe.text) - (last - first), 1),
        answer_steps=result.answer_steps,
        ending=graded_ending(result.ending, result.output, probe),
    )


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


# Without --trials, detection goes on in rounds of this many trials until the ranking is stable.
ROUND = 64
CONTROL_TRIALS = 32


def detect(
    runner: Runner,
    detector_list: DetectorList,
    source: ProbeSource,
    further: Sequence[ProbeSource] = (),
    at_least: int = 0,
) -> Detected:
    """Score every head on a source's probes, and then on each further set."""
    found = _accumulator(runner, detector_list, source, at_least, with_control=True).detected()
    for other in further if found.detection.detectors else ():
        found.add_set(_accumulator(runner, detector_list, other, 0, with_control=False))
    return found


def _accumulator(
    runner: Runner,
    detector_list: DetectorList,
    source: ProbeSource,
    at_least: int,
    *,
    with_control: bool,
) -> Accumulator:
    settings = source.settings
    encoder = runner.encoder(thinks=settings.thinking)
    pilot = run_pilot(runner, source, encoder)
    source, rules = source.after(pilot), source.rules(encoder)
    probes = source.probes("detection", encoder, source.trial_count)
    is_paper = settings.preset == "paper"
    scorer = Scorer(
        runner, detector_list, runner.with_eos(rules), settings.forced, paper_gate=is_paper
    )
    accumulator = Accumulator(
        source, detector_list, pilot, runner.engine.structure.shape, len(probes)
    )

    size = ROUND if source.stops_early else len(probes)
    for first in range(0, len(probes), size):
        trials = encoder.encode_all(probes[first : first + size])
        accumulator.add(trials, scorer.score(trials))
        if at_least <= first + size < len(probes) and accumulator.is_stable():
            break

    # If no trial passed, a joint detector runs only where the user named it. It needs no gate.
    for joint in (
        detector_list.joint if accumulator.passed or not detector_list.offers_joint else ()
    ):
        scored = encoder.encode_all(probes[: len(accumulator.records)])
        calibration = source.calibration(encoder) if joint.ablation.needs_means else []
        measure = partial(measure_round, runner, scored, joint.ablation, calibration)
        accumulator.add_joint(joint.name, *joint.score(measure))

    if with_control and accumulator.passed and not settings.forced:
        bare = without_evidence(probes[: len(accumulator.records)])[:CONTROL_TRIALS]
        (replies,) = runner.run(reply_job("No needle", encoder.encode_all(bare), rules))
        accumulator.add_control(bare, replies)
    return accumulator
