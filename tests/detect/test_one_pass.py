"""The one-pass detectors equal plain loops over eager attention."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from locos._detectors.baselines import contrastive_shares

from support import oracle
from support.scorers import scored
from support.tiny import shared_model, tiny_model
from support.tiny_trials import assert_close, by_trial, detect, encode, rows

# A shared cache, a window, a recurrent state, a text that is read anew, and eager attention.
FAMILIES = ["llama", "gemma3", "qwen3-next", "jamba", "gpt-oss"]
MEASURES = ["needle-phi", "answer-phi"]
REPLY_TOKENS = 4


@torch.no_grad()
def attention(model, tokens):
    """[heads, rows, keys]"""
    _, seen = oracle.attend(model, list(tokens))
    return torch.cat([weights[0] for _, weights in seen.values()]).double().numpy()


def top_in(row, count, needle):
    return [j for j in np.argsort(-row)[:count] if j in needle and row[j] > 0]


def of_reply(model, trial, output, steps):
    needle, n = list(trial.needle), len(trial.needle)
    heads = attention(model, [*trial.tokens, *output[:-1]])[:, len(trial.tokens) - 1 :]
    others = [step for step in range(len(output)) if step not in steps]
    shares = np.array([[len(top_in(row, 10, needle)) / 10 for row in head] for head in heads])
    baseline = shares[:, others].mean(1) if others else 0
    gains = np.maximum(shares[:, steps].mean(1) - baseline, 0)
    found = {
        "headkv-r2": [sum(row[top_in(row, n, needle)].sum() for row in h) / n for h in heads],
        "srh": heads[:, steps][..., needle].sum((1, 2)),
    }
    if gains.max() + 1e-9 >= 2 * n / len(trial.tokens):
        found["contrastive"] = gains / gains.sum()
    return found


def of_prompt(model, tokenizer, row):
    def mass(of):
        return attention(model, of.tokens)[..., list(of.needle)].sum(-1)

    (trial,) = encode(tokenizer, [row])
    own = mass(trial)
    found = {"window": own[:, -8:].max(1)}
    if trial.question:
        (null,) = encode(tokenizer, [row | {"question": "N/A"}])
        assert tokenizer.decode([null.tokens[j] for j in null.question]).strip() == "N/A"
        found["qr"] = own[:, list(trial.question)].mean(1) - mass(null)[:, null.question].mean(1)
    return found


def assert_same(found, wanted):
    assert found.keys() == wanted.keys()
    assert_close(found, wanted)


@pytest.mark.parametrize("family", FAMILIES)
def test_forced_scores_equal_the_plain_ones(family, model, tokenizer):
    names = ["contrastive", "window", "headkv-r2", "srh", "qr"]
    results = by_trial(model, tokenizer, rows(), names)
    for row, trial, result in zip(rows(), encode(tokenizer, rows()), results, strict=True):
        wanted = of_reply(model, trial, trial.gold, list(range(len(trial.gold))))
        if family == "jamba":  # It has no positions, so equal tokens tie for the top places.
            wanted = result | {"srh": wanted["srh"]}
        assert_same(result, wanted | of_prompt(model, tokenizer, row))
    assert any(result["headkv-r2"].any() for result in results)
    assert ["qr" in result for result in results] == [True, True, True, False]


@pytest.mark.parametrize("family", FAMILIES[:3])
def test_generated_replies_and_the_gate(family, tokenizer):
    # With tied embeddings a random model repeats one token, which leaves no other steps.
    model, probes, replies = tiny_model(family, seed=1, tie_word_embeddings=False), [], []
    # A short needle near the end lets the contrast reach its threshold.
    near = [row | {"evidence": "left"} for row in rows(filler=8)[:2]]
    for row, trial in zip(near + rows(), encode(tokenizer, near + rows()), strict=True):
        output = oracle.greedy(model, trial.tokens, REPLY_TOKENS)
        words = [tokenizer.decode([token]) for token in output]
        text = "".join(words).lower()
        lone = [
            i
            for i, word in enumerate(words)
            if word[1:].isalpha() and word[0] == " " and text.count(word.lower().strip()) == 1
        ]
        lone = [i for i in lone if not "".join(words[i + 1 :])[:1].isalnum()]
        if lone and text.isascii() and text.isprintable():
            probes.append(row | {"answer": words[lone[-1]].strip()})
            replies.append((trial, output, lone[-1:]))
    assert len(probes) >= 2
    wrong = rows()[0] | {"answer": "Zanzibar"}
    names = ["contrastive", "window", "headkv-r2", "srh", "qr"]
    options = {"forced": False, "max_new_tokens": REPLY_TOKENS}
    *passed, failed = by_trial(model, tokenizer, [*probes, wrong], names, **options)
    for row, result, reply in zip(probes, passed, replies, strict=True):
        assert_same(result, of_reply(model, *reply) | of_prompt(model, tokenizer, row))
    # With sliding layers, no head's contrast reaches the threshold here.
    assert any("contrastive" in result for result in passed) == (family != "gemma3")
    assert_same(failed, of_prompt(model, tokenizer, wrong))


@pytest.mark.parametrize("family", ["gemma2", "qwen3-next"])
def test_a_question_longer_than_a_chunk(family, model, tokenizer):
    row = rows()[0] | {"question": "Who came along the cold river road? " * 70}
    assert len(encode(tokenizer, [row])[0].question) > 512
    assert_same(detect(model, tokenizer, [row], ["window", "qr"]), of_prompt(model, tokenizer, row))


@pytest.mark.parametrize("family", ["llama", "qwen3-next"])
def test_a_prompt_shorter_than_the_window_of_rows(family, model, tokenizer):
    row = {"prompt": "the road was", "answer": "cold", "evidence": "road"}
    assert len(encode(tokenizer, [row])[0].tokens) < 8
    assert_same(detect(model, tokenizer, [row], ["window"]), of_prompt(model, tokenizer, row))


def test_contrastive_keeps_a_trial_from_twice_the_chance_level():
    gains = torch.tensor([0.7, 0.5]) - 0.4
    assert contrastive_shares(gains, 0.15).tolist() == pytest.approx([0.75, 0.25])
    assert contrastive_shares(gains, 0.16) is None


@pytest.mark.parametrize("family", FAMILIES[:3])
def test_the_needles_contribution_and_the_answers_part_of_it(family, model, tokenizer):
    row = rows()[2]
    result, absent = by_trial(model, tokenizer, [row, row | {"answer": "Paris"}], MEASURES)
    (trial,) = encode(tokenizer, [row])
    first = len(trial.tokens) - 1
    u = model.get_output_embeddings().weight[list(trial.gold)].detach()
    phi = []
    for written, weights in oracle.attend(model, [*trial.tokens, *trial.gold[:-1]])[1].values():
        (slope,) = torch.autograd.grad((written[0, first:] * u).sum(), weights, retain_graph=True)
        phi.append((weights * slope)[0, :, first:].detach().mean(1))
    names = [j for j in trial.needle if tokenizer.decode(trial.tokens[j]).strip() in "Omar"]
    names = [j for j in names if j > trial.needle[0]]
    assert tokenizer.decode([trial.tokens[j] for j in names]) == " Omar" * 5
    wanted = {"needle-phi": list(trial.needle), "answer-phi": names}
    assert_same(result, {k: torch.cat(phi)[:, at].sum(1).numpy() for k, at in wanted.items()})
    assert absent["needle-phi"].any()
    assert not absent["answer-phi"].any()


def test_wu_scores_the_phrase_and_locos_the_needle(tokenizer):
    model, whole = tiny_model(), encode(tokenizer, rows())[3]
    trial = replace(whole, phrase=whole.needle[3:-1])
    before, after = scored(model, tokenizer, [whole, trial], ["wu", "wu-strict", "locos"])
    wanted = oracle.scores(model, tokenizer, trial.tokens, trial.gold, trial.phrase, exact=False)
    assert wanted["wu"].any()
    assert not np.allclose(before.scores["wu"], wanted["wu"])
    assert_close(after.scores, wanted | {"locos": before.scores["locos"]})


def test_qr_leaves_out_verbatim_prompts(tokenizer):
    names = [
        "locos",
        "attention",
        "dla",
        "locos-exact",
        "wu",
        "wu-strict",
        "window",
        "headkv-r2",
        "srh",
    ]
    asked, verbatim = by_trial(shared_model(), tokenizer, rows()[2:], [*names, "qr"])
    assert (list(asked), list(verbatim)) == ([*names, "qr"], names)
