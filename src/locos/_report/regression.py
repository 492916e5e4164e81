"""Whether a change to a model damaged retrieval, from two runs of the same trials."""

import math
import shlex
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from locos._detectors import is_fitted, main_of
from locos._names import INTACT, PROBES, parse_task
from locos._options import MAX_DROP
from locos._presets import is_file
from locos._report.formatting import Table, count, difference, number, points
from locos._report.remedies import file_rows
from locos._report.results import RunReport, unique
from locos._run.records import is_cut
from locos._stats import ALPHA, best_first, paired_mean

DAMAGED, UNHARMED, UNCLEAR = "damaged", "unharmed", "cannot be told"
# In nats. Even rounding to bfloat16 can lower the gold's log-probability clearly, but by far less.
_LOGPROB_MARGIN = 0.1
_LISTED_HEADS = 5
# As a share of the best head's score. A smaller change is rounding.
_NOISE = 1e-3
_METRICS = {"accuracy": "accuracy", "gold_logprob": "the gold's log-probability"}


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
Outcomes = dict[tuple[Any, ...], Outcome]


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

    def cell(self, metric: str, limit: float = 0) -> str:
        if not self.n:
            return ""
        metric, digits = metric.removeprefix("top_heads_"), 2
        if metric == "score":  # Detectors differ in scale.
            digits = max(0, 2 - math.floor(math.log10(abs(self.before) or 1)))
        change = difference(self[:3], metric, limit, digits)
        return f"{number(self.before, metric)} to {number(self.after, metric)}: {change}"


def change_in(metric: str, pairs: Pairs, shift: float = 0) -> Change:
    values = [(getattr(a, metric), getattr(b, metric) + shift) for a, b in pairs]
    limits = (-1, 1) if metric == "accuracy" else None
    return Change.of(values, [a.group for a, _ in pairs], limits=limits)


def by_length(pairs: Pairs) -> dict[int, Pairs]:
    lengths = sorted({a.length for a, _ in pairs})
    return {length: [pair for pair in pairs if pair[0].length == length] for length in lengths}


def judge(pairs: Pairs, max_drop: float) -> tuple[str, int | None]:
    """The verdict, and the length that it rests on if that is a single one."""
    lengths = by_length(pairs)
    for length, part in [(None, pairs), *lengths.items()]:
        if _is_worse(part, max_drop, _alpha(length, len(lengths))):
            return DAMAGED, length
    # Many short trials must not outvote a fall in the few long ones.
    for length, part in [(None, pairs), *lengths.items()]:
        if (found := change_in("accuracy", part)).n:
            is_safe = (found.ci_low if length is None else found.change) > -max_drop
        else:
            found = change_in("gold_logprob", part, shift=_LOGPROB_MARGIN)
            # It has no limits, so only the test keeps a few facts from ruling out a fall.
            is_safe = found.ci_low > 0 and found.p < ALPHA if length is None else found.change > 0
        if not is_safe:
            return UNCLEAR, length
    return UNHARMED, None


def _alpha(length: int | None, lengths: int) -> float:
    """All tests share one 5% chance of a false alarm: half for the whole, half for the lengths."""
    return ALPHA / min(lengths, 2) if length is None else ALPHA / 2 / lengths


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

    @property
    def is_alike(self) -> bool:
        return self.a.run.manifest.model.query_heads == self.b.run.manifest.model.query_heads

    @cached_property
    def detector(self) -> str | None:
        used = self.b.run.settings.detectors
        shared = [d for d in self.a.run.detection.detectors if d in used and not is_fitted(d)]
        return main_of([d for d in shared if self.chosen_detector in (None, d)])

    @cached_property
    def pairs(self) -> Pairs:
        """Empty if the runs share no trial."""
        sides = (_outcomes(each, self.detector) for each in (self.a, self.b))
        return _paired(*sides) if self.is_alike else []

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
        row, n, run = self.rows[length], len(self.parts[length]), self.a.run
        changes = ", and ".join(
            f"{name} went from {cell}" + f" (on {row[metric].n:,} of them)" * (row[metric].n < n)
            for (metric, name), cell in zip(_METRICS.items(), self.cells(length), strict=False)
            if cell
        )
        fall = f"A fall in accuracy of {points(f'{100 * self.max_drop:g}')}"
        if not (accuracy := row["accuracy"]).n:
            fall = f"A fall in the gold's log-probability of {_LOGPROB_MARGIN} nats"
        more = "rows" if 0 < file_rows(run, "detection") <= run.detection.trials else "--trials"
        reason = {
            DAMAGED: f"Retrieval is clearly worse{where}.",
            UNHARMED: f"{fall} is ruled out.",
            UNCLEAR: f"{fall} is neither shown nor ruled out{where}: more {more} would tell.",
        }[verdict]
        text = f"{reason} On {count(n, 'trial')}, {changes or 'no answer was graded in both runs'}."
        if verdict == UNCLEAR and accuracy.ci_high < 0:
            text += (
                " The interval excludes 0, but where few answers change it does so too often by "
                f"chance. `damaged` needs p < {_alpha(length, len(self.parts) - 1):.2g} in a "
                f"sign-flip test, and p is {accuracy.p:.2g}."
            )
        return verdict, text

    def cells(self, length: int | None) -> list[str]:
        limits = {"accuracy": self.max_drop, "gold_logprob": _LOGPROB_MARGIN}
        return [each.cell(name, limits.get(name, 0)) for name, each in self.rows[length].items()]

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
        noise = _NOISE * max((change.before for change in found.values()), default=0)
        fallen = [name for name in found if found[name].change < -abs(noise)]
        return {name: found[name] for name in sorted(fallen, key=lambda name: found[name].change)}

    def notes(self, folder: str | None = None) -> Iterator[str]:
        """``folder`` stands for the first run in commands."""
        a, b = self.a.run, self.b.run
        folder = shlex.quote(folder or str(a.folder or "RUN"))
        lost = [(before, after) for before, after in self.pairs if before.accuracy > after.accuracy]
        is_gated = any(x.scores is not None and y.scores is None for x, y in lost)
        if is_gated and not b.failed_scores():
            model = b.manifest.model
            how = ["--dtype", model.dtype] * (model.dtype != a.manifest.model.dtype)
            how += ["--revision", model.revision] if model.revision else []
            yield (
                "The heads' scores are only of the trials that both runs passed, which understates "
                f"a loss and can show a rise. `locos compare {folder} "
                f"{shlex.join([model.name, *how])}` scores the lost trials too."
            )
        if cut := sum(after.is_cut for _, after in lost):
            yield (
                f"Of the {count(len(lost), 'answer')} lost, {cut} reached the limit on tokens. If "
                "the model is only wordier, raise --max-new-tokens in a new first run."
            )
        if weak := [n for n in self.rows if self.rows[n]["accuracy"].before < 2 * self.max_drop]:
            where = "" if None in weak else f" at {' and '.join(map(_length_name, weak))} tokens"
            yield f"The first model has little accuracy to lose{where}. Use easier probes."
        hashes = {run.manifest.model.template_hash for run in (a, b)}
        if len(hashes - {""}) > 1:
            yield "The tokenizer or the chat template differs, so the filler may differ a little."
        if (total := len(_paired(*[_outcomes(self.a, None)] * 2))) > len(self.pairs):
            yield f"The second run has only {len(self.pairs):,} of the first's {total:,} trials."
        settings, tasks = a.settings, unique(row.task for row in a.ablation())
        if PROBES not in tasks and (
            settings.forced or settings.ablation_lengths or settings.added_lengths
        ):
            where = ", as it is --forced" if settings.forced else " at its --ablation-lengths"
            yield f"The first run has no answers{where}. `locos ablate {folder} --k 0` adds them."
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

    def tables(self, folder: str | None = None) -> Iterator[Table]:
        (verdict, sentence), labels = self.conclusion, {"a": self.a.label, "b": self.b.label}
        span = f"from {self.a.label} to {self.b.label}"
        # With one length, its row would repeat that of the whole.
        lengths, k = list(self.rows)[: None if len(self.rows) > 2 else 1], len(self.top_heads)
        score = "top head's score" if k == 1 else f"top {k} heads' score"
        yield Table(
            f"Retrieval {span}: {verdict}",
            ["tokens", "trials", *_METRICS.values(), score],
            [[_length_name(n), f"{len(self.parts[n]):,}", *self.cells(n)] for n in lengths],
            " ".join([sentence, *self.notes(folder)]),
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


def regressions(reports: Sequence[RunReport]) -> Iterator[Regression]:
    """Each run after the first, against the first one of its shape, or else the very first."""
    for at, b in enumerate(reports[1:], 1):
        yield max((Regression(a, b) for a in reports[:at]), key=lambda step: step.is_alike)


def overview(steps: Sequence[Regression]) -> Table:
    """A line for each run's verdict."""
    title = f"Retrieval against {' and '.join(unique(s.a.label for s in steps if s.pairs))}"
    verdicts = [step.conclusion[0] if step.pairs else "not compared" for step in steps]
    rows = [[s.b.label, v, *s.cells(None)[:2]] for s, v in zip(steps, verdicts, strict=True)]
    return Table(title, ["run", "verdict", *_METRICS.values()], rows, names=2)


def _length_name(length: int | None) -> str:
    return "all" if length is None else f"{length:,}" if length else "held out"


def _paired(before: Outcomes, after: Outcomes) -> Pairs:
    """Each trial once. If nothing is held out, ablation answers the detection's trials again."""
    found: dict[tuple[Any, ...], tuple[Outcome, Outcome]] = {}
    for key in filter(after.__contains__, before):
        # An older run does not record the lengths of its held-out trials.
        a, b = before[key]._replace(length=before[key].length or after[key].length), after[key]
        x, y = found.setdefault(trial := (*key[:3], a.length), (a, b))
        if math.isnan(x.accuracy):  # A forced detection has only the scores to add.
            found[trial] = a._replace(scores=x.scores), b._replace(scores=y.scores)
    return list(found.values())


def _outcomes(report: RunReport, detector: str | None) -> Outcomes:
    """The intact model's detection and held-out trials, under keys that any model's run shares."""
    run, settings = report.run, report.run.settings
    scores = _scores_by_trial(report, detector) if detector else {}
    outputs = (o for o in run.ablation_outputs() if (o.task, o.heads) == (PROBES, INTACT))
    sides: dict[bool, tuple[Iterable[Any], Sequence[int]]] = {
        True: (report.trials, settings.lengths),
        False: (outputs, settings.first_held_out_lengths),
    }
    found = {}
    for is_scored, (trials, lengths) in sides.items():
        lengths = [length - run.manifest.extra_tokens for length in lengths]
        built_to = [] if is_file(settings.probes) else [*lengths, *settings.added_lengths]
        replies = settings.thinking, settings.max_new_tokens, is_scored and settings.forced
        design = is_scored, run.manifest.data_hash, settings.seed, *replies, *lengths
        for t in trials:
            key = t.id, t.question, t.answer, t.needle if is_scored else t.evidence, *design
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
