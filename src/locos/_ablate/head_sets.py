"""Which heads to ablate: a ranking's best, and the controls to set beside them."""

import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from locos._detectors import main_of
from locos._errors import InputError
from locos._heads import Head, Shape, as_head
from locos._names import COMBINED, CONTROLS, RANDOM_CONTROLS, parse_ranking
from locos._options import AblateSettings
from locos._run.records import AblatedHeads
from locos._run.scores import Scores
from locos._stats import best_first_at_random

FIRST_SEED = 42
# The controls that depend on a ranking.
FOLLOWING = ("bottom", "layer-random")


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
    # By name, k and draw, the sets that a run already holds. Its rows rest on them, so they stay.
    stored: Mapping[tuple[str, int, int], AblatedHeads] = field(default_factory=dict)

    @classmethod
    def of(
        cls,
        settings: AblateSettings,
        shape: Shape,
        detectors: Sequence[str],
        files: Mapping[str, Sequence[Head]],
    ) -> "HeadPlan":
        combined = [name for name, (*two, _) in COMBINED.items() if {*two} <= {*detectors}]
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
        reference = next((name for name in (*names, *usual) if name not in CONTROLS), names[0])
        return cls(shape, names, sorted(ks), settings.draws, files, reference, detectors)

    def in_run(self, follow: str | None, stored: Iterable[AblatedHeads]) -> "HeadPlan":
        """The plan for a run whose `bottom` and `layer-random` controls ``follow`` one ranking.

        Controls that follow another ranking are named after it, as in `bottom:wu`.
        """
        alone = follow in self.detectors and {*self.names} <= {*CONTROLS}
        first = follow if follow and alone else self.reference
        # A file gives the bottom heads only if it ranks every head.
        whole = [n for n, heads in self.files.items() if len(heads) == len(self.shape.heads)]
        rankings = (first, *self.names, follow, main_of(self.detectors), *self.detectors)
        last = next(name for name in rankings if name and name in (*self.detectors, *whole))
        follow = follow or (first if "layer-random" in self.names else last)
        followed = {"bottom": last, "layer-random": first}
        others = {name: f"{name}:{own}" for name, own in followed.items() if own != follow}
        names = [others.get(name, name) for name in self.names]
        known = {(each.heads, each.k, each.draw): each for each in stored}
        return replace(self, names=names, reference=follow, stored=known)

    def probe_sets(self, earlier: Iterable[str]) -> set[str]:
        """The further probe sets behind these rankings and the ``earlier`` ones."""
        names = (self._as_published("wu") if n in COMBINED else n for n in (*self.names, *earlier))
        return {name.rpartition("@")[2] for name in names if "@" in name}

    def sets(self, scores: Callable[[str], Scores]) -> list[AblatedHeads]:
        return [self._set(name, k, draw, scores) for name, k, draw in self.set_names()]

    def set_names(self) -> list[tuple[str, int, int]]:
        """The name, k and draw of each set."""
        return [
            (name, k, draw)
            for name in self.names
            for k in self.ks
            for draw in range(self.draws if parse_ranking(name).control in RANDOM_CONTROLS else 1)
        ]

    def _set(self, name: str, k: int, draw: int, scores: Callable[[str], Scores]) -> AblatedHeads:
        if known := self.stored.get((name, k, draw)):
            return known
        parsed = parse_ranking(name)
        control, followed, tied = parsed.control, parsed.follows or self.reference, 0
        ranking, step = (followed, -1) if control == "bottom" else (name, 1)
        # One order for every k, so that a draw's sets are nested as the top-k sets are.
        shuffled = random.Random(FIRST_SEED + draw).sample(self.shape.heads, len(self.shape.heads))
        if ranking in self.files:
            heads = self.files[ranking][::step][:k]
        elif name in COMBINED:
            first, second, in_both = COMBINED[name]
            own, other = (self._scored(self._as_published(n), k, scores) for n in (first, second))
            heads = [head for head in own if (head in other) == in_both]
        elif control == "random":
            heads = shuffled[:k]
        elif control == "layer-random":
            heads = _beside([*map(as_head, self._set(followed, k, 0, scores).ablated)], shuffled)
        else:
            values = scores(ranking).values
            order = best_first_at_random(values, ranking)[::step]
            heads = [self.shape.heads[index] for index in order[:k]]
            tied = int(sum(values[order[:k]] == values[order[k]])) if k < len(order) else 0
        return AblatedHeads(heads=name, k=k, draw=draw, ablated=[*map(str, heads)], tied=tied)

    def _scored(self, detector: str, k: int, scores: Callable[[str], Scores]) -> list[Head]:
        """The detector's top k as they are ablated, without those whose score is 0."""
        values = dict(zip(self.shape.heads, scores(detector).values, strict=True))
        return [h for h in map(as_head, self._set(detector, k, 0, scores).ablated) if values[h]]

    def _as_published(self, detector: str) -> str:
        """The paper sets LOCOS beside Wu's detector on NIAH, so that is taken if the run has it."""
        return "wu@niah" if detector == "wu" and "wu@niah" in self.detectors else detector


def _beside(top: Sequence[Head], shuffled: Sequence[Head]) -> list[Head]:
    """For each top head another one: of its layer, or else of the nearest that has any left."""
    free = [head for head in shuffled if head not in top]
    drawn: dict[Head, Head] = {}
    for distance in range(max(head.layer for head in shuffled) + 1):
        for at in (head for head in top if head not in drawn):
            if near := next((h for h in free if abs(h.layer - at.layer) == distance), None):
                drawn[at] = near
                free.remove(near)
    # Beyond half of the model, there are not enough others.
    return [drawn.get(head, head) for head in top]
