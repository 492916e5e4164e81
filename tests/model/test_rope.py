"""Dynamic RoPE: each text is scored with the frequencies that a fresh model gives it."""

import pytest
import torch

import locos

from support import oracle
from support.tiny import tiny_model
from support.tiny_trials import assert_close, detect, encode, mean, rows


def stretched(positions, kind="dynamic"):
    rope = {"rope_type": kind, "factor": 4.0, "rope_theta": 100.0}
    return tiny_model(max_position_embeddings=positions, rope_parameters=rope)


# The limit lies before every prompt's end, within an answer, and after them all.
@pytest.mark.parametrize("spare", [-50, 1, 20])
def test_scores_equal_a_fresh_models(spare, tokenizer):
    trials = encode(tokenizer, rows())
    positions = len(trials[1].tokens) + spare
    wanted = [
        oracle.scores(stretched(positions), tokenizer, t.tokens, t.gold, t.needle) for t in trials
    ]
    model = stretched(positions)
    model(torch.arange(3 * positions)[None])
    frequencies = model.model.rotary_emb.inv_freq.clone()
    assert_close(detect(model, tokenizer), mean(wanted))
    assert model.model.rotary_emb.inv_freq.equal(frequencies)


@pytest.mark.parametrize("kind", ["dynamic", "linear"])
def test_the_stretched_context_is_the_limit(kind, tokenizer):
    with pytest.raises(locos.InputError, match="64"):
        detect(stretched(16, kind), tokenizer)
