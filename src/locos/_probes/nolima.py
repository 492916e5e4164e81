"""NoLiMa (Modarressi et al. 2025): needles that share no words with their questions."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import Self

from pydantic import Field, model_validator

from locos._errors import InputError
from locos._probes.filler import read_filler
from locos._probes.grid import NAME, Needle
from locos._probes.hub import HubDataset, PublishedRow, Spec, Text, read_records
from locos._probes.probe import Framing

NAMES = ("nolima", "nolima:twohop", "nolima:hard")
SOURCE = HubDataset("amodaresi/NoLiMa", "378115b1f136b6ba78f90f78682bc55f70ec3ddd")
NOTICE = (
    "NoLiMa (Modarressi et al. 2025) is under the Adobe Research License: "
    "non-commercial research use only."
)

_BOOKS = [f"haystack/rand_shuffle/rand_book_{number}.txt" for number in range(1, 6)]
_ARGUMENT = re.compile(r"\{(\d{1,4})\}")


class _Test(PublishedRow):
    input_args: list[str]

    def fill(self, template: str) -> str:
        return _ARGUMENT.sub(lambda mark: self.input_args[int(mark[1]) - 1], template)


class _Entry(PublishedRow):
    id: Text
    needle: Text
    questions: dict[str, Text]
    character_set: list[Text] = Field(min_length=1)
    tests: dict[str, _Test]
    task_template: str
    system_prompt: str = ""

    @model_validator(mode="after")
    def _can_be_filled(self) -> Self:
        if NAME not in self.needle:
            raise ValueError(f"the needle lacks {NAME}")
        if "{question}" not in self.task_template.partition("{haystack}")[2]:
            raise ValueError("task_template lacks {haystack}, or {question} after it")
        marks = _ARGUMENT.findall(" ".join([self.needle, *self.questions.values()]))
        for label, test in self.tests.items():
            for mark in marks:
                if not 1 <= int(mark) <= len(test.input_args):
                    raise ValueError(f"test {label} has no input_args for {{{mark}}}")
        return self

    def needles(self) -> Iterator[Needle]:
        before, _, after = self.task_template.partition("{haystack}")
        texts = {label: test.fill(self.needle) for label, test in self.tests.items()}
        for label, test in self.tests.items():
            # Some tests differ only in their questions, and an "Inv" entry rewords its twin.
            first = min(other for other, text in texts.items() if text == texts[label])
            for key, question in self.questions.items():
                yield Needle(
                    id=f"{self.id}-{label}-{key}",
                    fact=f"{self.id.removesuffix('Inv')}-{first}",
                    kind=key.rstrip("0123456789") or "custom",
                    text=texts[label],
                    question=test.fill(question),
                    answer=NAME,
                    framing=Framing(before, after, self.system_prompt),
                    names=tuple(dict.fromkeys(self.character_set)),
                )


def needles(spec: Spec) -> list[Needle]:
    variant = spec.options[0] if spec.options else "onehop"
    filename = "needle_set_hard.json" if variant == "hard" else "needle_set.json"
    path = SOURCE.file(f"needlesets/{filename}", spec)
    entries = read_records(path, _Entry, "NoLiMa")
    [(commonest, count)] = Counter(entry.id for entry in entries).most_common(1)
    if count > 1:
        raise InputError(f"{path} has {count} entries with the id {commonest}. Give each its own.")
    found = [n for entry in entries for n in entry.needles() if variant in ("hard", n.kind)]
    if not found:
        raise InputError(
            f"{path} has no {variant} questions. Use nolima:hard=PATH to take all that a file has."
        )
    return found


def haystack(spec: Spec) -> list[list[str]]:
    return [paragraph for book in _BOOKS for paragraph in read_filler(SOURCE.file(book, spec))]
