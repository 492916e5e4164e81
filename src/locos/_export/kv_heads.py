"""Rankings of KV heads: taken from a run, and read from or written to a DuoAttention folder."""

import json
from collections.abc import Mapping
from dataclasses import replace
from importlib import resources
from pathlib import Path
from typing import Literal

import numpy as np
from pydantic import BaseModel, Field, ValidationError

from locos._data.formats import read_text
from locos._errors import InputError
from locos._export.reading import PATTERN_FILE, read_heads
from locos._export.writing import Export
from locos._files import first_bytes, has_checksum, staged_folder, write_with_checksum
from locos._heads import EXACT, Head, KVRanking, Shape, as_head, kv_order
from locos._run.folder import Run
from locos._run.outputs import require_replaceable
from locos._run.records import Compression, ModelInfo
from locos._run.scores import Scores, Selection, kv_scores, layer_grid, select
from locos._stats import best_first_at_random

CONFIG_FILE = "config.json"
# A kvpress folder is a DuoAttention folder plus this file, which loads it.
PRESS_FILE = "locos_press.py"
KV_FORMATS = ("duoattention", "kvpress")
SAVES_NOTHING = "Every KV head keeps a full cache in it, so it saves nothing."


class _PatternConfig(BaseModel):
    """The fields of a DuoAttention folder's config.json that we read."""

    sink_size: int = Field(ge=0)
    recent_size: int = Field(ge=0)
    # Used only if locos exported the folder.
    sparsity: float | None = Field(default=None, ge=0, le=1)
    exported_by: str = ""
    model_name: str | None = None
    bits: Literal[4, 8, 16] = 16
    prefill_chunk: int | None = Field(default=None, gt=0)


def ranking_of_study(study: Compression, name: str | None = None) -> KVRanking:
    """One of a compression study's rankings. Only its default one has a recommended size."""
    name = name or study.default_ranking or ""
    count = study.best_full_kv_heads if name == study.default_ranking else None
    heads = [*map(as_head, study.rankings[name])]
    ranking = KVRanking(name, heads, study.sink, study.recent, count, study.recommendation)
    return replace(ranking, bits=study.best_bits, chunk=study.prefill_chunk)


def ranking_of_run(run: Run) -> KVRanking:
    """The ranking that ``compress`` recommends. A study of format 1 stored none."""
    if (study := run.manifest.compression) is None:
        raise InputError(
            f"{run.path} has no plan for the cache, and a detector's heads are not the only ones "
            f"that need their context. Make a plan with `locos compress {run.path}`."
        )
    if study.rankings:
        return ranking_of_study(study)
    advice = f"{run.path} has no recommendation for the cache size: `locos compress` makes one."
    heads = ranked_kv_heads(run.scores(run.main_detector))
    return KVRanking(run.main_detector, heads, study.sink, study.recent, advice=advice)


def ranking_of_folder(folder: Path, shape: Shape) -> KVRanking:
    if not (folder / PATTERN_FILE).is_file() or not (folder / CONFIG_FILE).is_file():
        raise InputError(
            f"{folder} is neither a run nor a DuoAttention folder, which holds {PATTERN_FILE} and "
            f"{CONFIG_FILE}."
        )
    heads = kv_order(read_heads(folder, shape), shape)
    try:
        config = _PatternConfig.model_validate(json.loads(read_text(folder / CONFIG_FILE)))
    except (ValidationError, json.JSONDecodeError) as error:
        raise InputError(
            f"{folder / CONFIG_FILE} must be JSON with a sink_size and a recent_size of 0 or more."
        ) from error
    count = None
    if config.exported_by and config.sparsity is not None:
        # Sparsity is a share of the whole grid, including layers that have no attention.
        count = round((1 - config.sparsity) * shape.layers * max(shape.kv_heads))
    advice = f"{folder} does not say how many KV heads to keep."
    window = config.sink_size, config.recent_size
    ranking = KVRanking(str(folder), heads, *window, count, advice, config.model_name or "")
    return replace(ranking, bits=config.bits, chunk=config.prefill_chunk)


def ranked_kv_heads(scores: Scores) -> list[Head]:
    """A KV head ranks where the best of its query heads does. Ties are in a random order."""
    reduced = kv_scores(scores, scores._shape, "max")
    return [reduced.heads[index] for index in best_first_at_random(reduced.values, scores.detector)]


def has_ties(scores: Scores) -> bool:
    return len(set(kv_scores(scores, scores._shape, "max").values)) < sum(scores._shape.kv_heads)


def export_ranking(
    model: ModelInfo,
    ranking: KVRanking,
    format: str,
    path: Path,
    k: int | None = None,
    fraction: float | None = None,
    overwrite: bool = False,
) -> Export:
    """Write a ranking of KV heads. Without ``k`` or ``fraction``, select those it recommends."""
    # Make up scores that reproduce the order. Unranked heads get 0.
    places = {head: len(ranking.heads) - at for at, head in enumerate(ranking.heads)}
    values = np.array([float(places.get(head, 0)) for head in model.shape.kv.heads])
    no_bound = np.full(len(values), np.nan)
    scores = Scores(ranking.name, model.shape.kv, values, no_bound, no_bound, 0)
    plan: dict[str, int] = {}
    if k is None and fraction is None and ranking.recommended is not None:
        unranked = [head for head in scores.heads if head not in places]
        selection = Selection(scores, [*ranking.heads, *unranked][: ranking.recommended], True)
        plan |= {"bits": ranking.bits} if ranking.bits != EXACT else {}
        plan |= {"prefill_chunk": ranking.chunk} if ranking.chunk else {}
    else:
        selection = select(scores, k, fraction, significant=False, unit="KV heads")
    window = ranking.sink, ranking.recent
    return export_folder(model.name, selection, None, window, format, path, overwrite, plan)


def export_folder(
    model: str,
    selection: Selection,
    reducer: str | None,
    window: tuple[int, int],
    format: str,
    path: Path,
    overwrite: bool,
    plan: Mapping[str, int] | None = None,
) -> Export:
    """Write KV heads as a DuoAttention folder. ``window`` is (sink tokens, recent tokens).

    ``plan`` is what the format cannot hold. Only ``locos.compressed`` reads it.
    """
    scores, values = selection.scores, selection.quantiles
    if selection.is_limited:
        # Only the selected heads reach the threshold of 0.5, and the order is kept.
        values = np.where(selection.mask, 0.6, 0.0) + 0.4 * values
    grid = layer_grid(scores, values, scores._shape.layers, 0)
    sparsity = 1 - len(selection.heads) / grid.size if selection.is_limited else None
    config = {
        "sink_size": window[0],
        "recent_size": max(window[1], 1),
        "sparsity": sparsity,
        "threshold": 0.5,
        "reducer": reducer,
        "detector": scores.detector,
        "model_name": model,
        "exported_by": "locos",
        **(plan or {}),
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
    keeps_all = selection.is_limited and len(selection.heads) == len(values)
    advice = SAVES_NOTHING if keeps_all else _advice(format, sparsity)
    if plan:
        lost = " or ".join(f"{name} ({value})" for name, value in plan.items())
        advice += (
            f" This format cannot hold the plan's {lost}, which only locos.compressed applies."
        )
    if not window[1]:
        advice += " It cannot hold a window of 0 recent tokens, so it has 1."
    return Export(scores.detector, selection.heads, len(values), reducer, advice)


def _advice(format: str, sparsity: float | None) -> str:
    if format == "kvpress" and sparsity is None:
        return f"LocosPress(head_compression_ratio=R) from {PRESS_FILE} streams a share R."
    if format == "kvpress":
        return f"LocosPress() from {PRESS_FILE} keeps a full cache for exactly these."
    if sparsity is None:
        return "Give DuoAttention a sparsity: that share of the KV heads will stream."
    return f"With sparsity {sparsity}, DuoAttention keeps a full cache for exactly these."
