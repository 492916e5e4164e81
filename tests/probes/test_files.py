"""Probe files as people save them."""

import csv
import io
import json
import tracemalloc
import unicodedata

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from locos._errors import InputError
from locos._probes.files import probes_from_rows, read_probes
from locos._probes.rows import MAX_NESTING, MAX_ROW_CHARACTERS, MAX_ROWS
from locos._probes.text import MAX_FILE_BYTES

ROWS = [
    {
        "context": 'Zoë said "no, thanks"; she left.\nThe café opened in 1947.',
        "question": "When did the café open?",
        "answer": 1947,
        "evidence": "The café opened in 1947.",
    },
    {
        "context": "It rained. Ann’s dog is Rex.",
        "question": "Who is the dog?",
        "answer": ["Rex", "Rexy"],
        "evidence": [[11, 28]],
    },
]
PROBES = probes_from_rows(ROWS)
seeded = settings(
    derandomize=True, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture]
)


def table(rows, delimiter=",", **options):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, lineterminator="\n", **options)
    writer.writerow(rows[0])
    for row in rows:
        writer.writerow(json.dumps(v) if isinstance(v, list) else v for v in row.values())
    return text.getvalue()


FORMATS = {
    "lines": lambda rows: "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows),
    "array": lambda rows: json.dumps(rows),
    "indented": lambda rows: json.dumps(rows, indent=2, ensure_ascii=False),
    "objects": lambda rows: "\n".join(json.dumps(row, indent=2) for row in rows),
    "wrapped": lambda rows: json.dumps({"version": 1, "data": rows}, indent=2),
    "csv": table,
    "semicolons": lambda rows: table(rows, ";", quoting=csv.QUOTE_ALL),
    "tsv": lambda rows: table(rows, "\t"),
}
CSV, LINES = table(ROWS), FORMATS["lines"](ROWS)
HEADER, BODY = CSV.split("\n", 1)


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "probes.txt"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_probes(path)

    return read


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
def test_formats_and_encodings(read, form, encoding):
    assert read(FORMATS[form](ROWS).replace("\n", "\r\n").encode(encoding)) == PROBES


@pytest.mark.parametrize(
    "content",
    [
        f'"Context, question and more",,,\n\nMade on 1 May\n{CSV}',
        f"[draft] probes\n{CSV}",
        f"sep=;\n{table(ROWS, ';')}",
        f"{HEADER}\n\n,,,\n{BODY} , ,\n\n",
        f"Context , QUESTION,Answer ,evidence\n{BODY}",
        f"{CSV}\ufeff{HEADER}\n",
        f"```csv\n{CSV}```\n",
        table([{"": n, **row, "Notes\n(optional)": "x"} for n, row in enumerate(ROWS)]),
        f"```json\n{FORMATS['indented'](ROWS)}\n```",
        "// mine\n\n" + LINES.replace("}\n", "},\n\n\ufeff"),
        '{"data": [\n' + ",\n".join(map(json.dumps, ROWS)) + "\n]}",
    ],
)
def test_untidy_files(read, content):
    assert read(content) == PROBES


def test_tsv_without_quoting(read):
    [probe] = read('prompt\tanswer\tevidence\n"Go," said Al. Who? \tAl\t"Go," said Al.\n')
    assert (probe.text, probe.evidence) == ('"Go," said Al. Who? ', ((0, 14),))


def test_squads_nested_file(read):
    question = {"id": "q", "question": "Who?", "answers": [{"text": "Al", "answer_start": 4}]}
    paragraph = {"context": "Hi. Al ran.", "qas": [question]}
    [probe] = read(json.dumps({"data": [{"title": "T", "paragraphs": [paragraph]}]}))
    assert (probe.id, probe.text, probe.evidence) == ("q", "Hi. Al ran.", ((4, 11),))


@pytest.mark.parametrize("form", ["array", "lines", "csv"])
def test_long_rows_and_files_larger_than_the_buffer(read, form):
    rows = [ROWS[0] | {"context": f"{n} {'x' * 4_000_000} {ROWS[0]['context']}"} for n in range(6)]
    assert read(FORMATS[form](rows)) == probes_from_rows(rows)


def test_every_bad_row_is_listed_as_the_spreadsheet_numbers_it(read, tmp_path):
    with pytest.raises(InputError) as error:
        read(f'Title\n{CSV}a,b,,a\n\nx, y,q,x,x\n"a"b,q,a,a\na,b,,a\na,q,a,zz\n')
    lines = str(error.value).replace(str(tmp_path / "probes.txt"), "FILE").splitlines()
    assert [line.split(". ")[0] for line in lines] == [
        "FILE, row 5, row 9: there is no answer",
        "FILE, row 7: there are 5 cells under 4 headers",
        "FILE, row 8: a quote is out of place",
        "FILE, row 10: the evidence 'zz' is not in the text",
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no rows"),
        ("[]", "no rows"),
        (HEADER, "no rows"),
        (BODY, "is a header"),
        (f'{{"a": \n{LINES}7\n', r"(?s)row 1: invalid JSON.*row 4: this is not an object"),
        ('[\n{"a":\n oops}]', r"row 1 \(line 2\): invalid JSON.* line 3"),
        (json.dumps(ROWS)[:-1], "no closing ]"),
        (LINES.replace('"answer"', '"answer": 1, "answer"'), "given twice"),
        (f'{HEADER}\n"open,q,a,a\nb,q,b,b\n', "row 2: a quote is out of place"),
        ('{"answer": ' + "9" * 5000 + "}", "number is too long"),
    ],
)
def test_broken_files(read, content, message):
    with pytest.raises(InputError, match=message):
        read(content)


LONG = 10 * MAX_ROW_CHARACTERS


@pytest.mark.parametrize(
    ("start", "repeated", "times", "message"),
    [
        ('{"a": "', "x", LONG, "10,000,000 characters"),
        ('[{"a": "', "x", LONG, "10,000,000 characters"),
        (f'{LINES}{{"a": "', "x", LONG, "10,000,000 characters"),
        (f'{HEADER}\n"', "x" * 999 + "\n", LONG // 1000, "10,000,000 characters"),
        ("", "[", LONG, "32 levels"),
        ('{"a": ' + "[" * MAX_NESTING + "]" * MAX_NESTING, "}", 1, "32 levels"),
    ],
    ids=["object", "array", "lines", "open quote", "brackets", "nesting"],
)
def test_limits_are_enforced_without_loading_the_file(tmp_path, start, repeated, times, message):
    path = tmp_path / "big"
    path.write_text(start + repeated * times, encoding="utf-8")
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=f"over the limit of {message}"):
            read_probes(path)
        assert tracemalloc.get_traced_memory()[1] < LONG
    finally:
        tracemalloc.stop()
        path.unlink()


def test_limit_on_rows(read):
    with pytest.raises(InputError, match="row 200002: this is over the limit of 200,000 rows"):
        read("prompt\n" + "x\n" * (MAX_ROWS + 5))


def test_limit_on_file_size(tmp_path):
    with (tmp_path / "big").open("wb") as file:
        file.truncate(MAX_FILE_BYTES + 1)
    with pytest.raises(InputError, match="512 MiB"):
        read_probes(tmp_path / "big")


prose = st.text(" \n\t,;|\"'\\#[{}]=aé’ßЖ字😀\u0301\u2028", max_size=20)


@seeded
@given(
    parts=st.lists(st.tuples(prose, prose, prose), min_size=1, max_size=4),
    form=st.sampled_from(list(FORMATS)),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]),
    newline=st.sampled_from(["\n", "\r\n"]),
)
def test_any_prompt_survives_any_format(read, parts, form, encoding, newline):
    rows = [
        {"prompt": f"{before}<{needle}>{after}", "answer": "z", "evidence": f"<{needle}>"}
        for before, needle, after in parts
    ]
    probes = read(FORMATS[form](rows).replace("\n", newline).encode(encoding))
    assert [probe.text for probe in probes] == [row["prompt"] for row in rows]
    assert [probe.evidence for probe in probes] == [
        ((len(before), len(before) + len(needle) + 2),) for before, needle, _ in parts
    ]


@seeded
@given(prose, prose, prose, st.sampled_from(["NFC", "NFD"]))
def test_retyped_evidence_finds_the_same_span(before, needle, after, form):
    retyped = unicodedata.normalize(form, f"<{needle}x>").replace("’", "'").replace("\n", "  ")
    row = {"prompt": f"{before}<{needle}x> {after}", "answer": "z", "evidence": retyped}
    [probe] = probes_from_rows([row])
    assert probe.evidence == ((len(before), len(before) + len(needle) + 3),)


@pytest.mark.filterwarnings("ignore:.*a guess")
@settings(seeded, max_examples=300)
@given(
    st.sampled_from(list(FORMATS)), st.integers(0, 300), st.integers(0, 40), st.binary(max_size=4)
)
def test_a_damaged_file_is_read_or_refused_by_name(read, form, start, length, damage):
    data = FORMATS[form](ROWS).encode()
    try:
        probes = read(data[:start] + damage + data[start + length :])
    except InputError as error:
        assert "probes.txt" in str(error)
    else:
        assert all(0 <= a < b <= len(probe.text) for probe in probes for a, b in probe.evidence)
