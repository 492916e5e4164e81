"""Finished results, keyed by their content, so that nothing is computed twice."""

import hashlib
import json
import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors import SafetensorError, numpy

from locos._errors import warn
from locos._files import write_atomic
from locos._names import PARAMETRIC, parse_task
from locos._run.analysis import (
    parametric_rows,
)
from locos._run.folder import DamagedRunError, Run
from locos._run.records import (
    ABLATION_FILES,
    COMPRESSION_FILES,
    AblatedHeads,
    AblationOutput,
    AblationRow,
    CompressionRow,
    Condition,
    DivergenceRow,
)


def content_key(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:24]


class Journal:
    """Records and arrays. With a folder they outlast a crash; without, they stay in memory.

    Under torchrun each process appends to a file of its own, which rank 0 merges into its own.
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
        tidies = rank == 0 and self._writes
        self._records = _replay(folder / _journal(0), mend=tidies)
        for left in sorted(folder.glob("journal-*.jsonl")) if tidies else ():
            self.learn(_replay(left, mend=False))
            left.unlink()

    def get(self, key: str) -> Any:
        return self._records.get(key)

    def section(self, prefix: str) -> dict[str, Any]:
        """The records whose keys start so, oldest first."""
        return {key: record for key, record in self._records.items() if key.startswith(prefix)}

    def put(self, records: Mapping[str, Any]) -> None:
        """Store all of the records or, after a crash, none: they share a line. None erases one."""
        self._append(records)
        _update(self._records, records)

    def learn(self, records: Mapping[str, Any]) -> None:
        """Store records that every process has. Only rank 0 writes them to disk."""
        if records and self._rank == 0:
            self._append(records)
        _update(self._records, records)

    def drop_own_journal(self) -> None:
        """Delete this process's file, once rank 0 has stored all that is in it."""
        if self._folder is not None and self._rank:
            (self._folder / _journal(self._rank)).unlink(missing_ok=True)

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
            with (self._folder / _journal(self._rank)).open("ab") as journal:
                journal.write(json.dumps(records).encode() + b"\n")
                journal.flush()
                os.fsync(journal.fileno())


@dataclass
class Scored:
    output: str
    # Why the trial fails the gate; None if it passes.
    reason: str | None
    answer_steps: int = 0
    # A score for each head, from each detector that counts this trial.
    scores: dict[str, np.ndarray] = field(default_factory=dict)
    # All that the model generated, so that a detector added later reads the same reply.
    tokens: list[int] = field(default_factory=list)
    # The detectors that were tried, and do not count this trial.
    declined: set[str] = field(default_factory=set)
    ending: str | None = None

    def tried(self, detector: str) -> bool:
        return detector in self.scores or detector in self.declined


class TrialStore:
    """Each detection trial's reply in the journal, and its scores in the journal's array files.

    ``labels`` gives each detector of interest the name that its scores are stored under.
    """

    def __init__(self, journal: Journal, labels: Mapping[str, str]) -> None:
        self._journal, self._labels = journal, labels
        self._files: dict[str, dict[str, np.ndarray]] = {}

    def get(self, key: str) -> Scored | None:
        """Scores whose file is lost are left out, as if their detector had not been tried."""
        if (record := self._journal.get(key)) is None:
            return None
        output, reason, answer_steps, tokens, files, *more = record
        # Format 1 did not store why a reply ended.
        ending = more[0] if more else None
        result = Scored(output, reason, answer_steps, tokens=tokens, ending=ending)
        for name, label in self._labels.items():
            if label not in files:
                continue
            if files[label] is None:
                result.declined.add(name)
            elif (scores := self._arrays(files[label]).get(f"{key}/{label}")) is not None:
                result.scores[name] = scores
        return result

    def records(self, results: Mapping[str, Scored]) -> dict[str, list[object]]:
        """Store the scores, and give the journal's records of them and of those already there."""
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
            # Scores that were stored under another verdict go with it.
            earlier = self._journal.get(key)
            files = dict(earlier[4]) if earlier and earlier[1] == new.reason else {}
            files |= {self._labels[name]: file for name in new.scores}
            files |= {self._labels[name]: None for name in sorted(new.declined)}
            records[key] = [new.output, new.reason, new.answer_steps, new.tokens, files, new.ending]
        return records

    def _arrays(self, file: str) -> dict[str, np.ndarray]:
        if file not in self._files and (arrays := self._journal.get_arrays(file)):
            self._files[file] = arrays
        return self._files.get(file, {})


def _update(known: dict[str, Any], records: Mapping[str, Any]) -> None:
    for key, record in records.items():
        known[key] = record
        if record is None:
            del known[key]


def _journal(rank: int) -> str:
    return f"journal-{rank}.jsonl" if rank else "journal.jsonl"


def _replay(journal: Path, *, mend: bool) -> dict[str, Any]:
    """The whole records. ``mend`` cuts off a torn last line, so that more can follow."""
    records: dict[str, Any] = {}
    if not journal.exists():
        return records
    with journal.open("r+b" if mend else "rb") as lines:
        whole = 0
        for line in lines:
            if not line.endswith(b"\n"):
                break
            whole += len(line)
            try:
                _update(records, json.loads(line))
            except (ValueError, AttributeError):
                continue  # Damaged: its work is done again.
        if mend:
            lines.truncate(whole)
    return records


_ALL, _POINTS, _HEADS = "table/", "table/point/", "table/heads"
_COMPRESSION, _DIVERGENCE = "table/compression", "table/divergence"


class Point(NamedTuple):
    """One task under one condition: every graded reply, and their means."""

    rows: list[AblationRow]
    outputs: list[AblationOutput]


class Tables:
    """The tables in a journal. Every process of a command has the same."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal

    def conditions(self) -> dict[str, dict[Condition, int]]:
        """By task, those that it was measured under, with their numbers of trials."""
        found: dict[str, dict[Condition, int]] = defaultdict(dict)
        for row in (point["rows"][0] for point in self._journal.section(_POINTS).values()):
            found[row["task"]][Condition(row["heads"], row["k"], row["mode"])] = row["n"]
        return dict(found)

    def draws(self) -> dict[str, dict[Condition, int]]:
        """Likewise, how often each trial was answered: the draws of heads times the seeds."""
        found: dict[str, dict[Condition, int]] = defaultdict(dict)
        for last in (point["outputs"][-1] for point in self._journal.section(_POINTS).values()):
            condition = Condition(last["heads"], last["k"], last["mode"])
            found[last["task"]][condition] = last["draw"] + 1
        return found

    def hash(self) -> str:
        return content_key(self._journal.section(_ALL))

    def head_sets(self) -> list[AblatedHeads]:
        return [AblatedHeads(**each) for each in self._journal.get(_HEADS) or ()]

    def add(self, points: Iterable[Point], sets: Sequence[AblatedHeads]) -> None:
        """What is measured again takes the place of the old; the rest comes last."""
        merged = {(each.heads, each.k, each.draw): each for each in (*self.head_sets(), *sets)}
        self._prefix_cache(_records(points) | {_HEADS: _dumped(merged.values())})

    def set_compression(
        self, rows: Sequence[CompressionRow], divergence: Sequence[DivergenceRow]
    ) -> None:
        self._prefix_cache({_COMPRESSION: _dumped(rows), _DIVERGENCE: _dumped(divergence)})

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

    def _prefix_cache(self, records: dict[str, Any]) -> None:
        # Compared by hash, since NaN equals nothing.
        known = {key: content_key(self._journal.get(key)) for key in records}
        self._journal.learn({k: v for k, v in records.items() if content_key(v) != known[k]})

    def recover(self, run: Run, *, writes: bool) -> None:
        """Once, as a run is opened: restore what the journal lacks, as after work/ was deleted."""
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
                    _give_up(run, COMPRESSION_FILES, "compress")
        try:
            points = _points(run.ablation(), run.ablation_outputs())
            records |= _records(points) | {_HEADS: _dumped(run.ablated_heads())}
        except DamagedRunError:
            if _HEADS not in known and writes:
                _give_up(run, ABLATION_FILES, "ablate")
        self._prefix_cache(
            {key: each for key, each in records.items() if each and key not in known}
        )


def _give_up(run: Run, files: Sequence[str], command: str) -> None:
    kept = run.set_aside("damaged", files)
    run.save_manifest()
    warn(
        f"The results of {command} are damaged and have no copy in work/. What is left of them is "
        f"in {kept}. Repeat the {command} commands that run.json lists."
    )


def _points(rows: Sequence[AblationRow], outputs: Sequence[AblationOutput]) -> list[Point]:
    found: dict[tuple[Any, ...], Point] = defaultdict(lambda: Point([], []))
    for line in outputs:
        found[line.task, line.heads, line.k, line.mode].outputs.append(line)
    tasks = {task for task, *_ in found}
    for row in rows:
        if parse_task(row.task).base != PARAMETRIC:
            # The rows of one kind of question are called task:kind.
            task = max(
                (t for t in tasks if f"{row.task}:".startswith(f"{t}:")), key=len, default=""
            )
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
