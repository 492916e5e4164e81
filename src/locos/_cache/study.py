"""The compression study: rank the KV heads, search among budgets, and describe the plan.

In a budget the top heads of a ranking keep their context, in some bits, and the others stream.
The *plan* is the budget that is recommended.
"""

import math
import random
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import product
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from locos._ablate.head_sets import FIRST_SEED
from locos._cache.budgets import fisher_scores
from locos._cache.prompts import Prompts, Questions, trial_key
from locos._cache.search import Search
from locos._detect.ranking import count_cut
from locos._errors import InputError
from locos._heads import EXACT, Budget, Cached, Head, Shape, cache_bytes, kv_head_count, shrink_of
from locos._names import INTACT, PROBES
from locos._options import CompressSettings
from locos._run.journal import content_key
from locos._run.records import FISHER, Compression, CompressionRow, DivergenceRow
from locos._run.runner import Job, JobBatch, request_for, typical_reply
from locos._stats import best_first, loss_bound, proportion_interval
from locos._text.replies import graded_ending

# Rankings that need no detection.
OWN_RANKINGS = (FISHER, "random")
_PROJECTED_TOKENS = 32768
# The shares of KV heads that every ranking is tried at, and more for the likeliest plans.
_SHARES = (0.25, 0.5, 0.75)
_FINER_SHARES = (0.15, 0.2, 0.3, 0.35, 0.4, 0.45, 0.55, 0.65, 0.9)
# The multiples of the current number of trials that ``trials_needed`` tries.
_MULTIPLES = (1, 1.25, 1.5, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256)


class Label(NamedTuple):
    """How the tables name a budget. Several rankings may give the same one."""

    heads: str
    full_kv_heads: int
    bits: int


@dataclass(frozen=True)
class CompressionStudy:
    settings: CompressSettings
    prompts: Prompts
    # By name, the rankings to test: KV heads, best first, or None for one of OWN_RANKINGS.
    given: Mapping[str, Sequence[Head] | None]
    shape: Shape
    layers: Mapping[int, Cached]
    seed: int = 0
    # For each KV head, once it is known.
    fisher: Sequence[float] = ()

    @cached_property
    def projected(self) -> int:
        limit = self.prompts.tasks[PROBES].rules.encoder.limit or _PROJECTED_TOKENS
        return self.settings.project_length or min(limit, _PROJECTED_TOKENS)

    @cached_property
    def rankings(self) -> dict[str, Sequence[Head]]:
        """``given``, with OWN_RANKINGS filled in."""
        every = self.shape.kv.heads
        own = {
            FISHER: [every[index] for index in best_first(np.array(self.fisher))],
            "random": random.Random(FIRST_SEED).sample(every, len(every)),
        }
        return {name: own[name] if heads is None else heads for name, heads in self.given.items()}

    @cached_property
    def budgets(self) -> dict[Label, Budget]:
        """The full cache first, and then each ranking at each number of bits and each size."""
        settings, every, fewest = self.settings, len(self.shape.kv.heads), min(self.settings.bits)
        found = {Label(INTACT, every, EXACT): self._budget(self.shape.kv.heads, EXACT)}
        for (name, heads), bits in product(self.rankings.items(), sorted(settings.bits)):
            is_likely = bits == fewest and name != "random" and not settings.shrink
            shares = settings.budgets or (*_SHARES, *_FINER_SHARES * is_likely)
            counts = {kv_head_count(share, self.shape) for share in (0, *shares, 1)}
            for count in sorted({*counts, self._most_heads(heads, bits)}):
                # A list of heads that is too short for a budget is tested whole.
                kept = self.shape.kv.heads if count == every else heads[:count]
                if not (budget := self._budget(kept, bits)).is_full:
                    found[Label(name, len(kept), budget.bits)] = budget
        return found

    @cached_property
    def search(self) -> Search:
        sizes = {b: shrink_of(self.layers, b, self.projected) for b in self.budgets.values()}
        pairs = product(self.rankings.values(), self.settings.bits)
        sized = [self._budget(heads[: self._most_heads(heads, b)], b) for heads, b in pairs]
        return Search(self.settings, self.prompts.tasks, sizes, [*dict.fromkeys(sized)], self.seed)

    def require_reachable(self) -> None:
        most = shrink_of(self.layers, self._budget([], EXACT), self.projected)
        if (self.settings.shrink or 0) > most:
            raise InputError(
                f"At {self.projected:,} tokens the cache can be at most {most:.1f} times smaller, "
                "if every head streams. Lower --shrink, --sink or --recent, or raise "
                "--project-length."
            )

    def results(
        self, plan: Budget
    ) -> tuple[Compression, list[CompressionRow], list[DivergenceRow]]:
        """Call it once the search has run."""
        settings, tasks, search = self.settings, self.prompts.tasks, self.search
        accuracy = [row for task in search.graded for row in self._accuracy(task)]
        label = next(label for label, budget in self.budgets.items() if budget == plan)
        divergence = [row for task in tasks for row in self._divergence(task)]
        is_ranked = 0 < label.full_kv_heads < len(self.shape.kv.heads)
        name = label.heads if is_ranked else self._least_divergent(divergence)
        tokens = round(fmean(trial.context for trial in tasks[search.deciding[0]].trials))
        fractions = (r.kv_fraction for r in accuracy if (r.heads, r.full_kv_heads, r.bits) == label)
        summary = Compression(
            sink=settings.sink,
            recent=settings.recent,
            context_tokens=round(fmean(trial.context for trial in tasks[PROBES].trials)),
            hold=settings.hold,
            best_heads=name,
            best_kv_fraction=next(fractions),
            best_full_kv_heads=label.full_kv_heads,
            best_bits=plan.bits,
            prefill_chunk=settings.prefill_chunk,
            kl_limits=dict.fromkeys(() if settings.shrink else search.deciding, settings.max_kl),
            recommendation=" ".join([*self._sentences(label, tokens), *self._on_hold(plan)]),
            prompts=str(settings.prompts) if settings.prompts else None,
            projected_tokens=self.projected,
            projected_batch=settings.project_batch,
            default_ranking=name,
            rankings={name: [*map(str, heads)] for name, heads in self.rankings.items()},
            fisher=dict(zip(map(str, self.shape.kv.heads), self.fisher, strict=False)),
        )
        return summary, accuracy, divergence

    def _least_divergent(self, rows: Sequence[DivergenceRow]) -> str:
        """The ranking for ``keep``, where the plan itself needs none."""
        rows = [r for r in rows if r.task in self.search.deciding and not math.isnan(r.gap)]
        gaps = {name: sum(row.gap for row in rows if row.heads == name) for name in self.given}
        return min(gaps, key=lambda name: (-len(self.rankings[name]), gaps[name]))

    def _budget(self, kept: Sequence[Head], bits: int) -> Budget:
        settings, streaming = self.settings, frozenset(self.shape.kv.heads) - {*kept}
        budget = Budget(streaming, settings.sink, settings.recent, bits)
        if all(self.layers[head.layer].bits(budget) == EXACT for head in kept):
            budget = replace(budget, bits=EXACT)
        return budget if budget.is_full else replace(budget, chunk=settings.prefill_chunk)

    def _most_heads(self, heads: Sequence[Head], bits: int) -> int:
        """How many of them can keep their context within --shrink; 0 without that option."""

        def is_too_large(count: int) -> bool:
            size = shrink_of(self.layers, self._budget(heads[:count], bits), self.projected)
            return size < (self.settings.shrink or math.inf)

        return bisect_left(range(1, len(heads) + 1), True, key=is_too_large)

    def _accuracy(self, task: str) -> Iterator[CompressionRow]:
        (trials, rules, _), search, hold = self.prompts.tasks[task], self.search, self.settings.hold
        for label, budget in self.budgets.items():
            full, right, groups = pair = search.paired(budget, task)
            accuracy, low, high = map(float, proportion_interval(right, groups, self.seed))
            endings = [
                graded_ending(o.ending, o.output, trials[i].probe)
                if rules.stop != "never"
                else o.ending
                for i, o in search.outcomes[budget][task].items()
            ]
            size, full_size = (
                fmean(cache_bytes(self.layers, each, trial.context) for trial in trials)
                for each in (budget, search.full)
            )
            # A relative loss needs a compressed cache, and a full one with some right answers.
            is_judged = not budget.is_full and full.any()
            yield CompressionRow(
                task=task,
                **label._asdict(),
                kv_bytes=round(size),
                kv_fraction=size / full_size,
                accuracy=accuracy,
                ci_low=low,
                ci_high=high,
                n=len(right),
                cut=count_cut(endings),
                loss=1 - accuracy / full.mean() if is_judged else None,
                loss_bound=loss_bound(*pair, self.seed) if is_judged else None,
                trials_needed=trials_needed(*pair, hold, self.seed) if is_judged and hold else None,
                projected_bytes=cache_bytes(self.layers, budget, self.projected)
                * self.settings.project_batch,
                shrink=search.sizes[budget],
            )

    def _divergence(self, task: str) -> Iterator[DivergenceRow]:
        search, first = self.search, next(iter(self.given))
        for label, budget in [*self.budgets.items()][1:]:
            kl, outcomes = search.kl(budget, task), search.outcomes[budget][task].values()
            # The gap is a paired difference from the first ranking at the same size.
            baseline = self.budgets.get(label._replace(heads=first))
            gap = search.kl(budget, task, baseline) if baseline else None
            yield DivergenceRow(
                task=task,
                **label._asdict(),
                kl=kl.value,
                ci_low=kl.ci_low,
                ci_high=kl.ci_high,
                agreement=fmean(each.agreement for each in outcomes),
                gap=gap.value if gap else math.nan,
                gap_low=gap.ci_low if gap else math.nan,
                gap_high=gap.ci_high if gap else math.nan,
                n=kl.n,
                reply_tokens=fmean(each.tokens for each in outcomes),
            )

    def _sentences(self, label: Label, tokens: int) -> Iterator[str]:
        """The plan, its size and its cost; then what the user should know about them."""
        plan, search, settings = self.budgets[label], self.search, self.settings
        if plan.is_full:
            yield "Plan: keep the full cache, which saves nothing and has a KL of 0."
            if search.within_limits()[0].is_full and not settings.shrink:
                yield f"No smaller one that was tried meets the KL limit of {settings.max_kl:g}."
            return
        worst = max(search.deciding, key=partial(search.kl_bound, plan))
        kl = search.kl(plan, worst)
        bound = "no interval" if math.isnan(kl.ci_high) else f"at most {kl.ci_high:.2g}"
        yield (
            f"Plan: {self._in_words(label)}, for a cache {search.sizes[plan]:.1f} times smaller "
            f"at {self.projected:,} tokens if the model runs in 16 bits, and a KL of "
            f"{kl.value:.2g} nats a token ({bound}; on {worst}"
            f"{', the worst task' * (len(search.deciding) > 1)}, n = {kl.n})."
        )
        chunks = f", read in chunks of {plan.chunk:,}" if plan.chunk else ""
        size = shrink_of(self.layers, plan, tokens)
        yield f"It was tested at {tokens:,} tokens{chunks}, where it is {size:.1f} times smaller."
        changes = []
        for task in search.graded:
            full, own, _ = search.paired(plan, task)
            lower = ", clearly lower" * search.loses_accuracy(plan, task)
            changes.append(
                f"{full.mean():.0%} to {own.mean():.0%} on {task} (n = {len(own)}{lower})"
            )
        yield f"Accuracy goes from {', and from '.join(changes)}."
        if label.heads == "random" and 0 < len(plan.streaming) < len(self.shape.kv.heads):
            yield "No ranking beats a random choice."

    def _on_hold(self, plan: Budget) -> Iterator[str]:
        search, hold = self.search, self.settings.hold
        if not hold:
            return
        if left_out := [task for task in search.graded if task not in search.above_chance]:
            yield (
                f"On {' and '.join(left_out)} the model is not clearly above chance, so no share "
                "of its accuracy can be shown to hold there. Try shorter contexts or more trials."
            )
        if not search.above_chance:
            return
        aim = f"{hold:.0%} of the accuracy on {' and '.join(search.above_chance)}"
        if plan.is_full:
            yield f"No smaller cache is shown to hold {aim}."
        else:
            yield f"It holds {aim}, with 95% confidence."
        for budget in search.within_limits():
            pairs = (search.paired(budget, task) for task in search.above_chance)
            needed = [trials_needed(*pair, hold, self.seed) or math.inf for pair in pairs]
            if search.sizes[budget] > search.sizes[plan] and max(needed) < math.inf:
                yield (
                    f"A cache {search.sizes[budget]:.1f} times smaller held it here. To be sure "
                    f"takes about {max(needed):,} --trials, spread as widely over facts or texts."
                )
                return

    def _in_words(self, label: Label) -> str:
        name, count, bits = label
        every, kept = len(self.shape.kv.heads), "exactly" if bits == EXACT else f"in {bits} bits"
        if not count:
            return f"let all {every} KV heads stream"
        if count == every:
            return f"keep the context {kept} in all {every} KV heads"
        return (
            f"keep the context {kept} in the top {count} of {every} KV heads by {name} and let the "
            "others stream"
        )


def fisher_job(questions: Questions, settings: CompressSettings) -> Job:
    """For each trial, the Fisher score of every KV head."""
    window = settings.sink, settings.recent

    def compute(batch: JobBatch) -> Iterator[dict[str, Any]]:
        rules = batch.runner.with_eos(questions.rules)
        requests = [replace(request_for(trial, rules), gold=()) for trial in batch.trials]
        scores = fisher_scores(batch.runner.engine, requests, *window)
        yield dict(zip(batch.keys, scores, strict=True))

    keys = [content_key("fisher", trial_key(questions, t), *window) for t in questions.trials]
    reply_tokens = typical_reply(questions.trials, questions.rules)
    return Job("Calibrating", questions.trials, keys, compute, reply_tokens)


def trials_needed(
    full: np.ndarray, compressed: np.ndarray, groups: Sequence[str], hold: float, seed: int
) -> int | None:
    """About how many trials would show that the share ``hold`` of the accuracy is kept, if any."""
    if compressed.mean() <= hold * full.mean():
        return None
    enough = (m for m in _MULTIPLES if loss_bound(full, compressed, groups, seed, m) <= 1 - hold)
    return next((math.ceil(times * len(groups)) for times in enough), None)
