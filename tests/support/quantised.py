"""FP8 checkpoints as llm-compressor writes them, in the compressed-tensors format."""

import pytest
import torch

from support.tiny import tiny_model, tiny_tokenizer

MLPS, ALL = ["re:.*mlp.*_proj"], ["Linear"]


@torch.no_grad()
def save_fp8(folder, targets=ALL, scheme="FP8_DYNAMIC", model=None, tokenizer=None):
    """Returns the folder, and an ordinary model that holds the rounded weights."""
    quantization = pytest.importorskip("compressed_tensors.quantization")
    from compressed_tensors import ModelCompressor

    model, plain = model or tiny_model(), model or tiny_model()
    groups = {"fp8": quantization.preset_name_to_scheme(scheme, targets)}
    config = quantization.QuantizationConfig(config_groups=groups, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    for name, module in model.named_modules():
        if hasattr(module, "weight_scale"):
            largest = module.weight.abs().amax(1, keepdim=True)
            scale = (largest if module.weight_scale.ndim > 1 else largest.max()) / 448
            module.weight_scale.copy_(scale)
            rounded = (module.weight / scale).to(torch.float8_e4m3fn).to(scale) * scale
            plain.get_submodule(name).weight.copy_(rounded)
        if hasattr(module, "input_scale"):
            module.input_scale.fill_(64 / 448)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    (tokenizer or tiny_tokenizer()).save_pretrained(folder)
    return folder, plain
