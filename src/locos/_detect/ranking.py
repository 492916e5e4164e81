"""From a set of probes to a ranking of heads, with the evidence for trusting it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from math import comb
from statistics import fmean
from typing import Any

import numpy as np

from locos._data.builtin import Design
from locos._detect.detector_list import DetectorList
from locos._detect.mask_learning import learn_masks
from locos._detect.scoring import Scorer, measure_round
from locos._detectors import is_fitted
from locos._errors import InputError, LocosError
from locos._heads import Shape
from locos._names import CIRCUIT
from locos._run.analysis import ONE_GROUP
from locos._run.journal import Scored
from locos._run.records import Detection, Estimate, PilotResult, ProbeSet, TrialRecord, is_cut
from locos._run.runner import Runner, reply_job
from locos._run.scores import Scores
from locos._run.sources import ProbeSource
from locos._stats import mean_interval, proportion_interval, split_half_overlap, top_set
from locos._text.encoding import Encoder, Trial
from locos._text.probe import Probe, without_evidence
from locos._text.replies import graded_ending, is_correct

# Without --trials, detection stops once the ranking is stable, checked after every so many trials.
CHECK_EVERY = 64
CONTROL_TRIALS = 32
_MIN_GROUPS = 10
# Stability is the share of the top k heads that two random halves of the trials agree on.
_STABILITY_K = 20
_STOP_AT_STABILITY, _WARN_BELOW_STABILITY = 0.8, 0.5
_PILOT_TRIALS = 16
# The most tokens by which locos-circuit's probes are longer than a standard study's short ones.
# From 160 that gives 1,000, and a chat template that lengthens those lengthens these too.
_CIRCUIT_GROWTH = 840
# The pilot accepts a design at this accuracy, if its p-value against guessing is below this.
_PILOT_ACCURACY, _PILOT_P = 0.5, 0.01


@dataclass(frozen=True)
class Detected:
    """What a detection found, to be saved in a run."""

    # The probes, with the designs that the pilot chose.
    source: ProbeSource
    summary: Detection
    records: list[TrialRecord]
    # By detector: its mean scores, and [trials, heads] with NaN where it skipped a trial.
    scores: dict[str, tuple[Scores, np.ndarray]]
    # By the name of an extra probe set.
    extra_records: dict[str, list[TrialRecord]] = field(default_factory=dict)
    failed_scores: dict[str, np.ndarray] = field(default_factory=dict)

    def add_extra_set(self, extra: "Detected") -> None:
        """Add the same detectors' results on another probe set, under names like ``wu@niah``."""
        label, summary = extra.source.name, self.summary
        trials, passed = extra.summary.trials, extra.summary.passed
        self.extra_records[label] = extra.records
        summary.other_sets[label] = ProbeSet(
            data_hash=extra.source.hash, trials=trials, passed=passed
        )
        for detector, (scores, by_trial) in extra.scores.items():
            name = f"{detector}@{label}"
            # Scores by trial are matched with trials.jsonl, which has only the main set's trials.
            self.scores[name] = replace(scores, detector=name, by_kind={}), by_trial[:0]
            summary.detectors.append(name)
        summary.stability |= {f"{d}@{label}": share for d, share in extra.summary.stability.items()}
        summary.warnings += [f"On {label}: {warning}" for warning in extra.summary.warnings]
        if not extra.scores:
            summary.warnings.append(
                f"On {label}: 0 of {trials} trials passed, so it has no scores."
            )

    def require_scores(self) -> None:
        summary = self.summary
        if summary.detectors:
            return
        if summary.passed:
            raise LocosError("\n".join(["There are no scores.", *summary.warnings]))
        lines = [
            f"0 of {summary.trials} passed the correctness gate, so there are no scores.",
            *summary.warnings,
            *(
                f"  {t.id}: expected {t.answer!r}, got {t.output[:80]!r}; {t.reason}"
                for t in self.records[:3]
            ),
            "Try easier probes, shorter --lengths, a stronger model, or --forced, which supplies "
            "the answer and applies no gate (in a new run folder).",
        ]
        raise LocosError("\n".join(lines))


def rank_heads(
    runner: Runner,
    detector_list: DetectorList,
    source: ProbeSource,
    extra_sets: Sequence[ProbeSource],
    min_trials: int,
) -> Detected:
    """Score every head on the main probe set and then, if that gave scores, on each extra set."""
    detected = _rank_on(runner, detector_list, source, min_trials, with_control=True)
    if detected.scores:
        for extra in extra_sets:
            detected.add_extra_set(_rank_on(runner, detector_list, extra, 0, with_control=False))
    return detected


def _rank_on(
    runner: Runner,
    detector_list: DetectorList,
    source: ProbeSource,
    min_trials: int,
    *,
    with_control: bool,
) -> Detected:
    settings = source.settings
    encoder = runner.encoder(thinks=settings.thinking)
    source = source.after(run_pilot(runner, source, encoder))
    probes, rules = source.probes("detection", encoder, source.trial_count), source.rules(encoder)
    is_paper = settings.follows_paper
    scorer = Scorer(
        runner, detector_list, runner.with_eos(rules), settings.forced, paper_gate=is_paper
    )
    accumulator = Accumulator(source, detector_list, runner.engine.structure.shape)

    step = CHECK_EVERY if source.stops_early else len(probes)
    for first in range(0, len(probes), step):
        trials = encoder.encode_all(probes[first : first + step])
        accumulator.add(trials, scorer.score(trials))
        if min_trials <= first + step < len(probes) and accumulator.is_stable():
            break
    used = probes[: len(accumulator.records)]

    if CIRCUIT in detector_list.detectors and accumulator.passed:
        longer = circuit_probes(source, encoder, len(used))
        passed = _passed(scorer, longer) or _passed(scorer, used)
        fitted, along = zip(*passed, strict=True)
        accumulator.add_masks(learn_masks(runner, fitted, along, settings.seed), len(fitted))
    # A joint detector has no gate. Still, if no trial passed, it runs only if the user named it.
    if accumulator.passed or not detector_list.optional:
        for joint in detector_list.joint:
            trials = encoder.encode_all(used)
            calibration = source.calibration(encoder) if joint.ablation.needs_means else []
            measure = partial(measure_round, runner, trials, joint.ablation, calibration)
            accumulator.add_joint(joint.name, *joint.score(measure))

    summary = accumulator.summary(used, stopped_early=len(used) < len(probes))
    if with_control and accumulator.passed and not settings.forced:
        # The control: how often is the model right on the same questions without their needles?
        control = without_evidence(used)[:CONTROL_TRIALS]
        (replies,) = runner.run(reply_job("No needle", encoder.encode_all(control), rules))
        summary.no_needle = _accuracy(control, [reply.output for reply in replies], settings.seed)
        endings = [
            graded_ending(r.ending, r.output, p) for r, p in zip(replies, control, strict=True)
        ]
        summary.no_needle_cut = count_cut(endings)
        if control := source.unanswerable(used[:CONTROL_TRIALS]):
            (replies,) = runner.run(reply_job("Unanswerable", encoder.encode_all(control), rules))
            summary.unanswerable = _accuracy(control, [r.output for r in replies], settings.seed)
    summary.warnings = [*pilot_warnings(source.pilot), *accumulator.warnings(summary)]
    scores = {name: accumulator.scores(name) for name in summary.detectors}
    return Detected(source, summary, accumulator.records, scores, {}, accumulator.failed_scores)


def circuit_probes(source: Any, encoder: Encoder, count: int) -> list[Probe]:
    """For a standard study that detects on short probes, longer ones of the same split.

    A set that is enough at 160 tokens may lack the heads that a longer context needs.
    """
    settings = source.settings
    own, shortest = max(settings.lengths), min(settings.first_held_out_lengths)
    if not (settings.sweep_scope == "question" and settings.ablation_needles and shortest > own):
        return []
    longer = source.changed(lengths=(min(shortest, own + _CIRCUIT_GROWTH),))
    return replace(longer, needles=settings.ablation_needles).probes("detection", encoder, count)


def _passed(scorer: Scorer, probes: Sequence[Probe]) -> list[tuple[Trial, list[int]]]:
    """The trials that pass the gate, each with its reply up to the answer's end."""
    if not probes:
        return []
    trials = [t.forcing if scorer.forced else t for t in scorer.rules.encoder.encode_all(probes)]
    results = replace(scorer, detector_list=DetectorList({})).score(trials)
    graded = zip(trials, map(scorer.gate, trials, results), strict=True)
    return [(trial, [*reply.tokens[: reply.steps[-1] + 1]]) for trial, reply in graded if reply]


@dataclass
class Accumulator:
    """The scored trials of one probe set, and the statistics over them."""

    source: ProbeSource
    detector_list: DetectorList
    shape: Shape
    # These two have an item for each trial.
    records: list[TrialRecord] = field(default_factory=list)
    _results: list[Scored] = field(default_factory=list)
    # By joint detector, the effects that its first round measured: [trials, heads].
    _first_rounds: dict[str, np.ndarray] = field(default_factory=dict)
    # locos-circuit's scores from each seed: [seeds, heads].
    _masks: np.ndarray | None = None
    _mask_trials: int = 0
    # By "detector/trial id", the scores along another model's reply. They count in no ranking.
    failed_scores: dict[str, np.ndarray] = field(default_factory=dict)

    @property
    def passed(self) -> list[Scored]:
        return [result for result in self._results if result.reason is None]

    def add(self, trials: Sequence[Trial], results: Sequence[Scored]) -> None:
        forced = self.source.settings.forced
        self.records += [_record(t, r, forced) for t, r in zip(trials, results, strict=True)]
        self._results += results
        gated = {name for name, each in self.detector_list.detectors.items() if each.gated}
        for trial, result in zip(trials, results, strict=True):
            for name in gated if result.reason else ():
                result.declined.discard(name)
                if name in result.scores:
                    self.failed_scores[f"{name}/{trial.probe.id}"] = result.scores.pop(name)

    def add_joint(self, detector: str, by_trial: np.ndarray, first_round: np.ndarray) -> None:
        self._first_rounds[detector] = first_round
        for result, scores in zip(self._results, by_trial, strict=True):
            result.scores[detector] = scores

    def add_masks(self, masks: np.ndarray, trials: int) -> None:
        self._masks, self._mask_trials = masks, trials
        mean = masks.mean(0)
        for result in self.passed:
            result.scores[CIRCUIT] = mean

    def is_stable(self) -> bool:
        """Judged on the first detector that is not fitted, since those run after the last trial."""
        first = next((d for d in self.source.settings.detectors if not is_fitted(d)), None)
        if first is None:
            return True
        groups = {record.group for record in self._counted(first)[1]}
        return len(groups) >= _MIN_GROUPS and (self._stability(first) or 0) >= _STOP_AT_STABILITY

    def scores(self, detector: str) -> tuple[Scores, np.ndarray]:
        """The mean over trials and over each kind of probe, with intervals; and each trial's."""
        values, records = self._counted(detector)
        if detector == CIRCUIT:  # One fit to all trials has no parts, and so no interval.
            unknown = np.full_like(values[0], np.nan)
            fit = Scores(detector, self.shape, values[0], unknown, unknown, self._mask_trials)
            return fit, values[:0]

        def mean_of(indices: list[int], by_kind: dict[str, Scores]) -> Scores:
            groups = [records[i].group for i in indices]
            interval = mean_interval(values[indices], groups, self.source.settings.seed)
            return Scores(detector, self.shape, *interval, len(indices), by_kind)

        by_kind = {
            kind: mean_of([i for i, record in enumerate(records) if record.kind == kind], {})
            for kind in dict.fromkeys(record.kind for record in records)
            if kind not in ("", "custom")
        }
        skipped = np.full(len(self.shape.heads), np.nan, dtype=np.float32)
        by_trial = np.stack([r.scores.get(detector, skipped) for r in self._eligible(detector)])
        return mean_of(list(range(len(records))), by_kind), by_trial

    def summary(self, probes: Sequence[Probe], *, stopped_early: bool) -> Detection:
        """All but the control and the warnings. ``probes`` are those of the trials."""
        settings, detectors = self.source.settings, self.detector_list.detectors
        names = [name for name in self._complete_detectors() if self._counted(name)[1]]
        summary = Detection(
            detectors=names,
            trials=len(self.records),
            passed=len(self.passed),
            forced=settings.forced,
            chance=chance_of(probes),
            stability={d: share for d in names if (share := self._stability(d)) is not None},
            stability_k=self._k,
            stopped_early=stopped_early,
            descriptions={
                d: detectors[d].description for d in self.detector_list.own if d in detectors
            },
        )
        if not settings.forced:
            outputs = [record.output for record in self.records]
            summary.accuracy = _accuracy(probes, outputs, settings.seed)
            summary.cut = count_cut([record.ending for record in self.records])
        return summary

    def warnings(self, summary: Detection) -> Iterator[str]:
        if truncated := sum(is_cut(record.ending) and not record.passed for record in self.records):
            yield (
                f"{truncated} of {summary.trials} replies were cut at the token limit before they "
                "gave the answer, and count as wrong. To let them finish, raise --max-new-tokens, "
                "in a new run folder."
            )
        if summary.detectors:
            yield from self._ranking_warnings(summary)
        unscored = [name for name in self._complete_detectors() if name not in summary.detectors]
        if unscored and (summary.passed or summary.detectors):
            why = "" if summary.passed else f" 0 of {summary.trials} passed the correctness gate."
            yield f"No trial counted for {', '.join(unscored)}, which has no scores.{why}"

    def _ranking_warnings(self, summary: Detection) -> Iterator[str]:
        name, source = summary.detectors[0], self.source
        # --trials cannot go beyond the rows that the user's file has for detection.
        used_every_row = source.rows and summary.trials == source.changed(trials=None).trial_count
        advice = "Give more rows of probes" if used_every_row else "Use more --trials"
        counted = self._counted(name)[1]
        groups = len({record.group for record in counted})
        if groups < _MIN_GROUPS:
            yield (
                f"Too few trials to support a ranking: {len(counted)} counted, from {groups} "
                f"independent facts or groups. {advice}, for at least {_MIN_GROUPS}."
            )
        if groups == 1:
            yield f"The scores have no interval: {ONE_GROUP}"
        if (stability := summary.stability.get(name, 1)) < _WARN_BELOW_STABILITY:
            yield (
                f"The {name} ranking is unstable: two "
                f"{'seeds' if name == CIRCUIT else 'halves of the trials'} share {stability:.0%} "
                f"of their top {summary.stability_k}. {advice}."
            )
        if accuracy := summary.accuracy:
            if summary.passed and summary.chance and accuracy.ci_low <= summary.chance:
                yield "Accuracy is not clearly above chance, so passing trials may be guesses."
            without_needle = summary.no_needle.value if summary.no_needle else 0
            if without_needle and without_needle >= accuracy.ci_low:
                yield "The model does about as well without the needle: it may not retrieve."
            if summary.unanswerable and summary.unanswerable.value >= accuracy.ci_low > 0:
                yield (
                    "The model gives the needle's answer about as often to a question that the "
                    "needle does not answer: it may only copy, which is not non-literal retrieval."
                )

    def _complete_detectors(self) -> list[str]:
        """Omits a user's detector from an earlier command, if there are trials it has not seen."""
        return [
            name
            for name in self.source.settings.detectors
            if name in self.detector_list.detectors
            or all(result.tried(name) for result in self._eligible(name))
        ]

    def _eligible(self, detector: str) -> list[Scored]:
        """The trials that passed the gate; or all of them, for a detector with no gate."""
        has_no_gate = any(result.reason and result.tried(detector) for result in self._results)
        return self._results if has_no_gate else self.passed

    def _counted(self, detector: str) -> tuple[np.ndarray, list[TrialRecord]]:
        """The scores, [trials, heads], and the records of the trials that the detector scored."""
        indices = [i for i, result in enumerate(self._results) if detector in result.scores]
        values = np.array([self._results[i].scores[detector] for i in indices])
        return values, [self.records[i] for i in indices]

    @property
    def _k(self) -> int:
        return max(min(_STABILITY_K, len(self.shape.heads) // 4), 1)

    def _stability(self, detector: str) -> float | None:
        if detector == CIRCUIT and self._masks is not None:
            first, second = (top_set(mask, self._k) for mask in self._masks)
            return len(first & second) / self._k
        values, records = self._counted(detector)
        # A joint detector chose its heads on both halves, so they would agree on its final scores.
        values = self._first_rounds.get(detector, values)
        groups, seed = [record.group for record in records], self.source.settings.seed
        return split_half_overlap(values, groups, self._k, seed) if records else None


def _accuracy(probes: Sequence[Probe], outputs: Sequence[str], seed: int) -> Estimate:
    correct = [is_correct(output, probe) for output, probe in zip(outputs, probes, strict=True)]
    return Estimate.of(proportion_interval(correct, [p.group for p in probes], seed), len(probes))


def chance_of(probes: Sequence[Probe]) -> float | None:
    """The accuracy of guessing, if it is known for every probe."""
    known = [probe.chance for probe in probes if probe.chance is not None]
    return fmean(known) if len(known) == len(probes) else None


def count_cut(endings: Sequence[str | None]) -> int | None:
    """How many replies hit a token limit. None if an old run did not store why some ended."""
    return None if None in endings else sum(map(is_cut, endings))


def _record(trial: Trial, result: Scored, forced: bool) -> TrialRecord:
    probe = trial.probe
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
        depth=probe.depth,
        answer_steps=result.answer_steps,
        generated_tokens=None if forced else len(result.tokens),
        ending=graded_ending(result.ending, result.output, probe),
        gold_logprob=result.gold_logprob,
    )


# The pilot: a few trials of each design of built-in probe, to find those that the model can do.


def run_pilot(runner: Runner, source: ProbeSource, encoder: Encoder) -> list[PilotResult]:
    """Choose each kind's hardest level that the model can do; or, if none, the best design."""
    results = list(source.pilot)
    for levels in source.designs_to_try:
        for design in levels:
            if design == levels[-1] or _has_enough_facts(source, encoder, design):
                results.append(_try_design(runner, source, encoder, design))
                if results[-1].chosen:
                    break
    if results and not any(result.chosen for result in results):
        # A tie goes to the easier design, which was tried later.
        min(reversed(results), key=_p_by_guessing).chosen = True
    return results


def pilot_probes(source: Any, encoder: Encoder, design: Design) -> list[Probe]:
    """Facts of the detection split, in contexts like the shortest that the ablation will use."""
    settings = source.settings
    needles = settings.ablation_needles or source.needles
    pilot = replace(source, designs=[design], stream="pilot", needles=needles)
    shortest = min(settings.ablation_lengths or settings.lengths)
    return pilot.changed(lengths=(shortest,)).probes("detection", encoder, _PILOT_TRIALS)


def pilot_warnings(pilot: Sequence[PilotResult]) -> list[str]:
    if not pilot or any(_p_by_guessing(result) < _PILOT_P for result in pilot):
        return []
    tried = "; ".join(f"{r.level} {r.kind} {r.accuracy:.2f}, chance {r.chance:.2f}" for r in pilot)
    return [
        "In the pilot, the model did none of the built-in probes clearly better than chance "
        f"({_PILOT_TRIALS} trials each: {tried}). The best of them is used."
    ]


def _has_enough_facts(source: Any, encoder: Encoder, design: Design) -> bool:
    """A small split may have too few facts of any one relation for the hard level."""
    source = replace(source, designs=[design])
    try:
        source.probes("detection", encoder, 1)
        source.probes("evaluation", encoder, 1)
    except InputError:
        return False
    return True


def _try_design(
    runner: Runner, source: ProbeSource, encoder: Encoder, design: Design
) -> PilotResult:
    probes, label = pilot_probes(source, encoder, design), f"Pilot, {design.level} {design.kind}"
    (replies,) = runner.run(reply_job(label, encoder.encode_all(probes), source.rules(encoder)))
    result = PilotResult(
        kind=design.kind,
        level=design.level,
        accuracy=fmean(is_correct(r.output, p) for r, p in zip(replies, probes, strict=True)),
        chance=fmean(probe.chance or 0 for probe in probes),
        n=_PILOT_TRIALS,
        chosen=False,
    )
    result.chosen = result.accuracy >= _PILOT_ACCURACY and _p_by_guessing(result) < _PILOT_P
    return result


def _p_by_guessing(result: PilotResult) -> float:
    """The probability that guessing does at least this well: a one-sided binomial test."""
    n, p = result.n, result.chance
    correct = round(result.accuracy * n)
    return 1 - sum(comb(n, i) * p**i * (1 - p) ** (n - i) for i in range(correct))
