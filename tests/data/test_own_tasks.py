"""A user's rows, RULER's and LongBench's as tasks."""

import json

import pytest

from locos._data.files import read_probes
from locos._data.tasks import read_task

ROW = {"context": "Al has it.", "question": "Who?", "answer": "Al", "Level Name": "easy"}


def longbench(dataset, question, answer, classes=None):
    row = {"input": question, "context": "Text.", "answers": [answer], "all_classes": classes}
    task = read_task("mine", [row | {"dataset": dataset, "length": 1, "_id": "x"}])
    return task, task.probes[0]


def test_a_probe_file_is_a_task_that_keeps_the_users_rows(tmp_path):
    rows = [ROW | {"evidence": "Al has it.", "distractors": ["Bo"]}]
    (tmp_path / "rows").write_text(json.dumps(rows))
    task = read_task("file", tmp_path / "rows")
    assert task.probes == read_probes(tmp_path / "rows")
    assert (task.rows, task.max_new_tokens, task.stop) == ({"row-1": rows[0]}, 50, "answer")
    assert [task.grade(reply, task.probes[0]) for reply in ("Al.", "Al or Bo")] == [True, False]


def test_a_task_needs_no_evidence():
    task = read_task("mine", iter([ROW]))
    assert (task.probes[0].evidence, task.rows["row-1"]) == ((), ROW)


@pytest.mark.parametrize(
    ("text", "tokens", "one_is_enough"),
    [
        ("Some special magic numbers are hidden below.", 128, False),
        ("Track the variable assignment below.", 30, False),
        ("Answer from the given documents. They tell of special magic.", 32, True),
        ("In another language.", 128, False),
    ],
)
def test_ruler_needs_all_outputs_except_in_its_questions(text, tokens, one_is_enough):
    shared = {"answer_prefix": " They are"}
    original = {"index": 0, "input": text, "outputs": ["412", "907"], "length": 9}
    split = {"context": text, "question": "Which?", "answer": ["412", "907"]}
    for row in (original, split | {"task": "t", "max_new_tokens": tokens}):
        task = read_task("ruler", [row | shared])
        [probe] = task.probes
        assert (probe.text, probe.reply) == (text, " They are")
        assert (task.max_new_tokens, task.stop) == (tokens, "never")
        assert task.grade(":\n1. 907\n2. 412", probe)
        assert task.grade("907", probe) is one_is_enough


@pytest.mark.parametrize(
    ("row", "tokens", "right", "wrong"),
    [
        (("hotpotqa_e", "Who?", "Ann Lee"), 32, "It was Ann Lee.", "Ann Ray"),
        (("multifieldqa_zh", "谁？", "小王"), 64, "是小王。", "小李"),
        (("passage_retrieval_en", "A tale.", "Paragraph 1"), 32, "Paragraph 1", "Paragraph 12"),
        (("passage_count", "", "8"), 32, "8", "18"),
        (("trec", "Q: Who?\nType:", "Person", ["Person", "City"]), 64, "Person", "Person, City"),
        (("lcc", "", "return x"), 64, "  return x\n}", "return x + 1"),
    ],
)
def test_longbench(row, tokens, right, wrong):
    task, probe = longbench(*row)
    assert task.max_new_tokens == tokens
    assert (task.grade(right, probe), task.grade(wrong, probe)) == (True, False)
    assert (probe.question is None) == (row[0] in ("trec", "lcc"))
    assert row[1] in (probe.question or probe.text)


def test_a_summary_gets_room_and_a_word_on_its_grade():
    with pytest.warns(UserWarning, match="ROUGE-L"):
        task, probe = longbench("gov_report", "", "All is well.")
    assert (task.max_new_tokens, task.stop, probe.text) == (512, "never", "Text.")


def test_longbench_2_shows_its_choices():
    choices = {f"choice_{letter}": letter * 2 for letter in "ABCD"}
    task = read_task("v2", [ROW | choices | {"answer": "C", "sub_domain": "Law"}])
    [probe] = task.probes
    assert probe.question == "Who?\n(A) AA\n(B) BB\n(C) CC\n(D) DD"
    assert (task.grade("(C)", probe), task.grade("(B), not C", probe)) == (True, False)
