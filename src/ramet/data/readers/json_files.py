"""Streams the rows of JSON files.

JSON files are often misnamed, so the layout is worked out from the content and not from the suffix. These are read:

| Layout | Example |
|---|---|
| Objects one after another, as in JSON lines, or in an array | `{"a": 1} {"a": 2}` |
| Rows under a key | `{"version": 1, "data": [{"a": 1}, {"a": 2}]}` |
| Rows by label (pandas' `orient="index"`) | `{"0": {"a": 1}, "1": {"a": 2}}` |
| Lists of cells (pandas' `orient="split"`) | `{"columns": ["a"], "data": [[1], [2]]}` |
| Columns (pandas' default) | `{"a": {"0": 1, "1": 2}}` or `{"a": [1, 2]}` |

A file that is a single object may be one row or a whole table, and its keys decide which. No table is held in memory.
"""

import json
import pickle
import tempfile
from collections.abc import Collection, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, Literal

from ramet.data.formats import uncompressed
from ramet.data.readers.json_parser import JsonStream, LazyList, LazyObject, open_json
from ramet.data.values import BadRow, Row, errors_at, fold_case, parse_json, short_json
from ramet.errors import UserError
from ramet.files.text import read_lines

_MAX_COLUMNS = 500
"""An object with more keys than this is taken to have a key for each row, and only its first keys are inspected."""
_ROW_FIELDS = {"system", "system_prompt", "tools", "tool_defs", "functions", "image", "images"}
"""These keys are part of a row, so a list of objects under one of them is never a table."""
_MAX_JSON_LINE_LENGTH = 2**19
"""A longer line may hold a whole table, so it is streamed instead of being parsed at once."""


@dataclass(frozen=True)
class _Member:
    """A summary of one value in a file's top-level object: its kind, and its first item."""

    kind: Literal["list", "object", "scalar"]
    first_key: str | int | None = None
    first_value: Any = None

    @property
    def is_list_of_objects(self) -> bool:
        return self.kind == "list" and isinstance(self.first_value, dict)

    @property
    def holds_messages(self) -> bool:
        """Tell whether the value is a message or a list of messages, which makes the top-level object a row."""
        if self.is_list_of_objects:
            keys = {fold_case(key) for key in self.first_value}
            return {"role", "content"} <= keys or {"from", "value"} <= keys
        return self.first_key in ("role", "content")


def json_rows(path: Path, table: str | None, expected: Collection[str]) -> Iterator[tuple[int, Row]]:
    """Yield the line on which each row starts, and the row. Rows of cells or columns are numbered from 1 instead.

    `table` is the key that holds the rows, if the user chose one. `expected` are the columns that the caller wants.
    """
    members = _top_level_members(path)
    if table is not None:
        if table not in members or members[table].kind == "scalar":
            raise UserError(f"{path}: `reader.table` is {table!r}, but the file is not an object with rows under it.")
        return _rows_under_key(path, table)
    if not members or any(member.holds_messages for member in members.values()):
        return _consecutive_rows(path)

    wanted = {fold_case(name) for name in expected}
    kinds = {member.kind for member in members.values()}
    if kinds == {"list"} and {"columns", "data"} <= members.keys() and not members["data"].is_list_of_objects:
        return _rows_from_cells(path)
    if kinds == {"object"}:
        has_numbered_rows = all(str(member.first_key).isdigit() for member in members.values())
        has_wanted_column = any(fold_case(key) in wanted for key in members)
        if len(members) < _MAX_COLUMNS and (has_numbered_rows or has_wanted_column):
            return _rows_from_columns(path)
        if len(members) > 1 or "0" in members:
            return _rows_under_key(path, None)
        return _consecutive_rows(path)

    table_keys = [key for key, member in members.items() if _may_hold_rows(key, member, wanted)]
    has_wanted_column = any(fold_case(key) in wanted for key in members if key not in table_keys)
    if "data" in table_keys or (table_keys and not has_wanted_column):
        return _rows_under_key(path, _only_table_key(path, table_keys, members, wanted))
    if kinds == {"list"} and has_wanted_column and not any(member.is_list_of_objects for member in members.values()):
        return _rows_from_columns(path)
    return _consecutive_rows(path)


def _top_level_members(path: Path) -> dict[str, _Member]:
    """Summarize the values of a file that is exactly one object. Return an empty dict for any other file."""
    members: dict[str, _Member] = {}
    with open_json(path) as stream:
        document = next(stream.values, None)
        if not isinstance(document, LazyObject):
            return {}
        if uncompressed(path).suffix.lower() != ".json":
            # The first object of a JSON lines file is most likely a row, so the limit on a row applies to it.
            document = stream.load(document)
        for key, value in document.items():
            if key in members:
                raise BadRow(f"the key {short_json(key)} appears twice in one object. Keep one.")
            member = _summarize(stream, value)
            if len(members) < _MAX_COLUMNS:
                members[key] = member
        has_more_values = any(True for _ in stream.values)
    return {} if has_more_values else members


def _summarize(stream: JsonStream, value: Any) -> _Member:
    """Read through a value, holding only one of its items at a time, and return its summary."""
    if not isinstance(value, LazyList | LazyObject | list | dict):
        stream.load(value)
        return _Member("scalar")
    member = _Member("list" if isinstance(value, LazyList | list) else "object")
    for key, item in _items(value):
        loaded = stream.load(item)
        if member.first_key is None:
            member = _Member(member.kind, key, loaded)
    return member


def _items(container: Any) -> Iterator[tuple[str | int, Any]]:
    """Yield the indices and items of a list, or the keys and values of an object."""
    if isinstance(container, LazyList | list):
        return enumerate(container)
    return iter(container.items())


def _may_hold_rows(key: str, member: _Member, wanted: set[str]) -> bool:
    """Tell whether a top-level value could be the list of rows.

    A list of objects under the name of a column belongs to one row, unless each object has a conversation of its own.
    """
    if not member.is_list_of_objects or fold_case(key) in _ROW_FIELDS:
        return False
    has_conversation = any(
        fold_case(name) in wanted and isinstance(value, list) for name, value in member.first_value.items()
    )
    return has_conversation or fold_case(key) not in wanted


def _only_table_key(path: Path, table_keys: list[str], all_keys: Collection[str], wanted: set[str]) -> str:
    """Return the one key that holds the rows. The other keys must be metadata, such as a version."""
    table_key = table_keys[0]
    if len(table_keys) > 1:
        raise UserError(
            f"{path}: {' and '.join(map(short_json, table_keys))} could each hold the rows. "
            f"Choose one, as in `reader.table = {short_json(table_key)}`."
        )
    for key in all_keys:
        if key != table_key and fold_case(key) in wanted | _ROW_FIELDS:
            raise UserError(
                f"{path}: {short_json(key)} stands beside the rows in {short_json(table_key)}, and would not be used. "
                f"Put it in each row, or set `reader.table = {short_json(table_key)}` to leave it out."
            )
    return table_key


def _consecutive_rows(path: Path) -> Iterator[tuple[int, Row]]:
    """Read JSON lines. From the first line that is not one whole object, stream the rest of the file instead."""
    for number, line in read_lines(path, max_length=_MAX_JSON_LINE_LENGTH):
        if line.isspace():
            continue
        with errors_at(f"{path}:{number}"):
            row = _parse_json_line(line)
        if row is None:
            yield from _streamed_rows(path, first_line=number)
            return
        yield number, row


def _parse_json_line(line: str) -> Row | None:
    """Return the object that fills `line`, or None if the line holds anything else."""
    if not line.startswith("{") or len(line) == _MAX_JSON_LINE_LENGTH:
        return None
    try:
        return parse_json(line)
    except json.JSONDecodeError:
        return None


def _streamed_rows(path: Path, first_line: int) -> Iterator[tuple[int, Row]]:
    """Read `{...} {...}` and `[{...}, {...}]`, wherever their lines break."""
    with open_json(path, first_line) as stream:
        for value in stream.values:
            items = value if isinstance(value, LazyList) else [value]
            for item in items:
                yield _load_row(stream, item)


def _load_row(stream: JsonStream, value: Any) -> tuple[int, Row]:
    if isinstance(value, LazyList):
        raise BadRow('a row must be a JSON object, {...}, but this is a list. With pandas, write `orient="records"`.')
    if not isinstance(value, LazyObject):
        raise BadRow(f"a row must be a JSON object, {{...}}, but this is {short_json(stream.load(value))}.")
    line = stream.line
    return line, stream.load(value)


def _value_under_key(stream: JsonStream, wanted_key: str) -> Any:
    """Return the lazy value of a key that the file's top-level object is known to have."""
    for key, value in next(stream.values).items():
        if key == wanted_key:
            return value
        _summarize(stream, value)
    raise BadRow("the file changed while it was being read. Try again.")


def _rows_under_key(path: Path, key: str | None) -> Iterator[tuple[int, Row]]:
    """Read `{"data": [{...}, {...}]}`, or with no key `{"0": {...}, "1": {...}}`."""
    with open_json(path) as stream:
        table = next(stream.values) if key is None else _value_under_key(stream, key)
        for _, item in _items(table):
            yield _load_row(stream, item)


def _rows_from_cells(path: Path) -> Iterator[tuple[int, Row]]:
    """Read `{"columns": ["a", "b"], "data": [[1, 2], [3, 4]]}`."""
    with open_json(path) as stream:
        columns = [str(name) for name in stream.load(_value_under_key(stream, "columns"))]
        if len(set(columns)) < len(columns):
            raise BadRow(f"two of the columns have the same name: {short_json(columns)}.")
    with open_json(path) as stream:
        for number, item in enumerate(_value_under_key(stream, "data"), start=1):
            cells = stream.load(item)
            if not isinstance(cells, list) or len(cells) != len(columns):
                raise BadRow(
                    f"row {number} must list a value for each of {short_json(columns)}, but is {short_json(cells)}."
                )
            yield number, dict(zip(columns, cells, strict=True))


def _rows_from_columns(path: Path) -> Iterator[tuple[int, Row]]:
    """Read `{"a": {"0": 1, "1": 3}, "b": {"0": 2, "1": 4}}` and `{"a": [1, 3], "b": [2, 4]}`.

    Each column is copied to a temporary file, and the rows are put together by reading those files side by side.
    """
    with ExitStack() as stack:
        column_files = {}
        lengths = {}
        with open_json(path) as stream:
            for column, cells in islice(next(stream.values).items(), _MAX_COLUMNS + 1):
                file = stack.enter_context(tempfile.TemporaryFile())
                column_files[column] = file
                lengths[column] = 0
                for label, cell in _items(cells):
                    pickle.dump((label, stream.load(cell)), file)
                    lengths[column] += 1
                file.seek(0)
        if len(column_files) > _MAX_COLUMNS:
            raise UserError(f"{path}: the table has over {_MAX_COLUMNS} columns. Save it as JSON lines.")
        if len(set(lengths.values())) > 1:
            raise UserError(f"{path}: the columns differ in length: {short_json(lengths)}. Save it as JSON lines.")

        for number in range(1, max(lengths.values()) + 1):
            row = {}
            labels = set()
            for column, file in column_files.items():
                label, row[column] = pickle.load(file)
                labels.add(label)
            if len(labels) > 1:
                raise UserError(f"{path}:{number}: the columns label this row differently. Save it as JSON lines.")
            yield number, row
