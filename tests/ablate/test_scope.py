"""--scope question, from the command and from Python."""

from dataclasses import replace

import pytest

import locos
from locos._heads import Head
from locos._model.checks import verified
from locos._names import Ablation
from locos._run.runner import Runner, reply_job
from locos._text.replies import ReplyRules

from support import by_hand, commands, oracle
from support.commands import ablation, lines, refused, succeeds
from support.tiny import shared_model, tiny_tokenizer
from support.tiny_trials import encode, rows

HEADS = (Head(0, 1), Head(1, 2))


def logprobs(model, probes, scope):
    options = {"k": 2, "mode": "output-zero", "scope": scope, "controls": [], "max_new_tokens": 2}
    found = locos.evaluate(model, tiny_tokenizer(), {"mine": HEADS}, probes, **options)
    return [reply["gold_logprob"] for reply in found.replies if reply["heads"] == "mine"]


def test_the_context_is_read_intact_and_the_question_ablated():
    model, trials, wanted = shared_model(), encode(tiny_tokenizer(), rows()), []
    for trial in trials:
        with by_hand.ablated(model, "llama", HEADS, "output-zero", first=trial.context):
            wanted.append(oracle.logprob(model, trial.forcing.tokens, trial.gold))
    found = sorted(logprobs(model, rows(), "question"))
    assert found == pytest.approx(sorted(wanted), abs=2e-4)
    for other in ("all", "decode"):
        assert found != pytest.approx(sorted(logprobs(model, rows(), other)), abs=1e-3)


def test_a_prompt_with_no_separate_question_is_ablated_whole():
    prompts = [{"prompt": f"The key is {n}. The key is", "answer": n} for n in ("red", "old")]
    with pytest.warns(UserWarning, match="no separate question"):
        found = logprobs(shared_model(), prompts, "question")
    assert found == pytest.approx(logprobs(shared_model(), prompts, "all"), abs=1e-5)


def test_the_same_tokens_with_another_question_have_their_own_stored_reply():
    trial = encode(tiny_tokenizer(), rows())[0]
    trials = [trial, replace(trial, context=trial.context // 2)]
    ablations = [Ablation(heads, "output-zero", "question") for heads in ((), HEADS)]
    with verified(shared_model()) as engine:
        runner = Runner.of(engine, tiny_tokenizer())
        rules = ReplyRules(runner.encoder(), (), 1, "never")
        intact, ablated = runner.run(reply_job("", trials, rules, ablations))
    assert intact[0] == intact[1]
    assert abs(ablated[0].gold_logprob - ablated[1].gold_logprob) > 1e-4


def test_a_run_holds_both_scopes_beside_one_intact_model(tiny_run):
    def planned(*more):
        stages = succeeds(*ablation(tiny_run, *more, "--dry-run", "--json")).json()["stages"]
        return next((stage for stage in stages if stage["name"].startswith("ablation")), None)

    question = "--scope", "question"
    assert planned(*question)["computed_tokens"] < planned()["computed_tokens"]
    succeeds(*ablation(tiny_run))
    before = lines(tiny_run / "ablation_outputs.jsonl")
    assert "from the question on" in succeeds(*ablation(tiny_run, *question)).stdout
    after = lines(tiny_run / "ablation_outputs.jsonl")
    assert [line for line in after if line["mode"] != "output-zero+question"] == before
    assert len(after) > len(before)
    assert planned(*question) is None
    assert "from the question on" in succeeds("report", tiny_run).stdout


def test_it_is_refused_where_the_question_is_not_known(tiny_run):
    served = "--scope", "question", "--serve", "echo {model} {port}"
    assert "--scope question" in refused(*ablation(tiny_run, *served))
    refusal = pytest.raises(locos.InputError, match="past_key_values")
    with refusal, locos.ablated(shared_model(), HEADS, "output-zero", scope="question"):
        pass


def test_the_controls_read_few_contexts_and_give_the_same_results(tiny_folder, tmp_path):
    def ablated(scope):
        run = tmp_path / scope
        sizes = "--forced", "--trials", 1, "--lengths", 400, "--needles", 8, "--max-new-tokens", 2
        succeeds("detect", tiny_folder, "-o", run, *sizes, "--detectors", "locos")
        few = "--k", 1, "--heads", "locos", "--mode", "output-zero", "--trials", 48
        done = succeeds("ablate", run, *few, "--scope", scope)
        outputs = commands.lines(run / "ablation_outputs.jsonl")
        return done, [output for output in outputs if output["task"] == "probes:unanswerable"]

    (whole, wanted), (done, found) = ablated("all"), ablated("question")
    assert [commands.computed(each, "Control") for each in (whole, done)] == [3 * 48, 48 + 40]
    assert commands.computed(done, "Ablating") == 2 * 48
    assert [output["output"] for output in found] == [output["output"] for output in wanted]
    logprobs = [output["gold_logprob"] for output in wanted]
    assert [output["gold_logprob"] for output in found] == pytest.approx(logprobs, abs=1e-4)
