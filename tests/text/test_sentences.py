import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from locos._text.words import sentence_spans


@pytest.mark.parametrize(
    "sentences",
    [
        ["It rained.", "Did it?", "Yes!"],
        ["Mr. Li met Dr. J. R. Hart at No. 5.", "So did I.", "No.", "It was 3.5 km."],
        ['She said "Go."', "(He went.)", "“Why?” he asked."],
        ["Wait... what?", "Well…", "Fine."],
        ["A line that is\nwrapped by hand.", "Next."],
        ["« Où est-il ? »", "Élise le sait."],
        ["— Да! — сказал он.", "Он жил в г. Омске в 1990 г.", "Всё."],
    ],
)
def test_spaced_scripts(sentences):
    text = f" {'  '.join(sentences)}\n"
    assert [text[start:end] for start, end in sentence_spans(text)] == sentences


def test_cjk_needs_no_space():
    sentences = ["他来了。", "“好吗？”", "「行こう。」と言った。", "真的!", "是"]
    text = "".join(sentences)
    assert [text[start:end] for start, end in sentence_spans(text)] == sentences


@pytest.mark.parametrize(
    "lines",
    [
        ["- gate key: Omar", "- shed key: Noor", "- safe key: Lena"],
        ["The keys are kept so:", "1. Omar has the gate.", "2. Noor has the\n   shed key."],
        ['{"key": "gate", "note": "Ask. He is in."}', '{"key": "shed", "who": "Noor"}'],
        ["2024-05-01 10:00:01 INFO opened. Done.", "2024-05-01 10:00:02 WARN shut"],
        ["def key(door):", 'return {"gate": "Omar"}[door]', "print(key(1))"],
        ["gate: Omar", "shed: Noor.", "safe: Lena"],
        ["door,keeper", "gate,Omar", "shed,Noor"],
        ["Keys", "Omar has kept the key to the gate for years."],
        ["It was kept by\nOmar, who said: it is\n- I think - mine."],
        ["He breathed O\n2.", "Then he left."],
        ["She turned to\nhim and said:"],
        ["他把钥匙交给\n了小王。"],
    ],
)
def test_a_line_ends_a_sentence_except_in_wrapped_prose(lines):
    text = "\n".join(lines)
    for written in (text, text.replace("\n", "\r\n")):
        found = [written[start:end].replace("\r", "") for start, end in sentence_spans(written)]
        assert found == lines


def test_a_blank_line_ends_a_sentence():
    assert sentence_spans("Title\r\n \r\nbody") == [(0, 5), (10, 14)]


@settings(derandomize=True, deadline=None)
@given(st.text('aA. !?"”\n。」字Mr3…'))
def test_spans_cover_all_but_whitespace_once(text):
    pieces = [text[start:end] for start, end in sentence_spans(text)]
    assert all(piece and piece == piece.strip() for piece in pieces)
    assert "".join("".join(pieces).split()) == "".join(text.split())
