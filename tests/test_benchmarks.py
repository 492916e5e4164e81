"""The benchmark's own checks hold on a tiny model. Nothing here looks at a time."""

import importlib
from pathlib import Path

import pytest

SMALL = ["--length", "260", "--k", "1,3", "--rounds", "1", "--scale", "0.25", "--sample", "3"]


@pytest.fixture
def speed(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    return importlib.import_module("speed")


def test_the_plain_loop_gives_the_products_replies(speed, tiny_folder, capsys):
    speed.main(["grid", "sweep", "unrelated-forced", "--model", str(tiny_folder), *SMALL])
    assert " replies |" in capsys.readouterr().out


def test_a_different_result_fails_the_benchmark(speed, tiny_folder, monkeypatch):
    monkeypatch.setattr(speed.baseline, "answer", lambda *_: "something else")
    with pytest.raises(SystemExit, match="differ"):
        speed.main(["sweep", "--model", str(tiny_folder), *SMALL])
