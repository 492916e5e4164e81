"""Models with random weights, which need no download, and requests of set lengths."""

import random

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from locos._model.answering import Request

_SIZES = (
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "hidden_size",
    "intermediate_size",
    "vocab_size",
)
SHAPES = {
    "tiny": ("llama", (3, 4, 2, 16, 32, 48, 4096)),
    "tiny-hybrid": ("qwen3_5_text", (4, 4, 2, 16, 32, 48, 4096)),
    # Gemma-3's window and pattern of layers, with a cache that outweighs the activations.
    "gemma-3": ("gemma3_text", (18, 4, 4, 128, 128, 256, 4096)),
    "qwen3-8b": ("qwen3", (36, 32, 8, 128, 4096, 12288, 151936)),
    "qwen3-32b": ("qwen3", (64, 64, 8, 128, 5120, 25600, 151936)),
}
_MORE = {
    "tiny-hybrid": {f"linear_{name}": 8 for name in ("key_head_dim", "value_head_dim")},
    "gemma-3": {"sliding_window": 1024},
}


def config_of(shape):
    kind, sizes = SHAPES[shape]
    settings = dict(zip(_SIZES, sizes, strict=True)) | _MORE.get(shape, {})
    return AutoConfig.for_model(kind, max_position_embeddings=40960, **settings)


def model_of(name, device="cpu", dtype="float32"):
    """One of ``SHAPES``, or else a saved model."""
    if name not in SHAPES:
        return AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(device)
    torch.manual_seed(0)
    with torch.device(device):
        return AutoModelForCausalLM.from_config(config_of(name), dtype=getattr(torch, dtype)).eval()


def prompts_of(count, length, seed=0):
    rng = random.Random(seed)
    return [tuple(rng.choices(range(100, 4000), k=length)) for _ in range(count)]


def request_of(prompt, reply_tokens, sampling=None):
    def stop_test():
        endings = iter([None] * (reply_tokens - 1) + ["limit"])
        return lambda _token: next(endings)

    return Request(prompt, (), stop_test, sampling=sampling)
