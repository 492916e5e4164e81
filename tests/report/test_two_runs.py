"""The page of two runs, on a phone and on paper."""

import pytest

from locos._report.page import write_report
from locos._report.results import load_reports

from support.synthetic_runs import detected_run, full_run, output, row

BASE, TUNED = "tiny-model (base/run)", "tiny-model (tuned/run)"
# A4, less margins of a centimetre.
PAPER = 718
# For each table in view: the text that heads it, and the cells that are cut off or unlabelled.
TABLES = """all => all.filter((table) => table.checkVisibility()).map((table) => {
  const box = table.parentElement.getBoundingClientRect();
  const isCut = (cell) => {
    const { right, bottom } = cell.getBoundingClientRect();
    const below = matchMedia("print").matches && bottom > box.bottom + 1;
    return below || right > box.right + 1 || cell.scrollWidth > cell.clientWidth + 1;
  };
  const hasHeader = table.querySelector("th").checkVisibility();
  const isNamed = (cell) =>
    hasHeader || !cell.cellIndex || getComputedStyle(cell, "::before").content !== "none";
  const isWhole = (cell) => cell.checkVisibility() && isNamed(cell) && !isCut(cell);
  const cells = [...table.querySelectorAll("tbody td:not(:empty)")];
  const head = table.querySelector(".whose") ?? table.closest(".analysis").firstElementChild;
  return { head: head.innerText, faults: cells.filter((c) => !isWhole(c)).map((c) => c.innerText) };
})"""


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    folder = tmp_path_factory.mktemp("two")
    runs = [full_run(folder / name / "run", seed=len(name)) for name in ("base", "tuned")]
    # The widest tables: a column for each k, and for each of the paper's models.
    ks = 2, 3, 4, 10, 30, 40, 50
    rows = [row("locos", k, 0.2) for k in ks]
    outputs = [output(i, "locos", k, i < 10) for k in ks for i in range(50)]
    runs[1].save_ablation(runs[1].ablation() + rows, runs[1].ablation_outputs() + outputs)
    runs[1].manifest.settings["preset"] = "paper"
    with pytest.MonkeyPatch.context() as patch:
        # Drawing takes most of a report's time, and has tests of its own.
        patch.setattr("locos._report.figures._figure", lambda *_, **__: None)
        patch.setattr("locos._report.figures._saved", lambda *_: b"<svg></svg>")
        write_report(runs, folder / "page.html")
    return folder / "page.html"


@pytest.mark.parametrize(("media", "width"), [("screen", 320), ("screen", 390), ("print", PAPER)])
def test_every_table_is_whole_and_names_its_run(visit, report, media, width):
    page = visit(report, width=width)
    page.emulate_media(media=media)
    if media == "screen":
        page.locator("details").evaluate_all("all => all.forEach(part => part.open = true)")
    tables = page.locator("table").evaluate_all(TABLES)
    assert len(tables) == page.locator("table:not([hidden] table)").count() > 20
    for table in tables:
        assert BASE in table["head"] or TUNED in table["head"]
        assert table["faults"] == []
    assert page.evaluate("document.documentElement.scrollWidth") == width


def test_the_table_and_the_card_of_heads_follow_their_own_runs_map(visit, report):
    page = visit(report, width=390)

    def top(selector, nth=0):
        return page.locator(selector).nth(nth).bounding_box()["y"]

    assert top(".map") < top(".explorer") < top(".map", 1)
    assert page.locator(".explorer .whose").all_inner_texts() == [BASE] * 2
    page.locator(".map").last.evaluate("node => node.scrollIntoView({block: 'center'})")
    before = top(".map", 1)
    page.locator(".map").last.locator(".cell").first.tap()
    assert top(".map", 1) == pytest.approx(before, abs=1) and before < top(".explorer")
    assert page.locator(".explorer .whose").all_inner_texts() == [TUNED] * 2


def test_models_in_folders_of_one_name_are_told_apart_by_their_paths(tmp_path):
    names = "/models/base/final", "/models/tuned/final"
    runs = [detected_run(tmp_path / str(i), name=name) for i, name in enumerate(names)]
    assert [report.label for report in load_reports(runs)] == ["base/final", "tuned/final"]
