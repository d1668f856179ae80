"""Reads the text files that users supply: data, configs and chat templates.

A file may be in UTF-8, UTF-16 or UTF-32, and may be compressed. A file that cannot be read raises a `UserError` that
names it.
"""

import bz2
import gzip
import io
import json
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ramet.errors import UserError


def _open_zstd(path: str | Path) -> Any:
    import pyarrow  # type: ignore[import-untyped]

    return pyarrow.input_stream(path, compression="zstd")


def _open_zip(path: str | Path) -> Any:
    """Open the only file in a ZIP archive."""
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
"""Maps the suffix of a compressed file to a function that opens the file as a stream of decompressed bytes."""


def read_text(path: str | Path) -> str:
    """Return the whole text of a file, with every line end converted to a line feed."""
    return "".join(line for _, line in read_lines(path))


def read_lines(path: str | Path, *, max_length: int = -1, keep_line_ends: bool = False) -> Iterator[tuple[int, str]]:
    """Yield the number, counted from 1, and the text of each line of a file.

    A line that is longer than `max_length` comes in several pieces with the same number, so memory stays bounded.
    Every line end is converted to a line feed, unless `keep_line_ends` is set.
    """
    open_bytes = DECOMPRESSORS.get(Path(path).suffix.lower(), io.FileIO)
    newline = "" if keep_line_ends else None
    number = 1
    try:
        with io.BufferedReader(open_bytes(path)) as stream:
            file = io.TextIOWrapper(stream, json.detect_encoding(stream.peek(4)), newline=newline)
            while line := file.readline(max_length):
                yield number, line
                if line.endswith(("\n", "\r")):
                    number += 1
    except UnicodeDecodeError as error:
        # Text is decoded a block at a time, so the bad bytes may be some lines further on.
        valid_text = error.object[: error.start].decode(error.encoding)
        number += len(re.findall(r"\r\n?|\n", valid_text))
        raise UserError(
            f"{path}, line {number}: this is not valid {error.encoding.upper()} text. Save the file as UTF-8."
        ) from None
    except FileNotFoundError:
        raise UserError(f"{path}: no such file.") from None
    except IsADirectoryError:
        raise UserError(f"{path}: this is a folder, not a file.") from None
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        reason = getattr(error, "strerror", None) or error
        raise UserError(f"{path}: cannot be read ({reason}).") from None
