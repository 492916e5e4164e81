import gzip
import os
import random
from pathlib import Path

import pytest

from locos._data.formats import read_text
from locos._errors import InputError

WESTERN = "Zoë’s café — “£5”, ½ off.\nGrüße, ação, l’été à 20 °C.\n"
RUSSIAN = "Ключ от старого склада хранит Ольга. Она живёт у реки и работает в библиотеке.\n"
CHINESE = "仓库的钥匙由小王保管。他住在河边，每天早上步行去图书馆工作，晚上才回家。\n"
JAPANESE = "倉庫の鍵はゆきさんが持っています。彼女は川のそばに住んでいて、図書館で働いています。\n"


def read(tmp_path, data):
    (tmp_path / "a.txt").write_bytes(data)
    return read_text(tmp_path / "a.txt")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
)
def test_unicode_is_read_without_a_word(tmp_path, encoding):
    for newline in ("\n", "\r\n", "\r"):
        assert read(tmp_path, WESTERN.replace("\n", newline).encode(encoding)) == WESTERN


SENTENCES = [
    ("Padało cały tydzień", "cp1250"),
    ("Klucz ma Małgorzata, która mieszka nad rzeką.", "iso8859_2"),
    ("Klíč má paní Dvořáková.", "cp1250"),
    ("Anahtar Ayşe Yılmaz'da.", "cp1254"),
    ("Jürgen hält", "mac_roman"),
    ("Το κλειδί της αποθήκης το έχει η Ελένη.", "cp1253"),
    ("המפתח של המחסן נמצא אצל שרה.", "cp1255"),
    ("مفتاح المخزن القديم مع ليلى في المدينة.", "cp1256"),
    ("창고 열쇠는 민수가 가지고 있습니다.", "cp949"),
    ("倉庫的鑰匙由小王保管。他住在河邊。", "big5"),
    (RUSSIAN, "cp1251"),
    (RUSSIAN, "koi8_r"),
    (RUSSIAN, "cp866"),
    (CHINESE, "gbk"),
    (JAPANESE, "shift_jis"),
    (JAPANESE, "euc_jp"),
    (WESTERN, "cp1252"),
]


@pytest.mark.parametrize(("sentence", "encoding"), SENTENCES)
@pytest.mark.parametrize("rows_before", [0, 40_000])
def test_code_pages_are_read_however_late_they_show(tmp_path, sentence, encoding, rows_before):
    text = "context,question\n" + "It rained all week.,Who has it?\n" * rows_before + sentence
    with pytest.warns(UserWarning, match="a guess.*--encoding"):
        assert read(tmp_path, text.encode(encoding)) == text


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_unicode_is_read_in_any_script_and_at_any_place(tmp_path, encoding):
    thai = "กุญแจอยู่ที่สมชาย" * 9
    for number, sentence in enumerate([thai, "é", *dict(SENTENCES)]):
        text = "context,question\n" + "It rained. " * 300 * number + " " * number + sentence
        assert read(tmp_path, text.encode(encoding)) == text


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "text", ["\x1b[31mred\x1b[0m", "a ~{<:Ky2;S{#,NpJ)l6HK!#~} b", '<meta charset="koi8-r"> Zoë']
)
def test_text_about_other_encodings_is_utf_8(tmp_path, text):
    assert read(tmp_path, text.encode()) == text


def test_a_given_encoding_is_not_guessed_at(tmp_path):
    (tmp_path / "a.txt").write_bytes(RUSSIAN.encode("cp1251"))
    assert read_text(tmp_path / "a.txt", "latin-1").encode("latin-1") == RUSSIAN.encode("cp1251")


@pytest.mark.parametrize(
    ("encoding", "cause"), [("utf-8", "not all in one encoding"), ("zip", "no encoding 'zip'")]
)
def test_a_wrong_encoding_is_refused(tmp_path, encoding, cause):
    (tmp_path / "a.txt").write_bytes(b"caf\xe9 noir")
    with pytest.raises(InputError, match=cause):
        read_text(tmp_path / "a.txt", encoding)


def test_gzip(tmp_path):
    packed = gzip.compress(RUSSIAN.encode())
    assert read(tmp_path, packed) == RUSSIAN
    with pytest.raises(InputError, match=r"Cannot read .* ended before"):
        read(tmp_path, packed[:-9])


def test_a_stray_nul_is_still_text(tmp_path):
    text = "word " * 30 + "\0"
    assert read(tmp_path, text.encode()) == text


@pytest.mark.parametrize(
    "data", [b"PK\x03\x04a", bytes(100), b"%PDF-1.7", random.Random(0).randbytes(999)], ids=range(4)
)
def test_binary_files_are_refused(tmp_path, data):
    with pytest.raises(InputError, match="not a text file"):
        read(tmp_path, data)


@pytest.mark.skipif(not Path("/dev/fd").is_dir(), reason="needs /dev/fd")
def test_a_pipe():
    output, intake = os.pipe()
    with os.fdopen(intake, "wb") as pipe:
        pipe.write("café".encode())
    with os.fdopen(output, "rb"):
        assert read_text(Path(f"/dev/fd/{output}")) == "café"
