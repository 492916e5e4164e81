import json
import subprocess
import sys
from dataclasses import replace

import pytest

from locos._report import terminal
from locos._run.records import PilotResult

from support.exported_runs import GROUPED, run_with_scores, signed_scores
from support.synthetic_runs import cut, detected_run, full_run, row


def test_the_summary_begins_with_the_claims_and_ends_with_the_ablation(run):
    text = terminal.summary(run)
    claims, *_, table, curves = text.split("\n\n")
    cells = [line.split() for line in table.splitlines()]
    assert "query-mean, prefill and decode" in table
    assert ["chance", "25%"] in cells
    assert ["intact,", "literal", "0", "90%"] in [line[:4] for line in cells]
    assert ["intact,", "no", "needle", "0", "10%", "[2,", "18]"] in cells
    assert ["locos", "5", "36%", "[28,", "44]"] in [line[:5] for line in cells]
    assert curves.splitlines()[2].startswith("  locos") and "more than 20" in curves
    assert claims.splitlines()[1].startswith(
        "RQ1 (locos heads matter more than random heads): holds."
    )
    for part in ("48 of 60 trials passed", "Warning: Few facts", "Keep the full cache"):
        assert part in text
    assert "on arithmetic, 4% [0, 12], is not clearly above 0" in text
    assert "from 80% to 36%, against 78% for 5 random heads (-42 points [" in claims
    assert text.isascii()
    # This run did not record why its replies ended.
    assert "cut" not in text.split() and "cut:" not in text


def test_the_heat_map_marks_the_top_head_and_leaves_out_layers_without_heads(tmp_path):
    run = detected_run(tmp_path, query_heads=(4, 0, 4, 4), kv_heads=(2, 0, 2, 2))
    scores = run.scores("locos")
    scores.values[:] = 0
    scores.values[scores.heads.index((2, 1))] = 1
    scores.values[scores.heads.index((3, 3))] = -0.5
    run.save_scores(scores, run.trial_scores("locos"))
    run.save_scores(replace(scores, detector="wu"), run.trial_scores("wu"))
    text = terminal.detection_summary(run)
    assert ["wu", "2-1"] in words_by_line(text)
    assert "    0 .   . .\n    1 .   # .\n    2 .   . .\n    3 .   . -\n" in text
    assert text.split("95% interval\n")[1].split()[0] == "2-1"


def test_sentences_are_wrapped_on_a_terminal_only(run, monkeypatch):
    piped = terminal.summary(run)
    monkeypatch.setenv("COLUMNS", "60")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    shown = terminal.summary(run)
    assert shown.split() == piped.split()
    assert (
        len(piped.splitlines()[1]) > 60 >= max(map(len, shown.split("To settle")[0].splitlines()))
    )


def test_absent_parts_are_left_out(tmp_path):
    run = detected_run(tmp_path, detectors=())
    assert "0 of 60 trials passed" in terminal.summary(run)
    assert terminal.summary(run).endswith("no head has a score.")
    assert terminal.compression_summary(run) == ""


def test_control_characters_are_written_as_escapes(tmp_path):
    run = full_run(tmp_path, name="a\x1b[2J\nb", warnings=["c\x07\u202ed"])
    run.save_ablation([row("none", 0, 0.8), row("heads\b\x9b.json", 5, 0.1)], [])
    text = terminal.summary(run)
    assert text.replace("\n", "").isprintable()
    for escaped in (r"a\x1b[2J\nb", r"c\x07\u202ed", r"heads\x08\x9b.json"):
        assert escaped in text


def test_json_is_strict(tmp_path):
    run = detected_run(tmp_path)
    run.save_ablation([row("none", 0, float("-inf"), metric="gold_logprob")], [])
    data = json.loads(json.dumps(terminal.as_json(run), allow_nan=False))
    assert data["ablation"][0]["value"] is None
    assert data["top_heads"]["wu"] == run.scores("wu").to_table()[:10]


def words_by_line(text):
    return [line.split() for line in text.splitlines()]


def test_every_table_says_how_many_replies_were_cut(tmp_path):
    run = full_run(tmp_path)
    counts = [cut("none", 0, 0), cut("locos", 5, 9), cut("random", 5, 4 / 3)]
    counts.append(cut("locos", 20, 6, task="musique"))
    run.save_ablation([*run.ablation(), *counts], run.ablation_outputs())
    run.save_compression([r.model_copy(update={"cut": 11}) for r in run.compression()])
    run.detection.cut = 5
    text = terminal.summary(run)
    starts = [line[:6] for line in words_by_line(text)]
    assert ["heads", "k", "accuracy", "cut", "ROUGE-L", "gold"] in starts
    assert ["intact", "0", "80%", "[72,", "88]", "0"] in starts
    assert ["locos", "5", "36%", "[28,", "44]", "9"] in starts
    assert ["random", "5", "78%", "[70,", "86]", "1.3"] in starts
    flat = " ".join(text.split())
    for part in (
        "] 6 48% [40, 56]",
        "60% [50, 70] 48 11 60% [50, 70] 48 11",
        "5 cut short",
    ):
        assert part in flat
    assert "Up to 9 replies of a set were cut short" in flat
    assert flat.count("Allow more new tokens") == 3


def test_one_group_has_no_interval_and_the_reason_is_given(tmp_path):
    run = run_with_scores(tmp_path, GROUPED, signed_scores(GROUPED, trials=1))
    run.save_ablation(
        [row(*r, width=float("nan")) for r in (("none", 0, 0.8), ("locos", 5, 0))], []
    )
    text = terminal.summary(run)
    assert "nan" not in text and text.count("[no interval]") == 10 + 2
    assert text.count("all the trials come from one fact or group") == 2
    data = json.loads(json.dumps(terminal.as_json(run), allow_nan=False))
    assert data["top_heads"]["locos"][0]["ci_low"] is data["ablation"][0]["ci_high"] is None
    assert {claim["verdict"] for claim in data["claims"]} == {"not tested"}


def test_the_summary_names_what_the_pilot_chose_and_what_it_gave_up(tmp_path):
    run = detected_run(tmp_path)
    run.manifest.pilot = [
        PilotResult(kind="what", level=level, accuracy=right, chance=0.25, n=16, chosen=right > 0.5)
        for level, right in (("hard", 0.25), ("easy", 0.75))
    ]
    assert (
        "chose the probes: easy 'what' (75% right, chance 25%). "
        "The model could not do: hard 'what' (25% right, chance 25%)."
    ) in terminal.detection_summary(run)


@pytest.mark.parametrize(
    ("task", "heads", "k"),
    [("musique", "wu", 5), ("probes", "attention", 20), ("text", "bottom", 1)],
)
def test_only_what_was_just_measured_follows_the_claims(run, task, heads, k):
    text = terminal.ablation_summary(run, [(task, heads, k, "query-mean")])
    claims, table, *differences = text.split("\n\n")
    rows = [line.split()[:2] for line in table.splitlines() if line.startswith("  ")]
    floors = ("heads", "intact,", "chance")
    assert [r for r in rows if r[0] not in floors] == [["intact", "0"], [heads, str(k)]]
    assert "RQ5" in claims and "locos" not in table
    # This run has the replies of the probes alone.
    assert ("attention compared with" in "".join(differences)) == (task == "probes")


def test_the_summary_needs_no_matplotlib_and_a_comparison_no_torch():
    heavy = "{'matplotlib', 'torch'} & set(sys.modules)"
    code = f"import sys, locos._report.terminal; locos.compare; sys.exit(bool({heavy}))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
