import csv

import pytest

from ramet.errors import UserError
from ramet.files.text import open_text, read_text

ENCODINGS = ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]


@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("text", ["", "a", "name = 'é 🌳'\r\nb\rc\n", "n,问题,答案\n1,一加一,二\n"])
def test_every_unicode_encoding_reads_the_same(tmp_path, text, encoding, mark):
    path = tmp_path / "file"
    path.write_bytes((mark + text).encode(encoding))
    with open_text(path, keep_line_ends=True) as file:
        assert list(file) == text.splitlines(keepends=True)
    assert read_text(path) == text.replace("\r\n", "\n").replace("\r", "\n")


def test_a_stray_zero_byte_does_not_make_utf_16(tmp_path):
    text = "a long enough line\n" * 5 + "\0"
    (tmp_path / "file").write_bytes(text.encode())
    assert read_text(tmp_path / "file") == text


@pytest.mark.parametrize("consume", [list, lambda file: file.read(), lambda file: list(csv.reader(file))])
@pytest.mark.parametrize(
    ("encoding", "bad"), [("utf-8", b"caf\xe9\n"), ("utf-8", b"\xe9"), ("utf-16-le", b"\0\xd8a\0")]
)
def test_bad_bytes_are_reported_with_their_line(tmp_path, encoding, bad, consume):
    path = tmp_path / "rows.csv"
    path.write_bytes(("a real \ufffd is fine\r\n" * 5000).encode(encoding) + bad)
    with open_text(path) as file, pytest.raises(UserError, match=r"rows\.csv, line 5001: .*Save the file as UTF-8"):
        consume(file)


def test_what_cannot_be_opened_is_named(tmp_path):
    with pytest.raises(UserError, match=r"absent\.toml: no such file"):
        read_text(tmp_path / "absent.toml")
    with pytest.raises(UserError, match="folder"):
        read_text(tmp_path)
    with pytest.raises(UserError, match="cannot be read"):
        read_text(tmp_path / ("x" * 300))
