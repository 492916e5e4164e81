"""Change a model in known ways, and see what `locos compare` says of each copy.

python experiments/regression.py HuggingFaceTB/SmolLM2-135M-Instruct OUT [CHANGE ...]

OUT/base is a detection with default settings, and OUT/CHANGE is a copy's run. Times are CPU time.
"""

import json
import resource
import subprocess
import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer


def rounded(model, bits, group=64):
    """Round to nearest, with a scale for each group of a row's weights."""
    for layer in model.model.layers.modules():
        if isinstance(layer, torch.nn.Linear):
            weights = layer.weight.view(-1, group)
            step = weights.abs().amax(1, keepdim=True).clamp(min=1e-12) / (2 ** (bits - 1) - 1)
            weights.copy_((weights / step).round() * step)


def scaled_rope(model):
    model.config.rope_parameters |= {"rope_type": "linear", "factor": 2.0}


def narrow_rope(model):
    model.config.rope_parameters["rope_theta"] /= 10


def pruned(model, share=0.3):
    """Zero the smallest weights of each matrix."""
    for layer in model.model.layers.modules():
        if isinstance(layer, torch.nn.Linear):
            sizes = layer.weight.abs()
            layer.weight[sizes < sizes.flatten().quantile(share)] = 0


CHANGES = {
    "unchanged": lambda model: None,
    "4-bit": partial(rounded, bits=4),
    "rope-x2": scaled_rope,
    # The same weights, run with --dtype bfloat16.
    "bfloat16": lambda model: None,
    "8-bit": partial(rounded, bits=8),
    "rope-base": narrow_rope,
    "pruned": pruned,
}


def locos(*args):
    """A command's exit status, JSON and CPU seconds."""
    start = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    command = [sys.executable, "-m", "locos", *map(str, args), "--json"]
    done = subprocess.run(command, stdout=subprocess.PIPE, check=False)
    seconds = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - start
    return done.returncode, json.loads(done.stdout), seconds


@torch.no_grad()
def save_copy(name, change, folder):
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    change(model)
    model.save_pretrained(folder)
    AutoTokenizer.from_pretrained(name).save_pretrained(folder)


def main(name, out, *changes):
    base = Path(out, "base")
    if not base.exists():
        print(f"detect: {locos('detect', name, '-o', base)[2]:.0f} s", flush=True)
    for change in changes or CHANGES:
        with TemporaryDirectory() as scratch:
            save_copy(name, CHANGES[change], copy := Path(scratch, change))
            dtype = ["--dtype", change] if change == "bfloat16" else []
            status, found, seconds = locos("compare", base, copy, "-o", Path(out, change), *dtype)
            if change == "4-bit":
                # The cost to beat: a detection alone, of as many trials.
                trials = "--trials", found["accuracy"]["n"]
                alone = locos("detect", copy, "-o", Path(out, "4-bit-alone"), *trials)[2]
                print(f"detect on {change}: {alone:.0f} s")
        print(f"{change}: {found['verdict']}, status {status}, {seconds:.0f} s")
        for metric in ("accuracy", "gold_logprob", "top_heads_score"):
            line = (
                "  {0}: {before:.3f} to {after:.3f}, {change:+.3f} [{ci_low:+.3f}, {ci_high:+.3f}]"
            )
            print(line.format(metric, **found[metric]), f"n={found[metric]['n']}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
