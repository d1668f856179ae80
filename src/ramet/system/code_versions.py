"""Tracks which version of each of the user's Python files a run has loaded, so that the run never mixes two.

Workers are started and replaced throughout a run. If the user edits their environment meanwhile, a new worker would run
other code than the rest. So every process takes a digest of each user file as it executes it, and that digest is the
file's version. Workers report theirs to the launcher, which compares them. The versions are also stored with the run,
so that a resume can warn about edits.

A user file is any Python file except those of the standard library, of ramet, and of installed packages that the config
does not name. The state is global to the process, as the audit hook that feeds it is.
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
_RAMET_AND_STDLIB = (str(Path(__file__).parents[1]) + "/", os.path.dirname(os.__file__) + "/")
_FILE_TIME_LAG_SECONDS = 0.05
"""The timestamps of files lag behind `time.time` by up to a tick of the kernel."""


class LoadedFile(NamedTuple):
    """A user file that a process has executed."""

    path: str
    digest: str
    recent: bool
    """Whether the file was written after the worker had loaded its environment.

    Such a file is either an edit or an episode's own output, such as a program that the model wrote.
    """


_is_tracking = False
_named_packages: set[str] = set()
_environment_loaded_at: float | None = None
_loaded_here: Versions = {}
_unreported: dict[str, LoadedFile] = {}
_loaded_by_workers: Versions = {}


def start_tracking(module: str = "") -> None:
    """From now on, record the user files that this process executes.

    The package of `module` counts as the user's code, even if it is installed.
    """
    global _is_tracking
    _named_packages.add(module.partition(".")[0])
    if not _is_tracking:
        _is_tracking = True
        # Unlike an import hook, an audit hook also sees `runpy` and files that are loaded by path.
        sys.addaudithook(_on_audit_event)


# These two functions are called in a worker.


def mark_environment_loaded() -> None:
    """Record that the worker has loaded its environment. Files that are written from now on count as `recent`."""
    global _environment_loaded_at
    _environment_loaded_at = time.time() - _FILE_TIME_LAG_SECONDS


def take_unreported() -> list[LoadedFile]:
    """Return the files that the worker has loaded since the last call."""
    return [_unreported.pop(path) for path in list(_unreported)]


# The remaining public functions are called in the launcher.


def begin_run() -> None:
    """Forget the workers of an earlier run in this process. A notebook may start several runs."""
    _loaded_by_workers.clear()


def register_worker_file(file: LoadedFile) -> bool:
    """Record that a worker has loaded a file. Return False if the run has already used another version of it."""
    if not file.recent:
        _loaded_by_workers.setdefault(file.path, file.digest)
    return _loaded_by_workers.get(file.path, file.digest) == file.digest


def edited_since(versions: Versions) -> list[str]:
    """Return the files that no longer have the given versions on disk."""
    return [path for path, digest in versions.items() if _digest(path) != digest]


def loaded_versions() -> Versions:
    """Return the versions that the launcher and its workers have loaded, to be stored for a later resume."""
    return _loaded_here | _loaded_by_workers


def warn_about_edits(earlier: Mapping[str, str] | None) -> None:
    """On a resume, warn about files that have changed since `loaded_versions` returned `earlier`."""
    edited = [path for path, digest in (earlier or {}).items() if _digest(path) not in (digest, None)]
    if edited:
        logger.warning(
            "This run goes on with edited code. What it has done so far came from an earlier version of: %s",
            ", ".join(edited),
        )


def _on_audit_event(event: str, arguments: tuple[Any, ...]) -> None:
    """Record the file behind an `exec` event, which Python raises for every module that it runs."""
    if event != "exec":
        return
    name = getattr(arguments[0], "co_filename", "")
    if not name.endswith(".py") or not _is_user_file(name):
        return
    try:
        path = os.path.abspath(name)
        recent = _environment_loaded_at is not None and os.path.getctime(path) >= _environment_loaded_at
    except OSError:  # Code that was compiled from a string may bear the name of no file.
        return
    digest = _digest(path)
    if digest:
        _unreported[path] = LoadedFile(path, digest, recent)
        if not recent:
            _loaded_here[path] = digest


def _is_user_file(file: str) -> bool:
    for folder in _PACKAGE_FOLDERS:
        if folder in file:
            path_in_folder = file.rpartition(folder)[2]
            package = path_in_folder.partition("/")[0].removesuffix(".py")
            return package != "ramet" and package in _named_packages
    return not file.startswith(_RAMET_AND_STDLIB)


def _digest(file: str) -> str | None:
    """Return the version of a file, or None if it cannot be read."""
    try:
        return hashlib.sha256(Path(file).read_bytes()).hexdigest()[:16]
    except OSError:
        return None
