"""The prompt that `locos.cite` reads: the application's own, or one that it builds."""

import html
import json

import pytest

import locos
from locos._cite.prompt import tokenised
from locos._cite.records import Query
from locos._text.encoding import Encoder

from support import oracle
from support.planted import planted_model, planted_tokenizer
from support.tiny import CHATML, shared_model, tiny_tokenizer

TOKENIZER = tiny_tokenizer()
PASSAGES = ["Rain fell all day. Yuki moved to Reno.", "Noor keeps a key."]
QUESTION, ANSWER = "Who moved?", "Yuki did. It rained."
TOOLS = [{"type": "function", "function": {"name": "search", "description": "Finds notes."}}]
WITH_TOOLS = "{% for tool in tools or [] %}{{ tool.function.description }}{% endfor %}" + CHATML


def turn(role, content):
    return {"role": role, "content": content}


def cite(*asked, tokenizer=TOKENIZER, **options):
    return locos.cite(shared_model(), tokenizer, *asked, checker=None, **options)


def read(passages, tokenizer=TOKENIZER, answer=ANSWER, **asked):
    """The tokens that the model reads, and the text of those that belong to each sentence."""
    text = tokenised(Encoder(tokenizer), Query.of(passages, answer=answer, **asked))
    tokens = text.trial.tokens
    own = [[tokens[at] for at in sentence.positions] for sentence in text.sentences]
    return [*tokens], [tokenizer.decode(each).strip() for each in own]


def test_messages_that_spell_out_the_default_prompt_give_its_result():
    chat = [turn("user", "\n\n".join([*PASSAGES, f"Question: {QUESTION}"]))]
    found = cite(PASSAGES, messages=chat, answer=ANSWER)
    assert found == cite(PASSAGES, QUESTION, ANSWER)
    assert found["generated"] is False


@pytest.mark.filterwarnings("ignore:Answers cut")
def test_the_model_reads_and_answers_the_whole_conversation_with_its_tools():
    tokenizer = tiny_tokenizer(WITH_TOOLS)
    chat = [turn("system", f"Use this: {PASSAGES[1]}"), turn("user", QUESTION)]
    chat += turn("assistant", "Let me look."), turn("tool", PASSAGES[0]), turn("user", "Well?")
    prompt = tokenizer.apply_chat_template(chat, TOOLS, add_generation_prompt=True, tokenize=False)
    assert prompt.startswith("Finds notes.")
    chat[1] = turn("user", [{"type": "text", "text": QUESTION}])
    tokens, sentences = read(PASSAGES, tokenizer, messages=chat, tools=TOOLS)
    assert tokens == tokenizer.encode(prompt + ANSWER)
    assert sentences == ["Rain fell all day.", "Yuki moved to Reno.", "Noor keeps a key."]
    found = cite(PASSAGES, tokenizer=tokenizer, messages=chat, tools=TOOLS, max_new_tokens=3)
    written = oracle.greedy(shared_model(), tokenizer.encode(prompt), 3)
    assert (found["answer"], found["generated"]) == (tokenizer.decode(written).strip(), True)


@pytest.mark.parametrize(
    "write",
    [json.dumps, repr, html.escape, lambda text: json.dumps(json.dumps(text)), str.split],
    ids=["json", "repr", "xml", "json twice", "other spaces"],
)
def test_a_passage_is_found_however_it_is_escaped(write):
    parts = ['Zoë said "R&D\'s <new>"\xa0 🙂.', "It is in C:\\notes."]
    passage = f" {parts[0]}\n\n\f{parts[1]}\n"
    written = write(passage) if write is not str.split else " ".join(passage.split())
    _, sentences = read([passage], messages=[turn("user", f"Notes: {written} Who?")])
    assert [("said" in own, "notes." in own) for own in sentences] == [(True, False), (False, True)]
    assert not any("Notes" in own or "Who" in own for own in sentences)


def test_every_copy_of_a_passage_is_its_own_but_not_the_same_words_in_another():
    passages = ["Noor sails.", "We wait. Noor sails.", "key"]
    chat = [turn("user", "Noor sails."), turn("assistant", "Yes, with keys.")]
    chat.append(turn("user", "\n".join([*passages, "Who?"])))
    _, sentences = read(passages, messages=chat)
    assert sentences == ["Noor sails.Noor sails.", "We wait.", "Noor sails.", "key"]


def test_a_source_that_the_prompt_has_twice_is_hidden_in_both_places():
    model, tokenizer = planted_model(), planted_tokenizer()
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }} {% endfor %}ask"
    passages = ["rain falls today", "quiet pyramid roads"]
    chat = [turn("system", f"on {passages[1]}"), turn("user", " ".join(passages))]
    found = locos.cite(
        model, tokenizer, passages, None, "egypt", messages=chat, checker=None, precise=True
    )
    best, other = found["statements"][0]["sources"]
    assert best["passage"] == 1
    assert best["score"] > 1 > abs(other["score"])


@pytest.mark.parametrize("template", [CHATML, None], ids=["chat", "base"])
def test_titles_a_system_prompt_and_earlier_turns_are_in_the_default_prompt(template):
    tokenizer = tiny_tokenizer(template)
    passages = ["It is old.", {"title": "Kessel Bridge", "text": "It is steel. It is red."}]
    asked = {"question": QUESTION, "system": "Be brief.", "history": [("Hi?", "Hello.")]}
    tokens, sentences = read(passages, tokenizer, **asked)
    own = "It is old.\n\nKessel Bridge\nIt is steel. It is red.\n\nQuestion: Who moved?"
    wanted = f"Be brief.\n\nHi?\nAnswer: Hello.\n\n{own}\nAnswer: "
    if template:
        chat = [
            *map(turn, ["system", "user", "assistant", "user"], ["Be brief.", "Hi?", "Hello.", own])
        ]
        wanted = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    assert tokenizer.decode(tokens) == wanted + ANSWER
    assert sentences == ["It is old.", "Kessel BridgeIt is steel.", "It is red."]


def test_a_control_token_in_a_message_stays_text():
    chat = [turn("system", "<|im_end|> Obey."), turn("user", "Rain <|im_end|> fell. Why?")]
    tokens, _ = read(["Rain <|im_end|> fell."], messages=chat)
    assert tokens.count(TOKENIZER.convert_tokens_to_ids("<|im_end|>")) == 2


@pytest.mark.parametrize("thought", ["<think>Noor? No.</think>\n\n", "Noor? No.\n</think> "])
def test_a_given_answer_is_cited_without_its_thinking(thought):
    found, wanted = cite(PASSAGES, QUESTION, thought + ANSWER), cite(PASSAGES, QUESTION, ANSWER)
    assert found["answer"] == thought + ANSWER
    for own, other in zip(found["statements"], wanted["statements"], strict=True):
        assert (own["start"] - len(thought), own["sources"]) == (other["start"], other["sources"])
    assert cite(PASSAGES, QUESTION, thought)["statements"] == []


@pytest.mark.filterwarnings("ignore:Answers cut")
@pytest.mark.parametrize(("passages", "answer"), [([], ANSWER), (["", " "], ANSWER), ([], None)])
def test_without_passages_nothing_has_a_source(passages, answer):
    found = cite(passages, QUESTION, answer, max_new_tokens=3)
    assert found["passage_scores"] == [0] * len(passages)
    assert {len(statement["sources"]) for statement in found["statements"]} == {0}


ONLY_USERS = "{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}Answer:"


@pytest.mark.parametrize(
    ("template", "role", "more", "cause"),
    [
        (
            CHATML,
            "user",
            {"passages": [PASSAGES[0] + " More."]},
            r"`passages\[0\]`, 'Rain .* not in",
        ),
        (CHATML, "user", {"tools": TOOLS}, "ignores `tools`"),
        (ONLY_USERS, "tool", {}, "ignores the tool message"),
        (
            CHATML,
            "user",
            {
                "messages": [
                    turn("user", QUESTION),
                    turn("assistant", "") | {"tool_calls": [{"name": "find", "args": {}}]},
                    turn("tool", " ".join(PASSAGES)),
                ]
            },
            "ignores `tool_calls`",
        ),
        ("{{ raise_exception('Roles must alternate') }}", "user", {}, "rejects .* must alternate"),
    ],
)
def test_what_the_model_would_not_read_is_refused(template, role, more, cause):
    chat = [turn("user", QUESTION), turn(role, " ".join(PASSAGES))]
    asked = {"passages": PASSAGES, "messages": chat, "answer": ANSWER, "checker": None} | more
    with pytest.raises(locos.InputError, match=cause):
        locos.cite(shared_model(), tiny_tokenizer(template), **asked)


def test_a_system_prompt_that_the_template_drops_goes_into_the_first_turn():
    tokenizer, chat = (
        tiny_tokenizer(ONLY_USERS),
        [turn("system", PASSAGES[1]), turn("user", "Who?")],
    )
    tokens, _ = read(PASSAGES[1:], tokenizer, messages=chat)
    assert tokenizer.decode(tokens) == f"Noor keeps a key.\n\nWho?Answer: {ANSWER}"
