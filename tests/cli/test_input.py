"""Users' own probes and filler, from the file to the run folder."""

import csv
import io
import re

import pytest

from support.commands import (
    ablation,
    detection,
    lines,
    locos,
    on_rows,
    refused,
    succeeds,
    table,
    write_lines,
)
from support.tiny import save_tiny, tiny_model, tiny_tokenizer
from support.tiny_trials import encode, rows

LANGUAGES = [
    ("Il pleut. ", "Zoé garde la clé.", "Qui garde la clé ?", "Zoé"),
    ("Идёт дождь. ", "Ключ хранит Фёдор.", "Кто хранит ключ?", "Фёдор"),
    ("下雨了。", "钥匙在王伟那里。", "谁有钥匙？", "王伟"),
    ("雨です。", "鍵はゆきが持っている。", "誰が鍵を持っている？", "ゆき"),
]
EMPTY_SVG = b'<svg xmlns="http://www.w3.org/2000/svg" width="9pt" height="9pt" viewBox="0 0 9 9"/>'
FORMULAS = ("=1+1", "+1+1", "-1+1", "@SUM(1)")


def evidence_of(trial):
    return [trial["prompt"][start:end] for start, end in trial["evidence"]]


def test_a_context_goes_into_the_chat_template_and_a_prompt_stays_as_written(tiny_folder, tmp_path):
    chat = {"context": "Yuki has it. It rained.", "question": "Who?", "answer": ["Yuki", "Sato"]}
    chat |= {"evidence": "Yuki has it.", "id": "chat", "group": "keys"}
    bare = {"prompt": " a=7 b=4\na=", "answer": 7, "evidence": [[1, 4], "b=4"], "id": "bare"}
    run = tmp_path / "run"
    succeeds(*on_rows(tiny_folder, run, write_lines(tmp_path / "probes.jsonl", [chat, bare])))
    trials = {trial["id"]: trial for trial in lines(run / "trials.jsonl")}
    assert trials["chat"]["prompt"].startswith("<|im_start|>user\nYuki has it. It rained.")
    assert trials["chat"]["prompt"].endswith("Who?<|im_end|>\n<|im_start|>assistant\n")
    assert [trials["chat"][key] for key in ("aliases", "group")] == [["Sato"], "keys"]
    assert evidence_of(trials["chat"]) == ["Yuki has it."]
    assert (trials["bare"]["prompt"], trials["bare"]["answer"]) == (bare["prompt"], "7")
    assert evidence_of(trials["bare"]) == ["a=7", "b=4"]


@pytest.mark.parametrize("holdout", [0, 0.5])
def test_groups_stay_on_one_side_and_holdout_0_detects_on_every_row(holdout, tiny_folder, tmp_path):
    row, run = rows()[3], tmp_path / "run"
    many = [row | {"prompt": f"{n}. {row['prompt']}", "group": f"g{n // 2}"} for n in range(12)]
    probes = write_lines(tmp_path / "probes.jsonl", many)
    succeeds(*on_rows(tiny_folder, run, probes, "--holdout", holdout, "--max-new-tokens", 1))
    result = succeeds(*ablation(run, "--trials", 12))
    found_on = [trial["group"] for trial in lines(run / "trials.jsonl")]
    tested_on = {output["group"] for output in lines(run / "ablation_outputs.jsonl")}
    assert len(found_on) == 2 * len(set(found_on))
    assert (len(found_on) == 12) == (holdout == 0)
    assert bool(tested_on & set(found_on)) == (holdout == 0)
    assert ("Nothing was held out" in result.stdout) == (holdout == 0)


def test_any_language_from_a_spreadsheet_scores_as_from_a_clean_file(tiny_folder, tmp_path):
    clean = [
        {"context": before + fact + before, "question": asked, "answer": gold, "evidence": fact}
        for before, fact, asked, gold in LANGUAGES
    ]
    sheet = io.StringIO()
    header = ["Context", "Question ", "Target", "Needle"]
    csv.writer(sheet, delimiter=";").writerows(
        [["My probes"], header, [], *(row.values() for row in clean)]
    )
    (tmp_path / "sheet.csv").write_bytes(sheet.getvalue().encode("utf-16"))
    write_lines(tmp_path / "clean.jsonl", clean)
    for file in (tmp_path / "sheet.csv", tmp_path / "clean.jsonl"):
        succeeds(*on_rows(tiny_folder, file.with_suffix(""), file, "--max-new-tokens", 2))
    run = tmp_path / "sheet"
    assert table(run / "scores/locos.csv") == table(tmp_path / "clean/scores/locos.csv")
    trials = lines(run / "trials.jsonl")
    wanted = {gold: [fact] for _, fact, _, gold in LANGUAGES}
    assert {trial["answer"]: evidence_of(trial) for trial in trials} == wanted
    assert all(trial["answer_steps"] > 1 for trial in trials)
    succeeds(*ablation(run))
    assert {output["answer"] for output in lines(run / "ablation_outputs.jsonl")} == set(wanted)


def test_a_gutenberg_book_is_filler_without_its_header_and_licence(tiny_folder, tmp_path):
    story = "\r\n\r\n".join(f"The barge passed lock {n}. It was\r\nraining." for n in range(40))
    book = (
        "The Project Gutenberg eBook of Barges\r\n\r\nThis header is legalese.\r\n\r\n"
        f"*** START OF THE PROJECT GUTENBERG EBOOK BARGES ***\r\n\r\n{story}\r\n\r\n"
        "*** END OF THE PROJECT GUTENBERG EBOOK BARGES ***\r\n\r\n"
    ) + "This licence is legalese.\r\n\r\n" * 40
    (tmp_path / "book.txt").write_bytes(book.encode("utf-8-sig"))
    run = tmp_path / "run"
    succeeds(*detection(tiny_folder, run, "--filler", tmp_path / "book.txt"))
    for trial in lines(run / "trials.jsonl"):
        assert "The barge passed lock" in trial["prompt"]
        assert "It was raining." in trial["prompt"]
        assert "legalese" not in trial["prompt"]
        assert "gutenberg" not in trial["prompt"].lower()
    (tmp_path / "book.txt").unlink()
    assert "--filler" in refused(*ablation(run))


def test_all_bad_rows_are_listed_before_the_model_is_looked_for(tmp_path):
    good = rows()[0]
    bad = [good, good | {"evidence": "absent"}, good | {"answer": ""}, good | {"evidence": "Maya"}]
    probes = write_lines(tmp_path / "probes.jsonl", bad)
    message = refused(*on_rows(tmp_path / "no-model", tmp_path / "run", probes))
    assert [f"row {row}" in message for row in (1, 2, 3, 4)] == [False, True, True, True]
    assert "probes.jsonl" in message
    assert "no-model" not in message
    assert not (tmp_path / "run").exists()


def test_control_characters_in_a_message_do_not_reach_the_terminal(tmp_path):
    message = refused("report", tmp_path / "\x1b[2Jrun")
    assert "[2Jrun" in message
    assert "\x1b" not in message


def test_no_text_in_any_csv_is_a_formula(tiny_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # The figures' tables matter here, and their pictures are slow to draw.
    monkeypatch.setattr(
        "matplotlib.figure.Figure.savefig", lambda _, file, **__: file.write(EMPTY_SVG)
    )
    for name in FORMULAS:
        (tmp_path / name).write_text("0-1, 2-3")
    write_lines(tmp_path / "=task", [rows()[3] | {"id": "=id", "answer": "=2"}])
    heads = f"--heads={','.join(FORMULAS)}"
    succeeds(*ablation(tiny_run, heads, "--tasks", "=task"))
    short = "--length", 500, "--trials", 1, "--long-reply", 2
    succeeds("compress", tiny_run, heads, "--budgets", 0.3, *short)
    (summary,) = succeeds("report", tiny_run, "--figures", "figures", "--json").json()["runs"]
    assert {row["heads"] for row in summary["ablation"]} == {"none", *FORMULAS}
    files = list(tmp_path.rglob("*.csv"))
    cells = {cell for file in files for row in table(file) for cell in (*row, *row.values())}
    assert {"run", "figures", "more"} <= {file.parent.name for file in files}
    assert {f"'{name}" for name in (*FORMULAS, "=task")} <= cells
    for cell in cells:
        if cell.lstrip().startswith(("=", "+", "-", "@")):
            assert float(cell) <= 0


@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_one_trial_that_is_not_finite_is_reported_and_never_averaged(value, tmp_path):
    probes = [rows()[3], rows()[3] | {"prompt": f"~{rows()[3]['prompt']}"}]
    folder, model = save_tiny(tmp_path / "model"), tiny_model()
    model.model.embed_tokens.weight.data[encode(tiny_tokenizer(), probes)[1].tokens[0]] = value
    model.save_pretrained(folder)
    run = tmp_path / "run"
    result = locos(*on_rows(folder, run, write_lines(tmp_path / "probes.jsonl", probes)))
    assert (result.status, result.stdout) == (1, "")
    assert "NaN or infinity" in result.stderr
    assert "model.embed_tokens.weight" in result.stderr and "--dtype" not in result.stderr
    assert not (run / "scores").exists()


@pytest.mark.parametrize(
    ("evidence", "remedy"), [("Nobody came.", "[Cc]opy|[Qq]uote"), ("Maya", "offsets")]
)
def test_evidence_that_is_absent_or_repeated_is_refused(evidence, remedy, tiny_folder, tmp_path):
    probes = write_lines(tmp_path / "mine.jsonl", [rows()[1], rows()[0] | {"evidence": evidence}])
    message = refused(*on_rows(tiny_folder, tmp_path / "run", probes))
    assert "mine.jsonl, row 2" in message
    assert re.search(remedy, message)
