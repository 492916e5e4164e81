"""Which heads to ablate: the top k of each ranking, and the controls to compare them with."""

import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

from locos._detectors import main_of
from locos._errors import InputError
from locos._export.reading import read_heads
from locos._heads import Head, Shape, as_head
from locos._names import (
    COMBINED,
    CONTROLS,
    INTACT,
    NO_HEAD,
    RANDOM_CONTROLS,
    RESERVED,
    parse_ranking,
)
from locos._options import AblateSettings
from locos._run.records import AblatedHeads
from locos._run.scores import Scores
from locos._stats import best_first_at_random

FIRST_SEED = 42
# The controls whose heads depend on a ranking.
FOLLOWING = ("bottom", "layer-random")


@dataclass(frozen=True)
class HeadPlan:
    """What --heads and --k ask for. It can be checked against the model before any score exists."""

    shape: Shape
    # The rankings and controls to ablate.
    names: Sequence[str]
    ks: Sequence[int]
    draws: int
    # The rankings that have scores, and those that are only a list of heads, best first.
    detectors: Sequence[str]
    lists: Mapping[str, Sequence[Head]]
    # The ranking that `bottom` and `layer-random` follow.
    reference: str
    # The sets that the run already has, by name, k and draw. They are reused, not drawn again.
    stored: Mapping[tuple[str, int, int], AblatedHeads] = field(default_factory=dict)
    # Keep-only also tests the set of no heads.
    has_floor: bool = False

    @classmethod
    def of(
        cls,
        settings: AblateSettings,
        shape: Shape,
        detectors: Sequence[str],
        lists: Mapping[str, Sequence[Head]] | None = None,
    ) -> "HeadPlan":
        """Without ``lists``, a name that is no detector or control is read as a file of heads."""
        if lists is None:
            others = (name for name in settings.heads or () if name not in (*detectors, *RESERVED))
            lists = {name: read_heads(name, shape) for name in others if Path(name).exists()}
        combined = [name for name, (a, b, _) in COMBINED.items() if {a, b} <= set(detectors)]
        known = [*detectors, *CONTROLS, *combined]
        defaults = [name for name in settings.default_heads if name in known]
        if set(defaults).isdisjoint(detectors) and INTACT not in settings.default_heads:
            defaults = [*detectors[:1], *defaults]
        names = settings.heads or defaults
        if unknown := [name for name in names if name not in (*known, *lists)]:
            raise InputError(
                f"--heads {unknown[0]} is neither a file nor one of this run's rankings: "
                f"{', '.join(known)}."
            )
        sizes = {"the model": len(shape.heads)} | {name: len(lists[name]) for name in lists}
        shortest, most = min(sizes.items(), key=lambda size: size[1])
        scale = len(shape.heads) / (settings.default_k_of or len(shape.heads))
        default_k = [max(round(k * scale), 1) for k in settings.default_k]
        ks = set(settings.k or (k for k in default_k if k <= most))
        # By default, a short list of heads is also ablated whole.
        if not ks or (not settings.k and shortest in lists and most < max(default_k)):
            ks.add(most)
        if (settings.paths or 0) > most:
            raise InputError(f"--paths is {settings.paths}, but {shortest} has {most} heads.")
        if max(ks) > most:
            raise InputError(f"k = {max(ks)}, but {shortest} has {most} heads. Lower --k.")
        rankings = (name for name in (*names, *defaults) if name not in CONTROLS)
        reference = next(rankings, names[0] if names else INTACT)
        plan = cls(shape, names, sorted(ks), settings.draws, detectors, lists, reference)
        return replace(plan, has_floor=settings.template.blinds)

    def in_run(self, follow: str | None, stored: Iterable[AblatedHeads]) -> "HeadPlan":
        """The plan for a run whose `bottom` and `layer-random` may already ``follow`` a ranking.

        A control that follows another ranking is named after it, as in `bottom:wu`.
        """
        only_controls = set(self.names) <= set(CONTROLS)
        # The ranking whose layers `layer-random` draws from.
        layers_of = (
            follow if follow and follow in self.detectors and only_controls else self.reference
        )
        # `bottom` needs a ranking of every head, which a list need not be.
        complete = [name for name in self.lists if len(self.lists[name]) == len(self.shape.heads)]
        preferred = (layers_of, *self.names, follow, main_of(self.detectors), *self.detectors)
        bottom = next((n for n in preferred if n and n in (*self.detectors, *complete)), layers_of)
        follow = follow or (layers_of if "layer-random" in self.names else bottom)
        followed = {"bottom": bottom, "layer-random": layers_of}
        renamed = {name: f"{name}:{own}" for name, own in followed.items() if own != follow}
        names = [renamed.get(name, name) for name in self.names]
        by_name = {(each.heads, each.k, each.draw): each for each in stored}
        return replace(self, names=names, reference=follow, stored=by_name)

    def rankings_by(self, test: Callable[[str], bool], found_by: Mapping[str, str]) -> list[str]:
        """The rankings whose detector passes the test. ``found_by`` has it for any renamed ones."""
        return [n for n in self.names if n in self.detectors and test(found_by.get(n, n))]

    def probe_sets(self, earlier: Iterable[str]) -> set[str]:
        """The extra probe sets on which these rankings, or the ``earlier`` ones, were scored."""
        names = (self._as_in_paper("wu") if n in COMBINED else n for n in (*self.names, *earlier))
        return {name.rpartition("@")[2] for name in names if "@" in name}

    def set_names(self) -> list[tuple[str, int, int]]:
        """The name, k and draw of each set."""
        return [(NO_HEAD, 0, 0)] * self.has_floor + [
            (name, k, draw)
            for name in self.names
            for k in self.ks
            for draw in range(self.draws if parse_ranking(name).control in RANDOM_CONTROLS else 1)
        ]

    def sets(self, scores: Callable[[str], Scores]) -> list[AblatedHeads]:
        read_once = cache(scores)
        return [self._set(name, k, draw, read_once) for name, k, draw in self.set_names()]

    def _set(self, name: str, k: int, draw: int, scores: Callable[[str], Scores]) -> AblatedHeads:
        if known := self.stored.get((name, k, draw)):
            return known
        parsed = parse_ranking(name)
        control, followed, tied = parsed.control, parsed.follows or self.reference, 0
        ranking, step = (followed, -1) if control == "bottom" else (name, 1)
        # One order for every k, so that a draw's sets are nested as the top-k sets are.
        shuffled = random.Random(FIRST_SEED + draw).sample(self.shape.heads, len(self.shape.heads))
        if ranking in self.lists:
            heads = self.lists[ranking][::step][:k]
        elif name == NO_HEAD:
            heads = []
        elif name in COMBINED:
            first, second, in_both = COMBINED[name]
            own, other = (self._nonzero_top(detector, k, scores) for detector in (first, second))
            heads = [head for head in own if (head in other) == in_both]
        elif control == "random":
            heads = shuffled[:k]
        elif control == "layer-random":
            heads = _layer_matched(heads_in(self._set(followed, k, 0, scores)), shuffled)
        else:
            values = scores(ranking).values
            order = best_first_at_random(values, ranking)[::step]
            heads = [self.shape.heads[index] for index in order[:k]]
            # How many of them only won a tie with the first head that is left out.
            tied = int(sum(values[order[:k]] == values[order[k]])) if k < len(order) else 0
        return AblatedHeads(heads=name, k=k, draw=draw, ablated=list(map(str, heads)), tied=tied)

    def _nonzero_top(self, detector: str, k: int, scores: Callable[[str], Scores]) -> list[Head]:
        """The detector's top k, without the heads that score 0."""
        name = self._as_in_paper(detector)
        values = dict(zip(self.shape.heads, scores(name).values, strict=True))
        return [head for head in heads_in(self._set(name, k, 0, scores)) if values[head]]

    def _as_in_paper(self, detector: str) -> str:
        """The paper compares LOCOS with Wu's detector on NIAH, so prefer that if the run has it."""
        return "wu@niah" if detector == "wu" and "wu@niah" in self.detectors else detector


def heads_in(head_set: AblatedHeads) -> tuple[Head, ...]:
    return tuple(map(as_head, head_set.ablated))


def _layer_matched(top: Sequence[Head], shuffled: Sequence[Head]) -> list[Head]:
    """For each top head, another from its layer, or else from the nearest that has any left."""
    free = [head for head in shuffled if head not in top]
    drawn: dict[Head, Head] = {}
    for distance in range(max(head.layer for head in shuffled) + 1):
        for head in (each for each in top if each not in drawn):
            if other := next((h for h in free if abs(h.layer - head.layer) == distance), None):
                drawn[head] = other
                free.remove(other)
    # If k is over half of all heads, there are too few others, and some top heads stay.
    return [drawn.get(head, head) for head in top]
