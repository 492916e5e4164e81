"""The test of sufficiency and the circuit, in words, in figures and on the page."""

import shlex
from itertools import combinations

import numpy as np
import pytest

from locos._files import read_csv
from locos._report import terminal
from locos._report.claims import Conclusion
from locos._report.figures import circuit_figure, curves_figure, printed, write_figures
from locos._report.page import curves_html, write_report
from locos._report.regression import Regression
from locos._report.results import load_reports, paired_difference

from support.synthetic_runs import AWKWARD, KEPT, circuit_run, measured

ABLATED = {("locos", 5): 10, ("locos-circuit", 5): 20, ("random", 5): 78}
SMALL = {"query_heads": (8,) * 12, "kv_heads": (2,) * 12, "senders": 6}


@pytest.fixture(scope="module")
def circuit(tmp_path_factory):
    run = circuit_run(tmp_path_factory.mktemp("circuit"), ablated=ABLATED, text=AWKWARD)
    write_report([run], run.path / "report.html")
    return run


def concluded(path, **how):
    return Conclusion(*load_reports([circuit_run(path, **SMALL, **how)]))


def strongest(run, **ends):
    own = [p for p in run.paths() if all(getattr(p, end) in heads for end, heads in ends.items())]
    clear = [p for p in own if not p.attention_ci_low <= 0 <= p.attention_ci_high]
    return sorted(clear, key=lambda path: -abs(path.attention_change))


def test_the_summary_and_the_json_say_how_many_heads_are_enough(circuit):
    found = terminal.as_json(circuit)
    claim, rival = found["sufficiency"]
    assert "locos heads" in rival["about"] and rival["verdict"] == "does not hold"
    assert (claim["verdict"], claim["k"], claim["command"]) == ("holds", 20, None)
    for part in ("is 78%, against 80% intact (-2 points [", "no head, 4%", "random heads"):
        assert part in claim["sentence"]
    assert "Fewer may do: 10 keep 66%" in claim["sentence"]
    text = terminal.summary(circuit)
    assert claim["sentence"] in text and "two seeds of locos-circuit share 70%" in text
    kept = [r for r in found["statistics"]["paired-differences"] if r["mode"] == "keep-only"]
    gaps = {(r["metric"], r["minus"]): r["value"] for r in kept if r["k"] == 20}
    assert gaps["accuracy", "no-head"] == pytest.approx(0.74)
    assert gaps["kl", "none"] == pytest.approx(0.44)
    assert {r["mode"] for r in found["statistics"]["curve-summaries"]} == {"query-mean"}
    assert len(found["statistics"]["circuit-heads"]) == 24


@pytest.mark.parametrize(
    ("changes", "verdict", "k", "words"),
    [
        ({("locos-circuit", 10): 79}, "holds", 10, "is 79%"),
        ({("locos-circuit", 10): 35, ("locos-circuit", 20): 40}, "does not hold", 20, "is 40%"),
        ({("locos-circuit", 20): 67}, "cannot be told", 10, "too wide"),
        ({("locos-circuit", 5): 80, ("locos-circuit", 20): 40}, "cannot be told", 5, "Larger"),
        ({("no-head", 0): 75}, "cannot be told", 10, "as well with no head"),
        ({("none", 0): 3}, "cannot be told", 5, "not clearly above 0"),
    ],
)
def test_heads_are_enough_only_if_that_is_shown(tmp_path, changes, verdict, k, words):
    claim, *_ = concluded(tmp_path, kept=KEPT | changes).sufficiency
    assert (claim.verdict, claim.k) == (verdict, k) and words in claim.sentence
    assert ("--mode keep-only" in (claim.command or "")) == (verdict == "cannot be told")


def test_replies_that_were_cut_cannot_show_that_heads_are_too_few(tmp_path):
    run = circuit_run(tmp_path, **SMALL)
    rows, outputs = measured({("none", 0): 80, ("no-head", 0): 4, ("locos", 5): 9}, "keep-only")
    cut = [o.model_copy(update={"ending": "token-limit"}) if o.k else o for o in outputs]
    run.save_ablation(rows, cut)
    claim, *_ = Conclusion(*load_reports([run])).sufficiency
    assert claim.verdict == "cannot be told" and "--max-new-tokens" in claim.command


def test_no_claim_or_figure_of_the_paper_rests_on_keep_only(tmp_path):
    alone = circuit_run(tmp_path / "a", **SMALL)
    claims = Conclusion(*load_reports([alone])).claims
    assert {(claim.verdict, claim.mode) for claim in claims} == {("not tested", "query-mean")}
    assert not [name for name in printed(load_reports([alone])) if "rq" in name.name]
    beside = concluded(tmp_path / "b", ablated=ABLATED)
    without = concluded(tmp_path / "c", ablated=ABLATED, kept={("none", 0): 80})
    said = [([str(claim) for claim in each.claims], each.notes) for each in (beside, without)]
    assert said[0] == said[1] and beside.claims[0].verdict == "holds"
    text = terminal.ablation_summary(alone, [("probes", "locos-circuit", 20, "keep-only")])
    assert text.startswith("Sufficiency") and "RQ1" not in text and "  no head " in text


def test_a_run_with_one_test_names_the_command_of_the_other(tmp_path, circuit):
    command = f"locos ablate {shlex.quote(str(tmp_path))} --tasks probes --heads "
    needed = concluded(tmp_path).other_test
    assert needed.endswith(f"{command}locos-circuit,random --k 5,10,20 --draws 1")
    enough = concluded(tmp_path, ablated=ABLATED, kept={("none", 0): 80}).other_test
    assert enough.endswith(f"{command}locos,random --k 5 --mode keep-only --draws 1")
    assert not Conclusion(*load_reports([circuit])).other_test


def test_an_evaluation_starts_at_the_floor_and_has_the_divergence():
    rows, outputs = measured(KEPT, "keep-only")
    floor = paired_difference(rows, outputs, ("locos", 20), ("no-head", 20), None, 0)
    assert floor.value == pytest.approx(0.16)
    kl = paired_difference(rows, outputs, ("locos", 20), ("none", 0), "kl", 0)
    assert kl.value == pytest.approx(1.6)
    intact, no_head, first, *_ = curves_figure(rows).axes[0].lines
    assert (intact.get_ydata()[0], no_head.get_ydata()[0]) == (0.8, 0.04)
    assert list(first.get_ydata()) == [0.04, 0.3, 0.66, 0.78]
    assert curves_figure(rows, "kl").axes[0].lines[1].get_ydata()[0] == 1.92
    html = curves_html(rows, outputs, 0)
    assert "With only the top 20" in html and "Ablating" not in html and "damage" not in html


def test_runs_are_not_compared_trial_by_trial_on_a_learned_mask(tmp_path):
    runs = [circuit_run(tmp_path / name, **SMALL) for name in "ab"]
    for run in runs:
        run.detection.detectors = run.manifest.settings["detectors"] = ["locos-circuit"]
    found = Regression(*load_reports(runs))
    assert found.detector is None and found.conclusion[0] == "unharmed"
    text = terminal.detection_summary(runs[0])
    assert "A learned mask has no intervals" in text and "halves" not in text


def test_the_picture_has_the_strongest_clear_paths_and_no_head_hides_another(circuit):
    heads = [each.head for each in circuit.senders()]
    clear = strongest(circuit, receiver=heads)
    own = [next((p for p in clear if head in (p.sender, p.receiver)), None) for head in heads]
    drawn = [path for path in clear if path in clear[:20] + own]
    (axes,) = (figure := circuit_figure(circuit.senders(), circuit.paths())).axes
    arrows = axes.patches[::-1]
    assert [a.get_gid() for a in arrows] == [f"heads:{p.sender} {p.receiver}" for p in drawn]
    assert (np.diff([arrow.get_linewidth() for arrow in arrows]) < 0).all()
    assert f"{len(drawn)} of {len(clear)} clear paths" in axes.get_xlabel()
    looks = {(s.role, n.get_marker()) for s, n in zip(circuit.senders(), axes.lines, strict=True)}
    assert len(looks) == len({marker for _, marker in looks}) == 3
    figure.draw_without_rendering()
    boxes = [node.get_window_extent() for node in axes.lines]
    assert not any(a.overlaps(b) for a, b in combinations(boxes, 2))
    others = {
        s.head: node.get_xydata() for s, node in zip(circuit.senders(), axes.lines, strict=True)
    }
    for arrow, path in zip(arrows, drawn, strict=True):
        _, (curve, _), *_ = arrow.get_path().iter_bezier()
        for head in others.keys() - {path.sender, path.receiver}:
            assert np.hypot(*(curve(np.linspace(0, 1, 200)) - others[head]).T).min() > 0.15


def test_one_head_without_paths_is_drawn(circuit):
    (axes,) = circuit_figure(circuit.senders()[:1], []).axes
    assert len(axes.lines) == 1 and "No path" in axes.get_xlabel()


def test_the_figures_are_exported_with_their_data(tmp_path):
    run = circuit_run(tmp_path / "run", ablated=ABLATED, **SMALL)
    others = [each.model_copy(update={"heads": "locos"}) for each in run.senders()[:2]]
    mine = run.senders(), run.paths()
    run.save_paths(others, [p.model_copy(update={"heads": "locos"}) for p in run.paths()])
    run.save_paths(*mine)
    write_figures([run], tmp_path / "out", False, tmp_path / "page.html")
    for name in ("circuit", "necessity-sufficiency"):
        assert all((tmp_path / f"out/{name}.{form}").exists() for form in ("pdf", "svg", "png"))
    assert {r["heads"] for r in read_csv(tmp_path / "out/circuit.csv")} == {"locos-circuit"}
    rows = read_csv(tmp_path / "out/necessity-sufficiency.csv")
    starts = {(r["panel"].split("; ")[-1][:9], r["value"]) for r in rows if r["k"] == "0"}
    assert starts == {("Necessity", "0.8"), ("Sufficien", "0.04")}
    assert {(r["intact"], r["no_head"]) for r in rows} == {("0.8", "0.04")}


def test_the_page_shows_necessity_beside_sufficiency(visit, circuit):
    page = visit(circuit.path / "report.html")
    summary = page.inner_text(".summary")
    assert "With only the top 20 locos-circuit heads" in summary and "two seeds" in summary
    left, right = (p.bounding_box() for p in page.locator("#necessity-sufficiency .panel").all())
    assert left["y"] == right["y"] and left["x"] < right["x"]
    assert "KL (nats per token)" in page.locator("#sufficiency-kl text").all_text_contents()
    page.select_option("#detector", "locos-circuit")
    detail = page.inner_text("#head-detail")
    assert "A learned mask has no intervals" in detail and "other trials" not in detail
    assert "all but the top 20 locos-circuit heads" in page.inner_text("#condition")


def test_a_head_is_chosen_by_mouse_touch_keyboard_or_link(visit, circuit):
    page, heads = visit(circuit.path / "report.html"), [each.head for each in circuit.senders()]
    card = page.locator("[data-sender]:visible")
    assert card.get_attribute("data-sender") == heads[0] and not page.locator(".faint").count()
    ways = [("click",), ("tap",), ("press", "Enter"), ("press", " ")]
    for head, (way, *key) in zip(heads[1:], ways, strict=False):
        getattr(page.get_by_role("button", name=f"head {head}", exact=True), way)(*key)
        assert card.get_attribute("data-sender") == head
    page.reload()
    bright = page.locator("[data-heads]:not(.faint)").all()
    assert bright and all(head in each.get_attribute("data-heads").split() for each in bright)
    paths_in, paths_out = (part.locator("dt") for part in card.locator("dl").all())
    assert paths_in.all_inner_texts() == [p.sender for p in strongest(circuit, receiver=[head])][:5]
    assert (
        paths_out.all_inner_texts() == [p.receiver for p in strongest(circuit, sender=[head])][:5]
    )
    assert "0.500 [0.400, 0.600]" in card.inner_text() and f"by {head} +0.75" in card.inner_text()
    tokens = card.locator(".reads").first.locator("span")
    assert tokens.first.text_content() == AWKWARD and not page.locator(".injected").count()
    shares = tokens.evaluate_all("all => all.map(t => t.style.getPropertyValue('--share'))")
    assert shares == ["44%", "22%", "0%", "0%", "31%"]


def test_the_circuit_fits_a_dark_phone_and_paper(visit, circuit):
    page = visit(circuit.path / "report.html", width=320, color_scheme="dark")
    assert page.evaluate("document.documentElement.scrollWidth") == 320
    fill = "node => getComputedStyle(node).fill"
    assert page.locator("#circuit text", has_text="layer").evaluate(fill) == "rgb(228, 231, 235)"
    page.locator("[data-head]").last.tap()
    assert "unclear" in page.inner_text("[data-sender]:visible h3")
    page.set_viewport_size({"width": 700, "height": 800})
    page.emulate_media(media="print")
    assert page.locator("#circuit .panel").evaluate("node => node.scrollWidth <= node.clientWidth")
    assert page.locator(".faint").first.evaluate("node => getComputedStyle(node).opacity") == "1"


def test_each_run_of_a_comparison_has_its_own_circuit(visit, tmp_path):
    runs = [circuit_run(tmp_path / n, name=n, seed=i, **SMALL) for i, n in enumerate("ab")]
    write_report(runs, tmp_path / "page.html")
    page = visit(tmp_path / "page.html")
    page.locator(".circuit").last.locator("[data-head]").nth(2).click()
    shown = page.locator("[data-sender]:visible").evaluate_all(
        "all => all.map(c => c.dataset.sender)"
    )
    assert shown == [runs[0].senders()[0].head, runs[1].senders()[2].head]
    assert "To test if they are needed: locos ablate RUN2" in page.inner_text("#sufficiency")
