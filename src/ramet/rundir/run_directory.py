"""Creates and locks a run directory, and maintains the two files that describe a run: `run.json` and `config.json`.

A run may be launched several times, as it is stopped and resumed. Each launch is an *attempt*, and has its own logs.
Before an attempt, the launcher calls `check_destination`, takes `lock_directory`, and opens a `RunDirectory`. Anything
that only reads a run starts with `read_run`.
"""

import fcntl
import json
import logging
import os
import platform
import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal

from ramet.checkpoint.folder import FORMAT, check_format
from ramet.errors import UserError
from ramet.files.durable import is_leftover, write_json
from ramet.redaction import redact, without_secrets

logger = logging.getLogger(__name__)

Status = Literal["running", "done", "stopped", "failed"]

_REQUIRED_KEYS = {"format", "kind", "status", "versions"}
"""A `run.json` that lacks one of these keys belongs to some other program."""
_MAX_ERROR_ON_A_FULL_DISK = 500
"""On a full disk, the error in `run.json` is cut to this many characters."""


def read_run(folder: Path) -> dict[str, Any] | None:
    """Return the content of `run.json`, or None if the folder is not a run directory."""
    try:
        run = json.loads((folder / "run.json").read_text(encoding="utf-8"))
    except (OSError, ValueError):
        return None
    if not isinstance(run, dict) or not run.keys() >= _REQUIRED_KEYS:
        return None
    check_format(folder, run["format"])
    return run


def first_format(record: dict[str, Any]) -> int:
    """Return the format in which a run was started, given its `run.json` or a checkpoint's `state.json`.

    A run keeps the config defaults of the release that started it, even after a later release has resumed it.
    """
    return record.get("first_format", record["format"])


def check_destination(folder: Path, kind: str, resume: bool, clean: bool) -> None:
    """Raise `UserError` unless the command `kind` (such as "rl") may write its run to `folder`."""
    if resume and clean:
        raise UserError("--resume goes on with a run and --clean deletes it. Give one of them.")
    if not folder.exists():
        return
    if folder.is_dir() and all(map(is_leftover, folder.iterdir())):
        return  # It is empty, but for what a kill left of an unfinished write.
    run = read_run(folder)
    if run is None:
        raise UserError(f"{folder} exists and is not a run directory, so ramet leaves it alone. Set another run.name.")
    if resume and run["kind"] != kind:
        raise UserError(f"{folder} is a run of `ramet {run['kind']}`, which `ramet {kind}` cannot resume.")
    if not (resume or clean):
        raise UserError(
            f"The run {folder} exists. Add --resume to go on, --clean to delete it, or set another run.name."
        )


def create_unique_directory(parent: Path, stem: str) -> Path:
    """Create and return `parent/stem`, or `parent/stem-2` and so on if that exists.

    Creating the folder is what claims the name, so two runs that start in the same second get different folders.
    """
    folder = parent / stem
    number = 1
    while True:
        try:
            folder.mkdir(parents=True)
            return folder
        except OSError as error:
            if not folder.exists():
                raise _cannot_create(folder, error) from None
        number += 1
        folder = parent / f"{stem}-{number}"


@contextmanager
def lock_directory(folder: Path) -> Iterator[None]:
    """Create the folder if need be, and keep other launchers out of it during the `with` block.

    The kernel releases the lock when this process ends, however it ends, so a lock is never left stale.
    """
    try:
        folder.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(folder, os.O_RDONLY)
    except OSError as error:
        raise _cannot_create(folder, error) from None
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(f"Another ramet is running in {folder}. Stop it first, or set another run.name.") from None
        except OSError:
            logger.warning("The file system of %s has no locks, so nothing keeps a second launcher out.", folder)
        yield
    finally:
        os.close(descriptor)


class RunDirectory:
    """A run directory that this process writes to. Opening one starts a new attempt, and rewrites `run.json`."""

    def __init__(
        self, path: Path, kind: str, slurm_job: str | None = None, queued: bool = False, afresh: bool = False
    ) -> None:
        """Open the existing folder `path` for the command `kind`.

        With `queued`, the folder is only prepared for a later launch, such as a Slurm job, and no attempt is counted.
        With `afresh`, nothing is carried over from a `run.json` that is already there.
        """
        previous = None if afresh else read_run(path)
        previous = previous or {}
        attempt = previous.get("attempt", 0)
        if not queued:
            attempt += 1

        self.path = path
        self.log_stem = path / "logs" / f"attempt-{attempt}"
        """The path of this attempt's logs, to which each process adds a suffix such as `.launcher.log`."""
        self.created: float = previous.get("created", time.time())
        """When the first attempt started, in Unix seconds."""
        self.recorded = False
        """Whether this attempt has changed the metrics or the episodes, other than by adding gauges."""
        self._fields: dict[str, Any] = {
            "format": FORMAT,
            "first_format": first_format(previous) if previous else FORMAT,
            "kind": kind,
            "status": "running",
            "attempt": attempt,
            "created": self.created,
            "versions": _library_versions(),
            "command": _redacted_command(),
            "slurm_job": slurm_job,
            "queued": queued,
            "origin": previous.get("origin"),
            "paths": previous.get("paths", []),
            "total": previous.get("total"),
            "model_files": previous.get("model_files"),
            "code": previous.get("code"),
            "model_hashes": previous.get("model_hashes"),
        }
        self.update(error=None)
        self.log_stem.parent.mkdir(exist_ok=True)

    @property
    def first_format(self) -> int:
        """The format in which the run was started."""
        return first_format(self._fields)

    def update(self, **fields: Any) -> None:
        """Set fields of `run.json`, and write the file atomically."""
        self._fields |= fields
        write_json(self.path / "run.json", self._fields)

    def set_status(self, status: Status, error: str | None = None) -> None:
        """Record the run's status, and the error that ended it. This works even on a full disk."""
        if error:
            error = redact(error)
        try:
            self.update(status=status, error=error)
        except OSError:
            # An atomic write needs a new file. Overwriting in place needs only the disk block that the file has.
            short_error = error[:_MAX_ERROR_ON_A_FULL_DISK] if error else error
            with suppress(OSError), (self.path / "run.json").open("r+b") as file:
                file.write(json.dumps(self._fields | {"error": short_error}).encode())
                file.truncate()

    def store_config(self, config: dict[str, Any]) -> None:
        """Write `config.json`, and list the run directory that it names among the `paths` of `run.json`.

        With that list, the config loader can tell a run directory that was moved from a `config.json` that was edited.
        The list is written first and covers the old config too, so it is right even after a kill between the writes.
        """
        file = self.path / "config.json"
        paths = {*self._fields["paths"], _configured_path(config)}
        with suppress(OSError, ValueError, LookupError, TypeError):
            paths.add(_configured_path(json.loads(file.read_bytes())))
        self.update(paths=sorted(paths))
        write_json(file, config)


def _cannot_create(folder: Path, error: OSError) -> UserError:
    return UserError(f"The run directory {folder} cannot be made: {error.strerror}.")


def _configured_path(config: dict[str, Any]) -> str:
    return os.path.join(config["output_dir"], config["run"]["name"])


def _library_versions() -> dict[str, str]:
    from importlib.metadata import version  # It is slow to import, and `--help` does not need it.

    versions = {name: version(name) for name in ("ramet", "torch", "transformers")}
    return versions | {"python": platform.python_version()}


def _redacted_command() -> list[str]:
    """Return this process's command line without secrets. The heartbeat's URL is one, although it looks ordinary."""
    command = []
    for previous, argument in pairwise(["", *sys.argv]):
        if previous.startswith("--heartbeat") or argument.startswith("--heartbeat"):
            command.append(re.sub(r"https?://\S+", "<secret>", argument))
        else:
            command.append(argument)
    return [redact(argument) for argument in without_secrets(command)]
