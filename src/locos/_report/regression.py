"""Whether a change to a model damaged retrieval, from two runs of the same trials."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from locos._detectors import is_joint, main_of
from locos._names import INTACT, PROBES, parse_task
from locos._options import MAX_DROP
from locos._presets import is_file
from locos._report.formatting import Table, count, interval, number, signed
from locos._report.results import RunReport, unique
from locos._run.records import is_cut
from locos._stats import ALPHA, Difference, best_first, paired_mean

DAMAGED, UNHARMED, UNCLEAR = "damaged", "unharmed", "cannot be told"
# In nats. Even rounding to bfloat16 can lower the gold's log-probability clearly, but by far less.
_LOGPROB_MARGIN = 0.1
_LISTED_HEADS = 5


class Outcome(NamedTuple):
    """How one model did on one trial. What the run did not measure is NaN or None."""

    group: str
    # The length that the prompt was built to. A user's own is rounded up to a power of two.
    length: int
    accuracy: float
    gold_logprob: float
    is_cut: bool = False
    # The score of every head.
    scores: np.ndarray | None = None


Pairs = Sequence[tuple[Outcome, Outcome]]


class Change(NamedTuple):
    """After minus before on the same ``n`` trials, with a 95% interval and a two-sided p-value."""

    change: float = math.nan
    ci_low: float = math.nan
    ci_high: float = math.nan
    p: float = math.nan
    n: int = 0
    before: float = math.nan
    after: float = math.nan

    @classmethod
    def of(cls, values: Any, groups: Sequence[str], **options: Any) -> "Change":
        """``values`` is [trials, 2]. A trial that lacks either value is left out."""
        both = np.array(values, dtype=float).reshape(-1, 2)
        if not (known := np.isfinite(both).all(axis=1)).any():
            return cls()
        before, after = both[known].T
        found = paired_mean(after - before, np.array(groups)[known].tolist(), **options)
        return cls(*found, float(before.mean()), float(after.mean()))

    def cell(self, metric: str) -> str:
        if not self.n:
            return ""
        metric = metric.removeprefix("top_heads_")
        # A star would be for this test alone, and so might contradict the verdict.
        change = signed(Difference(*self[:5]), metric).replace("*", "")
        if metric == "score":  # Detectors differ in scale.
            change = f"{self.change:+#.3g} {interval(self.ci_low, self.ci_high, metric)}"
        return f"{number(self.before, metric)} to {number(self.after, metric)}: {change}"


def change_in(metric: str, pairs: Pairs, shift: float = 0) -> Change:
    values = [(getattr(a, metric), getattr(b, metric) + shift) for a, b in pairs]
    limits = (-1, 1) if metric == "accuracy" else None
    return Change.of(values, [a.group for a, _ in pairs], limits=limits)


def by_length(pairs: Pairs) -> dict[int, Pairs]:
    lengths = sorted({a.length for a, _ in pairs})
    return {length: [pair for pair in pairs if pair[0].length == length] for length in lengths}


def judge(pairs: Pairs, max_drop: float) -> tuple[str, int | None]:
    """The verdict, and the length that it rests on if that is a single one.

    All tests share one 5% chance of a false alarm: half for the whole, and half for the lengths.
    """
    lengths = by_length(pairs)
    if _is_worse(pairs, max_drop, ALPHA / min(len(lengths), 2)):
        return DAMAGED, None
    for length, part in lengths.items():
        if _is_worse(part, max_drop, ALPHA / 2 / len(lengths)):
            return DAMAGED, length
    if not change_in("accuracy", pairs).ci_low > -max_drop:
        return UNCLEAR, None
    # Many short trials must not outvote a fall in the few long ones.
    for length, part in lengths.items():
        if change_in("accuracy", part).change <= -max_drop:
            return UNCLEAR, length
    return UNHARMED, None


def _is_worse(pairs: Pairs, max_drop: float, alpha: float) -> bool:
    """Two one-sided tests at alpha / 2 each, which is a two-sided p-value below alpha."""
    accuracy = change_in("accuracy", pairs)
    logprob = change_in("gold_logprob", pairs, shift=_LOGPROB_MARGIN)
    # The log-probability needs fewer trials, but it also falls if a model only words its answers
    # differently. So it can confirm a fall in accuracy, and decides alone only if none is measured.
    can_confirm = not accuracy.n or accuracy.change <= -max_drop
    tests = [accuracy, logprob] if can_confirm else [accuracy]
    return any(test.change < 0 and test.p < alpha for test in tests)


@dataclass(frozen=True)
class Regression:
    """Run ``b`` against run ``a``, on the trials that both have and on ``a``'s top heads."""

    a: RunReport
    b: RunReport
    max_drop: float = MAX_DROP
    # By default, the main one of those that both runs used.
    chosen_detector: str | None = None

    @cached_property
    def detector(self) -> str | None:
        used = self.b.run.settings.detectors
        shared = [d for d in self.a.run.detection.detectors if d in used and not is_joint(d)]
        return main_of([d for d in shared if self.chosen_detector in (None, d)])

    @cached_property
    def pairs(self) -> Pairs:
        """Empty if the runs share no trial."""
        before, after = (_outcomes(each, self.detector) for each in (self.a, self.b))
        pairs = [(before[key], after[key]) for key in before if key in after]
        # An older run does not record the lengths of its held-out trials.
        return [(a._replace(length=a.length or b.length), b) for a, b in pairs]

    @cached_property
    def is_unchanged(self) -> bool:
        """The same model, or the same probabilities. That settles it, however few the trials."""
        ignored = {"name", "revision", "device", "trust_remote_code"}
        first, second = (r.run.manifest.model.model_dump(exclude=ignored) for r in (self.a, self.b))
        if any(abs(a.accuracy - b.accuracy) > 0 for a, b in self.pairs):
            return False
        # A model that was passed from Python has no hash.
        is_same = first == second and bool(first["weights_hash"])
        return is_same or all(abs(a.gold_logprob - b.gold_logprob) < 1e-4 for a, b in self.pairs)

    @cached_property
    def conclusion(self) -> tuple[str, str]:
        """The verdict, and the reason in a sentence."""
        if self.is_unchanged:
            return UNHARMED, f"Nothing has changed on any of {count(len(self.pairs), 'trial')}."
        verdict, length = judge(self.pairs, self.max_drop)
        where = "" if length is None else f" at {_length_name(length)} tokens"
        found = [
            f"{name} went from {change.cell(metric)}"
            for metric, name in _METRICS.items()
            if (change := self.rows[length][metric]).n
        ]
        fall = f"A fall in accuracy of {100 * self.max_drop:g} points"
        reason = {
            DAMAGED: f"Retrieval is clearly worse{where}.",
            UNHARMED: f"{fall} is ruled out.",
            UNCLEAR: f"{fall} is neither shown nor ruled out{where}: more --trials would tell.",
        }[verdict]
        trials, changes = count(len(self.parts[length]), "trial"), ", and ".join(found)
        return verdict, f"{reason} On {trials}, {changes or 'no answer was graded in both runs'}."

    @cached_property
    def top_heads(self) -> np.ndarray:
        if self.detector is None:
            return np.array([], int)
        values = self.a.run.scores(self.detector).values
        return np.array([i for i in best_first(values)[: self.a.top_k] if values[i] > 0], int)

    def scores(self, pairs: Pairs) -> tuple[np.ndarray, list[str]]:
        """[trials, 2, heads] and the groups, of the trials on which both runs have scores."""
        both = [(a, b) for a, b in pairs if a.scores is not None and b.scores is not None]
        return np.array([(a.scores, b.scores) for a, b in both]), [a.group for a, _ in both]

    @cached_property
    def ungated_means(self) -> tuple[np.ndarray, ...]:
        """Each run's mean scores on the same trials. Empty if the gates already agree on those."""
        scores, groups = self.scores(self.pairs)
        gates = [{t.id: t.passed for t in report.trials} for report in (self.a, self.b)]
        differ = any(passed != gates[1].get(trial, passed) for trial, passed in gates[0].items())
        return tuple(scores.mean(0)) if groups and differ else ()

    def changes(self, pairs: Pairs) -> dict[str, Change]:
        scores, groups = self.scores(pairs)
        top = scores[..., self.top_heads].mean(-1) if groups and self.top_heads.size else []
        found = {metric: change_in(metric, pairs) for metric in _METRICS}
        return found | {"top_heads_score": Change.of(top, groups)}

    @cached_property
    def parts(self) -> dict[int | None, Pairs]:
        """The trials of each length and then, under None, all of them."""
        return dict([*by_length(self.pairs).items(), (None, self.pairs)])

    @cached_property
    def rows(self) -> dict[int | None, dict[str, Change]]:
        return {length: self.changes(pairs) for length, pairs in self.parts.items()}

    @cached_property
    def lost_most(self) -> dict[str, Change]:
        """Those of the top heads whose score fell, the largest fall first."""
        (scores, groups), heads = self.scores(self.pairs), self.a.run.manifest.model.shape.heads
        found = {str(heads[i]): Change.of(scores[..., i], groups) for i in self.top_heads if groups}
        fallen = [name for name in found if found[name].change < 0]
        return {name: found[name] for name in sorted(fallen, key=lambda name: found[name].change)}

    def notes(self) -> Iterator[str]:
        a, b = self.a.run, self.b.run
        lost = [after for before, after in self.pairs if before.accuracy > after.accuracy]
        if cut := sum(after.is_cut for after in lost):
            yield (
                f"Of the {count(len(lost), 'answer')} lost, {cut} reached the limit on tokens. If "
                "the model is only wordier, raise --max-new-tokens in a new first run."
            )
        if self.rows[None]["accuracy"].before < 2 * self.max_drop:
            yield "The first model has little accuracy to lose. Use easier or shorter probes."
        hashes = {run.manifest.model.template_hash for run in (a, b)}
        if len(hashes - {""}) > 1:
            yield "The tokenizer or the chat template differs, so the filler may differ a little."
        if (total := len(_outcomes(self.a, None))) > len(self.pairs):
            yield f"The second run has only {len(self.pairs):,} of the first's {total:,} trials."
        settings, tasks = a.settings, unique(r.task for mode in self.a.modes for r in mode.rows)
        if PROBES not in tasks and (
            settings.forced or settings.ablation_lengths or settings.added_lengths
        ):
            yield (
                "The first run has no answers to its held-out probes, so those are not compared. "
                "`locos ablate RUN --k 0` adds them."
            )
        if not (settings.thinking or self.rows[None]["gold_logprob"].n):
            yield "A run lacks the gold's log-probabilities. A new one would show smaller damage."
        if others := [task for task in tasks if parse_task(task).is_downstream]:
            yield f"Only the probes are compared, and not {', '.join(others)}."

    def to_dict(self) -> dict[str, Any]:
        def plain(changes: dict[str, Change]) -> dict[str, Any]:
            return {name: change._asdict() for name, change in changes.items()}

        heads, (verdict, sentence) = self.a.run.manifest.model.shape.heads, self.conclusion
        return {
            "verdict": verdict,
            "sentence": sentence,
            **plain(self.rows[None]),
            "max_drop": self.max_drop,
            "lengths": [{"length": n, **plain(r)} for n, r in self.rows.items() if n is not None],
            "detector": self.detector,
            "top_heads": [str(heads[i]) for i in self.top_heads],
            "lost_most": [{"head": head, **c._asdict()} for head, c in self.lost_most.items()],
            "notes": list(self.notes()),
        }

    def tables(self) -> Iterator[Table]:
        (verdict, sentence), labels = self.conclusion, {"a": self.a.label, "b": self.b.label}
        span = f"from {self.a.label} to {self.b.label}"
        # With one length, its row would repeat that of the whole.
        rows = self.rows if len(self.rows) > 2 else {n: self.rows[n] for n in list(self.rows)[:1]}
        yield Table(
            f"Retrieval {span}: {verdict}",
            ["tokens", "trials", *_METRICS.values(), f"top {len(self.top_heads)} heads' score"],
            [
                [_length_name(length), f"{len(self.parts[length]):,}"]
                + [change.cell(metric) for metric, change in row.items()]
                for length, row in rows.items()
            ],
            " ".join([sentence, *self.notes()]),
            key="regression",
            data=[
                {**labels, "verdict": verdict, "length": length, "metric": name, **change._asdict()}
                for length, row in self.rows.items()
                for name, change in row.items()
            ],
        )
        if lost := list(self.lost_most.items())[:_LISTED_HEADS]:
            yield Table(
                f"The top {self.detector} heads that lost most {span}",
                ["head", "score"],
                [[head, change.cell("top_heads_score")] for head, change in lost],
                f"On the same {count(lost[0][1].n, 'trial')} for both models.",
            )


_METRICS = {"accuracy": "accuracy", "gold_logprob": "the gold's log-probability"}


def _length_name(length: int | None) -> str:
    return "all" if length is None else f"{length:,}" if length else "held out"


def _outcomes(report: RunReport, detector: str | None) -> dict[tuple[Any, ...], Outcome]:
    """The intact model's detection and held-out trials, under keys that any model's run shares."""
    run, settings = report.run, report.run.settings
    scores = _scores_by_trial(report, detector) if detector else {}
    outputs = (o for o in run.ablation_outputs() if (o.task, o.heads) == (PROBES, INTACT))
    sides = {
        "detection": (report.trials, settings.lengths),
        "held out": (outputs, settings.first_held_out_lengths),
    }
    found = {}
    for side, (trials, lengths) in sides.items():
        lengths = [length - run.manifest.extra_tokens for length in lengths]
        built_to = [] if is_file(settings.probes) else [*lengths, *settings.added_lengths]
        is_scored = side == "detection"
        replies = settings.thinking, settings.max_new_tokens, is_scored and settings.forced
        design = side, run.manifest.data_hash, settings.seed, *replies, *lengths
        for t in trials:
            key = *design, t.id, t.question, t.answer, t.needle if is_scored else t.evidence
            found[key] = Outcome(
                t.group,
                _nominal_length(t.prompt_tokens, built_to),
                math.nan if t.correct is None else float(t.correct),
                math.nan if t.gold_logprob is None or settings.thinking else t.gold_logprob,
                is_cut(t.ending),
                scores.get(t.id) if is_scored else None,
            )
    return found


def _nominal_length(tokens: int | None, built_to: Sequence[int]) -> int:
    if tokens is None:
        return 0
    if not built_to:
        return 1 << (tokens - 1).bit_length()
    return min(built_to, key=lambda length: abs(length - tokens))


def _scores_by_trial(report: RunReport, detector: str) -> dict[str, np.ndarray]:
    run, prefix = report.run, f"{detector}/"
    found = {k[len(prefix) :]: v for k, v in run.failed_scores().items() if k.startswith(prefix)}
    if detector in run.detection.detectors:
        rows = run.trial_scores(detector)
        # A detector that has no gate has a row for every trial.
        scored = [t for t in report.trials if t.passed or len(rows) == len(report.trials)]
        found |= {t.id: row for t, row in zip(scored, rows, strict=True) if np.isfinite(row).all()}
    return found
