"""The search for a plan, on made-up results whose right plan is known."""

from types import SimpleNamespace

import numpy as np
import pytest

from locos._cache.prompts import Prompts, Questions
from locos._cache.study import CompressionStudy
from locos._heads import Cached, Shape
from locos._options import CompressSettings
from locos._text.encoding import Trial
from locos._text.probe import Probe
from locos._text.replies import ReplyRules

SHAPE = Shape((10,) * 10, (10,) * 10)
LAYERS = dict.fromkeys(range(10), Cached(10, (64, 64), 4, None))
RULES = ReplyRules(SimpleNamespace(limit=32768, thinks=False), (), 4, "never")


def task(name, count, is_graded=True):
    def trial(at):
        probe = Probe(f"{name} {at}", "", "?", ("right",), (), str(at), chance=0.1)
        return Trial(probe, "", (at // 8,) * 500 + (at,), 0, [], (), (), (), (), 500)

    grade = (lambda output, _: output == "right") if is_graded else None
    return Questions([*map(trial, range(count))], RULES, grade)


def searched(kl, wrong=lambda *_: False, trials=160, own_prompts=0, **options):
    """``kl(heads, bits, task)`` is a budget's mean, and ``wrong(heads, trial)`` a lost answer."""
    tasks = {"probes": task("probes", trials)}
    tasks |= {"your prompts": task("own", own_prompts, False)} if own_prompts else {}
    settings, given = CompressSettings.of(**options), {"mine": SHAPE.heads}
    study = CompressionStudy(settings, Prompts(tasks["probes"], tasks), given, SHAPE, LAYERS)

    def outcome(budget, trial):
        (name, at), heads = trial.probe.id.split(), 100 - len(budget.streaming)
        if budget.is_full:
            return 0, 1, 4, "right", "eos"
        noise = 1 + 0.9 * np.sin(int(at))
        output = "wrong" if wrong(heads, int(at)) else "right"
        return kl(heads, budget.bits, name) * noise, 1, 4, output, "eos"

    def run(job):
        return [[outcome(budget, trial) for trial in job.trials] for _, budget in job.conditions]

    return study.results(study.search.run(run))


def plan(found):
    return found[0].best_full_kv_heads, found[0].best_bits


def falling(heads, *_):
    """0.049 at 40 heads: within the limit as an estimate, but not at its upper bound."""
    return 0.049 * 2 ** ((40 - heads) / 10)


def test_the_smallest_plan_within_the_bound_is_chosen_and_decided_ones_are_dropped():
    summary, accuracy, divergence = found = searched(falling)
    assert plan(found) == (45, 4)
    trials = {(row.full_kv_heads, row.bits): row.n for row in divergence}
    assert (trials[45, 4], trials[40, 4], trials[15, 4], trials[100, 8]) == (160, 160, 8, 8)
    assert sum(trials.values()) < 5 * 160
    # 4.5 bits a number in 45 heads, and 384 exact tokens in all of them.
    shrink = 1 / (384 / 32768 + 0.45 * 4.5 / 16 * (1 - 384 / 32768))
    (row,) = (row for row in accuracy if (row.full_kv_heads, row.bits) == (45, 4))
    assert row.shrink == pytest.approx(shrink)
    first = summary.recommendation.partition("). ")[0]
    assert all(
        x in first for x in ("top 45 of 100", "4 bits", f"{shrink:.1f} times", "KL of 0.035")
    )
    assert plan(searched(falling, max_kl=0.2)) == (25, 4)


def test_more_bits_or_the_full_cache_are_chosen_if_fewer_do_harm():
    assert plan(searched(lambda heads, bits, _: falling(heads) + (bits == 4))) == (50, 8)
    assert plan(found := searched(lambda *_: 1)) == (100, 16)
    assert found[0].recommendation.startswith("Plan: keep the full cache")


def test_a_plan_that_loses_accuracy_late_gives_way_to_one_that_was_set_aside():
    found = searched(falling, lambda heads, trial: heads < 65 and trial > 140)
    assert plan(found) == (65, 4)
    assert {row.n for row in found[2] if (row.full_kv_heads, row.bits) == (65, 4)} == {160}


def test_the_users_own_prompts_decide_alone_only_if_they_can_bound_the_kl():
    def kl(heads, _, name):
        return falling(heads + 20 * (name == "own"))

    assert plan(found := searched(kl, own_prompts=40)) == (25, 4)
    assert found[0].kl_limits == {"your prompts": 0.05}
    assert plan(searched(kl, own_prompts=1)) == plan(searched(kl, own_prompts=7)) == (45, 4)


def test_a_size_gets_the_bits_that_diverge_least():
    assert plan(searched(falling, shrink=6)) == (55, 4)
    assert plan(searched(lambda heads, bits, _: falling(heads) + (bits == 4), shrink=6)) == (27, 8)


def test_hold_asks_for_proof_and_says_how_many_trials_that_takes():
    def wrong(heads, trial):
        return heads < 55 and trial % 40 == 0

    assert plan(searched(falling, wrong)) == (45, 4)
    assert plan(searched(falling, wrong, hold=0.95)) == (55, 4)
    found = searched(falling, trials=24, hold=0.95)
    assert plan(found) == (100, 16)
    assert "about 72 --trials" in found[0].recommendation


def test_budgets_that_are_named_are_tested_in_full():
    _, _, divergence = searched(falling, budgets=[0.1], bits=[4])
    assert [(row.full_kv_heads, row.n) for row in divergence] == [(0, 160), (10, 160), (100, 160)]
