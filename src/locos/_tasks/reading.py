"""Questions that take several facts from a context, answered at once or step by step."""

import re
from itertools import chain
from pathlib import Path

from pydantic import Field

from locos._errors import InputError
from locos._probes.hub import HubDataset, PublishedRow, Spec, Text, read_records
from locos._probes.layouts import passages
from locos._probes.probe import Framing, Probe
from locos._probes.splits import scrambled
from locos._tasks.graders import contains, tagged
from locos._tasks.task import Task, with_chance
from locos._trials.replies import MAX_NEW_TOKENS

MUSIQUE = HubDataset("dgslibisey/MuSiQue", "c8f4f8c9465fb69d31a8eae894c3fd509c4ca321")
BABILONG = HubDataset("RMT-team/babilong", "ee0d588794c7ac098062ee0d247c733d62e94fe2")
STEPS = "steps"
STEPS_TOKENS = 8192

_PASSAGES = "Read these passages. The question after them needs facts from more than one.\n\n"
_STORY = "Read this account of what some people did. Its events are told in order.\n\n"
_DIRECTLY = "Give only the answer, in as few words as you can."
_IN_STEPS = (
    "Work it out one step at a time. "
    "Then end with your answer, in as few words as you can, between <answer> and </answer>."
)
_QA = re.compile(r"qa(?:[1-9]|1[0-9]|20)")
_BUCKET = re.compile(r"[0-9]+[kM]")


class _Paragraph(PublishedRow):
    title: str
    paragraph_text: str
    is_supporting: bool = False


class _Musique(PublishedRow):
    id: Text
    paragraphs: list[_Paragraph] = Field(min_length=1)
    question: Text
    answer: Text
    answer_aliases: list[str] = Field(default_factory=list)
    answerable: bool = True


class _Babilong(PublishedRow):
    input: Text
    question: Text
    target: Text


def musique(spec: Spec, trials: int | None, seed: int) -> Task:
    spec.require_one_of("musique", f"musique:{STEPS}")
    path = MUSIQUE.file("musique_ans_v1.0_dev.jsonl", spec)
    rows = [row for row in read_records(path, _Musique, "MuSiQue") if row.answerable]
    if not rows:
        raise InputError(f"{path} has no answerable question. Give MuSiQue's answerable file.")
    # The published file is sorted by the number of hops.
    chosen = scrambled(rows, lambda row: row.id, seed)[:trials]
    return _task(spec, [_multi_hop(row, _framing(spec, _PASSAGES)) for row in chosen])


def babilong(spec: Spec, trials: int | None, seed: int) -> Task:
    framing = _framing(spec, _STORY)
    kinds = [_stories(path, kind, framing, seed) for kind, path in _babilong_files(spec).items()]
    # In turn and equally many of each, so that the mean is the macro-average.
    return _task(spec, list(chain.from_iterable(zip(*kinds, strict=False)))[:trials])


def _multi_hop(row: _Musique, framing: Framing) -> Probe:
    text, evidence = passages(
        (p.title, [(p.paragraph_text, p.is_supporting)]) for p in row.paragraphs
    )
    return Probe(
        id=row.id,
        text=text,
        question=row.question,
        answers=tuple(dict.fromkeys([row.answer, *filter(str.strip, row.answer_aliases)])),
        evidence=tuple(evidence),
        group=row.id,
        kind="musique",
        framing=framing,
    )


def _babilong_files(spec: Spec) -> dict[str, Path]:
    kinds = list(filter(_QA.fullmatch, spec.options))
    buckets = list(filter(_BUCKET.fullmatch, spec.options))
    if set(spec.options) - {*kinds, *buckets, STEPS} or len(buckets) > 1:
        raise InputError(
            f"There is no {spec.name}. babilong takes tasks from qa1 to qa20, one length and "
            f"{STEPS}, as in babilong:qa1:qa2:4k:{STEPS}."
        )
    if spec.path and not spec.path.is_dir():
        if len(kinds) > 1:
            raise InputError(f"{spec.name} needs a file for each task. Give their folder as PATH.")
        folder = spec.path.parent.name
        return {kinds[0] if kinds else folder if _QA.fullmatch(folder) else "babilong": spec.path}
    bucket = buckets[0] if buckets else "0k"
    return {qa: BABILONG.file(f"data/{qa}/{bucket}.json", spec) for qa in kinds or ["qa2", "qa3"]}


def _stories(path: Path, kind: str, framing: Framing, seed: int) -> list[Probe]:
    groups: dict[str, str] = {}
    probes = [
        Probe(
            id=f"{kind}-{number}",
            text=row.input,
            question=row.question,
            answers=(row.target,),
            evidence=(),
            group=groups.setdefault(row.input, f"{kind}-{number}"),
            kind=kind,
            framing=framing,
        )
        for number, row in enumerate(read_records(path, _Babilong, "BABILong"))
    ]
    return scrambled(with_chance(probes), lambda probe: probe.id, seed)


def _framing(spec: Spec, before: str) -> Framing:
    """The instruction comes last, so that both ways of asking share the context's tokens."""
    instruction = _IN_STEPS if STEPS in spec.options else _DIRECTLY
    return Framing(before, f"\n\nQuestion: {{question}}\n{instruction}")


def _task(spec: Spec, probes: list[Probe]) -> Task:
    if STEPS in spec.options:
        return Task(spec.name, probes, tagged, STEPS_TOKENS, "never")
    return Task(spec.name, probes, contains, MAX_NEW_TOKENS, "line")


LOADERS = {loader.__name__: loader for loader in (musique, babilong)}
