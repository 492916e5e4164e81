"""Measure `locos cite` against its rivals, one table at a time. docs/citations.md has the results.

Each data set is halved by question: choices are made on the first half, and reported on the
second. Questions come in a seeded order and finished ones are kept in --work, so a run that is
stopped has measured a random sample, and the same command carries on.
"""

import argparse
import json
import math
import random
import re
import time
from collections import Counter, defaultdict
from dataclasses import astuple, replace
from functools import cached_property
from itertools import count, pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from scipy import optimize, stats

import locos
from locos._experiments import cite
from locos._experiments.sources import read_source
from locos._model.attention.observing import Watch, observe
from locos._model.checks import verified
from locos._model.loading import Source, quieten
from locos._probes.queries import Query
from locos._probes.sentences import sentence_spans
from locos._probes.words import words
from locos._run.journal import Journal, content_key
from locos._settings import DetectSettings
from locos._stats import RESAMPLES, mean_interval, paired_mean
from locos._trials import support
from locos._trials.citing import tokenised, without_passages
from locos._trials.encoding import Encoder

TOP_HEADS = 10
RIDGE = 0.002
_QUOTE = re.compile(r"\[ (\d) (.*?) ?\]", re.DOTALL)


class Case(NamedTuple):
    query: Query
    # Cases of one group are resampled together.
    group: str
    # Spans of the answer, each with its passage if it is a quotation, or None if it is unfounded.
    marks: tuple = ()


class Bench:
    def __init__(self, options):
        self.options, self.source = options, Source(options.model, device=options.device)
        self.encoder = Encoder(self.source.tokenizer())
        options.work.mkdir(parents=True, exist_ok=True)
        self.journal = Journal(options.work)
        self.spent = 0.0

    @cached_property
    def model(self):
        with verified(model := self.source.model()):
            return model

    def clock(self):
        """On a CPU, its time, which other processes leave alone."""
        return time.process_time() if self.model.device.type == "cpu" else time.perf_counter()

    def stored(self, compute, *asked):
        """None if it would have to be computed and --seconds are spent."""
        key = content_key(self.options.model, compute.__name__, repr(asked))
        if self.journal.get(key) is None and self.spent < self.options.seconds:
            began = self.clock()
            self.journal.put({key: compute(self, *asked)})
            self.spent += self.clock() - began
        return self.journal.get(key)

    def measured(self, compute, batches, *more):
        """The cases and their results. The cases of a batch share their passages."""
        for cases in batches[: self.options.questions]:
            found = self.stored(compute, [case.query for case in cases], *more)
            if found is None:
                return
            yield from zip(cases, found, strict=True)

    def half(self, items):
        middle = len(items) // 2
        own = items[:middle] if self.options.half == "first" else items[middle:]
        return random.Random(0).sample(own, len(own))

    def rows(self, name):
        text = (self.options.data / name).read_text(encoding="utf-8")
        return [*map(json.loads, text.splitlines())] if name.endswith("l") else json.loads(text)


# The data sets, as batches of cases.


def hotpot(bench):
    batches = []
    for row in bench.half(bench.rows("hotpotqa/dev_sample.json")):
        needed = {title for title, _ in row["supporting_facts"]}
        kept = sorted(row["context"], key=lambda part: part[0] not in needed)
        kept = [part for part in row["context"] if part in kept[: bench.options.paragraphs]]
        passages = tuple(f"{title}\n{''.join(sentences)}" for title, sentences in kept)
        batches.append([Case(Query(passages, row["question"]), row["_id"])])
    return batches


def quotesum(bench):
    """Each question's first answer."""
    first, batches = {}, []
    for row in bench.rows("quotesum/dev.jsonl"):
        first.setdefault(row["qid"], row)
    for row in bench.half([*first.values()]):
        numbers = [n for n in "12345678" if row[f"source{n}"]]
        answer, marks, done = "", [], 0
        for quote in _QUOTE.finditer(row["summary"]):
            answer += row["summary"][done : quote.start()]
            marks.append((len(answer), len(answer + quote[2]), numbers.index(quote[1])))
            answer, done = answer + quote[2], quote.end()
        passages = tuple(f"{row[f'title{n}']}: {row[f'source{n}']}" for n in numbers)
        query = Query(passages, row["question"], answer + row["summary"][done:])
        batches.append([Case(query, row["qid"], tuple(marks))])
    return batches


def what_probes(bench):
    """Each sentence is a passage, and the answer is the bare value. The second half is held out."""
    side = "detection" if bench.options.half == "first" else "evaluation"
    settings = DetectSettings(kinds=("what",), level="hard", lengths=(160,))
    source, batches = read_source(settings).fitted(bench.encoder), defaultdict(list)
    for probe in source.probes(side, bench.encoder, 240):
        spans, answer = sentence_spans(probe.text), probe.answers[0]
        needle = next(n for n, (_, end) in enumerate(spans) if end > probe.evidence[0][0])
        query = Query(tuple(probe.text[a:b] for a, b in spans), probe.question, answer)
        batches[probe.text].append(Case(query, probe.group, ((0, len(answer), needle),)))
    return [*batches.values()]


def xquad(bench):
    """Two questions on each paragraph."""
    articles = bench.rows("xquad/xquad.en.json")["data"]
    return [
        [
            Case(Query((part["context"],), qa["question"], qa["answers"][0]["text"]), str(n))
            for qa in part["qas"][:2]
        ]
        for n, part in enumerate(bench.half([p for a in articles for p in a["paragraphs"]]))
    ]


def ragtruth(bench):
    """Every flagged reply, and a random share of the others."""
    batches, rng = defaultdict(list), random.Random(0)
    for row in bench.rows("ragtruth/qa_test.jsonl"):
        question, text = row["context"]["question"], row["context"]["passages"]
        passages = tuple(filter(None, map(str.strip, re.split(r"(?m)^(?=passage \d:)", text))))
        marks = tuple((span["start"], span["end"], None) for span in row["hall_info"])
        is_kept = rng.random() < bench.options.clean or bool(marks)
        batches[question] += [
            Case(Query(passages, question, row["output"]), question, marks)
        ] * is_kept
    return [cases for cases in bench.half([*batches.values()]) if cases]


def with_wrong_passages(batches):
    """Each batch keeps two of its own answers, and gets two of the next one's."""
    mixed = []
    for own, other in pairwise(batches):
        passages = own[0].query.passages
        answers = {case.query.answer for case in own}
        wrong = [
            Case(replace(query, passages=passages), group, ((0, len(query.answer), None),))
            for query, group, _ in other
            if query.answer not in answers
        ]
        mixed.append([case._replace(marks=()) for case in own[:2]] + wrong[:2])
    return mixed


# What is computed and stored.


def retrieval_heads(bench):
    asked = {"trials": bench.options.trials, "lengths": 160, "kinds": "what", "level": "easy"}
    tokenizer, names = bench.encoder.tokenizer, ["locos", "attention"]
    found = locos.detect(bench.model, tokenizer, detectors=names, forced=True, **asked)
    return {name: [tuple(head) for head in found[name].top(TOP_HEADS)] for name in names}


def rankings(bench, queries, heads, precise):
    """By query and method, [statements, sentences]. The passages are read once for all."""
    texts, found = [tokenised(bench.encoder, query) for query in queries], []
    with verified(bench.model) as engine:
        store = engine.store()
        for roots in cite.read_passages(store, [text.trial for text in texts]):
            for at, root in roots.items():
                text = texts[at]
                grown, odds = cite.read_answers(store, [root], [text])
                by_method = attention(engine, store, grown[0], text, heads) | lexical(text)
                for name in ["cite", "cite --precise"][: 1 + precise]:
                    weighed = cite.source_scores(
                        engine, store, grown, [text], odds, precise=name != "cite"
                    )
                    by_method[name] = [_listed_first(each) for each in weighed[0]]
                found.append(by_method)
                store.rewind()
    return found


def _listed_first(weighed):
    scores = np.array(weighed.scores)
    scores[weighed.best] += scores.max() - scores.min()
    return scores.tolist()


def attention(engine, store, prefix, text, heads):
    tokens, start = text.trial.tokens, text.answer_start
    mass = {name: torch.zeros(len(tokens) - start, len(tokens) - 1) for name in heads}

    def read(rows):
        for name, chosen in heads.items():
            own = [head for layer, head in chosen if layer == rows.layer.index]
            mass[name] += rows.alpha[own].sum(0).cpu()

    branch = store.branch(prefix, tokens[: start - 1])
    observe(engine, store, [Watch(branch, tokens[start - 1 : -1], (), read)])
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
    bags = [Counter(support.stems(text)) for text in texts]
    usual = np.mean([bag.total() for bag in bags]) or 1
    scores = np.zeros(len(bags))
    for word in set(support.stems(query)):
        hits, sizes = np.array([(bag[word], bag.total()) for bag in bags]).T
        rarity = math.log((len(bags) + 1) / (np.count_nonzero(hits) + 0.5))
        scores += rarity * hits * (k1 + 1) / (hits + k1 * (1 - b + b * sizes / usual))
    return scores.tolist()


def likelihoods(bench, queries):
    """By query, the log-odds of its answer's tokens with the passages and without."""
    texts, found = [tokenised(bench.encoder, query) for query in queries], []
    with verified(bench.model) as engine:
        store = engine.store()
        for roots in cite.read_passages(store, [text.trial for text in texts]):
            for at, root in roots.items():
                both = [texts[at], without_passages(bench.encoder, texts[at])]
                found.append([x.tolist() for x in cite.read_answers(store, [root] * 2, both)[1]])
    return found


def deletions(bench, queries, heads, rivals):
    """By method, the fall in the reply's log-probability without its best 1 and 3, and its time."""
    (query,), model, tokenizer = queries, bench.model, bench.encoder.tokenizer
    asked = model, tokenizer, query.passages, query.question
    query = replace(query, answer=locos.cite(*asked, max_new_tokens=24)["answer"])
    if not query.answer:
        return [{}]
    text, seconds = tokenised(bench.encoder, query), {}
    sizes = [len(positions) for _, positions in text.statements]
    (by_statement,) = rankings(bench, [query], heads, True)
    scores = {name: np.dot(sizes, each) for name, each in by_statement.items()}

    @torch.no_grad()
    def logprob(deleted):
        rest = tokenised(bench.encoder, replace(query, passages=(without(text, deleted) or ".",)))
        ids, said = torch.tensor(rest.trial.tokens, device=model.device), len(rest.answer_spans)
        logits = model(ids[None, :-1], logits_to_keep=said).logits[0].float()
        return float(logits.log_softmax(-1).gather(1, ids[-said:, None].to(logits.device)).sum())

    slow = {
        "cite": lambda: locos.cite(*asked, query.answer),
        "cite --precise": lambda: locos.cite(*asked, query.answer, precise=True),
        "leave-one-out": lambda: [-logprob([n]) for n in range(len(text.sentences))],
        "ContextCite": lambda: context_cite(bench, text),
    }
    for name in ("cite", "cite --precise", *rivals):
        began = bench.clock()
        scores.setdefault(name, slow[name]())
        seconds[name] = bench.clock() - began
    whole = logprob([])
    return [
        {
            name: [whole - logprob(np.argsort(-np.array(own), kind="stable")[:k]) for k in (1, 3)]
            + [seconds.get(name, math.nan)]
            for name, own in scores.items()
        }
    ]


def without(text, deleted):
    passages = [*text.query.passages]
    for number, (start, end), _ in (text.sentences[n] for n in sorted(deleted, reverse=True)):
        passages[number] = (passages[number][:start] + passages[number][end:].lstrip()).rstrip()
    return "\n\n".join(filter(None, passages))


def context_cite(bench, text):
    """The package itself, on our sentences, our prompt and the same reply."""
    from context_cite import ContextCiter
    from context_cite.context_partitioner import BaseContextPartitioner

    class Sentences(BaseContextPartitioner):
        num_sources = len(text.sentences)

        def split_context(self):
            pass

        def get_source(self, index):
            number, (start, end), _ = text.sentences[index]
            return text.query.passages[number][start:end]

        def get_context(self, mask=None):
            return without(text, [] if mask is None else np.flatnonzero(~mask))

    context = without(text, [])
    citer = ContextCiter(
        bench.model,
        bench.encoder.tokenizer,
        context,
        text.query.question,
        num_ablations=64,
        batch_size=1 if bench.model.device.type == "cpu" else 16,
        prompt_template="{context}\n\nQuestion: {query}",
        partitioner=Sentences(context),
    )
    # It has no argument for a reply, and writing one should not count in its time.
    citer._cache["output"] = citer._get_prompt_ids(return_prompt=True)[1] + text.query.answer
    return citer.get_attributions(verbose=False).tolist()


def timings(bench, query, _round):
    model, text = bench.model, tokenised(bench.encoder, query)
    ids = torch.tensor([text.trial.tokens[: text.answer_start]], device=model.device)
    marks = [bench.clock()]
    with torch.no_grad():
        model(ids, logits_to_keep=1).logits.cpu()
    marks.append(bench.clock())
    locos.cite(model, bench.encoder.tokenizer, *astuple(query))
    return np.diff([*marks, bench.clock()]).tolist()


# The tables.


def deletion_table(bench):
    heads, rivals = bench.stored(retrieval_heads), bench.options.rivals.split(",")
    found = [pair for pair in bench.measured(deletions, hotpot(bench), heads, rivals) if pair[1]]
    groups = [case.group for case, _ in found]
    for column, title in enumerate(["fall without the best 1", "without the best 3", "seconds"]):
        values = {name: [each[name][column] for _, each in found] for name in found[0][1]}
        print_means(title, {n: v for n, v in values.items() if np.isfinite(v).all()}, groups)


def passage_table(bench, batches):
    """A statement is right if its best sentence lies in a passage that is marked for it."""
    hits, groups, heads = defaultdict(list), [], bench.stored(retrieval_heads)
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


def support_table(bench, title, batches):
    """A reply is as well supported as its weakest statement."""
    doubts, is_bad, groups, verdicts = defaultdict(list), [], [], Counter()
    for case, (odds, bare) in bench.measured(likelihoods, batches):
        passages, question, answer = astuple(case.query)
        known = set(words(" ".join([*passages, question])))
        text = tokenised(bench.encoder, case.query)
        supports = support.support(text, odds, bare)
        for statement, value in zip(text.statements, supports, strict=True):
            verdicts[is_unfounded(case, statement), value < support.THRESHOLD] += 1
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
        cells = (
            _cell(x[0], *np.percentile(x[1:], [2.5, 97.5])) for x in (own, areas["cite"] - own)
        )
        print(f"| {name} | {' | '.join(cells)} |")
    for bad, kind in ((True, "unfounded"), (False, "other")):
        size = verdicts[bad, True] + verdicts[bad, False]
        print(f"{verdicts[bad, True]} of {size} {kind} statements are marked")


def is_unfounded(case, statement):
    return any(a < statement.span[1] and b > statement.span[0] for a, b, _ in case.marks)


def fit_table(bench):
    """The weights of support, from the first halves. XQuAD's short answers weigh half as much."""
    assert bench.options.half == "first", "Nothing is fitted on the second half."
    sets = {"RAGTruth": ragtruth(bench), "XQuAD": with_wrong_passages(xquad(bench))}
    found = []
    for name, batches in sets.items():
        for case, (odds, bare) in bench.measured(likelihoods, batches):
            text = tokenised(bench.encoder, case.query)
            for statement, signs in zip(
                text.statements, support.signs(text, odds, bare), strict=True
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
    print(dict(zip([*support.Signs._fields, "intercept"], best.round(2).tolist(), strict=True)))
    for (name, bad), size in sorted(sizes.items()):
        marked = (signs @ best > 0)[(names == name) & (is_bad == bad)].sum()
        print(f"{name}: {marked} of {size} {'unfounded' if bad else 'other'} statements are marked")


def auroc(doubts, is_bad):
    bad, good = is_bad.sum(), (~is_bad).sum()
    return (stats.rankdata(doubts)[is_bad].sum() - bad * (bad + 1) / 2) / (bad * good)


def cost_table(bench):
    """A QuoteSum answer's first sentence, among as many sentences as make --length tokens."""
    cases = [case for (case,) in quotesum(bench)]
    first, text = cases[0].query, "\n\n".join(p for case in cases for p in case.query.passages)
    answer = first.answer[slice(*sentence_spans(first.answer)[0])]
    for _, end in sentence_spans(text):
        query = Query(tuple(text[:end].split("\n\n")), first.question, answer)
        if (encoded := tokenised(bench.encoder, query)).answer_start >= bench.options.length:
            break
    print(f"A prompt of {encoded.answer_start} tokens, an answer of {len(encoded.answer_spans)}")
    print("| one forward pass | cite | ratio |\n|--:|--:|--:|")
    for turn in count():
        if turn == (bench.options.questions or 3) or not (
            found := bench.stored(timings, query, turn)
        ):
            return
        print(f"| {found[0]:.2f} s | {found[1]:.2f} s | {found[1] / found[0]:.2f} |")


def print_means(title, values, groups):
    print(f"\n{len(groups)} cases in {len(set(groups))} groups")
    print(f"| method | {title} | cite minus it |\n|---|---|---|")
    for name, own in values.items():
        lead = paired_mean(np.subtract(values["cite"], own), groups)
        print(f"| {name} | {_cell(*mean_interval(own, groups))} | {_cell(*lead[:3])} |")


def _cell(value, low, high):
    return f"{value:z.2f} [{low:z.2f}, {high:z.2f}]"


TABLES = {
    "deletion": deletion_table,
    "quotes": lambda bench: passage_table(bench, quotesum(bench)),
    "probes": lambda bench: passage_table(bench, what_probes(bench)),
    "ragtruth": lambda bench: support_table(bench, "RAGTruth", ragtruth(bench)),
    "wrong-xquad": lambda bench: support_table(bench, "XQuAD", with_wrong_passages(xquad(bench))),
    "wrong-probes": lambda bench: support_table(
        bench, "Probes", with_wrong_passages(what_probes(bench))
    ),
    "cost": cost_table,
    "fit": fit_table,
}


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("tables", nargs="+", choices=TABLES)
    add("--data", type=Path, required=True, help="holds hotpotqa/, quotesum/, ragtruth/, xquad/")
    add("--work", type=Path, default=Path("runs/citations"))
    add("--model", default="ibm-granite/granite-4.0-350m")
    add("--device")
    add("--half", choices=["first", "second"], default="second")
    add("--questions", type=int, help="of each table; for cost, the rounds")
    add("--seconds", type=float, default=math.inf, help="of new work on each table")
    add("--clean", type=float, default=1.0, help="the share of RAGTruth's unflagged replies")
    add("--paragraphs", type=int, default=4, help="of a HotpotQA row")
    add("--rivals", default="leave-one-out,ContextCite", help="the second needs context-cite")
    add("--precise", action="store_true", help="in quotes and probes too")
    add("--trials", type=int, default=32, help="that find the heads of the attention rivals")
    add("--length", type=int, default=1000, help="of the prompt in cost")
    quieten()
    bench = Bench(parser.parse_args(arguments))
    for name in bench.options.tables:
        bench.spent = 0.0
        TABLES[name](bench)


if __name__ == "__main__":
    main()
