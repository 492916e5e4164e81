"""Questions, and how their replies are graded."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from locos._probes.probe import Probe
from locos._probes.words import fold
from locos._trials.replies import Stop


@dataclass(frozen=True)
class Task:
    name: str
    probes: list[Probe]
    grade: Callable[[str, Probe], bool]
    max_new_tokens: int
    stop: Stop
    # By probe id, the row as the user gave it, for a grader of their own.
    rows: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)


def with_chance(probes: Sequence[Probe]) -> list[Probe]:
    """The best blind guess gives the commonest answer to every question."""
    counts = Counter(answer for probe in probes for answer in set(map(fold, probe.answers)))
    chance = max(counts.values()) / len(probes)
    return [replace(probe, chance=chance) for probe in probes]
