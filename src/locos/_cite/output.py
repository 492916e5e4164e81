"""Where each statement of one answer came from."""

import json
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from locos._errors import InputError
from locos._files import write_atomic
from locos._report.formatting import framed, render


class Citations(dict[str, Any]):
    """A line of what ``locos cite`` writes: ``answer``, ``passage_scores`` and ``statements``.

    A notebook shows it as a page.
    """

    def __init__(self, cited: Mapping[str, Any], passages: Sequence[str], question: str) -> None:
        super().__init__(cited)
        self._asked = {"passages": list(passages), "question": question}

    def _repr_html_(self) -> str:
        return framed(citations_html([self._asked | self]), "The sources of the answer")


def citations_html(rows: Sequence[Mapping[str, Any]]) -> str:
    """Each row is a line of citations, together with its ``question`` and ``passages``."""
    # Many rows may be about one long text.
    texts: dict[str, int] = {}
    shown = [
        {**row, "passages": [texts.setdefault(text, len(texts)) for text in row["passages"]]}
        for row in rows
    ]
    return render("citations.html", "locos._cite", data={"rows": shown, "texts": list(texts)})


FORMAT_VERSION = 1
_MARKER = "citations.json"
_SHAPES = ({"id", "answer", "passage_scores", "statements"}, {"id", "error"})


@dataclass(frozen=True)
class CitationFile:
    path: Path

    @property
    def work(self) -> Path:
        return self.path.with_name(f"{self.path.name}.work")

    def require_work_folder(self) -> None:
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
        if self.path.exists():
            # The work holds what the file does, so nobody else may read it either.
            readers = self.path.stat().st_mode & 0o044
            with suppress(OSError):
                self.work.chmod(self.work.stat().st_mode & (0o7722 | readers | readers >> 2))
        write_atomic(self.work / _MARKER, json.dumps({"format_version": FORMAT_VERSION}) + "\n")

    def write(self, rows: Iterable[Mapping[str, Any]]) -> None:
        write_atomic(self.path, (json.dumps(row).encode() + b"\n" for row in rows))

    def cited_rows(self) -> int:
        lines = self.path.read_bytes().splitlines() if self.path.exists() else []
        return sum(b', "error": "' not in line for line in lines)


def holds_citations(file: Path) -> bool:
    with file.open("rb") as lines:
        try:
            return all(json.loads(line).keys() in _SHAPES for line in lines if line.strip())
        except (ValueError, AttributeError, RecursionError):
            return False
