"""What is held at the peak, and what follows when memory runs out."""

import random
import weakref
from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import locos
from locos._cache.budgets import compare
from locos._heads import Budget, Head
from locos._model.answering import Request
from locos._model.checks import verified
from locos._run.runner import Runner, reply_job
from locos._text.replies import ReplyRules

from support.requests import after
from support.tiny import VOCAB, shared_model, tiny_model, tiny_tokenizer
from support.tiny_trials import encode


class Allocations(TorchDispatchMode):
    """Follows the bytes of the tensors that ``counts`` picks, and refuses one over ``limit``."""

    def __init__(self, limit=1 << 40, counts=lambda _tensor: True):
        super().__init__()
        self.limit, self.counts, self.peak = limit, counts, 0
        self.alive = weakref.WeakSet()

    def __torch_dispatch__(self, func, _types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and self.counts(result):
            if result.untyped_storage().nbytes() > self.limit:
                raise torch.OutOfMemoryError
            self.alive.add(result.untyped_storage())
            self.peak = max(self.peak, sum(storage.nbytes() for storage in self.alive))
        return result


def test_long_prompts_that_run_out_of_memory_do_not_slow_short_ones():
    model, tokenizer, calls = tiny_model(), tiny_tokenizer(), []
    row = {"answer": "Yuki", "evidence": "Yuki left."}

    def trials(count, words):
        prompts = [f"{n} Yuki left." + " the" * words for n in range(count)]
        return encode(tokenizer, [row | {"prompt": prompt} for prompt in prompts])

    def run_out_once(*_):
        hook.remove()
        raise torch.OutOfMemoryError

    def calls_for(own):
        calls.clear()
        runner = Runner.of(engine, tokenizer)
        runner.run(reply_job("", own, ReplyRules(runner.encoder(), (), 2, "never")))
        return len(calls)

    with verified(model) as engine:
        engine.hook.model.register_forward_hook(lambda *_: calls.append(1))
        before = calls_for(trials(48, 2))
        hook = engine.hook.model.register_forward_pre_hook(run_out_once)
        with pytest.warns(UserWarning, match="smaller batches"):
            calls_for(trials(2, 900))
        assert calls_for(trials(48, 2)) == before <= 4


def test_cite_backs_off_to_fewer_rebuilt_rows_and_gives_the_same_scores():
    model = tiny_model(num_attention_heads=32, num_key_value_heads=8, num_hidden_layers=1)
    passages = ["Rain fell all day on the road. " * 40, "Yuki moved to Reno. " * 40]
    asked = model, tiny_tokenizer(), passages, "Who?", "Yuki moved" + " and moved" * 30
    wanted = locos.cite(*asked, checker=None)["passage_scores"]
    tokens = len(asked[1].encode("".join(passages)))
    # Enough memory for the attention weights of 24 rows, where the statement has over 60.
    with Allocations(limit=32 * 24 * tokens * 4), pytest.warns(UserWarning, match="smaller"):
        found = locos.cite(*asked, checker=None)["passage_scores"]
    assert found == pytest.approx(wanted, rel=1e-4)


def test_a_comparison_of_budgets_holds_the_logits_of_about_one_forward_call():
    rng = random.Random(0)
    first = Request((), (), after(64), 20)
    requests = [replace(first, prompt=(*rng.choices(range(100, 999), k=21),)) for _ in range(32)]
    budgets = [Budget(frozenset([Head(layer, 0)]), 2, 4) for layer in (0, 1)]
    logits = Allocations(counts=lambda x: x.shape[-1:] == (VOCAB,) and x.stride(-1) == 1)
    with verified(shared_model()) as engine, logits:
        engine.hook.rows = 2048
        compare(engine, requests, budgets, [False] * 32)
    assert 0.5 < logits.peak / (2048 * VOCAB * 4) < 1.3
