"""The results page is what its script makes."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

from experiments.claims import __main__ as script
from experiments.claims.__main__ import CELLS, HERE, PAGE, page, updated
from experiments.claims.cells import RIVALS
from locos._report.findings import UNTOLD

from support.commands import succeeds
from support.shared import shared


def test_the_page_is_what_the_script_makes():
    cells = json.loads(CELLS.read_text(encoding="utf-8"))
    assert PAGE.read_text(encoding="utf-8") == page(cells)


def commands(*arguments):
    """What runs.sh would ask of locos."""
    script = 'locos() { printf "%s\\t" "$@"; echo; }; source "$0"'
    printed = subprocess.check_output(
        ["bash", "-c", script, HERE / "runs.sh", *arguments], text=True
    )
    return [line.split("\t")[:-1] for line in printed.splitlines()]


def test_the_larger_models_stages_run_and_reach_the_page(tiny_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for _, _, *detect in commands("", "smol3", "hard-heads", "hard-joint"):
        small = ["--trials", 8, "--forced", "--ablation-lengths", 700]
        succeeds("detect", tiny_folder, *detect, *small)
    for ablate in commands(shared("data"), "smol3", "hard", "nolima", "recall"):
        succeeds(*ablate, "--trials", 3, "--draws", 1, "--max-new-tokens", 1, "--k", 10)
    stored = json.loads(CELLS.read_text(encoding="utf-8"))
    cells = updated({name: rows for name, rows in stored.items() if "larger" not in name}, tmp_path)
    section = page(cells).partition("## SmolLM3-3B")[2].partition("\n## ")[0]
    assert "|  | hard probes | NoLiMa |" in section
    assert "| held-out trials, and their facts | 3, 3 | 3, 3 |" in section
    assert all(f"| `{heads}`, 10 |" in section for heads in ("locos", "wu", "random"))
    assert all(
        f"| {RIVALS[heads]} | {UNTOLD} | {UNTOLD} |" in section for heads in ("wu", "random")
    )
    assert "| `locos-joint`, 10 |" in section
    assert f"is still {cells['larger recall']['`locos-joint`, 10']['both']}," in section
    assert "not run |" not in section


def test_a_small_models_stages_run_and_reach_the_page(tiny_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    stages = "heads", "retrieval", "at-2000", "xquad"
    for command, _, *words in commands(shared("data"), "smol", *stages):
        if command == "detect":
            length = 450 if "smol-2000" in words else 160
            small = "--trials", 4, "--forced", "--lengths", length, "--ablation-lengths", 450
            succeeds("detect", tiny_folder, *words, *small)
        else:
            # The tiny model has 12 heads.
            k = "5,10" if "5,10" in words else 10
            succeeds(
                "ablate",
                "smol",
                *words,
                "--trials",
                2,
                "--draws",
                1,
                "--max-new-tokens",
                1,
                "--k",
                k,
            )
    for name in ("CELLS", "PAGE"):
        monkeypatch.setattr(script, name, Path(shutil.copy(getattr(script, name), tmp_path)))
    monkeypatch.setattr("sys.argv", ["claims", str(tmp_path)])
    script.main()
    tables = {"setting", "retrieval", "leads", "claims", "recall"}
    assert {*updated({}, tmp_path)} >= tables | {"downstream", "lengths", "transfer"}
    assert "| detection trials passed | 4 of 4 |" in script.PAGE.read_text(encoding="utf-8")


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # The tiny model is never right.
def test_the_circuits_stages_give_every_table(tiny_folder, tmp_path, monkeypatch, few_steps):
    monkeypatch.chdir(tmp_path)
    stages = "circuit-heads", "circuit", "circuit-xquad", "fitted", "circuit-short"
    for command, target, *words in commands(shared("data"), "smol", *stages):
        if command == "detect":
            small = "--trials", 2, "--forced", "--lengths", 450, "--ablation-lengths", 450
            succeeds("detect", tiny_folder, *words, *small, "--needles", 4, "--ablation-needles", 4)
        else:
            succeeds("ablate", target, *words, "--trials", 2, "--max-new-tokens", 1, "--k", 3)
    cells = updated({}, tmp_path)
    assert {*cells} == {"circuit", "enough", "enough elsewhere", "fitted", "other fits"}
    assert {"no head", "`qr`, 25%"} <= {*cells["enough"]}
