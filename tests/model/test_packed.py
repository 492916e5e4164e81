"""The quantised cache and its simulation, against whole texts that are rounded by hand."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import pytest
import torch
from transformers import TextIteratorStreamer

import locos
from locos._cache.block import cached_layers
from locos._cache.budgets import compare
from locos._data.files import read_probes
from locos._heads import Budget, cache_bytes
from locos._model.checks import verified
from locos._model.packing import Packed, rounded, sums_packed_rows
from locos._text.encoding import Encoder

from support import by_hand, oracle
from support.generating import cache_argument, cache_of, generate, storage_bytes
from support.patterns import RECENT, SINK, pattern, streaming_half
from support.requests import unrelated
from support.tiny import PAD_ID, shared_model, tiny_model, tiny_tokenizer

TEXT = torch.randint(100, 999, [200], generator=torch.Generator().manual_seed(0)).tolist()
# Its second block is packed after two more tokens.
PROMPT = TEXT[: SINK + RECENT + 126]


@torch.no_grad()
def by_hand_logits(model, text, bits, *turns):
    with by_hand.quantised(model, streaming_half(model), SINK, RECENT, bits, *turns):
        return oracle.logits(model, text)


def assert_rounded(model, result, bits, *turns, row=0):
    """Noise can tip a number to the next level, so the limit is a share of rounding's effect."""
    text = [token for token in result.sequences[row].tolist() if token != PAD_ID]
    found = torch.stack(result.logits)[:, row]
    wanted = by_hand_logits(model, text[:-1], bits, *turns)[-len(found) :]
    with torch.no_grad(), by_hand.streaming(model, streaming_half(model), SINK, RECENT, *turns):
        effect = (oracle.logits(model, text[:-1])[-len(found) :] - wanted).norm()
    assert (found - wanted).norm() < 0.05 * effect + 1e-4
    return effect


@pytest.mark.parametrize("bits", [4, 8])
def test_a_packed_number_is_within_half_a_step_and_can_be_read_as_bytes(bits):
    keys, values = torch.randn(2, 1, 2, 3, 64, 16, generator=torch.Generator().manual_seed(0))
    keys[..., 0], keys[..., 1], values[..., 5, :] = 300 * keys[..., 0], 2.5, 0
    found = Packed.of(keys, values, bits).unpacked_before(keys[:, :, 0, :0], values[:, :, 0, :0])
    for exact, own, plain, dim in zip(
        (keys, values), found, rounded(keys, values, bits), (-2, -1), strict=True
    ):
        step = (exact.amax(dim, True) - exact.amin(dim, True)) / (2**bits - 1)
        assert own.equal(plain.flatten(2, 3))
        assert ((plain - exact).abs() <= 0.52 * step).all()
    assert sums_packed_rows(bits, 16, 32)


@pytest.mark.parametrize(
    ("family", "bits"), [("llama", 8), *((f, 4) for f in ("llama", "gpt2", "gpt-oss", "qwen3.5"))]
)
def test_logits_equal_the_rounded_ones_and_bytes_the_reported_ones(
    family, bits, model, tmp_path, monkeypatch
):
    with locos.compressed(model, pattern(tmp_path, model), keep=0.5, bits=bits):
        result = generate(model, [PROMPT])
        monkeypatch.setattr("locos._cache.cache.sums_packed_rows", lambda *_: False)
        unpacking = generate(model, [PROMPT])
    assert assert_rounded(model, result, bits, range(len(PROMPT))) > 1e-3
    torch.testing.assert_close(unpacking.logits, result.logits, atol=1e-3, rtol=0)
    with verified(model) as engine:
        budget = Budget(frozenset(streaming_half(model)), SINK, RECENT, bits)
        reported = cache_bytes(cached_layers(engine), budget, len(PROMPT) + 4)
    assert storage_bytes(cache_of(result)) == reported


@pytest.mark.parametrize("family", ["llama"])
def test_each_padded_sequence_has_its_own_blocks_and_a_further_turn(model, tmp_path):
    prompts = [PROMPT, PROMPT[65:], PROMPT[:3]]
    with locos.compressed(model, pattern(tmp_path, model), keep=0.5, bits=4):
        first = generate(model, prompts)
        turns = [TEXT[:9], [PAD_ID] * 3 + TEXT[:6], TEXT[:9]]
        texts = [text + turn for text, turn in zip(first.sequences.tolist(), turns, strict=True)]
        second = generate(model, texts, **cache_argument(first))
    for row, (prompt, added) in enumerate(zip(prompts, (9, 6, 9), strict=True)):
        turn = range(len(prompt) + 4, len(prompt) + 5 + added)
        assert_rounded(model, second, 4, range(len(prompt)), turn, row=row)


@pytest.mark.parametrize("family", ["llama"])
def test_beams_keep_their_own_blocks(model, tmp_path):
    prompts, beams = [PROMPT[64:], PROMPT[66:]], {"num_beams": 2, "num_return_sequences": 2}
    with locos.compressed(model, pattern(tmp_path, model), keep=0.5, bits=4):
        result = generate(model, prompts, 8, output_scores=True, length_penalty=0.0, **beams)
    for row, text in enumerate(result.sequences):
        text = text[text != PAD_ID]
        logits = by_hand_logits(model, text[:-1].tolist(), 4, range(len(prompts[row // 2])))
        wanted = logits[-8:].log_softmax(-1).gather(1, text[-8:, None]).sum()
        assert float(result.sequences_scores[row]) == pytest.approx(float(wanted), abs=5e-3)


@pytest.mark.parametrize("family", ["llama"])
def test_a_chunked_prefill_reads_what_earlier_chunks_left(model, tmp_path):
    with (
        locos.compressed(model, pattern(tmp_path, model), keep=0.5, bits=4),
        pytest.warns(UserWarning, match="--prefill-chunk 40"),
    ):
        result = generate(model, [PROMPT], prefill_chunk_size=40)
    chunks = (range(at, min(at + 40, len(PROMPT))) for at in range(0, len(PROMPT), 40))
    assert_rounded(model, result, 4, *chunks)


@pytest.mark.filterwarnings("ignore:With prefill_chunk_size")
@pytest.mark.parametrize(
    ("family", "bits"), [("llama", 16), ("llama", 4), ("gemma2", 4), ("qwen3.5", 4)]
)
def test_padding_moves_no_chunk(model, bits, tmp_path):
    prompts = [TEXT[:170], TEXT[:157], TEXT[:120], TEXT[:3]]
    with locos.compressed(model, pattern(tmp_path, model), keep=0.5, bits=bits):
        together = torch.stack(generate(model, prompts, 2, prefill_chunk_size=40).logits)
        for row, prompt in enumerate(prompts):
            alone = torch.cat(generate(model, [prompt], 2, prefill_chunk_size=40).logits)
            torch.testing.assert_close(together[:, row], alone, atol=1e-3, rtol=0)


@pytest.mark.parametrize("family", ["gemma2", "qwen3.5"])
def test_a_plan_is_measured_as_it_runs(model):
    """The contexts share the start of a block, and so do the questions on one context."""
    contexts = [TEXT[:132], TEXT[:132], TEXT[:30] + TEXT[160:]]
    requests = [
        replace(request, prompt=(*context, *request.prompt[:3]), context=len(context), gold=())
        for request, context in zip(unrelated([4, 2, 3]), contexts, strict=True)
    ]
    plan = Budget(frozenset(streaming_half(model)), SINK, RECENT, 4)
    budgets = [plan, replace(plan, chunk=80)]
    with verified(model) as engine:
        found = compare(engine, requests, budgets, [True] * 3)
    for budget, results in zip(budgets, found, strict=True):
        for request, (answer, kl, _, length) in zip(requests, results, strict=True):
            size, end = budget.chunk or request.context, request.context
            turns = [range(at, min(at + size, end)) for at in range(0, end, size)]
            text = [*request.prompt, *oracle.greedy(model, request.prompt, length - 1)]
            with torch.no_grad():
                full = oracle.logits(model, text)[-length:].log_softmax(-1)
            own = by_hand_logits(model, text, 4, *turns)[-length:].log_softmax(-1)
            assert kl == pytest.approx(float((full.exp() * (full - own)).sum(1).mean()), rel=5e-3)
            if answer.tokens[:-1] != text[len(request.prompt) :]:
                own = by_hand_logits(model, [*request.prompt, *answer.tokens[:-1]], 4, *turns)
            assert answer.tokens == own[-length:].argmax(1).tolist()


@pytest.mark.parametrize("family", ["gemma2"])
def test_a_loss_is_that_of_decoding_on_the_cache(model, tmp_path):
    ids = torch.tensor([TEXT[:100], [PAD_ID] * 20 + TEXT[:80]])
    mask = ids != PAD_ID
    inputs = {"attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp(min=0)}
    with locos.compressed(model, pattern(tmp_path, model), keep=0.5, bits=4), torch.no_grad():
        result = model(ids, labels=ids.where(mask.cumsum(1) > 1, -100), **inputs)
        with pytest.raises(locos.InputError, match="in one call"):
            model(ids[:, -2:], labels=ids[:, -2:], **cache_argument(result))
    logprobs = by_hand_logits(model, TEXT[:99], 4).log_softmax(-1)[range(99), TEXT[1:100]]
    assert float(result.loss) == pytest.approx(
        -float(logprobs.sum() + logprobs[:79].sum()) / 178, abs=5e-4
    )


@pytest.mark.filterwarnings("ignore:Some replies", "ignore:There is no interval")
@pytest.mark.parametrize("scope", ["all", "question", "decode"])
def test_evaluate_measures_the_compressed_model(scope, tmp_path):
    model, tokenizer = shared_model("llama"), tiny_tokenizer()
    text = "The road went on past the mill and the old bridge, and nobody spoke. " * 7
    rows = [{"context": text, "question": "Who spoke?", "answer": "nobody at all"}]
    options = {"scope": scope, "max_new_tokens": 2, "progress": False}

    def logprobs():
        found = locos.evaluate(
            model, tokenizer, ["0-1"], rows, 1, "output-zero", controls=(), **options
        )
        return [reply["gold_logprob"] for reply in found.replies]

    full = logprobs()
    with locos.compressed(model, pattern(tmp_path, model), keep=1):
        assert logprobs() == pytest.approx(full, abs=1e-4)
    with locos.compressed(model, tmp_path, keep=0.5, bits=4):
        (reply,) = locos.evaluate(model, tokenizer, task=rows, **options).replies
    trial = Encoder(tokenizer).encode(*read_probes([rows[0] | {"evidence": [0, 3]}]))
    logits = by_hand_logits(model, [*trial.tokens, *trial.gold[:-1]], 4, range(trial.context))
    wanted = logits[-len(trial.gold) :].log_softmax(-1)[range(len(trial.gold)), trial.gold].sum()
    assert reply["gold_logprob"] == pytest.approx(float(wanted), abs=2e-3)
    assert reply["gold_logprob"] != pytest.approx(full[0], abs=0.02)


def test_no_guard_can_be_passed_by(tmp_path):
    model = tiny_model()
    before = model.generate
    with locos.compressed(model, pattern(tmp_path, model), keep=0.5, bits=4):
        result = generate(model, [PROMPT])
        layer = cache_of(result).layers[0]
        with pytest.raises(locos.InputError, match="deepcopy"):
            layer.keys = layer.keys[:, :, : len(PROMPT)]
        asked = [result.sequences[0].tolist() + TEXT[:5]]
        twice = [generate(model, asked, **copy.deepcopy(cache_argument(result))) for _ in range(2)]
        with pytest.raises(locos.InputError, match="no cache"):
            before(torch.tensor([PROMPT]), use_cache=False, max_new_tokens=2)
        with pytest.raises(locos.InputError, match="attention weights"):
            model(torch.tensor([PROMPT]), output_attentions=True)
        streamer = TextIteratorStreamer(tiny_tokenizer(), timeout=5)
        with pytest.raises(locos.InputError, match="no cache"):
            generate(model, [PROMPT], use_cache=False, streamer=streamer)
        assert list(streamer)
        with pytest.raises(ValueError, match="typo"):
            generate(model, [PROMPT], typo=1, streamer=streamer)
    assert list(streamer)
    torch.testing.assert_close(twice[0].logits, twice[1].logits, atol=0, rtol=0)
    with pytest.raises(locos.InputError, match="bits is"), locos.compressed(model, tmp_path, 1, 3):
        pass


@pytest.mark.parametrize("starts_late", [False, True])
def test_a_thread_that_outlives_the_block_finishes_on_its_cache(starts_late, tmp_path):
    model, found = shared_model("llama"), []
    streamer = TextIteratorStreamer(tiny_tokenizer(), timeout=60)
    ids, options = torch.tensor([PROMPT]), {"max_new_tokens": 20, "eos_token_id": None}
    with locos.compressed(model, pattern(tmp_path, model), keep=0):
        wanted, own = model.generate(ids, **options), model.generate
        thread = threading.Thread(
            target=lambda: found.append(own(ids, streamer=streamer, **options))
        )
        if not starts_late:
            thread.start()
            next(streamer)
    if starts_late:
        thread.start()
    assert list(streamer)
    thread.join()
    assert found[0].equal(wanted) and not model.generate(ids, **options).equal(wanted)


@pytest.mark.parametrize(("in_thread", "streams"), [(True, True), (True, False), (False, True)])
def test_an_earlier_generate_gets_no_thread_or_streamer(in_thread, streams, tmp_path):
    model, ids = shared_model("llama"), torch.tensor([PROMPT])
    streamer = TextIteratorStreamer(tiny_tokenizer(), timeout=5) if streams else None
    before = partial(model.generate, ids, max_new_tokens=20, eos_token_id=None)
    full = before()
    with ThreadPoolExecutor(1) as pool, locos.compressed(model, pattern(tmp_path, model), keep=0):
        wanted = model.generate(ids, **before.keywords)
        assert before().equal(wanted) and not full.equal(wanted)
        call = partial(before, streamer=streamer)
        with pytest.raises(locos.InputError, match="taken before"):
            pool.submit(call).result() if in_thread else call()
    assert not streams or list(streamer) == [""]
    assert before().equal(full)


def test_a_model_that_shares_the_config_is_left_alone(tmp_path):
    model = tiny_model()
    other = type(model)(model.config).eval()
    config, wanted = model.config, generate(other, [PROMPT[:20]])
    with locos.compressed(model, pattern(tmp_path, model), keep=0):
        torch.testing.assert_close(generate(other, [PROMPT[:20]]).logits, wanted.logits)
    assert model.config is other.config is config
