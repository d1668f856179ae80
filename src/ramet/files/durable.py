"""Writes that are whole or absent, even after a power cut."""

import json
import os
import shutil
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any


def write_json(file: Path, value: Any) -> None:
    write_text_atomically(file, json.dumps(value, indent=2, ensure_ascii=False) + "\n")


def write_text_atomically(file: Path, text: str, durable: bool = True) -> None:
    """If not `durable`, a reader still never sees half of it, though a power cut may leave that."""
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
    """Yield a draft folder, which replaces `folder` if the block succeeds."""
    draft = new_draft_folder(folder)
    try:
        yield draft
        commit_draft_folder(draft, folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def new_draft_folder(folder: Path) -> Path:
    shutil.rmtree(draft := draft_path(folder), ignore_errors=True)
    draft.mkdir(parents=True)
    return draft


def commit_draft_folder(draft: Path, folder: Path) -> None:
    for path in [*draft.rglob("*"), draft]:
        fsync_path(path)
    doomed = _doom(folder)
    draft.rename(folder)
    fsync_path(folder.parent)
    if doomed:
        shutil.rmtree(doomed)


def remove_folder(folder: Path) -> None:
    """Renames it first, so that a half-deleted folder never bears the name."""
    if doomed := _doom(folder):
        shutil.rmtree(doomed)


def _doom(folder: Path) -> Path | None:
    """Give the folder a leftover's name, and return that. Return None if there is no such folder."""
    doomed = folder.with_name(f".{folder.name}.removed")
    shutil.rmtree(doomed, ignore_errors=True)
    return folder.rename(doomed) if folder.exists() else None


def link_or_copy(source: str | Path, target: str | Path) -> None:
    """Give a file a second name, or copy it where the file system cannot."""
    try:
        os.link(source, target, follow_symlinks=False)
    except OSError:
        shutil.copy2(source, target, follow_symlinks=False)


def is_leftover(path: Path) -> bool:
    """Whether it is what a kill leaves of a write or a removal."""
    return path.name.startswith(".") and path.suffix in (".draft", ".removed")


def fsync_path(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def checksum(file: Path) -> int:
    """CRC-32, which finds damage at the speed of a disk. It is no guard against forgery."""
    total = 0
    with file.open("rb") as stream:
        while block := stream.read(2**22):
            total = zlib.crc32(block, total)
    return total


def draft_path(path: Path) -> Path:
    return path.with_name(f".{path.name}.draft")
