"""An append-only file of JSON objects, which a resume can rewind."""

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

MAX_UNWRITTEN = 2**28


class JsonLines:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._unwritten, self._failing = bytearray(), False
        path.touch()

    def append(self, records: Iterable[dict[str, Any]]) -> None:
        """What a full disk does not take is held, and written when there is room again."""
        self._unwritten += "".join(to_json_text(record) + "\n" for record in records).encode(errors="replace")
        try:
            self._flush()
        except OSError as error:
            if len(self._unwritten) > MAX_UNWRITTEN:
                raise
            if not self._failing:
                logger.warning("%s cannot be written: %s. Its lines are held in memory.", self.path, error.strerror)
        self._failing = bool(self._unwritten)

    def durable_size(self) -> int:
        self._flush()
        fsync_path(self.path)
        return self.path.stat().st_size

    def copy_start_of(self, other: Path, size: int) -> None:
        with other.open("rb") as lines, self.path.open("ab") as file:
            while (line := lines.readline()).endswith(b"\n") and lines.tell() <= size:
                file.write(line)

    def _flush(self) -> None:
        with self.path.open("ab", buffering=0) as file:
            while self._unwritten:
                del self._unwritten[: file.write(self._unwritten)]

    def rewind(self, size: int, leftovers: Path) -> bool:
        """Cut the file to `size` bytes, and say whether it was longer. What was after them is kept in `leftovers`."""
        if longer := self.path.stat().st_size > size:
            with self.path.open("r+b") as file, leftovers.open("wb") as kept:
                file.seek(size)
                shutil.copyfileobj(file, kept)
                file.truncate(size)
        return longer

    def retain(self, wanted: Callable[[dict[str, Any]], bool], leftovers: Path) -> int:
        """Move the other lines, and a half-written one, to `leftovers`, and count them. A kill here loses nothing."""
        draft, moved = draft_path(self.path), 0
        with self.path.open("rb") as file, draft.open("wb") as kept, leftovers.open("wb") as others:
            for line in file:
                stays = line.endswith(b"\n") and wanted(json.loads(line))
                (kept if stays else others).write(line)
                moved += not stays
            kept.flush()
            os.fsync(kept.fileno())
        draft.replace(self.path)
        if not moved:
            leftovers.unlink()
        return moved


def read_lines(path: Path, size: float = math.inf) -> Iterator[dict[str, Any]]:
    """Those within the first `size` bytes. Leaves out a last line that is still being written."""
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            if line.endswith(b"\n") and file.tell() <= size:
                try:
                    yield json.loads(line)
                except ValueError:
                    raise UserError(f"Line {number} of {path} is not JSON. Mend it or remove it.") from None
