"""Peak memory beyond the weights: of a job, and of sliding layers against transformers'.

Each point runs in a process of its own, and reads its resident memory from Linux's /proc.
"""

import argparse
import multiprocessing
import warnings
from functools import partial
from pathlib import Path
from unittest import mock

import torch

import locos
from locos._ablate.workloads import TaskSet
from locos._model.checks import verified
from locos._model.loading import Source, quieten
from locos._names import Ablation

from shapes import model_of, prompts_of, request_of

MIB = 2**20


def resident(name):
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * int(next(line for line in lines if line.startswith(name)).split()[1])


def peak_of(work):
    Path("/proc/self/clear_refs").write_text("5")  # The peak starts anew.
    before = resident("VmRSS")
    work()
    return resident("VmHWM") - before


def job(name, detectors, sets, length, trials):
    """One context's KV cache, and the peak over what the loaded and checked model takes."""
    quieten()
    warnings.simplefilter("ignore")
    source = Source(name, device="cpu")
    model, tokenizer = source.model(), source.tokenizer()
    # Only memory is measured, so the model may run past the length that it was trained on.
    model.config.max_position_embeddings = length + 100
    with verified(model) as engine:
        per_token = sum(layer.kv_heads * layer.kv_bytes for layer in engine.structure.layers)
    if sets:
        # A detection on these probes spares the sweep a pilot.
        easy = {"kinds": "what", "level": "easy", "forced": True, "progress": False}
        scores = locos.detect(model, tokenizer, **easy, lengths=[500], trials=1)
        options = {"k": range(1, sets + 1), "lengths": [length], "trials": trials, "controls": []}
        options |= {"scope": "question", "mode": "query-zero", "progress": False}
        with mock.patch.object(TaskSet, "_controls", return_value=[]):
            peak = peak_of(partial(locos.evaluate, model, tokenizer, scores, **options))
        return per_token * length, peak
    chosen = {"detectors": detectors.split(",")} if detectors else {}
    options = {"lengths": [length], "trials": trials, "forced": True, "progress": False}
    return per_token * length, peak_of(partial(locos.detect, model, tokenizer, **chosen, **options))


def sliding(length, is_ours):
    """A prompt and a short reply. transformers gets the prompt in chunks of the same size."""
    model, prompts = model_of("gemma-3"), prompts_of(1, length)
    with verified(model) as engine:
        chunk = engine.hook.rows
        if is_ours:
            return peak_of(lambda: list(engine.sweep([request_of(prompts[0], 4)], [Ablation()])))
    options = {"max_new_tokens": 4, "do_sample": False, "prefill_chunk_size": chunk}
    return peak_of(partial(model.generate, torch.tensor(prompts), **options))


def apart(function, *arguments):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(function, arguments)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    add = parser.add_argument
    points = ["2000x16", "2000x160", "5000x8", "10000x8", "20000x8", "sliding"]
    add("points", nargs="*", metavar="TOKENSxTRIALS|sliding", default=points)
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    add("--detectors")
    add("--sets", type=int, help="sweep so many sets of heads from the question on; no detection")
    add("--sliding-length", type=int, default=8192, help="tokens; the window is 1,024")
    options = parser.parse_args()
    print("| tokens | trials | KV cache | peak | peak less 1.5 caches |\n|--:|--:|--:|--:|--:|")
    for point in (point for point in options.points if point != "sliding"):
        length, trials = map(int, point.split("x"))
        cache, peak = apart(job, options.model, options.detectors, options.sets, length, trials)
        sizes = " | ".join(f"{size / MIB:.0f} MiB" for size in (cache, peak, peak - 1.5 * cache))
        print(f"| {length:,} | {trials} | {sizes} |", flush=True)
    if "sliding" in options.points:
        ours, theirs = (apart(sliding, options.sliding_length, side) for side in (True, False))
        sizes = f"{ours / MIB:.0f} MiB, and {theirs / MIB:.0f} MiB with transformers' own cache"
        print(
            f"\nGemma-3's shape at {options.sliding_length:,} tokens: {sizes} ({ours / theirs:.2f})"
        )


if __name__ == "__main__":
    main()
