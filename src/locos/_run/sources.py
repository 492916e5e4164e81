"""Where probes come from: the built-in facts, a set of needles, or the user's own rows."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self, get_args

from locos._data.builtin import (
    REPLY_TOKENS,
    Design,
    Kind,
    Pool,
    builtin_probes,
    facts_json,
    needles_for,
    unanswerable,
)
from locos._data.files import read_probes
from locos._data.haystack import (
    Filler,
    Needle,
    grid_probes,
    nolima_unanswerable,
    read_filler,
    read_needle_set,
)
from locos._data.published import Spec
from locos._errors import InputError, warn
from locos._options import BUILTIN, DetectSettings
from locos._presets import is_file
from locos._run.folder import Run
from locos._run.journal import content_key
from locos._run.records import PilotResult
from locos._text.encoding import Encoder, Trial
from locos._text.probe import Probe, Side, sampled, split_rows
from locos._text.replies import MAX_NEW_TOKENS, ReplyRules, Stop

EVALUATION_TRIALS = 120
CALIBRATION_PROMPTS = 50
# Starts the id of a held-out probe of one of ``added_lengths``.
_ADDED = "added-length-"


@dataclass(frozen=True)
class ProbeSource(ABC):
    """A set of probes, with a split (``Side``) each for detection, calibration and evaluation."""

    settings: DetectSettings
    # The user's own probes, if any. The run stores them, since they cannot be regenerated.
    rows: Sequence[Probe] = ()
    # The results of the pilot, once it has chosen the kinds and levels of the probes.
    pilot: Sequence[PilotResult] = ()

    @property
    @abstractmethod
    def hash(self) -> str:
        """A hash of the data. A run is resumed only if it is unchanged."""

    @abstractmethod
    def probes(self, side: Side, encoder: Encoder, trials: int | None) -> list[Probe]:
        """A larger ``trials`` includes the smaller. Without a holdout, the splits share data."""

    @abstractmethod
    def fitted(self, encoder: Encoder) -> Self:
        """Adapt the lengths to this model. Raises if the prompts of any split would not fit."""

    @property
    def name(self) -> str:
        """What follows the @ in ``wu@niah``. It must be safe in a file name."""
        return re.sub(r"[^\w-]", "-", Path(self.settings.probes).stem)

    @property
    def trial_count(self) -> int:
        """The maximum number of detection trials."""
        return self.settings.trials or self.settings.most_trials

    @property
    def stops_early(self) -> bool:
        return self.settings.trials is None

    @property
    def holds_out(self) -> bool:
        return bool(self.settings.holdout)

    @property
    def designs_to_try(self) -> list[list[Design]]:
        """The pilot's candidates: for each kind of probe, its levels, hardest first."""
        return []

    def after(self, pilot: Sequence[PilotResult]) -> Self:
        """With the designs that the pilot chose."""
        return self

    def twins(self) -> Self | None:
        """The same probes with literal needles, which state the answer. Only built-in ones."""
        return None

    def unanswerable(self, probes: Sequence[Probe]) -> list[Probe]:
        """The same contexts and golds, with questions that the needles do not answer.

        A model that only copies a name still gives the gold. Empty but for NoLiMa and ``builtin``.
        """
        family = Spec.family_of(self.settings.probes)
        ask = (
            None
            if self.rows
            else {BUILTIN: unanswerable, "nolima": nolima_unanswerable}.get(family)
        )
        return list(map(ask, probes)) if ask else []

    def changed(self, **settings: Any) -> Self:
        return replace(self, settings=self.settings.model_copy(update=settings))

    def lengths(self, side: Side, encoder: Encoder) -> Sequence[int]:
        lengths = (side == "evaluation" and self.settings.ablation_lengths) or self.settings.lengths
        if not encoder.limit:
            return lengths
        if max(lengths) > encoder.limit:
            raise InputError(
                f"A length of {max(lengths)} is longer than the model's context of {encoder.limit} "
                "tokens. Lower --lengths or --ablation-lengths, or use another model."
            )
        # Leave space in the context for the reply.
        return [min(n, encoder.limit - min(self._reply_tokens, MAX_NEW_TOKENS)) for n in lengths]

    def with_lengths(self, lengths: Sequence[int]) -> Self:
        """With held-out probes of these lengths too."""
        if self.rows:
            raise InputError("--ablation-lengths applies to generated probes, and not to yours.")
        settings = self.settings
        added = {*settings.added_lengths, *lengths} - {*settings.first_held_out_lengths}
        return self.changed(added_lengths=tuple(sorted(added)))

    def held_out(self, encoder: Encoder, trials: int | None) -> list[Probe]:
        """``trials`` probes of the first lengths, and as many of each added one as one of those."""
        probes = self.probes("evaluation", encoder, trials)
        each = math.ceil(len(probes) / len(self.settings.first_held_out_lengths))
        for length in self.settings.added_lengths:
            more = self.changed(ablation_lengths=(length,)).probes("evaluation", encoder, each)
            probes += [replace(probe, id=f"{_ADDED}{length}-{probe.id}") for probe in more]
        return probes

    def rules(self, encoder: Encoder) -> ReplyRules:
        return ReplyRules(encoder, (), self._reply_tokens, self._stop)

    def calibration(self, encoder: Encoder) -> list[Trial]:
        return encoder.encode_all(self.probes("calibration", encoder, CALIBRATION_PROMPTS))

    @property
    def _reply_tokens(self) -> int:
        return self.settings.max_new_tokens or MAX_NEW_TOKENS

    @property
    def _stop(self) -> Stop:
        return "line"


class OwnRows(ProbeSource):
    @cached_property
    def hash(self) -> str:
        return content_key([content_key(asdict(row)) for row in self.rows])

    @property
    def trial_count(self) -> int:
        return len(self._splits["detection"][: self.settings.trials])

    @property
    def stops_early(self) -> bool:
        return False

    @property
    def holds_out(self) -> bool:
        return bool(self._splits["evaluation"])

    def probes(self, side: Side, encoder: Encoder, trials: int | None) -> list[Probe]:
        rows = self._splits[side if self.holds_out else "detection"]
        settings = self.settings
        return rows[:trials] if settings.first_rows else sampled(rows, trials, settings.seed)

    def fitted(self, encoder: Encoder) -> Self:
        # With --trials, only the sampled rows have to fit.
        trials = self.settings.trials
        encoder.encode_all(self.probes("detection", encoder, trials) if trials else self.rows)
        warn_of_missing_bos(self.rows, encoder)
        return self

    @cached_property
    def _splits(self) -> dict[Side, list[Probe]]:
        return split_rows(self.rows, self.settings.holdout, self.settings.seed)

    @property
    def _stop(self) -> Stop:
        return "line" if self.settings.stop_at_line_break else "answer"


class _Generated(ProbeSource):
    """Probes that are built to a length in tokens."""

    def fitted(self, encoder: Encoder) -> Self:
        settings, source = self.settings, self
        if not settings.exact_lengths:
            source = source._within("lengths", encoder.limit)
        if settings.fits_ablation_lengths:
            source = source._within("ablation_lengths", encoder.limit)
        return source._with_template(encoder)

    def _within(self, name: str, limit: int | None) -> Self:
        """Without those of a preset's lengths that exceed the context."""
        asked = getattr(self.settings, name)
        if not limit or max(asked, default=0) <= limit:
            return self
        lengths = tuple(length for length in asked if length <= limit) or (limit,)
        which = name.replace("_", " ")
        warn(f"On {self.name}, {which} stop at {max(lengths)}, for the model's context.")
        return self.changed(**{name: lengths})

    def _with_template(self, encoder: Encoder) -> Self:
        try:
            return self._checked(encoder)
        except InputError:
            if self.settings.exact_lengths:
                raise
        # The chat template may be too long for the default lengths, so add it to them.
        template = encoder.measure(encoder.frame)
        names = ["lengths"]
        if not self.settings.exact_ablation_lengths:
            names.append("ablation_lengths")
        grown = {name: tuple(n + template for n in getattr(self.settings, name)) for name in names}
        return self.changed(**grown)._checked(encoder)

    def _checked(self, encoder: Encoder) -> Self:
        """Build each split's shortest and longest probe, to raise early if one cannot be built."""
        for side in get_args(Side):
            lengths = self.lengths(side, encoder)
            for length in {min(lengths), max(lengths)}:
                self.changed(lengths=(length,), ablation_lengths=()).probes(side, encoder, 1)
        self.held_out(encoder, 1)
        return self


@dataclass(frozen=True, kw_only=True)
class Builtin(_Generated):
    filler: Filler
    designs: Sequence[Design]
    # Needles per context. Derived once from the initial lengths, and kept if those change.
    needles: int
    literal: bool = False
    # Added to the seed, to draw other probes from the same facts.
    stream: str = ""

    @classmethod
    def of(cls, settings: DetectSettings) -> Self:
        paragraphs = read_filler(settings.filler, settings.encoding)
        designs = [Design(k, settings.level or "easy") for k in settings.kinds or get_args(Kind)]
        needles = settings.needles or needles_for(settings.lengths + settings.ablation_lengths)
        filler = Filler.of(paragraphs, continuous=bool(settings.filler))
        return cls(settings, filler=filler, designs=designs, needles=needles)

    @property
    def hash(self) -> str:
        return content_key(facts_json(), self.filler.paragraphs)

    @property
    def designs_to_try(self) -> list[list[Design]]:
        settings = self.settings
        if self.pilot or settings.forced or (settings.kinds and settings.level):
            return []
        levels: Any = [settings.level] if settings.level else ["hard", "easy"]
        return [[Design(kind, level) for level in levels] for kind, _ in self.designs]

    def after(self, pilot: Sequence[PilotResult]) -> Self:
        chosen = [Design(r.kind, r.level) for r in pilot if r.chosen]  # type: ignore[arg-type]
        return replace(self, designs=chosen or self.designs, pilot=pilot)

    def twins(self) -> Self:
        return replace(self, literal=True)

    def fitted(self, encoder: Encoder) -> Self:
        fit = super().fitted(encoder)
        # Store the count: reopening the run would derive a larger one from the grown lengths.
        return fit if fit is self else fit.changed(needles=self.needles)

    def probes(self, side: Side, encoder: Encoder, trials: int | None) -> list[Probe]:
        settings, designs, needles = self.settings, self.designs, self.needles
        pool = Pool.of(side if self.holds_out else "detection", self.filler, settings.holdout)
        if side == "evaluation":
            needles = settings.ablation_needles or needles
        if side == "calibration":
            # This split has too few facts of any one relation for the hard level.
            designs = [Design(design.kind, "easy") for design in designs]
            needles = min(needles, len(pool.names))
        return builtin_probes(
            pool,
            designs,
            trials or EVALUATION_TRIALS,
            needles=needles,
            lengths=self.lengths(side, encoder),
            seed=f"{settings.seed}{self.stream}",
            measure=encoder.measure,
            overhead=encoder.measure(encoder.frame),
            literal=self.literal,
        )

    @property
    def _reply_tokens(self) -> int:
        usual = MAX_NEW_TOKENS if self.settings.thinking else REPLY_TOKENS
        return self.settings.max_new_tokens or usual


@dataclass(frozen=True, kw_only=True)
class NeedleSet(_Generated):
    needles: Sequence[Needle]
    filler: Filler

    @property
    def name(self) -> str:
        return self.settings.probes.partition("=")[0].replace(":", "-")

    @property
    def hash(self) -> str:
        needles = [asdict(needle) for needle in self.needles]
        return content_key({"needles": needles, "filler": self.filler.paragraphs})

    def probes(self, side: Side, encoder: Encoder, trials: int | None) -> list[Probe]:
        settings, evaluates = self.settings, side == "evaluation"
        return grid_probes(
            self.settings.probes.partition("=")[0],
            self.needles,
            self.filler,
            side,
            trials or EVALUATION_TRIALS,
            lengths=self.lengths(side, encoder),
            depths=(evaluates and settings.ablation_depths) or settings.depths,
            names=(evaluates and settings.ablation_names) or settings.names,
            holdout=settings.holdout,
            seed=settings.seed,
            measure=encoder.measure,
            overhead=encoder.measure(encoder.frame),
        )

    @property
    def _stop(self) -> Stop:
        # Stopping at a line break, as the paper does, would truncate a multi-line answer.
        spans_lines = any("\n" in needle.answer for needle in self.needles)
        return "answer" if spans_lines and not self.settings.stop_at_line_break else "line"


def count_original(ids: Iterable[str]) -> int:
    """The ``trials`` for which ``held_out`` gives the probes with these ids."""
    return len({each for each in ids if not each.startswith(_ADDED)})


def read_source(settings: DetectSettings, rows: Sequence[Probe] | None = None) -> ProbeSource:
    builtin_options = (
        settings.kinds or settings.level or settings.needles or settings.ablation_needles
    )
    if rows is not None or is_file(settings.probes):
        if builtin_options or settings.filler:
            raise InputError(
                "--filler, --kinds, --level, --needles and --ablation-needles do not apply to your "
                "own probes."
            )
        return OwnRows(settings, rows or read_probes(Path(settings.probes), settings.reading))
    if settings.probes == BUILTIN:
        return Builtin.of(settings)
    if builtin_options:
        raise InputError(
            "--kinds, --level, --needles and --ablation-needles apply to the built-in probes only."
        )
    needles, filler = read_needle_set(settings.probes, settings.filler, settings.encoding)
    return NeedleSet(settings, needles=needles, filler=filler)


def stored_source(run: Run) -> ProbeSource:
    """The probes that a run was made with."""
    settings = run.settings
    if is_file(settings.probes):
        return OwnRows(settings, run.probes())
    files = {"--filler": settings.filler, "--probes": settings.probes.partition("=")[2]}
    for flag, file in files.items():
        if file and not Path(file).exists():
            raise InputError(
                f"The run's data is no longer at {file}. Repeat its `locos detect` command with "
                f"the new {flag}; nothing is computed again."
            )
    return read_source(settings).after(run.pilot)


def whole_set(settings: DetectSettings, probes: str, **changes: Any) -> ProbeSource:
    """Another probe set, with the run's settings and with nothing held out."""
    changes |= {"probes": probes, "also": (), "holdout": 0}
    if probes != BUILTIN:
        changes |= {"kinds": (), "level": None, "needles": None, "ablation_needles": None}
    if is_file(probes):
        changes["filler"] = None
    return read_source(settings.model_copy(update=changes))


def further_sets(first: ProbeSource) -> list[ProbeSource]:
    """The extra probe sets. They are scored with the same detectors, but not used in ablation."""
    own = first.settings
    sizes = {"lengths": own.also_lengths or own.lengths, "trials": own.also_trials or own.trials}
    sizes |= {"ablation_lengths": (), "added_lengths": ()}
    found = [whole_set(own, probes, **sizes) for probes in own.also]
    names = [source.name for source in (first, *found)]
    if twice := [name for name in names if names.count(name) > 1]:
        raise InputError(f"--probes has two sets called {twice[0]}. Leave out or rename one.")
    for source in found:
        warn_of_sample(source.settings.probes, len(source.rows), source.settings.trials)
    return found


def warn_of_sample(file: str, rows: int, trials: int | None) -> None:
    if trials is not None and trials < rows:
        warn(
            f"Only {trials} of the {rows} rows of {file} are used. For more, raise the number of "
            "trials."
        )


def warn_of_missing_bos(probes: Sequence[Probe], encoder: Encoder) -> None:
    lacking = (encoder.missing_bos(probe.text) for probe in probes if probe.question is None)
    if bos := next(filter(None, lacking), None):
        warn(
            f"A `prompt` is tokenised as written, and yours lack the {bos} that this model's "
            f"tokenizer puts before every text. Unless you mean that, start them with {bos}."
        )
