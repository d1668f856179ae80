"""Finds a table's header and separator, below whatever title a spreadsheet put there."""

import csv
import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass

from ramet.data.values import BadRow, fold_case, short_json

SEARCHED_LINES = 50
SEPARATORS = ",;\t|"
_TITLE_LINES = 5
_USUAL_NAMES = ("id", "question", "answer", "input", "output", "query", "response", "label", "source", "target")
_COLUMN_NAME = re.compile(r"[^\W\d]\S*( \S+){0,3}(?<![:.!])")
"""A few words, and not a number, a sentence or a label such as `Author:`."""


@dataclass(frozen=True)
class Header:
    line: int
    separator: str
    cells: list[str]

    @property
    def names(self) -> list[str]:
        return [cell.strip() for cell in self.cells if cell.strip()]

    @property
    def padded(self) -> bool:
        """Whether it was typed by hand, with a space after each separator."""
        return len(self.cells) > 1 and all(cell.startswith(" ") for cell in self.cells[1:])

    @property
    def width(self) -> int:
        """How many columns it names. An unnamed first one counts, since pandas writes its index there."""
        return len(self.names) + (not self.cells[0].strip())

    @property
    def is_plausible(self) -> bool:
        """Whether each of its cells reads like the name of a column."""
        return all(_COLUMN_NAME.fullmatch(name) for name in self.names)

    def count_known(self, expected: Collection[str]) -> int:
        return len({fold_case(name) for name in expected} & {fold_case(name) for name in self.names})

    def has_usual_names(self, expected: Collection[str]) -> bool:
        """Whether it has two names that tables often use, which is too many for chance."""
        return self.count_known([*expected, *_USUAL_NAMES]) > 1


def column_names(cells: list[str]) -> list[str]:
    """Return the name that a header gives to each column, or "" where it gives none."""
    names = [cell.strip() for cell in cells]
    for name, count in Counter(names).items():
        if name and count > 1:
            raise BadRow(f"the header has {count} columns named {short_json(name)}.")
    return names


def find_header(lines: list[str], separators: str, expected: Collection[str]) -> Header | None:
    """Return the first of `lines` that names an expected column and has only titles above it, or the likeliest.

    Of `separators` that fit equally well, the first is taken.
    """
    readings = []
    for number, line in enumerate(lines, start=1):
        declared = re.match(r'"?sep=(.)"?[,;\t]*\s*$', line, re.IGNORECASE)
        if declared and number == 1:
            separators = declared[1]
        elif line.strip(SEPARATORS + ' "\r\n'):
            readings.append([Header(number, separator, _cells(line, separator)) for separator in separators])
    if not readings:
        return None

    likeliest = [
        max(options, key=lambda header: (header.count_known(expected), len(header.names), len(header.cells)))
        for options in readings
    ]
    for index, header in enumerate(likeliest):
        known = header.count_known(expected)
        if not known or not _only_titles_above(header, lines):
            continue
        if known > 1:
            return header
        # One known word can be chance: a row may have the label `text`, and a title may be `Text`.
        if not any(_is_row_below(above, header, lines) for above in likeliest[:index]):
            return _header_below_title(header, likeliest[index + 1 :], lines, expected) or header
    for options in readings:
        tables = [header for header in options if heads_a_table(header, lines) and _only_titles_above(header, lines)]
        if tables:
            return max(tables, key=lambda header: len(header.names))
    return max(readings[0], key=lambda header: len(header.names))


def _cells(line: str, separator: str) -> list[str]:
    return next(csv.reader([line], delimiter=separator), [])


def _only_titles_above(header: Header, lines: list[str]) -> bool:
    """A title is a comment, fills fewer cells than the header, or is set apart by an empty line."""
    for line in reversed(lines[: header.line - 1]):
        filled = sum(bool(cell.strip()) for cell in _cells(line, header.separator))
        if not filled:
            return True
        if filled >= len(header.names) and not line.lower().startswith(("#", "sep=")):
            return False
    return True


def _is_row_below(above: Header, candidate: Header, lines: list[str]) -> bool:
    """Tell whether `above` could be a header, and the line of `candidate` one of its rows."""
    row = Header(candidate.line, above.separator, _cells(lines[candidate.line - 1], above.separator))
    if len(row.cells) != len(above.cells):
        return False
    has_rows = any(line.strip(SEPARATORS + " \r\n") for line in lines[above.line : candidate.line - 1])
    if len(above.cells) == 1:
        # Any title is as wide as one column, so it takes a one-word name and a row in between.
        return len(candidate.cells) == 1 and has_rows and above.is_plausible and " " not in above.names[0]
    could_be_header = has_rows or (above.is_plausible and (row.padded or not above.padded))
    return could_be_header and above.width >= max(2, len(row.names))


def _header_below_title(
    title: Header, below: list[Header], lines: list[str], expected: Collection[str]
) -> Header | None:
    """Return the header of a table that starts just below `title`, if there is one."""
    header = next((header for header in below[:_TITLE_LINES] if len(header.names) > 1), None)
    if header is None or not heads_a_table(header, lines):
        return None
    if len(title.names) > 1:
        return header if header.count_known(expected) > 1 else None
    return header if header.has_usual_names(expected) or (header.is_plausible and not header.padded) else None


def heads_a_table(header: Header, lines: list[str]) -> bool:
    """Tell whether it could be a header, and the rows below are as wide. The last of them may be cut off."""
    has_columns = len(header.names) > 1 or header.width == len(header.cells) == 2
    if not has_columns or any(len(name) > 64 for name in header.names):
        return False
    below = csv.reader(lines[header.line :], delimiter=header.separator, skipinitialspace=header.padded)
    widths = [len(cells) for cells in below if any(cell.strip() for cell in cells)]
    return 2 * widths.count(len(header.cells)) >= len(widths) > 0
