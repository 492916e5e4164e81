import math

import pytest

from locos._cite.records import Query
from locos._cite.statements import THRESHOLD, features, support, tokenised
from locos._text.encoding import Encoder

from support.tiny import tiny_tokenizer

PASSAGES = ("Yuki sailed 4,812 miles.",)


def text_of(answer):
    return tokenised(Encoder(tiny_tokenizer()), Query.of(PASSAGES, "How far?", answer))


def test_each_statement_has_the_features_of_its_own_words_and_tokens():
    text = text_of("1. Yuki sails far, 4812 miles [2].\n2. Noor sailed 90 miles.")
    first, second = (len(statement.positions) for statement in text.statements)
    count = len(text.answer_spans)
    odds = [30.0] * (count - second) + [0.0] * second
    half = math.log1p(first * math.log(2))
    assert features(text, odds, [0.0] * count) == [
        pytest.approx((0, 0, 0, -half)),
        pytest.approx((math.log(3), 0.5, 1, 0)),
    ]


def test_a_new_word_is_supported_only_if_the_passages_make_it_likely():
    text = text_of("Tokyo")
    sure, unsure = ([value] * len(text.answer_spans) for value in (6.0, -6.0))
    assert support(text, unsure, unsure)[0] < THRESHOLD < support(text, sure, unsure)[0]
