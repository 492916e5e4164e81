"""A prefill takes no mask where it is one causal run, and reads no key that it cannot see."""

import random
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

import pytest
import torch
from torch.nn.attention.bias import CausalBias
from torch.overrides import TorchFunctionMode

from locos._model.checks import verified

from support import devices, oracle
from support.tiny import WINDOW, tiny_model


@dataclass
class Kernel:
    rows: int
    keys: int
    is_masked: bool


@contextmanager
def kernels():
    """The calls of attention kernels in the block. A row counts once for each head."""
    calls = []

    class Noting(TorchFunctionMode):
        def __torch_function__(self, func, _types, args=(), kwargs=None):
            if "scaled_dot_product" in func.__name__:
                assert not torch.backends.cuda.cudnn_sdp_enabled()
                masks = [x for x in args[3:] if isinstance(x, torch.Tensor)]
                is_masked = any(not isinstance(mask, CausalBias) for mask in masks)
                calls.append(Kernel(args[0].shape[:3].numel(), args[1].shape[2], is_masked))
            return func(*args, **kwargs or {})

    with Noting():
        yield calls


def text(length, seed=0):
    return tuple(random.Random(seed).choices(range(100, 4000), k=length))


def assert_continues(cache, prefix, model):
    _, (logits,) = cache.extend([prefix], [[7]], [1])
    with torch.no_grad():
        wanted = oracle.logits(model, [*prefix.tokens, 7])[-1:]
    torch.testing.assert_close(logits.cpu(), wanted, atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    ("family", "spread"), [("llama", False), ("llama", True), ("qwen3-next", False)]
)
def test_a_trunk_and_its_long_branches_are_read_without_a_mask(family, spread):
    model = devices.spread(tiny_model(family)) if spread else tiny_model(family)
    plain, texts = tiny_model(family), [text(400) + text(200, seed) for seed in (1, 2)]
    with devices.pretending() if spread else nullcontext(), verified(model) as engine:
        engine.hook.rows, cache = 200, engine.prefix_cache()
        with kernels() as calls:
            prefixes = cache.prefill(texts)
        assert max(call.keys for call in calls) >= 400
        assert not any(call.is_masked for call in calls)
        assert_continues(cache, prefixes[1], plain)
    assert torch.backends.cuda.cudnn_sdp_enabled()


def test_short_texts_meet_few_keys_but_their_own():
    # In a prefill, the last layer only stores its keys.
    with verified(tiny_model(num_hidden_layers=2)) as engine, kernels() as calls:
        engine.prefix_cache().prefill([text(100, seed) for seed in range(5)])
    assert sum(call.rows * call.keys for call in calls) == 4 * 5 * 100 * 100


def test_sliding_layers_keep_and_read_only_their_window():
    with verified(tiny_model("mistral")) as engine:
        engine.hook.rows, cache = 150, engine.prefix_cache()
        with kernels() as calls:
            (prefix,) = cache.prefill([text(900)])
        assert max(call.keys for call in calls) == 150 + WINDOW - 1
        assert all(len(layer.keys.untyped_storage()) < 150 * 128 for layer in cache._cache.layers)
        assert_continues(cache, prefix, tiny_model("mistral"))


@pytest.mark.parametrize("seed", range(4))
def test_any_tree_of_texts_goes_on_from_anywhere(seed):
    rng, plain = random.Random(seed), tiny_model("gemma3")
    stem = text(420)
    texts = [stem[: rng.randrange(420)] + text(rng.randrange(1, 200), i + 1) for i in range(4)]
    with verified(tiny_model("gemma3")) as engine:
        engine.hook.rows, cache = rng.choice([64, 200]), engine.prefix_cache()
        for read in cache.prefill(texts):
            assert_continues(cache, read, plain)
            cut = cache.branch(read, read.tokens[: rng.randrange(len(read))] + text(3, 9))
            assert_continues(cache, cut, plain)
