"""Exporting a run's heads for another tool."""

from dataclasses import dataclass, replace
from pathlib import Path

from locos._errors import InputError
from locos._export.formats import CONFIG_FILE, FILE_FORMATS, KV_FORMATS
from locos._export.patterns import as_scores, ranking_of_study
from locos._files import first_bytes, has_checksum, staged_folder, write_atomic, write_with_checksum
from locos._heads import Head, Shape
from locos._kv import KVRanking
from locos._run.claiming import require_replaceable
from locos._run.folder import Run
from locos._selection import Selection, kv_scores, select
from locos._settings import RECENT, SINK

FORMATS = (*FILE_FORMATS, *KV_FORMATS)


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
    the sizes that the run's compression was measured with. Its recommendation is the default.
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
        files, advice = KV_FORMATS[format](
            model.name, selection, reducer, *_window(run, sink, recent)
        )
        _save_folder(path, files, overwrite, model.name)
    elif (reducer, sink, recent) == (None, None, None):
        selection = select(scores, k, fraction, significant)
        text, advice = FILE_FORMATS[format](run, selection)
        require_replaceable(path, lambda f: _is_export(f, text.encode()), overwrite, [model.name])
        write_with_checksum(path, text.encode())
    else:
        raise InputError(
            f"A reducer, sink or recent size applies to {' and '.join(KV_FORMATS)}, "
            f"not to {format}. Leave it out."
        )
    return Export(path, format, detector, selection.heads, len(scores.values), reducer, advice)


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
    """Without ``k`` or ``fraction``, the heads that it recommends are selected."""
    scores = as_scores(ranking, shape)
    if k is None and fraction is None and ranking.recommended is not None:
        selection = Selection(scores, scores.top(ranking.recommended), cut=True)
    else:
        selection = select(scores, k, fraction, significant=False, unit="KV heads")
    files, advice = KV_FORMATS[format](model, selection, None, ranking.sink, ranking.recent)
    _save_folder(path, files, overwrite, model)
    return Export(path, format, ranking.name, selection.heads, len(scores.values), None, advice)


def _save_folder(path: Path, files: dict[str, str], overwrite: bool, model: str) -> None:
    def is_export(folder: Path) -> bool:
        return b'"exported_by": "locos"' in first_bytes(folder / CONFIG_FILE)

    require_replaceable(path, is_export, overwrite, [model], folder=True)
    with staged_folder(path) as staged:
        for name, text in files.items():
            write_atomic(staged / name, text)


def _is_export(file: Path, content: bytes) -> bool:
    """A format proves nothing: a published file of heads may have the same."""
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
