"""What a command says of its work: beforehand with --dry-run, and while it runs."""

import re

from transformers import PreTrainedModel

from locos._model import cost

from support import commands
from support.commands import (
    ablation,
    detection,
    lines,
    refused,
    results,
    succeeds,
)
from support.tiny import tiny_model


def test_a_dry_run_foretells_the_job_and_writes_nothing(tiny_folder, tiny_original, tmp_path):
    args = detection(tiny_folder, tmp_path / "run", "--dry-run")
    text, plan = succeeds(*args).stdout, succeeds(*args, "--json").json()
    assert all(word in text for word in ("trials", "tokens", "Memory", "Estimated time"))
    tokens = sum(trial["prompt_tokens"] for trial in lines(tiny_original / "trials.jsonl"))
    (stage,) = plan["stages"]
    assert (stage["trials"], stage["prompt_tokens"]) == (12, tokens)
    assert stage["seconds"] > 0
    assert plan["weight_bytes"] == sum(weight.nbytes for weight in tiny_model().parameters())
    assert not (tmp_path / "run").exists()


def test_a_terminal_gets_a_live_bar(tiny_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(commands.Stream, "isatty", lambda _: True)
    monkeypatch.setenv("TERM", "xterm")
    drawn = succeeds(*detection(tiny_folder, tmp_path / "run")).stderr
    assert re.search(r"Detecting.* 0/12.*\r.*12/12", drawn, re.DOTALL)


def test_a_dry_run_of_ablate_counts_only_what_the_run_lacks(tiny_run):
    succeeds(*ablation(tiny_run))
    before, more = results(tiny_run), ablation(tiny_run, "--k", "2,3", "--mode", "output-zero")
    assert "Nothing is left" in succeeds(*ablation(tiny_run, "--dry-run")).stdout
    (stage,) = succeeds(*more, "--dry-run", "--json").json()["stages"]
    assert results(tiny_run) == before
    assert stage["trials"] * stage["runs"] == commands.computed(succeeds(*more), "Ablating") == 8


def test_a_dry_run_with_more_trials_counts_only_the_new_ones(tiny_run):
    succeeds(*ablation(tiny_run))
    more = ablation(tiny_run, "--trials", 7)
    stage, *_ = succeeds(*more, "--dry-run", "--json").json()["stages"]
    assert (stage["trials"], stage["runs"]) == (3, 3)
    assert commands.computed(succeeds(*more), "Ablating") == 3 * 3


def test_a_dry_run_expects_replies_as_long_as_the_runs_own(tiny_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(cost, "_speeds", lambda *_: (1e9, 1e9))
    run, limit = tmp_path / "run", ("--max-new-tokens", 40)
    succeeds(*detection(tiny_folder, run))
    more = ablation(run, "--k", 3, *limit, "--dry-run", "--json")

    def seconds():
        (stage,) = (s for s in succeeds(*more).json()["stages"] if s["name"] == "ablation")
        return stage["seconds"] / stage["runs"]

    guessed = seconds()
    # A random model never stops before the limit.
    succeeds(*ablation(run, *limit))
    assert seconds() > 1.5 * guessed


def test_compress_plans_and_refuses_without_the_weights(tiny_run, monkeypatch):
    command = "compress", tiny_run, "--trials", 2, "--budgets", 0.5, "--heads", "locos"
    command += "--long-reply", 3, "--bits", 16
    with monkeypatch.context() as patch:
        patch.delattr(PreTrainedModel, "from_pretrained")
        assert "Nothing would be saved" in refused(*command, "--length", 300)
        assert "longer than the model's context" in refused(*command, "--length", 5000)
        assert "neither a file" in refused(*command, "--heads", "absent")
        stages = succeeds(*command, "--length", 450, "--dry-run", "--json").json()["stages"]
    done = commands.computed(succeeds(*command, "--length", 450), "Compressing")
    assert sum(stage["trials"] * stage["runs"] for stage in stages) == done == (2 + 2 + 1) * 3
