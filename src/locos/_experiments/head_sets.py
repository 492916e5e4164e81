"""Which heads to ablate: a ranking's best, and the controls to set beside them."""

import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from locos._errors import InputError
from locos._heads import Head, Shape
from locos._run.records import CONTROLS, INTACT, RANDOM_CONTROLS
from locos._scores import Scores
from locos._settings import AblateSettings

FIRST_SEED = 42
# The controls that depend on a detector's ranking.
FOLLOWING = ("bottom", "layer-random")
# The top k of one ranking that are, or are not, in the top k of another.
_COMBINED = {
    "consensus": ("locos", "wu", True),
    "locos-only": ("locos", "wu", False),
    "wu-only": ("wu", "locos", False),
}
# Names that a detector or a head file cannot have.
RESERVED = (INTACT, *CONTROLS, *_COMBINED)


class HeadSet(NamedTuple):
    name: str
    k: int
    draw: int
    heads: list[Head]


@dataclass(frozen=True)
class HeadPlan:
    """What --heads and --k ask for, checked against the model before any score exists."""

    shape: Shape
    names: Sequence[str]
    ks: Sequence[int]
    draws: int
    files: Mapping[str, Sequence[Head]]
    # The ranking whose bottom heads, and whose layers, the controls take.
    reference: str
    detectors: Sequence[str]

    @classmethod
    def of(
        cls,
        settings: AblateSettings,
        shape: Shape,
        detectors: Sequence[str],
        files: Mapping[str, Sequence[Head]],
    ) -> "HeadPlan":
        combined = [name for name, (*two, _) in _COMBINED.items() if {*two} <= {*detectors}]
        known = [*detectors, *CONTROLS, *combined]
        usual = [name for name in settings.default_heads if name in known]
        if not set(usual) & set(detectors):
            usual[:0] = detectors[:1]
        names = settings.heads or usual
        if unknown := [name for name in names if name not in (*known, *files)]:
            raise InputError(
                f"--heads {unknown[0]} is neither a file nor one of this run's rankings: "
                f"{', '.join(known)}."
            )
        sizes = {"the model": len(shape.heads)} | {name: len(files[name]) for name in files}
        owner, most = min(sizes.items(), key=lambda size: size[1])
        ks = set(settings.k or (k for k in settings.default_k if k <= most))
        # A short list is meant to be ablated whole.
        if not ks or (not settings.k and owner in files and most < max(settings.default_k)):
            ks.add(most)
        if max(ks) > most:
            raise InputError(f"k = {max(ks)}, but {owner} has {most} heads. Lower --k.")
        reference = next((name for name in (*names, *usual) if name in detectors), names[0])
        return cls(shape, names, sorted(ks), settings.draws, files, reference, detectors)

    def sets(self, scores: Callable[[str], Scores]) -> list[HeadSet]:
        return [
            HeadSet(name, k, draw, self._heads(name, k, random.Random(FIRST_SEED + draw), scores))
            for name in self.names
            for k in self.ks
            for draw in range(self.draws if name in RANDOM_CONTROLS else 1)
        ]

    def _heads(
        self, name: str, k: int, rng: random.Random, scores: Callable[[str], Scores]
    ) -> list[Head]:
        if name in self.files:
            return list(self.files[name][:k])
        if name in _COMBINED:
            first, second, in_both = _COMBINED[name]
            own, other = (scores(self._as_published(each)).top(k) for each in (first, second))
            return [head for head in own if (head in other) == in_both]
        if name not in CONTROLS:
            return scores(name).top(k)
        if name == "bottom":
            return scores(self.reference).bottom(k)
        # One order for every k, so that a draw's sets are nested as the top-k sets are.
        shuffled = rng.sample(self.shape.heads, len(self.shape.heads))
        if name == "random":
            return shuffled[:k]
        top = self._heads(self.reference, k, rng, scores)
        # The top heads themselves are taken only once a layer has no others left.
        shuffled.sort(key=lambda head: head in top)
        pools = {at.layer: [head for head in shuffled if head.layer == at.layer] for at in top}
        return [pools[head.layer].pop(0) for head in top]

    def _as_published(self, detector: str) -> str:
        """The paper sets LOCOS beside Wu's detector on NIAH, so that is taken if the run has it."""
        return "wu@niah" if detector == "wu" and "wu@niah" in self.detectors else detector
