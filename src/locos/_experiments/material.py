"""The probes of a run, generated or the user's own, as trials for each side of the split."""

import re
import warnings
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import get_args

from locos._detector_names import ONE_PASS
from locos._errors import InputError
from locos._probes import builtin, facts
from locos._probes.builtin import Builder, Design, Kind, Pool, Side
from locos._probes.files import read_probes
from locos._probes.filler import read_filler
from locos._probes.haystack import Filler
from locos._probes.needle_sets import NeedleSet, is_needle_set
from locos._probes.probe import Probe
from locos._probes.splits import split_rows
from locos._run.work import content_key
from locos._settings import BUILTIN, DetectSettings
from locos._trials.encoding import Encoder, Trial
from locos._trials.replies import MAX_NEW_TOKENS

EVALUATION_TRIALS = 120
CALIBRATION_PROMPTS = 50
# From this length a context has room for twice the needles, and one prefill serves them all.
_ROOMY = 500


def is_file(probes: str) -> bool:
    return probes != BUILTIN and not is_needle_set(probes)


def warn_if_cut(file: str, rows: int, trials: int | None) -> None:
    if trials is not None and trials < rows:
        warnings.warn(
            f"Only the first {trials} of the {rows} rows of {file} are used. For more, raise the "
            "number of trials.",
            stacklevel=2,
        )


@dataclass(frozen=True)
class Material:
    """One of: the user's rows, the filler for built-in probes, or a public set of needles."""

    settings: DetectSettings
    rows: Sequence[Probe] | None = None
    filler: Filler | None = None
    needles: NeedleSet | None = None

    @classmethod
    def read(cls, settings: DetectSettings) -> "Material":
        if is_file(settings.probes):
            if settings.filler or settings.kinds or settings.level or settings.needles:
                raise InputError(
                    "--filler, --kinds, --level and --needles do not apply to your own probes."
                )
            return cls(settings, rows=read_probes(Path(settings.probes)))
        if settings.probes == BUILTIN:
            paragraphs = read_filler(settings.filler)
            return cls(settings, filler=Filler.of(paragraphs, continuous=bool(settings.filler)))
        if settings.kinds or settings.level or settings.needles:
            raise InputError("--kinds, --level and --needles apply to the built-in probes only.")
        needles = NeedleSet.read(settings.probes, settings.filler)
        if needles.notice:
            warnings.warn(needles.notice, stacklevel=2)
        return cls(settings, needles=needles)

    def read_others(self) -> list["Material"]:
        """The run's further probe sets, on which the same detectors are scored."""
        own, found = self.settings, []
        for probes in own.also:
            changes: dict[str, object] = {"probes": probes, "also": (), "holdout": 0}
            changes["lengths"] = own.also_lengths or own.lengths
            changes["trials"] = own.also_trials or own.trials
            if probes != BUILTIN:
                changes |= {"kinds": (), "level": None, "needles": None}
            if is_file(probes):
                changes["filler"] = None
            found.append(other := Material.read(own.model_copy(update=changes)))
            warn_if_cut(probes, len(other.rows or ()), other.settings.trials)
        names = [material.name for material in (self, *found)]
        if twice := [name for name in names if names.count(name) > 1]:
            raise InputError(f"--probes has two sets called {twice[0]}. Leave out or rename one.")
        return found

    @property
    def name(self) -> str:
        """As in ``wu@niah``, which is also a file's name."""
        name = self.needles.name if self.needles else Path(self.settings.probes).stem
        return re.sub(r"[^\w-]", "-", name)

    @property
    def is_builtin(self) -> bool:
        return self.filler is not None

    @property
    def hash(self) -> str:
        if self.filler is not None:
            return content_key(facts.source(), self.filler.paragraphs)
        if self.needles is not None:
            return content_key(self.needles.content)
        return content_key([content_key(asdict(row)) for row in self.rows or ()])

    @property
    def stops_early(self) -> bool:
        return self.rows is None and self.settings.trials is None

    @property
    def trial_count(self) -> int:
        """The most detection trials that there can be."""
        if self.rows is None:
            return self.settings.trials or self.settings.most_trials
        return len(self._rows("detection")[: self.settings.trials])

    @property
    def max_new_tokens(self) -> int:
        short = self.is_builtin and not self.settings.thinking
        return self.settings.max_new_tokens or (builtin.REPLY_TOKENS if short else MAX_NEW_TOKENS)

    @property
    def holds_out(self) -> bool:
        return bool(self.settings.holdout and (self.rows is None or self._rows("evaluation")))

    def require_fit(self, encoder: Encoder) -> None:
        """Refuse now what a later stage would refuse for its length."""
        if self.rows is not None:
            self._require_questions(encoder.encode_all(self.rows))
            return
        for side in get_args(Side):
            level = "easy" if side == "calibration" else self.settings.level or "easy"
            designs = [Design(kind, level) for kind in self.settings.kinds or get_args(Kind)]
            lengths = self._lengths(side)
            for length in {min(lengths), max(lengths)}:
                self.probes(side, encoder, designs, 1, lengths=[length])

    def can_build(self, encoder: Encoder, design: Design) -> bool:
        """A side with few facts may have too few of any one relation for the hard level."""
        try:
            self.probes("detection", encoder, [design], 1)
            self.probes("evaluation", encoder, [design], 1)
        except InputError:
            return False
        return True

    def detection(self, encoder: Encoder, designs: Sequence[Design]) -> list[Probe]:
        return self.probes("detection", encoder, designs, self.trial_count)

    def calibration(self, encoder: Encoder, designs: Sequence[Design]) -> list[Trial]:
        # Calibration has too few facts of any one relation for the hard level.
        easy = [Design(design.kind, "easy") for design in designs]
        return encoder.encode_all(self.probes("calibration", encoder, easy, CALIBRATION_PROMPTS))

    def probes(
        self,
        side: Side,
        encoder: Encoder,
        designs: Sequence[Design],
        trials: int | None,
        *,
        literal: bool = False,
        lengths: Sequence[int] = (),
        stream: str = "",
    ) -> list[Probe]:
        """Where nothing is held out, evaluation draws on what detection does."""
        settings, source = self.settings, side if self.holds_out else "detection"
        if self.rows is not None:
            return self._rows(source)[:trials]
        lengths = _within(lengths or self._lengths(side), encoder.limit, self.max_new_tokens)
        trials, overhead = trials or EVALUATION_TRIALS, encoder.measure(encoder.frame)
        if self.needles is not None:
            evaluates = side == "evaluation"
            return self.needles.probes(
                side,
                lengths=lengths,
                depths=(evaluates and settings.ablation_depths) or settings.depths,
                names=(evaluates and settings.ablation_names) or settings.names,
                trials=trials,
                holdout=settings.holdout,
                seed=settings.seed,
                measure=encoder.measure,
                overhead=overhead,
            )
        assert self.filler is not None
        pool = Pool.of(source, self.filler, settings.holdout)
        roomy = min(settings.lengths + settings.ablation_lengths) >= _ROOMY
        needles = settings.needles or builtin.NEEDLES * (2 if roomy else 1)
        if side == "calibration":
            needles = min(needles, len(pool.names))
        seed = f"{settings.seed}{stream}"
        builder = Builder(pool, lengths, seed, encoder.measure, overhead, needles)
        return builder.probes(designs, trials, literal=literal)

    def _require_questions(self, trials: Sequence[Trial]) -> None:
        asked = {*self.settings.detectors, "locos-lens"}
        # Whoever asks for all detectors means those that apply.
        if "qr" in asked and not asked >= set(ONE_PASS) and not any(t.question for t in trials):
            raise InputError(
                "The detector qr reads the question's rows, and these probes mark no question. "
                "Give them a `context` and a `question` in place of a `prompt`, or leave qr out."
            )

    def _lengths(self, side: Side) -> Sequence[int]:
        return (side == "evaluation" and self.settings.ablation_lengths) or self.settings.lengths

    def _rows(self, side: Side) -> list[Probe]:
        return getattr(split_rows(self.rows or (), self.settings.holdout, self.settings.seed), side)


def _within(lengths: Sequence[int], limit: int | None, reply: int) -> Sequence[int]:
    if not limit:
        return lengths
    if max(lengths) > limit:
        raise InputError(
            f"A length of {max(lengths)} is longer than the model's context of {limit} tokens. "
            "Lower --lengths or --ablation-lengths, or use another model."
        )
    # A prompt that fills the context leaves no room to answer.
    return [min(length, limit - min(reply, MAX_NEW_TOKENS)) for length in lengths]
