"""Each export, read by the rules of the tool that it is for."""

import ast
import csv
import json
import runpy
import sys
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import yaml

from locos._export.kv_heads import PRESS_FILE
from locos._heads import Shape
from locos._run.records import Compression
from locos._run.scores import TieWarning

from support.exported_runs import GROUPED, HYBRID, export_heads, run_with_scores, signed_scores

TRIALS = signed_scores(GROUPED)
MEANS = TRIALS.mean(axis=0, dtype=float)
NAMES = [f"{layer}-{head}" for layer in range(12) for head in range(8)]
BEST_FIRST = [NAMES[i] for i in np.argsort(-MEANS)]


@pytest.fixture
def run(tmp_path):
    return run_with_scores(tmp_path / "run", GROUPED, TRIALS)


def exported(run, format, **options):
    export_heads(run, format, None, run.path.parent / format, **options)
    return run.path.parent / format


def first_line(file):
    return json.loads(file.read_text().splitlines()[0])


def by_mean(scores):
    return sorted(scores, key=lambda name: np.mean(scores[name]), reverse=True)


def significant_names(run):
    above = {name for name, low in zip(NAMES, run.scores("locos").ci_low, strict=True) if low > 0}
    assert above != set(BEST_FIRST[: len(above)]), "these scores would test nothing new"
    return [name for name in BEST_FIRST if name in above]


def headkv_shares(file, layers, heads):
    means = np.array([np.mean(trials) for trials in first_line(file).values()])
    return (means / means.sum()).reshape(layers, heads)


def duoattention_keeps(folder, sparsity):
    gates = np.loadtxt(folder / "full_attention_heads.tsv", delimiter="\t").clip(0, 1)
    gates += np.random.default_rng(0).uniform(0, 1e-6, gates.shape)
    return gates >= np.quantile(gates, sparsity)


def duoattention_config(folder):
    return json.loads((folder / "config.json").read_text())


def test_csv_rows_are_the_selection_at_full_precision(run):
    rows = list(csv.DictReader(exported(run, "csv", fraction=0.25).read_text().splitlines()))
    assert [f"{row['layer']}-{row['head']}" for row in rows] == BEST_FIRST[:24]
    assert [float(row["score"]) for row in rows] == pytest.approx(np.sort(MEANS)[:-25:-1], 1e-14)


@pytest.mark.parametrize("options", [{}, {"k": 5}])
def test_retrieval_head_holds_every_trial_as_measured_on_one_line(run, options):
    scores = first_line(exported(run, "retrieval-head", **options))
    assert list(scores) == NAMES
    assert list(scores.values()) == TRIALS.T.tolist()


def test_locos_json_lines_up_scores_trials_and_intervals(run):
    content = first_line(exported(run, "locos-json"))
    assert list(content) == ["meta", "scores", "trial_ids", "confidence_intervals"]
    assert content["trial_ids"] == ["t0", "t1", "t2", "t3", "t4", "t5"]
    assert content["scores"] == dict(zip(NAMES, TRIALS.T.tolist(), strict=True))
    for name, mean in zip(NAMES, MEANS, strict=True):
        low, high = content["confidence_intervals"][name]
        assert low < mean < high


def test_core_holds_one_number_a_head(run):
    scores = json.loads(exported(run, "core").read_text())
    assert scores == pytest.approx(dict(zip(NAMES, MEANS, strict=True)))


@pytest.mark.parametrize("format", ["retrieval-head", "core", "locos-json"])
def test_the_top_few_are_the_significant_heads_though_others_score_higher(run, format):
    content = json.loads(exported(run, format, significant=True).read_text())
    expected = significant_names(run)
    assert by_mean(content.get("scores", content))[: len(expected)] == expected


def test_a_cut_inside_a_tie_warns_and_holds_under_any_tie_rule(tmp_path):
    run = run_with_scores(tmp_path / "run", GROUPED, np.ones((2, 96), np.float32))
    with pytest.warns(TieWarning):
        scores = first_line(exported(run, "retrieval-head", k=3))
    assert set(by_mean(dict(reversed(scores.items())))[:3]) == {"0-0", "0-1", "0-2"}


def test_headkv_budgets_are_proportional_and_never_negative(run):
    shares = headkv_shares(exported(run, "headkv"), 12, 8)
    positive = MEANS.clip(min=0).reshape(12, 8)
    assert MEANS.min() < 0 <= shares.min()
    assert shares == pytest.approx(positive / positive.sum(), abs=1e-7)


@pytest.mark.parametrize("k", [5, 90])
def test_headkv_shares_its_pool_among_the_selected_alone(run, k):
    shares = headkv_shares(exported(run, "headkv", k=k), 12, 8)
    assert {f"{layer}-{head}" for layer, head in np.argwhere(shares)} == set(BEST_FIRST[:k])


def test_layers_without_attention_keep_their_rows_and_get_nothing(tmp_path):
    run = run_with_scores(tmp_path / "run", HYBRID, signed_scores(HYBRID))
    attends = [False, True, False, True, False]
    assert headkv_shares(exported(run, "headkv"), 5, 4).any(axis=1).tolist() == attends
    folder = exported(run, "duoattention", fraction=1.0)
    kept = duoattention_keeps(folder, duoattention_config(folder)["sparsity"])
    assert kept.tolist() == [[layer] * 2 for layer in attends]


def test_qrhead_config_names_the_heads_and_the_model(tmp_path):
    name = "lab: #1/tiny\n- 'model'"
    run = run_with_scores(tmp_path / "run", GROUPED, TRIALS, model=name)
    assert yaml.safe_load(exported(run, "qrhead", k=16).read_text()) == {
        "attn_head_set": ",".join(BEST_FIRST[:16]),
        "model_base_class": "tiny\n- 'model'",
        "model_name_or_path": name,
    }


def test_compresskv_ranks_within_every_layer_with_the_selected_first(run):
    ranked = np.argsort(-MEANS.reshape(12, 8)).tolist()
    assert first_line(exported(run, "compresskv")) == {str(i): row for i, row in enumerate(ranked)}
    selected = significant_names(run)
    for layer, heads in first_line(exported(run, "compresskv", significant=True)).items():
        leaders = [name for name in selected if name.startswith(f"{layer}-")]
        assert [f"{layer}-{head}" for head in heads[: len(leaders)]] == leaders
        assert sorted(heads) == list(range(8))


@pytest.mark.parametrize(("reducer", "reduce"), [(None, np.max), ("mean", np.mean)])
def test_duoattention_is_layers_by_kv_heads_and_names_its_reducer(run, reducer, reduce):
    folder = exported(run, "duoattention", reducer=reducer)
    config = duoattention_config(folder)
    assert (config["sink_size"], config["recent_size"]) == (128, 256)
    assert config["reducer"] == reduce.__name__
    groups = reduce(MEANS.reshape(12, 2, 4), axis=2)
    for sparsity in (0.1, 0.5, 0.9):
        expected = groups >= np.quantile(groups, sparsity)
        assert np.array_equal(duoattention_keeps(folder, sparsity), expected)


@pytest.mark.parametrize("k", [1, 7, 23, 24])
def test_duoattention_keeps_k_kv_heads_by_its_sparsity_or_its_threshold(run, k):
    folder = exported(run, "duoattention", k=k)
    config, groups = duoattention_config(folder), MEANS.reshape(12, 2, 4).max(axis=2)
    expected = groups >= np.sort(groups, axis=None)[-k]
    assert np.array_equal(duoattention_keeps(folder, config["sparsity"]), expected)
    gates = np.loadtxt(folder / "full_attention_heads.tsv")
    assert np.array_equal(gates >= config["threshold"], expected)


def test_a_kv_head_is_significant_if_one_of_its_query_heads_is(run):
    folder = exported(run, "duoattention", significant=True)
    expected = (run.scores("locos").ci_low > 0).reshape(12, 2, 4).any(axis=2)
    assert not expected.all()
    kept = duoattention_keeps(folder, duoattention_config(folder)["sparsity"])
    assert np.array_equal(kept, expected)


def test_a_pattern_streams_with_the_sizes_that_were_measured(run):
    run.manifest.compression = Compression.model_construct(sink=4, recent=32)
    config = duoattention_config(exported(run, "duoattention", sink=0))
    assert (config["sink_size"], config["recent_size"]) == (0, 32)


def model_of(layers, kv_heads):
    config = SimpleNamespace(num_hidden_layers=layers, num_key_value_heads=kv_heads)
    return SimpleNamespace(config=SimpleNamespace(get_text_config=lambda: config))


@pytest.fixture
def press_in(monkeypatch):
    """kvpress needs an older transformers, so only the field of its class is stood in for."""

    @dataclass
    class DuoAttentionPress:
        head_compression_ratio: float = 0.0

    monkeypatch.setitem(
        sys.modules, "kvpress", SimpleNamespace(DuoAttentionPress=DuoAttentionPress)
    )
    return lambda folder: runpy.run_path(folder / PRESS_FILE)["LocosPress"]


@pytest.mark.parametrize("kv_heads", [1, 2])
def test_the_press_streams_the_unselected_wherever_its_folder_is(tmp_path, press_in, kv_heads):
    run = run_with_scores(tmp_path / "run", Shape((8,) * 12, (kv_heads,) * 12), TRIALS)
    folder = exported(run, "kvpress", k=5, sink=4, recent=16).rename(tmp_path / "moved")
    press = press_in(folder)()
    sink, recent, pattern = press.load_attention_pattern(model_of(12, kv_heads))
    assert (sink, recent, pattern.shape) == (4, 16, (12, kv_heads))
    streaming = np.argsort(pattern, axis=None)[: round(pattern.size * press.head_compression_ratio)]
    groups = MEANS.reshape(12 * kv_heads, -1).max(axis=1)
    assert set(streaming) == set(np.argsort(groups)[:-5])


def test_the_press_refuses_another_model_and_asks_for_a_missing_ratio(run, press_in):
    press = press_in(exported(run, "kvpress"))
    with pytest.raises(ValueError, match="head_compression_ratio"):
        press()
    with pytest.raises(ValueError, match=r"12 layers x 2 KV heads.* 30 x 3"):
        press(0.5).load_attention_pattern(model_of(30, 3))


def test_the_press_stands_alone(run):
    tree = ast.parse((exported(run, "kvpress") / PRESS_FILE).read_text())
    imported = {
        getattr(node, "module", node.names[0].name)
        for node in ast.walk(tree)
        if isinstance(node, ast.Import | ast.ImportFrom)
    }
    assert imported - sys.stdlib_module_names == {"kvpress", "numpy"}
