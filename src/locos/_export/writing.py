"""Exporting a run's heads. Each format's writer returns the content and a line on how to use it."""

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from importlib import resources
from pathlib import Path

import numpy as np
import yaml

from locos._errors import InputError
from locos._export.reading import CONFIG_FILE, PATTERN_FILE, ranking_of_study
from locos._files import first_bytes, has_checksum, staged_folder, write_with_checksum
from locos._heads import Head, KVRanking, Shape
from locos._options import RECENT, SINK
from locos._run.folder import Run
from locos._run.outputs import require_replaceable
from locos._run.scores import Scores, Selection, kv_scores, layer_grid, select
from locos._stats import best_first

# These are folders, and rank KV heads. kvpress reads DuoAttention's files through PRESS_FILE.
KV_FORMATS = ("duoattention", "kvpress")
PRESS_FILE = "locos_press.py"

# Relative to the largest score: above the rounding of a float64 mean, below any real difference.
_NEGLIGIBLE = 1e-9


@dataclass(frozen=True)
class Export:
    """What was written. In a KV format, ``selected`` and ``total`` count KV heads."""

    path: Path
    format: str
    detector: str
    selected: list[Head]
    total: int
    reducer: str | None
    advice: str


def export_heads(
    run: Run,
    format: str,
    detector: str | None,
    path: Path,
    *,
    k: int | None = None,
    fraction: float | None = None,
    significant: bool = False,
    reducer: str | None = None,
    sink: int | None = None,
    recent: int | None = None,
    overwrite: bool = False,
) -> Export:
    """Write one detector's heads, by default those of ``locos`` or else of the run's first.

    In a KV format, ``k`` and ``fraction`` count KV heads, and ``sink`` and ``recent`` default to
    the sizes that the run's compression was measured with. Without a
    selection, the heads that the compression recommends are written.
    """
    if format not in FORMATS:
        raise InputError(f"There is no format {format!r}; choose one of {', '.join(FORMATS)}.")
    model, shape, study = run.manifest.model, run.manifest.model.shape, run.manifest.compression
    if format in KV_FORMATS and study and reducer is None and not significant:
        name = detector or study.default_ranking
        if name in study.rankings and detector not in run.detection.detectors:
            ranking = ranking_of_study(study, name)
            if (window := _window(run, sink, recent)) != (study.sink, study.recent):
                # The recommendation holds for the window that it was measured with.
                ranking = replace(ranking, sink=window[0], recent=window[1], recommended=None)
            return export_ranking(model.name, shape, ranking, format, path, k, fraction, overwrite)
    detector = detector or run.main_detector
    scores = run.scores(detector)

    if format in KV_FORMATS:
        reducer = "max" if reducer is None else reducer
        scores = kv_scores(scores, shape, reducer)
        selection = select(scores, k, fraction, significant, unit="KV heads")
        window = _window(run, sink, recent)
        return _export_folder(model.name, selection, reducer, window, format, path, overwrite)
    if (reducer, sink, recent) != (None, None, None):
        raise InputError(
            f"A reducer, sink or recent size applies to {' and '.join(KV_FORMATS)}, "
            f"not to {format}. Leave it out."
        )
    selection = select(scores, k, fraction, significant)
    text, advice = FILE_FORMATS[format](run, selection)
    require_replaceable(path, lambda f: _is_export(f, text.encode()), overwrite, [model.name])
    write_with_checksum(path, text.encode())
    return Export(path, format, detector, selection.heads, len(scores.values), None, advice)


def export_ranking(
    model: str,
    shape: Shape,
    ranking: KVRanking,
    format: str,
    path: Path,
    k: int | None = None,
    fraction: float | None = None,
    overwrite: bool = False,
) -> Export:
    """Write a ranking of KV heads. Without ``k`` or ``fraction``, select those it recommends."""
    # Scores that give just this order. A head that it does not rank has 0.
    places = {head: len(ranking.heads) - at for at, head in enumerate(ranking.heads)}
    values = np.array([float(places.get(head, 0)) for head in shape.kv.heads])
    unknown = np.full(len(values), np.nan)
    scores = Scores(ranking.name, shape.kv, values, unknown, unknown, 0)
    if k is None and fraction is None and ranking.recommended is not None:
        selection = Selection(scores, scores.top(ranking.recommended), cut=True)
    else:
        selection = select(scores, k, fraction, significant=False, unit="KV heads")
    window = ranking.sink, ranking.recent
    return _export_folder(model, selection, None, window, format, path, overwrite)


def _export_folder(
    model: str,
    selection: Selection,
    reducer: str | None,
    window: tuple[int, int],
    format: str,
    path: Path,
    overwrite: bool,
) -> Export:
    """Write a selection of KV heads as DuoAttention's folder, which kvpress reads too."""
    scores, values = selection.scores, selection.quantiles
    if selection.cut:
        # Only the selected heads reach the threshold of 0.5, and the order is kept.
        values = np.where(selection.mask, 0.6, 0.0) + 0.4 * values
    grid = layer_grid(scores, values, scores._shape.layers, 0)
    sparsity = 1 - len(selection.heads) / grid.size if selection.cut else None
    config = {
        "sink_size": window[0],
        "recent_size": window[1],
        "sparsity": sparsity,
        "threshold": 0.5,
        "reducer": reducer,
        "detector": scores.detector,
        "model_name": model,
        "exported_by": "locos",
    }
    files = {
        CONFIG_FILE: json.dumps(config, indent=2) + "\n",
        PATTERN_FILE: "".join("\t".join(map(str, row)) + "\n" for row in grid.tolist()),
    }
    if format == "kvpress":
        files[PRESS_FILE] = resources.files(__package__).joinpath(f"{PRESS_FILE}.txt").read_text()

    def is_export(folder: Path) -> bool:
        is_edited = any(has_checksum(f) is False for f in folder.iterdir() if f.name in files)
        return b'"exported_by": "locos"' in first_bytes(folder / CONFIG_FILE) and not is_edited

    require_replaceable(path, is_export, overwrite, [model], folder=True)
    with staged_folder(path) as staged:
        for name, text in files.items():
            write_with_checksum(staged / name, text.encode())
    advice = _kv_advice(format, sparsity)
    return Export(path, format, scores.detector, selection.heads, len(values), reducer, advice)


def _kv_advice(format: str, sparsity: float | None) -> str:
    if format == "kvpress" and sparsity is None:
        return f"LocosPress(head_compression_ratio=R) from {PRESS_FILE} streams a share R."
    if format == "kvpress":
        return f"LocosPress() from {PRESS_FILE} keeps a full cache for exactly these."
    if sparsity is None:
        return "Give DuoAttention a sparsity: that share of the KV heads will stream."
    return f"With sparsity {sparsity}, DuoAttention keeps a full cache for exactly these."


def _is_export(file: Path, content: bytes) -> bool:
    """Whether locos wrote the file. Its format cannot tell, since published files share it."""
    checked = has_checksum(file)
    is_signed = checked is None and b'"scores_hold": ' in first_bytes(file)
    return checked or is_signed or file.read_bytes() == content


def _window(run: Run, sink: int | None, recent: int | None) -> tuple[int, int]:
    measured = run.manifest.compression
    if sink is None:
        sink = measured.sink if measured else SINK
    if recent is None:
        recent = measured.recent if measured else RECENT
    if sink < 0 or recent < 1:
        raise InputError(
            f"A streaming head keeps 0 or more sink tokens and 1 or more recent ones, "
            f"not {sink} and {recent}."
        )
    return sink, recent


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
    means = _selected_first(selection.scores.values[:, None], selection.mask)[:, 0]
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
    # A negative score would become a negative budget. A tiny share instead keeps the order.
    tiny = min(positive.min() / 2, positive.max() * _NEGLIGIBLE) * selection.quantiles
    shares = np.where(scores.values > 0, scores.values, tiny) * selection.mask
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


FILE_FORMATS: dict[str, Callable[[Run, Selection], tuple[str, str]]] = {
    "csv": csv,
    "retrieval-head": retrieval_head,
    "headkv": headkv,
    "qrhead": qrhead,
    "compresskv": compresskv,
    "core": core,
    "locos-json": locos_json,
}
FORMATS = (*FILE_FORMATS, *KV_FORMATS)


def _score_lists(run: Run, selection: Selection) -> tuple[dict[str, object], list[str], str]:
    """For each head a list whose mean is its score, the ids of the trials in it, and the advice.

    A detector whose trials the run does not all store, as on a further probe set,
    gets lists of one number, its mean, and no ids.
    """
    scores, advice = selection.scores, _take_top(selection)
    rows = run.trial_scores(scores.detector)
    counted = np.flatnonzero(~np.isnan(rows).any(axis=1))
    by_head = np.ascontiguousarray(rows[counted].T, dtype=np.float64)
    # Readers take each list's mean, so rounding must not give them another order than ours.
    if len(counted) == scores.trials and np.array_equal(
        best_first(by_head.mean(axis=1)), best_first(scores.values)
    ):
        shown = [t.id for t in run.trials() if t.passed or len(rows) == run.detection.trials]
        ids = [shown[index] for index in counted]
    else:
        by_head, ids = scores.values[:, None], []
        advice += f" Each list holds one number: the mean over {scores.trials} trials."
    return _by_name(scores.heads, _selected_first(by_head, selection.mask)), ids, advice


def _selected_first(by_head: np.ndarray, selected: np.ndarray) -> np.ndarray:
    """Lower any other head whose mean ties or beats a selected one's, and change nothing else."""
    means = by_head.mean(axis=1)
    ceiling = means[selected].min() - _NEGLIGIBLE * (np.abs(by_head).max() or 1.0)
    too_high = ~selected & (means > ceiling)
    return np.where(too_high[:, None], ceiling, by_head)


def _by_name(heads: Sequence[Head], values: np.ndarray) -> dict[str, object]:
    return dict(zip(map(str, heads), values.tolist(), strict=True))


def _line(content: object) -> str:
    return json.dumps(content) + "\n"


def _take_top(selection: Selection) -> str:
    if selection.cut:
        return f"The file holds every head; its top {len(selection.heads)} are the selected ones."
    return "The file holds every head; its reader takes as many as it needs."
