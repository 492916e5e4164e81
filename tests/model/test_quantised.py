"""Gradients through quantised models are right, or refused."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM

import locos

from support import commands
from support.quantised import ALL, MLPS, save_fp8
from support.tiny import tiny_model
from support.tiny_trials import assert_close, detect, rows

PASSAGES = ["It rained all week. Noor keeps the key.", "The road was closed. Omar has a boat."]
SMALL = {"length": 420, "trials": 2, "calibration_trials": 2, "long_reply": 2, "budgets": 0.5}
SMALL |= {"bits": 16, "sink": 2, "recent": 8, "progress": False}


def sources(model, tokenizer):
    (statement,) = locos.cite(
        model, tokenizer, PASSAGES, "Who has it?", "Noor does.", checker=None
    )["statements"]
    return {source["text"]: source["score"] for source in statement["sources"]}


@pytest.mark.parametrize(
    ("targets", "scheme", "dtype"),
    [(MLPS, "FP8_DYNAMIC", "float32"), (ALL, "FP8_DYNAMIC", "bfloat16"), (ALL, "FP8", "float32")],
)
def test_fp8_is_cited_as_its_rounded_weights_are(targets, scheme, dtype, tokenizer, tmp_path):
    folder, plain = save_fp8(tmp_path, targets, scheme)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    # Rounding the activations to three bits moves a tiny model this far.
    assert sources(model, tokenizer) == pytest.approx(sources(plain, tokenizer), rel=0.2)


def test_fp8_passes_the_check_and_is_compressed(tokenizer, tmp_path):
    folder, plain = save_fp8(tmp_path / "model")
    assert commands.succeeds("check", folder, "--device", "cpu", "--json").json()["passed"]
    model = AutoModelForCausalLM.from_pretrained(folder)
    found, wanted = (locos.compress(each, tokenizer, **SMALL) for each in (model, plain))
    kls = [max(row["kl"] for row in each.divergence()) for each in (found, wanted)]
    assert kls[0] == pytest.approx(kls[1], rel=0.5)
    prompt = torch.arange(300, 340)[None]
    with locos.compressed(model, found, keep=0):
        cache = model.generate(prompt, max_new_tokens=2, return_dict_in_generate=True)
    assert cache.sequences.shape == (1, 42)


class WithoutBackward(torch.nn.Module):
    """As a kernel that autograd does not see."""

    def __init__(self, linear):
        super().__init__()
        self.in_features, self.packed, self.bias = linear.in_features, linear.weight, linear.bias

    @torch.no_grad()
    def forward(self, x):
        return torch.nn.functional.linear(x, self.packed, self.bias)


def test_a_projection_with_no_backward_pass_gets_that_of_its_matrix(tokenizer):
    model, plain = tiny_model(), tiny_model()
    for name, module in plain.named_modules():
        if name.endswith("_proj"):
            model.set_submodule(name, WithoutBackward(module))
    assert sources(model, tokenizer) == pytest.approx(sources(plain, tokenizer), rel=1e-3)
    names = "locos-total", "atp"
    assert_close(*(detect(each, tokenizer, detectors=names) for each in (model, plain)), 1e-3)


def rounding(module):
    module.register_forward_pre_hook(lambda _, args: (args[0] * 64).round() / 64)


def detaching(module):
    module.register_forward_hook(lambda *call: call[-1].detach())


def halving(module):
    module.register_forward_hook(lambda *call: (call[-1] + call[-1].detach()) / 2)


@pytest.mark.parametrize(
    ("fault", "part", "dtype"),
    [
        (detaching, "mlp", torch.float32),
        (detaching, "self_attn.k_proj", torch.bfloat16),
        (detaching, "mlp.act_fn", torch.bfloat16),
        (rounding, "mlp.up_proj", torch.bfloat16),
        (halving, "post_attention_layernorm", torch.float32),
    ],
)
def test_a_wrong_gradient_is_refused_by_all_that_rest_on_one(fault, part, dtype, tokenizer):
    model, name = tiny_model().to(dtype), f"model.layers.1.{part}"
    fault(model.get_submodule(name))
    for job in (
        lambda: sources(model, tokenizer),
        lambda: locos.compress(model, tokenizer, **SMALL),
        lambda: detect(model, tokenizer, rows()[2:], ["atp"]),
        lambda: detect(model, tokenizer, rows()[2:], ["locos-total"]),
        lambda: detect(model, tokenizer, rows()[2:], ["locos-joint-output-zero"]),
    ):
        with pytest.raises(locos.UnsupportedModelError, match=f"gradient of {name} does not"):
            job()
    assert detect(model, tokenizer, rows()[2:], ["locos"])["locos"].any()


def test_a_forward_that_switches_gradients_off_is_refused(tokenizer):
    model = tiny_model()
    model.forward = torch.no_grad()(model.forward)
    with pytest.raises(locos.UnsupportedModelError, match="switches them off"):
        sources(model, tokenizer)


def test_a_quantised_kv_cache_is_refused_with_a_remedy_that_works(tokenizer, tmp_path):
    folder, plain = save_fp8(tmp_path)
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"]["kv_cache_scheme"] = {"num_bits": 8, "type": "float"}
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(locos.UnsupportedModelError, match="kv_cache_scheme to null"):
        sources(AutoModelForCausalLM.from_pretrained(folder), tokenizer)
    config["quantization_config"]["kv_cache_scheme"] = None
    (folder / "config.json").write_text(json.dumps(config))
    found = sources(AutoModelForCausalLM.from_pretrained(folder), tokenizer)
    assert found == pytest.approx(sources(plain, tokenizer), rel=0.2)


def test_a_backward_pass_saves_nothing_for_the_weights(tokenizer):
    model, wanted = tiny_model(), []
    model.model.layers[0].mlp.up_proj.register_forward_hook(
        lambda _, args, output: wanted.append(output.requires_grad and not args[0].requires_grad)
    )
    model.model.embed_tokens.register_forward_hook(lambda *c: wanted.append(c[-1].requires_grad))
    sources(model, tokenizer)
    assert wanted
    assert not any(wanted)
    assert all(weight.requires_grad for weight in model.parameters())
