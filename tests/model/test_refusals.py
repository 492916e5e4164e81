"""A model is measured correctly or refused, and the refusal names the cause."""

import pytest
import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForMaskedLM
from transformers import AutoModelForSeq2SeqLM as Seq2Seq
from transformers.cache_utils import DynamicLayer
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.llama import modeling_llama

import locos
from locos._model.checks import verified

from support import commands
from support.tiny import VOCAB, randomised, save_tiny, shared_model, tiny_model
from support.tiny_trials import detect, encode, rows

SMALL = {"vocab_size": VOCAB, "hidden_size": 16, "num_hidden_layers": 1}
BERT = {**SMALL, "num_attention_heads": 2, "intermediate_size": 16}


def build(loader, model_type, **settings):
    return randomised(loader.from_config(AutoConfig.for_model(model_type, **settings)))


def assert_refused(model, tokenizer, cause):
    with pytest.raises(locos.UnsupportedModelError, match=cause):
        detect(model, tokenizer, detectors=["locos"])


@pytest.mark.parametrize(
    ("loader", "model_type", "settings", "cause"),
    [
        (Seq2Seq, "t5", {"d_model": 8, "d_ff": 8, "d_kv": 2, "num_layers": 1}, "encoder-decoder"),
        (AutoModelForCausalLM, "mamba", SMALL, "state-space"),
        (AutoModelForMaskedLM, "bert", BERT, "bidirectional"),
        (AutoModelForCausalLM, "bert", BERT, "bidirectional"),
        (AutoModelForCausalLM, "diffllama", BERT, "attends more than once"),
        (AutoModelForCausalLM, "bitnet", BERT | {"num_key_value_heads": 2}, "linearly"),
    ],
)
def test_other_kinds_of_model(loader, model_type, settings, cause, tokenizer):
    assert_refused(build(loader, model_type, **settings), tokenizer, cause)


def test_a_decoder_without_its_unembedding(tokenizer):
    assert_refused(tiny_model().model, tokenizer, "AutoModelForCausalLM")


def test_something_that_is_no_model(tokenizer):
    assert_refused("gpt2", tokenizer, "not a transformers model")


def passing(model, **keywords):
    for layer in model.model.layers:
        layer.self_attn.register_forward_pre_hook(
            lambda _module, args, kwargs: (args, kwargs | keywords), with_kwargs=True
        )
    return model


@pytest.mark.parametrize("modifier", [{"position_bias": torch.zeros(())}, {"temperature": 2.0}])
def test_an_unknown_score_modifier(modifier, tokenizer):
    cause = f"unknown score modifier, `{next(iter(modifier))}`"
    assert_refused(passing(tiny_model(), **modifier), tokenizer, cause)


BREAKS = {
    "sharpened": lambda q, k, v, mask: (q * 1.5, k, v, mask),
    "unmasked": lambda q, k, v, mask: (q, k, v, None),
    "biased by position": lambda q, k, v, mask: (q, k, v, mask + 0.1 * torch.arange(k.shape[2])),
    "values of another head": lambda q, k, v, mask: (q, k, v.flip(1), mask),
}


@pytest.mark.parametrize("name", BREAKS)
@pytest.mark.parametrize("supports_sdpa", [True, False])
def test_broken_attention(name, supports_sdpa, tokenizer, monkeypatch):
    sound = modeling_llama.eager_attention_forward

    def broken(module, *tensors, **options):
        return sound(module, *BREAKS[name](*tensors), **options)

    monkeypatch.setattr(modeling_llama, "eager_attention_forward", broken)
    model = tiny_model(attn_implementation="eager")
    # Without sdpa the hook calls the broken function too, so a later check has to notice.
    model._supports_sdpa = supports_sdpa
    cause = "tapped logits equal plain" if supports_sdpa else "score modifier|reads later tokens"
    assert_refused(model, tokenizer, cause)


def test_attention_that_breaks_only_past_the_short_check(monkeypatch):
    sound = ALL_ATTENTION_FUNCTIONS["sdpa"]

    def broken(module, query, *others, **options):
        return sound(module, query * (1 + (query.shape[2] > 40)), *others, **options)

    monkeypatch.setitem(ALL_ATTENTION_FUNCTIONS._global_mapping, "sdpa", broken)
    refusal = pytest.raises(locos.UnsupportedModelError, match="tapped logits")
    with refusal, verified(tiny_model(), thorough=True):
        pass


def test_a_layer_that_bypasses_the_interface(tokenizer):
    model = tiny_model()
    attention = model.model.layers[1].self_attn
    attention.config = type(model.config)(attn_implementation="sdpa")
    assert_refused(model, tokenizer, "Layer 1 bypasses")


def test_a_cache_that_spoils_what_it_keeps(tokenizer, monkeypatch):
    sound = DynamicLayer.update

    def spoiling(layer, *args, **kwargs):
        keys, values = sound(layer, *args, **kwargs)
        layer.values = 0.9 * values
        return keys, values

    monkeypatch.setattr(DynamicLayer, "update", spoiling)
    assert_refused(tiny_model(), tokenizer, "cached equals uncached")


@pytest.mark.parametrize("change", [torch.tanh, lambda heads: heads.roll(16, -1)])
def test_heads_that_are_bent_or_mixed_before_the_projection(change, tokenizer):
    model = tiny_model()
    projection = model.model.layers[0].self_attn.o_proj
    projection.register_forward_pre_hook(lambda _module, args: change(args[0]))
    assert_refused(model, tokenizer, "contributions add up")


def test_a_projection_that_is_not_its_weights(tokenizer):
    model = tiny_model()
    model.model.layers[0].self_attn.o_proj.register_forward_hook(lambda *call: 1.1 * call[-1])
    assert_refused(model, tokenizer, "contributions add up")


def test_locos_exact_alone_is_refused_where_a_norm_is_unknown(tokenizer):
    class TanhNorm(nn.Tanh):
        pass

    model = tiny_model()
    model.model.norm = TanhNorm()
    assert detect(model, tokenizer, detectors=["locos"])["locos"].any()
    with pytest.raises(locos.UnsupportedModelError, match="TanhNorm is no RMS or layer norm"):
        detect(model, tokenizer, detectors=["locos-exact"])


def test_locos_exact_is_refused_with_several_residual_streams(tokenizer):
    with pytest.raises(locos.UnsupportedModelError, match="several residual streams"):
        detect(shared_model("qwen4"), tokenizer, detectors=["locos-exact"])


@pytest.mark.parametrize("family", ["llama", "qwen4"])
def test_channels_that_move_before_the_unembedding(family, tokenizer):
    model = tiny_model(family)
    model.lm_head.register_forward_pre_hook(lambda _module, args: args[0].roll(1, -1))
    assert_refused(model, tokenizer, "no direct path to the logits")


@pytest.mark.parametrize("forced", [True, False])
@pytest.mark.parametrize("everywhere", [True, False])
def test_nan_is_reported(everywhere, forced, tokenizer):
    model = tiny_model()
    token = encode(tokenizer, rows())[0].tokens[0]
    model.model.embed_tokens.weight.data[slice(None) if everywhere else token] = torch.nan
    with pytest.raises(locos.LocosError, match="NaN or infinity"):
        detect(model, tokenizer, forced=forced)


def test_the_check_command_reports_what_it_found(tmp_path):
    report = commands.succeeds("check", save_tiny(tmp_path, "olmo2"), "--json").json()
    assert report["passed"]
    assert [each["passed"] for each in report["checks"]] == [True] * 5
    assert report["found"]["query"] == "model.layers.0.self_attn.q_norm"


def test_the_check_command_fails_on_broken_attention(tiny_folder, monkeypatch):
    sound = ALL_ATTENTION_FUNCTIONS["sdpa"]

    def broken(module, query, *others, **options):
        return sound(module, 2 * query, *others, **options)

    monkeypatch.setitem(ALL_ATTENTION_FUNCTIONS._global_mapping, "sdpa", broken)
    shown, as_json = (commands.locos("check", tiny_folder, *more) for more in ([], ["--json"]))
    assert shown.status == as_json.status == 2
    assert shown.stdout.startswith("FAILED  tapped logits equal plain logits")
    assert "its attention is not standard causal softmax attention" in shown.stderr
    assert not as_json.json()["passed"]
    assert [each["passed"] for each in as_json.json()["checks"]] == [False]
