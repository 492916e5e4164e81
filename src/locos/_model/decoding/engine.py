"""Answering prompts: intact or under ablations."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import accumulate, chain, groupby, pairwise
from typing import Any

import torch
from torch import Tensor

from locos._ablation import Ablation
from locos._model.ablation import Means, ablating, site_of
from locos._model.attention.readouts import DirectPath
from locos._model.attention.tap import Tap
from locos._model.decoding.batching import Batcher, Draft, write
from locos._model.decoding.cache import GrowingCache
from locos._model.decoding.memory import room_for
from locos._model.decoding.sampling import Sampling
from locos._model.decoding.stores import ChainStore, Prefix, Reuse, Store, TreeStore
from locos._model.structure.anatomy import Anatomy, require_finite
from locos._model.structure.rope import switching_length
from locos._trials.packing import BatchLimits, common_prefix, pack


@dataclass(frozen=True)
class Request:
    prompt: tuple[int, ...]
    # Its log-probability after the prompt is measured.
    gold: tuple[int, ...]
    # Makes the stop test of one reply. Given each token in turn, that says why the reply is over.
    stop_test: Callable[[], Callable[[int], str | None]]
    # The tokens before the question, which other requests may share.
    context: int = 0
    # None is greedy.
    sampling: Sampling | None = None


@dataclass(frozen=True)
class Answer:
    tokens: list[int]
    gold_logprob: float
    ending: str


@dataclass(frozen=True)
class Batch:
    """Some of the requests, each read up to but not including its last prompt token."""

    store: Store
    indices: list[int]
    requests: list[Request]
    roots: list[Prefix]

    def answer(self) -> list[Answer]:
        """The replies, all decoded together."""
        return _answered(self.store, [self], len(self.requests))

    def begin(self, batcher: Batcher | None, patience: int) -> list[Draft]:
        """Write the replies here for ``patience`` more steps, and hand the rest to the batcher."""
        store, count = self.store, len(self.requests)
        last = [request.prompt[-1:] for request in self.requests]
        # The row that starts a reply also gives the chance of a gold of one token.
        longer = [i for i, request in enumerate(self.requests) if len(request.gold) > 1]
        chunks = [*last, *(last[i] + self.requests[i].gold[:-1] for i in longer)]
        roots = [*self.roots, *(self.roots[i] for i in longer)]
        prefixes, logits = store.extend(roots, chunks, [len(chunk) for chunk in chunks])
        along_gold = dict(zip([*range(count), *longer], logits, strict=True))
        logprobs = _logprobs([*along_gold.values()], [request.gold for request in self.requests])
        live = drafts = [
            Draft(request.sampling, request.stop_test(), logprob)
            for request, logprob in zip(self.requests, logprobs, strict=True)
        ]
        while True:
            write(live, torch.cat(logits[: len(live)]))
            prefixes = [p for p, draft in zip(prefixes, live, strict=False) if not draft.ending]
            live = [draft for draft in live if not draft.ending]
            if not live or (batcher and len(live[0].tokens) > patience):
                break
            prefixes, logits = store.extend(
                prefixes, [d.tokens[-1:] for d in live], [1] * len(live)
            )
        for draft, prefix in zip(live, prefixes, strict=True):
            assert batcher is not None
            batcher.add(draft, store.past(prefix))
        store.rewind()
        return drafts


def _answered(store: Store, batches: Iterable[Batch], count: int) -> list[Answer]:
    """The answers to ``count`` requests in some batches, in their order."""
    room = store.room and store.room._replace(prompts=min(store.room.prompts, count))
    batcher = room and Batcher(store.tap, store.windows, room)
    drafts: list[Draft] = []
    for batch in batches:
        # Short replies end where they began, beside the prefixes that they share. Once they are
        # as many tokens as those, or if more prompts are waiting, a row for each is cheaper.
        patience = store.size // count if len(batch.requests) == count else 0
        drafts += batch.begin(batcher, patience)
    if batcher:
        batcher.finish()
    return [Answer(draft.tokens, draft.gold_logprob, draft.ending) for draft in drafts]


@dataclass
class Engine:
    """A tapped model. Get one from ``checks.verified``, which sets the shortcuts that hold."""

    tap: Tap
    anatomy: Anatomy
    shares_cache: bool = False
    reuses_layers: bool = False
    # Its cache cannot be continued, so every text is read from its start.
    rereads: bool = False
    # Replies can be decoded side by side, each in its own row of a batch.
    batches: bool = False
    # By layer of the cache, how many tokens a row sees, where that is limited.
    windows: tuple[int | None, ...] = ()
    # Not a finding about the model: the most prompt tokens in a batch, once memory has run out.
    most_tokens: int | None = field(default=None, init=False)
    # Results that hold for as long as the model stays as it is.
    memory: dict[Any, Any] = field(default_factory=dict)

    @cached_property
    def direct_path(self) -> DirectPath:
        return DirectPath(self.tap.model, self.anatomy)

    @cached_property
    def rope_switch(self) -> int | None:
        return switching_length(self.tap.model.config)

    @cached_property
    def room(self) -> BatchLimits:
        return room_for(self)

    def store(self) -> Store:
        room = self.room if self.batches else None
        if self.shares_cache:
            return TreeStore(self.tap, self.anatomy.blocks, GrowingCache(self.windows), room)
        return ChainStore(self.tap, self.rope_switch, self.rereads, self.windows, room)

    def read(
        self, requests: Sequence[Request], store: Store | None = None, cuts: Sequence[int] = ()
    ) -> Iterator[Batch]:
        """Prefill the requests. A batch is valid until the next is taken.

        A ``store`` that has read others keeps what these share with them, up to one of ``cuts``.
        """
        return self._read(requests, store or self.store(), Reuse(cuts))

    def sweep(
        self, requests: Sequence[Request], ablations: Sequence[Ablation], means: Means | None = None
    ) -> Iterator[tuple[int, list[Answer]]]:
        """The answers under each ablation, with its index, in the order that is cheapest."""
        # Up to the first layer where two ablations differ, their prefills are equal.
        signatures = [self._prefill_signature(each) for each in ablations]
        order = sorted(range(len(ablations)), key=signatures.__getitem__)
        starts = [0] + [common_prefix(signatures[a], signatures[b]) for a, b in pairwise(order)]
        if not self.reuses_layers:
            starts = [0] * len(order)
        store = self.store()
        for step, index in enumerate(order if requests else ()):
            # A later start is of no use once an earlier one has recomputed its layer.
            reuse = Reuse((), starts[step], sorted(set(accumulate(starts[step + 1 :], min))))
            yield index, self._answer(requests, store, reuse, ablations[index], means)

    def calibrate(
        self, requests: Sequence[Request], ablation: Ablation, done: Callable[[int], None]
    ) -> Means:
        """The mean at the ablation's sites: over positions within each prompt, then prompts."""
        sums: dict[int, Tensor] = {}

        def add(index: int, by_head: Tensor) -> None:
            sums[index] = by_head[0].float().sum(0) + sums.get(index, 0)

        means = {layer.index: torch.zeros(()) for layer in self.anatomy.layers}
        with ExitStack() as hooks:
            for layer in self.anatomy.layers:
                hooks.enter_context(site_of(layer, ablation).visiting(partial(add, layer.index)))
            # A context that is read again with its question would count twice.
            shares = self.rope_switch is None and not self.rereads
            for context, group in groupby(
                requests, lambda r: r.prompt[: r.context * shares or None]
            ):
                sums.clear()
                store = self.store()
                (trunk,) = store.prefill([context])
                in_context = dict(sums)
                for request in group:
                    store.advance(trunk, request.prompt[len(context) :])
                    store.rewind()
                    for index, total in sums.items():
                        means[index] = means[index] + total / (len(request.prompt) * len(requests))
                    sums.clear()
                    sums.update(in_context)
                    done(1)
        means = {index: mean.cpu() for index, mean in means.items()}
        for mean in means.values():
            require_finite(mean, "activations")
        return means

    def _read(self, requests: Sequence[Request], store: Store, reuse: Reuse) -> Iterator[Batch]:
        texts = [request.prompt[:-1] for request in requests]
        for roots in store.read(texts, [request.context for request in requests], reuse):
            yield Batch(store, list(roots), [requests[i] for i in roots], list(roots.values()))

    def _answer(
        self,
        requests: Sequence[Request],
        store: Store,
        reuse: Reuse,
        ablation: Ablation,
        means: Means | None,
    ) -> list[Answer]:
        prompts = [request.prompt for request in requests]
        room = self.room.answering(max(len(request.gold) for request in requests))
        # What is near the size of one pack stays whole, since only then can layers be reused.
        packs = pack(prompts, BatchLimits(2 * room.tokens, 2 * room.prompts))
        packs = pack(prompts, room) if packs[1:] else packs
        # The positions before this one are the prompt's. A store may read them again as it answers.
        answering = sys.maxsize

        def in_scope() -> slice:
            return slice(max(answering - self.tap.first_position, 0), None)

        def batches() -> Iterator[Batch]:
            nonlocal answering
            for members in packs:
                own = [requests[i] for i in members]
                for batch in self._read(own, store, Reuse() if packs[1:] else reuse):
                    answering = len(batch.roots[0]) if self.rereads or self.rope_switch else 0
                    yield batch
                    answering = sys.maxsize
            answering = 0

        rows = in_scope if ablation.scope == "decode" else slice(None)
        with ablating(self.anatomy, ablation, means, rows):
            answers = _answered(store, batches(), len(requests))
        placed = dict(zip(chain(*packs), answers, strict=True))
        return [placed[i] for i in range(len(requests))]

    def _prefill_signature(self, ablation: Ablation) -> list[list[tuple[int, str]]]:
        signature: list[list[tuple[int, str]]] = [[] for _ in self.anatomy.blocks]
        for head in ablation.heads if ablation.scope == "all" else ():
            signature[head.layer].append((head.head, ablation.label))
        return signature


def _logprobs(logits: Sequence[Tensor], golds: Sequence[Sequence[int]]) -> list[float]:
    tokens = torch.tensor([*chain(*golds)], dtype=torch.long).to(logits[0].device)
    picked = [
        rows[: len(gold)].log_softmax(-1).gather(1, gold[:, None]).sum()
        for rows, gold in zip(logits, tokens.split([*map(len, golds)]), strict=True)
    ]
    sums = torch.stack(picked).cpu()
    require_finite(sums, "logits")
    return sums.tolist()
