import pytest

from locos._report.findings import dissociation_finding, finding, why_failed
from locos._report.formatting import mode_name
from locos._report.results import by_mode
from locos._run.records import TrialRecord

from support.synthetic_runs import row

INTACT = row("none", 0, 0.8)
DROP = row("locos", 5, 0.2)
RANDOM = row("random", 5, 0.78)


def judge(*rows):
    return finding(by_mode(rows)[0])


def test_an_effect_is_claimed_at_the_smallest_k_that_beats_every_control():
    found = judge(
        INTACT,
        *(row("locos", k, value) for k, value in ((1, 0.6), (5, 0.3), (20, 0.0))),
        *(row("random", k, value) for k, value in ((1, 0.7), (5, 0.75), (20, 0.7))),
    )
    assert found.verdict == "clear effect"
    assert found.sentence == (
        "Ablating the top 5 locos heads cuts accuracy on the evaluation probes from 80% to 30%, "
        "against 75% for 5 random heads. The top 20 bring it to 0%."
    )


@pytest.mark.parametrize(
    ("rows", "verdict", "words"),
    [
        ([INTACT, DROP], "unclear", "no random control"),
        ([INTACT, row("bottom", 5, 0.1), RANDOM], "unclear", "only controls"),
        ([INTACT, DROP, row("random", 20, 0.8)], "unclear", "no random control"),
        ([INTACT, DROP, RANDOM, row("layer-random", 5, 0.3)], "unclear", "not clearly below"),
        ([INTACT, row("locos", 5, 0.7), RANDOM], "no effect shown", "cannot tell from no change"),
        ([INTACT, row("locos", 5, 1.0), RANDOM], "no effect shown", "a rise"),
        ([INTACT, row("none", 0, 0.75, metric="chance"), DROP, RANDOM], "no conclusion", "chance"),
        ([row("none", 0, 0.05), DROP, RANDOM], "no conclusion", "not clearly above 0"),
        (
            [INTACT, row("none", 0, 0.7, task="probes:no-needle"), DROP, RANDOM],
            "no conclusion",
            "without the needle",
        ),
        ([row("none", 0, 1.0, width=0, n=3), DROP, RANDOM], "no conclusion", "only 3 trials"),
        ([INTACT], "no conclusion", "No accuracy under ablation"),
        ([DROP], "no conclusion", "not measured"),
    ],
)
def test_nothing_is_claimed_that_the_intervals_do_not_support(rows, verdict, words):
    found = judge(*rows)
    assert found.verdict == verdict
    assert words in found.sentence


def test_a_ranking_is_judged_against_the_control_that_follows_it():
    own, other = row("layer-random:locos", 5, 0.25), row("layer-random", 5, 0.8)
    found = judge(INTACT, own, other, row("bottom:wu", 5, 0.1), DROP, RANDOM)
    assert found.verdict == "unclear"
    assert found.sentence.endswith("25% for 5 layer-random heads (following locos).")
    assert "only controls" in judge(INTACT, own).sentence


def test_each_mode_is_judged_on_its_own_rows():
    other = [row(heads, 5, 0.8, mode="output-zero+decode") for heads in ("locos", "random")]
    verdicts = [finding(results).verdict for results in by_mode([INTACT, DROP, RANDOM, *other])]
    assert verdicts == ["clear effect", "no effect shown"]


@pytest.mark.parametrize(
    ("recall", "score", "verdict"),
    [(0.6, 0.5, "clear effect"), (0.6, 0.05, "no effect shown"), (0.02, 0.5, "no conclusion")],
)
def test_dissociation_needs_an_interval_above_zero_and_recall_to_lose(recall, score, verdict):
    rows = [
        INTACT,
        row("none", 0, recall, task="parametric"),
        row("locos", 5, score, task="parametric", metric="dissociation"),
    ]
    assert dissociation_finding(by_mode(rows)[0]).verdict == verdict


def test_a_mode_is_always_named_with_its_scope():
    assert mode_name("query-mean") == "query-mean, prefill and decode"
    assert mode_name("query-zero+decode+raw") == (
        "query-zero, decode only, at the un-isolated query site"
    )


@pytest.mark.parametrize(
    ("reply", "reason", "ending", "words"),
    [
        ("cat.", "ROUGE-1 recall is 0.00, not above 0.5", None, "has no word of the answer"),
        ("Slow reptile.", "ROUGE-1 recall is 0.00, not above 0.5", "end", "repeats words of"),
        ("sea cow", "ROUGE-1 recall is 0.50, not above 0.5", "line", "only some of the answer"),
        ("Let me see", "ROUGE-1 recall is 0.00, not above 0.5", "limit", "a limit on tokens"),
        ("", "the model was still thinking at the token limit", "thinking-limit", "still thinking"),
        ("", "the output is empty", "end", "the reply is empty"),
    ],
)
def test_a_stored_reason_is_put_in_plain_words(reply, reason, ending, words):
    trial = TrialRecord.model_construct(
        prompt="A slow reptile.", evidence=[(0, 15)], output=reply, reason=reason, ending=ending
    )
    assert words in why_failed(trial)
