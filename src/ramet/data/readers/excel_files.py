"""Streams the rows of one sheet of an Excel workbook, with openpyxl.

The header is found as in a CSV file. A cell gives the text that the sheet shows, wherever the file records enough to
know that text.
"""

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

# These are values of a cell's `data_type` in openpyxl.
_FORMULA = "f"
_ERROR = "e"
_STRINGS = ("s", "str")


def excel_rows(path: Path, reader: ReaderConfig, expected: Collection[str]) -> Iterator[tuple[int, Row]]:
    """Yield each row's number in the sheet, and the row. An empty cell is None."""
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
    workbook = _open_workbook(path, stack, formula_results=False)
    headers = {}
    for sheet in workbook.worksheets:
        header = _find_sheet_header(sheet, expected)
        if header is not None:
            headers[sheet.title] = header
    if not headers:
        return
    title = _choose_sheet(path, headers, reader.table, expected)

    # openpyxl gives either formulas or their results. From the first formula on, a second reader supplies the results.
    result_rows = None
    names = None
    for number, cells in enumerate(workbook[title].iter_rows(), start=1):
        if number < headers[title].line:
            continue
        if result_rows is None and any(cell.data_type == _FORMULA for cell in cells):
            result_rows = _open_workbook(path, stack, formula_results=True)[title].iter_rows(min_row=number)
        results = cells if result_rows is None else next(result_rows)
        with errors_at(f"{path}:{number}"):
            values = [_cell_value(cell, result, reader.keep_crlf) for cell, result in zip(cells, results, strict=True)]
            texts = ["" if value is None else str(value).strip() for value in values]
            if names is None:
                names = column_names(texts)
                continue
            repeats_header = [text for text in texts if text] == [name for name in names if name]
            if any(texts) and not repeats_header:
                yield number, _to_row(names, values)


def _open_workbook(path: Path, stack: ExitStack, formula_results: bool) -> Any:
    """Open a workbook for streaming, until `stack` closes."""
    with warnings.catch_warnings(action="ignore"):  # The warnings are about styles and extensions.
        workbook = openpyxl.load_workbook(path, read_only=True, data_only=formula_results)
    stack.enter_context(closing(workbook))
    for sheet in workbook.worksheets:
        sheet.reset_dimensions()  # Some programs state a sheet's size wrongly, which would cut its rows off.
    return workbook


def _find_sheet_header(sheet: Any, expected: Collection[str]) -> Header | None:
    """Write the first rows of a sheet as TSV, one to a line, and look for the header in that text."""
    rows = list(islice(sheet.iter_rows(values_only=True), SEARCHED_LINES))
    width = max(map(len, rows), default=0)
    text = io.StringIO()
    writer = csv.writer(text, delimiter="\t", quoting=csv.QUOTE_ALL)
    for row in rows:
        cells = ["" if value is None else " ".join(str(value)[:1000].split()) for value in row]
        writer.writerow(cells + [""] * (width - len(cells)))
    return find_header(text.getvalue().splitlines(), "\t", expected)


def _choose_sheet(path: Path, headers: dict[str, Header], chosen: str | None, expected: Collection[str]) -> str:
    """Return the title of the sheet that holds the rows, which is `chosen` if the user set `reader.table`.

    Beside a sheet with an expected column, a narrower sheet without one is taken for notes.
    """
    if chosen is not None:
        if chosen not in headers:
            raise UserError(
                f"{path}: `reader.table` is {chosen!r}, but the sheets with rows are: {', '.join(headers)}."
            )
        return chosen
    titles = [title for title, header in headers.items() if header.count_expected(expected)] or list(headers)
    widest = max(len(headers[title].names) for title in titles)
    titles += [title for title in headers if title not in titles and len(headers[title].names) >= max(2, widest)]
    if len(titles) > 1:
        raise UserError(
            f"{path}: the sheets {' and '.join(map(short_json, titles))} could each hold the rows. "
            f"Choose one, as in `reader.table = {short_json(titles[0])}`, or put all rows in one sheet."
        )
    return titles[0]


def _cell_value(cell: Any, result: Any, keep_crlf: bool) -> Any:
    """Return the value of a cell. `result` is the same cell, with a formula replaced by its saved result.

    The text of a date, or of a number with a format such as 50% or 007, is not known. Such a value is returned as a
    date or a float, which is refused later if it is used as text.
    """
    value = result.value
    if value is None and cell.data_type == _FORMULA and result.data_type not in _STRINGS:
        raise BadRow(
            f"the cell {cell.coordinate} is a formula whose result was never saved. "
            "Open and save the workbook in a spreadsheet, or store the cell as text."
        )
    if result.data_type == _ERROR:  # An error such as #N/A is a missing value, as in pandas.
        return None
    if isinstance(value, str):
        text = value.replace("_x000D_", "\r")  # openpyxl leaves Excel's escape for a carriage return in the text.
        if not keep_crlf:
            text = text.replace("\r\n", "\n").replace("\r", "\n")
        return text or None
    if type(value) is int:
        return value if result.number_format in ("General", "@", "0") else float(value)
    if type(value) is float and result.number_format in ("General", "@"):
        return f"{value:.15g}"  # A spreadsheet shows at most 15 digits.
    return value


def _to_row(names: list[str], values: list[Any]) -> Row:
    """Pair the values with the names of their columns, and refuse a value that has no column."""
    if sum(len(value) for value in values if isinstance(value, str)) > MAX_ROW_SIZE:
        raise BadRow(TOO_LARGE)
    pairs = list(zip_longest(names, values))
    # An unnamed first column is the index that pandas writes.
    for name, value in pairs[1:]:
        if not name and value is not None and str(value).strip():
            raise BadRow(f"{short_json(value)} is in a column that has no name. Name the column, or clear it.")
    return {name: value for name, value in pairs if name}
