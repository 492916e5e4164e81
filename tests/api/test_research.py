"""Detectors of one's own, scores by trial and by step, and ablation curves, from Python."""

import numpy as np
import pytest
import torch

import locos

from support import oracle
from support.commands import ablation, succeeds, table, write_lines
from support.tiny import CHATML, tiny_model, tiny_tokenizer
from support.tiny_trials import assert_close, encode, rows
from support.tokenizers import small_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
TOKENIZER = tiny_tokenizer()
QUICK = {"mode": "output-zero", "max_new_tokens": 2, "progress": False}


@pytest.fixture(scope="module")
def model():
    return tiny_model()


def detect(model, detectors, probes=None, **options):
    probes = probes or rows()
    return locos.detect(model, TOKENIZER, probes, detectors, forced=True, progress=False, **options)


@pytest.fixture(scope="module")
def scores(model):
    return detect(model, ["locos", "dla"])


def mine(view):
    return view.phi[:, view.answer].sum(-1).mean(-1)


def test_a_function_or_a_detector_scores_as_its_built_in_twin_does(model):
    def last_rows(view):
        return view.alpha[..., view.needle].sum(-1).amax(-1).numpy()

    ending = locos.Detector(last_rows, "ending", rows="prompt-end")
    found = detect(model, [mine, "dla", ending, "window"])
    assert found.detector == "mine"
    twins = {"mine": found["dla"].values, "ending": found["window"].values}
    assert_close({name: found[name].values for name in twins}, twins)


def test_a_gradient_detector_is_one_line(model):
    found = detect(
        model, locos.Detector(lambda v: v.phi.sum((1, 2)), "effect", readout="total"), rows()[:1]
    )
    (trial,) = encode(TOKENIZER, rows()[:1])
    first, gold = len(trial.tokens) - 1, list(trial.gold)
    logits, seen = oracle.attend(model, [*trial.tokens, *gold[:-1]])
    odds = logits.double().softmax(-1)[range(first, first + len(gold)), gold].logit().mean()
    weights = [alpha for _, alpha in seen.values()]
    pairs = zip(weights, torch.autograd.grad(odds, weights), strict=True)
    wanted = torch.cat([(alpha * slope)[0, :, first:].sum((1, 2)) for alpha, slope in pairs])
    assert_close({"effect": found.values}, {"effect": wanted.detach().numpy()}, 1e-3)


@pytest.mark.parametrize(
    ("detector", "said"),
    [
        (lambda view: view.alpha.sum(-1), "a score for each of 4 heads"),
        (lambda view: None, "gave NoneType"),
        (lambda view: view.alpha.sum((1, 2)) * torch.nan, "NaN"),
        (locos.Detector(mine, rows="question"), "have no phi"),
        (locos.Detector(mine, "random"), "is taken"),
        (locos.Detector(mine, "wu"), "is taken"),
        ("lokos", "there is no 'lokos'"),
    ],
)
def test_a_faulty_detector_is_named(detector, said, model):
    with pytest.raises(locos.LocosError, match=said):
        detect(model, [detector], rows()[:1])


def test_lengths_are_refused_for_a_file_as_for_rows(model, tmp_path):
    for probes in (rows(), write_lines(tmp_path / "probes.jsonl", rows())):
        with pytest.raises(locos.InputError, match="lengths applies to generated probes"):
            detect(model, "locos", probes, lengths=200)


def test_a_default_length_grows_with_the_template_and_a_typed_one_does_not(model):
    wordy = tiny_tokenizer("The road ran along the river. " * 40 + CHATML)
    options = {"forced": True, "trials": 1, "detectors": "locos", "progress": False}
    (trial,) = locos.detect(model, wordy, **options).best_trials("0-0")
    assert trial["prompt_tokens"] > 256 + 200
    with pytest.raises(locos.InputError, match="too short"):
        locos.detect(model, wordy, lengths=256, **options)


def test_a_heads_best_trial_can_be_traced_step_by_step(model, scores):
    np.testing.assert_allclose(scores.by_trial.mean(0), scores.values, atol=1e-6)
    head, column = locos.Head(1, 2), 6
    best = scores.best_trials(head, 3)
    assert [trial["score"] for trial in best] == sorted(scores.by_trial[:, column], reverse=True)[
        :3
    ]
    trace = locos.trace(model, TOKENIZER, best[0], [head], forced=True)
    assert "".join(trace.tokens).strip() == best[0]["answer"]
    assert trace.by_step[trace.answer, 0].mean() == pytest.approx(best[0]["score"], abs=1e-5)
    assert len(trace.to_table()) == len(trace.tokens) > 1


def test_a_trace_has_the_trials_tokens_where_bos_was_added(model):
    tokenizer, options = small_tokenizer("sentencepiece", bos=True), {"forced": True}
    (best,) = locos.detect(model, tokenizer, rows()[:1], "locos", **options).best_trials("1-2")
    trace = locos.trace(model, tokenizer, best, ["1-2"], **options)
    assert trace.by_step.mean() == pytest.approx(best["score"], abs=1e-5)


def test_the_tokens_that_a_head_promotes(model):
    row, seen = rows()[0], []
    (trial,) = encode(TOKENIZER, [row])
    projection = model.model.layers[1].self_attn.o_proj
    with (
        torch.no_grad(),
        projection.register_forward_pre_hook(lambda _, args: seen.append(args[0])),
    ):
        model(torch.tensor([trial.tokens + trial.gold[:-1]]))
        output = seen[0][0, -len(trial.gold) :, 32:48].mean(0)
        best = (model.lm_head.weight @ projection.weight[:, 32:48] @ output).topk(10)
    (promoted,) = locos.trace(model, TOKENIZER, row, ["1-2"], forced=True).promoted.values()
    assert [token for token, _ in promoted] == [TOKENIZER.decode([i]) for i in best.indices]
    assert [logit for _, logit in promoted] == pytest.approx(best.values.tolist(), abs=1e-4)


def test_a_runs_scores_give_its_other_detectors_and_its_trials(tiny_original):
    loaded = locos.load_scores(tiny_original)
    assert loaded["wu"].values.tolist() == locos.load_scores(tiny_original, "wu").values.tolist()
    assert loaded["dla"].best_trials("0-0", 1)[0]["score"] == loaded["dla"].by_trial[:, 0].max()


def test_evaluate_gives_the_rows_that_the_command_writes(model, tiny_run):
    succeeds(*ablation(tiny_run, "--mode", "query-mean"))
    options = {"trials": 4, "draws": 1, "controls": "random", "progress": False}
    found = locos.evaluate(model, TOKENIZER, locos.load_scores(tiny_run), k=2, **options).to_table()
    written = {tuple(row.values())[:5]: row for row in table(tiny_run / "ablation.csv")}
    assert {row["heads"] for row in found} == {"none", "locos", "random"}
    for row in found:
        twin = written[tuple(map(str, row.values()))[:5]]
        assert list(row) == list(twin)
        assert row["value"] == pytest.approx(float(twin["value"]), abs=1e-5)


def test_evaluate_takes_lists_rows_and_a_grader(model, scores):
    asked = [row | {"mark": number} for number, row in enumerate(rows())]
    rankings = {"mine": scores.top(3), "dla": scores["dla"]}
    found = locos.evaluate(
        model, TOKENIZER, rankings, asked, k=[1, 3], grade=lambda _, row: row["mark"] > 0, **QUICK
    )
    accuracy = {
        (r["heads"], r["k"]): r["value"] for r in found.to_table() if r["metric"] == "accuracy"
    }
    names = ("mine", "dla", "random", "layer-random")
    assert accuracy == {("none", 0): 0.75} | {(name, k): 0.75 for name in names for k in (1, 3)}

    (trial,) = encode(TOKENIZER, asked[:1])
    own = [reply for reply in found.replies if (reply["heads"], reply["k"]) == ("mine", 3)]
    with locos.ablated(model, rankings["mine"], "output-zero"), torch.no_grad():
        logits = model(torch.tensor([trial.tokens + trial.gold[:-1]])).logits[0, -len(trial.gold) :]
    wanted = logits.log_softmax(-1)[range(len(trial.gold)), trial.gold].sum()
    assert own[0]["gold_logprob"] == pytest.approx(float(wanted), abs=1e-4)
    intact = [reply["gold_logprob"] for reply in found.replies if reply["heads"] == "none"]
    paired = found.difference("mine", "none", 3, "gold_logprob")
    assert paired["value"] == pytest.approx(
        np.mean([r["gold_logprob"] for r in own]) - np.mean(intact)
    )
    assert paired["ci_low"] < paired["value"] < paired["ci_high"]
    assert "<svg" in found._repr_html_()


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"heads": {"random": ["0-0"]}}, "call none of them"),
        ({"heads": ["0-0", "0-0"]}, "twice"),
        ({"heads": ["9-0"]}, "no head 9-0"),
        ({"heads": ["0-0"], "k": 2}, "has 1 heads"),
        ({"heads": ["0-0"], "controls": "bottom"}, "No control 'bottom'"),
        ({"heads": ["0-0"], "grade": lambda *_: 0.3}, "True or False"),
        ({"heads": ["0-0"], "grade": lambda *_: (False, "no")}, "True or False"),
    ],
)
def test_evaluate_refuses_what_it_cannot_mean(options, said, model):
    with pytest.raises(locos.InputError, match=said):
        locos.evaluate(model, TOKENIZER, task=rows()[:1], **options, **QUICK)


def test_explain_refuses_a_list_of_passages(model):
    with pytest.raises(locos.InputError, match="Join several passages"):
        locos.explain(model, TOKENIZER, ["It rained.", "Noor left."], "Who left?")
