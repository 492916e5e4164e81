"""An export reads back as the ranking that the run prints, whichever trials a detector counted."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import locos
from locos._export.job import FORMATS
from locos._export.kv_heads import KV_FORMATS
from locos._run.folder import Run

from support.exported_runs import GROUPED, export_heads, run_with_scores, signed_scores

COUNTED = signed_scores(GROUPED)
# What a run stores of the six trials that a detector counted: a row for each that passed.
STORED = {
    "locos": COUNTED,
    "qr": COUNTED[:3],
    "contrastive": np.insert(COUNTED, 2, np.nan, axis=0),
    "wu@niah": COUNTED[:0],
}


@pytest.fixture(scope="module", params=STORED)
def run(request, tmp_path_factory):
    name, stored = request.param, STORED[request.param]
    scores = run_with_scores(tmp_path_factory.mktemp("all"), GROUPED, COUNTED).scores("locos")
    run = run_with_scores(
        tmp_path_factory.mktemp("run"), GROUPED, np.ones((len(stored) or 1, 96)), name
    )
    run.save_scores(replace(scores, detector=name), stored)
    return run


def strict_json(file):
    return json.loads(file.read_text(), parse_constant=pytest.fail)


def reads_back(run, detector, format, path, k=None):
    export_heads(run, format, detector, path, k=k)
    best, found = run.scores(detector).top(), list(locos.load_heads(path))
    if format in KV_FORMATS:
        shape = run.manifest.model.shape
        best = list(dict.fromkeys((head.layer, shape.kv_head(head)) for head in best))
    if format == "compresskv":
        best, found = (sorted(heads, key=lambda head: head.layer) for heads in (best, found))
    return found[:k] == best[:k]


@pytest.mark.parametrize("format", FORMATS)
def test_every_format_holds_the_printed_ranking(run, format, tmp_path):
    assert reads_back(run, run.main_detector, format, tmp_path / "all")
    assert reads_back(run, run.main_detector, format, tmp_path / "few", k=7)


def test_the_lists_say_what_they_hold(run, tmp_path):
    result = export_heads(run, "locos-json", None, tmp_path / "out")
    content = strict_json(tmp_path / "out")
    ids = {"locos": "t0 t1 t2 t3 t4 t5", "contrastive": "t0 t1 t3 t4 t5 t6"}.get(result.detector)
    assert content["trial_ids"] == (ids or "mean").split()
    assert content["meta"]["scores_hold"] == ("trials" if ids else "mean")
    assert ("the mean over 6 trials" in result.advice) == (not ids)
    expected = COUNTED[:, 0] if ids else [COUNTED[:, 0].mean(dtype=float)]
    assert content["scores"]["0-0"] == pytest.approx(list(expected))


@pytest.mark.parametrize("format", ["retrieval-head", "locos-json"])
def test_a_stored_run_exports_its_rankings(format, tmp_path):
    run = Run.open(Path(__file__).parents[1] / "run/format-1/needles")
    for detector in run.detection.detectors:
        assert reads_back(run, detector, format, tmp_path / detector)


def test_one_group_exports_no_interval_and_has_no_significant_heads(tmp_path):
    run = run_with_scores(tmp_path / "run", GROUPED, COUNTED[:1])
    export_heads(run, "locos-json", None, tmp_path / "json")
    content = strict_json(tmp_path / "json")
    assert content["confidence_intervals"]["0-0"] == [None, None]
    assert reads_back(run, "locos", "csv", tmp_path / "csv")
    assert (tmp_path / "csv").read_text().endswith(",,\n")
    for format in ("csv", "kvpress"):
        with pytest.raises(locos.InputError, match="one fact or group"):
            export_heads(run, format, None, tmp_path / "out", significant=True)
