"""Does deleting the best sources hurt the reply? Beside ContextCite."""

from collections import defaultdict
from types import SimpleNamespace
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import torch

import locos
from experiments.citations.bench import cell, print_means
from experiments.citations.cases import hotpot
from experiments.citations.sources import GRADIENT_ALONE, first_sources
from locos._cite.answers import sentences_of
from locos._cite.prompt import tokenised
from locos._cite.records import Query
from locos._model.checks import verified
from locos._stats import RESAMPLES
from locos._text.probe import Probe

ABLATIONS = 64
REPLY_TOKENS = 24


class Row(NamedTuple):
    passages: tuple
    question: str
    # The first sentence of the model's own reply.
    reply: str
    # Each sentence's passage, start and end.
    sentences: tuple

    @property
    def texts(self):
        return [self.passages[n][start:end] for n, start, end in self.sentences]

    def without(self, deleted):
        """The context, with the sentences of these indices cut out."""
        passages = [*self.passages]
        for n, start, end in (self.sentences[at] for at in sorted(deleted, reverse=True)):
            passages[n] = (passages[n][:start] + passages[n][end:].lstrip()).rstrip()
        return "\n\n".join(filter(None, passages))


def deletion_table(bench):
    falls, seconds, groups = defaultdict(list), [], []
    for group, row in answered(bench):
        theirs = bench.stored(context_cite, row)
        if not (ours := theirs and bench.stored(best_three, row)):
            break
        best = ours[0] | {"ContextCite": np.argsort(np.negative(theirs[0]), kind="stable").tolist()}
        deletions = [sorted(own[:count]) for own in best.values() for count in (1, 3)]
        if not (found := bench.stored(logprobs, row, [[], *deletions])):
            break
        for name, both in zip(best, np.reshape(found[1:], (-1, 2)), strict=True):
            falls[name].append(found[0] - both)
        groups.append(group)
        seconds.append((ours[1], theirs[1]))
    draws = np.random.default_rng(0).integers(len(groups), size=(RESAMPLES, len(groups)))
    for column, title in enumerate(["fall without the best 1", "without the best 3"]):
        values = {name: np.array(own)[:, column] for name, own in falls.items()}
        print_means(title, values, groups)
        rival = values.pop("ContextCite")
        for name, own in values.items():
            interval = np.percentile(own[draws].sum(1) / rival[draws].sum(1), [2.5, 97.5])
            print(f"{name} over ContextCite: {cell(own.sum() / rival.sum(), *interval)}")
    print("Seconds a row: cite {:.1f}, ContextCite {:.1f}".format(*np.mean(seconds, axis=0)))


def best_three(bench, row):
    """By method, indices into the sentences. Also the seconds that `cite` took."""
    query, found, marks = Query.of(row.passages, row.question, row.reply), {}, [bench.clock()]
    for name, settings in {"cite": {}, "the gradient alone": GRADIENT_ALONE}.items():
        (listed,) = first_sources(bench, [query], **settings)
        marks.append(bench.clock())
        found[name] = [
            row.sentences.index((s["passage"], s["start"], s["end"])) for s in listed[:3]
        ]
    return found, marks[1] - marks[0]


def logprobs(bench, row, deletions):
    """Of the reply, with the whole prompt read again without each list of sentences."""
    texts = [tokens_of(bench, row.without(gone), row.question, row.reply) for gone in deletions]
    size = len(
        tokenised(bench.encoder, Query.of(row.passages, row.question, row.reply)).answer_spans
    )
    logits = reply_logits(bench.model, texts, size).cpu()
    return logits.log_softmax(-1)[:, range(size), [*texts[0][-size:]]].sum(1).tolist()


def answered(bench):
    for (case,) in hotpot(bench)[: bench.options.questions]:
        passages, question = case.query.texts, case.query.question
        if (reply := bench.stored(own_reply, passages, question)) is None:
            return
        if reply:
            spans = [(n, *span) for n, text in enumerate(passages) for span in sentences_of(text)]
            yield case.group, Row(passages, question, reply, tuple(spans))


def own_reply(bench, passages, question):
    asked = bench.model, bench.encoder.tokenizer, passages, question
    statements = locos.cite(*asked, max_new_tokens=REPLY_TOKENS, checker=None)["statements"]
    return statements[0]["text"] if statements else ""


def tokens_of(bench, context, question, reply=""):
    return bench.encoder.encode(Probe("", context, question, (), (), "", reply=reply)).tokens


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


def context_cite(bench, row):
    """The package's scores and seconds, on our sentences, our prompt and the same reply."""
    # It would download a sentence splitter, which is not used.
    with patch("nltk.download"):
        from context_cite import ContextCiter
        from context_cite.context_partitioner import BaseContextPartitioner

    tokenizer = bench.source.tokenizer()
    tokenizer.padding_side = "left"

    class Sentences(BaseContextPartitioner):
        num_sources = len(row.sentences)

        def split_context(self):
            pass

        def get_source(self, index):
            return row.texts[index]

        def get_context(self, mask=None):
            return row.without([] if mask is None else np.flatnonzero(~mask))

    model, context, began = Sharing(bench.model), row.without([]), bench.clock()
    citer = ContextCiter(
        model,
        tokenizer,
        context,
        row.question,
        num_ablations=ABLATIONS,
        # More at once would share more, but hold more keys and logits.
        batch_size=ABLATIONS // 4,
        prompt_template="{context}\n\nQuestion: {query}",
        partitioner=Sentences(context),
    )
    # It has no argument for a reply, and writing one should not count in its time.
    citer._cache["output"] = citer._get_prompt_ids(return_prompt=True)[1] + row.reply
    ours = tokens_of(bench, context, row.question, row.reply)
    assert citer._output_tokens["input_ids"] == [*ours], "The prompts differ."
    return citer.get_attributions(verbose=False).tolist(), bench.clock() - began
