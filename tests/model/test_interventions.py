"""However a model is run within a block, the result is right or there is a refusal."""

import copy
import itertools
from concurrent.futures import ThreadPoolExecutor
from typing import get_args

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import CompileConfig

import locos
from locos._names import Ablation, Mode, Scope

from support import by_hand, oracle
from support.tiny import PAD_ID, shared_model, tiny_model
from support.tiny_trials import detect

HEADS = [(0, 1), (0, 2), (2, 3)]
LONG, SHORT = [*range(300, 307)] * 2, list(range(500, 509))
IDS = torch.tensor([LONG])
GREEDY = {
    "max_new_tokens": 4,
    "do_sample": False,
    "output_logits": True,
    "return_dict_in_generate": True,
}


def assert_close(found, wanted):
    torch.testing.assert_close(found, wanted, atol=2e-4, rtol=1e-4)


@torch.no_grad()
def by_plain_hooks(tokens, first=0, family="llama"):
    model = shared_model(family)
    with by_hand.ablated(model, family, HEADS, "output-zero", first=first):
        wanted = oracle.logits(model, tokens)
    assert (wanted - oracle.logits(model, tokens))[-1].abs().max() > 0.01
    return wanted


def decoding(model):
    return locos.ablated(model, HEADS, "output-zero", scope="decode")


def padded(side):
    pads = [PAD_ID] * (len(LONG) - len(SHORT))
    ids = torch.tensor([LONG, pads + SHORT if side == "left" else SHORT + pads])
    return {"input_ids": ids, "attention_mask": (ids != PAD_ID).long()}


def with_scaled_weights(factor):
    model = tiny_model()
    for layer, head in HEADS:
        model.model.layers[layer].self_attn.o_proj.weight.data[:, 16 * head :][:, :16] *= factor
    return model


def test_a_label_names_its_ablation():
    for settings in itertools.product(get_args(Mode), get_args(Scope), [True, False]):
        ablation = Ablation((locos.Head(1, 2),), *settings)
        named = Ablation.of_label(ablation.label, ablation.heads, None)
        assert named == ablation or (named.hook_point, ablation.isolate) == ("output", False)
    with pytest.raises(locos.InputError):
        Ablation.of_label("query-mean+fast", (), None)


@pytest.mark.parametrize("factor", [0, 2.5, -1])
def test_scaling_equals_scaled_weights(factor):
    with locos.scaled(shared_model(), ["0-1", (0, 2), locos.Head(2, 3), "0-1"], factor) as model:
        assert_close(model(IDS).logits, with_scaled_weights(factor)(IDS).logits)


@pytest.mark.parametrize(
    "factor",
    [
        float("nan"),
        "2",
        None,
        [1, 2, float("inf")],
        [1, 2],
        torch.ones(1),
        torch.ones(3, 1),
        {1, 2, 3},
    ],
)
def test_factors_are_finite_and_as_many_as_the_heads(factor):
    with pytest.raises(locos.InputError, match="finite"), locos.scaled(None, HEADS, factor):
        pass


@pytest.mark.parametrize("factors", [[1, 2], torch.ones(2, requires_grad=True)])
def test_a_head_has_one_factor(factors):
    with pytest.raises(locos.InputError, match="twice"), locos.scaled(None, ["0-1"] * 2, factors):
        pass


@pytest.mark.parametrize("kind", [torch.clone, list, torch.Tensor.tolist])
def test_each_head_gets_its_own_factor_and_gradient(kind):
    factors, heads = torch.tensor([0.5, -2, 3], requires_grad=True), [(2, 3), (0, 2), (0, 1)]
    plain, slopes = tiny_model(), []
    weights = [plain.model.layers[layer].self_attn.o_proj.weight for layer, _ in heads]
    columns = [slice(16 * head, 16 * head + 16) for _, head in heads]
    for weight, own, factor in zip(weights, columns, factors.tolist(), strict=True):
        weight.data[:, own] *= factor
    (wanted := plain(IDS, labels=IDS).loss).backward()
    for weight, own, factor in zip(weights, columns, factors.tolist(), strict=True):
        slopes.append((weight * weight.grad)[:, own].sum() / factor)
    with locos.scaled(shared_model(), heads, factors=kind(factors)) as model:
        found = model(IDS, labels=IDS).loss
    assert_close(found, wanted)
    if kind is not torch.Tensor.tolist:
        assert_close(*torch.autograd.grad(found, factors), torch.stack(slopes))


def test_blocks_compose():
    model = shared_model()
    with locos.scaled(model, HEADS, 2):
        with locos.scaled(model, HEADS, 3):
            assert_close(model(IDS).logits, with_scaled_weights(6)(IDS).logits)
        assert_close(model(IDS).logits, with_scaled_weights(2)(IDS).logits)
    with locos.scaled(model, HEADS[:1], 0), locos.ablated(model, HEADS[1:], "output-zero"):
        found = model(IDS).logits[0]
    assert_close(found, by_plain_hooks(LONG))


def test_a_mean_is_taken_within_a_decode_block_as_outside_it(tokenizer):
    options = {"tokenizer": tokenizer, "calibration": ["The road was long."]}
    first, second = tiny_model(), tiny_model()
    with decoding(first), locos.ablated(first, ["1-0"], **options):
        found = first(IDS).logits
    with locos.ablated(second, ["1-0"], **options), decoding(second):
        assert_close(found, second(IDS).logits)


def test_a_factor_gets_its_gradient():
    factor = torch.tensor(1.5, requires_grad=True)
    with locos.scaled(shared_model(), HEADS, factor) as model:
        (slope,) = torch.autograd.grad(model(IDS, labels=IDS).loss, factor)
    up, down = (with_scaled_weights(f)(IDS, labels=IDS).loss.item() for f in (1.52, 1.48))
    assert slope.item() == pytest.approx((up - down) / 0.04, rel=0.02)


def compiled_forward(model):
    model.forward = torch.compile(model.forward, backend="eager")


COMPILERS = {
    "wrapped": lambda model: torch.compile(model, backend="eager"),
    "in place": lambda model: model.model.layers[0].compile(backend="eager"),
    "forward": compiled_forward,
}


@pytest.mark.parametrize("way", COMPILERS)
@torch.no_grad()
def test_a_compiled_model(way):
    torch.compiler.reset()
    model, plain = tiny_model(num_hidden_layers=1), tiny_model(num_hidden_layers=1)
    wrapper = COMPILERS[way](model)
    model = model if wrapper is None else wrapper
    intact = model(IDS, use_cache=False).logits
    with locos.ablated(model, HEADS[:2], "output-zero"):
        found = model(IDS, use_cache=False).logits
    with by_hand.ablated(plain, "llama", HEADS[:2], "output-zero"):
        assert_close(found[0], oracle.logits(plain, LONG))
    assert model(IDS, use_cache=False).logits.equal(intact)


def test_generate_that_compiles_itself():
    torch.compiler.reset()
    model, config = tiny_model(num_hidden_layers=1), CompileConfig(backend="eager", mode=None)
    config._compile_all_devices = True
    options = GREEDY | {"cache_implementation": "static", "compile_config": config}
    model.generate(IDS, **options)
    with locos.ablated(model, HEADS[:2], "output-zero"):
        found, wanted = (model.generate(IDS, **each).logits for each in (options, GREEDY))
    assert_close(found, wanted)


def test_a_forward_that_passes_by_the_hooks_is_refused():
    model = tiny_model()
    with locos.scaled(model, HEADS, 2):
        model.model.layers[2].self_attn.forward = lambda hidden_states, **_: (hidden_states, None)
        with pytest.raises(locos.UnsupportedModelError, match="in layer 2"):
            model(IDS)


@pytest.mark.parametrize("family", ["llama", "gemma3-wrapper", "gpt2"])
@pytest.mark.parametrize("side", ["left", "right"])
@torch.no_grad()
def test_decode_scope_finds_the_last_token_of_each_padded_prompt(family, side):
    batch = padded(side)
    positions = (batch["attention_mask"].cumsum(-1) - 1).clamp(min=0)
    with decoding(shared_model(family)) as model:
        logits = model(**batch, position_ids=positions).logits
    for found, real, tokens in zip(logits, batch["attention_mask"], [LONG, SHORT], strict=True):
        assert_close(found[real.bool()], by_plain_hooks(tokens, len(tokens) - 1, family))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"use_cache": False},
        {"prefill_chunk_size": 4},
        {"cache_implementation": "static"},
        {"do_sample": True, "num_return_sequences": 2},
    ],
    ids=str,
)
def test_decode_scope_in_every_way_of_generating(options):
    # A static cache leaves state on the model.
    with decoding(tiny_model()) as model, torch.random.fork_rng():
        torch.manual_seed(0)
        found = model.generate(**padded("left"), **GREEDY | options)
    each = options.get("num_return_sequences", 1)
    for row, logits in enumerate(torch.stack(found.logits, 1)):
        prompt = [LONG, SHORT][row // each]
        tokens, last = prompt + found.sequences[row, len(LONG) : -1].tolist(), len(prompt) - 1
        assert_close(logits, by_plain_hooks(tokens, last)[last:])


@pytest.mark.parametrize("use_cache", [True, False])
def test_decode_scope_with_beams(use_cache):
    options = {"num_beams": 2, "length_penalty": 0.0, "output_scores": True, "use_cache": use_cache}
    with decoding(shared_model()) as model:
        found = model.generate(**padded("left"), **GREEDY, **options)
    for prompt, text, score in zip(
        [LONG, SHORT], found.sequences, found.sequences_scores, strict=True
    ):
        reply, last = text[len(LONG) :].tolist(), len(prompt) - 1
        chances = by_plain_hooks(prompt + reply[:-1], last)[last:].log_softmax(-1)
        assert_close(score, chances[range(len(reply)), reply].sum())


@pytest.mark.parametrize("assistant", ["lookup", "another", "itself"])
def test_decode_scope_with_drafted_tokens(assistant):
    model = tiny_model()
    options = {"assistant_model": model if assistant == "itself" else tiny_model()}
    with decoding(model):
        found = model.generate(
            IDS, **GREEDY, **{"prompt_lookup_num_tokens": 3} if assistant == "lookup" else options
        )
    last = len(LONG) - 1
    wanted = by_plain_hooks(found.sequences[0, :-1].tolist(), last)[last:]
    assert_close(torch.cat(found.logits), wanted)


def test_decode_scope_through_an_adapter_and_in_another_thread():
    model = get_peft_model(tiny_model(), LoraConfig(r=2, target_modules=["v_proj"])).eval()
    with decoding(model), ThreadPoolExecutor(1) as pool:
        found = pool.submit(model.generate, IDS, **GREEDY, use_cache=False).result()
    last = len(LONG) - 1
    wanted = by_plain_hooks(found.sequences[0, :-1].tolist(), last)[last:]
    assert_close(torch.cat(found.logits), wanted)


def test_decode_scope_says_where_it_cannot_tell_a_prompts_end(tokenizer):
    with decoding(shared_model()) as model:
        for attempt in (
            lambda: model(IDS, position_ids=torch.arange(len(LONG))[None] % 7),
            lambda: model.generate(IDS, max_new_tokens=1, guidance_scale=2.0),
            lambda: detect(model, tokenizer),
        ):
            with pytest.raises(locos.InputError, match="cannot tell where a prompt ends"):
                attempt()
        model(IDS[:, :-1])
        with pytest.warns(UserWarning, match="for a new prompt"):
            model(IDS)


@pytest.mark.filterwarnings("ignore:.*activation_checkpointing_enable")
@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("backward_within", [True, False])
def test_checkpointed_gradients_are_those_of_the_forward_call(reentrant, backward_within):
    def gradients(model):
        loss = model.train()(IDS, labels=IDS, use_cache=False).loss
        with (
            locos.scaled(model, HEADS, 3),
            locos.ablated(model, "1-0", "query-zero", scope="decode"),
        ):
            loss = loss + model(IDS, use_cache=False).logits[0, -1, 7]
            if backward_within:
                loss.backward()
        if not backward_within:
            loss.backward()
        return [parameter.grad for parameter in model.parameters()]

    checkpointed = tiny_model()
    checkpointed.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_close(gradients(checkpointed), gradients(tiny_model()))


def test_a_block_entered_in_inference_mode_lets_gradients_through():
    model = tiny_model()
    block = locos.scaled(model, HEADS, 2)
    with torch.inference_mode(), block, torch.inference_mode(False), torch.enable_grad():
        model(IDS, labels=IDS).loss.backward()
    plain = with_scaled_weights(2)
    plain(IDS, labels=IDS).loss.backward()
    assert_close(model.model.embed_tokens.weight.grad, plain.model.embed_tokens.weight.grad)


@pytest.mark.parametrize("part", ["", "model", "model.layers.2"])
def test_a_copy_within_a_block_is_refused(part):
    model = shared_model()
    with locos.scaled(model, HEADS, 2), pytest.raises(locos.InputError, match="outside the block"):
        copy.deepcopy(model.get_submodule(part))
