"""Published data sets, as their authors and the Hub lay them out."""

import json

import pytest

from locos._data.files import read_probes
from locos._errors import InputError

from support.shared import shared

HOTPOT = {
    "_id": "a1",
    "question": "Where does the elm's owner live?",
    "answer": "Kent",
    "supporting_facts": [["Elm", 1], ["Ann", 0]],
    "context": [["Elm", ["A tree.", " Ann owns it.", " "]], ["Ann", ["Ann lives in Kent."]]],
}
ON_THE_HUB = HOTPOT | {
    "supporting_facts": {"title": ["Elm", "Ann"], "sent_id": [1, 0]},
    "context": {
        "title": ["Elm", "Ann"],
        "sentences": [["A tree.", " Ann owns it.", " "], ["Ann lives in Kent."]],
    },
}
PARAGRAPHS = {
    "title": ["Oak", "Elm"],
    "paragraph_text": ["A tree.", "Elms grow in Kent."],
    "is_supporting": [False, True],
}


def evidence(probe):
    return [probe.text[start:end] for start, end in probe.evidence]


def test_hotpotqa():
    [probe] = read_probes([HOTPOT])
    assert (probe.id, probe.text) == ("a1", "Elm\nA tree. Ann owns it.\n\nAnn\nAnn lives in Kent.")
    assert evidence(probe) == ["Ann owns it.", "Ann lives in Kent."]
    assert read_probes([ON_THE_HUB]) == [probe]
    assert read_probes([HOTPOT | {"answer": "yes"}])[0].rivals == ("no",)


def test_a_supporting_fact_that_names_no_sentence_is_counted_and_ignored():
    with pytest.warns(UserWarning, match="name no sentence: 2"):
        [probe] = read_probes(
            [HOTPOT | {"supporting_facts": [["Elm", 0], ["Elm", 902], ["Ash", 0]]}]
        )
    assert evidence(probe) == ["A tree."]
    with pytest.raises(InputError, match="row 1: the paragraphs are malformed"):
        read_probes([HOTPOT | {"context": [["Elm"]]}])


@pytest.mark.parametrize(
    "paragraphs",
    [
        PARAGRAPHS,
        [dict(zip(PARAGRAPHS, p, strict=True)) for p in zip(*PARAGRAPHS.values(), strict=True)],
    ],
)
def test_musique(paragraphs):
    row = {"id": "2hop", "paragraphs": paragraphs, "question": "Where?", "answer": "Kent"}
    with pytest.warns(UserWarning, match="unanswerable questions left out: 1"):
        [probe] = read_probes([row | {"answerable": False}, row | {"answer_aliases": ["KEN"]}])
    assert probe.text == "Oak\nA tree.\n\nElm\nElms grow in Kent."
    assert (evidence(probe), probe.answers) == (["Elms grow in Kent."], ("Kent", "KEN"))


def test_squad_2_loses_its_unanswerable_questions():
    context, asked = "Hi. Al ran.", {"id": "q", "question": "Who?"}
    qas = [
        asked | {"answers": [], "plausible_answers": [{"text": "Hi"}], "is_impossible": True},
        asked | {"answers": [{"text": "Al", "answer_start": 4}], "is_impossible": False},
    ]
    original = [{"data": [{"title": "T", "paragraphs": [{"context": context, "qas": qas}]}]}]
    answers = [{"text": [], "answer_start": []}, {"text": ["Al"], "answer_start": [4]}]
    for rows in (original, [asked | {"context": context, "answers": given} for given in answers]):
        with pytest.warns(UserWarning, match="unanswerable questions left out: 1"):
            [probe] = read_probes(rows)
        assert evidence(probe) == ["Al ran."]


@pytest.mark.filterwarnings("error")
def test_the_evidence_of_real_hotpotqa_is_its_supporting_facts():
    path = shared("data/hotpotqa/dev_sample.json")
    for probe, row in zip(read_probes(path), json.loads(path.read_bytes()), strict=True):
        facts = {dict(row["context"])[title][n].strip() for title, n in row["supporting_facts"]}
        assert (set(evidence(probe)), probe.answers[0]) == (facts, row["answer"])
