"""Streams the rows of Parquet and Arrow files, and converts the Arrow tables of hub datasets to rows.

Arrow gives all rows one schema. An object (a *struct*) gains a null for every key that only other rows have, and `1`
becomes `1.0` if another row has `1.5` in the same place. This module removes the added nulls. A chat template prints
tools and tool calls as JSON, so any other change to those would be trained, and a row that may have one is refused.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa  # type: ignore[import-untyped]
from pyarrow import parquet

from ramet.data.config import ReaderConfig
from ramet.data.values import MAX_ROW_SIZE, BadRow, Row, check_depth, errors_at, parse_cell, short_json
from ramet.errors import UserError

BATCH_ROWS = 256
"""This many rows are converted to Python objects at a time."""

_TOOL_KEYS = {"tools", "tool_defs", "functions", "tool_calls", "function_call"}
_PRINTED_KEYS = {"arguments", "args", "input", "parameters", "input_schema"}
"""Inside a tool or a call, a template prints the values under these keys exactly as they are."""
_ADVICE = (
    "Store tools and arguments as JSON strings, or use JSON lines. "
    "If they are right as stored, set `reader.trust_arrow = true`."
)


def arrow_rows(path: Path, file_format: str, reader: ReaderConfig) -> Iterator[tuple[int, Row]]:
    """Yield each row's number, counted from 1, and the row. `file_format` is "Parquet" or "Arrow"."""
    batches = _parquet_batches(path) if file_format == "Parquet" else _ipc_batches(path)
    number = 0
    try:
        for batch in batches:
            rows = table_rows(batch, reader)
            for _ in range(len(batch)):
                number += 1
                with errors_at(f"{path}:{number}"):
                    row = next(rows)
                yield number, row
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise UserError(f"{path}: cannot be read as {file_format}: {error}") from None


def _parquet_batches(path: Path) -> Iterator[pa.RecordBatch]:
    """Yield the batches of a Parquet file. Pages are read as they are needed, however large a row group is."""
    with parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False, arrow_extensions_enabled=True) as file:
        yield from file.iter_batches(BATCH_ROWS, use_threads=False)


def _ipc_batches(path: Path) -> Iterator[pa.RecordBatch]:
    """Yield the batches of a file in Arrow's file format (Feather), or in the stream format that `datasets` writes."""
    with pa.OSFile(str(path)) as file:
        is_stream = file.read(6) != b"ARROW1"
        file.seek(0)
        if is_stream:
            batches = pa.ipc.open_stream(file)
        else:
            ipc_file = pa.ipc.open_file(file)
            batches = map(ipc_file.get_batch, range(ipc_file.num_record_batches))
        for batch in batches:
            for start in range(0, len(batch), BATCH_ROWS):
                yield batch.slice(start, BATCH_ROWS)


def table_rows(table: pa.Table | pa.RecordBatch, reader: ReaderConfig) -> Iterator[Row]:
    """Yield the rows of an Arrow table as plain dicts. A bad row raises `BadRow` only when its turn comes."""
    if table.nbytes > MAX_ROW_SIZE:
        if len(table) == 1:
            raise BadRow(f"the row is over the limit of {MAX_ROW_SIZE:,} bytes.")
        for index in range(len(table)):
            # `take` copies the row, so that its size does not include the buffers that it shares with other rows.
            yield from table_rows(table.take([index]), reader)
        return
    column_types = {field.name: field.type for field in table.schema}
    row_type = pa.struct(table.schema)
    needs_tool_check = not reader.trust_arrow and _has_structured_tools(row_type)
    for stored_row in table.to_pylist():
        check_depth(stored_row)
        if needs_tool_check:
            _check_tools(stored_row, row_type)
        yield {name: _to_plain(value, column_types[name]) for name, value in stored_row.items()}


def _to_plain(value: Any, arrow_type: pa.DataType) -> Any:
    """Return a value as JSON would hold it: structs lose their nulls, maps become dicts, and JSON text is parsed."""
    if isinstance(value, dict) and pa.types.is_struct(arrow_type):
        return {key: _to_plain(item, arrow_type.field(key).type) for key, item in value.items() if item is not None}
    if isinstance(value, list) and pa.types.is_map(arrow_type):
        return {str(key): _to_plain(item, arrow_type.item_type) for key, item in value}
    if isinstance(value, list) and hasattr(arrow_type, "value_type"):
        return [_to_plain(item, arrow_type.value_type) for item in value]
    if isinstance(arrow_type, pa.JsonType):
        return parse_cell(value, "a value of Arrow's JSON type")
    return value


def _has_structured_tools(arrow_type: pa.DataType) -> bool:
    """Tell whether a type has, at any depth, tools or calls that are not stored as strings."""
    for index in range(arrow_type.num_fields):
        field = arrow_type.field(index)
        if field.name in _TOOL_KEYS and field.type.num_fields > 0:
            return True
        if _has_structured_tools(field.type):
            return True
    return False


class _Struct(NamedTuple):
    """An object somewhere inside a row, with the keys that lead to it."""

    path: tuple[str, ...]
    fields: dict[str, Any]
    arrow_type: pa.StructType


def _check_tools(stored_row: Row, row_type: pa.StructType) -> None:
    """Raise `BadRow` if the row's tools or calls may differ from what was saved. The row still has Arrow's nulls."""
    required_arguments = _required_arguments(stored_row)
    for struct in _find_structs(stored_row, row_type, ()):
        if _TOOL_KEYS.isdisjoint(struct.path):
            continue
        _check_required_arguments(struct.fields, required_arguments)
        if not _PRINTED_KEYS.isdisjoint(struct.path):
            _check_printed_values(struct)


def _check_required_arguments(call: dict[str, Any], required_arguments: dict[str, list[str]]) -> None:
    arguments = call.get("arguments")
    if not isinstance(arguments, dict):
        return
    for name in required_arguments.get(str(call.get("name")), []):
        if name in arguments and arguments[name] is None:
            raise BadRow(
                f"Arrow does not tell whether the argument {short_json(name)} of {call['name']} "
                f"is null or left out. {_ADVICE}"
            )


def _check_printed_values(struct: _Struct) -> None:
    for key, value in struct.fields.items():
        place = ".".join((*struct.path, key))
        # A key that is null in all rows was not filled in from another row, so some row really had that null.
        if pa.types.is_null(struct.arrow_type.field(key).type):
            raise BadRow(f"Arrow does not tell whether {place} is null or left out. {_ADVICE}")
        items = value if isinstance(value, list) else [value]
        for item in items:
            if isinstance(item, float) and item.is_integer():
                raise BadRow(f"Arrow does not tell whether {place} is {int(item)} or {item}. {_ADVICE}")


def _find_structs(value: Any, arrow_type: pa.DataType, path: tuple[str, ...]) -> Iterator[_Struct]:
    if isinstance(value, dict) and pa.types.is_struct(arrow_type):
        yield _Struct(path, value, arrow_type)
        for key, item in value.items():
            yield from _find_structs(item, arrow_type.field(key).type, (*path, key))
    elif isinstance(value, list) and hasattr(arrow_type, "value_type"):
        for item in value:
            yield from _find_structs(item, arrow_type.value_type, path)


def _required_arguments(stored_row: Row) -> dict[str, list[str]]:
    """Return the required arguments of each of the row's tools. A malformed tool is refused later, not here."""
    required = {}
    try:
        for tool in parse_cell(stored_row.get("tools"), "the tools"):
            function = tool.get("function") or tool
            parameters = function["parameters"] or {}
            required[function["name"]] = list(parameters.get("required") or [])
    except (BadRow, AttributeError, KeyError, TypeError):
        return {}
    return required
