import shlex
import subprocess
import sys

import numpy as np
import pytest

from locos._report.explorer import explorer_data
from locos._report.page import write_report
from locos._report.subjects import load

from support.synthetic_runs import AWKWARD, detected_run, full_run, row

HEAD_NAMES = "#head-table tbody button"


@pytest.fixture(scope="module")
def report(run):
    write_report([run], run.path / "report.html")
    return run.path / "report.html"


def written(runs, folder):
    write_report(runs, folder / "page.html")
    return folder / "page.html"


def sections(page):
    return page.locator("section[id]").evaluate_all("all => all.map(section => section.id)")


def test_the_page_opens_with_the_finding_and_links_to_every_section(visit, report):
    page = visit(report)
    summary = page.inner_text(".summary")
    for part in ("from 80% to 36%", "48 of 60", "25%", "10%", "85%", "Few facts back"):
        assert part in summary
    links = page.locator("nav a").evaluate_all("all => all.map(link => link.hash.slice(1))")
    assert sections(page) == links
    assert len(links) == 10
    assert "arithmetic, 4% [0, 12], is not clearly above 0" in page.inner_text("#dissociation")


def test_the_table_sorts_and_follows_the_detector(visit, report, run):
    page = visit(report)
    for detector in ("locos", "wu"):
        page.select_option("#detector", detector)
        expected = [str(head) for head in run.scores(detector).top()]
        assert page.locator(HEAD_NAMES).all_inner_texts() == expected
    page.click("th[data-key=score]")
    assert page.locator(HEAD_NAMES).all_inner_texts() == expected
    page.click("th[data-key=score]")
    assert page.locator(HEAD_NAMES).all_inner_texts() == expected[::-1]
    page.click("th[data-key=index]")
    assert page.locator(HEAD_NAMES).all_inner_texts()[:2] == ["0-0", "0-1"]


def test_choosing_a_head_shows_its_splits_and_its_best_trial(visit, report, run):
    page = visit(report)
    page.click(".cell[title^='head 9-4:']")
    column = run.trial_scores("locos")[:, 9 * 8 + 4]
    passed = [trial for trial in run.trials() if trial.passed]
    who = column[[trial.kind == "who" for trial in passed]]
    assert page.inner_text("#head-detail h3") == "Head 9-4"
    assert page.inner_text(".bin:has-text('who')").split() == ["who", f"{who.mean():#.3g}", "n=24"]
    assert page.locator(".example").first.inner_text().endswith(passed[column.argmax()].id)
    page.locator(HEAD_NAMES, has_text="3-7").press("Enter")
    assert page.get_attribute(".cell.chosen", "title").startswith("head 3-7:")

    page.select_option("#grouping", "kv")
    assert page.locator(".cell").count() == 12 * 2
    title = page.get_attribute(".cell[title^='layer 9, KV group 1:']", "title")
    mean = run.scores("locos").values[9 * 8 + 4 : 10 * 8].mean()
    assert float(title.split()[-1]) == pytest.approx(mean, abs=0.002)


def test_the_metric_and_answer_controls_work(visit, report):
    page = visit(report)
    assert page.is_visible("#rq1-accuracy svg") and page.is_hidden("#rq1-rouge_l")
    assert "-44* [" in page.inner_text(".analysis:visible:has-text('Paired differences')")
    page.select_option("#metric", "rouge_l")
    assert "-0.44* [" in page.inner_text(".analysis:visible:has-text('Paired differences')")
    assert page.is_hidden("#rq1-accuracy") and page.is_visible("#rq1-rouge_l svg")
    assert page.locator("#answer-table .wrong").count() == 10 + 48
    page.select_option("#condition", label="the top 5 locos heads")
    page.check("#changed")
    assert page.locator("#answer-table [data-name=Ablated]").all_inner_texts() == ["Nobody"] * 22


def test_the_page_fits_a_phone_and_its_figures_follow_a_dark_theme(visit, report):
    page = visit(report, width=360, color_scheme="dark")
    page.locator("details").evaluate_all("all => all.forEach(part => part.open = true)")
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    fills = page.locator("svg text").evaluate_all("all => all.map(t => getComputedStyle(t).fill)")
    assert set(fills) == {page.evaluate("getComputedStyle(document.body).color")}


def test_users_text_stays_text(visit, tmp_path):
    run = full_run(tmp_path / "it's a run", text=AWKWARD, warnings=[AWKWARD])
    run.manifest.model.name = AWKWARD
    run.manifest.settings["probes"] = "\udcff" + AWKWARD
    run.manifest.commands = [["locos", "detect", AWKWARD, "-o", str(run.path)]]
    kept = [r for r in run.ablation() if r.task == "probes" and r.metric == "accuracy"]
    run.save_ablation([*kept, row("<i>$x^$</i>", 5, 0.3)], run.ablation_outputs())
    page = visit(written([run], tmp_path))
    assert page.locator(".injected").count() == 0
    for place in (".warning", ".example", "#answer-table tbody", "#failures tbody", ".facts"):
        assert AWKWARD in page.locator(place).first.text_content()
    assert "<i>$x^$</i>" in page.locator("#rq1-accuracy text").all_text_contents()
    assert shlex.split(page.text_content(".commands")) == run.manifest.commands[0]


def test_a_section_appears_only_with_its_data(visit, tmp_path):
    ranked = detected_run(tmp_path / "ranked", detectors=["wu"])
    page = visit(written([ranked], ranked.path))
    assert sections(page) == ["heads", "failures", "provenance"]
    assert page.inner_text(".verdict") == "not tested"

    failed = detected_run(tmp_path / "failed", detectors=[])
    page = visit(written([failed], failed.path))
    assert sections(page) == ["failures", "provenance"]
    assert "60 trials: the answer is wrong" in page.inner_text("#failures")


def test_the_appendix_and_the_published_figures_appear(visit, tmp_path):
    run = detected_run(tmp_path, detectors=["locos", "atp", "needle-phi", "answer-phi"])
    rows = run.trial_scores("atp").copy()
    rows[[trial.kind == "what" for trial in run.trials() if trial.passed]] = np.nan
    run.save_scores(run.scores("atp"), rows)
    run.manifest.settings["preset"] = "paper"
    run.save_ablation([row("locos", 50, 0.1, metric="rouge_l")], [])
    page = visit(written([run], tmp_path))
    assert "Olmo-3.1-32B" in page.inner_text("#published")
    assert page.locator("#detectors .analysis").count() == 2
    assert page.locator("#detector option").all_inner_texts() == ["locos", "atp"]
    page.select_option("#detector", "atp")
    assert page.locator(".bin:has-text('wh') .note").all_inner_texts() == ["n=24"]


def test_several_runs_are_panels(visit, tmp_path):
    first = detected_run(tmp_path / "early", detectors=["locos", "wu@niah"])
    hybrid = {"query_heads": (0, 64, 0, 64), "kv_heads": (0, 4, 0, 4)}
    second = detected_run(tmp_path / "late", detectors=["locos"], **hybrid)
    for run in (first, second):
        run.save_ablation([row("none", 0, 0.8), row("locos", 5, 0.1)], [])
    page = visit(written([first, second], tmp_path))
    assert page.locator("#maps h3").all_inner_texts() == ["tiny-model (early)", "tiny-model (late)"]
    assert page.locator("#rq1-accuracy svg").count() == 2
    page.locator(".map").last.locator(".cell[title^='head 3-63:']").click()
    assert "of 128, in KV group 3" in page.inner_text("#head-detail")
    page.click("#all-heads")
    assert page.locator(HEAD_NAMES).count() == 128
    page.select_option("#detector", "wu@niah")
    assert page.locator(".map").count() == 1
    assert "no view by trial" in page.inner_text("#head-detail")


def test_a_detector_with_other_trials_has_no_view_by_trial(tmp_path):
    run = detected_run(tmp_path)
    run.save_scores(run.scores("wu"), np.zeros((7, 96), dtype=np.float32))
    detectors = explorer_data(load([run])[0], run.trials(), runs=1)["detectors"]
    assert detectors["wu"]["details"] is None
    assert len(detectors["locos"]["details"]) == 96


def test_prompts_built_to_one_length_share_a_bin(tmp_path):
    run = detected_run(tmp_path)
    trials = [
        t.model_copy(update={"prompt_tokens": 150 + i % 9}) for i, t in enumerate(run.trials())
    ]
    assert len(explorer_data(load([run])[0], trials, runs=1)["splits"][0][1]) == 1
    assert len(explorer_data(load([run])[0], run.trials(), runs=1)["splits"][0][1]) == 4


def test_a_large_run_gives_a_small_page_without_torch(tmp_path):
    shape = {"query_heads": (64,) * 64, "kv_heads": (8,) * 64}
    run = full_run(
        tmp_path, trials=10_000, detectors=["locos", "attention"], text="名" * 300, **shape
    )
    code = (
        "import pathlib, sys; from locos._cli.report import report; "
        "report([pathlib.Path(sys.argv[1])]); sys.exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, run.path], check=True, stdout=subprocess.DEVNULL)
    assert (run.path / "report.html").stat().st_size < 10_000_000
    for file in run.path.rglob("*.safetensors"):
        file.unlink()
