"""Whatever pandas wrote, the values that are read are the values that were written."""

import random
from datetime import date
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest

import locos
from locos import InputError
from locos._cache.prompts import _own_prompts
from locos._cite.records import Query
from locos._cite.rows import read_queries
from locos._data.files import read_probes
from locos._data.tasks import read_task
from locos._options import CompressSettings
from locos._text.encoding import Encoder

from support.commands import lines, succeeds
from support.tiny import shared_model, tiny_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore:.*date format")

ROWS = 6
FILES = {
    "csv": lambda frame, path: frame.to_csv(path),
    "tsv": lambda frame, path: frame.to_csv(path, sep="\t"),
    "xlsx": lambda frame, path: frame.to_excel(path),
    "parquet": lambda frame, path: frame.to_parquet(path, row_group_size=4),
    "jsonl": lambda frame, path: as_json(frame, path, orient="records", lines=True),
    **{
        f"{orient}.json": lambda frame, path, orient=orient: as_json(frame, path, orient=orient)
        for orient in ("records", "columns", "index", "split", "table")
    },
}
IN_MEMORY = {
    "frame": lambda frame: frame,
    "dicts": lambda frame: frame.reset_index().to_dict("records"),
    "series": lambda frame: [dict(row) for _, row in frame.reset_index().iterrows()],
}
WORDS = ["Yuki", "Zoë", "it's", '"Fine." "No,"', "'a' 'b'", "a,b;c", "x\\y", "東京", "nan", "[1] 2"]


def as_json(frame, path, **options):
    frame.reset_index(drop=not any(frame.index.names)).to_json(path, **options)


def written(frame, form, tmp_path):
    if form in IN_MEMORY:
        return IN_MEMORY[form](frame)
    FILES[form](frame, path := tmp_path / f"rows.{form}")
    return path


def phrase(rng):
    return f"A {rng.choice(WORDS)}{rng.choice(' ,')}{rng.choice(WORDS)} {rng.randrange(10**6)}."


def price(rng):
    return f"{rng.randrange(1, 2000)}.{rng.randrange(10)}{rng.randrange(1, 10)}"


def whole(rng):
    return str(rng.randrange(1, 2000))


def day(rng):
    return str(date.fromordinal(rng.randrange(730_000, 740_000)))


# How a value is drawn as text, and how a column holds that text.
SCALARS = {
    "str": (phrase, str, "str"),
    "object": (phrase, str, object),
    "category": (phrase, str, "category"),
    "int": (whole, int, "int16"),
    "Int64": (whole, int, "Int64"),
    "category of int": (whole, int, "category"),
    "float64": (price, float, "float64"),
    "float32": (price, float, "float32"),
    "Float32": (price, float, "Float32"),
    "arrow float": (price, float, "float[pyarrow]"),
    "float16": (lambda rng: f"{rng.randrange(9)}.{rng.choice([25, 5, 75])}", float, "float16"),
    "decimal": (price, Decimal, object),
    "date": (day, date.fromisoformat, object),
    "datetime": (day, date.fromisoformat, "datetime64[ns]"),
}
CONTAINERS = {"list": list, "tuple": tuple, "array": np.array}
CONTAINERS["object array"] = lambda items: np.array(items, dtype=object)
CONTAINERS["list of scalars"] = lambda items: list(np.array(items))
ITEMS = [(phrase, str), (whole, int), (price, float), (price, np.float32)]


def answer_column(kind, rng):
    """Each row's answers as text, and the column."""
    if kind in SCALARS:
        draw, convert, dtype = SCALARS[kind]
        texts = [draw(rng) for _ in range(ROWS)]
        return [(text,) for text in texts], pd.Series([*map(convert, texts)], dtype=dtype)
    # In a cell, a tuple of numbers is one answer.
    draw, convert = ITEMS[0] if kind == "tuple" else rng.choice(ITEMS)
    texts = [tuple(draw(rng) for _ in range(rng.randint(1, 3))) for _ in range(ROWS)]
    return texts, pd.Series([CONTAINERS[kind]([*map(convert, own)]) for own in texts], dtype=object)


def indexed(frame, rng):
    names = rng.choice([[], ["id"], ["group"], ["group", "id"], ["group", "question", "id"]])
    if names == ["id"]:
        return frame.drop(columns="id").rename_axis("id").set_axis(pd.RangeIndex(7, 13, name="id"))
    return frame.set_index(names) if names else frame


@pytest.mark.parametrize("form", [*FILES, *IN_MEMORY])
def test_probes(form, tmp_path):
    for kind in (*SCALARS, *CONTAINERS):
        rng = random.Random(f"{form} {kind}")
        answers, column = answer_column(kind, rng)
        needles = [f"It is {' or '.join(own)}!" for own in answers]
        texts = [f"{phrase(rng)}\n{needle}" for needle in needles]
        spans = [(text.index("\n") + 1, len(text)) for text in texts]
        rivals = [rng.choice([None, f"Omar {at}"]) for at in range(ROWS)]
        columns = {
            "id": range(7, 7 + ROWS),
            "group": pd.Series([f"g{at // 3}" for at in range(ROWS)], dtype="category"),
            "context": pd.Series(texts, dtype=rng.choice(["str", "category"])),
            "question": [f"What {at // 2}?" for at in range(ROWS)],
            "answer": column,
            "evidence": rng.choice([needles, spans, [*map(np.array, spans)]]),
            "distractors": pd.Series(rivals, dtype=rng.choice(["string", "category", object])),
            "aliases": pd.Series([None] * ROWS, dtype=rng.choice(["Int64", "datetime64[ns]"])),
        }
        source = written(indexed(pd.DataFrame(columns), rng), form, tmp_path)
        found = [
            (p.id, p.group, p.text, p.question, p.answers, p.evidence, p.rivals)
            for p in read_probes(source)
        ]
        wanted = [
            (
                str(7 + at),
                f"g{at // 3}",
                texts[at],
                f"What {at // 2}?",
                answers[at],
                (spans[at],),
                (rivals[at],) * bool(rivals[at]),
            )
            for at in range(ROWS)
        ]
        assert found == wanted, kind


@pytest.mark.parametrize("form", FILES)
def test_rows_to_cite(form, tmp_path):
    for kind, container in CONTAINERS.items():
        for name in ("context", "passages"):
            rng = random.Random(f"{form} {kind} {name}")
            passages = [[phrase(rng) for _ in range(rng.randint(1, 9))] for _ in range(ROWS)]
            wrap = rng.choice([str, lambda text: {"text": text, "score": 0.5}])
            answers, column = answer_column(
                rng.choice(["str", "category", "float32", "decimal"]), rng
            )
            frame = pd.DataFrame(
                {"id": range(7, 7 + ROWS), "group": "g", "question": "What?", "answer": column}
            )
            frame[name] = pd.Series(
                [container([*map(wrap, own)]) for own in passages], dtype=object
            )
            found = read_queries(written(indexed(frame, rng), form, tmp_path), {}, None)
            assert [row.id for row in found] == [*map(str, range(7, 7 + ROWS))]
            wanted = [
                Query.of(tuple(p), "What?", a) for p, (a,) in zip(passages, answers, strict=True)
            ]
            assert [row.query for row in found] == wanted, (kind, name)


@pytest.mark.parametrize("form", [*FILES, *IN_MEMORY])
def test_prompts_to_compress_on(form, tmp_path):
    rng, encoder = random.Random(form), Encoder(tiny_tokenizer())
    texts = [" ".join(phrase(rng) for _ in range(9)) for _ in range(ROWS)]
    chats = [[{"role": "system", "content": "Hi"}, {"role": "user", "content": t}] for t in texts]
    for name, column, wanted in [
        ("prompt", pd.Series(texts, dtype="category"), texts),
        ("messages", chats, map(encoder.conversation, chats)),
        ("messages", [*map(np.array, chats)], map(encoder.conversation, chats)),
    ]:
        source = written(pd.DataFrame({name: column}), form, tmp_path)
        sides = _own_prompts(source, encoder, CompressSettings(sink=0, recent=0))
        assert {trial.prompt for side in sides for trial in side} == set(wanted)


@pytest.mark.parametrize("form", ["csv", "xlsx", "parquet", "frame"])
def test_published_rows_as_the_hub_gives_them_to_pandas(form, tmp_path):
    sentences = [["It fell."], ["She left.", " She ran."]]
    hotpot = {
        "context": {"title": ["Rain", "Yuki"], "sentences": sentences},
        "supporting_facts": {"title": ["Yuki"], "sent_id": [1]},
        "answer": "Yuki",
    }
    squad = {"context": "Hi. Yuki ran.", "answers": {"text": ["Yuki"], "answer_start": [4]}}
    for row in (hotpot, squad):
        rows = [row | {"question": "Who ran?"}]
        pd.DataFrame(rows).to_parquet(tmp_path / "hub")
        source = written(pd.read_parquet(tmp_path / "hub"), form, tmp_path)
        assert read_probes(source) == read_probes(rows)


@pytest.mark.parametrize("value", [19.99, 0.1, 3.14, 1234.5])
def test_a_half_float_keeps_its_own_digits(value, tmp_path):
    frame = pd.DataFrame({"prompt": ["So?"], "answer": np.float16([value])})
    for task in read_task("t", frame), read_task("file", written(frame, "parquet", tmp_path)):
        assert float(task.probes[0].answers[0]) == float(str(np.float16(value)))


@pytest.mark.parametrize("value", [2**-12, 16384.0625, 65536.125, 1 / 3, 3.14159265358979])
def test_a_double_is_not_taken_for_a_float32(value):
    (probe,) = read_task("t", [{"prompt": "So?", "answer": value}]).probes
    assert probe.answers == (repr(value),)


@pytest.mark.parametrize("form", ["jsonl", "xlsx", "dicts"])
def test_a_float32_of_any_size_keeps_its_digits_with_no_text_to_show_them(form, tmp_path):
    values = ["0.001", "0.05", "-0.1", "19.99", "12345.67"]
    source = written(pd.DataFrame({"prompt": "So?", "answer": np.float32(values)}), form, tmp_path)
    task = read_task("t", source) if form in IN_MEMORY else read_task("file", source)
    assert [probe.answers[0] for probe in task.probes] == values


def test_python_calls_take_a_frame():
    row = {"context": "Yuki left.", "question": "Who?", "answer": "Yuki", "evidence": "Yuki"}
    given = shared_model(), tiny_tokenizer()
    scores = [
        locos.detect(*given, rows, forced=True, progress=False)
        for rows in ([row], pd.DataFrame([row | {"prompt": None}]))
    ]
    assert scores[0].top(5) == scores[1].top(5)


def test_categories_are_read_once_and_not_for_each_row(tmp_path, monkeypatch):
    texts = pd.Series([f"Key {n}" for n in range(300)], dtype="category")
    path = written(
        pd.DataFrame({"prompt": texts, "answer": texts, "evidence": texts}), "parquet", tmp_path
    )
    usual, sizes = pq.ParquetFile.iter_batches, []

    def measured(*args, **options):
        for batch in usual(*args, **options):
            sizes.append(batch.nbytes)
            yield batch

    monkeypatch.setattr(pq.ParquetFile, "iter_batches", measured)
    assert [probe.text for probe in read_probes(path)] == [*texts]
    assert sum(sizes) < 100 * len(texts)


@pytest.mark.parametrize(
    ("cell", "passages"),
    [
        ("['It rained.', 'Yuki keeps the key.']", ("It rained.", "Yuki keeps the key.")),
        ("('It rained.',)", ("It rained.",)),
        (str(["x" * 150_000, "Yuki"]), ("x" * 150_000, "Yuki")),
        ("['a', nan, None, 'b']", ("a", "", "", "b")),
        *(
            (text, (text,))
            for text in [
                '("Hi")',
                '["Hi"] he said [1]',
                "[1, 2]",
                '[{"a": 1}]',
                "[{x}]",
            ]
        ),
    ],
    ids=range(9),
)
def test_a_context_in_a_cell_is_its_passages_or_else_its_text(cell, passages, tmp_path):
    path = written(pd.DataFrame({"context": [cell], "question": "Who?"}), "csv", tmp_path)
    assert read_queries(path, {}, None)[0].query.texts == passages


@pytest.mark.filterwarnings("ignore:Cell contents too long")
@pytest.mark.parametrize(
    ("form", "column", "value", "cause"),
    [
        ("csv", "context", ["It rained.", "Yuki"], "is a list"),
        ("csv", "context", "['It's wet.', 'Yuki']", "looks like a list"),
        ("csv", "answer", np.arange(2000), "shortened"),
        ("csv", "answer", [date(2020, 5, 3)], "looks like a list"),
        ("xlsx", "context", "Yuki " * 7000, "cut off"),
    ],
    ids=range(5),
)
def test_what_a_cell_has_lost_is_refused(form, column, value, cause, tmp_path):
    frame = pd.DataFrame([{"context": "Yuki", "question": "Who?", "answer": "Yuki", column: value}])
    with pytest.raises(InputError, match=f"`{column}`.*{cause}"):
        read_task("file", written(frame, form, tmp_path))


def test_the_command_cites_each_passage_of_a_cell(tiny_folder, tmp_path):
    row = {"context": ["It rained.", "Yuki keeps the key."], "question": "Who?", "answer": "Yuki."}
    path = written(pd.DataFrame([row]), "csv", tmp_path)
    succeeds("cite", tiny_folder, path, "-o", tmp_path / "out.jsonl", "--checker", "none")
    (cited,) = lines(tmp_path / "out.jsonl")
    assert len(cited["passage_scores"]) == 2
