import copy
import json

import pytest

from locos._errors import InputError
from locos._export.reading import MAX_TEXT_CHARACTERS, read_heads
from locos._heads import Shape

from support.exported_runs import GROUPED, HYBRID


@pytest.fixture
def load(tmp_path):
    def load(content, shape=None):
        file = tmp_path / "heads.dat"
        file.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_heads(file, shape)

    return load


@pytest.mark.parametrize(
    ("format", "text"),
    [
        ("list", "3-7,1-2"),
        ("list", "# best first\n3-7  # strongest\r\n\n1-2,\n"),
        ("list", '["3-7", "1-2"]'),
        ("list", "[[3, 7], [1, 2]]"),
        ("qrhead", '[["3-7", 0.5], ["1-2", 0.25]]'),
        ("qrhead", "attn_head_set: 3-7, 1-2\n"),
        ("qrhead", '{"attn_head_set": "3-7,1-2"}'),
        ("csv", "layer,head,score,ci_low,ci_high\n1,2,-1e-3,-1,0\n3,7,0.5,0,1\n"),
        ("csv", '"head","layer"\r\n7,3\r\n2,1\r\n'),
        ("core", '{"1-2": -2, "3-7": -1.5}'),
        ("retrieval-head", '{"1-2": [9, -9, 0], "3-7": [1]}'),
        ("retrieval-head", '{"3-7": [1, 0], "1-2": [0, 1]}'),
        ("locos-json", '{"meta": {}, "scores": {"1-2": [0.1], "3-7": [0.2]}, "trial_ids": ["a"]}'),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_format_is_known_by_its_content(load, format, text, encoding):
    ranking = load(text.encode(encoding), GROUPED)
    assert (ranking, ranking.format, ranking.is_kv) == ([(3, 7), (1, 2)], format, False)


def test_compresskv_takes_turns_among_layers_in_numeric_order(load):
    assert load('{"10": [5], "2": [3, 1], "0": []}') == [(2, 3), (10, 5), (2, 1)]


def test_kv_heads_say_so_until_a_shape_expands_them(load):
    kv_heads = load("0.25\n1.0\n7.5\n")
    assert kv_heads == [(1, 0), (2, 0), (0, 0)]  # Clipped to 1, so 7.5 only ties.
    assert kv_heads.top(2).is_kv
    assert "3 KV heads" in repr(kv_heads)
    assert load("0.25\n1.0\n", Shape((2, 2), (1, 1))) == [(1, 0), (1, 1), (0, 0), (0, 1)]


def test_top_refuses_more_than_the_file_holds(load):
    ranking = load("3-7 1-2")
    assert (ranking.top(0), ranking.top(1)) == ([], [(3, 7)])
    assert copy.deepcopy(ranking).format == "list"
    for k in (3, -1):
        with pytest.raises(InputError, match="holds 2 heads; choose 0 to 2"):
            ranking.top(k)


@pytest.mark.parametrize(
    ("text", "shape", "theirs"),
    [
        ("3-7, 12-0", GROUPED, "at least 13 layers x 8 heads"),
        ("2-1", HYBRID, "no head 2-1"),
        ("0.1\t0.2\t0.3\n" * 12, GROUPED, "12 layers x 3 KV heads"),
        ("0.1\t0.2\n" * 5, HYBRID, "5 layers x 2 KV heads"),
        ("0.1\t0.2\t0\n" * 12, GROUPED, "12 layers x 3 KV heads"),
        ('{"0": [5], "1": [3]}', GROUPED, "2 layers"),
        (json.dumps({str(head): 1 for head in HYBRID.heads}), GROUPED, "without attention"),
    ],
)
def test_another_models_file_is_refused_with_both_shapes(load, text, shape, theirs):
    with pytest.raises(InputError, match=theirs) as refusal:
        load(text, shape)
    assert str(shape) in str(refusal.value)


BAD_FILES = [
    ("", "no heads"),
    ("{}", "no heads"),
    ("[]", "no heads"),
    ("layer,head,score\n", "no heads"),
    ("Call me in the morning.", "no known format"),
    ('{"hidden_size": 64}', "no known format"),
    ('{"0-0": [1, 2', "JSON is malformed"),
    ('{"0-0": [NaN]}', "finite"),
    ('{"0-0": 1e999}', "finite"),
    ('{"0-0": [1.7e308, 1.7e308]}', "finite"),
    ('{"0-0": ' + "9" * 400 + "}", "finite"),
    ('{"0-0": ' + "9" * 5000 + "}", "JSON is malformed"),
    ('{"0-0": [true]}', "finite"),
    ('{"0-0": [[1]]}', "finite"),
    ('{"0-0": []}', "no scores"),
    ('{"0-0": 1, "0-0": 2}', "2 times"),
    ('{"0-0": 1, "model": 2}', "'model' is not a head"),
    ('{"0": 3}', "list of heads"),
    ('{"0": [1.5]}', "not a head"),
    ("[[0, true]]", "not a head"),
    ("3-7, 03-7", "2 times"),
    ("3-7, -1-2", "not a head"),
    ("3-7, 1-99999999999", "not a head"),
    ("3-7, \x1b[2J", "not a head"),
    ("layer,head,score\n0,0,inf\n", "finite"),
    ("layer,head,score\n0,0\n", "finite"),
    ("layer,head,score\n0,0," + "1" * 200_000, "CSV is malformed"),
    ("0.5\tnan\n", "finite"),
    ("0.5\t0.5\n0.5\n", "differ in length"),
    ("[" * 100_000, "nested too deeply"),
    ("attn_head_set:\n" + "- " * 5000, "nested too deeply"),
    ("attn_head_set: [1-2]", "one string"),
    ('attn_head_set: "1-2', "YAML is malformed"),
    ("3-7 " * (MAX_TEXT_CHARACTERS // 3), "too many"),
]


@pytest.mark.parametrize(("content", "cause"), BAD_FILES, ids=[cause for _, cause in BAD_FILES])
def test_a_bad_file_gets_a_short_error_that_names_it(load, content, cause):
    with pytest.raises(InputError, match=rf"heads\.dat: .*{cause}") as refusal:
        load(content)
    assert len(str(refusal.value)) < 500
    assert "\x1b" not in str(refusal.value)


def test_yaml_builds_no_objects(load, tmp_path):
    made = tmp_path / "made"
    assert load(f"attn_head_set: 1-2\nx: !!python/object/apply:os.mkdir ['{made}']") == [(1, 2)]
    assert not made.exists()


def test_a_binary_or_huge_file_is_refused(load, monkeypatch):
    with pytest.raises(InputError, match=r"heads\.dat is not a text file"):
        load(bytes(range(256)))
    monkeypatch.setattr("locos._data.formats.MAX_FILE_BYTES", 2**20)
    with pytest.raises(InputError, match="over the limit"):
        load(b" " * (2**20 + 1))


def test_a_missing_file_or_a_wrong_folder_is_an_input_error(tmp_path):
    with pytest.raises(InputError, match="No such file"):
        read_heads(tmp_path / "absent.json")
    with pytest.raises(InputError, match="folder without"):
        read_heads(str(tmp_path))
