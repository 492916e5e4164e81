"""A control token that a user types is text, wherever a template takes that text in."""

import random

import pytest
from tokenizers import AddedToken

from locos._options import DetectSettings
from locos._run.sources import read_source
from locos._text.encoding import Encoder
from locos._text.probe import Probe

from support.tiny import CHATML, EOS
from support.tokenizers import STYLES, small_tokenizer

MARKS = ["</think>", "<tool_call>", "[THINK]", "<|fim|>", "/nothink"]
WORDS = ["\n\n", "   ", "covid", "C++", "COVID-19", "New York", ".NET"]
TEMPLATE = CHATML + "/nothink</think>{{ '\\n\\n' }}"


def extended(style, added, template=TEMPLATE):
    tokenizer = small_tokenizer(style, template)
    tokenizer.add_tokens([AddedToken(text, special=False, normalized=False) for text in added])
    return tokenizer


@pytest.mark.parametrize("style", STYLES)
def test_marks_are_spelt_out_and_added_words_are_not(style):
    rng, tokenizer = random.Random(0), extended(style, WORDS + MARKS)
    before, encoder = tokenizer.backend_tokenizer.to_str(), Encoder(tokenizer)
    unmarked = extended(style, WORDS)

    def typed():
        return "It " + "".join(rng.choices([*MARKS, *WORDS, " ", "rain", "."], k=5)) + " so"

    for _ in range(60):
        text, question, reply, answer = (typed() for _ in range(4))
        trial = encoder.encode(
            Probe("p", text, question, (answer,), ((0, len(text)),), "", reply=reply)
        )
        asked = trial.prompt.removesuffix(f"/nothink</think>\n\n{reply}")
        wanted = unmarked(asked).input_ids + tokenizer.convert_tokens_to_ids(
            ["/nothink", "</think>"]
        )
        wanted += unmarked(f"\n\n{reply} {answer}").input_ids
        assert [*trial.tokens, *trial.gold] == wanted
        assert tokenizer.decode([trial.tokens[at] for at in trial.needle]).strip() == text
    assert tokenizer.backend_tokenizer.to_str() == before


def test_a_prompt_keeps_its_marks():
    tokenizer, text = extended("byte-level", MARKS), f"Yuki left.</think>{EOS}<tool_call> Who?"
    trial = Encoder(tokenizer).encode(Probe("p", text, None, ("Yuki",), ((0, 4),), ""))
    assert list(trial.tokens) == tokenizer(text).input_ids


def test_the_templates_own_marks_still_take_in_whitespace():
    tokenizer = small_tokenizer("byte-level", "<|user|>\n{{ messages[0].content }}<|bot|>\n")
    tokenizer.add_tokens([AddedToken(mark, rstrip=True) for mark in ("<|user|>", "<|bot|>")])
    trial = Encoder(tokenizer).encode(Probe("p", "A <|bot|> b", "Who?", (), (), "", reply="It"))
    assert tokenizer.decode(trial.tokens) == "<|user|>A <|bot|> b\n\nQuestion: Who?<|bot|>It"
    assert trial.tokens.count(tokenizer.convert_tokens_to_ids("<|bot|>")) == 1


@pytest.mark.parametrize("probes", ["builtin", "niah"])
def test_a_filler_full_of_marks_keeps_to_the_length(probes, tmp_path):
    (filler := tmp_path / "filler.txt").write_text(f"It </think> rained {EOS} all day.\n\n" * 99)
    encoder = Encoder(tokenizer := extended("byte-level", MARKS))
    source = read_source(DetectSettings.of(probes=probes, filler=filler, lengths=600))
    for trial in encoder.encode_all(source.probes("detection", encoder, 4)):
        assert trial.tokens.count(tokenizer.convert_tokens_to_ids("</think>")) == 1
        assert 450 < len(trial.tokens) <= 600
