"""An estimate of the paper preset's cost on Qwen3-8B and -32B: --dry-run, at an assumed speed.

No weights are needed. SmolLM2's tokenizer stands in for Qwen's.
"""

import argparse
import tempfile
import warnings
from pathlib import Path
from unittest import mock

from locos._experiments.planning import plan
from locos._experiments.task_sources import Sweep
from transformers import AutoTokenizer, Qwen3Config

from locos._model import cost
from locos._model.loading import Source
from locos._presets import PRESETS

SHAPES = {
    "Qwen3-8B": (36, 32, 4096, 12288),
    "Qwen3-32B": (64, 64, 5120, 25600),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--probes", default="nolima,niah")
    parser.add_argument("--tasks", help="as for `locos study`, to give local paths")
    parser.add_argument("--teraflops", type=float, default=400)
    parser.add_argument("--terabytes", type=float, default=2, help="of weights read a second")
    options = parser.parse_args()
    preset, given = PRESETS["paper"], {"tasks": options.tasks} if options.tasks else {}
    settings = preset.detection({"probes": options.probes}, has_own_rows=False)
    sweeps = [Sweep.read(each, settings) for each in preset.ablations(given, has_own_rows=False)]
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    speeds = options.teraflops * 1e12, options.terabytes * 1e12
    print("| model | stage | trials | runs | prompt tokens | computed | hours |")
    for name, (layers, heads, hidden, inner) in SHAPES.items():
        with (
            tempfile.TemporaryDirectory() as folder,
            mock.patch.multiple(cost, _speeds=lambda *_: speeds, ON_CPU=cost.ON_ACCELERATOR),
        ):
            Qwen3Config(
                num_hidden_layers=layers,
                num_attention_heads=heads,
                num_key_value_heads=8,
                hidden_size=hidden,
                intermediate_size=inner,
                max_position_embeddings=40960,
            ).save_pretrained(Path(folder))
            tokenizer.save_pretrained(folder)
            stages = plan(Source(folder, device="cpu", dtype="bfloat16"), settings, sweeps).stages
        for s in stages:
            sizes = f"{s.trials:,} | {s.runs} | {s.prompt_tokens:,} | {s.computed_tokens:,}"
            print(f"| {name} | {s.name} | {sizes} | {s.seconds / 3600:.2f} |")


if __name__ == "__main__":
    with warnings.catch_warnings(action="ignore"):
        main()
