"""A run's own `config.json` names the folder that it lies in, wherever that has been copied or moved.

Finds what a resumed run's config changes that must stay as it was.

A stored config has a placeholder for each secret. A flag, an overlay or a variable must give the value again.
"""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from ramet.config.option_types import TYPE_KEY, Shape, shape_of
from ramet.config.tree import Node, show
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

_ALWAYS_STORED = ("watchdog", "monitors", "heartbeat", "output_dir", "models", "run")


def is_stored(tree: Node) -> bool:
    """Return whether one file's tree is a config that ramet wrote, which spells out every table."""
    return all(key in tree.children() for key in _ALWAYS_STORED)


def naming_its_own_folder(tree: Node, file: Path) -> Node:
    """Return one file's tree, with `output_dir` and `run.name` set to the run directory that holds the file."""
    folder = _run_that_holds(file) if file.suffix == ".json" and is_stored(tree) else None
    if folder is None or "name" not in tree.value["run"].children():
        return tree
    output_dir = tree.value["output_dir"]
    name = tree.value["run"].value["name"]
    written_for = (read_run(folder) or {}).get("paths")
    if written_for and os.path.join(str(output_dir.value), str(name.value)) not in written_for:
        return tree  # The user has edited the file to name another run.
    output_dir.value = str(folder.parent)
    name.value = folder.name
    return tree


def _run_that_holds(file: Path) -> Path | None:
    """The file may be a link to a run's config, and a run's config may be a link into a store of files."""
    for place in (file, file.resolve()):
        folder = place.parent.resolve()
        if (folder / "run.json").exists() or any(folder.glob("checkpoints/step_*/state.json")):
            return folder
    return None


def changes_to_fixed_options(old: dict[str, Any], new: BaseModel) -> list[str]:
    """A line for each difference from the stored config `old`, at or below a `Marker.FIXED` field.

    A section or list item that only one of them has counts if it is fixed itself, whatever it holds.
    """
    before, after = comparable_configs(old, new.model_dump(mode="json"))
    return list(_compare(before, after, shape_of(type(new)), key="", fixed=False))


def _compare(old: Any, new: Any, shape: Shape, key: str, fixed: bool) -> Iterator[str]:
    fixed = fixed or Marker.FIXED in shape.markers
    if shape.secret:  # never stored
        return
    if shape.models and isinstance(old, dict) and isinstance(new, dict):
        yield from _compare_options(old, new, shape, key, fixed)
    elif isinstance(old, dict) and isinstance(new, dict):
        yield from _compare_entries(old, new, shape.child(""), key, fixed)
    elif shape.item and shape.item.models and isinstance(old, list) and isinstance(new, list):
        yield from _compare_entries(_by_name(old), _by_name(new), shape.item, key, fixed)
    elif fixed and old != new:
        yield f"{key}: {_brief(old, shape)} -> {_brief(new, shape)}"


def _compare_options(old: dict[str, Any], new: dict[str, Any], table: Shape, key: str, fixed: bool) -> Iterator[str]:
    old_tag, new_tag = old.get(TYPE_KEY, table.default_type), new.get(TYPE_KEY)
    if table.discriminated and old_tag != new_tag:
        tag_shapes = [table.child(TYPE_KEY, tag) for tag in (old_tag, new_tag)]
        if fixed or any(Marker.FIXED in shape.markers for shape in tag_shapes):
            yield f"{key}.{TYPE_KEY}: {show(old_tag)} -> {show(new_tag)}"
            return
    # The field's default, such as `Sampling(temperature=0)`, comes before those of its class.
    inherited = isinstance(table.default, BaseModel) and (not table.discriminated or old_tag == table.default_type)
    before = (to_jsonable_python(table.default) if inherited else {}) | old
    for name in table.fields(old_tag):
        if name in new:
            was = before.get(name, to_jsonable_python(table.child(name, old_tag).default))
            yield from _compare(was, new[name], table.child(name, new_tag), f"{key}.{name}".lstrip("."), fixed)


def _compare_entries(old: dict[str, Any], new: dict[str, Any], shape: Shape, key: str, fixed: bool) -> Iterator[str]:
    for name in old | new:
        if name in old and name in new:
            yield from _compare(old[name], new[name], shape, f"{key}.{name}", fixed)
        elif fixed or Marker.FIXED in shape.markers:
            yield f"{key}.{name}: {'removed' if name in old else 'added'}"


def _by_name(items: list[Any]) -> dict[str, Any]:
    return {(isinstance(item, dict) and item.get("name")) or str(index): item for index, item in enumerate(items)}


def _brief(value: Any, shape: Shape) -> str:
    return "on" if shape.models and isinstance(value, dict) else show(value)


def fill_from_variables(tree: Node) -> None:
    """Replace each value that holds a placeholder by its variable's, and refuse the config if one is not set."""
    config = tree.plain()
    missing = []
    for key, node in tree.walk():
        if not (isinstance(node.value, str) and PLACEHOLDER in node.value):
            continue
        variable = secret_variable_name(config, key)
        given = os.environ.get(variable, "")
        if given and PLACEHOLDER not in given:
            node.value = _restored(node.value, given)
        else:
            form = "" if node.value == PLACEHOLDER else f" Give the whole value: {node.value[:200]}"
            missing.append(f"--{'.'.join(flag_parts(config, key))} VALUE, or the variable {variable}.{form}")
    if missing:
        raise UserError("\n  ".join(["Secrets are not stored with a run. Give each of these again:", *missing]))


def _restored(stored: str, given: str) -> str:
    """A variable holds the whole value. For a URL or a command with one secret, it may hold only that secret."""
    before, _, after = stored.partition(PLACEHOLDER)
    is_whole = (before or after) and given.startswith(before) and given.endswith(after)
    if is_whole or PLACEHOLDER in after or ("://" in given and "://" in before):
        return given
    remember_secret_values(given)
    return before + given + after


def secret_variables(config: dict[str, Any]) -> dict[str, str]:
    """Return the variables from which `fill_from_variables` restores this config, once it has been stored."""
    variables: dict[str, str] = {}
    for value in find_secrets(config):
        variable = secret_variable_name(config, value.key)
        if variables.setdefault(variable, value.text) != value.text:
            raise UserError(f"Two secrets would share the variable {variable}. Give their keys more different names.")
    return variables
