"""--mode keep-only: only the chosen heads can see the evidence."""

import numpy as np
import pytest
import torch

import locos
from locos import Head
from locos._model import question_sweep

from support import by_hand, oracle
from support.commands import ablation, computed, lines, refused, succeeds, table
from support.tiny import every_head, shared_model, tiny_tokenizer
from support.tiny_trials import encode, question_start, rows

KEEP_ONLY = "--mode", "keep-only"


def replies(model, task, kept, **options):
    options = {"k": len(kept), "controls": [], "max_new_tokens": 3} | options
    found = locos.evaluate(
        model, tiny_tokenizer(), {"mine": kept}, task, mode="keep-only", **options
    )
    return {(each["heads"], each["id"]): each for each in found.replies}


@pytest.mark.parametrize("family", ["llama", "gemma3", "gpt-oss", "jamba", "qwen3-next"])
@torch.no_grad()
def test_replies_and_kl_equal_those_of_a_plain_mask(family, monkeypatch):
    # So that the intact model's logits come in several parts.
    monkeypatch.setattr(question_sweep, "COMPARED_TOKENS", 6)
    model, tokenizer = shared_model(family), tiny_tokenizer()
    heads = every_head(model)
    kept = [heads[1], heads[-2]]
    found = replies(model, rows(), kept, grade=lambda reply, row: False)
    for trial in encode(tokenizer, rows()):
        prompt, reply = trial.tokens, oracle.greedy(model, trial.tokens, 3)
        intact = oracle.logits(model, [*prompt, *reply[:-1]])[-3:].log_softmax(-1)
        for name, blind in (("mine", {*heads} - {*kept}), ("no-head", heads)):
            with by_hand.blinded(model, blind, trial.needle, question_start(trial)):
                own = oracle.logits(model, [*prompt, *reply[:-1]])[-3:].log_softmax(-1)
                logprob = oracle.logprob(model, trial.forcing.tokens, trial.gold)
                output = tokenizer.decode(oracle.greedy(model, prompt, 3), skip_special_tokens=True)
            measured = found[name, trial.probe.id]
            kl = float((intact.exp() * (intact - own)).sum(-1).mean())
            assert measured["kl"] == pytest.approx(kl, rel=2e-2, abs=2e-6)
            assert measured["gold_logprob"] == pytest.approx(logprob, abs=2e-4)
            assert measured["output"].strip() == output.strip()
    assert max(each.get("kl", 0) for each in found.values()) > 1e-5


def test_the_same_prompt_with_other_evidence_has_its_own_result():
    row = {"context": "The key is red. The door is old.", "question": "What?", "answer": "red"}
    task = [row | {"id": word, "evidence": word} for word in ("key is red", "door is old")]
    found = replies(shared_model(), task, [Head(0, 0)])
    logprobs = [found["mine", row["id"]]["gold_logprob"] for row in task]
    assert np.ptp(logprobs) > 1e-4


@torch.no_grad()
def test_a_prompt_with_no_question_is_blinded_after_its_evidence():
    model, tokenizer = shared_model(), tiny_tokenizer()
    task = [
        {"id": "a", "prompt": "The key is red. The key is", "answer": "red", "evidence": "red."}
    ]
    (trial,) = encode(tokenizer, task)
    every = every_head(model)
    with by_hand.blinded(model, every, trial.needle, trial.needle[-1] + 1):
        wanted = oracle.logprob(model, trial.forcing.tokens, trial.gold)
    found = replies(model, task, every)
    assert found["no-head", "a"]["gold_logprob"] == pytest.approx(wanted, abs=2e-4)
    assert found["mine", "a"]["gold_logprob"] == found["none", "a"]["gold_logprob"]
    assert found["mine", "a"]["kl"] == 0


def test_a_run_gains_the_floor_kl_and_paths_beside_its_other_rows(tiny_run):
    succeeds(*ablation(tiny_run))
    before = lines(tiny_run / "ablation_outputs.jsonl")
    plan = succeeds(*ablation(tiny_run, *KEEP_ONLY, "--dry-run", "--json")).json()
    assert any(stage["name"].startswith("paths") for stage in plan["stages"])
    succeeds(*ablation(tiny_run, *KEEP_ONLY))
    after = lines(tiny_run / "ablation_outputs.jsonl")
    assert [line for line in after if line["mode"] != "keep-only"] == before
    kl = [row for row in table(tiny_run / "ablation.csv") if row["metric"] == "kl"]
    assert {(row["heads"], row["k"], row["mode"]) for row in kl} == {
        (*each, "keep-only") for each in (("no-head", "0"), ("locos", "2"), ("random", "2"))
    }
    top = [str(head) for head in locos.load_scores(tiny_run).top(2)]
    assert [line["head"] for line in lines(tiny_run / "circuit.jsonl")] == top
    paths = (tiny_run / "paths.csv").read_bytes()
    (tiny_run / "paths.csv").write_bytes(paths[:30])
    again = succeeds(*ablation(tiny_run, *KEEP_ONLY))
    assert not sum(computed(again, stage) for stage in ("Blinding", "Paths", "Examples"))
    assert (tiny_run / "paths.csv").read_bytes() == paths
    shown = succeeds(*ablation(tiny_run, "--heads", "wu", "--paths", 3)).stdout
    assert "The circuit of the top 3 wu heads" in shown
    succeeds(*ablation(tiny_run, "--heads", "wu", *KEEP_ONLY))
    elsewhere = ablation(tiny_run, "--heads", "wu", *KEEP_ONLY, "--tasks", "probes:literal")
    assert "The circuit" not in succeeds(*elsewhere).stdout
    rankings = [line["heads"] for line in lines(tiny_run / "circuit.jsonl")]
    assert rankings == ["locos"] * 2 + ["wu"] * 3


def test_more_trials_measure_the_kept_heads_again(tiny_run):
    def kept():
        found = lines(tiny_run / "ablation_outputs.jsonl")
        return [line for line in found if line["mode"] == "keep-only"]

    succeeds(*ablation(tiny_run, *KEEP_ONLY, "--paths", 0))
    before = kept()
    succeeds(*ablation(tiny_run, "--trials", 6))
    assert len(kept()) == 3 * 6 and all(line in kept() for line in before)
    assert not (tiny_run / "paths.csv").exists()


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (("--tasks", "arithmetic"), "mark none"),
        (("--tasks", "text"), "mark none"),
        (("--scope", "all"), "other --scope"),
        (("--serve", "server {model} {port}"), "--serve"),
        (("--raw-query",), "--raw-query"),
        (("--paths", 13), "has 12 heads"),
        (("--paths", 2, "--tasks", "probes:literal"), "Add probes"),
    ],
)
def test_what_keep_only_cannot_do_is_refused(tiny_run, more, message):
    assert message in refused(*ablation(tiny_run, *KEEP_ONLY, *more))
    assert not (tiny_run / "ablation.csv").exists()


def test_heads_from_a_file_serve_wherever_a_list_does(tmp_path):
    (file := tmp_path / "heads.txt").write_text("0-1\n2-3\n")
    model, heads = shared_model(), locos.load_heads(file)
    found = locos.paths(model, tiny_tokenizer(), heads, rows(), forced=True)
    assert [each["head"] for each in found.senders] == ["0-1", "2-3"]
    with pytest.raises(locos.InputError, match="looks like a mask"):
        locos.blinded(model, heads, torch.tensor([0, 1, 1, 0])).__enter__()


def test_a_block_has_no_keep_only():
    with pytest.raises(locos.InputError, match="blinded"):
        locos.ablated(shared_model(), [Head(0, 0)], "keep-only").__enter__()
