"""The cite job, for ``locos.cite`` on one answer and ``locos cite`` on a file of them.

A ``Query`` (records.py) goes through these steps, all called from ``Citer``:

1. Its prompt is built, and prefilled up to the end of the passages (prompt.py).
2. If it has no answer, the model writes one. The answer is cut into statements (answers.py).
3. Each statement's sources are found by hiding sentences from the model (sources.py).
4. An entailment model gives each statement its verdict and its citations (support.py).
"""

from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from locos import __version__
from locos._cite.checker import Checker, load_checker
from locos._cite.prompt import Tokenised, tokenised
from locos._cite.records import CitationFile, Citations, Query
from locos._cite.sources import Sources, find_sources, read_passages
from locos._cite.support import check_support
from locos._errors import InputError, warn
from locos._model.answering import Batch
from locos._model.loading import weights_hash
from locos._model.prefix_cache import Prefix, PrefixCache, chunk_size
from locos._options import CiteSettings, takes_options
from locos._run.journal import content_key
from locos._run.outputs import locked
from locos._run.records import is_cut
from locos._run.runner import Job, JobBatch, Runner, request_for, typical_reply
from locos._run.workspace import Workspace, in_memory, shared_journal
from locos._text.batching import runs_within
from locos._text.encoding import Encoder
from locos._text.replies import ReplyRules

ANSWER_TOKENS = 512
# Stored citations are keyed by the package's source, which changes more often than its version.
_CODE = content_key([f.read_text("utf-8") for f in sorted(Path(__file__).parents[1].rglob("*.py"))])
_MODEL_IDENTITY = {"weights_hash", "config_hash", "config", "template_hash", "dtype"}

# A line of the output, without its id.
Cited = dict[str, Any]


@takes_options(CiteSettings.options())
def cite(
    model: Any,
    tokenizer: Any,
    passages: str | Sequence[Any],
    question: str | None = None,
    answer: str | None = None,
    *,
    messages: Sequence[Any] | None = None,
    tools: Sequence[Any] | None = None,
    system: str | None = None,
    history: Sequence[Any] | None = None,
    **options: Any,
) -> Citations:
    """For each sentence of the answer, its sources in the passages and whether they support it.

    Give the ``question``, with any ``system`` prompt and ``history`` of earlier turns. Or give as
    ``messages`` your whole prompt with the passages in it, and any ``tools``. Without ``answer``,
    the model writes one. The result is a dict, laid out like a line of ``locos cite``.
    """
    # For every other option, None stands for its default.
    settings = CiteSettings.of(
        **options | ({} if options.get("checker", True) else {"checker": "none"})
    )
    try:
        query = Query.of(
            passages, question, answer, messages, tools=tools, system=system, history=history
        )
    except InputError as error:
        raise InputError(f"Cannot cite this: {error}") from None
    with in_memory(model, tokenizer) as space:
        (found,) = run_citation(space, settings, [query])
    if isinstance(found, InputError):
        raise InputError(f"Cannot cite this: {found}")
    return Citations(found, query)


def run_citation(
    space: Workspace,
    settings: CiteSettings,
    queries: Sequence[Query],
    output: CitationFile | None = None,
) -> list[Cited | InputError]:
    """Each query's citations, or its error. A journal beside ``output`` lets the job resume."""
    ranks, model_key = space.ranks, ""
    if output is not None:
        if ranks.leads:
            space.stack.enter_context(locked(output.work))
        ranks.wait()
        if not output.work.is_dir():
            raise InputError(f"This machine does not see {output.work}. Use a shared file system.")
        space.encoder(thinks=False)  # Refuse an unusable tokenizer before loading the model.
        model_key = content_key(space.identify_model().model_dump(include=_MODEL_IDENTITY))
        if ranks.leads:
            output.begin()
        space.journal = shared_journal(output.work, ranks)
    return Citer(space.load_runner(), settings, model_key).cite(queries)


@dataclass(frozen=True)
class Citer:
    runner: Runner
    settings: CiteSettings
    # Identifies the model, for a journal on disk that another model might be run against.
    model_key: str = ""

    @cached_property
    def encoder(self) -> Encoder:
        return self.runner.encoder()

    @cached_property
    def checker(self) -> Checker | None:
        return load_checker(self.settings.checker, self.runner.engine.hook.device)

    @cached_property
    def _checker_key(self) -> tuple[str, str]:
        """A folder may hold other weights by the next run, which matters to a journal on disk."""
        checker = self.checker if self.model_key else None
        return self.settings.checker, weights_hash(checker.model) if checker else ""

    @cached_property
    def rules(self) -> ReplyRules:
        """For the answers that the model writes."""
        encoder = self.runner.encoder(thinks=True) if self.settings.thinking else self.encoder
        limit = self.settings.max_new_tokens or ANSWER_TOKENS
        return self.runner.with_eos(ReplyRules(encoder, (), limit, "answer"))

    def cite(self, queries: Sequence[Query]) -> list[Cited | InputError]:
        """Each query's citations, or why it has none. Only what the journal lacks is computed."""
        valid, trials = [], []
        found: dict[Query, Cited | InputError] = {}
        for query in dict.fromkeys(queries):
            try:
                encoder = self.encoder if query.answer else self.rules.encoder
                trials.append(tokenised(encoder, query).trial)
                valid.append(query)
            except InputError as error:
                found[query] = error
        job = Job(
            "Citing",
            trials,
            [self._key(query) for query in valid],
            partial(self._cite_batch, valid),
            1 if all(query.answer for query in valid) else typical_reply(trials, self.rules),
            prefixes=[trial.tokens[: trial.context + 1] for trial in trials],
        )
        (records,) = self.runner.run(job)
        truncated = sum(is_cut(record.get("ending")) for record in records)
        if truncated and self.runner.ranks.leads:
            warn(f"Answers cut at the token limit: {truncated:,}. Raise --max-new-tokens.")
        for query, record in zip(valid, records, strict=True):
            found[query] = record.get("cited") or InputError(record["error"])
        return [found[query] for query in queries]

    def _key(self, query: Query) -> str:
        writing = None if query.answer else (self.settings.thinking, self.rules.max_new_tokens)
        options = self.settings.precise, self._checker_key
        return content_key(__version__, _CODE, self.model_key, astuple(query), options, writing)

    def _cite_batch(self, every: Sequence[Query], batch: JobBatch) -> Iterator[dict[str, Any]]:
        cache, queries = batch.cache, [every[i] for i in batch.indices]
        records: list[dict[str, Any]] = [{"ending": None} for _ in queries]
        for prefixes in read_passages(cache, batch.trials, batch.branch_points):
            if unanswered := [i for i in prefixes if not queries[i].answer]:
                requests = [request_for(batch.trials[i], self.rules) for i in unanswered]
                prompts = [
                    cache.branch(prefixes[i], batch.trials[i].tokens[:-1]) for i in unanswered
                ]
                answers = Batch(cache, unanswered, requests, prompts).answer()
                for i, answer in zip(unanswered, answers, strict=True):
                    written = self.rules.text(batch.trials[i], answer.tokens)
                    queries[i] = replace(queries[i], answer=written)
                    records[i]["ending"] = answer.ending
                del prompts  # Each may hold a copy of the KV cache.
            texts = {}
            for i in prefixes:
                try:
                    texts[i] = tokenised(self.encoder, queries[i])
                except InputError as error:  # Tokenised again, a written answer may not fit.
                    records[i]["error"] = str(error)
            for group in _groups(texts, chunk_size(cache.hook)):
                found = self._cite_group(cache, [prefixes[i] for i in group], [*group.values()])
                for i, cited in zip(group, found, strict=True):
                    records[i]["cited"] = cited | {"generated": i in unanswered}
        yield dict(zip(batch.keys, records, strict=True))

    def _cite_group(
        self, cache: PrefixCache, prefixes: list[Prefix], texts: list[Tokenised]
    ) -> list[Cited]:
        with cache.scratch():
            found = find_sources(self.runner.engine, cache, prefixes, texts, self.settings.precise)
        used = [
            [_listed(text, each) for each in own] for text, own in zip(texts, found, strict=True)
        ]
        checked = check_support(self.checker, [text.query for text in texts], used)
        for cited, lists in zip(checked, used, strict=True):
            for statement, listed in zip(cited["statements"], lists, strict=True):
                statement["sources"] = listed
        return [
            {"answer": text.query.answer, "passage_scores": _passage_scores(text, own)} | cited
            for text, own, cited in zip(texts, found, checked, strict=True)
        ]


def _groups(texts: dict[int, Tokenised], max_tokens: int) -> Iterator[dict[int, Tokenised]]:
    """Groups with about ``max_tokens`` of questions and answers, which bounds the KV cache."""
    sizes = {i: len(text.trial.tokens) - text.trial.context for i, text in texts.items()}
    return ({i: texts[i] for i in run} for run in runs_within(texts, sizes.__getitem__, max_tokens))


def _listed(text: Tokenised, sources: Sources) -> list[dict[str, Any]]:
    listed = []
    for index, score in sources.best.items():
        passage, (start, end), _ = text.sentences[index]
        place = {"passage": passage, "start": start, "end": end}
        listed.append(
            place | {"text": text.query.passages[passage].text[start:end], "score": score}
        )
    return listed


def _passage_scores(text: Tokenised, found: list[Sources]) -> list[float]:
    """A passage's score is the L2 norm of its sentences' scores, summed over the statements."""
    owners, totals = [each.passage for each in text.sentences], np.zeros(len(text.query.passages))
    for scores, _ in found if owners else ():
        totals += np.bincount(owners, np.square(scores), len(totals)) ** 0.5
    return totals.tolist()
