"""``locos.blinded`` equals a plain mask in eager attention, or refuses."""

import copy
from contextlib import ExitStack, contextmanager

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AttentionInterface, AttentionMaskInterface, DynamicCache

import locos

from support import by_hand, oracle
from support.patterns import pattern
from support.tiny import FAMILIES, PAD_ID, UNUSUAL, shared_model, tiny_model
from support.tiny_trials import detect, rows

HEADS, HIDDEN, START = [(0, 1), (0, 2), (2, 3)], [2, 9, 10, 11, 18], 13
LONG, SHORT = [*range(300, 320)], [*range(500, 515)]
IDS = torch.tensor([LONG])
GREEDY = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
DISTINCT = "llama", "mistral", "gemma2", "gemma3-wrapper", "gpt2", "gpt-oss", "qwen3.5", "gemma4"
# Their choice of keys reads the mask, so a plain mask would be another experiment.
SPARSE = "deepseek-v3.2", "qwen4"
EVERY = [
    pytest.param(family, marks=() if family in DISTINCT else pytest.mark.all_families)
    for family in (*FAMILIES, *UNUSUAL)
    if family not in SPARSE
]


def assert_close(found, wanted):
    torch.testing.assert_close(found, wanted, atol=3e-4, rtol=1e-3)


@contextmanager
def masked(model, *blindings):
    """Eager attention with a mask for each head, on one whole text without a cache."""

    def narrow(module, args, kwargs):
        mask = kwargs["attention_mask"].repeat(1, 4, 1, 1)
        for heads, hidden, start in blindings or [(HEADS, HIDDEN, START)]:
            for head in (head for layer, head in heads if layer == module.layer_idx):
                mask[0, head, start:, [p for p in hidden if p < mask.shape[-1]]] = -torch.inf
        return args, kwargs | {"attention_mask": mask}

    parts = model.get_decoder().named_modules()
    with oracle.eager(model), ExitStack() as hooks:
        for module in (
            m for name, m in parts if name.endswith(("self_attn", ".attn", "attention"))
        ):
            hooks.enter_context(module.register_forward_pre_hook(narrow, with_kwargs=True))
        yield


@torch.no_grad()
def plain(model, tokens, *blindings):
    with masked(model, *blindings):
        wanted = oracle.logits(model, tokens)
    assert (wanted - oracle.logits(model, tokens)).abs().max() > 0.01
    return wanted


def blinded(model):
    return locos.blinded(model, HEADS, HIDDEN, START)


def padded(side="left"):
    pads = [PAD_ID] * (len(LONG) - len(SHORT))
    ids = torch.tensor([LONG, pads + SHORT if side == "left" else SHORT + pads])
    return {"input_ids": ids, "attention_mask": (ids != PAD_ID).long()}


def assert_generated(model, found, prompts):
    each = len(found.sequences) // len(prompts)
    for row, logits in enumerate(torch.stack(found.logits, 1)):
        prompt = prompts[row // each]
        tokens = prompt + found.sequences[row, len(LONG) : -1].tolist()
        assert_close(logits, plain(model, tokens)[len(prompt) - 1 :])


@pytest.mark.parametrize("family", EVERY)
def test_a_forward_call_its_gradient_and_generation(family):
    model = shared_model(family)
    embedding = model.get_input_embeddings().weight

    def results():
        logits = oracle.logits(model, LONG)
        return logits, *torch.autograd.grad(logits[-3:, 7].sum(), embedding)

    with blinded(model):
        found, generated = results(), model.generate(**padded(), **GREEDY)
    with masked(model):
        assert_close(found, results())
    assert_generated(model, generated, [LONG, SHORT])


@pytest.mark.parametrize("family", SPARSE)
@torch.no_grad()
def test_sparse_attention_keeps_its_choice_of_keys(family):
    model, text = shared_model(family), [*range(300, 340)]
    intact = oracle.logits(model, text)
    with locos.blinded(model, HEADS, range(1, 20), 35):
        found = oracle.logits(model, text)
    assert_close(found[:35], intact[:35])
    assert (found - intact).abs().max() > 0.01


@pytest.mark.parametrize("side", ["left", "right"])
@torch.no_grad()
def test_padding_is_not_counted(side):
    batch = padded(side)
    with blinded(shared_model()) as model:
        logits = model(*batch.values()).logits
    for found, real, tokens in zip(logits, batch["attention_mask"], [LONG, SHORT], strict=True):
        assert_close(found[real.bool()], plain(model, tokens))


@torch.no_grad()
def test_more_rows_than_a_tile_and_nested_blocks():
    model, text = shared_model("gemma3"), [*range(300, 600)]
    outer, inner = ([(1, 0), (1, 3)], range(5, 200), 140), ([(1, 3), (2, 1)], range(150, 290, 2), 0)
    with locos.blinded(model, *outer):
        with locos.blinded(model, *inner):
            both = oracle.logits(model, text)
        one = oracle.logits(model, text)
    assert_close(both, plain(model, text, outer, inner))
    assert_close(one, plain(model, text, outer))


@pytest.mark.parametrize(
    "options",
    [
        {"use_cache": False},
        {"prefill_chunk_size": 6},
        {"do_sample": True, "num_return_sequences": 2},
    ],
    ids=str,
)
def test_other_ways_of_generating(options):
    with blinded(shared_model()) as model:
        found = model.generate(**padded(), **GREEDY, **options)
    assert_generated(model, found, [LONG, SHORT])


def test_beams():
    options = {"num_beams": 2, "length_penalty": 0.0, "output_scores": True}
    with blinded(shared_model()) as model:
        found = model.generate(**padded(), **GREEDY, **options)
    for prompt, text, score in zip(
        [LONG, SHORT], found.sequences, found.sequences_scores, strict=True
    ):
        reply = text[len(LONG) :].tolist()
        chances = plain(model, prompt + reply[:-1])[len(prompt) - 1 :].log_softmax(-1)
        assert_close(score, chances[range(len(reply)), reply].sum())


@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
@pytest.mark.parametrize("family", ["llama", "mistral", "qwen3.5"])
@torch.no_grad()
def test_a_cache_from_before_the_block(family):
    model = shared_model(family)
    cache = model(IDS[:, :START], use_cache=True).past_key_values
    with blinded(model):
        found = model.generate(IDS, past_key_values=cache, **GREEDY)
    assert_generated(model, found, [LONG])


@torch.no_grad()
def test_attention_weights_show_it():
    with oracle.eager(model := tiny_model()), blinded(model):
        weights = model(IDS, output_attentions=True).attentions[0][0]
    assert not weights[1:3, START:, HIDDEN].any()
    assert weights[[0, 3], -1][:, HIDDEN].all()
    assert_close(weights.sum(-1), torch.ones(4, len(LONG)))


@torch.no_grad()
def test_it_composes_with_the_other_blocks_in_any_order(tokenizer):
    model, options = shared_model(), {"tokenizer": tokenizer, "calibration": ["A long road."]}
    with (
        locos.ablated(model, "1-1", **options),
        by_hand.ablated(model, "llama", [(0, 1)], "output-zero"),
    ):
        wanted = plain(model, LONG)
    with blinded(model), locos.scaled(model, "0-1", 0):
        inside = oracle.logits(model, LONG)
    with locos.scaled(model, "0-1", 0), blinded(model):
        assert_close(oracle.logits(model, LONG), inside)
    with blinded(model), locos.ablated(model, "1-1", **options), locos.scaled(model, "0-1", 0):
        assert_close(oracle.logits(model, LONG), wanted)


@pytest.mark.filterwarnings("ignore:.*activation_checkpointing_enable")
@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("backward_within", [True, False])
def test_checkpointed_gradients_are_those_of_the_forward_call(reentrant, backward_within):
    def gradients(model):
        loss = model.train()(IDS, labels=IDS, use_cache=False).loss
        with blinded(model):
            loss = loss + model(IDS, use_cache=False).logits[0, -1, 7]
            if backward_within:
                loss.backward()
        if not backward_within:
            loss.backward()
        return [parameter.grad for parameter in model.parameters()]

    checkpointed = tiny_model()
    checkpointed.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_close(gradients(checkpointed), gradients(tiny_model()))


@torch.no_grad()
def test_an_adapter_another_kernel_and_a_model_with_the_same_config(monkeypatch):
    for interface in AttentionInterface, AttentionMaskInterface:
        monkeypatch.setitem(interface._global_mapping, "other", interface()["sdpa"])
    model = tiny_model()
    model.config._attn_implementation = "other"
    twin = copy.deepcopy(model, {id(model.config): model.config})
    with blinded(get_peft_model(model, LoraConfig(r=2, target_modules=["v_proj"]))) as adapted:
        found, intact = oracle.logits(adapted, LONG), oracle.logits(twin, LONG)
    assert_close(found, plain(shared_model(), LONG))
    assert_close(intact, oracle.logits(shared_model(), LONG))


@pytest.mark.parametrize("kind", [set, iter, np.array, torch.tensor, lambda x: [*np.array(x * 2)]])
@torch.no_grad()
def test_positions_of_any_kind(kind):
    with locos.blinded(shared_model(), HEADS, kind(HIDDEN), torch.tensor(START)) as model:
        found = oracle.logits(model, LONG)
    assert_close(found, plain(model, LONG))


@pytest.mark.parametrize(
    ("positions", "start"),
    [
        *((bad, 0) for bad in ([], [-1], [1.0], [False, True], "3", None, slice(2), [[1], [2]])),
        *((bad, 0) for bad in (torch.ones(3, dtype=torch.bool), np.ones(3))),
        *(([1], bad) for bad in (-1, 0.5, None, True)),
    ],
    ids=str,
)
def test_bad_positions(positions, start):
    block = locos.blinded(None, HEADS, positions, start)
    with pytest.raises(locos.InputError, match="index from 0"), block:
        pass


def test_positions_that_no_text_reaches_are_pointed_out():
    block = locos.blinded(shared_model(), HEADS, [len(LONG)])
    with pytest.warns(UserWarning, match="hid nothing"), block as model:
        model(IDS)


@pytest.mark.parametrize(
    ("family", "hidden", "start"), [("llama", [0], 0), ("mistral", range(4, 16), 15)]
)
def test_a_token_with_nothing_to_see_is_refused(family, hidden, start):
    block = locos.blinded(shared_model(family), HEADS, hidden, start)
    with pytest.raises(locos.InputError, match="no position to see"), block as model:
        model(IDS)


def test_what_cannot_be_right_is_refused(tokenizer, tmp_path):
    class Pruning(DynamicCache):
        pass

    model = tiny_model()
    folder = pattern(tmp_path, model)
    with blinded(model):
        for attempt in (
            lambda: model(IDS, position_ids=torch.arange(len(LONG))[None] % 7),
            lambda: model(IDS, torch.zeros(1, 1, len(LONG), len(LONG))),
            lambda: model(IDS, past_key_values=Pruning()),
            lambda: model.generate(IDS, max_new_tokens=2, cache_implementation="static"),
            lambda: model.model.layers[0](torch.ones(1, 2, 32)),
        ):
            with pytest.raises(locos.InputError, match="cannot tell each token's position"):
                attempt()
        for attempt in (
            lambda: detect(model, tokenizer),
            lambda: locos.evaluate(model, tokenizer, task=rows()),
            lambda: locos.trace(model, tokenizer, rows()[0], HEADS),
            lambda: copy.deepcopy(model.model.layers[2]),
            lambda: model.save_pretrained(tmp_path / "saved"),
        ):
            with pytest.raises(locos.InputError, match="outside the"):
                attempt()
    for reverse in (1, -1):
        outer, inner = [locos.compressed(model, folder, keep=0.5), blinded(model)][::reverse]
        with pytest.raises(locos.InputError, match=r"locos\.compressed"), outer, inner:
            model(IDS)
    with blinded(model), pytest.raises(locos.UnsupportedModelError, match="in layer 2"):
        model.model.layers[2].self_attn.forward = lambda hidden_states, **_: (hidden_states, None)
        model(IDS)
