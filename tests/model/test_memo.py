"""A model is verified and calibrated once, and again after anything has changed."""

import copy
import gc
import weakref
from collections import Counter

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

import locos
from locos._model import checks
from locos._model.engine import Engine

from support import by_hand, commands, oracle
from support.tiny import randomised, save_tiny, tiny_model, tiny_tokenizer

HEAD, TEXTS, TOKENS = (2, 1), ["The road was long."], list(range(300, 310))


@pytest.fixture
def work(monkeypatch):
    """Counts the verifications and the calibrations."""
    counts = Counter()
    for owner, name in ((checks, "discover"), (Engine, "calibrate")):
        real = getattr(owner, name)

        def counted(*args, real=real, name=name, **kwargs):
            counts[name] += 1
            return real(*args, **kwargs)

        monkeypatch.setattr(owner, name, counted)
    return counts


@torch.no_grad()
def assert_right(model, tokenizer, texts=TEXTS):
    with locos.ablated(model, [HEAD], "output-mean", tokenizer=tokenizer, calibration=texts):
        found = oracle.logits(model, TOKENS)
    means = by_hand.means(model, "llama", "output-mean", tokenizer(texts).input_ids)
    with by_hand.ablated(model, "llama", [HEAD], "output-mean", means):
        torch.testing.assert_close(found, oracle.logits(model, TOKENS), atol=1e-4, rtol=0)


def values(model):
    return model.model.layers[2].self_attn.v_proj


def train(model):
    ids = torch.tensor([TOKENS])
    model(ids, labels=ids).loss.backward()
    torch.optim.SGD(model.parameters(), lr=1).step()


def swap_heads(model):
    values(model).weight.data = values(model).weight.data.roll(16, 0)


CHANGES = {
    "through data": lambda model: values(model).weight.data[3, 5].add_(1),
    "signs": lambda model: values(model).weight.data.neg_(),
    "heads swapped": swap_heads,
    "an optimiser's step": train,
    "a state dict": lambda model: model.load_state_dict(tiny_model(seed=1).state_dict()),
    "another dtype": lambda model: model.double(),
    "a module": lambda model: model.set_submodule("model.layers.0.mlp.act_fn", torch.nn.Tanh()),
    "an attribute": lambda model: setattr(model.model.layers[0].self_attn, "scaling", 1.0),
    "a buffer": lambda model: model.model.rotary_emb.inv_freq.mul_(2),
    "the config": lambda model: model.config.rope_parameters.update(rope_theta=5.0),
    "a hook": lambda model: values(model).register_forward_hook(lambda *call: 2 * call[-1]),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_model_is_never_served_the_old_results(change, tokenizer, work):
    model = tiny_model()
    assert_right(model, tokenizer)
    CHANGES[change](model)
    assert_right(model, tokenizer)
    assert work == {"discover": 2, "calibrate": 2}


def test_a_change_in_any_bit_of_a_large_weight_shows():
    model, generator = tiny_model(), torch.Generator().manual_seed(0)
    bits, seen = model.lm_head.weight.data.view(-1).view(torch.int32), []
    for at in [0, len(bits) - 1, *torch.randint(len(bits), (4,), generator=generator).tolist()]:
        bits[at] ^= 1
        seen.append(checks.memos_of(model))
    assert len(set(map(id, seen))) == len(seen)


@pytest.mark.parametrize("family", ["llama", "phi3-longrope", "gemma3-wrapper"])
def test_use_changes_nothing(family, tmp_path, work, monkeypatch):
    model = tiny_model(family)
    model.name_or_path = str(save_tiny(tmp_path, family))
    for heads in (["0-1"], ["1-2", "2-0"]):
        with locos.scaled(model, ["0-3"], 2), locos.ablated(model, heads, calibration=iter(TEXTS)):
            model.train().generate(torch.arange(300, 360)[None], max_new_tokens=2)
        monkeypatch.setattr("locos._model.loading.Source.tokenizer", None)
    assert work == {"discover": 1, "calibrate": 1}


def test_an_adapter_that_is_switched_or_merged(tokenizer, work):
    model = get_peft_model(tiny_model(), LoraConfig(r=2, target_modules=["v_proj"])).eval()
    randomised(values(model.base_model.model).lora_B)
    for _ in range(2):
        assert_right(model, tokenizer)
        with model.disable_adapter():
            assert_right(model, tokenizer)
    assert work["calibrate"] == 2
    assert_right(model.merge_and_unload(), tokenizer)


def test_other_texts_and_another_tokenizer(work):
    model, tokenizer = tiny_model(), tiny_tokenizer()
    assert_right(model, tokenizer)
    assert_right(model, tokenizer, ["Nobody came."])
    tokenizer.add_tokens(["road was"])
    model.resize_token_embeddings(len(tokenizer) + 4096, mean_resizing=False)
    assert_right(model, tiny_tokenizer())
    assert_right(model, tokenizer)
    assert work["calibrate"] == 4


def test_the_built_in_prompts_are_calibrated_again_for_another_template(monkeypatch):
    model, tokenizer, asked = tiny_model(), tiny_tokenizer(), []
    means = {2: torch.zeros(4, 16)}
    monkeypatch.setattr(
        "locos._ablate.blocks.calibration_means", lambda *_: asked.append(1) or means
    )
    for template, count in ((tokenizer.chat_template, 1), (tokenizer.chat_template, 1), (None, 2)):
        tokenizer.chat_template = template
        with locos.ablated(model, [HEAD], tokenizer=tokenizer):
            tokenizer(["a", "b c"], padding=True)
        assert len(asked) == count


def test_means_stay_with_the_block_or_hook_that_they_were_taken_under(tokenizer):
    model, strength = tiny_model(), [2.0]
    for factor in (3, 0):
        with locos.scaled(model, ["0-1"], factor):
            assert_right(model, tokenizer)
    assert_right(model, tokenizer)
    with values(model).register_forward_hook(lambda *call: strength[0] * call[-1]):
        assert_right(model, tokenizer)
        strength[0] = -1.0
        assert_right(model, tokenizer)
    assert_right(model, tokenizer)


@torch.no_grad()
def test_a_runs_means_are_reused_for_its_own_model_only(tiny_run, tmp_path, tokenizer, work):
    commands.succeeds(*commands.ablation(tiny_run, "--mode", "output-mean"))
    export = "--format", "checkpoint", "--k", 2, "--mode", "output-mean", "-o", tmp_path / "baked"
    commands.succeeds("export", tiny_run, *export)
    wanted = oracle.logits(AutoModelForCausalLM.from_pretrained(tmp_path / "baked"), TOKENS)
    model, heads = tiny_model(), locos.load_scores(tiny_run).top(2)
    options = {"tokenizer": tokenizer, "calibration": tiny_run}
    work.clear()
    with locos.ablated(model, heads, "output-mean", **options):
        torch.testing.assert_close(oracle.logits(model, TOKENS), wanted, atol=1e-4, rtol=0)
    assert not work["calibrate"]
    values(model).weight.data[0, 0] += 1
    refusal = pytest.raises(locos.InputError, match="model weights")
    with refusal, locos.ablated(model, heads, "output-mean", **options):
        pass


def test_a_model_is_neither_kept_alive_nor_copied_with_its_memory(tokenizer, work):
    model = tiny_model()
    values(model).register_forward_hook(lambda *_, owner=model: None)
    assert_right(model, tokenizer)
    assert_right(copy.deepcopy(model), tokenizer)
    assert work == {"discover": 2, "calibrate": 2}
    alive = [weakref.ref(part) for part in (*model.modules(), *model.parameters())]
    del model
    gc.collect()
    assert not any(part() is not None for part in alive)


def test_running_out_of_memory_says_nothing_about_a_shortcut(monkeypatch):
    def exhausted(*_):
        raise RuntimeError("DefaultCPUAllocator: can't allocate memory")

    model = tiny_model()
    with monkeypatch.context() as patch:
        patch.setattr(checks._Checks, "_reuse_error", exhausted)
        with pytest.raises(RuntimeError, match="allocate"), checks.verified(model):
            pass
    with checks.verified(model) as engine:
        assert engine.reuses_layers
