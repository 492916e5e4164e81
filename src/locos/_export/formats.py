"""What each tool's file holds. Every writer returns the content and a line on how to use it."""

import json
import math
from collections.abc import Callable, Sequence
from importlib import resources

import numpy as np
import yaml

from locos._errors import InputError
from locos._export.reading import PATTERN_FILE
from locos._heads import Head
from locos._run.folder import Run
from locos._selection import Selection, layer_grid
from locos._stats import best_first

CONFIG_FILE = "config.json"
PRESS_FILE = "locos_press.py"

# Relative to the largest score: above the rounding of a float64 mean, below any real difference.
_NEGLIGIBLE = 1e-9


def csv(run: Run, selection: Selection) -> tuple[str, str]:
    scores, selected = selection.scores, set(selection.heads)
    rows = [row for row in scores.to_table() if (row["layer"], row["head"]) in selected]
    if selection.cut:
        rows = [{**row, "rank": rank} for rank, row in enumerate(rows, start=1)]
    cells = [["" if math.isnan(cell) else str(cell) for cell in row.values()] for row in rows]
    return "".join(",".join(line) + "\n" for line in (rows[0], *cells)), "Rows are best first."


def retrieval_head(run: Run, selection: Selection) -> tuple[str, str]:
    lists, _, advice = _score_lists(run, selection)
    return _line(lists), advice


def locos_json(run: Run, selection: Selection) -> tuple[str, str]:
    scores, shape = selection.scores, run.manifest.model.shape
    lists, ids, advice = _score_lists(run, selection)
    # JSON has no NaN, which the bounds of a single group are.
    bounds = np.stack([scores.ci_low, scores.ci_high], axis=1).astype(object)
    bounds[np.isnan(scores.ci_low)] = None
    meta = {
        "model": run.manifest.model.name,
        "detector": scores.detector,
        "num_layers": shape.layers,
        "num_heads": max(shape.query_heads),
        "num_trials": scores.trials,
        "scores_hold": "trials" if ids else "mean",
        "selected": list(map(str, selection.heads)) if selection.cut else None,
    }
    content = {
        "meta": meta,
        "scores": lists,
        "trial_ids": ids or ["mean"],
        "confidence_intervals": _by_name(scores.heads, bounds),
    }
    return _line(content), advice


def core(run: Run, selection: Selection) -> tuple[str, str]:
    means = _selected_lead(selection.scores.values[:, None], selection.mask)[:, 0]
    content = json.dumps(_by_name(selection.scores.heads, means), indent=2)
    return content + "\n", _take_top(selection)


def headkv(run: Run, selection: Selection) -> tuple[str, str]:
    scores, shape = selection.scores, run.manifest.model.shape
    positive = scores.values[scores.values > 0]
    if not len(positive):
        raise InputError(
            f"HeadKV shares its cache in proportion to the scores, and no {scores.detector} score "
            "is positive.\nChoose another detector, or a format that holds a ranking."
        )
    # A negative score would become a negative budget. A trace in its place keeps the order.
    trace = min(positive.min() / 2, positive.max() * _NEGLIGIBLE) * selection.standing
    shares = np.where(scores.values > 0, scores.values, trace) * selection.mask
    grid = layer_grid(scores, shares, shape.layers, 0)
    content = {str(Head(*index)): [share] for index, share in np.ndenumerate(grid)}
    who = "the selected heads" if selection.cut else "all heads"
    return _line(content), f"HeadKV shares its pool among {who}, in proportion to their scores."


def qrhead(run: Run, selection: Selection) -> tuple[str, str]:
    name = run.manifest.model.name
    config = {
        "attn_head_set": ",".join(map(str, selection.heads)),
        "model_base_class": name.rstrip("/").rpartition("/")[2],
        "model_name_or_path": name,
    }
    advice = "QRHead uses every head in the file"
    return yaml.safe_dump(config), advice + ("." if selection.cut else "; select a few with --k.")


def compresskv(run: Run, selection: Selection) -> tuple[str, str]:
    layers: list[list[int]] = [[] for _ in run.manifest.model.query_heads]
    heads = selection.scores.heads
    for index in selection.order:
        layers[heads[index].layer].append(heads[index].head)
    advice = "CompressKV takes the first few heads of every layer"
    if selection.cut:
        advice += ": the selected heads lead their layers, but it will use others too"
    return _line(dict(enumerate(layers))), advice + "."


def duoattention(
    model: str, selection: Selection, reducer: str | None, sink: int, recent: int
) -> tuple[dict[str, str], str]:
    """``selection`` is of KV heads."""
    values = selection.standing
    if selection.cut:
        values = np.where(selection.mask, 0.6, 0.0) + 0.4 * values
    grid = layer_grid(selection.scores, values, selection.scores._shape.layers, 0)
    sparsity = 1 - len(selection.heads) / grid.size if selection.cut else None
    config = {
        "sink_size": sink,
        "recent_size": recent,
        "sparsity": sparsity,
        "threshold": 0.5,
        "reducer": reducer,
        "detector": selection.scores.detector,
        "model_name": model,
        "exported_by": "locos",
    }
    files = {
        CONFIG_FILE: json.dumps(config, indent=2) + "\n",
        PATTERN_FILE: "".join("\t".join(map(str, row)) + "\n" for row in grid.tolist()),
    }
    if sparsity is None:
        return files, "Give DuoAttention a sparsity: that share of the KV heads will stream."
    return files, f"With sparsity {sparsity}, DuoAttention keeps a full cache for exactly these."


def kvpress(
    model: str, selection: Selection, reducer: str | None, sink: int, recent: int
) -> tuple[dict[str, str], str]:
    files, _ = duoattention(model, selection, reducer, sink, recent)
    files[PRESS_FILE] = resources.files(__package__).joinpath(f"{PRESS_FILE}.txt").read_text()
    if selection.cut:
        return files, f"LocosPress() from {PRESS_FILE} keeps a full cache for exactly these."
    return files, f"LocosPress(head_compression_ratio=R) from {PRESS_FILE} streams a share R."


FILE_FORMATS: dict[str, Callable[[Run, Selection], tuple[str, str]]] = {
    "csv": csv,
    "retrieval-head": retrieval_head,
    "headkv": headkv,
    "qrhead": qrhead,
    "compresskv": compresskv,
    "core": core,
    "locos-json": locos_json,
}
KV_FORMATS = {"duoattention": duoattention, "kvpress": kvpress}


def _score_lists(run: Run, selection: Selection) -> tuple[dict[str, object], list[str], str]:
    """For each head a list whose mean is its score, the ids of the trials in it, and the advice.

    A detector whose trials the run does not all store, as on a further probe set,
    gets lists of one number, its mean, and no ids.
    """
    scores, advice = selection.scores, _take_top(selection)
    rows = run.trial_scores(scores.detector)
    counted = np.flatnonzero(~np.isnan(rows).any(axis=1))
    by_head = np.ascontiguousarray(rows[counted].T, dtype=np.float64)
    # A reader's own mean must not part by rounding what ties here.
    if len(counted) == scores.trials and np.array_equal(
        best_first(by_head.mean(axis=1)), best_first(scores.values)
    ):
        shown = [t.id for t in run.trials() if t.passed or len(rows) == run.detection.trials]
        ids = [shown[index] for index in counted]
    else:
        by_head, ids = scores.values[:, None], []
        advice += f" Each list holds one number: the mean over {scores.trials} trials."
    return _by_name(scores.heads, _selected_lead(by_head, selection.mask)), ids, advice


def _selected_lead(by_head: np.ndarray, selected: np.ndarray) -> np.ndarray:
    """Lower any other head whose mean ties or beats a selected one's, and change nothing else."""
    means = by_head.mean(axis=1)
    ceiling = means[selected].min() - _NEGLIGIBLE * (np.abs(by_head).max() or 1.0)
    rivals = ~selected & (means > ceiling)
    return np.where(rivals[:, None], ceiling, by_head)


def _by_name(heads: Sequence[Head], values: np.ndarray) -> dict[str, object]:
    return dict(zip(map(str, heads), values.tolist(), strict=True))


def _line(content: object) -> str:
    return json.dumps(content) + "\n"


def _take_top(selection: Selection) -> str:
    if selection.cut:
        return f"The file holds every head; its top {len(selection.heads)} are the selected ones."
    return "The file holds every head; its reader takes as many as it needs."
