"""Config values that remember where they were written, for relative paths and for messages."""

import json
import os
import re
import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ramet.config.option_types import TYPE_KEY, Shape
from ramet.errors import UserError
from ramet.redaction import redact

Key = tuple[str | int, ...]

MAX_DEPTH = 64
_MAX_LINES_SEARCHED = 500


@dataclass(frozen=True)
class Origin:
    """A key as the user wrote it: in a file, in a flag, or (with neither) in a dict."""

    key: Key = ()
    file: Path | None = None
    text: str = ""
    """The file's content."""
    flag: bool = False

    def __truediv__(self, part: str | int) -> "Origin":
        return replace(self, key=(*self.key, part))

    def __str__(self) -> str:
        if self.file is None:
            return self.spell(self.key)
        line = _find_line(self.text, self.key)
        place = f"{self.file}, line {line}" if line else str(self.file)
        return f"{place}: {self.spell(self.key)}" if self.key else place

    def spell(self, key: Key) -> str:
        """`key`, in the notation of this origin."""
        if self.flag:
            return "--" + ".".join(map(str, key))
        return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in key).removeprefix(".")


class FlagText(str):
    """A flag's value, until the type of its field says whether `007` is a name or a number."""


@dataclass
class Node:
    value: Any
    """A dict or a list of nodes, or a plain value."""
    origin: Origin

    def children(self) -> dict[Any, "Node"]:
        if isinstance(self.value, list):
            return dict(enumerate(self.value))
        return self.value if isinstance(self.value, dict) else {}

    def plain(self) -> Any:
        """Return the value without its origins."""
        if isinstance(self.value, dict):
            return {key: child.plain() for key, child in self.value.items()}
        return [child.plain() for child in self.value] if isinstance(self.value, list) else self.value

    def walk(self, key: Key = ()) -> Iterator[tuple[Key, "Node"]]:
        yield key, self
        for part, child in self.children().items():
            yield from child.walk((*key, part))

    def chosen_type(self, shape: Shape) -> Any:
        """Which member of a discriminated union this table is."""
        given = self.children().get(TYPE_KEY)
        return given.value if given else shape.default_type


def to_tree(value: Any, origin: Origin) -> Node:
    if len(origin.key) > MAX_DEPTH:
        raise UserError(f"{replace(origin, key=origin.key[:1])}: nested more than {MAX_DEPTH} levels deep.")
    if isinstance(value, Mapping):
        return Node({key: to_tree(child, origin / key) for key, child in value.items()}, origin)
    if isinstance(value, list | tuple):
        return Node([to_tree(child, origin / index) for index, child in enumerate(value)], origin)
    if isinstance(value, os.PathLike):
        return Node(os.fspath(value), origin)
    return Node(None if isinstance(value, str) and value == "None" else value, origin)


def show(value: Any) -> str:
    """A value as the user would write it."""
    return "None" if value is None else redact(json.dumps(value, ensure_ascii=False, default=str, skipkeys=True))


def _find_line(text: str, key: Key) -> int | None:
    """Parsers keep no positions. A name that occurs twice is found by parsing ever longer starts of the file."""
    names = [part for part in key if isinstance(part, str)]
    if not names:
        return None
    lines = text.split("\n")
    pattern = re.compile(rf"""(?<![\w-]){re.escape(names[-1])}["']?\s*[=.:\]]""")
    mentions = [number for number, line in enumerate(lines, start=1) if pattern.search(line)]
    if len(mentions) == 1:
        return mentions[0]
    last_without = 0
    for end in range(1, min(len(lines), _MAX_LINES_SEARCHED) + 1):
        try:
            value: Any = tomllib.loads("\n".join(lines[:end]))
            for part in key:
                value = value[part]
        except tomllib.TOMLDecodeError:
            continue
        except (LookupError, TypeError):
            last_without = end
        else:
            within = [number for number in mentions if last_without < number <= end]
            return within[0] if len(within) == 1 else last_without + 1
    return None


def parse_literal(text: str) -> Any:
    """A TOML or JSON value. Raises `ValueError` if it is neither."""
    try:
        try:
            (value,) = tomllib.loads(f"value = {text}").values()
        except tomllib.TOMLDecodeError:
            value = json.loads(text, object_pairs_hook=_without_duplicates)
    except RecursionError:
        raise ValueError("nested too deeply") from None
    return value


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    table = {}
    for key, value in pairs:
        if key in table:
            raise ValueError(f'the key "{key}" is given twice in one object.')
        table[key] = value
    return table
