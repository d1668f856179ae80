"""Streams the rows of CSV and TSV files.

`headers` finds the header and the separator, and the standard library's `csv` splits the cells. Cells stay strings,
exactly as they are written, so `007` does not become a number and `NA` does not become a missing value.
"""

import csv
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path

from ramet.data.config import ReaderConfig
from ramet.data.formats import uncompressed
from ramet.data.readers.headers import SEPARATORS, Header, column_names, find_header, read_first_lines
from ramet.data.values import MAX_ROW_SIZE, TOO_LARGE, BadRow, Row, errors_at, short_json
from ramet.errors import UserError
from ramet.files.text import read_lines

_QUOTING_ADVICE = (
    'A cell with a separator, a line break or a leading quote goes in "quotes", with its own quotes doubled. '
    "If quotes are text in this file, set `reader.quotes = false`."
)
_NEEDLESSLY_QUOTED = re.compile(r'"[^",;]+"')
"""This matches a quoted cell that a spreadsheet would have had no reason to quote."""


@dataclass
class _Record:
    """One record of a CSV file, which spans several lines if a quoted cell has line breaks."""

    first_line: int
    cells: list[str]
    raw_lines: list[str]


def csv_rows(path: Path, reader: ReaderConfig, expected: Collection[str]) -> Iterator[tuple[int, Row]]:
    """Yield the line on which each row starts, and the row. The `expected` columns help to find the header."""
    default_separator = "," if uncompressed(path).suffix.lower() == ".csv" else "\t"
    header = find_header(read_first_lines(path), default_separator + SEPARATORS, expected)
    if header is None:
        return
    records = _read_records(path, header, reader)
    header_record = next(records)
    with errors_at(f"{path}:{header.line}"):
        names = column_names(header_record.cells)

    # With tabs or bars, spreadsheets quote cells and many programs do not. A quoted header settles the question.
    may_be_unquoted = reader.quotes is None and header.separator in "\t|" and '"' not in header_record.raw_lines[0]
    quote_check = _QuoteCheck(path, header)
    for record in records:
        if may_be_unquoted:
            quote_check.add(record)
        # Files that were joined repeat their header, and may have byte order marks or Ctrl-Z in the middle.
        bare_cells = [cell.strip().strip("\ufeff\x1a") for cell in record.cells]
        if not any(bare_cells) or bare_cells == names:
            continue
        with errors_at(f"{path}:{record.first_line}"):
            row = _to_row(names, record.cells, header)
        yield record.first_line, row


def _read_records(path: Path, header: Header, reader: ReaderConfig) -> Iterator[_Record]:
    """Yield each record of the file, starting with the header."""
    first_line = header.line
    raw_lines: list[str] = []
    size = 0

    def lines() -> Iterator[str]:
        nonlocal size
        for number, line in read_lines(path, max_length=MAX_ROW_SIZE + 1, keep_line_ends=reader.keep_crlf):
            if number < header.line:
                continue
            size += len(line)
            if size > MAX_ROW_SIZE:
                raise UserError(f"{path}:{first_line}: {TOO_LARGE} Is a quote never closed?")
            raw_lines.append(line)
            yield line

    parser = csv.reader(
        lines(),
        delimiter=header.separator,
        skipinitialspace=header.is_padded,
        quoting=csv.QUOTE_NONE if reader.quotes is False else csv.QUOTE_MINIMAL,
        strict=True,
    )
    try:
        for cells in parser:
            yield _Record(first_line, cells, raw_lines)
            first_line = header.line + parser.line_num
            raw_lines = []
            size = 0
    except csv.Error as error:
        cause = "a quote is never closed" if "end of data" in str(error) else "text follows a cell's closing quote"
        raise UserError(f"{path}:{first_line}: {cause}. {_QUOTING_ADVICE}") from None


def _to_row(names: list[str], cells: list[str], header: Header) -> Row:
    """Pair the cells with the names of their columns, and refuse a record with too few or too many cells."""
    pairs = list(zip_longest(names, cells))
    lacks_a_cell = any(name and cell is None for name, cell in pairs)
    # Spreadsheets pad rows with empty cells, and an unnamed first column is the index that pandas writes.
    has_unnamed_cell = any(not name and cell and cell.strip() for name, cell in pairs[1:])
    if lacks_a_cell or has_unnamed_cell:
        raise BadRow(
            f"this row has {len(cells)} cell(s) separated by {short_json(header.separator)}, but the header on line "
            f"{header.line} names {len(header.names)}: {short_json(header.names)}. {_QUOTING_ADVICE}"
        )
    return {name: cell for name, cell in pairs if name}


class _QuoteCheck:
    """Refuses a file in which quotes may be part of the text, since reading them as CSV quoting would remove them."""

    def __init__(self, path: Path, header: Header) -> None:
        self._path = path
        self._separator = header.separator
        self._width = header.width
        self._first_quoted_line: int | None = None
        self._has_quote_as_text = False

    def add(self, record: _Record) -> None:
        """Raise `UserError` if this record, together with the earlier ones, can be read in both ways."""
        if not any('"' in text for text in record.raw_lines):
            return
        unquoted_rows = [text.rstrip("\r\n").split(self._separator) for text in record.raw_lines if text.strip()]
        if any(len(cells) < self._width or any(cells[self._width :]) for cells in unquoted_rows):
            return  # The record fits the header only if its quotes enclose cells.

        line = record.first_line
        if len(unquoted_rows) > 1:
            last_line = line + len(record.raw_lines) - 1
            raise self._ambiguity_error(line, f"lines {line} to {last_line} may be one row with a quoted cell")
        for cell in unquoted_rows[0]:
            if _NEEDLESSLY_QUOTED.fullmatch(cell):
                raise self._ambiguity_error(line, f"the quotes around {cell[:60]} may enclose the cell")
            if cell.startswith('"'):
                self._first_quoted_line = self._first_quoted_line or line
            elif '"' in cell:
                self._has_quote_as_text = True
        if self._first_quoted_line and self._has_quote_as_text:
            raise self._ambiguity_error(self._first_quoted_line, "the quotes on this line may enclose a cell")

    def _ambiguity_error(self, line: int, quoted_reading: str) -> UserError:
        return UserError(
            f"{self._path}:{line}: {quoted_reading}, or the quotes may be text. "
            "Set `reader.quotes = false` if they are text, or `true` if they enclose cells."
        )
