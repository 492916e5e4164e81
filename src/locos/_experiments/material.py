"""The probes of a run, built in or the user's own, as trials for each side of the split."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import get_args

from locos._errors import InputError
from locos._probes import builtin, facts
from locos._probes.builtin import Builder, Design, Kind, Pool, Side
from locos._probes.files import read_probes
from locos._probes.filler import read_filler
from locos._probes.haystack import Filler
from locos._probes.probe import Probe
from locos._probes.splits import split_rows
from locos._run.work import content_key
from locos._settings import BUILTIN, DetectSettings
from locos._trials.encoding import Encoder, Trial
from locos._trials.replies import MAX_NEW_TOKENS

BUILTIN_TRIALS = 120
CALIBRATION_PROMPTS = 50


@dataclass(frozen=True)
class Material:
    """Either the user's rows or the filler for built-in probes."""

    settings: DetectSettings
    rows: Sequence[Probe] | None = None
    filler: Filler | None = None

    @classmethod
    def read(cls, settings: DetectSettings) -> "Material":
        if settings.probes != BUILTIN:
            return cls(settings, rows=read_probes(Path(settings.probes)))
        paragraphs = read_filler(settings.filler)
        return cls(settings, filler=Filler.of(paragraphs, continuous=settings.filler is not None))

    @property
    def hash(self) -> str:
        if self.filler is not None:
            return content_key(facts.source(), self.filler.paragraphs)
        return content_key([content_key(asdict(row)) for row in self.rows or ()])

    @property
    def trial_count(self) -> int:
        if self.rows is None:
            return self.settings.trials or BUILTIN_TRIALS
        return len(self._rows("detection")[: self.settings.trials])

    @property
    def max_new_tokens(self) -> int:
        short = self.rows is None and not self.settings.thinking
        return self.settings.max_new_tokens or (builtin.REPLY_TOKENS if short else MAX_NEW_TOKENS)

    @property
    def holds_out(self) -> bool:
        return bool(self.settings.holdout and (self.rows is None or self._rows("evaluation")))

    def require_fit(self, encoder: Encoder) -> None:
        """Refuse now what a later stage would refuse for its length."""
        if self.rows is not None:
            encoder.encode_all(self.rows)
            return
        designs = [Design(kind, "easy") for kind in self.settings.kinds or get_args(Kind)]
        for length in {min(self.settings.lengths), max(self.settings.lengths)}:
            for side in get_args(Side):
                self.probes(side, encoder, designs, 1, lengths=[length])

    def detection(self, encoder: Encoder, designs: Sequence[Design]) -> list[Trial]:
        return encoder.encode_all(self.probes("detection", encoder, designs, self.settings.trials))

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
        """Where nothing is held out, evaluation gets the detection probes."""
        side = side if self.holds_out else "detection"
        if self.filler is None:
            return self._rows(side)[:trials]
        settings = self.settings
        lengths = lengths or settings.lengths
        if encoder.limit and max(lengths) > encoder.limit:
            raise InputError(
                f"A length of {max(lengths)} is longer than the model's context of "
                f"{encoder.limit} tokens. Lower --lengths, or use another model."
            )
        if encoder.limit:  # A prompt that fills the context leaves no room to answer.
            lengths = [min(length, encoder.limit - builtin.REPLY_TOKENS) for length in lengths]
        pool = Pool.of(side, self.filler, settings.holdout)
        overhead = encoder.measure(encoder.frame)
        builder = Builder(pool, lengths, f"{settings.seed}{stream}", encoder.measure, overhead)
        return builder.probes(designs, trials or BUILTIN_TRIALS, literal=literal)

    def _rows(self, side: Side) -> list[Probe]:
        return getattr(split_rows(self.rows or (), self.settings.holdout, self.settings.seed), side)
