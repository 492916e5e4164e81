"""What a run records about its trials, and about what its ranking rests on."""

import errno
import json
import os
import re
import subprocess
import sys

import pytest
import torch
import transformers
from safetensors.numpy import load_file

import locos

from support import commands, tiny_trials
from support.commands import (
    ablation,
    detection,
    lines,
    manifest,
    on_rows,
    refused,
    results,
    succeeds,
    table,
    write_lines,
)
from support.tiny import tiny_model, tiny_tokenizer
from support.tiny_trials import assert_close


def saved(model, folder):
    model.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


def test_when_no_trial_passes_there_are_samples_and_advice_but_no_scores(tiny_folder, tmp_path):
    run = tmp_path / "run"
    result = commands.locos("detect", tiny_folder, "-o", run, "--trials", 3)
    assert (result.status, result.stdout) == (1, "")
    assert "0 of 3 passed" in result.stderr
    assert "--forced" in result.stderr
    trials = lines(run / "trials.jsonl")
    assert [trial["passed"] for trial in trials] == [False] * 3
    assert all(f"expected {t['answer']!r}, got" in result.stderr and t["reason"] for t in trials)
    assert not (run / "scores").exists()
    assert "no scores" in refused(*ablation(run))


def test_a_ranking_says_how_far_its_trials_support_it(tiny_folder, tiny_original, tmp_path):
    few = succeeds(*detection(tiny_folder, tmp_path / "run", "--trials", 5))
    assert "Too few trials to support a ranking: 5 counted" in few.stdout
    assert re.search(r"split halves share \d+% of the top 3", few.stdout)
    assert "Too few" not in str(manifest(tiny_original)["detection"]["warnings"])
    for row in table(tiny_original / "scores" / "locos.csv"):
        assert float(row["ci_low"]) < float(row["score"]) < float(row["ci_high"])


def test_the_same_command_in_a_new_process_gives_the_same_bytes(
    tiny_folder, tiny_original, tmp_path
):
    args = map(str, detection(tiny_folder, tmp_path / "run"))
    variables = os.environ | {"PYTHONHASHSEED": "random"}
    subprocess.run([sys.executable, "-m", "locos", *args], check=True, env=variables)
    assert results(tmp_path / "run") == results(tiny_original)


def test_a_run_records_what_its_ranking_depends_on(tmp_path, monkeypatch):
    commit, cached = "1" * 40, tmp_path / "models--some--model"
    (cached / "refs").mkdir(parents=True)
    (cached / "refs" / "main").write_text(commit)
    saved(tiny_model(), cached / "snapshots" / commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    succeeds(*detection("some/model", tmp_path / "run", "--seed", 5, "--trials", 1))
    stored = manifest(tmp_path / "run")
    assert (stored["format_version"], stored["seed"], stored["settings"]["trials"]) == (2, 5, 1)
    assert (stored["model"]["name"], stored["model"]["revision"]) == ("some/model", commit)
    for digest in (stored["model"]["template_hash"], stored["data_hash"]):
        assert re.fullmatch("[0-9a-f]{16,}", digest)
    libraries = {module.__name__: module.__version__ for module in (locos, torch, transformers)}
    assert libraries.items() <= stored["versions"].items()


def test_the_stored_prompts_and_spans_are_those_that_were_scored(
    tiny_folder, tiny_original, tmp_path
):
    trials, tokenizer = lines(tiny_original / "trials.jsonl"), tiny_tokenizer()
    again = [{name: trials[0][name] for name in ("prompt", "answer", "evidence")}]
    scores = tiny_trials.expected(tiny_model(), tokenizer, again, exact=False)
    stored = load_file(tiny_original / "scores" / "locos.safetensors")["scores"]
    assert_close({"locos": stored[0]}, scores)
    succeeds(*detection(tiny_folder, tmp_path / "run", "--seed", 1))
    others = lines(tmp_path / "run" / "trials.jsonl")
    assert not {trial["prompt"] for trial in trials} & {trial["prompt"] for trial in others}


def test_when_trials_pass_but_no_detector_counts_one_the_user_is_told(tiny_folder, tmp_path):
    # The needle is most of the prompt, so no head can attend to it at twice the chance level.
    row = {"prompt": "Omar came home. So", "answer": "Omar", "evidence": "Omar came home."}
    probes = write_lines(tmp_path / "probes.jsonl", [row])
    result = commands.locos(
        *on_rows(tiny_folder, tmp_path / "run", probes, "--detectors", "contrastive")
    )
    assert result.status == 1
    assert "No trial counted for contrastive" in result.stderr


def test_a_kind_of_question_that_the_user_names_chooses_no_path(tiny_folder, tmp_path):
    questions = {
        key: f"Who knows {{1}}{at}?" for at, key in enumerate(["1", "../../beside", "locos.csv"])
    }
    entry = {"id": "1", "needle": "{CHAR} lives by {1}.", "questions": questions}
    entry |= {"character_set": ["Maya"], "tests": {"T": {"input_args": ["a mill"]}}}
    (tmp_path / "own.json").write_text(
        json.dumps([entry | {"task_template": "{haystack} {question}"}])
    )
    run, probes = tmp_path / "run", f"nolima:hard={tmp_path / 'own.json'}"
    succeeds(*detection(tiny_folder, run, "--probes", probes, "--holdout", 0, "--trials", 3))
    assert {file.name for file in tmp_path.iterdir()} == {"own.json", "run"}
    scores = locos.load_scores(run)
    assert (scores.trials, [each.trials for each in scores.by_kind.values()]) == (3, [1, 1])


@pytest.mark.parametrize(
    ("code", "message"), [(errno.ENOLCK, "gives no locks"), (errno.ENOSYS, "delete")]
)
def test_a_file_system_without_locks_is_explained(code, message, tiny_run, monkeypatch):
    def flock(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr("fcntl.flock", flock)
    # As a killed job leaves it.
    (tiny_run / ".lock").write_text("1\nanother-machine\n")
    assert message in refused(*ablation(tiny_run))
