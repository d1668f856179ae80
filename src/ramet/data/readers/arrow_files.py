"""Streams the rows of Arrow tables and of Parquet and Arrow files, as they were before Arrow gave them one schema.

Refuses tools and tool calls that Arrow may have changed when it gave all rows one schema.

Templates print them as JSON, so 1.0 for 1, or a lost null, would be trained.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa  # type: ignore[import-untyped]
from pyarrow import parquet

from ramet.data.config import ReaderConfig
from ramet.data.values import MAX_ROW_SIZE, BadRow, Row, check_depth, errors_at, parse_cell, short_json
from ramet.errors import UserError

BATCH_ROWS = 256


def arrow_rows(path: Path, file_format: str, reader: ReaderConfig) -> Iterator[tuple[int, Row]]:
    """Yield each row of a "Parquet" or an "Arrow" file, after its number from 1."""
    number = 0
    try:
        for batch in _parquet_batches(path) if file_format == "Parquet" else _ipc_batches(path):
            rows = plain_rows(batch, reader)
            for _ in range(len(batch)):
                number += 1
                with errors_at(f"{path}:{number}"):
                    row = next(rows)
                yield number, row
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise UserError(f"{path}: cannot be read as {file_format}: {error}") from None


def _parquet_batches(path: Path) -> Iterator[pa.RecordBatch]:
    """Pages are read as needed, however large a row group is."""
    with parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False, arrow_extensions_enabled=True) as file:
        yield from file.iter_batches(BATCH_ROWS, use_threads=False)


def _ipc_batches(path: Path) -> Iterator[pa.RecordBatch]:
    """Arrow has a file format, also called Feather, and a stream format, which `datasets` writes."""
    with pa.OSFile(str(path)) as file:
        is_stream = file.read(6) != b"ARROW1"
        file.seek(0)
        if is_stream:
            batches = pa.ipc.open_stream(file)
        else:
            opened = pa.ipc.open_file(file)
            batches = map(opened.get_batch, range(opened.num_record_batches))
        for batch in batches:
            for start in range(0, len(batch), BATCH_ROWS):
                yield batch.slice(start, BATCH_ROWS)


def plain_rows(table: pa.Table | pa.RecordBatch, reader: ReaderConfig) -> Iterator[Row]:
    """Yield the rows as dicts. A `BadRow` is raised in its row's turn."""
    if table.nbytes > MAX_ROW_SIZE:
        if len(table) == 1:
            raise BadRow(f"the row is over the limit of {MAX_ROW_SIZE:,} bytes.")
        for index in range(len(table)):
            # `take` copies the row, so that it is not charged for the buffers that it shares.
            yield from plain_rows(table.take([index]), reader)
        return
    types = {field.name: field.type for field in table.schema}
    row_type = pa.struct(table.schema)
    checks_tools = not reader.trust_arrow and has_tools(row_type)
    for stored in table.to_pylist():
        check_depth(stored)
        if checks_tools:
            check_tools(stored, row_type)
        yield {name: _plain(value, types[name]) for name, value in stored.items()}


def _plain(value: Any, kind: pa.DataType) -> Any:
    if isinstance(value, dict) and pa.types.is_struct(kind):
        # A struct has the keys of all rows, and null for those that this row lacked.
        return {key: _plain(item, kind.field(key).type) for key, item in value.items() if item is not None}
    if isinstance(value, list) and pa.types.is_map(kind):
        return {str(key): _plain(item, kind.item_type) for key, item in value}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_plain(item, kind.value_type) for item in value]
    return parse_cell(value, "a value of Arrow's JSON type") if isinstance(kind, pa.JsonType) else value


_TOOLS = {"tools", "tool_defs", "functions", "tool_calls", "function_call"}
_PRINTED = {"arguments", "args", "input", "parameters", "input_schema"}
_ADVICE = (
    "Store tools and arguments as JSON strings, or use JSON lines. "
    "If they are right as stored, set `reader.trust_arrow = true`."
)


def has_tools(kind: pa.DataType) -> bool:
    """Tell whether a struct has tools or calls at any depth that are not stored as strings."""
    fields = [kind.field(index) for index in range(kind.num_fields)]
    return any((field.name in _TOOLS and field.type.num_fields > 0) or has_tools(field.type) for field in fields)


def check_tools(stored: Row, kind: pa.StructType) -> None:
    """Raise `BadRow` if the row, which still has Arrow's nulls, may differ from the one that was saved."""
    required = _required_arguments(stored)
    for path, struct, struct_kind in _structs(stored, kind, ()):
        if _TOOLS.isdisjoint(path):
            continue
        arguments = struct.get("arguments")
        for name in required.get(str(struct.get("name")), []):
            if isinstance(arguments, dict) and name in arguments and arguments[name] is None:
                raise BadRow(
                    f"Arrow does not tell whether the argument {short_json(name)} of {struct['name']} "
                    f"is null or left out. {_ADVICE}"
                )
        if _PRINTED.isdisjoint(path):
            continue
        for key, value in struct.items():
            place = ".".join((*path, key))
            # A key that is null in all rows was not filled in from another row, so some row really had it.
            if pa.types.is_null(struct_kind.field(key).type):
                raise BadRow(f"Arrow does not tell whether {place} is null or left out. {_ADVICE}")
            for number in value if isinstance(value, list) else [value]:
                if isinstance(number, float) and number.is_integer():
                    raise BadRow(f"Arrow does not tell whether {place} is {int(number)} or {number}. {_ADVICE}")


def _structs(value: Any, kind: pa.DataType, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Row, Any]]:
    """Yield each struct in `value`, between the keys that lead to it and its type."""
    if isinstance(value, dict) and pa.types.is_struct(kind):
        yield path, value, kind
        for key, item in value.items():
            yield from _structs(item, kind.field(key).type, (*path, key))
    elif isinstance(value, list) and hasattr(kind, "value_type"):
        for item in value:
            yield from _structs(item, kind.value_type, path)


def _required_arguments(stored: Row) -> dict[str, list[str]]:
    """Return the required arguments of the row's tools, by name. A malformed tool is refused later, not here."""
    try:
        functions = [tool.get("function") or tool for tool in parse_cell(stored.get("tools"), "the tools")]
        return {function["name"]: list((function["parameters"] or {}).get("required") or []) for function in functions}
    except (BadRow, AttributeError, KeyError, TypeError):
        return {}
