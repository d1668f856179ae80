"""Lets a run that was saved in run format 1 resume with exactly the data that it started with.

The version of ramet that wrote format 1 chose a folder's files, and read quotes and line ends, by simpler rules. This
module keeps those rules, and expresses their outcome as today's `files` and `reader` settings.
"""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ramet.data.load import has_datasets_layout

_SUFFIXES = {".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".tab", ".parquet"}
_METADATA_FILES = {"dataset_info.json", "dataset_infos.json"}
_SPLIT_OF_WORD = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["validation", "valid", "val", "dev"], "validation"),
    **dict.fromkeys(["test", "testing", "eval", "evaluation"], "test"),
}


def format_1_reader_settings(name: str, parts: Iterable[tuple[str | None, str | None]]) -> dict[str, Any]:
    """Return the config keys under which the dataset `name` is read as it was in format 1.

    `parts` are the (subset, split) pairs that the run read.
    """
    settings: dict[str, Any] = {"reader": {"quotes": True, "keep_crlf": True, "trust_arrow": True}}
    root = Path(name).expanduser()
    files: dict[str, list[str]] = {}
    for subset, split in parts:
        subfolder = Path(subset or "")
        if not (root / subfolder).is_dir() or has_datasets_layout(root, subset):
            return settings
        split = split or "train"
        paths = _split_files(root / subfolder, split)
        files.setdefault(split, []).extend(str(subfolder / path) for path in paths)
    return settings | {"files": files}


def _split_files(folder: Path, split: str) -> list[Path]:
    """Return the files with the split's word in their path. If no path names a split, all files are `train`."""
    paths = _data_files(folder)
    if split == "train" and not any(map(_split_of, paths)):
        return paths
    if split.lower() in _SPLIT_OF_WORD:
        return [path for path in paths if _split_of(path) == _SPLIT_OF_WORD[split.lower()]]
    whole_word = re.compile(rf"(?<![a-z0-9]){re.escape(split.lower())}(?![a-z0-9])")
    return [path for path in paths if whole_word.search(str(path.with_suffix("")).lower())]


def _data_files(folder: Path) -> list[Path]:
    """Return the sorted paths, relative to `folder`, of the files that format 1 took for data."""
    paths = []
    for file in folder.rglob("*"):
        path = file.relative_to(folder)
        is_hidden = any(part.startswith((".", "__", "~$")) for part in path.parts)
        if path.suffix.lower() in _SUFFIXES and file.is_file() and path.name not in _METADATA_FILES and not is_hidden:
            paths.append(path)
    return sorted(paths)


def _split_of(path: Path) -> str | None:
    """Return the split that the first such word in `path` names, if there is one."""
    for word in re.findall("[a-z]+", str(path).lower()):
        if word in _SPLIT_OF_WORD:
            return _SPLIT_OF_WORD[word]
    return None
