"""The paper's claim, on a model where the truth is known."""

import json
from typing import get_args

import pytest
import torch

import locos
from locos._files import read_csv
from locos._names import Mode

from support import commands
from support.planted import (
    COPIER,
    DECOY,
    PLANTED,
    planted_model,
    planted_rows,
    planted_tokenizer,
    two_step_model,
)


def scores_on(trigger):
    scores = locos.detect(planted_model(), planted_tokenizer(), planted_rows(trigger))
    assert scores.trials == 24
    return {
        name: dict(zip(scores.heads, scores[name].values, strict=True))
        for name in ("locos", "attention", "wu")
    }


def accuracy(model, rows):
    tokenizer = planted_tokenizer()
    prompts = torch.tensor(tokenizer([row["prompt"] for row in rows])["input_ids"])
    replies = model.generate(prompts, max_new_tokens=1, pad_token_id=0)[:, -1]
    return sum(tokenizer.decode(t) == r["answer"] for t, r in zip(replies, rows, strict=True)) / 24


def test_locos_ranks_the_planted_head_first_and_far_above_the_decoy():
    scores = scores_on("ask")["locos"]
    assert max(scores, key=scores.get) == PLANTED
    assert scores[PLANTED] == pytest.approx(1, abs=0.01)
    assert scores[DECOY] == pytest.approx(0, abs=1e-6)


def test_attention_cannot_tell_the_planted_head_from_the_decoy():
    scores = scores_on("ask")["attention"]
    assert scores[PLANTED] > 0.9
    assert scores[PLANTED] == pytest.approx(scores[DECOY], abs=1e-6)


def test_wu_finds_the_copying_head_and_misses_the_planted_one():
    assert scores_on("ask")["wu"][PLANTED] == 0
    literal = scores_on("repeat")["wu"]
    assert literal[COPIER] == 1
    assert max(literal, key=literal.get) == COPIER


@pytest.mark.parametrize("mode", get_args(Mode))
def test_only_ablating_the_planted_head_destroys_the_answer(mode):
    model, rows = planted_model(), planted_rows("ask", seed=1)
    options = {
        "tokenizer": planted_tokenizer(),
        "calibration": [row["prompt"] for row in planted_rows("ask", seed=2)],
    }
    with locos.ablated(model, [PLANTED], mode, **options):
        assert accuracy(model, rows) == 0
    with locos.ablated(model, [DECOY, COPIER], mode, **options):
        assert accuracy(model, rows) == 1
    assert accuracy(model, rows) == 1


def test_only_locos_total_finds_a_head_that_acts_through_a_later_layer():
    model, rows = two_step_model(), planted_rows("ask", seed=1)
    scores = locos.detect(model, planted_tokenizer(), planted_rows("ask"), "locos-total,locos")
    assert scores.trials == 24
    assert abs(scores["locos"].values).max() < 1e-4
    total = dict(zip(scores.heads, scores.values, strict=True))
    assert total.pop(PLANTED) > 0.1
    assert max(total.values()) < 1e-4
    with locos.ablated(model, scores.top(1), "output-zero"):
        assert accuracy(model, rows) == 0
    with locos.ablated(model, list(total), "output-zero"):
        assert accuracy(model, rows) == 1


def test_a_study_finds_the_head_and_proves_it_on_held_out_rows(tmp_path):
    planted_model().save_pretrained(tmp_path / "model")
    planted_tokenizer().save_pretrained(tmp_path / "model")
    probes = tmp_path / "probes.jsonl"
    probes.write_text("\n".join(map(json.dumps, planted_rows("ask", count=40))))
    run = tmp_path / "run"
    result = commands.locos("study", tmp_path / "model", "-o", run, "--probes", probes, "--k", 1)
    assert result.status == 0, result.stderr
    found = {
        (row["task"], row["heads"]): float(row["value"])
        for row in read_csv(run / "ablation.csv")
        if row["metric"] == "accuracy"
    }
    assert found["probes", "none"] == found["probes", "bottom"] == 1
    assert found["probes", "layer-random"] == 1
    assert found["probes", "locos"] == found["probes:no-needle", "none"] == 0
