"""Finished units of work, keyed by their content, so that nothing is computed twice."""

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


class Work:
    """Records and arrays. With a folder they outlast a crash; without, they stay in memory."""

    def __init__(self, folder: Path | None = None) -> None:
        self._folder = folder
        self._records: dict[str, Any] = {}
        self._arrays: dict[str, dict[str, np.ndarray]] = {}
        if folder is not None:
            folder.mkdir(exist_ok=True)
            self._replay(folder / "journal.jsonl")

    def get(self, key: str) -> Any:
        return self._records.get(key)

    def put(self, records: Mapping[str, Any]) -> None:
        """Store all of the records or, after a crash, none: they share a line."""
        if self._folder is not None:
            with (self._folder / "journal.jsonl").open("ab") as journal:
                journal.write(json.dumps(records).encode() + b"\n")
                journal.flush()
                os.fsync(journal.fileno())
        self._records.update(records)

    def get_arrays(self, key: str) -> dict[str, np.ndarray] | None:
        if self._folder is None:
            return self._arrays.get(key)
        try:
            return numpy.load((self._folder / f"{key}.safetensors").read_bytes())
        except (FileNotFoundError, SafetensorError):
            return None

    def put_arrays(self, key: str, arrays: dict[str, np.ndarray]) -> None:
        if self._folder is None:
            self._arrays[key] = arrays
        else:
            write_atomic(self._folder / f"{key}.safetensors", numpy.save(arrays))

    def _replay(self, journal: Path) -> None:
        if not journal.exists():
            return
        with journal.open("r+b") as lines:
            whole = 0
            for line in lines:
                if not line.endswith(b"\n"):
                    break
                whole += len(line)
                try:
                    self._records.update(json.loads(line))
                except (ValueError, TypeError):
                    continue  # Damaged: its work is done again.
            lines.truncate(whole)
