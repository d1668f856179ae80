"""Opens a file, a folder or a hub dataset as a table of plain dicts."""

import re
from collections.abc import Collection, Iterator
from pathlib import Path

from ramet.data.config import Files, ReaderConfig
from ramet.data.formats import FORMATS, format_of, uncompressed
from ramet.data.readers.csv_files import csv_rows
from ramet.data.readers.json_files import json_rows
from ramet.data.readers.txt_files import format_inside, txt_rows
from ramet.data.rows import Rows, SpooledRows
from ramet.data.splits import listed_files, named_for, split_files, split_name, subset_folder
from ramet.data.values import Row
from ramet.errors import UserError
from ramet.files.text import DECOMPRESSORS, read_text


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
    """Open the rows of one subset and split.

    With no `split`, it is `train`. With `held_out` too, it is `validation` or else `test`, if the source has one.
    `files` are the files of a folder to read, whatever their names say.
    `expected` are columns that the caller will look for. They tell a table's header from a title above it.
    """
    reader = reader or ReaderConfig()
    path = Path(name).expanduser()
    if files is not None and not path.is_dir():
        raise UserError(f"{name} is not a folder on this machine, and `files` lists the files of one. Leave it out.")
    if not path.exists():
        names_a_file = path.suffix.lower() in (*FORMATS, *DECOMPRESSORS, ".xls")
        if names_a_file or not re.fullmatch(r"\w[\w.-]*/[\w.-]+", str(name)):
            raise UserError(f"{name}: no such file or folder. A dataset on the hub is named `owner/dataset`.")
        from ramet.data.readers.hub_datasets import load_rows

        rows = load_rows(str(name), revision, subset, split, held_out, reader)
    elif revision is not None:
        raise UserError(f"{name} is on this machine, and `revision` is for datasets on the hub. Leave it out.")
    elif not path.is_dir():
        is_its_split = split is None or split == "train" or named_for(split, [split_name(Path(path.name))])
        if subset is not None or not is_its_split:
            raise UserError(f"{name} is one file, so it has no subsets or splits. Leave them out, or name its folder.")
        rows = _open_files(path, [path], reader, expected)
    elif files is not None:
        chosen = listed_files(path, files, subset, split, held_out)
        rows = _open_files(subset_folder(path, subset), chosen, reader, expected)
    elif is_for_datasets(path, subset):
        from ramet.data.readers.hub_datasets import load_rows, saved_rows

        if _declares_configs(path):
            rows = load_rows(str(path.resolve()), None, subset, split, held_out, reader)
        else:
            rows = saved_rows(subset_folder(path, subset), split, held_out, reader)
    else:
        rows = _open_files(subset_folder(path, subset), split_files(path, subset, split, held_out), reader, expected)
    if not len(rows):
        raise UserError(f"{rows.name}: there are no rows in it.")
    return rows


def is_for_datasets(root: Path, subset: str | None) -> bool:
    """Tell whether a folder is laid out for the `datasets` library: by its card, or by `save_to_disk`."""
    folder = root / (subset or "")
    is_one_saved_split = (folder / "state.json").is_file() and any(folder.glob("*.arrow"))
    return is_one_saved_split or (folder / "dataset_dict.json").is_file() or _declares_configs(root)


def _declares_configs(folder: Path) -> bool:
    """A copy of a hub dataset says in its card's front matter which files make up each subset and split."""
    card = folder / "README.md"
    front_matter = re.match(r"---\n(.*?)\n---", read_text(card), re.DOTALL) if card.is_file() else None
    return front_matter is not None and "\nconfigs:" in "\n" + front_matter[1]


def _open_files(name: Path, files: list[Path], reader: ReaderConfig, expected: Collection[str]) -> Rows:
    formats = {_format(path, reader, expected): path for path in files}
    if len(formats) > 1:
        raise UserError(
            f"{name}: files of different formats may be copies of one another: "
            f"{' and '.join(path.name for path in formats.values())}. Name one file, or set `files` to those of one "
            f'format, as in `files = ["*{files[0].suffix}"]`.'
        )
    for path in files:
        if uncompressed(path) != path and uncompressed(path) in files:
            raise UserError(
                f"{name}: {path.name} may be a copy of {uncompressed(path).name}. Keep one, or list one in `files`."
            )

    [file_format] = formats

    def read(path: Path) -> Iterator[tuple[int, Row]]:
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

    if reader.table is not None and file_format not in ("JSON", "Excel"):
        raise UserError(f"{name}: `reader.table` is for workbooks and JSON, and this is {file_format}. Leave it out.")
    if reader.sample_by is not None and file_format != "text":
        raise UserError(f"{name}: `reader.sample_by` is for `.txt` files, and this is {file_format}. Leave it out.")
    return SpooledRows(str(name), files, read, all_strings=file_format == "CSV")


def _format(path: Path, reader: ReaderConfig, expected: Collection[str]) -> str:
    found = format_of(path)
    if found == "text" and reader.sample_by is None:
        return format_inside(path, expected)
    if found is None:
        raise UserError(
            f"{path}: this kind of file is not read. Unpack it, or save it as one of: {', '.join(FORMATS)}. "
            "If it is in a folder and holds no rows, list the others in `files`."
        )
    return found
