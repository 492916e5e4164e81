"""The captured rows are the model's own, and take memory linear in the text."""

from itertools import accumulate

import pytest
import torch

from locos._model.checks import verified
from locos._model.observing import Capture

from support import oracle, tiny_trials
from support.tiny import FAMILIES, tiny_model, tiny_tokenizer
from support.tiny_trials import encode, rows

PROMPT = list(range(10, 30))


def peak_bytes(job):
    """The most that torch's allocator held at once, inside its kernels too."""
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        job()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())))


@pytest.mark.parametrize("family", FAMILIES)
def test_captured_attention_equals_the_models_own(family, model):
    captured = []
    with verified(model) as engine:
        cache = engine.prefix_cache()
        (prefix,) = cache.prefill([tuple(PROMPT[:-1])])
        capture = Capture(prefix, PROMPT[-1:], [0], lambda rows: captured.append(rows.alpha[:, 0]))
        engine.observe(cache, [capture], [])
    with torch.no_grad():
        own = [weights[0, :, -1] for _, weights in oracle.attend(model, PROMPT)[1].values()]
    torch.testing.assert_close(torch.cat(captured), torch.cat(own), atol=1e-5, rtol=0)


def test_scores_of_a_bfloat16_model_have_more_than_its_precision():
    model = tiny_model().bfloat16()
    (scores,) = tiny_trials.detect(model, tiny_tokenizer(), rows()[3:], ["locos"]).values()
    assert len(set(scores)) == len(scores)
    assert (torch.tensor(scores).bfloat16().double().numpy() != scores).all()


def test_exact_contributions_add_up_to_the_attention_blocks_share_of_the_logit():
    model, target, parts, written, final = tiny_model("qwen3"), 40, [], [], []
    with verified(model) as engine:
        cache = engine.prefix_cache()
        (prefix,) = cache.prefill([tuple(PROMPT[:-1])])
        capture = Capture(
            prefix, PROMPT[-1:], [target], lambda r: parts.append(r.phi("exact").sum())
        )
        engine.observe(cache, [capture], ["exact"])
    for layer in model.model.layers:
        layer.self_attn.register_forward_hook(lambda *call: written.append(call[2][0][0, -1]))
    norm = model.model.norm
    norm.register_forward_pre_hook(lambda _, args: final.append(args[0][0, -1]))
    with torch.no_grad():
        oracle.logits(model, PROMPT)
        size = (final[0].square().mean() + norm.variance_epsilon).sqrt()
        share = (sum(written) / size * norm.weight) @ model.lm_head.weight[target]
    assert float(sum(parts)) == pytest.approx(float(share), rel=1e-4)


def test_peak_memory_grows_linearly_from_2k_to_20k_tokens():
    small = {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1}
    model = tiny_model(head_dim=8, max_position_embeddings=32_768, **small)
    tokenizer, peaks = tiny_tokenizer(), {}
    for tokens in (2_000, 20_000):
        row = {"prompt": "Omar came." + " the" * tokens, "answer": "Omar", "evidence": "Omar came."}
        assert tokens < len(encode(tokenizer, [row])[0].tokens) < tokens + 10
        peaks[tokens] = peak_bytes(lambda row=row: tiny_trials.detect(model, tokenizer, [row]))
    assert peaks[2_000] < peaks[20_000] < 12 * peaks[2_000]
    # Not even a mask of one byte for each pair of tokens.
    assert peaks[20_000] < 20_000**2

    # The measure does see a full attention matrix.
    with torch.no_grad(), oracle.eager(model):
        assert peak_bytes(lambda: model.model(torch.full((1, 2_000), 9))) > 2 * 4 * 2_000**2
