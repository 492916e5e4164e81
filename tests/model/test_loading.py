"""Models as people load them."""

import copy
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import save_file
from torch import nn
from transformers import AutoModelForCausalLM

import locos
from locos._model.checks import verified
from locos._model.loading import Source, weights_hash

from support import by_hand, oracle
from support.tiny import randomised, save_tiny, tiny_model
from support.tiny_trials import assert_close, detect, expected

# wu takes an argmax, which rounding can move.
SMOOTH = ("locos", "attention", "dla", "locos-exact")
TOKENS = list(range(300, 330))


class PackedLinear(nn.Module):
    """Two 4-bit weights a byte, with a scale for each row."""

    def __init__(self, linear):
        super().__init__()
        scale = linear.weight.detach().abs().amax(1, keepdim=True) / 7
        levels = ((linear.weight.detach() / scale).round() + 8).to(torch.uint8)
        self.register_buffer("weight", levels[:, ::2] * 16 + levels[:, 1::2])
        self.register_buffer("scale", scale)
        self.bias = linear.bias

    def unpacked(self):
        levels = torch.stack([self.weight // 16, self.weight % 16], dim=-1).flatten(1)
        return (levels.float() - 8) * self.scale

    def forward(self, x):
        return nn.functional.linear(x, self.unpacked(), self.bias)


def assert_ablates_like(model, reference, family="llama"):
    for mode in ("query-zero", "output-zero"):
        with torch.no_grad(), locos.ablated(model, ["1-2"], mode):
            found = oracle.logits(model, TOKENS)
        with torch.no_grad(), by_hand.ablated(reference, family, [(1, 2)], mode):
            assert_close({mode: found.numpy()}, {mode: oracle.logits(reference, TOKENS).numpy()})


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 0.15), (torch.float16, 0.02)])
@pytest.mark.parametrize("family", ["llama", "gemma3", "gpt-oss", "qwen3.5"])
def test_half_precision(family, dtype, tolerance, tokenizer, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(save_tiny(tmp_path, family), dtype=dtype)
    wanted = expected(copy.deepcopy(model).float(), tokenizer)
    assert_close(detect(model, tokenizer, detectors=SMOOTH), wanted, tolerance)
    with verified(model) as engine:
        assert engine.reuses_layers == (family != "qwen3.5")


@pytest.mark.parametrize("family", ["llama", "gemma3"])
def test_layers_offloaded_to_disk(family, tokenizer, tmp_path):
    places = {"model.embed_tokens": "cpu", "model.rotary_emb": "cpu", "model.layers.0": "cpu"}
    places |= dict.fromkeys(["model.layers.1", "model.layers.2", "model.norm"], "disk")
    places["lm_head"] = "disk" if family == "llama" else "cpu"
    folder, plain = save_tiny(tmp_path / "model", family), tiny_model(family)
    model = AutoModelForCausalLM.from_pretrained(
        folder, device_map=places, offload_folder=tmp_path / "offloaded"
    )
    assert_close(detect(model, tokenizer), expected(plain, tokenizer))
    assert_ablates_like(model, plain, family)
    assert weights_hash(model) == weights_hash(plain)
    with verified(model) as engine:
        assert engine.reuses_layers
    assert model.model.layers[1].self_attn.o_proj.weight.is_meta


def test_packed_projections(tokenizer):
    model, plain = tiny_model(), tiny_model()
    for name in ["lm_head", *(f"model.layers.{i}.self_attn.o_proj" for i in range(3))]:
        packed = PackedLinear(model.get_submodule(name))
        model.set_submodule(name, packed)
        plain.get_submodule(name).weight.data = packed.unpacked()
    assert_close(detect(model, tokenizer), expected(plain, tokenizer))
    assert_ablates_like(model, plain)
    before = weights_hash(model)
    packed.weight[0, 0] ^= 1
    assert weights_hash(model) != before


@pytest.mark.filterwarnings("ignore:.*quantiz")
@pytest.mark.parametrize("layers", [(0, 1, 2), (2,)])
def test_dynamically_quantised_projections(layers, tokenizer):
    names = {f"model.layers.{layer}.self_attn.o_proj" for layer in layers}
    model = torch.ao.quantization.quantize_dynamic(tiny_model(), names)
    found = detect(model, tokenizer, detectors=SMOOTH)
    assert_close(found, expected(tiny_model(), tokenizer), 0.15)


@pytest.fixture
def adapted(tmp_path):
    base = AutoModelForCausalLM.from_pretrained(save_tiny(tmp_path / "base"))
    model = get_peft_model(base, LoraConfig(r=2, target_modules=["q_proj", "v_proj", "o_proj"]))
    return randomised_adapter(model)


def randomised_adapter(model):
    for seed, (name, module) in enumerate(model.named_modules()):
        if name.endswith(("lora_A", "lora_B")):
            randomised(module, seed)
    return model.eval()


def test_an_adapter_in_memory(adapted, tokenizer):
    merged = copy.deepcopy(adapted).merge_and_unload().requires_grad_()
    assert_close(detect(adapted, tokenizer), expected(merged, tokenizer))
    assert_ablates_like(adapted, merged)
    with adapted.disable_adapter():
        assert_close(detect(adapted, tokenizer), expected(tiny_model(), tokenizer))


def test_an_adapter_folder_uses_its_base_models_tokenizer(adapted, tokenizer, tmp_path):
    adapted.save_pretrained(tmp_path / "adapter")
    source = Source(str(tmp_path / "adapter"), device="cpu")
    wanted = expected(adapted.merge_and_unload().requires_grad_(), tokenizer)
    assert_close(detect(source.model(), source.tokenizer()), wanted)


def test_a_folder_with_a_vision_wrapper(tokenizer, tmp_path):
    model = Source(str(save_tiny(tmp_path, "mistral3-wrapper")), device="cpu").model()
    assert_close(detect(model, tokenizer), expected(tiny_model("mistral3-wrapper"), tokenizer))


def test_a_folder_that_lacks_weights_is_refused(tmp_path):
    config = save_tiny(tmp_path) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"num_hidden_layers": 4}))
    with pytest.raises(locos.InputError, match="would be left random"):
        Source(str(tmp_path), device="cpu").model()


def test_an_old_torch_is_refused_on_mps(tiny_folder, monkeypatch):
    monkeypatch.setattr(torch, "__version__", torch.torch_version.TorchVersion("2.8.0"))
    with pytest.raises(locos.InputError, match=r"Install torch 2\.12"):
        Source(str(tiny_folder), device="mps").model()


def test_pickled_weights_are_refused(tmp_path):
    (save_tiny(tmp_path) / "model.safetensors").unlink()
    torch.save(tiny_model().state_dict(), tmp_path / "pytorch_model.bin")
    with pytest.raises(locos.InputError, match="reads no pickle"):
        Source(str(tmp_path), device="cpu").model()


def translators(layers=3, hidden=32):
    generator = torch.Generator().manual_seed(0)
    shapes = {"weight": (hidden, hidden), "bias": (hidden,)}
    return {
        f"{layer}.{name}": 0.3 * torch.randn(shape, generator=generator)
        for layer in range(layers)
        for name, shape in shapes.items()
    }


@pytest.mark.parametrize(("family", "name"), [("llama", "params.pt"), ("qwen3.5", "a.safetensors")])
def test_locos_lens_reads_through_the_translators(family, name, tokenizer, tmp_path):
    model, state = tiny_model(family), translators()
    (torch.save if name == "params.pt" else save_file)(state, tmp_path / name)
    lenses = [(state[f"{i}.weight"], state[f"{i}.bias"]) for i in by_hand.attentions(model)]
    found = detect(model, tokenizer, detectors=["locos-lens"], lens=tmp_path)
    assert_close(found, expected(model, tokenizer, translators=lenses))


def test_the_authors_lens_holds_whole_matrices(tokenizer, tmp_path):
    model, state = tiny_model(), translators()
    lenses = [(state[f"{i}.weight"], state[f"{i}.bias"]) for i in range(3)]
    whole = {i: {"A": torch.eye(32) + a, "b": b} for i, (a, b) in enumerate(lenses)}
    torch.save({"translators": whole, "loss": np.float64(0.5)}, tmp_path / "translators.pt")
    found = detect(model, tokenizer, detectors=["locos-lens"], lens=tmp_path)
    assert_close(found, expected(model, tokenizer, translators=lenses))


def test_a_lens_that_holds_code_is_refused_unrun(tokenizer, tmp_path):
    class Touches:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    torch.save(translators() | {"extra": Touches()}, tmp_path / "params.pt")
    with pytest.raises(locos.InputError, match="holds code is never loaded"):
        detect(tiny_model(), tokenizer, detectors=["locos-lens"], lens=tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "content", [b"", b"not a lens", b"PK\x03\x04 cut short", b"\x80\x02c\xff\n"]
)
def test_a_damaged_lens_is_refused(content, tokenizer, tmp_path):
    (tmp_path / "params.pt").write_bytes(content)
    with pytest.raises(locos.InputError, match="not a plain file of tensors"):
        detect(tiny_model(), tokenizer, detectors=["locos-lens"], lens=tmp_path)


@pytest.mark.parametrize("size", [{"layers": 2}, {"hidden": 16}])
def test_another_models_lens_is_refused(size, tokenizer, tmp_path):
    torch.save(translators(**size), tmp_path / "params.pt")
    with pytest.raises(locos.InputError, match=r"needs 3 of shape \(32, 32\)"):
        detect(tiny_model(), tokenizer, detectors=["locos-lens"], lens=tmp_path)
