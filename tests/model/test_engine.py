"""Shared caches, reused layers and hidden keys change no result."""

from dataclasses import replace

import pytest
import torch

from locos._heads import Head
from locos._model import prefix_cache
from locos._model.answering import Request
from locos._model.checks import verified
from locos._names import Ablation

from support import by_hand, oracle
from support.requests import after
from support.tiny import LONGROPE_SWITCH, shared_model, tiny_model

FAMILIES = ["gemma3", "gpt-oss", "qwen3-next", "phi3-longrope", "gemma4", "jamba"]
# Two questions end just short of the LongRoPE switch, so that their answers cross it.
CONTEXT = tuple(range(300, 300 + LONGROPE_SWITCH - 6))
REQUESTS = [
    Request((*CONTEXT, *range(500, 505)), (7, 8, 9), after(3), len(CONTEXT)),
    Request((*CONTEXT, *range(600, 606)), (7, 8), after(2), len(CONTEXT)),
    Request((*CONTEXT, *range(700, 709)), (7,), after(1), len(CONTEXT)),
    Request((*CONTEXT[:9], *range(800, 815)), (7, 8), after(2)),
]
HEAD_SETS = [[(2, 0)], [], [(0, 1), (2, 0)], [(0, 1), (2, 3)], [(0, 1), (1, 2)], [(1, 2)], [(1, 2)]]


@pytest.fixture(autouse=True)
def several_chunks(monkeypatch):
    monkeypatch.setattr(prefix_cache, "chunk_size", lambda _hook: 32)


def assert_plain(model, request, answer):
    assert [*map(request.stop_test(), answer.tokens)][-1] == answer.ending == "limit"
    assert answer.tokens == oracle.greedy(model, request.prompt, len(answer.tokens))
    wanted = oracle.logprob(model, request.prompt, request.gold)
    assert answer.gold_logprob == pytest.approx(wanted, abs=2e-4)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    ("mode", "scope"),
    [("query-mean", "all"), ("output-mean", "decode"), ("query-mean", "question")],
)
def test_a_sweep_equals_a_plain_loop(family, mode, scope):
    model, template = shared_model(family), Ablation((), mode, scope)
    with verified(model) as engine:
        known = engine.structure.shape.heads
        sets = [tuple(Head(*head) for head in heads if head in known) for heads in HEAD_SETS]
        sets = sets if family == "gemma3" and scope != "decode" else sets[1:3]
        means = engine.calibrate(REQUESTS, template, lambda _: None)
        found = dict(engine.sweep(REQUESTS, [replace(template, heads=s) for s in sets], means))

    plain_means = by_hand.means(model, family, mode, [request.prompt for request in REQUESTS])
    for (layer, head), mean in plain_means.items():
        torch.testing.assert_close(means[layer][head], mean, atol=2e-5, rtol=0)
    for index, heads in enumerate(sets):
        for request, answer in zip(REQUESTS, found[index], strict=True):
            first = {"all": 0, "question": request.context, "decode": len(request.prompt) - 1}[
                scope
            ]
            with by_hand.ablated(model, family, heads, mode, plain_means, first):
                assert_plain(model, request, answer)


@pytest.mark.parametrize("family", ["llama", "gemma3", "jamba", "qwen3.5"])
@pytest.mark.parametrize("mode", ["query-zero", "output-zero"])
@pytest.mark.parametrize("at_once", [1, 5, 64])
def test_long_replies_from_the_question_on_equal_a_plain_loop(family, mode, at_once):
    model, others = shared_model(family), tuple(range(400, 420))
    requests = [replace(request, stop_test=after(9)) for request in REQUESTS[1:]]
    # A question of one token, and one that takes several forward calls.
    requests += [
        Request((*others, 9), (7,), after(9), 20),
        Request((*others, *CONTEXT), (7,), after(2), 20),
    ]
    with verified(model) as engine:
        engine.limits = engine.limits._replace(prompts=at_once, reply_bytes=at_once << 13)
        heads = engine.structure.shape.heads
        sets = [(), tuple(heads[:2]), (heads[1], heads[-1])]
        found = dict(engine.sweep(requests, [Ablation(s, mode, "question") for s in sets]))
    for index, heads in enumerate(sets):
        for request, answer in zip(requests, found[index], strict=True):
            with by_hand.ablated(model, family, heads, mode, first=request.context):
                assert_plain(model, request, answer)


@pytest.mark.parametrize("family", ["llama", "gemma3", "qwen3-next"])
def test_from_the_question_on_all_ablations_share_one_copy_of_the_context(family):
    model, calls, opening, steps = tiny_model(family), [], (40, 41, 42), 20
    prompts = [(*CONTEXT, *opening, *request.prompt[len(CONTEXT) :]) for request in REQUESTS[:3]]
    requests = [Request(prompt, (), after(steps), len(CONTEXT)) for prompt in prompts]
    with verified(model) as engine:
        heads = engine.structure.shape.heads[:4]
        ablations = [Ablation((head,), "output-zero", "question") for head in heads]
        engine.hook.model.get_input_embeddings().register_forward_pre_hook(
            lambda _module, args: calls.append(args[0].numel())
        )
        caches = []
        with engine.hook.observing(lambda call: caches.append(len(call.key))):
            list(engine.sweep(requests, ablations))
    own = sum(len(prompt) - len(CONTEXT) - len(opening) + steps - 1 for prompt in prompts)
    assert sum(calls) == len(CONTEXT) + len(ablations) * (len(opening) + own)
    assert calls[-steps:] == [len(ablations) * len(requests)] * steps
    assert set(caches) == {1}


def test_a_sweep_reads_a_shared_prefix_once_and_skips_the_layers_below_an_ablation():
    model, read = tiny_model(), [0, 0, 0]
    requests = [replace(request, gold=(), stop_test=after(1)) for request in REQUESTS]
    ablations = [Ablation(heads, "output-zero") for heads in [(), (Head(2, 0),), (Head(1, 0),)]]
    with verified(model) as engine:
        for index, block in enumerate(engine.structure.blocks):

            def count(_module, args, index=index):
                read[index] += args[0].shape[1]

            block.self_attn.k_proj.register_forward_pre_hook(count)
        list(engine.sweep(requests, ablations, None))
    prefixes = {r.prompt[:end] for r in requests for end in range(1, len(r.prompt))}
    answering = len(ablations) * len(requests)
    assert read == [times * len(prefixes) + answering for times in (1, 2, 3)]
