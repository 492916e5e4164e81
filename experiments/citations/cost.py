"""What `cite` costs, checker included, in forward passes over its prompt."""

from contextlib import nullcontext
from functools import partial

import numpy as np
import torch

import locos
from experiments.citations.cases import quotesum
from locos._cite.answers import sentences_of, statements_of
from locos._cite.prompt import tokenised
from locos._cite.records import Query
from locos._model.kernels import wide_products

STATEMENTS = (1, 3, 8)


def cost_table(bench):
    """As much of QuoteSum's passages as makes --length tokens, and the start of their answers."""
    queries = [cases[0].query for cases in quotesum(bench)]
    text, question = "\n\n".join(p for query in queries for p in query.texts), queries[0].question
    for _, end in sentences_of(text):
        passages = text[:end].split("\n\n")
        prompt = tokenised(bench.encoder, Query.of(passages, question)).trial.tokens
        if len(prompt) >= bench.options.length:
            break
    said = "\n\n".join(query.answer for query in queries[: max(STATEMENTS)])
    answers = [said[: statements_of(said)[count - 1].span[1]] for count in STATEMENTS]
    asked = prompt, passages, question, answers
    rounds = [bench.stored(timings, *asked, n) for n in range(bench.options.questions or 3)]
    seconds = np.array([*filter(None, rounds)])
    plain, wide = np.median(seconds[:, :2], axis=0)
    print(
        f"{len(prompt)} tokens, {len(seconds)} rounds. A pass: {plain:.2f} s, oneDNN {wide:.2f} s"
    )
    print("| statements | answer tokens | seconds | passes | range |\n|--:|--:|--:|--:|---|")
    for count, answer, own in zip(STATEMENTS, answers, seconds[:, 2:].T, strict=True):
        passes, size = own / seconds[:, 0], bench.encoder.measure(answer)
        cells = f"{np.median(passes):.2f} | {passes.min():.2f} to {passes.max():.2f}"
        print(f"| {count} | {size} | {np.median(own):.1f} | {cells} |")


def timings(bench, prompt, passages, question, answers, _round):
    """Seconds of a pass in plain transformers, of one with our CPU kernel, and of each answer."""
    model = bench.model
    cite = partial(locos.cite, model, bench.encoder.tokenizer, checker=bench.options.checker)
    cite("It rained.", "What happened?", "It rained all day.")  # Loads the checker.
    marks = [bench.clock()]
    for kernels in (nullcontext(), wide_products(model)):
        with torch.no_grad(), kernels:
            model(torch.tensor([prompt], device=model.device), logits_to_keep=1).logits.cpu()
        marks.append(bench.clock())
    for answer in answers:
        cite(passages, question, answer)
        marks.append(bench.clock())
    return np.diff(marks).tolist()
