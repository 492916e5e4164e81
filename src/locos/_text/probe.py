"""A probe is one question about a text. Also splits and samples lists of probes."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, TypeVar

Span = tuple[int, int]
Side = Literal["detection", "calibration", "evaluation"]
T = TypeVar("T")

# Calibration's share of the items that are not held out.
_CALIBRATION_SHARE = 1 / 6


@dataclass(frozen=True)
class Framing:
    """The text that surrounds a context in a chat prompt."""

    before: str = ""
    # The question takes the place of the first "{question}".
    after: str = "\n\nQuestion: {question}"
    system: str = ""
    # Few-shot turns, each a question and its answer.
    examples: tuple[tuple[str, str], ...] = ()


@dataclass(frozen=True)
class Probe:
    id: str
    # With a question this is a context, for the chat template; without, a verbatim prompt.
    text: str
    question: str | None
    # The gold first, then its aliases.
    answers: tuple[str, ...]
    # Character offsets into text. Empty in the no-needle control, and in tasks that mark none.
    evidence: tuple[Span, ...]
    # Probes of one group stay on one side of a split and are resampled together.
    group: str
    kind: str = "custom"
    # The first words of the reply, supplied to the model.
    reply: str = ""
    # Distractors, such as the other needles' answers. An output that also names one is wrong.
    rivals: tuple[str, ...] = ()
    # The accuracy of an informed guess, where that is known.
    chance: float | None = None
    framing: Framing = Framing()
    # The part of the evidence that Wu's detector scores, if that is not all of it.
    phrase: tuple[Span, ...] = ()

    @property
    def depth(self) -> float:
        """Where the evidence starts in the text, from 0 to 1."""
        first, last = self.evidence[0]
        return first / max(len(self.text) - (last - first), 1)


def split(items: list[T], holdout: float) -> dict[Side, list[T]]:
    """Three disjoint parts. With too few items, calibration uses those of detection."""
    held = min(max(round(len(items) * holdout), 1), len(items) - 1) if holdout else 0
    kept = len(items) - held
    calibrating = max(round(kept * _CALIBRATION_SHARE), 1) if held and kept > 2 else 0
    detection, calibration = items[: kept - calibrating], items[kept - calibrating : kept]
    return {
        "detection": detection,
        "calibration": calibration or detection,
        "evaluation": items[kept:],
    }


def scrambled(items: Sequence[T], key: Callable[[T], str] = str, salt: object = "") -> list[T]:
    """A shuffle by hash, which depends only on the items and the salt, not on their order."""
    return sorted(items, key=lambda item: hashlib.sha256(f"{salt}{key(item)}".encode()).digest())


def split_rows(probes: Sequence[Probe], holdout: float, seed: int) -> dict[Side, list[Probe]]:
    """Split the user's probes by group. Each side keeps the file's order."""
    groups = scrambled(list({probe.group for probe in probes}), salt=seed)
    sides = {side: set(part) for side, part in split(groups, holdout).items()}
    return {side: [probe for probe in probes if probe.group in own] for side, own in sides.items()}


def sampled(probes: Sequence[Probe], trials: int | None, seed: int) -> list[Probe]:
    """One probe of each group before a second of any. A larger sample holds a smaller one."""
    groups = defaultdict(list)
    for probe in scrambled(probes, lambda probe: probe.id, f"{seed}-rows"):
        groups[probe.group].append(probe.id)
    order = scrambled(list(groups), salt=f"{seed}-groups")
    rank_in_group = {name: rank for group in order for rank, name in enumerate(groups[group])}
    chosen = set(sorted(rank_in_group, key=rank_in_group.__getitem__)[:trials])
    return [probe for probe in probes if probe.id in chosen]


def without_evidence(probes: Sequence[Probe]) -> list[Probe]:
    """The no-needle control: the same questions, with all evidence cut out of their texts."""
    spans: dict[str, set[Span]] = {}
    for probe in probes:
        spans.setdefault(probe.text, set()).update(probe.evidence)
    texts = {text: _without_spans(text, sorted(own)) for text, own in spans.items()}
    return [replace(probe, text=texts[probe.text], evidence=(), phrase=()) for probe in probes]


def shortened(probe: Probe, excess: int, measure: Callable[[str], int]) -> Probe:
    """Cut ``excess`` tokens or more, if it can: the longest paragraphs that hold no evidence."""
    text, cut = probe.text, list[Span]()
    paragraphs = [found.span() for found in re.finditer(r"(?s).+?(?:\n\n|\Z)", text)]
    for start, end in sorted(paragraphs, key=lambda span: span[0] - span[1]):
        is_spare = probe.evidence and all(b <= start or a >= end for a, b in probe.evidence)
        if excess > 0 and is_spare:
            cut.append((start, end))
            excess -= measure(text[start:end])

    def moved(at: int) -> int:
        return at - sum(end - start for start, end in cut if end <= at)

    evidence = tuple((moved(start), moved(end)) for start, end in probe.evidence)
    return replace(probe, text=_without_spans(text, sorted(cut)).rstrip(), evidence=evidence)


def _without_spans(text: str, spans: list[Span]) -> str:
    kept, at = "", 0
    for start, end in spans:
        kept += text[at:start]
        at = max(at, end)
        if kept.endswith(" ") and text[at : at + 1] == " ":
            at += 1
    return kept + text[at:] or " "
