"""An append-only file of JSON objects, which a resume can rewind."""

import json
import math
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from ramet.errors import UserError
from ramet.json_values import encode


class JsonLines:
    def __init__(self, path: Path) -> None:
        self.path = path
        path.touch()

    def append(self, records: Iterable[dict[str, Any]]) -> None:
        with self.path.open("ab") as file:
            file.write("".join(encode(record) + "\n" for record in records).encode(errors="replace"))

    def durable_size(self) -> int:
        with self.path.open("ab") as file:
            os.fsync(file.fileno())
            return file.tell()

    def rewind(self, size: int, leftovers: Path) -> None:
        """Cut the file to `size` bytes. What was after them is kept in `leftovers`."""
        if self.path.stat().st_size > size:
            with self.path.open("r+b") as file, leftovers.open("wb") as kept:
                file.seek(size)
                shutil.copyfileobj(file, kept)
                file.truncate(size)

    def retain(self, wanted: Callable[[dict[str, Any]], bool], leftovers: Path) -> int:
        """Move the other lines, and a half-written one, to `leftovers`, and count them. A kill here loses nothing."""
        draft, moved = self.path.with_name(f".{self.path.name}.draft"), 0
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
