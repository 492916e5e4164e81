"""locos-circuit and paths: a planted circuit, and plain masks on random models."""

import numpy as np
import pytest
import torch

import locos
from locos import Head
from locos._detect import mask_learning
from locos._detectors.fitted import soft_top_k
from locos._run.scores import select

from support import by_hand, commands, oracle
from support.commands import computed, detection, manifest, refused, succeeds
from support.planted import (
    DECOY,
    FEEDER,
    VALUES,
    WRITERS,
    circuit_model,
    planted_rows,
    planted_tokenizer,
)
from support.tiny import GRADIENT_FAMILIES, every_head, shared_model, tiny_tokenizer
from support.tiny_trials import detect, encode, question_start, rows

CIRCUIT = "locos-circuit"
# The two planted writers are alike, and so may tie.
pytestmark = pytest.mark.filterwarnings("ignore:The cut at k = 2")


@pytest.fixture(scope="module")
def planted():
    model, tokenizer = circuit_model(), planted_tokenizer()
    scores = locos.detect(model, tokenizer, planted_rows("ask"), [CIRCUIT, "locos", "attention"])
    return model, tokenizer, scores


def test_the_planted_circuit_comes_first_and_the_seeds_agree(planted):
    scores = planted[2]
    assert {*scores.top(3)} == {FEEDER, *WRITERS}
    assert FEEDER in scores.top(2)
    assert scores._origin.detection.stability[CIRCUIT] == 1
    # The older detectors miss the feeder, or cannot tell it from the decoy.
    assert FEEDER not in scores["locos"].top(2)
    assert DECOY in scores["attention"].top(4)


def test_the_feeder_and_either_writer_are_enough_and_the_writers_alone_are_not(planted):
    model, tokenizer, scores = planted
    sets = {"circuit": scores.top(2), "writers": WRITERS}
    sets |= {str(writer): [FEEDER, writer] for writer in WRITERS}
    options = {"k": 2, "mode": "keep-only", "controls": []}
    table = locos.evaluate(
        model, tokenizer, sets, planted_rows("ask", seed=1), **options
    ).to_table()
    found = {row["heads"]: row["value"] for row in table if row["metric"] == "accuracy"}
    assert found == dict.fromkeys(["none", *sets], 1) | {"no-head": 0, "writers": 0}


def test_the_planted_paths_and_roles_are_found(planted):
    model, tokenizer, _ = planted
    found = locos.paths(model, tokenizer, [FEEDER, *WRITERS, DECOY], planted_rows("ask"))
    assert [each["role"] for each in found.senders] == ["feeder", "writer", "writer", "unclear"]
    strong = [row for row in found.to_table() if row["score_ci_high"] < -0.1]
    assert {(row["sender"], row["receiver"]) for row in strong} == {
        (str(FEEDER), str(writer)) for writer in WRITERS
    }
    assert all(row["attention_ci_high"] < -0.9 for row in strong)
    for example in found.senders[1]["examples"]:
        assert example["promotes"][0][0] == example["answer"] and example["answer"] in VALUES
        assert (example["query"], example["reads"][0][1]) == ("ask", pytest.approx(1, abs=0.01))


@pytest.mark.parametrize("family", ["llama", "gemma3", "gpt-oss", "jamba"])
def test_paths_equal_those_of_a_plain_mask(family):
    model, tokenizer = shared_model(family), tiny_tokenizer()
    trials = [trial.forcing for trial in encode(tokenizer, rows())]
    heads = every_head(model)

    def plain(blind):
        by_trial = []
        for t in trials:
            with by_hand.blinded(model, blind, t.needle, question_start(t)):
                score = oracle.scores(model, tokenizer, t.tokens, t.gold, t.needle, exact=False)
                seen = oracle.attend(model, [*t.tokens, *t.gold[:-1]])[1].values()
            alpha = torch.cat([weights[0, :, -len(t.gold) :] for _, weights in seen]).detach()
            by_trial.append([alpha[..., [*t.needle]].sum(-1).mean(-1).numpy(), score["locos"]])
        return np.mean(by_trial, axis=0)

    senders, intact = [heads[1], heads[2]], plain([])
    found = locos.paths(model, tokenizer, senders, rows(), forced=True)
    for sender, summary in zip(senders, found.senders, strict=True):
        later = [at for at, head in enumerate(heads) if head.layer > sender.layer]
        own = {row["receiver"]: row for row in found.to_table() if row["sender"] == str(sender)}
        assert {*own} == {str(heads[at]) for at in later}
        attention, score = plain([sender]) - intact
        for name, wanted in (("attention_change", attention), ("score_change", score)):
            measured = [own[str(heads[at])][name] for at in later]
            assert measured == pytest.approx(wanted[later], rel=1e-2, abs=2e-6)
        assert summary["direct"]["value"] == pytest.approx(-score[heads.index(sender)], abs=2e-6)


def test_paths_refuse_bad_heads_and_a_model_that_is_never_right():
    model, tokenizer = shared_model(), tiny_tokenizer()
    for heads, message in (([], "at least one"), ([(9, 0)], "no head 9-0")):
        with pytest.raises(locos.InputError, match=message):
            locos.paths(model, tokenizer, heads, rows())
    with pytest.raises(locos.LocosError, match="forced=True"):
        locos.paths(model, tokenizer, [Head(0, 0)], rows(), max_new_tokens=2)


def test_the_gates_sum_to_k_and_have_the_gradient_of_that():
    scores = torch.randn(3, 12, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    sizes = torch.tensor([1, 4.5, 9], dtype=torch.float64)
    assert soft_top_k(scores, sizes).sum(1) == pytest.approx(sizes, abs=1e-5)
    with torch.enable_grad():
        assert torch.autograd.gradcheck(
            lambda x: soft_top_k(x, sizes), scores.requires_grad_(), eps=1e-3, atol=1e-3
        )


@pytest.mark.parametrize("family", GRADIENT_FAMILIES)
def test_every_family_learns_a_mask(family, model, monkeypatch):
    monkeypatch.setattr(mask_learning, "STEPS", 2)
    scores = detect(model, tiny_tokenizer(), detectors=[CIRCUIT])[CIRCUIT]
    assert ((scores > 0) & (scores < 1)).all()
    assert np.ptp(scores) > 0.01


def test_a_killed_fit_resumes_to_the_same_scores(tiny_folder, tmp_path, monkeypatch, few_steps):
    def words(name):
        return detection(tiny_folder, tmp_path / name, "--detectors", CIRCUIT)

    whole = computed(succeeds(*words("whole")), "Learning the mask")
    update = mask_learning._Fit._update

    def dying(fit, gradient):
        if fit._step == 4:
            raise KeyboardInterrupt
        update(fit, gradient)

    with monkeypatch.context() as patch:
        patch.setattr(mask_learning._Fit, "_update", dying)
        assert commands.locos(*words("killed")).status
    assert computed(succeeds(*words("killed")), "Learning the mask") == whole - 4
    assert commands.results(tmp_path / "killed") == commands.results(tmp_path / "whole")
    assert not computed(succeeds(*words("killed")), "Learning the mask")
    assert 0 <= manifest(tmp_path / "whole")["detection"]["stability"][CIRCUIT] <= 1


def test_ablate_tests_its_necessity_unasked(tiny_folder, tmp_path, few_steps):
    succeeds(*detection(tiny_folder, tmp_path, "--detectors", f"{CIRCUIT},locos", "--trials", 2))
    succeeds("ablate", tmp_path, "--k", 1, "--trials", 1, "--draws", 1, "--mode", "output-zero")
    assert CIRCUIT in {row["heads"] for row in commands.table(tmp_path / "ablation.csv")}


def test_examples_mark_the_gaps_between_pieces_of_evidence():
    row = {"context": "Maya came. It rained. She left.", "question": "Who?", "answer": "Maya"}
    probes = [row | {"evidence": ["Maya came.", "She left."]}]
    found = locos.paths(shared_model(), tiny_tokenizer(), [Head(0, 0)], probes, forced=True)
    reads = "".join(token for token, _ in found.senders[0]["examples"][0]["reads"])
    assert reads.split() == ["Maya", "came.", "…", "She", "left."]


def test_what_needs_scores_by_trial_is_refused(planted, tiny_folder, tmp_path):
    with pytest.raises(locos.InputError, match="one fit"):
        planted[2].best_trials(FEEDER)
    with pytest.raises(locos.InputError, match="one fit"):
        planted[2].top(significant=True)
    with pytest.raises(locos.InputError, match="one fit"):
        select(planted[2], None, None, significant=True)
    assert "one fit: none" in planted[2]._repr_html_()
    words = "detect", tiny_folder, "-o", tmp_path / "run", "--detectors", CIRCUIT, "--thinking"
    assert "rules out --thinking" in refused(*words)
