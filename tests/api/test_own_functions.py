"""Whatever a user's function does, the result is right or an error names it and the trial."""

import random
import sys

import numpy as np
import pytest
import torch

import locos

from support.commands import (
    ablation,
    computed,
    detection,
    lines,
    manifest,
    refused,
    succeeds,
    table,
)
from support.tiny import shared_model, tiny_tokenizer
from support.tiny_trials import rows

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
TOKENIZER = tiny_tokenizer()
ROWS = [row | {"id": f"trial-{number}"} for number, row in enumerate(rows()[:3])]
BUFFERS = {}
DETECTOR = "def f(view): return view.alpha[:, 0, 0]"


def detect(detectors):
    return locos.detect(shared_model(), TOKENIZER, ROWS, detectors, forced=True, progress=False)


def dla(view):
    return view.phi[:, view.answer].sum(-1).mean(-1)


def reused(scores):
    return BUFFERS.setdefault(len(scores), torch.empty(len(scores))).copy_(scores)


async def later(value):
    return value


EDITS = [
    lambda tensor: tensor.zero_(),
    lambda tensor: tensor.data.zero_(),
    lambda tensor: tensor.numpy().fill(0),
]
RIGHT = [
    lambda scores: scores,
    lambda scores: scores.numpy(),
    lambda scores: scores.tolist(),
    lambda scores: scores.double().requires_grad_(),
    reused,
    lambda scores: reused(scores).numpy(),
]
WRONG = [
    lambda scores: scores[:-1],
    lambda scores: scores[None],
    lambda scores: scores.sum(),
    lambda scores: scores * 1j,
    lambda scores: scores / 0,
    lambda scores: dict(enumerate(scores)),
    lambda scores: np.array(["high"] * len(scores)),
    lambda scores: {}["gold"],
    lambda scores: sys.exit(0),
    later,
]


@pytest.fixture(scope="module")
def alone():
    return detect(["locos", "attention", "dla", "wu"])


@pytest.mark.parametrize("seed", range(12))
def test_no_edit_of_a_view_and_no_reused_buffer_changes_any_score(seed, alone):
    draw = random.Random(seed)
    edit, give, finish = draw.choice(EDITS), RIGHT[seed % len(RIGHT)], draw.choice(RIGHT)

    def mine(view):
        scores = dla(view)
        shown = [view.alpha, view.phi, view.needle, view.answer, view.phrase, view.holds_token()]
        for tensor in draw.sample(shown, 4):
            edit(tensor)
        return give(scores)

    own = locos.Detector(mine, finish=lambda scores, _: finish(scores))
    found = detect([own, *alone._origin.detection.detectors])
    np.testing.assert_allclose(found.by_trial, alone["dla"].by_trial, atol=1e-6)
    for name in ("locos", "attention", "dla", "wu"):
        np.testing.assert_array_equal(found[name].by_trial, alone[name].by_trial)


def test_a_detector_reads_its_own_edits(alone):
    def doubled(view):
        view.phi.mul_(2)
        return dla(view)

    np.testing.assert_allclose(detect(doubled).values, 2 * alone["dla"].values, atol=1e-6)


@pytest.mark.parametrize("fault", WRONG)
def test_what_is_no_score_is_refused_with_the_detector_and_the_trial(fault):
    in_score = locos.Detector(lambda view: fault(dla(view)), "mine")
    in_finish = locos.Detector(dla, "mine", finish=lambda scores, _: fault(scores))
    for detector in (in_score, in_finish):
        with pytest.raises(locos.LocosError, match=r"detector mine .* on trial-\d"):
            detect(detector)


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes the user's files, which the next command imports afresh."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write(files):
        for name in [name for name in sys.modules if name.startswith("my_")]:
            del sys.modules[name]
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    yield write
    write({})


def test_a_detector_that_fails_stores_nothing_and_one_that_is_edited_scores_again(
    write, tiny_folder, tiny_run
):
    code = "def mine(view):\n from my_helper import factor\n return factor() * view.alpha[:, 0, 0]"
    command = detection(tiny_folder, tiny_run, "--detectors", "my_study:mine")
    write({"my_study.py": code, "my_helper.py": "from my_deep import factor"})
    write({"my_deep.py": "factor = lambda: {}['gold']"})
    assert "The detector mine failed on detection-" in refused(*command)
    assert not (tiny_run / "scores/mine.csv").exists()
    found = []
    for factor in (1, -1):
        write({"my_deep.py": f"factor = lambda: {factor}"})
        succeeds(*command)
        found.append([factor * float(row["score"]) for row in table(tiny_run / "scores/mine.csv")])
    assert found[0] == found[1]
    write({"my_other.py": "x = 1"})
    assert computed(succeeds(*command), "Detecting") == 0


@pytest.fixture
def stored_hash(tiny_folder, tmp_path_factory):
    """The hash that a new run records of a user's detector."""

    def of(reference):
        run = tmp_path_factory.mktemp("run")
        succeeds(*detection(tiny_folder, run, "--detectors", reference, "--trials", 1))
        return manifest(run)["own_detectors"]["f"]

    return of


@pytest.mark.parametrize(
    ("statement", "edited"),
    [
        ("import my_helper as helper", "my_helper.py"),
        ("from my_helper import *", "my_helper.py"),
        ("import my_folder.inner.deep", "my_folder/inner/deep.py"),
        ("from my_folder.inner import deep", "my_folder/inner/deep.py"),
        ("from . import sibling", "my_package/sibling.py"),
        ("from .sibling import x", "my_package/sibling.py"),
        ("", "my_package/__init__.py"),
        ("import importlib; importlib.import_module('my_helper')", "my_helper.py"),
        ("import sys; sys.path.append('lib'); import my_far", "lib/my_far.py"),
        ("def unused():\n import my_package.code, absent, my_helper", "my_helper.py"),
    ],
)
def test_the_hash_follows_every_kind_of_import(statement, edited, write, stored_hash):
    hashes = []
    for value in (1, 2, 1):
        write({"my_package/code.py": f"{statement}\n{DETECTOR}", edited: f"x = {value}"})
        hashes.append(stored_hash("my_package.code:f"))
    assert hashes[0] == hashes[2] != hashes[1]


def test_code_that_imports_only_libraries_keeps_the_hash_that_stored_runs_hold(write, stored_hash):
    code = f"import json, sys, os.path, torch, locos\nfrom numpy import linalg\n{DETECTOR}"
    write({"my_study.py": code})
    assert stored_hash("my_study:f") == "f-e3db5504eb3f9227dc927c2b"


@pytest.mark.parametrize("code", ["1 / 0", "raise SystemExit(0)"])
def test_a_module_that_fails_as_it_is_imported_is_named(code, write):
    write({"my_study.py": code})
    said = refused("detect", "no/such-model", "-o", "run", "--detectors", "my_study:mine")
    assert "Cannot import my_study:mine" in said


def graded(grade):
    asked = [row | {"marks": [number % 2]} for number, row in enumerate(ROWS)]
    options = {"mode": "output-zero", "max_new_tokens": 1, "controls": [], "progress": False}
    found = locos.evaluate(shared_model(), TOKENIZER, ["0-0"], asked, 1, grade=grade, **options)
    return [reply["correct"] for reply in found.replies]


@pytest.mark.parametrize(
    "form", [bool, int, float, np.bool_, torch.tensor, lambda mark: torch.tensor([mark == 1])]
)
def test_a_grader_may_edit_its_row_and_give_any_true_or_false(form):
    assert graded(lambda _, row: form(row["marks"].pop())) == [False, True, False] * 2


@pytest.mark.parametrize(
    "fault",
    [
        *(lambda: torch.tensor(0.03), lambda: np.float32(0.5), lambda: float("nan"), object),
        *(lambda: None, lambda: "no", lambda: 2, lambda: np.array([True, False])),
        *(lambda: later(False), lambda: (x for x in [False]), lambda: {}["gold"], sys.exit),
    ],
)
def test_what_is_no_verdict_is_refused_with_the_grader_and_the_trial(fault):
    def judge(reply, row):
        return fault()

    with pytest.raises(locos.InputError, match="grader judge failed on trial-0"):
        graded(judge)


@pytest.mark.parametrize(
    "code",
    [
        "def rows(): {}['gold']",
        "def rows(): yield {}['gold']",
        "def rows(): pass",
        "async def rows(): return []",
        "async def rows(): yield {}",
    ],
)
def test_a_task_function_that_gives_no_rows_is_named(code, write):
    write({"my_study.py": code})
    said = refused("study", "no/such-model", "-o", "run", "--tasks", "my_study:rows")
    assert "The task my_study:rows failed" in said


def test_a_task_function_may_fill_one_row_again_and_again(write, tiny_run):
    code = """
def rows(row={"question": "When?"}):
    for n in range(4):
        row.update(context=f"Day {n}.", answer=n, odd=n % 2)
        yield row
def odd(reply, row): return row["odd"]
"""
    write({"my_study.py": code})
    succeeds(*ablation(tiny_run, "--tasks", "my_study:rows", "--grade", "my_study:odd"))
    intact = [o for o in lines(tiny_run / "ablation_outputs.jsonl") if o["heads"] == "none"]
    assert [output["correct"] for output in intact] == [False, True, False, True]
