"""Finished results, keyed by their content, so that nothing is computed twice."""

import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, numpy

from locos._files import write_atomic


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
