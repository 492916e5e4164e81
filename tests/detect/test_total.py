"""`locos-total` equals plain autograd through eager attention weights on the whole text."""

import numpy as np
import pytest
import torch

from support import oracle
from support.scripted import replying
from support.tiny import GRADIENT_FAMILIES, shared_model
from support.tiny_trials import assert_close, by_trial, encode, rows

TOTAL = "locos-total"


def plain(model, trial, preamble, answer):
    tokens, needle = [*trial.tokens, *preamble, *answer[:-1]], list(trial.needle)
    answering = len(tokens) - len(answer)
    logits, seen = oracle.attend(model, tokens)
    chances = logits.double().softmax(-1)[range(answering, len(tokens)), list(answer)]
    weights = [alpha for _, alpha in seen.values()]
    slopes = torch.autograd.grad(chances.logit().mean(), weights)
    phi = torch.cat([(a * slope)[0] for a, slope in zip(weights, slopes, strict=True)]).detach()
    total = np.zeros(len(phi))
    for row in range(max(answering - 64, trial.context, needle[-1] + 1), len(tokens)):
        inside = phi[:, row, needle].sum(-1)
        outside = phi[:, row].sum(-1) - inside
        total += (inside - len(needle) / (row + 1 - len(needle)) * outside).numpy()
    return {TOTAL: total}


@pytest.mark.parametrize("family", GRADIENT_FAMILIES)
def test_scores_equal_the_plain_ones(family, model, tokenizer):
    results = by_trial(model, tokenizer, rows(), [TOTAL])
    for trial, result in zip(encode(tokenizer, rows()), results, strict=True):
        assert list(result) == [TOTAL]
        assert_close(result, plain(model, trial, [], trial.gold), 1e-3)


@pytest.mark.parametrize("family", ["llama", "qwen3-next"])
def test_an_answer_late_in_its_reply(family, model, tokenizer):
    """Only the last 64 rows before the answer count."""
    probes = [row | {"answer": "Omar Omar"} for row in rows()[:2]]
    preamble, answer = "The road ran along the river," * 10, " Omar Omar"
    with replying(tokenizer, lambda _: preamble + answer):
        results = by_trial(model, tokenizer, probes, [TOTAL], forced=False, max_new_tokens=100)
    preamble, answer = (tokenizer.encode(text) for text in (preamble, answer))
    assert len(preamble) > 64
    for trial, result in zip(encode(tokenizer, probes), results, strict=True):
        assert list(result) == [TOTAL]
        assert_close(result, plain(model, trial, preamble, answer), 1e-3)


@pytest.mark.parametrize("family", ["gemma3", "qwen3-next"])
def test_other_detectors_and_the_parameters_are_left_as_they_were(family, model, tokenizer):
    probes, others = rows()[:2], ["locos", "qr"]
    with torch.inference_mode():
        together = by_trial(model, tokenizer, probes, [TOTAL, *others])
    for result, alone in zip(together, by_trial(model, tokenizer, probes, others), strict=True):
        assert list(alone) == others
        assert_close(alone, result)
    assert all(parameter.grad is None for parameter in model.parameters())


def test_a_trial_that_fails_the_gate_does_not_count(tokenizer):
    with replying(tokenizer, lambda _: "Maya Maya"):
        right, wrong = by_trial(shared_model(), tokenizer, rows()[:2], [TOTAL], forced=False)
    assert (list(right), list(wrong)) == ([TOTAL], [])
