"""Rows that the `datasets` library finds and memory-maps: on the hub, or in a folder laid out for it."""

import hashlib
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

import datasets  # type: ignore[import-untyped]

from ramet.data.config import ReaderConfig
from ramet.data.readers.arrow_files import BATCH_ROWS, plain_rows
from ramet.data.rows import Rows, fingerprinted
from ramet.data.splits import HELD_OUT, split_name
from ramet.data.values import Row, errors_at
from ramet.errors import UserError


class DatasetRows(Rows):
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
            return next(plain_rows(self._dataset[index], self._reader))

    def __iter__(self) -> Iterator[Row]:
        for start in range(0, len(self), BATCH_ROWS):
            rows = plain_rows(self._dataset[start : start + BATCH_ROWS], self._reader)
            for index in range(start, min(start + BATCH_ROWS, len(self))):
                with errors_at(self.location(index)):
                    row = next(rows)
                yield row

    def location(self, index: int) -> str:
        return f"{self.name}:{range(len(self))[index] + 1}"

    @cached_property
    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for row in self:
            digest.update(fingerprinted(row))
        return digest.hexdigest()


def load_rows(
    name: str, revision: str | None, subset: str | None, split: str | None, held_out: bool, reader: ReaderConfig
) -> Rows:
    if not held_out:
        split = split or "train"
    try:
        loaded = datasets.load_dataset(name, subset, split=split, revision=revision)
        if split is None:  # `datasets` gave them all.
            split = _held_out_split(name, list(map(str, loaded)))
            loaded = loaded[split]
        is_csv = loaded.info.builder_name == "csv" and not reader.trust_arrow
        if is_csv:  # By default, 007 would become a number and NA a missing value.
            strings = datasets.Features({column: datasets.Value("string") for column in loaded.column_names})
            loaded = datasets.load_dataset(
                name, subset, split=split, revision=revision, features=strings, na_filter=False
            )
    except UserError:
        raise
    except Exception as error:  # a dozen kinds, from several libraries
        if Path(name).exists():
            raise UserError(f"{name}: the dataset could not be loaded: {_reason(error)}") from None
        raise UserError(
            f"The data {name} is not a file or folder here, and could not be loaded from the Hugging Face hub: "
            f"{_reason(error)}\nCheck the name. For a private or gated dataset, log in with `hf auth login`."
        ) from None
    folder = Path(name) if Path(name).is_dir() else None
    rows = DatasetRows(f"{name}[{subset}/{split}]" if subset else f"{name}[{split}]", folder, loaded, reader)
    rows.all_strings = is_csv
    return rows


def saved_rows(folder: Path, split: str | None, held_out: bool, reader: ReaderConfig) -> Rows:
    """Open a folder that `save_to_disk` wrote."""
    try:
        saved = datasets.load_from_disk(str(folder))
    except Exception as error:  # as above
        raise UserError(f"{folder}: the dataset could not be loaded: {_reason(error)}") from None
    splits = saved if isinstance(saved, datasets.DatasetDict) else {"train": saved}
    if split is None:
        split = _held_out_split(str(folder), list(map(str, splits))) if held_out else "train"
    if split not in splits:
        raise UserError(f"{folder} has no split {split!r}. It has: {', '.join(map(str, splits))}.")
    return DatasetRows(f"{folder}[{split}]", folder, splits[split], reader)


def _held_out_split(name: str, splits: list[str]) -> str:
    """Return the dataset's validation split, or else its test split, or else its only one."""
    candidates = splits
    for usual in HELD_OUT:
        alike = [split for split in splits if split_name(Path(f"{split}.arrow")).split == usual]
        if alike:
            candidates = [usual] if usual in alike else alike
            break
    if len(candidates) > 1:
        raise UserError(f"{name}: which split is held out is not clear. Name one of: {', '.join(candidates)}.")
    return candidates[0]


def _reason(error: Exception) -> str:
    """`datasets` wraps the reader's error in one that says nothing."""
    cause = error.__cause__ if isinstance(error, datasets.exceptions.DatasetGenerationError) else None
    return " ".join(str(cause or error).split())[:500] or type(error).__name__
