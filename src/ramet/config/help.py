"""The option list of `--help`.

The docstring below each option, as its field's `description`.

pydantic can do this as each class is made, but reading the source there takes a fifth of every command's start-up.
"""

import ast
import inspect
import sys
import textwrap
from collections.abc import Iterator
from functools import cache
from itertools import pairwise
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from ramet.config.option_types import TYPE_KEY, Shape, shape_of
from ramet.config.tree import show
from ramet.options import Options

_WIDTH = 100
_INDENT = " " * 6


def format_help(schema: type[BaseModel]) -> str:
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


def fill_descriptions(schema: type[Options] = Options) -> None:
    """For every schema that has been imported."""
    for name, info in schema.model_fields.items():
        owner = declaring_class(schema, name)
        info.description = _docstrings(owner.__module__).get((owner.__name__, name))
    for subclass in schema.__subclasses__():
        fill_descriptions(subclass)


def declaring_class(schema: type, option: str) -> type:
    return next(base for base in schema.__mro__ if option in inspect.get_annotations(base))


@cache
def _docstrings(module: str) -> dict[tuple[str, str], str]:
    """By class and attribute."""
    found = {}
    for node in ast.parse(inspect.getsource(sys.modules[module])).body:
        if isinstance(node, ast.ClassDef):
            for pair in pairwise(node.body):
                match pair:
                    case ast.AnnAssign(target=ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                        found[node.name, name] = inspect.cleandoc(text)
    return found
