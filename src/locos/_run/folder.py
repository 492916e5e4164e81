"""Reading and writing a run's result files. A run without a folder keeps them in memory."""

import csv
import json
import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote

import numpy as np
from pydantic import TypeAdapter
from safetensors import SafetensorError, numpy, safe_open

from locos._errors import InputError
from locos._files import read_csv, write_atomic, write_csv
from locos._options import DetectSettings
from locos._run import migrate
from locos._run.records import (
    ABLATION_FILES,
    CIRCUIT_FILES,
    COMPRESSION_FILES,
    FORMAT_VERSION,
    TRIALS,
    AblatedHeads,
    AblationOutput,
    AblationRow,
    CompressionRow,
    Detection,
    DivergenceRow,
    Manifest,
    PathRow,
    PilotResult,
    Record,
    Sender,
    TrialRecord,
)
from locos._run.scores import Scores
from locos._text.probe import Probe

R = TypeVar("R", bound=Record)

MANIFEST = "run.json"
_OTHER_TRIALS = "scores/trials@{}.jsonl"
# The probe set under which locos.evaluate keeps the trials behind the scores that it was given.
GIVEN = "given"
_FAILED_SCORES = "scores/failed.trials.safetensors"
# The files that go stale when the scores change.
_DERIVED = (*ABLATION_FILES, *CIRCUIT_FILES, *COMPRESSION_FILES, "report.html")
# Every name that a run uses, or will once it has been ablated, compressed and reported.
NAMES = {MANIFEST, "probes.jsonl", TRIALS, "scores", "work", "superseded", *_DERIVED}
_SCORE_COLUMNS = ("layer", "head", "score", "ci_low", "ci_high")
_READ_ERRORS = (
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
    """A run's manifest and results. Reading results that it does not have gives an empty list."""

    def __init__(self, folder: Path | None, manifest: Manifest) -> None:
        self.folder = folder
        self.manifest = manifest
        # Without a folder: file name -> the records that the file would hold.
        self._held: dict[str, Any] = {}

    @property
    def path(self) -> Path:
        assert self.folder is not None, "This run is in memory."
        return self.folder

    @classmethod
    def open(cls, path: Path) -> "Run":
        file = path / MANIFEST
        if not file.is_file():
            cause = f"it has no {MANIFEST}" if path.exists() else "it does not exist"
            raise InputError(f"{path} is not a run folder: {cause}. Make one with `locos detect`.")
        with _readable(file):
            return cls(path, migrate.current_manifest(json.loads(file.read_bytes()), path))

    def save_manifest(self) -> None:
        self.manifest.format_version = FORMAT_VERSION
        if self.folder:
            write_atomic(self.folder / MANIFEST, self.manifest.model_dump_json(indent=2) + "\n")

    @property
    def is_only_compressed(self) -> bool:
        """Whether `locos compress` made the run, and no detection has followed."""
        manifest = self.manifest
        return manifest.detection is None and (manifest.only_compress or bool(manifest.compression))

    @property
    def is_only_evaluated(self) -> bool:
        """Whether ``locos.evaluate`` made the run. Its scores, if any, were found elsewhere."""
        return self.manifest.detection is not None and not self.manifest.detection.trials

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
            why = "none of its trials passed the gate"
            why = "locos.evaluate made it, and was given none" if self.is_only_evaluated else why
            raise InputError(f"{self.path} has no scores: {why}.")

    @property
    def main_detector(self) -> str:
        self.require_scores()
        return self.detection.main_detector or self.detection.detectors[0]

    @property
    def settings(self) -> DetectSettings:
        return DetectSettings.parse(self.manifest.settings | migrate.probe_rules(self.manifest))

    @property
    def pilot(self) -> list[PilotResult]:
        return self.manifest.pilot

    def probes(self) -> list[Probe]:
        """The user's rows, kept so that later commands do not need their file."""
        if not self.folder:
            return self._held["probes.jsonl"]
        file, reader = self.path / "probes.jsonl", TypeAdapter(Probe)
        with _readable(file), file.open("rb") as lines:
            return [reader.validate_json(line) for line in lines]

    def save_probes(self, probes: Iterable[Probe]) -> None:
        if self.folder:
            write_atomic(self.folder / "probes.jsonl", (_line(asdict(probe)) for probe in probes))
        else:
            self._held["probes.jsonl"] = list(probes)

    def trials(self, other_set: str | None = None) -> list[TrialRecord]:
        return self._read(_OTHER_TRIALS.format(other_set) if other_set else TRIALS, TrialRecord)

    def ranking_trials(self) -> list[TrialRecord]:
        """Those that chose the heads. If they are ``GIVEN``, another model may have answered."""
        return self.trials(GIVEN if self.is_only_evaluated else None)

    @property
    def other_records(self) -> dict[str, list[TrialRecord]]:
        """The trials of each extra probe set."""
        return {name: self.trials(name) for name in self.detection.other_sets}

    def save_trials(self, trials: Iterable[TrialRecord], other_set: str | None = None) -> None:
        self._write(_OTHER_TRIALS.format(other_set) if other_set else TRIALS, TrialRecord, trials)

    def scores(self, detector: str) -> Scores:
        if detector not in self.detection.detectors:
            if self.is_only_compressed or self.is_only_evaluated:
                self.require_scores()
            held = ", ".join(self.detection.detectors) or "none, since no trial passed"
            raise InputError(f"{self.path} has no {detector!r} scores. It has: {held}.")
        if not self.folder:
            return replace(self._held[f"scores/{detector}"][0], _origin=self)
        tensors, whole = self.path / f"scores/{detector}.safetensors", self._scores_file(detector)
        with _readable(tensors), safe_open(tensors, "numpy") as stored:
            # The number of trials by kind of probe, with the total under "".
            counts = json.loads(stored.metadata()["trials"])
        files = {kind: self._scores_file(detector, kind) for kind in counts if kind}
        files = migrate.kind_files(self.manifest, files, whole)
        by_kind = {kind: self._read_scores(files[kind], counts[kind]) for kind in sorted(files)}
        return replace(self._read_scores(whole, counts[""]), by_kind=by_kind, _origin=self)

    def trial_scores(self, detector: str) -> np.ndarray:
        """[passed trials, heads], in the order of trials.jsonl and of the scores' CSV."""
        if not self.folder:
            return self._held[f"scores/{detector}"][1]
        with _readable(file := self.path / f"scores/{detector}.safetensors"):
            return numpy.load_file(file)["scores"]

    def save_scores(self, scores: Scores, trial_scores: np.ndarray) -> None:
        if not self.folder:
            self._held[f"scores/{scores.detector}"] = scores, trial_scores
            return
        counts = {"": scores.trials} | {kind: s.trials for kind, s in scores.by_kind.items()}
        tensors = numpy.save({"scores": trial_scores}, {"trials": json.dumps(counts)})
        write_atomic(self.path / f"scores/{scores.detector}.safetensors", tensors)
        for kind, part in {"": scores, **scores.by_kind}.items():
            columns = np.stack([part.values, part.ci_low, part.ci_high], axis=1).tolist()
            rows = [(*head, *row) for head, row in zip(part.heads, columns, strict=True)]
            write_csv(self._scores_file(scores.detector, kind), _SCORE_COLUMNS, rows)

    def failed_scores(self) -> dict[str, np.ndarray]:
        """By "detector/trial id", the scores that `locos compare` took on failed trials."""
        if not self.folder:
            return self._held.get(_FAILED_SCORES, {})
        with _readable(file := self.path / _FAILED_SCORES):
            return numpy.load_file(file) if file.exists() else {}

    def save_failed_scores(self, scores: dict[str, np.ndarray]) -> None:
        if not self.folder:
            self._held[_FAILED_SCORES] = scores
        elif scores:
            write_atomic(self.path / _FAILED_SCORES, numpy.save(scores))

    def ablation(self) -> list[AblationRow]:
        self.ablated_heads()  # Raises if the head sets behind the rows are missing or damaged.
        return self._read("ablation.csv", AblationRow)

    def ablation_outputs(self) -> list[AblationOutput]:
        return self._read("ablation_outputs.jsonl", AblationOutput)

    def save_ablation(self, rows: Sequence[AblationRow], outputs: Iterable[AblationOutput]) -> None:
        self._write("ablation_outputs.jsonl", AblationOutput, outputs)
        self._write("ablation.csv", AblationRow, rows)

    def ablated_heads(self) -> list[AblatedHeads]:
        return self._read("ablation_heads.jsonl", AblatedHeads)

    def save_ablated_heads(self, sets: Iterable[AblatedHeads]) -> None:
        self._write("ablation_heads.jsonl", AblatedHeads, sets)

    def senders(self) -> list[Sender]:
        return self._read("circuit.jsonl", Sender)

    def latest_senders(self) -> list[Sender]:
        """Those of the ranking whose paths were measured last."""
        every = self.senders()
        return [each for each in every if each.heads == every[-1].heads]

    def paths(self) -> list[PathRow]:
        return self._read("paths.csv", PathRow)

    def save_paths(self, senders: Sequence[Sender], paths: Sequence[PathRow]) -> None:
        """These replace the run's earlier paths of the same ranking."""
        ranking = senders[0].heads
        with suppress(DamagedRunError):
            paths, senders = (
                [*(each for each in self.paths() if each.heads != ranking), *paths],
                [*(each for each in self.senders() if each.heads != ranking), *senders],
            )
        self._write("paths.csv", PathRow, paths)
        self._write("circuit.jsonl", Sender, senders)

    def keep_copy(self, name: str, files: Sequence[str] = _DERIVED) -> Path:
        """Copy files to superseded/``name``, adding "+" to the name if it holds different ones.

        Calling it again completes a copy that was interrupted.
        """
        found = {f: (self.path / f).read_bytes() for f in files if (self.path / f).exists()}
        kept = self.path / "superseded" / name
        while any((kept / f).exists() and (kept / f).read_bytes() != found[f] for f in found):
            kept = kept.with_name(f"{kept.name}+")
        for file, content in found.items():
            write_atomic(kept / file, content)
        return kept

    def set_aside(self, name: str, files: Sequence[str] = _DERIVED) -> Path:
        """Move files under superseded/. None is deleted until all are copied."""
        kept = self.keep_copy(name, files)
        for file in files:
            self.manifest.lines.pop(file, None)
            (self.path / file).unlink(missing_ok=True)
        return kept

    def retract_detection(self) -> None:
        """Delete the scores, and clear all that the manifest derived from them."""
        manifest = self.manifest
        manifest.detection = manifest.compression = manifest.controls_follow = manifest.relay = None
        manifest.ablation_files, manifest.overlap, manifest.ablation_warnings = {}, {}, []
        manifest.task_hashes, manifest.reply_limits, manifest.lines = {}, {}, {}
        # Save first, so that a run with old and new files mixed never looks finished.
        self.save_manifest()
        if self.folder and (self.path / "scores").exists():
            shutil.rmtree(self.path / "scores")

    def compression(self) -> list[CompressionRow]:
        return self._read("compression.csv", CompressionRow)

    def save_compression(self, rows: Sequence[CompressionRow]) -> None:
        self._write("compression.csv", CompressionRow, rows)

    def divergence(self) -> list[DivergenceRow]:
        return self._read("divergence.csv", DivergenceRow)

    def save_divergence(self, rows: Sequence[DivergenceRow]) -> None:
        self._write("divergence.csv", DivergenceRow, rows)

    def _scores_file(self, detector: str, kind: str = "") -> Path:
        # The kind can come from the user's data, so escape anything that could form a path.
        folder = quote(kind, safe="").replace(".", "%2E")
        return self.path / "scores" / folder / f"{detector}.csv"

    def _read_scores(self, file: Path, trials: int) -> Scores:
        shape = self.manifest.model.shape
        with _readable(file):
            rows = {(int(row["layer"]), int(row["head"])): row for row in read_csv(file)}
            last = rows[shape.heads[-1]]
            # An editor may drop the last newline, so it is damage only if the row is implausible.
            lacks_newline = not file.read_bytes().endswith(b"\n")
            if lacks_newline and float(last["ci_high"]) < float(last["score"]):
                raise ValueError("it is cut short")
            values, low, high = (
                np.array([float(rows[head][column] or "nan") for head in shape.heads])
                for column in _SCORE_COLUMNS[2:]
            )
        scores = Scores(file.stem, shape, values, low, high, trials)
        return migrate.current_scores(self.manifest, scores)

    def _read(self, name: str, record: type[R]) -> list[R]:
        if not self.folder:
            return list(self._held.get(name, ()))
        with _readable(file := self.path / name):
            expected = self.manifest.lines.get(name, 0)
            *lines, torn = (file.read_bytes() if expected or file.exists() else b"").split(b"\n")
            if torn or len(lines) < expected:
                raise ValueError("it is cut short")
            if lines and file.suffix == ".csv":
                return [record.model_validate(row) for row in read_csv(file)]
            return [record.model_validate_json(line) for line in lines]

    def _write(self, name: str, record: type[R], rows: Iterable[R]) -> None:
        rows, is_csv = list(rows), name.endswith(".csv")
        if not self.folder:
            self._held[name] = rows
        elif is_csv:
            cells = (row.model_dump().values() for row in rows)
            write_csv(self.path / name, list(record.model_fields), cells)
        else:
            write_atomic(self.path / name, (_line(row.model_dump()) for row in rows))
        self.manifest.lines[name] = len(rows) + 1 if is_csv else len(rows)


def _line(fields: dict[str, object]) -> bytes:
    # Escaping non-ASCII keeps other readers from splitting a line at U+2028 and the like.
    return json.dumps(fields).encode() + b"\n"


@contextmanager
def _readable(file: Path) -> Iterator[None]:
    """Turn a failure to read or parse ``file`` into an error that says how to repair the run."""
    try:
        yield
    except InputError:
        raise
    except _READ_ERRORS as error:
        cause = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
        if file.name == MANIFEST:
            raise InputError(f"{file} is damaged or not from locos ({cause}).") from error
        state = "is missing" if isinstance(error, FileNotFoundError) else f"is damaged ({cause})"
        raise DamagedRunError(
            f"{file} {state}. Repeat the command that made the run: it rebuilds every result file."
        ) from error


def load_scores(run: str | os.PathLike[str], detector: str | None = None) -> Scores:
    """One detector's scores from a run folder: by default those of locos."""
    opened = Run.open(Path(run))
    return opened.scores(detector or opened.main_detector)
