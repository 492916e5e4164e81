"""The detectors' names, known without importing torch."""

from collections.abc import Sequence
from typing import Literal, get_args

Detector = Literal[
    "locos",
    "attention",
    "dla",
    "wu",
    "wu-strict",
    "contrastive",
    "window",
    "headkv-r2",
    "srh",
    "qr",
    "locos-exact",
    "locos-lens",
    "locos-total",
    "patching",
    "atp",
    "needle-phi",
    "answer-phi",
]

DEFAULT_DETECTORS: tuple[Detector, ...] = ("locos", "attention", "dla", "wu")
# They take passes of their own over a corrupted prompt.
CAUSAL: tuple[Detector, ...] = ("patching", "atp")
# It takes a backward pass over the rows from the question to the answer.
TOTAL: Detector = "locos-total"
# Parts of the LOCOS score, for analysis rather than for ranking heads.
MEASURES: tuple[Detector, ...] = ("needle-phi", "answer-phi")
# What "all" means. Of these, locos-lens needs a lens, and qr needs probes with a question.
ONE_PASS: tuple[Detector, ...] = tuple(
    name for name in get_args(Detector) if name not in (*CAUSAL, TOTAL, *MEASURES)
)


def rankers(detectors: Sequence[str]) -> list[str]:
    return [name for name in detectors if name.partition("@")[0] not in MEASURES]


def main_of(detectors: Sequence[str]) -> str | None:
    """The ranking that is meant where none is named."""
    return "locos" if "locos" in detectors else next(iter(rankers(detectors)), None)
