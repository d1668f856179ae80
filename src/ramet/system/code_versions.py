"""Which version of each of the user's Python files a run has loaded, so that it never mixes two.

A version is a digest of the file, taken as the file is executed.
The user's files are all but those of Python, of ramet, and of installed packages that the config does not name.
"""

import hashlib
import logging
import os
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

logger = logging.getLogger(__name__)

Versions = dict[str, str]
"""The digest of each file, by its absolute path."""

_PACKAGE_FOLDERS = ("/site-packages/", "/dist-packages/")
_NOT_THE_USERS = (str(Path(__file__).parents[1]) + "/", os.path.dirname(os.__file__) + "/")


class LoadedFile(NamedTuple):
    path: str
    digest: str
    recent: bool
    """It was written after its worker had loaded: it is an edit, or else an episode's own work."""


_watching = False
_named_packages: set[str] = set()
_settled_at: float | None = None
_loaded_here: Versions = {}
_unreported: dict[str, LoadedFile] = {}
_loaded_by_workers: Versions = {}


def start_tracking(module: str = "") -> None:
    """From now on, note the user's files that this process executes. `module`'s package counts even if installed."""
    global _watching
    _named_packages.add(module.partition(".")[0])
    if not _watching:
        _watching = True
        sys.addaudithook(_on_event)  # Unlike an import hook, it also sees `runpy` and files that are loaded by path.


def mark_environment_loaded() -> None:
    """In a worker: note that its environment has loaded."""
    global _settled_at
    _settled_at = time.time() - 0.05  # The times of files lag by a tick of the kernel.


def take_unreported() -> list[LoadedFile]:
    """In a worker: return the files that it has loaded since it was last asked."""
    return [_unreported.pop(path) for path in list(_unreported)]


def begin_run() -> None:
    """Forget the workers of an earlier run in this process, as in a notebook."""
    _loaded_by_workers.clear()


def register_worker_file(file: LoadedFile) -> bool:
    """Note that a worker has loaded this file. Return False if the run has already used another version of it."""
    if not file.recent:
        _loaded_by_workers.setdefault(file.path, file.digest)
    return _loaded_by_workers.get(file.path, file.digest) == file.digest


def edited_since(versions: Versions) -> list[str]:
    """Return the files of which a new worker would not find these versions."""
    return [path for path, digest in versions.items() if _digest(path) != digest]


def loaded_versions() -> Versions:
    """Return the versions that the run has loaded, in the launcher and in its workers, for a resume to compare."""
    return _loaded_here | _loaded_by_workers


def warn_about_edits(earlier: Mapping[str, str] | None) -> None:
    """On a resume, name the files that differ from those that `loaded_versions` gave before."""
    if edited := [file for file, digest in (earlier or {}).items() if _digest(file) not in (digest, None)]:
        logger.warning(
            "This run goes on with edited code. What it has done so far came from an earlier version of: %s",
            ", ".join(edited),
        )


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event != "exec":
        return
    name = getattr(arguments[0], "co_filename", "")
    if not name.endswith(".py") or not _is_the_users(name):
        return
    try:
        path = os.path.abspath(name)
        recent = _settled_at is not None and os.path.getctime(path) >= _settled_at
    except OSError:  # Code that was compiled from a string may bear any name.
        return
    if digest := _digest(path):
        _unreported[path] = LoadedFile(path, digest, recent)
        if not recent:
            _loaded_here[path] = digest


def _is_the_users(file: str) -> bool:
    for folder in _PACKAGE_FOLDERS:
        if folder in file:
            package = file.rpartition(folder)[2].partition("/")[0].removesuffix(".py")
            return package != "ramet" and package in _named_packages
    return not file.startswith(_NOT_THE_USERS)


def _digest(file: str) -> str | None:
    try:
        return hashlib.sha256(Path(file).read_bytes()).hexdigest()[:16]
    except OSError:
        return None
