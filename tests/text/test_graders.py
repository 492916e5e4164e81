import pytest

from locos._data.tasks import choice, contains, contains_all, exact, next_line, overlaps, tagged
from locos._text.probe import Probe
from locos._text.replies import is_correct


@pytest.mark.parametrize(
    ("grade", "reply", "answers", "correct"),
    [
        (exact, " france.\n", ["France"], True),
        (exact, "U.S.", ["United States", "U.S."], True),
        (exact, "It is France", ["France"], False),
        (exact, "**France**.", ["France"], True),
        (exact, "France. It lies on the", ["France"], True),
        (exact, "**-5**", ["5"], False),
        (exact, "-5", ["5"], False),
        (exact, "15", ["5"], False),
        (exact, "", ["5"], False),
        (contains, "It was “the  Beatles”!", ["The Beatles"], True),
        (contains, "US", ["United States", "U.S."], True),
        (contains, "the garden", ["kitchen"], False),
        (contains, "the garden", ["?", "The"], False),
        (contains, "A", ["a"], True),
        (tagged, "<answer>office</answer> No:\n<ANSWER>\nthe garden\n</ANSWER>", ["garden"], True),
        (tagged, "<answer>garden</answer> No: <answer>office</answer>", ["garden"], False),
        (tagged, "I use <answer> tags. Not the garden. <answer>hall</answer>", ["garden"], False),
        (tagged, "Let me see.\nThe garden.", ["garden"], True),
        (tagged, "<answer>garden", ["garden"], True),
        (tagged, "The hall.", ["garden"], False),
        (contains_all, "12 and 7", ["7", "12"], True),
        (contains_all, "12", ["7", "12"], False),
        (overlaps, "It was in Paris, I believe.", ["Paris"], True),
        (overlaps, "John Smith", ["John A. P. Smith"], True),
        (overlaps, "John Doe", ["John Smith"], False),
        (overlaps, "not known", ["no"], False),
        (next_line, "\n```py\n# add\n  x = a+b\ny = 1", ["x = a + b"], True),
        (next_line, "y = 1\nx = a + b", ["x = a + b"], False),
        (choice, "A close call, but the answer is (C).", ["C"], True),
        (choice, "B", ["B"], True),
        (choice, "Both", ["B"], False),
    ],
)
def test_grading(grade, reply, answers, correct):
    assert grade(reply, Probe("p", "", "?", tuple(answers), (), "g")) is correct


@pytest.mark.parametrize("grade", [exact, contains, tagged, is_correct, contains_all, overlaps])
def test_thousands_separators_make_no_difference(grade):
    for reply, gold, correct in [
        ("4,812", "4812", True),
        ("4812", "4,812", True),
        ("4,813", "4812", False),
    ]:
        assert grade(reply, Probe("p", "", "?", (gold,), (), "g")) is correct
