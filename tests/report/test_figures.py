"""What the figures show, and that they can be read on paper."""

from itertools import combinations

import numpy as np
import pytest
from matplotlib.colors import to_rgb

from locos._detectors import DETECTORS
from locos._report.figures import _figure, printed
from locos._report.panels import series_styles
from locos._report.results import depth_bins, length_bins, load_reports

from support.synthetic_runs import detected_run, full_run, output, row

QUESTION = "query-mean+question"
SAMPLED = "+thinking+T0.6+p0.95+k20"


def files_of(*runs):
    return {name.as_posix(): panels for name, panels in printed(load_reports(runs)).items()}


def ablated(path, rows, outputs=(), **settings):
    run = detected_run(path, name=path.name, detectors=["locos"], trials=10)
    run.manifest.settings |= settings
    run.save_ablation(rows, list(outputs))
    return run


def sweep(rankings=("locos", "random"), ks=(5, 20), **where):
    return [row(heads, k, 0.3, **where) for heads in rankings for k in ks]


def drawn(panels):
    figure = _figure(panels, series_styles(name for panel in panels for name in panel.methods))
    figure.draw_without_rendering()
    return figure


def assert_legible(figure):
    """It fits a page, nothing is cut off, and no two labels of an axis touch."""
    assert figure.get_figwidth() <= 7
    inked = figure.get_tightbbox()
    assert inked.x0 >= 0 and inked.x1 <= figure.get_figwidth()
    for axes in figure.axes:
        boxes = [label.get_window_extent() for label in axes.get_xticklabels() if label.get_text()]
        assert not any(a.overlaps(b) for a, b in combinations(boxes, 2))


@pytest.mark.parametrize(("preset", "metric"), [(None, "accuracy"), ("paper-small", "rouge_l")])
def test_the_five_figures_come_first_with_one_panel_a_model(tmp_path, preset, metric):
    modes = "query-mean+raw", "output-zero"
    runs = [full_run(tmp_path / name, name=name, modes=modes, trials=10) for name in "ab"]
    for run in runs:
        run.manifest.settings["preset"] = preset
    files = files_of(*runs)
    five = [f"rq{n}-{metric}" for n in (1, 2, 3)] + ["rq4-dissociation", "rq5-downstream"]
    assert [*files][:5] == [name for name in files if "/" not in name] == five
    for name in five:
        assert [panel.title.split("\n")[0] for panel in files[name]] == ["a", "b"]
    others = files["more/other-sweeps"]
    assert len(others) == 10 and all("output set to zero" in panel.title for panel in others)
    assert len(files) < 20


def test_the_figures_of_a_run_can_be_read(run):
    for name, panels in files_of(run).items():
        if "/" not in name:
            assert_legible(drawn(panels))


def test_many_rankings_values_of_k_and_long_task_names_can_be_read(tmp_path):
    rankings = "locos", "locos-joint", "wu", "wu@niah", "dla", "random", "layer-random"
    rows = [row("none", 0, 0.8), *sweep(rankings, range(2, 51, 4))]
    for task in ("musique:steps", "babilong:steps", "a long name for my own questions.jsonl"):
        rows += [row("none", 0, 0.5, task=task + SAMPLED), *sweep(rankings, task=task + SAMPLED)]
    files = files_of(ablated(tmp_path, rows))
    assert_legible(drawn(files["rq1-accuracy"] * 3))
    assert_legible(bars := drawn(files["rq5-downstream"]))
    assert bars.axes[0].get_xticklabels()[0].get_text() == "MuSiQue\nstep by step\nk = 20, n = 50"


def test_rankings_have_plain_names_and_differ_without_colour():
    paper = "locos", "wu", "wu@niah", "attention", "bottom", "random", "layer-random"
    styles = series_styles(paper, "nolima")
    assert [styles[name].label for name in paper[:3]] == [
        "LOCOS",
        "Wu et al. on NoLiMa",
        "Wu et al. on NIAH",
    ]
    for part in ("colour", "marker", "dashes", "hatch"):
        assert len({getattr(styles[name], part) for name in paper}) == len(paper)
    greys = sorted(np.dot(to_rgb(styles[name].colour), (0.3, 0.59, 0.11)) for name in paper[:3])
    assert np.diff(greys).min() > 0.15
    every = series_styles([*DETECTORS, *paper, *(f"mine-{n}" for n in range(9))])
    assert every["wu"][:4] == styles["wu"][:4]
    assert len({style[1:3] for style in every.values()}) == len(every)


def test_an_axis_ends_where_the_data_do(tmp_path):
    rows = [row("none", 0, 0.2, metric="rouge_l"), *sweep(metric="rouge_l")]
    (axes,) = drawn(files_of(ablated(tmp_path, rows))["rq1-rouge_l"]).axes
    assert axes.get_ylim() == pytest.approx((0, 0.38), abs=0.03)


def test_a_title_names_the_task_and_only_what_differs_in_the_mode(tmp_path):
    rows = [row("none", 0, 0.8), *sweep(mode="query-mean+raw")]
    a, b = (
        ablated(tmp_path / n, rows, probes=p) for n, p in (("a", "nolima=/x"), ("b", "builtin"))
    )
    c = ablated(tmp_path / "c", sweep(task="musique", mode="query-mean+decode+raw"))
    titles = [panel.title for panel in files_of(a, b)["rq1-accuracy"]]
    assert titles == ["a\nNoLiMa, n = 50", "b\nbuilt-in probes, n = 50"]
    assert files_of(a, c)["rq1-accuracy"][1].title == "c\nMuSiQue\nablated in the reply"


@pytest.mark.parametrize("order", [1, -1])
def test_the_full_sweep_is_drawn_with_the_point_that_confirms_it(tmp_path, order):
    full = [row("none", 0, 0.8), *sweep(("locos", "bottom", "random"), mode=QUESTION)]
    others = [row("locos", 20, 0.1), *sweep(ks=range(1, 9), task="cities", mode="output-zero")]
    files = files_of(ablated(tmp_path, [*full, *others][::order]))
    (panel,) = files["rq1-accuracy"]
    assert {(r["task"], r["mode"]) for r in panel.data if r["k"]} == {("probes", QUESTION)}
    ((point,),) = panel.points.values()
    assert (point["heads"], point["k"], point["value"]) == ("locos", 20, 0.1)
    assert point in panel.rows() and "more/other-sweeps" not in files
    legend = drawn([panel]).legends[0].get_texts()
    assert legend[-1].get_text() == "ablated at every token"
    assert not files["rq3-accuracy"][0].points


def test_rq4_has_lines_of_dissociation_and_bars_of_accuracy(run):
    (panel,) = files_of(run)["rq4-dissociation"]
    lines, bars = drawn([panel]).axes
    assert lines.lines[0].get_ydata() == pytest.approx([0, 0.09, 0.495, 0.855])
    assert [bar.get_height() for bar in bars.patches[:2]] == pytest.approx([0.5, 0.495])


def test_rq5_has_the_deviation_over_sampled_runs_and_not_over_draws(tmp_path):
    task = "musique" + SAMPLED
    right = {("none", 0): [8, 6, 4], ("random", 5): [2, 8, 6, 4, 5, 5]}
    outputs = [
        output(i, *key, i < n, task=task, draw=draw)
        for key, draws in right.items()
        for draw, n in enumerate(draws)
        for i in range(10)
    ]
    rows = [row(*key, np.mean(draws) / 10, task=task) for key, draws in right.items()]
    (panel,) = files_of(ablated(tmp_path, rows, outputs))["rq5-downstream"]
    assert [r["runs"] for r in panel.rows()] == [3, 3]
    assert [r["sd"] for r in panel.rows()] == pytest.approx([0.2, 0])


@pytest.mark.parametrize("lengths", [[8000], [1000, 8000]])
def test_accuracy_is_drawn_against_length_and_depth(tmp_path, lengths):
    trials = [(n - i, depth) for n in lengths for depth in (0.1, 0.5, 1) for i in range(4)]
    is_right = {
        ("none", 0): lambda tokens, depth: True,
        ("locos", 5): lambda tokens, depth: depth == 1,
        ("random", 5): lambda tokens, depth: tokens > 1000,
    }
    outputs = [
        output(i, *key, right(tokens, depth), prompt_tokens=tokens, depth=depth)
        for key, right in is_right.items()
        for i, (tokens, depth) in enumerate(trials)
    ]
    run = ablated(tmp_path, [row(*key, 0.5) for key in is_right], outputs)
    *by_length, by_depth = panels = files_of(run)["more/length-depth"]
    found = [(r["bin"], r["value"], r["n"]) for r in by_depth.rows() if r["heads"] == "locos"]
    n = 4 * len(lengths)
    assert found == [("0–20%", 0, n), ("40–60%", 0, n), ("80–100%", 1, n)]
    assert by_depth.methods == ["none", "locos", "random"]
    if len(lengths) == 1:
        assert not by_length and "8,000 tokens" in by_depth.across
    else:
        found = [(r["bin"], r["value"]) for r in by_length[0].rows() if r["heads"] == "random"]
        assert found == [("1,000", 0), ("8,000", 1)]
    assert_legible(figure := drawn(panels))
    assert figure.axes[-1].get_xticklabels()[0].get_text() == f"0–20%\nn = {n}"


def test_each_length_and_depth_of_the_papers_grid_has_its_own_bin():
    tokens = [n - less for n in (1000, 4750, 8500, 12250, 16000) for less in (0, 30, 60)]
    assert [mask.sum() for mask in length_bins(tokens).values()] == [3] * 5
    assert len(depth_bins([0, 0.24, 0.49, 0.74, 1])) == 5
    assert [*length_bins(range(100, 1001))][::3] == ["100–177", "563–1,000"]
