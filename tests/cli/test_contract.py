"""What every command promises: its files, its streams and its exit status."""

import json
import shutil

import pytest
from safetensors.numpy import load_file

from support.commands import (
    ablation,
    detection,
    lines,
    locos,
    manifest,
    refused,
    succeeds,
    table,
)

HEADS = [(layer, head) for layer in range(3) for head in range(4)]


@pytest.fixture(scope="module")
def study(tiny_folder, tmp_path_factory):
    run = tmp_path_factory.mktemp("study") / "run"
    options = "--detectors", "all", "--ablation-trials", 4, "--k", "1,3", "--seed", 7
    return run, succeeds("study", *detection(tiny_folder, run, *options)[1:])


def test_a_study_prints_results_on_stdout_and_progress_on_stderr(study):
    run, result = study
    assert "Top heads by locos" in result.stdout
    assert "Ablation on" in result.stdout
    assert "Detecting: 12/12" in result.stderr
    assert "Detecting" not in result.stdout
    assert "Top heads" not in result.stderr
    assert not {"\x1b", "\r"} & set(result.stdout + result.stderr)
    assert "<svg" in (run / "report.html").read_text(encoding="utf-8")


def test_the_trials_are_a_line_each(study):
    trials = lines(study[0] / "trials.jsonl")
    assert len({trial["id"] for trial in trials}) == len(trials) == 12
    for trial in trials:
        assert (trial["passed"], trial["reason"], trial["output"]) == (True, None, trial["answer"])
        assert trial["prompt"].startswith("<|im_start|>")


def test_scores_are_a_row_a_head_at_full_precision(study):
    run = study[0]
    detectors = manifest(run)["detection"]["detectors"]
    assert {"locos", "attention", "dla", "wu", "wu-strict", "locos-exact"} <= set(detectors)
    for detector in detectors:
        rows = table(run / "scores" / f"{detector}.csv")
        assert list(rows[0]) == ["layer", "head", "score", "ci_low", "ci_high"]
        assert [(int(row["layer"]), int(row["head"])) for row in rows] == HEADS
    by_trial = load_file(run / "scores" / "locos.safetensors")["scores"]
    scores = [float(row["score"]) for row in table(run / "scores" / "locos.csv")]
    assert by_trial.shape == (12, len(HEADS))
    assert scores == pytest.approx(by_trial.mean(0, dtype=float), rel=1e-12)


def test_the_ablation_table_follows_from_the_outputs_beside_it(study):
    rows, outputs = table(study[0] / "ablation.csv"), lines(study[0] / "ablation_outputs.jsonl")
    assert ",".join(rows[0]) == "task,heads,k,mode,metric,value,ci_low,ci_high,n"
    found = {(r["heads"], int(r["k"]), r["metric"]): r for r in rows if r["task"] == "probes"}
    names = ("locos", "wu", "bottom", "random", "layer-random")
    fields = {"accuracy": "correct", "rouge_l": "rouge_l", "gold_logprob": "gold_logprob"}
    for heads, k in [("none", 0), *((name, k) for name in names for k in (1, 3))]:
        own = [o for o in outputs if (o["task"], o["heads"], o["k"]) == ("probes", heads, k)]
        for metric, field in fields.items():
            row = found[heads, k, metric]
            assert float(row["value"]) == pytest.approx(sum(o[field] for o in own) / len(own))
            assert row["n"] == "4"


def test_ablation_uses_no_fact_that_detection_did(study):
    found_on = {trial["group"] for trial in lines(study[0] / "trials.jsonl")}
    outputs = lines(study[0] / "ablation_outputs.jsonl")
    tested_on = {output["group"] for output in outputs if output["task"] == "probes"}
    assert tested_on
    assert not tested_on & found_on


def test_every_file_is_in_an_open_format(study):
    suffixes = {file.suffix for file in study[0].rglob("*") if file.is_file()}
    assert suffixes - {""} == {".json", ".jsonl", ".csv", ".safetensors", ".html"}


@pytest.mark.parametrize("as_json", [False, True], ids=["text", "json"])
@pytest.mark.parametrize("name", ["detect", "ablate", "explain", "export", "compress", "check"])
def test_each_command_ends_well_and_prints_its_result(
    name, as_json, tiny_folder, tiny_run, tmp_path
):
    text, out = tmp_path / "text.txt", tmp_path / "out.html"
    text.write_text("It rained all day. Yuki keeps the key.")
    question = "--context", text, "--question", "Who?", "--max-new-tokens", 2
    budget = "--heads", "locos", "--budgets", 0.5, "--length", 500, "--trials", 2
    budget += "--long-reply", 2
    args, words, key = {
        "detect": (detection(tiny_folder, tiny_run), "Top heads by locos", "top_heads"),
        "ablate": (ablation(tiny_run), "Ablation on", "ablation"),
        "explain": (["explain", tiny_run, *question, "-o", out], "Answer:", "heads"),
        "export": (["export", tiny_run, "--format", "csv", "-o", out], "Wrote", "selected"),
        "compress": (["compress", tiny_run, *budget], "KV cache at", "compression"),
        "check": (["check", tiny_folder], "LlamaForCausalLM", "passed"),
    }[name]
    if as_json:
        assert succeeds(*args, "--json").json()[key]
    else:
        assert words in succeeds(*args).stdout
    assert out.exists() == (name in ("explain", "export"))


def test_a_report_is_rebuilt_from_the_folder_and_its_json_equals_the_files(study, tmp_path):
    run = shutil.copytree(study[0], tmp_path / "run")
    (run / "report.html").unlink()
    (summary,) = succeeds("report", run, "--json").json()["runs"]
    assert (run / "report.html").read_bytes() == (study[0] / "report.html").read_bytes()
    best = max(table(run / "scores" / "locos.csv"), key=lambda row: float(row["score"]))
    assert summary["top_heads"]["locos"][0] == {name: json.loads(v) for name, v in best.items()}
    assert len(summary["ablation"]) == len(table(run / "ablation.csv"))


@pytest.mark.parametrize(
    ("args", "named"),
    [
        (["detect"], "MODEL"),
        (["detect", "model"], "--output"),
        (["detects"], "detects"),
        (["report", "run", "--colour"], "--colour"),
        (["ablate", "run", "--trials", "many"], "--trials"),
        (["ablate", "run", "--trials", 4, "--mode", "mask"], "query-mean"),
        (["ablate", "run", "--trials", 4, "--k", "1,x"], "--k"),
        (["ablate", "run", "--trials", 4], "locos detect"),
        (["detect", "model", "-o", "run", "--trials", 0], "--trials"),
        (["detect", "model", "-o", "run", "--trials", 4, "--holdout", 1], "--holdout"),
        (["detect", "model", "-o", "run", "--trials", 4, "--detectors", "magic"], "magic"),
        (["detect", "model", "-o", "run", "--trials", 4, "--probes", "absent.csv"], "absent.csv"),
        (["study", "model", "-o", "run", "--trials", 4, "--preset", "huge"], "quick"),
    ],
)
def test_wrong_input_gives_status_2_and_a_few_plain_lines(args, named, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    message = refused(*args)
    assert named in message
    assert len(message.splitlines()) <= 5
    assert not {"│", "\x1b"} & set(message)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("error", "words"),
    [(RuntimeError("a fault\nin detail"), "--debug"), (MemoryError(), "Out of memory")],
)
def test_any_other_failure_gives_status_1_and_a_traceback_only_on_request(
    error, words, tiny_folder, monkeypatch
):
    def fail(*_, **__):
        raise error

    monkeypatch.setattr("transformers.AutoModelForCausalLM.from_pretrained", fail)
    plain = locos("check", tiny_folder)
    assert (plain.status, plain.stdout) == (1, "")
    assert words in plain.stderr
    assert len(plain.stderr.splitlines()) <= 2
    for args in (["--debug", "check", tiny_folder], ["check", tiny_folder, "--debug"]):
        debugged = locos(*args)
        assert debugged.status == 1
        assert "Traceback" in debugged.stderr
