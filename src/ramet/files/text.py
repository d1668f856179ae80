"""Opens users' text files, in any Unicode encoding and with the usual compressions."""

import bz2
import codecs
import gzip
import io
import json
import lzma
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TextIO

from ramet.errors import UserError

# Decoding runs a block ahead of the reader. Bad bytes become this character, which no valid text has,
# so that the reader meets them on their own line.
_BAD_BYTES = "\udcff"
codecs.register_error("ramet.mark", lambda error: (_BAD_BYTES, error.end))

_READ_ERRORS = (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile)


def _open_zstd(path: str | Path) -> Any:
    import pyarrow  # type: ignore[import-untyped]

    return pyarrow.input_stream(path, compression="zstd")


def _open_zip(path: str | Path) -> Any:
    with zipfile.ZipFile(path) as archive:
        members = [name for name in archive.namelist() if not name.endswith("/") and not name.startswith("__MACOSX")]
        if len(members) != 1:
            raise UserError(f"{path}: this archive holds {len(members)} files. Unpack it, and name the folder.")
        try:
            return archive.open(members[0])
        except RuntimeError:
            raise UserError(f"{path}: this archive needs a password or another program. Unpack it.") from None


DECOMPRESSORS: dict[str, Callable[[str | Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _open_zstd,
    ".zstd": _open_zstd,
    ".zip": _open_zip,
}


def open_text(path: str | Path, *, keep_line_ends: bool = False) -> TextIO:
    """Stream a UTF-8, UTF-16 or UTF-32 file, with every line end as a line feed. Bad bytes raise `UserError`."""
    open_bytes = DECOMPRESSORS.get(Path(path).suffix.lower(), io.FileIO)
    try:
        stream = io.BufferedReader(open_bytes(path))
        encoding = json.detect_encoding(stream.peek(4))
    except FileNotFoundError:
        raise UserError(f"{path}: no such file.") from None
    except IsADirectoryError:
        raise UserError(f"{path}: this is a folder, not a file.") from None
    except _READ_ERRORS as error:
        raise _unreadable(path, error) from None
    return _TextFile(path, stream, encoding, newline="" if keep_line_ends else None)


def read_text(path: str | Path) -> str:
    """Return the whole file, with every line end as a line feed."""
    with open_text(path) as file:
        return file.read()


def _unreadable(path: str | Path, error: Exception) -> UserError:
    return UserError(f"{path}: cannot be read ({getattr(error, 'strerror', None) or error}).")


class _TextFile(io.TextIOWrapper):
    """Turns a failure to read or decode into a message. Iteration goes through `readline`."""

    def __init__(self, path: str | Path, stream: io.BufferedReader, encoding: str, newline: str | None) -> None:
        super().__init__(stream, encoding=encoding, errors="ramet.mark", newline=newline)
        self._path = path
        self._line = 1

    def read(self, size: int | None = -1, /) -> str:
        return self._checked(super().read, size)

    def readline(self, size: int = -1, /) -> str:  # type: ignore[override]
        return self._checked(super().readline, size)

    def _checked(self, read: Callable[[Any], str], size: int | None) -> str:
        try:
            text = read(size)
        except _READ_ERRORS as error:
            raise _unreadable(self._path, error) from None
        valid, bad_bytes, _ = text.partition(_BAD_BYTES)
        self._line += valid.count("\n")
        if bad_bytes:
            encoding = self.encoding.removesuffix("-sig").upper()
            raise UserError(
                f"{self._path}, line {self._line}: this is not valid {encoding} text. Save the file as UTF-8."
            )
        return text
