"""Rows of Arrow tables and Parquet files, as they were before Arrow gave them one schema."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa  # type: ignore[import-untyped]
from pyarrow import parquet

from ramet.data.values import MAX_ROW_SIZE, BadRow, Row, blaming, check_depth, parsed
from ramet.errors import UserError

BATCH_ROWS = 256


def parquet_rows(path: Path) -> Iterator[tuple[int, Row]]:
    """Each row, after its number from 1. Pages are read as needed, however large a row group is."""
    number = 0
    try:
        with parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False, arrow_extensions_enabled=True) as file:
            for batch in file.iter_batches(BATCH_ROWS, use_threads=False):
                rows = plain_rows(batch)
                for _ in range(len(batch)):
                    number += 1
                    with blaming(f"{path}:{number}"):
                        row = next(rows)
                    yield number, row
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise UserError(f"{path}: cannot be read as Parquet: {error}") from None


def plain_rows(table: pa.Table | pa.RecordBatch) -> Iterator[Row]:
    """A `BadRow` is raised in its row's turn."""
    if table.nbytes > MAX_ROW_SIZE:
        if len(table) == 1:
            raise BadRow(f"the row is over the limit of {MAX_ROW_SIZE:,} bytes.")
        for index in range(len(table)):
            # `take` copies the row, so that it is not charged for the buffers that it shares.
            yield from plain_rows(table.take([index]))
        return
    types = {field.name: field.type for field in table.schema}
    for stored in table.to_pylist():
        check_depth(stored)
        yield {name: _plain(value, types[name]) for name, value in stored.items()}


def _plain(value: Any, kind: pa.DataType) -> Any:
    if isinstance(value, dict) and pa.types.is_struct(kind):
        # A struct has the keys of all rows, and null for those that this row lacked.
        return {key: _plain(item, kind.field(key).type) for key, item in value.items() if item is not None}
    if isinstance(value, list) and pa.types.is_map(kind):
        return {str(key): _plain(item, kind.item_type) for key, item in value}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_plain(item, kind.value_type) for item in value]
    return parsed(value, "a value of Arrow's JSON type") if isinstance(kind, pa.JsonType) else value
