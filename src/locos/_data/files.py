"""Builds probes from a user's file or from rows in memory, and reports the bad rows."""

import hashlib
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

from locos._data.fields import NAMES, Fields, ReadOptions, quote, spellings, value_at, written_texts
from locos._data.formats import Row, field_name, read_rows, records, rows_in, to_fields
from locos._data.published import fields_of, usual_fields
from locos._errors import InputError, warn
from locos._text.probe import Probe, Span
from locos._text.words import find, fold, mentioned, sentence_spans

# Rows that share a text are compared pairwise, so their number has to be bounded.
MAX_RIVAL_ROWS = 200
_PLACES_SHOWN = 50
_MORE_COLUMNS = ("outputs", "messages")
# Answers that a spreadsheet may have mangled: a date, a date's serial number, or a formula's 0.
_SUSPECT = re.compile(r"\d{1,4}([-/. ])(\d\d?|[A-Z]\w\w)\1\d{2,4}|\d\d?-[A-Z][a-z]{2}|4\d{4}|0")
_SUSPECT_NOTE = "answers not in their text that look like reformatted dates or uncomputed formulas"

Rows = Iterable[Mapping[str, Any]]


def read_probes(source: Path | Rows, options: ReadOptions = ReadOptions()) -> list[Probe]:
    """The probes of a file, of dictionaries or of a data set. One error lists every bad row."""
    return list(probes_with_rows(source, options))


def probes_with_rows(
    source: Path | Rows,
    options: ReadOptions,
    as_task: Callable[[dict[str, Any]], dict[str, Any]] | None = None,
) -> dict[Probe, Row]:
    """Each probe with its row. ``as_task`` rewrites the fields, and makes evidence optional."""
    name, rows = source_rows(source, options.fields.values(), options.encoding, _MORE_COLUMNS)
    good: dict[str, tuple[Probe, Row]] = {}
    bad, notes = [], Counter[str]()
    for number, row in enumerate(rows, 1):
        try:
            if (fields := usual_fields(fields_of(row), options.fields, notes)) is None:
                continue
            probe = _probe(as_task(fields) if as_task else fields, row, number, not as_task)
            gold = probe.answers[0]
            if row.has_cells and _SUSPECT.fullmatch(gold) and gold not in probe.text:
                notes[_SUSPECT_NOTE] += 1
            if probe.id in good:
                cause = f"the id {quote(probe.id)} is already used by {good[probe.id][1].place}."
                raise InputError(f"{cause} Make ids unique, or leave them out.")
            good[probe.id] = probe, row
        except InputError as error:
            bad.append((row.place, str(error)))
    for note, count in (+notes).items():
        warn(f"{name}: {note}: {count:,}.")
    if bad and not (good and options.skip_bad_rows):
        remedy = f"\nTo go on with the other {len(good):,}, give --skip-bad-rows." if good else ""
        raise InputError(problem_list(name, bad) + remedy)
    if bad:
        warn(f"Bad rows left out: {len(bad):,}.\n{problem_list(name, bad)}")
    if not good:
        raise InputError(f"{name}: there are no rows with a question to answer. Add a probe.")
    probes, kept = zip(*good.values(), strict=True)
    return dict(zip(_with_groups_and_rivals(list(probes)), kept, strict=True))


def source_rows(
    source: Path | Rows, paths: Collection[str], encoding: str | None, more: Iterable[str]
) -> tuple[str, list[Row]]:
    """The source's name and its rows.

    ``paths`` are the fields that --field names, and ``more`` are other columns to expect.
    """
    steps = [step for path in paths for step in (path, path.split(".")[0])]
    columns = {*more, *chain(*NAMES.values()), *map(field_name, steps)}
    if isinstance(source, Path):
        name, rows = str(source), read_rows(source, columns, encoding)
    else:
        name, given = "probes", enumerate(_in_memory(source, columns), 1)
        rows = [row for n, each in given for row in rows_in(each, f"row {n}", columns)]
    for path in paths:
        if rows and all(value_at(row.named, path) is None for row in rows):
            found = listed_fields(rows[0])
            raise InputError(f"{name}: no row has `{path}`. {found} Correct --field.")
    return name, rows


def _in_memory(source: Any, columns: Collection[str]) -> Iterable[object]:
    """The records of an in-memory source. A DataFrame keeps its index and its columns' types."""
    if hasattr(source, "reset_index"):
        frame = source.reset_index(allow_duplicates=True)
        rows = zip(*(column.array for _, column in frame.items()), strict=True)
        return (to_fields(zip(map(str, frame.columns), row, strict=True)) for row in rows)
    return records(source, columns) if isinstance(source, Mapping) else source


def problem_list(source: str, bad: list[tuple[str, str]]) -> str:
    """One line for each kind of problem. Two are alike if they share their fields and remedy."""
    faults = defaultdict(list)
    for place, problem in bad:
        faults[*re.findall(r"`\w+`", problem), problem.rpartition(". ")[2]].append((place, problem))
    lines = []
    for fault in faults.values():
        places, problems = zip(*fault, strict=True)
        more = f" and {len(places) - _PLACES_SHOWN:,} more" if len(places) > _PLACES_SHOWN else ""
        example = " in the first," if len(set(problems)) > 1 else ""
        lines.append(f"{source}, {', '.join(places[:_PLACES_SHOWN])}{more}:{example} {problems[0]}")
    return "\n".join(lines)


def _probe(given: Mapping[str, Any], row: Row, number: int, needs_evidence: bool) -> Probe:
    fields = Fields.of(given, row.has_cells)
    if row.has_cells and not isinstance(written_texts(fields.context), str):
        raise InputError("`context` is a list of texts. Join them into one, or use JSON Lines.")
    text, question = text_and_question(fields, given)
    if not text or question == "" or not fields.answer:
        name = "context" if not text else "question" if question == "" else "answer"
        name = "prompt" if not (text or question) and "prompt" in given else name
        raise InputError(
            f"there is no {name}, or it is blank. {listed_fields(row)} "
            f"Add `{name}`, or give --field."
        )
    gold, *aliases = *fields.answer, *fields.aliases
    spans = [_span_of(text, evidence) for evidence in fields.evidence]
    if not spans and fields.answer_start:
        spans = [_sentence_of_answer(text, gold, fields.answer_start[0])]
    if not spans and needs_evidence:
        raise InputError("there is no evidence. Add `evidence`: the words that support the answer.")
    answers = [*spellings(gold, " ".join(text[a:b] for a, b in spans)), *aliases]
    if question is not None:
        # Offsets count from the context as written, so it is trimmed only now.
        indent, text = len(text) - len(text.lstrip()), text.strip()
        spans = [(max(start - indent, 0), min(end - indent, len(text))) for start, end in spans]
    return Probe(
        id=fields.id.strip() or f"row-{number}",
        text=text,
        question=question,
        answers=_distinct(answers),
        evidence=_merged(spans),
        group=fields.group.strip(),
        reply=fields.answer_prefix,
        rivals=_distinct(fields.distractors),
    )


def text_and_question(fields: Fields, given: Mapping[str, Any]) -> tuple[str, str | None]:
    """A context and its question, or a verbatim prompt and None."""
    context, question = fields.context, fields.question
    if fields.prompt and (question or str(given.get("context") or "").strip()):
        cause = "there is a `prompt` as well as a context or a question."
        raise InputError(f"{cause} Give `prompt` alone, or the others for the chat template.")
    if fields.prompt:
        return fields.prompt, None
    # Data sets use `input` for whichever part has no column of its own.
    if fields.input and not (context or question or given.keys() & {"context", "question"}):
        return fields.input, None
    context = context or (fields.input if question and "context" not in given else "")
    question = question or (fields.input if "question" not in given else "")
    return context, question.strip()


def listed_fields(row: Row) -> str:
    return f"The row's fields are: {', '.join([name[:30] for name in row.named if name][:12])}."


def _distinct(texts: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(text.strip() for text in texts))


def _with_groups_and_rivals(probes: list[Probe]) -> list[Probe]:
    """Rows on one text share a group by default, and their answers distract from each other."""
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
    """Other rows' answers, except those that this row's question, evidence or answer mentions."""
    evidence = (probe.text[start:end] for start, end in probe.evidence)
    own = " | ".join([probe.question or "", *evidence, *probe.answers])
    allowed = {*probe.answers, *mentioned(own, (answer for other in others for answer in other))}
    return [answer for other in others if allowed.isdisjoint(other) for answer in other]


def _span_of(text: str, evidence: str | Span) -> Span:
    """Check evidence that is given as offsets, or find the one place of a quotation."""
    if not isinstance(evidence, str):
        if evidence[1] <= len(text) and text[slice(*evidence)].strip():
            return evidence
        cause = f"the evidence {list(evidence)} marks no words in a text of {len(text)} characters."
        raise InputError(f"{cause} Give character offsets from 0, with the end excluded.")
    indent, length = len(evidence) - len(evidence.lstrip()), len(evidence.rstrip())
    exact = {text.find(evidence), text.rfind(evidence)} - {-1}
    spans = [(start + indent, start + length) for start in exact]
    spans = spans or list(islice(find(text, evidence, keep_case=True), 2))
    if len(spans) > 1:
        cause = f"the evidence {quote(evidence)} occurs more than once in the text."
        raise InputError(f"{cause} Quote the whole sentence, or give [start, end] offsets.")
    if not spans:
        but_for_case = ", except in another case" if fold(evidence) in fold(text) else ""
        cause = f"the evidence {quote(evidence)} is not in the text{but_for_case}."
        raise InputError(f"{cause} Copy the words that support the answer.")
    return spans[0]


def _sentence_of_answer(text: str, answer: str, start: int) -> Span:
    """SQuAD marks only the answer. The evidence is the sentence, or sentences, that it lies in."""
    end = start + len(answer)
    if fold(text[start:end]) != fold(answer):
        cause = f"`answer_start` {start} points at {quote(text[start:end])}, not at {quote(answer)}"
        raise InputError(f"{cause}. Count characters from 0, or give `evidence` instead.")
    around = [span for span in sentence_spans(text) if span[0] < end and start < span[1]]
    return around[0][0], around[-1][1]


def _merged(spans: Iterable[Span]) -> tuple[Span, ...]:
    """In order and without overlaps, so that no token counts twice."""
    result: list[Span] = []
    for start, end in sorted(spans):
        if result and start < result[-1][1]:
            result[-1] = result[-1][0], max(end, result[-1][1])
        else:
            result.append((start, end))
    return tuple(result)
