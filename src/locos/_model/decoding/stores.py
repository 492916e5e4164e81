"""Two ways to hold texts in a KV cache so that each can be continued, any number of times."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor, nn

from locos._model.attention.tap import Layout, Tap
from locos._model.decoding.cache import GrowingCache
from locos._model.structure.tracing import hooked
from locos._trials.packing import common_prefix

Tokens = Sequence[int]


def chunk_size(tap: Tap) -> int:
    """Rows per forward call. It bounds the mask, and the scores where attention is eager."""
    return tap.rows if tap.fused else tap.rows // 4


class TreeStore:
    """Many texts in one cache, each shared prefix once; the mask keeps them apart.

    A branch is the cache columns of one text. Sliding layers keep all their keys here.
    """

    def __init__(self, tap: Tap, blocks: list[nn.Module], cache: Any = None) -> None:
        self._tap = tap
        self._blocks = blocks
        self._cache: Any = GrowingCache() if cache is None else cache
        self._positions = torch.zeros(0, dtype=torch.long)
        self._prefilled = 0
        # The tokens between the last prefill's cuts.
        self._trunk: list[list[int]] = []
        # By layer, its input on each chunk of the prefill.
        self._checkpoints: dict[int, list[Any]] = {}

    def prefill(
        self,
        texts: Sequence[Tokens],
        start: int = 0,
        checkpoints: Sequence[int] = (),
        cuts: Sequence[int] = (),
    ) -> list[Tensor]:
        """Read the texts, keeping the input of each layer in ``checkpoints``.

        With ``start``, the texts are those of the last prefill, and the layers below ``start``
        (one of its checkpoints) are not run again. Or ``cuts`` divide the texts' common prefix
        into segments, and those that the last prefill began with are not read again.
        """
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
        members, size = self._members(branches), chunk_size(self._tap)
        with self._keeping_inputs_above(start):
            for chunk, (begin, end) in enumerate(_chunks(bounds, size)):
                layout = Layout(self._positions[:end], members[owners[begin:end], :end])
                with _returning(self._blocks[:start], replayed[chunk] if start else None):
                    self._tap.forward(tokens[begin:end], self._cache, layout)
        self._trunk = trunk
        return branches

    def extend(
        self, branches: Sequence[Tensor], chunks: Sequence[Tokens], keep: Sequence[int]
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Continue each branch, in one forward call: new branches, and ``keep`` logits of each."""
        sizes = [len(chunk) for chunk in chunks]
        columns = (torch.arange(sum(sizes)) + len(self._positions)).split(sizes)
        grown = [torch.cat(pair) for pair in zip(branches, columns, strict=True)]
        added = [torch.arange(len(a), len(b)) for a, b in zip(branches, grown, strict=True)]
        self._positions = torch.cat([self._positions, *added])
        related = self._members(grown).repeat_interleave(torch.tensor(sizes), dim=0)
        ends = accumulate(sizes)
        rows = torch.cat([torch.arange(end - n, end) for end, n in zip(ends, keep, strict=True)])
        tokens = [token for chunk in chunks for token in chunk]
        logits, _ = self._tap.forward(tokens, self._cache, Layout(self._positions, related), rows)
        return grown, list(logits.split(list(keep)))

    def rewind(self) -> None:
        """Forget everything since the prefill."""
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


@dataclass(frozen=True)
class Chain:
    tokens: tuple[int, ...] = ()
    cache: Any = None

    def __len__(self) -> int:
        return len(self.tokens)


class ChainStore:
    """One text a cache, copied to continue it. This suits every model, recurrent layers too."""

    def __init__(self, tap: Tap, rope_switch: int | None, rereads: bool = False) -> None:
        self._tap = tap
        # LongRoPE changes frequencies past this length, which voids what was cached before it.
        self._rope_switch = rope_switch
        self._rereads = rereads

    def prefill(self, texts: Sequence[Tokens]) -> list[Chain]:
        return [self.advance(Chain(), text) for text in texts]

    def advance(self, chain: Chain, tokens: Tokens) -> Chain:
        """Continue a chain by any number of tokens."""
        text, size = (*chain.tokens, *tokens), chunk_size(self._tap)
        if not tokens:
            return chain
        if first := self._reread(len(chain), len(text)):
            chain, _ = self._run(Chain(), text[:first])
        else:
            chain = _fork(chain)
        for begin in range(len(chain), len(text), size):
            chain, _ = self._run(chain, text[begin : begin + size])
        return chain

    def extend(
        self, branches: Sequence[Chain], chunks: Sequence[Tokens], keep: Sequence[int]
    ) -> tuple[list[Chain], list[Tensor]]:
        """As TreeStore.extend, but in a forward call each; its last rows are the chunk's."""
        results = []
        for chain, chunk, rows in zip(branches, chunks, keep, strict=True):
            if self._reread(len(chain), len(chain) + len(chunk)):
                chain, chunk = Chain(), (*chain.tokens, *chunk)
            results.append(self._run(_fork(chain), chunk, rows))
        return [chain for chain, _ in results], [logits for _, logits in results]

    def rewind(self) -> None:
        """Nothing to forget: a chain's cache goes with it."""

    def _reread(self, before: int, after: int) -> int:
        """If a text that grows so must be read anew, the tokens that its first call must hold."""
        if self._rereads:
            return after
        switch = self._rope_switch
        return switch + 1 if switch is not None and before <= switch < after else 0

    def _run(self, chain: Chain, tokens: Tokens, rows: int = 1) -> tuple[Chain, Tensor]:
        text = (*chain.tokens, *tokens)
        layout = Layout(torch.arange(len(text)))
        logits, cache = self._tap.forward(list(tokens), chain.cache, layout, rows)
        return Chain(text, None if self._rereads else cache), logits


def _fork(chain: Chain) -> Chain:
    # Recurrent states are updated in place, so a shallow copy would not do.
    return Chain(chain.tokens, copy.deepcopy(chain.cache))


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
