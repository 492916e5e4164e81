"""Tables of results as text cells, shared by the terminal and the page."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from locos._report.ablation import Sweep
from locos._report.words import METRICS, estimate, heads_name, number, size
from locos._run.records import INTACT, LITERAL, NO_NEEDLE, PROBES, CompressionRow, Estimate


class Table(NamedTuple):
    header: list[str]
    rows: list[list[str]]
    # How many columns, from the left, hold names and not numbers.
    names: int = 1


class Analysis(NamedTuple):
    """Statistics as a table to read, and as rows for JSON and CSV."""

    # The key in JSON and the stem of the CSV.
    name: str
    title: str
    note: str
    table: Table
    rows: list[dict[str, Any]]


def ablation_table(sweep: Sweep, task: str, metrics: Sequence[str]) -> Table:
    """Every set of heads on one task, under the intact model and the floors."""

    def cells(task: str, heads: str, k: int) -> list[str]:
        return [estimate(sweep.get(task, heads, k, metric), metric) for metric in metrics]

    rows = [["intact", "0", *cells(task, INTACT, 0)]]
    for label, control in (("intact, literal", LITERAL), ("intact, no needle", NO_NEEDLE)):
        if task == PROBES and sweep.intact(control):
            rows.append([label, "0", *cells(control, INTACT, 0)])
    if (chance := sweep.chance(task)) is not None:
        rows.append(["chance", "", *(number(chance) if m == "accuracy" else "" for m in metrics)])
    for heads in sweep.rankings(task):
        rows += [[heads_name(heads), str(k), *cells(task, heads, k)] for k in sweep.ks(task, heads)]
    return Table(["heads", "k", *(METRICS.get(metric, metric) for metric in metrics)], rows)


def compression_table(rows: Sequence[CompressionRow]) -> Table:
    """A row a budget, and a column of accuracy for each task."""
    tasks = list(dict.fromkeys(row.task for row in rows))
    budgets: dict[tuple[str, int], dict[str, CompressionRow]] = {}
    for row in rows:
        budgets.setdefault((row.heads, row.full_kv_heads), {})[row.task] = row
    cells = []
    for (heads, full), by_task in budgets.items():
        first = next(iter(by_task.values()))
        name = "full cache" if heads == INTACT else heads_name(heads)
        scores = [_accuracy(by_task[task]) if task in by_task else "" for task in tasks]
        cells.append([name, str(full), f"{first.kv_fraction:.0%}", size(first.kv_bytes), *scores])
    return Table(["ranking", "full KV heads", "cache kept", "size", *tasks], cells)


def _accuracy(row: CompressionRow) -> str:
    return estimate(Estimate(value=row.accuracy, ci_low=row.ci_low, ci_high=row.ci_high, n=row.n))
