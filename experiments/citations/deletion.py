"""Does deleting the best sources hurt the reply? Beside ContextCite and leave-one-out."""

from collections import defaultdict
from dataclasses import astuple, replace
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import torch

import locos
from experiments.citations.bench import print_means
from experiments.citations.cases import hotpot
from experiments.citations.sources import rankings, top_heads
from locos._cite.records import Passage
from locos._cite.statements import tokenised
from locos._model.checks import verified

ABLATIONS = 64
REPLY_TOKENS = 24


def deletion_table(bench):
    heads, falls, groups = top_heads(bench), defaultdict(list), []
    for case, query in answered(bench):
        if (own := falls_by_method(bench, query, heads)) is None:
            break
        groups.append(case.group)
        for name, both in own.items():
            falls[name].append(both)
    for column, title in enumerate(["fall without the best 1", "without the best 3"]):
        print_means(title, {name: np.array(own)[:, column] for name, own in falls.items()}, groups)


def speed_table(bench):
    """The last column shows that sharing leaves ContextCite's scores as they were."""
    print("| tokens | cite | --precise | ContextCite | sharing | largest difference |")
    print("|--:" * 6 + "|")
    for _, query in answered(bench):
        ours = bench.stored(cite_seconds, query)
        theirs = [bench.stored(context_cite, query, shares) for shares in (False, True)]
        if not (ours and all(theirs)):
            return
        (published, shared), seconds = zip(*theirs, strict=True)
        times = " | ".join(f"{each:.1f} s" for each in (*ours, *seconds))
        size = len(tokenised(bench.encoder, query).trial.tokens)
        print(f"| {size} | {times} | {np.abs(np.subtract(published, shared)).max():.1e} |")


def answered(bench):
    for case, answer in bench.measured(replies, hotpot(bench)):
        if answer:
            yield case, replace(case.query, answer=answer)


def replies(bench, queries):
    cited = partial(locos.cite, bench.model, bench.encoder.tokenizer, max_new_tokens=REPLY_TOKENS)
    return [cited(query.texts, query.question)["answer"] for query in queries]


def falls_by_method(bench, query, heads):
    """The fall in the reply's log-probability without each method's best 1 and 3 sentences."""
    text = tokenised(bench.encoder, query)
    singly = bench.stored(logprobs, query, [[], *([n] for n in range(len(text.sentences)))])
    rival = bench.stored(context_cite, query, True)
    if not (by_statement := bench.stored(rankings, [query], heads, True)):
        return None
    sizes, whole = [len(positions) for _, positions in text.statements], singly[0]
    scores = {name: np.dot(sizes, each) for name, each in by_statement[0].items()}
    scores |= {"leave-one-out": whole - np.array(singly[1:]), "ContextCite": np.array(rival[0])}
    best = {name: np.argsort(-own, kind="stable")[:3].tolist() for name, own in scores.items()}
    if not (threes := bench.stored(logprobs, query, [*best.values()])):
        return None
    return {
        name: (whole - singly[1 + best[name][0]], whole - three)
        for name, three in zip(best, threes, strict=True)
    }


def logprobs(bench, query, deletions):
    """Of the reply, with the whole prompt read again without each list of sentences."""
    text = tokenised(bench.encoder, query)
    rests = (replace(query, passages=(Passage(without(text, gone) or "."),)) for gone in deletions)
    said = torch.tensor(text.trial.tokens[text.answer_start :])
    texts = [tokenised(bench.encoder, rest).trial.tokens for rest in rests]
    logits = reply_logits(bench.model, texts, len(said)).cpu()
    return logits.log_softmax(-1)[:, torch.arange(len(said)), said].sum(1).tolist()


def reply_logits(model, texts, said):
    """Those that predict each text's last tokens. What the texts begin with alike is read once."""
    distinct, found = [*dict.fromkeys(map(tuple, texts))], {}
    with verified(model) as engine:
        cache = engine.prefix_cache()
        for prefixes in cache.read([text[: -said - 1] for text in distinct], [0] * len(distinct)):
            own = [distinct[at] for at in prefixes]
            ends = [text[-said - 1 : -1] for text in own]
            _, logits = cache.extend([*prefixes.values()], ends, [said] * len(own))
            found.update(zip(own, logits, strict=True))
    return torch.stack([found[tuple(text)] for text in texts])


def without(text, deleted):
    passages = [*text.query.texts]
    for number, (start, end), _ in (text.sentences[n] for n in sorted(deleted, reverse=True)):
        passages[number] = (passages[number][:start] + passages[number][end:].lstrip()).rstrip()
    return "\n\n".join(filter(None, passages))


class Sharing:
    """Stands for the model in ContextCite, whose ablations often begin alike."""

    def __init__(self, model):
        self.model, self.device = model, model.device

    def __call__(self, input_ids, attention_mask, labels):
        texts = [
            ids[mask > 0].tolist() for ids, mask in zip(input_ids, attention_mask, strict=True)
        ]
        logits = reply_logits(self.model, texts, int((labels[0] >= 0).sum()))
        # The package drops the last row.
        return SimpleNamespace(logits=torch.nn.functional.pad(logits, (0, 0, 0, 1)))


def context_cite(bench, query, shares):
    """The package's scores and seconds, on our sentences, our prompt and the same reply."""
    # It would download a sentence splitter, which is not used.
    with patch("nltk.download"):
        from context_cite import ContextCiter
        from context_cite.context_partitioner import BaseContextPartitioner

    text, model, tokenizer = tokenised(bench.encoder, query), bench.model, bench.source.tokenizer()
    tokenizer.padding_side = "left"

    class Sentences(BaseContextPartitioner):
        num_sources = len(text.sentences)

        def split_context(self):
            pass

        def get_source(self, index):
            number, (start, end), _ = text.sentences[index]
            return query.texts[number][start:end]

        def get_context(self, mask=None):
            return without(text, [] if mask is None else np.flatnonzero(~mask))

    context, began = without(text, []), bench.clock()
    citer = ContextCiter(
        Sharing(model) if shares else model,
        tokenizer,
        context,
        query.question,
        num_ablations=ABLATIONS,
        batch_size=ABLATIONS if shares else 1 if model.device.type == "cpu" else 16,
        prompt_template="{context}\n\nQuestion: {query}",
        partitioner=Sentences(context),
    )
    # It has no argument for a reply, and writing one should not count in its time.
    citer._cache["output"] = citer._get_prompt_ids(return_prompt=True)[1] + query.answer
    assert citer._output_tokens["input_ids"] == [*text.trial.tokens], "The prompts differ."
    return citer.get_attributions(verbose=False).tolist(), bench.clock() - began


def cite_seconds(bench, query):
    asked, marks = (bench.model, bench.encoder.tokenizer, *astuple(query)), [bench.clock()]
    for precise in (False, True):
        locos.cite(*asked, precise=precise)
        marks.append(bench.clock())
    return np.diff(marks).tolist()
