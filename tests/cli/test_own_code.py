"""A user's own detector, task and grader on the command line."""

import sys
from pathlib import Path

import pytest

from support.commands import (
    ablation,
    computed,
    detection,
    lines,
    manifest,
    refused,
    succeeds,
    table,
    write_lines,
)

CODE = """
import locos

def mine(view):
    "All that a head writes."
    return FACTOR * view.phi[:, view.answer].sum(-1).mean(-1)

asking = locos.Detector(lambda view: view.alpha.amax((1, 2)), "asking", rows="question")

def rows():
    for n in range(4):
        yield {"context": f"Day {n}.", "question": "When?", "answer": n, "odd": n % 2}

def odd(reply, row):
    return row["odd"] == 1
"""


@pytest.fixture
def write_module(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write(factor):
        sys.modules.pop("my_study", None)
        Path("my_study.py").write_text(f"FACTOR = {factor}\n{CODE}")

    write(1)
    yield write
    sys.modules.pop("my_study", None)


def scores(run, name):
    return [float(row["score"]) for row in table(run / f"scores/{name}.csv")]


def test_a_detector_is_cached_ablated_and_reported_as_ours_are(write_module, tiny_folder, tiny_run):
    command = detection(tiny_folder, tiny_run, "--detectors", "my_study:mine,my_study:asking")
    succeeds(*command)
    assert scores(tiny_run, "mine") == pytest.approx(scores(tiny_run, "dla"), abs=1e-5)
    assert computed(succeeds(*command), "Detecting") == 0
    succeeds(*ablation(tiny_run, "--heads", "mine,asking"))
    succeeds("report", tiny_run)
    assert "All that a head writes." in (tiny_run / "report.html").read_text()

    write_module(-1)
    assert "The scores differ" in succeeds(*command).stderr
    assert scores(tiny_run, "mine") == pytest.approx(
        [-x for x in scores(tiny_run, "dla")], abs=1e-5
    )
    assert not (tiny_run / "ablation.csv").exists()


def test_nothing_is_imported_because_a_run_names_it(write_module, tiny_folder, tiny_run):
    succeeds(*detection(tiny_folder, tiny_run, "--detectors", "my_study:mine"))
    before = scores(tiny_run, "mine")
    del sys.modules["my_study"]
    (tiny_run / "scores/mine.csv").unlink()
    succeeds(*ablation(tiny_run, "--heads", "mine"))
    succeeds(*detection(tiny_folder, tiny_run))
    assert scores(tiny_run, "mine") == before
    grown = succeeds(*detection(tiny_folder, tiny_run, "--trials", 13))
    assert "mine has no scores on these trials" in grown.stderr
    assert "mine" not in manifest(tiny_run)["detection"]["detectors"]
    assert "my_study" not in sys.modules


def test_a_task_and_a_grader(write_module, tiny_run):
    own = "--tasks", "my_study:rows", "--grade", "my_study:odd", "--max-new-tokens", 2
    assert "my_study:rows+odd" in succeeds(*ablation(tiny_run, *own)).stdout
    intact = [o for o in lines(tiny_run / "ablation_outputs.jsonl") if o["heads"] == "none"]
    assert [output["correct"] for output in intact] == [False, True, False, True]


def test_a_change_in_a_field_that_only_the_grader_reads_grades_every_row_again(
    write_module, tiny_run
):
    for odd, heads in ((1, "locos"), (0, "random")):
        row = {"context": "Day 1.", "question": "When?", "answer": 1, "odd": odd}
        task = "--tasks", write_lines(Path("task.jsonl"), [row]), "--max-new-tokens", 2
        succeeds(*ablation(tiny_run, *task, "--grade", "my_study:odd", "--heads", heads))
    assert [line["correct"] for line in lines(tiny_run / "ablation_outputs.jsonl")] == [False] * 3


@pytest.mark.parametrize(
    ("option", "value", "said"),
    [
        ("--detectors", "my_study:absent", "Cannot import my_study:absent"),
        ("--detectors", "my_study:FACTOR", "a name or a function"),
        ("--tasks", "absent.module:rows", "Cannot import absent.module:rows"),
        ("--grade", "odd", "package.module:name"),
    ],
)
def test_a_wrong_reference_is_refused_before_any_model_loads(option, value, said, write_module):
    assert said in refused("study", "no/such-model", "-o", "run", option, value)
