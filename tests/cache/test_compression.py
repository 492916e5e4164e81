import json
import shutil

import numpy as np
import pytest
import torch
from scipy.stats import beta

import locos
from locos._cache.study import Advice, recommend, trials_needed
from locos._heads import Budget, Cached, Head, cache_bytes
from locos._run.folder import Run
from locos._run.records import CompressionRow
from locos._stats import loss_bound

from support.commands import computed, detection, refused, succeeds, table, write_lines
from support.commands import locos as command
from support.tiny import save_tiny, shared_model, tiny_tokenizer

SMALL = {"length": 260, "sink": 4, "recent": 8, "trials": 3, "budgets": 0.5, "long_reply": 4}
SMALL |= {"calibration_trials": 2, "max_new_tokens": 2}
FLAGS = [part for name, value in SMALL.items() for part in (f"--{name.replace('_', '-')}", value)]
LONG = "The road went on past the mill and the old bridge, and nobody spoke. " * 4


@pytest.mark.parametrize(("tokens", "saved"), [(1024, 0.3125), (300, 0)])
def test_half_the_heads_is_not_half_the_cache(tokens, saved):
    layers, half = {0: Cached(2, (16, 16), 4, None)}, Budget(frozenset([Head(0, 1)]), 128, 256)
    assert cache_bytes(layers, half, tokens) == (1 - saved) * 2 * 128 * tokens


@pytest.mark.parametrize(("n", "lost"), [(10, 0), (59, 0), (200, 7)])
def test_without_gains_or_groups_the_bound_is_clopper_pearson(n, lost):
    bound = loss_bound(np.ones(n), np.arange(n) >= lost, [*map(str, range(n))])
    assert bound == pytest.approx(beta.ppf(0.95, lost + 1, n - lost), rel=0.05)


def test_the_bound_covers_the_true_loss_where_trials_come_in_groups():
    rng, groups, misses = np.random.default_rng(0), np.repeat(np.arange(40), 3).astype(str), 0
    for _ in range(100):
        is_fragile = np.repeat(rng.random(40) < 0.2, 3)
        full = rng.random(120) < 0.7
        misses += loss_bound(full, full & ~(is_fragile & (rng.random(120) < 0.5)), groups) < 0.1
    assert misses <= 9


def test_many_questions_on_a_few_texts_prove_no_more_than_the_texts_do():
    bound = loss_bound(np.ones(160), np.ones(160), np.repeat(np.arange(5), 32).astype(str))
    assert bound == pytest.approx(beta.ppf(0.95, 1, 5), rel=0.05)


def test_it_says_how_many_trials_a_bound_would_take():
    right, groups = np.ones(20), [*map(str, range(20))]
    assert 59 <= trials_needed(right, right, groups, 0.95, 0) <= 80
    assert trials_needed(right, np.arange(20) > 1, groups, 0.95, 0) is None


def curves(**bounds):
    """Rows for 0 to 3 of 4 KV heads. A bound of up to 0.2 would fall with more trials."""
    points = [("none", 4, None)]
    points += [(name, n, b) for name, curve in bounds.items() for n, b in enumerate(curve)]
    return [
        CompressionRow(
            task="probes",
            heads=name,
            full_kv_heads=count,
            kv_bytes=1 + count,
            kv_fraction=(1 + count) / 5,
            accuracy=0.8,
            ci_low=0.7,
            ci_high=0.9,
            n=50,
            loss_bound=bound,
            trials_needed=round(2000 * bound) if bound and bound <= 0.2 else None,
        )
        for name, count, bound in points
    ]


def test_the_smallest_budget_whose_bound_holds_is_recommended():
    rows = curves(locos=[0.9, 0.6, 0.3, 0.01], fisher=[0.9, 0.15, 0.04, 0.01])
    advice, best, likely = recommend(rows, {"probes": 0.1}, 0.95)
    assert (best.heads, best.full_kv_heads, likely.full_kv_heads) == ("fisher", 2, 1)
    assert "top 1 KV heads by fisher (40% of the bytes) held it here" in advice
    assert "about 300 a task" in advice


def test_a_budget_that_holds_by_luck_below_one_that_fails_is_passed_over():
    _, best, _ = recommend(curves(locos=[0.9, 0.01, 0.5, 0.01]), {"probes": 0.1}, 0.95)
    assert best.full_kv_heads == 3


def test_nothing_is_recommended_on_an_estimate_alone_or_when_the_model_guesses():
    advice, best, likely = recommend(curves(locos=[0.9, 0.1, 0.1, 0.1]), {"probes": 0.1}, 0.95)
    assert (best, likely.heads) == (None, "locos")
    assert advice.startswith("Keep the full cache") and "about 200 a task" in advice
    assert recommend(curves(locos=[0.01] * 4), {"probes": 0.75}, 0.95).best is None


@pytest.fixture(scope="module")
def original(tiny_folder, tmp_path_factory):
    run = tmp_path_factory.mktemp("compressed") / "run"
    projection = "--project-length", 1000, "--project-batch", 3
    return run, succeeds("compress", tiny_folder, "-o", run, *FLAGS, *projection)


@pytest.fixture
def run(original, tmp_path):
    return shutil.copytree(original[0], tmp_path / "run")


def test_one_command_measures_a_model_that_has_no_run(original):
    stored, printed = Run.open(original[0]), original[1].stdout
    budgets = [(name, count) for name in ("fisher", "random") for count in (0, 3)]
    assert [(r.task, r.heads, r.full_kv_heads) for r in stored.compression()] == [
        (task, *budget)
        for task in ("probes", "probes:literal")
        for budget in [("none", 6), *budgets]
    ]
    assert [(r.task, r.heads, r.full_kv_heads) for r in stored.divergence()] == [
        (task, *budget)
        for task in ("probes", "probes:literal", "long replies")
        for budget in budgets
    ]
    assert all(row.kl > 0 for row in stored.divergence())
    study = stored.manifest.compression
    assert study.rankings["fisher"] == sorted(study.fisher, key=study.fisher.get, reverse=True)
    token = 2 * 16 * 4
    assert stored.compression()[2].projected_bytes == 3 * token * (3 * 1000 + 3 * 12)
    assert "at 3 x 1,000" in printed and "KL, long replies" in printed


def test_nothing_is_computed_twice(run):
    assert "Nothing is left" in succeeds("compress", run, *FLAGS, "--dry-run").stdout
    more = succeeds("compress", run, *FLAGS, "--budgets", "0.2,0.5", "--heads", "fisher")
    assert (computed(more, "Calibrating"), computed(more, "Compressing")) == (0, 3 + 3 + 1)


def test_a_dry_run_on_a_model_writes_nothing(tiny_folder, tmp_path):
    plan = succeeds("compress", tiny_folder, "-o", tmp_path / "run", *FLAGS, "--dry-run", "--json")
    assert [stage["runs"] for stage in plan.json()["stages"]] == [1, 4, 4, 4]
    assert not (tmp_path / "run").exists()


def test_such_a_run_is_reported_and_can_take_a_detection(run, tiny_folder):
    assert "KV cache at" in succeeds("report", run).stdout
    assert "Divergence from the full cache" in (run / "report.html").read_text()
    assert "locos detect" in refused("ablate", run)
    assert "locos detect" in refused("export", run, "--format", "csv", "-o", run.parent / "h.csv")
    before = table(run / "compression.csv")
    succeeds(*detection(tiny_folder, run, "--trials", 4, "--detectors", "locos"))
    assert table(run / "compression.csv") == before
    succeeds("compress", run, *FLAGS)
    assert [*Run.open(run).manifest.compression.rankings] == ["fisher", "locos", "random"]


def test_an_interrupted_command_carries_on_from_its_run(
    tiny_folder, original, tmp_path, monkeypatch
):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr("locos._cache.study.compare", interrupt)
        assert command("compress", tiny_folder, "-o", tmp_path, *FLAGS).status
    assert "Compression in" in refused(
        "export", tmp_path, "--format", "kvpress", "-o", tmp_path / "x"
    )
    assert computed(succeeds("compress", tmp_path, *FLAGS), "Calibrating") == 0
    assert table(tmp_path / "divergence.csv") == table(original[0] / "divergence.csv")


def full_heads(model, source, keep=None):
    with locos.compressed(model, source, keep):
        result = model(torch.arange(100, 130)[None], use_cache=True)
    layers = next(value for value in result.values() if hasattr(value, "layers")).layers
    return {f"{i}-{kv}" for i in range(3) for kv in layers[i].budget.split_heads(i, 2)[0]}


def test_the_recommendation_is_what_is_exported_and_loaded(run, tmp_path):
    model, stored, folder = shared_model("llama"), Run.open(run), tmp_path / "pattern"
    study, export = (
        stored.manifest.compression,
        ("export", run, "--format", "kvpress", "-o", folder),
    )
    with pytest.raises(locos.InputError, match=r"no budget can be recommended[\s\S]*Give keep"):
        full_heads(model, run)
    # A random model is never above chance.
    study.default_ranking, study.best_full_kv_heads = "fisher", 2
    stored.save_manifest()
    best = study.rankings["fisher"]
    assert succeeds(*export, "--json").json()["selected"] == best[:2]
    assert full_heads(model, run) == full_heads(model, folder) == set(best[:2])
    assert succeeds(*export, "--fraction", 0.75, "--json").json()["selected"] == best[:5]
    assert full_heads(model, run, 0.75) == full_heads(model, folder) == set(best[:5])
    assert len(succeeds(*export, "--recent", 5, "--json").json()["selected"]) == 6
    with pytest.raises(locos.InputError, match="is for a model of 3 layers x 4 heads"):
        full_heads(shared_model("gpt2"), run, 0.5)


def test_the_ranking_that_the_advice_names_is_the_default(run, monkeypatch):
    for row in (row for row in Run.open(run).compression()[:5] if row.full_kv_heads == 3):
        advice = Advice("More trials.", likely=row)
        monkeypatch.setattr("locos._cache.study.recommend", lambda *_, a=advice: a)
        found = succeeds("compress", run, *FLAGS, "--json").json()["compression"]
        assert (found["default_ranking"], found["best_full_kv_heads"]) == (row.heads, None)


def test_own_prompts_need_no_answers_and_some_are_held_out(run, tmp_path):
    chat = [{"role": "user", "content": f"3 {LONG}"}, {"role": "assistant", "content": "No."}]
    rows = [{"prompt": f"1 {LONG}"}, {"context": f"2 {LONG}", "question": "Who?"}]
    rows += [{"messages": chat}, {"text": f"4 {LONG}", "question": None}, {"prompt": "Too short."}]
    rows += [{"messages": json.dumps(chat).replace("3", "5")}, {"prompt": LONG * 50}]
    file = write_lines(tmp_path / "traffic.jsonl", rows)
    task = write_lines(
        tmp_path / "qa.jsonl",
        [{"context": text, "question": "Who?", "answer": "x"} for text in (LONG, "A")],
    )
    before = Run.open(run).manifest.compression.fisher
    result = succeeds(
        "compress", run, *FLAGS, "--calibration-trials", 9, "--prompts", file, "--tasks", task
    )
    assert all(f"1 of {n} prompts are left out" in result.stderr for n in (7, 6, 2))
    stored = Run.open(run)
    assert computed(result, "Calibrating") == 4
    assert {row.n for row in stored.divergence() if row.task == "your prompts"} == {1}
    assert {row.n for row in stored.compression() if row.task == str(task)} == {1}
    assert stored.manifest.compression.fisher != before
    assert f"calibrated on {file}" in succeeds("compress", run, *FLAGS, "--dry-run").stderr
    write_lines(file, [{"messages": "Hello"}])
    assert "a role and a content" in refused("compress", run, *FLAGS, "--prompts", file)


def test_python_gives_the_commands_results(original, tmp_path):
    model, stored = shared_model("llama"), Run.open(original[0])
    rivals = {"mine": ["2-3", "0-0", "0-1", "1-2"]}
    result = locos.compress(model, tiny_tokenizer(), rivals=rivals, progress=False, **SMALL)
    own = [row["kl"] for row in result.divergence() if row["heads"] != "mine"]
    assert own == pytest.approx([row.kl for row in stored.divergence()], abs=1e-5)
    assert len(result.to_table()) == 2 * 7
    assert "full cache" in repr(result) and "no budget" in result.recommendation
    result.save(tmp_path / "pattern")
    assert full_heads(model, result, 0.5) == full_heads(model, tmp_path / "pattern", 0.5)


def test_what_cannot_be_compressed_is_refused_and_leaves_no_run(tiny_folder, run, tmp_path):
    new = tmp_path / "new"
    assert "-o RUN" in refused("compress", tiny_folder)
    assert "leave out -o" in refused("compress", run, "-o", new)
    assert "Nothing would be saved" in refused("compress", tiny_folder, "-o", new, "--length", 300)
    latent = save_tiny(tmp_path / "latent", "deepseek-v3")
    assert "latent attention" in refused("compress", latent, "-o", new, *FLAGS)
    assert not new.exists()


def test_the_default_prompts_fit_a_model_whose_context_is_as_short(tiny_run):
    plan = succeeds("compress", tiny_run, "--dry-run", "--json").json()
    (probes,) = (stage for stage in plan["stages"] if stage["name"] == "compression, probes")
    assert 1700 < probes["prompt_tokens"] / probes["trials"] / probes["runs"] < 1900


def test_a_list_of_heads_that_is_too_short_for_a_budget_is_tested_whole():
    found = locos.compress(shared_model(), tiny_tokenizer(), rivals={"few": ["1-0"]}, **SMALL)
    assert {row["full_kv_heads"] for row in found.to_table() if row["heads"] == "few"} == {0, 1}


def test_python_can_name_the_fields_of_its_prompts_and_skip_bad_ones():
    prompts, options = (
        [{"log": LONG}, {"log": ""}, {"log": LONG * 2}],
        {"fields": {"prompt": "log"}},
    )
    with pytest.raises(locos.InputError, match=r"row 2.*blank"):
        locos.compress(shared_model(), tiny_tokenizer(), prompts, **options, **SMALL)
    found = locos.compress(
        shared_model(), tiny_tokenizer(), prompts, skip_bad_rows=True, **options, **SMALL
    )
    assert "your prompts" in {row["task"] for row in found.divergence()}
