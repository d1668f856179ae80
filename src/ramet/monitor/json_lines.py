"""An append-only file of JSON objects, which a resume can rewind."""

import json
import math
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any


class JsonLines:
    def __init__(self, path: Path) -> None:
        self.path = path
        path.touch()

    def append(self, records: Iterable[dict[str, Any]]) -> None:
        with self.path.open("ab") as file:
            file.write("".join(_encode(record) + "\n" for record in records).encode(errors="replace"))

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


def read_lines(path: Path) -> Iterator[dict[str, Any]]:
    """Leaves out a last line that is still being written."""
    with path.open("rb") as file:
        yield from (json.loads(line) for line in file if line.endswith(b"\n"))


def _encode(record: dict[str, Any]) -> str:
    try:
        return json.dumps(record, ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError):
        return json.dumps(_as_json(record), ensure_ascii=False)


def _as_json(value: Any) -> Any:
    """JSON has no NaN, and users' records may hold any object."""
    match value:
        case float() if not math.isfinite(value):
            return None
        case str() | int() | float() | None:
            return value
        case dict():
            return {str(key): _as_json(item) for key, item in value.items()}
        case list() | tuple():
            return [_as_json(item) for item in value]
        case _:
            return _as_json(value.tolist()) if hasattr(value, "tolist") else str(value)
