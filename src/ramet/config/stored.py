"""Handles the `config.json` that is stored in a run directory, when it is read again to resume the run.

Such a file needs three things that other config files do not:

- It must name the directory that it lies in, even after the run was copied or moved (`point_at_own_run_directory`).
- It has a placeholder for each secret, so the values must be given again (`restore_secrets`).
- The new config must agree with it on the options that are marked `Marker.FIXED` (`changes_to_fixed_options`).
"""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from ramet.config.option_types import TYPE_KEY, OptionType
from ramet.config.tree import Node, format_value
from ramet.errors import UserError
from ramet.options import Marker
from ramet.redaction import (
    PLACEHOLDER,
    comparable_configs,
    find_secrets,
    flag_parts,
    remember_secret_values,
    secret_variable_name,
)
from ramet.rundir.run_directory import read_run

_ALWAYS_STORED_KEYS = ("watchdog", "monitors", "heartbeat", "output_dir", "models", "run")


def is_stored_config(tree: Node) -> bool:
    """Return whether one file's tree was written by ramet, which stores all the tables that a user seldom sets."""
    return all(key in tree.children() for key in _ALWAYS_STORED_KEYS)


def point_at_own_run_directory(tree: Node, file: Path) -> None:
    """If a file is a run's stored config, set `output_dir` and `run.name` in its tree to where the run now is."""
    if file.suffix != ".json" or not is_stored_config(tree):
        return
    directory = _find_run_directory(file)
    if directory is None or "name" not in tree.value["run"].children():
        return
    output_dir = tree.value["output_dir"]
    name = tree.value["run"].value["name"]
    known_paths = (read_run(directory) or {}).get("paths")
    if known_paths and os.path.join(str(output_dir.value), str(name.value)) not in known_paths:
        return  # The run has never been at this path, so the user has edited the file to name another run.
    output_dir.value = str(directory.parent)
    name.value = directory.name


def _find_run_directory(file: Path) -> Path | None:
    """Return the run directory that holds a config file, or None."""
    # The file may be a link to a run's config, and a run's config may itself be a link into a store of files.
    for path in (file, file.resolve()):
        directory = path.parent.resolve()
        if (directory / "run.json").exists() or any(directory.glob("checkpoints/step_*/state.json")):
            return directory
    return None


def restore_secrets(tree: Node) -> None:
    """Fill each secret's placeholder in a merged tree from its environment variable, and refuse if one is not set.

    A secret that a flag or a later file has given again no longer has a placeholder.
    """
    config = tree.plain()
    missing = []
    for key, node in tree.walk():
        if not (isinstance(node.value, str) and PLACEHOLDER in node.value):
            continue
        variable = secret_variable_name(config, key)
        given = os.environ.get(variable, "")
        if given and PLACEHOLDER not in given:
            node.value = _fill_placeholder(node.value, given)
            continue
        line = f"--{'.'.join(flag_parts(config, key))} VALUE, or the variable {variable}."
        if node.value != PLACEHOLDER:
            line += f" Give the whole value: {node.value[:200]}"
        missing.append(line)
    if missing:
        raise UserError("\n  ".join(["Secrets are not stored with a run. Give each of these again:", *missing]))


def _fill_placeholder(stored: str, given: str) -> str:
    """Return an option's value, from its stored text and the text of its environment variable.

    The variable normally holds the whole value. For a URL or a command with one secret, it may hold only the secret.
    """
    before, _, after = stored.partition(PLACEHOLDER)
    has_same_ends = bool(before or after) and given.startswith(before) and given.endswith(after)
    has_more_secrets = PLACEHOLDER in after
    is_another_url = "://" in given and "://" in before
    if has_same_ends or has_more_secrets or is_another_url:
        return given
    remember_secret_values(given)
    return before + given + after


def secret_variables(config: dict[str, Any]) -> dict[str, str]:
    """Return the environment variables that `restore_secrets` will need, once this config has been stored."""
    variables: dict[str, str] = {}
    for secret in find_secrets(config):
        variable = secret_variable_name(config, secret.key)
        if variables.get(variable, secret.text) != secret.text:
            raise UserError(f"Two secrets would share the variable {variable}. Rename the key of one of them.")
        variables[variable] = secret.text
    return variables


def changes_to_fixed_options(stored: dict[str, Any], config: BaseModel) -> list[str]:
    """Return a line, such as `seed: 0 -> 1`, for each fixed option in which a config differs from the stored one.

    An option is fixed if it, or a table that holds it, is marked `Marker.FIXED`. A table or a list item that only one
    of the configs has counts as a change if it is fixed itself, whatever it holds.
    """
    old, new = comparable_configs(stored, config.model_dump(mode="json"))
    return list(_compare(old, new, OptionType.from_annotation(type(config)), key="", is_fixed=False))


def _compare(old: Any, new: Any, option: OptionType, key: str, is_fixed: bool) -> Iterator[str]:
    """Yield the changes at and below a dotted key. `is_fixed` says whether an enclosing table is fixed."""
    if option.is_secret:  # A secret is never stored, so it cannot be compared.
        return
    is_fixed = is_fixed or Marker.FIXED in option.markers
    are_tables = isinstance(old, dict) and isinstance(new, dict)
    are_lists = isinstance(old, list) and isinstance(new, list)
    if are_tables and option.models:
        yield from _compare_options(old, new, option, key, is_fixed)
    elif are_tables:
        yield from _compare_entries(old, new, option.child(""), key, is_fixed)
    elif are_lists and option.item and option.item.models:
        yield from _compare_entries(_items_by_name(old), _items_by_name(new), option.item, key, is_fixed)
    elif is_fixed and old != new:
        yield f"{key}: {_format_briefly(old, option)} -> {_format_briefly(new, option)}"


def _compare_options(
    old: dict[str, Any], new: dict[str, Any], table: OptionType, key: str, is_fixed: bool
) -> Iterator[str]:
    """Yield the changes in a table that has a schema. An option that `old` lacks counts as having had its default."""
    old_tag = old.get(TYPE_KEY, table.default_tag)
    new_tag = new.get(TYPE_KEY)
    if table.is_discriminated and old_tag != new_tag:
        is_tag_fixed = any(Marker.FIXED in table.child(TYPE_KEY, tag).markers for tag in (old_tag, new_tag))
        if is_fixed or is_tag_fixed:
            yield f"{key}.{TYPE_KEY}: {format_value(old_tag)} -> {format_value(new_tag)}"
            return
    # The table's own default, such as `Sampling(temperature=0)`, comes before the defaults of its class.
    is_default_member = not table.is_discriminated or old_tag == table.default_tag
    if isinstance(table.default, BaseModel) and is_default_member:
        old = to_jsonable_python(table.default) | old
    for name in table.fields(old_tag):
        if name in new:
            old_value = old.get(name, to_jsonable_python(table.child(name, old_tag).default))
            yield from _compare(old_value, new[name], table.child(name, new_tag), f"{key}.{name}".lstrip("."), is_fixed)


def _compare_entries(
    old: dict[str, Any], new: dict[str, Any], entry: OptionType, key: str, is_fixed: bool
) -> Iterator[str]:
    """Yield the changes among values that the user has named, such as the sources or the keys of `env.args`."""
    for name in old | new:
        if name in old and name in new:
            yield from _compare(old[name], new[name], entry, f"{key}.{name}", is_fixed)
        elif is_fixed or Marker.FIXED in entry.markers:
            yield f"{key}.{name}: {'removed' if name in old else 'added'}"


def _items_by_name(items: list[Any]) -> dict[str, Any]:
    """Key a list's items by their `name`, so that reordering them is no change. An unnamed item goes by its index."""
    by_name = {}
    for index, item in enumerate(items):
        name = item.get("name") if isinstance(item, dict) else None
        by_name[name or str(index)] = item
    return by_name


def _format_briefly(value: Any, option: OptionType) -> str:
    """Write a value for a message, in which an optional table is just "on"."""
    return "on" if option.models and isinstance(value, dict) else format_value(value)
