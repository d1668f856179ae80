"""`Rows`, the table that every dataset is opened as, and `SpooledRows`, its implementation for local files.

`load.open_rows` creates these tables. Hub datasets have their own implementation, in `readers/hub_datasets.py`.
"""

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

FileReader = Callable[[Path], Iterator[tuple[int, Row]]]
"""A function that yields, for each row of a file, the line on which it starts and the row."""


class Rows(ABC):
    """A table of plain dicts, any of which can be read in constant time."""

    name: str
    """The table's name in error messages."""
    folder: Path | None
    """A path inside a row, such as an image's, is relative to this folder. It is None for a dataset on the hub."""
    columns: list[str]
    """Every key that at least one row has."""
    all_strings: bool = False
    """Whether every cell is a string, as in CSV. A missing value is then empty, and a list is JSON text."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def __getitem__(self, index: int) -> Row: ...

    def __iter__(self) -> Iterator[Row]:
        return (self[index] for index in range(len(self)))

    @abstractmethod
    def location(self, index: int) -> str:
        """Return where a row is, as `file:line`. In a format without lines, the number counts rows from 1."""

    @property
    @abstractmethod
    def fingerprint(self) -> str:
        """Return a hash of the rows' content and order, which does not depend on how they are stored."""

    def _absolute_index(self, index: int) -> int:
        """Resolve a negative index as a list does, and raise `IndexError` for one that is out of range."""
        return range(len(self))[index]


def fingerprint_bytes(row: Row) -> bytes:
    """Return what a row adds to its table's fingerprint. Checkpoints store fingerprints, so this must not change."""
    return ascii(row).encode()


class SpooledRows(Rows):
    """The rows of local files, read once and copied to a temporary file, the *spool*.

    Memory holds only an index of 16 bytes for each row. So shuffling costs the same in every format, and editing a file
    cannot disturb a run that has opened it.
    """

    def __init__(self, name: str, files: list[Path], read: FileReader, *, all_strings: bool) -> None:
        self.name = name
        self.folder = Path(name) if Path(name).is_dir() else Path(name).parent
        self.all_strings = all_strings
        self._files = files
        self._first_row_of_file: list[int] = []
        self._lines = array("Q")
        self._offsets = array("Q", [0])  # Row i lies between offsets i and i + 1 of the spool.

        columns: dict[str, None] = {}
        digest = hashlib.sha256()
        try:
            # The spool has no name, so nothing else can write what is unpickled, and it vanishes with the process.
            with tempfile.TemporaryFile() as spool:
                for path in files:
                    self._first_row_of_file.append(len(self))
                    for line, row in read(path):
                        size = spool.write(pickle.dumps(row))
                        self._lines.append(line)
                        self._offsets.append(self._offsets[-1] + size)
                        columns |= dict.fromkeys(row)
                        digest.update(fingerprint_bytes(row))
                self._descriptor = os.dup(spool.fileno())
        except OSError as error:
            raise UserError(
                f"{name}: its rows could not be copied to {tempfile.gettempdir()} ({error.strerror}). "
                "Set TMPDIR to a folder with room for them."
            ) from None
        weakref.finalize(self, os.close, self._descriptor)
        self.columns = list(columns)
        self._fingerprint = digest.hexdigest()

    def __len__(self) -> int:
        return len(self._lines)

    def __getitem__(self, index: int) -> Row:
        index = self._absolute_index(index)
        start = self._offsets[index]
        size = self._offsets[index + 1] - start
        # `pread` does not move the file position, so threads and forked processes can share the descriptor.
        return pickle.loads(os.pread(self._descriptor, size, start))

    def location(self, index: int) -> str:
        index = self._absolute_index(index)
        file = self._files[bisect_right(self._first_row_of_file, index) - 1]
        return f"{file}:{self._lines[index]}"

    @property
    def fingerprint(self) -> str:
        return self._fingerprint
