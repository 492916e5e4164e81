"""The probe sets `nolima` and `niah`, for each side of the split."""

import random
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

from locos._errors import InputError
from locos._probes import niah, nolima
from locos._probes.builtin import Side
from locos._probes.filler import read_filler
from locos._probes.grid import Haystack, Needle, balanced_order, evenly_spaced, hide
from locos._probes.haystack import Filler, Measure
from locos._probes.hub import Spec
from locos._probes.probe import Probe
from locos._probes.splits import scrambled, sides

T = TypeVar("T")


def is_needle_set(spec: str) -> bool:
    return Spec.family_of(spec) in ("nolima", "niah")


@dataclass(frozen=True)
class NeedleSet:
    name: str
    needles: list[Needle]
    # Paragraphs of sentences.
    filler: list[list[str]]
    # Terms of use, to be shown to the user.
    notice: str | None = None

    @classmethod
    def read(cls, spec: str, filler: Path | None, encoding: str | None = None) -> "NeedleSet":
        parsed = Spec.parse(spec)
        parsed.require_one_of(*nolima.NAMES, "niah")
        is_nolima = parsed.family == "nolima"
        needles = nolima.needles(parsed) if is_nolima else niah.needles(parsed)
        from_hub = is_nolima and parsed.path is None and filler is None
        paragraphs = nolima.haystack(parsed) if from_hub else read_filler(filler, encoding)
        pieces = Filler.of(paragraphs, continuous=True).paragraphs
        return cls(parsed.name, needles, pieces, nolima.NOTICE if is_nolima else None)

    @property
    def content(self) -> dict[str, Any]:
        return {"needles": [asdict(needle) for needle in self.needles], "filler": self.filler}

    def probes(
        self,
        side: Side,
        *,
        lengths: Sequence[int],
        depths: int,
        names: int,
        trials: int | None,
        holdout: float,
        seed: int,
        measure: Measure,
        overhead: int,
    ) -> list[Probe]:
        """Asking for more trials keeps the earlier ones, up to the side's whole grid."""
        if not lengths or min(depths, names) < 1:
            raise InputError(
                "The grid is empty. Use at least one length, --depths 1 and --names 1."
            )
        lengths, levels = sorted(set(lengths)), evenly_spaced(depths)
        # The same for all needles and sides, so that contexts of one length have one haystack.
        fixed = overhead + max(needle.size(measure) for needle in self.needles)
        if lengths[0] < fixed:
            raise InputError(
                f"A length of {lengths[0]} tokens is too short: the template, a needle of "
                f"{self.name} and its question can take {fixed}. Use --lengths {fixed} or more."
            )
        needles = self._needles(side, holdout)
        haystack = self._haystack(side, holdout, seed, lengths[-1] - fixed, measure)
        around = cache(haystack.around)
        sizes = len(needles), len(lengths), depths, _name_count(needles, names)
        order = balanced_order(sizes, random.Random(f"{seed}-{side}"))
        probes = []
        for which, length, depth, turn in order[:trials]:
            needle = needles[which]
            if holdout:
                turn += which + length + depth
            name = needle.names[turn % len(needle.names)] if needle.names else ""
            parts = side, needle.id, name, str(lengths[length]), f"{100 * levels[depth]:.4g}%"
            context = around(lengths[length] - fixed, levels[depth])
            probes.append(hide(needle, name, context, "-".join(filter(None, parts))))
        return probes

    def _needles(self, side: Side, holdout: float) -> list[Needle]:
        """The side's needles, with the side's names. The seed has no say in it."""
        facts = _part(scrambled(list({needle.fact for needle in self.needles})), side, holdout)
        people = _part(scrambled(list({n for x in self.needles for n in x.names})), side, holdout)
        own = [
            replace(needle, names=names)
            for needle in self.needles
            if needle.fact in facts
            and ((names := tuple(n for n in needle.names if n in people)) or not needle.names)
        ]
        if not own:
            raise InputError(
                f"{self.name} has too few facts or names to leave any for {side}. "
                "Add needles, or use --holdout 0."
            )
        return own

    def _haystack(
        self, side: Side, holdout: float, seed: int, tokens: int, measure: Measure
    ) -> Haystack:
        paragraphs = _part(self.filler, side, holdout)
        if not paragraphs:
            raise InputError("The filler is too short to split; give --filler a longer text.")
        start = random.Random(seed).randrange(len(paragraphs))
        sentences = list(chain.from_iterable(paragraphs[start:] + paragraphs[:start]))
        answers = {word for needle in self.needles for word in needle.names or [needle.answer]}
        return Haystack.of(sentences, tokens, measure, list(answers))


def _part(items: list[T], side: Side, holdout: float) -> list[T]:
    return items[getattr(sides(len(items), holdout), side)] if holdout else items


def _name_count(needles: Sequence[Needle], names: int) -> int:
    return min(names, *(len(needle.names) or 1 for needle in needles))
