"""Every output follows one rule: it replaces only what locos wrote, and keeps its permissions."""

import json
import os
import random
import shutil
import stat
from pathlib import Path
from unittest import mock

import pytest
import torch
from transformers import AutoModelForCausalLM

import locos as api

from support import faults, oracle
from support.commands import ablation, lines, locos, refused, results, succeeds, write_lines
from support.exported_runs import GROUPED, run_with_scores, signed_scores
from support.tiny import shared_model, tiny_tokenizer

FILES = ["csv", "retrieval-head", "headkv", "qrhead", "compresskv", "core", "locos-json"]
FOLDERS = {
    "duoattention": "full_attention_heads.tsv",
    "kvpress": "locos_press.py",
    "checkpoint": "model.safetensors",
}
OUTPUTS = [*FILES, *FOLDERS, "report", "figures", "cite", "cite-page", "explain"]
TARGETS = ["absent", "empty", "ours", "foreign", "read-only", "private", "link", "link to foreign"]
TARGETS += ["dangling link", "link loop", "hard link", "wrong kind", "pipe", "device", "input"]
TARGETS += ["link to input", "hard link to input", "file of a run", "below a file"]
ROW = {"question": "Who moved?", "passages": ["Rain fell. Yuki moved."], "answer": "Yuki did."}
MINE = b"<!doctype html><title>My notes</title>\n"
# How every page of 0.1.0 begins.
RELEASED_PAGE = """<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; \
style-src 'unsafe-inline'; script-src 'unsafe-inline'">
<link rel="icon" href="data:,">
<title>Retrieval heads: earlier</title>
"""


class Output:
    """A command, and the file or folder of it whose fate is watched."""

    def __init__(self, name, run, model, folder):
        self.name, self.run, self.model, self.is_folder = name, run, model, name in FOLDERS
        self.rows = write_lines(folder / "rows.jsonl", [ROW])
        self.input = model if self.is_folder else run / "scores" / "locos.csv"
        if name in ("cite", "cite-page", "explain"):
            self.input = self.rows

    def path(self, folder):
        return folder / {"figures": "heatmap.svg", "cite": "out"}.get(self.name, "out.html")

    def file(self, path):
        return path / FOLDERS[self.name] if self.is_folder else path

    def words(self, path):
        other, cite = (
            self.rows.with_name("other"),
            ["cite", self.model, self.rows, "--checker=none", "-o"],
        )
        asked = "--context", self.rows, "--question", "Who?", "--answer", "Yuki"
        mode = ["--mode", "output-zero"] * (self.name == "checkpoint")
        return {
            "report": ["report", self.run, "-o", path],
            "figures": ["report", self.run, "-o", other, "--figures", path.parent],
            "cite": [*cite, path],
            "cite-page": [*cite, other, "--html", path],
            "explain": ["explain", self.model, *asked, "-o", path],
        }.get(self.name, ["export", self.run, "--format", self.name, "--k", 2, "-o", path, *mode])


@pytest.fixture
def quick_figures(monkeypatch):
    """Drawing takes most of a report's time, and has tests of its own."""
    figure = mock.Mock(savefig=lambda file, **_: file.write(b"<svg>"))
    monkeypatch.setattr("locos._report.figures._figure", lambda *_, **__: figure)
    # These runs have none of the paper's five figures, so the others take their place.
    monkeypatch.setattr("locos._report.figures._MORE", ".")


def state(folder):
    found = {file: file.lstat().st_mode for file in folder.rglob("*")}
    return {f: (mode, stat.S_ISREG(mode) and f.read_bytes()) for f, mode in found.items()}


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def prepare(output, target, folder, earlier, rng):
    """Gives the path to write to, and whether that succeeds: always, on request, or never."""
    path, elsewhere = output.path(folder), output.path(folder / "elsewhere")
    real = elsewhere if target.startswith("link") else path
    if target in ("ours", "read-only", "private", "link", "hard link"):
        shutil.copytree(earlier, real.parent, dirs_exist_ok=True)
    if target in ("foreign", "link to foreign"):
        output.file(real).parent.mkdir(parents=True, exist_ok=True)
        output.file(real).write_bytes(MINE)
    match target:
        case "empty":
            path.mkdir() if output.is_folder else path.touch()
        case "read-only":
            output.file(path).chmod(0o444)
        case "private":
            output.file(path).chmod(rng.choice([0o600, 0o640, 0o660]))
        case "link" | "link to foreign" | "dangling link":
            path.symlink_to(elsewhere)
        case "link loop":
            path.symlink_to(path)
        case "hard link":
            (folder / "backup").hardlink_to(output.file(path))
        case "wrong kind":
            path.write_bytes(MINE) if output.is_folder else path.mkdir()
        case "pipe":
            os.mkfifo(path)
        case "device":
            # As /dev/stdout is, where the output is piped.
            os.mkfifo(folder / "stream")
            path.symlink_to(folder / "stream")
        case "input" if output.name != "figures":
            path = output.input
        case "input" | "link to input":
            path.symlink_to(output.input)
        case "hard link to input":
            output.file(path).parent.mkdir(exist_ok=True)
            used = output.rows if output.input == output.rows else output.model / "config.json"
            output.file(path).hardlink_to(used)
        case "file of a run":
            path = output.path(output.run / rng.choice(["scores", "work", "superseded"]))
        case "below a file":
            path = output.path(output.rows)
    if target in ("foreign", "link to foreign", "read-only"):
        return path, "on request"
    always = ("absent", "empty", "ours", "private", "link", "dangling link", "hard link")
    return path, "always" if target in always else "never"


@pytest.mark.parametrize("name", OUTPUTS)
def test_every_output_on_every_kind_of_target(name, tiny_run, tiny_folder, tmp_path, quick_figures):
    output, rng = Output(name, tiny_run, tiny_folder, tmp_path), random.Random(name)
    earlier = tmp_path / "earlier"
    succeeds(*output.words(output.path(earlier)))
    wanted, model = output.file(output.path(earlier)).read_bytes(), state(tiny_folder)
    for target in TARGETS:
        (folder := tmp_path / target).mkdir()
        path, allowed = prepare(output, target, folder, earlier, rng)
        file, words = output.file(path), output.words(path)
        if allowed != "always":
            before = state(tmp_path)
            forced = ["--overwrite"] * (allowed == "never" and rng.random() < 0.7)
            # No model is loaded, as one on this device would be refused for that.
            device = ["--device", "none"] * (words[0] in ("cite", "explain") or "--mode" in words)
            message = refused(*words, *forced, *device)
            assert "Choose another path" in message, target
            assert ("--overwrite" in message) == (allowed == "on request"), target
            assert (state(tmp_path), state(tiny_folder)) == (before, model), target
        if allowed != "never":
            was_link, permissions = path.is_symlink(), file.exists() and mode(file)
            succeeds(*words, *["--overwrite"] * (allowed == "on request"))
            assert file.read_bytes() == wanted, target
            assert path.is_symlink() == was_link, target
            assert permissions in (False, mode(file)), target
            assert not list(folder.rglob("*.partial")), target


def export(run, format, path, *more):
    return "export", run.path, "--format", format, "-o", path, *more


@pytest.fixture
def runs(tmp_path):
    scores = (signed_scores(GROUPED, seed=seed) for seed in range(2))
    return [run_with_scores(tmp_path / f"run-{n}", GROUPED, each) for n, each in enumerate(scores)]


@pytest.mark.parametrize("format", FILES)
def test_an_export_is_known_by_more_than_its_format(format, runs, tmp_path):
    ours, theirs = tmp_path / "ours", tmp_path / "published" / "theirs"
    succeeds(*export(runs[1], format, ours, "--k", 5))
    theirs.parent.mkdir()
    theirs.write_text(published := ours.read_text().replace("scores_hold", "holds"))
    assert "did not write it" in refused(*export(runs[0], format, theirs, "--k", 5))
    assert theirs.read_text() == published

    # Other scores, as after more trials.
    succeeds(*export(runs[0], format, ours, "--k", 5))
    assert api.load_heads(ours)[0] != api.load_heads(theirs)[0]
    ours.write_text(ours.read_text().replace("1", "2", 1))
    assert "did not write it" in refused(*export(runs[0], format, ours, "--k", 5))


@pytest.mark.parametrize("format", FILES)
def test_an_export_without_a_checksum_can_be_repeated(format, runs, tmp_path):
    words = export(runs[0], format, tmp_path / "out", "--k", 5)
    succeeds(*words)
    first = (tmp_path / "out").read_bytes()
    (tmp_path / ".locos-checksums").unlink(missing_ok=True)
    succeeds(*words)
    assert (tmp_path / "out").read_bytes() == first


def test_a_list_of_the_runs_own_top_heads_is_the_users(runs, tmp_path):
    (mine := tmp_path / "mine.txt").write_text(str(runs[0].scores("locos").top(1)[0]))
    assert "did not write it" in refused(*export(runs[0], "qrhead", mine, "--k", 1))


def test_a_released_page_is_ours_and_a_figure_is_until_it_is_edited(runs, tmp_path, quick_figures):
    page, figures = tmp_path / "page.html", tmp_path / "figures"
    words = "report", runs[0].path, "-o", page, "--figures", figures
    succeeds(*words)
    page.write_text(RELEASED_PAGE)
    succeeds("report", runs[1].path, *words[2:])
    assert "<title>Retrieval heads: earlier" not in page.read_text()
    (figures / "heatmap.svg").write_text("<svg>retouched</svg>")
    before = state(tmp_path)
    assert "heatmap.svg exists" in refused(*words)
    assert state(tmp_path) == before


def test_an_edited_file_of_an_exported_folder_is_the_users(runs, tmp_path):
    words = export(runs[0], "kvpress", tmp_path / "out")
    succeeds(*words)
    succeeds(*words)
    press = tmp_path / "out" / "locos_press.py"
    press.write_text(edited := press.read_text() + "# Mine.\n")
    assert "--overwrite" in refused(*words)
    assert press.read_text() == edited


def test_a_page_of_another_kind_is_not_replaced(runs, tiny_folder, tmp_path):
    (text := tmp_path / "text.txt").write_text("It rained. Noor keeps the key.")
    asked = "--context", text, "--question", "Who?", "--answer", "Noor", "--device", "cpu"
    page = tmp_path / "page.html"
    succeeds("explain", tiny_folder, *asked, "-o", page)
    succeeds("explain", tiny_folder, *asked, "-o", page)
    assert "this kind of output" in refused("report", runs[0].path, "-o", page)


def test_a_runs_page_shows_that_run_alone(runs, quick_figures):
    a, b = (run.path for run in runs)
    succeeds("report", a)
    own = (a / "report.html").read_bytes()
    assert succeeds("report", a, b, "--json").json()["page"] == str(a / "comparison.html")
    for others in ([b], [a, b]):
        assert "belongs to the run" in refused("report", *others, "-o", a / "report.html")
    assert (a / "report.html").read_bytes() == own
    succeeds("report", a, "-o", b / ".." / a.name / "report.html")


def test_a_page_of_ones_own_in_a_run_is_not_refreshed(tiny_run):
    (tiny_run / "report.html").write_bytes(MINE)
    assert "left as it was" in succeeds(*ablation(tiny_run)).stderr
    assert (tiny_run / "report.html").read_bytes() == MINE


def test_a_run_json_of_another_program_reserves_no_names(runs, tmp_path, quick_figures):
    (tmp_path / "run.json").write_text("{}")
    succeeds(*export(runs[0], "csv", tmp_path / "scores" / "heads.csv"))
    succeeds("report", runs[0].path, "-o", tmp_path / "report.html")


def test_a_runs_own_files_keep_their_permissions_and_links(tiny_run, tmp_path):
    succeeds(*ablation(tiny_run))
    (tiny_run / "run.json").chmod(0o600)
    table = (tiny_run / "ablation.csv").rename(tmp_path / "table.csv")
    (tiny_run / "ablation.csv").symlink_to(table)
    succeeds(*ablation(tiny_run, "--k", 3))
    assert mode(tiny_run / "run.json") == 0o600
    assert "probes,locos,3," in table.read_text()


@pytest.mark.parametrize("name", ["csv", "kvpress", "cite"])
def test_nothing_on_its_way_is_more_readable_than_its_target(
    name, tiny_run, tiny_folder, tmp_path, monkeypatch
):
    output, folder = Output(name, tiny_run, tiny_folder, tmp_path), tmp_path / "private"
    path, exposed, fsync = output.path(folder), set(), os.fsync
    succeeds(*output.words(path))
    for file in path.iterdir() if output.is_folder else [path]:
        file.chmod(0o600)
    write_lines(output.rows, [ROW, ROW | {"answer": "Rain."}])

    def look(descriptor):
        for file in filter(Path.is_file, folder.rglob("*")):
            if all(mode(p) & 0o044 for p in (file, *file.parents) if p.is_relative_to(folder)):
                exposed.add(file.name)
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", look)
    succeeds(*output.words(path))
    assert exposed <= {".locos-checksums"}


@pytest.mark.parametrize(
    ("good", "more"), [(0, ["--skip-bad-rows"]), (0, []), (1, []), (0, ["--overwrite"])]
)
def test_a_failed_cite_leaves_the_earlier_output(good, more, tiny_folder, tmp_path):
    rows, out, page = tmp_path / "rows.jsonl", tmp_path / "out.jsonl", tmp_path / "page.html"
    words = (
        "cite",
        tiny_folder,
        write_lines(rows, [ROW, ROW]),
        "-o",
        out,
        "--html",
        page,
        "--checker=none",
    )
    succeeds(*words)
    before = out.read_bytes(), page.read_bytes()
    write_lines(rows, [*[ROW] * good, long := ROW | {"passages": "Rain fell. " * 900}])
    assert "left as it was" in refused(*words, *more)
    assert (out.read_bytes(), page.read_bytes()) == before
    write_lines(rows, [ROW, long, ROW])
    assert locos(*words).status == 2
    assert ["error" in line for line in lines(out)] == [False, True, False]


def test_python_saves_into_a_folder_of_ones_own_on_request(tmp_path):
    small = {"length": 300, "sink": 2, "recent": 8, "trials": 2, "calibration_trials": 1}
    small |= {"budgets": 0.5, "long_reply": 2, "max_new_tokens": 2, "progress": False}
    result = api.compress(shared_model("llama"), tiny_tokenizer(), **small)
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "config.json").chmod(0o600)
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(api.InputError, match="overwrite=True"):
        result.save(tmp_path)
    result.save(tmp_path, overwrite=True)
    result.save(tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["recent_size"] == 8
    assert (mode(tmp_path / "config.json"), (tmp_path / "notes.txt").read_text()) == (0o600, "mine")


@torch.no_grad()
def test_weights_saved_over_a_checkpoint_go_only_on_request_and_wholly(
    tiny_run, tiny_folder, tmp_path
):
    out, tokens = tmp_path / "out", list(range(5, 20))
    words = "export", tiny_run, "--format", "checkpoint", "--mode", "output-zero", "-o", out
    succeeds(*words, "--k", 1)
    (out / "model.safetensors").unlink()
    model = AutoModelForCausalLM.from_pretrained(tiny_folder)
    model.save_pretrained(out, max_shard_size="50KB")
    os.utime(out / "locos_ablation.json", (0, 0))
    assert "did not write it" in refused(*words, "--k", 3)
    succeeds(*words, "--k", 3, "--overwrite")
    assert [file.name for file in out.glob("model*")] == ["model.safetensors"]
    with api.ablated(model, api.load_scores(tiny_run).top(3), mode="output-zero"):
        wanted = oracle.logits(model, tokens)
    found = oracle.logits(AutoModelForCausalLM.from_pretrained(out), tokens)
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=0)


@pytest.mark.skipif(torch.accelerator.is_available(), reason="autograd cannot fork with a GPU")
@pytest.mark.parametrize(
    "name", ["checkpoint", "csv", "kvpress", "figures", "cite-page", "explain", "check", "dry-run"]
)
def test_under_torchrun_one_process_writes_and_prints(
    name, tiny_run, tiny_folder, tmp_path, quick_figures
):
    output, folder = Output(name, tiny_run, tiny_folder, tmp_path), tmp_path / "written"
    words = {
        "check": ["check", tiny_folder],
        "dry-run": ablation(tiny_run, "--dry-run", "--top-p", 0.5),
    }.get(name, output.words(output.path(folder)))
    alone, wanted = succeeds(*words), results(folder)
    shutil.rmtree(folder, ignore_errors=True)
    first, second = faults.as_torchrun(words, tmp_path, processes=2)
    assert (first.status, second.status) == (0, 0), first.stderr + second.stderr
    assert (second.stdout, second.stderr) == ("", "")
    assert first.stdout.split()[:3] == alone.stdout.split()[:3] != []
    assert results(folder) == wanted
