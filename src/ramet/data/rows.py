"""Opens a file, a folder or a hub dataset as a table of plain dicts."""

import re
from collections.abc import Collection, Iterator
from pathlib import Path

from ramet.data.csv_files import csv_rows
from ramet.data.folders import FORMATS, looks_like_data, names_split, split_files, subset_folder
from ramet.data.json_files import json_rows
from ramet.data.table import Rows, SpooledRows
from ramet.data.values import Row
from ramet.errors import UserError
from ramet.text_files import read_text

__all__ = ["Rows", "open_rows"]


def open_rows(
    name: str | Path,
    *,
    revision: str | None = None,
    subset: str | None = None,
    split: str | None = None,
    expected: Collection[str] = (),
) -> Rows:
    """`expected` are columns that the caller will look for. They tell a CSV file's header from a title above it."""
    path = Path(name).expanduser()
    if not path.exists():
        if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", str(name)) or looks_like_data(path):
            raise UserError(f"{name}: no such file or folder. A dataset on the hub is named `owner/dataset`.")
        from ramet.data.hub import load_rows

        rows = load_rows(str(name), revision, subset, split)
    elif revision is not None:
        raise UserError(f"{name} is on this machine, and `revision` is for datasets on the hub. Leave it out.")
    elif path.is_dir():
        rows = _open_folder(path, subset, split, expected)
    elif subset is not None or not (split in (None, "train") or names_split(Path(path.name), str(split))):
        raise UserError(f"{name} is one file, so it has no subsets or splits. Leave them out, or name its folder.")
    else:
        rows = _open_files(path, [path], expected)
    if not len(rows):
        raise UserError(f"{rows.name}: there are no rows in it.")
    return rows


def _open_folder(folder: Path, subset: str | None, split: str | None, expected: Collection[str]) -> Rows:
    if _declares_configs(folder / "README.md"):
        from ramet.data.hub import load_rows

        return load_rows(str(folder.resolve()), None, subset, split)
    folder = subset_folder(folder, subset)
    if (folder / "dataset_dict.json").is_file() or ((folder / "state.json").is_file() and any(folder.glob("*.arrow"))):
        from ramet.data.hub import saved_rows

        return saved_rows(folder, split)
    return _open_files(folder, split_files(folder, split), expected)


def _declares_configs(card: Path) -> bool:
    """A copy of a hub dataset says in its card's front matter which files make up each subset and split."""
    front_matter = re.match(r"---\n(.*?)\n---", read_text(card), re.DOTALL) if card.is_file() else None
    return front_matter is not None and "\nconfigs:" in "\n" + front_matter[1]


def _open_files(name: Path, files: list[Path], expected: Collection[str]) -> Rows:
    formats = {_format(path): path for path in files}
    if len(formats) > 1:
        raise UserError(
            f"{name}: files of different formats may be copies of one another: "
            f"{' and '.join(path.name for path in formats.values())}. Name one file, or keep one format."
        )

    def read(path: Path) -> Iterator[tuple[int, Row]]:
        if "Parquet" in formats:
            from ramet.data.arrow import parquet_rows

            return parquet_rows(path)
        return csv_rows(path, expected) if "CSV" in formats else json_rows(path)

    return SpooledRows(str(name), files, read, untyped="CSV" in formats)


def _format(path: Path) -> str:
    if path.suffix.lower() not in FORMATS:
        raise UserError(
            f"{path}: this kind of file is not read. Unpack it, or save it as one of: {', '.join(FORMATS)}."
        )
    return FORMATS[path.suffix.lower()]
