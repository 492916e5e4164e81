"""A stored trial knows which detectors were tried, so that only what is new is computed."""

import numpy as np
import pytest
import torch

from locos._experiments.scoring import Scorer
from locos._model.decoding.engine import Batch
from locos._model.structure.tracing import recording
from locos._run.work import Work

from support.scorers import lab_of, scored
from support.tiny import tiny_model
from support.tiny_trials import assert_close, encode, rows

NAMES = ["locos", "contrastive", "window", "qr", "atp"]


def resumed(folder, tokenizer, detectors, forced=True, lens=None):
    """The results from a newly opened folder, and the forward calls that they took."""
    model = tiny_model()
    with lab_of(model, tokenizer, Work(folder)) as lab, recording([model]) as calls:
        return Scorer(lab, detectors, forced, lens).score(encode(tokenizer, rows())), len(calls)


@pytest.mark.parametrize("forced", [True, False])
def test_resuming_computes_nothing(forced, tmp_path, tokenizer):
    first, _ = resumed(tmp_path, tokenizer, NAMES, forced)
    assert any(result.declined if forced else result.reason for result in first)
    again, calls = resumed(tmp_path, tokenizer, NAMES, forced)
    assert calls == 0
    np.testing.assert_equal([vars(r) for r in again], [vars(r) for r in first])


def test_an_added_detector_computes_only_what_it_needs(tmp_path, tokenizer, monkeypatch):
    whole = scored(tiny_model(), tokenizer, encode(tokenizer, rows()), NAMES, forced=False)
    resumed(tmp_path, tokenizer, ["locos"], forced=False)
    monkeypatch.delattr(Batch, "answer")
    assert all(result.reason for result in whole)
    assert resumed(tmp_path, tokenizer, ["contrastive"], forced=False)[1] == 0
    with monkeypatch.context() as patch:
        patch.delattr(Scorer, "_score_batch")
        resumed(tmp_path, tokenizer, ["locos", "atp"], forced=False)
    monkeypatch.delattr("locos._experiments.scoring.causal_scores")
    results, _ = resumed(tmp_path, tokenizer, NAMES, forced=False)
    for found, wanted in zip(results, whole, strict=True):
        assert (found.output, found.scores.keys()) == (wanted.output, wanted.scores.keys())
        assert_close(found.scores, wanted.scores)


def test_lost_scores_are_computed_again(tmp_path, tokenizer):
    first, _ = resumed(tmp_path, tokenizer, NAMES)
    for file in tmp_path.glob("*.safetensors"):
        file.unlink()
    again, _ = resumed(tmp_path, tokenizer, NAMES)
    np.testing.assert_equal([vars(r) for r in again], [vars(r) for r in first])


def test_another_lens_voids_only_its_own_scores(tmp_path, tokenizer):
    names, identity = ["locos", "locos-lens"], [torch.eye(32)] * 3
    resumed(tmp_path, tokenizer, names, lens=[torch.zeros(32, 32)] * 3)
    assert resumed(tmp_path, tokenizer, ["locos"])[1] == 0
    results, _ = resumed(tmp_path, tokenizer, names, lens=identity)
    assert_close(
        results[0].scores, {**results[0].scores, "locos-lens": 2 * results[0].scores["locos"]}
    )
