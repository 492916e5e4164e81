"""The export formats that are one file. Each writer returns the text and a line of advice."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import yaml

from locos._errors import InputError
from locos._files import csv_bytes, first_bytes, has_checksum, write_with_checksum
from locos._heads import Head
from locos._run.folder import Run
from locos._run.outputs import require_replaceable
from locos._run.scores import Selection, layer_grid
from locos._stats import best_first

# Relative to the largest score: above the rounding of a float64 mean, below any real difference.
_NEGLIGIBLE = 1e-9


@dataclass(frozen=True)
class Export:
    """What was written. In a KV format, ``selected`` and ``total`` count KV heads."""

    detector: str
    selected: list[Head]
    total: int
    reducer: str | None
    advice: str


def export_file(run: Run, selection: Selection, format: str, path: Path, overwrite: bool) -> Export:
    text, advice = FILE_FORMATS[format](run, selection)
    content, scores = text.encode(), selection.scores

    def is_export(file: Path) -> bool:
        """Whether locos wrote the file. The format cannot tell, since other tools share it."""
        unchanged = has_checksum(file)
        is_signed = unchanged is None and b'"scores_hold": ' in first_bytes(file)
        return unchanged or is_signed or file.read_bytes() == content

    require_replaceable(path, is_export, overwrite, [run.manifest.model.name])
    write_with_checksum(path, content)
    return Export(scores.detector, selection.heads, len(scores.values), None, advice)


def csv(run: Run, selection: Selection) -> tuple[str, str]:
    scores, selected = selection.scores, set(selection.heads)
    rows = [row for row in scores.to_table() if (row["layer"], row["head"]) in selected]
    if selection.is_limited:
        rows = [{**row, "rank": rank} for rank, row in enumerate(rows, start=1)]
    return csv_bytes([*rows[0]], (row.values() for row in rows)).decode(), "Rows are best first."


def retrieval_head(run: Run, selection: Selection) -> tuple[str, str]:
    lists, _, advice = _score_lists(run, selection)
    return _json(lists), advice


def locos_json(run: Run, selection: Selection) -> tuple[str, str]:
    scores, shape = selection.scores, run.manifest.model.shape
    lists, ids, advice = _score_lists(run, selection)
    # A single group of trials gives NaN bounds, which JSON cannot hold.
    bounds = np.stack([scores.ci_low, scores.ci_high], axis=1).astype(object)
    bounds[np.isnan(scores.ci_low)] = None
    meta = {
        "model": run.manifest.model.name,
        "detector": scores.detector,
        "num_layers": shape.layers,
        "num_heads": max(shape.query_heads),
        "num_trials": scores.trials,
        "scores_hold": "trials" if ids else "mean",
        "selected": list(map(str, selection.heads)) if selection.is_limited else None,
    }
    content = {
        "meta": meta,
        "scores": lists,
        "trial_ids": ids or ["mean"],
        "confidence_intervals": _by_name(scores.heads, bounds),
    }
    return _json(content), advice


def core(run: Run, selection: Selection) -> tuple[str, str]:
    means = _selected_first(selection.scores.values[:, None], selection.mask)[:, 0]
    content = json.dumps(_by_name(selection.scores.heads, means), indent=2)
    return content + "\n", _top_advice(selection)


def headkv(run: Run, selection: Selection) -> tuple[str, str]:
    scores, shape = selection.scores, run.manifest.model.shape
    positive = scores.values[scores.values > 0]
    if not len(positive):
        raise InputError(
            f"HeadKV shares its cache in proportion to the scores, and no {scores.detector} score "
            "is positive.\nChoose another detector, or a format that holds a ranking."
        )
    # A negative score would become a negative budget. A tiny share instead keeps the order.
    tiny = min(positive.min() / 2, positive.max() * _NEGLIGIBLE) * selection.quantiles
    shares = np.where(scores.values > 0, scores.values, tiny) * selection.mask
    grid = layer_grid(scores, shares, shape.layers, 0)
    content = {str(Head(*index)): [share] for index, share in np.ndenumerate(grid)}
    who = "the selected heads" if selection.is_limited else "all heads"
    return _json(content), f"HeadKV shares its pool among {who}, in proportion to their scores."


def qrhead(run: Run, selection: Selection) -> tuple[str, str]:
    name = run.manifest.model.name
    config = {
        "attn_head_set": ",".join(map(str, selection.heads)),
        "model_base_class": name.rstrip("/").rpartition("/")[2],
        "model_name_or_path": name,
    }
    hint = "" if selection.is_limited else "; select a few with --k"
    return yaml.safe_dump(config), f"QRHead uses every head in the file{hint}."


def compresskv(run: Run, selection: Selection) -> tuple[str, str]:
    layers: list[list[int]] = [[] for _ in run.manifest.model.query_heads]
    heads = selection.scores.heads
    for index in selection.order:
        layers[heads[index].layer].append(heads[index].head)
    advice = "CompressKV takes the first few heads of every layer"
    if selection.is_limited:
        advice += ": the selected heads lead their layers, but it will use others too"
    return _json(dict(enumerate(layers))), advice + "."


FILE_FORMATS: dict[str, Callable[[Run, Selection], tuple[str, str]]] = {
    "csv": csv,
    "retrieval-head": retrieval_head,
    "headkv": headkv,
    "qrhead": qrhead,
    "compresskv": compresskv,
    "core": core,
    "locos-json": locos_json,
}


def _score_lists(run: Run, selection: Selection) -> tuple[dict[str, object], list[str], str]:
    """Each head's scores by trial, the ids of those trials, and the advice.

    If the run does not store every trial's score, as for an extra probe set, each list holds only
    the mean and there are no ids.
    """
    scores, advice = selection.scores, _top_advice(selection)
    rows = run.trial_scores(scores.detector)
    counted = np.flatnonzero(~np.isnan(rows).any(axis=1))
    by_head = np.ascontiguousarray(rows[counted].T, dtype=np.float64)
    # Other tools rank by each list's mean, so check that rounding leaves our order intact.
    if len(counted) == scores.trials and np.array_equal(
        best_first(by_head.mean(axis=1)), best_first(scores.values)
    ):
        scored = [t.id for t in run.trials() if t.passed or len(rows) == run.detection.trials]
        ids = [scored[index] for index in counted]
    else:
        by_head, ids = scores.values[:, None], []
        advice += f" Each list holds one number: the mean over {scores.trials} trials."
    return _by_name(scores.heads, _selected_first(by_head, selection.mask)), ids, advice


def _selected_first(by_head: np.ndarray, selected: np.ndarray) -> np.ndarray:
    """Lower the scores of unselected heads just enough that the selected ones rank first."""
    means = by_head.mean(axis=1)
    ceiling = means[selected].min() - _NEGLIGIBLE * (np.abs(by_head).max() or 1.0)
    too_high = ~selected & (means > ceiling)
    return np.where(too_high[:, None], ceiling, by_head)


def _by_name(heads: Sequence[Head], values: np.ndarray) -> dict[str, object]:
    return dict(zip(map(str, heads), values.tolist(), strict=True))


def _json(content: object) -> str:
    return json.dumps(content) + "\n"


def _top_advice(selection: Selection) -> str:
    if selection.is_limited:
        return f"The file holds every head; its top {len(selection.heads)} are the selected ones."
    return "The file holds every head; its reader takes as many as it needs."
