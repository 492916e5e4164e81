"""Peak memory beyond the weights, against the length of a context and the number of trials.

Each point runs in a process of its own, and reads its resident memory from Linux's /proc.
"""

import argparse
import multiprocessing
import tempfile
import warnings
from pathlib import Path

from locos._experiments.detection import detect
from locos._experiments.job import make_lab
from locos._run.work import Work

from locos._model.checks import verified
from locos._model.loading import Source, quieten
from locos._progress import silent

import workloads

MIB = 2**20


def resident(name):
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * int(next(line for line in lines if line.startswith(name)).split()[1])


def measure(name, detectors, length, trials):
    """One context's KV cache, and the peak over what the loaded and checked model takes."""
    quieten()
    warnings.simplefilter("ignore")
    source = Source(name, device="cpu")
    model = source.model()
    # Only memory is measured, so the model may run past the length that it was trained on.
    model.config.max_position_embeddings = length + 100
    material = workloads.builtin(lengths=length, trials=trials, forced=True, detectors=detectors)
    with verified(model) as engine, tempfile.TemporaryDirectory() as folder:
        lab = make_lab(engine, source.tokenizer(), material, Work(Path(folder)), silent)
        Path("/proc/self/clear_refs").write_text("5")  # The peak starts anew.
        before = resident("VmRSS")
        detect(lab, material, [], None)
        per_token = sum(layer.kv_heads * layer.kv_bytes for layer in engine.anatomy.layers)
    return per_token * length, resident("VmHWM") - before


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--detectors")
    parser.add_argument(
        "points",
        nargs="*",
        metavar="TOKENSxTRIALS",
        default=["2000x16", "2000x160", "5000x8", "10000x8", "20000x8"],
    )
    options = parser.parse_args()
    print("| tokens | trials | KV cache | peak | peak less 1.5 caches |\n|--:|--:|--:|--:|--:|")
    for point in options.points:
        length, trials = map(int, point.split("x"))
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            cache, peak = pool.apply(measure, (options.model, options.detectors, length, trials))
        sizes = " | ".join(f"{size / MIB:.0f} MiB" for size in (cache, peak, peak - 1.5 * cache))
        print(f"| {length:,} | {trials} | {sizes} |", flush=True)


if __name__ == "__main__":
    main()
