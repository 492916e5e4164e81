"""The built-in detectors, by name. They are formulas on tensors, and import no torch."""

from collections.abc import Sequence

from locos._detectors import baselines, fitted, locos
from locos._detectors.detector import Detector, Fitted
from locos._names import without_probe_set

__all__ = [
    "DEFAULT_DETECTORS",
    "DETECTORS",
    "Detector",
    "is_fitted",
    "is_joint",
    "main_of",
    "rankers",
]

_FAMILIES = locos.FAMILY, baselines.FAMILY, fitted.FAMILY
DETECTORS: dict[str, Detector] = {each.name: each for family in _FAMILIES for each in family}
DEFAULT_DETECTORS = ("locos", "attention", "dla", "wu")


def is_fitted(name: str) -> bool:
    return isinstance(DETECTORS.get(without_probe_set(name)), Fitted)


def is_joint(name: str) -> bool:
    return isinstance(DETECTORS.get(without_probe_set(name)), fitted.Joint)


def rankers(names: Sequence[str]) -> list[str]:
    """Without the detectors that only measure. Names may be a user's own, or like ``wu@niah``."""
    measures = {name for name, detector in DETECTORS.items() if not detector.ranks}
    return [name for name in names if without_probe_set(name) not in measures]


def main_of(names: Sequence[str]) -> str | None:
    """The default ranking among these: LOCOS, or else the first detector that ranks."""
    return "locos" if "locos" in names else next(iter(rankers(names)), None)
