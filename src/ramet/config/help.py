"""Writes the list of options that `--help` prints.

An option's description is the docstring below its field. docs/write_config_reference.py uses the same descriptions.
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

from ramet.config.option_types import TYPE_KEY, OptionType
from ramet.config.tree import format_value
from ramet.options import Options

_WIDTH = 100
_INDENT = " " * 6


def format_help(schema: type[BaseModel]) -> str:
    """Return each option's flag and default, with its description below."""
    fill_descriptions()
    lines = _HelpWriter().table_lines(OptionType.from_annotation(schema), "--", default=None, condition="")
    return "\n".join(lines)


class _HelpWriter:
    """Walks a schema and yields the lines of its help.

    A `condition` is a note such as `[type adamw]`, for an option that only some members of a union have.
    """

    def __init__(self) -> None:
        # Several lists have the same kind of item. Its options are written out under the first list's flag only.
        self._first_flag_by_item: dict[tuple[type[BaseModel], ...], str] = {}

    def table_lines(self, table: OptionType, prefix: str, default: Any, condition: str) -> Iterator[str]:
        """Yield the lines of a table's options. `default` is the table's default instance, if it has one."""
        if table.is_discriminated:
            choices = " | ".join(map(format_value, table.members))
            yield f"  {prefix}{TYPE_KEY} = {format_value(table.default_tag)}  ({choices}){condition}"
        all_tags: list[str | None] = [*table.members] or [None]
        for name in table.fields():
            if table.is_discriminated and name == TYPE_KEY:
                continue
            for tags in _group_tags_by_declaration(table, name, all_tags):
                option = table.child(name, tags[0])
                is_in_default = default is not None and (tags == [None] or table.default_tag in tags)
                option_default = getattr(default, name) if is_in_default else option.default
                option_condition = condition if tags == all_tags else f"  [{TYPE_KEY} {', '.join(map(str, tags))}]"
                yield from self._option_lines(option, prefix + name, option_default, option_condition)

    def _option_lines(self, option: OptionType, flag: str, default: Any, condition: str) -> Iterator[str]:
        """Yield the lines of one option, and those of the options inside it."""
        description = option.field_info.description if option.field_info else None
        description = " ".join((description or "").split())
        # A table that is always on, and has no description, would say nothing in a line of its own.
        if not option.models or default is None or description:
            yield f"  {flag}{_format_default(option, default)}{condition}"
            yield from textwrap.wrap(description, _WIDTH, initial_indent=_INDENT, subsequent_indent=_INDENT)
        if option.models:
            table_default = default if isinstance(default, BaseModel) else None
            yield from self.table_lines(option, f"{flag}.", table_default, condition)
        element = option.item or option.entry
        if element and element.models:
            first_flag = self._first_flag_by_item.setdefault(tuple(element.models), flag)
            if first_flag == flag:
                yield from self.table_lines(element, f"{flag}.<name>.", None, condition)
            else:
                yield f"  {flag}.<name>.*  (as {first_flag}.<name>.*)"


def _group_tags_by_declaration(table: OptionType, name: str, tags: list[str | None]) -> list[list[str | None]]:
    """Group the members that have an option by its type and default, so that those that agree share one entry."""
    groups: dict[tuple[str, str], list[str | None]] = {}
    for tag in tags:
        field_info = table.fields(tag).get(name)
        if field_info:
            declaration = (repr(field_info.annotation), repr(field_info.default))
            groups.setdefault(declaration, []).append(tag)
    return list(groups.values())


def _format_default(option: OptionType, default: Any) -> str:
    """Return what follows an option's flag: its default and its choices, or `.*` for a table that is always on."""
    if option.models and (option.is_required or isinstance(default, BaseModel)):
        return ".*"
    choices = f"  ({' | '.join(map(format_value, option.choices))})" if len(option.choices) > 1 else ""
    if option.is_required:
        return f"  (required){choices}"
    return f" = {format_value(to_jsonable_python(default))}{choices}"


def fill_descriptions(schema: type[Options] = Options) -> None:
    """Set each field's `description` to its docstring, in this schema and in every subclass that has been imported.

    pydantic can do this as each class is defined, but reading the source then takes a fifth of a command's start-up.
    """
    for name, field_info in schema.model_fields.items():
        owner = declaring_class(schema, name)
        field_info.description = _attribute_docstrings(owner.__module__).get((owner.__name__, name))
    for subclass in schema.__subclasses__():
        fill_descriptions(subclass)


def declaring_class(schema: type, name: str) -> type:
    """Return the class that declares an option: the schema itself, or the base from which it inherits the option."""
    return next(base for base in schema.__mro__ if name in inspect.get_annotations(base))


@cache
def _attribute_docstrings(module: str) -> dict[tuple[str, str], str]:
    """Return the docstrings of the class attributes in a module, by the names of the class and the attribute."""
    docstrings = {}
    for node in ast.parse(inspect.getsource(sys.modules[module])).body:
        if not isinstance(node, ast.ClassDef):
            continue
        for statements in pairwise(node.body):
            match statements:
                case ast.AnnAssign(target=ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                    docstrings[node.name, name] = inspect.cleandoc(text)
    return docstrings
