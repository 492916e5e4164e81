"""A smaller KV cache from Python: find a budget, and generate with it."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path, PurePath
from typing import Any

from locos._api.editing import query_heads
from locos._api.evaluation import Ranking
from locos._errors import InputError, python_call, warn
from locos._experiments.compression.prompts import Prompts, default_source
from locos._experiments.compression.study import OWN_RANKINGS, CompressionStudy, Findings
from locos._experiments.runner import Runner
from locos._export.reading import (
    ranked_kv_heads,
    ranking_of_folder,
    ranking_of_run,
    ranking_of_study,
)
from locos._export.writing import export_ranking
from locos._heads import Head, Shape
from locos._kv import KVRanking, kv_order
from locos._model.anatomy import unwrap
from locos._model.checks import verified
from locos._model.compressed_cache import checked_layers, compressing, only_block
from locos._model.remembering import moved
from locos._probes.files import Rows
from locos._progress import silent, visible
from locos._run.folder import MANIFEST, Run
from locos._run.records import FISHER, INTACT
from locos._scores import Scores
from locos._settings import CompressSettings


@dataclass(frozen=True, eq=False, repr=False)
class CompressionResult:
    """What each budget costs and saves. ``locos.compressed`` takes it as it is."""

    _findings: Findings
    _model: str
    _shape: Shape

    @property
    def recommendation(self) -> str:
        return self._findings.summary.recommendation

    def to_table(self) -> list[dict[str, Any]]:
        """The rows of compression.csv: bytes, accuracy and the bound on its loss."""
        return [row.model_dump() for row in self._findings.accuracy]

    def divergence(self) -> list[dict[str, Any]]:
        """The rows of divergence.csv: KL and top-token agreement with the full cache."""
        return [row.model_dump() for row in self._findings.divergence]

    def save(self, folder: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write the ranking and its recommendation as a DuoAttention folder."""
        ranking, path = ranking_of_study(self._findings.summary), Path(folder)
        export_ranking(self._model, self._shape, ranking, "duoattention", path, overwrite=overwrite)

    def __repr__(self) -> str:
        from locos._report.compression import tables
        from locos._report.terminal import tables_text

        return tables_text(tables(*self._findings))


@python_call()
def compress(
    model: Any,
    tokenizer: Any,
    prompts: str | os.PathLike[str] | Iterable[str | Mapping[str, Any]] | None = None,
    *,
    rivals: Mapping[str, Ranking] | None = None,
    tasks: Sequence[str | os.PathLike[str]] | str | None = None,
    budgets: Sequence[float] | float | None = None,
    sink: int | None = None,
    recent: int | None = None,
    length: int | None = None,
    trials: int | None = None,
    calibration_trials: int | None = None,
    hold: float | None = None,
    max_new_tokens: int | None = None,
    long_reply: int | None = None,
    project_length: int | None = None,
    project_batch: int | None = None,
    progress: bool = True,
) -> CompressionResult:
    """Rank the KV heads by how much they need the whole context, and test each budget.

    ``prompts`` is a file, rows or texts to calibrate on; they need no answers. ``rivals`` are
    further rankings of query heads to measure. The other options are those of ``locos compress``.
    """
    named = [tasks] if isinstance(tasks, str | os.PathLike) else tasks or ()
    settings = CompressSettings.of(
        tasks=[os.fspath(task) for task in named],
        budgets=[budgets] if isinstance(budgets, float) else budgets,
        sink=sink,
        recent=recent,
        length=length,
        trials=trials,
        calibration_trials=calibration_trials,
        hold=hold,
        max_new_tokens=max_new_tokens,
        long_reply=long_reply,
        project_length=project_length,
        project_batch=project_batch,
    )
    if taken := {*OWN_RANKINGS, INTACT} & {*(rivals or ())}:
        raise InputError(f"A rival cannot be called {min(taken)}.")
    with verified(model) as engine:
        runner, shape = (
            Runner.of(engine, tokenizer, visible if progress else silent),
            engine.anatomy.shape,
        )
        given = {name: _kv_heads(name, each, shape) for name, each in (rivals or {}).items()}
        asked = Prompts.of(settings, default_source(settings), runner.encoder(), _traffic(prompts))
        study = CompressionStudy(settings, asked, {FISHER: None, **given, "random": None})
        return CompressionResult(study.run(runner), engine.tap.model.name_or_path or "", shape)


@contextmanager
def compressed(
    model: Any, source: str | os.PathLike[str] | CompressionResult, keep: float | None = None
) -> Iterator[Any]:
    """Within the block, most KV heads hold only the first and the latest tokens of a text.

    ``source`` is a run, a DuoAttention folder, or what ``locos.compress`` returned. ``keep`` is
    the share of the KV heads with a full cache; by default, what the source recommends.
    A prompt is read with full attention, and its cache is then trimmed.
    """
    with only_block(model):
        with verified(model, decodes=False) as engine:
            inner = unwrap(model)
            anatomy = moved(engine.anatomy, engine.tap.model, inner)
            ranking, name = _ranking(source, anatomy.shape), inner.name_or_path
            budget, cached = ranking.budget(anatomy.shape, keep), checked_layers(engine)
        if name and ranking.model and PurePath(name).name != PurePath(ranking.model).name:
            warn(f"The ranking is that of {ranking.model}, not of {name}.")
        with compressing(inner, anatomy.layers, cached, budget):
            yield model


def _ranking(source: Any, shape: Shape) -> KVRanking:
    if isinstance(source, CompressionResult):
        ranking, name, own = (
            ranking_of_study(source._findings.summary),
            source._model,
            source._shape,
        )
    elif not isinstance(source, str | os.PathLike):
        raise InputError("Give a run, a DuoAttention folder, or the result of locos.compress.")
    elif (Path(source) / MANIFEST).exists():
        run = Run.open(Path(source))
        ranking, name, own = ranking_of_run(run), run.manifest.model.name, run.manifest.model.shape
    else:
        return ranking_of_folder(Path(source), shape)
    if own != shape:
        raise InputError(f"The ranking is for a model of {own}, but this one has {shape}.")
    return replace(ranking, model=name)


def _kv_heads(name: str, ranking: Ranking, shape: Shape) -> list[Head]:
    if isinstance(ranking, Scores):
        if ranking._shape != shape:
            raise InputError(f"{name} is for a model of {ranking._shape}, but this has {shape}.")
        return ranked_kv_heads(ranking)
    heads = query_heads(ranking)
    for head in heads:
        shape.require(head)
    return kv_order(heads, shape)


def _traffic(prompts: Any) -> Path | Rows | None:
    if prompts is None:
        return None
    if isinstance(prompts, str | os.PathLike):
        return Path(prompts)
    if isinstance(prompts, Mapping) or hasattr(prompts, "columns"):
        return prompts
    return [{"prompt": each} if isinstance(each, str) else each for each in prompts]
