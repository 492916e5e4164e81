"""Probes from a user's file, or from rows in memory."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from locos._errors import InputError
from locos._probes.evidence import evidence_spans, merged, sentence_of_answer
from locos._probes.fields import COLUMNS, as_list, as_offset, as_text, pick, quote
from locos._probes.numbers import spellings
from locos._probes.probe import Probe
from locos._probes.reading import ReadOptions
from locos._probes.rows import MAX_ROWS, TOO_MANY, Row, mapping_row
from locos._probes.tables import read_rows
from locos._probes.words import mentioned

# Each row on a text is compared with the others, so their number has to be bounded.
MAX_RIVAL_ROWS = 200

_PLACES_SHOWN = 50
# Fields that hold rows: {"data": [...]} and the levels of SQuAD's own file.
_CONTAINERS = ("probes", "rows", "items", "examples", "data", "paragraphs", "qas")


def read_probes(path: Path, options: ReadOptions = ReadOptions()) -> list[Probe]:
    """The probes of a JSON Lines, JSON, CSV or TSV file. One error lists every bad row."""
    return _probes(read_rows(path, COLUMNS), str(path))


def probes_from_rows(
    rows: Iterable[Mapping[str, Any]], options: ReadOptions = ReadOptions()
) -> list[Probe]:
    """The same as read_probes, for dictionaries or a data set."""
    return _probes((mapping_row(f"row {n}", row) for n, row in enumerate(rows, 1)), "probes")


def _probes(rows: Iterable[Row], source: str) -> list[Probe]:
    probes = []
    problems = defaultdict(list)
    first_with_id: dict[str, str] = {}
    for number, row in enumerate(_unpacked(rows), 1):
        if number > MAX_ROWS:
            raise InputError(f"{source}, {row.place}: {TOO_MANY}")
        try:
            probe = _probe(row, default_id=f"row-{number}")
            if probe.id in first_with_id:
                raise InputError(
                    f"the id {quote(probe.id)} is also that of {first_with_id[probe.id]}. "
                    "Make ids unique, or leave them out."
                )
        except InputError as error:
            problems[str(error)].append(row.place)
        else:
            first_with_id[probe.id] = row.place
            probes.append(probe)
    if problems:
        raise InputError(_report(source, problems))
    if not probes:
        raise InputError(f"{source}: there are no rows. Add at least one probe.")
    return _related(probes)


def _report(source: str, problems: Mapping[str, list[str]]) -> str:
    lines = []
    for problem, places in problems.items():
        more = f" and {len(places) - _PLACES_SHOWN:,} more" if len(places) > _PLACES_SHOWN else ""
        lines.append(f"{source}, {', '.join(places[:_PLACES_SHOWN])}{more}: {problem}")
    return "\n".join(lines)


def _unpacked(rows: Iterable[Row]) -> Iterator[Row]:
    """Rows that a container holds take its place, and inherit its context."""
    for row in rows:
        holders = [name for name in _CONTAINERS if isinstance(row.fields.get(name), list)]
        if len(holders) != 1 or row.fields.keys() & COLUMNS - {"context", "id"}:
            yield row
            continue
        [name] = holders
        shared = {"context": row.fields["context"]} if "context" in row.fields else {}
        for number, item in enumerate(row.fields[name], 1):
            inner = mapping_row(f"{row.place} > {name} {number}", item)
            yield from _unpacked([replace(inner, fields={**shared, **inner.fields})])


def _probe(row: Row, default_id: str) -> Probe:
    if row.problem:
        raise InputError(row.problem)
    fields = row.fields
    text, question = _text_and_question(fields)
    answers, answer_start = _answers(fields, text)
    spans = evidence_spans(text, pick(fields, "evidence"))
    if not spans and answer_start is not None:
        spans = [sentence_of_answer(text, answers[0], as_offset(answer_start, "answer_start"))]
    if not spans:
        raise InputError(
            "there is no evidence. Add `evidence`: the words of the text that support the answer."
        )
    answers = [*spellings(answers[0], " ".join(text[a:b] for a, b in spans)), *answers[1:]]
    if question is not None:
        # Offsets count from the context as written, so it is trimmed only now.
        indent, text = len(text) - len(text.lstrip()), text.strip()
        spans = [(max(start - indent, 0), min(end - indent, len(text))) for start, end in spans]
    return Probe(
        id=_label(fields, "id") or default_id,
        text=text,
        question=question,
        answers=_distinct(answers),
        evidence=merged(spans),
        group=_label(fields, "group"),
        rivals=_distinct(_texts(fields, "distractors", text)),
    )


def _text_and_question(fields: Mapping[str, Any]) -> tuple[str, str | None]:
    context, question, prompt = (pick(fields, name) for name in ("context", "question", "prompt"))
    if prompt is not None:
        if question is not None or str(fields.get("context") or "").strip():
            raise InputError(
                "there is a `prompt` as well as a context or a question. Keep `prompt` to use it "
                "as written, or `context` and `question` to use the chat template."
            )
        return as_text(prompt, "prompt"), None
    # Data sets use `input` for whichever part has no column of its own.
    if context is None and question is None and (prompt := pick(fields, "input")) is not None:
        if not fields.keys() & {"context", "question"}:
            return as_text(prompt, "input"), None
    elif context is None and "context" not in fields:
        context = pick(fields, "input")
    elif question is None and "question" not in fields:
        question = pick(fields, "input")
    if context is None or question is None:
        raise InputError(
            f"there is no {'context' if context is None else 'question'}. "
            f"Give `context` and `question`, or a whole `prompt`. {_has(fields)}"
        )
    return as_text(context, "context"), as_text(question, "question").strip()


def _answers(fields: Mapping[str, Any], text: str) -> tuple[list[str], object]:
    """The gold and its aliases, and where a SQuAD-style row says that the gold starts."""
    answers = []
    starts = as_list(pick(fields, "answer_start"), "answer_start", "")
    for item in as_list(pick(fields, "answer"), "answer", text):
        if isinstance(item, Mapping) and "text" in item:
            answers += as_list(item["text"], "answer", text)
            starts += as_list(item.get("answer_start"), "answer_start", "")
        else:
            answers.append(item)
    if not answers:
        raise InputError(f"there is no answer. Add `answer`, or remove the row. {_has(fields)}")
    written = [as_text(answer, "answer") for answer in answers] + _texts(fields, "aliases", text)
    return written, starts[0] if starts else None


def _has(fields: Mapping[str, Any]) -> str:
    return f"The row's fields are: {', '.join(name[:30] for name in islice(fields, 12) if name)}."


def _texts(fields: Mapping[str, Any], field: str, text: str) -> list[str]:
    return [as_text(item, field) for item in as_list(pick(fields, field), field, text)]


def _label(fields: Mapping[str, Any], field: str) -> str:
    value = pick(fields, field)
    return "" if value is None else as_text(value, field).strip()


def _distinct(texts: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(text.strip() for text in texts))


def _related(probes: list[Probe]) -> list[Probe]:
    """Rows on one text share a group unless told otherwise, and are one another's rivals."""
    on_text = defaultdict(list)
    for probe in probes:
        on_text[probe.text].append(probe)
    related = {}
    for text, siblings in on_text.items():
        named = next((probe.group for probe in siblings if probe.group), None)
        group = named or f"text-{hashlib.sha256(text.encode()).hexdigest()[:12]}"
        others = list(dict.fromkeys(probe.answers for probe in siblings))[:MAX_RIVAL_ROWS]
        for probe in siblings:
            rivals = _distinct([*probe.rivals, *_rivals(probe, others)])
            related[probe.id] = replace(probe, group=probe.group or group, rivals=rivals)
    return [related[probe.id] for probe in probes]


def _rivals(probe: Probe, others: list[tuple[str, ...]]) -> list[str]:
    """Other rows' answers, except those that a right reply to this row may well name."""
    evidence = (probe.text[start:end] for start, end in probe.evidence)
    own = " | ".join([probe.question or "", *evidence, *probe.answers])
    fair = {*probe.answers, *mentioned(own, (answer for other in others for answer in other))}
    return [answer for other in others if fair.isdisjoint(other) for answer in other]
