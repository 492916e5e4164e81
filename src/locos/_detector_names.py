"""The detectors' names, known without importing torch."""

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
    "patching",
    "atp",
    "needle-phi",
    "answer-phi",
]

DEFAULT_DETECTORS: tuple[Detector, ...] = ("locos", "attention", "dla", "wu")
# They take passes of their own over a corrupted prompt.
CAUSAL: tuple[Detector, ...] = ("patching", "atp")
# Parts of the LOCOS score, for analysis rather than for ranking heads.
MEASURES: tuple[Detector, ...] = ("needle-phi", "answer-phi")
# What "all" means. Of these, locos-lens needs a lens, and qr needs probes with a question.
ONE_PASS: tuple[Detector, ...] = tuple(
    name for name in get_args(Detector) if name not in CAUSAL + MEASURES
)
