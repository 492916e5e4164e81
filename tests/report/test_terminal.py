import json
import subprocess
import sys

from locos._report import terminal

from support.synthetic_runs import detected_run, full_run, row


def test_the_summary_ends_with_the_ablation_table_and_its_finding(run):
    text = terminal.summary(run)
    *_, table, curves, finding = text.split("\n\n")
    cells = [line.split() for line in table.splitlines()]
    assert "query-mean, prefill and decode" in table
    assert ["chance", "25%"] in cells
    assert ["intact,", "literal", "0", "90%"] in [line[:4] for line in cells]
    assert ["intact,", "no", "needle", "0", "10%", "[2,", "18]"] in cells
    assert ["locos", "5", "36%", "[28,", "44]"] in [line[:5] for line in cells]
    assert curves.splitlines()[2].startswith("  locos") and "more than 20" in curves
    assert finding.startswith("Ablating the top 5 locos heads cuts accuracy")
    for part in ("48 of 60 trials passed", "Warning: Few facts", "Keep the full cache"):
        assert part in text
    assert "on arithmetic, 4% [0, 12], is not clearly above 0" in text
    assert text.isascii()


def test_the_heat_map_marks_the_top_head_and_leaves_out_layers_without_heads(tmp_path):
    run = detected_run(tmp_path, query_heads=(4, 0, 4, 4), kv_heads=(2, 0, 2, 2))
    scores = run.scores("locos")
    scores.values[:] = 0
    scores.values[scores.heads.index((2, 1))] = 1
    scores.values[scores.heads.index((3, 3))] = -0.5
    run.save_scores(scores, run.trial_scores("locos"))
    text = terminal.detection_summary(run)
    assert "    0 .   . .\n    1 .   # .\n    2 .   . .\n    3 .   . -\n" in text
    assert text.split("95% interval\n")[1].split()[0] == "2-1"


def test_sentences_are_wrapped_on_a_terminal_only(run, monkeypatch):
    piped = terminal.summary(run)
    monkeypatch.setenv("COLUMNS", "60")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    shown = terminal.summary(run)
    assert shown.split() == piped.split()
    assert len(piped.splitlines()[-1]) > 60 >= max(map(len, shown.split("\n\n")[-1].splitlines()))


def test_absent_parts_are_left_out(tmp_path):
    run = detected_run(tmp_path, detectors=())
    assert "0 of 60 trials passed" in terminal.summary(run)
    assert terminal.summary(run).endswith("no head has a score.")
    assert terminal.ablation_summary(run) == terminal.compression_summary(run) == ""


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


def test_the_summary_needs_no_matplotlib():
    code = "import sys, locos._report.terminal; sys.exit('matplotlib' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
