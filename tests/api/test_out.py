"""``out=``: calls from Python make and extend run folders that the command accepts."""

from contextlib import contextmanager

import numpy as np
import pytest
import torch
from accelerate import cpu_offload
from filelock import FileLock
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

import locos
from locos._model.engine import Engine

from support.commands import ablation, computed, manifest, refused, results, succeeds, table
from support.patterns import pattern
from support.quantised import save_fp8
from support.tiny import shared_model, tiny_model, tiny_tokenizer
from support.tiny_trials import rows

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
TOKENIZER = tiny_tokenizer()
QUIET = {"progress": False, "max_new_tokens": 2}
# The settings of ``tiny_run``.
DETECTION = {"trials": 12, "lengths": 400, "forced": True, **QUIET}
SMALL = {"k": 2, "trials": 4, "draws": 1, "mode": "output-zero", **QUIET}


def detect(model=None, *args, **options):
    return locos.detect(model or shared_model(), TOKENIZER, *args, **DETECTION | options)


def evaluate(*args, model=None, **options):
    return locos.evaluate(model or shared_model(), TOKENIZER, *args, **SMALL | options)


def values(evaluation):
    return {(r["task"], r["heads"], r["k"], r["metric"]): r["value"] for r in evaluation.to_table()}


def test_a_detection_is_the_commands(tiny_folder, tiny_run, tmp_path):
    model, run = AutoModelForCausalLM.from_pretrained(tiny_folder), tmp_path / "new"
    scores = detect(model, out=run)
    np.testing.assert_array_equal(locos.load_scores(run).values, scores.values)
    ours, theirs = results(run), results(tiny_run)
    assert ours | {"run.json": b""} == theirs | {"run.json": b""}
    assert manifest(run)["model"] == manifest(tiny_run)["model"]

    evaluate(scores, model=model, controls="random", out=run)
    assert not computed(succeeds(*ablation(run)), "Ablating")
    succeeds("export", run, "--format", "qrhead", "--k", 3, "-o", tmp_path / "heads.yaml")
    assert locos.load_heads(tmp_path / "heads.yaml") == scores.top(3)


def test_a_detection_resumes_and_grows(tiny_run, monkeypatch):
    assert detect(detectors="locos-exact", out=tiny_run).detector == "locos-exact"
    monkeypatch.setattr(Engine, "observe", lambda *_: pytest.fail("A stored trial was scored."))
    assert detect(out=tiny_run).detector == "locos"


def test_an_interrupted_evaluation_goes_on(tmp_path, monkeypatch):
    def interrupt(reply, row):
        raise KeyboardInterrupt

    arguments = ["0-1", "2-2"], rows()
    wanted = evaluate(*arguments, grade=lambda reply, row: "e" in reply)
    with pytest.raises(KeyboardInterrupt):
        evaluate(*arguments, grade=interrupt, out=tmp_path)
    monkeypatch.setattr(Engine, "sweep", lambda *_: pytest.fail("A stored reply was computed."))
    found = evaluate(*arguments, grade=lambda reply, row: "e" in reply, out=tmp_path)
    assert [*values(found).values()] == [*values(wanted).values()]


def test_evaluations_add_up_and_each_returns_its_own(tiny_run):
    scores, listed = locos.load_scores(tiny_run), ["2-1", "0-0"]
    rankings = {"locos": scores, "renamed": scores["dla"], "listed": listed}
    first = evaluate(rankings, out=tiny_run)
    assert values(first) == pytest.approx(
        values(evaluate(rankings))
        | {key: value for key, value in values(first).items() if key[-1] == "contribution"},
        abs=1e-4,
    )
    succeeds("report", tiny_run)
    second = evaluate(listed, rows(), controls="random", out=tiny_run)
    assert values(second) == pytest.approx(values(evaluate(listed, rows(), controls="random")))
    assert second.difference("heads", "random", 2)["n"] == len(rows())
    assert {key[1] for key in values(evaluate(k=None, out=tiny_run))} == {"none"}
    assert (first.overlap, second.overlap) == (0, 0)
    stored = {(r["task"], r["heads"]) for r in table(tiny_run / "ablation.csv")}
    assert stored == {key[:2] for key in values(first) | values(second)}

    page = (tiny_run / "report.html").read_text(encoding="utf-8")
    assert "locos.evaluate" in page
    assert "To reproduce" not in page
    assert "--tasks rows" not in page


def test_an_evaluation_makes_a_run_of_its_own(tiny_original, tiny_folder, tmp_path):
    scores, run, bare = locos.load_scores(tiny_original), tmp_path / "new", tmp_path / "bare"
    with pytest.raises(locos.InputError, match="neither a file"):
        evaluate({"mine": scores["wu"]}, "no such task", seed=3, out=run)
    named = {"mine": scores, "../a name": scores["dla"]}
    assert values(evaluate(named, out=run)) == pytest.approx(values(evaluate(named)))
    np.testing.assert_array_equal(locos.load_scores(run).values, scores.values)
    assert "--model" in refused("ablate", run)
    succeeds(*ablation(run, "--heads", "mine", "--k", 1, "--model", tiny_folder))
    assert "evaluate made" in refused("compare", run, tiny_folder)

    for name, heads in {"a": ["0-1", "0-2"], "b": ["2-1", "2-2"]}.items():
        evaluate({name: heads}, rows(), out=bare)
    controls = {row["heads"] for row in table(bare / "ablation.csv")}
    assert controls == {"none", "a", "b", "random", "layer-random", "layer-random:b"}
    with pytest.raises(locos.InputError, match="evaluate made it"):
        locos.load_scores(bare, "locos")
    shown = succeeds("report", tiny_original, run, bare, "-o", tmp_path / "page.html").stdout
    assert "given to locos.evaluate" in shown
    assert "locos detect 'unnamed" not in shown
    assert "No trial passed" not in shown
    with pytest.raises(locos.InputError, match="evaluate made"):
        detect(out=run)


def test_a_function_that_changes_is_run_again(tmp_path):
    for sign in (1, -1):
        own = locos.Detector(lambda view, sign=sign: sign * torch.arange(1.0, 5), "mine")
        scores = detect(None, rows(), own, lengths=None, out=tmp_path)
        assert scores.values[0] == sign
    for k, verdict in ((1, True), (2, False)):
        evaluate(scores, k=k, grade=lambda reply, row, verdict=verdict: verdict, out=tmp_path)
    graded = (row for row in table(tmp_path / "ablation.csv") if row["metric"] == "accuracy")
    assert {(r["k"], float(r["value"])) for r in graded} == {("0", 0), ("1", 0), ("2", 0)}


def test_what_would_mix_results_is_refused_and_changes_nothing(tiny_run):
    scores, edited = locos.load_scores(tiny_run), tiny_model()
    edited.model.layers[0].self_attn.o_proj.weight.data[:, :16] = 0
    evaluate({"mine": ["0-1", "0-2"]}, rows(), out=tiny_run)
    before, out = results(tiny_run), {"out": tiny_run}
    for attempt, cause in (
        (lambda: detect(edited, **out), "model weights"),
        (lambda: evaluate(scores, model=edited, **out), "model weights"),
        (lambda: detect(seed=1, **out), "seed: the run has 0"),
        (lambda: evaluate(scores, lengths=300, **out), "lengths: the run has 400"),
        (lambda: evaluate({"locos": scores["dla"]}, **out), "Rename"),
        (lambda: evaluate({"atp": ["0-1", "0-2"]}, **out), "Rename"),
        (lambda: evaluate({"mine": ["0-2", "0-1"]}, **out), "mine has changed"),
        (lambda: evaluate(scores, rows()[1:], **out), "rows has changed"),
        (lambda: detect(out=tiny_run.parent), "not a locos run"),
    ):
        with pytest.raises(locos.InputError, match=cause):
            attempt()
    with FileLock(tiny_run / ".lock"), pytest.raises(locos.InputError, match="Another locos"):
        detect(**out)
    assert results(tiny_run) == before


@pytest.mark.parametrize("kind", ["offloaded", "fp8"])
def test_what_loading_does_to_a_model_is_no_change(kind, tiny_folder, tmp_path):
    folder = save_fp8(tmp_path / "model")[0] if kind == "fp8" else tiny_folder
    model, run = AutoModelForCausalLM.from_pretrained(folder), tmp_path / "run"
    model = model if kind == "fp8" else cpu_offload(model, "cpu")
    evaluate(detect(model, rows(), lengths=None, out=run), model=model, controls="random", out=run)
    assert not computed(succeeds(*ablation(run)), "Ablating")


@contextmanager
def patched(model):
    model.model.layers[0].mlp.forward = lambda states: 0 * states
    yield


def test_a_change_that_the_hashes_would_miss_is_refused(tmp_path):
    folder, run = pattern(tmp_path, tiny_model()), tmp_path / "run"
    adapter = LoraConfig(target_modules=["v_proj"])
    for change in (
        lambda model: locos.ablated(model, "0-1", "output-zero"),
        lambda model: locos.scaled(model, "0-1", 2),
        lambda model: locos.blinded(model, "0-1", [1]),
        lambda model: locos.compressed(model, folder, keep=0.5),
        lambda model: model.model.norm.register_forward_hook(lambda *_: None),
        lambda model: get_peft_model(model, adapter).disable_adapter(),
        lambda model: torch.autocast("cpu"),
        patched,
    ):
        with change(model := tiny_model()), pytest.raises(locos.InputError, match="out= cannot"):
            detect(model, out=run)
    assert not run.exists()
