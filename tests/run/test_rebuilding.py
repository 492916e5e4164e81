"""Every result file is a function of the journal."""

import shutil

import pytest

from support.commands import ablation, computed, detection, refused, results, succeeds

FILES = [
    "ablation.csv",
    "ablation_outputs.jsonl",
    "ablation_heads.jsonl",
    "compression.csv",
    "divergence.csv",
    "trials.jsonl",
    "scores/wu.safetensors",
    "scores/what/locos.csv",
]


@pytest.fixture(scope="module")
def whole(tiny_original, tmp_path_factory):
    run = shutil.copytree(tiny_original, tmp_path_factory.mktemp("whole") / "run")
    succeeds(*ablation(run, "--tasks", "text,arithmetic", "--k", 1, "--max-new-tokens", 1))
    short = "--length", 450, "--trials", 2, "--long-reply", 2
    succeeds("compress", run, *short, "--budgets", 0.5, "--heads", "locos")
    succeeds(*ablation(run))
    return run


def cut_mid_line(file):
    file.write_bytes(file.read_bytes()[:-7])


def cut_between_lines(file):
    file.write_bytes(b"".join(file.read_bytes().splitlines(keepends=True)[:-1]))


@pytest.mark.parametrize(
    ("name", "damage"),
    [(name, lambda file: file.unlink()) for name in FILES]
    + [(name, cut_mid_line) for name in FILES[:3]]
    + [("scores/locos.csv", lambda file: file.write_bytes(file.read_bytes()[:-50]))]
    + [(name, cut_between_lines) for name in ("ablation.csv", "trials.jsonl")],
)
def test_a_damaged_file_is_named_and_then_rebuilt_with_all_its_rows(name, damage, whole, tmp_path):
    run = shutil.copytree(whole, tmp_path / "run")
    damage(run / name)
    assert name in refused("report", run)
    assert computed(succeeds(*ablation(run)), "") == 0
    assert results(run) == results(whole)


def test_detect_rebuilds_the_other_commands_files_too(whole, tiny_folder, tmp_path):
    run = shutil.copytree(whole, tmp_path / "run")
    for name in FILES:
        (run / name).unlink()
    assert computed(succeeds(*detection(tiny_folder, run)), "") == 0
    assert results(run) == results(whole)


def test_deleting_the_journal_loses_no_result(whole, tmp_path):
    run = shutil.copytree(whole, tmp_path / "run")
    shutil.rmtree(run / "work")
    assert computed(succeeds(*ablation(run)), "Ablating") == 3 * 4
    assert results(run) == results(whole)
