"""Loads a config from a command line (`load_arguments`) or from a dict (`load_dict`).

Both work with any schema that is built from `Options`. This module reads the arguments and the files, `merging` lays
them over each other, and `validation` turns the result into an instance of the schema. Every mistake is raised as a
`UserError` that says where it was written.
"""

import json
import os
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel

from ramet.config.format_1 import upgrade_format_1_config
from ramet.config.merging import Flag, apply_flag, merge
from ramet.config.option_types import OptionType
from ramet.config.stored import point_at_own_run_directory, restore_secrets
from ramet.config.tree import MAX_DEPTH, Node, Origin, parse_json, to_tree
from ramet.config.validation import validate
from ramet.errors import UserError
from ramet.files.text import read_text
from ramet.redaction import remember_secrets, replace_spans, secret_spans

Config = TypeVar("Config", bound=BaseModel)


def load_arguments(schema: type[Config], arguments: list[str]) -> Config:
    """Build a config from the defaults, then each `@ file` from left to right, and then the `--dotted.key` flags."""
    files, flags = split_arguments(arguments)
    root = OptionType.from_annotation(schema)
    tree = Node({}, Origin())
    for file in files:
        file_tree = read_config_file(file)
        point_at_own_run_directory(file_tree, file)
        upgrade_format_1_config(file_tree)
        tree = merge(tree, file_tree, root)
    for flag in flags:
        tree = apply_flag(tree, flag, root)
    return _validate_with_secrets(schema, tree)


def load_dict(schema: type[Config], data: Mapping[str, Any]) -> Config:
    """Build a config from the defaults and a dict, which is read as if it were a file in the working directory."""
    if not isinstance(data, Mapping):
        raise UserError(f"The config must be a dict of options, not {type(data).__name__}.")
    return _validate_with_secrets(schema, _dict_to_tree(schema, data))


def load_for_comparison(schema: type[Config], stored: Mapping[str, Any]) -> Config:
    """Load the stored config of a run's earlier attempt. It will not be run, so its secrets are not asked for."""
    remember_secrets(stored)  # Runs of format 1 stored their secrets, and an error message may quote one.
    return validate(schema, _dict_to_tree(schema, stored))


def _dict_to_tree(schema: type[BaseModel], data: Mapping[str, Any]) -> Node:
    tree = to_tree(data, Origin())
    upgrade_format_1_config(tree)
    return merge(None, tree, OptionType.from_annotation(schema))


def _validate_with_secrets(schema: type[Config], tree: Node) -> Config:
    restore_secrets(tree)
    # The secrets are registered before validation, so that its error messages hide them.
    remember_secrets(tree.plain())
    return validate(schema, tree)


def split_arguments(arguments: list[str]) -> tuple[list[Path], list[Flag]]:
    """Sort a command line into its config files and its flags, each in the order given."""
    files = []
    flags = []
    remaining = list(arguments)
    while remaining:
        argument = remaining.pop(0)
        if argument.startswith("@"):
            files.append(_take_file(argument, remaining))
        elif argument.startswith("--"):
            flags.append(_take_flag(argument, remaining))
        elif argument.lower().endswith((".toml", ".json")):
            raise UserError(f"Unexpected argument {argument}. A config file is given as: @ {argument}")
        else:
            raise UserError(f"Unexpected argument {argument!r}. Write files as @ file, and options as --key value.")
    return files, flags


def _take_file(argument: str, remaining: list[str]) -> Path:
    """Read `@file`, or `@ file`, in which case the name is taken off `remaining`."""
    name = argument.removeprefix("@")
    if not name and remaining:
        name = remaining.pop(0)
    if not name or name.startswith("--"):
        raise UserError("@ must be followed by a config file.")
    return Path(os.path.expanduser(name))


def _take_flag(argument: str, remaining: list[str]) -> Flag:
    """Read `--key`, `--key=value`, or `--key value`, in which case the value is taken off `remaining`."""
    name, equals_sign, text = argument.removeprefix("--").partition("=")
    parts = tuple(name.split("."))
    if not all(parts) or len(parts) > MAX_DEPTH:
        raise UserError(f"--{name[:80]}: not an option. Write options as --table.key value.")
    if equals_sign:
        return Flag(parts, text)
    if remaining and not remaining[0].startswith(("--", "@")):
        return Flag(parts, remaining.pop(0))
    return Flag(parts, None)


def read_config_file(path: Path) -> Node:
    """Read a TOML or JSON file into a tree."""
    if path.suffix.lower() in (".yaml", ".yml"):
        raise UserError(f"{path}: a config file is TOML or JSON, not YAML.")
    text = read_text(path)
    is_json = path.suffix.lower() == ".json" or text.lstrip().startswith("{")
    try:
        data = parse_json(text) if is_json else tomllib.loads(text)
    except json.JSONDecodeError as error:
        raise UserError(f"{path}, line {error.lineno}: not valid JSON: {error.msg} (column {error.colno}).") from None
    except tomllib.TOMLDecodeError as error:
        raise UserError(_explain_toml_error(path, text, error)) from None
    except RecursionError:
        raise UserError(f"{path}: nested more than {MAX_DEPTH} levels deep.") from None
    except ValueError as error:
        raise UserError(f"{path}: {error}") from None
    if not isinstance(data, dict):
        raise UserError(f"{path}: a JSON config must be an object of options, in braces.")
    return to_tree(data, Origin(file=path, file_text=text))


def _explain_toml_error(path: Path, text: str, error: tomllib.TOMLDecodeError) -> str:
    """Return a message that gives the reason and quotes the line, without any secret that the line holds."""
    # Before Python 3.14, the error gives its position only in its message.
    reason, _, position = str(error).rpartition(" (at ")
    reason = reason.replace("Cannot overwrite a value", "this key is given twice")
    lines = text.rstrip("\n").split("\n")
    line_match = re.match(r"line (\d+)", position)
    line_number = min(int(line_match[1]), len(lines)) if line_match else len(lines)
    line = lines[line_number - 1]
    if "\N{NO-BREAK SPACE}" in line:
        reason += ". The line has a no-break space, where TOML wants a plain one"
    line = line.strip()
    redacted_line = replace_spans(line, secret_spans("", line))
    return f"{path}, line {line_number}: not valid TOML: {reason}.\n    {redacted_line[:100]}"
