"""The settings under which a run of format 1 goes on reading its data as it did."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ramet.data.load import is_for_datasets

_SUFFIXES = {".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".tab", ".parquet"}
_METADATA = {"dataset_info.json", "dataset_infos.json"}
_SPLITS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["validation", "valid", "val", "dev"], "validation"),
    **dict.fromkeys(["test", "testing", "eval", "evaluation"], "test"),
}


def format_1_reader_settings(name: str, parts: Iterable[tuple[str | None, str | None]]) -> dict[str, Any]:
    """Return the keys to put beside `name`, for data of which the run read these (subset, split) pairs."""
    settings: dict[str, Any] = {"reader": {"quotes": True, "keep_crlf": True, "trust_arrow": True}}
    root = Path(name).expanduser()
    files: dict[str, list[str]] = {}
    for subset, split in parts:
        folder = root / (subset or "")
        if not folder.is_dir() or is_for_datasets(root, subset):
            return settings
        chosen = _split_files(folder, split or "train")
        files.setdefault(split or "train", []).extend(str(Path(subset or "", path)) for path in chosen)
    return settings | {"files": files}


def _split_files(folder: Path, split: str) -> list[Path]:
    """Format 1 took the files with the split's word in their path, or all files if no path had such a word."""
    paths = sorted(
        path.relative_to(folder) for path in folder.rglob("*") if path.suffix.lower() in _SUFFIXES and path.is_file()
    )
    paths = [path for path in paths if path.name not in _METADATA]
    paths = [path for path in paths if not any(part.startswith((".", "__", "~$")) for part in path.parts)]
    if split == "train" and not any(map(_split_of, paths)):
        return paths
    if split.lower() in _SPLITS:
        return [path for path in paths if _split_of(path) == _SPLITS[split.lower()]]
    word = re.compile(rf"(?<![a-z0-9]){re.escape(split.lower())}(?![a-z0-9])")
    return [path for path in paths if word.search(str(path.with_suffix("")).lower())]


def _split_of(path: Path) -> str | None:
    return next((_SPLITS[word] for word in re.findall("[a-z]+", str(path).lower()) if word in _SPLITS), None)
