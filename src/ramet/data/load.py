"""Opens a file, a folder or a hub dataset as a table of rows.

`open_rows` is the entry point, for SFT and for the `dataset` environment. It works out what a name refers to, asks
`splits` which files of a folder to read, and hands those files to the reader for their format in `readers/`.
"""

import re
from collections.abc import Collection, Iterator
from functools import partial
from pathlib import Path

from ramet.data.config import Files, ReaderConfig
from ramet.data.formats import FORMATS, format_of, uncompressed
from ramet.data.readers.csv_files import csv_rows
from ramet.data.readers.json_files import json_rows
from ramet.data.readers.txt_files import detect_format, txt_rows
from ramet.data.rows import Rows, SpooledRows
from ramet.data.splits import files_named_for, listed_files, parse_split_name, split_files, subset_folder
from ramet.data.values import Row
from ramet.errors import UserError
from ramet.files.text import DECOMPRESSORS, read_text

_HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+")


def open_rows(
    name: str | Path,
    *,
    revision: str | None = None,
    subset: str | None = None,
    split: str | None = None,
    held_out: bool = False,
    files: Files | None = None,
    reader: ReaderConfig | None = None,
    expected: Collection[str] = (),
) -> Rows:
    """Open the rows of one subset and split of a dataset. A dataset without rows is refused.

    The default split is `train`. With `held_out`, it is `validation` or else `test`, if the dataset has one.
    `files` lists the files of a folder to read, whatever their names say.
    `expected` are columns that the caller will look for. They help to find a table's header and a JSON file's layout.
    """
    reader = reader or ReaderConfig()
    path = Path(name).expanduser()
    if files is not None and not path.is_dir():
        raise UserError(f"{name} is not a folder on this machine, and `files` lists the files of one. Leave it out.")

    if not path.exists():
        _check_hub_id(name)
        from ramet.data.readers.hub_datasets import open_hub_dataset

        rows = open_hub_dataset(str(name), revision, subset, split, held_out, reader)
    elif revision is not None:
        raise UserError(f"{name} is on this machine, and `revision` is for datasets on the hub. Leave it out.")
    elif path.is_dir():
        rows = _open_folder(path, subset, split, held_out, files, reader, expected)
    else:
        _check_single_file(name, subset, split)
        rows = _open_files(path, [path], reader, expected)

    if len(rows) == 0:
        raise UserError(f"{rows.name}: there are no rows in it.")
    return rows


def _check_hub_id(name: str | Path) -> None:
    """Refuse a name that is a mistyped path, before any time is spent on asking the hub for it."""
    has_file_suffix = Path(name).suffix.lower() in (*FORMATS, *DECOMPRESSORS, ".xls")
    if has_file_suffix or not _HUB_ID.fullmatch(str(name)):
        raise UserError(f"{name}: no such file or folder. A dataset on the hub is named `owner/dataset`.")


def _check_single_file(name: str | Path, subset: str | None, split: str | None) -> None:
    """Refuse a subset or split that a single file cannot have. The file may be `train`, or the split in its name."""
    file_name = parse_split_name(Path(Path(name).name))
    has_split = split is None or split == "train" or files_named_for(split, [file_name])
    if subset is not None or not has_split:
        raise UserError(f"{name} is one file, so it has no subsets or splits. Leave them out, or name its folder.")


def _open_folder(
    root: Path,
    subset: str | None,
    split: str | None,
    held_out: bool,
    files: Files | None,
    reader: ReaderConfig,
    expected: Collection[str],
) -> Rows:
    if files is not None:
        paths = listed_files(root, files, subset, split, held_out)
    elif has_datasets_layout(root, subset):
        from ramet.data.readers.hub_datasets import open_hub_dataset, open_saved_dataset

        if _card_declares_configs(root):
            return open_hub_dataset(str(root.resolve()), None, subset, split, held_out, reader)
        return open_saved_dataset(subset_folder(root, subset), split, held_out, reader)
    else:
        paths = split_files(root, subset, split, held_out)
    return _open_files(subset_folder(root, subset), paths, reader, expected)


def has_datasets_layout(root: Path, subset: str | None) -> bool:
    """Tell whether a folder is for the `datasets` library: it has a dataset card, or `save_to_disk` wrote it."""
    folder = root / (subset or "")
    is_saved_split = (folder / "state.json").is_file() and any(folder.glob("*.arrow"))
    return is_saved_split or (folder / "dataset_dict.json").is_file() or _card_declares_configs(root)


def _card_declares_configs(folder: Path) -> bool:
    """Tell whether the front matter of the folder's README lists the files of each subset and split, as on the hub."""
    card = folder / "README.md"
    if not card.is_file():
        return False
    front_matter = re.match(r"---\n(.*?)\n---", read_text(card), re.DOTALL)
    return front_matter is not None and "\nconfigs:" in "\n" + front_matter[1]


def _open_files(name: Path, files: list[Path], reader: ReaderConfig, expected: Collection[str]) -> Rows:
    """Read `files` one after another as one table, which is called `name`."""
    file_format = _common_format(name, files, reader, expected)
    for path in files:
        unpacked = uncompressed(path)
        if unpacked != path and unpacked in files:
            raise UserError(f"{name}: {path.name} may be a copy of {unpacked.name}. Keep one, or list one in `files`.")
    if reader.table is not None and file_format not in ("JSON", "Excel"):
        raise UserError(f"{name}: `reader.table` is for workbooks and JSON, and this is {file_format}. Leave it out.")
    if reader.sample_by is not None and file_format != "text":
        raise UserError(f"{name}: `reader.sample_by` is for `.txt` files, and this is {file_format}. Leave it out.")
    read = partial(_read_file, file_format=file_format, reader=reader, expected=expected)
    return SpooledRows(str(name), files, read, all_strings=file_format == "CSV")


def _common_format(name: Path, files: list[Path], reader: ReaderConfig, expected: Collection[str]) -> str:
    """Return the format that all `files` have. A mix is refused, since it is often the same rows saved twice."""
    file_by_format = {_file_format(path, reader, expected): path for path in files}
    if len(file_by_format) > 1:
        examples = " and ".join(path.name for path in file_by_format.values())
        raise UserError(
            f"{name}: files of different formats may be copies of one another: {examples}. Name one file, "
            f'or set `files` to those of one format, as in `files = ["*{files[0].suffix}"]`.'
        )
    [file_format] = file_by_format
    return file_format


def _file_format(path: Path, reader: ReaderConfig, expected: Collection[str]) -> str:
    file_format = format_of(path)
    if file_format is None:
        raise UserError(
            f"{path}: this kind of file is not read. Unpack it, or save it as one of: {', '.join(FORMATS)}. "
            "If it is in a folder and holds no rows, list the others in `files`."
        )
    if file_format == "text" and reader.sample_by is None:
        return detect_format(path, expected)
    return file_format


def _read_file(
    path: Path, file_format: str, reader: ReaderConfig, expected: Collection[str]
) -> Iterator[tuple[int, Row]]:
    match file_format:
        case "JSON":
            return json_rows(path, reader.table, expected)
        case "CSV":
            return csv_rows(path, reader, expected)
        case "text":
            return txt_rows(path, reader.sample_by)
        case "Excel":
            from ramet.data.readers.excel_files import excel_rows

            return excel_rows(path, reader, expected)
        case _:
            from ramet.data.readers.arrow_files import arrow_rows

            return arrow_rows(path, file_format, reader)
