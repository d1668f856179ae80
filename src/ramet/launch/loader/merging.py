"""Lays a file or a flag over what came before: tables merge, and everything else is replaced."""

from typing import Any

from pydantic import BaseModel

from ramet.errors import UserError
from ramet.launch.loader.shapes import TYPE_KEY, Shape
from ramet.launch.loader.sources import Flag, parse_literal
from ramet.launch.loader.tree import FlagText, Node, Origin, to_tree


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
