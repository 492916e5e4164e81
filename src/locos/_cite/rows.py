"""Reads the rows of ``locos cite``, under the names that RAG tools give their fields."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from locos._cite.documents import TEXTS, as_text
from locos._cite.records import Query
from locos._data.fields import NAMES, Fields, cell_text, value_at, written_list, written_texts
from locos._data.files import listed_fields, source_rows
from locos._data.formats import CLASH, Row, field_name, plain
from locos._data.published import fields_of, published_passages
from locos._errors import InputError

# What --field can set, and the other names from which each is read.
_FIELDS = {
    "id": [],
    "question": ["user_input", "input"],
    "passages": [
        "contexts",
        "documents",
        "docs",
        "ctxs",
        "retrieved_contexts",
        "retrieval_context",
        "source_documents",
        "source_nodes",
    ],
    "context": NAMES["context"],
    "answer": NAMES["answer"],
    "messages": ["conversation", "conversations"],
    "system": ["system_prompt", "system_message", "instructions"],
    "history": ["chat_history"],
    "tools": [],
}
# The system's own reply. Beside one of these, `answer` is the gold answer.
_REPLIES = [
    "response",
    "output",
    "actual_output",
    "prediction",
    "completion",
    "generation",
    "generated_answer",
    "model_answer",
    "model_output",
    "model_response",
    "reply",
    "multi_responses",
]
# These would change the prompt in a way that we cannot know.
_REFUSED = [
    "prompt",
    "prompt_template",
    "instruction",
    "answer_prefix",
    "chat_template_kwargs",
    "images",
]


class QueryRow(NamedTuple):
    id: str
    # Where it is in the file, for error messages.
    place: str
    # The query, or why the row is bad.
    query: Query | InputError


def read_queries(path: Path, renamed: Mapping[str, str], encoding: str | None) -> list[QueryRow]:
    """Every row of the file, bad ones too. ``renamed`` gives the file's own names for fields."""
    for ours, theirs in renamed.items():
        if ours not in _FIELDS:
            remedy = f"Write OURS=THEIRS, where OURS is one of {', '.join(_FIELDS)}."
            raise InputError(f"--field {ours}={theirs} is not understood. {remedy}")
    columns = chain(_FIELDS, *_FIELDS.values(), _REPLIES)
    found = []
    for number, row in enumerate(source_rows(path, renamed.values(), encoding, columns)[1], 1):
        name = f"row-{number}"
        try:
            name = as_text("id", value_at(row.named, renamed.get("id", "id"))).strip() or name
            found.append(QueryRow(name, row.place, _Reader(row, renamed).query()))
        except InputError as error:
            found.append(QueryRow(name, row.place, error))
    if not found:
        raise InputError(f"{path}: there are no rows to cite. A table needs a header and one row.")
    return found


class _Reader:
    def __init__(self, row: Row, renamed: Mapping[str, str]) -> None:
        self.row, self.renamed, self.whole = row, renamed, fields_of(row)
        taken = {field_name(path) for path in renamed.values()}
        # A field that --field has taken no longer counts under its own name.
        self.named = {name: value for name, value in self.whole.items() if name not in taken}

    def query(self) -> Query:
        if unusable := [name for name in _REFUSED if plain(self.named.get(name))]:
            raise InputError(
                f"`{unusable[0]}` would change the prompt, and locos cannot apply it. Give the "
                "whole prompt as `messages` (--field messages=NAME), or remove the field."
            )
        passages = self.passages()
        chat = {name: self.pick(name)[1] for name in ("messages", "history", "tools")}
        chat = {name: written_list(value, name) for name, value in chat.items()}
        name, question = self.pick("question")
        if name is None:  # Beside a question, `query` is what the retriever was asked.
            name, question = self.pick("question", ["query"])
        if isinstance(question, list) and name != "question" and not chat["history"]:
            question, chat["history"] = None, question  # A multi-turn sample of ragas.
        if passages is None or not (plain(question) is not None or any(chat.values())):
            lacking = "question" if plain(question) is None else "passages"
            raise InputError(
                f"there is no `{lacking}`, or it is blank. {listed_fields(self.row)} "
                "Add it, or give --field."
            )
        query = Query.of(passages, question, self.answer(), system=self.pick("system")[1], **chat)
        if ids := written_list(plain(self.named.get("retrieved_context_ids")), "ids"):
            if not isinstance(ids, list) or len(ids) != len(query.passages):
                raise InputError("`retrieved_context_ids` needs one id for each passage.")
            pairs = zip(query.passages, map(str, ids), strict=True)
            return replace(query, passages=tuple(each._replace(id=id) for each, id in pairs))
        return query

    def pick(self, field: str, names: list[str] | None = None) -> tuple[str | None, Any]:
        """The name under which the row has the field, and its value."""
        if path := self.renamed.get(field):
            given = {field_name(path): value_at(self.whole, path)}
        else:
            given = {name: self.named.get(name) for name in names or [field, *_FIELDS[field]]}
        # An empty cell is the only way for a table to say null.
        given = {
            name: value
            for name, value in given.items()
            if (plain(value) if self.row.has_cells else value) is not None
        }
        given = {name: value for name, value in given.items() if plain(value)} or given
        if any(value is CLASH for value in given.values()):
            raise InputError(f"`{field}` is given twice, with different values. Keep one.")
        if len(given) > 1 and len(set(map(repr, given.values()))) > 1:
            either = " and ".join(f"`{name}`" for name in given)
            raise InputError(f"{either} could each be the {field}. Give --field {field}=NAME.")
        name, value = next(iter(given.items()), (None, None))
        if self.row.has_cells and isinstance(value, str):
            try:
                cell_text(value)
            except ValueError as error:
                raise InputError(f"`{field}` {error}") from None
        return name, value

    def passages(self) -> Any:
        if "context" not in self.renamed:
            name, listed = self.pick("passages")
            # In deepeval, `context` is the ideal one. Elsewhere it may be part of the prompt.
            if name and name != "retrieval_context" and plain(self.named.get("context")):
                self.pick("passages", [name, "context"])
            listed = written_list(listed, "passages")
            if name == "retrieval_context" and self.row.has_cells and isinstance(listed, str):
                return listed.split("|")  # As deepeval joins them.
            if listed is not None:
                return listed
            if titled := [text.partition("\n") for text in published_passages(self.whole)]:
                return [{"title": title, "text": text} for title, _, text in titled]
        context = self.pick("context", ["context"] if plain(self.named.get("context")) else None)[1]
        if context is None and self.named.keys() & NAMES["question"]:
            context = self.named.pop("input", None)  # As in a probe file.
        return written_texts(context, TEXTS) if self.row.has_cells else context

    def answer(self) -> Any:
        # `result` is the reply of a LangChain chain, but elsewhere it may be a grade.
        replies = [*_REPLIES, *["result"] * ("source_documents" in self.named)]
        name, answer = self.pick("answer", replies)
        if name is None:
            name, answer = self.pick("answer", ["answer"] if "answer" in self.named else None)
            if name and "answer" not in self.renamed and (empty := self.named.keys() & replies):
                raise InputError(
                    f"`{min(empty)}` is empty, and `{name}` may be the gold answer. Fill it in, "
                    f"or give --field answer={name}."
                )
        if (name and ("answers" in name or "targets" in name)) or _is_typed(answer):
            # Gold answers are spellings of one. pandas may have respelt a number or a date.
            given = {"answers": answer, "context": str(self.passages())}
            return next(iter(Fields.of(given, self.row.has_cells).answer), None)
        return answer


def _is_typed(answer: Any) -> bool:
    return not isinstance(answer, str | list | dict | None)
