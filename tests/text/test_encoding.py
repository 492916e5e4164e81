"""From character spans to token positions, and back from output tokens to the answer."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from locos import InputError
from locos._data.files import read_probes
from locos._text.batching import BatchLimits, make_batches, unique_tokens
from locos._text.encoding import Encoder
from locos._text.probe import Probe
from locos._text.replies import ReplyRules, locate

from support.tiny import BOS, CHATML, EOS, tiny_tokenizer
from support.tokenizers import INST, STYLES, small_tokenizer

TEMPLATES = {
    "plain": CHATML,
    "writes its own BOS": "{{ bos_token }}" + CHATML,
    "trims": CHATML.replace("message.content", "message.content | trim"),
    "none": None,
}
ENCODERS = {name: Encoder(tiny_tokenizer(text, bos=True)) for name, text in TEMPLATES.items()}
TEXT = st.text("ab Zé.\nЖя東京の🙂", max_size=30)


def probe(before, evidence, after, question="Who?", answer="Yuki"):
    span = len(before), len(before) + len(evidence)
    return Probe("p", before + evidence + after, question, (answer,), (span,), "g")


@settings(derandomize=True, deadline=None, max_examples=200)
@given(TEXT, TEXT.map(str.strip).filter(bool), TEXT, st.sampled_from(list(ENCODERS)), st.booleans())
def test_the_needle_is_the_fewest_tokens_that_hold_the_evidence(
    before, evidence, after, template, verbatim
):
    encoder = ENCODERS[template]
    trial = encoder.encode(probe(before, evidence, after, None if verbatim else "Who?"))
    ((start, end),) = trial.evidence
    assert trial.prompt[start:end] == evidence

    # A byte-level token's name has one character for each of its bytes.
    sizes = [len(name) for name in encoder.tokenizer.convert_ids_to_tokens(list(trial.tokens))]
    first, last = (len(trial.prompt[:at].encode()) for at in (start, end))
    overlapping = [
        i for i in range(len(sizes)) if sum(sizes[:i]) < last and sum(sizes[: i + 1]) > first
    ]
    assert list(trial.needle) == overlapping


@pytest.mark.parametrize("template", TEMPLATES)
def test_a_templated_prompt_has_exactly_one_bos_and_its_span_decodes_to_the_needle(template):
    encoder = ENCODERS[template]
    trial = encoder.encode(probe("  Rain fell. ", "Yuki moved to Reno.", " It stopped.\n"))
    bos = encoder.tokenizer.bos_token_id
    assert (trial.tokens[0], trial.tokens.count(bos)) == (bos, 1)
    decode = encoder.tokenizer.decode
    assert decode([trial.tokens[j] for j in trial.needle]) == " Yuki moved to Reno."
    assert decode(trial.tokens[: trial.context]).endswith("It stopped.")


def test_a_verbatim_prompt_is_tokenised_exactly_as_written():
    encoder = ENCODERS["plain"]
    trial = encoder.encode(probe(" Rain. ", "Yuki", f" left.{EOS} ", question=None))
    assert encoder.tokenizer.decode(trial.tokens) == f" Rain. Yuki left.{EOS} "
    assert encoder.tokenizer.eos_token_id in trial.tokens


def test_control_tokens_in_a_context_stay_text():
    encoder = ENCODERS["plain"]
    trial = encoder.encode(probe(f"Type {BOS} or {EOS}. ", "Yuki left.", ""))
    tokenizer = encoder.tokenizer
    assert trial.tokens.count(tokenizer.bos_token_id) == 1
    assert trial.tokens.count(tokenizer.eos_token_id) == 1
    assert tokenizer.decode([trial.tokens[j] for j in trial.needle]) == " Yuki left."


@pytest.mark.parametrize(
    ("ending", "gold"),
    [("is", " Yuki"), ("is\n", "Yuki"), ("は", "Yuki"), ("，", "Yuki"), (EOS, "Yuki")],
)
def test_the_gold_is_spaced_as_it_would_follow_the_prompt(ending, gold):
    encoder = ENCODERS["plain"]
    trial = encoder.encode(probe("", "Yuki left.", f" It {ending}", question=None))
    assert encoder.tokenizer.decode(trial.gold) == gold


def test_a_template_that_prints_the_date_gives_the_same_prompt_every_day():
    encoder = Encoder(tiny_tokenizer("{{ strftime_now('%Y-%m-%d') }}" + CHATML))
    assert encoder.encode(probe("", "Yuki left.", "")).prompt.startswith("2025-01-01")


def test_a_prompt_beyond_the_context_is_refused_and_never_truncated():
    encoder = Encoder(tiny_tokenizer(), limit=40)
    with pytest.raises(InputError, match=r"1 of 2 prompts.*context of 40 tokens"):
        encoder.encode_all([probe("", "Yuki left.", ""), probe("Rain. " * 40, "Yuki left.", "")])


@pytest.mark.parametrize(
    ("before", "answer", "after"),
    [
        ("It was", " Yuki", ", of course."),
        ("C'est", " Zoë", "."),
        ("Это", " Москва", "!"),
        ("答案是", "北京", "。"),
        ("答えは", "東京", "です"),
    ],
)
def test_answer_steps_are_all_the_tokens_of_the_answer_even_of_split_characters(
    before, answer, after
):
    encoder = ENCODERS["plain"]
    pieces = [
        encoder.tokenizer.encode(t, add_special_tokens=False) for t in (before, answer, after)
    ]
    reply = ReplyRules(encoder, ()).supplied([token for piece in pieces for token in piece])
    steps = reply.steps(locate(reply.text, [answer.strip()]))
    assert encoder.tokenizer.decode([reply.tokens[i] for i in steps]).strip() == answer.strip()


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 3), st.integers(1, 1500), st.integers(0, 9)), max_size=40))
def test_packs_hold_every_prompt_once_within_their_budget(shapes):
    prompts = [(context,) * length + (question,) * 20 for context, length, question in shapes]
    batches = make_batches(prompts, BatchLimits())
    assert sorted(index for members in batches for index in members) == list(range(len(prompts)))
    for members in batches:
        held = [prompts[index] for index in members]
        assert unique_tokens(held) <= max(map(len, held)) + BatchLimits().tokens


@pytest.mark.parametrize(("shown", "gold"), [("key=Omar", "Omar"), ("key= Omar", " Omar")])
def test_an_answer_follows_a_sign_as_it_does_in_the_prompt(shown, gold):
    tokenizer = tiny_tokenizer()
    row = {"prompt": f"{shown}; key=", "answer": "Omar", "evidence": shown}
    (trial,) = Encoder(tokenizer).encode_all(read_probes([row]))
    assert tokenizer.decode(trial.gold) == gold


SMALL = [
    Encoder(small_tokenizer(style, template, bos))
    for style in STYLES
    for template in (None, CHATML, INST)
    for bos in (False, True)
]
PIECES = [
    "It",
    "rained",
    "the",
    "road",
    "Noor",
    "key",
    "4",
    "12",
    " ",
    " ",
    "  ",
    "\n",
    "\n\n",
    *':="{.-',
]
WORDS = st.lists(st.sampled_from(PIECES), max_size=12).map("".join)
SOME_WORDS = WORDS.map(str.strip).filter(bool)


@settings(derandomize=True, deadline=None, max_examples=400)
@given(st.sampled_from(SMALL), st.integers(0, 30), WORDS, WORDS, SOME_WORDS, st.booleans())
def test_prompt_reply_and_answer_get_the_tokens_of_the_joined_text(
    encoder, length, ending, reply, answer, verbatim
):
    asked = probe(
        "It rained. " * length, "Noor left.", ending, None if verbatim else "Who?", answer
    )
    trial, tokenizer = encoder.encode(replace(asked, reply=reply)), encoder.tokenizer
    text, adds_bos = trial.prompt, False
    # A template that writes BOS itself is tokenised as apply_chat_template does.
    if not verbatim and tokenizer.chat_template != INST:
        text, adds_bos = text.removeprefix(BOS), True

    def tokens(more):
        return tuple(tokenizer(text + more, add_special_tokens=adds_bos).input_ids)

    assert text.endswith(reply)
    assert trial.tokens == tokens("")
    joined = trial.forcing.tokens + trial.gold
    assert joined == tokens(answer) or (joined == tokens(f" {answer}") and not text[-1].isspace())
    assert tokenizer.decode(trial.gold).endswith(answer)
    assert max(trial.forcing.needle) < len(trial.forcing.tokens)


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize(
    ("ending", "space"),
    [
        *(
            (end, "")
            for end in ("Answer: ", '{"who": "', '{"who":"', "key=", "<b>", "is $", "is '")
        ),
        *((end, " ") for end in ("Answer:", "It is", 'He said "go"', "2 + 2 =", "**Answer:**")),
    ],
)
def test_a_space_is_put_only_where_prose_needs_one(style, ending, space):
    tokenizer = small_tokenizer(style)
    trial = Encoder(tokenizer).encode(probe("", "Yuki left.", f"\n{ending}", None, "Noor")).forcing
    assert [*trial.tokens, *trial.gold] == tokenizer(f"Yuki left.\n{ending}{space}Noor").input_ids


def test_bos_does_not_take_the_space_from_the_first_word():
    tokenizer = small_tokenizer("sentencepiece", bos=True)
    trial = Encoder(tokenizer).encode(probe("", "It rained.", ""))
    assert tokenizer.convert_ids_to_tokens(trial.tokens[:2]) == [BOS, "▁It"]


@pytest.mark.parametrize("template", [None, CHATML, INST], ids=["none", "chatml", "inst"])
def test_a_control_token_in_a_users_text_adds_no_space_around_it(template):
    tokenizer = small_tokenizer("sentencepiece", template, bos=True)
    asked = replace(probe(f"Type {EOS} now. ", "Yuki left.", "", answer=f"x{EOS}"), reply=f"A{BOS}")
    trial = Encoder(tokenizer).encode(asked)
    spelt = "".join(tokenizer.convert_ids_to_tokens([*trial.tokens, *trial.gold])).replace("▁", " ")
    wanted = trial.prompt if template else trial.prompt.replace(BOS, f"{BOS} ", 1)
    assert spelt == f"{wanted}x{EOS}"
    assert trial.tokens.count(tokenizer.bos_token_id) == 1
    assert tokenizer.eos_token_id not in trial.gold
