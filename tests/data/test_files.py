"""Probe files as people save them."""

import csv
import gzip
import io
import json
import subprocess
import sys
import tracemalloc
import unicodedata
from datetime import date

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from locos._data import formats
from locos._data.fields import ReadOptions
from locos._data.files import read_probes
from locos._data.formats import MAX_FILE_BYTES, MAX_NESTING
from locos._errors import InputError

pytestmark = pytest.mark.filterwarnings("ignore:.*a guess")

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
PROBES = read_probes(ROWS)
seeded = settings(
    derandomize=True,
    max_examples=60,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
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


@pytest.mark.parametrize("form", ["array", "wrapped", "lines", "csv"])
def test_the_limit_on_a_row_is_no_limit_on_the_file(read, monkeypatch, form):
    monkeypatch.setattr(formats, "MAX_ROW_CHARACTERS", 200_000)
    rows = [ROWS[0] | {"context": f"{n} {'x' * 150_000} {ROWS[0]['context']}"} for n in range(3)]
    assert read(FORMATS[form](rows)) == read_probes(rows)


def test_in_a_cell_only_a_list_is_a_list(read):
    cells = ["(3, 4)", '["3", "4"]', "['3', '4']", "[citation needed]"]
    probes = read(table([ROWS[0] | {"answer": cell} for cell in cells]))
    assert [p.answers for p in probes] == [
        ("(3, 4)",),
        ("3", "4"),
        ("3", "4"),
        ("[citation needed]",),
    ]


@pytest.mark.parametrize("answer", ["03/05/2020", "3 May 2020", "3-May", "43954", "0"])
def test_a_date_that_the_text_spells_otherwise_gets_a_warning(read, answer):
    rows = [
        {"prompt": f"On {day}.", "answer": answer, "evidence": "On"} for day in (answer, "May 3")
    ]
    with pytest.warns(UserWarning, match=r"reformatted dates.*: 1"):
        read(table(rows))


def test_gzip_and_parquet(read, tmp_path):
    assert (
        read(gzip.compress(CSV.encode("utf-16"))) == read(gzip.compress(LINES.encode())) == PROBES
    )
    rows = [ROWS[0] | {"answer": ["1947"]}, ROWS[1] | {"evidence": "Ann’s dog is Rex."}]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "rows")
    assert read_probes(tmp_path / "rows") == PROBES
    with pytest.raises(InputError, match="not a valid xlsx or parquet file"):
        read((tmp_path / "rows").read_bytes()[:-20])


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        sheet.sheet_state = "hidden" if title == "old" else "visible"
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def test_a_workbook_gives_the_rows_of_every_visible_sheet_that_has_a_header(tmp_path):
    header, first, second = csv.reader(io.StringIO(CSV))
    first[0], first[2] = first[0].replace("\n", "_x000D_\n"), 1947.0
    path = workbook(
        tmp_path / "book",
        notes=[["Question", "Who made this?"], ["Date", date(2020, 5, 3)]],
        one=[["My probes"], [], [None, *header], [], [None, *first], [None, *header]],
        old=[header, first],
        two=[header, second],
    )
    assert read_probes(path) == PROBES


def test_cells_are_read_as_they_are_shown_or_refused(tmp_path):
    text = "It rose 15% on 2020-05-03 and fell on 4 May 2020."
    answers = [0.15, date(2020, 5, 3), date(2020, 5, 4), "#N/A", "=1+1"]
    rows = [["prompt", "answer", "evidence"], *([text, answer, text] for answer in answers)]
    book = openpyxl.load_workbook(workbook(tmp_path / "book.xlsx", a=rows))
    book["a"]["B2"].number_format = "0%"
    book.save(tmp_path / "book.xlsx")
    with pytest.warns(
        UserWarning, match="(?s)'a' row 4: .* date.*5: .*#N/A.*6: .* formula with no stored value"
    ):
        probes = read_probes(tmp_path / "book.xlsx", ReadOptions(skip_bad_rows=True))
    assert [probe.answers for probe in probes] == [("15%",), ("2020-05-03",)]


def test_every_bad_row_is_listed_as_the_spreadsheet_numbers_it(read, tmp_path):
    with pytest.raises(InputError) as error:
        read(f'Title\n{CSV}a,b,,a\n\nx, y,q,x,x\n"a"b,q,a,a\na,b,,a\na,q,a,zz\n')
    lines = str(error.value).replace(str(tmp_path / "probes.txt"), "FILE").splitlines()
    assert [line.split(". ")[0] for line in lines] == [
        "FILE, row 5, row 9: there is no answer, or it is blank",
        "FILE, row 7: there are 5 cells under 4 headers",
        "FILE, row 8: a quote is out of place",
        "FILE, row 10: the evidence 'zz' is not in the text",
        "To go on with the other 2, give --skip-bad-rows.",
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no rows"),
        ("[]", "no rows"),
        (HEADER, "no rows"),
        (BODY, "a column name that locos knows"),
        (f'{{"a": \n{LINES}7\n', r"(?s)row 1: invalid JSON.*row 4: this is not an object"),
        ('[\n{"a":\n oops}]', "line 3 and all after it: invalid JSON.* column 2"),
        (json.dumps(ROWS)[:-1], "invalid JSON.*brackets"),
        (LINES.replace('"answer"', '"answer": 1, "answer"'), "given twice"),
        (f'{HEADER}\n"open,q,a,a\nb,q,b,b\n', "row 2: a quote is out of place"),
        ('{"answer": ' + "9" * 5000 + "}", "4300 digits"),
    ],
)
def test_broken_files(read, content, message):
    with pytest.raises(InputError, match=message):
        read(content)


ROW_LIMIT = 100_000
LONG = 100 * ROW_LIMIT


@pytest.mark.parametrize(
    ("start", "repeated", "times", "message"),
    [
        ('{"a": "', "x", LONG, "characters"),
        ('[{"a": "', "x", LONG, "characters"),
        (f'{LINES}{{"a": "', "x", LONG, "characters"),
        (f'{HEADER}\n"', "x" * 999 + "\n", LONG // 1000, "characters"),
        (f"{HEADER}\n", '"\n",', LONG // 4, "characters"),
        ("[", "{},", LONG // 3, "values"),
        ("prompt\n", "x\n", LONG // 2, "rows"),
        ("", "[", ROW_LIMIT, "levels"),
        ('{"a": ' + "[" * MAX_NESTING + "]" * MAX_NESTING, "}", 1, "levels"),
    ],
    ids=[
        "object",
        "array",
        "lines",
        "open quote",
        "cells",
        "values",
        "rows",
        "brackets",
        "nesting",
    ],
)
def test_limits_are_enforced_without_loading_the_file(
    tmp_path, monkeypatch, start, repeated, times, message
):
    for name, limit in {"ROW_CHARACTERS": ROW_LIMIT, "VALUES": 10 * ROW_LIMIT, "ROWS": 100}.items():
        monkeypatch.setattr(formats, f"MAX_{name}", limit)
    path = tmp_path / "big"
    path.write_text(start + repeated * times, encoding="utf-8")
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=f"over the limit of [0-9,]+ {message}"):
            read_probes(path, ReadOptions(encoding="utf-8"))
        assert tracemalloc.get_traced_memory()[1] < LONG / 2
    finally:
        tracemalloc.stop()
        path.unlink()


UNDER_A_CAP = """
import pathlib, resource, sys, psutil, pyarrow.parquet
from locos._data.files import read_probes
cap = psutil.Process().memory_info().vms + 400 * 2**20
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
for name in sys.argv[1:]:
    try:
        read_probes(pathlib.Path(name))
    except ValueError as error:
        print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs a cap on memory")
def test_small_files_that_unpack_to_gigabytes_are_refused_under_a_cap_on_memory(tmp_path):
    (tmp_path / "gz").write_bytes(gzip.compress(b"x" * 2**22) * 1024)
    shared = pa.DictionaryArray.from_arrays([0] * 1000, ["x" * 5_000_000])
    pq.write_table(pa.table({"prompt": shared}), tmp_path / "parquet", store_schema=False)
    far = openpyxl.Workbook()
    far.active.append(["prompt", "answer"])
    far.active["XFD6000"] = "x"
    far.save(tmp_path / "xlsx")
    command = [
        sys.executable,
        "-c",
        UNDER_A_CAP,
        *(tmp_path / n for n in ("gz", "parquet", "xlsx")),
    ]
    gz, parquet, xlsx = subprocess.check_output(command, text=True).splitlines()
    assert "512 MiB" in gz and "512 MiB" in parquet and "no rows" in xlsx


def test_a_workbook_is_measured_unpacked(tmp_path, monkeypatch):
    path = workbook(tmp_path / "book", a=[["prompt", "answer"], ["x", "y"]], b=[["z" * 30_000]])
    monkeypatch.setattr(formats, "MAX_FILE_BYTES", 30_000)
    with pytest.raises(InputError, match="over the limit"):
        read_probes(path)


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
    [probe] = read_probes([row])
    assert probe.evidence == ((len(before), len(before) + len(needle) + 3),)


@settings(seeded, max_examples=120)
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
