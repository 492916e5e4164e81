"""Which sentences of the passages each statement rests on, by attribution patching.

A sentence is a source if the statement's log-odds would drop when attention cannot see it. One
backward pass estimates that drop for every sentence, head and token at once. With ``precise``, the
best sentences are then really hidden, and the drop is measured.
"""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from typing import NamedTuple

import torch
from torch import Tensor

from locos._cite.statements import (
    Tokenised,
)
from locos._model.edits import Hide
from locos._model.engine import Engine
from locos._model.gradients import (
    objectives,
    observe_effects,
    token_log_odds,
)
from locos._model.kernels import FEW_ROWS
from locos._model.observing import Capture, Rows, groups
from locos._model.prefix_cache import Prefix, PrefixCache, Reuse, chunk_size
from locos._model.structure import require_finite
from locos._text.encoding import Trial

SOURCES = 5
# The floor on the attention outside a sentence. Any less is mostly rounding error.
_MIN_ATTENTION = 1e-4


class Sources(NamedTuple):
    """The sources of one statement."""

    # For each sentence, the L2 norm of its estimated drops in log-odds, over heads and tokens.
    scores: list[float]
    # The sentences to list, best first, each with that score or with its measured drop.
    best: dict[int, float]


class _Target(NamedTuple):
    """A statement, as the attention rows that predict its tokens."""

    # The positions at which the passages' sentences begin, and at which the last one ends.
    bounds: list[int]
    # A long statement is split into parts, which bounds the memory of a backward pass.
    parts: list[Capture]
    mean_log_odds: float

    @property
    def shares(self) -> list[float]:
        """The share of the statement's tokens in each part."""
        sizes = [len(part.targets) for part in self.parts]
        return [size / sum(sizes) for size in sizes]


def read_passages(
    cache: PrefixCache, trials: Sequence[Trial], branch_points: Sequence[int] = ()
) -> Iterator[dict[int, Prefix]]:
    """Prefill each trial up to its question. Yields, by index, those that share one KV cache."""
    contexts = [trial.context for trial in trials]
    reuse = Reuse([point for point in branch_points if point <= min(contexts)])
    return cache.read([trial.tokens[: trial.context] for trial in trials], contexts, reuse)


def read_answers(
    cache: PrefixCache, prefixes: Sequence[Prefix], texts: Sequence[Tokenised]
) -> tuple[list[Prefix], list[Tensor]]:
    """Read each question and answer, after the passages that its prefix holds.

    Returns the prefixes that statements can branch from, and the log-odds of each answer's tokens.
    """
    tokens = [text.trial.tokens for text in texts]
    contexts = [
        cache.branch(prefix, text.trial.tokens[: text.trial.context])
        for prefix, text in zip(prefixes, texts, strict=True)
    ]
    read, parts = list(contexts), [[torch.zeros(0)] for _ in texts]
    while unread := [i for i in range(len(texts)) if len(read[i]) < len(tokens[i]) - 1]:
        # Half the usual tokens a call, since logits take more memory than other activations.
        tokens_left, chunks, targets = chunk_size(cache.hook) // 2, {}, []
        for i in unread:
            if tokens_left:
                begin = len(read[i])
                chunks[i] = tokens[i][begin:-1][:tokens_left]
                first = max(begin + 1, texts[i].answer_start)
                targets.append(tokens[i][first : begin + 1 + len(chunks[i])])
                tokens_left -= len(chunks[i])
        keep = [len(own) or 1 for own in targets]
        longer, logits = cache.extend([read[i] for i in chunks], [*chunks.values()], keep)
        for i, prefix, rows, own in zip(chunks, longer, logits, targets, strict=True):
            read[i] = prefix
            if own:
                parts[i].append(token_log_odds(rows, own).cpu())
    odds = [torch.cat(own) for own in parts]
    require_finite(torch.cat(odds), "logits")
    return read if cache.can_truncate else contexts, odds


def source_scores(
    engine: Engine,
    cache: PrefixCache,
    prefixes: Sequence[Prefix],
    texts: Sequence[Tokenised],
    odds: Sequence[Tensor],
    *,
    precise: bool,
) -> list[list[Sources]]:
    """By text and statement. ``prefixes`` and ``odds`` are what ``read_answers`` returned."""
    targets = chain.from_iterable(map(partial(_targets, cache), prefixes, texts, odds))
    # A cache that cannot be truncated is copied for each statement, so those go one at a time.
    batches = [list(targets)] if cache.can_truncate else ([target] for target in targets)
    found = list[Sources]()
    for batch in batches:
        estimates = list(_estimate(engine, cache, batch))
        found += _measure(engine, cache, batch, estimates) if precise else estimates
    in_order = iter(found)
    return [list(islice(in_order, len(text.statements))) for text in texts]


def _targets(
    cache: PrefixCache, prefix: Prefix, text: Tokenised, odds: Tensor
) -> Iterator[_Target]:
    tokens, passages_end = text.trial.tokens, text.sentences[-1].positions.stop
    # Position 0 is an attention sink, and a model fails without it. So no sentence includes it.
    bounds = [*(max(sentence.positions.start, 1) for sentence in text.sentences), passages_end]
    for _, positions in text.statements:
        parts = []
        for start in positions[::FEW_ROWS]:
            stop, first = min(start + FEW_ROWS, positions.stop), start - 1
            if start == text.answer_start:
                # A model may look up a short answer while it is still reading the question.
                first = max(passages_end, stop - 1 - FEW_ROWS)
            branch = cache.branch(prefix, tokens[:first])
            if not cache.can_truncate:
                prefix = branch
            parts.append(Capture(branch, tokens[first : stop - 1], tokens[start:stop]))
        own = odds[positions.start - text.answer_start :][: len(positions)]
        yield _Target(bounds, parts, float(own.mean()))


def _estimate(engine: Engine, cache: PrefixCache, targets: list[_Target]) -> Iterator[Sources]:
    """Score every sentence to first order, without holding attention weights in the graph."""
    parts = [part for target in targets for part in target.parts]
    # For each part, every sentence boundary minus 1. It is sent to each device only once.
    before_bounds = [
        functools.cache((torch.tensor(target.bounds) - 1).to)
        for target in targets
        for _ in target.parts
    ]
    # For each part and sentence, the squared drops, summed over layers, heads and rows.
    sums: dict[int, Tensor] = {}

    def add(index: int, rows: Rows) -> None:
        # phi is what attending to a position adds to the mean log-odds, through all later layers.
        phi, ends = rows.phi("total"), before_bounds[index](rows.alpha.device)
        effect, attention = (x.cumsum(-1).index_select(-1, ends).diff() for x in (phi, rows.alpha))
        # A hidden sentence's attention goes to the other positions, and has their mean effect.
        others = (phi.sum(-1, keepdim=True) - effect) / (1 - attention).clamp(min=_MIN_ATTENTION)
        squares = (effect - attention * others).square().sum((0, 1))
        sums[index] = squares + sums[index].to(squares.device) if index in sums else squares

    captures = [replace(part, read=partial(add, index)) for index, part in enumerate(parts)]
    # A rebuilt row holds several floats for each head and key, so few are rebuilt at a time.
    observe_effects(engine, cache, captures, max(engine.hook.rows // 16, 1))
    by_part = (sums[index].cpu() for index in range(len(parts)))
    for target in targets:
        weighted = (next(by_part) * share**2 for share in target.shares)
        scores = sum(weighted, torch.zeros(len(target.bounds) - 1)).sqrt()
        require_finite(scores, "gradients")
        best = scores.argsort(descending=True, stable=True)[:SOURCES].tolist()
        yield Sources(scores.tolist(), {index: float(scores[index]) for index in best})


def _measure(
    engine: Engine, cache: PrefixCache, targets: list[_Target], estimates: list[Sources]
) -> Iterator[Sources]:
    """Rank each statement's best sentences again, by the drop when no head can see them."""
    hidden = [
        part.edited(Hide(engine.structure.shape.heads, range(*target.bounds[index : index + 2])))
        for target, (_, best) in zip(targets, estimates, strict=True)
        for index in best
        for part in target.parts
    ]
    odds = (
        x for group in groups(cache, hidden, weight=2) for x in objectives(cache, group).tolist()
    )
    for target, (scores, best) in zip(targets, estimates, strict=True):
        # A statement without tokens of its own has nothing to measure.
        for index in best if target.parts else ():
            best[index] = target.mean_log_odds - sum(next(odds) * share for share in target.shares)
        yield Sources(scores, dict(sorted(best.items(), key=lambda item: -item[1])))
