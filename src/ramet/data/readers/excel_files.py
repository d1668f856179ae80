"""Streams the rows of a sheet of an Excel workbook."""

import csv
import io
import warnings
from collections.abc import Collection, Iterator
from contextlib import ExitStack, closing
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any

import openpyxl  # type: ignore[import-untyped]

from ramet.data.config import ReaderConfig
from ramet.data.readers.headers import SEARCHED_LINES, Header, column_names, find_header
from ramet.data.values import MAX_ROW_SIZE, TOO_LARGE, BadRow, Row, errors_at, short_json
from ramet.errors import UserError, first_line


def excel_rows(path: Path, reader: ReaderConfig, expected: Collection[str]) -> Iterator[tuple[int, Row]]:
    """Yield each row after its number in the sheet. An empty cell is None."""
    try:
        with ExitStack() as stack:
            yield from _read_workbook(path, reader, expected, stack)
    except UserError:
        raise
    except Exception as error:  # openpyxl lets the errors of its ZIP and XML readers through.
        raise UserError(f"{path}: cannot be read as an Excel workbook: {first_line(error)}") from None


def _read_workbook(
    path: Path, reader: ReaderConfig, expected: Collection[str], stack: ExitStack
) -> Iterator[tuple[int, Row]]:
    workbook = _open_workbook(path, stack, results=False)
    headers = {sheet.title: _find_header(sheet, expected) for sheet in workbook.worksheets}
    tables = {title: header for title, header in headers.items() if header}
    if not tables:
        return
    title = _choose_sheet(path, tables, reader.table, expected)

    # openpyxl gives either formulas or their results, so a second reader follows from the first formula on.
    results = None
    names = None
    for number, cells in enumerate(workbook[title].iter_rows(), start=1):
        if number < tables[title].line:
            continue
        with errors_at(f"{path}:{number}"):
            if results is None and any(cell.data_type == "f" for cell in cells):
                results = _open_workbook(path, stack, results=True)[title].iter_rows(min_row=number)
            shown = cells if results is None else next(results)
            values = [_value(cell, result, reader.keep_crlf) for cell, result in zip(cells, shown, strict=True)]
            texts = ["" if value is None else str(value).strip() for value in values]
            if names is None:
                names = column_names(texts)
            elif any(texts) and list(filter(None, texts)) != list(filter(None, names)):
                yield number, _row(names, values)


def _open_workbook(path: Path, stack: ExitStack, results: bool) -> Any:
    with warnings.catch_warnings(action="ignore"):  # They are about styles and extensions.
        workbook = stack.enter_context(closing(openpyxl.load_workbook(path, read_only=True, data_only=results)))
    for sheet in workbook.worksheets:
        sheet.reset_dimensions()  # Some programs state a sheet's size wrongly, which would cut its rows off.
    return workbook


def _find_header(sheet: Any, expected: Collection[str]) -> Header | None:
    rows = list(islice(sheet.iter_rows(values_only=True), SEARCHED_LINES))
    width = max(map(len, rows), default=0)
    text = io.StringIO()
    writer = csv.writer(text, delimiter="\t", quoting=csv.QUOTE_ALL)
    for row in rows:
        cells = ["" if value is None else " ".join(str(value)[:1000].split()) for value in row]
        writer.writerow(cells + [""] * (width - len(cells)))
    return find_header(text.getvalue().splitlines(), "\t", expected)


def _choose_sheet(path: Path, tables: dict[str, Header], chosen: str | None, expected: Collection[str]) -> str:
    """A sheet that has none of the expected columns, beside one that has, holds notes."""
    if chosen is not None:
        if chosen not in tables:
            raise UserError(f"{path}: `reader.table` is {chosen!r}, but the sheets with rows are: {', '.join(tables)}.")
        return chosen
    titles = [title for title, header in tables.items() if header.count_known(expected)] or list(tables)
    widest = max(len(tables[title].names) for title in titles)
    titles += [title for title in tables if title not in titles and len(tables[title].names) >= max(2, widest)]
    if len(titles) > 1:
        raise UserError(
            f"{path}: the sheets {' and '.join(map(short_json, titles))} could each hold the rows. "
            f"Choose one, as in `reader.table = {short_json(titles[0])}`, or put all rows in one sheet."
        )
    return titles[0]


def _value(cell: Any, result: Any, keep_crlf: bool) -> Any:
    """Return the text that the sheet shows, where the file tells it.

    A date, or a number under a format such as 50% or 007, stays a date or a float, which is refused as text.
    """
    value = result.value
    if value is None and cell.data_type == "f" and result.data_type not in ("s", "str"):
        raise BadRow(
            f"the cell {cell.coordinate} is a formula whose result was never saved. "
            "Open and save the workbook in a spreadsheet, or store the cell as text."
        )
    if result.data_type == "e":  # An error such as #N/A is a missing value, as in pandas.
        return None
    if isinstance(value, str):
        text = value.replace("_x000D_", "\r")
        return (text if keep_crlf else text.replace("\r\n", "\n").replace("\r", "\n")) or None
    if type(value) is int and result.number_format in ("General", "@", "0"):
        return value
    if type(value) is float and result.number_format in ("General", "@"):
        return f"{value:.15g}"  # A spreadsheet shows at most 15 digits.
    return float(value) if type(value) is int else value


def _row(names: list[str], values: list[Any]) -> Row:
    if sum(len(value) for value in values if isinstance(value, str)) > MAX_ROW_SIZE:
        raise BadRow(TOO_LARGE)
    pairs = list(zip_longest(names, values))
    # An unnamed first column is the index that pandas writes.
    for name, value in pairs[1:]:
        if not name and value is not None and str(value).strip():
            raise BadRow(f"{short_json(value)} is in a column that has no name. Name the column, or clear it.")
    return {name: value for name, value in pairs if name}
