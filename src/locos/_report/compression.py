"""A compression study in a report: its plan, its tables, and the points of its figures."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from operator import itemgetter
from typing import NamedTuple, TypeVar

from locos._heads import EXACT, Budget, as_head, bytes_in_16_bits
from locos._names import INTACT
from locos._report.formatting import Data, Table, cut_count, interval, number, size
from locos._report.results import unique
from locos._run.folder import Run
from locos._run.records import CUT, Compression, CompressionRow, DivergenceRow

Row = TypeVar("Row", CompressionRow, DivergenceRow)
# A ranking, the number of its KV heads that keep their context, and their bits.
_Key = tuple[str, int, int]

SERVING = (
    "The plan is for transformers' generate. Serving engines have no cache by head: there, take "
    "vLLM's or SGLang's --kv-cache-dtype, or llama.cpp's --cache-type-k and --cache-type-v."
)
# By metric, the name of a figure's reference line.
LEVELS = {"kl": "KL limit", "accuracy": "full cache"}
_NAMES = ["ranking", "KV heads", "bits", "times smaller"]


class PlanView(NamedTuple):
    sentences: str
    # The Python that applies the plan, and the KV heads that keep their context in it.
    code: str
    heads: list[str]
    tables: list[Table]


def plan_view(run: Run) -> PlanView | None:
    if (study := run.manifest.compression) is None:
        return None
    source, count = repr(str(run.folder)) if run.folder else "result", study.best_full_kv_heads
    code = "" if count is None else f"with locos.compressed(model, {source}): model.generate(...)"
    heads = study.rankings.get(study.best_heads or "", [])[: count or 0]
    tables = _divergence(run, study), _accuracy(run, study)
    return PlanView(study.recommendation, code, heads, [table for table in tables if table])


def _key(row: CompressionRow | DivergenceRow) -> _Key:
    return row.heads, row.full_kv_heads, row.bits


def _shrinks(run: Run) -> dict[_Key, float]:
    """An older run quantised nothing, so its ratio of bytes holds in 16 bits too."""
    rows = run.compression()

    def of_bytes(row: CompressionRow) -> float:
        full, own = rows[0].projected_bytes, row.projected_bytes
        return full / own if full and own else 1 / row.kv_fraction

    return {_key(row): row.shrink or of_bytes(row) for row in rows}


def _lines(
    run: Run, study: Compression, rows: Sequence[Row]
) -> Iterator[tuple[list[str], list[Row]]]:
    """For each budget, the largest first: the cells that name it, and its row for each task."""
    every, shrinks, seen = sum(run.manifest.model.kv_heads), _shrinks(run), set()
    for key in sorted(dict.fromkeys(map(_key, rows)), key=shrinks.__getitem__):
        name, count, bits = key
        # With no KV head or with all of them, every ranking gives the same cache.
        name = "full cache" if name == INTACT else name if 0 < count < every else "any"
        if (name, count, bits) not in seen:
            seen.add((name, count, bits))
            is_plan = (count, bits) == (study.best_full_kv_heads, study.best_bits)
            is_plan &= name in (study.best_heads, "any", "full cache")
            cells = [name + " (plan)" * is_plan, str(count), str(bits), f"{shrinks[key]:.1f}"]
            yield cells, [row for row in rows if _key(row) == key]


def _divergence(run: Run, study: Compression) -> Table:
    def cells(row: DivergenceRow) -> list[str]:
        bound = "" if math.isnan(row.ci_high) else f" ({row.ci_high:.3f})"
        return [f"{row.kl:.3f}{bound}", f"{row.agreement:.0%}", str(row.n)]

    rows = run.divergence()
    lines = [names + [c for r in own for c in cells(r)] for names, own in _lines(run, study, rows)]
    tasks = [
        name for task in unique(row.task for row in rows) for name in (f"KL, {task}", "same", "n")
    ]
    note = (
        f"Every KV head keeps the first {study.sink} tokens (the sink) and the last {study.recent} "
        "exactly. KV heads: how many of a ranking's best also keep the rest, in these bits; the "
        "others stream, which is to drop it. fisher ranks a head by how much its streaming changes "
        "the model's predictions. any: the ranking makes no difference. times smaller: than the "
        f"full cache at {study.projected_tokens or study.context_tokens:,} tokens, if the model "
        "runs in 16 bits. KL: the divergence from the full cache along its replies, in nats a "
        "token (and its upper bound). same: how often the two put the same token first. n: the "
        "trials, which are fewer where a cache was decided early."
    )
    return Table("Divergence from the full cache", _NAMES + tasks, lines, note)


def _tested_in_full(run: Run) -> list[CompressionRow]:
    """A few trials say little about accuracy, so budgets that were decided early are left out."""
    rows = run.compression()
    trials = {row.task: row.n for row in rows if row.heads == INTACT}
    early = {_key(row) for row in rows if row.n < trials[row.task]}
    return [row for row in rows if _key(row) not in early]


def _bytes(run: Run, study: Compression, row: CompressionRow) -> tuple[int, int | None]:
    """As tested and as projected, in 16 bits like "times smaller". An older run lacks those."""
    if not (study.layers and study.projected_tokens):
        return row.kv_bytes, row.projected_bytes
    every = frozenset(run.manifest.model.shape.kv.heads)
    top = map(as_head, study.rankings.get(row.heads, [])[: row.full_kv_heads])
    streaming = every.difference(every if row.full_kv_heads == len(every) else top)
    budget = Budget(streaming, study.sink, study.recent, row.bits)
    at = partial(bytes_in_16_bits, study.layers, budget)
    return at(study.context_tokens), at(study.projected_tokens) * study.projected_batch


def _accuracy(run: Run, study: Compression) -> Table:
    def cells(row: CompressionRow) -> list[str]:
        bound = "" if row.loss_bound is None else f"{max(row.loss_bound, 0):.1%}"
        accuracy = f"{number(row.accuracy)} {interval(row.ci_low, row.ci_high)}"
        return [accuracy, bound, str(row.n), cut_count(row.cut)]

    rows, lines = _tested_in_full(run), []
    for names, own in _lines(run, study, rows):
        sizes = [size(n) if n else "" for n in _bytes(run, study, own[0])]
        lines.append(names + sizes + [cell for row in own for cell in cells(row)])
    projected = f"at {study.projected_batch} x {study.projected_tokens or 0:,}"
    tasks = [
        n for task in unique(row.task for row in rows) for n in (task, "loss at most", "n", CUT)
    ]
    note = f"size: the bytes if the model runs in {'16 bits' if study.layers else 'its own dtype'}."
    if study.projected_tokens:
        note += f" {projected}: the same for that many texts of that many tokens."
    if any(row.loss_bound is not None for row in rows):
        note += (
            " loss at most: a 95% upper bound on the share of the full cache's accuracy that is "
            "lost, from the same trials under both."
        )
    title = f"KV cache at {study.context_tokens:,} tokens (accuracy, 95% intervals)"
    return Table(title, [*_NAMES, "size", projected, *tasks], lines, note)


def points(run: Run, metric: str) -> dict[str, Data]:
    """By task, the "kl" or "accuracy" of each budget, as a series for each ranking and bits."""
    rows: Sequence[CompressionRow | DivergenceRow]
    rows, shrinks = run.divergence() if metric == "kl" else _tested_in_full(run), _shrinks(run)
    if (study := run.manifest.compression) is None:
        return {}
    full = {row.task: getattr(row, metric) for row in rows if row.heads == INTACT}
    levels = study.kl_limits if metric == "kl" else full
    plan = study.best_heads, study.best_full_kv_heads, study.best_bits
    found, has_bits = dict[str, Data](), any(row.bits != EXACT for row in rows)
    every = sum(run.manifest.model.kv_heads)
    for row in rows:
        kind = "streaming alone" if row.bits == EXACT else f"{row.bits} bits"
        name = f"{row.heads}, {kind}" if has_bits else row.heads
        # If no head streams, all rankings give the same cache.
        is_ranked = row.full_kv_heads < every or not has_bits
        if row.heads != INTACT and (is_ranked or row.heads == study.best_heads):
            found.setdefault(row.task, []).append(
                {"heads": name if is_ranked else "quantisation alone"}
                | {"kv_fraction": 1 / shrinks[_key(row)], "metric": metric}
                | {"value": getattr(row, metric), LEVELS[metric]: levels.get(row.task)}
                | {"plan": _key(row) == plan}
                | {CUT: None, **row.model_dump(include={"ci_low", "ci_high", "n", CUT})}
            )
    return {task: sorted(data, key=itemgetter("kv_fraction")) for task, data in found.items()}
