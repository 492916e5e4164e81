import json

import pytest

from locos._cite.records import Query, read_queries
from locos._data.fields import ReadOptions

WANTED = Query.of(("Rain\nIt fell.", "Yuki\nShe left."), "Who?", "Yuki")
PASSAGES, ASKED = list(WANTED.texts), {"question": "Who?", "answer": "Yuki"}
PARAGRAPHS = [["Rain", ["It fell."]], ["Yuki", ["She", " left."]]]


def read(tmp_path, row, fields=None, passages=None):
    (file := tmp_path / "rows.json").write_text(json.dumps([row]))
    (found,) = read_queries(file, ReadOptions(fields or {}), passages)
    return found.query


@pytest.mark.parametrize(
    "row",
    [
        {"passages": PASSAGES, "evidence": [[1, 2, 3]], "answerable": False, **ASKED},
        {"context": PASSAGES, **ASKED},
        {"Contexts": json.dumps(PASSAGES), "query": "Who?", "response": "Yuki"},
        {
            "ctxs": [{"text": t, "score": 1} for t in PASSAGES],
            "input": "Who?",
            "answers": ["Yuki", "Y"],
        },
        {"context": PARAGRAPHS, "supporting_facts": [["Yuki", 0]], **ASKED},
        {
            "paragraphs": [{"title": t, "paragraph_text": "".join(s)} for t, s in PARAGRAPHS],
            **ASKED,
        },
    ],
)
def test_the_usual_shapes_give_one_query(row, tmp_path):
    assert read(tmp_path, row) == WANTED


def test_nested_fields_can_be_named(tmp_path):
    row = {"input": "All of it", "context": {"q": "Who?", "found": PASSAGES}, "output": "Yuki"}
    assert read(tmp_path, row, {"question": "context.q"}, "context.found") == WANTED


def test_a_context_is_one_passage_whatever_it_looks_like(tmp_path):
    row = {"context": ' ["a", "b"]', "question": "Who?", "answer": ""}
    assert read(tmp_path, row) == Query.of((' ["a", "b"]',), "Who?", None)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"passages": [], **ASKED}, "or it is blank. The row's fields are: passages, question"),
        ({"passages": ["", None], **ASKED}, "no passages"),
        ({"passages": [{"body": "Rain."}], **ASKED}, "not text"),
        ({"passages": '["Rain.", "It', **ASKED}, "looks like a list"),
        ({"passages": ["a"], "Passages": ["b"], **ASKED}, "given twice"),
        ({"prompt": "Rain fell. Who?", "answer": "Yuki"}, "no `question`"),
    ],
)
def test_a_bad_row_has_its_cause(row, cause, tmp_path):
    assert cause in str(read(tmp_path, row))
