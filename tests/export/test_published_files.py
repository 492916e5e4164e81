"""Files that other projects published, ranked here by each project's own rule."""

import json
import re
from fractions import Fraction

import numpy as np
import pytest

from locos._errors import InputError
from locos._export.reading import read_heads
from locos._heads import Shape

from support.shared import shared

LLAMA_8B = Shape((32,) * 32, (8,) * 32)
PER_TRIAL = [
    "retrieval_head/Mistral-7B-v0.2-hf.json",
    "decore/Llama-2-7b-hf.json",
    "headkv/Meta-Llama-3-8B-Instruct_retrieval_heads.json",
]
CORE = "core/core_temp0.1_prune0.0.json"
COMPRESSKV = "compresskv/Llama-3.1-8B-Instruct_head_idx.json"
QRHEAD = "qrhead/Llama-3.1-8B-Instruct_qr_head_LME.yaml"


def published(name):
    return shared(f"data/formats/{name}")


def names(heads):
    return [str(head) for head in heads]


@pytest.mark.parametrize("name", PER_TRIAL)
def test_per_trial_files_rank_by_mean_with_ties_in_file_order(name):
    trials = json.loads(published(name).read_text().splitlines()[0])
    ranking = read_heads(published(name), LLAMA_8B)
    assert ranking.format == "retrieval-head"
    assert names(ranking) == sorted(trials, key=lambda head: np.mean(trials[head]), reverse=True)
    exact_totals = [sum(map(Fraction, trials[head])) for head in names(ranking)]
    assert np.diff(np.array(exact_totals, dtype=float)).max() < 1e-12


def test_core_ranks_by_score():
    scores = json.loads(published(CORE).read_text())
    ranking = read_heads(published(CORE), LLAMA_8B)
    assert ranking.format == "core"
    assert names(ranking) == sorted(scores, key=scores.get, reverse=True)


def test_qrhead_keeps_its_order():
    ranking = read_heads(published(QRHEAD), LLAMA_8B)
    assert (ranking.format, len(ranking)) == ("qrhead", 16)
    assert ",".join(names(ranking)) == re.search(r'"([\d,-]+)"', published(QRHEAD).read_text())[1]


def test_compresskv_gives_the_first_few_of_every_layer():
    layers = json.loads(published(COMPRESSKV).read_text())
    ranking = read_heads(published(COMPRESSKV), LLAMA_8B)
    assert ranking.format == "compresskv"
    assert ranking == [(layer, layers[str(layer)][n]) for n in range(32) for layer in range(32)]


@pytest.mark.parametrize("name", ["duoattention", "duoattention/full_attention_heads.tsv"])
def test_duoattention_gives_the_kv_heads_above_a_quantile(name):
    gates = np.loadtxt(published("duoattention/full_attention_heads.tsv"), delimiter="\t")
    kv_heads = read_heads(published(name))
    assert (kv_heads.format, kv_heads.is_kv, len(kv_heads)) == ("duoattention", True, 256)
    for sparsity in (0.25, 0.5, 0.75):
        kept = np.argwhere(gates >= np.quantile(gates, sparsity)).tolist()
        assert sorted(map(list, kv_heads.top(len(kept)))) == kept

    query_heads = read_heads(published(name), LLAMA_8B)
    assert not query_heads.is_kv
    assert query_heads == [(layer, 4 * kv + i) for layer, kv in kv_heads for i in range(4)]


@pytest.mark.parametrize("name", [*PER_TRIAL, CORE, COMPRESSKV, "duoattention"])
@pytest.mark.parametrize("other", [Shape((9,) * 30, (3,) * 30), Shape((64,) * 80, (8,) * 80)])
def test_a_smaller_or_larger_model_refuses_them(name, other):
    with pytest.raises(InputError, match=r"32 layers x (32|8 KV) heads") as refusal:
        read_heads(published(name), other)
    assert str(other) in str(refusal.value)
