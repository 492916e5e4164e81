"""From trials to a ranking of heads, with the evidence for trusting it."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np
from torch import Tensor

from locos._errors import LocosError
from locos._experiments.lab import Lab, estimate
from locos._experiments.material import Material
from locos._experiments.pilot import designs_of, pilot_warnings
from locos._experiments.scoring import Scored, Scorer
from locos._heads import Shape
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


@dataclass(frozen=True)
class Detected:
    summary: Detection
    trials: list[TrialRecord]
    scores: dict[str, Scores]
    # By detector: [passed trials, heads].
    trial_scores: dict[str, np.ndarray]

    def require_scores(self) -> None:
        if self.scores:
            return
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
    lab: Lab, material: Material, pilot: Sequence[PilotResult], lens: list[Tensor] | None
) -> Detected:
    settings, shape = material.settings, lab.engine.anatomy.shape
    trials = material.detection(lab.reader.encoder, designs_of(settings, pilot))
    results = Scorer(lab, settings.detectors, settings.forced, lens).score(trials)
    records = [_record(t, r, settings.forced) for t, r in zip(trials, results, strict=True)]
    passed = [record for record in records if record.passed]
    trial_scores: dict[str, np.ndarray] = {
        name: np.stack([result.scores[name] for result in results if result.reason is None])
        for name in (settings.detectors if passed else ())
    }
    groups = [record.group for record in passed]
    k = max(min(_STABILITY_K, len(shape.heads) // 4), 1)
    overlaps = {d: split_half_overlap(s, groups, k, settings.seed) for d, s in trial_scores.items()}
    summary = Detection(
        detectors=list(trial_scores),
        trials=len(records),
        passed=len(passed),
        forced=settings.forced,
        chance=chance_of(trials),
        stability={name: overlap for name, overlap in overlaps.items() if overlap is not None},
        stability_k=k,
    )
    if not settings.forced:
        summary.accuracy = _accuracy(records, settings.seed)
    if passed and not settings.forced:
        bare = lab.reader.encoder.encode_all(without_evidence([t.probe for t in trials]))
        outcomes = lab.answers("No needle", bare[:CONTROL_TRIALS])
        summary.no_needle = estimate(outcomes, "accuracy", settings.seed)
    summary.warnings = pilot_warnings(pilot) + _warnings(summary, len(set(groups)))
    scores = {d: _aggregate(d, shape, s, passed, settings.seed) for d, s in trial_scores.items()}
    return Detected(summary, records, scores, trial_scores)


def chance_of(trials: Sequence[Trial]) -> float | None:
    known = [trial.probe.chance for trial in trials if trial.probe.chance is not None]
    return fmean(known) if len(known) == len(trials) else None


def _aggregate(
    detector: str, shape: Shape, values: np.ndarray, passed: Sequence[TrialRecord], seed: int
) -> Scores:
    def of(rows: list[int], by_kind: dict[str, Scores]) -> Scores:
        interval = mean_interval(values[rows], [passed[i].group for i in rows], seed)
        return Scores(detector, shape, *interval, len(rows), by_kind)

    kinds = dict.fromkeys(record.kind for record in passed if record.kind != "custom")
    rows = {kind: [i for i, record in enumerate(passed) if record.kind == kind] for kind in kinds}
    return of(list(range(len(passed))), {kind: of(own, {}) for kind, own in rows.items()})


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
