"""Keeping detection, calibration and evaluation apart."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar

from locos._probes.probe import Probe, Span, Splits

T = TypeVar("T")

# The share of what is not held out that calibration takes.
_CALIBRATION_SHARE = 1 / 6


class Sides(NamedTuple):
    detection: slice
    calibration: slice
    evaluation: slice


def sides(count: int, holdout: float) -> Sides:
    """Three disjoint parts. With too little to part, calibration falls back on detection."""
    held = min(max(round(count * holdout), 1), count - 1) if holdout else 0
    kept = count - held
    calibrating = max(round(kept * _CALIBRATION_SHARE), 1) if held and kept > 2 else 0
    detection = slice(kept - calibrating)
    calibration = slice(kept - calibrating, kept) if calibrating else detection
    return Sides(detection, calibration, slice(kept, count))


def scrambled(items: Sequence[T], key: Callable[[T], str] = str, salt: object = "") -> list[T]:
    """An order that depends on nothing but the items and the salt."""
    return sorted(items, key=lambda item: hashlib.sha256(f"{salt}{key(item)}".encode()).digest())


def split_rows(probes: Sequence[Probe], holdout: float, seed: int) -> Splits:
    """Split the user's probes by group. Each side keeps the file's order."""
    groups = scrambled(list({probe.group for probe in probes}), salt=seed)
    parts = (set(groups[side]) for side in sides(len(groups), holdout))
    return Splits(*([probe for probe in probes if probe.group in part] for part in parts))


def sampled(probes: Sequence[Probe], trials: int | None, seed: int) -> list[Probe]:
    """One probe of each group before a second of any. A larger sample holds a smaller one."""
    groups = defaultdict(list)
    for probe in scrambled(probes, lambda probe: probe.id, f"{seed}-rows"):
        groups[probe.group].append(probe.id)
    spread = (groups[name] for name in scrambled(list(groups), salt=f"{seed}-groups"))
    turns = {name: turn for group in spread for turn, name in enumerate(group)}
    chosen = set(sorted(turns, key=turns.__getitem__)[:trials])
    return [probe for probe in probes if probe.id in chosen]


def without_evidence(probes: Sequence[Probe]) -> list[Probe]:
    """The no-needle control: the same questions, with all evidence cut out of their texts."""
    spans: dict[str, set[Span]] = {}
    for probe in probes:
        spans.setdefault(probe.text, set()).update(probe.evidence)
    texts = {text: _cut(text, sorted(cuts)) for text, cuts in spans.items()}
    return [replace(probe, text=texts[probe.text], evidence=(), phrase=()) for probe in probes]


def _cut(text: str, spans: list[Span]) -> str:
    kept, at = "", 0
    for start, end in spans:
        kept += text[at:start]
        at = max(at, end)
        if kept.endswith(" ") and text[at : at + 1] == " ":
            at += 1
    return kept + text[at:] or " "
