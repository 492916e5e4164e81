"""Literal needles: the answer is a phrase to be copied. The format is that of Wu et al. 2024."""

from importlib.resources import as_file, files
from typing import Self

from pydantic import model_validator

from locos._probes.grid import Needle
from locos._probes.hub import PublishedRow, Spec, Text, read_records
from locos._probes.probe import Framing
from locos._probes.words import find, fold

FRAMING = Framing(
    before="Read this text. A question about it follows.\n\n",
    after="\n\nQuestion: {question}\nAnswer in one line, in the text's own words.",
)


class _Row(PublishedRow):
    needle: Text
    question: Text
    real_needle: Text

    @model_validator(mode="after")
    def _holds_its_answer(self) -> Self:
        if not self.phrase:
            raise ValueError("real_needle is not a part of the needle")
        return self

    @property
    def phrase(self) -> str:
        """As the needle spells it, without the full stop that a right answer may lack."""
        start, end = next(find(self.needle, self.real_needle.removesuffix(".")), (0, 0))
        return self.needle[start:end]


def needles(spec: Spec) -> list[Needle]:
    with as_file(files("locos._probes") / "data" / "needles.jsonl") as own:
        path = spec.path or own
        rows = read_records(path / own.name if path.is_dir() else path, _Row, "Wu et al.")
    facts: dict[str, str] = {}
    return [
        Needle(
            id=f"needle{number}",
            fact=facts.setdefault(fold(row.needle), f"needle{number}"),
            kind="literal",
            text=row.needle,
            question=row.question,
            answer=row.phrase,
            framing=FRAMING,
        )
        for number, row in enumerate(rows, 1)
    ]
