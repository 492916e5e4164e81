import pytest

from locos._probes.probe import Probe
from locos._tasks.graders import contains, exact, tagged


@pytest.mark.parametrize(
    ("grade", "reply", "answers", "correct"),
    [
        (exact, " france.\n", ["France"], True),
        (exact, "U.S.", ["United States", "U.S."], True),
        (exact, "It is France", ["France"], False),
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
        (tagged, "The garden.", ["garden"], False),
        (tagged, "<answer>garden", ["garden"], False),
    ],
)
def test_grading(grade, reply, answers, correct):
    assert grade(reply, Probe("p", "", "?", tuple(answers), (), "g")) is correct
