"""What a row means, whichever file it came from."""

import unicodedata

import numpy as np
import pytest

from locos._data.fields import ReadOptions
from locos._data.files import read_probes
from locos._errors import InputError

CONTEXT = "It rained.  Zoë’s dog is called “Rex”. It barks."
QUESTION = "What is the dog called?"
NEEDLE = "Zoë’s dog is called “Rex”."
ROW = {"context": CONTEXT, "question": QUESTION, "answer": "Rex", "evidence": NEEDLE}
START = CONTEXT.index("Rex")


def probe(**changes):
    [result] = read_probes([ROW | changes])
    return result


def test_a_plain_row():
    result = probe()
    assert (result.id, result.text, result.question) == ("row-1", CONTEXT, QUESTION)
    assert (result.answers, result.evidence, result.kind) == (("Rex",), ((12, 38),), "custom")


@pytest.mark.parametrize(
    "row",
    [
        {"input": CONTEXT, "question": QUESTION, "target": "Rex", "needle": NEEDLE},
        {"context": CONTEXT, "input": QUESTION, "answers": ["Rex", "Rex"], "needle": [NEEDLE]},
        {" Context ": CONTEXT, "QUERY": QUESTION, "Answer:": " Rex ", "Evidence": NEEDLE},
        ROW | {"target": "an extra column", "notes": {"a": 1}, "id": float("nan")},
        ROW | {"answer": np.array(["Rex"]), "evidence": np.array([[12, 38]])},
        ROW | {"context": f"  {CONTEXT}\n", "evidence": [[14, 40]]},
    ],
)
def test_other_names_and_types(row):
    assert read_probes([row]) == [probe()]


@pytest.mark.parametrize(
    "evidence",
    [
        'Zoë\'s dog\n is\xa0called "Rex". ',
        unicodedata.normalize("NFD", NEEDLE),
        f" {NEEDLE} ",
        [12, 38],
        "[[12, 38]]",
        "(12, 38)",
        ["called “Rex”.", "Zoë’s dog is called"],
        "['Zoë’s dog is called “Rex”.']",
    ],
)
def test_ways_to_give_evidence(evidence):
    assert probe(evidence=evidence) == probe()


@pytest.mark.parametrize(
    "answer",
    [
        {"answers": {"text": ["Rex"], "answer_start": [START]}},
        {"answers": [{"text": "Rex", "answer_start": START}] * 2},
        {"answers": str({"text": ["Rex"], "answer_start": [START]})},
        {"answer": "Rex", "answerStart": f"{START}.0"},
        {"answers.text": '["Rex"]', "answers.answer_start": f"[{START}]"},
    ],
)
def test_squad_evidence_is_the_answers_sentence(answer):
    assert read_probes([{"context": CONTEXT, "question": QUESTION} | answer]) == [probe()]


@pytest.mark.parametrize("name", ["prompt", "input"])
def test_a_prompt_is_kept_as_written(name):
    prompt = " \tkey=7\r\nkey= "
    [result] = read_probes([{name: prompt, "answer": 7, "evidence": "key=7"}])
    assert (result.text, result.question, result.evidence) == (prompt, None, ((2, 7),))


@pytest.mark.parametrize("answer", ["(3, 4)", "[3, 4]", '["a", "b"]', "{'a': 1}", "['open"])
def test_an_answer_that_is_a_string_is_text(answer):
    assert probe(answer=answer).answers == (answer,)


def test_an_answer_prefix_begins_the_reply_as_typed():
    assert probe(answer_prefix=" The dog is ").reply == " The dog is "


def test_fields_can_have_any_name():
    row = ROW | {"aliases": ["Rexy"], "prompt": "Who owns it?", "Steps": [{"subAnswer": "Zoë"}]}
    options = ReadOptions({"answer": "steps.0.sub_answer", "question": "Prompt"})
    assert read_probes([row], options) == [probe(answer="Zoë", question="Who owns it?")]
    with pytest.raises(InputError, match=r"no row has `topic`.*context, question"):
        read_probes([ROW], ReadOptions({"group": "topic"}))
    with pytest.raises(InputError, match=r"--field anser=a is not understood.*answer"):
        ReadOptions({"anser": "a"})


def test_rows_with_one_fault_give_one_line_and_can_be_skipped():
    rows = [ROW | {"evidence": f"No. {n}"} for n in range(3)] + [ROW, ROW | {"answer": ""}]
    with pytest.raises(InputError) as error:
        read_probes(rows)
    absent, unanswered, way_on = str(error.value).splitlines()
    assert absent.startswith("probes, row 1, row 2, row 3: in the first, the evidence 'No. 0'")
    assert "--skip-bad-rows" in way_on
    with pytest.warns(UserWarning, match="left out: 4") as told:
        [kept] = read_probes(rows, ReadOptions(skip_bad_rows=True))
    assert (kept.id, str(told[0].message).splitlines()[1:]) == ("row-4", [absent, unanswered])
    with pytest.raises(InputError, match="row 1, row 2"):
        read_probes(rows[:2], ReadOptions(skip_bad_rows=True))


def test_text_that_looks_like_a_list_stays_text():
    result = probe(context='Set x = ["a", "b"] now.', answer='["a", "b"]', evidence='["a", "b"]')
    assert (result.answers, result.evidence) == (('["a", "b"]',), ((8, 18),))


@pytest.mark.parametrize(
    ("in_text", "given", "answers"),
    [
        ("1947", 1947.0, ("1947",)),
        ("1947", "1,947.00", ("1,947.00", "1947")),
        ("1947", "１９４７", ("１９４７",)),
        ("007", 7, ("007", "7")),
        ("3.50", "3,5", ("3,5", "3.50")),
        ("0", 0, ("0",)),
        ("1,200", 1200, ("1,200", "1200")),
        ("123456789012", "1.23457E+11", ("1.23457E+11", "123456789012")),
        ("3.0 or 3", 3, ("3",)),
        ("1 of 1000", "1,000", ("1,000", "1000")),
        ("1,000", 1, ("1",)),
        ("5 plus 7", 12, ("12",)),
    ],
)
def test_a_number_gains_its_spelling_in_the_evidence_and_keeps_its_own(in_text, given, answers):
    text = f"The code is {in_text}."
    assert probe(context=text, evidence=text, answer=given).answers == answers


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"evidence": "The cat is Tom."}, "is not in the text. Copy"),
        ({"evidence": "it RAINED"}, "except in another case"),
        ({"evidence": "It "}, "more than once"),
        ({"context": "ha ha ha", "evidence": "ha ha"}, "more than once"),
        ({"evidence": " "}, "no evidence"),
        ({"evidence": [[40, 99]]}, "marks no words in a text of 48"),
        ({"evidence": [[9, 3]]}, "marks no words"),
        ({"evidence": [[-1, 3]]}, "whole number"),
        ({"evidence": [[1, 2, 3]]}, r"Give \[start, end\]"),
        ({"evidence": None, "answer_start": START + 1}, "points at 'ex”', not at 'Rex'"),
        ({"answer": []}, "no answer"),
        ({"answer": True}, "not text"),
        ({"answer": "#NAME?"}, "spreadsheet error"),
        ({"aliases": "['Rex', 'Rexy"}, "looks like a list"),
        ({"answer": "\ud83d"}, "half of a character"),
        ({"answer": None, "target": "a", "gold": "b"}, "Rename one to `answer`"),
        ({"Answer": "Tom"}, "given twice"),
        ({"question": ""}, "no question"),
        ({"prompt": "Say Rex."}, "`prompt` as well as"),
    ],
)
def test_bad_rows(changes, message):
    with pytest.raises(InputError, match=f"row 1: .*{message}"):
        probe(**changes)


def test_messages_cannot_drive_a_terminal():
    with pytest.raises(InputError) as error:
        probe(evidence="\x1b[2J" + "x" * 5000)
    assert str(error.value).isprintable()
    assert len(str(error.value)) < 250


def test_duplicate_ids():
    with pytest.raises(InputError, match="row 2: the id '7' is already used by row 1"):
        read_probes([ROW | {"id": 7}, ROW | {"id": "7"}])


def test_groups():
    other = ROW | {"context": f"{CONTEXT} More."}
    rows = [ROW, other, ROW, other | {"group": 5}, other | {"group": "x"}]
    groups = [result.group for result in read_probes(rows)]
    assert groups == [probe().group, "5", probe().group, "5", "x"]


def test_rivals_are_the_answers_that_a_right_reply_would_not_name():
    context = "Ann is in Rome. Bo is in New York. Cy met Ann."
    rows = [
        ("Where is Ann?", "Rome", "Ann is in Rome.", "Oslo"),
        ("Where is Bo?", ["New York", "NYC"], "Bo is in New York.", None),
        ("Whom did Cy meet?", "Ann", "Cy met Ann.", None),
        ("Which city is Bo in?", "NYC", "Bo is", None),
    ]
    names = ("question", "answer", "evidence", "distractors")
    probes = read_probes(dict(zip(names, row, strict=True), context=context) for row in rows)
    assert [result.rivals for result in probes] == [
        ("Oslo", "New York", "NYC"),
        ("Rome", "Ann"),
        ("Rome", "New York", "NYC"),
        ("Rome", "Ann"),
    ]
