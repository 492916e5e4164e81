"""`locos-joint`: its effects equal plain autograd, and it finds a head's backup."""

import numpy as np
import pytest
import torch

import locos
from locos._detect.scoring import measure_round
from locos._detectors.fitted import Round, choose, round_sizes
from locos._model.checks import verified
from locos._names import Ablation
from locos._run.runner import Runner

from support import by_hand, oracle
from support.planted import (
    BACKUP,
    HELPER,
    PLANTED,
    backed_up_model,
    planted_rows,
    planted_tokenizer,
)
from support.tiny import GRADIENT_FAMILIES
from support.tiny_trials import encode, rows

JOINT = "locos-joint"
OTHER_MODES = "query-zero", "output-mean", "output-zero"
# The second head of the model.
CHOSEN = 1


def plain_effects(model, family, mode, trial, means):
    """By autograd on the whole text, with each head's ablated output from a pass of its own."""
    layers, tokens = by_hand.attentions(model), list(trial.tokens)
    projections = {n: by_hand.output_projection(layer, family) for n, layer in layers.items()}
    heads = [(n, head) for n in layers for head in range(by_hand.HEADS)]

    def run(ablated):
        seen = {}
        with by_hand.ablated(model, family, ablated, mode, means), torch.enable_grad():
            hooks = [
                module.register_forward_pre_hook(lambda _, args, n=n: seen.update({n: args[0]}))
                for n, module in projections.items()
            ]
            logits = model(input_ids=torch.tensor([tokens]), use_cache=False).logits[0, -1]
            odds = logits.double().softmax(-1)[trial.gold[0]].logit()
        for hook in hooks:
            hook.remove()
        return odds, seen

    odds, clean = run([heads[CHOSEN]])
    slopes, found = torch.autograd.grad(odds, [*clean.values()]), []
    for n, slope in zip(clean, slopes, strict=True):
        other = run([heads[CHOSEN], *(head for head in heads if head[0] == n)])[1][n]
        by_row = (slope * (clean[n] - other)).view(len(tokens), by_hand.HEADS, -1).sum(-1)
        found += by_row[max(trial.context, trial.needle[-1] + 1) :].sum(0).tolist()
    return found


@pytest.mark.parametrize(
    ("family", "mode"),
    [pytest.param(*each.values, "query-mean", marks=each.marks) for each in GRADIENT_FAMILIES]
    + [(family, mode) for family in ("llama", "qwen3-next", "jamba") for mode in OTHER_MODES],
)
def test_effects_equal_the_plain_ones(family, mode, model, tokenizer):
    trials = encode(tokenizer, rows(filler=1)[:2])
    with verified(model) as engine:
        runner = Runner.of(engine, tokenizer)
        found = measure_round(runner, trials, Ablation(mode=mode), trials[:1], [CHOSEN])
    means = by_hand.means(model, family, mode, [trials[0].tokens])
    wanted = plain_effects(model, family, mode, trials[1], means)
    np.testing.assert_allclose(found.effects[1], wanted, atol=1e-3 * np.abs(wanted).max())
    assert found.effects[1, CHOSEN] == pytest.approx(0, abs=1e-4)


@pytest.mark.parametrize("family", ["gemma3"])
def test_candidates_are_judged_by_their_attention_on_the_needle(family, model, tokenizer):
    (trial,) = trials = encode(tokenizer, rows()[1:2])
    with verified(model) as engine:
        found = measure_round(
            Runner.of(engine, tokenizer), trials, Ablation(mode="query-zero"), [], []
        )
    alpha = torch.cat([alpha[0] for _, alpha in oracle.attend(model, trial.tokens)[1].values()])
    wanted = alpha[:, trial.context :, list(trial.needle)].sum(-1).mean(-1).detach()
    np.testing.assert_allclose(found.attention[0], wanted, atol=1e-5)


@pytest.mark.parametrize("name", [JOINT, *(f"{JOINT}-{mode}" for mode in OTHER_MODES)])
def test_a_backup_is_chosen_once_the_head_that_it_backs_up_is_gone(name):
    model, tokenizer, probes = backed_up_model(), planted_tokenizer(), planted_rows("ask")
    scores = locos.detect(model, tokenizer, probes, [name, "locos-total"], progress=False)
    assert scores["locos-total"].top(2) == [PLANTED, HELPER]
    assert scores.top(3) == [PLANTED, BACKUP, HELPER]


def test_only_the_joint_pair_breaks_retrieval():
    model, tokenizer = backed_up_model(), planted_tokenizer()
    pairs = {"joint": [PLANTED, BACKUP], "alone": [PLANTED, HELPER]}
    task = planted_rows("ask", seed=1)
    found = locos.evaluate(
        model, tokenizer, pairs, task, k=2, controls=[], mode="output-zero", progress=False
    )
    accuracy = {
        row["heads"]: row["value"] for row in found.to_table() if row["metric"] == "accuracy"
    }
    assert accuracy == {"none": 1, "joint": 0, "alone": 1}


@pytest.mark.parametrize("seed", range(20))
def test_the_mean_scores_give_the_order_of_choice_among_the_candidates(seed):
    rng, asked, heads = np.random.default_rng(seed), [], 20 + 30 * seed
    attention = rng.random((1, heads))

    def measure(chosen):
        asked.append(list(chosen))
        return Round(rng.normal(size=(3, heads)) * rng.exponential(), attention)

    scores, _ = choose(measure)
    assert np.argsort(-scores.mean(0), kind="stable")[: len(asked[-1])].tolist() == asked[-1]
    assert len(asked) <= len(round_sizes(heads))
    assert attention[0, scores.any(0)].min() >= np.quantile(attention, 0.74)


def test_no_head_is_chosen_if_none_helps():
    harmful = Round(-np.ones((2, 8)), np.arange(16).reshape(2, 8))
    assert choose(lambda _: harmful)[0][0].tolist() == [0] * 6 + [-1] * 2
