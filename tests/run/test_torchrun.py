"""Several processes give the result of one."""

import json
import os
import random
import re
import shutil
import subprocess
import sys

import pytest
import torch

from locos._run.journal import Journal
from locos._run.runner import Ranks, _take_own_gpus

from support.commands import succeeds, table

STUDY = ["--forced", "--trials", 48, "--ablation-trials", 24, "--k", "1,3", "--max-new-tokens", 2]
RESULTS = ["trials.jsonl", "scores/locos.csv", "ablation.csv", "ablation_outputs.jsonl"]


def torchrun(*words):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    loopback = [
        "--rdzv-backend",
        "c10d",
        "--rdzv-endpoint",
        "127.0.0.1:0",
        "--local-addr",
        "127.0.0.1",
    ]
    command = [*launcher, *loopback, "-m", "locos", *map(str, words)]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    done = subprocess.run(command, capture_output=True, text=True, env=environment, check=False)
    assert done.returncode == 0, done.stderr
    return done


def test_two_processes_finish_a_broken_run_with_the_files_of_one(tiny_folder, tmp_path):
    one, two = tmp_path / "one", tmp_path / "two"
    wanted = succeeds("study", tiny_folder, "-o", one, *STUDY, "--json").json()
    # As three processes would leave it, of which only the last had finished a batch.
    (two / "work").mkdir(parents=True)
    succeeds(
        "detect",
        tiny_folder,
        "-o",
        tmp_path / "start",
        "--preset",
        "quick",
        *STUDY[:3],
        *STUDY[-2:],
    )
    shutil.copy(tmp_path / "start" / "run.json", two)
    shutil.copytree(tmp_path / "start" / "work", two / "work", dirs_exist_ok=True)
    first, *_ = (two / "work" / "journal.jsonl").read_text().splitlines(keepends=True)
    (two / "work" / "journal.jsonl").unlink()
    (two / "work" / "journal-2.jsonl").write_text(first + first[:40])

    done = torchrun("study", tiny_folder, "-o", two, *STUDY, "--json")

    assert json.loads(done.stdout)["ablation"] == wanted["ablation"]
    for name in RESULTS:
        assert (two / name).read_bytes() == (one / name).read_bytes(), name
    assert [file.name for file in (two / "work").glob("journal*")] == ["journal.jsonl"]
    # The first process did about half of the sweep: 11 sets of heads on 24 trials.
    own = int(re.search(r"Ablating, probes: \d+/(\d+)", done.stderr)[1])
    assert 0.35 < own / (11 * 24) < 0.65


def test_two_processes_find_the_circuit_of_one(tiny_folder, tmp_path):
    few = "--forced", "--trials", 4, "--ablation-trials", 4, "--k", 2, "--max-new-tokens", 1
    words = "study", tiny_folder, *few, "--detectors", "locos-circuit", "--mode", "keep-only"
    succeeds(*words, "-o", tmp_path / "one")
    torchrun(*words, "-o", tmp_path / "two")
    for name in ("scores/locos-circuit.csv", "paths.csv", "circuit.jsonl"):
        assert (tmp_path / "two" / name).read_bytes() == (tmp_path / "one" / name).read_bytes()
    # The two processes divide the sets of heads, and so the batches round differently.
    one, two = (table(tmp_path / name / "ablation.csv") for name in ("one", "two"))
    assert [float(r["value"]) for r in two] == pytest.approx([float(r["value"]) for r in one], 1e-2)


@pytest.mark.parametrize("seed", range(20))
def test_shares_are_contiguous_slices_of_about_equal_cost(seed):
    rng = random.Random(seed)
    costs, size = [rng.randint(1, 50) for _ in range(rng.randrange(40))], rng.randint(1, 6)
    shares = [Ranks(rank, size).share(range(len(costs)), costs.__getitem__) for rank in range(size)]
    assert [unit for share in shares for unit in share] == list(range(len(costs)))
    for share in shares:
        assert abs(sum(costs[unit] for unit in share) - sum(costs) / size) <= 50


def test_what_another_process_finished_outlasts_a_crash(tmp_path):
    Journal(tmp_path).put({"a": 1, "b": 1})
    Journal(tmp_path, rank=3).put({"b": 2})
    Journal(tmp_path).put({"c": 3})
    again = Journal(tmp_path, rank=1)
    assert [again.get(key) for key in "abc"] == [1, 2, 3]


@pytest.mark.parametrize(
    ("visible", "count", "processes", "expected"),
    [
        (None, 2, 2, ["0", "1"]),
        ("4,5,6,7", 4, 2, ["4,5", "6,7"]),
        ("3", 1, 2, ["3", "3"]),
        (None, 4, 1, ["0,1,2,3"]),
    ],
)
def test_a_machines_gpus_are_divided(monkeypatch, visible, count, processes, expected):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
    for place, own in enumerate(expected):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible or "")
        _take_own_gpus(place, processes)
        assert os.environ["CUDA_VISIBLE_DEVICES"] == own
