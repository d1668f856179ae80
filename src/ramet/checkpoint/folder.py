"""Finding checkpoints, and knowing a whole one: `state.json` has every file's size and checksum, and its own."""

import json
import os
import re
import zlib
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from fnmatch import fnmatchcase
from itertools import count
from pathlib import Path
from typing import Any

from ramet.errors import UserError
from ramet.files.durable import (
    checksum,
    link_or_copy,
    remove_folder,
    write_text_atomically,
)

STATE_FILE = "state.json"
CheckpointState = dict[str, Any]


def checkpoint_path(run: Path, step: int) -> Path:
    return run / "checkpoints" / f"step_{step}"


def run_of_checkpoint(checkpoint: Path) -> Path | None:
    return checkpoint.parents[1] if checkpoint.parent.name == "checkpoints" else None


def list_checkpoints(run: Path) -> dict[int, Path]:
    """By step, in order."""
    matches = (re.fullmatch(r"step_(\d+)", path.name) for path in run.glob("checkpoints/step_*"))
    return {step: checkpoint_path(run, step) for step in sorted(int(match[1]) for match in matches if match)}


def latest_checkpoint(run: Path) -> tuple[Path, CheckpointState] | tuple[None, None]:
    checkpoints = list(list_checkpoints(run).values())
    return (checkpoints[-1], verified_state(checkpoints[-1])) if checkpoints else (None, None)


def manifest(checkpoint: Path, known: Mapping[str, int]) -> CheckpointState:
    """`known` are the checksums that the writers have taken themselves."""
    sizes = {str(file.relative_to(checkpoint)): file.stat().st_size for file in checkpoint.rglob("*") if file.is_file()}
    sums = {name: known[name] if name in known else checksum(checkpoint / name) for name in sizes}
    return {"format": FORMAT, "files": sizes, "checksums": sums}


def write_state(checkpoint: Path, state: CheckpointState) -> None:
    # In ASCII, which holds even a lone surrogate as it is.
    write_text_atomically(
        checkpoint / STATE_FILE, json.dumps(state | {"own_checksum": _checksum_of(state)}, indent=2) + "\n"
    )


def read_state(checkpoint: Path) -> CheckpointState:
    """Also checks that every file is there, at its size."""
    try:
        state = json.loads((checkpoint / STATE_FILE).read_bytes())
        if state.pop("own_checksum", None) not in (None, _checksum_of(state)):
            raise ValueError("it is not as it was written")
        sizes, written_in = dict(state["files"]), state["format"]
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise _damaged(checkpoint, f"{STATE_FILE} cannot be read ({getattr(error, 'strerror', error)})") from None
    check_format(checkpoint, written_in)
    for name, size in sizes.items():
        if not (checkpoint / name).is_file():
            raise _damaged(checkpoint, f"{name} is missing")
        if (checkpoint / name).stat().st_size != size:
            raise _damaged(checkpoint, f"{name} does not have the size that was written")
    return state


def verified_state(checkpoint: Path) -> CheckpointState:
    """Also reads every byte."""

    def verify(name: str) -> None:
        try:
            if checksum(checkpoint / name) != state["checksums"][name]:
                raise _damaged(checkpoint, f"{name} does not have the content that was written")
        except OSError as error:
            raise _damaged(checkpoint, f"{name} cannot be read ({error.strerror})") from None

    state = read_state(checkpoint)
    with ThreadPoolExecutor() as threads:
        list(threads.map(verify, state.get("checksums", ())))
    return state


def _checksum_of(state: CheckpointState) -> int:
    return zlib.crc32(json.dumps(state).encode())


def _damaged(checkpoint: Path, how: str) -> UserError:
    all_ = list_checkpoints(run) if (run := run_of_checkpoint(checkpoint)) else {}
    own = next((step for step, folder in all_.items() if folder == checkpoint), 0)
    before = max((step for step in all_ if step < own), default=None)
    offer = f"The one before is {all_[before]}. Its run goes on from there with: --resume {before}" if before else ""
    return UserError(f"The checkpoint {checkpoint} is damaged: {how}.\n{offer or 'There is none before it.'}")


FORMAT = 2
READABLE_FORMATS = (1, 2)


def check_format(folder: Path, written_in: Any) -> None:
    if written_in not in READABLE_FORMATS:
        raise UserError(f"{folder} has format {written_in}, and this ramet reads up to format {FORMAT}. Upgrade ramet.")


def files_under(folder: Path) -> list[Path]:
    """List the files at any depth. A link counts as a file, and is not followed."""
    return [path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir()]


def remove_checkpoint(checkpoint: Path, run: Path) -> None:
    """Remove a checkpoint. Files that the user added to it move to `superseded/`."""
    own = set(_checkpoint_files(checkpoint))
    for file in files_under(checkpoint):
        if file not in own:
            keep_as(file, run / "superseded" / file.relative_to(checkpoint.parent))
    remove_folder(checkpoint)


def keep_as(file: Path, target: Path) -> None:
    """Make a user's file appear at `target` too, or at `target.1` and so on if that name is taken."""
    target.parent.mkdir(parents=True, exist_ok=True)
    names = (Path(f"{target}.{number}") if number else target for number in count())
    link_or_copy(file, next(name for name in names if not os.path.lexists(name)))


def _checkpoint_files(checkpoint: Path) -> list[Path]:
    """The checkpoint's own list says which they are. Where that is damaged, they are known by their folders."""
    names = [STATE_FILE, "tensors/*", "base/*"]
    with suppress(OSError, ValueError, KeyError, TypeError):
        names = [STATE_FILE, *json.loads((checkpoint / STATE_FILE).read_bytes())["files"]]
    files = files_under(checkpoint)
    return [file for file in files if any(fnmatchcase(str(file.relative_to(checkpoint)), name) for name in names)]
