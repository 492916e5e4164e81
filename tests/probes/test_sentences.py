import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from locos._probes.sentences import sentence_spans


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


def test_a_blank_line_ends_a_sentence():
    assert sentence_spans("Title\r\n \r\nbody") == [(0, 5), (10, 14)]


@settings(derandomize=True, deadline=None)
@given(st.text('aA. !?"”\n。」字Mr3…'))
def test_spans_cover_all_but_whitespace_once(text):
    pieces = [text[start:end] for start, end in sentence_spans(text)]
    assert all(piece and piece == piece.strip() for piece in pieces)
    assert "".join("".join(pieces).split()) == "".join(text.split())
