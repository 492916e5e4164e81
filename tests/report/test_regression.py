"""The rule that gives a comparison its verdict."""

import math

import pytest

from experiments.false_alarms import verdicts
from locos._report.formatting import points
from locos._report.regression import Change, Outcome, judge


def pairs(n, lost=0, length=1000, logprob=0.0):
    """``n`` trials that the first model got right, each about a fact of its own."""
    before = [Outcome(f"{length}-{i}", length, 1.0, -0.5) for i in range(n)]
    after = (
        a._replace(accuracy=float(i >= lost), gold_logprob=-0.5 + logprob)
        for i, a in enumerate(before)
    )
    return list(zip(before, after, strict=True))


def test_at_most_5_in_100_equally_good_models_are_called_damaged():
    found = verdicts("three lengths", 100)
    assert sum(n for (verdict, _), n in found.items() if verdict == "damaged") <= 5
    damaged = verdicts("three lengths", 10, damage=2)
    assert {verdict for verdict, _ in damaged} == {"damaged"}


def test_a_fall_at_one_length_is_not_hidden_by_the_others():
    gains = [(b, a) for a, b in pairs(400, lost=12)]
    assert judge(gains + pairs(20, lost=12, length=8000), 0.05) == ("damaged", 8000)
    assert judge(gains + pairs(20, lost=3, length=8000), 0.05) == ("cannot be told", 8000)
    assert judge(gains + pairs(20, length=8000), 0.05) == ("unharmed", None)


def test_few_trials_rule_nothing_out():
    assert judge(pairs(16), 0.05) == ("cannot be told", None)
    assert judge(pairs(16), 0.25) == ("unharmed", None)


def test_log_probability_only_confirms_a_fall_in_accuracy():
    assert judge(pairs(30, lost=3, logprob=-1), 0.05)[0] == "damaged"
    # Rounding, with a few answers lost by chance; and a new way of wording the same answers.
    assert judge(pairs(30, lost=3, logprob=-0.02), 0.05)[0] == "cannot be told"
    assert judge(pairs(100, logprob=-3), 0.05)[0] == "unharmed"


def forced(*args, **options):
    return [[x._replace(accuracy=math.nan) for x in pair] for pair in pairs(*args, **options)]


def test_without_accuracy_the_log_probability_decides_every_verdict():
    assert judge(forced(30, logprob=-0.02), 0.05) == ("unharmed", None)
    assert judge(forced(30, logprob=-0.3), 0.05) == ("damaged", None)
    assert judge(forced(3), 0.05) == ("cannot be told", None)
    few = forced(3, length=8000, logprob=-1)
    assert judge(pairs(100) + few, 0.05) == ("cannot be told", 8000)


@pytest.mark.parametrize(
    ("found", "metric", "limit", "expected"),
    [
        ((-0.02, -0.048, 0), "accuracy", 0.05, "-2.0 [-4.8, +0.0]"),
        ((-0.02, -0.05, 0), "accuracy", 0.05, "-2 [-5, +0]"),
        ((-0.1, -0.2, -0.003), "accuracy", 0.05, "-10.0 [-20.0, -0.3]"),
        ((-0.05, -0.098, -1e-6), "gold_logprob", 0.1, "-0.050 [-0.098, +0.000]"),
        ((-1e-6, -2e-6, 0), "top_heads_score", 0, "+0.000 [+0.000, +0.000]"),
    ],
)
def test_rounding_never_crosses_a_limit(found, metric, limit, expected):
    assert Change(*found, 0.5, 10, 0.8, 0.8).cell(metric, limit).endswith(f": {expected}")


def test_one_point_is_singular():
    assert list(map(points, ["1", "-1", "1.0", "11"])) == [
        "1 point",
        "-1 point",
        "1.0 points",
        "11 points",
    ]
