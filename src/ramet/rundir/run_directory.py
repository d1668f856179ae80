"""A run's folder: who may write to it, and what it says about itself."""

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
from pathlib import Path
from typing import Any, Literal

from ramet.checkpoint.folder import FORMAT, check_format
from ramet.errors import UserError
from ramet.files.durable import is_leftover, write_json
from ramet.redaction import redact, without_secrets

logger = logging.getLogger(__name__)

Status = Literal["running", "done", "stopped", "failed"]


def read_run(folder: Path) -> dict[str, Any] | None:
    """The content of `run.json`, or None if the folder is not a run directory."""
    try:
        run = json.loads((folder / "run.json").read_text(encoding="utf-8"))
    except (OSError, ValueError):
        return None
    if not isinstance(run, dict) or not {"format", "kind", "status", "versions"} <= run.keys():
        return None
    check_format(folder, run["format"])
    return run


def first_format(record: dict[str, Any]) -> int:
    """Return the format in which a run was started, from its `run.json` or a checkpoint's `state.json`."""
    return record.get("first_format", record["format"])


def check_destination(folder: Path, kind: str, resume: bool, clean: bool) -> None:
    if resume and clean:
        raise UserError("--resume goes on with a run and --clean deletes it. Give one of them.")
    if not folder.exists() or (folder.is_dir() and all(map(is_leftover, folder.iterdir()))):
        return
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
    """A new folder, which a run that starts in the same second cannot also get."""
    folder, number = parent / stem, 1
    while True:
        try:
            folder.mkdir(parents=True)
            return folder
        except OSError as error:
            if not folder.exists():
                raise UserError(f"The run directory {folder} cannot be made: {error.strerror}.") from None
            folder = parent / f"{stem}-{(number := number + 1)}"


class RunDirectory:
    def __init__(
        self, path: Path, kind: str, slurm_job: str | None = None, queued: bool = False, afresh: bool = False
    ) -> None:
        """A run that is only `queued` makes no attempt yet. One that starts `afresh` ignores the `run.json` there."""
        from importlib.metadata import version  # which `--help` does without

        self.path = path
        earlier = {} if afresh else read_run(path) or {}
        attempt = earlier.get("attempt", 0) + (not queued)
        self.log_stem = path / "logs" / f"attempt-{attempt}"
        self.created: float = earlier.get("created", time.time())
        self.recorded = False
        """Whether this attempt has changed the metrics or episodes, beyond adding gauges."""
        self._run: dict[str, Any] = {
            "format": FORMAT,
            "first_format": first_format(earlier) if earlier else FORMAT,
            "kind": kind,
            "status": "running",
            "attempt": attempt,
            "created": self.created,
            "versions": {name: version(name) for name in ("ramet", "torch", "transformers")}
            | {"python": platform.python_version()},
            "command": [redact(argument) for argument in without_secrets(_without_the_heartbeat(sys.argv))],
            "slurm_job": slurm_job,
            "queued": queued,
            "origin": earlier.get("origin"),
            "paths": earlier.get("paths", []),
            "total": earlier.get("total"),
            "model_files": earlier.get("model_files"),
            "code": earlier.get("code"),
            "model_hashes": earlier.get("model_hashes"),
        }
        self.update(error=None)
        self.log_stem.parent.mkdir(exist_ok=True)

    @property
    def first_format(self) -> int:
        return first_format(self._run)

    def store_config(self, config: dict[str, Any]) -> None:
        """Write `config.json`. `run.json` first learns each path that it may name, to tell a move from an edit."""
        file = self.path / "config.json"
        paths = [*self._run["paths"], _named_path(config)]
        with suppress(OSError, ValueError, LookupError, TypeError):
            paths.append(_named_path(json.loads(file.read_bytes())))
        self.update(paths=sorted(set(paths)))
        write_json(file, config)

    def set_status(self, status: Status, error: str | None = None) -> None:
        """On a full disk, `run.json` is written over in place, within the block that it already has."""
        error = error and redact(error)
        try:
            self.update(status=status, error=error)
        except OSError:
            with suppress(OSError), (self.path / "run.json").open("r+b") as file:
                file.write(json.dumps(self._run | {"error": error and error[:500]}).encode())
                file.truncate()

    def update(self, **fields: Any) -> None:
        self._run |= fields
        write_json(self.path / "run.json", self._run)


def _named_path(config: dict[str, Any]) -> str:
    return os.path.join(config["output_dir"], config["run"]["name"])


def _without_the_heartbeat(command: list[str]) -> list[str]:
    def about_the_heartbeat(*arguments: str) -> bool:
        return any(argument.startswith("--heartbeat") for argument in arguments)

    return [
        re.sub(r"https?://\S+", "<secret>", argument) if about_the_heartbeat(before, argument) else argument
        for before, argument in zip(["", *command], command, strict=False)
    ]


@contextmanager
def lock_directory(folder: Path) -> Iterator[None]:
    """Keep other launchers out. The kernel drops the lock when we die, however that happens."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(folder, os.O_RDONLY)
    except OSError as error:
        raise UserError(f"The run directory {folder} cannot be made: {error.strerror}.") from None
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(f"Another ramet is running in {folder}.") from None
        except OSError:
            logger.warning("The file system of %s has no locks, so nothing keeps a second launcher out.", folder)
        yield
    finally:
        os.close(descriptor)
