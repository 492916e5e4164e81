"""Prefix caches: texts held in a KV cache so that each can be continued any number of times.

``TreePrefixCache`` holds many texts along the token axis of one KV cache, each shared prefix once.
``ChainPrefixCache`` gives each text a KV cache of its own, for models that cannot share one.
hybrid_cache.py has a third kind, for sweeps on models with recurrent layers.
"""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer

from locos._model.attention import AttentionHook
from locos._model.decoding import KVState, Part, capacity
from locos._model.edits import Edit, Edits
from locos._model.kernels import Columns, Layout, Segment, TreeLayout
from locos._model.modules import hooked, replaced
from locos._text.batching import BatchLimits, common_prefix

Tokens = Sequence[int]

_NO_COLUMNS: Columns = np.zeros(0, dtype=np.int64)
# Sliding layers keep this many keys beyond their window, so that a text can branch near its end.
_BRANCH_MARGIN = 128


class _CacheFilled(Exception):
    """Ends a forward call that has nothing more to add to the KV cache."""


class GrowingCache(DynamicCache):
    """A KV cache that grows in place. ``windows`` holds each layer's sliding window, or None."""

    def __init__(self, windows: Sequence[int | None] = ()) -> None:
        super().__init__()
        self.layer_class_to_replicate = _GrowingLayer
        self.windows, self.window = windows, max(filter(None, windows), default=0)
        self.sliding = {layer for layer, window in enumerate(windows) if window}
        # The length of the coming prefill, so that the buffers are allocated only once.
        self.expected = 0
        self._kept: Callable[[torch.device], Tensor] | None = None
        self._final_layer: int | None = None

    def stopping_at(self, layer: int | None) -> AbstractContextManager[None]:
        """In this block, that layer raises ``_CacheFilled`` as soon as it has stored its keys."""
        return replaced(self, "_final_layer", layer)

    def keeping(self, is_kept: NDArray[np.bool_]) -> AbstractContextManager[None]:
        """In this block, each sliding layer drops all other columns right after its update."""
        kept = None if is_kept.all() else cache(torch.from_numpy(is_kept.nonzero()[0]).to)
        return replaced(self, "_kept", kept)

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *_args: Any, **_kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        expected = 0 if layer_idx in self.sliding else self.expected
        states = super().update(key_states, value_states, layer_idx, expected)
        if self._kept and layer_idx in self.sliding:
            layer: Any = self.layers[layer_idx]
            layer.buffers = [x.index_select(2, self._kept(x.device)) for x in states]
            layer.keys, layer.values = layer.buffers
        if layer_idx == self._final_layer:
            raise _CacheFilled
        return states


class _GrowingLayer(DynamicLayer):
    """Its keys and values are views of the start of larger, preallocated buffers."""

    buffers: Sequence[Tensor] = ()

    def update(
        self,
        key_states: Tensor,
        value_states: Tensor,
        expected: int = 0,
        *_args: Any,
        **_kwargs: Any,
    ) -> tuple[Tensor, Tensor]:
        keys, values = key_states, value_states
        if not self.is_initialized:
            self.lazy_initialization(keys, values)
        cached = self.get_seq_length()
        end = cached + keys.shape[-2]
        if not self.buffers or end > self.buffers[0].shape[-2]:
            size = capacity(max(end, expected))
            grown = [x.new_empty(*x.shape[:-2], size, x.shape[-1]) for x in (keys, values)]
            for new, old in zip(grown, self.buffers, strict=False):
                new[..., :cached, :] = old[..., :cached, :]
            self.buffers = grown
        # Write through detached views, so that no autograd graph stays in the cache.
        all_keys, all_values = (buffer[..., :end, :].detach() for buffer in self.buffers)
        all_keys[..., cached:, :], all_values[..., cached:, :] = keys, values
        self.keys, self.values = all_keys.detach(), all_values.detach()
        return all_keys, all_values


def chunk_size(hook: AttentionHook) -> int:
    """Rows per forward call. It bounds the activations, and the scores of eager attention."""
    return hook.rows if hook.fused else hook.rows // 4


@dataclass(frozen=True, eq=False)
class Prefix:
    """A text in a prefix cache, which can be continued any number of times."""

    tokens: tuple[int, ...] = ()
    # Where its keys are: ``columns`` in a TreePrefixCache, its own ``cache`` in a ChainPrefixCache.
    columns: Columns = field(default_factory=_NO_COLUMNS.copy)
    cache: Any = None
    # Whatever continues the text inherits them.
    edits: Edits = ()

    def __len__(self) -> int:
        return len(self.tokens)

    def edited(self, *edits: Edit) -> "Prefix":
        """The same cached text, whose tokens from here on also run under these edits."""
        return replace(self, edits=(*self.edits, *((edit, len(self)) for edit in edits)))


@dataclass(frozen=True)
class Reuse:
    """What a prefill reuses from the cache's previous prefill, and saves for the next."""

    # Positions in the texts' common prefix. Cached keys are reused up to the last one before which
    # the previous prefill had the same tokens and edits.
    branch_points: Sequence[int] = ()
    # For the same texts as in the previous prefill: the layers below this one are not run again.
    start: int = 0
    # The layers whose inputs are saved, so that a later prefill can start there.
    checkpoints: Sequence[int] = ()
    # Columns to allocate for what follows the texts, since growing a cache copies it.
    room: int = 0


NO_REUSE = Reuse()


class PrefixCache(ABC):
    """Prefills texts, and continues them. Get the right kind from ``Engine.prefix_cache``."""

    # Whether a text can be continued from its middle, and several texts in one forward call.
    can_truncate: bool
    hook: AttentionHook
    windows: Sequence[int | None]
    # For batched decoding; None if the model does not support it.
    limits: BatchLimits | None
    # The tokens of the last prefill, counting shared ones once. 0 if texts share no KV cache.
    size = 0
    # Whether the continuations of a text use its keys where they are, and not a copy of them.
    shares_keys = False
    # What each continuation holds in recurrent states.
    state_bytes = 0

    @abstractmethod
    def read(
        self,
        texts: Sequence[Tokens],
        contexts: Sequence[int],
        reuse: Reuse = NO_REUSE,
        edits: Edits = (),
    ) -> Iterator[dict[int, Prefix]]:
        """Prefill the texts, and yield their prefixes by index, as many as are cached at a time.

        ``contexts`` gives each text's length before its question. ``edits`` apply to all texts.
        """

    @abstractmethod
    def extend(
        self, prefixes: Sequence[Prefix], chunks: Sequence[Tokens], keep: Sequence[int]
    ) -> tuple[list[Prefix], list[Tensor]]:
        """Continue each prefix by a short chunk: the new prefixes, and ``keep`` logits of each."""

    @abstractmethod
    def advance(self, prefix: Prefix, tokens: Tokens) -> Prefix:
        """Continue a prefix by any number of tokens."""

    @abstractmethod
    def branch(self, read: Prefix, text: tuple[int, ...]) -> Prefix:
        """Cache ``text``, reusing as much of the prefix ``read`` as possible."""

    @abstractmethod
    def rewind(self) -> None:
        """Drop every token that was added since the last prefill."""

    @abstractmethod
    def kv_state(self, prefix: Prefix) -> KVState:
        """Hand over a prefix from ``extend`` to a ``Batcher``. Do not use the prefix again."""

    @contextmanager
    def scratch(self) -> Iterator[None]:
        """Drop what the block adds when it ends. Do not use the prefixes that it made again."""
        yield

    def advance_all(self, prefixes: Sequence[Prefix], texts: Sequence[Tokens]) -> list[Prefix]:
        """As ``advance`` on each prefix, with several of them in each forward call if possible."""
        return [*map(self.advance, prefixes, texts)]

    def prefill(self, texts: Sequence[Tokens], reuse: Reuse = NO_REUSE) -> list[Prefix]:
        """As ``read``, with all the prefixes in one list."""
        parts = self.read(texts, [0] * len(texts), reuse)
        return [prefix for part in parts for prefix in part.values()]


class TreePrefixCache(PrefixCache):
    """Many texts in one cache, each shared prefix once."""

    can_truncate = shares_keys = True

    def __init__(
        self,
        hook: AttentionHook,
        blocks: list[nn.Module],
        cache: Any = None,
        limits: BatchLimits | None = None,
    ) -> None:
        self.hook, self.limits, self._blocks = hook, limits, blocks
        self._cache: Any = GrowingCache() if cache is None else cache
        self.windows = self._cache.windows
        # Each column's position in its text, and the columns that the sliding layers still hold.
        self._positions = self._sliding_columns = _NO_COLUMNS
        # The tokens between the last prefill's branch points, with the edits that they ran under.
        self._shared: list[tuple[list[int], Edits]] = []
        # By layer, its input on each chunk of the prefill.
        self._checkpoints: dict[int, list[Any]] = {}

    def read(
        self,
        texts: Sequence[Tokens],
        contexts: Sequence[int],
        reuse: Reuse = NO_REUSE,
        edits: Edits = (),
    ) -> Iterator[dict[int, Prefix]]:
        tokens, segments = _prefix_tree(texts)
        self.size, self._cache.expected = len(tokens), len(tokens) + reuse.room
        self.rewind()
        if reuse.start < len(self._blocks):
            kept_columns = self._columns_to_keep(segments, contexts, reuse.branch_points)
            self._prefill(tokens, [*segments.values()], kept_columns, reuse, edits)
        yield {
            i: Prefix(tuple(text), segments[i].columns, edits=edits) for i, text in enumerate(texts)
        }

    def extend(
        self, prefixes: Sequence[Prefix], chunks: Sequence[Tokens], keep: Sequence[int]
    ) -> tuple[list[Prefix], list[Tensor]]:
        tokens: list[int] = []
        grown, segments, added, kept = [], [], list[int](), list[int]()
        for prefix, chunk, count in zip(prefixes, chunks, keep, strict=True):
            rows = range(len(tokens), len(tokens) + len(chunk))
            columns = np.append(prefix.columns, np.add(rows, len(self._positions)))
            grown.append(Prefix((*prefix.tokens, *chunk), columns, edits=prefix.edits))
            segments.append(Segment(rows, columns))
            added += range(len(prefix), len(columns))
            kept += rows[len(rows) - count :]
            tokens += chunk
        layout, edits = self._append(added, segments), [prefix.edits for prefix in prefixes]
        return grown, list(self._forward(tokens, layout, kept, edits).split(list(keep)))

    def advance(self, prefix: Prefix, tokens: Tokens) -> Prefix:
        return self.advance_all([prefix], [tokens])[0]

    def advance_all(self, prefixes: Sequence[Prefix], texts: Sequence[Tokens]) -> list[Prefix]:
        grown, size = list(prefixes), max(chunk_size(self.hook) // len(prefixes), 1)
        for begin, end in _chunks([0, max(map(len, texts))], size):
            active = [i for i, text in enumerate(texts) if len(text) > begin]
            chunks = [texts[i][begin:end] for i in active]
            extended, _ = self.extend([grown[i] for i in active], chunks, [0] * len(active))
            for i, prefix in zip(active, extended, strict=True):
                grown[i] = prefix
        return grown

    def branch(self, read: Prefix, text: tuple[int, ...]) -> Prefix:
        shared = common_prefix(text, read.tokens)
        if not np.isin(self._in_window(read.columns[:shared]), self._sliding_columns).all():
            shared = 0  # The sliding layers have dropped keys that the next token needs.
        start = Prefix(text[:shared], read.columns[:shared], edits=read.edits)
        return self.advance(start, text[shared:])

    def rewind(self) -> None:
        self._crop(self.size)

    @contextmanager
    def scratch(self) -> Iterator[None]:
        columns = len(self._positions)
        yield
        self._crop(columns)

    def kv_state(self, prefix: Prefix) -> KVState:
        in_window = self._sliding_columns.searchsorted(self._in_window(prefix.columns))
        # Each is sent to a device only once.
        every, last = (cache(torch.from_numpy(x).to) for x in (prefix.columns, in_window))
        parts: dict[Part, Tensor] = {}
        for index, layer in enumerate(self._cache.layers):
            own = last if index in self._cache.sliding else every
            for name in ("keys", "values") if layer.keys is not None else ():
                states = getattr(layer, name)
                parts[index, name, None] = states.index_select(2, own(states.device))
        return KVState(len(prefix), parts, prefix.edits)

    def _prefill(
        self,
        tokens: list[int],
        segments: list[Segment],
        kept_columns: Columns,
        reuse: Reuse,
        edits: Edits,
    ) -> None:
        start = reuse.start
        shared = [(tokens[a:b], edits) for a, b in pairwise([0, *reuse.branch_points])]
        bounds = [0, *reuse.branch_points, len(tokens)][common_prefix(shared, self._shared) :]
        self._shared = []  # Nothing can be reused if this prefill fails.
        self._crop(bounds[0], start)
        replayed = self._checkpoints[start] if start else []
        self._checkpoints = {
            layer: self._checkpoints[layer] if layer <= start else []
            for layer in reuse.checkpoints
            if 0 < layer < len(self._blocks)
        }
        with self._saving_checkpoints(start):
            for chunk, (begin, end) in enumerate(_chunks(bounds, chunk_size(self.hook))):
                own = list(_clipped(segments, begin, end))
                added = [np.arange(-len(segment.rows), 0) + len(segment.columns) for segment in own]
                layout = self._append(np.concatenate(added), own)
                is_recent = self._sliding_columns >= end - self._cache.window
                is_kept = is_recent | np.isin(self._sliding_columns, kept_columns)
                self._sliding_columns = self._sliding_columns[is_kept]
                with (
                    self._cache.keeping(is_kept),
                    skipping(self._blocks[:start], replayed[chunk] if start else None),
                ):
                    self._forward(tokens[begin:end], layout, [], [edits] * len(own))
        self._shared = shared

    def _forward(
        self, tokens: list[int], layout: TreeLayout, kept: list[int], edits: Sequence[Edits]
    ) -> Tensor:
        """The logits of the ``kept`` rows. If there are none, the last layer need not attend."""
        final_layer = None if kept or self.hook.observers else len(self._blocks) - 1
        # Suppressed inside the generator, the traceback would keep the activations in a cycle.
        with self._cache.stopping_at(final_layer), suppress(_CacheFilled):
            return self.hook.forward(tokens, self._cache, layout, kept, edits)[0]
        return torch.empty(0)

    def _columns_to_keep(
        self, segments: dict[int, Segment], contexts: Sequence[int], branch_points: Sequence[int]
    ) -> Columns:
        """What sliding layers keep: a window before each point where a text may branch."""
        if not self._cache.window:
            return _NO_COLUMNS
        reach, parts = self._cache.window + _BRANCH_MARGIN, [_NO_COLUMNS]
        for index, (rows, columns) in segments.items():
            places = len(columns), len(columns) - len(rows), contexts[index], *branch_points
            parts += [columns[:place][-reach:] for place in places]
        return np.unique(np.concatenate(parts))

    def _in_window(self, columns: Columns) -> Columns:
        return columns[max(len(columns) - self._cache.window, 0) :]

    def _append(self, positions: Any, segments: Sequence[Segment]) -> TreeLayout:
        """Add columns for tokens at these positions, and return the layout of their call."""
        columns = np.arange(len(positions)) + len(self._positions)
        self._sliding_columns = np.append(self._sliding_columns, columns)
        self._positions = np.append(self._positions, positions)
        return TreeLayout(torch.from_numpy(self._positions), segments, self._sliding_columns)

    def _crop(self, columns: int, first_layer: int = 0) -> None:
        self._positions = self._positions[:columns]
        self._sliding_columns = self._sliding_columns[self._sliding_columns < columns]
        for index, layer in [*enumerate(self._cache.layers)][first_layer:]:
            length = len(self._sliding_columns) if index in self._cache.sliding else columns
            if (extra := layer.get_seq_length() - length) > 0:
                layer.crop(-extra)

    def _saving_checkpoints(self, start: int) -> Any:
        wanted = {
            self._blocks[at - 1]: kept for at, kept in self._checkpoints.items() if at > start
        }
        return hooked(wanted, lambda block, _args, _kwargs, result: wanted[block].append(result))


class ChainPrefixCache(PrefixCache):
    """A KV cache for each text, copied to continue it. It suits recurrent models too."""

    can_truncate = False

    def __init__(
        self,
        hook: AttentionHook,
        rope_switch: int | None,
        rereads: bool = False,
        windows: Sequence[int | None] = (),
        limits: BatchLimits | None = None,
    ) -> None:
        self.hook, self.windows, self.limits = hook, windows, limits
        # LongRoPE changes frequencies past this length, which invalidates the cached keys.
        self._rope_switch = rope_switch
        self._rereads = rereads
        self._context = Prefix()

    def read(
        self,
        texts: Sequence[Tokens],
        contexts: Sequence[int],
        reuse: Reuse = NO_REUSE,
        edits: Edits = (),
    ) -> Iterator[dict[int, Prefix]]:
        if not reuse.branch_points:
            self._context = Prefix()
        for index, (text, context) in enumerate(zip(texts, contexts, strict=True)):
            if (self._context.tokens, self._context.edits) != (tuple(text[:context]), edits):
                self._context = Prefix(edits=edits)  # Free the old context first.
                self._context = self.advance(self._context, text[:context])
            yield {index: self.advance(self._context, text[context:])}

    def branch(self, read: Prefix, text: tuple[int, ...]) -> Prefix:
        def fits(start: Prefix) -> bool:
            before = tuple(each for each in read.edits if each[1] < len(start))
            return text[: len(start)] == start.tokens and (start is read or start.edits == before)

        start = next(filter(fits, (read, self._context, Prefix())))
        return self.advance(replace(start, edits=read.edits), text[len(start) :])

    def advance(self, prefix: Prefix, tokens: Tokens) -> Prefix:
        if not tokens:
            return prefix
        text, size = (*prefix.tokens, *tokens), chunk_size(self.hook)
        first = self._rerun_length(len(prefix), len(text))
        prefix = self._run(Prefix(edits=prefix.edits), text[:first])[0] if first else _fork(prefix)
        for begin in range(len(prefix), len(text), size):
            prefix, _ = self._run(prefix, text[begin : begin + size])
        return prefix

    def extend(
        self, prefixes: Sequence[Prefix], chunks: Sequence[Tokens], keep: Sequence[int]
    ) -> tuple[list[Prefix], list[Tensor]]:
        """One forward call each. It may rerun the prefix; the chunk's rows come last."""
        results = []
        for prefix, chunk, rows in zip(prefixes, chunks, keep, strict=True):
            if self._rerun_length(len(prefix), len(prefix) + len(chunk)):
                prefix, chunk = Prefix(edits=prefix.edits), (*prefix.tokens, *chunk)
            results.append(self._run(_fork(prefix), chunk, rows))
        return [prefix for prefix, _ in results], [logits for _, logits in results]

    def rewind(self) -> None:
        """Nothing to drop: each KV cache is freed with its ``Prefix``."""

    def kv_state(self, prefix: Prefix) -> KVState:
        parts: dict[Part, Tensor] = {}
        for index, layer in enumerate(prefix.cache.layers):
            for name in ("keys", "values") if getattr(layer, "keys", None) is not None else ():
                parts[index, name, None] = getattr(layer, name)
                setattr(layer, name, getattr(layer, name)[:, :, :0].clone())
        parts |= recurrent_states(prefix.cache.layers)
        return KVState(len(prefix), parts, prefix.edits, prefix.cache.layers)

    def _rerun_length(self, before: int, after: int) -> int:
        """0 if a text can grow from ``before`` to ``after`` tokens on its cache.

        Otherwise it is run again from its start, with at least this many tokens in the first call.
        """
        switch = self._rope_switch
        if self._rereads or (
            switch and after > switch and _has_dynamic_rope(self.hook.model.config)
        ):
            return after
        return switch + 1 if switch is not None and before <= switch < after else 0

    def _run(self, prefix: Prefix, tokens: Tokens, rows: int = 1) -> tuple[Prefix, Tensor]:
        text = (*prefix.tokens, *tokens)
        layout = Layout(torch.arange(len(text)))
        logits, cache = self.hook.forward(list(tokens), prefix.cache, layout, rows, [prefix.edits])
        return Prefix(text, cache=None if self._rereads else cache, edits=prefix.edits), logits


def recurrent_states(layers: Sequence[Any]) -> dict[Part, Tensor]:
    """What the layers of a model's own cache hold besides keys and values."""
    return {
        (index, name, number): state
        for index, layer in enumerate(layers)
        for name in ("conv_states", "recurrent_states")
        for number, state in getattr(layer, name, {}).items()
        if state is not None
    }


def _fork(prefix: Prefix) -> Prefix:
    # Recurrent states are updated in place, so a shallow copy would not do.
    return replace(prefix, cache=copy.deepcopy(prefix.cache))


def _chunks(bounds: Sequence[int], size: int) -> Iterator[tuple[int, int]]:
    """Split the span between each two bounds into equal chunks of at most ``size``."""
    for begin, end in pairwise(bounds):
        if parts := math.ceil((end - begin) / size):
            yield from pairwise(begin + (end - begin) * i // parts for i in range(parts + 1))


def _prefix_tree(texts: Sequence[Tokens]) -> tuple[list[int], dict[int, Segment]]:
    """Flatten the texts' prefix tree: its tokens, and by text index the segment that each adds."""
    tokens: list[int] = []
    segments: dict[int, Segment] = {}
    previous: Tokens = ()
    columns = _NO_COLUMNS
    for index in sorted(range(len(texts)), key=lambda i: tuple(texts[i])):
        shared, previous = common_prefix(texts[index], previous), texts[index]
        rows = range(len(tokens), len(tokens) + len(previous) - shared)
        columns = np.append(columns[:shared], np.arange(rows.start, rows.stop))
        segments[index] = Segment(rows, columns)
        tokens += previous[shared:]
    return tokens, segments


def _clipped(segments: Sequence[Segment], begin: int, end: int) -> Iterator[Segment]:
    """The segments clipped to the rows from ``begin`` to ``end``, which become rows 0 onwards."""
    for rows, columns in segments:
        if own := range(max(rows.start, begin) - begin, min(rows.stop, end) - begin):
            yield Segment(own, columns[: len(columns) - max(rows.stop - end, 0)])


@contextmanager
def skipping(blocks: Sequence[nn.Module], result: Any) -> Iterator[None]:
    """Make the blocks skip their work and return a stored result."""
    with ExitStack() as undo:
        for block in blocks:
            undo.enter_context(replaced(block, "forward", lambda *_args, **_kwargs: result))
        yield


def switching_length(config: Any) -> int | None:
    """The length past which RoPE's frequencies change: once (LongRoPE), or at every token."""
    limit = getattr(config.get_text_config(decoder=True), "max_position_embeddings", None)
    if long := _rope_parameters(config, "longrope"):
        return long.get("original_max_position_embeddings", limit)
    return limit if _has_dynamic_rope(config) else None


def _has_dynamic_rope(config: Any) -> bool:
    return _rope_parameters(config, "dynamic") is not None


def _rope_parameters(config: Any, kind: str) -> dict[str, Any] | None:
    given = getattr(config.get_text_config(decoder=True), "rope_parameters", None) or {}
    # There may be a set of parameters for each kind of layer.
    sets = (each for each in (given, *given.values()) if isinstance(each, dict))
    return next((rope for rope in sets if rope.get("rope_type") == kind), None)
