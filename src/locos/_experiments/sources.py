"""Where probes come from: the built-in facts, a set of needles, or the user's own rows."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, get_args

from locos._errors import InputError, warn
from locos._presets import is_file
from locos._probes import builtin
from locos._probes.builtin import Builder, Design, Kind, Pool, Side
from locos._probes.files import read_probes
from locos._probes.filler import Filler, read_filler
from locos._probes.needle_sets import NeedleSet
from locos._probes.probe import Probe, Splits, sampled, split_rows
from locos._run.journal import content_key
from locos._run.records import PilotResult
from locos._settings import BUILTIN, DetectSettings
from locos._trials.encoding import Encoder, Trial
from locos._trials.replies import MAX_NEW_TOKENS, ReplyRules, Stop

if TYPE_CHECKING:
    from locos._run.folder import Run

EVALUATION_TRIALS = 120
CALIBRATION_PROMPTS = 50


@dataclass(frozen=True)
class ProbeSource(ABC):
    settings: DetectSettings

    @property
    @abstractmethod
    def hash(self) -> str:
        """Of its content. Stored runs rest on it."""

    @abstractmethod
    def probes(self, side: Side, encoder: Encoder, trials: int | None) -> list[Probe]:
        """Asking for more keeps the earlier ones. If nothing is held out, the sides are one."""

    @abstractmethod
    def fitted(self, encoder: Encoder) -> Self:
        """Ready for this model, or refused now if a later stage would refuse it."""

    @property
    def name(self) -> str:
        """As in ``wu@niah``, which is also a file's name."""
        return re.sub(r"[^\w-]", "-", Path(self.settings.probes).stem)

    @property
    def rows(self) -> Sequence[Probe]:
        """What a run has to keep, since it cannot be generated again."""
        return ()

    @property
    def trial_count(self) -> int:
        """The most detection trials that there can be."""
        return self.settings.trials or self.settings.most_trials

    @property
    def stops_early(self) -> bool:
        return self.settings.trials is None

    @property
    def holds_out(self) -> bool:
        return bool(self.settings.holdout)

    @property
    def pilot(self) -> Sequence[PilotResult]:
        """The one that has already chosen its probes."""
        return ()

    @property
    def designs_to_try(self) -> list[list[Design]]:
        """What a pilot has to choose among: for each kind of probe, its levels, hardest first."""
        return []

    def after(self, pilot: Sequence[PilotResult]) -> Self:
        return self

    def twins(self) -> Self | None:
        """The same probes with needles that state their answers, if there are such."""
        return None

    def changed(self, **settings: Any) -> Self:
        return replace(self, settings=self.settings.model_copy(update=settings))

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


@dataclass(frozen=True)
class OwnRows(ProbeSource):
    given: Sequence[Probe]

    @cached_property
    def hash(self) -> str:
        return content_key([content_key(asdict(row)) for row in self.given])

    @property
    def rows(self) -> Sequence[Probe]:
        return self.given

    @property
    def trial_count(self) -> int:
        return len(self._splits.detection[: self.settings.trials])

    @property
    def stops_early(self) -> bool:
        return False

    @property
    def holds_out(self) -> bool:
        return bool(self._splits.evaluation)

    def probes(self, side: Side, encoder: Encoder, trials: int | None) -> list[Probe]:
        rows = getattr(self._splits, side if self.holds_out else "detection")
        settings = self.settings
        return rows[:trials] if settings.format_1 else sampled(rows, trials, settings.seed)

    def fitted(self, encoder: Encoder) -> Self:
        # Of a sample, only the rows that are used have to fit.
        trials = self.settings.trials
        encoder.encode_all(self.probes("detection", encoder, trials) if trials else self.given)
        warn_of_missing_bos(self.given, encoder)
        return self

    @cached_property
    def _splits(self) -> Splits:
        return split_rows(self.given, self.settings.holdout, self.settings.seed)

    @property
    def _stop(self) -> Stop:
        return "line" if self.settings.format_1 else "answer"


@dataclass(frozen=True)
class _Generated(ProbeSource):
    def fitted(self, encoder: Encoder) -> Self:
        try:
            return self._tried(encoder)
        except InputError:
            if self.settings.exact_lengths:
                raise
        # Lengths that the user did not choose make room for a long chat template.
        template = encoder.measure(encoder.frame)
        names = ["lengths", *["ablation_lengths"] * (not self.settings.exact_ablation_lengths)]
        grown = {name: tuple(n + template for n in getattr(self.settings, name)) for name in names}
        return self.changed(**grown)._tried(encoder)

    def _tried(self, encoder: Encoder) -> Self:
        for side in get_args(Side):
            lengths = self._lengths(side, encoder)
            for length in {min(lengths), max(lengths)}:
                self.changed(lengths=(length,), ablation_lengths=()).probes(side, encoder, 1)
        return self

    def _lengths(self, side: Side, encoder: Encoder) -> Sequence[int]:
        lengths = (side == "evaluation" and self.settings.ablation_lengths) or self.settings.lengths
        if not encoder.limit:
            return lengths
        if max(lengths) > encoder.limit:
            raise InputError(
                f"A length of {max(lengths)} is longer than the model's context of {encoder.limit} "
                "tokens. Lower --lengths or --ablation-lengths, or use another model."
            )
        # A prompt that fills the context leaves no room to answer.
        return [min(n, encoder.limit - min(self._reply_tokens, MAX_NEW_TOKENS)) for n in lengths]


@dataclass(frozen=True)
class Builtin(_Generated):
    filler: Filler
    designs: Sequence[Design]
    # In each context. It does not follow a later change of the lengths.
    needles: int
    literal: bool = False
    # Probes of another stream are drawn afresh from the same facts.
    stream: str = ""
    piloted: Sequence[PilotResult] = ()

    @classmethod
    def of(cls, settings: DetectSettings) -> Self:
        paragraphs = read_filler(settings.filler, settings.encoding)
        designs = [Design(k, settings.level or "easy") for k in settings.kinds or get_args(Kind)]
        needles = settings.needles or builtin.needles_for(
            settings.lengths + settings.ablation_lengths
        )
        filler = Filler.of(paragraphs, continuous=bool(settings.filler))
        return cls(settings, filler, designs, needles)

    @property
    def hash(self) -> str:
        return content_key(builtin.facts_json(), self.filler.paragraphs)

    @property
    def pilot(self) -> Sequence[PilotResult]:
        return self.piloted

    @property
    def designs_to_try(self) -> list[list[Design]]:
        settings = self.settings
        if self.piloted or settings.forced or (settings.kinds and settings.level):
            return []
        levels: Any = [settings.level] if settings.level else ["hard", "easy"]
        return [[Design(kind, level) for level in levels] for kind, _ in self.designs]

    def after(self, pilot: Sequence[PilotResult]) -> Self:
        chosen = [Design(r.kind, r.level) for r in pilot if r.chosen]  # type: ignore[arg-type]
        return replace(self, designs=chosen or self.designs, piloted=pilot)

    def twins(self) -> Self:
        return replace(self, literal=True)

    def fitted(self, encoder: Encoder) -> Self:
        fit = super().fitted(encoder)
        # Lengths that grew for the template hold no more needles, also when the run is reopened.
        return fit if fit is self else fit.changed(needles=self.needles)

    def probes(self, side: Side, encoder: Encoder, trials: int | None) -> list[Probe]:
        settings, designs, needles = self.settings, self.designs, self.needles
        pool = Pool.of(side if self.holds_out else "detection", self.filler, settings.holdout)
        if side == "evaluation":
            needles = settings.ablation_needles or needles
        if side == "calibration":
            # It has too few facts of any one relation for the hard level.
            designs = [Design(design.kind, "easy") for design in designs]
            needles = min(needles, len(pool.names))
        seed, template = f"{settings.seed}{self.stream}", encoder.measure(encoder.frame)
        lengths = self._lengths(side, encoder)
        builder = Builder(pool, lengths, seed, encoder.measure, template, needles)
        return builder.probes(designs, trials or EVALUATION_TRIALS, literal=self.literal)

    @property
    def _reply_tokens(self) -> int:
        usual = MAX_NEW_TOKENS if self.settings.thinking else builtin.REPLY_TOKENS
        return self.settings.max_new_tokens or usual


@dataclass(frozen=True)
class Needles(_Generated):
    needles: NeedleSet

    @property
    def name(self) -> str:
        return re.sub(r"[^\w-]", "-", self.needles.name)

    @property
    def hash(self) -> str:
        return content_key(self.needles.content)

    def probes(self, side: Side, encoder: Encoder, trials: int | None) -> list[Probe]:
        settings, evaluates = self.settings, side == "evaluation"
        return self.needles.probes(
            side,
            lengths=self._lengths(side, encoder),
            depths=(evaluates and settings.ablation_depths) or settings.depths,
            names=(evaluates and settings.ablation_names) or settings.names,
            trials=trials or EVALUATION_TRIALS,
            holdout=settings.holdout,
            seed=settings.seed,
            measure=encoder.measure,
            overhead=encoder.measure(encoder.frame),
        )

    @property
    def _stop(self) -> Stop:
        # The paper's rule would cut such an answer in two.
        spans_lines = any("\n" in needle.answer for needle in self.needles.needles)
        return "answer" if spans_lines and not self.settings.format_1 else "line"


def read_source(settings: DetectSettings, rows: Sequence[Probe] | None = None) -> ProbeSource:
    shaped = settings.kinds or settings.level or settings.needles or settings.ablation_needles
    if rows is not None or is_file(settings.probes):
        if shaped or settings.filler:
            raise InputError(
                "--filler, --kinds, --level, --needles and --ablation-needles do not apply to your "
                "own probes."
            )
        return OwnRows(settings, rows or read_probes(Path(settings.probes), settings.reading))
    if settings.probes == BUILTIN:
        return Builtin.of(settings)
    if shaped:
        raise InputError(
            "--kinds, --level, --needles and --ablation-needles apply to the built-in probes only."
        )
    needles = NeedleSet.read(settings.probes, settings.filler, settings.encoding)
    if needles.notice:
        warn(needles.notice)
    return Needles(settings, needles)


def stored_source(run: "Run") -> ProbeSource:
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
    """Other probes than a run's own, in the run's manner and with nothing held out."""
    changes |= {"probes": probes, "also": (), "holdout": 0}
    if probes != BUILTIN:
        changes |= {"kinds": (), "level": None, "needles": None, "ablation_needles": None}
    if is_file(probes):
        changes["filler"] = None
    return read_source(settings.model_copy(update=changes))


def further_sets(first: ProbeSource) -> list[ProbeSource]:
    """The sets on which the same detectors are scored too. They are never ablated on."""
    own = first.settings
    sizes = {"lengths": own.also_lengths or own.lengths, "trials": own.also_trials or own.trials}
    found = [whole_set(own, probes, ablation_lengths=(), **sizes) for probes in own.also]
    names = [source.name for source in (first, *found)]
    if twice := [name for name in names if names.count(name) > 1]:
        raise InputError(f"--probes has two sets called {twice[0]}. Leave out or rename one.")
    for source in found:
        warn_of_sample(source.settings.probes, len(source.rows), source.settings.trials)
    return found


def fit_further(source: ProbeSource, encoder: Encoder) -> ProbeSource:
    """A preset's lengths for a further set stop at the model's context; the user's must fit."""
    asked = source.settings.also_lengths
    lengths = tuple(length for length in asked if length <= (encoder.limit or length))
    if lengths and lengths != asked:
        notice = f"On {source.name}, lengths stop at {max(lengths)}, for the model's context."
        warn(notice)
    return source.changed(lengths=lengths or source.settings.lengths).fitted(encoder)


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
