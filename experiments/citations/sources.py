"""Is the best source the right sentence? By `cite`, by its gradient alone and by BM25."""

import math
from collections import Counter, defaultdict
from unittest.mock import patch

import numpy as np

from experiments.citations.bench import print_means
from experiments.citations.cases import what_probes
from locos._cite import sources
from locos._cite.job import run_citation
from locos._options import CiteSettings
from locos._run.workspace import in_memory
from locos._text.replies import stems

# Settings of sources.py that leave out the tests and the further rounds.
GRADIENT_ALONE = {"ROUNDS": 1, "CANDIDATES": 1}


def probes_table(bench):
    hits, groups = defaultdict(list), []
    for case, best in bench.measured(best_passages, what_probes(bench)):
        query, ((_, _, needle),) = case.query, case.marks
        groups.append(case.group)
        for name, passage in best.items():
            hits[name].append(float(passage == needle))
        asked = {"BM25": query.answer, "BM25 with the question": f"{query.question} {query.answer}"}
        for name, words in asked.items():
            scores = np.array(bm25(query.texts, words))
            # A tie counts as a guess among the best.
            hits[name].append((scores[needle] == scores.max()) / (scores == scores.max()).sum())
    print_means("right source", hits, groups)


def best_passages(bench, queries):
    # The later rounds do not change the best source.
    methods = {"cite": {"ROUNDS": 1}, "the gradient alone": GRADIENT_ALONE}
    found = {name: first_sources(bench, queries, **own) for name, own in methods.items()}
    return [
        {name: own[n][0]["passage"] for name, own in found.items()} for n in range(len(queries))
    ]


def first_sources(bench, queries, **settings):
    """By query, the sources of its first statement. Shared passages are read once."""
    with (
        patch.dict(vars(sources), settings),
        in_memory(bench.model, bench.encoder.tokenizer) as space,
    ):
        found = run_citation(space, CiteSettings(checker="none"), queries)
    return [cited["statements"][0]["sources"] for cited in found]


def bm25(texts, query, k1=1.5, b=0.75):
    bags = [Counter(stems(text)) for text in texts]
    usual = np.mean([bag.total() for bag in bags]) or 1
    scores = np.zeros(len(bags))
    for word in set(stems(query)):
        hits, sizes = np.array([(bag[word], bag.total()) for bag in bags]).T
        rarity = math.log((len(bags) + 1) / (np.count_nonzero(hits) + 0.5))
        scores += rarity * hits * (k1 + 1) / (hits + k1 * (1 - b + b * sizes / usual))
    return scores.tolist()
