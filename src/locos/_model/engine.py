"""Answering prompts, intact or under ablations, in batches that fit the free memory."""

import gc
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import accumulate, chain, groupby, pairwise
from typing import Any, TypeVar

import psutil
import torch
from torch import Tensor

from locos._errors import warn
from locos._model.attention import AttentionHook
from locos._model.decoding import Batcher, Generation, Sampling, append_tokens
from locos._model.edits import Edits, Means, Replace, hook_point_of, replacing
from locos._model.observing import Capture, CapturePass, DirectPath, groups
from locos._model.prefix_cache import (
    ChainPrefixCache,
    GrowingCache,
    Prefix,
    PrefixCache,
    Reuse,
    TreePrefixCache,
    switching_length,
)
from locos._model.structure import Structure, require_finite
from locos._names import Ablation
from locos._text.batching import BatchLimits, common_prefix, make_batches

T = TypeVar("T")

# Larger packs would decode little faster, and hold more memory.
ON_CPU, ON_ACCELERATOR = BatchLimits(4096, 64, 1 << 32), BatchLimits(8192, 128, 1 << 40)
# Of the free memory: a pack's tokens beyond its longest prompt, and a batch of long replies.
_FOR_A_PACK, _FOR_REPLIES = 1 / 4, 3 / 5
_FEWEST_ROWS = 32
_OUT_OF_MEMORY = (
    "out of memory",
    "can't allocate memory",
    "not enough memory",
    "Invalid buffer size",
    "CUBLAS_STATUS_ALLOC_FAILED",
)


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

    cache: PrefixCache
    indices: list[int]
    requests: list[Request]
    prefixes: list[Prefix]

    def answer(self) -> list[Answer]:
        """The replies, all decoded together."""
        return _answered(self.cache, [self], len(self.requests))

    def begin(self, batcher: Batcher | None, shared_steps: int) -> list[Generation]:
        """Decode ``shared_steps`` steps in the store, and hand the rest to the batcher."""
        cache, count = self.cache, len(self.requests)
        last = [request.prompt[-1:] for request in self.requests]
        # The row that starts a reply also gives the chance of a gold of one token.
        longer = [i for i, request in enumerate(self.requests) if len(request.gold) > 1]
        chunks = [*last, *(last[i] + self.requests[i].gold[:-1] for i in longer)]
        starts = [*self.prefixes, *(self.prefixes[i] for i in longer)]
        prefixes, logits = cache.extend(starts, chunks, [len(chunk) for chunk in chunks])
        along_gold = dict(zip([*range(count), *longer], logits, strict=True))
        logprobs = _logprobs([*along_gold.values()], [request.gold for request in self.requests])
        live = generations = [
            Generation(request.sampling, request.stop_test(), logprob)
            for request, logprob in zip(self.requests, logprobs, strict=True)
        ]
        while True:
            append_tokens(live, torch.cat(logits[: len(live)]))
            prefixes = [
                p for p, generation in zip(prefixes, live, strict=False) if not generation.ending
            ]
            live = [generation for generation in live if not generation.ending]
            if not live or (batcher and len(live[0].tokens) > shared_steps):
                break
            prefixes, logits = cache.extend(
                prefixes, [g.tokens[-1:] for g in live], [1] * len(live)
            )
        for generation, prefix in zip(live, prefixes, strict=True):
            assert batcher is not None
            batcher.add(generation, cache.kv_state(prefix))
        cache.rewind()
        return generations


def _answered(cache: PrefixCache, batches: Iterable[Batch], count: int) -> list[Answer]:
    """The answers to ``count`` requests in some batches, in their order."""
    limits = cache.limits and cache.limits._replace(prompts=min(cache.limits.prompts, count))
    batcher = limits and Batcher(cache.hook, cache.windows, limits)
    generations: list[Generation] = []
    for batch in batches:
        # Short replies end where they began, beside the prefixes that they share. Once they are
        # as many tokens as those, or if more prompts are waiting, a row for each is cheaper.
        shared_steps = cache.size // count if len(batch.requests) == count else 0
        generations += batch.begin(batcher, shared_steps)
    if batcher:
        batcher.finish()
    return [
        Answer(generation.tokens, generation.gold_logprob, generation.ending)
        for generation in generations
    ]


@dataclass
class Engine:
    """A hooked model. Get one from ``checks.verified``, which sets the shortcuts that hold."""

    hook: AttentionHook
    structure: Structure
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
        return DirectPath(self.hook.model, self.structure)

    @cached_property
    def rope_switch(self) -> int | None:
        return switching_length(self.hook.model.config)

    @cached_property
    def limits(self) -> BatchLimits:
        return limits_for(self)

    def prefix_cache(self) -> PrefixCache:
        limits = self.limits if self.batches else None
        if self.shares_cache:
            return TreePrefixCache(
                self.hook, self.structure.blocks, GrowingCache(self.windows), limits
            )
        return ChainPrefixCache(self.hook, self.rope_switch, self.rereads, self.windows, limits)

    def read(
        self,
        requests: Sequence[Request],
        cache: PrefixCache | None = None,
        cuts: Sequence[int] = (),
    ) -> Iterator[Batch]:
        """Prefill the requests. A batch is valid until the next is taken.

        A ``cache`` that has read others keeps what these share with them, up to one of ``cuts``.
        """
        return self._read(requests, cache or self.prefix_cache(), Reuse(cuts))

    def observe(
        self,
        cache: PrefixCache,
        captures: Sequence[Capture],
        readouts: Collection[str] = (),
        lens: list[Tensor] | None = None,
    ) -> float:
        """Hand each capture its rows. Returns the worst error of alpha @ v against the model's own.

        The readout "raw" is always available, "lens" with a lens, and "exact" if it is asked for.
        """
        path = self.direct_path if captures and "exact" in readouts else None
        passes = (CapturePass(self.structure, cache, group) for group in groups(cache, captures))
        return max((each.run(path, lens) for each in passes), default=0.0)

    def ablating(self, ablation: Ablation, means: Means | None) -> AbstractContextManager[None]:
        """Ablate every token of every sequence in the block, before the sequences' own edits."""
        return replacing(self.structure.layers, [(Replace.of(ablation, means), slice(None))])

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
        cache = self.prefix_cache()
        for step, index in enumerate(order if requests else ()):
            # A later start is of no use once an earlier one has recomputed its layer.
            reuse = Reuse((), starts[step], sorted(set(accumulate(starts[step + 1 :], min))))
            yield index, self._answer(requests, cache, reuse, ablations[index], means)

    def calibrate(
        self, requests: Sequence[Request], ablation: Ablation, done: Callable[[int], None]
    ) -> Means:
        """The mean at the ablation's sites: over positions within each prompt, then prompts."""
        sums: dict[int, Tensor] = {}

        def add(index: int, by_head: Tensor) -> None:
            sums[index] = by_head[0].float().sum(0) + sums.get(index, 0)

        means = {layer.index: torch.zeros(()) for layer in self.structure.layers}
        with ExitStack() as hooks:
            for layer in self.structure.layers:
                hooks.enter_context(
                    hook_point_of(layer, ablation).visiting(partial(add, layer.index))
                )
            # A context that is read again with its question would count twice.
            shares = self.rope_switch is None and not self.rereads
            for context, group in groupby(
                requests, lambda r: r.prompt[: r.context * shares or None]
            ):
                sums.clear()
                cache = self.prefix_cache()
                (prefix,) = cache.prefill([context])
                in_context = dict(sums)
                for request in group:
                    cache.advance(prefix, request.prompt[len(context) :])
                    cache.rewind()
                    for index, total in sums.items():
                        means[index] = means[index] + total / (len(request.prompt) * len(requests))
                    sums.clear()
                    sums.update(in_context)
                    done(1)
        means = {index: mean.cpu() for index, mean in means.items()}
        for mean in means.values():
            require_finite(mean, "activations")
        return means

    def _read(
        self, requests: Sequence[Request], cache: PrefixCache, reuse: Reuse, edits: Edits = ()
    ) -> Iterator[Batch]:
        texts = [request.prompt[:-1] for request in requests]
        for prefixes in cache.read(texts, [request.context for request in requests], reuse, edits):
            yield Batch(
                cache, list(prefixes), [requests[i] for i in prefixes], list(prefixes.values())
            )

    def _answer(
        self,
        requests: Sequence[Request],
        cache: PrefixCache,
        reuse: Reuse,
        ablation: Ablation,
        means: Means | None,
    ) -> list[Answer]:
        prompts = [request.prompt for request in requests]
        limits = self.limits.for_replies(max(len(request.gold) for request in requests))
        # What is near the size of one pack stays whole, since only then can layers be reused.
        batches = make_batches(prompts, BatchLimits(2 * limits.tokens, 2 * limits.prompts))
        batches = make_batches(prompts, limits) if batches[1:] else batches
        edit, reuse = Replace.of(ablation, means), Reuse() if batches[1:] else reuse
        in_prompt: Edits = ((edit, 0),) if ablation.heads and ablation.scope == "all" else ()
        in_reply = (edit,) if ablation.heads and ablation.scope == "decode" else ()
        prefilled = (
            replace(batch, prefixes=[prefix.edited(*in_reply) for prefix in batch.prefixes])
            for members in batches
            for batch in self._read([requests[i] for i in members], cache, reuse, in_prompt)
        )
        answers = _answered(cache, prefilled, len(requests))
        placed = dict(zip(chain(*batches), answers, strict=True))
        return [placed[i] for i in range(len(requests))]

    def _prefill_signature(self, ablation: Ablation) -> list[list[tuple[int, str]]]:
        signature: list[list[tuple[int, str]]] = [[] for _ in self.structure.blocks]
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


def limits_for(engine: Engine) -> BatchLimits:
    per_token = Counter[torch.device]()
    for layer in engine.structure.layers:
        device = engine.structure.input_of(layer.output.module).device
        per_token[device] += layer.kv_heads * layer.kv_bytes
    # Each device holds its own layers' part of the cache.
    tokens = min(free_bytes(device) // own for device, own in per_token.items())
    return batch_limits(
        tokens, per_token.total(), all(device.type == "cpu" for device in per_token)
    )


def batch_limits(free_tokens: int, bytes_per_token: int, on_cpu: bool) -> BatchLimits:
    """In coarse steps, so that a little more or less free memory changes no batch."""

    def coarse(share: float, bits: int) -> int:
        tokens = max(int(share * free_tokens), 1)
        lost = max(tokens.bit_length() - bits, 0)
        return tokens >> lost << lost

    most = ON_CPU if on_cpu else ON_ACCELERATOR
    replies = min(most.reply_bytes, coarse(_FOR_REPLIES, 2) * bytes_per_token)
    return BatchLimits(min(most.tokens, coarse(_FOR_A_PACK, 1)), most.prompts, replies)


class Backoff:
    """Out of memory, it halves the tokens of a batch, and then the rows of a forward call. The
    engine remembers both.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine, self._hook = engine, engine.hook

    def run(
        self, items: Sequence[T], work: Callable[[Sequence[T]], None], tokens: Callable[[T], int]
    ) -> None:
        while items:
            totals = [*accumulate(map(tokens, items))]
            batch = items[: bisect_right(totals, self._engine.most_tokens or totals[-1]) or 1]
            try:
                work(batch)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                if not self._shrink(len(batch), totals[len(batch) - 1]):
                    raise MemoryError(str(error)) from error
            else:
                items = items[len(batch) :]
                continue
            # Only here, outside the handler, are the failed call's tensors out of reach.
            gc.collect()
            torch.cuda.empty_cache()

    def _shrink(self, items: int, tokens: int) -> bool:
        if items > 1:
            engine = self._engine
            engine.most_tokens = tokens // 2
            engine.limits = engine.limits._replace(reply_bytes=engine.limits.reply_bytes // 2)
        elif self._hook.rows > _FEWEST_ROWS:
            self._hook.rows //= 2
        else:
            return False
        warn("Out of memory: going on with smaller batches.")
        return True


def is_out_of_memory(error: Exception) -> bool:
    # Only CUDA's allocator has an exception of its own; the others say it in words.
    is_named = isinstance(error, torch.OutOfMemoryError | MemoryError)
    return is_named or any(phrase in str(error) for phrase in _OUT_OF_MEMORY)


def free_bytes(device: torch.device) -> int:
    """What torch has cached but does not use is free too."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    if device.type == "mps":
        return torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
    return psutil.virtual_memory().available
