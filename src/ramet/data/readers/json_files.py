"""Streams the rows of JSON files. The content tells the layout, since the files are often misnamed.

Most hold objects one after another, or in an array. A file that is one object may instead be a whole table:
`{"data": [...]}`, or one of the layouts of pandas' `to_json`.
"""

import pickle
import tempfile
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from ramet.data.formats import uncompressed
from ramet.data.readers.json_scanner import Scanner
from ramet.data.values import BadRow, Row, fold_case, short_json
from ramet.errors import UserError
from ramet.files.text import open_text

_MAX_COLUMNS = 500
"""An object with more keys than this has a key for each row, and only its first keys are looked at."""
_PARTS_OF_A_ROW = {"system", "system_prompt", "tools", "tool_defs", "functions", "image", "images"}


@dataclass(frozen=True)
class _Member:
    """The start of a value in the file's one object."""

    opening: str
    first_key: str | int | None = None
    first_value: Any = None

    @property
    def lists_objects(self) -> bool:
        return self.opening == "[" and isinstance(self.first_value, dict)

    @property
    def holds_messages(self) -> bool:
        """Whether it is a message or a list of them, which makes the object a row."""
        if self.lists_objects:
            keys = set(map(fold_case, self.first_value))
            return {"role", "content"} <= keys or {"from", "value"} <= keys
        return self.first_key in ("role", "content")


def json_rows(path: Path, table: str | None, expected: Collection[str]) -> Iterator[tuple[int, Row]]:
    """Yield each row after the line on which it starts, or after its number where the file is stored by column.

    `table` is the key under which the rows are, if the user chose one.
    """
    members = _members_of_only_object(path)
    if table is not None:
        if table not in members or members[table].opening not in "[{":
            raise UserError(f"{path}: `reader.table` is {table!r}, but the file is not an object with rows under it.")
        return _rows_under(path, table)
    wanted = {fold_case(name) for name in expected}
    openings = {member.opening for member in members.values()}
    if not members or any(member.holds_messages for member in members.values()):
        return _consecutive_rows(path)
    if openings == {"["} and {"columns", "data"} <= members.keys() and not members["data"].lists_objects:
        return _rows_of_cells(path)
    if openings == {"{"}:
        is_numbered = all(str(member.first_key).isdigit() for member in members.values())
        if len(members) < _MAX_COLUMNS and (is_numbered or any(fold_case(key) in wanted for key in members)):
            return _rows_of_columns(path)
        return _rows_under(path, None) if len(members) > 1 or "0" in members else _consecutive_rows(path)
    lists = [key for key, member in members.items() if _may_list_rows(key, member, wanted)]
    has_own_columns = any(fold_case(key) in wanted for key in members if key not in lists)
    if "data" in lists or (lists and not has_own_columns):
        return _rows_under(path, _only_table(path, lists, members, wanted))
    if openings == {"["} and has_own_columns and not any(member.lists_objects for member in members.values()):
        return _rows_of_columns(path)
    return _consecutive_rows(path)


@contextmanager
def _scanning(path: Path) -> Iterator[Scanner]:
    with open_text(path) as file:
        scanner = Scanner(file)
        try:
            yield scanner
        except BadRow as error:
            raise UserError(f"{path}:{scanner.line}: {error}") from None


def _members_of_only_object(path: Path) -> dict[str, _Member]:
    """Return nothing unless the file is exactly one object."""
    if uncompressed(path).suffix.lower() != ".json":
        # JSON lines are held to the limit on a row from their first line on.
        with _scanning(path) as scanner:
            value = scanner.take_value() if scanner.peek() == "{" else {}
            if not value or scanner.peek():
                return {}
        return {key: _member_of(item) for key, item in islice(value.items(), _MAX_COLUMNS)}
    members: dict[str, _Member] = {}
    with _scanning(path) as scanner:
        if scanner.peek() != "{":
            return {}
        for key in scanner.children():
            if key in members:
                raise BadRow(f"the key {short_json(key)} appears twice in one object. Keep one.")
            member = _take_member(scanner)
            if len(members) < _MAX_COLUMNS:
                members[str(key)] = member
        return {} if scanner.peek() else members


def _member_of(value: Any) -> _Member:
    if isinstance(value, dict):
        return _Member("{", *next(iter(value.items()), ()))
    if isinstance(value, list):
        return _Member("[", *next(enumerate(value), ()))
    return _Member("scalar")


def _take_member(scanner: Scanner) -> _Member:
    opening = scanner.peek()
    if opening not in ("[", "{"):
        scanner.take_value()
        return _Member(opening)
    member = _Member(opening)
    for key in scanner.children():
        value = scanner.take_value()
        if member.first_key is None:
            member = _Member(opening, key, value)
    return member


def _may_list_rows(key: str, member: _Member, wanted: set[str]) -> bool:
    """Under the name of a column, objects are the parts of one row, unless each has a conversation of its own."""
    if not member.lists_objects or fold_case(key) in _PARTS_OF_A_ROW:
        return False
    has_conversation = any(
        fold_case(name) in wanted and isinstance(value, list) for name, value in member.first_value.items()
    )
    return has_conversation or fold_case(key) not in wanted


def _only_table(path: Path, lists: list[str], members: Collection[str], wanted: set[str]) -> str:
    """Return the key of the rows. What stands beside them must be metadata, such as a version."""
    if len(lists) > 1:
        raise UserError(
            f"{path}: {' and '.join(map(short_json, lists))} could each hold the rows. "
            f"Choose one, as in `reader.table = {short_json(lists[0])}`."
        )
    for key in members:
        if key not in lists and fold_case(key) in wanted | _PARTS_OF_A_ROW:
            raise UserError(
                f"{path}: {short_json(key)} stands beside the rows in {short_json(lists[0])}, and would not be used. "
                f"Put it in each row, or set `reader.table = {short_json(lists[0])}` to leave it out."
            )
    return lists[0]


def _take_row(scanner: Scanner) -> tuple[int, Row]:
    if scanner.peek() != "{":
        hint = ' With pandas, write `orient="records"`.' if scanner.peek() == "[" else ""
        raise BadRow(f"a row must be a JSON object, {{...}}, but here is {short_json(scanner.rest_of_line())}.{hint}")
    return scanner.line, scanner.take_value()


def _consecutive_rows(path: Path) -> Iterator[tuple[int, Row]]:
    """Read `{...} {...}` and `[{...}, {...}]`."""
    with _scanning(path) as scanner:
        while scanner.peek():
            if scanner.peek() == "[":
                for _ in scanner.children():
                    yield _take_row(scanner)
            else:
                yield _take_row(scanner)


@contextmanager
def _scanning_at(path: Path, key: str | None) -> Iterator[Scanner]:
    """Give a scanner that stands before the value of `key`, or before the whole object."""
    with _scanning(path) as scanner:
        if key is not None:
            for found in scanner.children():
                if found == key:
                    break
                scanner.skip_value()
        yield scanner


def _rows_under(path: Path, key: str | None) -> Iterator[tuple[int, Row]]:
    """Read `{"data": [{...}, {...}]}`, or with no key `{"0": {...}, "1": {...}}`."""
    with _scanning_at(path, key) as scanner:
        for _ in scanner.children():
            yield _take_row(scanner)


def _rows_of_cells(path: Path) -> Iterator[tuple[int, Row]]:
    """Read `{"columns": ["a", "b"], "data": [[1, 2], [3, 4]]}`."""
    with _scanning_at(path, "columns") as scanner:
        columns = list(map(str, scanner.take_value()))
        if len(set(columns)) < len(columns):
            raise BadRow(f"two of the columns have the same name: {short_json(columns)}.")
    with _scanning_at(path, "data") as scanner:
        for number, _ in enumerate(scanner.children(), start=1):
            cells = scanner.take_value()
            if not isinstance(cells, list) or len(cells) != len(columns):
                raise BadRow(
                    f"row {number} must list a value for each of {short_json(columns)}, but is {short_json(cells)}."
                )
            yield number, dict(zip(columns, cells, strict=True))


def _rows_of_columns(path: Path) -> Iterator[tuple[int, Row]]:
    """Read `{"a": {"0": 1, "1": 3}, "b": {"0": 2, "1": 4}}` and `{"a": [1, 3], "b": [2, 4]}`.

    Each column goes to a temporary file, from which the rows are put together.
    """
    with ExitStack() as stack:
        spools = {}
        lengths = {}
        with _scanning(path) as scanner:
            for column in map(str, islice(scanner.children(), _MAX_COLUMNS + 1)):
                spools[column] = stack.enter_context(tempfile.TemporaryFile())
                lengths[column] = 0
                for label in scanner.children():
                    pickle.dump((label, scanner.take_value()), spools[column])
                    lengths[column] += 1
                spools[column].seek(0)
        if len(spools) > _MAX_COLUMNS:
            raise UserError(f"{path}: it has over {_MAX_COLUMNS} columns. Save it as JSON lines.")
        if len(set(lengths.values())) > 1:
            raise UserError(f"{path}: its columns differ in length: {short_json(lengths)}. Save it as JSON lines.")
        for number in range(1, max(lengths.values()) + 1):
            cells = {column: pickle.load(spool) for column, spool in spools.items()}
            if len({label for label, _ in cells.values()}) > 1:
                raise UserError(f"{path}:{number}: the columns label this row differently. Save it as JSON lines.")
            yield number, {column: value for column, (_, value) in cells.items()}
