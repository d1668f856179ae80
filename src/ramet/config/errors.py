"""Words pydantic's errors for the user: where the key was written, what is wrong, and what was probably meant."""

from collections.abc import Iterator
from dataclasses import dataclass
from difflib import SequenceMatcher, get_close_matches
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from ramet.config.option_types import TYPE_KEY, Shape
from ramet.config.prime_rl import advice_for
from ramet.config.tree import Key, Node, Origin, show
from ramet.errors import did_you_mean

_MAX_MISTAKES = 6
_KINDS = {bool: "true or false", int: "a whole number", float: "a number"}
_BOUNDS = {"gt": "above", "ge": "at least", "lt": "below", "le": "at most"}


@dataclass
class _Place:
    """Where in the config an error is."""

    key: Key
    shape: Shape
    table: Shape
    """The shape that holds the key."""
    tag: Any
    """That table's `type`."""


def explain(error: ValidationError, tree: Node, root: Shape) -> str:
    """`tree` is the whole config, or a table of it that has a schema of its own."""
    located = [(_locate(details["loc"], root), details) for details in error.errors()]
    # A misspelt key is also a missing one.
    if any(details["type"] == "extra_forbidden" for _, details in located):
        located = [(place, details) for place, details in located if details["type"] != "missing"]
    # Each branch of a union has an error of its own. Keep the one that got furthest: inside a table, or to a bound.
    enclosing = {place.key[:depth] for place, _ in located for depth in range(len(place.key))}
    located.sort(key=lambda pair: (len(pair[0].key), not _says_more_than_kind(pair[1])))
    mistakes: dict[object, str] = {}
    for place, details in located:
        if details["type"] in ("value_error", "assertion_error"):
            sentence = str(details["ctx"]["error"])
            origin = _find_origin(place.key, tree)
            mistakes.setdefault(sentence, f"{origin}: {sentence}" if origin.key else sentence)
            mistakes.setdefault(origin, "")
        elif details["type"] == "missing":
            message = _missing(place, tree)
            mistakes[message] = message
        elif details["type"] == "extra_forbidden":
            message = _unknown_key(place, tree, root)
            mistakes.setdefault(_find_origin(place.key, tree), message)
        elif place.key not in enclosing:
            origin = _find_origin(place.key, tree)
            mistakes.setdefault(origin, _bad_value(origin, place.shape, details))
    lines = [line for line in mistakes.values() if line]
    if len(lines) > _MAX_MISTAKES:
        lines[_MAX_MISTAKES:] = [f"... and {len(lines) - _MAX_MISTAKES} more."]
    return "\n".join(lines)


def explain_prime_rl_keys(tree: Node, schema_name: str) -> str:
    """A line for each key or value that only prime-rl takes. None is left off, so one edit can port a file."""
    table = advice_for(schema_name)
    found: dict[tuple[str, str], str] = {}  # by pattern, since a mistake in one source is often in all of them
    for key, node in tree.walk():
        if key and isinstance(key[-1], int):
            continue
        name = ".".join(part for part in key if isinstance(part, str)).replace("-", "_")
        value = "{}" if isinstance(node.value, dict) else "[]" if isinstance(node.value, list) else node.value
        if advice := table.get(f"{name}={value}") or table.get(name):
            found.setdefault((name, advice), f"{node.origin} (from prime-rl): {advice}")
    return "\n".join(found.values())


def wrong_value(origin: Origin, shape: Shape, value: Any) -> str:
    message = f"{origin}: must be {_expected(shape)}{_instead(value, shape)}."
    if isinstance(value, str):
        return message + did_you_mean(value.lower(), [choice for choice in shape.choices if isinstance(choice, str)])
    if isinstance(value, int | float) and str in shape.scalars:
        return f"{message} Put it in quotes."
    if isinstance(value, dict) and shape.item and shape.item.models and origin.file:
        return f"{message} In TOML, start each item with [[{origin.spell(origin.key)}]]."
    return message


def wrong_type_name(given: Node, union: Shape) -> str:
    return wrong_value(given.origin, Shape(choices=list(union.members)), given.value)


def _locate(loc: Key, root: Shape) -> _Place:
    """Pydantic's location also names the branch taken at each union."""
    place, parts = _Place((), root, root, None), list(loc)
    while parts:
        tag = parts.pop(0) if place.shape.discriminated or place.shape.alternatives > 1 else None
        if parts:
            part = parts.pop(0)
            place = _Place((*place.key, part), place.shape.child(part, tag), place.shape, tag)
    return place


def _find_node(key: Key, tree: Node) -> Node | None:
    """The node at `key`, or else the one that a validator copied there from an enclosing table."""
    nodes = dict(tree.walk())
    for kept in range(len(key), 0, -1):
        for start in range(len(key) - kept, -1, -1):
            if node := nodes.get(key[:start] + key[-kept:]):
                return node
    return None


def _find_origin(key: Key, tree: Node) -> Origin:
    node = _find_node(key, tree)
    if node:
        return node.origin
    return tree.origin if tree.origin.key else Origin(key)


def _missing(place: _Place, tree: Node) -> str:
    table = dict(tree.walk()).get(place.key[:-1])
    key, shape = place.key, place.shape
    while name := next((name for name, info in shape.fields().items() if info.is_required()), None):
        key, shape = (*key, name), shape.child(name)
    if table is None or table.origin.file is None or not table.origin.key:
        return f"{Origin((*tree.origin.key, *key))} is required."
    return f"{table.origin}: {Origin(key[len(place.key) - 1 :])} is required."


def _says_more_than_kind(details: ErrorDetails) -> bool:
    return not details["type"].endswith(("_type", "_parsing", "_from_float", "literal_error", "enum"))


def _bad_value(origin: Origin, shape: Shape, details: ErrorDetails) -> str:
    if not _says_more_than_kind(details):
        return wrong_value(origin, shape, details["input"])
    limits = details.get("ctx", {})
    bounds = [f"{words} {limits[name]:g}" for name, words in _BOUNDS.items() if name in limits]
    if bounds:
        return f"{origin}: must be {bounds[0]}{_instead(details['input'], shape)}."
    if limits.get("min_length") == 1:
        return f"{origin}: must not be empty."
    _, should, rule = details["msg"].partition(" should ")
    rule = f"must {rule.split(' after validation')[0]}" if should else details["msg"]
    return f"{origin}: {rule}{_instead(details['input'], shape)}."


def _expected(shape: Shape) -> str:
    kinds = [show(choice) for choice in shape.choices] + [_KINDS.get(scalar, "text") for scalar in shape.scalars]
    if shape.item:
        kinds.append("a list")
    if shape.models or shape.entry:
        kinds.append(f"a table (with keys such as {next(iter(shape.fields()))})" if shape.fields() else "a table")
    *others, last = kinds or ["something else"]
    return f"{', '.join(others)} or {last}" if others else last


def _instead(value: Any, shape: Shape) -> str:
    if shape.secret:
        return ""
    if isinstance(value, dict | list):
        return ", not a table" if isinstance(value, dict) else ", not a list"
    text = show(value)
    return f", not {text if len(text) <= 60 else text[:57] + '...'}"


def _unknown_key(place: _Place, tree: Node, root: Shape) -> str:
    node = _find_node(place.key, tree) or Node(None, Origin(place.key))
    name, table_key = str(place.key[-1]), node.origin.key[:-1]
    # A misspelt table is shown with its first key, as in a dotted key or a flag.
    below: Key = ()
    while isinstance(node.value, dict) and node.value:
        part, node = next(iter(node.value.items()))
        below += (part,)
    origin = node.origin

    others = [show(tag) for tag in place.table.members if name in place.table.fields(tag)]
    if others:
        return f"{origin}: not an option of {TYPE_KEY} {show(place.tag)}, only of {' and '.join(others)}."
    if "." in name:
        return f'{origin}: "{name}" is one key with a dot in it. Write it as nested tables.'
    siblings = list(place.table.fields(place.tag))
    meant = _nearest_key(table_key, name, below, siblings, list(_all_keys(root, tree.origin.key)))
    if meant:
        return f"{origin}: unknown option. Did you mean {origin.spell(meant)}?"
    return f"{origin}: unknown option. Valid here: {', '.join(siblings)}."


def _nearest_key(table: Key, name: str, below: Key, siblings: list[str], keys: list[Key]) -> Key | None:
    """A slip of the pen in this table, else the same key in another table, else a looser likeness of either."""
    name = name.lower().replace("-", "_")
    if close := get_close_matches(name, siblings, n=1, cutoff=0.8):
        return (*table, close[0], *below)
    written = Origin().spell((*table, name, *below))
    keys = sorted(keys, key=lambda key: -SequenceMatcher(None, written, Origin().spell(key)).ratio())
    # A key of every list item is a worse guess than the default that they share.
    keys.sort(key=lambda key: "<name>" in key)
    if moved := [key for key in keys if key[-1 - len(below) :] == (name, *below)]:
        return moved[0]
    if close := get_close_matches(name, siblings, n=1):
        return (*table, close[0], *below)
    last = str(below[-1]) if below else name
    close = get_close_matches(last, [str(key[-1]) for key in keys], n=1, cutoff=0.8)
    return next((key for key in keys if key[-1] in close), None)


def _all_keys(shape: Shape, key: Key) -> Iterator[Key]:
    if inner := shape.item or shape.entry:
        yield from _all_keys(inner, (*key, "<name>"))
    for name in shape.fields():
        yield (*key, name)
        yield from _all_keys(shape.child(name), (*key, name))
