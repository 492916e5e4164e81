"""Reading and writing the result files of a run."""

import csv
import json
import re
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import TypeVar
from urllib.parse import quote, unquote

import numpy as np
from pydantic import TypeAdapter
from safetensors import SafetensorError, numpy, safe_open

from locos._errors import InputError
from locos._files import read_csv, write_atomic, write_csv
from locos._probes.probe import Probe
from locos._run.records import (
    FORMAT_VERSION,
    AblatedHeads,
    AblationOutput,
    AblationRow,
    CompressionRow,
    Detection,
    DivergenceRow,
    Manifest,
    PilotResult,
    Record,
    TrialRecord,
)
from locos._scores import Scores
from locos._settings import DetectSettings

R = TypeVar("R", bound=Record)

MANIFEST = "run.json"
TRIALS, _OTHER_TRIALS = "trials.jsonl", "scores/trials@{}.jsonl"
ABLATION_FILES = ("ablation.csv", "ablation_outputs.jsonl", "ablation_heads.jsonl")
COMPRESSION_FILES = ("compression.csv", "divergence.csv")
# What rests on a ranking.
CONCLUSIONS = (*ABLATION_FILES, *COMPRESSION_FILES, "report.html")
# Every name that a run uses, or will once it has been ablated, compressed and reported.
NAMES = {MANIFEST, "probes.jsonl", TRIALS, "scores", "work", "superseded", *CONCLUSIONS}
_SCORE_COLUMNS = ("layer", "head", "score", "ci_low", "ci_high")
_DAMAGE = (
    ValueError,
    KeyError,
    TypeError,
    RecursionError,
    FileNotFoundError,
    SafetensorError,
    csv.Error,
)


class DamagedRunError(InputError):
    """A result file cannot be read."""


class Run:
    """A run folder. Readers of optional parts return an empty list where the part is absent."""

    def __init__(self, path: Path, manifest: Manifest) -> None:
        self.path = path
        self.manifest = manifest

    @classmethod
    def open(cls, path: Path) -> "Run":
        file = path / MANIFEST
        if not file.is_file():
            cause = f"it has no {MANIFEST}" if path.exists() else "it does not exist"
            raise InputError(f"{path} is not a run folder: {cause}. Make one with `locos detect`.")
        with _readable(file):
            stored = json.loads(file.read_bytes())
            if stored["format_version"] > FORMAT_VERSION:
                raise InputError(
                    f"{path} has format version {stored['format_version']}, from a newer locos; "
                    f"this one reads up to version {FORMAT_VERSION}. Upgrade locos."
                )
            run = cls(path, Manifest.model_validate(stored))
        if run.manifest.format_version == 1:
            run._migrate()
        return run

    def _migrate(self) -> None:
        """Fill in what format 1 did not record. No file changes until a command adds to the run."""
        manifest = self.manifest
        manifest.began_as, manifest.format_1_tasks = 1, list(manifest.ablation_files)
        if manifest.detection is not None:
            manifest.lines[TRIALS] = manifest.detection.trials
        if any((self.path / name).exists() for name in ABLATION_FILES):
            manifest.lines |= dict.fromkeys(ABLATION_FILES, 1)
        if manifest.compression is not None:
            manifest.lines["compression.csv"] = 1

    def save_manifest(self) -> None:
        self.manifest.format_version = FORMAT_VERSION
        write_atomic(self.path / MANIFEST, self.manifest.model_dump_json(indent=2) + "\n")

    @property
    def is_only_compressed(self) -> bool:
        manifest = self.manifest
        return manifest.detection is None and (manifest.only_compress or bool(manifest.compression))

    @property
    def detection(self) -> Detection:
        detection = self.manifest.detection
        if self.is_only_compressed:
            return Detection(detectors=[], trials=0, passed=0, forced=False)
        if detection is None:
            raise InputError(f"Detection in {self.path} is unfinished. Run its command again.")
        return detection

    def require_scores(self) -> None:
        if self.is_only_compressed and not self.manifest.compression:
            raise InputError(f"Compression in {self.path} is unfinished. Run its command again.")
        if self.is_only_compressed:
            raise InputError(
                f"{self.path} ranks only KV heads, for a cache. Score its query heads with "
                f"`locos detect MODEL -o {self.path}`."
            )
        if not self.detection.detectors:
            raise InputError(f"{self.path} has no scores: none of its trials passed the gate.")

    @property
    def main_detector(self) -> str:
        self.require_scores()
        return self.detection.main_detector or self.detection.detectors[0]

    @property
    def settings(self) -> DetectSettings:
        return DetectSettings.of(**self.manifest.settings, format_1=self.manifest.began_as == 1)

    @property
    def pilot(self) -> list[PilotResult]:
        return self.manifest.pilot

    @property
    def graders(self) -> dict[str, str]:
        """An earlier run names them only in its commands, where the last replaced its namesakes."""
        words = " ".join(word for command in self.manifest.commands for word in command)
        named = {f"+{name}": each for each, name in re.findall(r"--grade[ =](\S+:(\S+))", words)}
        return named | self.manifest.graders

    def probes(self) -> list[Probe]:
        """The user's rows, kept so that later commands do not need their file."""
        file, reader = self.path / "probes.jsonl", TypeAdapter(Probe)
        with _readable(file), file.open("rb") as lines:
            return [reader.validate_json(line) for line in lines]

    def save_probes(self, probes: Iterable[Probe]) -> None:
        write_atomic(self.path / "probes.jsonl", (_line(asdict(probe)) for probe in probes))

    def trials(self) -> list[TrialRecord]:
        return self._read_lines(TRIALS, TrialRecord)

    @property
    def other_records(self) -> dict[str, list[TrialRecord]]:
        """The trials of each further probe set."""
        sets = self.detection.other_sets
        return {name: self._read_lines(_OTHER_TRIALS.format(name), TrialRecord) for name in sets}

    def save_trials(self, trials: Iterable[TrialRecord], other_set: str | None = None) -> None:
        self._write_lines(_OTHER_TRIALS.format(other_set) if other_set else TRIALS, trials)

    def scores(self, detector: str) -> Scores:
        if detector not in self.detection.detectors:
            if self.is_only_compressed:
                self.require_scores()
            held = ", ".join(self.detection.detectors) or "none, since no trial passed"
            raise InputError(f"{self.path} has no {detector!r} scores. It has: {held}.")
        folder = self.path / "scores"
        tensors = folder / f"{detector}.safetensors"
        with _readable(tensors), safe_open(tensors, "numpy") as stored:
            counts = json.loads(stored.metadata()["trials"])
        # Format 1 named a kind's folder as the user had typed it.
        files = {unquote(file.parent.name): file for file in folder.glob(f"*/{detector}.csv")}
        if self.manifest.began_as > 1:
            files = {kind: self._scores_file(detector, kind) for kind in counts if kind}
        by_kind = {k: self._read_scores(files[k], counts[k]) for k in sorted(files) if k in counts}
        scores = self._read_scores(folder / f"{detector}.csv", counts[""])
        return replace(scores, by_kind=by_kind, _origin=self)

    def trial_scores(self, detector: str) -> np.ndarray:
        """[passed trials, heads], in the order of trials.jsonl and of the scores' CSV."""
        file = self.path / "scores" / f"{detector}.safetensors"
        with _readable(file):
            return numpy.load_file(file)["scores"]

    def save_scores(self, scores: Scores, trial_scores: np.ndarray) -> None:
        folder = self.path / "scores"
        counts = {"": scores.trials} | {kind: s.trials for kind, s in scores.by_kind.items()}
        tensors = numpy.save({"scores": trial_scores}, {"trials": json.dumps(counts)})
        write_atomic(folder / f"{scores.detector}.safetensors", tensors)
        for kind, part in {"": scores, **scores.by_kind}.items():
            columns = np.stack([part.values, part.ci_low, part.ci_high], axis=1).tolist()
            rows = [(*head, *row) for head, row in zip(part.heads, columns, strict=True)]
            write_csv(self._scores_file(scores.detector, kind), _SCORE_COLUMNS, rows)

    def ablation(self) -> list[AblationRow]:
        self.ablated_heads()  # Rows mean nothing without their heads, so a loss of those is said.
        return self._read_table("ablation.csv", AblationRow)

    def ablation_outputs(self) -> list[AblationOutput]:
        return self._read_lines("ablation_outputs.jsonl", AblationOutput)

    def save_ablation(self, rows: Sequence[AblationRow], outputs: Iterable[AblationOutput]) -> None:
        self._write_lines("ablation_outputs.jsonl", outputs)
        self._write_table("ablation.csv", AblationRow, rows)

    def ablated_heads(self) -> list[AblatedHeads]:
        return self._read_lines("ablation_heads.jsonl", AblatedHeads)

    def save_ablated_heads(self, sets: Iterable[AblatedHeads]) -> None:
        self._write_lines("ablation_heads.jsonl", sets)

    def keep_copy(self, name: str, files: Sequence[str] = CONCLUSIONS) -> Path:
        """Copy results under superseded/, never over others. A repeat completes a broken copy."""
        found = {f: (self.path / f).read_bytes() for f in files if (self.path / f).exists()}
        kept = self.path / "superseded" / name
        while any((kept / f).exists() and (kept / f).read_bytes() != found[f] for f in found):
            kept = kept.with_name(f"{kept.name}+")
        for file, content in found.items():
            write_atomic(kept / file, content)
        return kept

    def set_aside(self, name: str, files: Sequence[str] = CONCLUSIONS) -> Path:
        """Move results under superseded/. None goes before all have arrived."""
        kept = self.keep_copy(name, files)
        for file in files:
            self.manifest.lines.pop(file, None)
            (self.path / file).unlink(missing_ok=True)
        return kept

    def retract_detection(self) -> None:
        """Make way for other scores."""
        manifest = self.manifest
        manifest.detection = manifest.compression = manifest.controls_follow = manifest.relay = None
        manifest.ablation_files, manifest.overlap, manifest.ablation_warnings = {}, {}, []
        manifest.task_hashes, manifest.reply_limits, manifest.lines = {}, {}, {}
        # While the files are being replaced, nobody may read them as one result.
        self.save_manifest()
        if (self.path / "scores").exists():
            shutil.rmtree(self.path / "scores")

    def compression(self) -> list[CompressionRow]:
        return self._read_table("compression.csv", CompressionRow)

    def save_compression(self, rows: Sequence[CompressionRow]) -> None:
        self._write_table("compression.csv", CompressionRow, rows)

    def divergence(self) -> list[DivergenceRow]:
        return self._read_table("divergence.csv", DivergenceRow)

    def save_divergence(self, rows: Sequence[DivergenceRow]) -> None:
        self._write_table("divergence.csv", DivergenceRow, rows)

    def _scores_file(self, detector: str, kind: str) -> Path:
        # A kind may be a user's text, which must not choose a path.
        folder = quote(kind, safe="").replace(".", "%2E")
        return self.path / "scores" / folder / f"{detector}.csv"

    def _read_scores(self, file: Path, trials: int) -> Scores:
        shape = self.manifest.model.shape
        with _readable(file):
            rows = {(int(row["layer"]), int(row["head"])): row for row in read_csv(file)}
            last = rows[shape.heads[-1]]
            # An editor may drop the last line break. Then the last row must look whole.
            if not file.read_bytes().endswith(b"\n") and float(last["ci_high"]) < float(
                last["score"]
            ):
                raise ValueError("it is cut short")
            values, low, high = (
                np.array([float(rows[head][column] or "nan") for head in shape.heads])
                for column in _SCORE_COLUMNS[2:]
            )
        if self.manifest.began_as == 1 and values.any() and np.allclose(low, high, 1e-12, 0):
            # Format 1 gave the trials of a single group an interval of no width.
            low = high = np.full(len(values), np.nan)
        return Scores(file.stem, shape, values, low, high, trials)

    def _read_lines(self, name: str, record: type[R]) -> list[R]:
        with _readable(self.path / name):
            return [record.model_validate_json(line) for line in self._whole(name)]

    def _write_lines(self, name: str, records: Iterable[Record]) -> None:
        lines = [_line(record.model_dump()) for record in records]
        write_atomic(self.path / name, lines)
        self.manifest.lines[name] = len(lines)

    def _read_table(self, name: str, record: type[R]) -> list[R]:
        with _readable(file := self.path / name):
            rows = read_csv(file) if self._whole(name) else []
            return [record.model_validate(row) for row in rows]

    def _write_table(self, name: str, record: type[R], rows: Sequence[R]) -> None:
        cells = (row.model_dump().values() for row in rows)
        write_csv(self.path / name, list(record.model_fields), cells)
        self.manifest.lines[name] = len(rows) + 1

    def _whole(self, name: str) -> list[bytes]:
        """A file's lines, unless some are missing."""
        file, written = self.path / name, self.manifest.lines.get(name, 0)
        *lines, torn = (file.read_bytes() if written or file.exists() else b"").split(b"\n")
        if torn or len(lines) < written:
            raise ValueError("it is cut short")
        return lines


def _line(fields: dict[str, object]) -> bytes:
    # ASCII escapes keep U+2028 and its kin from splitting a line in other readers.
    return json.dumps(fields).encode() + b"\n"


@contextmanager
def _readable(file: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except _DAMAGE as error:
        cause = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
        if file.name == MANIFEST:
            raise InputError(f"{file} is damaged or not from locos ({cause}).") from error
        state = "is missing" if isinstance(error, FileNotFoundError) else f"is damaged ({cause})"
        raise DamagedRunError(
            f"{file} {state}. Repeat the command that made the run: it rebuilds every result file."
        ) from error
