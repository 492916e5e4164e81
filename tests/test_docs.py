"""The manual's examples run, and its links and options exist."""

import re
import runpy
from pathlib import Path

import pytest
import typer

from locos._cli.main import app

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_python_examples_run(tiny_folder, tiny_run, monkeypatch):
    monkeypatch.chdir(tiny_run.parent)
    page = (ROOT / "docs/python.md").read_text(encoding="utf-8")
    page = page.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(tiny_folder))
    names = {}
    for example in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(example, names)
    assert len(names["heads"]) == 10
    assert not names["intact"].equal(names["without"])
    explanation = names["explanation"]
    assert explanation.heads == names["heads"]
    assert "".join(explanation.answer_tokens) == explanation.answer
    assert explanation.source_sentence.strip() in re.split(r"(?<=\.) ", names["context"])
    assert names["trace"].by_step.mean() == pytest.approx(names["best"]["score"], abs=1e-5)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_example_takes_a_detector_to_a_plot(tiny_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["example", str(tiny_folder), "--trials", "4", "--forced"])
    names = runpy.run_path(str(ROOT / "examples/own_detector.py"))
    curves = {(row["heads"], row["k"]) for row in names["curves"].to_table()}
    assert curves == {("none", 0)} | {(n, k) for n in ("locos", "peak", "random") for k in (3, 10)}
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\((?!http)([^)]+)\)", page.read_text(encoding="utf-8")):
        name, _, anchor = target.partition("#")
        file = page.parent / name if name else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.+)", file.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_take_the_options_that_are_shown(page):
    commands = typer.main.get_command(app).commands
    text = page.read_text(encoding="utf-8").replace("\\\n", " ")
    for name, words in re.findall(rf"locos ({'|'.join(commands)}) ([^`#\n]*)", text):
        known = {flag for option in commands[name].params for flag in option.opts} | {"--help"}
        own = re.sub(r"--serve '.*?'", "--serve", words)
        assert set(re.findall(r"--[a-z-]+", own)) <= known, f"locos {name} {words}"
