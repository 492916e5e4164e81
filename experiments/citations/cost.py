"""What `cite` costs, in forward passes over its prompt."""

from dataclasses import astuple
from itertools import count

import numpy as np
import torch

import locos
from experiments.citations.cases import quotesum
from locos._cite.records import Query
from locos._cite.statements import tokenised
from locos._text.words import sentence_spans


def cost_table(bench):
    """A QuoteSum answer's first sentence, among as many sentences as make --length tokens."""
    cases = [case for (case,) in quotesum(bench)]
    first, text = cases[0].query, "\n\n".join(p for case in cases for p in case.query.texts)
    answer = first.answer[slice(*sentence_spans(first.answer)[0])]
    for _, end in sentence_spans(text):
        query = Query.of(tuple(text[:end].split("\n\n")), first.question, answer)
        if (encoded := tokenised(bench.encoder, query)).answer_start >= bench.options.length:
            break
    print(f"A prompt of {encoded.answer_start} tokens, an answer of {len(encoded.answer_spans)}")
    print("| one forward pass | cite | ratio |\n|--:|--:|--:|")
    for turn in count():
        if turn == (bench.options.questions or 3) or not (
            found := bench.stored(timings, query, turn)
        ):
            return
        print(f"| {found[0]:.2f} s | {found[1]:.2f} s | {found[1] / found[0]:.2f} |")


def timings(bench, query, _round):
    model, text = bench.model, tokenised(bench.encoder, query)
    ids = torch.tensor([text.trial.tokens[: text.answer_start]], device=model.device)
    marks = [bench.clock()]
    with torch.no_grad():
        model(ids, logits_to_keep=1).logits.cpu()
    marks.append(bench.clock())
    locos.cite(model, bench.encoder.tokenizer, *astuple(query))
    return np.diff([*marks, bench.clock()]).tolist()
