"""Every benchmark runs at its smallest size, and its own checks hold. Nothing looks at a time."""

import importlib
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch

from support.tiny import tiny_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
ROOT = Path(__file__).parents[1]
SMALL = ["--length", "260", "--k", "1,3", "--rounds", "1", "--scale", "0.25", "--sample", "3"]


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module


@pytest.fixture
def table(script, capsys, monkeypatch):
    """Runs a script in this process, and gives the cells of the rows that it prints."""

    def run(name, *words):
        module = script(name)
        monkeypatch.setattr("sys.argv", [name, *map(str, words)])
        monkeypatch.setattr(module, "apart", lambda work, *given: work(*given), raising=False)
        module.main()
        lines = (line for line in capsys.readouterr().out.splitlines() if line.startswith("| "))
        return [line.strip("| ").split(" | ") for line in lines][1:]

    return run


@pytest.fixture
def peaks(script, monkeypatch):
    """In a process that has run other tests, a small job may need no new memory at all."""
    if not Path("/proc/self/clear_refs").exists():
        pytest.skip("needs Linux's /proc to measure memory")
    peak_of = script("memory").peak_of
    monkeypatch.setattr(script("memory"), "peak_of", lambda work: max(peak_of(work), 1))


def test_the_plain_loop_gives_the_products_replies(script, tiny_folder, capsys, monkeypatch):
    speed, options = script("speed"), ["--model", str(tiny_folder), *SMALL]
    speed.main(["grid", "sweep", "unrelated-forced", *options])
    assert " replies |" in capsys.readouterr().out
    monkeypatch.setattr(speed.baseline, "detect", lambda *_: torch.zeros(12))
    with pytest.raises(SystemExit, match="differ"):
        speed.main(["grid", *options])


@pytest.mark.parametrize(
    "row",
    [
        *("builtin", "builtin-4-needles", "one-pass", "one-pass-builtin"),
        *("unrelated", "locos-total", "sweep-question", "sweep-question-grid"),
    ],
)
def test_every_other_row_of_speed(row, table, tiny_folder):
    smallest = "--length", 450, "--scale", 0.01
    ((name, *cells),) = table("speed", row, "--model", tiny_folder, *SMALL, *smallest)
    assert name == row
    assert int(cells[4]) > 0


def test_the_standard_presets_row_of_speed(script, table, tiny_folder, monkeypatch):
    # A random model passes no trial, and the plain loop cannot detect with the answers supplied.
    speed = script("speed")
    preset = speed.PRESETS["standard"]
    forced = replace(preset, detect={**preset.detect, "forced": True, "max_new_tokens": 1})
    monkeypatch.setitem(speed.PRESETS, "standard", forced)
    monkeypatch.setattr(speed.Bench, "_detect_plainly", lambda *_: None)
    (row,) = table("speed", "standard", "--model", tiny_folder, *SMALL, "--standard-share", 0.001)
    assert row[-1].endswith(" replies")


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


def test_the_gpu_target_runs_files_that_exist(script, monkeypatch):
    gpu, run = script("gpu"), mock.Mock(return_value=mock.Mock(returncode=0))
    monkeypatch.setattr(gpu, "subprocess", mock.Mock(run=run))
    with mock.patch.dict("os.environ"):
        gpu.main("cpu")
    files = [word for call in run.call_args_list for word in call.args[0] if word.endswith(".py")]
    assert len(files) == run.call_count > 1
    assert all((ROOT / file).exists() for file in files)


@pytest.mark.usefixtures("peaks")
def test_a_compressed_cache_is_found_smaller(table, tiny_folder):
    sizes = "--length", 800, "--tokens", 2, "--keep", 0.5, "--calibration", 1
    full, ours, general = (
        float(row[1].split()[0]) for row in table("cache", "--model", tiny_folder, *sizes)
    )
    # Of 804 tokens, half of the KV heads keep 384. The others also keep 36, and 6 packed blocks.
    held = 384 + 0.5 * (36 + 6 * (16 * 36 + 64 * 12) / 128)
    assert ours / full == general / full == pytest.approx(held / 804, abs=0.02)


@pytest.mark.usefixtures("peaks")
def test_cite_and_compress_are_measured_against_a_forward_pass(table):
    names = [name for name, *_ in table("commands", "--length", 450)]
    assert names == ["a forward pass", "cite", "cite --precise", "compress, 4 trials"]


@pytest.mark.usefixtures("peaks")
def test_the_memory_of_a_detection_and_of_sliding_layers(table, tiny_folder):
    rows = table("memory", "300x2", "sliding", "--model", tiny_folder, "--sliding-length", 16)
    assert [row[:2] for row in rows] == [["300", "2"]]


def test_explanations_are_counted_by_kind_of_probe(table, tiny_original):
    counts = {name: int(n) for name, n, *_ in table("explaining", tiny_original, "--trials", 2)}
    assert counts["all"] == counts.get("what", 0) + counts.get("who", 0) == 2


def test_the_larger_model_takes_more_gpu_hours(script, table, monkeypatch):
    local = mock.Mock(from_pretrained=lambda _: tiny_tokenizer())
    monkeypatch.setattr(script("gpu_hours"), "AutoTokenizer", local)
    rows = table("gpu_hours", "--preset", "quick", "--teraflops", 0.001)
    hours = {model: float(cells[-1]) for model, stage, *cells in rows if stage == "detection"}
    assert 0 < hours["qwen3-8b"] < hours["qwen3-32b"]
