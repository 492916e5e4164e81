import json

import pytest

from locos._experiments.compress import cache_bytes
from locos._experiments.recommendation import recommend
from locos._heads import Head
from locos._model.checks import verified
from locos._model.cost import windows
from locos._run.folder import Run
from locos._run.records import CompressionRow
from locos._settings import CompressSettings

from support.commands import locos
from support.tiny import WINDOW, save_tiny, tiny_model

HALF = {Head(layer, 0) for layer in range(3)}
EVERY = HALF | {Head(layer, 1) for layer in range(3)}


def kept(family, full, context, **settings):
    with verified(tiny_model(family)) as engine:
        limits = windows(engine)
        return cache_bytes(engine.anatomy, limits, full, context, CompressSettings(**settings))


@pytest.mark.parametrize(("context", "saved"), [(1024, 0.3125), (300, 0)])
def test_half_the_heads_is_not_half_the_cache(context, saved):
    assert kept("llama", EVERY, context) == 3 * 2 * context * 2 * 16 * 4
    assert 1 - kept("llama", HALF, context) / kept("llama", EVERY, context) == saved


def test_a_sliding_layer_has_little_left_to_save():
    token, window = 2 * 16 * 4, WINDOW - 1
    assert kept("gemma3", EVERY, 100) == token * 2 * (100 + 2 * window)
    assert kept("gemma3", set(), 100, sink=4, recent=6) == token * 2 * (10 + 2 * 6)


def curves(**accuracies):
    """Rows for 0 to 3 of 4 KV heads; the full cache scores 0.8."""
    points = [("none", 4, 0.8)]
    points += [(name, n, a) for name, curve in accuracies.items() for n, a in enumerate(curve)]
    return [
        CompressionRow(
            task="probes",
            heads=name,
            full_kv_heads=count,
            kv_bytes=1 + count,
            kv_fraction=(1 + count) / 5,
            accuracy=accuracy,
            ci_low=accuracy - 0.1,
            ci_high=accuracy + 0.1,
            n=50,
        )
        for name, count, accuracy in points
    ]


def test_the_best_ranking_is_recommended_even_if_it_is_not_locos():
    rows = curves(locos=[0.1, 0.2, 0.5, 0.8], attention=[0.1, 0.77, 0.8, 0.8])
    best, advice = recommend(rows, {"probes": 0.1}, 0.95)
    assert (best.heads, best.full_kv_heads) == ("attention", 1)
    assert "LOCOS is not the best ranking for this: it needs 80%" in advice


def test_a_budget_that_holds_by_luck_below_one_that_fails_is_passed_over():
    best, _ = recommend(curves(locos=[0.1, 0.8, 0.5, 0.8]), {"probes": 0.1}, 0.95)
    assert best.full_kv_heads == 3


def test_nothing_is_recommended_when_nothing_holds_or_the_model_guesses():
    rows = curves(locos=[0.1, 0.2, 0.3, 0.4])
    assert recommend(rows, {"probes": 0.1}, 0.95)[1].startswith("Keep the full cache")
    assert recommend(rows, {"probes": 0.75}, 0.1)[0] is None


def detected(tmp_path, family):
    model, run = save_tiny(tmp_path / "model", family), tmp_path / "run"
    result = locos("detect", model, "-o", run, "--forced", "--trials", 4, "--detectors", "locos,wu")
    assert result.status == 0, result.stderr
    return run


def test_the_command_measures_every_ranking_on_both_kinds_of_probe(tmp_path):
    run = detected(tmp_path, "llama")
    result = locos("compress", run, "--length", 600, "--trials", 4, "--budgets", 0.5, "--json")
    assert result.status == 0, result.stderr
    assert json.loads(result.stdout)["compression"]
    stored = Run.open(run)
    budgets = [("none", 6)] + [(name, n) for name in ("locos", "wu", "random") for n in (0, 3)]
    assert [(r.task, r.heads, r.full_kv_heads) for r in stored.compression()] == [
        (task, *budget) for task in ("probes", "probes:literal") for budget in budgets
    ]
    context = stored.manifest.compression.context_tokens
    assert 500 < context < 600
    assert stored.compression()[1].kv_fraction == pytest.approx(384 / context, abs=0.01)

    short = locos("compress", run, "--length", 300, "--trials", 4)
    assert (short.status, "Nothing would be saved" in short.stderr) == (2, True)


def test_latent_attention_is_refused_since_its_heads_share_one_cache(tmp_path):
    result = locos("compress", detected(tmp_path, "deepseek-v3"), "--trials", 4)
    assert (result.status, "latent attention" in result.stderr) == (2, True)
