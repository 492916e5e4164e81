"""The compression study: rank the KV heads, try budgets on held-out prompts, and recommend one.

A budget lets the top heads of a ranking keep a full cache, and makes the others stream.
"""

import math
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice, product
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from locos._ablate.head_sets import FIRST_SEED
from locos._cache.block import checked_layers
from locos._cache.budgets import compare, fisher_scores
from locos._cache.prompts import Prompts, Questions
from locos._detect.ranking import chance_of, count_cut
from locos._heads import Budget, Cached, Head, Shape, cache_bytes, kv_head_count
from locos._names import INTACT, PROBES
from locos._options import CompressSettings
from locos._run.journal import content_key
from locos._run.records import FISHER, Compression, CompressionRow, DivergenceRow
from locos._run.runner import Job, JobBatch, Runner, reply_key, request_for, typical_reply
from locos._stats import best_first, loss_bound, mean_interval, proportion_interval
from locos._text.encoding import Trial
from locos._text.replies import graded_ending

# Rankings that need no detection.
OWN_RANKINGS = (FISHER, "random")
_PROJECTED_TOKENS = 32768
# The multiples of the current number of trials that ``trials_needed`` tries.
_MULTIPLES = (1, 1.25, 1.5, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256)


class Outcome(NamedTuple):
    """One trial under one budget."""

    kl: float
    agreement: float
    tokens: int
    # Empty where the task has no right answer.
    output: str = ""
    ending: str = ""


# By a ranking's name and the number of its heads that keep a full cache.
Budgets = dict[tuple[str, int], Budget]
_Outcomes = Mapping[Budget, Sequence[Outcome]]


@dataclass(frozen=True)
class CompressionStudy:
    settings: CompressSettings
    prompts: Prompts
    # By name, the rankings to test: KV heads, best first, or None for one of OWN_RANKINGS.
    given: Mapping[str, Sequence[Head] | None]
    seed: int = 0

    def run(self, runner: Runner) -> tuple[Compression, list[CompressionRow], list[DivergenceRow]]:
        settings, tasks, shape = self.settings, self.prompts.tasks, runner.engine.structure.shape
        layers, scores = checked_layers(runner.engine), np.zeros(0)
        if FISHER in self.given:
            (by_trial,) = runner.run(fisher_job(self.prompts.calibration, settings))
            scores = np.mean(by_trial, axis=0)
        rankings = self.rankings(shape, scores)
        budgets = self.budgets(shape, rankings)
        # The tasks are run together, since some of them share their contexts.
        results = runner.run(budget_job([*tasks.values()], [*budgets.values()]))
        by_budget = dict(zip(budgets.values(), map(iter, results), strict=True))

        limit = tasks[PROBES].rules.encoder.limit or _PROJECTED_TOKENS
        projected = settings.project_length or min(limit, _PROJECTED_TOKENS)
        accuracy, divergence = list[CompressionRow](), list[DivergenceRow]()
        for name, task in tasks.items():
            outcomes = {
                budget: [Outcome(*record) for record in islice(records, len(task.trials))]
                for budget, records in by_budget.items()
            }
            divergence += self._divergence(name, budgets, outcomes)
            accuracy += self._accuracy(name, budgets, outcomes, layers, projected)
        chances = {name: chance_of([t.probe for t in tasks[name].trials]) or 0 for name in tasks}
        advice, best, likely = recommend(accuracy, chances, settings.hold)
        tokens = round(fmean(trial.context for trial in tasks[PROBES].trials))
        summary = Compression(
            sink=settings.sink,
            recent=settings.recent,
            context_tokens=tokens,
            hold=settings.hold,
            best_heads=best.heads if best else None,
            best_kv_fraction=best.kv_fraction if best else None,
            best_full_kv_heads=best.full_kv_heads if best else None,
            recommendation=f"{advice} The probes' contexts had {tokens:,} tokens.",
            prompts=str(settings.prompts) if settings.prompts else None,
            projected_tokens=projected,
            projected_batch=settings.project_batch,
            default_ranking=_default_ranking(best or likely, divergence),
            rankings={name: [*map(str, heads)] for name, heads in rankings.items()},
            fisher=dict(zip(map(str, shape.kv.heads), scores.tolist(), strict=False)),
        )
        return summary, accuracy, divergence

    def rankings(self, shape: Shape, fisher: np.ndarray) -> dict[str, Sequence[Head]]:
        """``given``, with OWN_RANKINGS filled in."""
        every = shape.kv.heads
        own = {
            FISHER: [every[index] for index in best_first(fisher)],
            "random": random.Random(FIRST_SEED).sample(every, len(every)),
        }
        return {name: own[name] if heads is None else heads for name, heads in self.given.items()}

    def budgets(self, shape: Shape, rankings: Mapping[str, Sequence[Head]]) -> Budgets:
        """The full cache first, and then each ranking at each size."""
        every, settings = frozenset(shape.kv.heads), self.settings
        counts = {0, *(kv_head_count(share, shape) for share in settings.budgets)} - {len(every)}
        full = Budget(frozenset(), settings.sink, settings.recent)
        found = {(INTACT, len(every)): full}
        for (name, heads), count in product(rankings.items(), sorted(counts)):
            # A list of heads that is too short for a budget is tested whole.
            kept = heads[:count]
            found[name, len(kept)] = replace(full, streaming=every - {*kept})
        return found

    def _accuracy(
        self,
        task: str,
        budgets: Budgets,
        outcomes: _Outcomes,
        layers: Mapping[int, Cached],
        projected: int,
    ) -> Iterator[CompressionRow]:
        trials, rules, grade = self.prompts.tasks[task]
        if grade is None:
            return
        groups, full = _groups(self.prompts.tasks[task]), next(iter(budgets.values()))
        right = {
            budget: np.array([grade(o.output, t.probe) for o, t in zip(own, trials, strict=True)])
            for budget, own in outcomes.items()
        }
        sizes = {b: fmean(cache_bytes(layers, b, t.context) for t in trials) for b in outcomes}
        for (name, count), budget in budgets.items():
            pair, hold = (right[full], right[budget], groups), self.settings.hold
            accuracy, low, high = map(float, proportion_interval(right[budget], groups, self.seed))
            endings = [
                graded_ending(o.ending, o.output, t.probe) if rules.stop != "never" else o.ending
                for o, t in zip(outcomes[budget], trials, strict=True)
            ]
            # A relative loss needs a compressed cache, and a full one with some right answers.
            is_judged = budget.streaming and right[full].any()
            yield CompressionRow(
                task=task,
                heads=name,
                full_kv_heads=count,
                kv_bytes=round(sizes[budget]),
                kv_fraction=sizes[budget] / sizes[full],
                accuracy=accuracy,
                ci_low=low,
                ci_high=high,
                n=len(trials),
                cut=count_cut(endings),
                loss=1 - accuracy / right[full].mean() if is_judged else None,
                loss_bound=loss_bound(*pair, self.seed) if is_judged else None,
                trials_needed=trials_needed(*pair, hold, self.seed) if is_judged else None,
                projected_bytes=cache_bytes(layers, budget, projected)
                * self.settings.project_batch,
            )

    def _divergence(
        self, task: str, budgets: Budgets, outcomes: _Outcomes
    ) -> Iterator[DivergenceRow]:
        groups, first = _groups(self.prompts.tasks[task]), next(iter(self.given))
        kl = {budget: np.array([each.kl for each in own]) for budget, own in outcomes.items()}
        for (name, count), budget in budgets.items():
            if name == INTACT:
                continue
            mean, low, high = map(float, mean_interval(kl[budget], groups, self.seed))
            # The gap is a paired difference from the first ranking at the same size.
            baseline = kl[budgets[first, count]] if (first, count) in budgets else np.nan
            gap, gap_low, gap_high = map(
                float, mean_interval(kl[budget] - baseline, groups, self.seed)
            )
            yield DivergenceRow(
                task=task,
                heads=name,
                full_kv_heads=count,
                kl=mean,
                ci_low=low,
                ci_high=high,
                agreement=fmean(each.agreement for each in outcomes[budget]),
                gap=gap,
                gap_low=gap_low,
                gap_high=gap_high,
                n=len(groups),
                reply_tokens=fmean(each.tokens for each in outcomes[budget]),
            )


def fisher_job(questions: Questions, settings: CompressSettings) -> Job:
    """For each trial, the Fisher score of every KV head."""
    window = settings.sink, settings.recent

    def compute(batch: JobBatch) -> Iterator[dict[str, Any]]:
        rules = batch.runner.with_eos(questions.rules)
        requests = [replace(request_for(trial, rules), gold=()) for trial in batch.trials]
        scores = fisher_scores(batch.runner.engine, requests, *window)
        yield dict(zip(batch.keys, scores, strict=True))

    keys = [content_key("fisher", _trial_key(questions, t), *window) for t in questions.trials]
    reply_tokens = typical_reply(questions.trials, questions.rules)
    return Job("Calibrating", questions.trials, keys, compute, reply_tokens)


def budget_job(tasks: Sequence[Questions], budgets: Sequence[Budget]) -> Job:
    """Under each budget, the fields of an ``Outcome`` for each trial, task after task."""
    trials = [trial for task in tasks for trial in task.trials]
    task_of = [task for task in tasks for _ in task.trials]

    def compute(batch: JobBatch) -> Iterator[dict[str, Any]]:
        rules = [batch.runner.with_eos(task_of[i].rules) for i in batch.indices]
        requests = [replace(each, gold=()) for each in map(request_for, batch.trials, rules)]
        graded = [bool(task_of[i].grade) for i in batch.indices]
        found = compare(batch.runner.engine, requests, [*batch.conditions.values()], graded)
        records = {}
        for condition, results in zip(batch.conditions, found, strict=True):
            for at, (answer, *divergence) in enumerate(results):
                trial = batch.trials[at]
                reply = (rules[at].text(trial, answer.tokens), answer.ending) if answer else ()
                records[batch.keys[at] + condition] = [*divergence, *reply]
        yield records

    keys = [*map(_trial_key, task_of, trials)]
    reply_tokens = max(typical_reply(task.trials, task.rules) for task in tasks)
    conditions = [(_budget_key(budget), budget) for budget in budgets]
    return Job("Compressing", trials, keys, compute, reply_tokens, conditions)


def _trial_key(task: Questions, trial: Trial) -> str:
    return content_key(reply_key(trial, task.rules), trial.context, task.grade is not None)


def _budget_key(budget: Budget) -> str:
    window = (budget.sink, budget.recent) if budget.streaming else ()
    return content_key("budget", sorted(budget.streaming), window)


def _groups(questions: Questions) -> list[str]:
    return [trial.probe.group for trial in questions.trials]


def _default_ranking(advised: CompressionRow | None, rows: Sequence[DivergenceRow]) -> str:
    """The advised ranking, or else the least divergent of those tried at every budget."""
    if advised and advised.full_kv_heads:
        return advised.heads
    kls: dict[str, list[float]] = {}
    for row in rows:
        kls.setdefault(row.heads, []).append(row.kl)
    return min(kls, key=lambda name: (-len(kls[name]), sum(kls[name])))


# --- The recommendation ---


def trials_needed(
    full: np.ndarray, compressed: np.ndarray, groups: Sequence[str], hold: float, seed: int
) -> int | None:
    """About how many trials would show that the share ``hold`` of the accuracy is kept, if any."""
    if compressed.mean() <= hold * full.mean():
        return None
    enough = (m for m in _MULTIPLES if loss_bound(full, compressed, groups, seed, m) <= 1 - hold)
    return next((math.ceil(times * len(groups)) for times in enough), None)


class Advice(NamedTuple):
    text: str
    # The smallest budget that is shown to keep the accuracy.
    best: CompressionRow | None = None
    # The smallest that seems to keep it, though more trials may be needed to show that.
    likely: CompressionRow | None = None


def recommend(rows: Sequence[CompressionRow], chances: Mapping[str, float], hold: float) -> Advice:
    """The smallest KV budget that is shown to keep the share ``hold`` of the accuracy."""
    intact = {row.task: row for row in rows if row.heads == INTACT}
    judged = [task for task, row in intact.items() if row.ci_low > chances[task]]
    if all(math.isnan(row.ci_low) for row in intact.values()):
        return Advice("The trials are all of one group, so no budget can be recommended.")
    if not judged:
        return Advice(
            "With its full cache the model is not clearly above chance, so no budget can be "
            "recommended. Try shorter contexts or more trials."
        )
    tried = [row for row in rows if row.task in judged and row.heads != INTACT]
    best = _smallest(tried, lambda row: row.loss_bound is not None and row.loss_bound <= 1 - hold)
    likely = _smallest(tried, lambda row: row.trials_needed is not None)

    aim = f"{hold:.0%} of the full cache's accuracy on {' and '.join(judged)}"
    advice = f"Keep the full cache: no budget that was tried is shown to hold {aim}."
    if best is not None:
        advice = (
            f"Keep a full cache in {_in_words(best)}: {best.kv_fraction:.0%} of the bytes hold "
            f"{aim}, with 95% confidence."
        )
        if best.heads == "random" and best.full_kv_heads:
            advice += " No ranking beats a random choice."
    if likely is not None and (best is None or likely.kv_bytes < best.kv_bytes):
        steps = [r for r in tried if r.heads == likely.heads]
        needed = max(r.trials_needed or 0 for r in steps if r.full_kv_heads >= likely.full_kv_heads)
        advice += (
            f" A full cache in {_in_words(likely)} ({likely.kv_fraction:.0%} of the bytes) held "
            f"it here, but the trials are too few to be sure: that takes about {needed:,} a task, "
            "spread as widely over facts or texts. Repeat the command with more --trials."
        )
    if left_out := [task for task in intact if task not in judged]:
        advice += (
            f" On {' and '.join(left_out)} the model is not clearly above chance, so that was "
            "left out."
        )
    return Advice(advice, best, likely)


def _in_words(row: CompressionRow) -> str:
    count = row.full_kv_heads
    return f"the top {count} KV heads by {row.heads}" if count else "no KV head"


def _smallest(
    rows: Sequence[CompressionRow], holds: Callable[[CompressionRow], bool]
) -> CompressionRow | None:
    """The smallest budget that holds on every task. To rule out luck, all larger ones must too."""
    held = [
        row
        for row in rows
        if row.task == rows[0].task
        if all(
            holds(r) for r in rows if r.heads == row.heads and r.full_kv_heads >= row.full_kv_heads
        )
    ]

    def accuracy(like: CompressionRow) -> float:
        budget = like.heads, like.full_kv_heads
        return sum(row.accuracy for row in rows if (row.heads, row.full_kv_heads) == budget)

    return min(held, key=lambda row: (row.kv_bytes, -accuracy(row)), default=None)
