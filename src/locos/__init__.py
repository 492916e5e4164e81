"""Find a language model's retrieval heads, prove them by ablation, and put them to use."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

from locos._detectors import Detector
from locos._errors import InputError, LocosError, UnsupportedModelError
from locos._heads import Head
from locos._version import __version__

if TYPE_CHECKING:
    from locos._api.ablate import Evaluation, evaluate
    from locos._api.cite import cite
    from locos._api.compress import CompressionResult, compress, compressed
    from locos._api.detect import detect
    from locos._api.editing import ablated, scaled
    from locos._api.explain import explain, trace
    from locos._citations import Citations
    from locos._explanation import Explanation
    from locos._loaders import compare, load_heads, load_scores
    from locos._scores import Scores
    from locos._trace import Trace

__all__ = [
    "Citations",
    "CompressionResult",
    "Detector",
    "Evaluation",
    "Explanation",
    "Head",
    "InputError",
    "LocosError",
    "Scores",
    "Trace",
    "UnsupportedModelError",
    "__version__",
    "ablated",
    "cite",
    "compare",
    "compress",
    "compressed",
    "detect",
    "evaluate",
    "explain",
    "load_heads",
    "load_scores",
    "scaled",
    "trace",
]

# Imported on first use: torch takes seconds, and `locos --help` should not.
_LAZY = {
    "_api.ablate": ("Evaluation", "evaluate"),
    "_api.cite": ("cite",),
    "_api.compress": ("CompressionResult", "compress", "compressed"),
    "_api.detect": ("detect",),
    "_api.editing": ("ablated", "scaled"),
    "_api.explain": ("explain", "trace"),
    "_citations": ("Citations",),
    "_explanation": ("Explanation",),
    "_loaders": ("compare", "load_heads", "load_scores"),
    "_scores": ("Scores",),
    "_trace": ("Trace",),
}


def __getattr__(name: str) -> object:
    for module, names in _LAZY.items():
        if name in names:
            return getattr(_import_module(f"locos.{module}"), name)
    raise AttributeError(f"module 'locos' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__all__)
