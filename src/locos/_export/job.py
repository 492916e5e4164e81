"""The export job: a run's heads in another tool's format, or a model with them ablated.

Only a checkpoint needs the model, so torch is imported for that alone.
"""

from dataclasses import dataclass
from pathlib import Path

from locos._errors import InputError
from locos._export.writing import Export, export_heads
from locos._heads import Head
from locos._names import Ablation
from locos._options import ExportSettings, Options
from locos._run.folder import Run
from locos._run.outputs import require_replaceable
from locos._run.scores import select

_FOR_CHECKPOINT, _FOR_KV_HEADS = {"mode", "isolate"}, {"reducer", "sink", "recent"}


@dataclass(frozen=True)
class Checkpoint:
    mode: str
    # The ablated heads, best first.
    selected: list[Head]
    # Attention biases had to be switched on, to hold the means.
    added_biases: bool


def run_export(
    path: Path,
    format: str,
    output: Path,
    settings: ExportSettings,
    loading: Options,
    overwrite: bool,
) -> Export | Checkpoint:
    if format == "checkpoint":
        return _checkpoint(path, output, settings, loading, overwrite)
    if loading or settings.model_fields_set & _FOR_CHECKPOINT:
        raise InputError(
            "--mode, --raw-query and the model's options apply to --format checkpoint only."
        )
    options = settings.model_dump(exclude=_FOR_CHECKPOINT)
    return export_heads(Run.open(path), format, path=output, overwrite=overwrite, **options)


def _checkpoint(
    path: Path, output: Path, settings: ExportSettings, loading: Options, overwrite: bool
) -> Checkpoint:
    from locos._model.checkpoint import is_checkpoint, write_checkpoint
    from locos._model.loading import quieten
    from locos._run.workspace import workspace

    if settings.model_fields_set & _FOR_KV_HEADS:
        raise InputError("--reducer, --sink and --recent do not apply to a checkpoint.")
    run = Run.open(path)
    scores = run.scores(settings.detector or run.main_detector)
    selection = select(scores, settings.k, settings.fraction, settings.significant)
    if not selection.cut:
        raise InputError("Say which heads to ablate: --k, --fraction or --significant.")
    ablation = Ablation(tuple(selection.heads), settings.mode, isolate=settings.isolate)
    require_replaceable(output, is_checkpoint, overwrite, [path, loading.get("name")], folder=True)
    note = {"model": run.manifest.model.name, "revision": run.manifest.model.revision}
    quieten()
    with workspace(path, loading) as space:
        source, runner = space.source, space.load_runner()
        encoder = space.encoder(thinks=source.settings.thinking)
        biased = write_checkpoint(
            runner.engine,
            runner.tokenizer,
            ablation,
            lambda: runner.means(source.calibration(encoder), ablation),
            note,
            output,
        )
    return Checkpoint(ablation.label, selection.heads, biased)
