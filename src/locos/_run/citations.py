"""The file that ``locos cite`` writes, and the folder beside it that holds its finished work."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from locos._errors import InputError
from locos._files import write_atomic

FORMAT_VERSION = 1
_MARKER = "citations.json"
_SHAPES = ({"id", "answer", "passage_scores", "statements"}, {"id", "error"})


@dataclass(frozen=True)
class CitationFile:
    path: Path

    @property
    def work(self) -> Path:
        return self.path.with_name(f"{self.path.name}.work")

    def require_ours(self) -> None:
        """Nothing is replaced but what an earlier command wrote, and no other folder is used."""
        if self.path.exists() and not (self.path.is_file() and self._holds_citations()):
            raise InputError(
                f"{self.path} exists and is not a file of citations. Give -o another name."
            )
        if blocked := next((p for p in self.path.parents if p.exists() and not p.is_dir()), None):
            raise InputError(f"{blocked} is a file, so nothing can go in it. Give -o another name.")
        if not self.work.exists() or (self.work.is_dir() and not any(self.work.glob("[!.]*"))):
            return
        try:
            version = int(json.loads((self.work / _MARKER).read_bytes())["format_version"])
        except (OSError, ValueError, LookupError, TypeError):
            raise InputError(
                f"{self.work} is needed for finished work, and holds something else. Move it, or "
                "give -o another name."
            ) from None
        if version > FORMAT_VERSION:
            raise InputError(
                f"{self.work} has format version {version}, from a newer locos; this one reads up "
                f"to version {FORMAT_VERSION}. Upgrade locos."
            )

    def begin(self) -> None:
        write_atomic(self.work / _MARKER, json.dumps({"format_version": FORMAT_VERSION}) + "\n")

    def write(self, rows: Iterable[Mapping[str, Any]]) -> None:
        write_atomic(self.path, (json.dumps(row).encode() + b"\n" for row in rows))

    def _holds_citations(self) -> bool:
        with self.path.open("rb") as lines:
            try:
                return all(json.loads(line).keys() in _SHAPES for line in lines if line.strip())
            except (ValueError, AttributeError, RecursionError):
                return False
