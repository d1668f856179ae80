"""Checks the paths that a session is asked to write to, so that a save or an export never destroys a user's files."""

import os
from collections.abc import Iterable
from pathlib import Path

from ramet.checkpoint.folder import STATE_FILE, files_under, read_state, run_of_checkpoint
from ramet.errors import UserError


def check_save_destination(folder: Path, in_use: Iterable[Path]) -> None:
    """Allow a new or empty folder, or an earlier save to replace. `in_use` are the folders that the model came from."""
    _check_writable(folder)
    if _is_new_or_empty(folder):
        return
    if not (folder / STATE_FILE).is_file():
        raise UserError(f"{folder} exists, and is neither an empty folder nor an earlier save. Give another path.")
    run = run_of_checkpoint(folder)
    if run and (run / "run.json").exists():
        raise UserError(f"{folder} is a checkpoint of the run {run}, so it is not replaced. Give another path.")
    if folder in {path.resolve() for path in in_use}:
        raise UserError(f"This session's model was loaded from {folder}, and still needs it. Give another path.")
    saved_files = {folder / name for name in [STATE_FILE, *read_state(folder)["files"]]}
    for file in files_under(folder):
        if file not in saved_files:
            raise UserError(f"Replacing the save in {folder} would delete {file}. Move that, or give another path.")


def check_export_destination(folder: Path) -> None:
    """Allow a new or empty folder."""
    _check_writable(folder)
    if not _is_new_or_empty(folder):
        raise UserError(f"{folder} exists and is not an empty folder. Give another path, or remove it.")


def _is_new_or_empty(folder: Path) -> bool:
    return not folder.exists() or (folder.is_dir() and not any(folder.iterdir()))


def _check_writable(folder: Path) -> None:
    # The folder is written under another name and then renamed, which would leave a shell in a deleted directory.
    if folder.resolve() == Path.cwd():
        raise UserError("The destination cannot be the working directory. Name a folder in it.")
    parent = next((parent for parent in folder.absolute().parents if parent.exists()), folder)
    if parent.is_file():
        raise UserError(f"{folder} cannot be made, since {parent} is a file.")
    if not os.access(parent, os.W_OK):
        raise UserError(f"{folder} cannot be made, since {parent} is not writable.")
