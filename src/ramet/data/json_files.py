"""Streams the rows of JSON lines and of JSON arrays. The content tells which, since the two are often misnamed."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from ramet.data.values import MAX_ROW_SIZE, TOO_LARGE, BadRow, Row, blaming, brief, decode_json
from ramet.errors import UserError
from ramet.text_files import open_text

_BLOCK = 1 << 16
# Joined files have byte order marks in the middle, and old Windows tools end a file with Ctrl-Z.
_BETWEEN_ROWS = re.compile(r"[\s,\ufeff\x1a]*")


def json_rows(path: Path) -> Iterator[tuple[int, Row]]:
    """Each row, after the line on which it starts."""
    with open_text(path) as file:
        scanner = _Scanner(file)
        array_line = None
        while character := scanner.peek():
            line = scanner.line
            if character == "{":
                with blaming(f"{path}:{line}"):
                    row = scanner.take_object()
                yield line, row
            elif character == ("]" if array_line else "["):
                array_line = None if array_line else line
                scanner.skip(1)
            else:
                raise UserError(
                    f"{path}:{line}: a row must be a JSON object, {{...}}, but here is {brief(scanner.rest_of_line())}."
                )
        if array_line:
            raise UserError(f"{path}:{scanner.line}: the [ of line {array_line} is never closed. Is the file cut off?")


class _Scanner:
    """A window on the file, which grows only as far as one row needs."""

    def __init__(self, file: TextIO) -> None:
        self._file = file
        self._text, self._position = "", 0
        self._after_return = False
        self.line = 1

    def peek(self) -> str:
        """The next character that is not between rows, or "" at the end."""
        while True:
            gap = _BETWEEN_ROWS.match(self._text, self._position)
            self.skip(len(gap[0]) if gap else 0)
            if self._position < len(self._text) or not self._read_more():
                return self._text[self._position : self._position + 1]

    def skip(self, count: int) -> None:
        self.line += self._text.count("\n", self._position, self._position + count)
        self._position += count

    def rest_of_line(self) -> str:
        return self._text[self._position : self._position + 100].partition("\n")[0]

    def take_object(self) -> Row:
        while True:
            try:
                row, end = decode_json(self._text, self._position)
            except json.JSONDecodeError as error:
                # The window may end inside a string, or inside a word such as -Infinity.
                cut_off = error.msg.startswith("Unterminated") or error.pos > len(self._text) - 16
                if cut_off and len(self._text) - self._position > MAX_ROW_SIZE:
                    raise BadRow(TOO_LARGE) from None
                cause = self._explain(error)
                if not (cut_off and self._read_more()):
                    raise BadRow(cause) from None
            else:
                self.skip(end - self._position)
                return row

    def _explain(self, error: json.JSONDecodeError) -> str:
        line = self.line + self._text.count("\n", self._position, error.pos)
        rest = self._text[error.pos : error.pos + 30].partition("\n")[0]
        place = f"before {brief(rest)} on line {line}" if rest else f"at the end of line {line}"
        return f"this row is not valid JSON: {error.msg.removesuffix(' at').lower()}, {place}."

    def _read_more(self) -> bool:
        """Doubles the window, so that parsing a long row again and again stays linear."""
        kept = self._text[self._position :]
        block = self._file.read(max(_BLOCK, len(kept)))
        if not block:
            return False
        # JSON has no raw line ends inside strings, so rewriting them changes no value.
        fresh = block.removeprefix("\n") if self._after_return else block
        self._after_return = block.endswith("\r")
        self._text, self._position = kept + fresh.replace("\r\n", "\n").replace("\r", "\n"), 0
        return True
