"""The only way in which the dashboard opens a file: one that is plain, and inside the folder that it serves.

Following a file of JSON lines, which may grow, end in half a line, or be rewound by a resume.
"""

import os
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, Self

from pydantic_core import from_json

MAX_DEPTH = 4


@dataclass(frozen=True)
class Folder:
    root: Path
    """Resolved."""
    name: str = "."

    def open(self, file: str) -> BinaryIO:
        path = Path(os.path.realpath(self.root / self.name / file))
        if not (path.is_relative_to(self.root) and path.is_file()):
            raise FileNotFoundError(file)
        return path.open("rb")

    def read(self, file: str) -> dict[str, Any]:
        """Empty if it is missing or is no JSON object."""
        try:
            with self.open(file) as stream:
                return parse(stream.read()) or {}
        except (OSError, ValueError):
            return {}

    def modified(self, file: str) -> float:
        try:
            with self.open(file) as stream:
                return os.fstat(stream.fileno()).st_mtime
        except OSError:
            return 0.0


def parse(line: bytes) -> dict[str, Any] | None:
    try:
        value = from_json(line.removeprefix(b"\xef\xbb\xbf"))
    except ValueError:
        return None
    return value if isinstance(value, dict) else None


def run_folders(root: Path) -> Iterator[Folder]:
    """Links to folders are not followed, and nothing inside a run is another run."""
    for parent, folders, files in os.walk(root):
        relative = Path(parent).relative_to(root)
        if "run.json" in files:
            yield Folder(root, relative.as_posix())
        deeper = "run.json" not in files and len(relative.parts) < MAX_DEPTH
        folders[:] = [name for name in folders if deeper and not name.startswith(".")]


SLICE_SECONDS = 0.4
"""How long one request reads. It is then answered from what there is, and the page asks again."""


class LineIndex(ABC):
    def __init__(self, folder: Folder, name: str) -> None:
        self._folder, self._name, self._lock = folder, name, threading.Lock()
        self._restart()

    @abstractmethod
    def _clear(self) -> None: ...

    @abstractmethod
    def _add(self, record: dict[str, Any], offset: int, length: int) -> None:
        """It must raise before it changes anything, if the record is not as ramet writes them."""

    @contextmanager
    def current(self) -> Iterator[Self]:
        with self._lock:
            try:
                file = self._folder.open(self._name)
            except OSError:
                self._restart()
            else:
                with file:
                    self._read_on(file)
            yield self

    def _restart(self) -> None:
        self._offset, self._last_line, self._inode = 0, b"", 0
        self.share = 1.0
        """Of the file, how much has been read."""
        self.unreadable = 0
        self._clear()

    def _read_on(self, file: BinaryIO) -> None:
        status, deadline = os.fstat(file.fileno()), time.monotonic() + SLICE_SECONDS
        file.seek(self._offset - len(self._last_line))
        if file.read(len(self._last_line)) != self._last_line or status.st_ino != self._inode:
            self._restart()
            file.seek(0)
        self._inode, self.share = status.st_ino, 1.0
        for line in file:
            if not line.endswith(b"\n"):
                break
            try:
                self._add(parse(line) or {}, self._offset, len(line))
            except (KeyError, TypeError, ValueError, AttributeError, OverflowError):
                self.unreadable += bool(line.strip())
            self._offset, self._last_line = self._offset + len(line), line
            if time.monotonic() > deadline:
                self.share = min(1.0, self._offset / status.st_size)
                break
