"""The control that asks about the same context a question that the needle does not answer."""

import pytest

from locos._data.builtin import facts
from locos._options import DetectSettings
from locos._run.sources import read_source
from locos._text.encoding import Encoder
from locos._text.words import mentions

from support.shared import shared
from support.tiny import tiny_tokenizer

FACTS = {fact.id: fact for own in facts().values() for fact in own}


@pytest.fixture
def tokenizer():
    return tiny_tokenizer()


def pairs(tokenizer, **options):
    source = read_source(DetectSettings.of(lengths=900, **options))
    probes = source.probes("evaluation", Encoder(tokenizer, False, None), 64)
    found = list(zip(probes, source.unanswerable(probes), strict=True))
    for probe, control in found:
        assert (control.id, control.text, control.answers) == (probe.id, probe.text, probe.answers)
        assert control.question != probe.question
    return found


@pytest.mark.parametrize("level", ["easy", "hard"])
def test_who_asks_for_a_value_that_no_needle_implies(level, tokenizer):
    found = pairs(tokenizer, kinds="who", level=level)
    for probe, control in found:
        own = FACTS[probe.group].relation
        assert control.question.startswith(own.who.partition("{")[0])
        stated = [FACTS[other.group] for other, _ in found if other.text == probe.text]
        implied = [a for fact in stated if fact.relation == own for a in fact.answers]
        assert not mentions(control.question, implied)


def test_what_asks_something_else_about_the_same_person(tokenizer):
    for probe, control in pairs(tokenizer, kinds="what"):
        name = probe.text[slice(*probe.evidence[0])].split()[0]
        others = [r for r in facts() if r != FACTS[probe.group].relation]
        asked = [(r.what.format(name=name), r.what_reply.format(name=name)) for r in others]
        assert (control.question, control.reply) in asked


@pytest.mark.filterwarnings("ignore:NoLiMa")
def test_nolima_asks_in_the_form_of_the_real_question(tokenizer):
    for probe, control in pairs(tokenizer, probes=f"nolima={shared('data/nolima')}", holdout=0):
        assert control.question.split()[:3] == probe.question.split()[:3]


def test_literal_needles_have_no_such_control(tokenizer):
    source = read_source(DetectSettings.of(probes="niah", lengths=400))
    assert not source.unanswerable(source.probes("detection", Encoder(tokenizer, False, None), 2))
