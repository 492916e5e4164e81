import pytest

from locos._report.findings import why_failed
from locos._report.formatting import mode_name
from locos._run.records import TrialRecord


def test_a_mode_is_always_named_with_its_scope():
    assert mode_name("query-mean") == "query-mean, prefill and decode"
    assert mode_name("query-zero+decode+raw") == ("query-zero, decode only, raw queries")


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
