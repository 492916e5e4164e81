from itertools import pairwise

from hypothesis import given, settings
from hypothesis import strategies as st

from locos._text.probe import Probe, sampled, split_rows


def probes_of(groups):
    return [Probe(str(i), "text", "?", ("a",), ((0, 1),), str(g)) for i, g in enumerate(groups)]


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 30), min_size=1), st.floats(0.01, 0.99), st.integers(0, 9))
def test_a_group_is_never_on_both_sides_and_no_row_is_lost(groups, holdout, seed):
    probes = probes_of(groups)
    splits = split_rows(probes, holdout, seed)
    held = {probe.group for probe in splits["evaluation"]}
    assert splits["detection"] and splits["calibration"]
    assert bool(held) == (len(set(groups)) > 1)
    assert not held & {probe.group for probe in splits["detection"] + splits["calibration"]}
    assert {*splits["detection"], *splits["calibration"], *splits["evaluation"]} == set(probes)


def test_the_holdout_is_the_share_of_groups_held_out():
    splits = split_rows(probes_of(range(100)), 0.4, 0)
    assert [len(side) for side in splits.values()] == [50, 10, 40]
    assert not set(splits["detection"]) & set(splits["calibration"])


def test_without_a_holdout_every_row_serves_detection():
    probes = probes_of(range(7))
    splits = split_rows(probes, 0, 0)
    assert (splits["detection"], splits["evaluation"]) == (probes, [])


def test_a_sample_is_spread_over_groups_and_a_larger_one_keeps_it():
    probes = probes_of([0] * 20 + [1, 2, 2, 3, 3, 3])
    samples = [sampled(probes, trials, 0) for trials in range(1, 28)]
    for trials, (sample, larger) in enumerate(pairwise(samples), 1):
        assert sample == [probe for probe in probes if probe in sample]
        assert len(sample) == trials and set(sample) <= set(larger)
        assert len({probe.group for probe in sample}) == min(trials, 4)
    assert sampled(probes, None, 0) == probes
    assert sampled(probes, 4, 1) != samples[3]


def test_a_large_group_is_no_likelier_to_be_sampled():
    probes = probes_of([0] * 50 + [1])
    assert 30 < sum(sampled(probes, 1, seed)[0].group == "1" for seed in range(100)) < 70
