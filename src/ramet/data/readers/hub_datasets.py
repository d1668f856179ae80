"""Opens rows through the `datasets` library: a dataset on the Hugging Face hub, or a local folder laid out like one.

`datasets` downloads the files and memory-maps them as Arrow tables, and `arrow_files` converts those to rows.
"""

import hashlib
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

import datasets  # type: ignore[import-untyped]

from ramet.data.config import ReaderConfig
from ramet.data.readers.arrow_files import BATCH_ROWS, table_rows
from ramet.data.rows import Rows, fingerprint_bytes
from ramet.data.splits import HELD_OUT_SPLITS, parse_split_name
from ramet.data.values import Row, errors_at
from ramet.errors import UserError


class DatasetRows(Rows):
    """The rows of one split of a `datasets.Dataset`."""

    def __init__(self, name: str, folder: Path | None, dataset: datasets.Dataset, reader: ReaderConfig) -> None:
        self.name = name
        self.folder = folder
        self.columns = list(dataset.column_names)
        self._reader = reader
        self._dataset = dataset.with_format("arrow")

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: int) -> Row:
        with errors_at(self.location(index)):
            return next(table_rows(self._dataset[index], self._reader))

    def __iter__(self) -> Iterator[Row]:
        for start in range(0, len(self), BATCH_ROWS):
            stop = min(start + BATCH_ROWS, len(self))
            rows = table_rows(self._dataset[start:stop], self._reader)
            for index in range(start, stop):
                with errors_at(self.location(index)):
                    row = next(rows)
                yield row

    def location(self, index: int) -> str:
        return f"{self.name}:{self._absolute_index(index) + 1}"

    @cached_property
    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for row in self:
            digest.update(fingerprint_bytes(row))
        return digest.hexdigest()


def open_hub_dataset(
    name: str, revision: str | None, subset: str | None, split: str | None, held_out: bool, reader: ReaderConfig
) -> Rows:
    """Open a hub dataset, or a local copy with a dataset card. The arguments are those of `open_rows`."""
    if not held_out:
        split = split or "train"
    try:
        dataset = datasets.load_dataset(name, subset, split=split, revision=revision)
        if split is None:  # Without a split, `datasets` returns a dict of all splits.
            split = _held_out_split(name, list(map(str, dataset)))
            dataset = dataset[split]
        keeps_strings = dataset.info.builder_name == "csv" and not reader.trust_arrow
        if keeps_strings:  # By default, 007 would become a number and NA a missing value.
            features = datasets.Features({column: datasets.Value("string") for column in dataset.column_names})
            dataset = datasets.load_dataset(
                name, subset, split=split, revision=revision, features=features, na_filter=False
            )
    except UserError:
        raise
    except Exception as error:  # `datasets` raises a dozen kinds of error, from several libraries.
        if Path(name).exists():
            raise UserError(f"{name}: the dataset could not be loaded: {_reason(error)}") from None
        raise UserError(
            f"The data {name} is not a file or folder here, and could not be loaded from the Hugging Face hub: "
            f"{_reason(error)}\nCheck the name. For a private or gated dataset, log in with `hf auth login`."
        ) from None
    label = f"{name}[{subset}/{split}]" if subset else f"{name}[{split}]"
    folder = Path(name) if Path(name).is_dir() else None
    rows = DatasetRows(label, folder, dataset, reader)
    rows.all_strings = keeps_strings
    return rows


def open_saved_dataset(folder: Path, split: str | None, held_out: bool, reader: ReaderConfig) -> Rows:
    """Open a folder that the `save_to_disk` method of `datasets` wrote."""
    try:
        saved = datasets.load_from_disk(str(folder))
    except Exception as error:  # `datasets` raises a dozen kinds of error, from several libraries.
        raise UserError(f"{folder}: the dataset could not be loaded: {_reason(error)}") from None
    splits = saved if isinstance(saved, datasets.DatasetDict) else {"train": saved}
    split_names = list(map(str, splits))
    if split is None:
        split = _held_out_split(str(folder), split_names) if held_out else "train"
    if split not in splits:
        raise UserError(f"{folder} has no split {split!r}. It has: {', '.join(split_names)}.")
    return DatasetRows(f"{folder}[{split}]", folder, splits[split], reader)


def _held_out_split(name: str, splits: list[str]) -> str:
    """Return the dataset's validation split, or else its test split, or else its only split."""
    candidates = splits
    for standard_name in HELD_OUT_SPLITS:
        # A split such as `test_sft` is recognized by the same rules as a file's name.
        matches = [split for split in splits if parse_split_name(Path(f"{split}.arrow")).split == standard_name]
        if matches:
            candidates = [standard_name] if standard_name in matches else matches
            break
    if len(candidates) > 1:
        raise UserError(f"{name}: it is not clear which split is held out. Name one of: {', '.join(candidates)}.")
    return candidates[0]


def _reason(error: Exception) -> str:
    """Return the cause of an error, on one line. `datasets` wraps a reader's error in one that says nothing."""
    cause = error.__cause__ if isinstance(error, datasets.exceptions.DatasetGenerationError) else None
    return " ".join(str(cause or error).split())[:500] or type(error).__name__
