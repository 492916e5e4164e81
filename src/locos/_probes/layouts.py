"""Rows of published data sets, and rows with names of their own, in the fields of a probe file."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from locos._errors import InputError
from locos._probes.probe import Span
from locos._probes.reading import NAMES, written_list
from locos._probes.rows import field_name, plain

_Fields = dict[str, Any]
# A title, and the parts of its passage, each with whether it is evidence.
_Titled = tuple[str, Iterable[tuple[str, bool]]]


def with_lists(row: _Fields) -> _Fields:
    """A spreadsheet's row, in which the lists of a published data set are text."""
    hotpot = ("context", "supporting_facts") if "supporting_facts" in row else ()
    lists = [name for name in (*hotpot, "paragraphs", "all_classes") if name in row]
    return row | {name: written_list(row[name], name) for name in lists}


def usual_fields(row: _Fields, renamed: Mapping[str, str], notes: Counter[str]) -> _Fields | None:
    """None for a question that is marked unanswerable. What is worth telling goes into notes."""
    is_blank = (
        isinstance(row.get("answers"), Mapping) and plain(row["answers"].get("text", 0)) is None
    )
    marks = [str(row.get(name)).lower() for name in ("is_impossible", "answerable")]
    if is_blank or marks[0] == "true" or marks[1] == "false":
        notes["unanswerable questions left out"] += 1
        return None
    return renamed_fields(row | _published(row, notes), row, renamed)


def renamed_fields(fields: _Fields, row: _Fields, renamed: Mapping[str, str]) -> _Fields:
    """The fields, with those that are renamed taken from the row."""
    # The aliases and the offset of the file's own answer do not describe another.
    is_other = "answer" in renamed and row.keys() & NAMES["answer"]
    stale = [*renamed, "aliases", "answer_start"] if is_other else renamed
    gone = {*map(field_name, renamed.values()), *(name for field in stale for name in NAMES[field])}
    fields = {name: value for name, value in fields.items() if name not in gone}
    for ours, theirs in renamed.items():
        fields["answers" if ours == "answer" and theirs.endswith("s") else ours] = at(row, theirs)
    return fields


def at(row: _Fields, path: str) -> Any:
    """A field, or a value inside one, as in steps.0.answer. None if there is none."""
    value: Any = row
    for step in [path] if field_name(path) in row else path.split("."):
        items = enumerate(value) if isinstance(value := plain(value), list) else ()
        named = {field_name(k): v for k, v in (value.items() if isinstance(value, dict) else items)}
        value = named.get(field_name(step))
    return value


def passages(titled: Iterable[_Titled]) -> tuple[str, list[Span]]:
    """One text of titled passages, and the spans of those of their parts that are evidence."""
    text, evidence = "", []
    for title, parts in titled:
        text += f"{title}\n"
        for part, supports in ((part.strip(), marked) for part, marked in parts if part.strip()):
            evidence += [(len(text), len(text) + len(part))] if supports else []
            text += f"{part} "
        text = text.removesuffix(" ") + "\n\n"
    return text.rstrip(), evidence


def published_passages(row: _Fields) -> list[str]:
    """The paragraphs of a published data set's row, each under its title. Other rows have none."""
    with _well_formed():
        return [passages([each])[0] for each in _paragraphs(row) or ()]


def _published(row: _Fields, notes: Counter[str]) -> _Fields:
    with _well_formed():
        if (titled := _paragraphs(row)) is None:
            is_ruler = "outputs" in row and not row.keys() & NAMES["answer"]
            return {"answers": row["outputs"]} if is_ruler else {}
        text, evidence = passages(titled)
    if not _is_hotpot(row):
        return {"context": text, "evidence": evidence}
    notes["supporting facts ignored, as they name no sentence"] += len(_facts(row)) - len(evidence)
    # "Yes and no" would be right whatever the question.
    opposite = {"yes": "no", "no": "yes"}.get(str(row.get("answer")).lower())
    return {"context": text, "evidence": evidence, "distractors": opposite}


def _paragraphs(row: _Fields) -> list[_Titled] | None:
    if _is_hotpot(row):
        facts = _facts(row)
        return [
            (title, [(sentence, (title, n) in facts) for n, sentence in enumerate(sentences)])
            for title, sentences in _records(row["context"], "title", "sentences")
        ]
    if isinstance(plain(row.get("paragraphs")), list | dict) and not row.keys() & NAMES["context"]:
        found = _records(row["paragraphs"], "title", "paragraph_text", "is_supporting")  # MuSiQue
        return [(title, [(part, supports)]) for title, part, supports in found]
    return None


def _is_hotpot(row: _Fields) -> bool:
    return "supporting_facts" in row and not isinstance(row.get("context", ""), str)


def _facts(row: _Fields) -> set[tuple[Any, ...]]:
    return set(_records(row["supporting_facts"], "title", "sent_id"))


@contextmanager
def _well_formed() -> Iterator[None]:
    try:
        yield
    except (KeyError, TypeError, ValueError, AttributeError):
        raise InputError("the paragraphs are malformed. Give `context` as one string.") from None


def _records(table: Any, *names: str) -> list[tuple[Any, ...]]:
    """From a list of lists, a list of objects, or the Hub's object of lists."""
    if isinstance(table, Mapping):
        return list(zip(*(table[name] for name in names), strict=True))
    return [tuple(map(r.get, names) if isinstance(r, Mapping) else r) for r in table]
