"""Lays a config file or a flag over the settings that came before it.

Tables are merged key by key, and every other value, including a list, is replaced. A table that names another `type`
replaces the earlier table. Only a flag can reach into a list, where it picks an item by its `name` or its index.
`loader` calls `merge` for each file, and `apply_flag` for each flag.
"""

from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel

from ramet.config.option_types import TYPE_KEY, OptionType
from ramet.config.tree import FlagText, Node, Origin, parse_literal, to_tree
from ramet.errors import UserError


@dataclass(frozen=True)
class Flag:
    """One `--dotted.key value` of a command line."""

    parts: tuple[str, ...]
    """The key, split at its dots."""
    text: str | None
    """The value, or None for a bare flag such as `--shuffle`."""

    @property
    def origin(self) -> Origin:
        return Origin(self.parts, is_flag=True)


def merge(old: Node | None, new: Node, option: OptionType) -> Node:
    """Return `old` with `new` laid over it. The tables of `old` are changed in place."""
    if isinstance(new.value, list):
        return Node([merge(None, item, option.child(0)) for item in new.value], new.origin)
    if not isinstance(new.value, dict):
        return new

    table = _table_to_extend(old, option, new.origin)
    names_a_type = TYPE_KEY in new.value
    if option.is_discriminated and names_a_type and new.tag(option) != table.tag(option):
        # The options of the earlier type are dropped. Those from flags stay, so that the order of flags is free.
        table.value = {key: child for key, child in table.value.items() if child.origin.is_flag}
    tag = new.tag(option) if names_a_type else table.tag(option)

    key_as_written: dict[str, str] = {}
    for key, child in new.value.items():
        name = option.canonical_name(key) or key
        if name in key_as_written:
            raise UserError(f"{child.origin}: this is another name for {key_as_written[name]}. Give only one of them.")
        key_as_written[name] = key
        table.value[name] = merge(table.value.get(name), child, option.child(name, tag))
    return table


def _table_to_extend(old: Node | None, option: OptionType, origin: Origin) -> Node:
    """Return the table to which new keys are added: `old` if that is a table, or else the option's default."""
    if old and isinstance(old.value, dict):
        return old
    # pydantic would drop a field's whole default, such as `Sampling(temperature=0)`, once any of its keys is given.
    # A default dict of named entries is dropped, though, because otherwise none of its entries could be left out.
    default = _default_as_config(option.default) if isinstance(option.default, BaseModel) else {}
    return Node(to_tree(default, Origin(origin.key)).value, origin)


def _default_as_config(default: Any) -> Any:
    """Return the tables and lists that a user would write to get this default."""
    if isinstance(default, BaseModel):
        names = default.model_fields_set | {TYPE_KEY}
        return {name: _default_as_config(value) for name, value in default if name in names}
    if isinstance(default, dict):
        return {name: _default_as_config(value) for name, value in default.items()}
    if isinstance(default, list | tuple):
        return [_default_as_config(item) for item in default]
    return default


def apply_flag(tree: Node, flag: Flag, root: OptionType) -> Node:
    """Return a whole config's tree with one flag applied. The tree is changed in place."""
    return _apply_flag_below(tree, root, flag, depth=0, is_negated=False)


def _apply_flag_below(old: Node | None, option: OptionType, flag: Flag, depth: int, is_negated: bool) -> Node:
    """Apply a flag to `old`, which is the value that the first `depth` parts of the flag lead to.

    `is_negated` says that one of those parts had the prefix `no-`.
    """
    if depth == len(flag.parts):
        return merge(old, _flag_value(flag, option, is_negated), option)

    origin = Origin(flag.parts[:depth], is_flag=True)
    if option.item or (old and isinstance(old.value, list)):
        items = old or to_tree(_default_as_config(option.default), origin)
        index, depth = _find_list_item(items, flag, depth)
        items.value[index] = _apply_flag_below(items.value[index], option.child(index), flag, depth, is_negated)
        return items

    part = flag.parts[depth]
    name = _field_name(part, option)
    if name is None and flag.text is None and part.startswith(("no-", "no_")):
        name = _field_name(part[len("no-") :], option)
        is_negated = name is not None
    name = name or part

    if name == TYPE_KEY and depth + 1 == len(flag.parts):
        # The type goes through `merge`, which drops the options of the earlier type.
        new_type = _flag_value(flag, option.child(name), is_negated)
        return merge(old, Node({name: new_type}, origin), option)
    table = _table_to_extend(old, option, origin)
    child_option = option.child(name, table.tag(option))
    table.value[name] = _apply_flag_below(table.value.get(name), child_option, flag, depth + 1, is_negated)
    return table


def _field_name(part: str, table: OptionType) -> str | None:
    """Return the field that a part of a flag names, or None. A flag may have dashes for underscores."""
    return table.canonical_name(part.replace("-", "_"))


def _find_list_item(items: Node, flag: Flag, depth: int) -> tuple[int, int]:
    """Return the index of the item that the flag names at `depth`, and the depth at which that name ends.

    An item's name may have dots, as `v1.5` does, and so take up several parts of the flag. The longest name wins.
    """
    nodes: list[Node] = items.value if isinstance(items.value, list) else []
    index_by_number = {str(index): index for index in range(len(nodes))}
    index_by_name = {}
    for index, item in enumerate(nodes):
        if "name" in item.children():
            index_by_name[str(item.children()["name"].value)] = index

    index_by_label = index_by_number | index_by_name
    for end in range(len(flag.parts), depth, -1):
        label = ".".join(flag.parts[depth:end])
        if label in index_by_label:
            return index_by_label[label], end

    unnamed = [number for number, index in index_by_number.items() if index not in index_by_name.values()]
    labels = [*index_by_name, *unnamed]
    hint = f"It has: {', '.join(labels)}." if labels else "It is empty: define its items in a file."
    list_key = ".".join(flag.parts[:depth])
    raise UserError(f'{flag.origin}: the list {list_key} has no item "{flag.parts[depth]}". {hint}')


def _flag_value(flag: Flag, option: OptionType, is_negated: bool) -> Node:
    """Return a flag's value as a tree. A list or a table is parsed here, and a scalar is left for `validation`."""
    if flag.text is None:
        return Node(_bare_flag_value(flag, option, is_negated), flag.origin)
    accepts_container = option.models or option.item or option.entry or option.accepts_anything
    if accepts_container and flag.text.lstrip().startswith(("[", "{")):
        try:
            return to_tree(parse_literal(flag.text), flag.origin)
        except ValueError:
            if str not in option.scalars:
                raise UserError(
                    f"{flag.origin}: not a valid TOML or JSON list or table. Put its strings in double quotes, "
                    """and the whole in single quotes for the shell: '["a", "b"]' or '{key = "a"}'."""
                ) from None
    return to_tree(FlagText(flag.text), flag.origin)


def _bare_flag_value(flag: Flag, option: OptionType, is_negated: bool) -> Any:
    """Return what a flag without a value means: it turns a boolean or an optional table on, or with `no-`, off."""
    # An unknown key passes here, so that `validation` can report it with a suggestion.
    is_unknown = not option.alternative_count
    if option.accepts_bool or option.accepts_anything or is_unknown:
        return not is_negated
    if is_negated and option.accepts_none:
        return None
    if is_negated:
        raise UserError(f"{flag.origin}: this option cannot be turned off.")
    if option.models and option.accepts_none:
        return {}
    raise UserError(f"{flag.origin}: needs a value.")
