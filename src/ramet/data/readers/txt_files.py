"""Streams the rows of `.txt` files, each as a `text` column."""

import re
from collections.abc import Collection, Iterator
from pathlib import Path

from ramet.data.readers.csv_files import first_lines
from ramet.data.readers.headers import SEPARATORS, find_header, heads_a_table
from ramet.data.values import MAX_ROW_SIZE, TOO_LARGE, Row
from ramet.errors import UserError
from ramet.files.text import open_text

_START_OF_JSON = re.compile(r"""\s*(\[\s*)?\{\s*("[^"\n]*"|'[^'\n]*')\s*:""")


def format_inside(path: Path, expected: Collection[str]) -> str:
    """Tell plain text from JSON lines, and from a table, which Excel saves as `.txt` with tabs."""
    lines = first_lines(path)
    if _START_OF_JSON.match("".join(lines)):
        return "JSON"
    header = find_header(lines, "\t" + SEPARATORS, expected)
    if header is None or len(header.names) < 2 or not (header.is_plausible and heads_a_table(header, lines)):
        return "text"
    is_table = header.separator == "\t" or header.count_known(expected) or header.has_usual_names(expected)
    return "CSV" if is_table else "text"


def txt_rows(path: Path, sample_by: str | None) -> Iterator[tuple[int, Row]]:
    """Yield each line, paragraph or document that is not blank, after the line on which it starts."""
    lines: list[str] = []
    start = 1
    size = 0
    with open_text(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_SIZE + 1), ""), start=1):
            if "\0" in line:
                raise UserError(f"{path}:{number}: this is not plain text. Save the file as UTF-8.")
            line = line.removeprefix("\ufeff")  # Joined files have byte order marks in the middle.
            is_blank = not line.strip().strip("\x1a")
            if not lines:
                start = number
                size = 0
            if not is_blank or (lines and sample_by == "document"):
                lines.append(line)
                size += len(line)
            if size > MAX_ROW_SIZE:
                raise UserError(f"{path}:{start}: {TOO_LARGE}")
            if lines and (sample_by in (None, "line") or (is_blank and sample_by == "paragraph")):
                yield start, {"text": "".join(lines).rstrip("\n")}
                lines = []
    if lines:
        yield start, {"text": "".join(lines).rstrip("\n")}
