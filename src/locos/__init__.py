"""Find a language model's retrieval heads, prove them by ablation, and put them to use."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

from locos._detectors import Detector
from locos._errors import InputError, LocosError, UnsupportedModelError
from locos._heads import Head

if TYPE_CHECKING:
    from locos._ablate.blocks import ablated, blinded, scaled
    from locos._ablate.evaluation import Evaluation, evaluate
    from locos._cache.job import CompressionResult, compress, compressed
    from locos._cite.explain import Explanation, explain
    from locos._cite.job import cite
    from locos._cite.records import Citations
    from locos._compare import compare
    from locos._detect.job import detect
    from locos._detect.paths import Paths, paths
    from locos._detect.trace import Trace, trace
    from locos._export.reading import load_heads
    from locos._run.folder import load_scores
    from locos._run.scores import Scores

__version__ = "0.2.0"

__all__ = [
    "Citations",
    "CompressionResult",
    "Detector",
    "Evaluation",
    "Explanation",
    "Head",
    "InputError",
    "LocosError",
    "Paths",
    "Scores",
    "Trace",
    "UnsupportedModelError",
    "__version__",
    "ablated",
    "blinded",
    "cite",
    "compare",
    "compress",
    "compressed",
    "detect",
    "evaluate",
    "explain",
    "load_heads",
    "load_scores",
    "paths",
    "scaled",
    "trace",
]

# Imported on first use: torch takes seconds, and `locos --help` should not.
_LAZY = {
    "_ablate.blocks": ("ablated", "blinded", "scaled"),
    "_ablate.evaluation": ("Evaluation", "evaluate"),
    "_cache.job": ("CompressionResult", "compress", "compressed"),
    "_cite.explain": ("Explanation", "explain"),
    "_cite.job": ("cite",),
    "_cite.records": ("Citations",),
    "_compare": ("compare",),
    "_detect.job": ("detect",),
    "_detect.paths": ("Paths", "paths"),
    "_detect.trace": ("Trace", "trace"),
    "_export.reading": ("load_heads",),
    "_run.folder": ("load_scores",),
    "_run.scores": ("Scores",),
}


def __getattr__(name: str) -> object:
    for module, names in _LAZY.items():
        if name in names:
            return getattr(_import_module(f"locos.{module}"), name)
    raise AttributeError(f"module 'locos' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__all__)
