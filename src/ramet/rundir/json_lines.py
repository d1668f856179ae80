"""Append-only files with one JSON object on each line, as `metrics.jsonl` and `episodes.jsonl` are.

A checkpoint stores the size of each file. A resume cuts the file back to that size, so that no step appears twice.
Lines that are taken out are never deleted: they move to a file of leftovers in `logs/`.
"""

import json
import logging
import math
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from ramet.errors import UserError
from ramet.files.durable import draft_path, fsync_path
from ramet.files.json_values import to_json_text

logger = logging.getLogger(__name__)

MAX_UNWRITTEN_BYTES = 2**28
"""How much may wait in memory while the disk is full. Beyond that, `append` raises."""


class JsonLines:
    """The writer of one JSON Lines file. It creates the file if there is none."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._unwritten = bytearray()
        self._is_failing = False
        path.touch()

    def append(self, records: Iterable[dict[str, Any]]) -> None:
        """Append a line for each record. If the disk is full, the lines wait in memory until there is room."""
        text = "".join(to_json_text(record) + "\n" for record in records)
        self._unwritten += text.encode(errors="replace")
        try:
            self._flush()
        except OSError as error:
            if len(self._unwritten) > MAX_UNWRITTEN_BYTES:
                raise
            if not self._is_failing:
                logger.warning("%s cannot be written: %s. Its lines are held in memory.", self.path, error.strerror)
        self._is_failing = bool(self._unwritten)

    def durable_size(self) -> int:
        """Force every line to disk, and return the size of the file. Raises `OSError` if the disk is still full."""
        self._flush()
        fsync_path(self.path)
        return self.path.stat().st_size

    def copy_start_of(self, other: Path, size: int) -> None:
        """Append the whole lines within the first `size` bytes of another file."""
        with self.path.open("ab") as file:
            file.writelines(_whole_lines(other, size))

    def rewind(self, size: int, leftovers: Path) -> bool:
        """Cut the file to `size` bytes, and move the rest to `leftovers`. Return whether there was anything to cut."""
        if self.path.stat().st_size <= size:
            return False
        with self.path.open("r+b") as file, leftovers.open("wb") as leftovers_file:
            file.seek(size)
            shutil.copyfileobj(file, leftovers_file)
            file.truncate(size)
        return True

    def retain(self, wanted: Callable[[dict[str, Any]], bool], leftovers: Path) -> int:
        """Keep only the wanted records, move all other lines to `leftovers`, and return how many were moved.

        A half-written last line is moved too. The file is replaced atomically, so a kill in here loses nothing.
        """
        draft = draft_path(self.path)
        moved = 0
        with self.path.open("rb") as file, draft.open("wb") as draft_file, leftovers.open("wb") as leftovers_file:
            for line in file:
                if line.endswith(b"\n") and wanted(json.loads(line)):
                    draft_file.write(line)
                else:
                    leftovers_file.write(line)
                    moved += 1
            draft_file.flush()
            os.fsync(draft_file.fileno())
        draft.replace(self.path)
        if not moved:
            leftovers.unlink()
        return moved

    def _flush(self) -> None:
        # An unbuffered write says how many bytes the disk took, so a later call goes on exactly where this one failed.
        with self.path.open("ab", buffering=0) as file:
            while self._unwritten:
                written = file.write(self._unwritten)
                del self._unwritten[:written]


def read_lines(path: Path, size: float = math.inf) -> Iterator[dict[str, Any]]:
    """Yield the records within the first `size` bytes of a file, without a last line that is still being written."""
    for number, line in enumerate(_whole_lines(path, size), 1):
        try:
            yield json.loads(line)
        except ValueError:
            raise UserError(f"Line {number} of {path} is not JSON. Mend it or remove it.") from None


def _whole_lines(path: Path, size: float) -> Iterator[bytes]:
    """Yield the lines that end in a newline within the first `size` bytes of a file."""
    with path.open("rb") as file:
        for line in file:
            if not line.endswith(b"\n") or file.tell() > size:
                return
            yield line
