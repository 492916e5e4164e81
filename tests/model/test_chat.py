"""Base models, strict templates and models that think."""

import pytest
import torch

import locos
from locos._text import replies
from locos._text.encoding import Encoder
from locos._text.replies import ReplyRules

from support import oracle
from support.tiny import CHATML, EOS, VOCAB, shared_model, tiny_model, tiny_tokenizer
from support.tiny_trials import assert_close, detect, encode, rows

NO_SYSTEM = (
    "{% if messages[0].role == 'system' %}{{ raise_exception('No system turn') }}{% endif %}"
    + CHATML
)
SWITCHED = CHATML + "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"
ALWAYS_OPEN = CHATML + "{{ '<think>\n' }}"
HARMONY = "<|start|>user<|message|>{{ messages[0].content }}<|end|><|start|>assistant"
ROW = rows()[0] | {"answer": "Maya"}
ASKED = f"{ROW['context']}\n\nQuestion: {ROW['question']}"
TURN = f"<|im_start|>user\n{ASKED}<|im_end|>\n<|im_start|>assistant\n"


def saying(model, prompt, reply):
    """Make the model give this reply to a prompt of this length, leaving its attention alone."""

    def steer(_module, _args, kwargs, result):
        positions = kwargs.get("position_ids")
        if positions is None:
            return
        for logits, position in zip(
            result.logits[0], positions[0, kwargs["logits_to_keep"]], strict=True
        ):
            if 0 <= (step := position + 1 - len(prompt)) < len(reply):
                logits.copy_(torch.arange(VOCAB) == reply[step])

    return model.register_forward_hook(steer, with_kwargs=True)


@pytest.mark.parametrize(
    ("template", "bos", "prompt"),
    [
        (None, False, f"{ASKED}\nAnswer:"),
        (None, True, f"<|bos|>{ASKED}\nAnswer:"),
        (NO_SYSTEM, False, TURN),
        (SWITCHED, False, f"{TURN}<think>\n\n</think>\n\n"),
        (ALWAYS_OPEN, False, f"{TURN}<think>\n</think>\n\n"),
        (
            HARMONY,
            False,
            f"<|start|>user<|message|>{ASKED}<|end|><|start|>assistant<|channel|>final<|message|>",
        ),
    ],
    ids=["base", "base with BOS", "no system turn", "switch", "always thinks", "harmony"],
)
def test_the_prompt_suits_the_template_and_thinking_is_off(template, bos, prompt):
    model, tokenizer = shared_model(), tiny_tokenizer(template, bos)
    encoded = tokenizer(prompt, add_special_tokens=False, return_offsets_mapping=True)
    start = prompt.index(ROW["evidence"])
    spans = enumerate(encoded.offset_mapping)
    needle = [i for i, (a, b) in spans if b > start and a < start + len(ROW["evidence"])]
    gold = tokenizer("Maya" if template else " Maya", add_special_tokens=False).input_ids
    if template == HARMONY:  # Its marks are plain text to this tokenizer, so a space follows.
        gold = tokenizer(" Maya").input_ids
    wanted = oracle.scores(model, tokenizer, encoded.input_ids, gold, needle)
    assert_close(detect(model, tokenizer, [ROW]), wanted)


@pytest.mark.parametrize(
    ("family", "template", "thought"),
    [
        ("qwen3", SWITCHED, "<think>\nIs it Maya?\nOr Omar?\n</think>"),
        ("qwen3.5", ALWAYS_OPEN, "Maya, Maya.\n</think>"),
        ("gpt-oss", HARMONY, "<|channel|>analysis<|message|>Maya?<|channel|>final<|message|>"),
        ("qwen3", SWITCHED, ""),
    ],
    ids=["opened by the model", "opened by the template", "harmony", "no thought"],
)
def test_only_the_answer_after_the_thinking_is_scored(family, template, thought):
    model, tokenizer = tiny_model(family), tiny_tokenizer(template)
    (trial,) = encode(tokenizer, [ROW], thinks=True)
    thought, before, answer, end = (
        tokenizer(text).input_ids for text in (thought, "\n\nIt was", " Maya", EOS)
    )
    with saying(model, trial.tokens, thought + before + answer + end):
        found = detect(model, tokenizer, [ROW], forced=False, thinking=True, max_new_tokens=8)
    steps = range(len(before), len(before + answer))
    prompt = [*trial.tokens, *thought]
    assert_close(
        found, oracle.scores(model, tokenizer, prompt, before + answer, trial.needle, steps)
    )


@pytest.mark.parametrize(
    ("reply", "reason"),
    [
        (f"<think>It is Maya.</think> Omar{EOS}", "got 'Omar'"),
        ("<think>" + " Maya" * 30, "still thinking"),
    ],
)
def test_an_answer_within_the_thinking_does_not_count(reply, reason, monkeypatch):
    monkeypatch.setattr(replies, "THINKING_TOKENS", 25)
    model, tokenizer = tiny_model(), tiny_tokenizer(SWITCHED)
    (trial,) = encode(tokenizer, [ROW], thinks=True)
    steered = saying(model, trial.tokens, tokenizer(reply).input_ids)
    with steered, pytest.raises(locos.LocosError, match=reason):
        detect(model, tokenizer, [ROW], forced=False, thinking=True)


def test_a_short_answer_limit_does_not_cut_off_the_opening_mark():
    tokenizer = tiny_tokenizer(SWITCHED)
    (trial,) = encode(tokenizer, [ROW], thinks=True)
    reader = ReplyRules(Encoder(tokenizer, thinks=True), eos=(), max_new_tokens=1)
    tokens = tokenizer("<think>Well.</think> a").input_ids
    ends = [bool(reader.ending(trial, tokens[:count])) for count in range(1, len(tokens) + 1)]
    assert ends == [False] * (len(tokens) - 1) + [True]
    assert reader.parse(trial, tokens).text == "a"


def test_the_tokens_of_a_split_character_share_its_span(tokenizer):
    tokens = tokenizer(" in 東京 now\nMore").input_ids
    (trial,) = encode(tokenizer, [ROW])
    reply = ReplyRules(Encoder(tokenizer), eos=()).parse(trial, tokens)
    assert reply.text == "in 東京 now"
    assert tokenizer.decode([tokens[step] for step in reply.steps((4, 5))]) == "京"
