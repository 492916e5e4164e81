"""Edits belong to a sequence, compose, can be observed, and have a strength with a gradient."""

from contextlib import ExitStack, nullcontext
from dataclasses import replace

import pytest
import torch

from locos import Head
from locos._model.answering import Batch, Request
from locos._model.checks import verified
from locos._model.edits import Hide, Replace, SwapQueries, Window
from locos._model.gradients import _rotated_means, log_odds, objectives, strength_gradients
from locos._model.observing import Capture

from support import by_hand, devices, oracle
from support.requests import after
from support.tiny import shared_model, tiny_model

CONTEXT = list(range(300, 324))
QUESTIONS = [[500, 501, 502], [600, 601, 602, 603]]
TARGETS = [700, 701]
# A sliding layer still sees these.
HIDDEN = range(18, 22)
# Full, sliding and recurrent layers; soft-capped scores and attention sinks.
FAMILIES = ["llama", "gemma2", "gpt-oss", "qwen3.5"]


def by_layer(means):
    layers = {layer for layer, _ in means}
    return {at: torch.stack([means[at, head] for head in range(by_hand.HEADS)]) for at in layers}


def head_sets(model):
    first, *_, last = [*by_hand.attentions(model)] * 2
    return [Head(first, 1), Head(last, 2)], [Head(first, 0), Head(first, 2), Head(first, 3)]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("kind", ["query-mean", "hide", "window"])
def test_one_head_is_changed_while_the_others_are_observed(family, kind, model):
    (heads, _), text, first = head_sets(model), CONTEXT + QUESTIONS[1], len(CONTEXT)
    if kind == "query-mean":
        means = by_hand.means(model, family, kind, [CONTEXT])
        edit = Replace(heads, "query", by_layer(means))
        plainly = by_hand.ablated(model, family, heads, kind, means, first)
    elif kind == "hide":
        edit, plainly = Hide(heads, HIDDEN), by_hand.blinded(model, heads, HIDDEN, first)
    else:
        edit = Window([Head(heads[0].layer, 0), Head(heads[0].layer, 1)], 2, 3)
        plainly = by_hand.streaming(model, edit.heads[:1], 2, 3, range(first))

    def weights(block):
        with torch.no_grad(), block:
            seen = oracle.attend(model, text)[1].values()
        return torch.cat([alpha[0, :, first:] for _, alpha in seen])

    found = []
    with verified(model) as engine:
        cache = engine.prefix_cache()
        (context,) = cache.prefill([CONTEXT])
        capture = Capture(
            context.edited(edit), QUESTIONS[1], (), lambda rows: found.append(rows.alpha)
        )
        engine.observe(cache, [capture])
    wanted = weights(plainly)
    torch.testing.assert_close(torch.cat(found), wanted, atol=1e-4, rtol=0)
    assert (wanted - weights(nullcontext())).abs().max() > 0.01


@pytest.mark.parametrize("family", [*FAMILIES, "phi3-longrope"])
@pytest.mark.parametrize("length", [2, 14])
def test_two_sets_of_ablated_heads_share_a_batch_and_a_context(family, length, model):
    """Short replies are decoded beside the context, and long ones in rows of their own."""
    (one, other), first = head_sets(model), len(CONTEXT)
    means = by_hand.means(model, family, "query-mean", [CONTEXT])
    mean, zero = Replace(one, "query", by_layer(means)), Replace(other, "output")
    plainly = {
        mean: lambda: by_hand.ablated(model, family, one, "query-mean", means, first),
        zero: lambda: by_hand.ablated(model, family, other, "output-zero", None, first),
        (hide := Hide(one, HIDDEN)): lambda: by_hand.blinded(model, one, HIDDEN, first),
    }
    chosen = [(mean,), (zero,), (), (mean, hide), (zero, hide)]
    prompt, calls = (*CONTEXT, *QUESTIONS[0]), []
    # They end at different steps, so that the rows of the batch change places.
    requests = [Request(prompt, (7, 8), after(length + at % 3)) for at in range(len(chosen))]
    with verified(model) as engine:
        cache = engine.prefix_cache()
        (context,) = cache.prefill([CONTEXT])
        with engine.hook.observing(lambda call: calls.append(call.module)):
            starts, asked = [context.edited(*own) for own in chosen], prompt[first:-1]
            prefixes, _ = cache.extend(starts, [asked] * len(chosen), [1] * len(chosen))
        assert len(calls) == len(set(calls)) or not cache.can_truncate
        answers = Batch(cache, [*range(len(chosen))], requests, prefixes).answer()
    for at, (own, answer) in enumerate(zip(chosen, answers, strict=True)):
        with oracle.eager(model), ExitStack() as blocks:
            for edit in own:
                blocks.enter_context(plainly[edit]())
            assert answer.tokens == oracle.greedy(model, prompt, length + at % 3)
            wanted = oracle.logprob(model, prompt, (7, 8))
        assert answer.gold_logprob == pytest.approx(wanted, abs=1e-3)
    assert len({answer.gold_logprob for answer in answers}) == len(chosen)


def test_sequences_with_edits_of_their_own_run_on_two_gpus():
    def results(model):
        with verified(model) as engine:
            cache, heads = engine.prefix_cache(), engine.structure.shape.heads
            own = [Replace(heads[1::5]), Hide(heads[2::3], HIDDEN, strength=0.5)]
            captures = [
                capture.edited(edit) for capture, edit in zip(captures_on(cache), own, strict=True)
            ]
            return strength_gradients(engine, cache, captures, [Window(heads, 2, 4)] * 2)

    wanted, model = results(shared_model("gemma3")), devices.spread(tiny_model("gemma3"))
    with devices.pretending():
        torch.testing.assert_close(results(model), wanted, atol=1e-3, rtol=0)


def captures_on(cache, questions=QUESTIONS):
    (context,) = cache.prefill([CONTEXT])
    return [Capture(context, question, TARGETS) for question in questions]


def mean_query(engine, cache, captures, means=None):
    means = means or dict.fromkeys(range(4), torch.linspace(-1, 1, 64).view(4, 16))
    every = Replace(engine.structure.shape.heads, "query", means)
    return [SwapQueries(every.heads, own) for own in _rotated_means(engine, cache, captures, every)]


def zero_output(engine, _cache, captures):
    return [Replace(engine.structure.shape.heads)] * len(captures)


def window(engine, _cache, captures):
    return [Window(engine.structure.shape.heads, 2, 4)] * len(captures)


def sentences(engine, _cache, captures):
    return [Hide(engine.structure.shape.heads, range(16 - at, 22)) for at in range(len(captures))]


def log_probability(logits, targets):
    return logits.log_softmax(-1)[range(len(targets)), targets].sum()


@pytest.mark.parametrize("family", ["llama", "gpt-oss", "qwen3.5", "jamba"])
@pytest.mark.parametrize("strength", [0.0, 0.4])
@pytest.mark.parametrize(
    ("make", "objective"),
    [
        (mean_query, log_odds),
        (zero_output, log_odds),
        (window, log_probability),
        (sentences, log_odds),
    ],
)
def test_the_gradient_equals_finite_differences(family, strength, make, objective, model):
    def moved(step):
        cache.rewind()
        nudged = [
            capture.edited(replace(edit, strength=strength + step * own))
            for capture, edit, own in zip(captures, edits, direction, strict=True)
        ]
        return objectives(cache, nudged, objective)

    with verified(model) as engine:
        cache = engine.prefix_cache()
        captures = captures_on(cache)
        edits = [replace(edit, strength=strength) for edit in make(engine, cache, captures)]
        cache.rewind()
        gradients = strength_gradients(engine, cache, captures, edits, objective)
        # Each sequence and head moves by an amount of its own.
        direction = torch.randn(gradients.shape, generator=torch.Generator().manual_seed(0))
        found, wanted = (gradients * direction).sum(1), (moved(0.005) - moved(-0.005)) / 0.01
    assert found.abs().max() > 0.05
    torch.testing.assert_close(found, wanted, atol=2e-3, rtol=0.01)


@torch.no_grad()
def test_swapped_queries_at_full_strength_are_the_ablation_in_those_rows():
    model, head = shared_model(), Head(1, 2)
    means = by_hand.means(model, "llama", "query-mean", [CONTEXT])
    with by_hand.ablated(model, "llama", [head], "query-mean", means, first=len(CONTEXT)):
        wanted = log_odds(oracle.logits(model, CONTEXT + QUESTIONS[0])[-2:], TARGETS)
    with verified(model) as engine:
        cache = engine.prefix_cache()
        (capture,) = captures_on(cache, QUESTIONS[:1])
        (edit,) = mean_query(engine, cache, [capture], by_layer(means))
        found = objectives(cache, [capture.edited(replace(edit, heads=[head]))])
    torch.testing.assert_close(found[0], wanted)


def test_observers_see_the_blend_of_a_partial_edit():
    with verified(shared_model()) as engine:
        cache, found = engine.prefix_cache(), {}
        (capture,) = captures_on(cache, QUESTIONS[:1])
        for strength in (0.0, 0.3, 1.0):
            read = lambda rows, at=strength: found.setdefault(at, rows.alpha)  # noqa: E731
            edit = Hide([Head(0, 1)], HIDDEN, strength=strength)
            engine.observe(cache, [replace(capture, targets=(), read=read).edited(edit)])
    torch.testing.assert_close(found[0.3], found[0.0].lerp(found[1.0], 0.3))
    assert found[0.0][1, :, HIDDEN].all() and not found[1.0][1, :, HIDDEN].any()
