"""A model that is handed to the API comes back as it was, also after an exception."""

from contextlib import nullcontext

import pytest
import torch

import locos

from support import oracle
from support.state import state
from support.tiny import tiny_model
from support.tiny_trials import assert_close, detect, expected, rows


class InterruptionError(KeyboardInterrupt):
    pass


def in_training(family):
    model = tiny_model(family, attention_dropout=0.5).train()
    model.get_decoder().layers[1].eval()
    return model


def use(model, tokenizer):
    detect(model, tokenizer, rows()[2:])
    options = {"scope": "decode", "tokenizer": tokenizer, "calibration": ["The road was long."]}
    blinded = locos.blinded(model, ["2-1"], [0], start=1)
    with locos.ablated(model, ["0-1"], **options), blinded, torch.random.fork_rng():
        model.generate(torch.tensor([[300, 301]]), max_new_tokens=1)


@pytest.mark.parametrize("family", ["llama", "gemma3-wrapper", "gpt-oss", "qwen3.5"])
def test_after_use(family, tokenizer):
    model = in_training(family)
    before = state(model)
    use(model, tokenizer)
    assert state(model) == before


def test_after_an_interruption_at_many_points(tokenizer):
    model, calls, fatal = in_training("llama"), 0, None

    def interrupt(*_):
        nonlocal calls
        calls += 1
        if calls == fatal:
            raise InterruptionError

    model.model.layers[2].self_attn.o_proj.register_forward_hook(interrupt)
    use(model, tokenizer)
    for fatal in range(calls, 0, -3):
        model.lm_head.weight.data[0, 0] += 1  # So that it is verified again.
        calls, before = 0, state(model)
        with pytest.raises(InterruptionError):
            use(model, tokenizer)
        assert state(model) == before, f"interrupted in call {fatal}"


@pytest.mark.parametrize("fails", [False, True])
def test_after_an_ablated_block(fails):
    model, tokens = tiny_model(), list(range(300, 320))
    before, intact = state(model), oracle.logits(model, tokens)
    outcome = pytest.raises(ZeroDivisionError) if fails else nullcontext()
    with outcome, locos.ablated(model, ["0-1"], "output-zero"):
        assert not oracle.logits(model, tokens).equal(intact)
        assert 1 / (not fails)
    assert state(model) == before
    assert oracle.logits(model, tokens).equal(intact)


def test_a_model_in_training_is_measured_without_dropout(tokenizer):
    assert_close(detect(in_training("llama"), tokenizer), expected(tiny_model(), tokenizer))
