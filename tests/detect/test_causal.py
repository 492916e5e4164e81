"""`patching` equals a plain hook loop, `atp` plain autograd, and each is close to the other."""

from contextlib import ExitStack

import numpy as np
import pytest
import torch

import locos
from locos._model import gradients as patching

from support import by_hand, oracle
from support.scorers import runner_of
from support.tiny import GRADIENT_FAMILIES, tiny_model
from support.tiny_trials import assert_close, detect, encode, rows

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
CAUSAL = ["patching", "atp"]


@pytest.fixture
def short_chunks(monkeypatch):
    monkeypatch.setattr(patching, "chunk_size", lambda _: 24)


def run(model, tokens, edit=lambda _layer, z: z):
    """The logits, and each attention layer's head outputs as they were projected."""
    outputs = []

    def hook(_module, args):
        outputs.append(edit(len(outputs), args[0].unflatten(-1, (by_hand.HEADS, -1))))
        return outputs[-1].flatten(-2)

    with oracle.eager(model), ExitStack() as hooks:
        for attention in by_hand.attentions(model).values():
            name = next(name for name in ("o_proj", "c_proj", "dense") if hasattr(attention, name))
            hooks.enter_context(getattr(attention, name).register_forward_pre_hook(hook))
        return oracle.logits(model, tokens), outputs


def plain(model, tokenizer, trial):
    stop, gold = tokenizer.convert_tokens_to_ids("."), trial.gold[0]
    corrupt = [stop if j in trial.needle else token for j, token in enumerate(trial.tokens)]
    _, clean = run(model, trial.tokens)
    logits, outputs = run(model, corrupt)
    wrong = next(t for t in logits[-1].argsort(descending=True).tolist() if t != gold)
    margin = logits[-1, gold] - logits[-1, wrong]
    slopes = torch.autograd.grad(margin, outputs)
    gains = []
    with torch.no_grad():
        atp = [((a - b) * g).sum((0, 1, 3)) for a, b, g in zip(clean, outputs, slopes, strict=True)]
        for layer, head in np.ndindex(len(clean), by_hand.HEADS):

            def restore(at, z, layer=layer, head=head):
                if at == layer:
                    z[:, :, head] = clean[layer][:, :, head]
                return z

            patched = run(model, corrupt, restore)[0][-1]
            gains.append(float(patched[gold] - patched[wrong] - margin))
    return {"patching": np.array(gains), "atp": torch.cat(atp).numpy()}


@pytest.mark.usefixtures("short_chunks")
@pytest.mark.parametrize("family", GRADIENT_FAMILIES)
def test_scores_equal_the_plain_ones(family, model, tokenizer):
    # One part of the needle is several chunks away, and one is inside a sliding window.
    row = rows(filler=1)[0] | {"evidence": ["It was Maya", "Omar left"]}
    (trial,) = encode(tokenizer, [row])
    assert len(trial.tokens) - trial.needle[0] > 48
    assert_close(detect(model, tokenizer, [row], CAUSAL), plain(model, tokenizer, trial), 1e-3)


@pytest.mark.parametrize("family", ["llama", "qwen3-next"])
def test_a_needle_that_starts_the_prompt_of_a_failing_trial(family, model, tokenizer):
    row = {"prompt": "Omar left. Who?", "answer": "Omar", "evidence": "Omar"}
    (trial,) = encode(tokenizer, [row])
    assert trial.needle[0] == 0
    scores = locos.detect(model, tokenizer, [row], CAUSAL, max_new_tokens=4, progress=False)
    assert not scores.best_trials("0-0")[0]["passed"]
    found = {name: scores[name].values for name in CAUSAL}
    assert_close(found, plain(model, tokenizer, trial), 1e-3)


def test_atp_agrees_with_patching(tokenizer):
    # One token of many is corrupted, since atp is exact only for small changes.
    probes = [row | {"evidence": "left"} for row in rows()]
    exact, atp = detect(tiny_model(), tokenizer, probes, CAUSAL).values()
    assert np.corrcoef(exact, atp)[0, 1] > 0.95
    assert exact.argmax() == atp.argmax()


@pytest.mark.parametrize("frozen", [False, True])
def test_the_parameters_are_left_as_they_were(frozen, tokenizer):
    model, probes = tiny_model(), rows()[:1]
    wanted = plain(model, tokenizer, *encode(tokenizer, probes))
    model.requires_grad_(not frozen)
    with torch.inference_mode():
        found = detect(model, tokenizer, probes, ["atp"])
    assert_close(found, wanted, 1e-3)
    assert all(p.grad is None and p.requires_grad != frozen for p in model.parameters())


@pytest.mark.usefixtures("short_chunks")
@pytest.mark.parametrize("family", ["gemma3", "qwen3-next"])
def test_the_gradient_of_any_metric_at_chosen_rows(family, tokenizer):
    model, tokens, first = tiny_model(family), encode(tokenizer, rows())[0].tokens, 9

    def metric(logits):
        return logits[-1].logsumexp(-1).square()

    logits, outputs = run(model, tokens)
    wanted = torch.stack(torch.autograd.grad(metric(logits), outputs))[:, 0, first:]
    with runner_of(model.requires_grad_(False), tokenizer) as runner:
        parts = list(patching.head_gradients(runner.engine, tokens, metric, first))[::-1]
    assert parts[0].first == first
    found = torch.cat([torch.stack(part.gradients) for part in parts], dim=1)
    assert_close({"slopes": found.numpy()}, {"slopes": wanted.numpy()})


def test_a_model_that_gives_no_gradient_is_refused(tokenizer):
    model = tiny_model()
    model.model.layers[1].self_attn.o_proj.register_forward_hook(lambda *call: call[-1].detach())
    with pytest.raises(
        locos.UnsupportedModelError, match=r"needs gradients.* model\.layers\.1\.self_attn"
    ):
        detect(model, tokenizer, rows()[:1], ["atp"])


def test_in_bfloat16(tokenizer):
    model, probes = tiny_model(), [rows()[3] | {"evidence": "road with"}]
    exact = detect(model, tokenizer, probes, [*CAUSAL, "window"])
    assert_close(detect(model.bfloat16(), tokenizer, probes, [*CAUSAL, "window"]), exact, 0.15)
