"""How the dashboard reads files.

Every file is opened through a `Folder`, which refuses anything outside the folder being served. `LineIndex` is the base
class of the indices that follow a JSON Lines file while a run writes it. Nothing here trusts a file to be well-formed.
"""

import codecs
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
"""How many folders deep the dashboard looks for runs."""
READ_BUDGET_SECONDS = 0.4
"""How long one request may read a file. It is then answered from what has been read, and the page asks again."""


@dataclass(frozen=True)
class Folder:
    """A run directory inside the folder that the dashboard serves."""

    root: Path
    """The folder being served, as a resolved path."""
    name: str = "."
    """The path of the run directory, relative to `root`."""

    def open(self, file: str) -> BinaryIO:
        """Open a file for reading. Raises `FileNotFoundError` unless it is a regular file inside `root`."""
        path = Path(os.path.realpath(self.root / self.name / file))
        if not (path.is_relative_to(self.root) and path.is_file()):
            raise FileNotFoundError(file)
        return path.open("rb")

    def read_json(self, file: str) -> dict[str, Any]:
        """Return the JSON object in a file, or an empty dict if the file is missing or holds anything else."""
        try:
            with self.open(file) as stream:
                return parse_object(stream.read())
        except (OSError, ValueError):
            return {}

    def modified(self, file: str) -> float:
        """Return when a file was last written, in Unix seconds, or 0 if it is missing."""
        try:
            with self.open(file) as stream:
                return os.fstat(stream.fileno()).st_mtime
        except OSError:
            return 0.0


def parse_object(text: bytes) -> dict[str, Any]:
    """Parse a JSON object. Return an empty dict for anything else."""
    try:
        value = from_json(text.removeprefix(codecs.BOM_UTF8))
    except ValueError:
        return {}
    return value if isinstance(value, dict) else {}


def find_run_folders(root: Path) -> Iterator[Folder]:
    """Yield the folders under `root` that have a `run.json`. Hidden folders, links and runs are not searched."""
    for parent, subfolders, files in os.walk(root):
        relative = Path(parent).relative_to(root)
        is_run = "run.json" in files
        if is_run:
            yield Folder(root, relative.as_posix())
        if is_run or len(relative.parts) >= MAX_DEPTH:
            subfolders.clear()
        else:
            subfolders[:] = [name for name in subfolders if not name.startswith(".")]


class LineIndex(ABC):
    """An in-memory index of a JSON Lines file, which is brought up to date whenever it is used.

    The file may grow, end in a half-written line, or be cut back or replaced by a resume. A subclass decides what to
    keep of each line. Use an index only inside `with index.current():`, since requests come from several threads.
    """

    def __init__(self, folder: Folder, name: str) -> None:
        self._folder = folder
        self._name = name
        self._lock = threading.Lock()
        self._reset()

    @abstractmethod
    def _clear(self) -> None:
        """Forget all lines."""

    @abstractmethod
    def _add(self, record: dict[str, Any], offset: int, length: int) -> None:
        """Index the record of the line at `offset`. For a malformed record, raise before changing anything."""

    @contextmanager
    def current(self) -> Iterator[Self]:
        """Lock the index, read the file's new lines for up to `READ_BUDGET_SECONDS`, and yield the index."""
        with self._lock:
            try:
                file = self._folder.open(self._name)
            except OSError:
                self._reset()
            else:
                with file:
                    self._read_new_lines(file)
            yield self

    def _reset(self) -> None:
        self.indexed_share = 1.0
        """The share of the file that has been read."""
        self.unreadable_lines = 0
        self._offset = 0
        self._last_line = b""
        self._inode = 0
        self._clear()

    def _read_new_lines(self, file: BinaryIO) -> None:
        deadline = time.monotonic() + READ_BUDGET_SECONDS
        status = os.fstat(file.fileno())

        # If the last line that was read is no longer in its place, the file has been rewound or replaced.
        file.seek(self._offset - len(self._last_line))
        if file.read(len(self._last_line)) != self._last_line or status.st_ino != self._inode:
            self._reset()
            file.seek(0)
        self._inode = status.st_ino
        self.indexed_share = 1.0

        for line in file:
            if not line.endswith(b"\n"):
                break  # The run is still writing this line.
            try:
                self._add(parse_object(line), self._offset, len(line))
            except (KeyError, TypeError, ValueError, AttributeError, OverflowError):
                if line.strip():
                    self.unreadable_lines += 1
            self._offset += len(line)
            self._last_line = line
            if time.monotonic() > deadline:
                self.indexed_share = min(1.0, self._offset / status.st_size)
                break
