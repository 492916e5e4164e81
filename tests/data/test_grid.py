"""What a needle set promises of its grid, whichever needles it holds."""

import random
from collections import Counter
from functools import cache
from itertools import combinations, product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from locos import InputError
from locos._data.haystack import LONGEST_SENTENCE, Haystack, balanced_order, is_needle_set
from locos._options import DetectSettings
from locos._text.encoding import Encoder

from support.needles import grid, read
from support.tiny import tiny_tokenizer

SIDES = ("detection", "calibration", "evaluation")


def count_words(text):
    return len(text.split())


def build(needles, side="detection", **changes):
    usual = {"lengths": [200, 400], "depths": 3, "names": 1, "trials": None, "holdout": 0}
    usual |= {"seed": 0, "measure": count_words, "overhead": 10}
    return grid(needles, side, **usual | changes)


def parts(probe):
    [(start, end)] = probe.evidence
    return probe.text[:start], probe.text[start:end], probe.text[end:]


@cache
def niah():
    return read("niah")


@pytest.fixture
def numbered(tmp_path):
    path = tmp_path / "book.txt"
    path.write_text(" ".join(f"Line w{number} ends here." for number in range(600)))
    return read("niah", path)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.lists(st.integers(1, 7), min_size=1, max_size=4), st.integers(0, 9))
def test_the_order_visits_each_point_once_and_any_prefix_is_balanced(sizes, seed):
    order = balanced_order(sizes, random.Random(seed))
    assert sorted(order) == list(product(*map(range, sizes)))
    for axis, size in enumerate(sizes):
        counts = [0] * size
        for point in order:
            counts[point[axis]] += 1
            assert max(counts) - min(counts) <= 2


def test_axes_of_one_size_do_not_move_in_step():
    start = balanced_order([32, 10, 10, 3], random.Random(0))[:100]
    assert len({(length, depth) for _, length, depth, _ in start}) > 50


def test_more_trials_keep_the_earlier_probes_and_stop_at_the_whole_grid():
    whole = build(niah())
    assert len({probe.id for probe in whole}) == 16 * 2 * 3
    assert build(niah(), trials=7) == whole[:7]
    assert build(niah(), trials=1000) == whole
    assert build(niah(), trials=7, seed=1) != whole[:7]
    assert set(Counter(probe.group for probe in whole[:32]).values()) == {2}


@pytest.mark.parametrize(("depth", "before"), [(0, 0), (0.24, 0), (0.25, 1), (0.74, 2), (1, 4)])
def test_the_needle_follows_the_last_sentence_end_before_its_depth(depth, before):
    sentences = [f"Sentence number {word}." for word in "abcdefgh"]
    start, rest = Haystack.of(sentences, 24, count_words, []).around(14, depth)
    assert f"{start}N{rest}" == " ".join([*sentences[:before], "N", *sentences[before:4]])


def test_all_trials_share_one_haystack_that_longer_ones_extend():
    fillers = [(before + after.lstrip()).strip() for before, _, after in map(parts, build(niah()))]
    short, long = sorted(set(fillers), key=len)
    assert long.startswith(short)


def test_depths_are_evenly_spaced_from_start_to_end(numbered):
    def depths(count):
        cut = map(parts, build(numbered, lengths=[2000], depths=count))
        return sorted({round(len(a.split()) / len((a + b).split()), 2) for a, _, b in cut})

    assert depths(5) == [0, 0.25, 0.5, 0.75, 1]
    assert depths(1) == [0.5]


def test_sides_share_no_fact_and_no_filler(numbered):
    sides = [build(numbered, side, holdout=0.3) for side in SIDES]
    for probes in sides:
        assert len(probes) == 2 * 3 * len({probe.group for probe in probes}) > 0
    lines = [{w for p in ps for w in p.text.split() if w[1:].isdigit()} for ps in sides]
    groups = [{probe.group for probe in probes} for probes in sides]
    for a, b in [*combinations(lines, 2), *combinations(groups, 2)]:
        assert a and b and not a & b


def test_whole_prompts_never_exceed_their_length_and_nearly_fill_it():
    encoder = Encoder(tiny_tokenizer())
    real = {"measure": encoder.measure, "overhead": encoder.measure(encoder.frame)}
    with pytest.raises(InputError, match=r"Use --lengths \d+ or more") as refusal:
        build(niah(), lengths=[20], **real)
    least = int(str(refusal.value).split()[-3])
    with pytest.raises(InputError, match="too short"):
        build(niah(), lengths=[least - 1], **real)
    for length in (least, least + 61, 700):
        sizes = [len(t.tokens) for t in encoder.encode_all(build(niah(), lengths=[length], **real))]
        assert length - LONGEST_SENTENCE - 30 < max(sizes) <= length


def test_a_short_filler_repeats_and_a_useless_one_is_refused(tmp_path):
    path = tmp_path / "book.txt"
    path.write_text("It rained all day.")
    needles = read("niah", path)
    assert build(needles, lengths=[400])[0].text.count("It rained all day.") > 70
    with pytest.raises(InputError, match="too short to split"):
        build(needles, "evaluation", holdout=0.3)
    path.write_text("word " * 500)
    with pytest.raises(InputError, match="ordinary prose"):
        build(read("niah", path))


def test_the_hash_follows_the_filler(numbered):
    assert niah().hash == read("niah").hash != numbered.hash


@pytest.mark.parametrize("empty", [{"lengths": []}, {"depths": 0}, {"names": 0}])
def test_an_empty_grid_is_refused(empty):
    with pytest.raises(InputError, match=next(iter(empty))):
        DetectSettings.of(probes="niah", **empty)


def test_specs_are_told_from_file_names():
    assert all(map(is_needle_set, ["nolima", "nolima:hard=a=b.json", "niah=C:/needles.jsonl"]))
    assert not any(map(is_needle_set, ["builtin", "niah.jsonl", "./nolima", "data/nolima=x"]))
    with pytest.raises(InputError, match="Use nolima or nolima:twohop"):
        read("nolima:easy")
    with pytest.raises(InputError, match="lacks a path"):
        read("niah=")
