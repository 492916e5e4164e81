import pytest

from locos._data.haystack import read_filler
from locos._errors import InputError

from support.shared import shared


def test_paragraphs_of_sentences(tmp_path):
    path = tmp_path / "a.txt"
    path.write_bytes("One  line\r\nwraps. Café.\r\n\r\n\r\n他来\r\n了。好。".encode("utf-16"))
    assert read_filler(path) == [["One line wraps.", "Café."], ["他来了。", "好。"]]


def test_a_folder_is_read_in_order_without_hidden_or_binary_files(tmp_path):
    folder = tmp_path / ".cache" / "books"
    files = {"b.md": b"Third.", "a/2.txt": b"Second.", "a/1": b"First.", ".git/x": b"Hidden."}
    files |= {".notes": b"Hidden.", "c.png": b"\x89PNG\r\n", "d.bin": bytes(range(256))}
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    assert read_filler(folder) == [["First."], ["Second."], ["Third."]]


def test_gutenberg_wrapping_is_removed_from_each_book(tmp_path):
    book = (
        "Licence.\n\n*** START OF THE PROJECT GUTENBERG EBOOK A LONG\nTITLE ***\n\n"
        "Produced by a\nvolunteer\n\n{}\n\n*** END OF THE PROJECT GUTENBERG EBOOK ***\nTerms.\n"
    )
    (tmp_path / "two.txt").write_text(book.format("One.") + book.format("Two."))
    assert read_filler(tmp_path / "two.txt") == [["One."], ["Two."]]


def test_real_books_keep_their_text_and_lose_the_licence():
    sentences = [text for paragraph in read_filler(shared("data/books")) for text in paragraph]
    assert len(sentences) > 10_000
    assert not [text for text in sentences if "gutenberg" in text.lower()]


def test_built_in_filler():
    paragraphs = read_filler(None)
    assert len(paragraphs) > 10
    assert all(text == " ".join(text.split()) for texts in paragraphs for text in texts)


def test_no_text_is_an_error(tmp_path):
    with pytest.raises(InputError, match="holds no text"):
        read_filler(tmp_path)
    with pytest.raises(InputError, match=r"Cannot read .*missing"):
        read_filler(tmp_path / "missing")
