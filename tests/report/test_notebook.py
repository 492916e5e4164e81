import pytest

from locos._errors import InputError
from locos._report.figures import curves_figure
from locos._report.page import curves_html
from locos._report.results import paired_difference

from support.synthetic_runs import AWKWARD, cut, output, row

RIGHT = {("none", 0): 16, (AWKWARD, 5): 8, ("random", 5): 16}
ROWS = [*(row(*key, right / 20, n=20) for key, right in RIGHT.items()), cut(AWKWARD, 5, 3)]
OUTPUTS = [output(i, *key, i < right) for key, right in RIGHT.items() for i in range(20)]


def test_the_fragment_has_the_curves_and_the_paired_differences(visit, tmp_path):
    file = tmp_path / "notebook.html"
    html = curves_html(ROWS, OUTPUTS, seed=0)
    file.write_text(f'<meta charset="utf-8"><h3 id="other">Other</h3>{html}', encoding="utf-8")
    page = visit(file)
    assert page.locator(".injected, script").count() == 0
    assert "random heads" in page.locator("svg text").all_text_contents()
    assert page.locator("tr", has_text="random").last.inner_text().split()[1] == "-40*"
    assert page.locator("#other").evaluate("node => getComputedStyle(node).fontSize") != "16px"


def test_the_figure_has_a_line_for_each_ranking_and_none_for_cut_replies():
    (axes,) = curves_figure(ROWS).axes
    assert [list(line.get_ydata()) for line in axes.lines] == [[0.8, 0.4], [0.8, 0.8]]
    with pytest.raises(InputError, match="Measured: accuracy"):
        curves_figure(ROWS, "cut")


def test_a_paired_difference_is_over_the_trials_that_both_answered():
    found = paired_difference(ROWS, OUTPUTS, (AWKWARD, 5), ("random", 5), "accuracy", 0)
    assert (found.value, found.p, found.n) == (-0.4, 2 / 2**8, 20)
    assert found.ci_low < -0.4 < found.ci_high < 0
    with pytest.raises(InputError, match="No trial"):
        paired_difference(ROWS, OUTPUTS, (AWKWARD, 6), ("none", 0), "accuracy", 0)


def test_one_group_is_drawn_without_a_band_and_says_why():
    rows = [row(*key, right / 20, width=float("nan")) for key, right in RIGHT.items()]
    html = curves_html(rows, [each.model_copy(update={"group": "one"}) for each in OUTPUTS], 0)
    assert "no interval: one group" in html and "-40 <span>[no interval]" in html
