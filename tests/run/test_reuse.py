"""A run folder takes more of the same run, computing only what is new, and nothing else."""

import json
import shutil

import pytest

from support.commands import (
    ablation,
    computed,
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
from support.tiny import CHATML, save_tiny, tiny_tokenizer
from support.tiny_trials import rows


def refused_unharmed(run, *args):
    before = results(run)
    message = refused(*args)
    assert results(run) == before
    return message


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.mark.parametrize(
    ("options", "named"),
    [
        (["--seed", 1], "--seed: the run has 0, this command 1"),
        (["--lengths", "256,400"], "--lengths: the run has 400, this command 256,400"),
        (["--holdout", 0.5], "--holdout: the run has 0.4, this command 0.5"),
        (["--kinds", "who"], "--kinds: the run has the default, this command who"),
        (["--level", "hard"], "--level"),
        (["--max-new-tokens", 3], "--max-new-tokens"),
        (["--dtype", "bfloat16"], "--dtype: the run has float32, this command bfloat16"),
        (["--trials", 8], "--trials"),
    ],
)
def test_other_settings_are_refused_by_name(options, named, tiny_folder, tiny_run):
    message = refused_unharmed(tiny_run, *detection(tiny_folder, tiny_run, *options))
    assert named in message
    assert "another folder" in message


def test_forced_and_gated_trials_are_not_mixed(tiny_folder, tiny_run):
    args = [word for word in detection(tiny_folder, tiny_run) if word != "--forced"]
    assert "--forced: the run has on, this command off" in refused_unharmed(tiny_run, *args)


@pytest.mark.parametrize("part", ["model weights", "model config", "chat template"])
def test_another_model_is_refused_by_what_differs(part, tiny_run, tmp_path):
    model = save_tiny(tmp_path / "other", seed=int(part == "model weights"))
    if part == "model config":
        edit(model / "config.json", hidden_act="gelu")
    if part == "chat template":
        tiny_tokenizer("Read this. " + CHATML).save_pretrained(model)
    assert part in refused_unharmed(tiny_run, *detection(model, tiny_run))
    assert part in refused_unharmed(tiny_run, *ablation(tiny_run, "--model", model))


def test_other_filler_is_refused(tiny_folder, tiny_run, tmp_path):
    (tmp_path / "book.txt").write_text("The road ran along the river. " * 100)
    args = detection(tiny_folder, tiny_run, "--filler", tmp_path / "book.txt")
    assert "--filler" in refused_unharmed(tiny_run, *args)


def test_probes_are_known_by_their_content_and_kept_in_the_run(tiny_folder, tmp_path):
    run, probes = tmp_path / "run", write_lines(tmp_path / "probes.jsonl", rows())
    succeeds(*on_rows(tiny_folder, run, probes))
    renamed = probes.rename(tmp_path / "renamed.jsonl")
    assert computed(succeeds(*on_rows(tiny_folder, run, renamed)), "Detecting") == 0
    write_lines(renamed, rows(filler=2))
    assert "--probes" in refused_unharmed(run, *on_rows(tiny_folder, run, renamed))
    renamed.unlink()
    assert computed(succeeds(*ablation(run)), "Ablating") > 0


def test_a_changed_head_file_is_not_mixed_with_its_earlier_results(tiny_run, tmp_path):
    heads = tmp_path / "heads.txt"
    heads.write_text("0-1, 2-3")
    succeeds(*ablation(tiny_run, "--heads", heads))
    heads.write_text("1-1, 2-3")
    assert "has changed" in refused_unharmed(tiny_run, *ablation(tiny_run, "--heads", heads))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("notes.txt", "mine"),
        ("run.json", '{"learning_rate": 0.1}'),
        ("run.json", "not JSON"),
        ("run.json", "[" * 100_000),
    ],
    ids=["notes", "another tool's run.json", "no JSON", "deep JSON"],
)
def test_a_folder_that_is_no_run_is_left_as_it_is(name, content, tiny_folder, tmp_path):
    (tmp_path / name).write_text(content)
    for args in (detection(tiny_folder, tmp_path), ablation(tmp_path), ["report", tmp_path]):
        assert str(tmp_path) in refused(*args)
    assert "is a file" in refused(*detection(tiny_folder, tmp_path / name))
    assert "Cannot write" in refused(*detection(tiny_folder, tmp_path / name / "run"))
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {name: content}


def test_a_newer_format_is_refused_by_every_command(tiny_folder, tiny_run, tmp_path):
    edit(tiny_run / "run.json", format_version=3, model="laid out in a new way")
    (tmp_path / "text.txt").write_text("It rained.")
    question = "--context", tmp_path / "text.txt", "--question", "What?"
    for args in (
        detection(tiny_folder, tiny_run),
        ablation(tiny_run),
        ["report", tiny_run],
        ["compress", tiny_run],
        ["export", tiny_run, "--format", "csv", "-o", tmp_path / "heads.csv"],
        ["explain", tiny_run, *question, "-o", tmp_path / "page.html"],
    ):
        message = refused_unharmed(tiny_run, *args)
        assert "format version 3" in message
        assert "Upgrade locos" in message


def test_a_damaged_result_is_named_and_rebuilt_without_computing(tiny_folder, tiny_run):
    before, scores = results(tiny_run), tiny_run / "scores" / "locos.csv"
    scores.write_bytes(scores.read_bytes()[:200])
    assert f"{scores} is damaged" in refused("report", tiny_run)
    assert computed(succeeds(*detection(tiny_folder, tiny_run)), "Detecting") == 0
    assert results(tiny_run) == before


def test_a_moved_run_is_reported_without_its_model_and_goes_on_with_it(tiny_folder, tmp_path):
    here, there = tmp_path / "here", tmp_path / "there"
    shutil.copytree(tiny_folder, here / "model")
    found = succeeds(*detection(here / "model", here / "run", "--json")).json()
    here.rename(there)
    run = there / "run"
    (reported,) = succeeds("report", run, "--json").json()["runs"]
    assert reported["top_heads"] == found["top_heads"]
    succeeds("export", run, "--format", "core", "-o", tmp_path / "heads.json")
    assert "--model" in refused(*ablation(run))
    assert computed(succeeds(*detection(there / "model", run)), "Detecting") == 0
    assert not here.exists()


def test_more_trials_compute_only_the_new_ones(tiny_folder, tiny_run, tmp_path):
    succeeds(*ablation(tiny_run))
    earlier, old = lines(tiny_run / "trials.jsonl"), (tiny_run / "ablation.csv").read_bytes()
    assert computed(succeeds(*detection(tiny_folder, tiny_run, "--trials", 20)), "Detecting") == 8
    assert lines(tiny_run / "trials.jsonl")[:12] == earlier
    # The ablation tested the old ranking, so it is set aside.
    assert not (tiny_run / "ablation.csv").exists()
    assert (tiny_run / "superseded" / "12-trials" / "ablation.csv").read_bytes() == old

    succeeds(*detection(tiny_folder, tmp_path / "at-once", "--trials", 20))
    grown, at_once = (
        [float(row["score"]) for row in table(run / "scores" / "locos.csv")]
        for run in (tiny_run, tmp_path / "at-once")
    )
    assert grown == pytest.approx(at_once, abs=1e-5)


def test_another_detector_joins_those_that_are_there(tiny_folder, tiny_run):
    before = (tiny_run / "scores" / "locos.csv").read_bytes()
    succeeds(*detection(tiny_folder, tiny_run, "--detectors", "wu-strict"))
    assert {"locos", "wu-strict"} < set(manifest(tiny_run)["detection"]["detectors"])
    assert (tiny_run / "scores" / "locos.csv").read_bytes() == before


def test_another_k_or_head_set_computes_only_what_is_new(tiny_run):
    def ablated(*options):
        return computed(succeeds(*ablation(tiny_run, "--heads", "locos", *options)), "Ablating")

    assert ablated() == 4 + 4  # The intact model, and k = 2.
    first = table(tiny_run / "ablation.csv")
    assert ablated() == 0
    assert ablated("--k", "2,3") == 4
    assert ablated("--heads", "locos,bottom") == 4
    assert table(tiny_run / "ablation.csv")[: len(first)] == first
    held = {(row["heads"], row["k"]) for row in table(tiny_run / "ablation.csv")}
    assert held == {("none", "0"), ("locos", "2"), ("locos", "3"), ("bottom", "2")}
    # Four new trials for each of the four.
    assert ablated("--trials", 8) == 4 * 4
