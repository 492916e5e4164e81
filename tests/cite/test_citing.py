"""`locos.cite` equals a plain computation, and finds a planted source."""

import inspect
import json
import math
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


def plain_odds(model, tokens, change=lambda attend, mask: attend(mask)):
    """The log-odds of all tokens but the first, in one eager pass. ``change`` attends a layer."""

    def attention(module, query, key, value, mask, **options):
        eager = inspect.getmodule(module).eager_attention_forward
        return change(lambda own: eager(module, query, key, value, own, **options)[0], mask), None

    with (
        mock.patch.dict(AttentionInterface._global_mapping, changed=attention),
        mock.patch.dict(AttentionMaskInterface._global_mapping, changed=eager_mask),
        attending_with(model, "changed"),
    ):
        chances = oracle.logits(model, tokens).double().softmax(-1)
    return chances[range(len(tokens) - 1), tokens[1:]].logit()


def plain_scores(model, parts, precise):
    """By sentence. A part is the first row that it is hidden from, and its tokens' positions."""
    sentences = [text for own in SENTENCES for text in own]
    edges = [*map(position, sentences), position("\n\nQuestion")]
    size = sum(len(own) for _, own in parts)

    def of_part(first, own):
        hiding = torch.zeros(4, len(TOKENS), len(TOKENS))
        for n in range(4):
            hiding[n, first:, edges[n] : edges[n + 1]] = -1e9

        def odds(change):
            return plain_odds(model, TOKENS, change)[own.start - 1 : own.stop - 1].sum() / size

        def nudged(attend, mask):
            """Each head's output moves a little way from what it would be without a sentence."""
            seen = attend(mask)
            away = torch.stack([(seen - attend(mask + bias)).detach() for bias in hiding])
            steps.append(torch.zeros(*away.shape[:-1], 1, requires_grad=True))
            return seen + (steps[-1] * away).sum(0)

        steps = []
        if not precise:
            slopes = torch.autograd.grad(odds(nudged), steps)
            return sum(slope.square().flatten(1).sum(1) for slope in slopes)
        with torch.no_grad():
            hidden = [odds(lambda attend, mask, bias=bias: attend(mask + bias)) for bias in hiding]
            return odds(nudged) - torch.stack(hidden)

    scores = sum(of_part(*part) for part in parts) ** (1 if precise else 0.5)
    return dict(zip(sentences, scores.tolist(), strict=True))


def scores_of(statement):
    return {source["text"]: source["score"] for source in statement["sources"]}


FIRST = range(position(STATEMENTS[0]), position(STATEMENTS[1]))
SECOND = range(FIRST.stop, len(TOKENS))
PARTS = [[(position("\n\nQuestion"), FIRST)], [(SECOND.start - 1, SECOND)]]


@pytest.mark.parametrize(
    ("family", "precise"),
    [(family, False) for family in ("llama", "gemma2", "gpt-oss", "qwen3.5")]
    + [(family, True) for family in ("llama", "gpt-oss", "phi3-longrope")],
)
def test_the_scores_equal_a_plain_computation(family, precise):
    model = shared_model(family)
    found = locos.cite(model, TOKENIZER, PASSAGES, QUESTION, ANSWER, precise=precise)
    wanted = [plain_scores(model, parts, precise) for parts in PARTS]
    assert [statement["text"] for statement in found["statements"]] == STATEMENTS
    for statement, scores in zip(found["statements"], wanted, strict=True):
        assert max(map(abs, scores.values())) > 0.005
        assert scores_of(statement) == pytest.approx(scores, abs=1e-4, rel=1e-3)
        assert [*scores_of(statement)] == sorted(scores, key=scores.get, reverse=True)
    estimates = [plain_scores(model, parts, False) for parts in PARTS] if precise else wanted
    totals = [sum(math.hypot(*map(each.get, own)) for each in estimates) for own in SENTENCES]
    assert found["passage_scores"] == pytest.approx(totals, abs=1e-3)
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize("precise", [False, True], ids=["estimate", "precise"])
def test_a_long_statement_is_weighed_in_parts(precise, monkeypatch):
    monkeypatch.setattr(sources, "FEW_ROWS", 4)
    found = locos.cite(shared_model(), TOKENIZER, PASSAGES, QUESTION, ANSWER, precise=precise)
    parts = [(at - 1, range(at, min(at + 4, SECOND.stop))) for at in SECOND[::4]]
    assert len(parts) > 1
    wanted = plain_scores(shared_model(), parts, precise)
    assert scores_of(found["statements"][1]) == pytest.approx(wanted, abs=1e-4)


@pytest.mark.parametrize("family", ["gemma3", "jamba"])
def test_support_is_given_the_plain_odds_with_and_without_the_passages(family, monkeypatch):
    # The answer then takes several forward calls.
    for module in (job, sources):
        monkeypatch.setattr(module, "chunk_size", lambda _hook: 14)
    model, said = shared_model(family), TOKENS[FIRST.start :]
    with mock.patch.object(job, "support", wraps=job.support) as support:
        locos.cite(model, TOKENIZER, PASSAGES, QUESTION, ANSWER)
    for found, prompt in zip(support.call_args.args[1:], (PROMPT, chat("")), strict=True):
        with torch.no_grad():
            wanted = plain_odds(model, encoded(prompt) + said)[-len(said) :]
        assert found == pytest.approx(wanted.tolist(), abs=1e-3)


# The planted head attends to nothing else. In two steps, the later layer is saturated too.
@pytest.mark.parametrize(("make", "precise"), [(planted_model, False), (two_step_model, True)])
def test_the_source_is_the_planted_sentence_and_a_wrong_one_gives_no_support(make, precise):
    model, tokenizer = make(), planted_tokenizer()
    tokenizer.chat_template = "{{ messages[0].content }} ask"
    for place in range(3):
        passages = ["rain falls today", "quiet roads today"]
        passages.insert(place, "quiet today\n\nrain on pyramid roads")
        found = locos.cite(model, tokenizer, passages, "today", precise=precise)
        (statement,) = found["statements"]
        best = statement["sources"][0]
        assert (found["answer"], statement["supported"]) == ("egypt", True)
        assert (best["passage"], best["start"], best["end"]) == (place, 13, 34)
        assert max(found["passage_scores"]) == found["passage_scores"][place]
    (wrong,) = locos.cite(model, tokenizer, passages, "today", "china")["statements"]
    assert wrong["sources"]
    assert not wrong["supported"]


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
        together = job.Citer(runner, CiteSettings(max_new_tokens=3)).cite(queries)
    (rare,) = encoded(" keeps")[:1]
    assert sum(call.args[1].count(rare) for call in calls.call_args_list) == 6
    for query, found in zip(queries[::3], together[::3], strict=True):
        alone = locos.cite(model, TOKENIZER, query.texts, query.question, found["answer"])
        assert found["passage_scores"] == pytest.approx(alone["passage_scores"], abs=1e-4)
        for a, b in zip(found["statements"], alone["statements"], strict=True):
            assert a["support"] == pytest.approx(b["support"], abs=1e-4)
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
        locos.cite(shared_model(), TOKENIZER, passages, QUESTION, "Yuki did.")
    context = len(encoded(passages[0]))
    assert any(max(shape, default=0) > context for shape in shapes)
    assert not [s for s in shapes if len(s) == 4 and s[1] > 1 and context < s[-1] < 2 * context]


@pytest.mark.parametrize("template", [True, False], ids=["chat", "base"])
def test_offsets_point_into_the_passages_as_they_were_given(template):
    tokenizer = TOKENIZER if template else tiny_tokenizer(None, bos=True)
    passages = ["", "  🙂 Rain fell.\r\n\r\n<|im_end|> is text.\n", " ", "東京です。Noor left"]
    answer = "\n 1. Rain fell.\n2. 🙂 <|im_end|>\n"
    found = locos.cite(shared_model(), tokenizer, passages, QUESTION, answer)
    assert json.loads(json.dumps(found)) == found
    assert found["answer"] == answer
    assert [each["text"] for each in found["statements"]] == ["1. Rain fell.", "2. 🙂 <|im_end|>"]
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
        (([], "Who?"), "no passages"),
        (([["Rain."]], "Who?"), "`passages` is .* not text"),
        (("Rain.", " "), "no question"),
        (("Rain.", "Who?", " "), "`answer` is blank"),
        (("Rain fell. " * 900, "Who?", "Noor."), "longer than the model's context"),
    ],
)
def test_bad_input_is_refused_with_its_cause(asked, cause):
    with pytest.raises(locos.InputError, match=cause):
        locos.cite(shared_model(), TOKENIZER, *asked)
