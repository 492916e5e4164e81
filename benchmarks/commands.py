"""The time and peak memory of `cite` and `compress`, against one forward pass over a prompt.

The model is random, and the tokenizer is that of the tests: put tests/ on PYTHONPATH.
"""

import argparse
import warnings
from functools import partial

import torch
from cache import now, peak_on
from memory import MIB

import locos
from locos._model.loading import quieten

from shapes import SHAPES, model_of, prompts_of
from support.tiny import tiny_tokenizer

PASSAGE = "Rain fell all day on the road by the river. Yuki keeps the key to the old mill."
# Its second statement has more rows than are weighed at once.
ANSWER = "Yuki does. The rain fell" + " and fell" * 80 + "."
BRIEF = {"trials": 4, "calibration_trials": 4, "budgets": 0.25, "bits": 4, "max_new_tokens": 8}


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    add = parser.add_argument
    add("--model", default="tiny", choices=SHAPES)
    add("--device", default="cpu")
    add("--dtype", default="float32")
    add("--length", type=int, default=2048, help="tokens of a prompt")
    options = parser.parse_args()
    quieten()
    warnings.simplefilter("ignore")  # A random model answers nothing.
    model, tokenizer = model_of(options.model, options.device, options.dtype), tiny_tokenizer()
    ids = torch.tensor(prompts_of(1, options.length), device=model.device)
    passages = [PASSAGE] * (options.length // len(tokenizer.encode(PASSAGE + "\n\n")))
    cite = partial(locos.cite, model, tokenizer, question="Who keeps the key?", answer=ANSWER)
    compress = partial(locos.compress, model, tokenizer, long_reply=32, progress=False, **BRIEF)
    forward = torch.no_grad()(partial(model, ids, use_cache=False, logits_to_keep=1))
    # The model is verified, and each kernel has had its slow first call.
    cite([PASSAGE])
    forward()
    rows = {
        "a forward pass": forward,
        "cite": partial(cite, passages),
        "cite --precise": partial(cite, passages, precise=True),
        "compress, 4 trials": partial(compress, length=options.length),
    }
    print("| work | peak | time | in forward passes |\n|---|--:|--:|--:|")
    times = []
    for name, work in rows.items():
        started = now()
        peak = peak_on(model.device, work)
        times.append(now() - started)
        cells = f"{peak / MIB:.0f} MiB | {times[-1]:.2f} s | {times[-1] / times[0]:.1f}"
        print(f"| {name} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
