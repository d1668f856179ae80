"""The option list of `--help`."""

import textwrap
from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from ramet.launch.loader.descriptions import fill_descriptions
from ramet.launch.loader.shapes import TYPE_KEY, Shape, shape_of
from ramet.launch.loader.tree import show

_WIDTH = 100
_INDENT = " " * 6


def describe(schema: type[BaseModel]) -> str:
    """Each option's flag and default, with its description below."""
    fill_descriptions()
    return "\n".join(_table_lines(shape_of(schema), "--", default=None, condition="", listed={}))


def _table_lines(table: Shape, prefix: str, default: Any, condition: str, listed: dict[str, str]) -> Iterator[str]:
    if table.discriminated:
        choices = " | ".join(map(show, table.members))
        yield f"  {prefix}{TYPE_KEY} = {show(table.default_type)}  ({choices}){condition}"
    for name in table.fields():
        if table.discriminated and name == TYPE_KEY:
            continue
        # Members that agree on an option share its entry.
        variants: dict[tuple[str, str], list[str | None]] = {}
        tags: list[str | None] = [*table.members] or [None]
        for tag in tags:
            if info := table.fields(tag).get(name):
                variants.setdefault((repr(info.annotation), repr(info.default)), []).append(tag)
        for sharing in variants.values():
            shape = table.child(name, sharing[0])
            inherits = default is not None and (sharing == [None] or table.default_type in sharing)
            value = getattr(default, name) if inherits else shape.default
            only = condition if sharing == tags else f"  [{TYPE_KEY} {', '.join(map(str, sharing))}]"
            yield from _option_lines(shape, prefix + name, value, only, listed)


def _option_lines(shape: Shape, flag: str, default: Any, condition: str, listed: dict[str, str]) -> Iterator[str]:
    """`listed` holds where each kind of list item was first spelt out, so that it is spelt out once."""
    description = " ".join((shape.info.description or "").split()) if shape.info else ""
    if not shape.models or default is None or description:
        yield f"  {flag}{_summary(shape, default)}{condition}"
        yield from textwrap.wrap(description, _WIDTH, initial_indent=_INDENT, subsequent_indent=_INDENT)
    if shape.models:
        yield from _table_lines(
            shape, f"{flag}.", default if isinstance(default, BaseModel) else None, condition, listed
        )
    inner = shape.item or shape.entry
    if inner and inner.models:
        first = listed.setdefault(repr(inner.models), flag)
        if first == flag:
            yield from _table_lines(inner, f"{flag}.<name>.", None, condition, listed)
        else:
            yield f"  {flag}.<name>.*  (as {first}.<name>.*)"


def _summary(shape: Shape, default: Any) -> str:
    if shape.models and (shape.required or isinstance(default, BaseModel)):
        return ".*"
    choices = f"  ({' | '.join(map(show, shape.choices))})" if len(shape.choices) > 1 else ""
    if shape.required:
        return f"  (required){choices}"
    return f" = {show(to_jsonable_python(default))}{choices}"
