"""The two ways in: a command line, and a dict.

Reads the command line, config files and the literals in flags.

Lays a file or a flag over what came before: tables merge, and everything else is replaced.
"""

import json
import os
import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel

from ramet.config.format_1 import without_format_1_leftovers
from ramet.config.option_types import TYPE_KEY, Shape, shape_of
from ramet.config.stored import fill_from_variables, naming_its_own_folder
from ramet.config.tree import MAX_DEPTH, FlagText, Node, Origin, _without_duplicates, parse_literal, to_tree
from ramet.config.validation import validate
from ramet.errors import UserError
from ramet.files.text import read_text
from ramet.redaction import remember_secrets, replace_spans, secret_spans

Config = TypeVar("Config", bound=BaseModel)


def load_arguments(schema: type[Config], arguments: list[str]) -> Config:
    """Defaults, then each `@ file` from left to right, then the dotted flags."""
    files, flags = split_arguments(arguments)
    shape = shape_of(schema)
    tree = Node({}, Origin())
    for file in files:
        layer = naming_its_own_folder(read_config_file(file), file)
        tree = merge(tree, without_format_1_leftovers(layer), shape)
    for flag in flags:
        tree = apply_flag(tree, flag, shape)
    return _with_its_secrets(schema, tree)


def load_dict(schema: type[Config], data: Mapping[str, Any]) -> Config:
    """Defaults, then `data`, read as if it were a file in the working directory."""
    if not isinstance(data, Mapping):
        raise UserError(f"The config must be a dict of options, not {type(data).__name__}.")
    return _with_its_secrets(schema, _tree_of(schema, data))


def load_for_comparison(schema: type[Config], stored: Mapping[str, Any]) -> Config:
    """Load the config of an earlier attempt, which will not be run and so needs no secrets."""
    remember_secrets(stored)  # Format 1 stored them, and a message may quote one.
    return validate(schema, _tree_of(schema, stored))


def _tree_of(schema: type[BaseModel], data: Mapping[str, Any]) -> Node:
    return merge(None, without_format_1_leftovers(to_tree(data, Origin())), shape_of(schema))


def _with_its_secrets(schema: type[Config], tree: Node) -> Config:
    fill_from_variables(tree)
    remember_secrets(tree.plain())
    return validate(schema, tree)


@dataclass(frozen=True)
class Flag:
    parts: tuple[str, ...]
    text: str | None
    """None for a bare flag."""

    @property
    def origin(self) -> Origin:
        return Origin(self.parts, flag=True)


def split_arguments(arguments: list[str]) -> tuple[list[Path], list[Flag]]:
    files, flags = [], []
    rest = list(arguments)
    while rest:
        argument = rest.pop(0)
        if argument.startswith("@"):
            name = argument[1:] or (rest.pop(0) if rest else "")
            if not name or name.startswith("--"):
                raise UserError("@ must be followed by a config file.")
            files.append(Path(os.path.expanduser(name)))
        elif argument.startswith("--"):
            name, equals, text = argument[2:].partition("=")
            parts = tuple(name.split("."))
            if not all(parts) or len(parts) > MAX_DEPTH:
                raise UserError(f"--{name[:80]}: not an option. Write options as --table.key value.")
            if equals:
                flags.append(Flag(parts, text))
            else:
                flags.append(Flag(parts, rest.pop(0) if rest and not rest[0].startswith(("--", "@")) else None))
        elif argument.lower().endswith((".toml", ".json")):
            raise UserError(f"Unexpected argument {argument}. A config file is given as: @ {argument}")
        else:
            raise UserError(f"Unexpected argument {argument!r}. Write files as @ file, and options as --key value.")
    return files, flags


def read_config_file(path: Path) -> Node:
    if path.suffix.lower() in (".yaml", ".yml"):
        raise UserError(f"{path}: a config file is TOML or JSON, not YAML.")
    text = read_text(path)
    is_json = path.suffix.lower() == ".json" or text.lstrip().startswith("{")
    try:
        data = json.loads(text, object_pairs_hook=_without_duplicates) if is_json else tomllib.loads(text)
    except json.JSONDecodeError as error:
        raise UserError(f"{path}, line {error.lineno}: not valid JSON: {error.msg} (column {error.colno}).") from None
    except tomllib.TOMLDecodeError as error:
        raise UserError(_toml_mistake(path, text, error)) from None
    except RecursionError:
        raise UserError(f"{path}: nested more than {MAX_DEPTH} levels deep.") from None
    except ValueError as error:
        raise UserError(f"{path}: {error}") from None
    if not isinstance(data, dict):
        raise UserError(f"{path}: a JSON config must be an object of options, in braces.")
    return to_tree(data, Origin(file=path, text=text))


def _toml_mistake(path: Path, text: str, error: tomllib.TOMLDecodeError) -> str:
    # Before Python 3.14 the position is only in the message.
    reason, _, position = str(error).rpartition(" (at ")
    reason = reason.replace("Cannot overwrite a value", "this key is given twice")
    lines = text.rstrip("\n").split("\n")
    found = re.match(r"line (\d+)", position)
    number = min(int(found[1]), len(lines)) if found else len(lines)
    if "\N{NO-BREAK SPACE}" in lines[number - 1]:
        reason += ". The line has a no-break space, where TOML wants a plain one"
    line = lines[number - 1].strip()
    shown = replace_spans(line, secret_spans("", line))
    return f"{path}, line {number}: not valid TOML: {reason}.\n    {shown[:100]}"


def merge(old: Node | None, new: Node, shape: Shape) -> Node:
    if isinstance(new.value, list):
        return Node([merge(None, item, shape.child(0)) for item in new.value], new.origin)
    if not isinstance(new.value, dict):
        return new
    table = _table_to_extend(old, shape, new.origin)
    if shape.discriminated and TYPE_KEY in new.value and new.chosen_type(shape) != table.chosen_type(shape):
        # The other type's options go. All flags count as one layer, so their order does not matter.
        table.value = {key: child for key, child in table.value.items() if child.origin.flag}
    tag = (new if TYPE_KEY in new.value else table).chosen_type(shape)
    written: dict[str, str] = {}
    for key, child in new.value.items():
        name = shape.canonical(key) or key
        if written.setdefault(name, key) != key:
            raise UserError(f"{child.origin}: this is another name for {written[name]}. Give only one of them.")
        table.value[name] = merge(table.value.get(name), child, shape.child(name, tag))
    return table


def apply_flag(tree: Node, flag: Flag, shape: Shape) -> Node:
    return _descend(tree, shape, flag, depth=0, negated=False)


def _descend(old: Node | None, shape: Shape, flag: Flag, depth: int, negated: bool) -> Node:
    """`old`, which the first `depth` parts of the flag lead to, with the flag applied."""
    if depth == len(flag.parts):
        return merge(old, _flag_value(flag, shape, negated), shape)
    origin = Origin(flag.parts[:depth], flag=True)
    if shape.item or (old and isinstance(old.value, list)):
        items = old or to_tree(_as_written(shape.default), origin)
        index, depth = _find_item(items, flag, depth)
        items.value[index] = _descend(items.value[index], shape.child(index), flag, depth, negated)
        return items

    name = _field_name(flag.parts[depth], shape)
    if name is None and flag.text is None and flag.parts[depth].startswith(("no-", "no_")):
        name = _field_name(flag.parts[depth][3:], shape)
        negated = name is not None
    name = name or flag.parts[depth]
    if name == TYPE_KEY and depth + 1 == len(flag.parts):
        return merge(old, Node({name: _flag_value(flag, shape.child(name), negated)}, origin), shape)
    table = _table_to_extend(old, shape, origin)
    child_shape = shape.child(name, table.chosen_type(shape))
    table.value[name] = _descend(table.value.get(name), child_shape, flag, depth + 1, negated)
    return table


def _field_name(part: str, shape: Shape) -> str | None:
    return shape.canonical(part.replace("-", "_"))


def _table_to_extend(old: Node | None, shape: Shape, origin: Origin) -> Node:
    if old and isinstance(old.value, dict):
        return old
    # Pydantic would drop the field's default whole, as soon as one of its keys is given.
    # A default set of named entries does go, or none of them could be left out.
    default = _as_written(shape.default) if isinstance(shape.default, BaseModel) else {}
    return Node(to_tree(default, Origin(origin.key)).value, origin)


def _as_written(default: Any) -> Any:
    """A default, as the table that would produce it."""
    if isinstance(default, BaseModel):
        given = default.model_fields_set | {TYPE_KEY}
        return {name: _as_written(value) for name, value in default if name in given}
    if isinstance(default, dict):
        return {name: _as_written(value) for name, value in default.items()}
    return [_as_written(item) for item in default] if isinstance(default, list | tuple) else default


def _find_item(items: Node, flag: Flag, depth: int) -> tuple[int, int]:
    """The index of the item that the flag names at `depth`, and the depth after that name, which may hold dots."""
    listed: list[Node] = items.value if isinstance(items.value, list) else []
    names = {
        str(item.children()["name"].value): index for index, item in enumerate(listed) if "name" in item.children()
    }
    indexes = {str(index): index for index in range(len(listed))}
    for end in range(len(flag.parts), depth, -1):
        index = (indexes | names).get(".".join(flag.parts[depth:end]))
        if index is not None:
            return index, end
    valid = [*names, *(label for label, index in indexes.items() if index not in names.values())]
    hint = f"It has: {', '.join(valid)}." if valid else "It is empty: define its items in a file."
    raise UserError(f'{flag.origin}: the list {".".join(flag.parts[:depth])} has no item "{flag.parts[depth]}". {hint}')


def _flag_value(flag: Flag, shape: Shape, negated: bool) -> Node:
    if flag.text is None:
        return Node(_bare_value(flag, shape, negated), flag.origin)
    if flag.text.lstrip().startswith(("[", "{")) and (shape.models or shape.item or shape.entry or shape.free):
        try:
            return to_tree(parse_literal(flag.text), flag.origin)
        except ValueError:
            if str not in shape.scalars:
                raise UserError(
                    f"{flag.origin}: not a valid TOML or JSON list or table. Put its strings in double quotes, "
                    """and the whole in single quotes for the shell: '["a", "b"]' or '{key = "a"}'."""
                ) from None
    return to_tree(FlagText(flag.text), flag.origin)


def _bare_value(flag: Flag, shape: Shape, negated: bool) -> Any:
    # An unknown key passes here, to be reported with a suggestion.
    if shape.boolean or shape.free or not shape.alternatives:
        return not negated
    if negated and shape.nullable:
        return None
    if negated:
        raise UserError(f"{flag.origin}: this option cannot be turned off.")
    if shape.models and shape.nullable:
        return {}
    raise UserError(f"{flag.origin}: needs a value.")
