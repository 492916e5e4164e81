"""What a model's cache holds, and what its forward passes cost on this machine."""

import time
from dataclasses import dataclass

import torch

from locos._errors import InputError, UnsupportedModelError
from locos._model.attention.kernels import wide_products
from locos._model.attention.tap import Layout
from locos._model.decoding.engine import Engine
from locos._model.decoding.memory import ON_ACCELERATOR, ON_CPU
from locos._model.loading import Source, auto_class
from locos._model.structure.tracing import sample_tokens
from locos._trials.packing import Room

# What a whole forward pass achieves, against a bare matrix product.
_EFFICIENCY = 0.7
_SECONDS_A_LAYER = 4e-4


def windows(engine: Engine) -> dict[int, int | None]:
    """For each attention layer, the most tokens that its cache keeps; None for no limit."""
    tokens = sample_tokens(engine.tap.model, 2)
    _, cache = engine.tap.forward(tokens, None, Layout(torch.arange(len(tokens))))
    found = {}
    for layer in engine.anatomy.layers:
        held = cache.layers[layer.index] if layer.index < len(cache.layers) else None
        keys, values = getattr(held, "keys", None), getattr(held, "values", None)
        per_token = layer.kv_heads * layer.kv_bytes
        if keys is None or values is None or keys.nbytes + values.nbytes != per_token * len(tokens):
            raise UnsupportedModelError(
                f"In layer {layer.index} the heads share what is cached (latent attention, or "
                "another layer's cache), so shortening one head's cache would save nothing."
            )
        window = getattr(held, "sliding_window", None)
        found[layer.index] = window and window - 1
    return found


@dataclass(frozen=True)
class Cost:
    """Worked out from the config and a short timing of the device; no weights are loaded."""

    heads: int
    weight_bytes: int
    cache_bytes_per_token: int
    seconds_per_token: float
    seconds_per_token_pair: float
    seconds_per_step: float
    room: Room

    @classmethod
    def of(cls, source: Source) -> "Cost":
        config = source.config()
        if config is None:
            raise InputError("--dry-run needs a config; give it the adapter's base model.")
        device, dtype = source.placement()
        dtype = dtype if isinstance(dtype, torch.dtype) else config.dtype or torch.float32
        with torch.device("meta"):
            model = auto_class(config).from_config(
                config, trust_remote_code=source.trust_remote_code
            )
        text = config.get_text_config(decoder=True)
        layers, heads = text.num_hidden_layers, getattr(text, "num_attention_heads", 0)
        if not heads:
            raise UnsupportedModelError(f"{source.name} has no attention heads.")
        width = getattr(text, "head_dim", None) or text.hidden_size // heads
        kv_heads = getattr(text, "num_key_value_heads", None) or heads
        used = getattr(text, "num_experts_per_tok", None) or 1
        # Experts are stacked along a third axis, and a token uses only some.
        active = sum(
            p.numel() * (min(used / len(p), 1) if p.ndim == 3 else 1)
            for p in model.get_decoder().parameters()
        )
        embeddings = model.get_input_embeddings().weight.numel()
        flops, bandwidth = _speeds(device, dtype)
        return cls(
            heads=layers * heads,
            weight_bytes=model.num_parameters() * dtype.itemsize,
            cache_bytes_per_token=2 * layers * kv_heads * width * dtype.itemsize,
            seconds_per_token=2 * (active - embeddings) / flops,
            seconds_per_token_pair=4 * layers * heads * width / flops,
            seconds_per_step=active * dtype.itemsize / bandwidth + layers * _SECONDS_A_LAYER,
            room=ON_CPU if device == "cpu" else ON_ACCELERATOR,
        )


def _speeds(device: str, dtype: torch.dtype) -> tuple[float, float]:
    """Operations a second on many rows, and bytes of weights read a second on a few."""
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    width = 4096 if device == "cpu" else 16384
    weights = torch.ones(width, width, device=device, dtype=dtype)
    layer = torch.nn.Linear(width, width, bias=False, device="meta")
    layer.weight = torch.nn.Parameter(weights)

    def seconds(rows: int) -> float:
        inputs = weights[:rows].clone()
        timings = []
        for _ in range(3):
            started = time.perf_counter()
            float(layer(inputs)[0, 0])
            timings.append(time.perf_counter() - started)
        return min(timings) / _EFFICIENCY

    with wide_products(layer), torch.no_grad():
        return 2 * 256 * weights.numel() / seconds(256), weights.nbytes / seconds(4)
