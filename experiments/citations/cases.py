"""The data sets, as batches of cases that share their passages."""

import random
import re
from collections import defaultdict
from itertools import zip_longest
from typing import NamedTuple

from locos._cite.records import Query
from locos._options import DetectSettings
from locos._run.sources import read_source
from locos._text.words import sentence_spans

_QUOTE = re.compile(r"\[ (\d) (.*?) ?\]", re.DOTALL)


class Case(NamedTuple):
    query: Query
    # Cases of one group are resampled together.
    group: str
    # Spans of the answer, each with its passage if it is a quotation, or None if it is unfounded.
    marks: tuple = ()


def hotpot(bench):
    """A row keeps the paragraphs that it needs, and then its shortest."""
    batches = []
    for row in bench.half(bench.rows("hotpotqa/dev_sample.json")):
        needed = {title for title, _ in row["supporting_facts"]}
        texts = {title: f"{title}\n{''.join(sentences)}" for title, sentences in row["context"]}
        kept = sorted(texts, key=lambda title: (title not in needed, len(texts[title])))
        passages = tuple(
            texts[title] for title in texts if title in kept[: bench.options.paragraphs]
        )
        batches.append([Case(Query.of(passages, row["question"].strip()), row["_id"])])
    return batches


def quotesum(bench, half=None):
    """Each question's first answer."""
    first, batches = {}, []
    for row in bench.rows("quotesum/dev.jsonl"):
        first.setdefault(row["qid"], row)
    for row in bench.half([*first.values()], half):
        numbers = [n for n in "12345678" if row[f"source{n}"]]
        answer, marks, done = "", [], 0
        for quote in _QUOTE.finditer(row["summary"]):
            answer += row["summary"][done : quote.start()]
            marks.append((len(answer), len(answer + quote[2]), numbers.index(quote[1])))
            answer, done = answer + quote[2], quote.end()
        passages = [{"title": row[f"title{n}"], "text": row[f"source{n}"]} for n in numbers]
        query = Query.of(passages, row["question"], answer + row["summary"][done:])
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
        query = Query.of(tuple(probe.text[a:b] for a, b in spans), probe.question, answer)
        batches[probe.text].append(Case(query, probe.group, ((0, len(answer), needle),)))
    return [*batches.values()]


def ragtruth(bench):
    """Every flagged reply, and a random share of the others."""
    batches, rng = defaultdict(list), random.Random(0)
    for row in bench.rows("ragtruth/qa_test.jsonl"):
        question, text = row["context"]["question"], row["context"]["passages"]
        passages = tuple(filter(None, map(str.strip, re.split(r"(?m)^passage \d:", text))))
        marks = tuple((span["start"], span["end"], None) for span in row["hall_info"])
        is_kept = rng.random() < bench.options.clean or bool(marks)
        batches[question] += [
            Case(Query.of(passages, question, row["output"]), question, marks)
        ] * is_kept
    return [cases for cases in bench.half([*batches.values()]) if cases]


def summedits(bench):
    """Five summaries of each document, the domains in turn. A false one is marked as a whole."""
    domains = []
    for name in ("news", "sales_email"):
        batches = defaultdict(list)
        for row in bench.rows(f"summedits/summedits_{name}.json"):
            query = Query.of(row["doc"], "Summarise the text.", row["summary"])
            marks = () if row["label"] else ((0, len(row["summary"]), None),)
            batches[row["doc"]].append(Case(query, row["doc"], marks))
        samples = [random.Random(0).sample(own, min(len(own), 5)) for own in batches.values()]
        domains.append(bench.half(samples))
    return [cases for pair in zip_longest(*domains) for cases in pair if cases]
