"""The benchmark's own checks hold on a tiny model. Nothing here looks at a time."""

import importlib
import sys
from pathlib import Path

import pytest
import torch

SMALL = ["--length", "260", "--k", "1,3", "--rounds", "1", "--scale", "0.25", "--sample", "3"]


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    return importlib.import_module


def test_the_plain_loop_gives_the_products_replies(script, tiny_folder, capsys, monkeypatch):
    speed, options = script("speed"), ["--model", str(tiny_folder), *SMALL]
    speed.main(["grid", "sweep", "unrelated-forced", *options])
    assert " replies |" in capsys.readouterr().out
    monkeypatch.setattr(speed.baseline, "detect", lambda *_: torch.zeros(12))
    with pytest.raises(SystemExit, match="differ"):
        speed.main(["grid", *options])


def test_generate_gives_the_products_long_replies(script, capsys, monkeypatch):
    engine = script("engine")
    brief = ["--replies", "3", "--tokens", "6", "--prompt", "4", "--length", "600", "--rounds", "1"]
    engine.main(brief)
    assert "| prefill |" in capsys.readouterr().out
    request_of = script("shapes").request_of
    monkeypatch.setattr(engine, "request_of", lambda prompt, *rest: request_of(prompt[::-1], *rest))
    with pytest.raises(SystemExit, match="replies equal"):
        engine.main(["greedy", *brief])


def test_the_gpu_target_names_all_that_is_missing_in_one_line(script, monkeypatch):
    for name in ("pydantic", "scipy", "openpyxl"):
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(
        SystemExit, match=r"^\S+ lacks pydantic, scipy\. Install that, or set PYTHON"
    ):
        script("gpu").main("cuda")


@pytest.mark.parametrize("name", ["cache", "commands", "explaining", "gpu_hours", "memory"])
def test_the_other_scripts_still_find_what_they_use(script, name):
    assert callable(script(name).main)
