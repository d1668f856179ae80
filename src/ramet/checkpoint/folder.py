"""One checkpoint folder: sealing it, verifying it, finding it in a run directory, and removing it.

A checkpoint holds `tensors/` (the weights and optimizer state), `base/` (the model's config and tokenizer) and
`state.json`. Once the trainer has written the first two, the folder is sealed with

    write_state(folder, state | manifest(folder, known_checksums))

The manifest lists the size and checksum of every file, and `state.json` carries a checksum of itself. So any damage is
found, and named, before a checkpoint is loaded. Sealing and verifying work on any path.
"""

import json
import os
import re
import zlib
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from ramet.errors import UserError
from ramet.files.durable import checksum, link_or_copy, remove_folder, write_text_atomically

FORMAT = 2
"""The version of the on-disk format that this release writes, both for checkpoints and for run directories."""
READABLE_FORMATS = (1, 2)

STATE_FILE = "state.json"
CheckpointState = dict[str, Any]
"""The content of `state.json`: the manifest, and whatever the caller needs to resume, such as the step."""


# Sealing and verifying


def manifest(checkpoint: Path, known: Mapping[str, int]) -> CheckpointState:
    """Return the fields of `state.json` that give the format, and the size and checksum of each file in the folder.

    `known` has the checksums that the writers have already computed, by relative path. Those files are not read again.
    """
    sizes = {}
    checksums = {}
    for file in checkpoint.rglob("*"):
        if file.is_file():
            name = str(file.relative_to(checkpoint))
            sizes[name] = file.stat().st_size
            checksums[name] = known[name] if name in known else checksum(file)
    return {"format": FORMAT, "files": sizes, "checksums": checksums}


def write_state(checkpoint: Path, state: CheckpointState) -> None:
    """Write `state.json` atomically, with a checksum of its own content."""
    sealed = state | {"own_checksum": _state_checksum(state)}
    # The JSON is kept in ASCII, since UTF-8 could not hold a lone surrogate in one of its strings.
    write_text_atomically(checkpoint / STATE_FILE, json.dumps(sealed, indent=2) + "\n")


def read_state(checkpoint: Path) -> CheckpointState:
    """Return the content of `state.json`, after a quick check that every file exists and has the right size.

    Raises `UserError` if the checkpoint is damaged, or has a format that this release cannot read.
    """
    try:
        state = json.loads((checkpoint / STATE_FILE).read_bytes())
        stored_checksum = state.pop("own_checksum", None)
        if stored_checksum not in (None, _state_checksum(state)):
            raise ValueError("it has changed since it was written")
        sizes = dict(state["files"])
        stored_format = state["format"]
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        reason = getattr(error, "strerror", error)
        raise _damage_error(checkpoint, f"{STATE_FILE} cannot be read ({reason})") from None
    check_format(checkpoint, stored_format)
    for name, size in sizes.items():
        file = checkpoint / name
        if not file.is_file():
            raise _damage_error(checkpoint, f"{name} is missing")
        if file.stat().st_size != size:
            raise _damage_error(checkpoint, f"{name} does not have the size that was written")
    return state


def verified_state(checkpoint: Path) -> CheckpointState:
    """Return the same as `read_state`, after also reading every file and comparing its checksum."""
    state = read_state(checkpoint)

    def verify(name: str) -> None:
        try:
            actual = checksum(checkpoint / name)
        except OSError as error:
            raise _damage_error(checkpoint, f"{name} cannot be read ({error.strerror})") from None
        if actual != state["checksums"][name]:
            raise _damage_error(checkpoint, f"{name} does not have the content that was written")

    with ThreadPoolExecutor() as threads:
        list(threads.map(verify, state.get("checksums", ())))
    return state


def check_format(folder: Path, stored_format: Any) -> None:
    """Raise `UserError` if a checkpoint or a run directory has a format that this release cannot read."""
    if stored_format not in READABLE_FORMATS:
        raise UserError(
            f"{folder} has format {stored_format}, and this ramet reads up to format {FORMAT}. Upgrade ramet."
        )


def _state_checksum(state: CheckpointState) -> int:
    return zlib.crc32(json.dumps(state).encode())


def _damage_error(checkpoint: Path, problem: str) -> UserError:
    """Build the error for a damaged checkpoint. It offers the run's previous checkpoint, if there is one."""
    run = run_of_checkpoint(checkpoint)
    checkpoints = list_checkpoints(run) if run else {}
    damaged_step = next((step for step, folder in checkpoints.items() if folder == checkpoint), 0)
    previous_step = max((step for step in checkpoints if step < damaged_step), default=None)
    if previous_step:
        advice = f"To go back to the previous one, {checkpoints[previous_step]}, use: --resume {previous_step}"
    else:
        advice = "There is no earlier checkpoint to go back to."
    return UserError(f"The checkpoint {checkpoint} is damaged: {problem}.\n{advice}")


# Finding the checkpoints of a run, which lie in `<run>/checkpoints/step_<N>/`


def checkpoint_path(run: Path, step: int) -> Path:
    """Return where a run keeps the checkpoint of a step, whether or not it exists."""
    return run / "checkpoints" / f"step_{step}"


def run_of_checkpoint(checkpoint: Path) -> Path | None:
    """Return the run directory that a checkpoint lies in, or None if it lies somewhere else."""
    return checkpoint.parents[1] if checkpoint.parent.name == "checkpoints" else None


def list_checkpoints(run: Path) -> dict[int, Path]:
    """Return a run's checkpoints by step, from the earliest to the latest."""
    steps = []
    for folder in run.glob("checkpoints/step_*"):
        match = re.fullmatch(r"step_(\d+)", folder.name)
        if match:
            steps.append(int(match[1]))
    return {step: checkpoint_path(run, step) for step in sorted(steps)}


def latest_checkpoint(run: Path) -> tuple[Path, CheckpointState] | tuple[None, None]:
    """Return a run's latest checkpoint and its verified state, or `(None, None)` if the run has no checkpoint."""
    checkpoints = list_checkpoints(run)
    if not checkpoints:
        return None, None
    latest = checkpoints[max(checkpoints)]
    return latest, verified_state(latest)


# Removing a checkpoint without removing a file of the user's


def remove_checkpoint(checkpoint: Path, run: Path) -> None:
    """Remove a checkpoint. Any file that the user has added to it moves to the run's `superseded/`."""
    written_by_ramet = set(checkpoint_files(checkpoint))
    for file in files_under(checkpoint):
        if file not in written_by_ramet:
            preserve_file(file, run / "superseded" / file.relative_to(checkpoint.parent))
    remove_folder(checkpoint)


def checkpoint_files(checkpoint: Path) -> list[Path]:
    """List the files in a checkpoint that ramet wrote.

    The manifest says which they are. If it cannot be read, they are recognised by their folders.
    """
    patterns = [STATE_FILE, "tensors/*", "base/*"]
    with suppress(OSError, ValueError, KeyError, TypeError):
        state = json.loads((checkpoint / STATE_FILE).read_bytes())
        patterns = [STATE_FILE, *state["files"]]

    def is_listed(file: Path) -> bool:
        name = str(file.relative_to(checkpoint))
        return any(fnmatchcase(name, pattern) for pattern in patterns)

    return [file for file in files_under(checkpoint) if is_listed(file)]


def files_under(folder: Path) -> list[Path]:
    """List the files at any depth. A symbolic link counts as a file, and is not followed."""
    return [path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir()]


def preserve_file(file: Path, target: Path) -> None:
    """Link or copy a file to `target`. If that name is taken, use `target.1`, `target.2` and so on."""
    target.parent.mkdir(parents=True, exist_ok=True)
    free_name = target
    number = 0
    while os.path.lexists(free_name):
        number += 1
        free_name = Path(f"{target}.{number}")
    link_or_copy(file, free_name)
