"""An exported checkpoint, loaded with plain transformers, is the ablated model."""

from typing import get_args

import pytest
import torch
from transformers import AutoModelForCausalLM

import locos
from locos._ablation import Mode
from locos._experiments import material

from support import commands
from support.tiny import save_tiny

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


@pytest.fixture(autouse=True)
def short_calibration(monkeypatch):
    monkeypatch.setattr(material, "CALIBRATION_PROMPTS", 3)


def detected(tmp_path, family):
    folder, run = save_tiny(tmp_path / "model", family), tmp_path / "run"
    commands.succeeds("detect", folder, "-o", run, "--forced", "--trials", 4)
    return folder, run


@pytest.mark.parametrize("family", CANNOT_HOLD)
@torch.no_grad()
def test_a_checkpoint_gives_the_ablated_logits_or_names_a_mode_that_works(tmp_path, family):
    folder, run = detected(tmp_path, family)
    model, tokens = AutoModelForCausalLM.from_pretrained(folder), torch.arange(300, 340)[None]
    intact = model(tokens).logits
    for mode in get_args(Mode):
        saved = tmp_path / mode
        options = ["--format", "checkpoint", "--k", 3, "--mode", mode, "-o", saved]
        result = commands.locos("export", run, *options)
        if mode in CANNOT_HOLD[family]:
            assert (result.status, saved.exists()) == (2, False)
            assert "needs a bias" in result.stderr
            assert "--mode output-zero" in result.stderr
            continue
        assert result.status == 0, result.stderr
        with locos.ablated(model, locos.load_scores(run).top(3), mode):
            expected = model(tokens).logits
        assert (expected - intact).abs().max() > 0.01
        found = AutoModelForCausalLM.from_pretrained(saved)(tokens).logits
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
        assert (saved / "tokenizer.json").exists()


def test_a_checkpoint_needs_a_selection_and_overwrites_nothing(tmp_path):
    folder, run = detected(tmp_path, "llama")
    weights = (folder / "model.safetensors").read_bytes()
    export = ["export", run, "--format", "checkpoint"]
    assert "--k" in commands.locos(*export, "-o", tmp_path / "new").stderr
    assert "already exists" in commands.locos(*export, "--k", 1, "-o", folder).stderr
    assert (folder / "model.safetensors").read_bytes() == weights
