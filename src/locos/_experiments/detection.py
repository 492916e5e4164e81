"""From trials to a ranking of heads, with the evidence for trusting it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean

import numpy as np
from torch import Tensor

from locos._errors import LocosError
from locos._experiments.lab import Lab
from locos._experiments.material import Material
from locos._experiments.outcomes import estimate
from locos._experiments.pilot import designs_of, pilot_warnings
from locos._experiments.scoring import Scored, Scorer
from locos._heads import Shape
from locos._probes.probe import Probe
from locos._probes.splits import without_evidence
from locos._run.records import Detection, Estimate, PilotResult, TrialRecord
from locos._scores import Scores
from locos._stats import mean_interval, proportion_interval, split_half_overlap
from locos._trials.encoding import Trial
from locos._trials.grading import is_correct

CONTROL_TRIALS = 32
_ENOUGH_GROUPS = 10
_STABILITY_K = 20
_STABLE = 0.5
_SAMPLES = 3
# Left to itself, detection goes on in rounds until two halves of its trials agree this well.
ROUND = 64
_SETTLED = 0.8


@dataclass(frozen=True)
class Detected:
    summary: Detection
    trials: list[TrialRecord]
    scores: dict[str, Scores]
    # By detector: [passed trials, heads], with NaN where it did not count the trial.
    trial_scores: dict[str, np.ndarray]
    # By further probe set.
    other_trials: dict[str, list[TrialRecord]] = field(default_factory=dict)

    def extends(self, earlier: Detection) -> bool:
        """Whether the earlier scores all still stand, and so what was built on them."""
        sets = self.summary.other_sets
        same_sets = all(sets.get(name) == then for name, then in earlier.other_sets.items())
        return same_sets and earlier.trials == self.summary.trials

    def require_scores(self) -> None:
        if self.scores:
            return
        if self.summary.passed:
            raise LocosError("\n".join(["There are no scores.", *self.summary.warnings]))
        samples = [
            f"  {t.id}: expected {t.answer!r}, got {t.output[:80]!r}; {t.reason}"
            for t in self.trials[:_SAMPLES]
        ]
        lines = [
            f"0 of {len(self.trials)} passed the correctness gate, so there are no scores.",
            *self.summary.warnings,
            *samples,
            "Try easier probes, shorter --lengths, a stronger model, or --forced, which supplies "
            "the answer and applies no gate (in a new run folder).",
        ]
        raise LocosError("\n".join(lines))


def detect(
    lab: Lab,
    material: Material,
    pilot: Sequence[PilotResult],
    lens: list[Tensor] | None,
    *,
    at_least: int = 0,
    with_control: bool = True,
) -> Detected:
    settings, shape, encoder = material.settings, lab.engine.anatomy.shape, lab.reader.encoder
    probes = material.detection(encoder, designs_of(settings, pilot))
    scorer = Scorer(lab, settings.detectors, settings.forced, lens)
    k = max(min(_STABILITY_K, len(shape.heads) // 4), 1)
    trials: list[Trial] = []
    results: list[Scored] = []

    def counted(detector: str) -> tuple[np.ndarray, list[Probe]]:
        rows = [i for i, result in enumerate(results) if detector in result.scores]
        return np.array([results[i].scores[detector] for i in rows]), [probes[i] for i in rows]

    def overlap(detector: str) -> float | None:
        values, own = counted(detector)
        return split_half_overlap(values, [p.group for p in own], k, settings.seed) if own else None

    size = ROUND if material.stops_early else len(probes)
    while len(trials) < len(probes):
        fresh = encoder.encode_all(probes[len(trials) :][:size])
        trials, results = trials + fresh, results + scorer.score(fresh)
        groups = {probe.group for probe in counted(settings.detectors[0])[1]}
        may_stop = len(trials) >= at_least and len(groups) >= _ENOUGH_GROUPS
        if may_stop and (overlap(settings.detectors[0]) or 0) >= _SETTLED:
            break

    records = [_record(t, r, settings.forced) for t, r in zip(trials, results, strict=True)]
    passed = [result for result in results if result.reason is None]
    counting = {name for result in results for name in result.scores} if passed else set()
    names: list[str] = [name for name in settings.detectors if name in counting]
    absent = np.full(len(shape.heads), np.nan, dtype=np.float32)
    trial_scores = {d: np.stack([r.scores.get(d, absent) for r in passed]) for d in names}
    summary = Detection(
        detectors=names,
        trials=len(records),
        passed=len(passed),
        forced=settings.forced,
        chance=chance_of(trials),
        stability={name: found for name in names if (found := overlap(name)) is not None},
        stability_k=k,
        stopped_early=len(trials) < len(probes),
    )
    if not settings.forced:
        summary.accuracy = _accuracy(records, settings.seed)
    if passed and with_control and not settings.forced:
        bare = without_evidence(probes[: len(trials)])[:CONTROL_TRIALS]
        outcomes = lab.answers("No needle", encoder.encode_all(bare))
        summary.no_needle = estimate(outcomes, "accuracy", settings.seed)
    groups = {record.group for record in records if record.passed}
    summary.warnings = pilot_warnings(pilot) + _warnings(summary, len(groups))
    if passed and (empty := [name for name in settings.detectors if name not in names]):
        summary.warnings.append(f"No trial counted for {', '.join(empty)}, which has no scores.")
    scores = {name: _aggregate(name, shape, *counted(name), settings.seed) for name in names}
    return Detected(summary, records, scores, trial_scores)


def chance_of(trials: Sequence[Trial]) -> float | None:
    known = [trial.probe.chance for trial in trials if trial.probe.chance is not None]
    return fmean(known) if len(known) == len(trials) else None


def _aggregate(
    detector: str, shape: Shape, values: np.ndarray, probes: Sequence[Probe], seed: int
) -> Scores:
    def of(rows: list[int], by_kind: dict[str, Scores]) -> Scores:
        interval = mean_interval(values[rows], [probes[i].group for i in rows], seed)
        return Scores(detector, shape, *interval, len(rows), by_kind)

    kinds = dict.fromkeys(probe.kind for probe in probes if probe.kind != "custom")
    rows = {kind: [i for i, probe in enumerate(probes) if probe.kind == kind] for kind in kinds}
    return of(list(range(len(probes))), {kind: of(own, {}) for kind, own in rows.items()})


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
        correct=None if forced else is_correct(result.output, probe.answers, probe.rivals),
        aliases=list(probe.answers[1:]),
        question=probe.question,
        evidence=trial.evidence,
        group=probe.group,
        kind=probe.kind,
        prompt_tokens=len(trial.tokens),
        depth=first / max(len(probe.text) - (last - first), 1),
        answer_steps=result.answer_steps,
    )


def _accuracy(records: Sequence[TrialRecord], seed: int) -> Estimate:
    right, groups = [bool(r.correct) for r in records], [r.group for r in records]
    value, low, high = map(float, proportion_interval(right, groups, seed))
    return Estimate(value=value, ci_low=low, ci_high=high, n=len(records))


def _warnings(summary: Detection, groups: int) -> list[str]:
    if not summary.passed:
        return []
    found = []
    if groups < _ENOUGH_GROUPS:
        found.append(
            f"Too few trials to support a ranking: {summary.passed} passed, from {groups} "
            f"independent facts or groups. Use more --trials, for at least {_ENOUGH_GROUPS}."
        )
    name = summary.detectors[0]
    if (overlap := summary.stability.get(name, 1)) < _STABLE:
        found.append(
            f"The {name} ranking is unstable: two halves of the trials share {overlap:.0%} of "
            f"their top {summary.stability_k}. Use more --trials."
        )
    if summary.accuracy and summary.accuracy.ci_low <= (summary.chance or -1):
        found.append("Accuracy is not clearly above chance, so passing trials may be guesses.")
    blind = summary.no_needle.value if summary.no_needle else 0
    if summary.accuracy and blind and blind >= summary.accuracy.ci_low:
        found.append("The model does about as well without the needle: it may not retrieve.")
    return found
