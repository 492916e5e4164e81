import csv
import json
import re
from collections import Counter
from hashlib import sha256

import pytest

from locos import InputError
from locos._ablate.workloads import TaskSet
from locos._data.tasks import is_task, load_task
from locos._options import AblateSettings, DetectSettings
from locos._text.encoding import Encoder

from support.shared import shared
from support.tiny import tiny_tokenizer

STORY = {"input": "Ann took the cup. Ann went home.", "question": "Where is it? ", "target": "home"}
HOPS = {
    "id": "2hop__1",
    "paragraphs": [
        {"title": "Oak", "paragraph_text": "A tree.", "is_supporting": False},
        {"title": "Elm", "paragraph_text": "Elms grow in Kent.", "is_supporting": True},
    ],
    "question": "Where do elms grow?",
    "answer": "Kent",
    "answer_aliases": ["Kent, England"],
}


def pair(subj, obj, s_pop, o_pop):
    answers = json.dumps([obj, f'"{obj}" town'])
    popularity = {"s_pop": s_pop, "o_pop": o_pop}
    return {
        "subj": subj,
        "obj": obj,
        "question": f"{subj}?",
        "possible_answers": answers,
    } | popularity


def write_tsv(path, rows):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0], delimiter="\t")
        writer.writeheader()
        writer.writerows(rows)


def test_cities_are_large_unambiguous_and_not_answered_by_their_names():
    task = load_task("cities", None, 0)
    country = {re.search("of (.*) in", p.question)[1]: p.answers[0] for p in task.probes}
    assert len(country) == 200
    assert (country["Tokyo"], country["London"]) == ("Japan", "United Kingdom")
    assert not {"Mexico City", "Singapore", "Hyderabad", "Lyon"} & set(country)
    assert task.probes[0].chance == list(country.values()).count("China") / 200


def test_cities_keep_the_order_that_stored_runs_rest_on():
    asked = [(probe.question, probe.answers) for probe in load_task("cities", 1000, 0).probes]
    assert sha256(json.dumps(asked).encode()).hexdigest()[:16] == "10709bcd166f161b"


def test_every_sum_is_right_and_no_example_is_asked():
    task = load_task("arithmetic", 10_000, 0)
    examples = task.probes[0].framing.examples
    sums = {probe.question: probe.answers[0] for probe in task.probes}
    assert len(task.probes) == len(sums) == 10**3 * 3**2 - 4
    assert len(examples) == 4
    assert not set(dict(examples)) & set(sums)
    for question, answer in [*sums.items(), *examples]:
        assert eval(re.fullmatch(r"What is ([-+*() \d]+)\?", question)[1]) == int(answer)


def test_a_parametric_prompt_is_a_system_line_four_examples_and_the_question():
    task = load_task("arithmetic", 1, 0)
    [probe] = task.probes
    prompt = Encoder(tiny_tokenizer()).encode(probe).prompt
    assert probe.framing.system in prompt
    assert prompt.count("What is") == 5
    assert f"user\n{probe.question}<" in prompt
    assert (task.max_new_tokens, task.stop) == (50, "line")
    assert task.grade(f"{probe.answers[0]}.", probe)
    assert not task.grade(f"Maybe {probe.answers[0]}", probe)


def test_popqa_takes_the_most_popular_pairs_once_each(tmp_path):
    rows = [pair("Obscure", "Rome", 1, 900), pair("Peru", "Lima", 50, 40)]
    rows += [pair("Lima", "Peru", 40, 50), pair("Orwell", "1984", 90, 90)]
    write_tsv(tmp_path / "test.tsv", rows)
    task = load_task(f"popqa={tmp_path}", None, 0)
    assert task.name == "popqa"
    assert [probe.question for probe in task.probes] == ["Orwell?", "Peru?", "Obscure?"]
    assert task.probes[0].answers == ("1984", '"1984" town')
    assert task.probes[0].chance == 1 / 3


def test_musique_keeps_its_paragraphs_in_order_and_only_answerable_rows(tmp_path):
    path = tmp_path / "dev.jsonl"
    path.write_text(f"{json.dumps(HOPS)}\n{json.dumps(HOPS | {'id': 'x', 'answerable': False})}")
    direct, steps = (load_task(f"{name}={path}", None, 0) for name in ("musique", "musique:steps"))
    [probe], [stepwise] = direct.probes, steps.probes
    assert probe.text == "Oak\nA tree.\n\nElm\nElms grow in Kent."
    assert [probe.text[a:b] for a, b in probe.evidence] == ["Elms grow in Kent."]
    assert probe.answers == ("Kent", "Kent, England")
    assert (direct.name, direct.max_new_tokens, direct.stop) == ("musique", 50, "line")
    assert (steps.name, steps.max_new_tokens, steps.stop) == ("musique:steps", 8192, "never")
    assert direct.grade("In Kent.", probe)
    assert not steps.grade("In Kent? <answer>Essex</answer>", stepwise)
    assert steps.grade("Elms...\n<answer>Kent</answer>", stepwise)
    one, other = Encoder(tiny_tokenizer()).encode_all([probe, stepwise])
    assert one.tokens[: one.question[-1]] == other.tokens[: one.question[-1]]
    assert "<answer>" in other.prompt
    assert "<answer>" not in one.prompt


def test_babilong_takes_its_tasks_in_turn_each_with_its_own_chance():
    folder = shared("data/babilong")
    probes = load_task(f"babilong={folder}", None, 0).probes
    assert [probe.kind for probe in probes] == ["qa2", "qa3"] * 100
    for probe in probes[:2]:
        rows = json.loads((folder / probe.kind / "0k.json").read_text())
        assert probe.chance == max(Counter(row["target"] for row in rows).values()) / 100
    chosen = load_task(f"babilong:1k:qa1:steps={folder}", None, 0).probes
    rows = json.loads((folder / "qa1" / "1k.json").read_text())
    assert {probe.text for probe in chosen} == {row["input"].strip() for row in rows}
    assert load_task(f"babilong={folder / 'qa3' / '0k.json'}", None, 0).probes == probes[1::2]


@pytest.mark.parametrize(
    ("name", "path", "seeded"),
    [
        ("arithmetic", None, True),
        ("popqa", "data/popqa/sample.json", False),
        ("musique", "data/musique/dev_sample.jsonl", True),
        ("babilong", "data/babilong", True),
    ],
)
def test_more_trials_keep_the_earlier_ones(name, path, seeded):
    spec = f"{name}={shared(path)}" if path else name
    whole = load_task(spec, None, 0).probes
    assert len({probe.id for probe in whole}) == 200
    assert load_task(spec, 7, 0).probes == whole[:7]
    assert (load_task(spec, 7, 1).probes != whole[:7]) is seeded


@pytest.mark.parametrize(
    ("spec", "repo", "files"),
    [
        ("popqa", "akariasai/PopQA", ["test.tsv"]),
        ("musique:steps", "dgslibisey/MuSiQue", ["musique_ans_v1.0_dev.jsonl"]),
        ("babilong:4k", "RMT-team/babilong", ["data/qa2/4k.json", "data/qa3/4k.json"]),
    ],
)
def test_data_comes_from_a_pinned_revision(monkeypatch, tmp_path, spec, repo, files):
    write_tsv(tmp_path / "tsv", [pair("Peru", "Lima", 5, 4)])
    (tmp_path / "jsonl").write_text(json.dumps(HOPS))
    (tmp_path / "json").write_text(json.dumps([STORY]))
    asked = []

    def download(repo, filename, *, repo_type, revision):
        asked.append((repo, filename, repo_type, bool(re.fullmatch("[0-9a-f]{40}", revision))))
        return str(tmp_path / filename.rpartition(".")[2])

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    assert len(load_task(spec, None, 0).probes) == len(files)
    assert asked == [(repo, filename, "dataset", True) for filename in files]


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        ("cities=FILE", "parametric-arithmetic-eval"),
        ("arithmetic:steps", "Use arithmetic"),
        ("popqa:steps=FILE", "There is no popqa:steps"),
        ("musique:1k=FILE", "Use musique or musique:steps"),
        ("babilong:qa21=FILE", "from qa1 to qa20"),
        ("babilong:1k:2k=FILE", "one length"),
        ("babilong:qa1:qa2=FILE", "Give their folder"),
        ("musique=FILE", "row 1.*id: Field required.*MuSiQue's published format"),
    ],
)
def test_a_bad_spec_or_file_is_refused_with_the_remedy(tmp_path, spec, cause):
    path = tmp_path / "rows.json"
    path.write_text(json.dumps([STORY]))
    with pytest.raises(InputError, match=cause):
        load_task(spec.replace("FILE", str(path)), None, 0)


def test_an_unknown_task_is_refused_with_the_known_ones():
    with pytest.raises(InputError, match=r"trivia is neither a file.* cities, arithmetic"):
        TaskSet(AblateSettings.of(tasks="trivia"), DetectSettings())


def test_specs_are_told_from_file_names():
    assert all(map(is_task, ["cities", "babilong:qa1:steps=a/b", "popqa=C:/test.tsv"]))
    assert not any(map(is_task, ["cities.csv", "./musique", "nolima"]))
