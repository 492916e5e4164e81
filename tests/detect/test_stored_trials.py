"""A stored trial knows which detectors were tried, so that only what is new is computed."""

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from locos._model.answering import Batch
from locos._model.modules import recording

from support.scorers import runner_of, scored, scorer_of
from support.tiny import shared_model
from support.tiny_trials import assert_close, encode, rows

NAMES = ["locos", "contrastive", "window", "qr", "atp"]


def resumed(folder, tokenizer, detectors, forced=True, lens=None):
    """The results from a newly opened folder, and the forward calls that they took."""
    model = shared_model()
    with runner_of(model, tokenizer, folder) as runner, recording([model]) as calls:
        return scorer_of(runner, detectors, forced, lens).score(encode(tokenizer, rows())), len(
            calls
        )


@pytest.mark.parametrize("forced", [True, False])
def test_resuming_computes_nothing(forced, tmp_path, tokenizer):
    first, _ = resumed(tmp_path, tokenizer, NAMES, forced)
    assert any(result.declined if forced else result.reason for result in first)
    again, calls = resumed(tmp_path, tokenizer, NAMES, forced)
    assert calls == 0
    np.testing.assert_equal([vars(r) for r in again], [vars(r) for r in first])


def test_an_added_detector_computes_only_what_it_needs(tmp_path, tokenizer, monkeypatch):
    whole = scored(shared_model(), tokenizer, encode(tokenizer, rows()), NAMES, forced=False)
    resumed(tmp_path, tokenizer, ["locos"], forced=False)
    monkeypatch.delattr(Batch, "answer")
    assert all(result.reason for result in whole)
    assert resumed(tmp_path, tokenizer, ["contrastive"], forced=False)[1] == 0
    with monkeypatch.context() as patch:
        patch.delattr("locos._detect.scoring.score_rows")
        resumed(tmp_path, tokenizer, ["locos", "atp"], forced=False)
    monkeypatch.delattr("locos._detect.scoring.score_corrupted")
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
    names, run, lens = ["locos", "locos-lens"], tmp_path / "work", tmp_path / "lens.safetensors"
    save_file({f"{layer}.weight": torch.zeros(32, 32) for layer in range(3)}, lens)
    (first, *_), _ = resumed(run, tokenizer, names, lens=lens)
    assert resumed(run, tokenizer, ["locos"])[1] == 0
    save_file({f"{layer}.weight": torch.eye(32) for layer in range(3)}, lens)
    (second, *_), _ = resumed(run, tokenizer, names, lens=lens)
    direct = first.scores["locos"]
    assert_close(first.scores, {"locos": direct, "locos-lens": direct})
    assert_close(second.scores, {"locos": direct, "locos-lens": 2 * direct})
