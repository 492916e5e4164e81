"""Reading and writing the result files of a run."""

import csv
import json
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import TypeVar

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
    Manifest,
    Record,
    TrialRecord,
)
from locos._scores import Scores

R = TypeVar("R", bound=Record)

MANIFEST = "run.json"
_CONCLUSIONS = (
    "ablation.csv",
    "ablation_outputs.jsonl",
    "ablation_heads.jsonl",
    "compression.csv",
    "report.html",
)
# Every name that a run uses, or will once it has been ablated, compressed and reported.
NAMES = {MANIFEST, "probes.jsonl", "trials.jsonl", "scores", "work", "superseded", *_CONCLUSIONS}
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
            return cls(path, Manifest.model_validate(stored))

    def save_manifest(self) -> None:
        write_atomic(self.path / MANIFEST, self.manifest.model_dump_json(indent=2) + "\n")

    @property
    def detection(self) -> Detection:
        detection = self.manifest.detection
        if detection is None:
            raise InputError(f"Detection in {self.path} is unfinished. Run its command again.")
        return detection

    def require_scores(self) -> None:
        if not self.detection.detectors:
            raise InputError(f"{self.path} has no scores: none of its trials passed the gate.")

    @property
    def main_detector(self) -> str:
        self.require_scores()
        return self.detection.main_detector or self.detection.detectors[0]

    def probes(self) -> list[Probe]:
        """The user's rows, kept so that later commands do not need their file."""
        file, reader = self.path / "probes.jsonl", TypeAdapter(Probe)
        with _readable(file), file.open("rb") as lines:
            return [reader.validate_json(line) for line in lines]

    def save_probes(self, probes: Iterable[Probe]) -> None:
        write_atomic(self.path / "probes.jsonl", (_line(asdict(probe)) for probe in probes))

    def trials(self) -> list[TrialRecord]:
        return self._read_lines("trials.jsonl", TrialRecord)

    def save_trials(self, trials: Iterable[TrialRecord], other_set: str | None = None) -> None:
        self._write_lines(
            f"scores/trials@{other_set}.jsonl" if other_set else "trials.jsonl", trials
        )

    def scores(self, detector: str) -> Scores:
        if detector not in self.detection.detectors:
            held = ", ".join(self.detection.detectors) or "none, since no trial passed"
            raise InputError(f"{self.path} has no {detector!r} scores. It has: {held}.")
        folder = self.path / "scores"
        kinds = {
            file.parent.name: self._read_scores(file, {})
            for file in sorted(folder.glob(f"*/{detector}.csv"))
        }
        return self._read_scores(folder / f"{detector}.csv", kinds)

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
            write_csv(folder / kind / f"{scores.detector}.csv", _SCORE_COLUMNS, rows)

    def ablation(self) -> list[AblationRow]:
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

    def retract_detection(self) -> None:
        """Make way for scores from other trials, keeping what the old ones led to."""
        manifest = self.manifest
        if manifest.detection is not None:
            kept = self.path / "superseded" / f"{manifest.detection.trials}-trials"
            for name in _CONCLUSIONS:
                if (file := self.path / name).exists():
                    kept.mkdir(parents=True, exist_ok=True)
                    file.replace(kept / name)
        manifest.detection = manifest.compression = manifest.controls_follow = None
        manifest.ablation_files, manifest.ablation_warnings = {}, []
        # While the files are being replaced, nobody may read them as one result.
        self.save_manifest()
        if (self.path / "scores").exists():
            shutil.rmtree(self.path / "scores")

    def compression(self) -> list[CompressionRow]:
        return self._read_table("compression.csv", CompressionRow)

    def save_compression(self, rows: Sequence[CompressionRow]) -> None:
        self._write_table("compression.csv", CompressionRow, rows)

    def _read_scores(self, file: Path, by_kind: dict[str, Scores]) -> Scores:
        shape, folder = self.manifest.model.shape, self.path / "scores"
        tensors = folder / f"{file.stem}.safetensors"
        with _readable(tensors), safe_open(tensors, "numpy") as stored:
            counts = json.loads(stored.metadata()["trials"])
        with _readable(file):
            rows = {(int(row["layer"]), int(row["head"])): row for row in read_csv(file)}
            values, low, high = (
                np.array([float(rows[head][column] or "nan") for head in shape.heads])
                for column in _SCORE_COLUMNS[2:]
            )
            trials = counts["" if file.parent == folder else file.parent.name]
        return Scores(file.stem, shape, values, low, high, trials, by_kind)

    def _read_lines(self, name: str, record: type[R]) -> list[R]:
        file = self.path / name
        if not file.exists():
            return []
        with _readable(file), file.open("rb") as lines:
            return [record.model_validate_json(line) for line in lines]

    def _write_lines(self, name: str, records: Iterable[Record]) -> None:
        write_atomic(self.path / name, (_line(record.model_dump()) for record in records))

    def _read_table(self, name: str, record: type[R]) -> list[R]:
        file = self.path / name
        if not file.exists():
            return []
        with _readable(file):
            return [record.model_validate(row) for row in read_csv(file)]

    def _write_table(self, name: str, record: type[R], rows: Sequence[R]) -> None:
        cells = (row.model_dump().values() for row in rows)
        write_csv(self.path / name, list(record.model_fields), cells)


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
        remedy = "" if file.name == MANIFEST else " The command that made the run rebuilds it."
        raise InputError(f"{file} is damaged or not from locos ({cause}).{remedy}") from error
