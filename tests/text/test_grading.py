import random
import unicodedata

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from locos._data.haystack import read_filler
from locos._text.probe import Probe
from locos._text.replies import gate_failure, is_correct, locate, rouge_l, stems
from locos._text.words import mentions, words

NFD_ZOE = unicodedata.normalize("NFD", "Zoë")


def asking(*answers, rivals=()):
    return Probe("p", "", "Who?", answers, (), "g", rivals=tuple(rivals))


@pytest.mark.parametrize(
    ("output", "answers", "span"),
    [
        ("It was yuki.", ["Yuki"], (7, 11)),
        ("Yukiko or Yuki", ["Yuki"], (10, 14)),
        ("Yukiko", ["Yuki"], (0, 4)),
        ("Bo, not Al", ["Al", "Bo"], (0, 2)),
        ("New York City", ["New York", "New York City"], (0, 13)),
        ("Große İzmir Straße", ["STRASSE"], (12, 18)),
        (f"{NFD_ZOE}, {NFD_ZOE}", ["ZOË"], (0, 4)),
        ("in  New\nYork", ["new york"], (4, 12)),
        ("答案是东京。", ["东京"], (3, 5)),
        ("1,2: it has 4,812 seats", ["4812"], (12, 17)),
        ("It has 4812.", ["4,812"], (7, 11)),
        ("Nobody", ["Yuki", ""], None),
    ],
)
def test_locate(output, answers, span):
    assert locate(output, answers) == span


@settings(derandomize=True, deadline=None)
@given(st.text("ßİﬁé\u0301 \n字😀…"), st.sampled_from(["Zoë", "Straße", "Юки", "ゆきが"]))
def test_locate_gives_offsets_into_the_output_as_given(before, answer):
    written = unicodedata.normalize("NFD", answer.upper())
    output = f"{before} {written}."
    assert locate(output, [answer]) == (len(before) + 1, len(output) - 1)


@pytest.mark.parametrize(
    ("output", "answer"),
    [("It was Zoë.", "Zoë"), ("Это Юки.", "юки"), ("是东京。", "东京"), ("ゆきさんです", "ゆき")],
)
def test_a_right_answer_in_any_script(output, answer):
    assert gate_failure(output, asking("other", answer)) is None
    assert is_correct(output, asking(answer))
    assert 0 < rouge_l(output, [answer]) < rouge_l(answer, ["other", answer]) == 1


@pytest.mark.parametrize(
    ("output", "answers", "reason"),
    [
        (" ", ["Yuki"], "empty"),
        ("Yukiko", ["Yuki"], "recall is 0.00"),
        ("北京", ["东京"], "recall is 0.50"),
        ("York, the new one", ["New York"], "not the answer as written"),
        ("York, the new one", ["New York", "Yo"], "not the answer as written"),
    ],
)
def test_gate_says_why_not(output, answers, reason):
    assert reason in gate_failure(output, asking(*answers))


@pytest.mark.parametrize(
    ("text", "phrase", "expected"),
    [
        ("YUKI’s hat", "Yuki", True),
        ("two foxes", "fox", True),
        ("the lamps", "lamp", True),
        ("l'Italie", "Italie", True),
        ("是Yuki吧", "Yuki", True),
        ("서울입니다", "서울", True),
        ("It is 3.", "3", True),
        ("in C++.", "c++", True),
        ("Yukiko", "Yuki", False),
        ("James", "Jam", False),
        ("as I don't", "A", False),
        ("I don't", "Don", False),
        ("Юкико", "Юки", False),
        (NFD_ZOE, "Zoe", False),
        ("3.5 35 1,3 0.3 -3 3s", "3", False),
        ("text", " ", False),
        ("1,234,567", "1234567", True),
        ("14,812 4,8120 4,812.5 48,12 0.4,812", "4812", False),
        ("1,000", "1", False),
    ],
)
def test_mentions(text, phrase, expected):
    assert mentions(text, [phrase]) is expected


@pytest.mark.parametrize(
    ("output", "answer", "rivals", "expected"),
    [
        ("It was Yuki.", "Yuki", ["Omar"], True),
        ("Yukiko", "Yuki", [], False),
        ("Omar, Yuki and Lena", "Yuki", ["Lena", "Omar"], False),
        ("New York", "New York", ["York"], True),
        ("New York or York", "New York", ["York"], False),
        ("New York", "York", ["New York"], False),
    ],
)
def test_is_correct(output, answer, rivals, expected):
    assert is_correct(output, asking(answer, rivals=rivals)) is expected


@pytest.mark.parametrize(("output", "answer"), [("4,812 seats", "4812"), ("4812 seats", "4,812")])
def test_the_gate_ignores_thousands_separators(output, answer):
    assert gate_failure(output, asking(answer)) is None


ascii_text = st.lists(
    st.sampled_from(["Running", "runs", "was", "flies", "3", "1990s", " ", "_", "'s "])
    | st.characters(max_codepoint=127)
).map("".join)


@settings(derandomize=True, deadline=None)
@given(ascii_text, ascii_text)
def test_rouge_l_equals_the_reference_on_ascii(output, answer):
    from rouge_score.rouge_scorer import RougeScorer

    reference = RougeScorer(["rougeL"], use_stemmer=True).score(answer, output)["rougeL"]
    assert rouge_l(output, [answer]) == reference.fmeasure


def test_stems_equal_those_of_nltk():
    from nltk.stem.porter import PorterStemmer

    parts = (
        "a e y l s b t w ed ing ies ied eed alli logi ational ion ement ness ful bli at iz ous ic"
    )
    draw = random.Random(0)
    made_up = ["".join(draw.choices(parts.split(), k=draw.randint(1, 5))) for _ in range(3000)]
    real = words(" ".join(map(" ".join, read_filler(None))) + " skies dying news outings succeed")
    long = [word for word in {*made_up, *real} if len(word) > 3]
    assert stems(" ".join(long)) == list(map(PorterStemmer().stem, long))
