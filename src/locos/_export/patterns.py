"""Rankings of KV heads: from a compression study, a run's detector, or a DuoAttention folder."""

import json
from pathlib import Path

import numpy as np
from pydantic import BaseModel, Field, ValidationError

from locos._errors import InputError
from locos._export.formats import CONFIG_FILE
from locos._export.reading import PATTERN_FILE, load_heads
from locos._heads import Head, Shape, as_head
from locos._kv import KVRanking, kv_order
from locos._probes.formats import read_text
from locos._run.folder import Run
from locos._run.records import Compression
from locos._scores import Scores
from locos._selection import kv_scores
from locos._settings import RECENT, SINK
from locos._stats import best_first_at_random


class _PatternConfig(BaseModel):
    sink_size: int = Field(ge=0)
    recent_size: int = Field(ge=0)
    # Only our own exports have a sparsity to go by.
    sparsity: float | None = Field(default=None, ge=0, le=1)
    exported_by: str = ""
    model_name: str | None = None


def ranking_of_study(study: Compression, name: str | None = None) -> KVRanking:
    name = name or study.default_ranking or ""
    count = study.best_full_kv_heads if name == study.default_ranking else None
    heads = [*map(as_head, study.rankings[name])]
    return KVRanking(name, heads, study.sink, study.recent, count, study.recommendation)


def ranking_of_run(run: Run) -> KVRanking:
    study = run.manifest.compression
    if study is not None and study.rankings:
        return ranking_of_study(study)
    window = (study.sink, study.recent) if study else (SINK, RECENT)
    advice = f"{run.path} has no recommendation that rests on a bound: `locos compress` makes one."
    name = run.main_detector
    return KVRanking(name, ranked_kv_heads(run.scores(name)), *window, advice=advice)


def ranking_of_folder(folder: Path, shape: Shape) -> KVRanking:
    if not (folder / PATTERN_FILE).is_file() or not (folder / CONFIG_FILE).is_file():
        raise InputError(
            f"{folder} is neither a run nor a DuoAttention folder, which holds {PATTERN_FILE} and "
            f"{CONFIG_FILE}."
        )
    heads = kv_order(load_heads(folder, shape), shape)
    try:
        config = _PatternConfig.model_validate(json.loads(read_text(folder / CONFIG_FILE)))
    except (ValidationError, json.JSONDecodeError) as error:
        raise InputError(
            f"{folder / CONFIG_FILE} must be JSON with a sink_size and a recent_size of 0 or more."
        ) from error
    count = None
    if config.exported_by and config.sparsity is not None:
        # The sparsity counts the places of layers without attention too.
        count = round((1 - config.sparsity) * shape.layers * max(shape.kv_heads))
    advice = f"{folder} does not say how many KV heads to keep."
    window = config.sink_size, config.recent_size
    return KVRanking(str(folder), heads, *window, count, advice, config.model_name or "")


def ranked_kv_heads(scores: Scores) -> list[Head]:
    """A KV head ranks where the best of its query heads does. Ties are in a random order."""
    reduced = kv_scores(scores, scores._shape, "max")
    return [reduced.heads[index] for index in best_first_at_random(reduced.values, scores.detector)]


def has_ties(scores: Scores) -> bool:
    return len(set(kv_scores(scores, scores._shape, "max").values)) < sum(scores._shape.kv_heads)


def as_scores(ranking: KVRanking, shape: Shape) -> Scores:
    """Scores that give just this order. A head that it does not rank has 0."""
    places = {head: len(ranking.heads) - at for at, head in enumerate(ranking.heads)}
    values = np.array([float(places.get(head, 0)) for head in shape.kv.heads])
    unknown = np.full(len(values), np.nan)
    return Scores(ranking.name, shape.kv, values, unknown, unknown, 0)
