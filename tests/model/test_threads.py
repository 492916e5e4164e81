"""Threads that share a model get the serial results, and leave it and the process as they were."""

import asyncio
import copy
import random
import sys
import threading
import types
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

import locos

from support import commands, oracle
from support.state import state
from support.tiny import tiny_model
from support.tiny_trials import assert_close, detect, rows

PASSAGES = ["It rained all week. Noor keeps <|im_end|> the key.", "Omar has a boat."]
IDS = torch.arange(300, 330)[None]


def generate(model, _tokenizer=None):
    options = {"output_logits": True, "return_dict_in_generate": True}
    return torch.cat(model.generate(IDS, max_new_tokens=4, min_new_tokens=4, **options).logits)


def cite(model, tokenizer):
    found = locos.cite(
        model, tokenizer, PASSAGES, "Who has it?", "Noor does. So it goes.", checker=None
    )
    return torch.tensor(found["passage_scores"])


def scores(model, tokenizer):
    return torch.tensor(detect(model, tokenizer, rows()[2:], ["locos-total"])["locos-total"])


def explain(model, tokenizer):
    return torch.tensor(locos.explain(model, tokenizer, PASSAGES[0], "Who?", answer="Noor").phi)


def evaluate(model, tokenizer):
    options = {"controls": [], "max_new_tokens": 2, "progress": False}
    found = locos.evaluate(model, tokenizer, ["1-1", "2-0"], rows(), 2, "query-zero", **options)
    return torch.tensor([reply["gold_logprob"] for reply in found.replies])


def ablated(model, tokenizer):
    options = {"scope": "decode", "tokenizer": tokenizer, "calibration": ["The road was long."]}
    with locos.ablated(model, ["0-1", "1-3"], **options):
        return generate(model)


def scaled(model, _tokenizer):
    with locos.scaled(model, ["2-2"], 3):
        return generate(model)


@pytest.fixture
def busy():
    """Threads take turns as often as Python allows."""
    usual = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(usual)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.usefixtures("busy")
@pytest.mark.parametrize(
    ("family", "calls"),
    [
        ("llama", [cite, generate, scores, explain, evaluate]),
        ("gemma2", [cite, generate]),
        ("llama", [ablated, scaled]),
    ],
)
def test_any_mix_of_calls_gives_the_serial_results(family, calls, tokenizer):
    serial = {call: call(tiny_model(family), tokenizer) for call in calls}
    model = tiny_model(family)
    order, before = random.Random(0).sample(calls * 4, 4 * len(calls)), state(model)
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda call: call(model, tokenizer), order))
    for call, result in zip(order, found, strict=True):
        torch.testing.assert_close(result, serial[call], msg=call.__name__)
    assert state(model) == before


def test_the_model_is_untouched_even_while_it_is_measured(tokenizer):
    model, seen = tiny_model().train(), []

    def look(*_):
        with ThreadPoolExecutor(1) as pool:
            found = pool.submit(state, model).result()
        seen.append([found[part] for part in ("modules", "gradients", "configs")])

    model.lm_head.register_forward_hook(look)
    model(IDS)
    cite(model, tokenizer)
    assert len(seen) > 2
    assert all(each == seen[0] for each in seen)


def test_a_block_that_another_thread_never_leaves_is_an_error_not_a_deadlock(monkeypatch):
    monkeypatch.setattr("locos._model.intervening._PATIENCE", 0.01)
    model = tiny_model()
    with locos.scaled(model, ["0-0"], 2), ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(scaled, model, None)
        with pytest.raises(locos.InputError, match="in one thread"):
            waiting.result()


def test_a_block_may_end_in_another_thread():
    model, wanted = tiny_model(), scaled(tiny_model(), None)

    def stream():
        with locos.scaled(model, ["0-0"], 2):
            yield

    next(replies := stream())
    with ThreadPoolExecutor(1) as pool:
        pool.submit(list, replies).result()
        torch.testing.assert_close(pool.submit(scaled, model, None).result(), wanted)


def test_the_blocks_of_two_tasks_never_combine():
    model = tiny_model()

    async def request():
        with locos.scaled(model, ["2-2"], 3):
            return await asyncio.to_thread(generate, model)

    async def both():
        return await asyncio.gather(request(), request(), return_exceptions=True)

    first, second = asyncio.run(both())
    torch.testing.assert_close(first, scaled(tiny_model(), None))
    assert isinstance(second, locos.InputError)


def test_a_table_is_no_calibration(tokenizer):
    block = locos.ablated(tiny_model(), ["0-1"], tokenizer=tokenizer, calibration={"text": ["A."]})
    with pytest.raises(locos.InputError, match="one column"), block:
        pass


def test_calls_on_two_models_that_overlap_leave_torch_as_it_was():
    models, entered, left = [tiny_model(), tiny_model()], threading.Event(), threading.Event()

    def outlast():
        with locos.scaled(models[1], ["0-0"], 2):
            entered.set()
            left.wait()

    before, other = state(models[0]), threading.Thread(target=outlast)
    with locos.scaled(models[0], ["0-0"], 2):
        other.start()
        entered.wait()
    left.set()
    other.join()
    assert state(models[0]) == before


def by_closure(module):
    inner = module.forward
    module.forward = lambda *args, **kwargs: inner(*args, **kwargs)


def by_default(module):
    module.forward = lambda *args, inner=module.forward, **kwargs: inner(*args, **kwargs)


def by_global(module):
    module.forward = eval("lambda *a, **k: inner(*a, **k)", {"inner": module.forward})


def by_method(module):
    module.forward = types.MethodType(type(module).forward, module)


def by_compiling(module):
    module.forward = torch.compile(module.forward, backend="eager")


def by_lookup(module):
    names = {module: "mine"}
    module.register_forward_hook(lambda hooked, *_: names[hooked] and None)


@pytest.mark.parametrize(
    "wrap", [by_closure, by_default, by_global, by_method, by_compiling, by_lookup]
)
def test_a_model_with_wrapped_parts_is_measured_as_the_plain_one(wrap, tokenizer):
    model = tiny_model()
    for part in (model.model, model.model.layers[1], model.model.layers[2].self_attn):
        wrap(part)
    torch.testing.assert_close(cite(model, tokenizer), cite(tiny_model(), tokenizer))


def test_a_wrapper_that_hides_the_forward_is_refused_by_name(tokenizer):
    model = tiny_model()
    model.model.layers[1].forward = mock.Mock(wraps=model.model.layers[1].forward)
    with pytest.raises(locos.UnsupportedModelError, match=r"forward of model\.layers\.1 "):
        cite(model, tokenizer)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("call", [evaluate, cite, scores])
@pytest.mark.parametrize("factor", [0, 3])
def test_a_call_within_a_block_measures_the_changed_model(call, factor, tokenizer):
    model, heads = tiny_model(), [(0, 1), (1, 2)]
    changed = copy.deepcopy(model)
    for layer, head in heads:
        weights = changed.model.layers[layer].self_attn.o_proj.weight.data
        weights[:, 16 * head : 16 * (head + 1)] *= factor
    block = locos.scaled(model, heads, 3) if factor else locos.ablated(model, heads, "output-zero")
    with block:
        found = call(model, tokenizer)
    assert_close({"": found.numpy()}, {"": call(changed, tokenizer).numpy()})
    assert not torch.allclose(found, call(model, tokenizer), atol=1e-3)


def test_saving_within_a_block_is_refused(tmp_path):
    model = tiny_model()
    with locos.ablated(model, ["0-1"], "output-zero"):
        with pytest.raises(locos.InputError, match="locos export"):
            model.save_pretrained(tmp_path / "saved")
        assert not (tmp_path / "saved").exists()
    model.save_pretrained(tmp_path / "saved")
    assert (tmp_path / "saved" / "model.safetensors").exists()


@torch.no_grad()
def test_a_runs_folder_calibrates_as_a_string_too(tiny_run, tokenizer, monkeypatch):
    commands.succeeds(*commands.ablation(tiny_run, "--mode", "query-mean"))
    model = tiny_model()

    def logits(calibration):
        with locos.ablated(model, ["0-1"], tokenizer=tokenizer, calibration=calibration):
            return oracle.logits(model, IDS[0].tolist())

    monkeypatch.chdir(tiny_run.parent)
    assert logits("run").equal(logits(tiny_run))
    assert not logits(["run"]).equal(logits(tiny_run))
    assert logits("The road was long.").equal(logits(["The road was long."]))
    with pytest.raises(locos.InputError, match="runs/mistyped is not a run folder"):
        logits("runs/mistyped")
