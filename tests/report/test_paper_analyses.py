from dataclasses import replace

import numpy as np
import pytest

from locos._report import terminal
from locos._report.charts import charts, heat_maps
from locos._report.page import heads_data
from locos._report.results import load_reports

from support.synthetic_runs import detected_run, row

MEASURED = ["needle-phi", "answer-phi", "locos", "wu"]


def statistics(run):
    return terminal.as_json(run)["statistics"]


def paper_run(path, name, **settings):
    run = detected_run(path, name=name)
    run.manifest.settings |= settings
    measured = [("none", 0, 0.41), ("locos", 50, 0.02), ("wu", 50, 0.33), ("wu@niah", 50, 0.27)]
    rows = [row(*each, metric="rouge_l", width=0.02) for each in measured]
    rows += [row("locos", 50, 0.1, task=f"musique:steps+T0.6{kind}") for kind in ("", ":2hop")]
    run.save_ablation(rows, [])
    return run


def test_an_analysis_needs_its_data(tmp_path):
    assert statistics(detected_run(tmp_path, detectors=["locos", "needle-phi"])) == {}


def test_agreement_with_patching(tmp_path):
    run = detected_run(tmp_path, detectors=["locos", "patching"])
    opposite = replace(run.scores("patching"), values=-run.scores("locos").values)
    run.save_scores(opposite, run.trial_scores("patching"))
    (found,) = statistics(run)["causal-agreement"]
    assert (found["spearman"], found["kendall"]) == pytest.approx((-1, -1))
    # The top and the bottom 50 of 96 heads must share 4.
    assert [found[f"shared_{k}"] for k in (10, 20, 50)] == [0, 0, 4]
    assert found["chance_20"] == pytest.approx(400 / 96)
    assert "locos and patching     -1.00    -1.00" in terminal.summary(run)


def test_the_share_from_other_tokens_pools_the_top_heads_and_skips_uncounted_trials(tmp_path):
    run = detected_run(tmp_path, detectors=MEASURED)
    order = np.argsort(-run.scores("locos").values)
    needle, answer = np.ones((48, 96), np.float32), np.zeros((48, 96), np.float32)
    answer[:, order[:10]] = 0.25
    needle[:, order[20:]] = -1
    answer[7] = np.nan
    run.save_scores(run.scores("needle-phi"), needle)
    run.save_scores(run.scores("answer-phi"), answer)
    rows = statistics(run)["non-literal-share"]
    assert [found["value"] for found in rows] == [0.75, 0.875, None]
    assert (rows[0]["ci_low"], rows[0]["n"]) == (pytest.approx(0.75), 47)


def test_measures_are_not_shown_as_rankings(tmp_path):
    run = detected_run(tmp_path / "both", detectors=MEASURED)
    (report,) = load_reports([run])
    assert list(charts([report])[0].panels[0].scores) == ["locos", "wu"]
    assert {p.detector for chart in heat_maps([report]) for p in chart.panels} == {"locos", "wu"}
    assert list(terminal.as_json(run)["top_heads"]) == ["locos", "wu"]
    alone = detected_run(tmp_path / "alone", detectors=MEASURED[:2])
    assert terminal.summary(alone).endswith("None of this run's detectors ranks heads.")


def test_the_view_of_a_head_uses_only_the_trials_that_its_detector_counted(tmp_path):
    run = detected_run(tmp_path, detectors=["locos", "contrastive", "window"])
    passed = [trial for trial in run.trials() if trial.passed]
    rows = run.trial_scores("contrastive").copy()
    rows[[trial.kind == "what" for trial in passed]] = np.nan
    run.save_scores(run.scores("contrastive"), rows)
    run.save_scores(run.scores("window"), rows * np.nan)
    data = heads_data(load_reports([run])[0], runs=1)
    assert data["detectors"]["window"]["details"] is None
    found = data["detectors"]["contrastive"]
    means, examples, _ = found["details"][90]
    assert found["binTrials"][-2:] == [0, 24]
    assert means[-1] == pytest.approx(np.nanmean(rows[:, 90]), rel=0.01)
    assert data["examples"][examples[0]]["id"] == passed[np.nanargmax(rows[:, 90])].id


def test_a_paper_run_is_set_beside_its_own_models_figures(tmp_path):
    text = terminal.summary(paper_run(tmp_path, "Qwen/Qwen3-8B", preset="paper"))
    lines = [" ".join(line.split()) for line in text.splitlines()]
    for expected in (
        "intact 0 0.41 [0.39, 0.43] 0.40",
        "LOCOS 20 not run 0.14",
        "Wu/NIAH 50 0.27 [0.25, 0.29] 0.29",
        "Wu/NoLiMa 50 0.33 [0.31, 0.35] 0.34",
        "LOCOS, musique:steps+T0.6 accuracy 50 0.10 [0.02, 0.18] 0.08",
    ):
        assert expected in lines
    assert not any(line.startswith("LOCOS") and "2hop" in line for line in lines)
    assert "read from the paper's figures, to about 0.01" in " ".join(lines)


@pytest.mark.parametrize(
    ("name", "preset", "intact"),
    [
        ("google/gemma-3-27b-it", "paper", [0.53]),
        ("Qwen/Qwen3-8B-Base", "paper", [0.40, 0.72, 0.67, 0.52, 0.53, 0.29]),
        ("Qwen/Qwen3-8B", "quick", []),
    ],
)
def test_which_published_figures_are_shown(tmp_path, name, preset, intact):
    rows = statistics(paper_run(tmp_path, name, preset=preset)).get("published", [])
    assert [found["published"] for found in rows if found["heads"] == "none"] == intact
