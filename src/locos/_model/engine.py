"""The engine: it runs prompts on a checked model, in batches that fit the free memory."""

import gc
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import accumulate, chain, groupby, pairwise, product
from typing import Any, TypeVar

import psutil
import torch
from torch import Tensor

from locos._errors import warn
from locos._heads import QUESTION_TOKENS
from locos._model.attention import AttentionHook
from locos._model.decoding import Batcher, Generation, Sampling, append_tokens
from locos._model.edits import CacheEdits, Edits, Means, Replace, hook_point_of, replacing
from locos._model.hybrid_cache import HybridPrefixCache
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

# Larger batches would decode little faster, and hold more memory.
ON_CPU, ON_ACCELERATOR = BatchLimits(4096, 64, 1 << 32), BatchLimits(8192, 128, 1 << 40)
# Shares of the free memory: for a batch's tokens beyond its longest prompt, and for long replies.
_PROMPT_SHARE, _REPLY_SHARE = 1 / 4, 3 / 5
_FEWEST_ROWS = 32
# A sequence holds its recurrent states three times: after its prompt, and before and after a step.
_STATE_COPIES = 3
# The tokens of each reply that a sweep allocates in advance. Longer replies grow the cache.
_SHORT_REPLY = 8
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
    # The right answer, whose log-probability after the prompt is measured.
    gold: tuple[int, ...]
    # Makes a reply's stop test, which takes each new token and returns a reason to stop, or None.
    stop_test: Callable[[], Callable[[int], str | None]]
    # The number of tokens before the question, which other requests may share.
    context: int = 0
    # None is greedy.
    sampling: Sampling | None = None
    # Another question on the same context, for the intact model. Only a sweep from the question on
    # answers it, while it has the context cached.
    follow_up: "Request | None" = None


@dataclass(frozen=True)
class Answer:
    tokens: list[int]
    gold_logprob: float
    ending: str
    follow_up: "Answer | None" = None


@dataclass(frozen=True)
class Batch:
    """Requests that are cached together, each prefilled up to its last prompt token, exclusive."""

    cache: PrefixCache
    indices: list[int]
    requests: list[Request]
    prefixes: list[Prefix]

    def answer(self) -> list[Answer]:
        """The replies, all decoded together."""
        return _decode(self.cache, [self], len(self.requests))

    def begin(self, batcher: Batcher | None, shared_steps: int) -> list[Generation]:
        """Decode ``shared_steps`` steps in the prefix cache, and leave the rest to the batcher."""
        cache, count = self.cache, len(self.requests)
        last = [request.prompt[-1:] for request in self.requests]
        # A reply's first logits also score a one-token gold. A longer gold needs its own branch.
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


def _decode(
    cache: PrefixCache, batches: Iterable[Batch], count: int, reply_tokens: int = 0
) -> list[Answer]:
    """Decode the batches, which hold ``count`` requests in all. The answers keep their order.

    At least ``reply_tokens`` tokens are decoded in the prefix cache, if there is one batch.
    """
    limits = cache.limits and cache.limits._replace(prompts=min(cache.limits.prompts, count))
    batcher = limits and Batcher(cache.hook, cache.windows, limits)
    generations: list[Generation] = []
    for batch in batches:
        # Short replies are decoded in the prefix cache, where prompts share their keys. Once they
        # outgrow the prompts, or if more prompts are waiting, continuous batching is cheaper.
        shared_steps = max(cache.size, reply_tokens) // count if len(batch.requests) == count else 0
        generations += batch.begin(batcher, shared_steps)
    if batcher:
        batcher.finish()
    return [Answer(each.tokens, each.gold_logprob, each.ending) for each in generations]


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
        if self.compression:
            yield from enumerate(self._answer_compressed(requests, a, means) for a in ablations)
            return
        # A prompt without a separate question is ablated whole, as under the scope "all".
        if ablations[0].scope == "question" and any(request.context for request in requests):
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
        answers = _decode(cache, prefilled, len(requests))
        placed = dict(zip(chain(*batches), answers, strict=True))
        return [placed[i] for i in range(len(requests))]

    def _answer_compressed(
        self, requests: Sequence[Request], ablation: Ablation, means: Means | None
    ) -> list[Answer]:
        """The cache is compressed before each question is read, as when a plan is tested."""
        assert self.compression is not None
        (in_context, in_question), edit = self.compression, Replace.of(ablation, means)
        scope = ablation.scope
        if scope == "all" or (scope == "question" and not any(r.context for r in requests)):
            in_context += ((edit, 0),)
        elif scope == "question":
            in_question += (edit,)
        starts = [r.context or max(len(r.prompt) - QUESTION_TOKENS, 0) for r in requests]
        texts = [request.prompt[:start] for request, start in zip(requests, starts, strict=True)]
        cache, answers = self.prefix_cache(), dict[int, Answer]()
        for members in make_batches([request.prompt for request in requests], self.limits):
            own = [texts[i] for i in members]
            for prefixes in cache.read(own, [*map(len, own)], edits=in_context):
                asked = [members[at] for at in prefixes]
                contexts = [prefix.edited(*in_question) for prefix in prefixes.values()]
                read = cache.advance_all(
                    contexts, [requests[i].prompt[starts[i] : -1] for i in asked]
                )
                read = [prefix.edited(edit) for prefix in read] if scope == "decode" else read
                found = Batch(cache, asked, [requests[i] for i in asked], read).answer()
                answers.update(zip(asked, found, strict=True))
        return [answers[i] for i in range(len(requests))]

    def _sweep_questions(
        self, requests: Sequence[Request], ablations: Sequence[Ablation], means: Means | None
    ) -> Iterator[tuple[int, list[Answer]]]:
        """Read each context once, intact. Then answer its questions under several ablations."""
        cache, edits = self.prefix_cache(), [Replace.of(each, means) for each in ablations]
        if self.stacks_states:
            tree = GrowingCache(self.windows)
            cache = HybridPrefixCache(self.hook, self.structure.blocks, tree, cache.limits)
        limits = self.limits.for_replies(max(len(request.gold) for request in requests))
        answers: list[dict[int, Answer]] = [{} for _ in ablations]
        for members in make_batches([request.prompt for request in requests], limits):
            texts = [requests[i].prompt[: requests[i].context] for i in members]
            own = [requests[i] for i in members]
            # The questions, and a few tokens of each reply.
            room = sum(len(request.prompt) - request.context + _SHORT_REPLY for request in own)
            room *= min(self._ablations_at_once(cache, own, limits), len(ablations))
            for prefixes in cache.read(texts, [*map(len, texts)], Reuse(room=room)):
                asked = {members[at]: (requests[members[at]], p) for at, p in prefixes.items()}
                at_once = self._ablations_at_once(cache, [r for r, _ in asked.values()], limits)
                more = {i: (r.follow_up, p) for i, (r, p) in asked.items() if r.follow_up}
                found = (
                    self._answer_questions(cache, [*more.values()], [Replace(())]) if more else []
                )
                follow_ups = dict(zip(more, found, strict=True))
                for first in range(0, len(ablations), at_once):
                    group = range(len(ablations))[first : first + at_once]
                    found = self._answer_questions(
                        cache, [*asked.values()], [edits[ablation] for ablation in group]
                    )
                    for (ablation, i), answer in zip(product(group, asked), found, strict=True):
                        answers[ablation][i] = replace(answer, follow_up=follow_ups.get(i))
                    for ablation in (each for each in group if len(answers[each]) == len(requests)):
                        yield ablation, [answers[ablation][i] for i in range(len(requests))]

    def _ablations_at_once(
        self, cache: PrefixCache, requests: Sequence[Request], limits: BatchLimits
    ) -> int:
        tokens = sum(len(request.prompt) - request.context for request in requests)
        held = tokens * self._token_bytes + len(requests) * _STATE_COPIES * cache.state_bytes
        fitting = (
            limits.prompts // len(requests),
            limits.tokens // tokens,
            limits.reply_bytes // held,
        )
        return max(min(fitting), 1)

    def _answer_questions(
        self, cache: PrefixCache, asked: Sequence[tuple[Request, Prefix]], edits: Sequence[Replace]
    ) -> list[Answer]:
        """Under each edit in turn, the answer to each request, whose context is that prefix."""
        questions = [request.prompt[request.context : -1] for request, _ in asked]
        if not cache.shares_keys:
            # Each sequence copies its context's cache, so make one copy at a time.
            singly = (
                Batch(cache, [0], [request], [cache.advance(context.edited(edit), question)])
                for edit in edits
                for (request, context), question in zip(asked, questions, strict=True)
            )
            return _decode(cache, singly, len(edits) * len(asked))
        # Questions begin alike, and those tokens are read once for each context and edit.
        alike = common_prefix(min(questions), max(questions))
        contexts = {context.tokens: context for _, context in asked}
        keys = [*product(edits, contexts)]
        starts = [contexts[tokens].edited(edit) for edit, tokens in keys]
        starts = cache.advance_all(starts, [questions[0][:alike]] * len(keys))
        begun = dict(zip(keys, starts, strict=True))
        requests = [request for request, _ in asked] * len(edits)
        prompts = cache.advance_all(
            [begun[edit, context.tokens] for edit in edits for _, context in asked],
            [question[alike:] for question in questions] * len(edits),
        )
        del starts, begun  # They may hold recurrent states.
        # Batched decoding copies each prompt, which pays only for replies that are as long.
        # Until then, the replies may take half of the memory that is allowed for replies.
        copied = sum(len(request.prompt) for request in requests)
        reply_tokens = min(copied, self.limits.reply_bytes // (2 * self._token_bytes))
        batch = Batch(cache, [*range(len(requests))], requests, prompts)
        return _decode(cache, [batch], len(requests), reply_tokens)

    @property
    def _token_bytes(self) -> int:
        return sum(layer.kv_heads * layer.kv_bytes for layer in self.structure.layers)

    def _prefill_signature(self, ablation: Ablation) -> list[list[tuple[int, str]]]:
        """By layer, what the ablation changes in a prefill."""
        signature: list[list[tuple[int, str]]] = [[] for _ in self.structure.blocks]
        for head in ablation.heads if ablation.scope != "decode" else ():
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
