"""Which of a folder's files make up a subset and a split."""

import re
from pathlib import Path

from ramet.errors import UserError

FORMATS = {
    ".jsonl": "JSON",
    ".ndjson": "JSON",
    ".json": "JSON",
    ".csv": "CSV",
    ".tsv": "CSV",
    ".tab": "CSV",
    ".parquet": "Parquet",
}
# Data that we cannot read is refused by name: passing over it would lose rows silently.
_OTHER_DATA = {".gz", ".zst", ".bz2", ".xz", ".zip", ".arrow", ".xlsx", ".xls"}
_METADATA = {"dataset_info.json", "dataset_infos.json"}
_SPLITS = {
    "train": "train",
    "training": "train",
    "validation": "validation",
    "valid": "validation",
    "val": "validation",
    "dev": "validation",
    "test": "test",
    "testing": "test",
    "eval": "test",
    "evaluation": "test",
}


def looks_like_data(path: Path) -> bool:
    return path.suffix.lower() in FORMATS.keys() | _OTHER_DATA


def subset_folder(folder: Path, subset: str | None) -> Path:
    if subset is None:
        return folder
    if not (folder / subset).is_dir():
        found = sorted(path.name for path in folder.iterdir() if path.is_dir() and not path.name.startswith("."))
        raise UserError(f"{folder} has no subfolder for the subset {subset!r}. It has: {', '.join(found) or 'none'}.")
    return folder / subset


def split_files(folder: Path, split: str | None) -> list[Path]:
    """Where no file names a split, all of them are `train`."""
    names = sorted(path.relative_to(folder) for path in folder.rglob("*") if looks_like_data(path) and path.is_file())
    names = [name for name in names if name.name not in _METADATA and not _hidden(name)]
    if not names:
        raise UserError(f"{folder}: this folder has no data file ({', '.join(FORMATS)}).")
    split = split or "train"
    chosen = [name for name in names if names_split(name, split)]
    if not chosen and split == "train" and not any(map(_usual_split, names)):
        chosen = names
    if not chosen:
        listed = ", ".join(map(str, names[:10])) + (", ..." if len(names) > 10 else "")
        raise UserError(f"{folder}: no file is named for the split {split!r}. Name another, or one of: {listed}.")
    return [folder / name for name in chosen]


def names_split(name: Path, split: str) -> bool:
    if usual := _SPLITS.get(split.lower()):
        return _usual_split(name) == usual
    return (
        re.search(rf"(?<![a-z0-9]){re.escape(split.lower())}(?![a-z0-9])", str(name.with_suffix("")).lower())
        is not None
    )


def _usual_split(name: Path) -> str | None:
    """The first such word decides: `train/test_cases.jsonl` is for training."""
    return next((_SPLITS[word] for word in re.findall("[a-z]+", str(name).lower()) if word in _SPLITS), None)


def _hidden(name: Path) -> bool:
    return any(part.startswith((".", "__", "~$")) for part in name.parts)
