import math

import numpy as np
import pytest

from locos._names import parse_task
from locos._report.findings import hurts_more
from locos._report.results import by_mode
from locos._report.tables import curve_summaries, differences, task_statistics

from support.synthetic_runs import output, row


def results_of(right, *, n=40, extra=(), facts=None):
    """``right`` gives, for each (heads, k), how many of the first trials are answered right."""
    rows = [row(heads, k, r / n, width=0.15, n=n) for (heads, k), r in right.items()]
    outputs = [
        output(i, heads, k, i < r, group=f"fact-{i % (facts or n)}")
        for (heads, k), r in right.items()
        for i in range(n)
    ]
    return by_mode([*rows, *extra], outputs)[0]


def curves(**right):
    ablated = {(h, k): r for h, rs in right.items() for k, r in zip((1, 3, 15), rs, strict=False)}
    return {("none", 0): 32, **ablated}


def finding(results, k=5):
    return hurts_more(results, "probes", ("locos", k), ("random", k))


def by_heads(analysis):
    return {found["heads"]: found for found in analysis.data}


def test_pairing_shows_an_effect_that_overlapping_intervals_hide():
    results = results_of({("none", 0): 32, ("locos", 5): 24, ("random", 5): 32})
    assert finding(results).verdict == "holds"
    found = differences(results, "probes").data[1]
    assert (found["minus"], found["value"], found["p"]) == ("random", -0.2, 2 / 2**8)
    width = 2 * 1.96 * math.sqrt(0.2 * 0.8 / 40)
    assert found["ci_high"] - found["ci_low"] == pytest.approx(width, rel=0.15)


def test_five_lost_trials_are_not_an_effect_though_the_bootstrap_leaves_out_zero():
    results = results_of({("none", 0): 32, ("locos", 5): 27, ("random", 5): 32})
    found = differences(results, "probes").data[0]
    assert found["ci_high"] < 0 and not found["clear"]
    assert finding(results).verdict == "cannot be told"


def test_trying_several_k_raises_the_bar():
    for ks, is_clear in ((1, True), (3, False)):
        results = results_of(curves(locos=[26] * ks, random=[32] * ks))
        assert differences(results, "probes").data[0]["clear"] == is_clear


def test_the_area_is_the_trapezoid_over_log_k():
    results = results_of(curves(locos=[24, 16, 0], random=[32, 32, 32], wu=[32]))
    found = by_heads(curve_summaries(results, "probes"))
    # log2(1 + k) is 0, 1, 2 and 4.
    area = (0.7 * 1 + 0.5 * 1 + 0.2 * 2) / 4
    assert found["locos"]["area"] == pytest.approx(area)
    assert found["random"]["area"] == pytest.approx(0.8)
    assert found["random"]["leader_minus"] == pytest.approx(area - 0.8)
    assert "wu" not in found


def test_the_heads_that_halve_accuracy():
    results = results_of(curves(locos=[31, 16, 0], wu=[32, 30, 17], random=[32, 32, 32]))
    analysis = curve_summaries(results, "probes")
    cells = [line[-1] for line in analysis.rows]
    assert cells == ["3 [3, 15]", "probably more than 15", "more than 15"]
    assert [found["k_to_halve"] for found in analysis.data] == [3, None, None]


def test_equal_rankings_do_not_differ():
    results = results_of(curves(locos=[24, 16, 3], wu=[24, 16, 3]))
    found = by_heads(curve_summaries(results, "probes"))["wu"]
    assert (found["leader_minus"], found["leader_minus_p"]) == (0, 1)


def test_no_statistics_at_chance_or_from_few_facts():
    right = curves(locos=[0], random=[32])
    assert task_statistics(results_of(right), "probes")
    assert not task_statistics(
        results_of(right, extra=[row("none", 0, 0.7, metric="chance")]), "probes"
    )
    assert not task_statistics(results_of(right, facts=3), "probes")
    assert "only 3 facts" in finding(results_of(right, facts=3), 1).sentence


def test_six_facts_can_show_an_effect():
    assert finding(results_of(curves(locos=[0], random=[32]), facts=6), 1).verdict == "holds"


def test_draws_are_averaged_and_trials_are_matched_by_id_within_a_kind():
    def made(i, heads, k, correct, **changes):
        return output(i, heads, k, correct, task="babilong", kind=f"qa{2 + i % 2}", **changes)

    outputs = [made(i, "none", 0, True) for i in range(6)]
    outputs += [made(i, "locos", 5, i % 2 == d == 0, draw=d) for i in (3, 2, 1, 0) for d in (0, 1)]
    outputs += [made(i, "locos", 5, True, mode="output-zero") for i in range(6)]
    results = by_mode([row("locos", 5, 0.2, task="babilong")], outputs)[0]
    for task, expected in {"": (-0.75, 4), ":qa2": (-0.5, 2), ":qa3": (-1, 2)}.items():
        found = results.difference(f"babilong{task}", ("locos", 5), ("none", 0))
        assert (found.value, found.n) == expected


def test_ordinary_text_has_no_accuracy_to_compare():
    rows = [row(heads, k, 3, task="text", metric="loss") for heads, k in (("none", 0), ("wu", 5))]
    outputs = [output(i, r.heads, r.k, False, task="text") for r in rows for i in range(20)]
    assert not task_statistics(by_mode(rows, outputs)[0], "text")


def test_an_infinite_log_probability_has_no_interval():
    outputs = [output(0, "none", 0, True), output(0, "locos", 5, False, gold_logprob=-np.inf)]
    results = by_mode([row("locos", 5, 0.2)], outputs)[0]
    assert results.difference("probes", ("locos", 5), ("none", 0), "gold_logprob") is None


def test_a_kind_is_part_of_its_task_but_reasoning_makes_a_task_of_its_own():
    tasks = ["babilong", "babilong:qa2", "babilong:steps+T1", "babilong:steps+T1:qa2", "a:b.csv"]
    (results,) = by_mode([row("locos", 5, 0.2, task=task) for task in tasks])
    assert list(filter(results.is_part, tasks)) == ["babilong:qa2", "babilong:steps+T1:qa2"]


def test_needle_sets_are_not_a_downstream_task():
    tasks = ["niah", "nolima:hard", "musique:steps", "babilong:qa2", "text", "probes:who"]
    assert [t for t in tasks if parse_task(t).is_downstream] == ["musique:steps", "babilong:qa2"]
