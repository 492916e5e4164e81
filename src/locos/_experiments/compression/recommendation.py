"""The smallest KV budget that is shown to hold accuracy, and whose ranking gives it."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from locos._run.records import INTACT, CompressionRow
from locos._stats import loss_bound

# Multiples of the trials at hand that are worth asking for.
_MORE = (1.25, 1.5, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256)


def trials_needed(
    full: np.ndarray, compressed: np.ndarray, groups: Sequence[str], hold: float, seed: int
) -> int | None:
    """About how many trials like these would show that ``hold`` is held, if any number would."""
    if compressed.mean() <= hold * full.mean():
        return None
    enough = (m for m in (1, *_MORE) if loss_bound(full, compressed, groups, seed, m) <= 1 - hold)
    return next((math.ceil(times * len(groups)) for times in enough), None)


class Advice(NamedTuple):
    text: str
    # The smallest budget that is shown to hold; and the smallest that more trials might show to.
    best: CompressionRow | None = None
    likely: CompressionRow | None = None


def recommend(rows: Sequence[CompressionRow], chances: Mapping[str, float], hold: float) -> Advice:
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
            f"Keep a full cache in {_named(best)}: {best.kv_fraction:.0%} of the bytes hold {aim}, "
            "with 95% confidence."
        )
        if best.heads == "random" and best.full_kv_heads:
            advice += " No ranking beats a random choice."
    if likely is not None and (best is None or likely.kv_bytes < best.kv_bytes):
        steps = [r for r in tried if r.heads == likely.heads]
        needed = max(r.trials_needed or 0 for r in steps if r.full_kv_heads >= likely.full_kv_heads)
        advice += (
            f" A full cache in {_named(likely)} ({likely.kv_fraction:.0%} of the bytes) held it "
            f"here, but the trials are too few to be sure: that takes about {needed:,} a task, "
            "spread as widely over facts or texts. Repeat the command with more --trials."
        )
    if left_out := [task for task in intact if task not in judged]:
        advice += (
            f" On {' and '.join(left_out)} the model is not clearly above chance, so that was "
            "left out."
        )
    return Advice(advice, best, likely)


def _named(row: CompressionRow) -> str:
    count = row.full_kv_heads
    return f"the top {count} KV heads by {row.heads}" if count else "no KV head"


def _smallest(
    rows: Sequence[CompressionRow], holds: Callable[[CompressionRow], bool]
) -> CompressionRow | None:
    """A budget counts only if its ranking's larger ones hold too: a lucky dip is no advice."""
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
