"""The engine: it runs prompts on a checked model, in batches that fit the free memory."""

import gc
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import accumulate, chain, groupby, pairwise
from typing import Any, TypeVar

import psutil
import torch
from torch import Tensor

from locos._errors import warn
from locos._heads import QUESTION_TOKENS
from locos._model.answering import Answer, Batch, Request, decode
from locos._model.attention import AttentionHook
from locos._model.edits import (
    CacheEdits,
    Edits,
    Means,
    Replace,
    hook_point_of,
    replacing,
)
from locos._model.hybrid_cache import HybridPrefixCache
from locos._model.observing import Capture, CapturePass, DirectPath, groups
from locos._model.prefix_cache import (
    ChainPrefixCache,
    GrowingCache,
    PrefixCache,
    Reuse,
    TreePrefixCache,
    switching_length,
)
from locos._model.question_sweep import QuestionSweep
from locos._model.structure import Structure, require_finite
from locos._names import Ablation
from locos._text.batching import BatchLimits, common_prefix, make_batches

T = TypeVar("T")

# Larger batches would decode little faster, and hold more memory.
ON_CPU, ON_ACCELERATOR = BatchLimits(4096, 64, 1 << 32), BatchLimits(8192, 128, 1 << 40)
# Shares of the free memory: for a batch's tokens beyond its longest prompt, and for long replies.
_PROMPT_SHARE, _REPLY_SHARE = 1 / 4, 3 / 5
_FEWEST_ROWS = 32
_OUT_OF_MEMORY = (
    "out of memory",
    "can't allocate memory",
    "not enough memory",
    "Invalid buffer size",
    "CUBLAS_STATUS_ALLOC_FAILED",
)


@dataclass
class Engine:
    """A hooked model. Get one from ``checks.verified``, which turns on the safe shortcuts."""

    hook: AttentionHook
    structure: Structure
    # Several texts can share one KV cache (``TreePrefixCache``).
    shares_cache: bool = False
    # Sequences with recurrent states of their own can share their keys (``HybridPrefixCache``).
    stacks_states: bool = False
    # A prefill can skip its lower layers, given their saved output.
    reuses_layers: bool = False
    # The model's cache cannot be continued, so every text is run from its start.
    rereads: bool = False
    # Replies can be decoded side by side, each in its own row of a batch.
    batches: bool = False
    # By layer of the cache, its sliding window or None.
    windows: tuple[int | None, ...] = ()
    # The most prompt tokens in a batch. ``Backoff`` sets it once memory has run out.
    most_tokens: int | None = field(default=None, init=False)
    # If set, ``sweep`` answers as on this compressed cache.
    compression: CacheEdits | None = field(default=None, init=False)
    # The table of ``memo``: results that hold for as long as the model stays as it is.
    memos: dict[Any, Any] = field(default_factory=dict)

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
        branch_points: Sequence[int] = (),
    ) -> Iterator[Batch]:
        """Prefill the requests. A batch is valid until the next is taken.

        A ``cache`` that was used before keeps what it shares with them, up to a branch point.
        """
        return self._read(requests, cache or self.prefix_cache(), Reuse(branch_points))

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
        if not requests:
            return
        # A prompt without a separate question is ablated whole, as under the scope "all".
        from_question = ablations[0].scope == "question" and any(r.context for r in requests)
        if self.compression:
            # The cache is compressed before each question is read, as when a plan is tested.
            starts = [r.context or max(len(r.prompt) - QUESTION_TOKENS, 0) for r in requests]
            requests = [replace(r, context=at) for r, at in zip(requests, starts, strict=True)]
        if self.compression and not (from_question or ablations[0].scope == "decode"):
            for index, ablation in enumerate(ablations):
                with self.ablating(ablation, means):
                    ((_, answers),) = self._sweep_questions(requests, [Ablation()], None)
                yield index, answers
            return
        if (
            self.compression
            or from_question
            or any(each.blinds and each.heads for each in ablations)
        ):
            yield from self._sweep_questions(requests, ablations, means)
            return
        # Up to the first layer where two ablations differ, their prefills are equal.
        signatures = [self._prefill_signature(each) for each in ablations]
        order = sorted(range(len(ablations)), key=signatures.__getitem__)
        starts = [0] + [common_prefix(signatures[a], signatures[b]) for a, b in pairwise(order)]
        if not self.reuses_layers:
            starts = [0] * len(order)
        cache = self.prefix_cache()
        for step, index in enumerate(order):
            # Save a layer's input only if a later ablation starts there before any starts lower.
            reuse = Reuse((), starts[step], sorted(set(accumulate(starts[step + 1 :], min))))
            yield index, self._answer(requests, cache, reuse, ablations[index], means)

    def calibrate(
        self, requests: Sequence[Request], ablation: Ablation, done: Callable[[int], None]
    ) -> Means:
        """The mean at the ablation's hook points: over each prompt's tokens, then over prompts."""
        sums: dict[int, Tensor] = {}

        def add(index: int, by_head: Tensor) -> None:
            sums[index] = by_head[0].float().sum(0) + sums.get(index, 0)

        def shared_context(request: Request) -> tuple[int, ...]:
            # A context that the cache runs again with its question would count twice.
            if request.context and self.rope_switch is None and not self.rereads:
                return request.prompt[: request.context]
            return request.prompt

        means = {layer.index: torch.zeros(()) for layer in self.structure.layers}
        with ExitStack() as hooks:
            # An unobserved prefill would stop short of the last layer's output.
            hooks.enter_context(self.hook.observing(lambda _call: None))
            for layer in self.structure.layers:
                hook_point = hook_point_of(layer, ablation)
                hooks.enter_context(hook_point.visiting(partial(add, layer.index)))
            for context, group in groupby(requests, shared_context):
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
        # Layers can be reused only within a single batch, so that one may be twice the size.
        batches = make_batches(prompts, BatchLimits(2 * limits.tokens, 2 * limits.prompts))
        if len(batches) > 1:
            batches = make_batches(prompts, limits)
        edit, reuse = Replace.of(ablation, means), reuse if len(batches) == 1 else Reuse()
        in_prompt: Edits = ((edit, 0),) if ablation.heads and ablation.scope != "decode" else ()
        in_reply = (edit,) if ablation.heads and ablation.scope == "decode" else ()
        prefilled = (
            replace(batch, prefixes=[prefix.edited(*in_reply) for prefix in batch.prefixes])
            for members in batches
            for batch in self._read([requests[i] for i in members], cache, reuse, in_prompt)
        )
        answers = decode(cache, prefilled, len(requests))
        placed = dict(zip(chain(*batches), answers, strict=True))
        return [placed[i] for i in range(len(requests))]

    def _sweep_questions(
        self, requests: Sequence[Request], ablations: Sequence[Ablation], means: Means | None
    ) -> Iterator[tuple[int, list[Answer]]]:
        cache = self.prefix_cache()
        if self.stacks_states:
            tree = GrowingCache(self.windows)
            cache = HybridPrefixCache(self.hook, self.structure.blocks, tree, cache.limits)
        sweep = QuestionSweep(cache, self.structure, self.limits, ablations, means)
        return sweep.answers(requests, self.compression or CacheEdits((), ()))

    def _prefill_signature(self, ablation: Ablation) -> list[list[tuple[int, str]]]:
        """By layer, what the ablation changes in a prefill."""
        signature: list[list[tuple[int, str]]] = [[] for _ in self.structure.blocks]
        for head in ablation.heads if ablation.scope != "decode" else ():
            signature[head.layer].append((head.head, ablation.label))
        return signature


def limits_for(engine: Engine) -> BatchLimits:
    """The batch limits for the memory that is free now."""
    per_token = Counter[torch.device]()
    for layer in engine.structure.layers:
        device = engine.structure.input_of(layer.output.module).device
        per_token[device] += layer.kv_heads * layer.kv_bytes
    # Each device holds its own layers' part of the cache.
    tokens = min(free_bytes(device) // size for device, size in per_token.items())
    on_cpu = all(device.type == "cpu" for device in per_token)
    return batch_limits(tokens, per_token.total(), on_cpu)


def batch_limits(free_tokens: int, bytes_per_token: int, on_cpu: bool) -> BatchLimits:
    """The limits are rounded down coarsely, so that a little more or less memory changes none."""

    def coarse(share: float, bits: int) -> int:
        tokens = max(int(share * free_tokens), 1)
        lost = max(tokens.bit_length() - bits, 0)
        return tokens >> lost << lost

    most = ON_CPU if on_cpu else ON_ACCELERATOR
    replies = min(most.reply_bytes, coarse(_REPLY_SHARE, 2) * bytes_per_token)
    return BatchLimits(min(most.tokens, coarse(_PROMPT_SHARE, 1)), most.prompts, replies)


class Backoff:
    """Retries work that runs out of memory.

    It halves the tokens of a batch and, once that is one item, the rows of a forward call. The
    engine keeps the smaller sizes.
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
            # Not in the handler, where the traceback still holds the failed call's tensors.
            gc.collect()
            torch.cuda.empty_cache()

    def _shrink(self, items: int, tokens: int) -> bool:
        engine = self._engine
        if items > 1:
            engine.most_tokens = tokens // 2
        elif self._hook.rows > _FEWEST_ROWS:
            self._hook.rows //= 2
        else:
            return False
        # Even one item may have many replies, one for each set of heads.
        engine.limits = engine.limits._replace(reply_bytes=engine.limits.reply_bytes // 2)
        warn("Out of memory: going on with smaller batches.")
        return True


def is_out_of_memory(error: Exception) -> bool:
    # Only CUDA's allocator has an exception of its own; other backends raise a RuntimeError.
    is_named = isinstance(error, torch.OutOfMemoryError | MemoryError)
    return is_named or any(phrase in str(error) for phrase in _OUT_OF_MEMORY)


def free_bytes(device: torch.device) -> int:
    """Memory that torch has reserved but does not use counts as free."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    if device.type == "mps":
        return torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
    return psutil.virtual_memory().available
