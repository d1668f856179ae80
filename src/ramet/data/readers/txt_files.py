"""Streams the rows of `.txt` files, each with a single `text` column.

JSON lines and tables are often saved as `.txt` too. `detect_format` recognizes those, for another reader to take.
"""

import re
from collections.abc import Collection, Iterator
from pathlib import Path

from ramet.data.readers.headers import SEPARATORS, find_header, heads_a_table, read_first_lines
from ramet.data.values import MAX_ROW_SIZE, TOO_LARGE, Row
from ramet.errors import UserError
from ramet.files.text import read_lines

_START_OF_JSON = re.compile(r"""\s*(\[\s*)?\{\s*("[^"\n]*"|'[^'\n]*')\s*:""")


def detect_format(path: Path, expected: Collection[str]) -> str:
    """Return what a `.txt` file holds: "JSON", "CSV" or "text". Excel saves a table as `.txt`, with tabs."""
    lines = read_first_lines(path)
    if _START_OF_JSON.match("".join(lines)):
        return "JSON"
    header = find_header(lines, "\t" + SEPARATORS, expected)
    if header is None or len(header.names) < 2 or not header.is_plausible or not heads_a_table(header, lines):
        return "text"
    # Prose has commas too, so any separator but a tab needs familiar names in the header.
    is_table = header.separator == "\t" or header.count_expected(expected) or header.has_common_names(expected)
    return "CSV" if is_table else "text"


def txt_rows(path: Path, sample_by: str | None) -> Iterator[tuple[int, Row]]:
    """Yield the line on which each row starts, and the row.

    `sample_by` says whether a row is a "line" (the default), a "paragraph" or the whole "document". No row is blank.
    """
    lines: list[str] = []
    first_line = 1
    size = 0
    for number, line in read_lines(path, max_length=MAX_ROW_SIZE + 1):
        if "\0" in line:
            raise UserError(f"{path}:{number}: this is not plain text. Save the file as UTF-8.")
        # Joined files have byte order marks in the middle, and old Windows tools end a file with Ctrl-Z.
        line = line.removeprefix("\ufeff")
        is_blank = not line.strip().strip("\x1a")
        if not lines:
            first_line = number
            size = 0
        if not is_blank or (lines and sample_by == "document"):
            lines.append(line)
            size += len(line)
        if size > MAX_ROW_SIZE:
            raise UserError(f"{path}:{first_line}: {TOO_LARGE}")
        ends_row = sample_by in (None, "line") or (sample_by == "paragraph" and is_blank)
        if lines and ends_row:
            yield first_line, _to_row(lines)
            lines = []
    if lines:
        yield first_line, _to_row(lines)


def _to_row(lines: list[str]) -> Row:
    return {"text": "".join(lines).rstrip("\n")}
