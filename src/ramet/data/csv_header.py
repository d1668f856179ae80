"""Finds a CSV or TSV file's header and separator, below whatever title a spreadsheet put there."""

import csv
import re
from collections.abc import Collection
from dataclasses import dataclass

from ramet.data.values import folded

SEARCHED_LINES = 50
_SEPARATORS = ",;\t|"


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
        """Typed by hand, with a space after each separator."""
        return len(self.cells) > 1 and all(cell.startswith(" ") for cell in self.cells[1:])


def find_header(lines: list[str], usual_separator: str, expected: Collection[str]) -> Header | None:
    """The first of `lines` that names an expected column and has only titles above it, or else the likeliest."""
    separators = usual_separator + _SEPARATORS
    readings = []
    for number, line in enumerate(lines, start=1):
        if declared := re.match(r'"?sep=(.)"?[,;\t]*\s*$', line, re.IGNORECASE) if number == 1 else None:
            separators = declared[1]
        elif line.strip(_SEPARATORS + ' "\r\n'):
            readings.append([Header(number, separator, _cells(line, separator)) for separator in separators])
    if not readings:
        return None

    wanted = {folded(name) for name in expected}

    def known_names(header: Header) -> int:
        return len(wanted & {folded(name) for name in header.names})

    for options in readings:
        header = max(options, key=lambda header: (known_names(header), len(header.names), len(header.cells)))
        if known_names(header) and _only_titles_above(header, lines):
            return header
    for options in readings:
        tables = [header for header in options if _heads_a_table(header, lines) and _only_titles_above(header, lines)]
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


def _heads_a_table(header: Header, lines: list[str]) -> bool:
    """Whether it could be a header, and the rows below are as wide. The last of them may be cut off."""
    if len(header.names) < 2 or any(len(name) > 64 for name in header.names):
        return False
    below = csv.reader(lines[header.line :], delimiter=header.separator, skipinitialspace=header.padded)
    widths = [len(cells) for cells in below if any(cell.strip() for cell in cells)]
    return 2 * widths.count(len(header.cells)) >= len(widths) > 0
