"""An estimate of a preset's cost on Qwen3-8B and -32B: --dry-run, at an assumed speed.

No weights are needed. SmolLM2's tokenizer stands in for Qwen's.
"""

import argparse
import tempfile
import warnings
from pathlib import Path
from unittest import mock

from transformers import AutoTokenizer

from locos._model import cost, engine
from locos._model.loading import Source
from locos._run.workspace import workspace
from locos._study import run_study

from shapes import config_of


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--preset", default="paper")
    parser.add_argument("--data", type=Path, help="as for `locos study`")
    parser.add_argument("--teraflops", type=float, default=400)
    parser.add_argument("--terabytes", type=float, default=2, help="of weights read a second")
    parser.add_argument("--gigabytes", type=float, default=80, help="of memory, over all devices")
    options = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    speeds = options.teraflops * 1e12, options.terabytes * 1e12
    assumed = {"_speeds": lambda *_: speeds, "_free_bytes": lambda _: int(options.gigabytes * 1e9)}
    print("| model | stage | trials | runs | prompt tokens | computed | hours |")
    for name in ("qwen3-8b", "qwen3-32b"):
        with (
            tempfile.TemporaryDirectory() as folder,
            mock.patch.multiple(cost, **assumed),
            mock.patch.object(engine, "ON_CPU", engine.ON_ACCELERATOR),
            mock.patch.object(Source, "is_on_gpu", True),
        ):
            config_of(name).save_pretrained(folder)
            tokenizer.save_pretrained(folder)
            loading = {"name": folder, "device": "cpu", "dtype": "bfloat16"}
            with workspace(
                Path(folder, "run"), loading, read_only=True, model_of_run=False
            ) as space:
                stages = run_study(space, options.preset, {}, {}, options.data).stages
        for s in stages:
            sizes = f"{s.trials:,} | {s.runs} | {s.prompt_tokens:,} | {s.computed_tokens:,}"
            print(f"| {name} | {s.name} | {sizes} | {s.seconds / 3600:.2f} |")


if __name__ == "__main__":
    with warnings.catch_warnings(action="ignore"):
        main()
