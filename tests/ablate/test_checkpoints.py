"""An exported checkpoint, loaded with plain transformers, is the ablated model."""

import json
import multiprocessing
from contextlib import nullcontext
from typing import get_args

import pytest
import torch
from transformers import AutoModelForCausalLM

import locos
from locos._model.checkpoint import write_checkpoint
from locos._model.checks import verified
from locos._names import Ablation, Mode

from support import by_hand, commands, faults, oracle
from support.tiny import save_tiny, shared_model, tiny_model, tiny_tokenizer

# The modes for which a family has no bias, and no switch that adds one.
CANNOT_HOLD = {
    "llama": [],
    "qwen2": ["output-mean"],
    "mistral": ["query-mean", "output-mean"],
    "olmo2": ["query-mean"],
    "gpt2": [],
    "gpt-neox": [],
    "qwen3-next": [],
}
HEADS = (locos.Head(0, 1), locos.Head(0, 2), locos.Head(2, 3))
TOKENS = list(range(300, 340))


def write(model, ablation, path, means=None):
    with verified(model) as engine:
        return write_checkpoint(engine, tiny_tokenizer(), ablation, lambda: means, {}, path)


def some_means(family, mode):
    """By head, and by layer."""
    means = by_hand.means(shared_model(family), family, mode, [TOKENS[::-3]])
    return means, {layer: torch.stack([means[layer, h] for h in range(4)]) for layer in (0, 2)}


@pytest.mark.filterwarnings("ignore:The mean is stored as a bias")
@pytest.mark.parametrize("family", CANNOT_HOLD)
@torch.no_grad()
def test_a_checkpoint_gives_the_ablated_logits_or_names_a_mode_that_works(tmp_path, family):
    plain = shared_model(family)
    for mode in get_args(Mode):
        saved, (by_head, by_layer) = tmp_path / mode, some_means(family, mode)
        if mode in CANNOT_HOLD[family]:
            with pytest.raises(locos.InputError, match=r"needs a bias.*\n.*--mode output-zero"):
                write(plain, Ablation(HEADS, mode), saved, by_layer)
            assert not saved.exists()
            continue
        write(tiny_model(family), Ablation(HEADS, mode), saved, by_layer)
        with by_hand.ablated(plain, family, HEADS, mode, by_head):
            wanted = oracle.logits(plain, TOKENS)
        assert (wanted - oracle.logits(plain, TOKENS)).abs().max() > 0.01
        found = oracle.logits(AutoModelForCausalLM.from_pretrained(saved), TOKENS)
        torch.testing.assert_close(found, wanted, atol=1e-4, rtol=0)


@pytest.mark.filterwarnings("error:The mean is stored as a bias")
@pytest.mark.parametrize(
    ("family", "mode", "warning"),
    [
        ("qwen3", "output-mean", "vLLM drops that bias.*query-mean, query-zero and output-zero"),
        ("olmo3", "output-mean", "vLLM may drop that bias.*In vLLM, query-zero and output-zero"),
        ("qwen3", "query-mean", None),
        ("gemma3", "output-mean", None),
    ],
)
def test_a_mean_that_a_serving_engine_would_lose_is_warned_of(tmp_path, family, mode, warning):
    with pytest.warns(match=warning) if warning else nullcontext():
        write(tiny_model(family), Ablation(HEADS, mode), tmp_path, some_means(family, mode)[1])


def test_a_vision_wrapper_keeps_its_processor(tmp_path):
    folder = save_tiny(tmp_path / "model", "gemma3-wrapper")
    (folder / "preprocessor_config.json").write_text('{"image_seq_length": 4}')
    model = AutoModelForCausalLM.from_pretrained(folder)
    write(model, Ablation(HEADS, "output-zero"), tmp_path / "ablated")
    assert (tmp_path / "ablated/preprocessor_config.json").read_text() == '{"image_seq_length": 4}'


@torch.no_grad()
def test_the_command_bakes_the_runs_mean_into_olmos_raw_query(tmp_path):
    folder, run, saved = save_tiny(tmp_path / "model", "olmo3"), tmp_path / "run", tmp_path / "out"
    commands.succeeds("detect", folder, "-o", run, "--forced", "--trials", 4, "--lengths", 200)
    export = ["export", run, "--format", "checkpoint", "--k", 3, "-o", saved]
    assert "Add --raw-query" in commands.locos(*export).stderr
    assert "vLLM may drop" in commands.succeeds(*export, "--raw-query").stderr
    model, heads = AutoModelForCausalLM.from_pretrained(folder), locos.load_scores(run).top(3)
    with locos.ablated(model, heads, calibration=run, isolate=False):
        wanted = oracle.logits(model, TOKENS)
    found = oracle.logits(AutoModelForCausalLM.from_pretrained(saved), TOKENS)
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=0)
    assert json.loads((saved / "locos_ablation.json").read_text())["mode"] == "query-mean+raw"
    assert (saved / "tokenizer.json").exists()


def test_a_checkpoint_needs_a_selection_and_overwrites_nothing(tiny_folder, tiny_run, tmp_path):
    weights = (tiny_folder / "model.safetensors").read_bytes()
    export = ["export", tiny_run, "--format", "checkpoint"]
    assert "--k" in commands.refused(*export, "-o", tmp_path / "new")
    assert "is used by this command" in commands.refused(*export, "--k", 1, "-o", tiny_folder)
    assert (tiny_folder / "model.safetensors").read_bytes() == weights


def test_a_killed_exports_copy_is_removed_and_a_running_ones_is_not(tmp_path):
    fork, ablation = multiprocessing.get_context("fork"), Ablation(HEADS, "output-zero")
    saved, released = fork.Event(), fork.Event()

    def export_until_the_weights_are_saved():
        model = tiny_model()
        save = model.save_pretrained
        model.save_pretrained = lambda to: (
            save(to),
            saved.set(),
            released.wait(300),
            faults.kill(),
        )
        write(model, ablation, tmp_path / "first")

    process = fork.Process(target=export_until_the_weights_are_saved)
    process.start()
    try:
        assert saved.wait(300)
        write(tiny_model(), ablation, tmp_path / "second")
    finally:
        released.set()
        process.join()
    assert len(list(tmp_path.glob(".*/*/model.safetensors"))) == 1
    write(tiny_model(), ablation, tmp_path / "first")
    assert sorted(entry.name for entry in tmp_path.iterdir()) == ["first", "second"]
