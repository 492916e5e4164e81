"""Rank the KV heads, try each budget on held-out prompts, and recommend one."""

import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

import numpy as np

from locos._experiments.compression import work
from locos._experiments.compression.prompts import Prompts, Questions
from locos._experiments.compression.recommendation import recommend, trials_needed
from locos._experiments.detected import chance_of, count_cut
from locos._experiments.head_sets import FIRST_SEED
from locos._experiments.runner import Runner
from locos._heads import Head, Shape
from locos._kv import Budget, Cached, cache_bytes, count_of
from locos._model.compressed_cache import checked_layers
from locos._run.records import FISHER, INTACT, PROBES, Compression, CompressionRow, DivergenceRow
from locos._settings import CompressSettings
from locos._stats import best_first, loss_bound, mean_interval, proportion_interval
from locos._trials.replies import graded_ending

# Rankings that need no detection.
OWN_RANKINGS = (FISHER, "random")
_PROJECTED_TOKENS = 32768

# By a ranking's name and the number of its heads that keep a full cache.
Budgets = dict[tuple[str, int], Budget]
_Outcomes = Mapping[Budget, Sequence[work.Outcome]]


class Findings(NamedTuple):
    summary: Compression
    accuracy: list[CompressionRow]
    divergence: list[DivergenceRow]


@dataclass(frozen=True)
class CompressionStudy:
    settings: CompressSettings
    prompts: Prompts
    # KV heads, best first. None stands for one of OWN_RANKINGS.
    given: Mapping[str, Sequence[Head] | None]
    seed: int = 0

    def run(self, runner: Runner) -> Findings:
        settings, tasks, shape = self.settings, self.prompts.tasks, runner.engine.anatomy.shape
        layers, scores = checked_layers(runner.engine), np.zeros(0)
        if FISHER in self.given:
            scores = work.calibrate(
                runner, self.prompts.calibration, settings.sink, settings.recent
            )
        rankings = self.rankings(shape, scores)
        budgets = self.budgets(shape, rankings)
        measured = work.measure(runner, [*tasks.values()], [*budgets.values()])

        limit = tasks[PROBES].rules.encoder.limit or _PROJECTED_TOKENS
        projected = settings.project_length or min(limit, _PROJECTED_TOKENS)
        accuracy, divergence = list[CompressionRow](), list[DivergenceRow]()
        for name, outcomes in zip(tasks, measured, strict=True):
            divergence += self._divergence(name, budgets, outcomes)
            accuracy += self._accuracy(name, budgets, outcomes, layers, projected)
        chances = {name: chance_of([t.probe for t in tasks[name].trials]) or 0 for name in tasks}
        advice, best, likely = recommend(accuracy, chances, settings.hold)
        named = best or likely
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
            default_ranking=named.heads if named and named.full_kv_heads else _closest(divergence),
            rankings={name: [*map(str, heads)] for name, heads in rankings.items()},
            fisher=dict(zip(map(str, shape.kv.heads), scores.tolist(), strict=False)),
        )
        return Findings(summary, accuracy, divergence)

    def rankings(self, shape: Shape, fisher: np.ndarray) -> dict[str, Sequence[Head]]:
        every = shape.kv.heads
        own = {
            FISHER: [every[index] for index in best_first(fisher)],
            "random": random.Random(FIRST_SEED).sample(every, len(every)),
        }
        return {name: own[name] if heads is None else heads for name, heads in self.given.items()}

    def budgets(self, shape: Shape, rankings: Mapping[str, Sequence[Head]]) -> Budgets:
        every, settings = shape.kv.heads, self.settings
        counts = sorted({0, *(count_of(share, shape) for share in settings.budgets)} - {len(every)})
        return {
            (name, count): Budget(
                frozenset(every) - {*heads[:count]}, settings.sink, settings.recent
            )
            for name, heads in {INTACT: every, **rankings}.items()
            for count in ([len(every)] if name == INTACT else counts)
            if count <= len(heads)
        }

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
        groups, whole = _groups(self.prompts.tasks[task]), next(iter(budgets.values()))
        right = {
            budget: np.array([grade(o.output, t.probe) for o, t in zip(own, trials, strict=True)])
            for budget, own in outcomes.items()
        }
        sizes = {b: fmean(cache_bytes(layers, b, t.context) for t in trials) for b in outcomes}
        for (name, count), budget in budgets.items():
            pair, hold = (right[whole], right[budget], groups), self.settings.hold
            accuracy, low, high = map(float, proportion_interval(right[budget], groups, self.seed))
            endings = [
                graded_ending(o.ending, o.output, t.probe) if rules.stop != "never" else o.ending
                for o, t in zip(outcomes[budget], trials, strict=True)
            ]
            is_judged = budget.streaming and right[whole].any()
            yield CompressionRow(
                task=task,
                heads=name,
                full_kv_heads=count,
                kv_bytes=round(sizes[budget]),
                kv_fraction=sizes[budget] / sizes[whole],
                accuracy=accuracy,
                ci_low=low,
                ci_high=high,
                n=len(trials),
                cut=count_cut(endings),
                loss=1 - accuracy / right[whole].mean() if is_judged else None,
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
            beside = kl[budgets[first, count]] if (first, count) in budgets else np.nan
            gap, gap_low, gap_high = map(
                float, mean_interval(kl[budget] - beside, groups, self.seed)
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


def _groups(questions: Questions) -> list[str]:
    return [trial.probe.group for trial in questions.trials]


def _closest(rows: Sequence[DivergenceRow]) -> str:
    """The ranking with the least divergence, of those that were tried at every budget."""
    kls: dict[str, list[float]] = {}
    for row in rows:
        kls.setdefault(row.heads, []).append(row.kl)
    return min(kls, key=lambda name: (-len(kls[name]), sum(kls[name])))
