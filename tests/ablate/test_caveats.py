"""What would mislead is said, and what cannot work is refused before it costs anything."""

import json

import torch

from locos import UnsupportedModelError

from support.commands import ablation, detection, manifest, on_rows, refused, succeeds, write_lines

VERBATIM = [
    {"prompt": f"Omar left at {i}. Who?", "answer": "Omar", "evidence": "Omar"} for i in range(6)
]


def caveats(run):
    return " ".join(manifest(run)["ablation_warnings"])


def test_a_layer_matched_control_that_runs_out_of_other_heads(tiny_run):
    succeeds(*ablation(tiny_run, "--heads", "locos,layer-random", "--k", "1,9"))
    assert "At k = 9, layer-random includes" in caveats(tiny_run)


def test_heads_that_lack_a_parametric_task(tiny_run):
    for task, k in (("arithmetic", "1,2"), ("cities", 1)):
        succeeds(*ablation(tiny_run, "--tasks", task, "--k", k, "--max-new-tokens", 2))
    assert "no dissociation score for locos at k = 2, random at k = 2." in caveats(tiny_run)


def test_an_option_that_no_task_uses(tiny_run):
    assert (
        "--temperature changes nothing" in succeeds(*ablation(tiny_run, "--temperature", 1)).stderr
    )


def test_files_that_are_not_used_whole(tiny_folder, tiny_run, tmp_path):
    file = write_lines(tmp_path / "own.jsonl", VERBATIM)
    as_task = ablation(tiny_run, "--tasks", file, "--max-new-tokens", 2)
    as_set = detection(tiny_folder, tmp_path / "new", "--probes", f"builtin,{file}", "--trials", 4)
    for command in (as_task, as_set):
        assert "Only 4 of the 6 rows" in succeeds(*command).stderr


def test_a_task_file_that_changed_after_its_first_question(tiny_run, tmp_path):
    file = tmp_path / "qa1.json"
    stories = [
        {"input": f"Maya went to {i}.", "question": "Where?", "target": "a"} for i in range(9)
    ]
    command = ablation(tiny_run, "--tasks", f"babilong:qa1={file}", "--max-new-tokens", 2)
    file.write_text(json.dumps(stories))
    succeeds(*command)
    for changed in (0, 1):
        edited = [
            story | {"target": "b"} if i == changed else story for i, story in enumerate(stories)
        ]
        file.write_text(json.dumps(edited))
        assert "has changed" in refused(*command)


def test_qr_on_verbatim_prompts_is_refused_and_leaves_no_run(tiny_folder, tmp_path):
    command = on_rows(tiny_folder, tmp_path / "run", write_lines(tmp_path / "own.jsonl", VERBATIM))
    assert "qr reads the question's rows" in refused(*command, "--detectors", "locos,qr")
    assert not (tmp_path / "run").exists()
    succeeds(*command, "--detectors", "all")


def test_a_detector_that_failed_can_be_left_out(tiny_folder, tmp_path, monkeypatch):
    run, grad = tmp_path / "run", torch.autograd.grad

    def fail_once_begun(*args, **options):
        if (run / "run.json").exists():
            raise UnsupportedModelError("No gradient.")
        return grad(*args, **options)

    monkeypatch.setattr(torch.autograd, "grad", fail_once_begun)
    assert "No gradient" in refused(*detection(tiny_folder, run, "--detectors", "locos,atp"))
    assert manifest(run)["settings"]["detectors"] == ["locos", "atp"]
    succeeds(*detection(tiny_folder, run, "--detectors", "locos"))
    assert manifest(run)["detection"]["detectors"] == ["locos"]


def test_one_detection_trial_does_not_take_away_the_interval_of_a_task(tiny_folder, tmp_path):
    run = tmp_path / "run"
    succeeds(*detection(tiny_folder, run, "--trials", 1, "--detectors", "locos,dla"))
    result = succeeds(*ablation(run))
    assert "no interval on probes" not in result.stdout + result.stderr
    assert "contribution" in (run / "ablation.csv").read_text()
