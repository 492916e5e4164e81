"""The part of the Python interface that reads files, and so starts without torch."""

import os
from pathlib import Path
from typing import Any

from locos._export import reading
from locos._run.folder import Run
from locos._scores import Scores


def load_heads(path: str | os.PathLike[str], model: Any = None) -> reading.Ranking:
    """Heads, best first, from a file of any known format.

    With a loaded ``model``, a file for another shape is refused and KV heads become query heads.
    """
    if model is None:
        return reading.load_heads(path)
    from locos._api.research import shape_of

    return reading.load_heads(path, shape_of(model))


def load_scores(run: str | os.PathLike[str], detector: str | None = None) -> Scores:
    """One detector's scores from a run folder: by default those of locos."""
    opened = Run.open(Path(run))
    return opened.scores(detector or opened.main_detector)
