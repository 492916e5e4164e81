"""Citing answers: read the passages once, then weigh each statement's sources and support."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass, replace
from functools import cached_property, partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from locos._cite.records import Query
from locos._cite.statements import (
    THRESHOLD,
    Tokenised,
    prompt_for,
    support,
    tokenised,
    without_passages,
)
from locos._errors import InputError, warn
from locos._model.edits import Hide
from locos._model.engine import Batch, Engine
from locos._model.gradients import (
    objectives,
    observe_effects,
    token_log_odds,
)
from locos._model.kernels import FEW_ROWS
from locos._model.observing import Capture, Rows, groups
from locos._model.prefix_cache import Prefix, PrefixCache, Reuse, chunk_size
from locos._model.structure import require_finite
from locos._run.journal import content_key
from locos._run.records import is_cut
from locos._run.runner import Job, JobBatch, Runner, request_for, typical_reply
from locos._text.encoding import Encoder, Trial
from locos._text.replies import ReplyRules
from locos._version import __version__

SOURCES = 5
ANSWER_TOKENS = 512
# Stored citations are keyed by the package's source, which changes more often than its version.
_CODE = content_key([f.read_text("utf-8") for f in sorted(Path(__file__).parents[1].rglob("*.py"))])

Cited = dict[str, Any]


@dataclass(frozen=True)
class Citer:
    runner: Runner
    precise: bool = False
    # For the answers that the model writes.
    thinking: bool = False
    max_new_tokens: int | None = None
    # The model's identity, where the journal outlasts it.
    model: str = ""

    @cached_property
    def encoder(self) -> Encoder:
        return self.runner.encoder()

    @cached_property
    def rules(self) -> ReplyRules:
        encoder = self.runner.encoder(thinks=True) if self.thinking else self.encoder
        limit = self.max_new_tokens or ANSWER_TOKENS
        return self.runner.with_eos(ReplyRules(encoder, (), limit, "answer"))

    def cite(self, queries: Sequence[Query]) -> list[Cited | InputError]:
        """Each query's citations, or why it has none. Only what the journal lacks is computed."""
        asked: dict[Query, Trial] = {}
        found: dict[Query, Cited | InputError] = {}
        for query in dict.fromkeys(queries):
            try:
                encoder = self.encoder if query.answer else self.rules.encoder
                asked[query] = prompt_for(encoder, query)[0]
            except InputError as error:
                found[query] = error
        fit, trials = [*asked], [*asked.values()]
        job = Job(
            "Citing",
            trials,
            [*map(self._key, fit)],
            partial(self._cite_batch, fit),
            1 if all(query.answer for query in fit) else typical_reply(trials, self.rules),
            prefixes=[trial.tokens[: trial.context + 1] for trial in trials],
        )
        (records,) = self.runner.run(job)
        if cut := sum(is_cut(record.get("ending")) for record in records) * self.runner.ranks.leads:
            warn(f"Answers cut at the token limit: {cut:,}. Raise --max-new-tokens.")
        for query, record in zip(fit, records, strict=True):
            found[query] = record.get("cited") or InputError(record["error"])
        return [found[query] for query in queries]

    def _key(self, query: Query) -> str:
        writing = None if query.answer else (self.thinking, self.rules.max_new_tokens)
        return content_key(__version__, _CODE, self.model, astuple(query), self.precise, writing)

    def _cite_batch(self, every: Sequence[Query], batch: JobBatch) -> Iterator[dict[str, Any]]:
        cache, queries = batch.cache, [every[i] for i in batch.indices]
        records: list[dict[str, Any]] = [{"ending": None} for _ in queries]
        for prefixes in read_passages(cache, batch.trials, batch.branch_points):
            unanswered = {at: prefix for at, prefix in prefixes.items() if not queries[at].answer}
            for at, (answer, ending) in self._write(cache, batch.trials, unanswered).items():
                queries[at], records[at]["ending"] = replace(queries[at], answer=answer), ending
            texts = {}
            for at in prefixes:
                try:
                    texts[at] = tokenised(self.encoder, queries[at])
                except InputError as error:  # As text, an answer may take more tokens.
                    records[at]["error"] = str(error)
            for group in _together(texts, chunk_size(cache.hook)):
                found = self._group(
                    cache, [prefixes[at] for at in group], [texts[at] for at in group]
                )
                for at, cited in zip(group, found, strict=True):
                    records[at]["cited"] = cited
        yield dict(zip(batch.keys, records, strict=True))

    def _group(
        self, cache: PrefixCache, prefixes: list[Prefix], texts: list[Tokenised]
    ) -> list[Cited]:
        # Each answer is also read after its question alone, in the same forward calls.
        bare, count = [without_passages(self.encoder, text) for text in texts], len(texts)
        grown, odds = read_answers(cache, prefixes * 2, texts + bare)
        scores = source_scores(
            self.runner.engine, cache, grown[:count], texts, odds[:count], precise=self.precise
        )
        cache.rewind()
        return [*map(_cited, texts, scores, odds[:count], odds[count:])]

    def _write(
        self, cache: PrefixCache, trials: Sequence[Trial], prefixes: dict[int, Prefix]
    ) -> dict[int, tuple[str, str]]:
        """The model's own answers, and how each ended."""
        requests = [request_for(trials[at], self.rules) for at in prefixes]
        prompts = [cache.branch(prefix, trials[at].tokens[:-1]) for at, prefix in prefixes.items()]
        answers = Batch(cache, [*prefixes], requests, prompts).answer() if prefixes else []
        return {
            at: (self.rules.text(trials[at], answer.tokens), answer.ending)
            for at, answer in zip(prefixes, answers, strict=True)
        }


class Weighed(NamedTuple):
    """The sources of one statement."""

    # For each sentence of the passages, the L2 norm of the estimated drops in log-odds without it.
    scores: list[float]
    # The sentences to list, best first, each with that score or with its measured drop.
    best: dict[int, float]


def read_passages(
    cache: PrefixCache, trials: Sequence[Trial], cuts: Sequence[int] = ()
) -> Iterator[dict[int, Prefix]]:
    """Prefill each trial up to its question. Yields, by index, those that share one KV cache."""
    contexts = [trial.context for trial in trials]
    reuse = Reuse([cut for cut in cuts if cut <= min(contexts)])
    return cache.read([trial.tokens[: trial.context] for trial in trials], contexts, reuse)


def read_answers(
    cache: PrefixCache, prefixes: Sequence[Prefix], texts: Sequence[Tokenised]
) -> tuple[list[Prefix], list[Tensor]]:
    """The prefixes that statements can branch from, and the log-odds of each answer's tokens."""
    tokens = [text.trial.tokens for text in texts]
    prefixes = [
        cache.branch(r, t.trial.tokens[: t.trial.context])
        for r, t in zip(prefixes, texts, strict=True)
    ]
    grown, odds = read_on(cache, prefixes, tokens, [len(text.answer_spans) for text in texts])
    return grown if cache.can_truncate else prefixes, odds


def source_scores(
    engine: Engine,
    cache: PrefixCache,
    prefixes: Sequence[Prefix],
    texts: Sequence[Tokenised],
    odds: Sequence[Tensor],
    *,
    precise: bool,
) -> list[list[Weighed]]:
    """For each text and statement. ``prefixes`` and ``odds`` are those of ``read_answers``."""
    claims = chain(*map(partial(_claims, cache), prefixes, texts, odds))
    # A cache that cannot be truncated is copied for each statement, so those go one at a time.
    batches = [[*claims]] if cache.can_truncate else ([claim] for claim in claims)
    found = (each for batch in batches for each in _weigh(engine, cache, batch, precise))
    return [[*islice(found, len(text.statements))] for text in texts]


class _Claim(NamedTuple):
    """A statement, as the rows that predict it."""

    # The positions at which the passages' sentences begin, and the last one ends.
    edges: list[int]
    # A long statement is cut in parts, so that the memory of a part's rows has a bound.
    parts: list[Capture]
    # The mean log-odds of its tokens.
    odds: float

    @property
    def shares(self) -> list[float]:
        """The share of the statement's tokens in each part."""
        sizes = [len(part.targets) for part in self.parts]
        return [size / sum(sizes) for size in sizes]


def _claims(cache: PrefixCache, prefix: Prefix, text: Tokenised, odds: Tensor) -> Iterator[_Claim]:
    tokens, asking = text.trial.tokens, text.sentences[-1].positions.stop
    # Position 0 draws attention whatever it holds, and a model fails without it.
    edges = [*(max(sentence.positions.start, 1) for sentence in text.sentences), asking]
    for _, positions in text.statements:
        parts = []
        for start in positions[::FEW_ROWS]:
            stop, first = min(start + FEW_ROWS, positions.stop), start - 1
            if start == text.answer_start:
                # A short answer is looked up while the question is still being read.
                first = max(asking, stop - 1 - FEW_ROWS)
            branch = cache.branch(prefix, tokens[:first])
            prefix = prefix if cache.can_truncate else branch
            parts.append(Capture(branch, tokens[first : stop - 1], tokens[start:stop]))
        own = odds[positions.start - text.answer_start :][: len(positions)]
        yield _Claim(edges, parts, float(own.mean()))


def _weigh(
    engine: Engine, cache: PrefixCache, claims: list[_Claim], precise: bool
) -> list[Weighed]:
    parts = [(part, claim.edges) for claim in claims for part in claim.parts]
    falls = iter(squared_falls(engine, cache, [p[0] for p in parts], [p[1] for p in parts]))
    found = []
    for claim in claims:
        squares = (next(falls) * share**2 for share in claim.shares)
        scores = sum(squares, torch.zeros(len(claim.edges) - 1)).sqrt()
        best = scores.argsort(descending=True, stable=True)[:SOURCES].tolist()
        found.append(Weighed(scores.tolist(), {index: float(scores[index]) for index in best}))
    if not precise:
        return found
    checks = [
        (part, range(*claim.edges[index : index + 2]))
        for claim, (_, best) in zip(claims, found, strict=True)
        for index in best
        for part in claim.parts
    ]
    without = iter(odds_without(engine, cache, [c[0] for c in checks], [c[1] for c in checks]))
    checked = []
    for claim, (estimates, listed) in zip(claims, found, strict=True):
        for index in listed if claim.parts else ():
            listed[index] = claim.odds - sum(next(without) * share for share in claim.shares)
        checked.append(Weighed(estimates, dict(sorted(listed.items(), key=lambda x: -x[1]))))
    return checked


def _together(texts: dict[int, Tokenised], most_rows: int) -> Iterator[list[int]]:
    """Groups whose rows after the passages fill about one forward call, to bound the cache."""
    group, rows = list[int](), 0
    for at, text in texts.items():
        own = len(text.trial.tokens) - text.trial.context
        if group and rows + own > most_rows:
            yield group
            group, rows = [], 0
        group.append(at)
        rows += own
    if group:
        yield group


def _cited(text: Tokenised, weighed: list[Weighed], odds: Tensor, bare: Tensor) -> Cited:
    passages, answer = text.query.passages, text.query.answer or ""
    totals, statements = [0.0] * len(passages), []
    supports = support(text, odds.tolist(), bare.tolist())
    for (span, _), (scores, best), value in zip(text.statements, weighed, supports, strict=True):
        sources, squares = [], [0.0] * len(passages)
        for sentence, score in zip(text.sentences, scores, strict=True):
            squares[sentence.passage] += score**2
        totals = [total + own**0.5 for total, own in zip(totals, squares, strict=True)]
        for index, score in best.items():
            passage, (start, end), _ = text.sentences[index]
            place = {"passage": passage, "start": start, "end": end}
            sources.append(place | {"text": passages[passage][start:end], "score": score})
        verdict = {"support": value, "supported": value >= THRESHOLD}
        statements.append({"text": answer[slice(*span)], **verdict, "sources": sources})
    return {"answer": answer, "passage_scores": totals, "statements": statements}


# Below this, the attention that is left for the other positions is mostly rounding.
_LEAST_MASS = 1e-4


def read_on(
    cache: PrefixCache,
    prefixes: Sequence[Prefix],
    texts: Sequence[tuple[int, ...]],
    last: Sequence[int],
) -> tuple[list[Prefix], list[Tensor]]:
    """Continue each prefix up to its text's last token; and the log-odds of the ``last`` tokens."""
    grown, found = list(prefixes), [[torch.zeros(0)] for _ in texts]
    while unread := [i for i, text in enumerate(texts) if len(grown[i]) < len(text) - 1]:
        # A row's logits take more memory than its other activations.
        limits, chunks, targets = chunk_size(cache.hook) // 2, [], []
        for i in unread:
            if limits:
                begin = len(grown[i])
                chunks.append(texts[i][begin:-1][:limits])
                first = max(begin + 1, len(texts[i]) - last[i])
                targets.append(texts[i][first : begin + 1 + len(chunks[-1])])
                limits -= len(chunks[-1])
        taken, keep = unread[: len(chunks)], [len(own) or 1 for own in targets]
        longer, logits = cache.extend([grown[i] for i in taken], chunks, keep)
        for i, prefix, rows, own in zip(taken, longer, logits, targets, strict=True):
            grown[i] = prefix
            found[i] += [token_log_odds(rows, own).cpu()] if own else []
    odds = [torch.cat(parts) for parts in found]
    require_finite(torch.cat(odds), "logits")
    return grown, odds


def squared_falls(
    engine: Engine, cache: PrefixCache, captures: Sequence[Capture], edges: Sequence[Sequence[int]]
) -> list[Tensor]:
    """For each watch, the squared drops in its mean log-odds, by span between two edges.

    One backward pass gives them all, and its graph holds no attention weights. No edge is 0.
    """
    sums: dict[int, Tensor] = {}
    before_edges = [functools.cache((torch.tensor(own) - 1).to) for own in edges]

    def add(index: int, rows: Rows) -> None:
        phi, places = rows.phi("total"), before_edges[index](rows.alpha.device)
        own, mass = (x.cumsum(-1).index_select(-1, places).diff() for x in (phi, rows.alpha))
        others = (phi.sum(-1, keepdim=True) - own) / (1 - mass).clamp(min=_LEAST_MASS)
        drop = (own - mass * others).square().sum((0, 1))
        sums[index] = drop + sums[index].to(drop.device) if index in sums else drop

    adding = [replace(capture, read=partial(add, i)) for i, capture in enumerate(captures)]
    # A rebuilt row holds several floats for each head and key, far more than a plain one.
    observe_effects(engine, cache, adding, max(engine.hook.rows // 16, 1))
    drops = [sums[index].cpu() for index in range(len(captures))]
    for drop in drops:
        require_finite(drop, "gradients")
    return drops


def odds_without(
    engine: Engine, cache: PrefixCache, captures: Sequence[Capture], hidden: Sequence[range]
) -> list[float]:
    """Each watch's mean log-odds when its rows cannot see its own ``hidden`` positions."""
    heads = engine.structure.shape.heads
    edited = [w.edited(Hide(heads, own)) for w, own in zip(captures, hidden, strict=True)]
    return [
        x for group in groups(cache, edited, weight=2) for x in objectives(cache, group).tolist()
    ]
