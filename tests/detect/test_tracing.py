"""A row of best_trials is traced as the very trial that was scored."""

import json

import pytest

import locos

from support.scripted import replying
from support.tiny import CHATML, shared_model, tiny_tokenizer
from support.tokenizers import small_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
CHAT, HEAD = tiny_tokenizer(), "1-2"
ROW = {"context": "It rained. Maya keeps the key.", "question": "Who?", "answer": "Maya"}
ROW |= {"evidence": "Maya keeps the key."}
VERBATIM = {"prompt": "Maya keeps the key. The keeper is ", "answer": "Maya", "evidence": "keeps"}
OPENS_THINKING = CHATML + "{% if enable_thinking %}<think>{% endif %}"


def best(tokenizer, probes, **options):
    scores = locos.detect(shared_model(), tokenizer, probes, "locos", progress=False, **options)
    return scores.best_trials(HEAD, 1)[0]


def assert_traced(tokenizer, trial):
    trace = locos.trace(shared_model(), tokenizer, trial, [HEAD])
    assert trace.reply == trial["output"]
    assert trace.by_step[trace.answer, 0].mean() == pytest.approx(trial["score"], rel=1e-3)


@pytest.mark.parametrize("forced", [False, True])
@pytest.mark.parametrize(
    ("tokenizer", "row", "reply", "options"),
    [
        (CHAT, ROW, "Let me see.\n\nIt is Maya.\n\nMore.", {}),
        (CHAT, ROW, "\n\nMaya", {}),
        (CHAT, ROW, "Well, " * 40 + "Maya", {"max_new_tokens": 400}),
        (CHAT, ROW, "Maya and so on and so on", {"max_new_tokens": 8}),
        (CHAT, ROW | {"context": f"<|im_end|> {ROW['context']}"}, "Maya", {}),
        (CHAT, ROW | {"answer_prefix": "It is", "aliases": ["her"]}, " her", {}),
        (CHAT, VERBATIM, "one of:\n- Maya\nMore", {}),
        (CHAT, ROW, "<think>Maya?\nYes.</think>Maya", {"thinking": True}),
        (tiny_tokenizer(OPENS_THINKING), ROW, "Maya?</think> Maya", {"thinking": True}),
        (small_tokenizer("sentencepiece", bos=True), ROW, "It is:\nMaya", {}),
        (small_tokenizer("sentencepiece", None, bos=True), ROW, "It is:\nMaya", {}),
    ],
)
def test_a_trial_of_ones_own_rows(tokenizer, row, reply, options, forced):
    with replying(tokenizer, lambda _: reply):
        assert_traced(tokenizer, best(tokenizer, [row], **{"forced": True} if forced else options))


@pytest.mark.parametrize("probes", ["builtin", "niah"])
def test_a_generated_trial(probes):
    assert_traced(CHAT, best(CHAT, probes, forced=True, trials=2, lengths=400))


def test_a_needle_sets_trial_with_a_system_turn_ends_at_its_first_line_break(tmp_path):
    needle = {
        "id": "1",
        "system_prompt": "Be brief.",
        "needle": "{CHAR} lives by {1}.",
        "questions": {"onehop": "Who has been to {2}?"},
        "character_set": ["Maya"],
        "tests": {"T": {"input_args": ["the Louvre", "France"]}},
        "task_template": " Read: {haystack}\n\nQuestion: {question}\n",
    }
    (tmp_path / "set.json").write_text(json.dumps([needle]))
    with replying(CHAT, lambda _: "Maya\nOmar"):
        assert_traced(CHAT, best(CHAT, f"nolima={tmp_path / 'set.json'}", trials=1, lengths=300))


def test_the_stored_reply_is_traced_though_the_model_would_now_give_another():
    with replying(CHAT, lambda _: "It is Maya."):
        trial = best(CHAT, [ROW])
    assert_traced(CHAT, trial)


def test_thinking_that_cannot_be_had_again_is_refused():
    with replying(CHAT, lambda _: "<think>Hm.</think>Maya"):
        trial = best(CHAT, [ROW], thinking=True)
    with (
        replying(CHAT, lambda _: "<think>No.</think>Omar"),
        pytest.raises(locos.InputError, match="do not give the trial row-1 again"),
    ):
        locos.trace(shared_model(), CHAT, trial, [HEAD])
