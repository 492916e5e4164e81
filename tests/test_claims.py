"""The results page is what its script makes, and the verdicts follow their rule."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

from experiments.claims import __main__ as script
from experiments.claims.__main__ import CELLS, HERE, PAGE, page, updated
from experiments.claims.cells import RIVALS
from experiments.claims.verdicts import FAILS, HOLDS, UNTOLD, above_zero, hurts_more
from locos._report.results import ModeResults

from support.commands import succeeds
from support.shared import shared
from support.synthetic_runs import output, row

TRIALS = 100


def verdict(locos, random, *, cut=0, intact=0.8):
    """``locos`` and ``random`` are the trials that stay right. ``cut`` of the last are cut."""
    outputs = [
        output(i, heads, 10, i in right, ending="limit" if i >= TRIALS - cuts else "eos")
        for heads, right, cuts in [("locos", locos, cut), ("random", random, 0)]
        for i in range(TRIALS)
    ]
    rows = [row("none", 0, intact, n=TRIALS), row("none", 0, 0.1, metric="chance")]
    results = ModeResults("query-mean", rows, outputs, 0)
    return hurts_more(results, "probes", ("locos", 10), ("random", 10))


@pytest.mark.parametrize(
    ("locos", "random", "expected"),
    [
        (range(30), range(60), HOLDS),
        (range(60), range(30), FAILS),
        (range(50), range(51), FAILS),
        (range(50), range(20, 72), UNTOLD),
    ],
    ids=["a clear lead", "the opposite", "no room for a lead", "a wide interval"],
)
def test_a_comparison_gives_its_verdict(locos, random, expected):
    assert verdict(locos, random) == expected


def test_no_verdict_rests_on_cut_replies():
    assert verdict(range(30), range(60), cut=2) == HOLDS
    assert verdict(range(30), range(60), cut=30) == UNTOLD


def test_a_task_at_chance_tells_nothing():
    assert verdict(range(30), range(60), intact=0.15) == UNTOLD


def test_a_score_is_judged_by_its_interval():
    scores = [row("locos", 10, value, metric="dissociation") for value in (0.3, 0.05, -0.1)]
    assert [*map(above_zero, scores)] == [HOLDS, UNTOLD, FAILS]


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
    assert "| accuracy: `locos-joint`, 10, minus `locos`, 10 |" in section
    assert section.count("| `locos-joint`, 10 |") == 2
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
    tables = {"setting", "retrieval", "leads", "claims", "recall", "halving", "choice"}
    assert {*updated({}, tmp_path)} >= tables | {"downstream", "lengths", "transfer"}
    assert "| detection trials passed | 4 of 4 |" in script.PAGE.read_text(encoding="utf-8")
