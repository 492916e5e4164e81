"""Where a reply ends, and why."""

import pytest

from locos._text.encoding import Encoder
from locos._text.probe import Probe
from locos._text.replies import ReplyRules, StopTest

from support.tiny import CHATML, EOS
from support.tokenizers import STYLES, small_tokenizer


def read(text, stop, answer="Noor", style="byte-level", limit=200, template=CHATML, **options):
    """What is kept of a text that the model would say, and why it stopped."""
    encoder = Encoder(small_tokenizer(style, template), **options)
    trial = encoder.encode(Probe("p", "It rained.", "Who?", (answer,), (), "g", rivals=("Omar",)))
    rules = ReplyRules(encoder, {encoder.tokenizer.eos_token_id}, limit, stop)
    test, said = StopTest(rules, trial), []
    for token in encoder.tokenizer(text + EOS).input_ids:
        said.append(token)
        if ending := test(token):
            return rules.text(trial, said), ending
    return None


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize(
    ("text", "answer", "kept", "ending"),
    [
        ("The holders are:\n\n1. Noor", "Noor", None, "end"),
        ("Elm Road\nNorth Vale", "Elm Road\nNorth Vale", None, "end"),
        ("They are:\n1. Noor\n2. Omar\n\nMore.", "Noor", "They are:\n1. Noor\n2. Omar", "line"),
        ("\n Noor\nOmar has the other.", "Noor", "Noor", "line"),
        ("Omar\nNoor", "Noor", "Omar", "line"),
        ("Lena\n\nQuestion: Who else?\nAnswer: Noor", "Noor", "Lena", "line"),
    ],
)
def test_on_a_users_probes_a_reply_is_read_on_to_its_answer(text, answer, kept, ending, style):
    assert read(text, "answer", answer, style) == (kept or text, ending)


@pytest.mark.parametrize(
    ("text", "answer", "kept"),
    [
        (" Lena\nQ: What does Noor keep?", "Noor", "Lena"),
        (" 9\npear=7 plum=4 fig=9", "4", "9"),
        (
            " The holders are:\n\n1. Lena\n2. Noor\nIt rained.\n",
            "Noor",
            "The holders are:\n\n1. Lena\n2. Noor",
        ),
        (" It is:\nLena\nNoor left.", "Noor", "It is:\nLena"),
        (" Elm Road\nNorth Vale\nIt rained.", "Elm Road\nNorth Vale", "Elm Road\nNorth Vale"),
    ],
)
def test_a_model_that_never_ends_its_turn_is_not_read_until_it_is_right(text, answer, kept):
    assert read(text, "answer", answer, template=None) == (kept, "line")


def test_the_papers_rule_ends_a_reply_at_its_first_line_break():
    assert read("\nThe holders are:\n\n1. Noor", "line") == ("The holders are:", "line")
    assert read("Noor\n\nQuestion: no", "never") == ("Noor\n\nQuestion: no", "end")


def test_each_limit_is_named(monkeypatch):
    monkeypatch.setattr("locos._text.replies.THINKING_TOKENS", 20)
    long = "the road " * 50
    assert read(long, "line", limit=5)[1] == "limit"
    assert read(f"<think>{long}", "line", limit=5, thinks=True) == ("", "thinking-limit")
    encoder = Encoder(small_tokenizer("byte-level"))
    trial = encoder.encode(Probe("p", "It rained.", None, ("Noor",), (), "g"))
    encoder.limit = len(trial.tokens) + 2
    assert ReplyRules(encoder, ()).ending(trial, [50, 50]) == "context-limit"


@pytest.mark.parametrize("stop", ["line", "answer", "never"])
def test_the_stop_test_decodes_each_token_a_bounded_number_of_times(stop, monkeypatch):
    decoded, decode = [], Encoder.decode

    def counting(encoder, tokens, **options):
        decoded.append(len(tokens))
        return decode(encoder, tokens, **options)

    monkeypatch.setattr(Encoder, "decode", counting)
    said = " the road" * 300 + ("" if stop == "line" else "\n") + " the road" * 300
    kept, ending = read(f"<think>{' a' * 500}</think>{said}", stop, limit=5000, thinks=True)
    assert (kept, ending) == (said.strip(), "end")
    assert sum(decoded) < 3 * 1800
