"""What goes into a citation and what comes out: queries, the output and its page.

It imports no torch, so that the command can refuse bad files before it loads a model.
"""

import json
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from locos._cite.documents import Message, Passage, as_content, as_messages, as_passages, as_text
from locos._errors import InputError
from locos._files import write_atomic
from locos._report.formatting import count, framed, render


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
    # The JSON schemas of the tools that the prompt offers, if any.
    tools: str = ""

    @property
    def texts(self) -> tuple[str, ...]:
        return tuple(passage.text for passage in self.passages)

    @classmethod
    def of(
        cls,
        passages: Any,
        question: Any = None,
        answer: Any = None,
        messages: Any = None,
        *,
        tools: Any = None,
        system: Any = None,
        history: Any = None,
    ) -> "Query":
        """Validate a user's values. A chat log's last turns may hold the question and answer."""
        listed, asked = as_passages(passages), as_text("question", question).strip()
        said = None if answer is None else as_content("answer", answer)
        own = [*as_messages("messages", messages)]
        turns = [*as_messages("history", history), *own]
        first = Message("system", as_content("system", system))
        if first.content.strip() and turns[:1] != [first]:
            turns.insert(0, first)
        if (own or not asked) and turns and turns[-1].role == "assistant":
            last = turns.pop()
            if said not in (None, last.content) or "tool_calls" in last.for_template():
                raise InputError(
                    "the last message is the assistant's, but it is not the `answer`. End the "
                    "messages before the answer, or leave `answer` out."
                )
            said = last.content
        if said is not None and not said.strip():
            raise InputError("`answer` is blank. Leave it out, and the model writes one.")
        listed_tools = json.dumps(tools, default=_refuse_tool) if tools else ""
        if own:
            asked = _question_in(turns, listed, asked)
            return cls(listed, asked, said, messages=tuple(turns), tools=listed_tools)
        if turns and turns[-1].role == "user" and asked in ("", turns[-1].content.strip()):
            asked = turns.pop().content.strip()
        if not asked:
            raise InputError("there is no question. Give `question` or `messages`.")
        return cls(listed, asked, said, history=tuple(turns), tools=listed_tools)


def _refuse_tool(value: object) -> None:
    raise InputError(f"`tools` holds a {type(value).__name__}. Give each tool's JSON schema.")


def _question_in(turns: Sequence[Message], passages: Sequence[Passage], asked: str) -> str:
    """The question as given, or else what the last user turn has around the passages."""
    said = [turn.content for turn in turns if turn.role == "user"]
    if not said or not any(asked in turn.content for turn in turns):
        lacking = "the `question`" if said else "a turn of the user's"
        raise InputError(f"`messages` does not contain {lacking}. Give the whole prompt.")
    last, texts = said[-1], [passage.text.strip() for passage in passages]
    spans = [(at, at + len(text)) for text in texts if text and (at := last.find(text)) >= 0]
    around = [last[: min(spans)[0]], last[max(spans)[1] :]] if spans else [last]
    return asked or " … ".join(filter(None, map(str.strip, around)))


VERDICTS = ("supported", "contradicted", "unsupported", "no-claim", "unchecked")
# A line of the output: a row's citations, or its ``error``.
Line = Mapping[str, Any]


class Citations(dict[str, Any]):
    """A line of what ``locos cite`` writes, such as ``marked`` and ``statements``.

    A notebook shows it as a page.
    """

    def __init__(self, cited: Line, query: Query) -> None:
        super().__init__(cited)
        self._query = query

    def _repr_html_(self) -> str:
        return framed(citations_html([(self._query, self)]), "The sources of the answer")


def totals(lines: Sequence[Line]) -> dict[str, Any]:
    statements = [each for line in lines for each in line.get("statements", ())]
    verdicts = Counter(each["verdict"] for each in statements)
    bad = sum("error" in line for line in lines)
    return {
        "rows": len(lines) - bad,
        "bad_rows": bad,
        "generated": sum(line.get("generated", False) for line in lines),
        "statements": len(statements),
        "verdicts": {name: verdicts[name] for name in VERDICTS},
        "unsupported": verdicts["contradicted"] + verdicts["unsupported"],
        "wrong_marks": sum(mark["right"] is False for each in statements for mark in each["marks"]),
    }


def summary(lines: Sequence[Line]) -> str:
    """As in "3 statements: 2 supported, 1 contradicted; 1 wrong mark"."""
    found = totals(lines)
    verdicts = ", ".join(f"{n:,} {name}" for name, n in found["verdicts"].items() if n)
    nouns = {"wrong_marks": "wrong mark", "generated": "generated answer", "bad_rows": "bad row"}
    others = "".join(f"; {count(found[key], noun)}" for key, noun in nouns.items() if found[key])
    return f"{count(found['statements'], 'statement')}: {verdicts}".removesuffix(": ") + others


def citations_html(rows: Sequence[tuple[Query | InputError, Line]]) -> str:
    # The page holds each passage once, since many rows may share a long one.
    texts, shown = dict[str, int](), []
    for given, line in rows:
        query = given if isinstance(given, Query) else Query((), "")
        passages = [(texts.setdefault(p.text, len(texts)), p.id, p.title) for p in query.passages]
        statements = [each | {"sources": []} for each in line.get("statements", ())]
        own = {"question": query.question, "passages": passages, "statements": statements}
        shown.append({"answer": "", **line, **own, "tally": summary([line])})
    data, total = {"rows": shown, "texts": list(texts)}, summary([line for _, line in rows])
    return render("citations.html", "locos._cite", data=data, total=total)


FORMAT_VERSION = 1
_MARKER = "citations.json"
# The keys of a line with citations, and of a line for a bad row.
_LINE_KEYS = ({"id", "answer", "passage_scores", "statements"}, {"id", "error"})
# Earlier releases did not write these.
_NEWER_KEYS = {"marked", "generated"}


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
            keys = (json.loads(line).keys() - _NEWER_KEYS for line in lines if line.strip())
            return all(each in _LINE_KEYS for each in keys)
        except (ValueError, AttributeError, RecursionError):
            return False
