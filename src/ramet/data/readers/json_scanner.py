"""Steps through a JSON file one value at a time, and knows the line of each.

The standard library's decoder parses every value. `ijson` cannot stand in for this: it rejects the NaN that Python
writes, replaces half an emoji with "?" without a word, and gives no lines.
"""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from ramet.data.values import MAX_ROW_SIZE, TOO_LARGE, BadRow, decode_json, short_json

_BLOCK = 1 << 16
_LONGEST_WORD = 16
"""The window may end inside a number, or inside a word such as -Infinity."""
# Joined files have byte order marks in the middle, and old Windows tools end a file with Ctrl-Z.
_BETWEEN_VALUES = re.compile(r"[\s,\ufeff\x1a]*")


class Scanner:
    """A window on the file, which grows only as far as one value needs. Bad JSON raises `BadRow`."""

    def __init__(self, file: TextIO) -> None:
        self._file = file
        self._text = ""
        self._position = 0
        self.line = 1

    def peek(self) -> str:
        """Move to the next character that is not between values, and return it. At the end, return ""."""
        while True:
            gap = _BETWEEN_VALUES.match(self._text, self._position)
            self._skip(len(gap[0]) if gap else 0)
            if self._position < len(self._text) or not self._read_more():
                return self._text[self._position : self._position + 1]

    def rest_of_line(self) -> str:
        return self._text[self._position : self._position + 100].partition("\n")[0]

    def take_value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = decode_json(self._text, self._position)
            except json.JSONDecodeError as error:
                cut_off = error.msg.startswith("Unterminated") or error.pos > len(self._text) - _LONGEST_WORD
                if cut_off and len(self._text) - self._position > MAX_ROW_SIZE:
                    raise BadRow(TOO_LARGE) from None
                cause = self._explain(error)
                if not (cut_off and self._read_more()):
                    raise BadRow(cause) from None
            else:
                may_go_on = isinstance(value, int | float) and end > len(self._text) - _LONGEST_WORD
                if not (may_go_on and self._read_more()):
                    self._skip(end - self._position)
                    return value

    def children(self) -> Iterator[str | int]:
        """Enter the array or object that is next, and yield each index or key. The caller takes each value."""
        opening = self.peek()
        opening_line = self.line
        self._skip(1)
        count = 0
        while self.peek() != ("]" if opening == "[" else "}"):
            if not self.peek():
                raise BadRow(f"the {opening} of line {opening_line} is never closed. Is the file cut off?")
            yield count if opening == "[" else self._take_key()
            count += 1
        self._skip(1)

    def skip_value(self) -> None:
        """Pass over the next value, without holding more than one of its children."""
        if self.peek() in ("[", "{"):
            for _ in self.children():
                self.take_value()
        else:
            self.take_value()

    def _take_key(self) -> str:
        key = self.take_value()
        if not isinstance(key, str) or self.peek() != ":":
            raise BadRow(f'this row is not valid JSON: {short_json(key)} is not a "key" with a colon after it.')
        self._skip(1)
        self.peek()
        return key

    def _skip(self, count: int) -> None:
        self.line += self._text.count("\n", self._position, self._position + count)
        self._position += count

    def _explain(self, error: json.JSONDecodeError) -> str:
        line = self.line + self._text.count("\n", self._position, error.pos)
        rest = self._text[error.pos : error.pos + 30].partition("\n")[0]
        place = f"before {short_json(rest)} on line {line}" if rest else f"at the end of line {line}"
        return f"this row is not valid JSON: {error.msg.removesuffix(' at').lower()}, {place}."

    def _read_more(self) -> bool:
        """Double the window, so that parsing a long row again and again stays linear."""
        kept = self._text[self._position :]
        block = self._file.read(max(_BLOCK, len(kept)))
        if block:
            self._text = kept + block
            self._position = 0
        return bool(block)
