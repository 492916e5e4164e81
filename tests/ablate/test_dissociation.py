import pytest

from locos._run.analysis import parametric_rows
from locos._run.records import AblationOutput


def outputs(task, heads, marks, draw=0):
    condition = {"k": 0, "mode": "none"} if heads == "none" else {"k": 5, "mode": "query-mean"}
    blank = dict.fromkeys(("kind", "evidence", "answer", "output"), "")
    return [
        AblationOutput(
            task=task,
            id=str(i),
            group=str(i),
            heads=heads,
            draw=draw,
            correct=bool(mark),
            rouge_l=mark,
            gold_logprob=0,
            **condition,
            **blank,
        )
        for i, mark in enumerate(marks)
    ]


INTACT = [
    *outputs("probes", "none", [0.8, 0.4] * 20),
    *outputs("cities", "none", [1, 1, 1, 0] * 10),
    *outputs("arithmetic", "none", [1, 0] * 10),
]


def rows_of(found):
    return {(row.heads, row.metric): row for row in parametric_rows(found, seed=0)}


def test_the_score_is_the_share_of_retrieval_lost_less_the_share_of_knowledge_lost():
    rows = rows_of(
        INTACT
        + outputs("probes", "locos", [0.3, 0] * 20)
        + outputs("cities", "locos", [1, 1, 0, 0] * 10)
        + outputs("arithmetic", "locos", [1, 0] * 10)
    )
    assert rows["none", "accuracy"].value == pytest.approx(40 / 60)
    score = rows["locos", "dissociation"]
    assert score.value == pytest.approx((0.6 - 0.15) / 0.6 - (40 - 30) / 40)
    assert 0 < score.ci_low < score.value < score.ci_high < 1


def test_draws_are_averaged_and_only_the_same_trials_are_compared():
    rows = rows_of(
        INTACT
        + outputs("probes", "random", [0.8, 0.4] * 20)
        + outputs("cities", "random", [1, 1, 1, 0] * 10)
        + outputs("cities", "random", [0] * 40, draw=1)
        + outputs("arithmetic", "random", [1, 0] * 5)
    )
    assert rows["random", "dissociation"].value == pytest.approx(-15 / 35)


def test_heads_that_lack_a_task_get_no_pooled_rows():
    rows = rows_of(INTACT + outputs("cities", "locos", [1] * 40))
    assert set(rows) == {("none", "accuracy")}


def test_a_model_that_knows_nothing_gets_no_score():
    found = [
        output
        for heads in ("none", "locos")
        for output in outputs("probes", heads, [1] * 5) + outputs("cities", heads, [0] * 5)
    ]
    assert {metric for _, metric in rows_of(found)} == {"accuracy"}
