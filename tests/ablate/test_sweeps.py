"""What a sweep compares: which rows, which heads and controls, and what a run keeps of each."""

import csv
import os
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import locos

from support.commands import (
    ablation,
    detection,
    lines,
    manifest,
    refused,
    results,
    succeeds,
    table,
    write_lines,
)
from support.exported_runs import GROUPED, run_with_scores
from support.planted import planted_model, planted_rows, planted_tokenizer
from support.tiny import tiny_model, tiny_tokenizer

STORED = Path(__file__).parents[1] / "run"
PLANTED = STORED / "format-2/planted"
QUICK = "--k", 1, "--draws", 1, "--mode", "output-zero", "--max-new-tokens", 1, "--device", "cpu"


def days(first, last):
    return [
        {
            "context": f"{day} days went by. Noor keeps the key.",
            "question": "Who keeps it?",
            "answer": "Noor",
            "evidence": "Noor keeps the key.",
        }
        for day in range(first, last)
    ]


def detect(model, run, probes, *more):
    options = "--forced", "--detectors", "locos", "--max-new-tokens", 1, "--device", "cpu"
    return succeeds("detect", model, "-o", run, "--probes", probes, *options, *more)


def sizes(run):
    rows = (r for r in table(run / "ablation.csv") if r["metric"] == "accuracy")
    return {Path(row["task"]).name: int(row["n"]) for row in rows}


def head_sets(run):
    sets = lines(run / "ablation_heads.jsonl")
    return {(each["heads"], each["k"], each["draw"]): each["ablated"] for each in sets}


def layers(heads):
    return Counter(int(head.partition("-")[0]) for head in heads)


def set_scores(run, detector, values):
    cells = [f"{i // 4},{i % 4},{value},{value},{value}" for i, value in enumerate(values)]
    text = "\n".join(["layer,head,score,ci_low,ci_high", *cells, ""])
    (run / f"scores/{detector}.csv").write_text(text)


@pytest.fixture
def released(tmp_path):
    return shutil.copytree(PLANTED / "gated", tmp_path / "run")


def again(run, *options):
    return succeeds("ablate", run, "--model", PLANTED / "inputs/model", "--device", "cpu", *options)


def test_rows_that_chose_the_heads_are_left_out_under_any_id_and_format(tiny_folder, tmp_path):
    run, probes = tmp_path / "run", write_lines(tmp_path / "p.jsonl", days(0, 20))
    detect(tiny_folder, run, probes)
    with (copy := tmp_path / "copy.csv").open("w", newline="") as file:
        rows = [
            [f"q{i}", r["context"].replace(". ", ".\n"), *[*r.values()][1:3]]
            for i, r in enumerate(days(0, 20))
        ]
        csv.writer(file).writerows([["id", "context", "question", "answer"], *rows[::-1]])
    shown = succeeds("ablate", run, "--heads", "locos", "--tasks", f"{probes},{copy}", *QUICK)
    assert sizes(run) == {"p.jsonl": 10, "copy.csv": 10}
    chose = {trial["id"] for trial in lines(run / "trials.jsonl")}
    assert not chose & {output["id"] for output in lines(run / "ablation_outputs.jsonl")}
    assert manifest(run)["overlap"][str(copy)] == {"left_out": 10, "tested": 0}
    report = succeeds("report", run, "--json").stdout
    for text in (shown.stdout, report, (run / "report.html").read_text(encoding="utf-8")):
        assert "10 of its rows chose the heads, and are left out" in text

    kept = succeeds("ablate", run, "--heads", "locos", "--tasks", probes, "--keep-overlap", *QUICK)
    assert sizes(run) == {"p.jsonl": 10, "copy.csv": 10, "p.jsonl+overlap": 20}
    assert "10 of its trials overlap" in kept.stdout


@pytest.mark.parametrize("chosen_on", ["apart", "joined"])
def test_a_row_is_known_when_it_is_joined_into_a_prompt(chosen_on, tiny_folder, tmp_path):
    joined = [
        {"prompt": f"{row.pop('context')} {row.pop('question')}", **row} for row in days(0, 20)
    ]
    files = {"apart": days(0, 20), "joined": joined}
    files = {name: write_lines(tmp_path / f"{name}.jsonl", rows) for name, rows in files.items()}
    detect(tiny_folder, run := tmp_path / "run", files.pop(chosen_on))
    (other,) = files.values()
    succeeds("ablate", run, "--heads", "locos", "--tasks", other, *QUICK)
    assert manifest(run)["overlap"][str(other)] == {"left_out": 10, "tested": 0}


def test_a_study_samples_from_the_rows_that_are_left(tiny_folder, tmp_path):
    run, probes = tmp_path / "run", write_lines(tmp_path / "p.jsonl", days(0, 20))
    options = "--probes", probes, "--forced", "--tasks", probes, "--heads", "locos"
    succeeds("study", tiny_folder, "-o", run, *options, "--ablation-trials", 8, *QUICK)
    tested = {output["id"] for output in lines(run / "ablation_outputs.jsonl")}
    assert len(tested - {trial["id"] for trial in lines(run / "trials.jsonl")}) == 8


def test_a_row_that_a_file_holds_twice_is_not_held_out(tiny_folder, tmp_path):
    rows = [row | {"group": f"g{i}"} for i, row in enumerate(days(0, 10) * 2)]
    run, probes = tmp_path / "run", write_lines(tmp_path / "p.jsonl", rows)
    detect(tiny_folder, run, probes)
    succeeds("ablate", run, "--heads", "locos", *QUICK)
    chose, tested = (
        {int(line["group"][1:]) % 10 for line in lines(run / name)}
        for name in ("trials.jsonl", "ablation_outputs.jsonl")
    )
    assert tested
    assert not chose & tested


def test_a_further_probe_set_overlaps_for_the_heads_that_it_chose(tiny_folder, tmp_path):
    run, first = tmp_path / "run", write_lines(tmp_path / "a.jsonl", days(0, 5))
    other, task = (
        write_lines(tmp_path / f"{n}.jsonl", days(10, end)) for n, end in (("b", 14), ("c", 17))
    )
    detect(tiny_folder, run, f"{first},{other}")
    succeeds("ablate", run, "--heads", "locos", "--tasks", task, *QUICK)
    assert sizes(run) == {"c.jsonl": 7}
    for heads in ("locos@b", "locos"):
        succeeds("ablate", run, "--heads", heads, "--tasks", task, *QUICK)
        assert sizes(run) == {"c.jsonl": 3}
    assert table(run / "superseded/7-held-out-trials/ablation.csv")[0]["n"] == "7"
    assert "--keep-overlap" in refused(
        "ablate", run, "--heads", "locos@b", "--tasks", other, *QUICK
    )


def test_a_needle_set_as_a_task_leaves_out_the_facts_that_chose_the_heads(tiny_folder, tmp_path):
    needles = [
        {
            "needle": f"Door {n} opens with {word}.",
            "question": f"What opens door {n}?",
            "real_needle": word,
        }
        for n, word in enumerate(["brass", "glass", "iron", "wax", "bone"])
    ]
    run, spec = tmp_path / "run", f"niah={write_lines(tmp_path / 'needles.jsonl', needles)}"
    detect(tiny_folder, run, spec, "--lengths", 300, "--depths", 2, "--trials", 4)
    succeeds("ablate", run, "--heads", "locos", "--tasks", spec, "--trials", 6, *QUICK)
    chose, tested = (
        {line["answer"] for line in lines(run / name)}
        for name in ("trials.jsonl", "ablation_outputs.jsonl")
    )
    assert (len(chose), len(tested), chose & tested) == (2, 3, set())
    assert manifest(run)["overlap"]["niah"] == {"left_out": 2, "tested": 0}


def test_evaluate_counts_the_rows_that_chose_the_heads():
    model, tokenizer, rows = planted_model(), planted_tokenizer(), planted_rows("ask")
    scores = locos.detect(model, tokenizer, rows[:16], "locos", progress=False)
    options = {"k": 1, "mode": "output-zero", "controls": [], "progress": False}
    with pytest.warns(UserWarning, match="6 of its trials overlap"):
        found = locos.evaluate(model, tokenizer, scores, rows[10:], **options)
    assert (found.overlap, found.to_table()[0]["n"]) == (6, 14)
    assert "6 of its trials overlap" in repr(found)
    assert "6 of its trials overlap" in found._repr_html_()
    assert locos.evaluate(model, tokenizer, scores, rows[16:], **options).overlap == 0
    assert locos.evaluate(model, tokenizer, scores.top(1), rows, **options).overlap is None


def test_a_comparison_says_if_the_probes_differ(tiny_run, tiny_folder, tmp_path):
    model, tokenizer = tiny_model(), tiny_tokenizer()

    def scores(rows):
        return locos.detect(model, tokenizer, rows, "locos", forced=True, progress=False)

    first, renamed = scores(days(0, 12)), [r | {"id": f"q{i}"} for i, r in enumerate(days(0, 12))]
    assert "differ" not in str(locos.compare(first, scores(renamed[::-1])))
    other = locos.compare(first, scores(days(20, 32)))
    assert "The probes differ" in str(other)
    assert "The probes differ" in other._repr_html_()
    succeeds(*detection(tiny_folder, tmp_path / "who", "--kinds", "who"))
    assert "12 and 12, with 4 in common" in locos.compare(tiny_run, tmp_path / "who").note
    assert locos.compare(tiny_run, locos.load_scores(tiny_run, "wu"), detector="locos").note == ""


def test_fewer_draws_or_seeds_leave_the_earlier_rows(tiny_run, tmp_path):
    task = write_lines(tmp_path / "task.jsonl", days(0, 2))
    command = ablation(tiny_run, "--tasks", task, "--temperature", 1, "--max-new-tokens", 1)
    succeeds(*command, "--draws", 3, "--seeds", 2)
    before = results(tiny_run)
    for draws, seeds in ((1, 2), (3, 1), (1, 1)):
        succeeds(*command, "--draws", draws, "--seeds", seeds)
        assert results(tiny_run) | {"run.json": b""} == before | {"run.json": b""}
    succeeds(*command, "--draws", 1, "--seeds", 3)
    outputs = lines(tiny_run / "ablation_outputs.jsonl")
    assert Counter(line["heads"] for line in outputs) == {"none": 6, "locos": 6, "random": 18}


def test_two_graders_of_one_name_are_both_kept(released, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for module, verdict in (("never_right", False), ("always_right", True)):
        Path(f"{module}.py").write_text(f"def grade(reply, row):\n    return {verdict}\n")

    def accuracy():
        rows = (r for r in table(released / "ablation.csv") if r["metric"] == "accuracy")
        return {r["task"]: float(r["value"]) for r in rows if r["heads"] == "locos"}

    stored = accuracy()
    for module in ("never_right", "always_right", "never_right"):
        again(released, "--heads", "locos", "--k", 1, "--grade", f"{module}:grade")
    assert accuracy() == stored | {"probes+never_right-grade": 0, "probes+always_right-grade": 1}
    assert "probes+grade" in stored


def test_graded_probes_keep_their_controls_and_contributions(tiny_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("any_reply.py").write_text("def fine(reply, row):\n    return True\n")
    for grade in ((), ("--grade", "any_reply:fine")):
        succeeds(*ablation(tiny_run, "--trials", 12, "--heads", "locos", *grade))
    rows = {(row["task"], row["heads"], row["metric"]) for row in table(tiny_run / "ablation.csv")}
    graded = {(task.replace("+fine", ""), *rest) for task, *rest in rows if "+" in task}
    assert graded == {row for row in rows if "+" not in row[0]}


def test_controls_follow_the_first_ranking_and_keep_their_meaning(tiny_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine.txt").write_text("0-1, 0-2")
    set_scores(tiny_run, "locos", range(1, 13))
    succeeds(*ablation(tiny_run, "--heads", "mine.txt,layer-random,bottom"))
    first = head_sets(tiny_run)
    assert sorted(first["layer-random", 2, 0]) == ["0-0", "0-3"]
    # A list that stops short has no bottom.
    assert first["bottom:locos", 2, 0] == ["0-0", "0-1"]
    succeeds(*ablation(tiny_run, "--heads", "locos,layer-random"))
    assert {key: head_sets(tiny_run)[key] for key in first} == first
    assert sorted(head_sets(tiny_run)["layer-random:locos", 2, 0]) == ["2-0", "2-1"]


def test_a_second_detector_gets_controls_of_its_own(released):
    stored = head_sets(released)
    set_scores(released, "attention", range(1, 13))
    again(released, "--heads", "attention,bottom,layer-random", "--k", 1, "--draws", 1)
    added = {key[0]: heads for key, heads in head_sets(released).items() if key not in stored}
    assert added["bottom:attention"] == ["0-0"]
    assert layers(added["layer-random:attention"]) == {2: 1}
    assert {key: head_sets(released)[key] for key in stored} == stored


def test_a_matched_control_takes_the_nearest_layers_with_other_heads(tiny_run):
    set_scores(tiny_run, "locos", range(1, 13))
    options = "--heads", "locos,layer-random", "--k", "3,4,6", "--draws", 2, "--trials", 1
    assert "includes" not in succeeds(*ablation(tiny_run, *options)).stdout
    sets = head_sets(tiny_run)
    for k, wanted in {3: {2: 1, 1: 2}, 4: {1: 4}, 6: {1: 2, 0: 4}}.items():
        for draw in range(2):
            drawn = set(sets["layer-random", k, draw])
            assert layers(drawn) == wanted
            assert not drawn & set(sets["locos", k, 0])


def test_a_sweep_breaks_ties_at_random_and_says_so(tiny_run, tmp_path):
    set_scores(tiny_run, "wu", [0] * 11 + [1])
    twin = shutil.copytree(tiny_run, tmp_path / "twin")
    for run in (tiny_run, twin):
        shown = succeeds(*ablation(run, "--heads", "wu,bottom", "--k", "1,4,6", "--trials", 1))
    sets = head_sets(tiny_run)
    assert sets == head_sets(twin)
    assert sets["wu", 6, 0][:4] == sets["wu", 4, 0] != ["2-3", "0-0", "0-1", "0-2"]
    assert sets["wu", 1, 0] == ["2-3"]
    assert not {*sets["wu", 6, 0]} & {*sets["bottom", 6, 0]}
    assert "wu has ties at the cut, so heads were drawn at random: 3 of 4, 5 of 6" in shown.stdout


def test_two_rankings_are_combined_by_the_heads_that_they_score(tiny_run):
    set_scores(tiny_run, "locos", range(12, 0, -1))
    set_scores(tiny_run, "wu", [0, 1] + [0] * 9 + [2])
    succeeds(
        *ablation(tiny_run, "--heads", "consensus,locos-only,wu-only", "--k", 3, "--trials", 1)
    )
    assert list(head_sets(tiny_run).values()) == [["0-1"], ["0-0", "0-2"], ["2-3"]]


def test_a_compression_breaks_ties_at_random_and_says_so(tiny_run):
    options = "--length", 450, "--trials", 2, "--long-reply", 2, "--sink", 4, "--recent", 8
    shown = succeeds("compress", tiny_run, "--heads", "wu", "--budgets", 0.5, *options)
    ranking = manifest(tiny_run)["compression"]["rankings"]["wu"]
    assert ranking != sorted(ranking)
    assert "tie in wu are in a random order" in " ".join(shown.stdout.split())


def test_a_set_that_a_run_has_stored_stays(released):
    shutil.rmtree(released / "work")
    sets = lines(released / "ablation_heads.jsonl")
    sets[-1]["ablated"] = ["0-2"]
    write_lines(released / "ablation_heads.jsonl", sets)
    stored = head_sets(released)
    shown = again(released, "--heads", "locos,layer-random", "--k", 1, "--draws", 2)
    assert head_sets(released) == stored
    assert "layer-random includes some of the top locos heads" in shown.stdout


def test_heads_with_no_score_are_not_selected(tiny_run, tmp_path):
    set_scores(tiny_run, "wu", [0] * 11 + [1])
    for format, head in (("qrhead", "2-3"), ("duoattention", "2-1")):
        options = "--detector", "wu", "--k", 6, "--format", format, "-o", tmp_path / format
        assert succeeds("export", tiny_run, *options, "--json").json()["selected"] == [head]
    scores = locos.load_scores(tiny_run, "wu")
    with pytest.warns(UserWarning, match="Only 1 of the top 6"):
        assert scores.top(6) == scores.top(fraction=0.5) == [(2, 3)]
    assert repr(scores).endswith("top 2-3>")
    set_scores(tiny_run, "locos", [0] * 11 + [1])
    (text := tmp_path / "text.txt").write_text("Noor keeps the key.")
    asked = "--context", text, "--question", "Who?", "--answer", "Noor", "--json"
    asked += "-o", tmp_path / "page.html"
    assert succeeds("explain", tiny_run, *asked).json()["heads"] == ["2-3"]


def test_kv_heads_with_no_score_are_not_in_layer_order(tmp_path):
    values = np.zeros((2, 96), np.float32)
    values[:, -1] = 1
    run = run_with_scores(tmp_path / "run", GROUPED, values).path
    succeeds("export", run, "--format", "duoattention", "-o", tmp_path / "pattern")
    first, *rest = locos.load_heads(tmp_path / "pattern")
    assert first == (11, 1)
    assert max(head.layer for head in rest[:6]) > 5


def test_a_repeat_that_changes_the_run_is_recorded_again(tiny_run, tiny_original, tmp_path):
    for trials in (2, 3, 2):
        succeeds(*ablation(tiny_run, "--trials", trials))
    replayed = shutil.copytree(tiny_original, tmp_path / "replayed")
    for command in manifest(tiny_run)["commands"][1:]:
        succeeds(*(replayed if word == "RUN" else word for word in command[1:]))
    assert table(replayed / "ablation.csv") == table(tiny_run / "ablation.csv")


class Killed(BaseException):
    pass


@pytest.mark.parametrize("command", ["ablate", "detect"])
def test_a_kill_while_results_are_superseded_loses_none(command, tmp_path, monkeypatch):
    stored, inputs = STORED / "format-1/no-template", STORED / "format-1/inputs"
    options = {
        "ablate": ["--heads", "locos", "--k", 3, "--model", inputs / "base"],
        "detect": ["--probes", inputs / "probes.jsonl", "--trials", 3, "--forced"],
    }[command]
    options += ["--max-new-tokens", 3, "--device", "cpu"]
    mkdir = os.mkdir
    for survived in range(3):
        run, made = shutil.copytree(stored, tmp_path / str(survived)), []
        target = [run] if command == "ablate" else [inputs / "base", "-o", run]

        def dying(path, *more, run=run, made=made, survived=survived):
            try:
                mkdir(path, *more)
            finally:
                made += [path] * (Path(path).parent == run / "superseded" and Path(path).exists())
                if len(made) > survived:
                    raise Killed

        with monkeypatch.context() as patch, pytest.raises(Killed):
            patch.setattr(os, "mkdir", dying)
            succeeds(command, *target, *options)
        succeeds(command, *target, *options)
        (kept,) = (run / "superseded").iterdir()
        assert table(kept / "ablation.csv") == table(stored / "ablation.csv")
        for name in ("ablation_outputs.jsonl", "ablation_heads.jsonl"):
            old, now = lines(stored / name), lines(kept / name)
            assert all(a.items() <= b.items() for a, b in zip(old, now, strict=True))
