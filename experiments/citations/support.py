"""Do the verdicts find false statements, and do the citations name the right passages?"""

from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from itertools import product
from unittest.mock import patch

import numpy as np
import torch
from scipy import stats
from transformers import AutoModel, AutoTokenizer

from experiments.citations.bench import cell
from experiments.citations.cases import quotesum, ragtruth
from experiments.citations.sources import bm25
from locos._cite import sources
from locos._cite.answers import sentences_of, statements_of
from locos._cite.checker import load_checker
from locos._cite.job import run_citation
from locos._cite.support import _SURE, Evidence, check_support
from locos._options import CiteSettings
from locos._run.workspace import in_memory
from locos._stats import RESAMPLES
from locos._text.replies import stems


def cited(bench, queries, checker):
    """What `locos cite` writes for these rows, but for sources that cannot change a verdict."""
    with (
        only_needed_sources(load_checker(checker, bench.model.device), queries),
        in_memory(bench.model, bench.encoder.tokenizer) as space,
    ):
        return run_citation(space, CiteSettings(checker=checker), queries)


@contextmanager
def only_needed_sources(checker, queries):
    """Saves time: cite consults a statement's sources only if its word matches leave a doubt."""
    if checker is None:
        yield
        return
    judged, judge, premises, targets = {}, checker.judge, Evidence.premises, sources._targets

    def judge_once(pairs):
        if new := [pair for pair in pairs if pair not in judged]:
            judged.update(zip(new, judge(new), strict=True))
        return [judged[pair] for pair in pairs]

    def doubtful(cache, prefix, text):
        statements = matched[text.query]["statements"]
        for target, each in zip(targets(cache, prefix, text), statements, strict=True):
            is_settled = each["support"] is None or each["support"] >= _SURE
            yield replace(target, parts=[], rounds=0) if is_settled else target

    with patch.object(checker, "judge", judge_once):
        # The first two premises are those of word matching alone.
        with patch.object(Evidence, "premises", lambda *given: premises(*given)[:2]):
            unused = [[[]] * len(Evidence(query).statements) for query in queries]
            matched = dict(zip(queries, check_support(checker, queries, unused), strict=True))
        with patch.object(sources, "_targets", doubtful):
            yield


def support_table(bench, batches):
    """A reply is as well supported as its weakest statement."""
    rows = list(bench.measured(cited, batches, bench.options.checker))
    is_bad = np.array([bool(case.marks) for case, _ in rows])
    new = np.array([new_words(case.query) for case, _ in rows])
    doubts = {
        "cite": [-min(supports(found), default=1) for _, found in rows],
        "count of new words": new[:, 0],
        "share of new words": new[:, 0] / new[:, 1],
    }
    samples = [own for own in resampled(rows) if 0 < is_bad[own].sum() < len(own)]
    print(f"{is_bad.sum()} are unfounded")
    areas = {n: [auroc(np.take(v, s), is_bad[s]) for s in samples] for n, v in doubts.items()}
    print_paired("AUROC", areas)
    return rows, samples


def ragtruth_table(bench):
    """Unflagged replies are sampled, so their statements are weighted up."""
    rows, samples = support_table(bench, ragtruth(bench))
    # By reply, by whether the annotators flagged the statement, and by whether cite does.
    counts = np.zeros((len(rows), 2, 2))
    for own, (case, found) in zip(counts, rows, strict=True):
        for statement in found["statements"]:
            is_flagged = bool(marks_in(case, statement["start"], statement["end"]))
            own[int(is_flagged), int(statement["supported"] is False)] += 1
    weights = np.array([1 if case.marks else 1 / bench.options.clean for case, _ in rows])
    totals = np.array([np.tensordot(weights[own], counts[own], 1) for own in samples])
    for n, kind in enumerate(["good", "flagged"]):
        share = interval(totals[:, n, 1] / totals[:, n].sum(1))
        print(f"Of {counts[:, n].sum():.0f} {kind} statements, not supported: {share}")


def citation_table(bench):
    """By statement, the passages that are cited against those that it quotes."""
    rows = list(bench.measured(cited, quotesum(bench), bench.options.checker))
    cases, samples = [case for case, _ in rows], resampled(rows)
    ours = [[{c["passage"] for c in s["citations"]} for s in f["statements"]] for _, f in rows]
    counts = {"cite": hits(cases, ours)}
    # A rival cites every passage that scores some share of the best one's score.
    tuning = [case for (case,) in quotesum(bench, "first")[: bench.options.questions]]
    for name, retriever in {"BM25": lexical, "dense": dense}.items():
        settings = product(["sentence", "passage"], 1 - np.geomspace(0.001, 0.9, 60))
        best = max(
            settings, key=lambda s: f1(hits(tuning, retrieved(bench, retriever, tuning, *s)))
        )
        print(f"{name} ranks {best[0]}s, and cites from {best[1]:.3f} of the best score")
        counts[name] = hits(cases, retrieved(bench, retriever, cases, *best))
    print(f"{sum(map(len, ours))} statements quote {counts['cite'][:, 2].sum()} passages")
    for title, measure in {"precision": precision, "recall": recall, "F1": f1}.items():
        print_paired(title, {n: [measure(own[s]) for s in samples] for n, own in counts.items()})


def retrieved(bench, retriever, cases, unit, share):
    scores = [bench.stored(retriever, case.query, unit, bench.options.retriever) for case in cases]
    return [[set(np.flatnonzero(s >= share * s.max())) for s in np.array(own)] for own in scores]


def lexical(_bench, query, unit, _name):
    return passage_scores(query, unit, lambda texts, claims: [bm25(texts, c) for c in claims])


def dense(_bench, query, unit, name):
    def similarities(texts, claims):
        return embedded(name, "query", claims) @ embedded(name, "passage", texts).T

    return passage_scores(query, unit, similarities)


def passage_scores(query, unit, score):
    """[statements, passages]. The rivals get the claims and the titles, as cite does."""
    parts = [
        (n, f"{passage.title}: {passage.text[start:end]}")
        for n, passage in enumerate(query.passages)
        for start, end in (sentences_of(passage.text) if unit == "sentence" else [(0, None)])
    ]
    owners, texts = zip(*parts, strict=True)
    scores = np.array(score(texts, [statement.claim for statement in statements_of(query.answer)]))
    return np.maximum.reduceat(scores, np.unique(owners, return_index=True)[1], axis=1).tolist()


def embedded(name, prefix, texts):
    """As E5 asks: a prefix, and the mean over tokens."""
    model, tokenizer = encoder(name)
    inputs = (
        tokenizer(f"{prefix}: {text}", truncation=True, return_tensors="pt") for text in texts
    )
    with torch.no_grad():
        means = torch.cat([model(**each).last_hidden_state.mean(1) for each in inputs])
    return torch.nn.functional.normalize(means).numpy()


@cache
def encoder(name):
    return AutoModel.from_pretrained(name), AutoTokenizer.from_pretrained(name)


def hits(cases, citations):
    """By case: right citations, all citations, and quoted passages."""
    counts = np.zeros((len(cases), 3), dtype=int)
    for own, case, lists in zip(counts, cases, citations, strict=True):
        for statement, listed in zip(statements_of(case.query.answer), lists, strict=True):
            quoted = marks_in(case, *statement.span)
            own += len(quoted & listed), len(listed), len(quoted)
    return counts


def precision(counts):
    return counts[:, 0].sum() / max(counts[:, 1].sum(), 1)


def recall(counts):
    return counts[:, 0].sum() / counts[:, 2].sum()


def f1(counts):
    return 2 * counts[:, 0].sum() / counts[:, 1:].sum()


def marks_in(case, start, end):
    """A span may begin with the full stop before it, so two shared characters are too few."""
    return {passage for a, b, passage in case.marks if min(b, end) - max(a, start) > 2}


def supports(found):
    return [each["support"] for each in found["statements"] if each["support"] is not None]


def new_words(query):
    """How many of the answer's words are in neither passages nor question, and how many it has."""
    known, words = set(stems(" ".join([*query.texts, query.question]))), stems(query.answer)
    return sum(word not in known for word in words), len(words)


def auroc(doubts, is_bad):
    bad, good = is_bad.sum(), (~is_bad).sum()
    return (stats.rankdata(doubts)[is_bad].sum() - bad * (bad + 1) / 2) / (bad * good)


def resampled(rows):
    """The indices of all rows, and then of each bootstrap sample of their groups."""
    groups = np.array([case.group for case, _ in rows])
    members = [np.flatnonzero(groups == group) for group in np.unique(groups)]
    print(f"\n{len(rows)} answers in {len(members)} groups")
    draws = np.random.default_rng(0).integers(len(members), size=(RESAMPLES, len(members)))
    return [np.arange(len(rows)), *(np.concatenate([members[g] for g in draw]) for draw in draws)]


def print_paired(title, values):
    print(f"| method | {title} | cite minus it |\n|---|---|---|")
    for name, own in values.items():
        print(f"| {name} | {interval(own)} | {interval(np.subtract(values['cite'], own))} |")


def interval(values):
    return cell(values[0], *np.nanpercentile(values[1:], [2.5, 97.5]))
