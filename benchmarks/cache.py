"""A compressed cache against the full one: bytes, peak memory and time; and calibration's cost.

Each side runs in a process of its own. The heads are drawn at random, which leaves most layers
with heads of both kinds: the slowest case.
"""

import argparse
import copy
import json
import tempfile
import time
import warnings
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import median
from unittest import mock

import numpy as np
import torch
from memory import MIB, apart, peak_of
from transformers import Cache, QuantizedCache

import locos
from locos._cache.prompts import Prompts, default_source
from locos._cache.study import fisher_job
from locos._model.checks import verified
from locos._model.loading import Source, quieten
from locos._options import RECENT, SINK, CompressSettings
from locos._run.runner import Runner

from shapes import model_of, prompts_of


@contextmanager
def compressed_at_random(model, options):
    """The ranking is given as a DuoAttention folder."""
    with verified(model) as engine:
        kv_heads = engine.structure.shape.kv_heads
    with tempfile.TemporaryDirectory() as folder:
        scores = np.random.default_rng(0).random((len(kv_heads), max(kv_heads)))
        scores[np.equal(kv_heads, 0)] = 0  # A hybrid model's layers without attention.
        np.savetxt(Path(folder, "full_attention_heads.tsv"), scores, delimiter="\t")
        sizes = {"sink_size": SINK, "recent_size": RECENT}
        Path(folder, "config.json").write_text(json.dumps(sizes))
        with locos.compressed(model, folder, options.keep, options.bits):
            yield


def generation(options, is_compressed):
    """A chunked prefill, and then replies on its cache in each way: a table row for each."""
    quieten()
    warnings.filterwarnings("ignore", "With prefill_chunk_size")
    model, results = model_of(options.model, options.device, options.dtype), []
    ids = torch.tensor(prompts_of(options.batch, options.length), device=model.device)

    def reply(ids, tokens, **more):
        manner = {"max_new_tokens": tokens, "eos_token_id": None, "do_sample": False}
        manner |= {"attention_mask": torch.ones_like(ids), "return_dict_in_generate": True}
        results.append(model.generate(ids, **manner, **more))

    def decode(cache):
        """The cache's bytes afterwards, and the median time of a token."""
        times = []
        with model.register_forward_hook(lambda *_: times.append(now())):
            reply(results[0].sequences, options.tokens + 1, **{argument: cache})
        return bytes_of(cache), median(b - a for a, b in pairwise(times))

    with compressed_at_random(model, options) if is_compressed else nullcontext():
        started = now()
        peak = peak_on(model.device, lambda: reply(ids, 2, prefill_chunk_size=options.chunk))
        prefill = peak, now() - started
        ((argument, cache),) = (each for each in results[0].items() if isinstance(each[1], Cache))
        if is_compressed:
            rows = {"compressed": (*decode(copy.deepcopy(cache)), *prefill)}
            with mock.patch("locos._cache.cache._reads_bytes", lambda *_: False):
                return rows | {"compressed, unpacking each layer": decode(cache)}
        rivals = {name: quantised(model, cache, name) for name in options.rivals}
        rows = {"full": (*decode(cache), *prefill)}
        return rows | {f"transformers' {name}, 4 bits": decode(x) for name, x in rivals.items()}


def quantised(model, full, backend):
    """transformers' own quantised cache, with the same keys."""
    cache = QuantizedCache(backend, model.config, nbits=4)
    for index, layer in enumerate(full.layers):
        cache.update(layer.keys, layer.values, index)
    return cache


def bytes_of(cache):
    held = [x for layer in cache.layers for x in vars(layer).values() if type(x) is torch.Tensor]
    size = sum(x.untyped_storage().nbytes() for x in held if x.dtype != torch.long)
    return None if isinstance(cache, QuantizedCache) else size


def peak_on(device, run):
    if device.type != "cuda":
        return peak_of(run)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    run()
    return torch.cuda.max_memory_allocated() - before


def calibration(options):
    """Against reading the same prompts, where each context is read once for all its questions."""
    quieten()
    source, settings = Source(options.model, device=options.device), CompressSettings()
    settings = settings.model_copy(update={"calibration_trials": options.calibration, "trials": 1})
    model = source.model()
    with verified(model) as engine:
        runner = Runner.of(engine, source.tokenizer())
        questions = Prompts.of(settings, default_source(settings), runner.encoder()).calibration
        texts = [trial.tokens for trial in questions.trials]
        job = fisher_job(questions, CompressSettings(sink=SINK, recent=RECENT))
        read, score = partial(engine.prefix_cache().prefill, texts), partial(runner.run, job)
        return len(texts), timed(read), timed(score)


def now():
    """Without a GPU it is CPU time, which other processes disturb less."""
    if not torch.cuda.is_available():
        return time.process_time()
    torch.cuda.synchronize()
    return time.perf_counter()


def timed(run):
    started = now()
    run()
    return now() - started


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="or a shape, as qwen3-8b")
    add("--device", default="cpu")
    add("--dtype", default="float32")
    add("--length", type=int, default=8000)
    add("--batch", type=int, default=1)
    add("--tokens", type=int, default=32, help="that are decoded")
    add("--keep", type=float, default=0.55)
    add("--bits", type=int, default=4)
    add("--chunk", type=int, default=256, help="tokens in each call of the prefill")
    add("--rivals", nargs="*", default=[], help="installed backends of transformers: quanto, hqq")
    add("--calibration", type=int, default=16, help="probes; 0 for a shape, which has no tokenizer")
    options = parser.parse_args()
    print("| cache | bytes held | a decoded token | peak | prefill |\n|---|--:|--:|--:|--:|")
    for is_compressed in (False, True):
        for name, (size, step, *prefill) in apart(generation, options, is_compressed).items():
            cells = [f"{size / MIB:.2f} MiB" if size else "", f"{1000 * step:.0f} ms"]
            cells += [f"{prefill[0] / MIB:.0f} MiB", f"{prefill[1]:.1f} s"] if prefill else ["", ""]
            print(f"| {name} | {' | '.join(cells)} |", flush=True)
    if options.calibration:
        count, reading, scoring = apart(calibration, options)
        times = f"{scoring:.1f} s, and their prefill {reading:.1f} s ({scoring / reading:.2f})"
        print(f"\nCalibration on {count} prompts: {times}")


if __name__ == "__main__":
    main()
