"""Finds the header and the separator of a table, for the CSV, text and Excel readers.

People put titles, comments and empty rows above a header, so it need not be the first line. The search relies on the
*expected* columns, which are the names that the caller will look for, such as `prompt`. `csv.Sniffer` is no help here:
it does not look for a header below a title, and a title or a table of one column keeps it from finding the separator.
"""

import csv
import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from ramet.data.values import MAX_ROW_SIZE, BadRow, fold_case, short_json
from ramet.files.text import read_lines

SEARCHED_LINES = 50
"""The header must be within this many lines of the start."""
SEPARATORS = ",;\t|"

_MAX_HEADER_LENGTH = 100_000
_MAX_NAME_LENGTH = 64
_MAX_TITLE_LINES = 5
_COMMON_NAMES = ("id", "question", "answer", "input", "output", "query", "response", "label", "source", "target")
_COLUMN_NAME = re.compile(r"[^\W\d]\S*( \S+){0,3}(?<![:.!])")
"""A column's name is a few words. It is not a number, a sentence, or a label such as `Author:`."""
_SEPARATOR_DECLARATION = re.compile(r'"?sep=(.)"?[,;\t]*\s*$', re.IGNORECASE)
"""Excel lets the first line of a file name the separator, as in `sep=;`."""


@dataclass(frozen=True)
class Header:
    """A line that is, or may be, the header of a table, split at one separator. Lines are counted from 1."""

    line: int
    separator: str
    cells: list[str]

    @property
    def names(self) -> list[str]:
        """Return the cells that are not empty."""
        return [cell.strip() for cell in self.cells if cell.strip()]

    @property
    def is_padded(self) -> bool:
        """Tell whether a space follows each separator, as in a file that was typed by hand."""
        return len(self.cells) > 1 and all(cell.startswith(" ") for cell in self.cells[1:])

    @property
    def width(self) -> int:
        """Count the named columns. An unnamed first column counts too, since pandas writes its index there."""
        has_index_column = not self.cells[0].strip()
        return len(self.names) + int(has_index_column)

    @property
    def is_plausible(self) -> bool:
        """Tell whether every cell reads like the name of a column."""
        return all(_COLUMN_NAME.fullmatch(name) for name in self.names)

    def count_expected(self, expected: Collection[str]) -> int:
        """Count how many of the `expected` columns this line names."""
        return len({fold_case(name) for name in expected} & {fold_case(name) for name in self.names})

    def has_common_names(self, expected: Collection[str]) -> bool:
        """Tell whether this line has two names that are expected or common in tables, which is too many for chance."""
        return self.count_expected([*expected, *_COMMON_NAMES]) > 1


def read_first_lines(path: Path) -> list[str]:
    """Return the lines of a text file among which its header is looked for."""
    lines = []
    for number, line in read_lines(path, max_length=MAX_ROW_SIZE + 1):
        lines.append(line[:_MAX_HEADER_LENGTH])
        if number == SEARCHED_LINES or len(line) > MAX_ROW_SIZE:
            break
    return lines


def column_names(cells: list[str]) -> list[str]:
    """Return the name that a header gives to each column, or "" where it gives none. Refuse a duplicate name."""
    names = [cell.strip() for cell in cells]
    for name, count in Counter(names).items():
        if name and count > 1:
            raise BadRow(f"the header has {count} columns named {short_json(name)}. Rename all but one.")
    return names


def find_header(lines: list[str], separators: str, expected: Collection[str]) -> Header | None:
    """Return the likeliest header among `lines`, or None if they are all empty.

    The best is a line that names an expected column, then a line with rows of its own width below, and then the first
    line. Of `separators` that fit equally well, the first is taken.
    """
    # The csv module limits a cell to 128 KiB by default. Every reader of tables comes through here before it reads on.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_SIZE + 1))
    candidates_by_line = _split_lines(lines, separators)
    if not candidates_by_line:
        return None
    header = _header_with_expected_column(candidates_by_line, lines, expected)
    if header is not None:
        return header
    for candidates in candidates_by_line:
        tables = [header for header in candidates if heads_a_table(header, lines) and _only_titles_above(header, lines)]
        if tables:
            return max(tables, key=lambda header: len(header.names))
    return max(candidates_by_line[0], key=lambda header: len(header.names))


def heads_a_table(header: Header, lines: list[str]) -> bool:
    """Tell whether `header` names several columns, and at least half of the rows below it are as wide.

    Not all have to be, because the last of `lines` may be cut off inside a row.
    """
    is_index_and_one_column = header.width == 2 and len(header.cells) == 2
    has_columns = len(header.names) > 1 or is_index_and_one_column
    if not has_columns or any(len(name) > _MAX_NAME_LENGTH for name in header.names):
        return False
    rows = csv.reader(lines[header.line :], delimiter=header.separator, skipinitialspace=header.is_padded)
    widths = [len(cells) for cells in rows if any(cell.strip() for cell in cells)]
    return bool(widths) and 2 * widths.count(len(header.cells)) >= len(widths)


def _split_lines(lines: list[str], separators: str) -> list[list[Header]]:
    """Return, for each line that is not empty, one candidate header for each separator."""
    candidates_by_line = []
    for number, line in enumerate(lines, start=1):
        declaration = _SEPARATOR_DECLARATION.match(line)
        if declaration and number == 1:
            separators = declaration[1]
        elif line.strip(SEPARATORS + ' "\r\n'):
            candidates_by_line.append([Header(number, separator, _split(line, separator)) for separator in separators])
    return candidates_by_line


def _split(line: str, separator: str) -> list[str]:
    return next(csv.reader([line], delimiter=separator), [])


def _header_with_expected_column(
    candidates_by_line: list[list[Header]], lines: list[str], expected: Collection[str]
) -> Header | None:
    """Return the first line that names an expected column and has only titles above it, if there is one."""

    def score(header: Header) -> tuple[int, int, int]:
        return header.count_expected(expected), len(header.names), len(header.cells)

    best_by_line = [max(candidates, key=score) for candidates in candidates_by_line]
    for index, header in enumerate(best_by_line):
        matches = header.count_expected(expected)
        if not matches or not _only_titles_above(header, lines):
            continue
        if matches > 1:
            return header
        # One expected word can be chance: a row may have the label `text`, and a title may be `Text`.
        if not any(_is_row_below(above, header, lines) for above in best_by_line[:index]):
            return _header_below_title(header, best_by_line[index + 1 :], lines, expected) or header
    return None


def _only_titles_above(header: Header, lines: list[str]) -> bool:
    """Tell whether each line above `header` is a comment, fills fewer cells, or is set apart by an empty line."""
    for line in reversed(lines[: header.line - 1]):
        filled_cells = sum(bool(cell.strip()) for cell in _split(line, header.separator))
        if not filled_cells:
            return True
        if filled_cells >= len(header.names) and not line.lower().startswith(("#", "sep=")):
            return False
    return True


def _is_row_below(above: Header, candidate: Header, lines: list[str]) -> bool:
    """Tell whether `above` could be the header, with the line of `candidate` as one of its rows."""
    row = Header(candidate.line, above.separator, _split(lines[candidate.line - 1], above.separator))
    if len(row.cells) != len(above.cells):
        return False
    lines_between = lines[above.line : candidate.line - 1]
    has_rows_between = any(line.strip(SEPARATORS + " \r\n") for line in lines_between)
    if len(above.cells) == 1:
        # Any title is as wide as one column, so such a header needs a one-word name and a row in between.
        return len(candidate.cells) == 1 and has_rows_between and above.is_plausible and " " not in above.names[0]
    is_spaced_alike = row.is_padded or not above.is_padded
    could_be_header = has_rows_between or (above.is_plausible and is_spaced_alike)
    return could_be_header and above.width >= max(2, len(row.names))


def _header_below_title(
    title: Header, below: list[Header], lines: list[str], expected: Collection[str]
) -> Header | None:
    """Return the header of a table that starts just below `title`, if there is one."""
    header = next((header for header in below[:_MAX_TITLE_LINES] if len(header.names) > 1), None)
    if header is None or not heads_a_table(header, lines):
        return None
    if len(title.names) > 1:
        is_header = header.count_expected(expected) > 1
    else:
        is_header = header.has_common_names(expected) or (header.is_plausible and not header.is_padded)
    return header if is_header else None
