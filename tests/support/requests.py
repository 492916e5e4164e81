"""Requests for the engine, with replies of set lengths."""

import random

import torch

from locos._model.answering import Request

from support import oracle


def after(count):
    """A stop test that ends a reply at its ``count``-th token."""

    def start():
        endings = iter([None] * (count - 1) + ["limit"])
        return lambda _token: next(endings)

    return start


def unrelated(lengths, sampling=lambda _index: None):
    """A request for each length of reply, with prompts of 2 to 30 tokens that share nothing."""
    rng = random.Random(0)
    prompts = [tuple(rng.choices(range(100, 4000), k=rng.randint(2, 30))) for _ in lengths]
    return [
        Request(prompt, (7, 8), after(length), len(prompt) // 2, sampling(index))
        for index, (prompt, length) in enumerate(zip(prompts, lengths, strict=True))
    ]


@torch.no_grad()
def assert_greedy(model, request, tokens):
    logits = oracle.logits(model, [*request.prompt, *tokens[:-1]])
    assert tokens == logits[len(request.prompt) - 1 :].argmax(-1).tolist()
