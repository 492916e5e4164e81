"""The cache that really shrinks, against whole texts with the same keys masked by hand."""

import random

import pytest
import torch
from transformers import DynamicCache, StaticCache

import locos
from locos._cache.block import cached_layers
from locos._heads import Budget, cache_bytes
from locos._model.checks import verified

from support import by_hand, oracle
from support.generating import cache_argument, cache_of, generate, storage_bytes
from support.patterns import RECENT, SINK, pattern, streaming_half
from support.tiny import FAMILIES, PAD_ID, tiny_model

SERVED = [family for family in FAMILIES if not family.startswith("deepseek")]
PROMPT = list(range(300, 321))


@torch.no_grad()
def masked_logits(model, text, *turns, sink=SINK, recent=RECENT):
    with by_hand.streaming(model, streaming_half(model), sink, recent, *turns):
        return oracle.logits(model, text)


def assert_masked(model, result, *turns, row=0, **window):
    text = [token for token in result.sequences[row].tolist() if token != PAD_ID]
    found = torch.stack(result.logits)[:, row]
    wanted = masked_logits(model, text[:-1], *turns, **window)[-len(found) :]
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=0)
    return text


@pytest.mark.parametrize("family", [*SERVED, "llama4", "jamba"])
def test_logits_equal_the_masked_ones_and_bytes_the_reported_ones(family, model, tmp_path):
    with locos.compressed(model, pattern(tmp_path, model), keep=0.5):
        result = generate(model, [list(range(300, 330))])
    text = assert_masked(model, result, range(30))
    with torch.no_grad():
        assert (oracle.logits(model, text[:-1])[-1] - result.logits[-1]).abs().max() > 1e-3
    with verified(model) as engine:
        budget = Budget(frozenset(streaming_half(model)), SINK, RECENT)
        reported = cache_bytes(cached_layers(engine), budget, len(text) - 1)
    assert storage_bytes(cache_of(result)) == reported


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt-oss"])
@pytest.mark.parametrize("seed", range(3))
def test_padded_batches_that_sample_long_replies(family, model, seed, tmp_path):
    rng = random.Random(seed)
    window = {"sink": rng.choice([0, 1, 5]), "recent": [0, 3, 14][seed]}
    prompts = [
        rng.choices(range(100, 999), k=k) for k in (1, rng.randint(2, 30), [9, 40, 150][seed])
    ]
    with locos.compressed(model, pattern(tmp_path, model, **window), 0.5), torch.random.fork_rng():
        torch.manual_seed(seed)
        result = generate(model, prompts, 20, do_sample=True)
    for row, prompt in enumerate(prompts):
        assert_masked(model, result, range(len(prompt)), row=row, **window)


@pytest.mark.parametrize("family", ["llama", "gemma3", "qwen3.5"])
def test_beams_keep_their_own_keys(family, model, tmp_path):
    prompts, beams = [PROMPT, PROMPT[9:]], {"num_beams": 3, "num_return_sequences": 3}
    with locos.compressed(model, pattern(tmp_path, model), keep=0.5):
        result = generate(model, prompts, 8, output_scores=True, length_penalty=0.0, **beams)
    for row, (text, score) in enumerate(
        zip(result.sequences, result.sequences_scores, strict=True)
    ):
        text = text[text != PAD_ID]
        logits = masked_logits(model, text[:-1].tolist(), range(len(prompts[row // 3])))
        wanted = logits[-8:].log_softmax(-1).gather(1, text[-8:, None]).sum()
        assert float(score) == pytest.approx(float(wanted), abs=1e-3)


@pytest.mark.parametrize("family", ["llama", "mistral", "gpt-oss"])
@pytest.mark.parametrize("length", [9, 140])
def test_a_second_turn_sees_what_was_kept_and_all_of_itself(family, model, length, tmp_path):
    with locos.compressed(model, pattern(tmp_path, model), keep=0.5):
        first = generate(model, [PROMPT])
        text = first.sequences[0].tolist() + list(range(500, 500 + length))
        second = generate(model, [text], **cache_argument(first))
    assert_masked(model, second, range(len(PROMPT)), range(len(PROMPT) + 4, len(text)))


@pytest.mark.parametrize("family", ["llama"])
def test_padding_between_turns_counts_for_nothing(model, tmp_path):
    with locos.compressed(model, pattern(tmp_path, model), keep=0.5):
        first = generate(model, [PROMPT, PROMPT[5:]])
        turns = [[500, 501, 502, 503], [PAD_ID, PAD_ID, PAD_ID, 600]]
        texts = [text + turn for text, turn in zip(first.sequences.tolist(), turns, strict=True)]
        second = generate(model, texts, **cache_argument(first))
    assert_masked(model, second, range(16), range(20, 22), row=1)


@pytest.mark.parametrize("family", ["llama"])
def test_no_layer_holds_a_whole_prompt_once_the_prefill_has_passed_it(model, tmp_path):
    cache, sizes = DynamicCache(), []
    last = model.model.layers[-1]
    with (
        locos.compressed(model, pattern(tmp_path, model), keep=0),
        last.register_forward_pre_hook(lambda *_: sizes.append(storage_bytes(cache))),
    ):
        model(torch.tensor([PROMPT]), None, None, cache)
    assert sizes == [2 * 2 * (SINK + RECENT) * 2 * 16 * 4]


@pytest.mark.parametrize("family", ["gemma3"])
def test_a_whole_cache_and_a_call_without_one_are_the_plain_model(model, tmp_path):
    plain = generate(model, [PROMPT])
    with locos.compressed(model, pattern(tmp_path, model), keep=1), torch.no_grad():
        kept, uncached = generate(model, [PROMPT]), oracle.logits(model, PROMPT)[-1]
    torch.testing.assert_close(kept.logits, plain.logits, atol=1e-4, rtol=0)
    torch.testing.assert_close(uncached, plain.logits[0][0], atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", ["llama"])
def test_it_combines_with_an_ablation_in_either_order(model, tmp_path):
    def blocks():
        ablation = locos.ablated(model, ["0-1"], "output-zero")
        return locos.compressed(model, pattern(tmp_path, model), keep=0.5), ablation

    for outer, inner in (blocks(), blocks()[::-1]):
        with outer, inner:
            result = generate(model, [PROMPT])
        with by_hand.ablated(model, "llama", [(0, 1)], "output-zero"):
            assert_masked(model, result, range(len(PROMPT)))


@pytest.mark.parametrize("family", ["llama"])
def test_what_it_cannot_serve_is_refused(model, tmp_path):
    folder, text = pattern(tmp_path, model), [[*PROMPT, *range(400, 410)]]
    outside = generate(model, [PROMPT])
    with locos.compressed(model, folder, keep=0.5):
        inside = generate(model, [PROMPT])
        for options, cause in (
            ({"prompt_lookup_num_tokens": 3}, "going back"),
            ({"assistant_model": model}, "going back"),
            ({"use_cache": False}, "no cache"),
            ({"cache_implementation": "static"}, "static cache"),
            ({next(iter(cache_argument(inside))): StaticCache(model.config, 64)}, "StaticCache"),
            (cache_argument(outside), "filled outside"),
        ):
            with pytest.raises(locos.InputError, match=cause):
                generate(model, text, **options)
        with pytest.raises(locos.InputError, match="cannot go back"):
            cache_of(inside).crop(-1)
        with pytest.raises(locos.InputError, match=r"\[batch, tokens\]"):
            model(torch.tensor([[300]]), attention_mask=torch.zeros(1, 1, 1, 1))
        with pytest.raises(locos.InputError, match="already"), locos.compressed(model, folder, 1):
            pass
    with pytest.raises(locos.InputError, match="only within"):
        generate(model, text, **cache_argument(inside))
    with (
        locos.compressed(model, folder, 0.2),
        pytest.raises(locos.InputError, match="another budget"),
    ):
        generate(model, text, **cache_argument(inside))


@pytest.mark.parametrize("family", ["deepseek-v3", "gemma4"])
def test_heads_that_share_a_cache_are_refused(model, tmp_path):
    with (
        pytest.raises(locos.UnsupportedModelError, match="share what is cached"),
        locos.compressed(model, pattern(tmp_path, model), keep=0.5),
    ):
        pass


def test_a_model_that_changes_its_keys_after_the_cache_is_refused(tmp_path, monkeypatch):
    model, update = tiny_model(), DynamicCache.update

    def numbered(cache, *args, **kwargs):
        keys, values = update(cache, *args, **kwargs)
        is_compressed = hasattr(cache.layers[0], "budget")
        return keys * (1 + is_compressed), values

    monkeypatch.setattr(DynamicCache, "update", numbered)
    with (
        pytest.raises(locos.UnsupportedModelError, match="same heads masked"),
        locos.compressed(model, pattern(tmp_path, model), keep=0.5),
    ):
        pass


@pytest.mark.parametrize("family", ["llama"])
def test_a_budget_must_be_given_and_fit(model, tmp_path):
    def refusal(source, keep):
        with pytest.raises(locos.InputError) as error, locos.compressed(model, source, keep):
            pass
        return str(error.value)

    folder = pattern(tmp_path, model)
    assert "Give keep" in refusal(folder, None)
    assert all("from 0 to 1" in refusal(folder, keep) for keep in (25, -1, "half", float("nan")))
    assert "neither a run nor" in refusal(tmp_path / "absent", 0.5)
    (folder / "config.json").write_text("{}")
    assert "sink_size" in refusal(folder, 0.5)
    pattern(folder, tiny_model(num_hidden_layers=2))
    assert "is for a model of 2 layers" in refusal(folder, 0.5)


@pytest.mark.parametrize("family", ["llama", "gpt-oss"])
def test_sixteen_bits_and_autocast(family, tmp_path):
    def second_logits():
        """A prompt is read with full attention, so only the second token sees the trimmed cache."""
        only_400 = {"prefix_allowed_tokens_fn": lambda *_: [400]}
        return generate(model, [PROMPT], 2, **only_400).logits[1][0]

    model = tiny_model(family)
    wanted = masked_logits(model, [*PROMPT, 400], range(len(PROMPT)))[-1]
    assert (second_logits() - wanted).norm() > 0.5 * wanted.norm()
    with (
        locos.compressed(model, pattern(tmp_path, model), keep=0.5),
        torch.autocast("cpu", torch.bfloat16),
    ):
        cast = second_logits()
    with locos.compressed(model.bfloat16(), tmp_path, keep=0.5):
        halved = second_logits()
    assert all((found - wanted).norm() < 0.1 * wanted.norm() for found in (cast, halved))


def test_another_models_ranking_is_named(tmp_path):
    model = tiny_model()
    model.name_or_path = "models/mine"
    config = pattern(tmp_path, model) / "config.json"
    config.write_text('{"sink_size": 1, "recent_size": 2, "model_name": "org/theirs"}')
    with (
        pytest.warns(UserWarning, match="that of org/theirs"),
        locos.compressed(model, tmp_path, 0),
    ):
        pass
