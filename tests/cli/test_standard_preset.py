"""The standard preset finds heads on short probes, and tests them on long ones."""

from dataclasses import replace

import pytest
from accelerate import disk_offload

from locos._detect.job import read_request
from locos._model.loading import Source
from locos._presets import PRESETS
from locos._run.sources import read_source
from locos._text.encoding import Encoder

from support.commands import computed, manifest, succeeds, table
from support.tiny import CHATML, tiny_tokenizer

STANDARD, JOINT = PRESETS["standard"], "locos-joint"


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
    offload(monkeypatch, tmp_path)
    assert "left out" not in study(tiny_folder, run).stderr
    assert JOINT in manifest(run)["detection"]["detectors"]


def test_an_offloaded_model_is_studied_without_it(tiny_folder, tmp_path, monkeypatch):
    offload(monkeypatch, tmp_path)
    assert f"{JOINT} is left out" in study(tiny_folder, tmp_path / "run").stderr
    heads = {heads for _, heads in ablated(tmp_path / "run")}
    assert "locos" in heads
    assert JOINT not in heads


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
