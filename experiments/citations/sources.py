"""Is the best source in the right passage? By `cite`, by attention and by BM25."""

import math
from collections import Counter, defaultdict
from dataclasses import astuple

import numpy as np
import torch

import locos
from experiments.citations.bench import print_means
from locos._cite import sources as cite
from locos._cite.statements import tokenised
from locos._model.checks import verified
from locos._model.observing import Capture
from locos._text.replies import stems

TOP_HEADS = 10


def passage_table(bench, batches):
    """A statement is right if its best sentence lies in a passage that is marked for it."""
    hits, groups, heads = defaultdict(list), [], top_heads(bench)
    for case, by_method in bench.measured(rankings, batches, heads, bench.options.precise):
        text = tokenised(bench.encoder, case.query)
        for number, ((start, end), _) in enumerate(text.statements):
            if marked := {n for a, b, n in case.marks if a < end and b > start}:
                groups.append(case.group)
                is_right = np.array([sentence.passage in marked for sentence in text.sentences])
                for name, scores in by_method.items():
                    # A tie counts as a guess among the best.
                    hits[name].append(
                        is_right[np.equal(scores[number], max(scores[number]))].mean()
                    )
    print_means("right passage", hits, groups)


def top_heads(bench):
    """They go into the keys of other results, so must not change on being read back from JSON."""
    found = bench.stored(retrieval_heads) or {}
    return {name: [*map(tuple, own)] for name, own in found.items()}


def retrieval_heads(bench):
    asked = {"trials": bench.options.trials, "lengths": 160, "kinds": "what", "level": "easy"}
    tokenizer, names = bench.encoder.tokenizer, ["locos", "attention"]
    found = locos.detect(bench.model, tokenizer, detectors=names, forced=True, **asked)
    return {name: [tuple(head) for head in found[name].top(TOP_HEADS)] for name in names}


def rankings(bench, queries, heads, precise):
    """By query and method, [statements, sentences]. The passages are read once for all."""
    texts, found = [tokenised(bench.encoder, query) for query in queries], []
    with verified(bench.model) as engine:
        cache = engine.prefix_cache()
        for prefixes in cite.read_passages(cache, [text.trial for text in texts]):
            for at, prefix in prefixes.items():
                text = texts[at]
                grown, odds = cite.read_answers(cache, [prefix], [text])
                by_method = attention(engine, cache, grown[0], text, heads) | lexical(text)
                for name in ["cite", "cite --precise"][: 1 + precise]:
                    weighed = cite.source_scores(
                        engine, cache, grown, [text], odds, precise=name != "cite"
                    )
                    by_method[name] = [_listed_first(each) for each in weighed[0]]
                found.append(by_method)
                cache.rewind()
    return found


def _listed_first(weighed):
    scores, listed = np.array(weighed.scores), np.array([*weighed.best.values()])
    scores[[*weighed.best]] = listed + max(scores.max() - listed.min(), 0)
    return scores.tolist()


def attention(engine, cache, prefix, text, heads):
    tokens, start = text.trial.tokens, text.answer_start
    mass = {name: torch.zeros(len(tokens) - start, len(tokens) - 1) for name in heads}

    def read(rows):
        for name, chosen in heads.items():
            own = [head for layer, head in chosen if layer == rows.layer.index]
            mass[name] += rows.alpha[own].sum(0).cpu()

    branch = cache.branch(prefix, tokens[: start - 1])
    engine.observe(cache, [Capture(branch, tokens[start - 1 : -1], (), read)])
    return {
        f"attention, top `{name}` heads": [
            [
                float(
                    by_row[r.start - start : r.stop - start, max(c.start, 1) : c.stop].mean(0).sum()
                )
                for _, _, c in text.sentences
            ]
            for _, r in text.statements
        ]
        for name, by_row in mass.items()
    }


def lexical(text):
    passages, question, answer = astuple(text.query)
    sentences = [passages[n][a:b] for n, (a, b), _ in text.sentences]
    statements = [answer[a:b] for (a, b), _ in text.statements]
    return {
        "BM25": [bm25(sentences, said) for said in statements],
        "BM25 with the question": [bm25(sentences, f"{question} {said}") for said in statements],
    }


def bm25(texts, query, k1=1.5, b=0.75):
    bags = [Counter(stems(text)) for text in texts]
    usual = np.mean([bag.total() for bag in bags]) or 1
    scores = np.zeros(len(bags))
    for word in set(stems(query)):
        hits, sizes = np.array([(bag[word], bag.total()) for bag in bags]).T
        rarity = math.log((len(bags) + 1) / (np.count_nonzero(hits) + 0.5))
        scores += rarity * hits * (k1 + 1) / (hits + k1 * (1 - b + b * sizes / usual))
    return scores.tolist()
