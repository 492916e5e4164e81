"""Fisher scores and the comparison of budgets, against whole texts that are masked by hand."""

from contextlib import ExitStack
from dataclasses import replace

import pytest
import torch

from locos._cache.budgets import compare, fisher_objective, fisher_scores
from locos._heads import Budget
from locos._model.checks import verified

from support import by_hand, oracle
from support.patterns import RECENT, SINK, ranked, streaming_half
from support.requests import unrelated


def on_contexts(lengths):
    """Requests on two contexts, with questions of different lengths."""
    contexts = [tuple(range(300, 330)), tuple(range(400, 425))]
    return [
        replace(request, prompt=context + request.prompt[: 1 + at], context=len(context), gold=())
        for at, request in enumerate(unrelated(lengths))
        for context in [contexts[at % 2]]
    ]


@pytest.mark.parametrize(
    "family", ["llama", "gemma2", "gpt-oss", "qwen3.5", "phi3-longrope", "jamba"]
)
def test_replies_and_divergence_equal_those_of_masking_by_hand(family, model):
    lengths = [3, 1, 22 if family in ("llama", "gemma2", "phi3-longrope") else 4]
    requests, half = on_contexts(lengths), frozenset(streaming_half(model))
    budgets = [Budget(half, SINK, RECENT), Budget(frozenset(), 0, 0), Budget(half, 0, 0)]
    with verified(model) as engine:
        found = compare(engine, requests, budgets, [True, False, True])
    for at, (request, length) in enumerate(zip(requests, lengths, strict=True)):
        reply = oracle.greedy(model, request.prompt, length)
        text = [*request.prompt, *reply[:-1]]
        for budget, results in zip(budgets, found, strict=True):
            window = budget.streaming, budget.sink, budget.recent, range(request.context)
            with torch.no_grad():
                full = oracle.logits(model, text)[-length:].log_softmax(-1)
                with by_hand.streaming(model, *window):
                    own = oracle.logits(model, text)[-length:].log_softmax(-1)
                    wanted = None if at == 1 else oracle.greedy(model, request.prompt, length)
            answer, kl, agreement, tokens = results[at]
            assert (answer and answer.tokens, tokens) == (wanted, length)
            assert agreement == pytest.approx(
                float((own.argmax(1) == full.argmax(1)).float().mean())
            )
            # Read whole, a text past LongRoPE's switch has other frequencies in its early rows.
            if len(text) < 48 or family != "phi3-longrope":
                assert kl == pytest.approx(
                    float((full.exp() * (full - own)).sum(1).mean()), abs=1e-4
                )
    assert min(each.agreement for each in found[2]) < 1


def logits_with_a_gate(model, text, context, head, gate):
    """The head's query heads give g z + (1 - g) z' after the context."""
    layer, kv = head
    size = by_hand.HEADS * len(by_hand.attentions(model)) // len(ranked(model))
    projection, seen = by_hand.attentions(model)[layer].o_proj, []
    with torch.no_grad(), ExitStack() as hooks:
        hooks.enter_context(projection.register_forward_pre_hook(lambda _, x: seen.append(x[0])))
        hooks.enter_context(by_hand.streaming(model, [head], SINK, RECENT, range(context)))
        oracle.logits(model, text)

    def mix(_module, inputs):
        share = torch.ones(by_hand.HEADS).index_fill(0, torch.arange(size) + kv * size, gate)
        return seen[0] + share.repeat_interleave(16) * (inputs[0] - seen[0])

    with projection.register_forward_pre_hook(mix):
        return oracle.logits(model, text)


@pytest.mark.parametrize("family", ["llama", "gemma2", "qwen3.5"])
def test_a_fisher_score_is_the_squared_gradient_of_a_plain_gate(model):
    requests = on_contexts([3, 1, 2])
    with verified(model) as engine:
        found = fisher_scores(engine, requests, SINK, RECENT)
    for request, length, scores in zip(requests, [3, 1, 2], found, strict=True):
        reply, wanted = oracle.greedy(model, request.prompt, length), []
        for head in sorted(ranked(model)):
            gate, text = torch.tensor(1.0, requires_grad=True), [*request.prompt, *reply[:-1]]
            logits = logits_with_a_gate(model, text, request.context, head, gate)[-length:]
            wanted.append(float(torch.autograd.grad(fisher_objective(logits, reply), gate)[0]) ** 2)
        assert scores == pytest.approx(wanted, rel=5e-3, abs=1e-7)
        assert min(wanted) > 0


def test_on_average_the_squared_gradient_is_twice_the_kl_of_a_small_change():
    generator = torch.Generator().manual_seed(0)
    logits, change = 2 * torch.randn(2, 3, 12, generator=generator, dtype=torch.float64)
    gate, squares = torch.zeros((), dtype=torch.float64, requires_grad=True), []
    for seed in range(2000):
        (slope,) = torch.autograd.grad(fisher_objective(logits + gate * change, [seed]), gate)
        squares.append(float(slope) ** 2)
    full, moved = logits.log_softmax(-1), (logits + 1e-3 * change).log_softmax(-1)
    kl = float((full.exp() * (full - moved)).sum())
    assert sum(squares) / len(squares) == pytest.approx(2 * kl / 1e-6, rel=0.1)
