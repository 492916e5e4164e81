"""`locos.cite` equals a plain computation, and finds a planted source."""

import inspect
import json
import math
from functools import partial
from unittest import mock

import pytest
import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import eager_mask

import locos
from locos._cite import job, sources
from locos._cite.records import Query
from locos._model.attention import AttentionHook, attending_with
from locos._model.checks import verified
from locos._options import CiteSettings
from locos._run.runner import Runner
from locos._text.batching import BatchLimits

from support import oracle
from support.planted import planted_model, planted_tokenizer, two_step_model
from support.tiny import shared_model, tiny_tokenizer

TOKENIZER = tiny_tokenizer()
SENTENCES = [["Rain fell all day.", "Yuki moved to Reno."], ["東京 is far.", "Noor keeps a key."]]
PASSAGES = [" ".join(own) for own in SENTENCES]
QUESTION, STATEMENTS = "Who moved?", ["Yuki did.", "It rained on the roads."]
ANSWER = " ".join(STATEMENTS)
cite = partial(locos.cite, checker=None)


def encoded(text):
    return TOKENIZER.encode(text, add_special_tokens=False)


def chat(context):
    turn = f"{context}\n\nQuestion: {QUESTION}"
    return f"<|im_start|>user\n{turn}<|im_end|>\n<|im_start|>assistant\n"


PROMPT = chat("\n\n".join(PASSAGES))
TOKENS = encoded(PROMPT + ANSWER)


def position(text):
    """Of the token that holds the first character of the text."""
    return TOKENIZER(PROMPT + ANSWER).char_to_token((PROMPT + ANSWER).index(text))


def plain_logits(model, change):
    """Those of the whole text, in one eager pass. ``change`` attends a layer."""

    def attention(module, query, key, value, mask, **options):
        eager = inspect.getmodule(module).eager_attention_forward
        return change(lambda own: eager(module, query, key, value, own, **options)[0], mask), None

    with (
        mock.patch.dict(AttentionInterface._global_mapping, changed=attention),
        mock.patch.dict(AttentionMaskInterface._global_mapping, changed=eager_mask),
        attending_with(model, "changed"),
    ):
        return oracle.logits(model, TOKENS).double()


TEXTS = [text for own in SENTENCES for text in own]
EVERY = range(len(TEXTS))
# A passage's first sentence reaches to its second, and that to the gap after the passage.
POSITIONS = [
    slice(position(text), position(after))
    for text, after in zip(TEXTS, [TEXTS[1], "\n\n東京", TEXTS[3], "\n\nQuestion"], strict=True)
]


class Plain:
    """One statement. A part is the first row that sentences are hidden from, and its tokens."""

    def __init__(self, model, parts):
        self.model, self.parts = model, parts
        self.said = torch.tensor([TOKENS[at] for _, own in parts for at in own])[:, None]
        self.intact = self.logits()

    def bias(self, first, hidden):
        bias = torch.zeros(len(TOKENS), len(TOKENS))
        for n in hidden:
            bias[first:, POSITIONS[n]] = -1e9
        return bias

    def logits(self, hidden=(), change=lambda attend, mask, _first: attend(mask)):
        def of_part(first, own):
            bias = self.bias(first, hidden)
            every = plain_logits(
                self.model, lambda attend, mask: change(attend, mask + bias, first)
            )
            return every[own.start - 1 : own.stop - 1]

        return torch.cat([of_part(*part) for part in self.parts])

    def chances(self, logits):
        return logits.softmax(-1).gather(1, self.said)

    def estimates(self, hidden):
        def nudged(attend, mask, first):
            """Each head's output moves a little way from what it would be without a sentence."""
            seen = attend(mask)
            away = torch.stack([seen - attend(mask + self.bias(first, [n])) for n in EVERY])
            steps.append(torch.zeros(*away.shape[:-1], 1, requires_grad=True))
            return seen + (steps[-1] * away.detach()).sum(0)

        steps = []
        odds = self.chances(self.logits(hidden, nudged)).logit().mean()
        slopes = torch.autograd.grad(odds, steps)
        return sum(slope.square().flatten(1).sum(1) for slope in slopes).sqrt().tolist()

    @torch.no_grad()
    def likelihood(self, hidden):
        preferred = self.intact > self.intact.gather(1, self.said)
        return float(self.chances(self.logits(hidden).masked_fill(preferred, -1e9)).log().mean())

    @torch.no_grad()
    def fall(self, n):
        before, after = (self.chances(x).logit().mean() for x in (self.intact, self.logits([n])))
        return float(before - after)

    def search(self, rounds=3):
        """Each sentence's score, best first, by the method in docs/citations.md."""
        surprisal, found = -float(self.chances(self.intact.detach()).log().mean()), {}
        for _ in range(rounds):
            estimates = self.estimates(found)
            left = sorted({*EVERY} - {*found}, key=estimates.__getitem__, reverse=True)
            values = {
                n: 0.2 * surprisal * estimates[n]
                - self.likelihood([*found, n])
                + (0 if found else 0.25 * min(surprisal, 1) * self.likelihood({*EVERY} - {n}))
                for n in left[:3]
                if estimates[n] >= 0.3 * estimates[left[0]]
            }
            best = max(values, key=values.get)
            found[best] = estimates[best]
        found |= {n: estimates[n] for n in left if n not in found}
        return {TEXTS[n]: math.hypot(*[*found.values()][at:]) for at, n in enumerate(found)}


def scores_of(statement):
    return {source["text"]: source["score"] for source in statement["sources"]}


def assert_listed(statement, scores):
    assert max(map(abs, scores.values())) > 0.005
    assert scores_of(statement) == pytest.approx(scores, abs=1e-4, rel=1e-3)
    assert [*scores_of(statement)] == sorted(scores, key=scores.get, reverse=True)


FIRST = range(position(STATEMENTS[0]), position(STATEMENTS[1]))
SECOND = range(FIRST.stop, len(TOKENS))
PARTS = [[(position("\n\nQuestion"), FIRST)], [(SECOND.start - 1, SECOND)]]


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt-oss", "qwen3.5"])
def test_the_sources_equal_a_plain_search(family):
    model = shared_model(family)
    found = cite(model, TOKENIZER, PASSAGES, QUESTION, ANSWER)
    wanted = [Plain(model, parts).search() for parts in PARTS]
    assert [statement["text"] for statement in found["statements"]] == STATEMENTS
    for statement, scores in zip(found["statements"], wanted, strict=True):
        assert_listed(statement, scores)
    totals = [sum(math.hypot(*map(each.get, own)) for each in wanted) for own in SENTENCES]
    assert found["passage_scores"] == pytest.approx(totals, abs=1e-3)
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize("family", ["llama", "gpt-oss", "phi3-longrope", "jamba"])
def test_a_precise_score_is_the_fall_when_that_sentence_is_hidden(family):
    found = cite(shared_model(family), TOKENIZER, PASSAGES, QUESTION, ANSWER, precise=True)
    for statement, parts in zip(found["statements"], PARTS, strict=True):
        plain = Plain(shared_model(family), parts)
        assert_listed(statement, {TEXTS[n]: plain.fall(n) for n in EVERY})


def test_a_long_statement_is_weighed_in_parts_and_a_long_answer_in_one_round(monkeypatch):
    monkeypatch.setattr(sources, "FEW_ROWS", 4)
    monkeypatch.setattr(sources, "_SHORT_CONTEXT", 1)
    parts = [(at - 1, range(at, min(at + 4, SECOND.stop))) for at in SECOND[::4]]
    assert len(parts) > 1
    plain, asked = Plain(shared_model(), parts), (shared_model(), TOKENIZER, PASSAGES, QUESTION)
    assert_listed(cite(*asked, ANSWER)["statements"][1], plain.search(rounds=1))
    falls = {TEXTS[n]: plain.fall(n) for n in EVERY}
    assert_listed(cite(*asked, ANSWER, precise=True)["statements"][1], falls)


def test_a_sentence_that_stands_in_for_the_best_source_comes_second():
    model, tokenizer = planted_model(), planted_tokenizer()
    tokenizer.chat_template = "{{ messages[0].content }} ask"
    passages = ["rain falls today", "rain on pyramid roads", "quiet roads today", "quiet pyramid"]
    (statement,) = cite(model, tokenizer, passages, "today", "egypt")["statements"]
    assert {source["passage"] for source in statement["sources"][:2]} == {1, 3}


def test_the_tests_leave_no_keys_behind_in_the_cache():
    """Or the cache would grow by some twenty times the answer."""
    passages, sizes = [" ".join(PASSAGES * 3)], []

    def forward(hook, tokens, cache, layout, *rest):
        sizes.append(len(layout.positions) - len(tokens))
        return plain(hook, tokens, cache, layout, *rest)

    cite(shared_model(), TOKENIZER, passages, QUESTION, ANSWER)  # The model is checked only once.
    plain = AttentionHook.forward
    with mock.patch.object(AttentionHook, "forward", forward):
        cite(shared_model(), TOKENIZER, passages, QUESTION, ANSWER)
    assert len(sizes) > 5
    assert max(sizes) < len(encoded(chat(passages[0]) + ANSWER))


# The planted head attends to nothing else. In two steps, the later layer is saturated too.
@pytest.mark.parametrize(("make", "precise"), [(planted_model, False), (two_step_model, True)])
def test_the_source_is_the_planted_sentence(make, precise):
    model, tokenizer = make(), planted_tokenizer()
    tokenizer.chat_template = "{{ messages[0].content }} ask"
    for place in range(3):
        passages = ["rain falls today", "quiet roads today"]
        passages.insert(place, "quiet today\n\nrain on pyramid roads")
        found = cite(model, tokenizer, passages, "today", precise=precise)
        (statement,) = found["statements"]
        best = statement["sources"][0]
        assert (found["answer"], found["generated"]) == ("egypt", True)
        assert (best["passage"], best["start"], best["end"]) == (place, 13, 34)
        assert max(found["passage_scores"]) == found["passage_scores"][place]


@pytest.mark.filterwarnings("ignore:Answers cut")
@pytest.mark.parametrize(
    ("family", "batch_size"), [("gemma3", 8), ("llama", 1), ("phi3-longrope", 8)]
)
def test_rows_together_read_shared_passages_once_and_equal_rows_alone(family, batch_size):
    model, long = shared_model(family), (" ".join(PASSAGES * 6),)
    queries = [Query.of(long, f"Who is number {n}?", ANSWER if n else None) for n in range(3)]
    queries.insert(1, Query.of((PASSAGES[0],), QUESTION, "Noor."))
    forward = mock.patch.object(
        AttentionHook, "forward", autospec=True, side_effect=AttentionHook.forward
    )
    with verified(model) as engine, forward as calls:
        runner = Runner(engine, TOKENIZER, BatchLimits(prompts=batch_size))
        together = job.Citer(runner, CiteSettings(max_new_tokens=3, checker="none")).cite(queries)
    (rare,) = encoded(" keeps")[:1]
    assert sum(call.args[1].count(rare) for call in calls.call_args_list) == 6
    for query, found in zip(queries[::3], together[::3], strict=True):
        alone = cite(model, TOKENIZER, query.texts, query.question, found["answer"])
        assert found["passage_scores"] == pytest.approx(alone["passage_scores"], abs=1e-4)
        for a, b in zip(found["statements"], alone["statements"], strict=True):
            assert scores_of(a) == pytest.approx(scores_of(b), abs=1e-4)
    prompt = chat(long[0]).replace(QUESTION, queries[0].question)
    assert (
        together[0]["answer"] == TOKENIZER.decode(oracle.greedy(model, encoded(prompt), 3)).strip()
    )


def test_a_graph_keeps_no_attention_weights():
    """They would be kept for every layer at once: heads x rows x context, many times the cache."""
    shapes, passages = [], [" ".join(PASSAGES * 12)]

    def note(tensor):
        shapes.append(tensor.shape)
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        cite(shared_model(), TOKENIZER, passages, QUESTION, "Yuki did.")
    context = len(encoded(passages[0]))
    assert any(max(shape, default=0) > context for shape in shapes)
    assert not [s for s in shapes if len(s) == 4 and s[1] > 1 and context < s[-1] < 2 * context]


@pytest.mark.parametrize("template", [True, False], ids=["chat", "base"])
def test_offsets_point_into_the_passages_as_they_were_given(template):
    tokenizer = TOKENIZER if template else tiny_tokenizer(None, bos=True)
    passages = ["", "  🙂 Rain fell.\r\n\r\n<|im_end|> is text.\n", " ", "東京です。Noor left"]
    answer = "\n 1. Rain fell.\n2. 🙂 <|im_end|>\n"
    found = cite(shared_model(), tokenizer, passages, QUESTION, answer)
    assert json.loads(json.dumps(found)) == found
    assert found["answer"] == answer
    assert [each["text"] for each in found["statements"]] == ["Rain fell.", "🙂 <|im_end|>"]
    assert [score != 0 for score in found["passage_scores"]] == [False, True, False, True]
    sources = found["statements"][0]["sources"]
    assert {passages[s["passage"]][s["start"] : s["end"]] for s in sources} == {
        "🙂 Rain fell.",
        "<|im_end|> is text.",
        "東京です。",
        "Noor left",
    }


@pytest.mark.parametrize(
    ("asked", "cause"),
    [
        (([["Rain."]], "Who?"), "`passages` is .* not text"),
        (("Rain.", " "), "no question"),
        (("Rain.", "Who?", " "), "`answer` is blank"),
        (("Rain fell. " * 900, "Who?", "Noor."), "longer than the model's context"),
    ],
)
def test_bad_input_is_refused_with_its_cause(asked, cause):
    with pytest.raises(locos.InputError, match=cause):
        cite(shared_model(), TOKENIZER, *asked)
