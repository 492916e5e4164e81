"""What each budget makes of a prompt, beside the full cache. The context is read only once."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from locos._kv import Budget
from locos._model.attention.kernels import FEW_ROWS
from locos._model.attention.observing import Watch, groups
from locos._model.compression.masking import masked
from locos._model.decoding.engine import Answer, Batch, Engine, Request
from locos._model.decoding.stores import Prefix, Store
from locos._model.structure.anatomy import require_finite

# Of a reply. It bounds the logits that are held.
_COMPARED_TOKENS = 1024


class Compared(NamedTuple):
    # None where only the divergence was asked for.
    answer: Answer | None
    # Means over the tokens of the full cache's reply: the KL divergence from that cache's
    # predictions, in nats, and whether the two put the same token first.
    kl: float
    agreement: float
    tokens: int


@dataclass(frozen=True)
class _Case:
    index: int
    request: Request
    full: Answer
    # The question and the full cache's reply, after the context.
    watch: Watch


def compare(
    engine: Engine, requests: Sequence[Request], budgets: Sequence[Budget], answered: Sequence[bool]
) -> list[list[Compared]]:
    """By budget and request. The heads stream from the end of a request's context on.

    Replies are greedy, so a budget that agrees with the full cache throughout has given its reply.
    Those that are to be ``answered`` go on by themselves from where they part.
    """
    found: list[dict[int, Compared]] = [{} for _ in budgets]
    for batch in engine.read(requests):
        store, cases = batch.store, {id(case.watch): case for case in _cases(batch)}
        # Two sets of logits are held: the full cache's and a budget's.
        for watches in groups(store, [case.watch for case in cases.values()], weight=2):
            own = [cases[id(watch)] for watch in watches]
            # The same call as under a budget, since one of another shape would round otherwise.
            full = _along(store, watches)[1]
            store.rewind()
            for budget, results in zip(budgets, found, strict=True):
                # Only a store that holds one text at a time ever reads a context again.
                with masked(engine, budget, 0 if store.cuts_back else own[0].request.context):
                    results.update(_beside(store, own, full, budget, answered))
            del full  # Before the next group's are made.
    return [[results[index] for index in range(len(requests))] for results in found]


def _cases(batch: Batch) -> Iterator[_Case]:
    for index, request, root, full in zip(
        batch.indices, batch.requests, batch.roots, batch.answer(), strict=True
    ):
        prompt, reply = request.prompt, full.tokens[:_COMPARED_TOKENS]
        context = batch.store.branch(root, prompt[: request.context])
        watch = Watch(context, (*prompt[len(context) :], *reply[:-1]), reply)
        yield _Case(index, request, full, watch)


def _along(store: Store, watches: Sequence[Watch]) -> tuple[list[Prefix], list[Tensor]]:
    """The texts with their replies, and views of the replies' logits, a few rows each."""
    kept = [len(watch.targets) for watch in watches]
    texts, logits = store.extend([w.branch for w in watches], [w.fed for w in watches], kept)
    return texts, [part for reply in logits for part in reply.split(FEW_ROWS)]


def _divergence(full: Tensor, own: Tensor) -> Tensor:
    """[2, rows]: the KL divergence between two sets of logits, and whether they agree."""
    full, own = full.log_softmax(-1), own.log_softmax(-1)
    # A token that the model rules out has a log-probability of minus infinity under both.
    kl = (full.exp() * (full - own)).masked_fill_(full.isneginf(), 0).sum(-1)
    return torch.stack([kl, own.argmax(-1) == full.argmax(-1)])


def _beside(
    store: Store,
    cases: Sequence[_Case],
    full: list[Tensor],
    budget: Budget,
    answered: Sequence[bool],
) -> dict[int, Compared]:
    sizes = [len(case.watch.targets) for case in cases]
    if budget.streaming:
        texts, own = _along(store, [case.watch for case in cases])
        by_token = torch.cat([*map(_divergence, full, own)], dim=1).cpu()
        require_finite(by_token, "logits")
    else:
        texts, by_token = [], torch.tensor([[0.0], [1.0]]).expand(2, sum(sizes))
    found, parted = {}, {}
    for at, (case, (kl, agrees)) in enumerate(zip(cases, by_token.split(sizes, 1), strict=True)):
        answer = case.full if answered[case.index] else None
        found[case.index] = Compared(
            answer, max(float(kl.mean()), 0), float(agrees.mean()), len(kl)
        )
        shared = case.full.tokens[: int(agrees.cumprod(0).sum())]
        if answer and texts and len(shared) < len(answer.tokens):
            prompt = (*case.request.prompt, *shared)
            stop_test = partial(_resumed, case.request, shared)
            root = store.branch(texts[at] if store.cuts_back else case.watch.branch, prompt[:-1])
            request = replace(case.request, prompt=prompt, stop_test=stop_test)
            parted[case.index] = shared, request, root
    if parted:
        beginnings, requests, roots = map(list, zip(*parted.values(), strict=True))
        rests = Batch(store, [*parted], requests, roots).answer()
        for index, begun, rest in zip(parted, beginnings, rests, strict=True):
            found[index] = found[index]._replace(answer=replace(rest, tokens=begun + rest.tokens))
    store.rewind()
    return found


def _resumed(request: Request, tokens: Sequence[int]) -> Callable[[int], str | None]:
    stop_test = request.stop_test()
    for token in tokens:
        stop_test(token)
    return stop_test
