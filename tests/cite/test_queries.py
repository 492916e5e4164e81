"""What users have, read as queries. LlamaIndex's and Haystack's shapes are written out here."""

import csv
import json
from enum import Enum
from types import SimpleNamespace as Object

import numpy as np
import pytest
from langchain_core.documents import Document
from langchain_core.load import dumpd
from langchain_core.messages import (
    AIMessage,
    HumanMessage,
    SystemMessage,
    ToolMessage,
    messages_to_dict,
)
from openpyxl import Workbook

from locos._cite.documents import Message, Passage
from locos._cite.records import Query
from locos._cite.rows import read_queries
from locos._errors import InputError

PASSAGES, ASKED = ["It fell.", "She left."], {"question": "Who?", "answer": "Yuki"}
ROW, WANTED = {"passages": PASSAGES, **ASKED}, Query.of(PASSAGES, "Who?", "Yuki")
PROMPT = "Notes: It fell.\nShe left.\n\nWho?"


def turn(role, content, **others):
    return {"role": role, "content": content, **others}


@pytest.fixture
def read(tmp_path):
    def query(row, form="json", **renamed):
        file = tmp_path / f"rows.{form}"
        if form == "json":
            file.write_text(json.dumps([row]))
        elif form == "csv":
            with file.open("w", newline="") as cells:
                csv.writer(cells).writerows([row, row.values()])
        else:
            book = Workbook()
            book.active.append([*row])
            book.active.append([*map(str, row.values())])
            book.save(file)
        (found,) = read_queries(file, renamed, None)
        return found.query

    return query


@pytest.mark.parametrize("form", ["json", "csv"])
@pytest.mark.parametrize(
    "row",
    [
        {**ROW, "evidence": [[1, 2, 3]], "answerable": False, "query": "rewritten"},
        {"context": PASSAGES, **ASKED, "ground_truth": "Noor"},
        {"Contexts": json.dumps(PASSAGES), "query": "Who?", "response": "Yuki"},
        {"ctxs": [{"text": t} for t in PASSAGES], "input": "Who?", "answers": ["Yuki", "Y"]},
        {"docs": PASSAGES, "question": "Who?", "answer": "Noor", "output": "Yuki"},
        {"docs": PASSAGES, "question": "Who?", "answers": ["Noor"], "response": "Yuki"},
        {"user_input": "Who?", "retrieved_contexts": PASSAGES, "response": "Yuki", "reference": 1},
        {"query": "Who?", "source_documents": PASSAGES, "result": "Yuki", "answer": "Noor"},
        {
            "input": "Who?",
            "actualOutput": "Yuki",
            "expected_output": "Noor",
            "context": ["The ideal one."],
            "retrieval_context": PASSAGES,
        },
        {
            "user_input": None,
            "history": [turn("user", "Who?"), turn("assistant", "Yuki")],
            "contexts": PASSAGES,
        },
    ],
)
def test_the_usual_rows_give_one_query_with_the_systems_own_reply(row, form, read):
    assert read(row, form) == WANTED


def test_deepeval_joins_its_passages_in_a_cell(read):
    row = {"input": "Who?", "actual_output": "Yuki", "retrieval_context": "|".join(PASSAGES)}
    assert read(row, "csv") == WANTED


def test_fields_can_be_named(read):
    row = {"input": "All of it", "context": {"q": "Who?", "found": PASSAGES}, "output": "Yuki"}
    assert read(row, question="context.q", passages="context.found") == WANTED
    assert read(ROW | {"output": "Noor"}, answer="answer") == WANTED
    whole = read(ROW | {"prompt": PROMPT}, messages="prompt")
    assert whole.messages == (Message("user", PROMPT),)
    with pytest.raises(InputError, match="OURS is one of id, question, passages"):
        read(ROW, passage="passages")


def test_titles_and_ids_of_data_sets_are_kept(read):
    parts = [["Rain", ["It fell."]], ["Yuki", ["She", " left."]]]
    titled = (Passage("It fell.", None, "Rain"), Passage("She left.", None, "Yuki"))
    assert read({"context": parts, "supporting_facts": [["Yuki", 0]], **ASKED}).passages == titled
    musique = [{"title": title, "paragraph_text": "".join(own)} for title, own in parts]
    assert read({"paragraphs": musique, **ASKED}).passages == titled
    ragas = read({"retrieved_contexts": PASSAGES, "retrieved_context_ids": [0, "b"], **ASKED})
    assert [passage.id for passage in ragas.passages] == ["0", "b"]


META = {"title": "Bridge", "source": "bridges.pdf"}
DOCUMENT = Document("It is steel.", id="41", metadata=META)
NODE = {"id_": "41", "text": "It is steel.", "metadata": META, "embedding": None}


@pytest.mark.parametrize(
    "given",
    [
        {"id": 41, "title": "Bridge", "text": "It is steel.", "score": 0.3},
        DOCUMENT,
        (DOCUMENT, np.float32(0.3)),
        DOCUMENT.model_dump(),
        dumpd(DOCUMENT),
        {"pageContent": "It is steel.", "metadata": {"title": "Bridge", "source": "41"}},
        Object(node=Object(**NODE), score=0.3),
        {"node": NODE, "score": 0.3, "class_name": "NodeWithScore"},
        {"__data__": NODE, "__type__": "1"},
        Object(id="41", content="It is steel.", meta=META, blob=None),
        {"id": "41", "content": "It is steel.", "blob": None, **META},
    ],
)
def test_a_document_keeps_its_id_and_title(given):
    assert Query.of([given], "Of what?").passages == (Passage("It is steel.", "41", "Bridge"),)


@pytest.mark.parametrize("form", ["json", "csv"])
def test_no_passages_are_not_an_error(form, read):
    assert read(ROW | {"passages": []}, form) == Query((), "Who?", "Yuki")


def test_a_context_is_one_passage_whatever_it_looks_like(read):
    assert read({"context": ' ["a", "b"]', "question": "Who?"}) == Query.of(' ["a", "b"]', "Who?")


@pytest.mark.parametrize("form", ["json", "csv", "xlsx"])
@pytest.mark.parametrize("answer", ["[2]", '{"name": "Yuki"}', '["a", "b"]', "['a", " 007", "NaN"])
def test_an_answer_stays_as_typed(answer, form, read):
    assert read(ROW | {"answer": answer}, form).answer == answer


def test_a_spreadsheets_errors_are_text_elsewhere(read):
    assert Query.of("#N/A", "#REF!", "#DIV/0!") == Query((Passage("#N/A"),), "#REF!", "#DIV/0!")
    assert read(ROW | {"answer": "#DIV/0!"}).answer == "#DIV/0!"
    assert "spreadsheet error" in str(read(ROW | {"answer": "#DIV/0!"}, "xlsx"))
    assert "formula with no stored value" in str(read(ROW | {"answer": "=A2"}, "xlsx"))
    assert read(ROW | {"answer": ""}, "csv").answer is None


def test_an_answers_blocks_are_joined():
    blocks = [{"type": "text", "text": text} for text in ("Yuki", " did", ".", "It fell.")]
    for answer in (blocks, AIMessage(blocks), turn("assistant", blocks)):
        assert Query.of(PASSAGES, "Who?", answer).answer == "Yuki did.\nIt fell."


EARLIER = Message("system", "Be brief."), Message("user", "Hi"), Message("assistant", "Hello")
LANGCHAIN = [SystemMessage("Be brief."), HumanMessage("Hi"), AIMessage("Hello")]
Role = Enum("Role", {role: role for role, *_ in EARLIER})


@pytest.mark.parametrize(
    ("system", "history"),
    [
        ("Be brief.", [("Hi", "Hello")]),
        ("Be brief.", [turn(role, text) for role, text, _ in EARLIER]),
        ("Be brief.", [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]),
        (None, [("system", "Be brief."), ("Human", "Hi"), ("ai", "Hello"), ("user", "Who?")]),
        (None, LANGCHAIN),
        (None, messages_to_dict(LANGCHAIN)),
        (None, dumpd(LANGCHAIN)),
        (None, [Object(role=Role(role), blocks=[Object(text=t)]) for role, t, _ in EARLIER]),
        (None, [Object(role=Role(role), _content=[Object(text=t)]) for role, t, _ in EARLIER]),
    ],
)
def test_earlier_turns_go_before_the_question(system, history):
    query = Query.of(PASSAGES, "Who?", system=system, history=history)
    assert [each[:2] for each in query.history] == [each[:2] for each in EARLIER]
    assert (query.question, query.answer, query.messages) == ("Who?", None, ())


@pytest.mark.parametrize("form", ["json", "csv"])
def test_a_chat_log_holds_the_prompt_and_the_answer(form, read):
    log = [turn("user", [{"type": "text", "text": PROMPT}]), turn("assistant", "Yuki")]
    query = read({"system": "Be brief.", "messages": log, "passages": PASSAGES}, form)
    assert query.messages == (EARLIER[0], Message("user", PROMPT))
    assert (query.question, query.answer, query.history) == ("Notes: … Who?", "Yuki", ())


def test_tool_calls_are_as_chat_templates_expect_them():
    call = {"id": "1", "type": "function", "function": {"name": "find", "arguments": {"q": "x"}}}
    sent = call | {"function": {"name": "find", "arguments": '{"q": "x"}'}}
    result = turn("tool", "It fell.", tool_call_id="1")
    openai = [turn("user", "Who?"), turn("assistant", None, tool_calls=[sent]), result]
    langchain = [
        HumanMessage("Who?"),
        AIMessage("", tool_calls=[{"id": "1", "name": "find", "args": {"q": "x"}}]),
        ToolMessage("It fell.", tool_call_id="1"),
    ]
    for messages in (openai, langchain):
        query = Query.of("It fell.", messages=messages, tools=[{"name": "find"}])
        wanted = [turn("user", "Who?"), turn("assistant", "", tool_calls=[call]), result]
        assert [message.for_template() for message in query.messages] == wanted
        assert (query.question, query.tools) == ("Who?", '[{"name": "find"}]')


IMAGE = [{"type": "text", "text": PROMPT}, {"type": "image_url", "image_url": {"url": "a.png"}}]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"passages": None}, "no `passages`, or it is blank. The row's fields are: passages, q"),
        ({"question": " "}, "no `question`"),
        ({"passages": [{"body": "Rain."}]}, "has no text: its fields are ['body']"),
        ({"passages": [{"text": "Rain.", "content": "Snow."}]}, "several texts"),
        ({"passages": '["Rain.", "It'}, "looks like a list"),
        ({"Passages": ["b"]}, "given twice"),
        ({"docs": ["b"]}, "`passages` and `docs` could each be the passages"),
        ({"context": "b"}, "`passages` and `context` could each be"),
        ({"input": "More"}, "`question` and `input` could each be"),
        ({"response": "A", "output": "B"}, "could each be the answer"),
        ({"answer": ""}, "`answer` is blank"),
        ({"output": ""}, "`answer` is blank"),
        ({"output": None}, "`output` is empty, and `answer` may be the gold"),
        ({"answer": ["Yuki did.", "It fell."]}, "a list of 2 texts"),
        ({"answer": [1, 2]}, "a list of 2 texts"),
        ({"retrieved_context_ids": [1]}, "one id for each passage"),
        ({"prompt": PROMPT}, "`prompt` would change the prompt"),
        ({"history": "User: Hi"}, "`history` has 'User: Hi'"),
        ({"messages": [turn("user", IMAGE)]}, "not text"),
        ({"messages": [turn("user", "It fell. She left.")]}, "does not contain the `question`"),
        ({"messages": [turn("user", PROMPT), turn("assistant", "Noor")]}, "not the `answer`"),
    ],
)
def test_what_cannot_be_used_is_refused_with_its_cause(change, cause, read):
    assert cause in str(error := read(ROW | change))
    assert isinstance(error, InputError)
