"""The comparison of KV-head rankings runs from its inputs to its table."""

import subprocess
from pathlib import Path

import numpy as np

from experiments import kv_rivals

from support.commands import lines, succeeds, table
from support.shared import shared

SCRIPT = Path(kv_rivals.__file__).with_name("kv_cache.sh")


def test_every_ranking_is_measured_on_xquad(tiny_folder, tmp_path, monkeypatch):
    given = [*map(str, (tiny_folder, shared("data/xquad/xquad.en.json"), tmp_path))]
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(kv_rivals, "LENGTH", 450)
    monkeypatch.setattr("sys.argv", ["kv_rivals", *given, "--trials", "2"])
    kv_rivals.main()
    attention = np.loadtxt("kvzip.tsv")
    assert attention.shape == (3, 2)
    assert 0 < attention.min() < attention.max() <= 1
    assert len(lines(tmp_path / "xquad.jsonl")) == 2

    echo = 'locos() { printf "%s\\t" "$@"; echo; }; source "$0"'
    printed = subprocess.check_output(["bash", "-c", echo, SCRIPT, *given], text=True)
    detect, compress = (line.split("\t")[:-1] for line in printed.splitlines())
    succeeds(*detect, "--forced", "--lengths", 450, "--trials", 2)
    small = "--trials", 2, "--calibration-trials", 2, "--max-new-tokens", 1, "--long-reply", 2
    succeeds(*compress, "--length", 450, "--recent", 8, *small)
    rows = table(tmp_path / "run/compression.csv")
    measured = {row["heads"] for row in rows if "xquad" in row["task"]}
    assert measured == {"none", "fisher", "locos", "qr", "kvzip.tsv", "random"}
