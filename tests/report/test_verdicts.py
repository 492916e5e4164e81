"""A run's verdicts on RQ1 to RQ5, from replies whose truth is known."""

import shlex

import pytest

from experiments.claims.null import made_up_run, share_that_holds
from locos._report import terminal
from locos._report.claims import Conclusion, nearest_k
from locos._report.findings import FAILS, HOLDS, UNTESTED, UNTOLD
from locos._report.results import RunReport
from locos._run.analysis import ablation_warnings
from locos._run.folder import Run
from locos._run.records import AblatedHeads

from support.commands import detection, locos, succeeds, write_lines
from support.tiny_trials import rows

N = 100


def replies(task, heads, right, k=10, mode="query-mean", **fields):
    """``right`` is the trials that are right, or how many of the first are."""
    right = range(right) if isinstance(right, int) else right
    k, mode = (0, "none") if heads == "none" else (k, mode)
    where = {"task": task, "heads": heads, "k": k, "mode": mode}
    return [where | {"id": str(i), "correct": i in right} | fields for i in range(N)]


def sweep(task="probes", k=10, mode="query-mean", **right):
    return [line for heads, n in right.items() for line in replies(task, heads, n, k, mode)]


def conclusion(lines):
    return Conclusion(RunReport("", made_up_run(lines)), "RUN")


def claim(lines, name, rival="random"):
    return next(c for c in conclusion(lines).claims if (c.claim, c.rival) == (name, rival))


WORKS = sweep(none=80, locos=20, random=78, wu=60, attention=50, bottom=80)


def test_all_five_hold_where_the_paper_is_right():
    lines = WORKS + sweep("cities", none=90, locos=88, random=90, wu=88)
    found = conclusion(lines + sweep("musique", none=60, locos=10, random=58)).claims
    assert [(c.claim, c.rival, c.verdict, c.command) for c in found] == [
        (name, rival, HOLDS, None)
        for name, rivals in {
            "RQ1": ["random", "wu"],
            "RQ2": ["attention"],
            "RQ3": ["bottom"],
            "RQ4": [None, "random", "wu"],
            "RQ5": ["random"],
        }.items()
        for rival in rivals
    ]


@pytest.mark.parametrize(
    ("intact", "locos", "random", "expected"),
    [
        (80, 30, 60, HOLDS),
        (80, 60, 30, FAILS),
        (80, 50, 51, FAILS),
        (80, 50, range(20, 72), UNTOLD),
        (1, 30, 60, UNTOLD),
    ],
    ids=["a clear lead", "the opposite", "no room for a lead", "a wide interval", "no skill"],
)
def test_a_comparison_gives_its_verdict(intact, locos, random, expected):
    assert claim(sweep(none=intact, locos=locos, random=random), "RQ1").verdict == expected


@pytest.mark.parametrize(
    ("text", "cut", "expected"),
    [
        ("Let me look at who", 2, HOLDS),
        ("Let me look at who", 30, UNTOLD),
        ("of the " * 9, 30, HOLDS),
    ],
)
def test_no_verdict_rests_on_cut_replies_that_could_come_right(text, cut, expected):
    top = replies("probes", "locos", 30)
    top[-cut:] = [line | {"ending": "limit", "output": text} for line in top[-cut:]]
    found = claim(sweep(none=80, random=60) + top, "RQ1")
    assert found.verdict == expected
    assert (found.command or "").endswith("--max-new-tokens 512") == (expected == UNTOLD)
    assert found.sentence.count("cut") == found.sentence.count(f" {cut} of 200 replies") == 1


@pytest.mark.parametrize(
    ("intact", "ablated", "expected"),
    [
        ("<answer>a</answer>",) * 2 + (HOLDS,),
        ("a", "a", UNTOLD),
        ("<answer>a</answer>", "a", UNTOLD),
    ],
)
def test_no_verdict_rests_on_replies_without_their_tag(intact, ablated, expected, monkeypatch):
    monkeypatch.setattr(Run, "path", "RUN")
    task = "babilong:steps+T0.6"
    lines = replies(task, "none", 46, output=intact) + replies(task, "random", 46, output=intact)
    lines += replies(task, "locos", 0, output=ablated)
    found, run = claim(lines, "RQ5"), made_up_run(lines)
    assert found.verdict == expected
    shown = "(100 untagged)" in terminal.ablation_summary(run, [(task, "locos", 10, "query-mean")])
    warned = any("no answer tag" in each for each in ablation_warnings(run, holds_out=True))
    assert shown == warned == (expected == UNTOLD)
    if expected == UNTOLD:
        assert "--tasks babilong --heads locos,random --k 10 --temperature 0.6" in found.command


def test_bottom_heads_that_break_the_model_fail_rq3_even_if_fewer_do_not():
    broken = sweep(k=50, locos=0, bottom=0, random=80)
    for lines in (sweep(none=80) + broken, WORKS + broken):
        found = claim(lines, "RQ3", "bottom")
        assert (found.verdict, found.k) == (FAILS, 50)
        assert "the bottom 50 heads takes accuracy on the evaluation probes from 80% to 0%" in (
            found.sentence
        )
    found = claim(WORKS + sweep(k=100, locos=0, bottom=0, random=80), "RQ3", "bottom")
    assert found.verdict == HOLDS and "It fails at k = 100" in found.sentence


@pytest.mark.parametrize(("logprob", "expected"), [(-9.0, FAILS), (-1.0, UNTOLD)])
def test_bottom_heads_that_ramble_fail_rq3_if_the_gold_is_less_likely_too(logprob, expected):
    cut = {"ending": "limit", "output": "Based on the book, the character"}
    lines = sweep(none=80, locos=0) + replies("probes", "random", 80, gold_logprob=-1.0)
    lines += replies("probes", "bottom", 0, gold_logprob=logprob, **cut)
    assert claim(lines, "RQ3", "bottom").verdict == expected


def test_rq3_does_not_hold_while_the_bottom_heads_may_do_much_harm():
    lines = sweep(none=80, locos=0, bottom=range(60, 90), random=40)
    assert claim(lines, "RQ3", "bottom").verdict == UNTOLD


def test_k_follows_from_the_model_and_not_from_the_results():
    ks = 1, 5, 10, 20, 50, 100
    assert [nearest_k(ks, heads) for heads in (270, 480, 768, 1152, 4096)] == [10, 20, 50, 50, 50]
    lines = sweep(none=80, locos=80, random=80) + sweep(k=20, locos=0, random=80)
    assert (claim(lines, "RQ1").verdict, claim(lines, "RQ1").k) == (FAILS, 10)


@pytest.mark.parametrize("probes", [WORKS, []])
@pytest.mark.parametrize("left", [45, 10])
def test_one_parametric_task_that_falls_is_said_first_and_fails_rq4(probes, left):
    lines = probes + sweep("cities", none=95, locos=left)
    lines += sweep("arithmetic", none=1, locos=1) + sweep("popqa", none=90, locos=90)
    (found,) = (c for c in conclusion(lines).claims if c.claim == "RQ4")
    first = found.sentence.split(". ")[0]
    assert found.verdict == FAILS
    assert f"on cities from 95% to {left}%" in first and "not specific" in first


def test_rq4_needs_knowledge_to_lose_and_retrieval_to_be_lost():
    assert claim(WORKS + sweep("cities", none=1, locos=1), "RQ4", None).verdict == UNTOLD
    lines = sweep(none=100, locos=100) + sweep("cities", none=60, locos=90)
    assert claim(lines, "RQ4", None).verdict == FAILS


def test_rq4_does_not_hold_against_wus_heads_if_they_dissociate_more():
    lines = sweep(none=80, locos=40, wu=5) + sweep("cities", none=90, locos=90, wu=90)
    assert [claim(lines, "RQ4", rival).verdict for rival in (None, "wu")] == [HOLDS, FAILS]


def test_shorter_replies_are_no_dissociation():
    lines = replies("probes", "none", N, rouge_l=0.4) + replies("probes", "locos", N, rouge_l=1.0)
    run = made_up_run(lines + sweep("cities", none=90, locos=90))
    scores = {row.metric: row for row in run.ablation() if row.task == "parametric" and row.k}
    assert scores["dissociation"].value == pytest.approx(-1.5)
    score = scores["dissociation_accuracy"]
    assert score.ci_low < score.value == 0 < score.ci_high


@pytest.mark.parametrize(("asked", "copies"), [(78, True), (10, False)])
def test_the_unanswerable_question_qualifies_the_verdicts(asked, copies):
    controls = sweep("probes:unanswerable", none=asked) + sweep("probes:no-needle", none=0)
    found = conclusion(WORKS + controls)
    tested = [c for c in found.claims if c.verdict != UNTESTED]
    assert {(c.verdict, "may be copying" in c.sentence) for c in tested} == {(HOLDS, copies)}
    assert f"without the needle and {asked}% [" in found.notes[-1]


@pytest.mark.parametrize(("left", "word"), [(22, "agree"), (78, "disagree"), (2, "disagree")])
def test_the_sweep_decides_and_the_confirming_point_is_set_beside_it(left, word):
    lines = sweep(none=80, locos=left, random=78)
    found = conclusion(lines + sweep(mode="query-mean+question", locos=20, random=78, bottom=80))
    tested = [c for c in found.claims if c.verdict != UNTESTED]
    assert {(c.verdict, "from the question on" in c.sentence) for c in tested} == {(HOLDS, True)}
    assert all("--scope question" in c.command for c in found.claims if c.command)
    (note,) = found.notes
    assert "20% and 78% (query-mean, from the question on" in note
    assert f"{left}% and 78% (query-mean, prefill and decode" in note
    assert note.endswith(f"two ablations {word}.")


@pytest.mark.parametrize(("intact", "verdict"), [(80, HOLDS), (1, UNTOLD)])
def test_a_pilots_doubt_is_not_repeated_beside_a_claim_that_holds(intact, verdict, monkeypatch):
    run = made_up_run(sweep(none=intact, locos=0, random=intact))
    run.detection.warnings = ["The model can do none of the built-in probes (16 pilot trials)."]
    monkeypatch.setattr(Run, "path", "RUN")
    found = terminal.as_json(run)
    assert found["claims"][0]["verdict"] == verdict
    assert ("can do none" in str(found)) == (verdict == UNTOLD)


def test_without_a_real_effect_at_most_5_percent_of_the_claims_hold():
    held, judged = share_that_holds(runs=15)
    assert judged >= 15 * 6 and held <= 0.05 * judged


def claims_of(run):
    return succeeds("report", run, "--json").json()["runs"][0]["claims"]


def follow(command, *more):
    for step in command.split(" && "):
        succeeds(*shlex.split(step)[1:], *(more if " ablate " in step else ()))


SMALL = "--trials", 2, "--draws", 1, "--max-new-tokens", 1


def test_each_command_tests_its_claim(tiny_folder, tmp_path, monkeypatch):
    story = {"input": "Mary went to the hall.", "question": "Where is Mary?", "target": "hall"}
    babilong, run = write_lines(tmp_path / "0k.jsonl", [story]), tmp_path / "a run"
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *_, **__: babilong)
    succeeds(*detection(tiny_folder, run, "--detectors", "locos", "--trials", 2))
    before = claims_of(run)
    assert {c["claim"] for c in before} == {"RQ1", "RQ2", "RQ3", "RQ4", "RQ5"}
    assert {c["verdict"] for c in before} == {UNTESTED}
    for index in range(len(before)):
        about = before[index]["about"]
        (now,) = (c for c in terminal.as_json(Run.open(run))["claims"] if c["about"] == about)
        follow(now["command"], *SMALL)
    after = {c["about"]: c for c in claims_of(run)}
    assert {after[c["about"]]["verdict"] for c in before} == {UNTOLD}


def test_a_command_asks_again_as_the_task_was_asked(tiny_run, tmp_path):
    rows = [{"context": f"It is {i}.", "q": "What is it?", "answer": str(i)} for i in range(5)]
    file = write_lines(tmp_path / "my rows.jsonl", rows)
    how = "--field", "question=q", "--temperature", 0.5, "--seeds", 1, "--mode", "output-zero"
    succeeds("ablate", tiny_run, "--tasks", file, "--heads", "locos,random", "--k", 2, *how, *SMALL)
    before = claims_of(tiny_run)[-1]
    assert before["verdict"] == UNTOLD and before["sentence"].endswith(before["command"])
    assert "--draws 1" in before["command"] and "more rows" not in before["sentence"]
    follow(before["command"])
    (after,) = (c for c in claims_of(tiny_run) if c["claim"] == "RQ5")
    assert "2 trials" in before["sentence"] and "5 trials" in after["sentence"]
    assert "more rows" in after["sentence"]


def test_probes_that_are_used_whole_need_more_rows(tiny_folder, tmp_path):
    file, run = write_lines(tmp_path / "rows.jsonl", rows()[:2]), tmp_path / "run"
    succeeds("detect", tiny_folder, "-o", run, "--probes", file, "--holdout", 0, "--forced")
    succeeds("ablate", run, "--heads", "locos,random", "--k", 1, *SMALL)
    before = claims_of(run)[0]
    assert "more rows" in before["sentence"]
    write_lines(file, rows()[:3])
    follow(before["command"], "--max-new-tokens", 1)
    assert "3 trials" in claims_of(tmp_path / "run-more")[0]["sentence"]


def test_a_verdict_says_which_heads_only_won_a_tie():
    run = made_up_run(WORKS)
    run.save_ablated_heads([AblatedHeads(heads="wu", k=10, draw=0, ablated=[], tied=7)])
    said = [c for c in Conclusion(RunReport("", run), "RUN").claims if "tie " in c.sentence]
    assert [c.rival for c in said] == ["wu"] and "top 10 wu heads, 7 only" in said[0].sentence


@pytest.mark.parametrize(("long_from", "is_said"), [(78, True), (50, False)])
def test_a_verdict_names_a_length_at_which_the_model_is_at_chance(long_from, is_said):
    about = ({"prompt_tokens": 4000 if int(x["id"]) >= long_from else 500} for x in WORKS)
    found = claim([x | y | {"chance": 0.1} for x, y in zip(WORKS, about, strict=True)], "RQ1")
    assert found.verdict == HOLDS
    assert ("not clearly above chance at 4,000 tokens (9% right)." in found.sentence) == is_said
    assert ("pools lengths" in found.sentence) == is_said


def test_a_run_without_scores_is_told_how_to_get_some(tiny_folder, tmp_path):
    words = [word for word in detection(tiny_folder, tmp_path / "run") if word != "--forced"]
    assert locos(*words, "--trials", 2, "--level", "easy", "--kinds", "who").status == 1
    follow(claims_of(tmp_path / "run")[0]["command"], *SMALL)
    assert claims_of(tmp_path / "run-forced")[0]["verdict"] == UNTOLD
