"""`locos.evaluate` runs the command's controls and checks, and shows the asked task first."""

import re

import pytest

import locos

from support.tiny import shared_model, tiny_tokenizer
from support.tiny_trials import rows

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
QUICK = {"k": 1, "mode": "output-zero", "trials": 2, "draws": 1, "max_new_tokens": 1}
CONTROLS = ["probes:literal", "probes:no-needle", "probes:unanswerable"]


def evaluate(heads, **options):
    both = shared_model(), tiny_tokenizer()
    return locos.evaluate(*both, heads, controls=[], progress=False, **QUICK, **options)


def tasks(found):
    return list(dict.fromkeys(reply["task"] for reply in found.replies))


@pytest.fixture(scope="module")
def scores():
    both, detectors = (shared_model(), tiny_tokenizer()), ["locos", "locos-joint"]
    return locos.detect(*both, detectors=detectors, forced=True, trials=4, lengths=300)


@pytest.fixture(scope="module")
def checked(scores):
    return evaluate({"together": scores["locos-joint"], "alone": scores["locos"]})


def test_joint_heads_are_checked_under_any_name(checked):
    assert tasks(checked) == ["probes", *CONTROLS, "cities", "arithmetic"]
    ablated = {(row["task"], row["heads"]) for row in checked.to_table() if row["k"]}
    assert {task for task, heads in ablated if heads == "alone" and ":" not in task} == {"probes"}
    assert {("cities", "together"), ("parametric", "together")} <= ablated
    assert not any(task in CONTROLS for task, _ in ablated)
    for shown in (repr(checked), checked._repr_html_()):
        assert re.search("Mediation: .* the top 1 of together ablated", shown)


def test_the_task_that_was_asked_for_comes_first(checked):
    assert re.findall(r"^accuracy on (\S+),", repr(checked), re.MULTILINE) == tasks(checked)
    on_probes = {
        row["heads"]: row["value"]
        for row in checked.to_table()
        if (row["task"], row["metric"]) == ("probes", "gold_logprob")
    }
    change = checked.difference("together", "none", 1, "gold_logprob")
    assert change["n"] == 2
    assert change["value"] == pytest.approx(on_probes["together"] - on_probes["none"])
    curves = checked.plot("gold_logprob").axes[0].lines
    wanted = [on_probes["none"], on_probes["together"]]
    assert wanted in [list(curve.get_ydata()) for curve in curves]
    page = checked._repr_html_().lower()
    assert page.index("probes") < page.index("cities")
    assert checked.overlap == 0


def test_a_name_does_not_make_heads_joint(scores):
    found = evaluate({"locos-joint": ["0-0"], "locos": scores["locos"]})
    assert tasks(found) == ["probes", *CONTROLS]
    assert "Mediation" not in repr(found)


def test_the_users_rows_have_no_checks(scores):
    assert tasks(evaluate(scores["locos-joint"], task=rows())) == ["rows"]
