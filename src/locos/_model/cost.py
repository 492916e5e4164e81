"""Estimating the time and memory of a model's forward passes on this machine, for --dry-run."""

import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

import torch
from transformers import DynamicCache

from locos._errors import InputError, UnsupportedModelError
from locos._heads import Shape
from locos._model.decoding import capacity
from locos._model.engine import batch_limits, free_bytes
from locos._model.kernels import wide_products
from locos._model.loading import Source, auto_class
from locos._text.batching import LONG_REPLY, BatchLimits, make_batches, unique_tokens

# The speed of a whole forward pass, relative to a bare matrix product.
_EFFICIENCY = 0.7
# The fixed overhead of a layer in a decode step.
_LAYER_SECONDS = 4e-4


class Effort(NamedTuple):
    """What it takes to prefill some prompts once, and to decode them."""

    tokens: int
    reading_seconds: float
    # One decode step of every batch, however few of its replies are still going.
    step_seconds: float
    # One more token at the end of one prompt.
    token_seconds: float
    # How many sets of heads fit one batch, if they share its contexts.
    sets_at_once: int
    cache_bytes: int
    # Whether a sweep can skip the layers below an ablation.
    reuses_layers: bool


@dataclass(frozen=True)
class Cost:
    """Worked out from the config and a short timing of the device; no weights are loaded."""

    shape: Shape
    weight_bytes: int
    # For each layer that caches keys, the most tokens that it keeps.
    windows: tuple[int, ...]
    bytes_per_layer_token: int
    seconds_per_token: float
    seconds_per_token_pair: float
    seconds_per_step: float
    seconds_per_byte: float
    limits: BatchLimits

    def effort(self, prompts: Sequence[tuple[int, ...]], reply: int, *, sweeps: bool) -> Effort:
        """A sweep prefills each batch anew. Otherwise a prefix that batches share stays cached."""
        batches = make_batches(prompts, self.limits if sweeps else self.limits.for_replies(reply))
        sizes = [unique_tokens([prompts[i] for i in members]) for members in batches]
        new_tokens = sum(sizes) if sweeps else unique_tokens(prompts)
        lengths = [*map(len, prompts)]
        # Tokens after a shared prefix come late in their prompts, and so attend to more keys.
        keys = fmean(lengths) * (1 - new_tokens / sum(lengths) / 2)
        per_token = self.seconds_per_token + keys * self.seconds_per_token_pair
        kv_bytes, is_long = self.cache_bytes(max(sizes)), reply >= LONG_REPLY
        passes, step_bytes = float(len(batches)), sum(map(self.cache_bytes, sizes))
        if is_long:
            # Each long reply gets a row of a batched cache, as long as the longest.
            row = self.cache_bytes(capacity(max(lengths) + reply))
            rows = max(min(self.limits.prompts, self.limits.reply_bytes // row), 1)
            passes = max(len(prompts) / rows, 1 if sweeps else passes)
            kv_bytes, step_bytes = kv_bytes + min(rows, len(prompts)) * row, len(prompts) * row
        step = passes * self.seconds_per_step + step_bytes * self.seconds_per_byte
        return Effort(
            tokens=new_tokens,
            reading_seconds=new_tokens * per_token,
            step_seconds=step,
            token_seconds=self.seconds_per_token + fmean(lengths) * self.seconds_per_token_pair,
            sets_at_once=max(self.limits.prompts // max(map(len, batches)), 1),
            cache_bytes=kv_bytes,
            reuses_layers=not is_long or len(batches) <= 1,
        )

    def cache_bytes(self, tokens: int) -> int:
        return self.bytes_per_layer_token * sum(min(tokens, window) for window in self.windows)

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
        cached = [layer for layer in DynamicCache(config=config).layers if hasattr(layer, "keys")]
        windows = tuple(getattr(layer, "sliding_window", sys.maxsize) for layer in cached)
        windows = windows or (sys.maxsize,) * layers
        weights = model.num_parameters() * dtype.itemsize
        token_bytes = 2 * kv_heads * width * dtype.itemsize
        free = (_free_bytes(device) - weights) // (token_bytes * len(windows))
        return cls(
            shape=Shape((heads,) * layers, (kv_heads,) * layers),
            weight_bytes=weights,
            windows=windows,
            bytes_per_layer_token=token_bytes,
            seconds_per_token=2 * (active - embeddings) / flops,
            seconds_per_token_pair=4 * layers * heads * width / flops,
            seconds_per_step=active * dtype.itemsize / bandwidth + layers * _LAYER_SECONDS,
            seconds_per_byte=1 / bandwidth,
            limits=batch_limits(free, token_bytes * len(windows), on_cpu=device == "cpu"),
        )


def _free_bytes(device: str) -> int:
    every = [f"cuda:{index}" for index in range(torch.cuda.device_count())] or ["cpu"]
    return sum(free_bytes(torch.device(each)) for each in (every if device == "auto" else [device]))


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
