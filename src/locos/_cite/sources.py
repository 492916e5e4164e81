"""Which sentences of the passages each statement rests on.

A sentence is a source if the statement becomes less likely when attention cannot see it. One
backward pass estimates that for every sentence (attribution patching). The best few are then tested
on the cached passages. The winner is hidden, and the search repeats, so that a sentence which only
stood in for it is found next.
"""

import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate, chain, islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, pad

from locos._cite.prompt import Tokenised
from locos._model.edits import Hide
from locos._model.engine import Engine
from locos._model.gradients import observe_effects, token_log_odds
from locos._model.kernels import FEW_ROWS
from locos._model.observing import Capture, Rows, logits_of
from locos._model.prefix_cache import Prefix, PrefixCache, Reuse
from locos._model.structure import require_finite
from locos._text.encoding import Trial

SOURCES = 5
# The first sources are each found in a round that tests this many candidates.
ROUNDS, CANDIDATES = 3, 3
# A round runs each row about seven times. So that long answers stay affordable, rounds after the
# first run only while they all cost less than 1.5 times the passages, or than 1,500 tokens.
_ROUND_COST, _BUDGET, _SHORT_CONTEXT = 7, 1.5, 1000
# A candidate needs this share of the best estimate.
_CONTENDER = 0.3
# Beside the fall from hiding a candidate, the weight of showing it alone and of its estimate. Both
# grow with the statement's surprisal, since hiding says less about words that the model finds odd.
_ALONE_WEIGHT, _ESTIMATE_WEIGHT = 0.25, 0.2
# A model may look up a short answer while it is still reading the question.
_QUESTION_ROWS = 48
_STATEMENTS_AT_ONCE = 32
# The floor on the attention outside a sentence. Any less is mostly rounding error.
_MIN_ATTENTION = 1e-4


class Sources(NamedTuple):
    """The sources of one statement."""

    # For each sentence.
    scores: list[float]
    # The sentences to list, best first, each with that score or with its measured fall.
    best: dict[int, float]


@dataclass(eq=False)
class _Target:
    """A statement, as the attention rows that predict its tokens, and the search's state."""

    # For each sentence, the positions that hide it.
    sentences: list[list[int]]
    # A long statement is split into parts, which bounds the memory of a backward pass.
    parts: list[Capture]
    rounds: int
    # With nothing hidden: each token's log-odds, and by part, the tokens that were likelier.
    odds: Tensor = field(default_factory=lambda: torch.zeros(0))
    preferred: list[Tensor] = field(default_factory=list)
    # For each sentence, its latest estimate. That of a source stays as it was when it was found.
    scores: list[float] = field(default_factory=list)
    found: list[int] = field(default_factory=list)

    def ranked(self) -> list[int]:
        """The sentences that are not sources yet, best first."""
        order = sorted(range(len(self.scores)), key=lambda index: -self.scores[index])
        return [index for index in order if index not in self.found]

    def others(self, index: int) -> list[int]:
        """All sentences but this one. Equal passages in a prompt share their positions."""
        return [n for n, own in enumerate(self.sentences) if own != self.sentences[index]]


class _Test(NamedTuple):
    target: _Target
    # The sentences that no head can see.
    hidden: Collection[int]


def read_passages(
    cache: PrefixCache, trials: Sequence[Trial], branch_points: Sequence[int] = ()
) -> Iterator[dict[int, Prefix]]:
    """Prefill each trial's passages. Yields, by index, those that share one KV cache."""
    contexts = [trial.context for trial in trials]
    reuse = Reuse([point for point in branch_points if point <= min(contexts)])
    return cache.read([trial.tokens[: trial.context] for trial in trials], contexts, reuse)


def find_sources(
    engine: Engine,
    cache: PrefixCache,
    prefixes: Sequence[Prefix],
    texts: Sequence[Tokenised],
    precise: bool,
) -> list[list[Sources]]:
    """By text and statement. ``prefixes`` are from ``read_passages``."""
    pairs = [*zip(prefixes, texts, strict=True)]
    read = [cache.branch(own, text.trial.tokens[: text.trial.context]) for own, text in pairs]
    if cache.can_truncate:
        rests = [text.trial.tokens[text.trial.context : _last_branch(text)] for text in texts]
        read = cache.advance_all(read, rests)
    targets, found = (
        chain.from_iterable(map(partial(_targets, cache), read, texts)),
        list[Sources](),
    )
    # A cache that cannot be truncated is copied for each statement, so those go one at a time.
    while batch := [*islice(targets, _STATEMENTS_AT_ONCE if cache.can_truncate else 1)]:
        found += _Search(engine, cache).run(batch, precise)
    in_order = iter(found)
    return [list(islice(in_order, len(text.statements))) for text in texts]


def _parts(text: Tokenised) -> Iterator[list[tuple[int, range]]]:
    """By statement, each part's first row and the positions of its tokens."""
    for number, (_, positions) in enumerate(text.statements):
        starts = positions[::FEW_ROWS] if text.sentences else range(0)
        parts = [(at - 1, range(at, min(at + FEW_ROWS, positions.stop))) for at in starts]
        if parts and not number:
            parts[0] = max(text.trial.context, parts[0][0] - _QUESTION_ROWS), parts[0][1]
        yield parts


def _last_branch(text: Tokenised) -> int:
    return max((first for parts in _parts(text) for first, _ in parts), default=0)


def _targets(cache: PrefixCache, prefix: Prefix, text: Tokenised) -> Iterator[_Target]:
    tokens, context, statements = text.trial.tokens, text.trial.context, [*_parts(text)]
    # Position 0 is an attention sink, and a model fails without it. So no sentence includes it.
    sentences = [[at for at in each.positions if 0 < at < context] for each in text.sentences]
    rows = sum(own.stop - 1 - first for parts in statements for first, own in parts)
    rounds = int(_BUDGET * max(context, _SHORT_CONTEXT) / _ROUND_COST / max(rows, 1))
    for parts in statements:
        captures = []
        for first, own in parts:
            branch = cache.branch(prefix, tokens[:first])
            if not cache.can_truncate:
                prefix = branch
            captures.append(
                Capture(branch, tokens[first : own.stop - 1], tokens[own.start : own.stop])
            )
        limit = min(max(rounds, 1), ROUNDS, len(sentences)) if parts else 0
        yield _Target(sentences, captures, limit, scores=[0.0] * len(sentences))


@dataclass(frozen=True)
class _Search:
    engine: Engine
    cache: PrefixCache

    def run(self, targets: list[_Target], precise: bool) -> list[Sources]:
        # A statement without tokens of its own, or without passages, has nothing to measure.
        measurable = [target for target in targets if target.parts]
        self._read_intact(measurable)
        while searching := [target for target in measurable if len(target.found) < target.rounds]:
            self._estimate(searching)
            self._choose(searching)
        found = [*map(_sources, targets)]
        if precise:
            pairs = [(t, own.best) for t, own in zip(targets, found, strict=True) if t.parts]
            tests = [_Test(target, [index]) for target, best in pairs for index in best]
            odds = iter(self._measure(tests, against_all=True))
            for target, best in pairs:
                falls = {index: float(target.odds.mean()) - next(odds) for index in best}
                best.clear()
                best |= sorted(falls.items(), key=lambda item: -item[1])
        return found

    def _hiding(self, test: _Test) -> list[Capture]:
        sentences, hidden = test.target.sentences, set(test.hidden)
        positions = sorted({at for index in hidden for at in sentences[index]})
        edits = [Hide(self.engine.structure.shape.heads, positions)] if positions else []
        return [part.edited(*edits) for part in test.target.parts]

    def _logits(self, tests: Sequence[_Test]) -> Iterator[tuple[Tensor, Sequence[int]]]:
        """For each part of each test, its logits and the tokens that they should predict."""
        captures = [*chain.from_iterable(map(self._hiding, tests))]
        return zip(logits_of(self.cache, captures), (c.targets for c in captures), strict=True)

    def _read_intact(self, targets: list[_Target]) -> None:
        by_part = self._logits([_Test(target, ()) for target in targets])
        for target in targets:
            odds = []
            for logits, tokens in islice(by_part, len(target.parts)):
                own = logits.gather(1, torch.tensor(tokens, device=logits.device)[:, None])
                target.preferred.append(logits > own)
                odds.append(token_log_odds(logits, tokens))
            target.odds = torch.cat(odds).cpu()
            require_finite(target.odds, "logits")

    def _measure(self, tests: Sequence[_Test], *, against_all: bool = False) -> list[float]:
        """Each test's mean log-odds ``against_all`` other tokens, or else its mean log-probability.

        That leaves out the tokens which the intact model prefers. Where it would have chosen other
        words, a source makes those likelier too, and so can lower the statement's probability.
        """
        by_part, means = self._logits(tests), []
        for target, _ in tests:
            values = []
            for preferred, (logits, tokens) in zip(target.preferred, by_part, strict=False):
                if against_all:
                    values.append(token_log_odds(logits, tokens))
                else:
                    rest = logits.masked_fill(preferred, -torch.inf)
                    values.append(logsigmoid(token_log_odds(rest, tokens)))
            means.append(torch.cat(values).mean())
        found = torch.stack(means).cpu() if means else torch.zeros(0)
        require_finite(found, "logits")
        return found.tolist()

    def _choose(self, targets: list[_Target]) -> None:
        """Add one source to each target."""
        shortlists, tests = [], []
        for target in targets:
            ranked, scores = target.ranked()[:CANDIDATES], target.scores
            shortlists.append([n for n in ranked if scores[n] >= _CONTENDER * scores[ranked[0]]])
            for index in shortlists[-1] if len(shortlists[-1]) > 1 else ():
                tests.append(_Test(target, [*target.found, index]))
                if not target.found:
                    # Hiding cannot tell two sentences that say the same from ones that say nothing.
                    tests.append(_Test(target, target.others(index)))
        measured = iter(self._measure(tests))
        for target, shortlist in zip(targets, shortlists, strict=True):
            surprisal = -float(logsigmoid(target.odds).mean())
            values = {n: _ESTIMATE_WEIGHT * surprisal * target.scores[n] for n in shortlist}
            for index in shortlist if len(shortlist) > 1 else ():
                values[index] -= next(measured)
                if not target.found:
                    values[index] += _ALONE_WEIGHT * min(surprisal, 1) * next(measured)
            target.found.append(max(values, key=values.__getitem__))

    def _estimate(self, targets: list[_Target]) -> None:
        """Score each sentence to first order, with the sources so far hidden.

        The score is the L2 norm, over heads and tokens, of the fall in the mean log-odds.
        """
        captures, sums = [], [dict[torch.device, Tensor]() for _ in targets]
        for target, own in zip(targets, sums, strict=True):
            # Each is sent to a device only once.
            positions, ends = (
                functools.cache(torch.tensor([*values], dtype=torch.long).to)
                for values in (
                    chain(*target.sentences),
                    accumulate(map(len, target.sentences), initial=0),
                )
            )
            for part in self._hiding(_Test(target, target.found)):
                share = len(part.targets) / len(target.odds)
                captures.append(
                    replace(part, read=partial(_add_falls, own, share, positions, ends))
                )
        with self.cache.scratch():
            # A rebuilt row holds several floats for each head and key, so few are made at a time.
            observe_effects(self.engine, self.cache, captures, max(self.engine.hook.rows // 16, 1))
        for target, own in zip(targets, sums, strict=True):
            scores = torch.stack([squares.cpu() for squares in own.values()]).sum(0).sqrt()
            require_finite(scores, "gradients")
            for index, score in enumerate(scores.tolist()):
                if index not in target.found:
                    target.scores[index] = score


def _add_falls(
    sums: dict[torch.device, Tensor],
    share: float,
    positions: Callable[[torch.device], Tensor],
    ends: Callable[[torch.device], Tensor],
    rows: Rows,
) -> None:
    """Add each sentence's squared falls in one layer. No attention weights stay in the graph."""
    # phi is what attending to a position adds to the mean log-odds, through all later layers.
    phi, device = rows.phi("total"), rows.alpha.device
    effect, attention = (
        pad(x.index_select(-1, positions(device)), (1, 0)).cumsum_(-1)[..., ends(device)].diff()
        for x in (phi, rows.alpha)
    )
    # A hidden sentence's attention goes to the other positions, and has their mean effect.
    others = (phi.sum(-1, keepdim=True) - effect) / (1 - attention).clamp(min=_MIN_ATTENTION)
    sums[device] = sums.get(device, 0) + (share * (effect - attention * others)).square().sum(
        (0, 1)
    )


def _sources(target: _Target) -> Sources:
    """A source's score is the L2 norm of its estimate and the later sources', so scores descend."""
    order, scores = (target.found + target.ranked())[:SOURCES], np.array(target.scores)
    scores[order[::-1]] = np.square(scores[order[::-1]]).cumsum() ** 0.5
    return Sources(scores.tolist(), {index: float(scores[index]) for index in order})
