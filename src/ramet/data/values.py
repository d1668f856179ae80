"""What all code that handles rows shares: the limits on a row, the error for a bad row, and JSON parsing.

A *row* is one record of a dataset, as a dict from column names to *cells*. Code that finds a mistake in a row raises
`BadRow`, and the caller that knows the row's file and line turns that into a `UserError` with `errors_at`.
"""

import ast
import datetime
import io
import json
import re
import tokenize
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ramet.errors import UserError

Row = dict[str, Any]

MAX_ROW_SIZE = 16_000_000
"""A row may have this many characters in a text file, or this many bytes in an Arrow table."""
MAX_DEPTH = 64
"""Lists and objects may be nested this deep, counting the row itself."""

TOO_LARGE = f"the row is over the limit of {MAX_ROW_SIZE:,} characters."
TOO_DEEP = f"the row is nested deeper than the limit of {MAX_DEPTH} levels."
TOO_MANY_DIGITS = "a number has too many digits. Write it as a string."
HALF_A_CHARACTER = "is half of a character, as when text is cut inside an emoji. Remove it."

_ESCAPED_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
_SHORT_JSON_LENGTH = 60


class BadRow(Exception):
    """A mistake in a row. The message starts in lower case, because `errors_at` puts the row's location before it."""


@contextmanager
def errors_at(location: str) -> Iterator[None]:
    """Turn a `BadRow` from the block into a `UserError` that starts with `location`, such as `train.jsonl:7`."""
    try:
        yield
    except BadRow as error:
        raise UserError(f"{location}: {error}") from None


def short_json(value: Any) -> str:
    """Return a value as an error message shows it: in JSON, and cut short if it is long."""
    if isinstance(value, datetime.date | datetime.time):
        return f"the {type(value).__name__} {value}"  # In quotes, a date would look like a string.
    text = json.dumps(value, ensure_ascii=False, default=str)
    if len(text) <= _SHORT_JSON_LENGTH:
        return text
    return text[: _SHORT_JSON_LENGTH - 3] + "..."


def fold_case(name: str) -> str:
    """Return a column name, key or role in lower case and without surrounding spaces, for comparison."""
    return name.strip().casefold()


def check_depth(value: Any) -> None:
    """Raise `BadRow` if lists and objects are nested deeper than `MAX_DEPTH` in `value`."""
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        containers = [item for item in level if isinstance(item, dict | list)]
        if not containers:
            return
        level = []
        for container in containers:
            level.extend(container.values() if isinstance(container, dict) else container)
    raise BadRow(TOO_DEEP)


def dict_without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Build a JSON object from its keys and values, and raise `BadRow` if a key appears twice."""
    result = dict(pairs)
    if len(result) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise BadRow(f"the key {short_json(key)} appears twice in one object. Keep one.")
    return result


_DECODER = json.JSONDecoder(object_pairs_hook=dict_without_duplicates)


def parse_json(text: str) -> Any:
    """Parse `text` as `json.loads` does, and hold the result to the rules for a row.

    Bad syntax raises `JSONDecodeError`. A duplicate key, a lone surrogate or a value over a limit raises `BadRow`.
    """
    try:
        value = _DECODER.decode(text)
    except RecursionError:
        raise BadRow(TOO_DEEP) from None
    except json.JSONDecodeError:
        raise
    except ValueError:
        raise BadRow(TOO_MANY_DIGITS) from None
    if len(text) > MAX_ROW_SIZE:
        raise BadRow(TOO_LARGE)
    check_depth(value)
    if _ESCAPED_SURROGATE.search(text):
        try:
            json.dumps(value, ensure_ascii=False).encode()
        except UnicodeEncodeError as error:
            raise BadRow(f"{error.object[error.start]!a} {HALF_A_CHARACTER}") from None
    return value


def parse_cell(value: Any, subject: str) -> Any:
    """Parse a cell that is a string of JSON, or a list or dict as Python prints it. Return any other cell unchanged.

    `subject` names the cell in an error message, as in "the tools".
    """
    if not isinstance(value, str):
        return value
    text = value.strip()
    try:
        return parse_json(text)
    except json.JSONDecodeError as error:
        translated = _python_repr_to_json(text) if text.startswith(("[", "{")) else None
        if translated is None:
            hint = " Write it with json.dumps." if re.match(r"\[?\{'", text) else ""
            raise BadRow(
                f"{subject} must be JSON, but is {short_json(text)} ({error.msg}: character {error.pos + 1}).{hint}"
            ) from None
    return parse_json(translated)


def _python_repr_to_json(text: str) -> str | None:
    """Translate the `repr` that pandas writes into a CSV cell, without running it. Return None for any other text."""
    pieces: list[str] = []
    follows_item = False
    try:
        for token in tokenize.generate_tokens(io.StringIO(text).readline):
            if not token.string.strip():
                continue
            is_string = token.type == tokenize.STRING
            if is_string and token.string.startswith('"') and "'" not in token.string:
                # `repr` would use single quotes here. So this is broken JSON, whose escapes differ from Python's.
                return None
            # NumPy prints an array without commas, and Python would join adjacent strings into one.
            if follows_item and (is_string or token.string in ("{", "[")):
                pieces.append(",")
            pieces.append(token.string)
            follows_item = is_string or token.string in ("}", "]")
        return json.dumps(ast.literal_eval(" ".join(pieces)))
    except (tokenize.TokenError, SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        return None
