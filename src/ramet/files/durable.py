"""Writes and removes files and folders atomically, so that a crash or a power cut never leaves half of one.

New content is written to a *draft*, which is a hidden sibling named `.<name>.draft`. The draft is flushed to disk and
then renamed. A folder is removed by first renaming it to `.<name>.removed`. A process that is killed can leave these
hidden names behind, and `is_leftover` recognizes them. Checkpoints, exports and the run directory rely on all this.
"""

import json
import os
import shutil
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

_CHECKSUM_BLOCK_BYTES = 2**22


def draft_path(path: Path) -> Path:
    """Return the hidden path at which a new version of `path` is written."""
    return path.with_name(f".{path.name}.draft")


def is_leftover(path: Path) -> bool:
    """Tell whether `path` was left behind by a write or a removal that was interrupted."""
    return path.name.startswith(".") and path.suffix in (".draft", ".removed")


def write_json(file: Path, value: Any) -> None:
    """Write `value` to `file` atomically, as indented JSON."""
    write_text_atomically(file, json.dumps(value, indent=2, ensure_ascii=False) + "\n")


def write_text_atomically(file: Path, text: str, durable: bool = True) -> None:
    """Replace the content of `file` in one step.

    With `durable=False` the text is not flushed to disk. Readers still never see half of it, but a power cut may
    leave the file incomplete.
    """
    draft = draft_path(file)
    try:
        draft.write_text(text, encoding="utf-8", errors="replace")
        if durable:
            fsync_path(draft)
        draft.replace(file)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def atomic_folder(folder: Path) -> Iterator[Path]:
    """Yield an empty draft folder, which replaces `folder` if the block succeeds."""
    draft = new_draft_folder(folder)
    try:
        yield draft
        commit_draft_folder(draft, folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def new_draft_folder(folder: Path) -> Path:
    """Create an empty draft of `folder`, in place of any earlier draft, and return its path."""
    draft = draft_path(folder)
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    return draft


def commit_draft_folder(draft: Path, folder: Path) -> None:
    """Flush `draft` to disk and rename it to `folder`, replacing any folder of that name."""
    for path in [*draft.rglob("*"), draft]:
        fsync_path(path)
    replaced = _rename_for_removal(folder)
    draft.rename(folder)
    fsync_path(folder.parent)
    if replaced:
        shutil.rmtree(replaced)


def remove_folder(folder: Path) -> None:
    """Remove `folder` if it exists. It is renamed first, so that a half-deleted folder never has the original name."""
    renamed = _rename_for_removal(folder)
    if renamed:
        shutil.rmtree(renamed)


def _rename_for_removal(folder: Path) -> Path | None:
    """Give `folder` a hidden name, and return the new path. Return None if the folder does not exist."""
    hidden = folder.with_name(f".{folder.name}.removed")
    shutil.rmtree(hidden, ignore_errors=True)
    return folder.rename(hidden) if folder.exists() else None


def link_or_copy(source: str | Path, target: str | Path) -> None:
    """Make `target` a hard link to `source`, or a copy where the file system cannot link them."""
    try:
        os.link(source, target, follow_symlinks=False)
    except OSError:
        shutil.copy2(source, target, follow_symlinks=False)


def fsync_path(path: Path) -> None:
    """Flush a file, or a folder's list of entries, to disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def checksum(file: Path) -> int:
    """Return the CRC-32 of a file. It detects damage as fast as a disk can read, but does not detect forgery."""
    crc = 0
    with file.open("rb") as stream:
        while block := stream.read(_CHECKSUM_BLOCK_BYTES):
            crc = zlib.crc32(block, crc)
    return crc
