"""Streams a JSON file that may be too large for memory, with the `json_stream` library.

The library yields *lazy* lists and objects, which read the file as they are iterated and can be iterated only once.
`JsonStream` adds what a reader of rows needs: the current line, and the limits and checks that apply to a row.
`json_files` uses it for everything but JSON lines.
"""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import json_stream
from json_stream.base import StreamingJSONList as LazyList
from json_stream.base import StreamingJSONObject as LazyObject
from json_stream.tokenizer import TokenType
from json_stream_rs_tokenizer import RustTokenizer

from ramet.data.values import (
    HALF_A_CHARACTER,
    MAX_DEPTH,
    MAX_ROW_SIZE,
    TOO_DEEP,
    TOO_LARGE,
    TOO_MANY_DIGITS,
    BadRow,
    dict_without_duplicates,
)
from ramet.errors import UserError
from ramet.files.text import read_lines

__all__ = ["JsonStream", "LazyList", "LazyObject", "open_json"]

_PIECE_LENGTH = 4096
_MAX_INTEGER = 10**sys.int_info.default_max_str_digits
"""Python refuses to print a larger integer."""


@contextmanager
def open_json(path: Path, first_line: int = 1) -> Iterator["JsonStream"]:
    """Stream a file from `first_line` on. Bad JSON or a `BadRow` in the block becomes a `UserError` with its line."""
    stream = JsonStream(path, first_line)
    try:
        yield stream
    except (BadRow, ValueError, OSError) as error:
        # The library replaces an error from its input with an `OSError` of its own, so the stream keeps the original.
        cause = stream.input_error or error
        if isinstance(cause, UserError | OSError):
            raise cause from None
        problem = str(cause) if isinstance(cause, BadRow) else _describe_syntax_error(str(cause), stream.line)
        raise UserError(f"{path}:{stream.value_line or stream.line}: {problem}") from None


def _describe_syntax_error(message: str, line: int) -> str:
    if "surrogate" in message:
        return f"an escape on line {line} {HALF_A_CHARACTER}"
    if "at end of file" in message:
        return "this row is not valid JSON: a string, list or object is never closed. Is the file cut off?"
    reason = re.sub(r" at index \d+$| \(\d\)$", "", message).replace("Unknown operator", "Unexpected")
    return f"this row is not valid JSON ({reason}, on line {line})."


class JsonStream:
    """The values of one JSON file, read from front to back."""

    def __init__(self, path: Path, first_line: int) -> None:
        self.line = 0
        """The line that the parser has reached."""
        self.value_line: int | None = None
        """The line on which the value that `load` is reading starts, or None outside `load`."""
        self.input_error: Exception | None = None
        """The error that ended the reading of the file's text, if there was one."""
        self._characters_in_value = 0
        self.values: Iterator[Any] = json_stream.load_many(self._read(path, first_line), tokenizer=self._tokenize)
        """The file's top-level values. Lists and objects are lazy."""

    def load(self, value: Any) -> Any:
        """Read the rest of the value that the stream has just yielded, and return it as plain lists and dicts."""
        self.value_line = self.line
        plain = _to_plain(value, depth=1)
        self.value_line = None
        self._characters_in_value = 0
        return plain

    def _read(self, path: Path, first_line: int) -> Iterator[str]:
        """Give the parser at most one line at a time, so that the line of each token is known."""
        try:
            for number, text in read_lines(path, max_length=_PIECE_LENGTH):
                if number < first_line:
                    continue
                if self._characters_in_value > MAX_ROW_SIZE + _PIECE_LENGTH:
                    raise BadRow(TOO_LARGE)
                # Joined files have byte order marks in the middle, and old Windows tools end a file with Ctrl-Z.
                if number > self.line:
                    text = text.lstrip("\ufeff\x1a")
                text = text.rstrip("\x1a")
                self.line = number
                self._characters_in_value += len(text)
                if text:
                    yield text
        except (BadRow, UserError) as error:
            self.input_error = error
            raise

    def _tokenize(self, file: Any) -> Iterator[tuple[int, Any]]:
        """Yield the library's tokens without the commas, which its parser treats as optional.

        Between rows they are optional for us too. Inside a row, a missing or extra comma is a mistake.
        """
        tokens: Any = RustTokenizer(file, buffering=_PIECE_LENGTH, correct_cursor=False)
        follows_value = False
        commas = 0
        for kind, token in tokens:
            operator = token if kind == TokenType.OPERATOR else None
            if operator == ",":
                commas += 1
                continue
            starts_value = operator in (None, "[", "{")
            expected_commas = 1 if follows_value and starts_value else 0
            if self.value_line is not None and commas != expected_commas:
                raise ValueError("Expecting a comma" if commas == 0 else "Unexpected comma")
            yield kind, token
            follows_value = operator in (None, "]", "}")
            commas = 0


def _to_plain(value: Any, depth: int) -> Any:
    if isinstance(value, str):
        return value
    if isinstance(value, int) and abs(value) >= _MAX_INTEGER:
        raise BadRow(TOO_MANY_DIGITS)
    if not isinstance(value, LazyList | LazyObject):
        return value
    if depth > MAX_DEPTH:
        raise BadRow(TOO_DEEP)
    if isinstance(value, LazyList):
        return [_to_plain(item, depth + 1) for item in value]
    return dict_without_duplicates([(key, _to_plain(item, depth + 1)) for key, item in value.items()])
