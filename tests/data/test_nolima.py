import json
import re
from collections import Counter
from itertools import combinations

import pytest

from locos import InputError
from locos._text.encoding import Encoder

from support.needles import grid, read
from support.shared import shared
from support.tiny import tiny_tokenizer

SIDES = ("detection", "calibration", "evaluation")
ENTRY = {
    "id": "01",
    "system_prompt": "",
    "task_template": "Text:\n{haystack}\n\nQ: {question}\nBe brief.",
    "needle": "{CHAR} swims in {1} daily.",
    "questions": {"onehop": "Who lives in {2}?", "twohop": "Who lives in {3}?"},
    "character_set": ["Ada", "Ben", "Cleo"],
    "tests": {"T1": {"input_args": ["the Seine", "Paris", "France"]}},
}


def build(needles, side="detection", **changes):
    usual = {"lengths": [300], "depths": 2, "names": 1, "trials": None, "holdout": 0, "seed": 0}
    usual |= {"measure": lambda text: len(text.split()), "overhead": 10}
    return grid(needles, side, **usual | changes)


def published(name="nolima"):
    return read(f"{name}={shared('data/nolima')}")


def needle_of(probe):
    return probe.text[slice(*probe.evidence[0])]


@pytest.fixture
def write(tmp_path):
    def written(*entries):
        path = tmp_path / "needle_set.json"
        path.write_text(json.dumps(entries, indent=1))
        return path

    return written


@pytest.fixture
def hub(monkeypatch, tmp_path, write):
    asked = []

    def download(repo, filename, *, repo_type, revision):
        assert (repo, repo_type) == ("amodaresi/NoLiMa", "dataset")
        assert re.fullmatch("[0-9a-f]{40}", revision)
        asked.append(filename)
        (tmp_path / "book.txt").write_text("Ada left early. Rain fell on the hub.")
        return str(write(ENTRY) if filename.endswith(".json") else tmp_path / "book.txt")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    return asked


def test_a_question_key_that_is_a_number_still_gives_a_kind(write):
    path = write(ENTRY | {"questions": {"1": "Who?", "twohop2": "Who else?"}})
    needles = read(f"nolima:hard={path}").needles
    assert [needle.kind for needle in needles] == ["custom", "twohop"]


def test_the_papers_grids():
    with pytest.warns(UserWarning, match="non-commercial"):
        needles = published()
    lengths = range(150, 250, 10)
    detection = build(needles, lengths=lengths, depths=10, names=3)
    assert len({probe.id for probe in detection}) == 9600
    golds = Counter(probe.answers[0] for probe in detection)
    assert golds == {"Yuki": 3200, "Stuart": 3200, "Katie": 3200}
    evaluation = build(needles, "evaluation", lengths=lengths[:5], depths=5)
    assert Counter(probe.answers for probe in evaluation) == {("Yuki",): 800}


@pytest.mark.parametrize(
    ("name", "kinds"),
    [
        ("nolima", {"onehop": 32}),
        ("nolima:twohop", {"twohop": 26}),
        ("nolima:hard", {"onehop": 2, "twohop": 8}),
    ],
)
def test_each_variant_has_its_published_pairs(name, kinds):
    needles = published(name)
    probes = build(needles, depths=1)
    assert needles.name == name.replace(":", "-")
    assert Counter(probe.kind for probe in probes) == kinds
    assert not any("{" in needle_of(probe) + probe.question for probe in probes)


def test_twins_and_repeated_needles_are_one_fact():
    probes = build(published())
    for cue in ("Kiasma", "lactose", "vegan", "Witbank"):
        about = [probe for probe in probes if cue in needle_of(probe)]
        assert len(set(map(needle_of, about))) == 2
        assert len({probe.group for probe in about}) == 1
    assert len({probe.group for probe in probes}) == 14


def test_held_out_sides_share_no_fact_or_name_and_the_gold_rotates():
    needles = published()
    sides = [build(needles, side, holdout=0.3, depths=3) for side in SIDES]
    for a, b in combinations(sides, 2):
        assert not {probe.group for probe in a} & {probe.group for probe in b}
        assert not {probe.answers for probe in a} & {probe.answers for probe in b}
    assert sum(map(len, sides)) == 32 * 3
    assert list(Counter(probe.answers for probe in sides[2]).values()) == [10, 10, 10]
    every_name = build(needles, "evaluation", holdout=0.3, names=10)
    assert len({probe.id for probe in every_name}) == len(every_name) == 10 * 2 * 3


def test_the_prompt_is_the_entrys_template(write):
    path = write(ENTRY | {"system_prompt": "You read closely."})
    encoder = Encoder(tiny_tokenizer())
    real = {"measure": encoder.measure, "overhead": encoder.measure(encoder.frame)}
    for trial in encoder.encode_all(build(read(f"nolima={path}"), **real)):
        assert needle_of(trial.probe) == "Ada swims in the Seine daily."
        assert f"Text:\n{trial.probe.text}\n\nQ: Who lives in Paris?\nBe brief." in trial.prompt
        assert "You read closely." in trial.prompt
        assert len(trial.tokens) <= 300


def test_the_hub_gives_needles_and_a_haystack_that_names_no_character(hub):
    [probe] = build(read("nolima"), depths=1)
    assert hub[0] == "needlesets/needle_set.json"
    assert hub[1:] == [f"haystack/rand_shuffle/rand_book_{n}.txt" for n in range(1, 6)]
    assert "Rain fell on the hub." in probe.text
    assert probe.text.count("Ada") == 1


def test_only_what_the_user_did_not_give_is_downloaded(hub, write, tmp_path):
    read(f"nolima={write(ENTRY)}")
    assert hub == []
    (tmp_path / "mine.txt").write_text("My own words.")
    assert "My own words." in build(read("nolima:hard", tmp_path / "mine.txt"))[0].text
    assert hub == ["needlesets/needle_set_hard.json"]


def test_a_failed_download_names_the_remedy(monkeypatch):
    def offline(*args, **kwargs):
        raise ConnectionError("no route")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", offline)
    with pytest.raises(InputError, match=r"no route\n.*nolima:twohop=PATH"):
        read("nolima:twohop")


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        ([], "holds no rows"),
        ([ENTRY, ENTRY], "2 entries with the id 01"),
        ([ENTRY | {"needle": "Nobody swims."}], "lacks {CHAR}"),
        ([ENTRY | {"needle": "{CHAR} swims in {4}."}], "test T1 has no input_args"),
        ([ENTRY | {"task_template": "{question} {haystack}"}], "task_template lacks"),
        ([ENTRY | {"character_set": []}], "character_set"),
        ([ENTRY | {"questions": {"twohop": "Who?"}}], "no onehop questions"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(write, entries, cause):
    with pytest.raises(InputError, match=re.escape(cause)):
        read(f"nolima={write(*entries)}")


def test_a_missing_file_and_an_unsplittable_one_are_refused(write, tmp_path):
    with pytest.raises(InputError, match="holds no needlesets/needle_set"):
        read(f"nolima={tmp_path}")
    with pytest.raises(InputError, match="Cannot read"):
        read(f"nolima={tmp_path / 'absent.json'}")
    with pytest.raises(InputError, match="--holdout 0"):
        build(read(f"nolima={write(ENTRY)}"), "evaluation", holdout=0.3)
