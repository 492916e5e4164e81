"""Scores that the authors' code gave for eight prompts on a real model."""

import json

import numpy as np

from locos._files import read_csv

from support.commands import locos
from support.shared import hub_model, shared


def test_scores_equal_those_of_the_authors_code(tmp_path):
    expected = json.loads(shared("golden/expected.json").read_text())
    probes, model = shared("golden/probes.jsonl"), hub_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    options = ["--probes", probes, "--holdout", 0, "--device", "cpu"]
    result = locos("detect", model, *options, "-o", tmp_path)
    assert result.status == 0, result.stderr

    trials = [json.loads(line) for line in (tmp_path / "trials.jsonl").read_text().splitlines()]
    assert {t["id"]: (t["output"], t["answer_steps"]) for t in trials} == {
        name: (trial["output"], trial["answer_steps"]) for name, trial in expected.items()
    }
    theirs = np.mean([trial["locos"] for trial in expected.values()], axis=0).ravel()
    ours = np.array([float(row["score"]) for row in read_csv(tmp_path / "scores" / "locos.csv")])
    assert np.abs(ours - theirs).max() <= 1e-4 * np.abs(theirs).max()
