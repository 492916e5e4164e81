"""Two ways to hold texts in a KV cache so that each can be continued, any number of times."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor, nn

from locos._model.attention.tap import Layout, Tap
from locos._model.decoding.cache import GrowingCache
from locos._model.structure.rope import is_dynamic
from locos._model.structure.tracing import hooked
from locos._trials.packing import common_prefix

Tokens = Sequence[int]


def chunk_size(tap: Tap) -> int:
    """Rows per forward call. It bounds the mask, and the scores where attention is eager."""
    return tap.rows if tap.fused else tap.rows // 4


@dataclass(frozen=True, eq=False)
class Prefix:
    """A text that a store has read, and can continue any number of times."""

    tokens: tuple[int, ...] = ()
    # Where its keys are: columns of a tree's cache, or a chain's own cache.
    columns: Tensor = field(default_factory=lambda: torch.zeros(0, dtype=torch.long))
    cache: Any = None

    def __len__(self) -> int:
        return len(self.tokens)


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


class Store(ABC):
    """Holds texts in a KV cache."""

    # Whether a text can be continued from its middle, and several texts in one forward call.
    cuts_back: bool
    tap: Tap

    @abstractmethod
    def read(
        self, texts: Sequence[Tokens], contexts: Sequence[int], reuse: Reuse = _NOTHING
    ) -> Iterator[dict[int, Prefix]]:
        """The texts' prefixes by index, as many at a time as can be continued together."""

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

    def prefill(self, texts: Sequence[Tokens], reuse: Reuse = _NOTHING) -> list[Prefix]:
        parts = self.read(texts, [0] * len(texts), reuse)
        return [prefix for part in parts for prefix in part.values()]


class TreeStore(Store):
    """Many texts in one cache, each shared prefix once; the mask keeps them apart."""

    cuts_back = True

    def __init__(self, tap: Tap, blocks: list[nn.Module], cache: Any = None) -> None:
        self.tap = tap
        self._blocks = blocks
        self._cache: Any = GrowingCache() if cache is None else cache
        self._positions = torch.zeros(0, dtype=torch.long)
        self._prefilled = 0
        # The tokens between the last prefill's cuts.
        self._trunk: list[list[int]] = []
        # By layer, its input on each chunk of the prefill.
        self._checkpoints: dict[int, list[Any]] = {}

    def read(
        self, texts: Sequence[Tokens], contexts: Sequence[int], reuse: Reuse = _NOTHING
    ) -> Iterator[dict[int, Prefix]]:
        columns = self._prefill(texts, reuse.start, reuse.checkpoints, reuse.cuts)
        yield {i: Prefix(tuple(text), columns[i]) for i, text in enumerate(texts)}

    def advance(self, prefix: Prefix, tokens: Tokens) -> Prefix:
        for begin, end in _chunks([0, len(tokens)], chunk_size(self.tap)):
            (prefix,), _ = self.extend([prefix], [tokens[begin:end]], [1])
        return prefix

    def branch(self, read: Prefix, text: tuple[int, ...]) -> Prefix:
        shared = common_prefix(text, read.tokens)
        return self.advance(Prefix(text[:shared], read.columns[:shared]), text[shared:])

    def _prefill(
        self, texts: Sequence[Tokens], start: int, checkpoints: Sequence[int], cuts: Sequence[int]
    ) -> list[Tensor]:
        tokens, owners, branches = _merge(texts)
        trunk = [tokens[begin:end] for begin, end in pairwise([0, *cuts])]
        bounds = [0, *cuts, len(tokens)][common_prefix(trunk, self._trunk) :]
        self._trunk = []
        self._prefilled = len(tokens)
        self._positions = torch.zeros(len(tokens), dtype=torch.long)
        for branch in branches:
            self._positions[branch] = torch.arange(len(branch))
        self._crop(len(tokens), layers=slice(start))
        self._crop(bounds[0], layers=slice(start, None))
        replayed = self._checkpoints[start] if 0 < start < len(self._blocks) else []
        self._checkpoints = {
            layer: self._checkpoints[layer] if layer <= start else []
            for layer in checkpoints
            if 0 < layer < len(self._blocks)
        }
        if start == len(self._blocks):
            return branches
        members, size = self._members(branches), chunk_size(self.tap)
        with self._keeping_inputs_above(start):
            for chunk, (begin, end) in enumerate(_chunks(bounds, size)):
                layout = Layout(self._positions[:end], members[owners[begin:end], :end])
                with _returning(self._blocks[:start], replayed[chunk] if start else None):
                    self.tap.forward(tokens[begin:end], self._cache, layout)
        self._trunk = trunk
        return branches

    def extend(
        self, prefixes: Sequence[Prefix], chunks: Sequence[Tokens], keep: Sequence[int]
    ) -> tuple[list[Prefix], list[Tensor]]:
        branches = [prefix.columns for prefix in prefixes]
        sizes = [len(chunk) for chunk in chunks]
        columns = (torch.arange(sum(sizes)) + len(self._positions)).split(sizes)
        grown = [torch.cat(pair) for pair in zip(branches, columns, strict=True)]
        added = [torch.arange(len(a), len(b)) for a, b in zip(branches, grown, strict=True)]
        self._positions = torch.cat([self._positions, *added])
        related = self._members(grown).repeat_interleave(torch.tensor(sizes), dim=0)
        ends = accumulate(sizes)
        rows = torch.cat([torch.arange(end - n, end) for end, n in zip(ends, keep, strict=True)])
        tokens = [token for chunk in chunks for token in chunk]
        logits, _ = self.tap.forward(tokens, self._cache, Layout(self._positions, related), rows)
        parts = zip(prefixes, chunks, grown, strict=True)
        return [Prefix((*p.tokens, *chunk), own) for p, chunk, own in parts], list(
            logits.split(list(keep))
        )

    def rewind(self) -> None:
        self._crop(self._prefilled)
        self._positions = self._positions[: self._prefilled]

    def _members(self, branches: Sequence[Tensor]) -> Tensor:
        members = torch.zeros(len(branches), len(self._positions), dtype=torch.bool)
        for row, branch in zip(members, branches, strict=True):
            row[branch] = True
        return members

    def _crop(self, length: int, layers: slice = slice(None)) -> None:
        for layer in self._cache.layers[layers]:
            if (extra := layer.get_seq_length() - length) > 0:
                layer.crop(-extra)

    def _keeping_inputs_above(self, start: int) -> Any:
        wanted = {
            self._blocks[at - 1]: kept for at, kept in self._checkpoints.items() if at > start
        }
        return hooked(wanted, lambda block, _args, _kwargs, result: wanted[block].append(result))


class ChainStore(Store):
    """One text a cache, copied to continue it. This suits every model, recurrent layers too."""

    cuts_back = False

    def __init__(self, tap: Tap, rope_switch: int | None, rereads: bool = False) -> None:
        self.tap = tap
        # LongRoPE changes frequencies past this length, which voids what was cached before it.
        self._rope_switch = rope_switch
        self._rereads = rereads
        self._context = Prefix()

    def read(
        self, texts: Sequence[Tokens], contexts: Sequence[int], reuse: Reuse = _NOTHING
    ) -> Iterator[dict[int, Prefix]]:
        if not reuse.cuts:
            self._context = Prefix()
        for index, (text, context) in enumerate(zip(texts, contexts, strict=True)):
            if self._context.tokens != tuple(text[:context]):
                self._context = Prefix()  # Its memory is needed for the next.
                self._context = self.advance(self._context, text[:context])
            yield {index: self.advance(self._context, text[context:])}

    def branch(self, read: Prefix, text: tuple[int, ...]) -> Prefix:
        read = read if text[: len(read)] == read.tokens else Prefix()
        return self.advance(read, text[len(read) :])

    def advance(self, prefix: Prefix, tokens: Tokens) -> Prefix:
        chain = prefix
        text, size = (*chain.tokens, *tokens), chunk_size(self.tap)
        if not tokens:
            return chain
        if first := self._reread(len(chain), len(text)):
            chain, _ = self._run(Prefix(), text[:first])
        else:
            chain = _fork(chain)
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
                chain, chunk = Prefix(), (*chain.tokens, *chunk)
            results.append(self._run(_fork(chain), chunk, rows))
        return [chain for chain, _ in results], [logits for _, logits in results]

    def rewind(self) -> None:
        """Nothing to forget: a chain's cache goes with it."""

    def _reread(self, before: int, after: int) -> int:
        """If a text that grows so must be read anew, the tokens that its first call must hold."""
        switch = self._rope_switch
        if self._rereads or (switch and after > switch and is_dynamic(self.tap.model.config)):
            return after
        return switch + 1 if switch is not None and before <= switch < after else 0

    def _run(self, chain: Prefix, tokens: Tokens, rows: int = 1) -> tuple[Prefix, Tensor]:
        text = (*chain.tokens, *tokens)
        layout = Layout(torch.arange(len(text)))
        logits, cache = self.tap.forward(list(tokens), chain.cache, layout, rows)
        return Prefix(text, cache=None if self._rereads else cache), logits


def _fork(chain: Prefix) -> Prefix:
    # Recurrent states are updated in place, so a shallow copy would not do.
    return Prefix(chain.tokens, cache=copy.deepcopy(chain.cache))


def _chunks(bounds: Sequence[int], size: int) -> Iterator[tuple[int, int]]:
    """Each stretch between two bounds in equal parts of at most ``size``."""
    for begin, end in pairwise(bounds):
        if parts := -((begin - end) // size):
            yield from pairwise(begin + (end - begin) * i // parts for i in range(parts + 1))


def _merge(texts: Sequence[Tokens]) -> tuple[list[int], Tensor, list[Tensor]]:
    """A prefix tree laid out flat: its tokens, a text that owns each, and each text's columns."""
    tokens: list[int] = []
    owners: list[int] = []
    branches = [torch.zeros(0, dtype=torch.long)] * len(texts)
    previous = None
    for index in sorted(range(len(texts)), key=lambda i: tuple(texts[i])):
        text = texts[index]
        shared = 0 if previous is None else common_prefix(text, texts[previous])
        fresh = torch.arange(len(text) - shared) + len(tokens)
        branches[index] = torch.cat([branches[previous or 0][:shared], fresh])
        tokens += text[shared:]
        owners += [index] * len(fresh)
        previous = index
    return tokens, torch.tensor(owners, dtype=torch.long), branches


@contextmanager
def _returning(blocks: Sequence[nn.Module], result: Any) -> Iterator[None]:
    """Make the blocks skip their work and return a stored result."""
    with ExitStack() as undo:
        for block in blocks:
            # accelerate puts a forward of its own on the instance.
            if "forward" in vars(block):
                undo.callback(setattr, block, "forward", block.forward)
            else:
                undo.callback(delattr, block, "forward")
            block.forward = lambda *_args, **_kwargs: result
        yield
