import gzip
import os
from pathlib import Path

import pytest

from locos._errors import InputError
from locos._probes.text import read_text

RUSSIAN = "Ключ от старого склада хранит Ольга. Она живёт у реки и работает в библиотеке.\n"
CHINESE = "仓库的钥匙由小王保管。他住在河边，每天早上步行去图书馆工作，晚上才回家。\n"
JAPANESE = "倉庫の鍵はゆきさんが持っています。彼女は川のそばに住んでいて、図書館で働いています。\n"


def read(tmp_path, data):
    (tmp_path / "a.txt").write_bytes(data)
    return read_text(tmp_path / "a.txt")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_western_text(tmp_path, encoding, newline):
    text = "Zoë’s café — “£5”, ½ off.\nGrüße, ação, l’été à 20 °C.\n"
    assert read(tmp_path, text.replace("\n", newline).encode(encoding)) == text


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (RUSSIAN, "cp1251"),
        (RUSSIAN, "koi8_r"),
        (CHINESE, "gbk"),
        (JAPANESE, "shift_jis"),
        ("Klucz do składu ma Małgorzata, która mieszka nad rzeką w Łodzi.\n", "cp1250"),
    ],
)
def test_other_code_pages_are_guessed_aloud(tmp_path, text, encoding):
    with pytest.warns(UserWarning, match="a guess"):
        assert read(tmp_path, text.encode(encoding)) == text


def test_one_foreign_byte_does_not_garble_a_utf8_file(tmp_path):
    with pytest.raises(InputError, match="line 2001: a character is not UTF-8"):
        read(tmp_path, "Zoë\n".encode() * 2000 + b"caf\xe9\n")


def test_a_stray_nul_is_still_text(tmp_path):
    text = "word " * 30 + "\0"
    assert read(tmp_path, text.encode()) == text


@pytest.mark.parametrize(
    "data", [gzip.compress(b"a", mtime=0), b"PK\x03\x04a", bytes(100), b"%PDF-1.7"]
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
