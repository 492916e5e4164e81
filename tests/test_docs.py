"""The manual's examples run, and its links and options exist."""

import inspect
import json
import re
import runpy
from functools import partial
from pathlib import Path

import pytest
import torch
import typer

import locos
from locos._cli.main import app

from support.commands import succeeds
from support.tiny import tiny_model

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]


def run_examples(model_folder, *pages):
    """The names that the pages' Python blocks define, when run in order on another model."""
    names = {}
    for page in pages:
        text = (ROOT / "docs" / page).read_text(encoding="utf-8")
        text = text.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(model_folder))
        for example in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
            exec(example, names)
    return names


def held(cache):
    tensors = [x for layer in cache.layers for x in vars(layer).values() if torch.is_tensor(x)]
    return sum(x.nbytes for x in tensors if x.dtype != torch.long)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_heads_example_and_the_reference_run(tiny_folder):
    names = run_examples(tiny_folder, "heads.md", "python.md")
    curves = {(row["heads"], row["k"]) for row in names["curves"].to_table()}
    assert curves >= {("none", 0)} | {(n, k) for n in ("locos", "random") for k in (2, 5)}
    assert len(names["heads"]) == 10
    assert not names["intact"].equal(names["without"])
    explanation = names["explanation"]
    assert explanation.heads == names["heads"]
    assert "".join(explanation.answer_tokens) == explanation.answer
    assert explanation.source_sentence.strip() in re.split(r"(?<=\.) ", names["context"])
    assert names["trace"].by_step.mean() == pytest.approx(names["best"]["score"], abs=1e-5)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_cache_example_generates_with_keys_dropped(tiny_folder):
    names = run_examples(tiny_folder, "compression.md")
    assert {row["heads"] for row in names["result"].divergence()} >= {"fisher", "random"}
    model, inputs = names["model"], names["inputs"]
    full = model.generate(**inputs, max_new_tokens=6, return_dict_in_generate=True)
    assert held(names["output"].past_key_values) < 0.7 * held(full.past_key_values)


def test_the_citation_example_gives_the_documented_keys(tiny_folder, monkeypatch):
    monkeypatch.setattr(locos, "cite", partial(locos.cite, checker=None))
    names = run_examples(tiny_folder, "citations.md")
    cited, passages = names["cited"], names["passages"]
    first, second = cited["statements"]
    assert (first["text"], second["text"]) == ("Yuki keeps the key.", "It cost 40 euros.")
    source = first["sources"][0]
    assert source["text"] == passages[source["passage"]]["text"][source["start"] : source["end"]]
    page = (ROOT / "docs/citations.md").read_text(encoding="utf-8")
    assert {*cited, *first, *source} <= set(re.findall(r"`(\w+)`", page))


@torch.no_grad()
def test_the_nnsight_recipe_zeroes_the_same_heads(tmp_path):
    pytest.importorskip("nnsight", reason="The recipe needs nnsight, which is no dependency.")
    page = (ROOT / "docs/exchange.md").read_text(encoding="utf-8")
    # nnsight reads the source of its block from a file.
    (script := tmp_path / "recipe.py").write_text(re.search(r"from nnsight[^`]*", page)[0], "utf-8")
    model, inputs = tiny_model(), {"input_ids": torch.arange(300, 320)[None]}
    heads = [locos.Head(2, 3), locos.Head(0, 1), locos.Head(0, 2)]
    with locos.ablated(model, heads, "output-zero"):
        wanted = model(**inputs).logits
    names = runpy.run_path(str(script), {"model": model, "inputs": inputs, "heads": heads})
    assert names["logits"].equal(wanted)
    assert not model(**inputs).logits.allclose(wanted)


@pytest.mark.parametrize("name", locos.__all__)
def test_the_reference_has_each_public_name_with_its_arguments(name):
    page = (ROOT / "docs/python.md").read_text(encoding="utf-8")
    value = getattr(locos, name)
    if not inspect.isfunction(value) and value not in (locos.Head, locos.Detector):
        assert f"`{name}`" in page
        return
    shown = re.search(rf"^    {name}\((.*?)\)$", page, re.DOTALL | re.MULTILINE)[1]
    arguments = [each.partition("=")[0].strip() for each in shown.split(",")]
    assert [each for each in arguments if each != "*"] == [*inspect.signature(value).parameters]


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_example_takes_a_detector_to_a_plot(tiny_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["example", str(tiny_folder), "--trials", "4", "--forced"])
    names = runpy.run_path(str(ROOT / "examples/own_detector.py"))
    curves = {(row["heads"], row["k"]) for row in names["curves"].to_table()}
    assert curves == {("none", 0)} | {(n, k) for n in ("locos", "peak", "random") for k in (3, 10)}
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_notebook_goes_from_a_model_to_a_circuit(tiny_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("locos._detect.mask_learning.STEPS", 4)
    cells = json.loads((ROOT / "examples/circuit.ipynb").read_bytes())["cells"]
    assert not any(cell.get("outputs") for cell in cells)
    code = "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    code = code.replace("HuggingFaceTB/SmolLM2-135M-Instruct", tiny_folder.as_posix())
    # With only 12 heads, a larger share makes a circuit.
    code = code.replace("fraction=0.05", "fraction=0.25").replace("%matplotlib inline", "")
    code = re.sub(r'(trials"?[=:] ?)\d+', r"\g<1>4", code)
    names = {"succeeds": succeeds}
    exec(re.sub(r"(?m)^!locos (.*)", r"succeeds(*'\1'.split())", code), names)
    assert all(names[shown]._repr_html_() for shown in ("scores", "needed", "enough"))
    assert {row["mode"] for row in names["enough"].to_table()} == {"none", "keep-only"}
    assert names["needed"].paths is None
    assert names["enough"].paths.to_table()
    assert len(set(names["chances"].values())) == 4
    assert locos.load_heads("circuit.csv")[:3] == names["circuit"]
    assert {"circuit.pdf", "necessity-sufficiency.pdf"} <= {f.name for f in tmp_path.glob("*/*")}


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
