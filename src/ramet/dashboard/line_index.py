"""Following a file of JSON lines, which may grow, end in half a line, or be rewound by a resume."""

import os
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO, Self

from ramet.dashboard.files import Folder, parse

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
