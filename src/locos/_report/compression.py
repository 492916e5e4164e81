"""A compression study as tables: what each budget saves and loses, and how far it diverges."""

from collections.abc import Sequence

from locos._names import INTACT
from locos._report.formatting import Table, cut_count, interval, number, size
from locos._run.records import CUT, Compression, CompressionRow, DivergenceRow

_LOSS = "loss at most"
_WHAT_LOSS = (
    f"{_LOSS}: a 95% upper bound on the share of the full cache's accuracy that is lost, from "
    "the same trials under both."
)
_WHAT_KL = (
    "Along the full cache's replies. KL: the divergence from its predictions, in nats a token. "
    "same: how often the two put the same token first."
)


def tables(
    study: Compression, accuracy: Sequence[CompressionRow], divergence: Sequence[DivergenceRow]
) -> list[Table]:
    """The last one ends with the recommendation."""
    return [*filter(None, [_divergence(divergence), _accuracy(study, accuracy)])]


def _accuracy(study: Compression, rows: Sequence[CompressionRow]) -> Table:
    """A row a budget, and columns for each task."""
    tasks = list(dict.fromkeys(row.task for row in rows))
    found = {(row.heads, row.full_kv_heads, row.task): row for row in rows}
    lines: list[list[str]] = []
    for row in (row for row in rows if row.task == tasks[0]):
        if row.full_kv_heads == 0 and any(line[1] == "0" for line in lines):
            continue
        sizes = (size(n) if n else "" for n in (row.kv_bytes, row.projected_bytes))
        line = [_name(row), str(row.full_kv_heads), f"{row.kv_fraction:.0%}", *sizes]
        for own in (found.get((row.heads, row.full_kv_heads, task)) for task in tasks):
            line += _graded(own) if own else ["", "", ""]
        lines.append(line)
    projected = f"at {study.projected_batch} x {study.projected_tokens or 0:,}"
    scores = (name for task in tasks for name in (task, _LOSS, CUT))
    title = (
        f"KV cache at {study.context_tokens:,} tokens; other heads keep {study.sink} sink and "
        f"{study.recent} recent tokens (accuracy, 95% intervals)"
    )
    header = ["ranking", "full KV heads", "cache kept", "size", projected, *scores]
    note = f"{_WHAT_LOSS} " * any(row.loss_bound is not None for row in rows)
    return Table(title, header, lines, note + study.recommendation)


def _graded(row: CompressionRow) -> list[str]:
    accuracy = f"{number(row.accuracy)} {interval(row.ci_low, row.ci_high)}"
    bound = "" if row.loss_bound is None else f"{max(row.loss_bound, 0):.1%}"
    return [accuracy, bound, cut_count(row.cut)]


def _divergence(rows: Sequence[DivergenceRow]) -> Table:
    lines: dict[tuple[str, int], list[str]] = {}
    for row in rows:
        if row.full_kv_heads or row.heads == rows[0].heads:
            line = lines.setdefault(
                (row.heads, row.full_kv_heads), [_name(row), str(row.full_kv_heads)]
            )
            line += [f"{row.kl:.3f}", f"{row.agreement:.0%}"]
    tasks = dict.fromkeys(row.task for row in rows)
    header = ["ranking", "full KV heads", *(name for t in tasks for name in (f"KL, {t}", "same"))]
    return Table("Divergence from the full cache", header, [*lines.values()], _WHAT_KL)


def _name(row: CompressionRow | DivergenceRow) -> str:
    return "full cache" if row.heads == INTACT else row.heads if row.full_kv_heads else "any"
