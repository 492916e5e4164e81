"""From Python, a message names arguments. From the command, it names flags."""

import re

import pytest

import locos

from support import commands
from support.tiny import shared_model, tiny_tokenizer
from support.tiny_trials import rows

CONTEXT = "It rained. Noor keeps the key."


@pytest.mark.parametrize(
    "call",
    [
        lambda *both: locos.cite(*both, [CONTEXT], "Who?", max_new_tokens=2, checker=None),
        lambda *both: locos.explain(*both, CONTEXT, "Who?", max_new_tokens=2),
        lambda *both: locos.detect(*both, rows(), ["locos", "window"], max_new_tokens=2),
        lambda *both: locos.evaluate(*both, ["0-1"], rows(), 1, "query-zero", max_new_tokens=2),
    ],
)
def test_a_warning_names_the_argument(call):
    with pytest.warns(UserWarning) as caught:
        call(shared_model(), tiny_tokenizer())
    said = " ".join(str(each.message) for each in caught)
    assert "max_new_tokens" in said
    assert {each.filename for each in caught} == {__file__}
    assert not re.search("--[a-z]|run folder", said)


def test_an_error_names_the_argument_or_the_flag(tiny_folder, tmp_path):
    with pytest.raises(locos.InputError, match=r"^max_new_tokens: "):
        locos.detect(shared_model(), tiny_tokenizer(), max_new_tokens=0)
    words = commands.detection(tiny_folder, tmp_path / "run", "--max-new-tokens", 0)
    assert "--max-new-tokens: " in commands.refused(*words)


def test_scores_and_lists_of_heads_are_not_taken_for_each_other(tiny_original):
    scores = locos.load_scores(tiny_original)
    refusal = pytest.raises(locos.InputError, match=r"scores\.top\(k\)")
    with refusal, locos.scaled(shared_model(), scores, 2):
        pass
    with pytest.raises(locos.InputError, match="list of heads has no scores"):
        locos.compare(scores, scores.top(3))
