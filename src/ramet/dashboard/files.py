"""The only way in which the dashboard opens a file: one that is plain, and inside the folder that it serves."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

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
