import shlex
from dataclasses import replace

import numpy as np
import pytest

from locos._detectors import DETECTORS
from locos._report.page import answers_data, heads_data, write_report
from locos._report.results import load_reports
from locos._run.records import PilotResult

from support.synthetic_runs import AWKWARD, cut, detected_run, full_run, output, row

HEAD_ROWS = "#head-table tbody tr"
HEAD_NAMES = f"{HEAD_ROWS} button"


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


def test_kv_groups_have_their_exact_means_in_the_map_and_in_the_table(visit, report, run):
    page = visit(report)
    page.select_option("#grouping", "kv")
    means = run.scores("locos").values.reshape(24, 4).mean(axis=1)
    expected = {f"{i // 2}-{i % 2}": float(f"{means[i]:.3g}") for i in np.argsort(-means)}
    rows = [text.replace("−", "-").split() for text in page.locator(HEAD_ROWS).all_inner_texts()]
    assert [(name, float(mean)) for _, name, mean in rows] == list(expected.items())
    titles = page.locator(".cell").evaluate_all("all => all.map(cell => cell.title)")
    shown = [float(title.split()[-1].replace("−", "-")) for title in titles]
    assert shown == [expected[f"{i // 2}-{i % 2}"] for i in range(24)]
    page.click(".cell[title^='layer 9, KV group 1:']")
    assert "over 9-4, 9-5, 9-6, 9-7" in page.inner_text("#head-detail")


def test_menus_and_data_agree_after_going_back(visit, report, run):
    page = visit(report)
    page.select_option("#detector", "wu")
    page.select_option("#grouping", "kv")
    page.select_option("#condition", label="5 random heads")
    page.goto("about:blank")
    page.go_back()

    def shown():
        parts = page.locator("#head-table, #answer-count, #answer-table").all_text_contents()
        return parts, page.locator(".cell").count()

    found = shown()
    for menu in ("#detector", "#grouping", "#condition"):
        page.dispatch_event(menu, "change")
    assert shown() == found


def test_the_keyboard_moves_through_the_map_and_the_table_with_a_stop_at_each(visit, report, run):
    page = visit(report)
    best = run.scores("locos").top()
    page.focus("#grouping")
    page.keyboard.press("Tab")
    page.keyboard.press("ArrowLeft")
    moved = best[0]._replace(layer=best[0].layer - 1)
    assert page.inner_text("#head-detail h3") == f"Head {moved}"
    assert page.evaluate("document.activeElement.title").startswith(f"head {moved}:")
    for _ in range(5 + 1):
        page.keyboard.press("Tab")
    page.keyboard.press("ArrowUp")
    assert page.inner_text("#head-detail h3") == f"Head {best[best.index(moved) - 1]}"
    page.keyboard.press("Tab")
    assert page.locator("#head-table :focus").count() == 0


def in_table_view(page, selector):
    """Whether something lies whole between the table's sticky header and its lower edge."""
    box, header, found = (
        page.locator(each).first.bounding_box()
        for each in ("#head-scroll", "#head-table th", selector)
    )
    top, bottom = header["y"] + header["height"], box["y"] + box["height"]
    return top - 1 <= found["y"] and found["y"] + found["height"] <= bottom + 1


def test_the_focused_row_never_lies_under_the_header(visit, report):
    page = visit(report)
    page.locator(HEAD_NAMES).nth(40).click()
    for _ in range(16):
        page.keyboard.press("ArrowUp")
        assert in_table_view(page, "#head-table :focus")
    page.evaluate("document.getElementById('head-scroll').scrollTop += 30")
    page.keyboard.press("Tab")
    page.keyboard.press("Shift+Tab")
    assert in_table_view(page, "#head-table tbody :focus")


def test_show_all_hands_the_focus_to_the_first_new_row(visit, tmp_path):
    run = detected_run(tmp_path, detectors=["locos"], query_heads=(16,) * 12)
    page = visit(written([run], tmp_path))
    page.press("#all-heads", "Enter")
    assert page.evaluate("document.activeElement.textContent") == str(
        run.scores("locos").top()[100]
    )
    assert in_table_view(page, ":focus")


@pytest.mark.parametrize("width", [390, 1280])
def test_a_tap_on_the_map_moves_the_table_and_not_the_page(visit, report, run, width):
    page = visit(report, width=width)
    for rank in (60, 3):
        head = run.scores("locos").top()[rank - 1]
        page.locator(".map").evaluate("node => node.scrollIntoView({block: 'end'})")
        before = page.locator(".map").bounding_box()
        page.tap(f".cell[title^='head {head}:']")
        assert page.locator(".map").bounding_box() == before
        assert in_table_view(page, "#head-table tr.chosen")
        said = page.inner_text(".readout")
        assert said.startswith(f"Head {head}: ") and said.endswith(f"rank {rank}")
        assert page.locator(".readout").bounding_box()["y"] < 800 - 15


def test_on_a_phone_a_tapped_rows_card_comes_into_view(visit, report):
    page = visit(report, width=360)
    page.tap(f"{HEAD_ROWS} >> nth=30")
    card = page.locator("#head-summary").bounding_box()
    assert 0 <= card["y"] <= 800 - card["height"]


def test_every_choice_survives_a_reload_a_return_and_a_link(visit, report):
    def shown():
        parts = "#head-table, #head-detail, #answer-table, figure:visible figcaption"
        menus = page.locator("select").evaluate_all("all => all.map(menu => menu.value)")
        return menus, page.is_checked("#changed"), page.locator(parts).all_text_contents()

    page = visit(report)
    first = shown()
    for menu, label in (
        ("#detector", "wu"),
        ("#grouping", "KV groups (mean)"),
        ("#metric", "ROUGE-L"),
        ("#condition", "5 random heads"),
    ):
        page.select_option(menu, label=label)
    page.check("#changed")
    page.click("th[data-key=index]")
    page.click(".cell[title^='layer 3, KV group 1:']")
    chosen, link = shown(), page.url
    page.click("nav a[href='#failures']")
    page.wait_for_function("() => location.hash.includes('section=failures')")
    page.reload()
    assert shown() == chosen != first
    page.goto("about:blank")
    page.go_back()
    assert shown() == chosen
    page.goto("about:blank")
    page.goto(link)
    assert shown() == chosen
    assert 0 <= page.locator(".map").bounding_box()["y"] < 800


def test_a_link_names_a_head_and_what_it_cannot_use_is_passed_over(visit, report, run):
    page = visit(report)
    with page.expect_event("load"):
        page.evaluate("location.hash = 'head=3-7&detector=gone&sort=constructor&run=7&section=x'")
    assert page.inner_text("#head-detail h3") == "Head 3-7"
    assert page.input_value("#detector") == "locos"
    assert in_table_view(page, "#head-table tr.chosen")


def test_a_kv_group_has_one_rank_in_the_table_and_on_its_card(visit, report):
    page = visit(report)
    page.select_option("#grouping", "kv")
    page.locator(HEAD_NAMES).nth(6).click()
    rank, name, _ = page.inner_text("#head-table tr.chosen").split()
    assert rank == "7"
    assert page.inner_text("#head-summary").startswith(f"KV group {name}\n\nRank 7 of 24 groups.")


def test_cut_replies_are_told_from_those_that_lost_their_answer(visit, tmp_path):
    run = detected_run(tmp_path, detectors=["locos"])
    trials = run.trials()
    run.save_trials([t.model_copy(update={"ending": "limit"}) for t in trials[:4]] + trials[4:])
    run.detection.cut = 4
    tile = visit(written([run], tmp_path)).inner_text(".tiles div:has-text('Replies cut')")
    assert tile.split("\n")[1:] == ["4", "ended by a limit on tokens, 1 of them before the answer"]


def test_each_runs_commands_write_to_a_folder_of_their_own(visit, tmp_path):
    runs = [detected_run(tmp_path / name, detectors=["locos"]) for name in "ab"]
    for run in runs:
        run.manifest.commands = [["locos", "detect", "M", "-o", "RUN"], ["locos", "ablate", "RUN"]]
    assert visit(written(runs, tmp_path)).locator(".commands").all_inner_texts() == [
        f"locos detect M -o {folder}\nlocos ablate {folder}" for folder in ("RUN1", "RUN2")
    ]


def test_a_failed_trial_shows_its_evidence_and_a_plain_reason(visit, report):
    page = visit(report)
    page.click("#failures summary")
    first = page.inner_text("#failures tbody tr")
    assert "lives beside the old lighthouse" in first and "no word of the answer" in first
    assert "ROUGE" not in page.inner_text("#failures")


@pytest.fixture(scope="module")
def own_report(tmp_path_factory):
    """A user's own detector and task, with ties, cut replies and a change in the last questions."""
    run = detected_run(tmp_path_factory.mktemp("own"), detectors=["_mine", "wu", "constructor"])
    run.detection.descriptions["_mine"] = "What <my> paper measures."
    run.manifest.pilot = [
        PilotResult(kind="who", level="easy", accuracy=1, chance=0.25, n=16, chosen=True)
    ]
    rows = run.trial_scores("wu") * (np.arange(96) >= 90)
    run.save_scores(replace(run.scores("wu"), values=np.abs(rows.mean(axis=0))), rows)
    none = np.full(96, np.nan)
    run.save_scores(replace(run.scores("constructor"), ci_low=none, ci_high=none), rows)
    right = {("none", 0): 60, ("_mine", 5): 20, ("random", 5): 57, ("layer-random", 5): 60}
    long = {"output": "Let me think. " * 40 + "So it is Nobody", "ending": "limit"}
    run.save_ablation(
        [row(*key, r / 60, task="my:task", n=60) for key, r in right.items()]
        + [cut(*key, 60 - r, task="my:task") for key, r in right.items()],
        [
            output(i, *key, i < r, task="my:task").model_copy(update=long if i >= r else {})
            for key, r in right.items()
            for i in range(60)
        ],
    )
    return written([run], run.path)


def test_the_first_screen_lets_a_colleague_weigh_the_finding(visit, own_report):
    page = visit(own_report)
    summary = page.inner_text(".summary")
    for part in (
        "60 trials",
        "-67 points [",
        "chose the probes: easy 'who'",
        "What <my> paper measures.",
    ):
        assert part in summary
    assert DETECTORS["wu"].description in summary
    assert "5 layer-random heads" in summary and "same layers" not in page.content()
    box = page.locator(".summary .tiles").bounding_box()
    assert box["y"] + box["height"] < 800
    legend = page.locator("#rq1-accuracy text").all_text_contents()
    assert {"_mine", "layer-matched random", "some replies were cut"} <= set(legend)


def test_answers_are_counted_and_filtered_over_every_question_and_keep_their_end(visit, own_report):
    page = visit(own_report)
    page.select_option("#condition", label="5 random heads")
    page.check("#changed")
    assert "changes on 3 of 60 questions" in page.inner_text("#answer-count")
    replies = page.locator("#answer-table [data-name=Ablated]").all_inner_texts()
    assert [reply.endswith("So it is Nobody\n(cut short)") for reply in replies] == [True] * 3
    page.click("#ablation summary")
    assert page.inner_text("#ablation details tr:has-text('_mine')").split()[-1] == "40"


def test_where_not_every_answer_fits_the_changed_ones_go_first(run, monkeypatch):
    monkeypatch.setattr("locos._report.page._QUOTED_ANSWERS", 18 * 5)
    (task,) = answers_data(load_reports([run])[0], runs=1)
    found = next(each for each in task["conditions"] if each["label"] == "the top 5 locos heads")
    assert "22 of 50 questions" in found["note"] and "The table has 5" in found["note"]
    grades = [(task["questions"][i]["intact"][1], reply[1]) for i, reply in found["answers"]]
    assert grades == [(True, False)] * 5


def test_a_chosen_head_stays_and_ties_and_missing_intervals_are_named(visit, own_report):
    page = visit(own_report)
    page.click(".cell[title^='head 3-7:']")
    page.select_option("#detector", "wu")
    card = page.inner_text("#head-detail")
    assert card.startswith("Head 3-7") and "Tied with 89 other heads for ranks 7 to 96" in card
    assert page.locator(".example").count() == 0
    assert page.inner_text("#head-table tr.chosen").startswith("7 (tied)")
    page.select_option("#detector", "constructor")
    assert "no interval where all the trials come from one" in page.inner_text("#head-detail")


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
    for place in (
        ".warning",
        ".example",
        "#answer-table tbody",
        "#failures tbody",
        "#provenance .facts",
    ):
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
    assert "60 trials: the reply has no word of the answer" in page.inner_text("#failures")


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
    detectors = heads_data(load_reports([run])[0], runs=1)["detectors"]
    assert detectors["wu"]["details"] is None
    assert len(detectors["locos"]["details"]) == 96


def test_prompts_built_to_one_length_share_a_bin(tmp_path):
    run = detected_run(tmp_path)
    trials = [
        t.model_copy(update={"prompt_tokens": 150 + i % 9}) for i, t in enumerate(run.trials())
    ]
    assert len(heads_data(load_reports([run])[0], runs=1)["splits"][0][1]) == 4
    run.save_trials(trials)
    assert len(heads_data(load_reports([run])[0], runs=1)["splits"][0][1]) == 1


def test_a_large_run_gives_a_small_page(tmp_path):
    shape = {"query_heads": (64,) * 64, "kv_heads": (8,) * 64}
    run = detected_run(tmp_path, detectors=["locos"], trials=3000, text="名" * 300, **shape)
    # Quoting all of its trials would take more than 4 MB.
    assert written([run], tmp_path).stat().st_size < 3_000_000
    (run.path / "scores/locos.safetensors").unlink()
