"""The part of the Python interface that reads files, and so starts without torch."""

import os
from pathlib import Path
from typing import Any

from locos._comparison import Comparison
from locos._export import reading
from locos._run.folder import Run
from locos._scores import Scores


def load_heads(path: str | os.PathLike[str], model: Any = None) -> reading.Ranking:
    """Heads, best first, from a file of any known format.

    With a loaded ``model``, a file for another shape is refused and KV heads become query heads.
    """
    if model is None:
        return reading.load_heads(path)
    from locos._model.checks import verified

    with verified(model) as engine:
        return reading.load_heads(path, engine.anatomy.shape)


def load_scores(run: str | os.PathLike[str], detector: str | None = None) -> Scores:
    """One detector's scores from a run folder: by default those of locos."""
    opened = Run.open(Path(run))
    return opened.scores(detector or opened.main_detector)


def compare(
    a: Scores | str | os.PathLike[str],
    b: Scores | str | os.PathLike[str],
    k: int = 20,
    *,
    detector: str | None = None,
) -> Comparison:
    """Rank correlation, overlap of the top ``k`` and the heads that moved most, from a to b.

    Each is a ``Scores`` or a run folder, of models of one shape. Without ``detector``, a folder
    gives the detector of the other side, or else that of ``load_scores``.
    """

    def scores(side: Scores | str | os.PathLike[str], default: str | None) -> Scores:
        if isinstance(side, Scores):
            return side[detector] if detector else side
        return load_scores(side, detector or default)

    first = scores(a, b.detector if isinstance(b, Scores) else None)
    return Comparison.of(first, scores(b, first.detector), k)
