"""Which heads to ablate: a ranking's best, and the controls to set beside them."""

import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from locos._errors import InputError
from locos._heads import Head, Shape
from locos._run.records import CONTROLS, RANDOM_CONTROLS
from locos._scores import Scores
from locos._settings import AblateSettings

FIRST_SEED = 42
# The controls that depend on a detector's ranking.
FOLLOWING = ("bottom", "layer-random")
# The heads in the top k of both LOCOS and Wu.
CONSENSUS = "consensus"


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
    # The detector whose bottom heads, and whose layers, the controls take.
    reference: str
    # Wu's detector for the consensus: on NIAH, where the run has that.
    wu: str | None

    @classmethod
    def of(
        cls,
        settings: AblateSettings,
        shape: Shape,
        detectors: Sequence[str],
        files: Mapping[str, Sequence[Head]],
    ) -> "HeadPlan":
        wu = next((name for name in ("wu@niah", "wu") if name in detectors), None)
        known = [*detectors, *CONTROLS, *[CONSENSUS] * bool(wu and "locos" in detectors)]
        usual = [name for name in settings.default_heads if name in known]
        if not set(usual) & set(detectors):
            usual.insert(0, detectors[0])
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
        reference = next(name for name in (*names, *usual) if name in detectors)
        return cls(shape, names, sorted(ks), settings.draws, files, reference, wu)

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
        if name == CONSENSUS and self.wu:
            agreed = set(scores(self.wu).top(k))
            return [head for head in scores("locos").top(k) if head in agreed]
        if name not in CONTROLS:
            return scores(name).top(k)
        if name == "bottom":
            return scores(self.reference).bottom(k)
        # One order for every k, so that a draw's sets are nested as the top-k sets are.
        shuffled = rng.sample(self.shape.heads, len(self.shape.heads))
        if name == "random":
            return shuffled[:k]
        top = scores(self.reference).top(k)
        # The top heads themselves are taken only once a layer has no others left.
        shuffled.sort(key=lambda head: head in top)
        pools = {at.layer: [head for head in shuffled if head.layer == at.layer] for at in top}
        return [pools[head.layer].pop(0) for head in top]
