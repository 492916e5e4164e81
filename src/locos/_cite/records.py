"""What goes into a citation and what comes out: queries, their file, the output and its page.

It imports no torch, so that the command can refuse bad files before it loads a model.
"""

import json
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from locos._data.fields import (
    NAMES,
    Fields,
    ReadOptions,
    cell_text,
    renamed_fields,
    value_at,
    written_list,
    written_texts,
)
from locos._data.files import listed_fields, source_rows, text_and_question
from locos._data.formats import CLASH, Row, plain
from locos._data.published import published_passages, with_lists
from locos._errors import InputError
from locos._files import write_atomic
from locos._report.formatting import framed, render

# Names for a row's passages, for a passage's text, and for the answer. The first one found wins.
_PASSAGES = ("passages", "contexts", "documents", "docs", "ctxs", "retrieved_contexts")
_TEXTS = ("text", "page_content", "content")
_REPLIES = ("response", "output")
_QUERY_FIELDS = {
    name for field in ("context", "question", "input", "answer") for name in NAMES[field]
}


class Passage(NamedTuple):
    text: str
    id: str | None = None
    title: str | None = None


class Message(NamedTuple):
    role: str
    content: str
    # Its other keys, such as ``tool_calls``, as JSON so that a query can be hashed.
    others: str = "{}"

    def for_template(self) -> dict[str, Any]:
        return {"role": self.role, "content": self.content, **json.loads(self.others)}


@dataclass(frozen=True)
class Query:
    """A question about some passages, and the answer to cite."""

    passages: tuple[Passage, ...]
    question: str
    # If it is None, the model writes one.
    answer: str | None = None
    # The application's whole prompt, which contains the passages. Without it, we build one.
    messages: tuple[Message, ...] = ()
    # A system prompt and earlier turns, which go before the prompt that we build.
    history: tuple[Message, ...] = ()

    @property
    def texts(self) -> tuple[str, ...]:
        return tuple(passage.text for passage in self.passages)

    @classmethod
    def of(cls, passages: Any, question: Any, answer: Any = None) -> "Query":
        """Validate a user's values. A single text is one passage; blank passages are kept."""
        given = plain(passages)
        if isinstance(given, set | frozenset):
            raise InputError("`passages` is a set, which has no order. Give a list.")
        items = given if isinstance(given, list | tuple) else [given]
        texts = tuple(_text("passages", _unwrapped(item)) for item in items)
        query = cls(
            tuple(map(Passage, texts)),
            _text("question", question),
            None if answer is None else _text("answer", answer),
        )
        if not "".join(texts).strip():
            raise InputError("there are no passages, or all are blank.")
        if not query.question.strip():
            raise InputError("there is no question. Give `question`.")
        if query.answer is not None and not query.answer.strip():
            raise InputError("`answer` is blank. Leave it out, and the model writes one.")
        return query


class QueryRow(NamedTuple):
    id: str
    # Where it is in the file, for error messages.
    place: str
    # The query, or why the row is bad.
    query: Query | InputError


def read_queries(path: Path, options: ReadOptions, passages: str | None = None) -> list[QueryRow]:
    """Every row of the file, bad ones too. ``passages`` is the file's own name for that field."""
    paths = [*options.fields.values(), *filter(None, [passages])]
    _, rows = source_rows(path, paths, options.encoding, (*_PASSAGES, *_REPLIES))
    found = []
    for number, row in enumerate(rows, 1):
        name = f"row-{number}"
        try:
            name = _text("id", value_at(row.named, options.fields.get("id", "id"))).strip() or name
            found.append(QueryRow(name, row.place, _query(row, options.fields, passages)))
        except InputError as error:
            found.append(QueryRow(name, row.place, error))
    if not found:
        raise InputError(f"{path}: there are no rows to cite. A table needs a header and one row.")
    return found


def _query(row: Row, renamed: Mapping[str, str], passages_field: str | None) -> Query:
    if row.problem:
        raise InputError(row.problem)
    whole = with_lists(row.named) if row.has_cells else row.named
    named = renamed_fields(whole, whole, renamed)
    listed = None
    if passages_field or "context" not in renamed:
        listed = plain(
            value_at(whole, passages_field) if passages_field else _first(named, _PASSAGES)
        )
        listed = written_list(listed, "passages") or published_passages(whole)
    if not listed:
        context = _first(named, NAMES["context"])
        context = written_texts(context, _TEXTS) if row.has_cells else context
        listed = context if isinstance(context, list | tuple) else None

    # Other fields, such as a probe's evidence, are not parsed, so they cannot make the row bad.
    read = _QUERY_FIELDS - set(NAMES["context"]) if listed else _QUERY_FIELDS
    given = {name: value for name, value in named.items() if name in read}
    fields = Fields.of(given, row.has_cells)
    passages, question = (
        (listed, fields.question or fields.input) if listed else text_and_question(fields, given)
    )
    if not question or not passages:
        lacking = "passages" if question else "question"
        raise InputError(
            f"there is no `{lacking}`, or it is blank. {listed_fields(row)} "
            "Add it, or give --field."
        )
    return Query.of(passages, question, next(iter(fields.answer), None) or _first(named, _REPLIES))


def _first(row: Mapping[str, Any], names: Sequence[str]) -> Any:
    return next((row[name] for name in names if plain(row.get(name)) is not None), None)


def _unwrapped(passage: Any) -> Any:
    """A retriever may give a passage as an object that holds its text."""
    if isinstance(passage, Mapping) and passage.keys() & set(_TEXTS):
        return _first(passage, _TEXTS)
    return passage


def _text(field: str, value: Any) -> str:
    if value is CLASH:
        raise InputError(f"`{field}` is given twice, with different values. Keep one.")
    try:
        return "" if plain(value) is None else cell_text(plain(value))
    except ValueError as error:
        raise InputError(f"`{field}` {error}") from None


class Citations(dict[str, Any]):
    """A line of what ``locos cite`` writes: ``answer``, ``passage_scores`` and ``statements``.

    A notebook shows it as a page.
    """

    def __init__(self, cited: Mapping[str, Any], passages: Sequence[str], question: str) -> None:
        super().__init__(cited)
        self._query = {"passages": list(passages), "question": question}

    def _repr_html_(self) -> str:
        return framed(citations_html([self._query | self]), "The sources of the answer")


def citations_html(rows: Sequence[Mapping[str, Any]]) -> str:
    """Each row is a line of citations, together with its ``question`` and ``passages``."""
    # The page holds each passage once, since many rows may share a long one.
    texts: dict[str, int] = {}
    shown = [
        {**row, "passages": [texts.setdefault(text, len(texts)) for text in row["passages"]]}
        for row in rows
    ]
    return render("citations.html", "locos._cite", data={"rows": shown, "texts": list(texts)})


FORMAT_VERSION = 1
_MARKER = "citations.json"
# The keys of a line with citations, and of a line for a bad row.
_LINE_KEYS = ({"id", "answer", "passage_scores", "statements"}, {"id", "error"})


@dataclass(frozen=True)
class CitationFile:
    """The JSON Lines output of ``locos cite``. Its journal is in the folder ``work``."""

    path: Path

    @property
    def work(self) -> Path:
        return self.path.with_name(f"{self.path.name}.work")

    def require_work_folder(self) -> None:
        """Refuse a work folder that is neither absent, empty, nor of a format that we read."""
        if not self.work.exists() or (self.work.is_dir() and not any(self.work.glob("[!.]*"))):
            return
        try:
            version = int(json.loads((self.work / _MARKER).read_bytes())["format_version"])
        except (OSError, ValueError, LookupError, TypeError):
            raise InputError(
                f"{self.work} is where progress is saved, but it holds something else. Move it, "
                "or give -o another name."
            ) from None
        if version > FORMAT_VERSION:
            raise InputError(
                f"{self.work} has format version {version}, from a newer locos; this one reads up "
                f"to version {FORMAT_VERSION}. Upgrade locos."
            )

    def begin(self) -> None:
        if self.path.exists():
            # The journal has the same contents, so only those who can read the file may read it.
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
    """Whether ``locos cite`` wrote the file, and so may replace it."""
    with file.open("rb") as lines:
        try:
            return all(
                json.loads(line).keys() - {"marked"} in _LINE_KEYS for line in lines if line.strip()
            )
        except (ValueError, AttributeError, RecursionError):
            return False
