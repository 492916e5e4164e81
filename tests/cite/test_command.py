"""`locos cite` on files of rows."""

import csv
import json
import signal
from unittest import mock

import pytest
import torch

import locos as api
from locos._model import engine
from locos._run.journal import Journal
from locos._run.outputs import locked
from locos._text.batching import BatchLimits

from support import faults
from support.commands import computed, lines, locos, refused, succeeds, write_lines
from support.tiny import save_tiny, tiny_model, tiny_tokenizer

PASSAGES = ["Rain fell all day. Yuki moved to Reno.", 'Noor keeps the "key", they say.']
ROWS = [
    {"id": "7", "question": "Who moved?", "passages": PASSAGES, "answer": "Yuki did. It rained."},
    {"id": "8", "question": "Who has it?", "passages": PASSAGES, "answer": "Noor"},
    {"question": "What fell?", "context": PASSAGES[0]},
]


@pytest.fixture
def command(tiny_folder, tmp_path):
    def words(rows=ROWS, *more, model=tiny_folder, output="out.jsonl"):
        file = write_lines(tmp_path / "rows.jsonl", rows)
        options = "--checker=none", "--max-new-tokens", 3, *more
        return "cite", model, file, "-o", tmp_path / output, *options

    return words


def test_a_file_gives_what_python_gives_for_a_model_or_its_run(command, tiny_original, tmp_path):
    page = tmp_path / "page.html"
    done = succeeds(*command(ROWS, "--html", page, "--precise", "--json"))
    found = lines(tmp_path / "out.jsonl")
    assert [row["id"] for row in found] == ["7", "8", "row-3"]
    assert [row["generated"] for row in found] == [False, False, True]
    asked = PASSAGES, "Who has it?", "Noor"
    wanted = api.cite(tiny_model(), tiny_tokenizer(), *asked, precise=True, checker=None)
    assert found[1].keys() == {"id", *wanted}
    assert found[1]["passage_scores"] == pytest.approx(wanted["passage_scores"], abs=1e-4)
    statements = sum(len(row["statements"]) for row in found)
    assert done.json()["statements"] == done.json()["verdicts"]["unchecked"] == statements >= 4
    assert "Who has it?" in page.read_text()
    assert computed(done, "Citing") == 3
    again = succeeds(*command(ROWS, "--precise", model=tiny_original))
    assert "Cited 3 rows" in again.stdout
    assert f"{statements} statements: {statements} unchecked; 1 generated answer." in again.stdout
    assert computed(again, "Citing") == 0


def test_only_what_has_changed_is_computed(command, tmp_path):
    succeeds(*command(ROWS[1:]))
    # The new row, and the answer that the model writes.
    assert computed(succeeds(*command(ROWS, "--max-new-tokens", 2)), "Citing") == 2
    assert computed(succeeds(*command(ROWS[1:2], "--precise")), "Citing") == 1
    other = save_tiny(tmp_path / "other", seed=1)
    assert computed(succeeds(*command(ROWS[1:2], model=other)), "Citing") == 1


@pytest.mark.skipif(torch.accelerator.is_available(), reason="autograd cannot fork with a GPU")
def test_two_processes_finish_a_killed_command_to_the_same_bytes(command, tmp_path, monkeypatch):
    monkeypatch.setattr(engine, "ON_CPU", BatchLimits(prompts=1))
    succeeds(*command(output="whole.jsonl"))
    put = Journal.put
    with mock.patch.object(Journal, "put", lambda *args: (put(*args), faults.kill())):
        assert faults.struck(command(), tmp_path, None, None).status == -signal.SIGKILL
    assert not (tmp_path / "out.jsonl").exists()
    first, second = faults.as_torchrun(command(), tmp_path, processes=2)
    assert (first.status, second.status, second.stdout) == (0, 0, ""), first.stderr + second.stderr
    # One row was finished, and the second process took another.
    assert computed(first, "Citing") == 1
    assert (tmp_path / "out.jsonl").read_bytes() == (tmp_path / "whole.jsonl").read_bytes()


def test_a_bad_row_gets_its_cause_and_the_others_are_cited(command, tmp_path):
    long = {"id": "long", "question": "Who?", "context": "Rain fell. " * 900}
    words = command([ROWS[0], {"id": "mute", "passages": PASSAGES}, long, ROWS[1]])
    with words[2].open("a") as file:
        file.write('{"question": \n')
    done = locos(*words)
    found = lines(tmp_path / "out.jsonl")
    assert done.status == 2
    assert [row["id"] for row in found] == ["7", "mute", "long", "8", "row-5"]
    causes = {2: "no `question`", 3: "longer than the model's context", 5: "invalid JSON"}
    for number, cause in causes.items():
        assert found[number - 1]["error"].startswith(f"row {number}: ")
        assert cause in found[number - 1]["error"]
        assert cause in done.stderr
    skipping = succeeds(*words, "--skip-bad-rows", "--html", tmp_path / "page.html")
    assert all(
        cause in (tmp_path / "page.html").read_text() for cause in ("3 bad rows", "invalid JSON")
    )
    assert lines(tmp_path / "out.jsonl") == [found[0], found[3]]
    assert "Bad rows: 3" in skipping.stderr
    assert computed(skipping, "Citing") == 0


def test_a_spreadsheet_with_names_of_its_own_is_read(tiny_folder, tmp_path):
    with (sheet := tmp_path / "rows.csv").open("w", encoding="utf-16", newline="") as file:
        rows = [["ID", "Query", "Found", "Said"], [8, "Who has it?", PASSAGES, "Noor"]]
        csv.writer(file, delimiter=";").writerows(rows)
    names = "--field", "passages=Found", "--field", "answer=Said", "--checker=none"
    succeeds("cite", tiny_folder, sheet, "-o", tmp_path / "out.jsonl", *names)
    (found,) = lines(tmp_path / "out.jsonl")
    assert (found["id"], found["answer"], len(found["passage_scores"])) == ("8", "Noor", 2)
    assert PASSAGES[1] in [source["text"] for source in found["statements"][0]["sources"]]


def test_every_part_of_a_row_reaches_the_model(command, tmp_path):
    row, asked = ROWS[1], {"role": "user", "content": f"Who has it? {' '.join(PASSAGES)}"}
    changes = [
        {},
        {"system": "Be brief."},
        {"history": [["Hi", "Hello"]]},
        {"messages": [asked]},
        {"passages": [{"title": "Keys", "text": text} for text in PASSAGES]},
    ]
    succeeds(*command([row | change for change in changes]))
    scores = {round(line["passage_scores"][1], 5) for line in lines(tmp_path / "out.jsonl")}
    assert len(scores) == len(changes)


def test_an_earlier_releases_output_is_replaced(command, tmp_path):
    earlier = {"id": "7", "answer": "Yuki did.", "passage_scores": [1.0], "statements": []}
    write_lines(tmp_path / "out.jsonl", [earlier])
    succeeds(*command(ROWS[1:2]))
    assert [line["marked"] for line in lines(tmp_path / "out.jsonl")] == ["Noor"]


def test_nothing_else_is_overwritten(command, tmp_path):
    for name in ("notes.jsonl", "notes.txt", "mine.jsonl.work/notes.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text('{"id": "7"}\n')
    (tmp_path / "new.jsonl.work").mkdir()
    (tmp_path / "new.jsonl.work" / "citations.json").write_text(json.dumps({"format_version": 2}))
    command()
    before = {file: file.is_file() and file.read_bytes() for file in tmp_path.rglob("*")}
    assert "is used by this command" in refused(*command(output="rows.jsonl"))
    assert "did not write it" in refused(*command(output="notes.jsonl"))
    assert "is a file" in refused(*command(output="notes.txt/out.jsonl"))
    assert "holds something else" in refused(*command(output="mine.jsonl"))
    assert "newer locos" in refused(*command(output="new.jsonl"))
    assert "did not write it" in refused(*command(ROWS, "--html", tmp_path / "notes.txt"))
    assert "no model folder" in refused(*command(model=tmp_path / "absent"))
    assert "no row has `said`" in refused(*command(ROWS, "--field", "answer=said"))
    with locked(tmp_path / "out.jsonl.work"):
        assert "Another locos process" in refused(*command())
    assert {file: file.is_file() and file.read_bytes() for file in tmp_path.rglob("*")} == before
