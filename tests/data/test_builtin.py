"""The claims that the built-in probes make about themselves."""

import re
from collections import Counter
from functools import cache
from itertools import chain, combinations, product
from typing import get_args

import pytest
from nltk.stem.porter import PorterStemmer

from locos import InputError
from locos._data.builtin import (
    NEEDLES,
    Design,
    Kind,
    Level,
    Pool,
    builtin_probes,
    facts,
    names,
    place,
)
from locos._data.haystack import Filler, read_filler
from locos._text.probe import Side, without_evidence
from locos._text.words import sentence_spans

from support.shared import shared

DESIGNS = [Design(*pair) for pair in product(get_args(Kind), get_args(Level))]
FACTS = {fact.id: fact for fact in chain.from_iterable(facts().values())}
FUNCTION_WORDS = {"a", "an", "the", "of", "to", "in", "is", "has", "with", "who", "s"}
stem = cache(PorterStemmer().stem)


def stems(text):
    return {stem(word) for word in re.findall(r"\w+", text.lower()) if word not in FUNCTION_WORDS}


def holds(text, phrase):
    return re.search(rf"\b{re.escape(phrase)}(e?s)?\b", text, re.IGNORECASE) is not None


@cache
def filler(path=None):
    return Filler.of(read_filler(path), continuous=path is not None)


def build(design, side="detection", trials=160, lengths=(200,), seed=0, book=None, **options):
    pool = Pool.of(side, filler(book), 0.4)
    options |= {"needles": NEEDLES, "measure": count_words, "overhead": 10}
    return builtin_probes(pool, [design], trials, lengths=lengths, seed=seed, **options)


def count_words(text):
    return len(text.split())


def needle(probe):
    return probe.text[slice(*probe.evidence[0])]


def contexts(probes):
    return [probes[start : start + NEEDLES] for start in range(0, len(probes), NEEDLES)]


def test_there_are_enough_facts_and_filler():
    assert len(facts()) >= 8
    assert len({fact.cue for fact in FACTS.values()}) >= 200
    sentences = list(chain.from_iterable(filler().paragraphs))
    assert sum(map(count_words, set(sentences))) >= 12_000
    assert not [s for s in sentences if re.search("[A-Z]", s[1:]) or s.split()[0] in names()]


def test_no_who_question_shares_a_content_word_with_its_needle():
    for fact in FACTS.values():
        said, asked = (fact.fill(t, "Maya") for t in (fact.relation.needle, fact.relation.who))
        assert not stems(said) & stems(asked), fact.id


def test_no_what_answer_is_in_its_own_needle_or_question():
    for fact in FACTS.values():
        relation = fact.relation
        shown = fact.fill(f"{relation.needle} {relation.what} {relation.what_reply}", "Maya")
        assert not any(stems(answer) <= stems(shown) for answer in fact.answers), fact.id


@pytest.mark.parametrize("level", get_args(Level))
@pytest.mark.parametrize("side", ["detection", "evaluation"])
def test_a_what_answer_appears_nowhere_in_its_context(level, side):
    for probe in build(Design("what", level), side, lengths=(100, 600)):
        assert not any(holds(probe.text, answer) for answer in probe.answers), probe.id


@pytest.mark.parametrize("level", get_args(Level))
def test_a_who_answer_is_the_name_in_its_needle_and_the_others_are_rivals(level):
    for probe in build(Design("who", level)):
        assert needle(probe).startswith(probe.answers[0])
        assert not stems(probe.question) & stems(needle(probe))
        assert [probe.text.count(name) for name in (*probe.answers, *probe.rivals)] == [1] * NEEDLES
        assert not holds(probe.text, FACTS[probe.group].answers[0])


@pytest.mark.parametrize(("level", "relations"), [("easy", NEEDLES), ("hard", 1)])
def test_the_level_says_whether_needles_share_a_relation(level, relations):
    for probes in contexts(build(Design("what", level))):
        assert len({probe.text for probe in probes}) == 1
        assert len({FACTS[probe.group].relation for probe in probes}) == relations
        assert len({probe.answers[0] for probe in probes}) == NEEDLES


def test_names_and_relations_take_every_place_equally_often():
    slots = [(slot, p) for ps in contexts(build(DESIGNS[0])) for slot, p in enumerate(ps)]
    for feature in (lambda p: needle(p).split()[0], lambda p: FACTS[p.group].relation):
        counts = Counter((feature(probe), slot) for slot, probe in slots)
        assert all(
            counts[value, slot] == counts[value, 0] for value, _ in counts for slot in (1, 3)
        )


@pytest.mark.parametrize("design", DESIGNS)
def test_a_literal_twin_differs_only_in_stating_the_value(design):
    probes, twins = build(design, trials=40), build(design, trials=40, literal=True)
    for probe, twin in zip(probes, twins, strict=True):
        assert (twin.question, twin.answers) == (probe.question, probe.answers)
        assert holds(needle(twin), FACTS[probe.group].answers[0])
    assert without_evidence(twins) == without_evidence(probes)
    assert not any(name in probe.text for probe in without_evidence(probes) for name in names())


def test_the_sides_share_no_fact_name_or_filler_whatever_the_seed():
    def used(side, seed):
        probes = build(DESIGNS[0], side, seed=seed)
        texts = {probe.text for probe in without_evidence(probes)}
        sentences = {text[a:b] for text in texts for a, b in sentence_spans(text)}
        return sentences | {p.group for p in probes} | {needle(p).split()[0] for p in probes}

    sides = [used(side, seed) for seed, side in enumerate(get_args(Side))]
    assert all(sides)
    assert not any(a & b for a, b in combinations(sides, 2))


def test_the_seed_fixes_the_probes_and_more_trials_keep_the_earlier_ones():
    assert build(DESIGNS[0], trials=50)[:21] == build(DESIGNS[0], trials=21)
    assert build(DESIGNS[0], trials=8) != build(DESIGNS[0], trials=8, seed=1)


@pytest.mark.parametrize("length", [100, 1000, 20_000])
def test_a_prompt_comes_close_to_its_length_without_passing_it(length):
    for probe in build(DESIGNS[0], trials=8, lengths=(length,)):
        size = 10 + count_words(f"{probe.text} {probe.question} {probe.reply}")
        assert length - 30 <= size <= length


def test_a_length_too_short_for_the_needles_names_one_that_works():
    with pytest.raises(InputError, match="too short") as refusal:
        build(DESIGNS[0], lengths=(20,))
    enough = int(re.search(r"--lengths (\d+)", str(refusal.value))[1])
    assert len(build(DESIGNS[0], lengths=(enough,))) == 160


@pytest.mark.parametrize("depth", [0, 0.25, 0.5, 0.9, 1])
def test_the_depth_reached_is_the_depth_asked_for(depth):
    sentences = list(chain.from_iterable(filler().paragraphs))[:100]
    text, ((start, end),) = place(sentences, ["Here it is."], [depth])
    assert text[start:end] == "Here it is."
    assert start / len(text) == pytest.approx(depth, abs=0.01)


def test_a_novel_serves_as_filler_without_giving_answers_away():
    book = shared("data/books/treasure-island.txt")
    for probe in build(DESIGNS[0], trials=40, lengths=(1500,), book=book):
        assert count_words(probe.text) > 1400
        assert "Gutenberg" not in probe.text
        assert not any(holds(probe.text, answer) for answer in probe.answers)
