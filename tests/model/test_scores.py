"""Scores equal a plain eager computation on every family."""

import numpy as np
import pytest
import torch

from locos._model.checks import verified
from locos._model.observing import Capture
from locos._model.prefix_cache import chunk_size

from support import by_hand, oracle
from support.tiny import FAMILIES, LONGROPE_SWITCH, UNUSUAL, WINDOW, shared_model, tiny_model
from support.tiny_trials import assert_close, detect, encode, expected, mean, rows

EVERY = [*FAMILIES, *UNUSUAL]
WITH_EXACT = [family for family in EVERY if family != "qwen4"]


@pytest.mark.parametrize("family", EVERY)
def test_scores_equal_the_eager_computation(family, model, tokenizer):
    wanted = expected(model, tokenizer, exact=family in WITH_EXACT)
    assert all(scores.any() for scores in wanted.values())
    assert_close(detect(model, tokenizer, detectors=list(wanted)), wanted)


def test_the_probes_pass_the_window_and_straddle_the_longrope_switch(tokenizer):
    trials = encode(tokenizer, rows())
    lengths = [len(trial.tokens) for trial in trials]
    assert 2 * WINDOW < min(lengths) < LONGROPE_SWITCH < max(lengths)
    first_visible = lengths[-1] - WINDOW
    assert trials[-1].needle[0] < first_visible + 1 <= trials[-1].needle[-1]


# One family for each kind of cache and of attention that a reply is decoded with.
@pytest.mark.parametrize(
    "family",
    ["llama", "gemma2", "gemma3", "gpt2", "gpt-oss", "deepseek-v3", "qwen3.5", "granite", *UNUSUAL],
)
def test_generated_answers_are_scored_alike(family, tokenizer):
    model, probes, wanted = tiny_model(family, seed=1), [], []
    for row, trial in zip(rows(), encode(tokenizer, rows()), strict=True):
        with oracle.eager(model):  # Older releases let sdpa drop a soft-cap.
            output = oracle.greedy(model, trial.tokens, 3)
        words = [tokenizer.decode([token]) for token in output]
        # Where it can, the answer starts at the second token: the first then counts for wu alone.
        start = int(words[0].isspace() or (words[1][0] == " " and words[0] != words[1]))
        answer, text = "".join(words[start:]).strip(), "".join(words)
        is_plain = text.isascii() and text.isprintable() and words[-1][-1].isalpha()
        if is_plain and words[start].strip() and answer not in text[:-1]:
            probes.append(row | {"answer": answer})
            steps = range(start, len(output))
            reply = trial.tokens, output, trial.needle, steps
            wanted.append(oracle.scores(model, tokenizer, *reply, exact=family in WITH_EXACT))
    assert len(probes) >= 2
    found = detect(model, tokenizer, probes, list(wanted[0]), forced=False, max_new_tokens=3)
    assert_close(found, mean(wanted))


@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma3", "gemma2", "gpt-oss", "qwen3-next"])
def test_prompts_longer_than_a_prefill_chunk(family, model, tokenizer):
    with verified(model) as engine:
        chunk = chunk_size(engine.hook)
    probes = rows(filler=chunk // 12 + 1)[:3]
    assert encode(tokenizer, probes)[0].context > chunk
    assert_close(detect(model, tokenizer, probes), expected(model, tokenizer, probes))


@pytest.mark.parametrize("length", range(LONGROPE_SWITCH - 2, LONGROPE_SWITCH + 3))
def test_longrope_switches_within_the_answer(length, tokenizer):
    model = shared_model("phi3-longrope")
    probes = [{"prompt": "Omar" + " the" * length, "answer": "Omar Omar Omar", "evidence": "Omar"}]
    probes[0]["prompt"] = tokenizer.decode(encode(tokenizer, probes)[0].tokens[:length])
    assert len(encode(tokenizer, probes)[0].tokens) == length
    assert_close(detect(model, tokenizer, probes), expected(model, tokenizer, probes))


@pytest.mark.parametrize("family", WITH_EXACT)
def test_exact_contributions_sum_to_the_true_direct_effect(family, model, tokenizer):
    trial = encode(tokenizer, rows())[0]
    tokens, target = trial.tokens, trial.gold[0]
    sums = []
    with verified(model) as engine:
        cache = engine.prefix_cache()
        (prefix,) = cache.prefill([tokens[:-1]])
        capture = Capture(
            prefix, tokens[-1:], [target], lambda r: sums.append(r.phi("exact").sum((1, 2)))
        )
        engine.observe(cache, [capture], ["exact"])

    effects = []
    with torch.no_grad(), oracle.direct_paths_only(model, tokens), oracle.eager(model):
        intact = oracle.logits(model, tokens)[-1, target]
        for head in engine.structure.shape.heads:
            with by_hand.ablated(model, family, [head], "output-zero"):
                effects.append(float(intact - oracle.logits(model, tokens)[-1, target]))
    assert_close({"effect": torch.cat(sums).numpy()}, {"effect": np.array(effects)})


@pytest.mark.parametrize("family", EVERY)
def test_the_shortcuts_are_on_where_they_hold(family, model):
    with verified(model, thorough=True) as engine:
        pass
    one_text_a_cache = {
        "qwen3-next",
        "qwen3.5",
        "phi3-longrope",
        "deepseek-v3.2",
        "jamba",
        "llama4",
        "qwen4",
    }
    assert engine.shares_cache == (family not in one_text_a_cache)
    assert engine.reuses_layers == (engine.shares_cache and family != "gemma4")
    assert engine.hook.fused == (family not in {"gemma2", "gpt-oss"})
    assert engine.batches == (engine.shares_cache or family in {"qwen3-next", "qwen3.5"})
    assert engine.rereads == (family == "jamba")
