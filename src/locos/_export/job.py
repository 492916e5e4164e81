"""The export job: a run's heads in another tool's format, or a model with them ablated.

Only a checkpoint needs the model, so torch is imported for that alone.
"""

from dataclasses import dataclass, replace
from pathlib import Path

from locos._errors import InputError
from locos._export.kv_heads import KV_FORMATS, export_folder, export_ranking, ranking_of_study
from locos._export.writing import FILE_FORMATS, Export, export_file
from locos._heads import Head
from locos._names import Ablation
from locos._options import RECENT, SINK, ExportSettings, Options
from locos._run.folder import Run
from locos._run.outputs import require_replaceable
from locos._run.scores import kv_scores, select

# Every format but "checkpoint".
FORMATS = (*FILE_FORMATS, *KV_FORMATS)
_CHECKPOINT_OPTIONS = {"mode", "isolate"}
_KV_OPTIONS = {"reducer", "sink", "recent"}


@dataclass(frozen=True)
class Checkpoint:
    """What was written for --format checkpoint."""

    mode: str
    # The ablated heads, best first.
    selected: list[Head]
    # Whether attention biases had to be switched on to hold the mean activations.
    added_biases: bool


def run_export(
    run: Run,
    format: str,
    output: Path,
    settings: ExportSettings,
    loading: Options,
    overwrite: bool,
) -> Export | Checkpoint:
    if format == "checkpoint":
        return _checkpoint(run, output, settings, loading, overwrite)
    if loading or settings.model_fields_set & _CHECKPOINT_OPTIONS:
        raise InputError(
            "--mode, --raw-query and the model's options apply to --format checkpoint only."
        )
    if format not in FORMATS:
        raise InputError(
            f"There is no format {format!r}; choose one of {', '.join(FORMATS)}, checkpoint."
        )
    if format in KV_FORMATS:
        return _kv_heads(run, format, output, settings, overwrite)
    scores = run.scores(settings.detector or run.main_detector)
    if settings.model_fields_set & _KV_OPTIONS:
        raise InputError(
            f"A reducer, sink or recent size applies to {' and '.join(KV_FORMATS)}, "
            f"not to {format}. Leave it out."
        )
    selection = select(scores, settings.k, settings.fraction, settings.significant)
    return export_file(run, selection, format, output, overwrite)


def _kv_heads(
    run: Run, format: str, path: Path, settings: ExportSettings, overwrite: bool
) -> Export:
    """Export a ranking that ``compress`` stored, unless the settings need a detector's scores."""
    model, study = run.manifest.model, run.manifest.compression
    k, fraction, detector = settings.k, settings.fraction, settings.detector
    measured = (study.sink, study.recent) if study else (SINK, RECENT)
    sink = measured[0] if settings.sink is None else settings.sink
    recent = measured[1] if settings.recent is None else settings.recent
    if sink < 0 or (recent < 1 and recent != measured[1]):
        raise InputError(
            f"A streaming head keeps 0 or more sink tokens and 1 or more recent ones, "
            f"not {sink} and {recent}."
        )
    reducer = settings.reducer
    if study and reducer is None and not settings.significant:
        name = detector or study.default_ranking
        if name in study.rankings and detector not in run.detection.detectors:
            ranking = ranking_of_study(study, name)
            if (sink, recent) != measured:
                # The recommendation holds only for the window that it was measured with.
                ranking = replace(ranking, sink=sink, recent=recent, recommended=None)
            return export_ranking(model, ranking, format, path, k, fraction, overwrite)
    reducer = "max" if reducer is None else reducer
    scores = kv_scores(run.scores(detector or run.main_detector), model.shape, reducer)
    selection = select(scores, k, fraction, settings.significant, unit="KV heads")
    return export_folder(model.name, selection, reducer, (sink, recent), format, path, overwrite)


def _checkpoint(
    run: Run, output: Path, settings: ExportSettings, loading: Options, overwrite: bool
) -> Checkpoint:
    from locos._model.checkpoint import is_checkpoint, write_checkpoint
    from locos._run.workspace import workspace

    if settings.model_fields_set & _KV_OPTIONS:
        raise InputError("--reducer, --sink and --recent do not apply to a checkpoint.")
    scores = run.scores(settings.detector or run.main_detector)
    selection = select(scores, settings.k, settings.fraction, settings.significant)
    if not selection.is_limited:
        raise InputError("Say which heads to ablate: --k, --fraction or --significant.")
    ablation = Ablation(tuple(selection.heads), settings.mode, isolate=settings.isolate)
    inputs = [run.path, loading.get("name")]
    require_replaceable(output, is_checkpoint, overwrite, inputs, folder=True)
    note = {"model": run.manifest.model.name, "revision": run.manifest.model.revision}
    with workspace(run.path, loading) as space:
        source, runner = space.source, space.load_runner()
        encoder = space.encoder(thinks=source.settings.thinking)
        added_biases = write_checkpoint(
            runner.engine,
            runner.tokenizer,
            ablation,
            lambda: runner.means(source.calibration(encoder), ablation),
            note,
            output,
        )
    return Checkpoint(ablation.label, selection.heads, added_biases)
