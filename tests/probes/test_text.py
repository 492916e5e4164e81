import gzip
import os
from pathlib import Path

import pytest

from locos._errors import InputError
from locos._probes.text import read_text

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


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-be", "shift_jis"])
@pytest.mark.filterwarnings("ignore:.*a guess")
def test_a_long_file_is_judged_by_its_letters_beyond_ascii(tmp_path, monkeypatch, encoding):
    monkeypatch.setattr("locos._probes.text._SAMPLE_BYTES", 1024)
    for padding in range(3100, 3104):
        text = "It rained. " * 200 + " " * padding + JAPANESE * 40
        assert read(tmp_path, text.encode(encoding)) == text


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (RUSSIAN, "cp1251"),
        (RUSSIAN, "koi8_r"),
        (CHINESE, "gbk"),
        (JAPANESE, "shift_jis"),
        (WESTERN, "cp1252"),
        ("Příliš žluťoučký kůň úpěl ďábelské ódy.", "cp1250"),
    ],
)
def test_code_pages_are_guessed_aloud(tmp_path, text, encoding):
    with pytest.warns(UserWarning, match="a guess"):
        assert read(tmp_path, text.encode(encoding)) == text


@pytest.mark.parametrize(
    ("text", "encoding", "garbled"),
    [
        ("Klíč má paní Dvořáková.", "cp1250", "Dvoøáková"),
        ("Anahtar Ayşe Yılmaz'da.", "cp1254", "Ayþe"),
        ("Klucz ma Małgorzata.", "cp1250", "Ma³gorzata"),
    ],
)
def test_a_wrong_guess_shows_itself_and_can_be_overridden(tmp_path, text, encoding, garbled):
    with pytest.warns(UserWarning, match=f"read as cp1252.*{garbled}.*--encoding"):
        read(tmp_path, text.encode(encoding))
    assert read_text(tmp_path / "a.txt", encoding) == text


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


@pytest.mark.parametrize("data", [b"PK\x03\x04a", bytes(100), b"%PDF-1.7"])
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
