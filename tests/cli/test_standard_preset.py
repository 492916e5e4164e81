"""The standard preset finds heads on short probes, and tests them on long ones."""

from dataclasses import replace

import pytest
from accelerate import disk_offload

from locos._detect import ranking
from locos._detect.job import read_request
from locos._model.loading import Source
from locos._presets import PRESETS
from locos._report import claims
from locos._run.sources import read_source
from locos._text.encoding import Encoder

from support.commands import ablation, computed, lines, manifest, succeeds, table
from support.tiny import CHATML, tiny_tokenizer

STANDARD, JOINT, CIRCUIT = PRESETS["standard"], "locos-joint", "locos-circuit"
pytestmark = pytest.mark.usefixtures("few_steps")


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, ((160,), (500, 1000), 8)),
        ({"ablation_lengths": "32000"}, ((160,), (32000,), 8)),
        ({"ablation_lengths": "300"}, ((160,), (300,), 4)),
        ({"lengths": "2000"}, ((2000,), (), None)),
        ({"needles": 10}, ((500, 1000), (), None)),
        ({"probes": "niah"}, ((500, 1000), (), None)),
        ({"probes": "builtin,niah"}, ((500, 1000), (), None)),
    ],
)
def test_only_built_in_probes_of_no_given_size_are_shortened(given, expected):
    settings = STANDARD.detection(given)
    assert (settings.lengths, settings.ablation_lengths, settings.ablation_needles) == expected


def test_a_long_template_gets_room_on_both_sides():
    encoder = Encoder(tiny_tokenizer("Be good. " * 150 + CHATML))
    limits = encoder.measure(encoder.frame)
    settings = read_source(STANDARD.detection({})).fitted(encoder).settings
    assert (*settings.lengths, *settings.ablation_lengths) == (
        160 + limits,
        500 + limits,
        1000 + limits,
    )


def test_a_run_that_was_begun_at_full_length_goes_on(tiny_folder, tmp_path, monkeypatch):
    words = "detect", tiny_folder, "-o", tmp_path, "--preset", "standard", "--forced", "--trials", 2
    with monkeypatch.context() as earlier:
        earlier.setitem(PRESETS, "standard", replace(STANDARD, short_length=None))
        assert computed(succeeds(*words), "Detecting") == 2
    assert computed(succeeds(*words), "Detecting") == 0
    assert manifest(tmp_path)["settings"]["lengths"] == [500, 1000]
    assert JOINT not in manifest(tmp_path)["settings"]["detectors"]


def study(model, run, *more):
    few = "--trials", 2, "--ablation-trials", 2, "--k", 1, "--draws", 1, "--max-new-tokens", 1
    short = "--forced", "--ablation-lengths", 400, "--tasks", "probes"
    return succeeds("study", model, "-o", run, "--preset", "standard", *few, *short, *more)


def ablated(run):
    return {(row["task"], row["heads"]) for row in table(run / "ablation.csv")}


def offload(monkeypatch, tmp_path):
    load = Source.model
    monkeypatch.setattr(Source, "model", lambda self: disk_offload(load(self), tmp_path / "disk"))


def test_it_chooses_heads_jointly_and_tests_them(tiny_folder, tmp_path, monkeypatch):
    run = tmp_path / "run"
    study(tiny_folder, run)
    assert {("probes", "locos"), ("probes", JOINT), ("parametric", JOINT)} <= ablated(run)
    assert manifest(run)["relay"]["mode"] == "query-mean+question"
    assert (CIRCUIT, "1", "query-mean+question") in points(run)
    assert points(run, kept=True) == {(h, "1", "keep-only") for h in (CIRCUIT, "locos", "random")}
    assert {line["heads"] for line in lines(run / "circuit.jsonl")} == {CIRCUIT}
    offload(monkeypatch, tmp_path)
    assert "left out" not in study(tiny_folder, run).stderr
    assert JOINT in manifest(run)["detection"]["detectors"]


def test_the_circuit_is_fitted_at_the_shortest_held_out_length(tiny_folder, tmp_path, monkeypatch):
    fitted, learn = [], ranking.learn_masks

    def noting(runner, trials, *more):
        fitted.extend(trials)
        return learn(runner, trials, *more)

    monkeypatch.setattr(ranking, "learn_masks", noting)
    words = "detect", tiny_folder, "-o", tmp_path, "--preset", "standard", "--forced", "--trials", 2
    succeeds(*words, "--ablation-lengths", "700,900")
    assert len(fitted) == 2 and all(600 < len(trial.tokens) <= 700 for trial in fitted)
    succeeds(*ablation(tmp_path, "--heads", CIRCUIT, "--trials", 40, "--k", 0))
    held_out = {line["group"] for line in lines(tmp_path / "ablation_outputs.jsonl")}
    assert not held_out & {trial.probe.group for trial in fitted}


def test_a_study_of_sufficiency_alone_leaves_out_the_tasks_without_evidence(tiny_folder, tmp_path):
    few = "--forced", "--trials", 2, "--ablation-trials", 2, "--max-new-tokens", 1
    words = "--preset", "standard", "--detectors", "locos", "--ablation-lengths", 400, *few
    succeeds("study", tiny_folder, "-o", tmp_path, *words, "--mode", "keep-only")
    assert {(h, k) for h, k, _ in points(tmp_path, kept=True)} == {
        (heads, k) for heads in ("locos", "random") for k in "12"
    }
    assert not points(tmp_path)


def points(run, kept=False):
    rows = [row for row in table(run / "ablation.csv") if (row["mode"] == "keep-only") == kept]
    return {
        (r["heads"], r["k"], r["mode"]) for r in rows if r["task"] == "probes" and r["k"] != "0"
    }


def test_it_sweeps_from_the_question_on_and_confirms_one_point(tiny_folder, tmp_path):
    run, options = tmp_path / "run", ("--heads", "locos,wu,random", "--k", "1,3")
    stages = study(tiny_folder, run, *options, "--dry-run", "--json").json()["stages"]
    done = study(tiny_folder, run, *options)
    swept = {(h, k, "query-mean+question") for h in ("locos", "wu", "random") for k in "13"}
    assert points(run) == swept | {("locos", "1", "query-mean"), ("random", "1", "query-mean")}
    runs = {stage["name"]: stage["runs"] for stage in stages}
    assert (runs["ablation, from the question on"], runs["ablation"], runs["keep-only"]) == (
        7,
        2,
        8,
    )
    assert "from the question on" in done.stdout
    assert "separate question" not in done.stderr
    assert computed(study(tiny_folder, run, *options), "Ablating") == 0


def test_a_short_list_of_heads_is_confirmed_at_a_k_that_it_has(tiny_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(claims, "PAPER_HEADS", 12)
    (mine := tmp_path / "mine.txt").write_text("0-1\n2-3\n")
    few = "--trials", 2, "--ablation-trials", 2, "--max-new-tokens", 1, "--detectors", "locos"
    words = "--preset", "standard", "--forced", "--tasks", "probes", "--heads", mine, *few
    succeeds("study", tiny_folder, "-o", tmp_path / "run", *words)
    assert (str(mine), "2", "query-mean") in points(tmp_path / "run")


def test_a_short_context_gets_the_lengths_that_fit():
    source = read_source(STANDARD.detection({}))
    with pytest.warns(UserWarning, match="stop at 500"):
        fitted = source.fitted(Encoder(tiny_tokenizer(), limit=600))
    assert fitted.settings.ablation_lengths == (500,)


@pytest.mark.parametrize("is_older", [True, False])
def test_an_older_study_or_one_that_asks_for_it_ablates_every_token(
    tiny_folder, tmp_path, monkeypatch, is_older
):
    options = "--heads", "locos", "--detectors", "locos", *([] if is_older else ["--scope", "all"])
    with monkeypatch.context() as earlier:
        if is_older:
            earlier.setitem(PRESETS, "standard", replace(STANDARD, scope="all"))
        study(tiny_folder, tmp_path, *options)
    assert computed(study(tiny_folder, tmp_path, *options), "Ablating") == 0
    assert points(tmp_path) == {("locos", "1", "query-mean")}


def test_a_gpu_tests_at_the_long_lengths_that_fit_and_a_cpu_goes_on_with_them(
    tiny_folder, tmp_path, monkeypatch
):
    words = "detect", tiny_folder, "-o", tmp_path, "--preset", "standard", "--forced", "--trials", 2
    words += "--detectors", "locos"
    with monkeypatch.context() as gpu:
        gpu.setattr(Source, "is_on_gpu", True)
        succeeds(*words)
    assert computed(succeeds(*words), "Detecting") == 0
    assert manifest(tmp_path)["settings"]["ablation_lengths"] == [1000]
    on_gpu = [read_request(None, o, "standard", on_gpu=True) for o in ({}, {"lengths": "2000"})]
    assert [max(source.settings.first_held_out_lengths) for _, source in on_gpu] == [16_000, 2000]


def test_an_offloaded_model_is_studied_without_it(tiny_folder, tmp_path, monkeypatch):
    offload(monkeypatch, tmp_path)
    assert f"{JOINT} is left out" in study(tiny_folder, tmp_path / "run").stderr
    heads = {heads for _, heads in ablated(tmp_path / "run")}
    assert "locos" in heads
    assert not {JOINT, CIRCUIT} & heads


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, True),
        ({"ablation_lengths": "32000"}, True),
        ({"detectors": "locos"}, False),
        ({"thinking": True}, False),
        ({"lengths": "32000"}, False),
        ({"probes": "niah"}, False),
    ],
)
def test_the_joint_ranking_comes_unasked_only_where_it_is_cheap(given, expected):
    assert (JOINT in read_request(None, given, "standard")[0].detectors) == expected
    assert JOINT not in read_request(None, given, "quick")[0].detectors
