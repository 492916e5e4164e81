"""Tiny random models of every family, and a tokenizer for them, built offline."""

import copy
import json
from contextlib import contextmanager
from functools import cache
from importlib.resources import files
from unittest import mock

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedTokenizerFast

from locos._model.checks import verified
from locos._model.loading import Source, auto_class
from locos._model.replica import _fingerprint, memos_of

VOCAB = 4096
WINDOW = 12
PAD, BOS, TURN, EOS = "<|pad|>", "<|bos|>", "<|im_start|>", "<|im_end|>"
PAD_ID = 0
CHATML = (
    "{% for message in messages %}"
    "<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

# Every family starts from these; head_dim is not hidden_size / heads.
COMMON = {
    "vocab_size": VOCAB,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 2048,
    "pad_token_id": PAD_ID,
    "bos_token_id": 1,
    "eos_token_id": 3,
}
_SLIDING = {
    "sliding_window": WINDOW,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
}
_HYBRID = {
    "layer_types": ["full_attention", "linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
}
_EXPERTS = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_LOCAL_EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 2}
_LATENT = {
    "head_dim": None,
    "num_key_value_heads": 4,
    "kv_lora_rank": 20,
    "qk_nope_head_dim": 10,
    "qk_rope_head_dim": 4,
    "v_head_dim": 12,
    "first_k_dense_replace": 2,
    "n_routed_experts": 2,
    "n_group": 1,
    "topk_group": 1,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
}
_PLAIN_HEADS = {"head_dim": None, "num_key_value_heads": None}
LONGROPE_SWITCH = 48

# Settings beyond COMMON. None removes one; the model type is the name unless it is given.
FAMILIES = {
    "llama": {"attention_bias": True},
    "mistral": {"sliding_window": WINDOW},
    "mixtral": {"sliding_window": WINDOW, **_LOCAL_EXPERTS},
    "qwen2": {"use_sliding_window": True, **_SLIDING},
    "qwen3": {},
    "qwen3-moe": {"model_type": "qwen3_moe", **_EXPERTS},
    "qwen3-next": {
        "model_type": "qwen3_next",
        "shared_expert_intermediate_size": 16,
        **_HYBRID,
        **_EXPERTS,
    },
    "qwen3.5": {"model_type": "qwen3_5_text", **_HYBRID},
    "gemma2": {"query_pre_attn_scalar": 11, "attn_logit_softcapping": 3.0, **_SLIDING},
    "gemma3": {"model_type": "gemma3_text", "query_pre_attn_scalar": 11, **_SLIDING},
    "gemma3-wrapper": {"model_type": "gemma3_text", "query_pre_attn_scalar": 11, **_SLIDING},
    "olmo2": {},
    "olmo3": _SLIDING,
    "phi3": {"sliding_window": WINDOW},
    "phi3-longrope": {
        "model_type": "phi3",
        "head_dim": None,
        "original_max_position_embeddings": LONGROPE_SWITCH,
        "rope_parameters": {
            "rope_type": "longrope",
            "rope_theta": 10000.0,
            "short_factor": [1.0, 1.1, 1.2, 1.3],
            "long_factor": [2.0, 3.0, 5.0, 8.0],
        },
    },
    "gpt2": {"scale_attn_by_inverse_layer_idx": True, **_PLAIN_HEADS},
    "gpt-neox": {"model_type": "gpt_neox", **_PLAIN_HEADS},
    "gpt-oss": {
        "model_type": "gpt_oss",
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 10000.0,
            "factor": 4.0,
            "original_max_position_embeddings": 512,
        },
        **_SLIDING,
        **_LOCAL_EXPERTS,
    },
    "deepseek-v2": {"model_type": "deepseek_v2", "q_lora_rank": 0, **_LATENT},
    "deepseek-v3": {"model_type": "deepseek_v3", "q_lora_rank": 24, **_LATENT},
    "cohere": {"logit_scale": 0.4, "use_qk_norm": True},
    "granite": {
        "attention_multiplier": 0.2,
        "embedding_multiplier": 1.5,
        "residual_multiplier": 0.6,
        "logits_scaling": 2.5,
    },
}
# Each of these takes a path through the model layer that no family above takes.
UNUSUAL = {
    # Upper layers read the keys of lower ones, and each block scales the residual stream.
    "gemma4": {
        "model_type": "gemma4_text",
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,
        "global_head_dim": 16,
        "hidden_size_per_layer_input": 4,
        "vocab_size_per_layer_input": VOCAB,
        "sliding_window": WINDOW,
        "layer_types": ["sliding_attention", "full_attention"],
    },
    # Sparse attention. With fewer index heads, ties would decide which keys are chosen.
    "deepseek-v3.2": {
        **FAMILIES["deepseek-v3"],
        "model_type": "deepseek_v32",
        "index_topk": 24,
        "index_head_dim": 8,
        "index_n_heads": 32,
    },
    # Its cache can be continued by only one token at a time.
    "jamba": {
        "attn_layer_period": 2,
        "attn_layer_offset": 0,
        "num_experts": 1,
        "num_experts_per_tok": 1,
        "mamba_d_state": 4,
        "use_mamba_kernels": False,
    },
    # Its queries are scaled by position, but only from beyond the reach of the short check.
    "llama4": {
        "model_type": "llama4_text",
        "no_rope_layer_interval": 2,
        "attention_chunk_size": 20,
        "floor_scale": 32,
        "intermediate_size_mlp": 48,
        "moe_layers": [],
    },
    # Several residual streams, and attention to chosen blocks of tokens.
    "qwen4": {
        **_HYBRID,
        "model_type": "qwen4_text",
        "hc_count": 2,
        "hc_lowrank": 4,
        "indexer_n_heads": 32,
        "indexer_head_dim": 16,
        "indexer_budget": 24,
    },
    # AutoModelForCausalLM does not know its wrapper.
    "mistral3-wrapper": {"model_type": "mistral"},
}
# Gradients are slow, so by default they are tested on: full attention; sliding windows; linear
# attention; latent attention; sinks and experts; keys shared between layers; and a cache that is
# continued one token at a time.
_DISTINCT = "llama", "gemma3", "qwen3-next", "deepseek-v3", "gpt-oss", "gemma4", "jamba"
GRADIENT_FAMILIES = [
    pytest.param(family, marks=() if family in _DISTINCT else pytest.mark.all_families)
    for family in (*FAMILIES, *UNUSUAL)
]
_VISION = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 8,
    "patch_size": 4,
}


def tiny_tokenizer(chat_template=CHATML, bos=False):
    """A byte-level BPE tokenizer. With ``bos`` it starts every text with its BOS token."""
    backend = Tokenizer.from_str(_trained_bpe())
    if bos:
        backend.post_processor = processors.TemplateProcessing(
            single=f"{BOS} $A", special_tokens=[(BOS, backend.token_to_id(BOS))]
        )
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        pad_token=PAD,
        bos_token=BOS,
        eos_token=EOS,
        chat_template=chat_template,
    )


def tiny_config(family="llama", **overrides):
    own = (FAMILIES | UNUSUAL)[family]
    settings = copy.deepcopy({"model_type": family, **COMMON, **own, **overrides})
    settings = {name: value for name, value in settings.items() if value is not None}
    if settings.get("q_lora_rank") == 0:
        settings["q_lora_rank"] = None
    if kinds := settings.get("layer_types"):
        depth = settings["num_hidden_layers"]
        settings["layer_types"] = (kinds * depth)[:depth]
    if family in UNUSUAL and settings["model_type"] not in CONFIG_MAPPING:
        pytest.skip(f"This release of transformers has no {family}.")
    config = AutoConfig.for_model(**settings)
    if family == "mistral3-wrapper":
        return AutoConfig.for_model("mistral3", text_config=config, vision_config=dict(_VISION))
    if family == "gemma3-wrapper":
        return AutoConfig.for_model(
            "gemma3", text_config=config, vision_config=dict(_VISION), mm_tokens_per_image=4
        )
    return config


def tiny_model(family="llama", seed=0, **config_overrides):
    """Three layers of four query heads, in evaluation mode."""
    config = tiny_config(family, **config_overrides)
    with torch.random.fork_rng():
        model = auto_class(config).from_config(config)
    return randomised(model, seed)


# By family, the model and its state when it was built; and the families that this test has taken.
_SHARED, _TAKEN = {}, set()


def shared_model(family="llama"):
    """One model a family for the whole suite, so that it is verified once. Leave it unchanged."""
    if family not in _SHARED:
        with torch.inference_mode(False):
            model = tiny_model(family)
        if family == "gemma2":  # Older releases let sdpa drop a soft-cap.
            model.set_attn_implementation("eager")
        _SHARED[family] = model, _state(model)
    _TAKEN.add(family)
    return _SHARED[family][0]


@pytest.fixture(name="model")
def family_model(family):
    return shared_model(family)


def every_head(model):
    with verified(model) as engine:
        return engine.structure.shape.heads


def discard_changed_models():
    """Of the shared models taken since the last call, forget and name those that have changed."""
    taken = {family: _SHARED[family] for family in _TAKEN}
    _TAKEN.clear()
    changed = [family for family, (model, before) in taken.items() if _state(model) != before]
    for family in changed:
        del _SHARED[family]
    return changed


def _state(model):
    gradients = [(each.requires_grad, each.grad is None) for each in model.parameters()]
    return _fingerprint(model), gradients, [module.training for module in model.modules()]


def randomised(model, seed=0):
    """Default gains, biases and sinks hide faults, and default weights give flat attention."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            noise = torch.randn(parameter.shape, generator=generator)
            if "norm" in name or "ln_" in name or parameter.ndim < 2:
                parameter.copy_(parameter.round() * parameter.eq(1).all() + 0.3 * noise)
            else:
                parameter.copy_(0.2 * noise)
        for name, buffer in model.named_buffers():
            if name.endswith("layer_scalar"):
                buffer.uniform_(0.5, 1.5, generator=generator)
    return model.eval()


def save_tiny(folder, family="llama", seed=0):
    """Write a model and its tokenizer to a folder, and return the folder."""
    tiny_model(family, seed).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


@contextmanager
def verified_once(folder):
    """In the block, commands find this folder's model verified. Any other is verified as usual."""
    load = Source.model
    first = load(Source(str(folder), device="cpu"))
    with verified(first) as engine:
        known = dict(engine.memos)

    def load_as_verified(source):
        model = load(source)
        if (source.name, model.dtype, model.device) == (str(folder), first.dtype, first.device):
            memos_of(model).update(known)
        return model

    with mock.patch.object(Source, "model", load_as_verified):
        yield


@cache
def _trained_bpe():
    data = files("locos._data") / "built_in"
    facts = json.loads((data / "facts.json").read_text(encoding="utf-8"))
    phrases = [f"{text} {text}" for text in _strings(facts)]
    frame = ["user\nassistant\nQuestion: Answer: The answer is"] * 10
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB,
        special_tokens=[PAD, BOS, TURN, EOS],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    filler = (data / "filler.txt").read_text(encoding="utf-8")
    tokenizer.train_from_iterator([filler, *phrases, *frame], trainer)
    return tokenizer.to_str()


def _strings(value):
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)
