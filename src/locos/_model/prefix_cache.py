"""Prefix caches: texts held in a KV cache so that each can be continued any number of times.

``TreePrefixCache`` holds many texts in one cache. ``ChainPrefixCache`` gives each text its own.
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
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
from locos._model.kernels import Columns, Layout, TextRows, TreeLayout
from locos._model.modules import hooked, replaced
from locos._text.batching import BatchLimits, common_prefix

Tokens = Sequence[int]

_NO_COLUMNS: Columns = np.zeros(0, dtype=np.int64)
# Sliding layers keep this many keys more than they need, so that a text's end can be read again.
_CUT_BACK = 128


class GrowingCache(DynamicCache):
    """``windows`` says, by layer, how many tokens a row sees, where that is limited."""

    def __init__(self, windows: Sequence[int | None] = ()) -> None:
        super().__init__()
        self.layer_class_to_replicate = _GrowingLayer
        self.windows, self.window = windows, max(filter(None, windows), default=0)
        self.sliding = {layer for layer, window in enumerate(windows) if window}
        # The tokens that are about to be read. Room for all of them is made at once.
        self.expected = 0
        self._kept: Callable[[torch.device], Tensor] | None = None

    @contextmanager
    def keeping(self, is_kept: NDArray[np.bool_]) -> Iterator[None]:
        """In a forward call, each sliding layer lets go of its other keys as soon as it can."""
        self._kept = None if is_kept.all() else cache(torch.from_numpy(is_kept.nonzero()[0]).to)
        try:
            yield
        finally:
            self._kept = None

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *_args: Any, **_kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        expected = 0 if layer_idx in self.sliding else self.expected
        states = super().update(key_states, value_states, layer_idx, expected)
        if self._kept and layer_idx in self.sliding:
            layer: Any = self.layers[layer_idx]
            layer.buffers = [x.index_select(2, self._kept(x.device)) for x in states]
            layer.keys, layer.values = layer.buffers
        return states


class _GrowingLayer(DynamicLayer):
    """Its keys and values are views of the start of buffers with room to spare."""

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
        held = self.get_seq_length()
        end = held + keys.shape[-2]
        if not self.buffers or end > self.buffers[0].shape[-2]:
            size = capacity(max(end, expected))
            grown = [x.new_empty(*x.shape[:-2], size, x.shape[-1]) for x in (keys, values)]
            for new, old in zip(grown, self.buffers, strict=False):
                new[..., :held, :] = old[..., :held, :]
            self.buffers = grown
        # Written through aliases, so that a graph goes to the caller and none stays in the cache.
        all_keys, all_values = (buffer[..., :end, :].detach() for buffer in self.buffers)
        all_keys[..., held:, :], all_values[..., held:, :] = keys, values
        self.keys, self.values = all_keys.detach(), all_values.detach()
        return all_keys, all_values


def chunk_size(hook: AttentionHook) -> int:
    """Rows per forward call. It bounds the activations, and the scores of eager attention."""
    return hook.rows if hook.fused else hook.rows // 4


@dataclass(frozen=True, eq=False)
class Prefix:
    """A text that a store has read, and can continue any number of times."""

    tokens: tuple[int, ...] = ()
    # Where its keys are: columns of a tree's cache, or a chain's own cache.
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
    """What a prefill takes over from the store's last one, and keeps for its next."""

    # They divide the texts' common prefix. Segments that the last prefill began with are kept.
    cuts: Sequence[int] = ()
    # The texts are the last prefill's, and the layers below this one are not run again.
    start: int = 0
    # The layers at which a later prefill may start.
    checkpoints: Sequence[int] = ()


_NOTHING = Reuse()


class PrefixCache(ABC):
    """A prefix cache."""

    # Whether a text can be continued from its middle, and several texts in one forward call.
    can_truncate: bool
    hook: AttentionHook
    windows: Sequence[int | None]
    # For replies in batches; None where the model takes none.
    limits: BatchLimits | None
    # The tokens that it holds for several texts together.
    size = 0

    @abstractmethod
    def read(
        self,
        texts: Sequence[Tokens],
        contexts: Sequence[int],
        reuse: Reuse = _NOTHING,
        edits: Edits = (),
    ) -> Iterator[dict[int, Prefix]]:
        """The texts' prefixes by index, as many at a time as can be continued together.

        ``edits`` apply to all of the texts.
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
        """The prefix for ``text``, from as much of ``read`` as can be used."""

    @abstractmethod
    def rewind(self) -> None:
        """Forget everything since the texts were read."""

    @abstractmethod
    def kv_state(self, prefix: Prefix) -> KVState:
        """A prefix that ``extend`` gave, to go on in a batch and not here."""

    def prefill(self, texts: Sequence[Tokens], reuse: Reuse = _NOTHING) -> list[Prefix]:
        parts = self.read(texts, [0] * len(texts), reuse)
        return [prefix for part in parts for prefix in part.values()]


class TreePrefixCache(PrefixCache):
    """Many texts in one cache, each shared prefix once."""

    can_truncate = True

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
        self._positions = self._held = _NO_COLUMNS
        # The tokens between the last prefill's cuts, with the edits that they were read under.
        self._shared: list[tuple[list[int], Edits]] = []
        # By layer, its input on each chunk of the prefill.
        self._checkpoints: dict[int, list[Any]] = {}

    def read(
        self,
        texts: Sequence[Tokens],
        contexts: Sequence[int],
        reuse: Reuse = _NOTHING,
        edits: Edits = (),
    ) -> Iterator[dict[int, Prefix]]:
        tokens, runs = _merge(texts)
        self.size = self._cache.expected = len(tokens)
        self.rewind()
        if reuse.start < len(self._blocks):
            lasting = self._lasting(runs, contexts, reuse.cuts)
            self._prefill(tokens, [*runs.values()], lasting, reuse, edits)
        yield {i: Prefix(tuple(text), runs[i].columns, edits=edits) for i, text in enumerate(texts)}

    def extend(
        self, prefixes: Sequence[Prefix], chunks: Sequence[Tokens], keep: Sequence[int]
    ) -> tuple[list[Prefix], list[Tensor]]:
        tokens: list[int] = []
        grown, runs, added, kept = [], [], list[int](), list[int]()
        for prefix, chunk, count in zip(prefixes, chunks, keep, strict=True):
            rows = range(len(tokens), len(tokens) + len(chunk))
            columns = np.append(prefix.columns, np.add(rows, len(self._positions)))
            grown.append(Prefix((*prefix.tokens, *chunk), columns, edits=prefix.edits))
            runs.append(TextRows(rows, columns))
            added += range(len(prefix), len(columns))
            kept += rows[-count:]
            tokens += chunk
        layout, edits = self._appended(added, runs), [prefix.edits for prefix in prefixes]
        logits, _ = self.hook.forward(tokens, self._cache, layout, kept, edits)
        return grown, list(logits.split(list(keep)))

    def advance(self, prefix: Prefix, tokens: Tokens) -> Prefix:
        for begin, end in _chunks([0, len(tokens)], chunk_size(self.hook)):
            (prefix,), _ = self.extend([prefix], [tokens[begin:end]], [1])
        return prefix

    def branch(self, read: Prefix, text: tuple[int, ...]) -> Prefix:
        shared = common_prefix(text, read.tokens)
        if not np.isin(self._in_window(read.columns[:shared]), self._held).all():
            shared = 0
        start = Prefix(text[:shared], read.columns[:shared], edits=read.edits)
        return self.advance(start, text[shared:])

    def rewind(self) -> None:
        self._crop(self.size)

    def kv_state(self, prefix: Prefix) -> KVState:
        every = cache(torch.from_numpy(prefix.columns).to)
        last = cache(torch.from_numpy(self._held.searchsorted(self._in_window(prefix.columns))).to)
        parts: dict[Part, Tensor] = {}
        for index, layer in enumerate(self._cache.layers):
            own = last if index in self._cache.sliding else every
            for name in ("keys", "values") if layer.keys is not None else ():
                states = getattr(layer, name)
                parts[index, name, None] = states.index_select(2, own(states.device))
        return KVState(len(prefix), parts, prefix.edits)

    def _prefill(
        self, tokens: list[int], runs: list[TextRows], lasting: Columns, reuse: Reuse, edits: Edits
    ) -> None:
        start, shared = reuse.start, [(tokens[a:b], edits) for a, b in pairwise([0, *reuse.cuts])]
        bounds = [0, *reuse.cuts, len(tokens)][common_prefix(shared, self._shared) :]
        self._shared = []
        self._crop(bounds[0], start)
        replayed = self._checkpoints[start] if start else []
        self._checkpoints = {
            layer: self._checkpoints[layer] if layer <= start else []
            for layer in reuse.checkpoints
            if 0 < layer < len(self._blocks)
        }
        with self._keeping_inputs_above(start):
            for chunk, (begin, end) in enumerate(_chunks(bounds, chunk_size(self.hook))):
                own = list(_within(runs, begin, end))
                added = [np.arange(-len(run.rows), 0) + len(run.columns) for run in own]
                layout = self._appended(np.concatenate(added), own)
                is_kept = np.isin(self._held, lasting) | (self._held >= end - self._cache.window)
                self._held = self._held[is_kept]
                with (
                    self._cache.keeping(is_kept),
                    _returning(self._blocks[:start], replayed[chunk] if start else None),
                ):
                    self.hook.forward(
                        tokens[begin:end], self._cache, layout, [], [edits] * len(own)
                    )
        self._shared = shared

    def _lasting(
        self, runs: dict[int, TextRows], contexts: Sequence[int], cuts: Sequence[int]
    ) -> Columns:
        """The columns that sliding layers keep: a window before each place where a text goes on."""
        reach, parts = self._cache.window + _CUT_BACK, [_NO_COLUMNS]
        for index, (rows, columns) in runs.items() if self._cache.window else ():
            places = len(columns), len(columns) - len(rows), contexts[index], *cuts
            parts += [columns[:place][-reach:] for place in places]
        return np.unique(np.concatenate(parts))

    def _in_window(self, columns: Columns) -> Columns:
        return columns[max(len(columns) - self._cache.window, 0) :]

    def _appended(self, positions: Any, runs: Sequence[TextRows]) -> TreeLayout:
        self._held = np.append(self._held, np.arange(len(positions)) + len(self._positions))
        self._positions = np.append(self._positions, positions)
        return TreeLayout(torch.from_numpy(self._positions), runs, self._held)

    def _crop(self, columns: int, first_layer: int = 0) -> None:
        self._positions, self._held = self._positions[:columns], self._held[self._held < columns]
        for index, layer in [*enumerate(self._cache.layers)][first_layer:]:
            length = len(self._held) if index in self._cache.sliding else columns
            if (extra := layer.get_seq_length() - length) > 0:
                layer.crop(-extra)

    def _keeping_inputs_above(self, start: int) -> Any:
        wanted = {
            self._blocks[at - 1]: kept for at, kept in self._checkpoints.items() if at > start
        }
        return hooked(wanted, lambda block, _args, _kwargs, result: wanted[block].append(result))


class ChainPrefixCache(PrefixCache):
    """One text a cache, copied to continue it. This suits every model, recurrent layers too."""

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
        # LongRoPE changes frequencies past this length, which voids what was cached before it.
        self._rope_switch = rope_switch
        self._rereads = rereads
        self._context = Prefix()

    def read(
        self,
        texts: Sequence[Tokens],
        contexts: Sequence[int],
        reuse: Reuse = _NOTHING,
        edits: Edits = (),
    ) -> Iterator[dict[int, Prefix]]:
        if not reuse.cuts:
            self._context = Prefix()
        for index, (text, context) in enumerate(zip(texts, contexts, strict=True)):
            if (self._context.tokens, self._context.edits) != (tuple(text[:context]), edits):
                self._context = Prefix(edits=edits)  # Its memory is needed for the next.
                self._context = self.advance(self._context, text[:context])
            yield {index: self.advance(self._context, text[context:])}

    def branch(self, read: Prefix, text: tuple[int, ...]) -> Prefix:
        def fits(start: Prefix) -> bool:
            before = tuple(each for each in read.edits if each[1] < len(start))
            return text[: len(start)] == start.tokens and (start is read or start.edits == before)

        start = next(filter(fits, (read, self._context, Prefix())))
        return self.advance(replace(start, edits=read.edits), text[len(start) :])

    def advance(self, prefix: Prefix, tokens: Tokens) -> Prefix:
        text, size = (*prefix.tokens, *tokens), chunk_size(self.hook)
        if not tokens:
            return prefix
        first = self._reread(len(prefix), len(text))
        chain = self._run(Prefix(edits=prefix.edits), text[:first])[0] if first else _fork(prefix)
        for begin in range(len(chain), len(text), size):
            chain, _ = self._run(chain, text[begin : begin + size])
        return chain

    def extend(
        self, prefixes: Sequence[Prefix], chunks: Sequence[Tokens], keep: Sequence[int]
    ) -> tuple[list[Prefix], list[Tensor]]:
        """As TreeStore.extend, but in a forward call each; its last rows are the chunk's."""
        results = []
        for chain, chunk, rows in zip(prefixes, chunks, keep, strict=True):
            if self._reread(len(chain), len(chain) + len(chunk)):
                chain, chunk = Prefix(edits=chain.edits), (*chain.tokens, *chunk)
            results.append(self._run(_fork(chain), chunk, rows))
        return [chain for chain, _ in results], [logits for _, logits in results]

    def rewind(self) -> None:
        """Nothing to forget: a chain's cache goes with it."""

    def kv_state(self, prefix: Prefix) -> KVState:
        parts: dict[Part, Tensor] = {}
        for index, layer in enumerate(prefix.cache.layers):
            for name in ("keys", "values") if getattr(layer, "keys", None) is not None else ():
                parts[index, name, None] = getattr(layer, name)
                setattr(layer, name, getattr(layer, name)[:, :, :0].clone())
            for name in ("conv_states", "recurrent_states"):
                states = getattr(layer, name, {})
                parts |= {(index, name, i): x for i, x in states.items() if x is not None}
        return KVState(len(prefix), parts, prefix.edits, prefix.cache.layers)

    def _reread(self, before: int, after: int) -> int:
        """If a text that grows so must be read anew, the tokens that its first call must hold."""
        switch = self._rope_switch
        if self._rereads or (switch and after > switch and is_dynamic(self.hook.model.config)):
            return after
        return switch + 1 if switch is not None and before <= switch < after else 0

    def _run(self, chain: Prefix, tokens: Tokens, rows: int = 1) -> tuple[Prefix, Tensor]:
        text = (*chain.tokens, *tokens)
        layout = Layout(torch.arange(len(text)))
        logits, cache = self.hook.forward(list(tokens), chain.cache, layout, rows, [chain.edits])
        return Prefix(text, cache=None if self._rereads else cache, edits=chain.edits), logits


def _fork(chain: Prefix) -> Prefix:
    # Recurrent states are updated in place, so a shallow copy would not do.
    return replace(chain, cache=copy.deepcopy(chain.cache))


def _chunks(bounds: Sequence[int], size: int) -> Iterator[tuple[int, int]]:
    """Each stretch between two bounds in equal parts of at most ``size``."""
    for begin, end in pairwise(bounds):
        if parts := -((begin - end) // size):
            yield from pairwise(begin + (end - begin) * i // parts for i in range(parts + 1))


def _merge(texts: Sequence[Tokens]) -> tuple[list[int], dict[int, TextRows]]:
    """A prefix tree laid out flat: its tokens, and by text, in their order, those that it adds."""
    tokens: list[int] = []
    runs: dict[int, TextRows] = {}
    previous: Tokens = ()
    columns = _NO_COLUMNS
    for index in sorted(range(len(texts)), key=lambda i: tuple(texts[i])):
        shared, previous = common_prefix(texts[index], previous), texts[index]
        rows = range(len(tokens), len(tokens) + len(previous) - shared)
        columns = np.append(columns[:shared], np.arange(rows.start, rows.stop))
        runs[index] = TextRows(rows, columns)
        tokens += previous[shared:]
    return tokens, runs


def _within(runs: Sequence[TextRows], begin: int, end: int) -> Iterator[TextRows]:
    """The runs as a call on just these rows has them."""
    for rows, columns in runs:
        if own := range(max(rows.start, begin) - begin, min(rows.stop, end) - begin):
            yield TextRows(own, columns[: len(columns) - max(rows.stop - end, 0)])


@contextmanager
def _returning(blocks: Sequence[nn.Module], result: Any) -> Iterator[None]:
    """Make the blocks skip their work and return a stored result."""
    with ExitStack() as undo:
        for block in blocks:
            undo.enter_context(replaced(block, "forward", lambda *_args, **_kwargs: result))
        yield


def switching_length(config: Any) -> int | None:
    """The length past which the frequencies change: once (LongRoPE), or with every token."""
    limit = getattr(config.get_text_config(decoder=True), "max_position_embeddings", None)
    if long := _of_type(config, "longrope"):
        return long.get("original_max_position_embeddings", limit)
    return limit if is_dynamic(config) else None


def is_dynamic(config: Any) -> bool:
    return _of_type(config, "dynamic") is not None


def _of_type(config: Any, kind: str) -> dict[str, Any] | None:
    given = getattr(config.get_text_config(decoder=True), "rope_parameters", None) or {}
    # There may be a set of parameters for each kind of layer.
    sets = (each for each in (given, *given.values()) if isinstance(each, dict))
    return next((rope for rope in sets if rope.get("rope_type") == kind), None)
