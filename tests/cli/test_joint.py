"""A joint ranking through the commands, with its parametric accuracy and its test of attention."""

import shutil

import numpy as np
import pytest
import torch

import locos

from support import by_hand, commands, oracle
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
from support.tiny import tiny_model, tiny_tokenizer
from support.tiny_trials import encode, question_start

JOINT = "locos-joint-output-zero"
DETECTORS = "--detectors", f"locos,{JOINT}", "--trials", 8
HEADS = "--heads", f"locos,{JOINT}"


@pytest.fixture(scope="module")
def studied(tiny_folder, tmp_path_factory):
    run = tmp_path_factory.mktemp("joint") / "run"
    assert computed(succeeds(*detection(tiny_folder, run, *DETECTORS)), "Choosing head 1") == 8
    succeeds(
        *ablation(run, "--tasks", "cities,arithmetic", "--heads", "locos", "--max-new-tokens", 1)
    )
    return run, succeeds(*ablation(run, *HEADS))


def test_its_parametric_accuracy_is_measured_unasked(studied):
    run, result = studied
    rows = [row for row in table(run / "ablation.csv") if row["task"] == "parametric"]
    assert [row["k"] for row in rows if (row["heads"], row["metric"]) == (JOINT, "accuracy")] == [
        "2"
    ]
    assert "parametric" in result.stdout


def heads_of(names):
    return [locos.Head(*map(int, name.split("-"))) for name in names]


@pytest.mark.parametrize("scope", ["all", "question"])
def test_the_attention_of_the_locos_heads_equals_the_plain_one(tiny_folder, tmp_path, scope):
    names = "Maya", "Omar", "Yuki", "Noor", "Lena", "Ivan", "Liam", "Sara"
    rows = [
        {"id": name, "context": f"Rain fell {n} times. {name} came. The road was cold."}
        | {"question": "Who came?", "answer": name, "evidence": f"{name} came."}
        for n, name in enumerate(names)
    ]
    run, model = tmp_path / "run", tiny_model()
    probes = "--probes", write_lines(tmp_path / "rows.jsonl", rows), "--forced"
    succeeds("detect", tiny_folder, "-o", run, *probes, "--detectors", f"locos,{JOINT}")
    succeeds(*ablation(run, *HEADS, "--max-new-tokens", 1, "--scope", scope))
    tested = {line["id"] for line in lines(run / "ablation_outputs.jsonl")}
    trials = encode(tiny_tokenizer(), [row for row in rows if row["id"] in tested])
    relay = manifest(run)["relay"]
    watched = heads_of(relay["watched"])

    def plain(heads):
        found = []
        for trial in trials:
            first = question_start(trial) if scope == "question" else 0
            with (
                by_hand.ablated(model, "llama", heads, "output-zero", first=first),
                torch.no_grad(),
            ):
                seen = [*oracle.attend(model, [*trial.tokens, *trial.gold[:-1]])[1].values()]
            rows = [seen[h.layer][1][0, h.head, -len(trial.gold) :] for h in watched]
            found.append(torch.stack(rows)[..., list(trial.needle)].sum(-1).mean())
        return np.mean(found)

    sets = lines(run / "ablation_heads.jsonl")
    top = heads_of(next(each["ablated"] for each in sets if each["heads"] == JOINT))
    assert not {*top} & {*watched}
    intact, ablated, matched, difference = (
        relay[name]["value"] for name in ("intact", "ablated", "matched", "difference")
    )
    assert intact == pytest.approx(plain([]), rel=1e-3)
    assert ablated == pytest.approx(plain(top), rel=1e-3)
    assert difference == pytest.approx(ablated - matched)


def test_the_report_has_the_test_and_new_scores_retract_it(studied, tiny_folder, tmp_path):
    run = shutil.copytree(studied[0], tmp_path / "run")
    succeeds("report", run)
    assert f"Do the {JOINT} heads lead the locos heads" in (run / "report.html").read_text("utf-8")
    succeeds(*detection(tiny_folder, run, *DETECTORS, "--trials", 9))
    assert manifest(run)["relay"] is None


def test_lost_scores_come_back_from_the_journal(studied, tmp_path):
    run = shutil.copytree(studied[0], tmp_path / "run")
    shutil.rmtree(run / "scores")
    again = succeeds(*ablation(run, *HEADS))
    assert not computed(again, "Choosing") + computed(again, "Paths")
    assert (
        commands.results(run)[f"scores/{JOINT}.csv"]
        == (studied[0] / f"scores/{JOINT}.csv").read_bytes()
    )


def test_a_study_plans_its_rounds_and_its_parametric_tasks(tiny_folder, tmp_path):
    words = "study", tiny_folder, "-o", tmp_path / "run", "--preset", "quick", "--dry-run", "--json"
    stages = succeeds(*words, "--detectors", "locos,locos-joint").json()["stages"]
    runs = {stage["name"]: stage["runs"] for stage in stages}
    assert runs["locos-joint"] == 5
    assert runs["ablation, cities"] == runs["ablation, arithmetic"] == 3


def test_thinking_is_refused(tiny_folder, tmp_path):
    words = "detect", tiny_folder, "-o", tmp_path / "run", "--detectors", "locos-joint"
    assert "rules out --thinking" in refused(*words, "--thinking")
