"""Streams the rows of CSV and TSV files. Cells stay strings, exactly as written."""

import csv
from collections import Counter
from collections.abc import Collection, Iterator
from itertools import islice, zip_longest
from pathlib import Path
from typing import TextIO

from ramet.data.csv_header import SEARCHED_LINES, Header, find_header
from ramet.data.values import MAX_ROW_SIZE, TOO_LARGE, BadRow, Row, blaming, brief
from ramet.errors import UserError
from ramet.text_files import open_text

_QUOTING = 'A cell with a separator, a line break or a leading quote goes in "quotes", with its own quotes doubled.'


def csv_rows(path: Path, expected: Collection[str]) -> Iterator[tuple[int, Row]]:
    """Each row, after the line on which it starts."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_SIZE + 1))
    with open_text(path) as file:
        header = find_header(_first_lines(file), "," if path.suffix.lower() == ".csv" else "\t", expected)
    if header is None:
        return
    with open_text(path) as file:
        records = _records(file, path, header)
        _, header_cells = next(records)
        names = [cell.strip() for cell in header_cells]
        for name, count in Counter(names).items():
            if name and count > 1:
                raise UserError(f"{path}:{header.line}: the header has {count} columns named {brief(name)}.")
        for line, cells in records:
            bare = [cell.strip().strip("\ufeff\x1a") for cell in cells]
            # Joined files repeat their header.
            if any(bare) and bare != names:
                with blaming(f"{path}:{line}"):
                    row = _row(names, cells, header)
                yield line, row


def _first_lines(file: TextIO) -> list[str]:
    """Only the start of a long line is kept: a header is short."""
    lines: list[str] = []
    while len(lines) < SEARCHED_LINES and (line := file.readline(MAX_ROW_SIZE)):
        lines.append(line[:100_000])
        if len(line) == MAX_ROW_SIZE:
            break
    return lines


def _records(file: TextIO, path: Path, header: Header) -> Iterator[tuple[int, list[str]]]:
    """From the header on."""
    size = 0

    def lines() -> Iterator[str]:
        nonlocal size
        for line in islice(iter(lambda: file.readline(MAX_ROW_SIZE + 1), ""), header.line - 1, None):
            size += len(line)
            if size > MAX_ROW_SIZE:
                raise UserError(f"{path}:{start}: {TOO_LARGE} Is a quote never closed?")
            yield line

    start = header.line
    reader = csv.reader(lines(), delimiter=header.separator, skipinitialspace=header.padded, strict=True)
    try:
        for cells in reader:
            yield start, cells
            start, size = header.line + reader.line_num, 0
    except csv.Error as error:
        cause = "a quote is never closed" if "end of data" in str(error) else "text follows a cell's closing quote"
        raise UserError(f"{path}:{start}: {cause}. {_QUOTING}") from None


def _row(names: list[str], cells: list[str], header: Header) -> Row:
    # Spreadsheets pad rows with empty cells. An unnamed first column is the index that pandas writes.
    pairs = list(zip_longest(names, cells))
    missing = any(name and cell is None for name, cell in pairs)
    if missing or any(not name and cell and cell.strip() for name, cell in pairs[1:]):
        raise BadRow(
            f"this row has {len(cells)} cell(s) separated by {brief(header.separator)}, but the header on line "
            f"{header.line} names {len(header.names)}: {brief(header.names)}. {_QUOTING}"
        )
    return {name: cell for name, cell in pairs if name}
