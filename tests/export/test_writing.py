"""The export command: its output, its refusals and what it leaves on disk."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import typer
from typer.testing import CliRunner

from locos._cli.commands import export
from locos._errors import InputError
from locos._export.job import FORMATS
from locos._export.reading import read_heads

from support.exported_runs import GROUPED, export_heads, run_with_scores, signed_scores


@pytest.fixture
def run(tmp_path):
    return run_with_scores(tmp_path / "run", GROUPED, signed_scores(GROUPED))


def command(*arguments):
    app = typer.Typer()
    app.command()(export)
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def contents(folder):
    return {file: file.is_file() and file.read_bytes() for file in folder.rglob("*")}


def test_the_command_says_what_it_selected(run, tmp_path):
    arguments = [run.path, "--format", "kvpress", "--fraction", 0.25, "-o", tmp_path / "press"]
    assert "6 of 24 KV heads (the max of their query heads) by locos" in command(*arguments)
    result = json.loads(command(*arguments, "--reducer", "mean", "--json"))
    assert result["selected"] == [str(head) for head in read_heads(result["path"]).top(6)]
    assert (result["total"], result["reducer"]) == (24, "mean")


def test_help_names_every_format():
    text = command("--help")
    assert [format for format in FORMATS if format not in text] == []


def test_the_command_imports_nothing_heavy_until_it_runs():
    code = "import sys, locos._cli.main; print({'numpy', 'torch', 'yaml'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_a_run_without_locos_exports_the_detector_it_has(tmp_path):
    run = run_with_scores(tmp_path / "run", GROUPED, signed_scores(GROUPED), detector="wu")
    assert export_heads(run, "csv", None, tmp_path / "out").detector == "wu"


@pytest.mark.parametrize(
    ("format", "options", "cause"),
    [
        ("xml", {}, "no format 'xml'"),
        ("csv", {"detector": "wu"}, "It has: locos"),
        ("csv", {"k": 0}, "choose 1 to 96"),
        ("csv", {"k": 2, "fraction": 0.5}, "not both"),
        ("csv", {"fraction": float("nan")}, "must lie in"),
        ("csv", {"sink": 4}, "applies to duoattention and kvpress"),
        ("duoattention", {"k": 25}, "has 24 KV heads"),
        ("duoattention", {"reducer": "sum"}, "max or mean"),
        ("kvpress", {"recent": 0}, "1 or more recent"),
    ],
)
def test_bad_options_write_nothing(run, tmp_path, format, options, cause):
    with pytest.raises(InputError, match=cause):
        export_heads(run, format, path=tmp_path / "out", **{"detector": None, **options})
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("score", "format", "options", "cause"),
    [
        (-1, "headkv", {}, "no locos score is positive"),
        (-1, "core", {"significant": True}, "No head is selected"),
        (np.nan, "duoattention", {}, "not finite"),
    ],
)
def test_scores_that_cannot_serve_are_refused(tmp_path, score, format, options, cause):
    run = run_with_scores(tmp_path / "run", GROUPED, np.full((2, 96), score, np.float32))
    with pytest.raises(InputError, match=cause):
        export_heads(run, format, None, tmp_path / "out", **options)


@pytest.mark.parametrize("format", ["csv", "kvpress"])
@pytest.mark.parametrize(
    "path",
    [
        "run",
        "run/run.json",
        "run/scores/locos.csv",
        "run/scores/new",
        "run/report.html",
        "run/figures/curve.pdf",
        "link/locos.csv",
        "model",
        "model/config.json/below",
        "pipe",
    ],
)
def test_what_is_not_an_export_is_never_overwritten(run, tmp_path, format, path):
    for file in ("model/config.json", "run/figures/curve.pdf"):
        (tmp_path / file).parent.mkdir()
        (tmp_path / file).write_text('{"sink_size": 128}')
    (tmp_path / "link").symlink_to(run.path / "scores")
    os.mkfifo(tmp_path / "pipe")
    before = contents(tmp_path)
    with pytest.raises(InputError):
        export_heads(run, format, None, tmp_path / path)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("format", ["qrhead", "kvpress"])
def test_an_earlier_export_is_replaced_even_inside_the_run(run, format):
    path = run.path / "exports" / "heads"
    export_heads(run, format, None, path, k=2)
    first = contents(path.parent)
    export_heads(run, format, None, path, k=3)
    second = contents(path.parent)
    assert first != second
    assert first.keys() == second.keys()


def test_files_added_to_an_export_stay(run, tmp_path):
    folder = tmp_path / "out"
    folder.mkdir()
    export_heads(run, "duoattention", None, folder)
    (folder / "notes.txt").write_text("mine")
    export_heads(run, "kvpress", None, folder)
    assert (folder / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize("earlier", [False, True])
@pytest.mark.parametrize(("format", "files"), [("core", 1), ("kvpress", 3)])
def test_a_full_disk_leaves_things_as_they_were(run, tmp_path, monkeypatch, earlier, format, files):
    if earlier:
        export_heads(run, format, None, tmp_path / "out", significant=True)
    before, written = contents(tmp_path), []

    def fail_on_the_last_file(descriptor):
        written.append(descriptor)
        if len(written) == files:
            raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", fail_on_the_last_file)
    with pytest.raises(OSError, match="No space"):
        export_heads(run, format, None, tmp_path / "out", k=3)
    assert contents(tmp_path) == before
