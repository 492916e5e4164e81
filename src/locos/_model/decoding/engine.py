"""Answering prompts: intact, under ablations, or from a compressed cache."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import accumulate, groupby, pairwise
from typing import Any

import torch
from torch import Tensor

from locos._ablation import Ablation
from locos._model.ablation import Means, ablating, site_of
from locos._model.attention.readouts import DirectPath
from locos._model.attention.tap import Tap
from locos._model.decoding.sampling import Sampling
from locos._model.decoding.stores import ChainStore, Tokens, TreeStore, chunk_size
from locos._model.structure.anatomy import Anatomy, require_finite

Store = TreeStore | ChainStore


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

    def next_token(self, logits: Tensor, step: int) -> int:
        require_finite(logits.max(), "logits")
        return self.sampling.draw(logits, step) if self.sampling else int(logits.argmax())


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
    roots: list[Any]

    def answer(self) -> list[Answer]:
        """The replies, all decoded together."""
        count = len(self.requests)
        last = [request.prompt[-1:] for request in self.requests]
        # The row that starts a reply also gives the chance of a gold of one token.
        longer = [i for i, request in enumerate(self.requests) if len(request.gold) > 1]
        chunks = [*last, *(last[i] + self.requests[i].gold[:-1] for i in longer)]
        roots = [*self.roots, *(self.roots[i] for i in longer)]
        branches, logits = self.store.extend(roots, chunks, [len(chunk) for chunk in chunks])
        along_gold = dict(zip([*range(count), *longer], logits, strict=True))
        logprobs = [_logprob(along_gold[i], r.gold) for i, r in enumerate(self.requests)]

        replies: list[list[int]] = [[] for _ in range(count)]
        live: dict[int, Any] = dict(enumerate(branches[:count]))
        tests = [request.stop_test() for request in self.requests]
        endings = [""] * count
        while True:
            for i, rows in zip(list(live), logits, strict=False):
                replies[i].append(self.requests[i].next_token(rows[-1], len(replies[i])))
                if ending := tests[i](replies[i][-1]):
                    endings[i] = ending
                    del live[i]
            if not live:
                break
            steps = [replies[i][-1:] for i in live]
            branches, logits = self.store.extend(list(live.values()), steps, [1] * len(live))
            live = dict(zip(live, branches, strict=True))
        self.store.rewind()
        return [Answer(*parts) for parts in zip(replies, logprobs, endings, strict=True)]


@dataclass
class Engine:
    """A tapped model. Get one from ``checks.verified``, which sets the shortcuts that hold."""

    tap: Tap
    anatomy: Anatomy
    shares_cache: bool = False
    reuses_layers: bool = False
    # Its cache cannot be continued, so every text is read from its start.
    rereads: bool = False

    @cached_property
    def direct_path(self) -> DirectPath:
        return DirectPath(self.tap.model, self.anatomy)

    @cached_property
    def rope_switch(self) -> int | None:
        config = self.tap.model.config.get_text_config(decoder=True)
        rope = getattr(config, "rope_parameters", None) or {}
        if rope.get("rope_type") != "longrope":
            return None
        return rope.get("original_max_position_embeddings", config.max_position_embeddings)

    def store(self) -> Store:
        if self.shares_cache:
            return TreeStore(self.tap, self.anatomy.blocks)
        return ChainStore(self.tap, self.rope_switch, self.rereads)

    def read(
        self, requests: Sequence[Request], store: Store | None = None, cuts: Sequence[int] = ()
    ) -> Iterator[Batch]:
        """Prefill the requests. A batch is valid until the next is taken.

        A ``store`` that has read others keeps what these share with them, up to one of ``cuts``.
        """
        return self._read(requests, store or self.store(), nullcontext, cuts=cuts)

    def advance(self, store: Store, branch: Any, tokens: Tokens) -> Any:
        """Continue a branch by any number of tokens."""
        if isinstance(store, ChainStore):
            return store.advance(branch, tokens)
        size = chunk_size(self.tap)
        for begin in range(0, len(tokens), size):
            (branch,), _ = store.extend([branch], [tokens[begin : begin + size]], [1])
        return branch

    def sweep(
        self, requests: Sequence[Request], ablations: Sequence[Ablation], means: Means | None
    ) -> Iterator[tuple[int, list[Answer]]]:
        """The answers under each ablation, with its index, in the order that is cheapest."""
        # Up to the first layer where two ablations differ, their prefills are equal.
        signatures = [self._prefill_signature(ablation) for ablation in ablations]
        order = sorted(range(len(ablations)), key=signatures.__getitem__)
        starts = [0] + [_first_difference(signatures[a], signatures[b]) for a, b in pairwise(order)]
        if not self.reuses_layers:
            starts = [0] * len(order)
        store = self.store()
        for step, index in enumerate(order):
            ablation = ablations[index]
            active = partial(ablating, self.anatomy, ablation, means)
            in_prefill = active if ablation.scope == "all" else nullcontext
            answers: dict[int, Answer] = {}
            # A later start is of no use once an earlier one has recomputed its layer.
            needed = sorted(set(accumulate(starts[step + 1 :], min)))
            for batch in self._read(requests, store, in_prefill, starts[step], needed):
                with active(self._rows_in_scope(ablation, batch)):
                    answers.update(zip(batch.indices, batch.answer(), strict=True))
            yield index, [answers[i] for i in range(len(requests))]

    def calibrate(
        self, requests: Sequence[Request], ablation: Ablation, done: Callable[[int], None]
    ) -> Means:
        """The mean at the ablation's sites: over positions within each prompt, then prompts."""
        sums: dict[int, Tensor] = {}

        def add(index: int, by_head: Tensor) -> None:
            sums[index] = by_head[0].float().sum(0).cpu() + sums.get(index, 0)

        means = {layer.index: torch.zeros(()) for layer in self.anatomy.layers}
        with ExitStack() as hooks:
            for layer in self.anatomy.layers:
                hooks.enter_context(site_of(layer, ablation).visiting(partial(add, layer.index)))
            # A context that is read again with its question would count twice.
            shares = self.rope_switch is None and not self.rereads
            for context, group in groupby(requests, lambda r: r.prompt[: r.context * shares]):
                sums.clear()
                store = self.store()
                (trunk,) = store.prefill([context])
                in_context = dict(sums)
                for request in group:
                    self.advance(store, trunk, request.prompt[len(context) :])
                    store.rewind()
                    for index, total in sums.items():
                        means[index] = means[index] + total / (len(request.prompt) * len(requests))
                    sums.clear()
                    sums.update(in_context)
                    done(1)
        for mean in means.values():
            require_finite(mean, "activations")
        return means

    def _read(
        self,
        requests: Sequence[Request],
        store: Store,
        intervention: Callable[[], Any],
        start: int = 0,
        checkpoints: Sequence[int] = (),
        cuts: Sequence[int] = (),
    ) -> Iterator[Batch]:
        if isinstance(store, TreeStore):
            with intervention():
                roots = store.prefill([r.prompt[:-1] for r in requests], start, checkpoints, cuts)
            yield Batch(store, list(range(len(requests))), list(requests), roots)
            return
        for context, group in groupby(enumerate(requests), lambda r: r[1].prompt[: r[1].context]):
            with intervention():
                (trunk,) = store.prefill([context])
            for index, request in group:
                with intervention():
                    root = store.advance(trunk, request.prompt[len(context) : -1])
                yield Batch(store, [index], [request], [root])

    def _rows_in_scope(self, ablation: Ablation, batch: Batch) -> Callable[[], slice]:
        # A store may read the prompt again while it answers.
        spared = min(map(len, batch.roots), default=0) if ablation.scope == "decode" else 0
        return lambda: slice(max(spared - self.tap.first_position, 0), None)

    def _prefill_signature(self, ablation: Ablation) -> list[list[tuple[int, str]]]:
        signature: list[list[tuple[int, str]]] = [[] for _ in self.anatomy.blocks]
        if ablation.scope == "all":
            for head in ablation.heads:
                signature[head.layer].append((head.head, ablation.label))
        return signature


def _logprob(logits: Tensor, gold: Sequence[int]) -> float:
    picked = logits.log_softmax(-1)[range(len(gold)), list(gold)]
    require_finite(picked, "logits")
    return float(picked.sum())


def _first_difference(a: Sequence[object], b: Sequence[object]) -> int:
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=True)) if x != y), len(a))
