"""Times long replies against batched `generate`, and a prefill against one forward pass.

`make bench` runs it on a CPU, and `make test-gpu` on a GPU with random weights of Qwen3-8B's shape.
"""

import argparse
import random
import sys
import time
from contextlib import contextmanager
from functools import partial

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from locos._model.checks import verified
from locos._model.decoding import Sampling
from locos._model.kernels import wide_products
from locos._model.loading import quieten
from locos._names import Ablation

from shapes import SHAPES, model_of, prompts_of, request_of

SAMPLING = {"temperature": 0.6, "top_p": 0.95, "top_k": 20}


@contextmanager
def ours(model, requests):
    """Each side makes ready, and then gives the work that is timed."""

    def answer():
        ((_, answers),) = engine.sweep(requests, [Ablation()])
        return [each.tokens for each in answers]

    with verified(model) as engine:
        yield answer


@contextmanager
def theirs(model, work):
    """It gets the product's matrix kernel, so that a ratio counts saved work alone."""
    with wide_products(model), torch.inference_mode():
        yield work


def replies(model, options, *, sampled=False, uneven=False):
    prompts, lengths = (
        prompts_of(options.replies, options.prompt),
        [options.tokens] * options.replies,
    )
    if uneven:
        # As from an ablated model: one reply in eight runs to the limit.
        rng = random.Random(0)
        lengths = [n if i % 8 == 0 else rng.randint(1, n // 5 + 1) for i, n in enumerate(lengths)]
    requests = [
        request_of(prompt, length, Sampling(seed=seed, **SAMPLING) if sampled else None)
        for seed, (prompt, length) in enumerate(zip(prompts, lengths, strict=True))
    ]

    def generate():
        ids = torch.tensor(prompts, device=model.device)
        manner = {"do_sample": sampled} | (SAMPLING if sampled else {})
        found = model.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=max(lengths), **manner
        )
        return [row[:n] for row, n in zip(found[:, ids.shape[1] :].tolist(), lengths, strict=True)]

    return partial(ours, model, requests), partial(theirs, model, generate)


def prefill(model, options):
    """The next token after one long prompt, against flash attention."""
    prompts = prompts_of(1, options.length)

    def forward():
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            ids = torch.tensor(prompts, device=model.device)
            return model(ids, use_cache=False, logits_to_keep=1).logits.argmax(-1).tolist()

    return partial(ours, model, [request_of(prompts[0], 1)]), partial(theirs, model, forward)


ROWS = {
    "greedy": replies,
    "sampled": partial(replies, sampled=True),
    "uneven": partial(replies, uneven=True),
    "prefill": prefill,
}


def in_turns(name, sides, rounds, clock):
    """Print a row of the table, and give the two sides' last results."""
    turns = []
    for _ in range(rounds):
        times, results = [], []
        for side in sides:
            with side() as work:
                started = clock()
                results.append(work())
                times.append(clock() - started)
        turns.append(times)
    own, other = map(sum, zip(*turns, strict=True))
    by_round = ", ".join(f"{b / a:.2f}" for a, b in turns)
    print(f"| {name} | {own:.1f} s | {other:.1f} s | {other / own:.2f} | {by_round} |", flush=True)
    return results


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    add = parser.add_argument
    add("rows", nargs="*", default=list(ROWS), metavar="ROW", help=", ".join(ROWS))
    add("--model", default="tiny", help=f"a saved model, or a shape: {', '.join(SHAPES)}")
    add("--device", default="cpu")
    add("--dtype", default="float32")
    add("--replies", type=int, default=32)
    add("--tokens", type=int, default=500, help="of a reply")
    add("--prompt", type=int, default=32, help="tokens before a reply")
    add("--length", type=int, default=4096, help="tokens of the prefill")
    add("--rounds", type=int, default=2, help="turns of each side")
    add("--cpu-time", action="store_true", help="for one thread on a busy machine")
    options = parser.parse_args(arguments)
    quieten()
    model = model_of(options.model, options.device, options.dtype)
    model.generation_config.eos_token_id = None  # Every reply runs to its set length.
    # A kernel's first call is slow, and so is the first request for memory.
    brief = argparse.Namespace(**vars(options) | {"tokens": 2})
    for side in (side for name in options.rows for side in ROWS[name](model, brief)):
        with side() as work:
            work()
    print(f"{options.model}, {model.dtype} on {model.device}, {torch.get_num_threads()} threads\n")
    print("| work | locos | transformers | ratio | by round |\n|---|--:|--:|--:|---|")
    clock = time.process_time if options.cpu_time else time.perf_counter
    for name in options.rows:
        found, wanted = in_turns(name, ROWS[name](model, options), options.rounds, clock)
        # One near tie changes the rest of a reply, and 16 bits make many.
        same = sum(a == b for a, b in zip(found, wanted, strict=True))
        if name != "sampled" and model.dtype == torch.float32 and same < 0.75 * len(found):
            sys.exit(f"Only {same} of {len(found)} replies equal those of transformers.")


if __name__ == "__main__":
    main()
