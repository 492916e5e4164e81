"""Runs of the planted model, stored by 0.1.0, still report, export, resume and grow."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

import locos

from support.commands import computed, lines, manifest, results, succeeds, table

STORED = Path(__file__).parent / "format-2" / "planted"
INPUTS = STORED / "inputs"
MODEL = INPUTS / "model"
# What each run was detected with.
DETECTION = {
    "gated": ["--probes", INPUTS / "probes.jsonl", "--trials", 8],
    "joint": ["--probes", INPUTS / "probes.jsonl", "--trials", 8, "--detectors=locos,locos-joint"],
    "compressed": ["--probes", INPUTS / "long.jsonl", "--trials", 4, "--detectors", "locos"],
}


@pytest.fixture
def run(name, tmp_path):
    return shutil.copytree(STORED / name, tmp_path / "run")


def detect(run, name, *more):
    return succeeds("detect", MODEL, "-o", run, "--device", "cpu", *DETECTION[name], *more)


def again(command, run, *options):
    return succeeds(command, run, "--model", MODEL, "--device", "cpu", *options)


def values(file):
    return {tuple(row.values())[:5]: float(row["value"]) for row in table(file)}


def keeps_its_rows(run, name):
    stored, now = values(STORED / name / "ablation.csv"), values(run / "ablation.csv")
    return {key: now.get(key) for key in stored} == pytest.approx(stored, abs=1e-5)


@pytest.mark.parametrize("name", DETECTION)
def test_it_is_reported_and_exported_unchanged(name, run, tmp_path):
    before = results(run)
    (found,) = succeeds("report", run, "--json", "-o", tmp_path / "page.html").json()["runs"]
    if name == "compressed":
        assert len(found["compression"]["rows"]) == len(table(run / "compression.csv")) > 0
    else:
        assert len(found["ablation"]) == len(table(run / "ablation.csv")) > 0
    succeeds("export", run, "--format", "qrhead", "--k", 2, "-o", tmp_path / "heads.yaml")
    assert [*map(str, locos.load_heads(tmp_path / "heads.yaml"))] == ["0-2", "0-0"]
    assert results(run) == before


@pytest.mark.parametrize("name", DETECTION)
def test_its_detection_resumes_without_computing(name, run):
    resumed = detect(run, name)
    assert sum(computed(resumed, stage) for stage in ("Detecting", "Choosing", "No needle")) == 0
    assert not (run / "superseded").exists()
    for new, old in zip(
        *(lines(each / "trials.jsonl") for each in (run, STORED / name)), strict=True
    ):
        assert new.pop("generated_tokens") > 0
        assert new == old
    for file in (STORED / name).glob("scores/*.csv"):
        assert table(run / "scores" / file.name) == table(file)


@pytest.mark.parametrize("name", ["gated"])
def test_a_gated_detection_grows_by_a_detector_and_by_trials(name, run):
    assert [trial["passed"] for trial in lines(run / "trials.jsonl")].count(False) == 2
    assert computed(detect(run, name, "--detectors", "srh"), "Detecting") == 6
    assert keeps_its_rows(run, name)
    assert computed(detect(run, name, "--trials", 10), "Detecting") == 2
    assert manifest(run)["detection"]["trials"] == 10


@pytest.mark.parametrize("name", ["gated"])
def test_an_ablation_resumes_and_takes_a_new_k(name, run):
    options = "--heads", "locos,bottom,random,layer-random", "--draws", 2
    assert computed(again("ablate", run, *options, "--k", 1), "Ablating") == 0
    added = again("ablate", run, *options, "--k", 2)
    assert computed(added, "Calibrating") == 0 < computed(added, "Ablating")
    assert keeps_its_rows(run, name)
    assert ("probes", "layer-random", "2", "query-mean", "accuracy") in values(run / "ablation.csv")


@pytest.mark.parametrize("name", ["gated"])
def test_the_rows_of_a_grader_of_ones_own_take_a_new_k(name, run, monkeypatch):
    monkeypatch.chdir(INPUTS)
    monkeypatch.setattr("sys.dont_write_bytecode", True)
    added = again("ablate", run, "--heads", "locos", "--k", "1,2", "--grade", "grading:grade")
    assert computed(added, "Ablating") == 4
    assert keeps_its_rows(run, name)
    assert ("probes+grade", "locos", "2", "query-mean", "accuracy") in values(run / "ablation.csv")


@pytest.mark.parametrize("name", ["joint"])
def test_joint_heads_resume_and_take_a_new_k(name, run):
    options = "--heads", "locos,locos-joint", "--tasks", "probes,arithmetic"
    resumed = again("ablate", run, *options, "--k", 2)
    assert computed(resumed, "Ablating") == 0
    assert computed(again("ablate", run, *options, "--k", 3), "Ablating") > 0
    assert keeps_its_rows(run, name)
    assert values(run / "ablation.csv")["probes", "locos-joint", "3", "query-mean", "accuracy"] == 0


@pytest.mark.parametrize("name", ["compressed"])
def test_a_compression_is_applied_resumes_and_takes_a_new_budget(name, run, tmp_path):
    study, stored = manifest(run)["compression"], table(run / "divergence.csv")
    exported = succeeds("export", run, "--format", "duoattention", "-o", tmp_path / "p", "--json")
    recommended = study["rankings"][study["best_heads"]][: study["best_full_kv_heads"]]
    assert exported.json()["selected"] == recommended != []
    with locos.compressed(model := AutoModelForCausalLM.from_pretrained(MODEL), run):
        assert model.generate(torch.ones(1, 20).long(), max_new_tokens=1).shape == (1, 21)
    with pytest.raises(locos.InputError, match="other weights"), torch.no_grad():
        model.model.layers[0].self_attn.q_proj.weight.mul_(2)
        locos.compressed(model, run).__enter__()
    # The other options are the run's own.
    resumed = again("compress", run, "--prompts", INPUTS / "prompts.jsonl")
    assert computed(resumed, "Calibrating") == computed(resumed, "Compressing") == 0
    stored = [row | {"bits": "16"} for row in stored]
    assert table(run / "divergence.csv") == stored
    grown = again("compress", run, "--budgets", "0.25,0.5", "--bits", "4,16")
    assert computed(grown, "Calibrating") == 0 < computed(grown, "Compressing")
    assert all(row in table(run / "divergence.csv") for row in stored)


@pytest.mark.parametrize("name", ["gated"])
def test_a_stored_token_is_never_shown_and_goes_with_the_next_command(name, run):
    stored = manifest(run)
    stored["commands"][1] += ["--serve", "env HF_TOKEN=hf_made_up vllm serve {model} --port {port}"]
    (run / "run.json").write_text(json.dumps(stored))
    assert "hf_made_up" not in succeeds("report", run, "--json").stdout
    assert "--serve SERVER" in (run / "report.html").read_text()
    again("ablate", run, "--heads", "locos", "--k", 1)
    assert not any(b"hf_made_up" in content for content in results(run).values())
