import json
import shutil

import numpy as np
import pytest
import torch
from scipy.stats import beta

import locos
from locos._cache.study import trials_needed
from locos._heads import Budget, Cached, Head, cache_bytes
from locos._report.compression import plan_view, points
from locos._report.formatting import size
from locos._run.folder import Run
from locos._stats import loss_bound

from support.commands import computed, detection, refused, succeeds, table, write_lines
from support.commands import locos as command
from support.generating import cache_of
from support.tiny import save_tiny, shared_model, tiny_model, tiny_tokenizer

SMALL = {"length": 260, "sink": 4, "recent": 8, "trials": 3, "budgets": 0.5, "long_reply": 4}
SMALL |= {"calibration_trials": 2, "max_new_tokens": 2, "bits": 4}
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
    budgets = [(name, count) for name in ("fisher", "random") for count in (0, 3, 6)]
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
    token, block = 2 * 16 * 4, 16 * (32 + 4) + 64 * (8 + 4)
    assert stored.compression()[2].projected_bytes == 3 * (
        token * (3 * 40 + 3 * 12) + 3 * 15 * block
    )
    assert printed.startswith("Plan: keep") and "with locos.compressed(model, " in printed
    assert "at 3 x 1,000" in printed and "KL, long replies" in printed


def test_nothing_is_computed_twice(run):
    assert "Nothing is left" in succeeds("compress", run, *FLAGS, "--dry-run").stdout
    more = succeeds("compress", run, *FLAGS, "--budgets", "0.2,0.5", "--heads", "fisher")
    assert (computed(more, "Calibrating"), computed(more, "Compressing")) == (0, 3 + 3 + 1)


def test_a_dry_run_on_a_model_writes_nothing(tiny_folder, tmp_path):
    plan = succeeds("compress", tiny_folder, "-o", tmp_path / "run", *FLAGS, "--dry-run", "--json")
    assert [stage["runs"] for stage in plan.json()["stages"]] == [1, 5, 5, 5]
    assert not (tmp_path / "run").exists()


def test_such_a_run_is_reported_and_can_take_a_detection(run, tiny_folder):
    assert "KV cache at" in succeeds("report", run).stdout
    page = (run / "report.html").read_text()
    assert all(
        x in page for x in ("Plan: keep", "locos.compressed(model, ", "fisher, 4 bits", "vLLM")
    )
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
        patch.setattr("locos._cache.search.compare", interrupt)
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
    study.default_ranking, study.best_full_kv_heads, study.best_bits = "fisher", 2, 4
    stored.save_manifest()
    best = study.rankings["fisher"]
    assert succeeds(*export, "--json").json()["selected"] == best[:2]
    assert full_heads(model, run) == full_heads(model, folder) == set(best[:2])
    with locos.compressed(model, folder):
        assert cache_of(model(torch.arange(100, 130)[None])).layers[0].budget.bits == 4
    assert succeeds(*export, "--fraction", 0.75, "--json").json()["selected"] == best[:5]
    assert full_heads(model, run, 0.75) == full_heads(model, folder) == set(best[:5])
    assert len(succeeds(*export, "--recent", 5, "--json").json()["selected"]) == 6
    with pytest.raises(locos.InputError, match="is for a model of 3 layers x 4 heads"):
        full_heads(shared_model("gpt2"), run, 0.5)


def test_another_models_plan_and_a_detection_alone_are_refused(run, tiny_original):
    other = tiny_model()
    assert full_heads(tiny_model().bfloat16(), run, 0.5) == full_heads(other, run, 0.5)
    with torch.no_grad():
        other.model.layers[1].self_attn.o_proj.weight.mul_(1.1)
    with pytest.raises(locos.InputError, match="for other weights"):
        full_heads(other, run)
    with pytest.raises(locos.InputError, match="Make a plan with `locos compress"):
        full_heads(other, tiny_original, 0.5)


def test_a_later_command_keeps_the_runs_settings(run):
    before = table(run / "compression.csv")
    assert computed(succeeds("compress", run), "Compressing") == 0
    assert table(run / "compression.csv") == before
    study = succeeds("compress", run, "--shrink", 6, "--json").json()["compression"]
    assert (study["sink"], study["recent"], study["projected_tokens"]) == (4, 8, 1000)
    plan = study["best_heads"], study["best_full_kv_heads"], study["best_bits"]
    rows = (r for r in study["rows"] if (r["heads"], r["full_kv_heads"], r["bits"]) == plan)
    assert next(rows)["shrink"] >= 6
    assert (
        "shrink"
        not in succeeds("compress", run, "--max-kl", 9, "--json").json()["compression"]["settings"]
    )
    stored = Run.open(run)
    stored.manifest.compression.settings["tasks"] = ["package:rows"]
    stored.save_manifest()
    assert "Give --tasks package:rows again" in refused("compress", run)


def test_kept_options_are_printed_and_can_be_reset(run):
    held = succeeds("compress", run, "--hold", 0.9, "--field", "prompt=User Prompt")
    assert "--bits 4 --sink 4" in held.stderr and "--hold" not in held.stderr
    exported = succeeds("export", run, "--format", "kvpress", "-o", run.parent / "pattern").stdout
    assert "saves nothing" in exported and "6 of 6" not in exported
    kept = succeeds("compress", run, "--dry-run").stderr
    assert "--hold 0.9" in kept and "--field 'prompt=User Prompt'" in kept
    assert "--hold" not in succeeds("compress", run, "--reset", "hold,project-batch").stderr
    study = Run.open(run).manifest.compression
    assert (study.hold, study.projected_batch, study.sink) == (None, 1, 4)
    assert "Kept" not in succeeds("compress", run, "--reset", "all", *FLAGS, "--dry-run").stderr
    assert "not 'chunk'" in refused("compress", run, "--reset", "chunk")


def test_a_float32_models_sizes_are_all_those_in_16_bits(original):
    stored = Run.open(original[0])
    view, token, block = plan_view(stored), 2 * 16 * 2, 16 * (32 + 4) + 64 * (8 + 4)
    full, half = 6 * 1000 * token, token * (3 * 40 + 3 * 12) + 3 * 15 * block
    cells = {(row[1], row[2]): (row[3], row[5]) for row in view.tables[1].rows}
    assert cells["6", "16"] == ("1.0", size(3 * full))
    assert cells["3", "4"] == (f"{full / half:.1f}", size(3 * half))
    assert "if the model runs in 16 bits" in view.sentences
    assert ("loss at most" in view.tables[1].note) == any(
        column[0] == "loss at most" for column in view.tables[1].columns
    )


def test_the_kl_figure_marks_the_plan_and_the_limit(original):
    stored = Run.open(original[0])
    study, rows = stored.manifest.compression, points(stored, "kl")["probes"]
    (plan,) = (row for row in rows if row["plan"])
    assert f"{1 / plan['kv_fraction']:.1f} times smaller" in study.recommendation
    assert plan["KL limit"] == 0.05


def test_the_kl_figure_names_the_rivals_that_the_run_measured(original):
    stored = Run.open(original[0])
    rows = [r for r in stored.divergence() if (r.task, r.heads) == ("probes", "fisher")]
    kl, drawn = {(r.full_kv_heads, r.bits): r.kl for r in rows}, points(stored, "kl")["probes"]
    for name, budget in (("quantisation alone", (6, 4)), ("fisher, streaming alone", (0, 16))):
        assert [row["value"] for row in drawn if row["heads"] == name] == [kl[budget]]


def test_a_plan_runs_in_the_chunks_that_it_was_tested_in(run):
    options = "--prefill-chunk", 100, "--shrink", 2, "--heads", "fisher", "--recent", 0
    assert "in chunks of 100" in succeeds("compress", run, *options).stdout
    exported = succeeds("export", run, "--format", "kvpress", "-o", run.parent / "pattern").stdout
    assert "cannot hold the plan's bits (4) or prefill_chunk (100)" in exported
    model, sizes = shared_model(), []
    with (
        locos.compressed(model, run),
        model.model.embed_tokens.register_forward_hook(
            lambda *call: sizes.append(call[2].shape[1])
        ),
    ):
        model.generate(torch.arange(100, 330)[None], max_new_tokens=1)
    assert sizes == [100, 100, 30]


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
    assert "fewer than 8 held-out texts" in stored.manifest.compression.recommendation
    assert {row.n for row in stored.divergence() if row.task == "your prompts"} == {1}
    assert {row.n for row in stored.compression() if row.task == str(task)} == {1}
    assert stored.manifest.compression.fisher != before
    assert "Nothing is left" in succeeds("compress", run, "--dry-run").stdout
    write_lines(file, [{"messages": "Hello"}])
    assert "a role and a content" in refused("compress", run, *FLAGS, "--prompts", file)


def test_python_gives_the_commands_results(original, tmp_path):
    model, stored = shared_model("llama"), Run.open(original[0])
    rivals = {"mine": ["2-3", "0-0", "0-1", "1-2"]}
    result = locos.compress(model, tiny_tokenizer(), rivals=rivals, progress=False, **SMALL)
    own = [row["kl"] for row in result.divergence() if row["heads"] != "mine"]
    assert own == pytest.approx([row.kl for row in stored.divergence()], abs=1e-5)
    assert len(result.to_table()) == 2 * 10
    assert "full cache" in repr(result) and result.recommendation.startswith("Plan")
    result.save(tmp_path / "pattern")
    assert full_heads(model, result, 0.5) == full_heads(model, tmp_path / "pattern", 0.5)


def test_what_cannot_be_compressed_is_refused_and_leaves_no_run(tiny_folder, run, tmp_path):
    new = tmp_path / "new"
    assert "-o RUN" in refused("compress", tiny_folder)
    assert "leave out -o" in refused("compress", run, "-o", new)
    assert "Nothing would be saved" in refused("compress", tiny_folder, "-o", new, "--length", 300)
    assert "Lower --length," in refused("compress", tiny_folder, "-o", new, "--length", 50000)
    for options, cause in (
        (("--shrink", 900), "at most 170.7 times smaller"),
        (("--shrink", 2, "--hold", 0.9), "rules out"),
        (("--bits", 3), "4, 8 or 16"),
        (("--prefill-chunk", 900), "test no chunks"),
    ):
        assert cause in refused("compress", tiny_folder, "-o", new, *FLAGS, *options)
    latent = save_tiny(tmp_path / "latent", "deepseek-v3")
    assert "latent attention" in refused("compress", latent, "-o", new, *FLAGS)
    assert not new.exists()


def test_the_default_prompts_fit_a_model_whose_context_is_as_short(tiny_run):
    plan = succeeds("compress", tiny_run, "--dry-run", "--json").json()
    (probes,) = (stage for stage in plan["stages"] if stage["name"] == "compression, probes")
    assert 1700 < probes["prompt_tokens"] / probes["trials"] / probes["runs"] < 1900


def test_a_list_of_heads_that_is_too_short_for_a_budget_is_tested_whole():
    found = locos.compress(shared_model(), tiny_tokenizer(), rivals={"few": ["1-0"]}, **SMALL)
    assert {row["full_kv_heads"] for row in found.to_table() if row["heads"] == "few"} == {0, 1, 6}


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
