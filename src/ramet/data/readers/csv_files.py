"""Streams the rows of CSV and TSV files. Cells stay strings, exactly as written."""

import csv
import re
from collections.abc import Collection, Iterator
from itertools import islice, zip_longest
from pathlib import Path
from typing import TextIO

from ramet.data.config import ReaderConfig
from ramet.data.formats import uncompressed
from ramet.data.readers.headers import SEARCHED_LINES, SEPARATORS, Header, column_names, find_header
from ramet.data.values import MAX_ROW_SIZE, TOO_LARGE, BadRow, Row, errors_at, short_json
from ramet.errors import UserError
from ramet.files.text import open_text

_QUOTING = (
    'A cell with a separator, a line break or a leading quote goes in "quotes", with its own quotes doubled. '
    "If quotes are text in this file, set `reader.quotes = false`."
)
_NEEDLESS_QUOTES = re.compile(r'"[^",;]+"')


def first_lines(path: Path) -> list[str]:
    """Return the lines among which the header is looked for."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_SIZE + 1))
    lines: list[str] = []
    with open_text(path) as file:
        for line in islice(_bounded_lines(file), SEARCHED_LINES):
            lines.append(line[:100_000])  # A header is short.
            if len(line) > MAX_ROW_SIZE:
                break
    return lines


def csv_rows(path: Path, reader: ReaderConfig, expected: Collection[str]) -> Iterator[tuple[int, Row]]:
    """Yield each row after the line on which it starts."""
    usual_separator = "," if uncompressed(path).suffix.lower() == ".csv" else "\t"
    header = find_header(first_lines(path), usual_separator + SEPARATORS, expected)
    if header is None:
        return
    with open_text(path, keep_line_ends=reader.keep_crlf) as file:
        records = _records(file, path, header, quotes=reader.quotes is not False)
        _, header_cells, header_lines = next(records)
        with errors_at(f"{path}:{header.line}"):
            names = column_names(header_cells)
        # With tabs or bars, spreadsheets quote cells and many programs do not. One that quotes its header does.
        may_be_unquoted = reader.quotes is None and header.separator in "\t|" and '"' not in header_lines[0]
        quote_check = _QuoteCheck(path, header) if may_be_unquoted else None
        for line, cells, source in records:
            if quote_check:
                quote_check.add(line, source)
            bare = [cell.strip().strip("\ufeff\x1a") for cell in cells]
            # Joined files repeat their header.
            if any(bare) and bare != names:
                with errors_at(f"{path}:{line}"):
                    row = _row(names, cells, header)
                yield line, row


def _bounded_lines(file: TextIO) -> Iterator[str]:
    return iter(lambda: file.readline(MAX_ROW_SIZE + 1), "")


def _records(file: TextIO, path: Path, header: Header, quotes: bool) -> Iterator[tuple[int, list[str], list[str]]]:
    """Yield each record from the header on: the number of its first line, its cells, and its lines as written."""
    start = header.line
    source: list[str] = []
    size = 0

    def lines() -> Iterator[str]:
        nonlocal size
        for line in islice(_bounded_lines(file), header.line - 1, None):
            size += len(line)
            if size > MAX_ROW_SIZE:
                raise UserError(f"{path}:{start}: {TOO_LARGE} Is a quote never closed?")
            source.append(line)
            yield line

    reader = csv.reader(
        lines(),
        delimiter=header.separator,
        skipinitialspace=header.padded,
        quoting=csv.QUOTE_MINIMAL if quotes else csv.QUOTE_NONE,
        strict=True,
    )
    try:
        for cells in reader:
            yield start, cells, source
            start = header.line + reader.line_num
            source = []
            size = 0
    except csv.Error as error:
        cause = "a quote is never closed" if "end of data" in str(error) else "text follows a cell's closing quote"
        raise UserError(f"{path}:{start}: {cause}. {_QUOTING}") from None


class _QuoteCheck:
    """Refuses a file whose quotes may be text, which reading them as a spreadsheet's would remove."""

    def __init__(self, path: Path, header: Header) -> None:
        self._path = path
        self._separator = header.separator
        self._width = header.width
        self._first_quoted_line: int | None = None
        self._has_quote_as_text = False

    def add(self, line: int, source: list[str]) -> None:
        """Look at the record that starts on `line`."""
        if not any('"' in text for text in source):
            return
        plain_rows = [text.rstrip("\r\n").split(self._separator) for text in source if text.strip()]
        if any(len(cells) < self._width or any(cells[self._width :]) for cells in plain_rows):
            return  # Only as quoted cells does it fit the header.
        if len(plain_rows) > 1:
            raise self._doubt(line, f"lines {line} to {line + len(source) - 1} may be one row with a quoted cell")
        for cell in plain_rows[0]:
            if _NEEDLESS_QUOTES.fullmatch(cell):
                raise self._doubt(line, f"the quotes around {cell[:60]} may enclose the cell")
            if cell.startswith('"'):
                self._first_quoted_line = self._first_quoted_line or line
            elif '"' in cell:
                self._has_quote_as_text = True
        if self._first_quoted_line and self._has_quote_as_text:
            raise self._doubt(self._first_quoted_line, "the quotes on this line may enclose a cell")

    def _doubt(self, line: int, reading: str) -> UserError:
        return UserError(
            f"{self._path}:{line}: {reading}, or the quotes may be text. "
            "Set `reader.quotes = false` if they are text, or `true` if they enclose cells."
        )


def _row(names: list[str], cells: list[str], header: Header) -> Row:
    # Spreadsheets pad rows with empty cells. An unnamed first column is the index that pandas writes.
    pairs = list(zip_longest(names, cells))
    missing = any(name and cell is None for name, cell in pairs)
    if missing or any(not name and cell and cell.strip() for name, cell in pairs[1:]):
        raise BadRow(
            f"this row has {len(cells)} cell(s) separated by {short_json(header.separator)}, but the header on line "
            f"{header.line} names {len(header.names)}: {short_json(header.names)}. {_QUOTING}"
        )
    return {name: cell for name, cell in pairs if name}
