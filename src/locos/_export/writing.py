"""Exporting a run's heads for another tool."""

from dataclasses import dataclass
from pathlib import Path

from locos._errors import InputError
from locos._export.destination import save
from locos._export.formats import FILE_FORMATS, KV_FORMATS
from locos._heads import Head
from locos._run.folder import Run
from locos._selection import kv_scores, select
from locos._settings import RECENT, SINK

FORMATS = (*FILE_FORMATS, *KV_FORMATS)


@dataclass(frozen=True)
class Export:
    """What was written. With a ``reducer``, ``selected`` and ``total`` count KV heads."""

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
) -> Export:
    """Write one detector's heads, by default those of ``locos`` or else of the run's first.

    In a KV format, ``k`` and ``fraction`` count KV heads, and ``sink`` and ``recent`` default to
    the sizes that the run's compression was measured with.
    """
    if format not in FORMATS:
        raise InputError(f"There is no format {format!r}; choose one of {', '.join(FORMATS)}.")
    detector = detector or run.main_detector
    scores = run.scores(detector)

    content: str | dict[str, str]
    if format in KV_FORMATS:
        reducer = "max" if reducer is None else reducer
        scores = kv_scores(scores, run.manifest.model.shape, reducer)
        selection = select(scores, k, fraction, significant, unit="KV heads")
        content, advice = KV_FORMATS[format](run, selection, reducer, *_window(run, sink, recent))
    elif (reducer, sink, recent) == (None, None, None):
        selection = select(scores, k, fraction, significant)
        content, advice = FILE_FORMATS[format](run, selection)
    else:
        raise InputError(
            f"A reducer, sink or recent size applies to {' and '.join(KV_FORMATS)}, "
            f"not to {format}. Leave it out."
        )
    save(path, content)
    return Export(path, format, detector, selection.heads, len(scores.values), reducer, advice)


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
