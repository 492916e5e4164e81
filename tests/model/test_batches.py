"""Long replies are decoded side by side, and none depends on its neighbours."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from locos._errors import LocosError
from locos._heads import Head
from locos._model import decoding as batching
from locos._model.checks import verified
from locos._model.decoding import Sampling, choose
from locos._model.engine import Backoff, limits_for
from locos._names import Ablation
from locos._text.batching import BatchLimits

from support import by_hand
from support.requests import after, assert_greedy, unrelated
from support.tiny import shared_model

HEADS = (Head(0, 1), Head(2, 0))


def replies(engine, requests, intervention=Ablation()):  # noqa: B008
    """The replies' tokens, and the rows of each forward call's batch."""
    sizes = []
    embedding = engine.hook.model.get_input_embeddings()
    with embedding.register_forward_pre_hook(lambda _, args: sizes.append(len(args[0]))):
        ((_, answers),) = engine.sweep(requests, [intervention])
    return [answer.tokens for answer in answers], sizes


@pytest.mark.parametrize(
    "family", ["gemma3", "gpt-oss", "gpt2", "deepseek-v3", "qwen3-next", "gemma4"]
)
def test_replies_that_take_turns_equal_those_of_a_plain_loop(family):
    model, lengths = shared_model(family), [20, 3, 1, 16, 2, 9, 14]
    requests = unrelated(lengths)
    with verified(model) as engine:
        engine.limits = BatchLimits(prompts=3)
        found, sizes = replies(engine, requests, Ablation(HEADS, "output-zero", "decode"))
    assert [*map(len, found)] == lengths
    assert max(sizes) == 3
    for request, tokens in zip(requests, found, strict=True):
        with by_hand.ablated(model, family, HEADS, "output-zero", None, len(request.prompt) - 1):
            assert_greedy(model, request, tokens)


def test_a_finished_reply_makes_room_for_the_next():
    requests = sorted(unrelated([6] * 12), key=lambda request: request.prompt)
    requests[0] = replace(requests[0], stop_test=after(56))
    with verified(shared_model()) as engine:
        engine.limits = BatchLimits(prompts=2)
        _, sizes = replies(engine, requests)
    # Two calls start each batch of two. The short replies then run beside the long one.
    assert sorted(sizes) == [1] * 12 + [2] * 55


@pytest.mark.parametrize("family", ["gemma3", "qwen3-next"])
def test_replies_that_outgrow_the_memory_wait_and_go_on(family, monkeypatch):
    monkeypatch.setattr(batching, "_BLOCK", 16)
    model, requests = shared_model(family), unrelated([40] * 9)
    requests = [replace(request, prompt=request.prompt[:2], context=0) for request in requests]
    with verified(model) as engine:
        engine.limits = BatchLimits(prompts=4, reply_bytes=40_000)
        found, sizes = replies(engine, requests)
    assert 0 < sizes.count(4) + sizes.count(3) < 39
    assert max(sizes) > 2
    for request, tokens in zip(requests, found, strict=True):
        assert_greedy(model, request, tokens)


def test_batches_follow_the_free_memory(monkeypatch):
    per_token = 3 * 2 * 2 * 16 * 4  # layers, KV heads, key and value, width, bytes
    for free, batch_tokens, rows in ((10**6, 4096, 8), (1400, 256, 3), (0, 1, 1)):
        monkeypatch.setattr(
            "locos._model.engine.free_bytes", lambda _, tokens=free: tokens * per_token
        )
        with verified(shared_model()) as engine:
            assert limits_for(engine).tokens == batch_tokens
            assert max(replies(engine, unrelated([24] * 8))[1]) == rows


@pytest.mark.parametrize(
    "message", ["Invalid buffer size: 9 GB", "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling"]
)
def test_a_back_off_lasts_as_long_as_the_engine(message):
    sizes = []

    def work(items):
        sizes.append(len(items))
        if len(items) > 2:
            raise RuntimeError(message)

    with verified(shared_model()) as engine, pytest.warns(UserWarning, match="smaller batches"):
        for _ in range(2):
            Backoff(engine).run(range(4), work, lambda _: 10)
    assert sizes == [4, 2, 2, 2, 2]


@pytest.mark.parametrize(
    ("top_p", "top_k", "kept"), [(1, 0, 4), (0.9, 0, 3), (1, 2, 2), (0.82, 3, 2), (0.1, 9, 1)]
)
def test_sampling_follows_the_tempered_and_shortened_distribution(top_p, top_k, kept):
    chances, draws = np.array([0.15, 0.5, 0.05, 0.3]), 3000
    logits = (2 * torch.tensor(chances).log()).float().expand(draws, -1)
    drawn = choose(logits, [Sampling(2.0, top_p, 7, top_k)] * draws, range(draws))
    chances[np.argsort(-chances)[kept:]] = 0
    shares = np.bincount(drawn, minlength=4) / draws
    assert shares == pytest.approx(chances / chances.sum(), abs=0.025)
    assert np.count_nonzero(shares) == kept


def test_a_sampled_reply_depends_on_its_own_seed_alone():
    samplings = [Sampling(1, 1, 0), Sampling(0.8, 0.9, 1, 20), None, Sampling(1, 0.9, 2)]
    requests = unrelated([30, 25, 20, 28], samplings.__getitem__)
    with verified(shared_model()) as engine:
        together, _ = replies(engine, requests)
        assert [replies(engine, [request])[0][0] for request in requests] == together
        (other,), _ = replies(engine, [replace(requests[0], sampling=Sampling(1, 1, 1))])
    assert len(set(other) & set(together[0])) < 5


def test_no_token_is_chosen_from_damaged_logits():
    with pytest.raises(LocosError, match="NaN"):
        choose(torch.tensor([[0, 1.0], [torch.nan, 1]]), [None, Sampling(1, 0.9, 0)], [0, 0])
