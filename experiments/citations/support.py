"""Does support find unfounded replies? And the fit of its weights."""

from collections import Counter, defaultdict
from dataclasses import astuple

import numpy as np
from scipy import optimize, stats

from experiments.citations.bench import cell
from experiments.citations.cases import ragtruth, with_wrong_passages, xquad
from locos._cite import sources as cite
from locos._cite import statements as citing
from locos._cite.statements import tokenised, without_passages
from locos._model.checks import verified
from locos._stats import RESAMPLES
from locos._text.words import words

RIDGE = 0.002


def support_table(bench, title, batches):
    """A reply is as well supported as its weakest statement."""
    doubts, is_bad, groups, verdicts = defaultdict(list), [], [], Counter()
    for case, (odds, bare) in bench.measured(likelihoods, batches):
        passages, question, answer = astuple(case.query)
        known = set(words(" ".join([*passages, question])))
        text = tokenised(bench.encoder, case.query)
        supports = citing.support(text, odds, bare)
        for statement, value in zip(text.statements, supports, strict=True):
            verdicts[is_unfounded(case, statement), value < citing.THRESHOLD] += 1
        doubts["cite"].append(-min(supports))
        doubts["count of new words"].append(sum(word not in known for word in words(answer)))
        doubts["length"].append(len(words(answer)))
        is_bad.append(bool(case.marks))
        groups.append(case.group)
    is_bad, by_group = (
        np.array(is_bad),
        [np.flatnonzero(np.equal(groups, g)) for g in sorted({*groups})],
    )
    draws = np.random.default_rng(0).integers(len(by_group), size=(RESAMPLES, len(by_group)))
    samples = [np.arange(len(groups)), *(np.concatenate([by_group[g] for g in d]) for d in draws)]
    samples = [own for own in samples if 0 < is_bad[own].sum() < len(own)]
    areas = {
        n: np.array([auroc(np.take(v, s), is_bad[s]) for s in samples]) for n, v in doubts.items()
    }
    print(f"\n{title}: {len(groups)} replies, {is_bad.sum()} unfounded, {len(by_group)} groups")
    print("| method | AUROC | cite minus it |\n|---|---|---|")
    for name, own in areas.items():
        cells = (cell(x[0], *np.percentile(x[1:], [2.5, 97.5])) for x in (own, areas["cite"] - own))
        print(f"| {name} | {' | '.join(cells)} |")
    for bad, kind in ((True, "unfounded"), (False, "other")):
        size = verdicts[bad, True] + verdicts[bad, False]
        print(f"{verdicts[bad, True]} of {size} {kind} statements are marked")


def fit_table(bench):
    """The weights of support, from the first halves. XQuAD's short answers weigh half as much."""
    assert bench.options.half == "first", "Nothing is fitted on the second half."
    sets = {"RAGTruth": ragtruth(bench), "XQuAD": with_wrong_passages(xquad(bench))}
    found = []
    for name, batches in sets.items():
        for case, (odds, bare) in bench.measured(likelihoods, batches):
            text = tokenised(bench.encoder, case.query)
            for statement, signs in zip(
                text.statements, citing.features(text, odds, bare), strict=True
            ):
                found.append(([*signs, 1], is_unfounded(case, statement), name))
    signs, is_bad, names = map(np.array, zip(*found, strict=True))
    sizes = Counter(zip(names, is_bad, strict=True))
    weights = np.array(
        [(2 if name == "RAGTruth" else 1) / sizes[name, bad] for _, bad, name in found]
    )

    def loss(w):
        misfits = np.logaddexp(0, np.where(is_bad, -1, 1) * (signs @ w))
        return np.average(misfits, weights=weights) + RIDGE * w[:-1] @ w[:-1]

    best = optimize.minimize(loss, np.zeros(signs.shape[1])).x
    print(dict(zip([*citing.Features._fields, "intercept"], best.round(2).tolist(), strict=True)))
    for (name, bad), size in sorted(sizes.items()):
        marked = (signs @ best > 0)[(names == name) & (is_bad == bad)].sum()
        print(f"{name}: {marked} of {size} {'unfounded' if bad else 'other'} statements are marked")


def likelihoods(bench, queries):
    """By query, the log-odds of its answer's tokens with the passages and without."""
    texts, found = [tokenised(bench.encoder, query) for query in queries], []
    with verified(bench.model) as engine:
        cache = engine.prefix_cache()
        for prefixes in cite.read_passages(cache, [text.trial for text in texts]):
            for at, prefix in prefixes.items():
                both = [texts[at], without_passages(bench.encoder, texts[at])]
                found.append([x.tolist() for x in cite.read_answers(cache, [prefix] * 2, both)[1]])
    return found


def is_unfounded(case, statement):
    return any(a < statement.span[1] and b > statement.span[0] for a, b, _ in case.marks)


def auroc(doubts, is_bad):
    bad, good = is_bad.sum(), (~is_bad).sum()
    return (stats.rankdata(doubts)[is_bad].sum() - bad * (bad + 1) / 2) / (bad * good)
