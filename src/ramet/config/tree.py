"""A config as a tree whose values remember where they were written.

The loader keeps a config in this form until it is validated. A value's `Origin` tells which folder a relative path
starts from, and lets an error name the file and line, or the flag. This module also converts values to and from the
text in which a user writes them.
"""

import json
import os
import re
import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ramet.config.option_types import TYPE_KEY, OptionType
from ramet.errors import UserError
from ramet.redaction import redact

Key = tuple[str | int, ...]
"""The path from the top of a config to a value, as table keys and list indices."""

MAX_DEPTH = 64
"""How deeply the tables and lists of a config may be nested."""
_MAX_LINES_SEARCHED = 500


@dataclass(frozen=True)
class Origin:
    """Where the user wrote a key: in a file, in a flag, or otherwise in a dict. Its `str` opens an error message."""

    key: Key = ()
    file: Path | None = None
    file_text: str = ""
    is_flag: bool = False

    def __truediv__(self, part: str | int) -> "Origin":
        """Return the origin of a key or an item inside this value."""
        return replace(self, key=(*self.key, part))

    def __str__(self) -> str:
        if self.file is None:
            return self.format_key(self.key)
        line = _find_line(self.file_text, self.key)
        place = f"{self.file}, line {line}" if line else str(self.file)
        return f"{place}: {self.format_key(self.key)}" if self.key else place

    def format_key(self, key: Key) -> str:
        """Write a key in this origin's notation: `--source.0.name` for a flag, and otherwise `source[0].name`."""
        if self.is_flag:
            return "--" + ".".join(map(str, key))
        parts = [f"[{part}]" if isinstance(part, int) else f".{part}" for part in key]
        return "".join(parts).removeprefix(".")


class FlagText(str):
    """The value of a flag. It stays text until the type of its option says whether `007` is a name or a number."""


@dataclass
class Node:
    """One value of a config, with its origin."""

    value: Any
    """A dict of nodes, a list of nodes, or a plain value."""
    origin: Origin

    def children(self) -> dict[Any, "Node"]:
        """Return the nodes directly inside this one, by key or by index."""
        if isinstance(self.value, list):
            return dict(enumerate(self.value))
        if isinstance(self.value, dict):
            return self.value
        return {}

    def plain(self) -> Any:
        """Return the value as ordinary dicts and lists, without origins."""
        if isinstance(self.value, dict):
            return {key: child.plain() for key, child in self.value.items()}
        if isinstance(self.value, list):
            return [child.plain() for child in self.value]
        return self.value

    def walk(self, key: Key = ()) -> Iterator[tuple[Key, "Node"]]:
        """Yield this node and every node below it, each with its key."""
        yield key, self
        for part, child in self.children().items():
            yield from child.walk((*key, part))

    def tag(self, option: OptionType) -> Any:
        """Return this table's `type`, or the option's default one if the table names none."""
        given = self.children().get(TYPE_KEY)
        return given.value if given else option.default_tag


def to_tree(value: Any, origin: Origin) -> Node:
    """Wrap a value, and everything inside it, in nodes. The text "None" becomes None, since TOML has no null."""
    if len(origin.key) > MAX_DEPTH:
        top_level_origin = replace(origin, key=origin.key[:1])
        raise UserError(f"{top_level_origin}: nested more than {MAX_DEPTH} levels deep.")
    if isinstance(value, Mapping):
        return Node({key: to_tree(child, origin / key) for key, child in value.items()}, origin)
    if isinstance(value, list | tuple):
        return Node([to_tree(child, origin / index) for index, child in enumerate(value)], origin)
    if isinstance(value, os.PathLike):
        return Node(os.fspath(value), origin)
    if isinstance(value, str) and value == "None":
        return Node(None, origin)
    return Node(value, origin)


def format_value(value: Any) -> str:
    """Write a value as a user would, with any known secret hidden."""
    if value is None:
        return "None"
    return redact(json.dumps(value, ensure_ascii=False, default=str, skipkeys=True))


def parse_literal(text: str) -> Any:
    """Parse one TOML or JSON value, and raise `ValueError` if the text is neither."""
    try:
        try:
            (value,) = tomllib.loads(f"value = {text}").values()
        except tomllib.TOMLDecodeError:
            value = parse_json(text)
    except RecursionError:
        raise ValueError("nested too deeply") from None
    return value


def parse_json(text: str) -> Any:
    """Parse JSON, and raise `ValueError` if an object repeats a key, as TOML does."""
    return json.loads(text, object_pairs_hook=_refuse_repeated_keys)


def _refuse_repeated_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    table = {}
    for key, value in pairs:
        if key in table:
            raise ValueError(f'the key "{key}" is given twice in one object.')
        table[key] = value
    return table


def _find_line(text: str, key: Key) -> int | None:
    """Return the number of the line on which a file sets a key, or None if it cannot be found.

    The parsers keep no positions, so this searches for the key's last name. If several lines have that name, it parses
    ever longer prefixes of the file until the key appears.
    """
    names = [part for part in key if isinstance(part, str)]
    if not names:
        return None
    lines = text.split("\n")
    pattern = re.compile(rf"""(?<![\w-]){re.escape(names[-1])}["']?\s*[=.:\]]""")
    lines_with_name = [number for number, line in enumerate(lines, start=1) if pattern.search(line)]
    if len(lines_with_name) == 1:
        return lines_with_name[0]

    last_line_without_key = 0
    for end in range(1, min(len(lines), _MAX_LINES_SEARCHED) + 1):
        try:
            value: Any = tomllib.loads("\n".join(lines[:end]))
            for part in key:
                value = value[part]
        except tomllib.TOMLDecodeError:
            continue  # The prefix ends inside a value that spans several lines.
        except (LookupError, TypeError):
            last_line_without_key = end
        else:
            candidates = [number for number in lines_with_name if last_line_without_key < number <= end]
            return candidates[0] if len(candidates) == 1 else last_line_without_key + 1
    return None
