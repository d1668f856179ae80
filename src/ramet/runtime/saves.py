"""Writes and verifies the folder of a session's `save`, which holds the workers' files and the caller's state."""

import asyncio
import json
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ramet.checkpoint.folder import STATE_FILE, manifest, verified_state, write_state
from ramet.errors import UserError
from ramet.files.durable import commit_draft_folder, new_draft_folder
from ramet.runtime.worker_group import WorkerGroup

RESERVED_STATE_KEYS = ("format", "files", "checksums", "own_checksum")
"""A checkpoint's `state.json` holds these beside the caller's own state."""
OPEN_IT_INSTEAD = "To start from its weights, open a session with it as model.name."


def checked_state(state: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of the caller's state, as it will be read back."""
    for key in RESERVED_STATE_KEYS:
        if key in state:
            raise UserError(f"The state of a save cannot have the key {key!r}, which ramet uses. Rename it.")
    try:
        return json.loads(json.dumps(dict(state)))
    except (TypeError, ValueError) as error:
        raise UserError(f"The state of a save must be plain JSON: {error}.") from None


async def write_checkpoint(
    workers: WorkerGroup, folder: Path, state: dict[str, Any], on_copied: Callable[[], None] | None
) -> None:
    """Write a checkpoint under another name, and rename it to `folder` once it is whole."""
    draft = new_draft_folder(folder)
    try:
        checksums = await workers.write_checkpoint(draft, on_copied)
        await asyncio.to_thread(lambda: write_state(draft, state | manifest(draft, checksums)))
        await asyncio.to_thread(commit_draft_folder, draft, folder)
    except Exception:
        await asyncio.to_thread(shutil.rmtree, draft, ignore_errors=True)
        raise


def verified_checkpoint(folder: Path) -> dict[str, Any]:
    """Return the state of a checkpoint, and refuse a folder that is damaged or is no checkpoint."""
    if not (folder / STATE_FILE).is_file():
        is_model = (folder / "config.json").is_file() and not (folder / "run.json").exists()
        hint = f" {OPEN_IT_INSTEAD}" if is_model else ""
        raise UserError(f"{folder} is not a checkpoint, such as session.save writes.{hint}")
    return verified_state(folder)
