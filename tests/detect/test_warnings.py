"""A warning of too few trials gives advice that can be followed."""

import pytest

import locos

from support.tiny import shared_model
from support.tiny_trials import rows


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({"probes": rows()}, "Give more rows"),
        ({"probes": rows(), "trials": 4}, "Give more rows"),
        ({"probes": rows(), "trials": 50}, "Give more rows"),
        ({"probes": rows(), "holdout": 0.5}, "Give more rows"),
        ({"probes": rows(), "trials": 3}, "Use more"),
        ({"trials": 4, "lengths": 160}, "Use more"),
    ],
)
def test_more_trials_are_advised_only_if_there_can_be_more(options, advice, tokenizer):
    with pytest.warns(UserWarning) as caught:
        locos.detect(shared_model(), tokenizer, forced=True, progress=False, **options)
    messages = [str(warning.message) for warning in caught]
    assert any(message.startswith("Too few trials") for message in messages)
    assert all(advice in m for m in messages if "Too few trials" in m or "is unstable" in m)
