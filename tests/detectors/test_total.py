"""`locos-total` equals plain autograd through eager attention weights on the whole text."""

import numpy as np
import pytest
import torch

from support import oracle
from support.scorers import scored
from support.tiny import FAMILIES, UNUSUAL, tiny_model
from support.tiny_trials import assert_close, encode, rows

TOTAL = "locos-total"


def plain(model, trial, said, answer, lead=64):
    tokens, needle = [*trial.tokens, *said, *answer[:-1]], list(trial.needle)
    answering = len(tokens) - len(answer)
    logits, seen = oracle.attend(model, tokens)
    chances = logits.double().softmax(-1)[range(answering, len(tokens)), list(answer)]
    weights = [alpha for _, alpha in seen.values()]
    slopes = torch.autograd.grad(chances.logit().mean(), weights)
    phi = torch.cat([(a * slope)[0] for a, slope in zip(weights, slopes, strict=True)]).detach()
    total = np.zeros(len(phi))
    for row in range(max(answering - lead, trial.context, needle[-1] + 1), len(tokens)):
        inside = phi[:, row, needle].sum(-1)
        outside = phi[:, row].sum(-1) - inside
        total += (inside - len(needle) / (row + 1 - len(needle)) * outside).numpy()
    return {TOTAL: total}


@pytest.mark.parametrize("family", [*FAMILIES, *UNUSUAL])
def test_scores_equal_the_plain_ones(family, model, tokenizer):
    trials = encode(tokenizer, rows())
    for trial, result in zip(trials, scored(model, tokenizer, trials, [TOTAL]), strict=True):
        assert_close(result.scores, plain(model, trial, [], trial.gold), 1e-3)


@pytest.mark.parametrize("family", ["llama", "qwen3-next"])
def test_an_answer_late_in_its_reply(family, tokenizer, monkeypatch):
    monkeypatch.setattr("locos._experiments.passes.LEAD", 5)
    # A random model says nothing to be found, so its last two tokens count as the answer.
    monkeypatch.setattr("locos._experiments.detect.gate", lambda *_, **__: None)
    monkeypatch.setattr("locos._experiments.detect.locate", lambda *_: (0, 1))
    monkeypatch.setattr("locos._trials.replies.Reply.steps", lambda *_: [2, 3])
    model, trials = tiny_model(family), encode(tokenizer, rows()[:2])
    results = scored(model, tokenizer, trials, [TOTAL], forced=False)
    for trial, result in zip(trials, results, strict=True):
        wanted = plain(model, trial, result.tokens[:2], result.tokens[2:4], lead=5)
        assert_close(result.scores, wanted, 1e-3)


@pytest.mark.parametrize("family", ["gemma3", "qwen3-next"])
def test_other_detectors_and_the_parameters_are_left_as_they_were(family, model, tokenizer):
    trials, others = encode(tokenizer, rows()[:2]), ["locos", "qr"]
    with torch.inference_mode():
        together = scored(model, tokenizer, trials, [TOTAL, *others])
    for result, alone in zip(together, scored(model, tokenizer, trials, others), strict=True):
        assert_close(alone.scores, result.scores)
    assert all(parameter.grad is None for parameter in model.parameters())


def test_a_trial_that_fails_the_gate_does_not_count(tokenizer):
    (result,) = scored(tiny_model(), tokenizer, encode(tokenizer, rows()[:1]), [TOTAL], False)
    assert result.reason
    assert not result.scores
