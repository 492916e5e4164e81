"""Find a language model's retrieval heads, prove them by ablation, and put them to use."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

from locos._detectors import Detector
from locos._errors import InputError, LocosError, UnsupportedModelError
from locos._heads import Head
from locos._version import __version__

if TYPE_CHECKING:
    from locos._api.citing import cite
    from locos._api.compression import CompressionResult, compress, compressed
    from locos._api.editing import ablated, scaled
    from locos._api.evaluation import Evaluation, evaluate
    from locos._api.research import detect, explain, trace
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
    "Citations": "_citations",
    "CompressionResult": "_api.compression",
    "Evaluation": "_api.evaluation",
    "Explanation": "_explanation",
    "Scores": "_scores",
    "Trace": "_trace",
    "ablated": "_api.editing",
    "cite": "_api.citing",
    "compare": "_loaders",
    "compress": "_api.compression",
    "compressed": "_api.compression",
    "detect": "_api.research",
    "evaluate": "_api.evaluation",
    "explain": "_api.research",
    "load_heads": "_loaders",
    "load_scores": "_loaders",
    "scaled": "_api.editing",
    "trace": "_api.research",
}


def __getattr__(name: str) -> object:
    if name not in _LAZY:
        raise AttributeError(f"module 'locos' has no attribute {name!r}")
    return getattr(_import_module(f"locos.{_LAZY[name]}"), name)


def __dir__() -> list[str]:
    return sorted(__all__)
