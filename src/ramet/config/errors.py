"""Writes the error messages for the mistakes in a config.

Each message is one line that says where the key was written, what is wrong with it, and what was probably meant:

    rl.toml, line 2: optm.lr: unknown option. Did you mean optim.lr?

`validation` calls these functions, mostly with the errors that pydantic has raised.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from difflib import SequenceMatcher, get_close_matches
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from ramet.config.option_types import TYPE_KEY, OptionType
from ramet.config.tree import Key, Node, Origin, format_value
from ramet.errors import did_you_mean

_MAX_MISTAKES = 6
_MAX_VALUE_LENGTH = 60
_SCALAR_WORDS = {bool: "true or false", int: "a whole number", float: "a number"}
_BOUND_WORDS = {"gt": "above", "ge": "at least", "lt": "below", "le": "at most"}
_ANY_ITEM = "<name>"
"""In a suggested key, this stands for any item of a list or any entry of a table."""


@dataclass
class _Mistake:
    """One of pydantic's errors, and the place in the schema at which it arose."""

    details: ErrorDetails
    key: Key
    option: OptionType
    table: OptionType
    """The type of the table that holds the key."""
    tag: Any
    """The `type` of that table, if it is a member of a union."""

    @property
    def kind(self) -> str:
        """pydantic's name for the error, such as "missing" or "extra_forbidden"."""
        return self.details["type"]

    @property
    def is_wrong_type(self) -> bool:
        """Whether the value is of the wrong type altogether, as opposed to breaking a rule such as a bound."""
        return self.kind.endswith(("_type", "_parsing", "_from_float", "literal_error", "enum"))


def explain_validation_error(error: ValidationError, tree: Node, root: OptionType) -> str:
    """Return a line for each mistake. `tree` is the whole config, or a table of it that has a schema of its own."""
    mistakes = [_locate(details, root) for details in error.errors()]
    # A misspelt key also counts as a missing one, which need not be said.
    if any(mistake.kind == "extra_forbidden" for mistake in mistakes):
        mistakes = [mistake for mistake in mistakes if mistake.kind != "missing"]

    # pydantic reports an error for each alternative of a union. The useful one is the one that got furthest, into a
    # table or as far as a bound. So errors that enclose another are skipped, and those of a wrong type come last.
    enclosing_keys = {mistake.key[:depth] for mistake in mistakes for depth in range(len(mistake.key))}
    mistakes.sort(key=lambda mistake: (len(mistake.key), mistake.is_wrong_type))

    # A value that a validator has copied, as from a group to its sources, fails once for each copy. So the lines are
    # kept by origin or by text, and only the first of each is shown.
    unique_lines: dict[Origin | str, str] = {}
    for mistake in mistakes:
        origin = _find_origin(mistake.key, tree)
        if mistake.kind in ("value_error", "assertion_error"):
            sentence = str(mistake.details["ctx"]["error"])
            unique_lines.setdefault(sentence, f"{origin}: {sentence}" if origin.key else sentence)
            unique_lines.setdefault(origin, "")  # Nothing more is said about this value.
        elif mistake.kind == "missing":
            line = _explain_missing_key(mistake, tree)
            unique_lines[line] = line
        elif mistake.kind == "extra_forbidden":
            unique_lines.setdefault(origin, _explain_unknown_key(mistake, tree, root))
        elif mistake.key not in enclosing_keys:
            unique_lines.setdefault(origin, _explain_bad_value(mistake, origin))

    lines = [line for line in unique_lines.values() if line]
    if len(lines) > _MAX_MISTAKES:
        lines[_MAX_MISTAKES:] = [f"... and {len(lines) - _MAX_MISTAKES} more."]
    return "\n".join(lines)


def explain_wrong_value(origin: Origin, option: OptionType, value: Any) -> str:
    """Say what an option takes in place of this value, with a hint for the common slips."""
    message = f"{origin}: must be {_describe_accepted(option)}{_describe_given(value, option)}."
    if isinstance(value, str):
        text_choices = [choice for choice in option.choices if isinstance(choice, str)]
        return message + did_you_mean(value.lower(), text_choices)
    if isinstance(value, int | float) and str in option.scalars:
        return f"{message} Put it in quotes."
    if isinstance(value, dict) and option.item and option.item.models and origin.file:
        return f"{message} In TOML, start each item with [[{origin.format_key(origin.key)}]]."
    return message


def explain_unknown_tag(given: Node, union: OptionType) -> str:
    """Say which values the `type` key of a discriminated union takes."""
    return explain_wrong_value(given.origin, OptionType(choices=list(union.members)), given.value)


def _locate(details: ErrorDetails, root: OptionType) -> _Mistake:
    """Follow an error's location through the schema."""
    mistake = _Mistake(details, key=(), option=root, table=root, tag=None)
    parts = list(details["loc"])
    while parts:
        table = mistake.option
        # At a union, the location has an extra part that names the alternative. It is not a key of the config.
        is_union = table.is_discriminated or table.alternative_count > 1
        tag = parts.pop(0) if is_union else None
        if parts:
            part = parts.pop(0)
            mistake = _Mistake(details, (*mistake.key, part), table.child(part, tag), table, tag)
    return mistake


def _find_node(key: Key, tree: Node) -> Node | None:
    """Return the node at a key, or else the node that a validator has copied there from an enclosing table.

    For `train.source[0].sampling.top_k`, that may be `train.sampling.top_k`. So this leaves out parts from the middle
    of the key, keeping as much of its end as it can.
    """
    nodes = dict(tree.walk())
    for suffix_length in range(len(key), 0, -1):
        for prefix_length in range(len(key) - suffix_length, -1, -1):
            candidate = key[:prefix_length] + key[-suffix_length:]
            if candidate in nodes:
                return nodes[candidate]
    return None


def _find_origin(key: Key, tree: Node) -> Origin:
    node = _find_node(key, tree)
    if node:
        return node.origin
    return tree.origin if tree.origin.key else Origin(key)


def _explain_missing_key(mistake: _Mistake, tree: Node) -> str:
    """Say that a key is required. For a missing table, name the first key that it needs, such as `model.name`."""
    table_key = mistake.key[:-1]
    missing_key = (mistake.key[-1], *_first_required_key(mistake.option))
    table = dict(tree.walk()).get(table_key)
    if table and table.origin.file and table.origin.key:
        return f"{table.origin}: {Origin(missing_key)} is required."
    return f"{Origin((*tree.origin.key, *table_key, *missing_key))} is required."


def _first_required_key(option: OptionType) -> Key:
    for name, field_info in option.fields().items():
        if field_info.is_required():
            return (name, *_first_required_key(option.child(name)))
    return ()


def _explain_bad_value(mistake: _Mistake, origin: Origin) -> str:
    details = mistake.details
    if mistake.is_wrong_type:
        return explain_wrong_value(origin, mistake.option, details["input"])
    given = _describe_given(details["input"], mistake.option)
    constraints = details.get("ctx", {})
    for name, words in _BOUND_WORDS.items():
        if name in constraints:
            return f"{origin}: must be {words} {constraints[name]:g}{given}."
    if constraints.get("min_length") == 1:
        return f"{origin}: must not be empty."
    # pydantic's other messages mostly read "Input should be a finite number".
    _, has_should, requirement = details["msg"].partition(" should ")
    rule = f"must {requirement.split(' after validation')[0]}" if has_should else details["msg"]
    return f"{origin}: {rule}{given}."


def _describe_accepted(option: OptionType) -> str:
    """Return a phrase such as `"auto", a number or a list`."""
    phrases = [format_value(choice) for choice in option.choices]
    phrases += [_SCALAR_WORDS.get(scalar, "text") for scalar in option.scalars]
    if option.item:
        phrases.append("a list")
    if option.fields():
        phrases.append(f"a table (with keys such as {next(iter(option.fields()))})")
    elif option.models or option.entry:
        phrases.append("a table")
    *others, last = phrases or ["something else"]
    return f"{', '.join(others)} or {last}" if others else last


def _describe_given(value: Any, option: OptionType) -> str:
    """Return the end of a sentence, such as `, not 7`. A secret is never quoted."""
    if option.is_secret:
        return ""
    if isinstance(value, dict):
        return ", not a table"
    if isinstance(value, list):
        return ", not a list"
    text = format_value(value)
    if len(text) > _MAX_VALUE_LENGTH:
        text = text[: _MAX_VALUE_LENGTH - 3] + "..."
    return f", not {text}"


def _explain_unknown_key(mistake: _Mistake, tree: Node, root: OptionType) -> str:
    node = _find_node(mistake.key, tree) or Node(None, Origin(mistake.key))
    name = str(mistake.key[-1])
    table_key = node.origin.key[:-1]
    # A misspelt table is shown with its first key, as the user may have written it in a dotted key or a flag.
    inner_key: Key = ()
    while isinstance(node.value, dict) and node.value:
        part, node = next(iter(node.value.items()))
        inner_key += (part,)
    origin = node.origin

    table = mistake.table
    tags_with_key = [format_value(tag) for tag in table.members if name in table.fields(tag)]
    if tags_with_key:
        chosen = f"{TYPE_KEY} {format_value(mistake.tag)}"
        return f"{origin}: not an option of {chosen}, only of {' and '.join(tags_with_key)}."
    if "." in name:
        return f'{origin}: "{name}" is one key with a dot in it. Write it as nested tables.'
    siblings = list(table.fields(mistake.tag))
    suggestion = _nearest_key(table_key, name, inner_key, siblings, list(_all_keys(root, tree.origin.key)))
    if suggestion:
        return f"{origin}: unknown option. Did you mean {origin.format_key(suggestion)}?"
    return f"{origin}: unknown option. Valid here: {', '.join(siblings)}."


def _nearest_key(table_key: Key, name: str, inner_key: Key, siblings: list[str], all_keys: list[Key]) -> Key | None:
    """Guess which key the user meant by `(*table_key, name, *inner_key)`, in which `name` is the unknown part.

    `siblings` are the valid names in that table, and `all_keys` are the keys of the whole schema.
    """
    name = name.lower().replace("-", "_")
    # The likeliest mistake is a typo in the right table.
    matches = get_close_matches(name, siblings, n=1, cutoff=0.8)
    if matches:
        return (*table_key, matches[0], *inner_key)

    written = Origin().format_key((*table_key, name, *inner_key))

    def rank(key: Key) -> tuple[bool, float]:
        # A key of every list item is a worse guess than the default that the items share.
        return _ANY_ITEM in key, -SequenceMatcher(None, written, Origin().format_key(key)).ratio()

    # Next comes the right name in the wrong table.
    candidates = sorted(all_keys, key=rank)
    suffix = (name, *inner_key)
    for key in candidates:
        if key[-len(suffix) :] == suffix:
            return key

    # Failing that, take a looser match in this table, and then a typo of a key in any table.
    matches = get_close_matches(name, siblings, n=1)
    if matches:
        return (*table_key, matches[0], *inner_key)
    matches = get_close_matches(str(suffix[-1]), [str(key[-1]) for key in candidates], n=1, cutoff=0.8)
    return next((key for key in candidates if key[-1] in matches), None)


def _all_keys(option: OptionType, key: Key) -> Iterator[Key]:
    """Yield every key that the schema has below `key`."""
    element = option.item or option.entry
    if element:
        yield from _all_keys(element, (*key, _ANY_ITEM))
    for name in option.fields():
        yield (*key, name)
        yield from _all_keys(option.child(name), (*key, name))
