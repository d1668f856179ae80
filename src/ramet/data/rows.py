"""The interface of every source of rows, and the one behind all files."""

import hashlib
import os
import pickle
import tempfile
import weakref
from abc import ABC, abstractmethod
from array import array
from bisect import bisect_right
from collections.abc import Callable, Iterator
from pathlib import Path

from ramet.data.values import Row
from ramet.errors import UserError


class Rows(ABC):
    """A table of plain dicts, any of which is read in constant time."""

    name: str
    folder: Path | None
    """What a path in a row is relative to. None for a dataset on the hub."""
    columns: list[str]
    """The keys that any row has."""
    all_strings: bool = False
    """Every value is a string, as in CSV: a missing one is empty, and a list is spelled in JSON."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def __getitem__(self, index: int) -> Row: ...

    @abstractmethod
    def location(self, index: int) -> str:
        """`file:line`. What has no lines counts its rows from 1."""

    @property
    @abstractmethod
    def fingerprint(self) -> str:
        """Of the rows' content and order, and not of how they are stored."""

    def __iter__(self) -> Iterator[Row]:
        return (self[index] for index in range(len(self)))


def fingerprinted(row: Row) -> bytes:
    return ascii(row).encode()


class SpooledRows(Rows):
    """Files read once, into a temporary file with an index: memory holds 16 bytes a row.

    So a shuffle costs the same in every format, and editing a file cannot disturb a run that has opened it.
    """

    def __init__(
        self, name: str, files: list[Path], read: Callable[[Path], Iterator[tuple[int, Row]]], *, all_strings: bool
    ) -> None:
        self.name, self.all_strings, self._files = name, all_strings, files
        self.folder = Path(name) if Path(name).is_dir() else Path(name).parent
        self._file_starts: list[int] = []
        self._lines, self._offsets = array("Q"), array("Q", [0])
        columns: dict[str, None] = {}
        digest = hashlib.sha256()
        try:
            # The file has no name: nothing else can write what is unpickled, and it goes when the process does.
            with tempfile.TemporaryFile() as spool:
                for path in files:
                    self._file_starts.append(len(self))
                    for line, row in read(path):
                        self._lines.append(line)
                        self._offsets.append(self._offsets[-1] + spool.write(pickle.dumps(row)))
                        columns |= dict.fromkeys(row)
                        digest.update(fingerprinted(row))
                self._descriptor = os.dup(spool.fileno())
        except OSError as error:
            raise UserError(
                f"{name}: could not copy its rows to {tempfile.gettempdir()} ({error.strerror}). "
                "Set TMPDIR to a folder with room for them."
            ) from None
        weakref.finalize(self, os.close, self._descriptor)
        self.columns, self._fingerprint = list(columns), digest.hexdigest()

    def __len__(self) -> int:
        return len(self._lines)

    def __getitem__(self, index: int) -> Row:
        index = range(len(self))[index]
        start, end = self._offsets[index], self._offsets[index + 1]
        return pickle.loads(os.pread(self._descriptor, end - start, start))

    def location(self, index: int) -> str:
        index = range(len(self))[index]
        return f"{self._files[bisect_right(self._file_starts, index) - 1]}:{self._lines[index]}"

    @property
    def fingerprint(self) -> str:
        return self._fingerprint
