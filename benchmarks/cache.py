"""A compressed cache against the full one: bytes, peak memory and time; and calibration's cost.

Each side runs in a process of its own. The heads are drawn at random, which leaves most layers
with heads of both kinds: the slowest case.
"""

import argparse
import json
import tempfile
import time
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path

import numpy as np
import torch
from memory import MIB, apart, peak_of
from transformers import Cache

import locos
from locos._cache.prompts import Prompts, default_source
from locos._cache.study import fisher_job
from locos._model.checks import verified
from locos._model.loading import Source, quieten
from locos._options import RECENT, SINK, CompressSettings
from locos._run.runner import Runner

from shapes import model_of, prompts_of


@contextmanager
def compressed_at_random(model, keep):
    """The ranking is given as a DuoAttention folder."""
    with verified(model) as engine:
        kv_heads = engine.structure.shape.kv_heads
    with tempfile.TemporaryDirectory() as folder:
        scores = np.random.default_rng(0).random((len(kv_heads), max(kv_heads)))
        scores[np.equal(kv_heads, 0)] = 0  # A hybrid model's layers without attention.
        np.savetxt(Path(folder, "full_attention_heads.tsv"), scores, delimiter="\t")
        sizes = {"sink_size": SINK, "recent_size": RECENT}
        Path(folder, "config.json").write_text(json.dumps(sizes))
        with locos.compressed(model, folder, keep):
            yield


def generation(options, is_compressed):
    quieten()
    model, times, results = model_of(options.model, options.device, options.dtype), [], []
    ids = torch.tensor(prompts_of(options.batch, options.length), device=model.device)
    manner = {"max_new_tokens": options.tokens + 1, "eos_token_id": None, "do_sample": False}
    manner |= {"attention_mask": torch.ones_like(ids), "return_dict_in_generate": True}
    with (
        compressed_at_random(model, options.keep) if is_compressed else nullcontext(),
        model.register_forward_hook(lambda *_: times.append(now())),
    ):
        times.append(now())
        peak = peak_on(model.device, lambda: results.append(model.generate(ids, **manner)))
    cache = next(value for value in results[0].values() if isinstance(value, Cache))
    held = [x for layer in cache.layers for x in vars(layer).values() if torch.is_tensor(x)]
    size = sum(x.untyped_storage().nbytes() for x in held if x.is_floating_point())
    started, first, *_, last = times
    return size, peak, first - started, (last - first) / options.tokens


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
    if torch.cuda.is_available():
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
    add("--keep", type=float, default=0.25)
    add("--calibration", type=int, default=16, help="probes; 0 for a shape, which has no tokenizer")
    options = parser.parse_args()
    print("| cache | bytes held | peak | prefill | a decoded token |\n|---|--:|--:|--:|--:|")
    found = {}
    for name in ("full", "compressed"):
        size, peak, prefill, step = found[name] = apart(generation, options, name == "compressed")
        sizes = f"{size / MIB:.0f} MiB | {peak / MIB:.0f} MiB"
        print(f"| {name} | {sizes} | {prefill:.1f} s | {1000 * step:.0f} ms |", flush=True)
    ratios = (f"{a / b:.2f}" if b else "" for a, b in zip(*found.values(), strict=True))
    print(f"| ratio | {' | '.join(ratios)} |")
    if options.calibration:
        count, reading, scoring = apart(calibration, options)
        times = f"{scoring:.1f} s, and their prefill {reading:.1f} s ({scoring / reading:.2f})"
        print(f"\nCalibration on {count} prompts: {times}")


if __name__ == "__main__":
    main()
