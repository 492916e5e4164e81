import json

import matplotlib
import numpy as np
import pytest
import typer
from typer.testing import CliRunner

import locos
from locos._cli.commands import report
from locos._errors import InputError
from locos._files import read_csv
from locos._report.charts import charts
from locos._report.panels import Overlap
from locos._report.results import load_reports

from support.synthetic_runs import cut, detected_run, output, row


def locos_report(*arguments):
    app = typer.Typer()
    app.command()(report)
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


def test_figures_come_in_every_format_with_their_data(tmp_path):
    run = detected_run(tmp_path / "run", detectors=["locos"])
    rows = [row("none", 0, 0.8), row("locos", 5, 0.1), row("=A1.json", 5, 0.5)]
    outputs = [output(i, r.heads, r.k, i < 10 * r.value) for r in rows for i in range(10)]
    run.save_ablation([*rows, cut("none", 0, 0), cut("locos", 5, 7)], outputs)
    folder, settings = tmp_path / "figures", matplotlib.rcParams.copy()
    printed = json.loads(locos_report(run.path, "--figures", folder, "--json"))
    assert matplotlib.rcParams.copy() == settings
    assert printed["page"] == str(run.path / "report.html")
    assert sorted(printed["figures"]) == sorted(map(str, folder.rglob("[!.]*.*")))
    assert {file.stem for file in folder.glob("[!.]*")} == {"rq1-accuracy", "more"}
    assert (folder / "rq1-accuracy.svg").read_bytes().startswith(b"<?xml")
    for name in ("more/heatmap", "more/heatmap-kv", "rq1-accuracy"):
        for form, start in (("pdf", b"%PDF"), ("png", b"\x89PNG")):
            assert (folder / f"{name}.{form}").read_bytes().startswith(start)
    assert b"/Type3" not in (folder / "rq1-accuracy.pdf").read_bytes()

    values = run.scores("locos").values
    assert [float(r["score"]) for r in read_csv(folder / "more/heatmap.csv")] == values.tolist()
    by_group = [float(r["score"]) for r in read_csv(folder / "more/heatmap-kv.csv")]
    assert by_group == pytest.approx(values.reshape(-1, 4).mean(axis=1))
    curve = [
        (r["heads"], r["k"], r["value"], r["cut"]) for r in read_csv(folder / "rq1-accuracy.csv")
    ]
    assert curve[:2] == [("locos", "0", "0.8", "0.0"), ("locos", "5", "0.1", "7.0")]
    assert curve[-1] == ("=A1.json", "5", "0.5", "")
    assert ",'=A1.json," in (folder / "rq1-accuracy.csv").read_text()
    paired = read_csv(folder / "more/paired-differences.csv")
    assert (paired[1]["minus"], paired[1]["value"]) == ("=A1.json", "-0.4")
    assert len(paired) == len(printed["runs"][0]["statistics"]["paired-differences"])
    assert read_csv(folder / "more/curve-summaries.csv")[0]["k_to_halve"] == "5"


def test_each_research_question_has_its_own_comparison(run):
    found = {chart.name: chart for chart in charts(load_reports([run]))}
    assert found["rq1-accuracy"].methods == ["locos", "wu", "random", "layer-random"]
    assert found["rq2-rouge_l"].methods == ["locos", "attention"]
    assert found["rq3-contribution"].methods[:2] == ["locos", "bottom"]
    bars = found["rq5-downstream"].panels[0].rows()
    assert {(r["task"], r["k"]) for r in bars} == {
        (task, k) for task in ("musique", "babilong") for k in (0, 20)
    }
    pair = found["overlap"].panels[0].rows()[2]
    shared = set(run.scores("locos").top(pair["k"])) & set(run.scores("wu").top(pair["k"]))
    assert (pair["second"], pair["shared"]) == ("wu", len(shared))
    assert pair["chance"] == pytest.approx(9 * 9 / 96)


def test_several_runs_get_a_page_of_their_own_and_those_of_one_shape_are_compared(tmp_path):
    one, two = (
        detected_run(tmp_path / n, name=n, detectors=["wu"], seed=len(n)) for n in ("one", "next")
    )
    other = detected_run(tmp_path / "wide", name="wide", detectors=["wu"], query_heads=(4,) * 12)
    printed = locos_report(one.path, other.path, two.path)
    assert printed.endswith(f"Report: {tmp_path / 'one' / 'comparison.html'}\n")
    page = (one.path / "comparison.html").read_text("utf-8")
    assert "<title>Retrieval heads: one, wide, next<" in page
    assert not list(tmp_path.glob("*/report.html"))

    expected = locos.compare(one.path, two.path, k=9)
    for text in (printed, page):
        *_, numbers, moved = text.split("rom one to next")
        assert f"{expected.spearman:.2f}" in numbers and str(expected.moved[0]) in moved
        assert "to wide" not in text and "of wide are not compared with those of one" in text
        assert "The models differ in shape." in text
    found = json.loads(locos_report(one.path, two.path, "--json"))["comparison"]
    assert found["run-agreement"][0]["kendall"] == expected.kendall
    assert [(r["layer"], r["head"]) for r in found["moved-heads"]] == expected.moved


@pytest.mark.parametrize(
    ("option", "target"),
    [("-o", "scores"), ("-o", "run.json"), ("-o", "run.json/page.html"), ("--figures", "run.json")],
)
def test_a_wrong_target_is_refused_and_nothing_is_lost(run, option, target):
    before = (run.path / "run.json").read_bytes()
    with pytest.raises(InputError, match="belongs to the run"):
        locos_report(run.path, option, run.path / target)
    assert (run.path / "run.json").read_bytes() == before


def test_heads_that_never_scored_are_not_shared():
    scores = {"wu": np.array([0, 0, 0, 1.0]), "wu@niah": np.array([0, 0, 1.0, 0])}
    assert Overlap("", scores, k=2).shared().tolist() == [[1, 0], [0, 1]]
    assert Overlap("", scores, k=2).rows()[1]["chance"] == 1 / 4
