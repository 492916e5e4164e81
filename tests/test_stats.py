import math

import numpy as np
import pytest

from locos._stats import (
    mean_interval,
    paired_mean,
    proportion_interval,
    rank_correlations,
    sign_flip_p,
    split_half_overlap,
)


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


@pytest.mark.parametrize("values", [[0, 0, 0], [1, 1, 1], [1, 0, 1]])
def test_one_group_has_a_mean_but_no_interval_and_no_p(values):
    for interval in (mean_interval, proportion_interval):
        np.testing.assert_equal(interval(values, ["a"] * 3), (np.mean(values), np.nan, np.nan))
    assert math.isnan(sign_flip_p(values, ["a"] * 3))


def test_none_right_of_ten_is_not_certainty():
    groups = list("abcdefghij")
    assert proportion_interval([0] * 10, groups) == pytest.approx((0, 0, 0.2775), abs=1e-4)
    assert proportion_interval([1] * 10, groups) == pytest.approx((1, 0.7225, 1), abs=1e-4)


def test_trials_that_all_agree_leave_room_for_others():
    groups = list(map(str, range(16)))
    # The share of other outcomes that 16 trials would miss one time in 20.
    unseen = 0.1707
    assert (1 - unseen) ** 16 == pytest.approx(0.05, abs=1e-3)
    for change, ends in [(-1, (-1, 2 * unseen - 1)), (0, (-unseen, unseen))]:
        found = paired_mean(np.full(16, change), groups, limits=(-1, 1))
        assert (found.ci_low, found.ci_high) == pytest.approx(ends, abs=1e-3)
    _, low, high = proportion_interval([0, 1] * 16, sorted(groups * 2))
    assert low < 0.45 < 0.55 < high


@pytest.mark.parametrize(("n", "lost"), [(16, 0.9), (16, 0.1), (60, 0.03)])
def test_a_paired_interval_covers_a_change_that_few_trials_show(n, lost):
    rng, groups = np.random.default_rng(0), list(map(str, range(n)))
    found = [paired_mean(-1.0 * (rng.random(n) < lost), groups, limits=(-1, 1)) for _ in range(100)]
    assert sum(each.ci_low <= -lost <= each.ci_high for each in found) >= 93


def test_halves_agree_on_a_real_ranking_and_only_by_chance_on_noise():
    noise, groups = np.random.default_rng(0).normal(size=(40, 200)), list(map(str, range(40)))
    assert split_half_overlap(noise + 5 * (np.arange(200) < 20), groups, 20) == 1
    assert split_half_overlap(noise, groups, 20) < 0.25
    assert split_half_overlap(noise, ["one"] * 40, 20) is None


def test_the_sign_flip_test_is_the_sign_test_on_right_and_wrong():
    groups = list(map(str, range(30)))
    assert sign_flip_p([1] * 7 + [-1] + [0] * 22, groups) == 2 * (1 + 8) / 2**8
    assert sign_flip_p([0] * 30, groups) == 1
    assert sign_flip_p([1] * 30, ["a", "b"] * 15) == 0.5
    exact = 2 * sum(math.comb(30, wrong) for wrong in range(11)) / 2**30
    assert sign_flip_p([1] * 20 + [-1] * 10, groups) == pytest.approx(exact, abs=0.015)
    assert 0 < sign_flip_p([1] * 30, groups) < 0.001


def test_rank_correlations_with_ties():
    x, y = np.array([1, 2, 2, 3, 9.0]), np.array([5, 0, 7, 7, 7.0])
    # Centred ranks: (-2, -0.5, -0.5, 1, 2) and (-1, -2, 1, 1, 1).
    assert rank_correlations(x, y)[0] == pytest.approx(5.5 / math.sqrt(9.5 * 8))
    # Of 10 pairs, 5 agree and 1 disagrees; 1 is tied in x and 3 in y.
    assert rank_correlations(x, y)[1] == pytest.approx(4 / math.sqrt(9 * 7))
    assert rank_correlations(x, np.zeros(5)) == rank_correlations(np.zeros(5), y) == (None, None)


def test_heads_that_never_scored_are_not_stable():
    assert split_half_overlap(np.zeros((8, 20)), list("abcdefgh"), k=5) == 0
    assert split_half_overlap(np.eye(20)[[3] * 8], list("abcdefgh"), k=5) == 1
