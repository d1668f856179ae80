"""What a row may hold: the limits on its size and nesting, and strict JSON."""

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
"""Characters of a text file, or bytes of an Arrow table."""
MAX_DEPTH = 64
"""Lists and objects inside one another, counting the row itself."""

TOO_LARGE = f"the row is over the limit of {MAX_ROW_SIZE:,} characters."
TOO_DEEP = f"the row is nested deeper than the limit of {MAX_DEPTH} levels."

_ESCAPED_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")


class BadRow(Exception):
    """What is wrong with a row, raised by code that does not know where the row is."""


@contextmanager
def errors_at(place: str) -> Iterator[None]:
    try:
        yield
    except BadRow as error:
        raise UserError(f"{place}: {error}") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise BadRow(f"the key {short_json(key)} appears twice in one object. Keep one.")
    return found


_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats)


def decode_json(text: str, start: int) -> tuple[Any, int]:
    """The value at `start`, and its end. Bad syntax raises `JSONDecodeError`, since more text may mend it."""
    try:
        value, end = _DECODER.raw_decode(text, start)
    except RecursionError:
        raise BadRow(TOO_DEEP) from None
    except json.JSONDecodeError:
        raise
    except ValueError:
        raise BadRow("a number has too many digits. Write it as a string.") from None
    if end - start > MAX_ROW_SIZE:
        raise BadRow(TOO_LARGE)
    check_depth(value)
    if _ESCAPED_SURROGATE.search(text, start, end):
        try:
            json.dumps(value, ensure_ascii=False).encode()
        except UnicodeEncodeError as error:
            half = ascii(error.object[error.start])
            raise BadRow(f"{half} is half of a character, as when text is cut inside an emoji. Remove it.") from None
    return value, end


def parse_cell(value: Any, what: str) -> Any:
    """Return `value`, or what it spells if it is a string of JSON, or a list or dict as Python prints it."""
    if not isinstance(value, str):
        return value
    text = value.strip()
    try:
        inner, end = decode_json(text, 0)
        if end < len(text):
            raise json.JSONDecodeError("Extra data", text, end)
    except json.JSONDecodeError as error:
        as_json = _python_as_json(text) if text.startswith(("[", "{")) else None
        if as_json is None:
            hint = " Write it with json.dumps." if re.match(r"\[?\{'", text) else ""
            raise BadRow(
                f"{what} must be JSON, but is {short_json(text)} ({error.msg}: character {error.pos + 1}).{hint}"
            ) from None
        inner, _ = decode_json(as_json, 0)
    return inner


def _python_as_json(text: str) -> str | None:
    """Translate the `repr` that pandas writes into a CSV cell. Return None if `text` is not one. Nothing is run."""
    pieces: list[str] = []
    after_item = False
    try:
        for token in tokenize.generate_tokens(io.StringIO(text).readline):
            if not token.string.strip():
                continue
            is_string = token.type == tokenize.STRING
            if is_string and token.string.startswith('"') and "'" not in token.string:
                return None  # `repr` would not quote it so. This is broken JSON, whose escapes differ from Python's.
            # NumPy prints an array without commas, and Python would join its strings into one.
            if after_item and (is_string or token.string in ("{", "[")):
                pieces.append(",")
            pieces.append(token.string)
            after_item = is_string or token.string in ("}", "]")
        return json.dumps(ast.literal_eval(" ".join(pieces)))
    except (tokenize.TokenError, SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        return None


def check_depth(value: Any) -> None:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        level = [item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list)]
        if not level:
            return
        level = [child for children in level for child in children]
    raise BadRow(TOO_DEEP)


def short_json(value: Any) -> str:
    """Return a value as a message shows it."""
    if isinstance(value, datetime.date | datetime.time):
        return f"the {type(value).__name__} {value}"  # In quotes, it would look like the text that it is not.
    text = json.dumps(value, ensure_ascii=False, default=str)
    return text if len(text) <= 60 else text[:57] + "..."


def fold_case(name: str) -> str:
    """A column, key or role, apart from its letter case and the spaces around it."""
    return name.strip().casefold()
