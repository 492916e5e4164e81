import json

import pytest

from locos import InputError
from locos._text.encoding import Encoder

from support.needles import grid, read
from support.shared import shared
from support.tiny import tiny_tokenizer

GRID = {"lengths": [600], "depths": 2, "names": 3, "trials": None, "holdout": 0, "seed": 0}


def build(spec):
    return grid(read(spec), "detection", **GRID, measure=len, overhead=0)


def test_our_needles_have_long_answers_that_the_question_does_not_give_away():
    probes = build("niah")
    assert len(probes) == 16 * 2
    for probe in probes:
        [(start, end)], [(first, last)], [gold] = probe.evidence, probe.phrase, probe.answers
        assert start < first < last < end
        assert probe.text[first:last] == gold
        assert probe.text.count(gold) == 1
        assert len(gold.split()) >= 8
        assert not {word for word in gold.split() if len(word) > 4} & {*probe.question.split()}


def test_our_needles_come_with_no_terms_of_use(recwarn):
    read("niah")
    assert not recwarn.list


def test_the_phrase_is_what_wus_detector_watches():
    encoder = Encoder(tiny_tokenizer())
    for trial in encoder.encode_all(build("niah")[:4]):
        watched = encoder.tokenizer.decode([trial.tokens[at] for at in trial.phrase])
        assert watched.strip() == trial.probe.answers[0]
        assert set(trial.phrase) < set(trial.needle)


@pytest.mark.parametrize("path", ["data/niah", "data/niah/needles.jsonl"])
def test_published_needles_are_read_though_one_answer_differs_in_case(path):
    probes = build(f"niah={shared(path)}")
    assert len(probes) == 3 * 2
    assert all(probe.text[slice(*probe.phrase[0])] == probe.answers[0] for probe in probes)
    assert sum(probe.answers[0].startswith("because") for probe in probes) == 2


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"real_needle": "green"}, "row 2: real_needle is not a part"),
        ({"real_needle": "."}, "row 2: real_needle is not a part"),
        ({"question": " "}, "row 2: question"),
    ],
)
def test_a_bad_row_is_named(tmp_path, change, cause):
    row = {"needle": "The door is red.", "question": "What colour?", "real_needle": "red"}
    path = tmp_path / "needles.jsonl"
    path.write_text(f"{json.dumps(row)}\n{json.dumps(row | change)}\n")
    with pytest.raises(InputError, match=cause):
        build(f"niah={path}")
