"""Ablations equal hand-written hooks, and touch nothing but their heads."""

from typing import get_args

import pytest
import torch

import locos
from locos._names import Mode

from support import by_hand, oracle
from support.tiny import FAMILIES, UNUSUAL, shared_model, tiny_model
from support.tiny_trials import assert_close, detect, encode, expected, rows

CASES = [*((mode, "all") for mode in get_args(Mode)), ("query-mean", "decode")]
HEADS = [(0, 1), (0, 2), (2, 3)]
CALIBRATION = ["The morning was cold, and the road was long.", "Nobody came along the river."]


@pytest.fixture(scope="module")
def prompt(tokenizer):
    return list(encode(tokenizer, rows())[-1].tokens)


@pytest.mark.parametrize("family", [*FAMILIES, *UNUSUAL])
@torch.no_grad()
def test_every_mode_equals_plain_hooks(family, model, tokenizer, prompt):
    if family == "gemma2":  # Older releases let sdpa drop a soft-cap.
        model = tiny_model(family, attn_implementation="eager")
    texts, last = [tokenizer(text).input_ids for text in CALIBRATION], len(prompt) - 1
    intact = oracle.logits(model, prompt)[last]
    means = {
        mode: by_hand.means(model, family, mode, texts) for mode in ("query-mean", "output-mean")
    }
    for mode, scope in CASES:
        with locos.ablated(
            model, HEADS, mode, scope=scope, tokenizer=tokenizer, calibration=CALIBRATION
        ):
            generated = model.generate(
                torch.tensor([prompt]),
                max_new_tokens=2,
                do_sample=False,
                output_logits=True,
                return_dict_in_generate=True,
            )
        tokens, first = generated.sequences[0, :-1].tolist(), last * (scope == "decode")
        with by_hand.ablated(model, family, HEADS, mode, means.get(mode), first):
            wanted = oracle.logits(model, tokens)[last:]
        assert (wanted[0] - intact).abs().max() > 1e-2
        case = f"{mode}, {scope}"
        assert_close({case: torch.cat(generated.logits).numpy()}, {case: wanted.numpy()})


@pytest.mark.parametrize(("family", "visible"), [("llama", None), ("olmo2", None), ("mistral", 12)])
@torch.no_grad()
def test_a_zero_query_gives_the_mean_of_the_visible_values(family, visible, prompt):
    model, seen = tiny_model(family), {}
    attention = model.model.layers[1].self_attn
    with locos.ablated(model, [(1, 3)], "query-zero"):
        attention.v_proj.register_forward_hook(lambda *call: seen.update(values=call[2][0]))
        attention.o_proj.register_forward_pre_hook(lambda _, args: seen.update(heads=args[0][0]))
        oracle.logits(model, prompt)
    values = seen["values"][-(visible or len(prompt)) :, 16:]
    torch.testing.assert_close(seen["heads"][-1, 48:], values.mean(0))


@pytest.mark.parametrize("mode", ["query-mean", "query-zero"])
@torch.no_grad()
def test_on_olmo2_ablating_a_head_leaves_its_neighbours_attention_alone(mode, tokenizer, prompt):
    model = shared_model("olmo2")
    attention = model.model.layers[1].self_attn

    def moved(**options):
        before = oracle.attend(model, prompt)[1][attention][1]
        with locos.ablated(
            model, ["1-0"], mode, tokenizer=tokenizer, calibration=CALIBRATION, **options
        ):
            after = oracle.attend(model, prompt)[1][attention][1]
        return (after - before)[0].abs().amax((1, 2))

    isolated, raw = moved(), moved(isolate=False)
    assert isolated[0] > 0.1
    assert isolated[1:].tolist() == [0, 0, 0]
    assert raw[1:].min() > 0.01


@torch.no_grad()
def test_a_batch_is_ablated_in_every_row(prompt):
    model, texts = shared_model("qwen3"), [prompt, prompt[::-1]]
    with locos.ablated(model, HEADS, "query-zero"):
        found = model(torch.tensor(texts)).logits
    with by_hand.ablated(model, "qwen3", HEADS, "query-zero"):
        wanted = torch.stack([oracle.logits(model, text) for text in texts])
    assert_close({"logits": found.numpy()}, {"logits": wanted.numpy()})


@pytest.mark.parametrize("mode", ["query-zero", "output-zero"])
def test_an_ablated_model_can_be_measured(mode, tokenizer):
    model = shared_model()
    with locos.ablated(model, HEADS, mode):
        found = detect(model, tokenizer, detectors=["locos", "dla", "locos-exact"])
    with by_hand.ablated(model, "llama", HEADS, mode):
        assert_close(found, expected(model, tokenizer))


def test_a_layer_without_softmax_attention_has_no_heads():
    refusal = pytest.raises(locos.InputError, match="no head 1-0")
    with refusal, locos.ablated(shared_model("qwen3-next"), ["1-0"], "output-zero"):
        pass
