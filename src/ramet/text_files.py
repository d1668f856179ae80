"""Decodes users' text files, whichever Unicode encoding their editor chose."""

import codecs
import io
from itertools import zip_longest
from pathlib import Path
from typing import TextIO

from ramet.errors import UserError

# UTF-32 comes first: its little-endian mark starts with UTF-16's.
_BYTE_ORDER_MARKS = {
    "utf-32-le": codecs.BOM_UTF32_LE,
    "utf-32-be": codecs.BOM_UTF32_BE,
    "utf-16-le": codecs.BOM_UTF16_LE,
    "utf-16-be": codecs.BOM_UTF16_BE,
    "utf-8": codecs.BOM_UTF8,
}


def open_text(path: str | Path) -> TextIO:
    """Stream a UTF-8, UTF-16 or UTF-32 file, with its line ends as they are. Bad bytes raise `UserError` when read."""
    try:
        raw = open(path, "rb")  # noqa: SIM115 (the returned stream owns it)
        encoding, mark = _detect_encoding(raw.peek())
        raw.read(len(mark))
    except FileNotFoundError:
        raise UserError(f"{path}: no such file.") from None
    except IsADirectoryError:
        raise UserError(f"{path}: this is a folder, not a file.") from None
    except OSError as error:
        raise UserError(f"{path}: cannot be read ({error.strerror}).") from None
    return _TextFile(raw, encoding=encoding, newline="")


def read_text(path: str | Path) -> str:
    """The whole file, with every line end as a line feed."""
    with open_text(path) as file:
        return file.read().replace("\r\n", "\n").replace("\r", "\n")


def _detect_encoding(head: bytes) -> tuple[str, bytes]:
    """The encoding of a file that starts with `head`, and the byte order mark to skip."""
    for encoding, mark in _BYTE_ORDER_MARKS.items():
        if head.startswith(mark):
            return encoding, mark
    # Without a mark, zero bytes tell: UTF-8 text has none, and the others pad each space, digit and line end.
    if len(head) >= 4 and not any(head[3::4]) and max(head[2::4]) <= 0x10:
        return "utf-32-le", b""
    if len(head) >= 4 and not any(head[0::4]) and max(head[1::4]) <= 0x10:
        return "utf-32-be", b""
    even_zeros, odd_zeros = head[0::2].count(0), head[1::2].count(0)
    if abs(odd_zeros - even_zeros) > len(head) / 32:
        return ("utf-16-le" if odd_zeros > even_zeros else "utf-16-be"), b""
    return "utf-8", b""


class _TextFile(io.TextIOWrapper):
    """Turns a decoding failure into a message. Iteration goes through `readline`."""

    def read(self, size: int | None = -1, /) -> str:
        try:
            return super().read(size)
        except UnicodeDecodeError:
            raise self._undecodable() from None

    def readline(self, size: int = -1, /) -> str:  # type: ignore[override]
        try:
            return super().readline(size)
        except UnicodeDecodeError:
            raise self._undecodable() from None

    def _undecodable(self) -> UserError:
        line = _first_bad_line(self.name, self.encoding) if self.seekable() else None
        place = f"{self.name}, line {line}" if line else self.name
        return UserError(f"{place}: this is not valid {self.encoding.upper()} text. Save the file as UTF-8.")


def _first_bad_line(path: str, encoding: str) -> int | None:
    """Decoding runs a block ahead of the reader, so the line takes a second pass to find."""
    with (
        open(path, encoding=encoding, errors="replace") as marked,
        open(path, encoding=encoding, errors="ignore") as dropped,
    ):
        lines = enumerate(zip_longest(marked, dropped), start=1)
        return next((number for number, (one, other) in lines if one != other), None)
