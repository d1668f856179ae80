"""Text files read the same in every Unicode encoding, and a file that cannot be read is named."""

import pytest

from ramet.errors import UserError
from ramet.files.text import read_lines, read_text

ENCODINGS = ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]


@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("text", ["", "a", "name = 'é 🌳'\r\nb\rc\n", "n,问题,答案\n1,一加一,二\n"])
def test_every_unicode_encoding_reads_the_same(tmp_path, text, encoding, mark):
    path = tmp_path / "file"
    path.write_bytes((mark + text).encode(encoding))
    assert list(read_lines(path, keep_line_ends=True)) == list(enumerate(text.splitlines(keepends=True), start=1))
    assert read_text(path) == text.replace("\r\n", "\n").replace("\r", "\n")


def test_a_long_line_comes_in_pieces_with_one_number(tmp_path):
    (tmp_path / "file").write_text("abcde\nf")
    assert list(read_lines(tmp_path / "file", max_length=4)) == [(1, "abcd"), (1, "e\n"), (2, "f")]


def test_a_stray_zero_byte_does_not_make_utf_16(tmp_path):
    text = "a long enough line\n" * 5 + "\0"
    (tmp_path / "file").write_bytes(text.encode())
    assert read_text(tmp_path / "file") == text


@pytest.mark.parametrize("options", [{}, {"max_length": 7}, {"keep_line_ends": True}])
@pytest.mark.parametrize(
    ("encoding", "bad"), [("utf-8", b"caf\xe9\n"), ("utf-8", b"\xe9"), ("utf-16-le", b"\0\xd8a\0")]
)
def test_bad_bytes_are_reported_with_their_line(tmp_path, encoding, bad, options):
    path = tmp_path / "rows.csv"
    path.write_bytes(("a real \ufffd is fine\r\n" * 5000).encode(encoding) + bad)
    with pytest.raises(UserError, match=r"rows\.csv, line 5001: .*Save the file as UTF-8"):
        list(read_lines(path, **options))


def test_what_cannot_be_opened_is_named(tmp_path):
    with pytest.raises(UserError, match=r"absent\.toml: no such file"):
        read_text(tmp_path / "absent.toml")
    with pytest.raises(UserError, match="folder"):
        read_text(tmp_path)
    with pytest.raises(UserError, match="cannot be read"):
        read_text(tmp_path / ("x" * 300))
