"""The smallest KV budget that holds accuracy, and whose ranking gives it."""

import math
from collections.abc import Mapping, Sequence

from locos._run.records import INTACT, CompressionRow


def recommend(
    rows: Sequence[CompressionRow], chances: Mapping[str, float], hold: float
) -> tuple[CompressionRow | None, str]:
    intact = {row.task: row for row in rows if row.heads == INTACT}
    judged = [task for task, row in intact.items() if row.ci_low > chances[task]]
    if all(math.isnan(row.ci_low) for row in intact.values()):
        return None, "The trials are all of one group, so no budget can be recommended."
    if not judged:
        return None, (
            "With its full cache the model is not clearly above chance, so no budget can be "
            "recommended. Try shorter contexts or more trials."
        )
    floors = {task: hold * intact[task].accuracy for task in judged}
    names = dict.fromkeys(row.heads for row in rows if row.heads != INTACT)
    smallest = {name: _smallest([r for r in rows if r.heads == name], floors) for name in names}
    held = [row for row in smallest.values() if row is not None]
    aim = f"{hold:.0%} of the full cache's accuracy on {' and '.join(judged)}"
    caveat = f" That is a point estimate from {intact[judged[0]].n} trials a task."
    if left_out := [task for task in intact if task not in judged]:
        caveat += f" On {left_out[0]} the model is not clearly above chance, so it was left out."
    if not held:
        return None, f"Keep the full cache: no budget that was tried holds {aim}.{caveat}"

    # Of equals, the more accurate; LOCOS gets no preference.
    best = min(held, key=lambda row: (row.kv_bytes, -_total_accuracy(rows, row)))
    if best.full_kv_heads == 0:
        return best, (
            f"No KV head needs a full cache here: sink and recent tokens alone "
            f"({best.kv_fraction:.0%} of the bytes) hold {aim}.{caveat}"
        )
    advice = (
        f"Keep a full cache in the top {best.full_kv_heads} KV heads by {best.heads}: "
        f"{best.kv_fraction:.0%} of the bytes hold {aim}."
    )
    if best.heads == "random":
        advice += " No detector beats a random choice."
    if best.heads != "locos" and "locos" in smallest:
        locos = smallest["locos"]
        if locos is not None and locos.kv_bytes == best.kv_bytes:
            advice += " LOCOS holds it at the same budget."
        else:
            needs = f"{locos.kv_fraction:.0%}" if locos else "more than any budget tried"
            advice += f" LOCOS is not the best ranking for this: it needs {needs}."
    return best, advice + caveat


def _smallest(rows: Sequence[CompressionRow], floors: Mapping[str, float]) -> CompressionRow | None:
    """A budget counts only if every larger one holds too: a lucky dip is no recommendation."""
    failed = [row.full_kv_heads for row in rows if row.accuracy < floors.get(row.task, 0)]
    above = [row for row in rows if row.full_kv_heads > max(failed, default=-1)]
    return min(above, key=lambda row: row.full_kv_heads, default=None)


def _total_accuracy(rows: Sequence[CompressionRow], like: CompressionRow) -> float:
    budget = like.heads, like.full_kv_heads
    return sum(row.accuracy for row in rows if (row.heads, row.full_kv_heads) == budget)
