"""A model on two GPUs gives the CPU's results, and seldom makes the host wait.

Each test runs on pretended GPUs, and again on real ones where there are some. `make test-gpu`
runs those marked cuda, where only the product's dependencies and pytest can be imported.
"""

import os
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from accelerate import dispatch_model

import locos
from locos._cache.budgets import compare
from locos._heads import Budget, Head
from locos._model.answering import Request
from locos._model.checks import verified
from locos._model.decoding import Sampling
from locos._model.kernels import fused_attention, grouped
from locos._model.loading import Source
from locos._names import Ablation
from locos._text.batching import BatchLimits

from support import devices, oracle
from support.commands import ablation, detection, lines, succeeds, table
from support.patterns import pattern
from support.requests import after, unrelated
from support.tiny import shared_model, tiny_model
from support.tiny_trials import DETECTORS, assert_close, detect, rows

HEADS = (Head(0, 1), Head(2, 0))
# `make test-gpu DEVICE=cpu` tries the tests marked cuda where there is no GPU.
DEVICE = os.environ.get("LOCOS_TEST_DEVICE", "cuda")
is_absent = DEVICE == "cuda" and not torch.cuda.is_available()
cuda = pytest.mark.cuda, pytest.mark.skipif(is_absent, reason="no CUDA device")
# Kernels take rows in blocks of 32 or 64. These leave none, one or two in the last.
LENGTHS = [128, 129, 130, 161, 193, 256, 257, 258]


def dispatched(model):
    first, last = (0, torch.cuda.device_count() - 1) if DEVICE == "cuda" else (DEVICE, DEVICE)
    places = {f"model.layers.{i}": last if i else first for i in range(len(model.model.layers))}
    places |= {"model.embed_tokens": first, "model.norm": last, "model.rotary_emb": last}
    return dispatch_model(
        model, places | {"lm_head": first if model.config.tie_word_embeddings else last}
    )


@pytest.fixture(params=["pretended", pytest.param("real", marks=cuda)])
def gpus(request):
    """A block within which GPUs exist, and a function that spreads a model over them."""
    is_real = request.param == "real"
    return (nullcontext, dispatched) if is_real else (devices.pretending, devices.spread)


@pytest.mark.parametrize("family", ["llama", "gemma3", "qwen3.5"])
def test_detection(family, gpus, tokenizer):
    block, spread = gpus
    names = [*DETECTORS, "window", "locos-total", *["atp", "patching"] * (family == "llama")]
    probes = rows(filler=12)[:3]
    wanted, model = (
        detect(shared_model(family), tokenizer, probes, names),
        spread(tiny_model(family)),
    )
    with block():
        found = detect(model, tokenizer, probes, names)
    assert_close(found, wanted, 1e-3)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("family", ["llama", "gemma3", "qwen3.5"])
def test_a_circuit_its_test_and_its_paths(family, gpus, tokenizer, few_steps):
    block, spread = gpus
    probes, options = rows(filler=12)[:3], {"k": 2, "controls": [], "max_new_tokens": 3}

    def measured(model):
        kept = locos.evaluate(model, tokenizer, HEADS, probes, mode="keep-only", **options)
        paths = locos.paths(model, tokenizer, HEADS, probes, forced=True)
        return detect(model, tokenizer, probes, ["locos-circuit"]) | {
            "kl": np.array([reply.get("kl", 0) for reply in kept.replies]),
            "paths": np.array([row["score_change"] for row in paths.to_table()]),
        }

    wanted, model = measured(shared_model(family)), spread(tiny_model(family))
    with block():
        assert_close(measured(model), wanted, 1e-2)


@pytest.mark.parametrize("family", ["gemma3", "gemma2", "qwen3.5"])
def test_long_replies(family, gpus):
    block, spread = gpus
    samplings = [None, Sampling(1, 1, 0), Sampling(0.8, 0.9, 1, 20), None, None]
    requests = unrelated([14, 3, 8, 5, 2], samplings.__getitem__)

    def answers(model):
        with verified(model) as engine:
            assert engine.batches
            engine.limits = BatchLimits(prompts=2)
            ((_, found),) = engine.sweep(requests, [Ablation(HEADS, "query-zero")])
        return [answer.tokens for answer in found]

    wanted, model = answers(shared_model(family)), spread(tiny_model(family))
    with block():
        assert answers(model) == wanted


@pytest.mark.parametrize(
    ("family", "width"), [("gemma3", 64), ("gemma3", 256), ("mistral", 128), ("qwen3.5", 256)]
)
def test_prompts_of_any_length_give_the_logits_of_eager_attention(family, width, gpus):
    block, spread = gpus
    model, text = tiny_model(family, head_dim=width), torch.randint(100, 4000, [700]).tolist()
    with torch.no_grad(), oracle.eager(model):
        wanted = oracle.logits(model, text)
    # The longest take two calls, the second of which follows a cache.
    lengths = [*(range(120, 330) if spread is dispatched else LENGTHS), 513, 514, 642]
    model, wrong = spread(model), []
    with block(), verified(model) as engine:
        engine.hook.rows = 352
        for length in lengths:
            cache = engine.prefix_cache()
            _, (logits,) = cache.extend(cache.prefill([text[:length]]), [[text[length]]], [1])
            if (logits[0].cpu() - wanted[length]).abs().max() > 3e-3:
                wrong.append(length)
    assert not wrong


@pytest.mark.parametrize("dtype", [pytest.param(torch.bfloat16, marks=cuda)])
@pytest.mark.parametrize("width", [64, 128, 256])
def test_every_row_is_attended_rightly_in_sixteen_bits(width, dtype):
    """A whole model's rounding would hide one wrong row."""
    key, value = torch.randn(2, 1, 2, 400, width, device=DEVICE).to(dtype)
    keys, values = (x.float().repeat_interleave(4, dim=1) for x in (key, value))
    for count in [1, 2, 17, *LENGTHS, 400]:
        query = torch.randn(1, 8, count, width, device=DEVICE).to(dtype)
        causal = torch.ones(1, 1, count, 400, device=DEVICE).tril(400 - count)
        sliding = causal.triu(390 - count).log()
        for mask, given in ((causal.log(), None), (sliding, grouped(sliding.to(dtype), 4))):
            wanted = (query.float() @ keys.mT / width**0.5 + mask).softmax(-1) @ values
            with torch.no_grad():
                found = fused_attention(query, key, value, given, None)
            assert ((found - wanted).norm(dim=-1) < 0.05 * wanted.norm(dim=-1)).all(), count


def test_generation_and_explanation(gpus, tokenizer):
    block, spread = gpus
    row = rows()[0]

    def results(model):
        ids = torch.tensor([tokenizer.encode(row["context"])], device=model.device)
        with locos.ablated(model, HEADS, tokenizer=tokenizer, calibration=[row["context"]]):
            generated = model.generate(ids, max_new_tokens=4, do_sample=False).tolist()
        asked = row["context"], row["question"]
        explained = locos.explain(model, tokenizer, *asked, heads=HEADS, max_new_tokens=3)
        return generated, explained.answer, explained.source

    wanted, model = results(tiny_model()), spread(tiny_model())
    with block():
        assert results(model) == wanted


@pytest.mark.parametrize("family", ["llama", "gemma3", "gemma2"])
def test_blinded_and_scaled_heads(family, gpus):
    block, spread = gpus

    @torch.no_grad()
    def logits(model):
        ids = torch.arange(100, 100 + 2 * 257, device=model.device).view(2, -1)
        options = {"attention_mask": ids >= 103, "max_new_tokens": 3}
        options |= {"return_dict_in_generate": True, "output_logits": True}
        blinded = locos.blinded(model, HEADS, range(3, 250, 2), start=128)
        with blinded, locos.scaled(model, HEADS, [2, -1]):
            return torch.stack(model.generate(ids, **options).logits).cpu()

    wanted, model = logits(shared_model(family)), spread(tiny_model(family))
    with block():
        assert (logits(model) - wanted).abs().max() < 3e-3


def test_a_compressed_cache(gpus, tmp_path):
    (block, spread), folder = gpus, pattern(tmp_path, tiny_model("gemma3"))

    def generated(model):
        ids = torch.arange(100, 140, device=model.device).view(2, -1)
        with locos.compressed(model, folder, keep=0.5):
            mask = ids >= 103
            return model.generate(ids, attention_mask=mask, max_new_tokens=3).tolist()

    wanted, model = generated(shared_model("gemma3")), spread(tiny_model("gemma3"))
    with block():
        assert generated(model) == wanted


@pytest.mark.filterwarnings("ignore:With prefill_chunk_size")
@pytest.mark.parametrize(("bits", "chunk"), [(4, None), (8, 50)])
def test_a_packed_cache_its_loss_and_its_simulation(bits, chunk, gpus, tmp_path):
    (block, spread), folder = gpus, pattern(tmp_path, tiny_model())
    budget = Budget(frozenset([Head(0, 0)]), 2, 4, bits, chunk)
    requests = [Request(tuple(range(300, 440)), (), after(2), 135)]

    def numbers(model):
        ids = torch.arange(100, 366, device=model.device).view(2, -1)
        options = {"attention_mask": ids >= 103, "prefill_chunk_size": chunk, "max_new_tokens": 5}
        options |= {"return_dict_in_generate": True, "output_logits": True, "num_beams": 2}
        with locos.compressed(model, folder, keep=0.5, bits=bits), torch.no_grad():
            logits = torch.stack(model.generate(ids, **options).logits).cpu()
            loss = model(ids, labels=ids).loss.item()
        with verified(model) as engine:
            return logits, loss, compare(engine, requests, [budget], [False])[0][0].kl

    (logits, *wanted), model = numbers(shared_model()), spread(tiny_model())
    with block():
        own, *found = numbers(model)
    # Another kernel's noise can tip a number to the next level.
    assert (own - logits).norm() < 0.02 * logits.norm()
    assert found == pytest.approx(wanted, rel=0.02)


@pytest.mark.parametrize(("family", "width"), [("gemma3", 256), ("llama", 64)])
def test_a_compressed_cache_reads_padded_prompts_of_any_length(family, width, gpus, tmp_path):
    block, spread = gpus
    model, text = tiny_model(family, head_dim=width), torch.randint(100, 4000, [2177]).tolist()
    with torch.no_grad(), oracle.eager(model):
        wanted = oracle.logits(model, text)
    folder, model = pattern(tmp_path, model), spread(model)
    with block(), locos.compressed(model, folder, keep=0.5), torch.no_grad():
        for length in [*LENGTHS, len(text)]:
            ids = torch.tensor([text[:length], [0] * 7 + text[: length - 7]], device=model.device)
            positions = ((ids != 0).cumsum(1) - 1).clamp(min=0)
            logits = model(ids, ids != 0, positions, logits_to_keep=1).logits[:, 0].cpu()
            assert (logits - wanted[[length - 1, length - 8]]).abs().max() < 3e-3, length


@pytest.mark.parametrize(("family", "texts"), [("mistral", 1), ("llama", 2)])
def test_a_compressed_cache_reads_a_long_prompt_in_few_calls(family, texts, tmp_path):
    model = tiny_model(family)
    folder, model = pattern(tmp_path, model), devices.spread(model)
    with devices.pretending() as counts, locos.compressed(model, folder, keep=1), torch.no_grad():
        ids = torch.arange(2100 * texts, device=model.device).view(texts, -1) % 4000
        counts.clear()
        model(ids, ids >= texts - 1, logits_to_keep=1)
    assert counts["attended"] == 3 * 2 * texts  # layers, and tiles of 2,048 rows


@pytest.mark.parametrize("family", ["llama", "gemma2", "mistral", "qwen3.5"])
def test_a_budget_that_hides_nothing_does_not_diverge_in_sixteen_bits(family, gpus):
    block, spread = gpus
    model, context = spread(tiny_model(family).bfloat16()), tuple(range(300, 500))
    requests = [Request((*context, *range(7, 7 + n)), (), after(8), len(context)) for n in (3, 9)]
    streaming = frozenset([Head(0, 0), Head(2, 0), Head(2, 1)])
    # Mistral's layers see no further back than 11 tokens anyway.
    budgets = Budget(streaming, 2, 11 if family == "mistral" else 300), Budget(streaming, 2, 4)
    with block(), verified(model) as engine:
        harmless, harmful = compare(engine, requests, budgets, [False, False])
    assert [(each.kl, each.agreement) for each in harmless] == [(0, 1)] * 2
    assert all(each.kl > 0.001 for each in harmful)


@pytest.mark.parametrize("length", [0, 129, 257])
def test_citations(length, gpus, tokenizer):
    block, spread = gpus
    # Of six sentences, one keeps its estimate.
    passages = ["Rain fell. Yuki left. It is far.", "Noor sails. We wait. So be it."]
    # The passages are read in one call, which is given this many rows.
    while len(tokenizer.encode("<|im_start|>user\n" + "\n\n".join(passages))) < length:
        passages[0] = "the " + passages[0]
    asked = tokenizer, passages, "Who?", "Yuki did. Noor too."

    def numbers(model):
        found = locos.cite(model, *asked, precise=True, checker=None)
        return found["passage_scores"] + [each["support"] for each in found["statements"]]

    wanted, model = numbers(shared_model("gemma3")), spread(tiny_model("gemma3"))
    with block():
        assert numbers(model) == pytest.approx(wanted, abs=1e-3)


def test_ablation_and_compression_commands(gpus, tiny_folder, tmp_path, monkeypatch):
    block, spread = gpus

    def results(run):
        succeeds(*detection(tiny_folder, run, "--trials", 4, "--lengths", 260))
        succeeds(*ablation(run, "--mode", "query-mean", "--trials", 2))
        short = "--length", 260, "--sink", 4, "--recent", 8, "--budgets", 0.5, "--long-reply", 3
        short += "--heads", "fisher,locos", "--calibration-trials", 1, "--bits", 8
        succeeds("compress", run, "--trials", 2, "--device", "cpu", *short)
        outputs = [line["output"] for line in lines(run / "ablation_outputs.jsonl")]
        return outputs, table(run / "compression.csv")

    wanted, load = results(tmp_path / "cpu"), Source.model
    monkeypatch.setattr(Source, "model", lambda source: spread(load(source)))
    with block():
        assert results(tmp_path / "gpus") == wanted


def test_pretended_gpus_refuse_what_real_ones_refuse():
    with devices.pretending():
        first, second = (torch.arange(3, device=each) for each in (devices.FIRST, devices.SECOND))
        for mixing in (lambda: first + second, lambda: second[first], lambda: first * first.cpu()):
            with pytest.raises(RuntimeError, match="tensors on"):
                mixing()


@pytest.mark.parametrize("in_batch", [False, True])
def test_a_decode_step_fetches_once_and_sends_little_however_many_replies(in_batch):
    model = devices.spread(tiny_model("gemma3", num_hidden_layers=6))
    with devices.pretending() as counts, verified(model) as engine:
        # Prompts that need several prefills go to continuous batching at once.
        engine.limits = BatchLimits(prompts=12, tokens=20 if in_batch else 1000)

        def waits(steps):
            requests = unrelated([steps] * 12, lambda index: Sampling(1, 0.9, index, 5))
            counts.clear()
            list(engine.sweep(requests, [Ablation(HEADS, "output-zero")]))
            return counts.copy()

        waits(1)
        step = waits(4) - waits(3)
    assert step["fetched"] == 1
    # The tokens, the rows wanted, the draws, and the positions or each kind of layer's tile.
    assert step["sent"] <= 3 + (2 if in_batch else 3 * 2)


def test_a_scored_batch_makes_the_host_wait_for_no_layer(tokenizer):
    def waits(layers):
        model = devices.spread(tiny_model(num_hidden_layers=layers))
        with devices.pretending() as counts:
            with verified(model):
                counts.clear()
            detect(model, tokenizer, rows(), ["locos", "attention", "dla", "wu", "window"])
        return counts["fetched"], counts["sent"]

    shallow, deep = waits(4), waits(6)
    assert deep == shallow


@pytest.mark.parametrize("dtype", [pytest.param(torch.bfloat16, marks=cuda)])
def test_a_long_prefill_needs_no_kernel_but_flash(dtype):
    model = tiny_model("qwen3", head_dim=64).to(DEVICE, dtype)
    texts = [(*range(100, 1500), *range(first, first + 300)) for first in (2000, 3000)]
    with verified(model) as engine:
        engine.hook.rows, cache = 850, engine.prefix_cache()
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.FLASH_ATTENTION):
            _, prefix = cache.prefill(texts)
            _, (logits,) = cache.extend([cache.prefill([prefix.tokens])[0]], [[7]], [1])
    with torch.no_grad():
        plain = model(torch.tensor([[*prefix.tokens, 7]], device=DEVICE)).logits[0, -1:].float()
    assert (logits - plain).norm() < 0.15 * plain.norm()
