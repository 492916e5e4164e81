"""Which replies are right, which pass the gate, and which count as cut."""

import json
import shutil
from pathlib import Path

import pytest

import locos

from support.commands import computed, lines, manifest, succeeds, write_lines
from support.commands import locos as command
from support.scripted import replying
from support.tiny import shared_model, tiny_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
TOKENIZER = tiny_tokenizer()
KEY, COUNT = "Who keeps the key?", "How many?"
# By question, gold and rival: the right replies, and the wrong ones.
REPLIES = {
    (COUNT, "5", "7"): (
        [
            *("**5**", "x=5", "- 5", "5.0", "$5.00", "Form B-5", "at 5:00", "a 5-year plan"),
            *("5, not 7", "5. He has 7 pears and"),
        ],
        [
            *("-5", "**-5**", "x=-5", "(−5)", "-$5", "`-5`", "minus 5", "是-5", "(.5)", "0.5"),
            *("1/5", "5/8", "5:30", "55", "5.5", "5,500", "not 5", "7. He has 5 pears and"),
            *("5 million", "5 000"),
        ],
    ),
    (COUNT, "-5", "7"): (["-5", "**−5**", "x=-5"], ["5", "3-5", "-5.5", "-55"]),
    (COUNT, "500", "7"): (["500.", "It is 500 m."], ["12 500", "12\u202f500", "500 000"]),
    (COUNT, "1/2", "2"): (["1/2", "It is 1/2."], ["-1/2", "1/25", "2"]),
    ("When?", "1931", "1935"): (
        ["On 12/05/1931.", "1931-1940", "It did not open until 1931."],
        ["Not in 1931.", "It was 1935, not 1931."],
    ),
    (KEY, "Yuki", "Omar"): (
        [
            *("**Yuki**", "No, Yuki", "not Omar but Yuki", "Yuki, not Omar", "Not Omar. Yuki."),
            *("Omar does not keep the key; Yuki does.", "It is none other than Yuki."),
            *("If I am not mistaken Yuki keeps it.", "It is Yuki, isn't it?", "Not only Yuki."),
            *("Yuki does not leave without it.", "Let me see. Yuki has it.", "Dr. Yuki"),
            *("Yuki. Omar keeps the lamp and", "Yuki keeps the key. Omar keeps the"),
        ],
        [
            *("It is not Yuki", "It isn’t **Yuki**.", "Yuki is not the one.", "Yuki doesn't."),
            *("Yuki does not keep the key.", "Neither Omar nor Yuki.", "Not Omar or Yuki."),
            *("I don't think it is Yuki.", "Lena rather than Yuki", "Omar, not Yuki"),
            *("Omar. Yuki keeps the lamp and", "It is not Mr. Yuki.", "Yuki does not have it."),
        ],
    ),
    ("Who did not go?", "Yuki", "Omar"): (["Yuki did not go.", "Yuki didn't."], ["Not Yuki."]),
    ("Where did Maya go?", "Peru", "Chile"): (
        ["Not far from Peru"],
        ["Maya did not go to Peru."],
    ),
    ("What was the verdict?", "not guilty", "guilty"): (["He is not guilty."], ["Guilty."]),
    ("What was the verdict?", "guilty", "innocent"): (["Guilty."], ["He is not guilty."]),
    ("Is it open?", "no", "yes"): (["No, it is not.", "No. It is not open."], ["Yes."]),
    (KEY, "Dr. Smith", "Omar"): (["Dr. Smith. Omar has the"], ["Dr. Jones"]),
    ("What then?", "Go north. Turn left", "Go north"): (["Go north. Turn left."], ["Go north."]),
}


def row(question, gold, rival, number=0):
    text = f"It is {gold}."
    asked = {
        "context": f"Note {number}: {text}",
        "question": question,
        "answer": gold,
        "distractors": [rival],
    }
    return asked | {"id": f"row-{number}", "evidence": text}


def saying(replies):
    return replying(TOKENIZER, lambda text: replies[int(text.split("Note ")[1].split(":")[0])])


def detected(rows, replies, **options):
    with saying(replies):
        found = locos.detect(shared_model(), TOKENIZER, rows, "locos", progress=False, **options)
    return found._origin


def test_a_reply_passes_the_gate_and_is_right_if_it_states_the_answer():
    cases = [
        (asked, reply, reply in right)
        for asked, (right, wrong) in REPLIES.items()
        for reply in right + wrong
    ]
    rows = [row(*asked, number) for number, (asked, _, _) in enumerate(cases)]
    trials = detected(rows, [reply for _, reply, _ in cases]).trials()
    found = [(trial.output, trial.correct, trial.passed) for trial in trials]
    assert found == [(reply, is_right, is_right) for _, reply, is_right in cases]


def test_a_reply_that_corrects_itself_or_retells_the_text_is_read_whole():
    replies = ["Yuki. No, Omar.", "Yuki. Or Omar.", "Yuki left early. Omar stayed. So Omar."]
    trials = detected([row(KEY, "Yuki", "Omar", n) for n in range(3)], replies).trials()
    assert [trial.correct for trial in trials] == [False] * 3


def test_zeros_after_a_decimal_change_nothing():
    trials = detected([row(COUNT, "3.5", "7", n) for n in range(3)], ["3.5", "3.50", "3.55"])
    assert [trial.correct for trial in trials.trials()] == [True, True, False]


def test_a_negation_in_a_prompt_matters_only_where_it_asks():
    ends = ["Omar did not stay. Who stayed?", "Omar stayed. Who did not?", "Omar stayed. Who?"]
    rows = [
        {"prompt": f"Note {n}: a clue. {end}", "answer": "Yuki", "evidence": "clue"}
        for n, end in enumerate(ends)
    ]
    trials = detected(rows, [" Yuki did not."] * 3).trials()
    assert [trial.correct for trial in trials] == [False, True, False]


def test_an_abbreviation_does_not_end_the_answer():
    golds, replies = ["Smith", "5", "Peru"], [" Prof. Smith", " approx. 5", " e.g. Peru"]
    rows = [
        {"prompt": f"Note {n}: a clue. It is", "answer": gold, "evidence": "clue"}
        for n, gold in enumerate(golds)
    ]
    assert [trial.correct for trial in detected(rows, replies).trials()] == [True] * 3


def test_a_model_that_rambles_is_graded_on_its_answer_and_was_not_cut():
    more = " and so on" * 20
    replies = [
        f" Russian. He speaks it in English, but he{more}",
        f" French. He also speaks Russian{more}",
        f" what he learnt at home{more}",
    ]
    rows = [
        {"prompt": f"Note {n}: Moscow. Ivan speaks", "answer": "Russian", "evidence": "Moscow"}
        | {"distractors": ["English"]}
        for n in range(3)
    ]
    found = detected(rows, replies, max_new_tokens=40)
    assert [(trial.correct, trial.passed, trial.ending) for trial in found.trials()] == [
        (True, True, "sentence"),
        (False, False, "sentence"),
        (False, False, "limit"),
    ]
    assert found.detection.cut == 1


@pytest.mark.parametrize(("preset", "passed"), [("paper", 2), ("quick", 0)])
def test_the_papers_presets_keep_the_papers_gate(preset, passed, tiny_folder, tmp_path):
    needle = {
        "id": "1",
        "needle": "{CHAR} lives by {1}.",
        "questions": {"onehop": "Who has been to {2}?"},
        "character_set": ["Maya"],
        "tests": {place: {"input_args": [f"the {place} gate", place]} for place in "AB"},
        "task_template": "Read: {haystack}\n\nQuestion: {question}",
    }
    (tmp_path / "set.json").write_text(json.dumps([needle]))
    options = "--probes", f"nolima={tmp_path / 'set.json'}", "--trials", 2, "--holdout", 0
    options += "--lengths", 300, "--ablation-lengths", 300
    with replying(TOKENIZER, lambda _: "It is not Maya"):
        done = command("detect", tiny_folder, "-o", tmp_path / "run", "--preset", preset, *options)
    assert done.status == (0 if passed else 1), done.stderr
    assert manifest(tmp_path / "run")["detection"]["passed"] == passed


@pytest.mark.parametrize("detector", ["locos", "atp"])
def test_a_trial_that_another_gate_passed_is_judged_again_on_its_stored_reply(
    detector, tiny_folder, tmp_path, monkeypatch
):
    probes = write_lines(tmp_path / "p.jsonl", [row(KEY, "Yuki", "Omar", n) for n in range(3)])

    def detect(run):
        options = "--probes", probes, "--holdout", 0, "--detectors", detector, "--device", "cpu"
        return succeeds("detect", tiny_folder, "-o", tmp_path / run, *options)

    with saying(["Yuki", "It is not Yuki", "It is Yuki"]):
        detect("fresh")
        with monkeypatch.context() as patch:
            patch.setattr("locos._detect.scoring.gate_failure", lambda *_, **__: None)
            detect("stored")
    assert manifest(tmp_path / "stored")["detection"]["passed"] == 3
    assert computed(detect("stored"), "Detecting") == 1
    assert computed(detect("stored"), "Detecting") == 0
    assert lines(tmp_path / "stored/trials.jsonl") == lines(tmp_path / "fresh/trials.jsonl")
    fresh, stored = (locos.load_scores(tmp_path / run).values for run in ("fresh", "stored"))
    assert stored == pytest.approx(fresh, abs=1e-5)


def test_a_rambling_reply_is_right_and_not_cut_under_ablation():
    with saying(["Yuki. Omar keeps the lamp" + " and so on" * 20]):
        asked, options = [row(KEY, "Yuki", "Omar")], {"mode": "output-zero", "controls": []}
        found = locos.evaluate(shared_model(), TOKENIZER, ["0-0"], asked, k=1, **options)
    marks = {(r["metric"], r["value"]) for r in found.to_table()}
    assert marks >= {("accuracy", 1), ("cut", 0)}
    assert [reply["ending"] for reply in found.replies] == ["sentence"] * 2


def test_a_released_runs_rows_are_graded_again_beside_new_ones(tmp_path, monkeypatch):
    stored = Path(__file__).parents[1] / "run/format-2/planted"
    run = shutil.copytree(stored / "gated", tmp_path / "run")
    # Under this rule every reply is wrong.
    monkeypatch.setattr("locos._text.replies._stated", lambda *_: [])
    options = "--model", stored / "inputs/model", "--heads", "locos", "--k", 1, "--device", "cpu"
    assert computed(succeeds("ablate", run, *options), "Ablating") == 0
    replies = [line for line in lines(run / "ablation_outputs.jsonl") if line["task"] == "probes"]
    assert {line["heads"] for line in replies} >= {"none", "locos", "bottom", "random"}
    assert not any(line["correct"] for line in replies)
