"""A run that a release stored opens in every later one. The stored runs are never edited."""

import json
import shutil
from pathlib import Path

import pytest

import locos
from locos._files import read_csv
from locos._model.loading import Source, describe
from locos._run.folder import Run
from locos._run.records import FORMAT_VERSION
from locos._run.sources import stored_source

from support.commands import computed, manifest, refused, results, succeeds, table

STORED = Path(__file__).parent
INPUTS = STORED / "format-1" / "inputs"
# How each run was made, beside these options.
DETECTION = "--forced", "--detectors", "locos,wu,dla", "--max-new-tokens", 3, "--device", "cpu"
ABLATION = "--heads", "locos,random", "--draws", 1, "--device", "cpu"
MADE_WITH = {
    "file": ["chat", "--probes", INPUTS / "probes.jsonl", "--trials", 3],
    "needles": [
        *("chat", "--probes", f"nolima={INPUTS / 'needles.json'}"),
        *("--trials", 3, "--lengths", 120, "--depths", 2),
    ],
    "filler": [
        *("chat", "--filler", INPUTS / "filler.txt"),
        *("--trials", 4, "--lengths", 300, "--kinds", "what"),
    ],
    "no-template": ["base", "--probes", INPUTS / "probes.jsonl", "--trials", 3],
}
RUNS = sorted(f"{run.parent.parent.name}/{run.parent.name}" for run in STORED.glob("*/*/run.json"))


def copied(name, tmp_path):
    return shutil.copytree(STORED / name, tmp_path / "run")


def resume(run, name):
    model, *options = MADE_WITH[name.partition("/")[2]]
    return succeeds("detect", INPUTS / model, "-o", run, *options, *DETECTION)


def test_every_format_has_a_stored_run():
    assert {name.partition("/")[0] for name in RUNS} == {
        f"format-{version}" for version in range(1, FORMAT_VERSION + 1)
    }


@pytest.mark.parametrize("name", RUNS)
def test_every_part_is_read_and_exported(name, tmp_path):
    stored = copied(name, tmp_path)
    before = results(stored)
    (found,) = succeeds("report", stored, "--json", "-o", tmp_path / "page.html").json()["runs"]
    run, rows = Run.open(stored), read_csv(stored / "scores/locos.csv")
    assert locos.load_scores(stored).values.tolist() == [float(row["score"]) for row in rows]
    assert len(found["ablation"]) == len(read_csv(stored / "ablation.csv")) > 0
    assert len(run.compression()) == before.get("compression.csv", b"\n").count(b"\n") - 1
    assert locos.load_scores(stored).by_trial.shape == (len(run.trials()), len(rows))
    assert len(run.ablated_heads()) == 2
    assert len(run.ablation_outputs()) == before["ablation_outputs.jsonl"].count(b"\n")
    succeeds("export", stored, "--format", "qrhead", "--k", 3, "-o", tmp_path / "heads.yaml")
    assert locos.load_heads(tmp_path / "heads.yaml") == locos.load_scores(stored).top(3)
    assert results(stored) == before


@pytest.mark.parametrize("name", [n for n in RUNS if n.endswith(("file", "needles", "filler"))])
def test_it_resumes_without_computing_and_takes_a_new_k(name, tmp_path):
    run = copied(name, tmp_path)
    scores, rows = table(run / "scores/locos.csv"), table(run / "ablation.csv")
    assert computed(resume(run, name), "Detecting") == 0
    resumed = table(run / "scores/locos.csv")
    assert [row["score"] for row in resumed] == [row["score"] for row in scores]
    added = succeeds("ablate", run, *ABLATION, "--k", 3)
    # Two sets of heads on the run's two trials, with its stored means.
    assert computed(added, "Calibrating") == 0 < computed(added, "Ablating") <= 2 * 2
    assert "tokenised" not in added.stderr
    assert "measured again" not in added.stderr

    def values(rows):
        return {tuple(r.values())[:5]: pytest.approx(float(r["value"])) for r in rows}

    now = values(table(run / "ablation.csv"))
    assert all(float(row["value"]) == now[tuple(row.values())[:5]] for row in rows)
    assert ("probes", "locos", "3", "query-mean", "accuracy") in now
    assert manifest(run)["format_version"] == FORMAT_VERSION


def test_a_run_that_only_compressed_opens_resumes_and_exports(tmp_path):
    run = copied("format-2/without-detection/compressed", tmp_path)
    (found,) = succeeds("report", run, "--json", "-o", tmp_path / "page.html").json()["runs"]
    stored, study = [float(r["kl"]) for r in table(run / "divergence.csv")], found["compression"]
    assert [row["kl"] for row in study["divergence"]] == stored
    assert len(study["rows"]) == len(table(run / "compression.csv")) > 0
    options = "--length", 450, "--trials", 2, "--calibration-trials", 2, "--long-reply", 2
    options += "--sink", 4, "--recent", 8
    again = succeeds("compress", run, "--model", INPUTS / "chat", *options, "--budgets", 0.5)
    assert computed(again, "Calibrating") == computed(again, "Compressing") == 0
    assert [row.kl for row in Run.open(run).divergence()] == pytest.approx(stored)
    exported = succeeds(
        "export", run, "--format", "kvpress", "--k", 2, "-o", tmp_path / "p", "--json"
    )
    assert exported.json()["selected"] == study["rankings"][study["default_ranking"]][:2]


def test_where_tokens_were_corrected_old_and_new_are_not_mixed_in_silence(tmp_path):
    name = "format-1/no-template"
    run = copied(name, tmp_path)
    old = (run / "ablation.csv").read_bytes()
    added = succeeds("ablate", run, *ABLATION, "--k", 3, "--model", INPUTS / "base")
    assert "scores are from format 1, which tokenised" in added.stderr
    assert "all measured again" in added.stderr
    # The intact model, k = 2 and k = 3: the random heads happen to be the top ones.
    assert computed(added, "Ablating") == 3 * 2
    assert (run / "superseded/format-1/ablation.csv").read_bytes() == old
    assert "The scores differ from the stored ones" in resume(run, name).stderr
    assert (run / "superseded/3-trials/ablation.csv").exists()
    assert "tokenised" not in succeeds("ablate", run, *ABLATION, "--k", 3).stderr


def test_a_setting_that_format_1_did_not_hash_is_noticed_by_its_effect(tmp_path):
    run, model = copied("format-1/file", tmp_path), tmp_path / "model"
    shutil.copytree(INPUTS / "chat", model)
    config = json.loads((model / "config.json").read_text()) | {"rms_norm_eps": 0.1}
    (model / "config.json").write_text(json.dumps(config))
    assert "no longer gives the stored scores" in refused(
        "ablate", run, *ABLATION, "--k", 3, "--model", model
    )


@pytest.mark.parametrize("lost", ["ablation_outputs.jsonl", "the last rows"])
def test_damaged_tables_of_format_1_are_rebuilt_from_its_replies(lost, tmp_path):
    run = copied("format-1/file", tmp_path)
    rows, text = table(run / "ablation.csv"), (run / "ablation.csv").read_text()
    if lost == "the last rows":
        (run / "ablation.csv").write_text("".join(text.splitlines(keepends=True)[:2]))
    else:
        (run / lost).unlink()
        assert f"{lost} is missing" in refused("report", run)
    again = succeeds("ablate", run, *ABLATION, "--k", 2, "--trials", 2, "--model", INPUTS / "chat")
    assert computed(again, "Ablating") == 0
    assert "results of ablate are damaged" in again.stderr

    def comparable(found):
        # That release gave a ROUGE-L of 0 an interval with no width.
        return sorted(str(r | {"ci_high": ""} if r["metric"] == "rouge_l" else r) for r in found)

    assert comparable(table(run / "ablation.csv")) == comparable(rows)


def test_the_built_in_probes_and_the_config_are_still_recognised(tiny_folder):
    """Editing the facts, the filler or what is hashed would lock every stored run."""
    stored = STORED / "format-1" / "builtin"
    assert stored_source(Run.open(stored)).hash == manifest(stored)["data_hash"]
    source = Source(str(tiny_folder), device="cpu")
    found = describe(source.model(), source)
    assert found["config_hash"] == manifest(stored)["model"]["config_hash"]
