import numpy as np
import pytest

from locos._stats import mean_interval, proportion_interval, split_half_overlap


def test_the_interval_has_the_width_that_theory_gives():
    values = np.random.default_rng(0).normal(size=400)
    mean, low, high = mean_interval(values, list(map(str, range(400))))
    assert mean == pytest.approx(values.mean())
    assert high - low == pytest.approx(2 * 1.96 * values.std() / 20, rel=0.1)


def test_repeating_a_fact_does_not_narrow_the_interval():
    values, facts = np.random.default_rng(0).normal(size=(30, 2)), list(map(str, range(30)))
    once = mean_interval(values, facts)
    np.testing.assert_allclose(mean_interval(np.tile(values, (9, 1)), facts * 9), once)


def test_the_mean_weighs_trials_not_groups():
    assert mean_interval([1, 1, 1, 5], ["a", "a", "a", "b"])[0] == 2


def test_none_right_of_ten_is_not_certainty():
    groups = list("abcdefghij")
    assert proportion_interval([0] * 10, groups) == pytest.approx((0, 0, 0.2775), abs=1e-4)
    assert proportion_interval([1] * 10, groups) == pytest.approx((1, 0.7225, 1), abs=1e-4)


def test_halves_agree_on_a_real_ranking_and_only_by_chance_on_noise():
    noise, groups = np.random.default_rng(0).normal(size=(40, 200)), list(map(str, range(40)))
    assert split_half_overlap(noise + 5 * (np.arange(200) < 20), groups, 20) == 1
    assert split_half_overlap(noise, groups, 20) < 0.25
    assert split_half_overlap(noise, ["one"] * 40, 20) is None
