"""The journal: finished results under a hash of their inputs, so that nothing is computed twice.

``TrialStore`` and ``Tables`` are typed views of it, for detection and for ablation and compression.
"""

import hashlib
import json
import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors import SafetensorError, numpy

from locos._errors import warn
from locos._files import write_atomic
from locos._names import PARAMETRIC, parse_task
from locos._run.analysis import parametric_rows
from locos._run.folder import DamagedRunError, Run
from locos._run.records import (
    ABLATION_FILES,
    COMPRESSION_FILES,
    NOTHING_ABLATED,
    AblatedHeads,
    AblationOutput,
    AblationRow,
    CompressionRow,
    Condition,
    DivergenceRow,
)

# The keys of ``Tables``, and their prefixes.
_ALL, _POINTS, _HEADS = "table/", "table/point/", "table/heads"
_COMPRESSION, _DIVERGENCE = "table/compression", "table/divergence"


def content_key(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:24]


class Journal:
    """A key-value store of JSON records and arrays: an append-only log in a folder, or in memory.

    Under torchrun each rank appends to its own log. On opening, rank 0 merges any that are left.
    """

    def __init__(
        self, folder: Path | None = None, rank: int = 0, *, read_only: bool = False
    ) -> None:
        self._folder, self._rank, self._writes = folder, rank, not read_only
        self._records: dict[str, Any] = {}
        self._arrays: dict[str, dict[str, np.ndarray]] = {}
        if folder is None:
            return
        if self._writes:
            folder.mkdir(exist_ok=True)
        repairs = rank == 0 and self._writes
        self._records = _replay(folder / _log_name(0), repair=repairs)
        for leftover in sorted(folder.glob("journal-*.jsonl")) if repairs else ():
            self.learn(_replay(leftover, repair=False))
            leftover.unlink()

    def get(self, key: str) -> Any:
        return self._records.get(key)

    def section(self, prefix: str) -> dict[str, Any]:
        """The records whose keys start with ``prefix``, oldest first."""
        return {key: record for key, record in self._records.items() if key.startswith(prefix)}

    def put(self, records: Mapping[str, Any]) -> None:
        """Store the records atomically, as one line of the log. A value of None deletes its key."""
        self._append(records)
        _update(self._records, records)

    def learn(self, records: Mapping[str, Any]) -> None:
        """Like ``put``, for records that every rank has. Only rank 0 writes them to disk."""
        if records and self._rank == 0:
            self._append(records)
        _update(self._records, records)

    def delete_rank_log(self) -> None:
        """Delete this rank's log. Call it only after rank 0 has stored the same records."""
        if self._folder is not None and self._rank:
            (self._folder / _log_name(self._rank)).unlink(missing_ok=True)

    def get_arrays(self, key: str) -> dict[str, np.ndarray] | None:
        if self._folder is None or key in self._arrays:
            return self._arrays.get(key)
        try:
            return numpy.load((self._folder / f"{key}.safetensors").read_bytes())
        except (FileNotFoundError, SafetensorError):
            return None

    def put_arrays(self, key: str, arrays: dict[str, np.ndarray]) -> None:
        if self._folder is None or not self._writes:
            self._arrays[key] = arrays
        else:
            write_atomic(self._folder / f"{key}.safetensors", numpy.save(arrays))

    def _append(self, records: Mapping[str, Any]) -> None:
        if self._folder is not None and self._writes:
            with (self._folder / _log_name(self._rank)).open("ab") as log:
                log.write(json.dumps(records).encode() + b"\n")
                log.flush()
                os.fsync(log.fileno())


def _update(known: dict[str, Any], records: Mapping[str, Any]) -> None:
    for key, record in records.items():
        known[key] = record
        if record is None:
            del known[key]


def _log_name(rank: int) -> str:
    return f"journal-{rank}.jsonl" if rank else "journal.jsonl"


def _replay(log: Path, *, repair: bool) -> dict[str, Any]:
    """A log's records. ``repair`` truncates a half-written last line, so that appends are safe."""
    records: dict[str, Any] = {}
    if not log.exists():
        return records
    with log.open("r+b" if repair else "rb") as lines:
        complete_bytes = 0
        for line in lines:
            if not line.endswith(b"\n"):
                break
            complete_bytes += len(line)
            with suppress(ValueError, AttributeError):  # A damaged line's work is done again.
                _update(records, json.loads(line))
        if repair:
            lines.truncate(complete_bytes)
    return records


@dataclass
class Scored:
    """One detection trial's reply and scores."""

    output: str
    # Why the trial is not scored, such as a wrong answer. None if it passes.
    reason: str | None
    answer_steps: int = 0
    # A score for each head, from each detector that counts this trial.
    scores: dict[str, np.ndarray] = field(default_factory=dict)
    # All that the model generated, so that a detector added later reads the same reply.
    tokens: list[int] = field(default_factory=list)
    # The detectors that ran and skipped this trial.
    declined: set[str] = field(default_factory=set)
    ending: str | None = None
    gold_logprob: float | None = None

    def tried(self, detector: str) -> bool:
        return detector in self.scores or detector in self.declined


class TrialStore:
    """Each detection trial's reply in the journal, and its scores in the journal's array files.

    ``labels`` maps the detectors to the names that their scores are stored under. A record is
    [output, reason, answer steps, tokens, {label: array file or None if declined}, ending, the
    gold answer's log-probability].
    """

    def __init__(self, journal: Journal, labels: Mapping[str, str]) -> None:
        self._journal, self._labels = journal, labels
        self._files: dict[str, dict[str, np.ndarray]] = {}

    def get(self, key: str) -> Scored | None:
        """Scores whose file is missing are left out, so that their detector runs again."""
        if (record := self._journal.get(key)) is None:
            return None
        output, reason, answer_steps, tokens, files, *more = record
        result = Scored(output, reason, answer_steps, tokens=tokens)
        result.ending, result.gold_logprob = [*more, None, None][:2]  # Older records lack these.
        for name, label in self._labels.items():
            if label not in files:
                continue
            if files[label] is None:
                result.declined.add(name)
            elif (scores := self._arrays(files[label]).get(f"{key}/{label}")) is not None:
                result.scores[name] = scores
        return result

    def records(self, results: Mapping[str, Scored]) -> dict[str, list[object]]:
        """Write the scores to an array file. Returns the records for the caller to ``put``."""
        arrays = {
            f"{key}/{self._labels[name]}": scores
            for key, result in results.items()
            for name, scores in result.scores.items()
        }
        file = content_key(sorted(arrays))
        if arrays:
            self._journal.put_arrays(file, arrays)
            self._files[file] = arrays
        records: dict[str, list[object]] = {}
        for key, new in results.items():
            # Keep other detectors' stored scores, unless the reply is now graded differently.
            earlier = self._journal.get(key)
            files = dict(earlier[4]) if earlier and earlier[1] == new.reason else {}
            files |= {self._labels[name]: file for name in new.scores}
            files |= {self._labels[name]: None for name in sorted(new.declined)}
            reply = new.output, new.reason, new.answer_steps, new.tokens
            records[key] = [*reply, files, new.ending, new.gold_logprob]
        return records

    def _arrays(self, file: str) -> dict[str, np.ndarray]:
        if file not in self._files and (arrays := self._journal.get_arrays(file)):
            self._files[file] = arrays
        return self._files.get(file, {})


class Point(NamedTuple):
    """One task under one condition: its rows of ablation.csv, and the graded replies."""

    rows: list[AblationRow]
    outputs: list[AblationOutput]


class Tables:
    """The ablation and compression results. Their files are written from the journal."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal

    def conditions(self) -> dict[str, dict[Condition, int]]:
        """By task and condition, the number of trials that were measured."""
        found: dict[str, dict[Condition, int]] = defaultdict(dict)
        for row in (point["rows"][0] for point in self._journal.section(_POINTS).values()):
            found[row["task"]][_condition(row)] = row["n"]
        return dict(found)

    def trial_ids(self) -> dict[str, list[str]]:
        """By task, those that the intact model answered."""
        points = (point["outputs"] for point in self._journal.section(_POINTS).values())
        intact = (outputs for outputs in points if _condition(outputs[0]) == NOTHING_ABLATED)
        return {outputs[0]["task"]: [each["id"] for each in outputs] for outputs in intact}

    def draws(self) -> dict[str, dict[Condition, int]]:
        """By task and condition, the replies per trial: random head sets times sampling seeds."""
        found: dict[str, dict[Condition, int]] = defaultdict(dict)
        for last in (point["outputs"][-1] for point in self._journal.section(_POINTS).values()):
            found[last["task"]][_condition(last)] = last["draw"] + 1
        return found

    def hash(self) -> str:
        return content_key(self._journal.section(_ALL))

    def head_sets(self) -> list[AblatedHeads]:
        return [AblatedHeads(**each) for each in self._journal.get(_HEADS) or ()]

    def add(self, points: Iterable[Point], sets: Sequence[AblatedHeads]) -> None:
        """A point that is measured again keeps its position. New ones are appended."""
        merged = {(each.heads, each.k, each.draw): each for each in (*self.head_sets(), *sets)}
        self._store(_records(points) | {_HEADS: _dumped(merged.values())})

    def set_compression(
        self, rows: Sequence[CompressionRow], divergence: Sequence[DivergenceRow]
    ) -> None:
        self._store({_COMPRESSION: _dumped(rows), _DIVERGENCE: _dumped(divergence)})

    def clear(self) -> None:
        self._journal.learn(dict.fromkeys(self._journal.section(_ALL)))

    def write_files(self, run: Run) -> None:
        journal = self._journal
        if points := journal.section(_POINTS).values():
            rows = [AblationRow(**row) for point in points for row in point["rows"]]
            outputs = [AblationOutput(**line) for point in points for line in point["outputs"]]
            run.save_ablated_heads(self.head_sets())
            run.save_ablation(rows + parametric_rows(outputs, run.manifest.seed), outputs)
        if stored := journal.get(_COMPRESSION):
            run.save_compression([CompressionRow(**row) for row in stored])
        if stored := journal.get(_DIVERGENCE):
            run.save_divergence([DivergenceRow(**row) for row in stored])

    def _store(self, records: dict[str, Any]) -> None:
        # Skip unchanged records. They are compared by hash, since NaN != NaN.
        known = {key: content_key(self._journal.get(key)) for key in records}
        self._journal.learn({k: v for k, v in records.items() if content_key(v) != known[k]})

    def recover(self, run: Run, *, writes: bool) -> None:
        """Copy into the journal the results that only the files have, as after work/ is deleted."""
        known = self._journal.section(_ALL)
        records: dict[str, Any] = {}
        try:
            records = {
                _COMPRESSION: _dumped(run.compression()),
                _DIVERGENCE: _dumped(run.divergence()),
            }
        except DamagedRunError:
            if _COMPRESSION not in known:
                run.manifest.compression = None
                if writes:
                    _set_aside_damaged(run, COMPRESSION_FILES, "compress")
        try:
            points = _points(run.ablation(), run.ablation_outputs())
            records |= _records(points) | {_HEADS: _dumped(run.ablated_heads())}
        except DamagedRunError:
            if _HEADS not in known and writes:
                _set_aside_damaged(run, ABLATION_FILES, "ablate")
        self._store({key: each for key, each in records.items() if each and key not in known})


def _condition(record: Mapping[str, Any]) -> Condition:
    return Condition(record["heads"], record["k"], record["mode"])


def _set_aside_damaged(run: Run, files: Sequence[str], command: str) -> None:
    kept = run.set_aside("damaged", files)
    run.save_manifest()
    warn(
        f"The results of {command} are damaged and have no copy in work/. What is left of them is "
        f"in {kept}. Repeat the {command} commands that run.json lists."
    )


def _points(rows: Sequence[AblationRow], outputs: Sequence[AblationOutput]) -> list[Point]:
    """Regroup the two ablation files. Pooled rows are dropped, since they are derived."""
    found: dict[tuple[Any, ...], Point] = defaultdict(lambda: Point([], []))
    for line in outputs:
        found[line.task, line.heads, line.k, line.mode].outputs.append(line)
    tasks = {task for task, *_ in found}
    for row in rows:
        if parse_task(row.task).base != PARAMETRIC:
            # A row may be named task:kind, and a task's own name may contain a colon too.
            candidates = (task for task in tasks if f"{row.task}:".startswith(f"{task}:"))
            task = max(candidates, key=len, default="")
            found[task, row.heads, row.k, row.mode].rows.append(row)
    if not all(point.rows and point.outputs for point in found.values()):
        raise DamagedRunError("ablation.csv and its replies do not match.")
    return list(found.values())


def _records(points: Iterable[Point]) -> dict[str, Any]:
    return {
        _POINTS + content_key(rows[0].task, rows[0].heads, rows[0].k, rows[0].mode): {
            "rows": _dumped(rows),
            "outputs": _dumped(outputs),
        }
        for rows, outputs in points
    }


def _dumped(records: Iterable[Any]) -> list[dict[str, Any]]:
    return [record.model_dump() for record in records]
