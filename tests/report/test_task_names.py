"""What a task is does not depend on how it was answered or graded."""

import pytest

from locos._report import terminal
from locos._report.charts import charts
from locos._report.results import load_reports
from locos._run.analysis import parametric_rows

from support.commands import succeeds
from support.synthetic_runs import detected_run, output, row

NONE, TOP, RANDOM = ("none", 0), ("locos", 5), ("random", 5)
HURT = {NONE: 36, TOP: 8, RANDOM: 35}


def ablated(path, tasks, pool=True):
    """``tasks`` has, for each set of heads, how many of 40 replies are right."""
    run = detected_run(path, detectors=["locos"])
    points = [(task, key, right) for task in tasks for key, right in tasks[task].items()]
    rows = [row(*key, right / 40, task=task, n=40) for task, key, right in points]
    outputs = [output(i, *key, i < n, task=task) for task, key, n in points for i in range(40)]
    run.save_ablation(rows + parametric_rows(outputs, 0) * pool, outputs)
    return run


def verdicts(run):
    (found,) = succeeds("report", run.path, "--json").json()["runs"]
    return {
        each["task"]: each["verdict"] for each in found["claims"][:4] if each["rival"] == "random"
    }


def panels(run):
    return {chart.name: chart.panels for chart in charts(load_reports([run]))}


@pytest.mark.parametrize("suffix", ["+grade", "+strict.rules-grade"])
def test_the_probes_keep_their_control_under_a_grader(tmp_path, suffix):
    run = ablated(tmp_path, {f"probes{suffix}": HURT, f"probes:no-needle{suffix}": {NONE: 35}})
    assert verdicts(run) == {f"probes{suffix}": "cannot be told"}
    assert "intact, no needle" in terminal.summary(run)
    assert "rq5-downstream" not in panels(run)


def test_each_grader_is_judged_against_its_own_control(tmp_path):
    tasks = {"probes": HURT, "probes:no-needle": {NONE: 2}}
    run = ablated(tmp_path, tasks | {"probes+kind": HURT, "probes:no-needle+kind": {NONE: 35}})
    assert verdicts(run) == {"probes": "holds", "probes+kind": "cannot be told"}
    assert len(panels(run)["rq1-accuracy"]) == 2


@pytest.mark.parametrize("suffix", ["", "+grade"])
def test_a_kind_of_probe_is_judged_against_its_own_questions_without_the_needle(tmp_path, suffix):
    run = ablated(tmp_path, {f"probes{suffix}": HURT, f"probes:no-needle{suffix}": {NONE: 35}})
    kind = [row(*key, n / 40, task=f"probes{suffix}:who", n=40) for key, n in HURT.items()]
    run.save_ablation(run.ablation() + kind, run.ablation_outputs())
    succeeds("report", run.path)
    section = (run.path / "report.html").read_text("utf-8").partition('<section id="kinds">')[2]
    assert "without the needle" in section.partition("</ul>")[0]


@pytest.mark.parametrize("pool", [True, False])
@pytest.mark.parametrize(("probes", "cities"), [("+g", "+g"), ("", "+g"), ("+g", "")])
def test_cities_stay_parametric_under_a_grader(tmp_path, probes, cities, pool):
    tasks = {f"probes{probes}": HURT, f"cities{cities}": {NONE: 40, TOP: 36}}
    found = panels(ablated(tmp_path, tasks, pool))
    assert "rq5-downstream" not in found
    (score,) = found["rq4-dissociation"][0].data
    assert score["value"] == pytest.approx(28 / 36 - 4 / 40)


def test_two_graders_never_pool(tmp_path):
    tasks = {"cities+strict": {NONE: 20, TOP: 10}, "cities+kind": {NONE: 40, TOP: 40}}
    run = ablated(tmp_path, tasks | {"arithmetic+strict": {NONE: 20, TOP: 20}})
    found = {r.task: (r.value, r.n) for r in run.ablation() if r.k and "parametric" in r.task}
    assert found == {"parametric+strict": (30 / 80, 80), "parametric+kind": (1, 40)}


@pytest.mark.parametrize("task", ["cities+towns.csv", "probes+more.jsonl+grade", "text:rows"])
def test_a_task_of_ones_own_is_not_taken_for_a_built_in_one(tmp_path, task):
    found = panels(ablated(tmp_path, {task: HURT}))
    assert found["rq5-downstream"][0].tasks == [task]
    assert "general-ability" not in found


def test_the_pooled_task_has_a_paired_test(tmp_path):
    tasks = {"cities": {NONE: 22, TOP: 18}, "arithmetic": {NONE: 21, TOP: 18}}
    said = terminal.ablation_summary(ablated(tmp_path, tasks), [("parametric", *TOP, "query-mean")])
    assert "-9* [" in said.partition("Paired differences in accuracy on the parametric tasks")[2]
