"""Turns a merged config tree into an instance of its schema.

Before pydantic sees the values, this module gives the text of each flag its type, makes paths absolute, and refuses
numbers and paths that no machine could honour. `loader` calls `validate`, and `errors` writes the messages.
"""

import math
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from ramet.config.errors import explain_unknown_tag, explain_validation_error, explain_wrong_value
from ramet.config.option_types import TYPE_KEY, OptionType
from ramet.config.prime_rl import explain_prime_rl_keys
from ramet.config.tree import FlagText, Node, Origin, parse_literal
from ramet.env.builtin.config import BUILTINS
from ramet.env.config import EnvConfig
from ramet.errors import UserError
from ramet.options import Marker, ResolvedLocation

Config = TypeVar("Config", bound=BaseModel)

# The limits below are far above what the largest clusters use. They catch a slip, such as 1e9 for 1e3, before anything
# is allocated for it.
MAX_SECONDS = 10**9
"""The longest span of time, which is about 31 years. The system's timers overflow at nine times that."""
MAX_INTEGER = 2**63 - 1
MAX_FLOAT = 1e38
"""The largest number, which is near the limit of fp32."""
MAX_FILE_NAME_BYTES = 255
MAX_PATH_BYTES = 3800
"""The longest path. It leaves room for the files under a folder, within the system's limit of 4,096 bytes."""

MAX_BOUNDS: dict[str, float] = {
    **dict.fromkeys(["timeout", "rollout", "idle", "max_outage", "ready_timeout", "request_timeout"], MAX_SECONDS),
    **dict.fromkeys(["warn_after", "fail_after", "rank_silence", "gauge_interval", "health_interval"], MAX_SECONDS),
    "interval_minutes": MAX_SECONDS,
    **dict.fromkeys(["max_completion_tokens", "top_k"], 2**24),
    **dict.fromkeys(["max_inflight", "min_inflight", "initial_inflight", "max_off_policy_steps"], 2**20),
    **dict.fromkeys(["retries", "max_retries"], 2**20),
}
"""The largest value of each option that sets a bound. No run reaches these, so a larger value would act the same."""
_MAX_SIZES: dict[str, float] = {
    "batch_size": 2**20,
    "group_size": 2**16,
    "seq_len": 2**24,
    "kv_cache_tokens": 2**27,
    "data.size": 2**24,
    "rank": 2**13,
    "workers": 2**10,
    **dict.fromkeys(["num_train_devices", "num_infer_devices", "gpus_per_node"], 2**8),
    **dict.fromkeys(["num_train_nodes", "num_infer_nodes"], 2**12),
}
"""The largest value of each option that costs memory or processes."""
_MIN_POSITIVE = {"gauge_interval": 0.001, "health_interval": 0.001, "warn_after": 0.001, "tasks_per_minute": 1e-6}
"""The smallest value above 0 that each of these options takes."""
_UNLIMITED_OPTIONS = ("seed", "ids", "max_norm")


def validate(schema: type[Config], tree: Node) -> Config:
    """Return the schema's instance for a tree, or raise a `UserError` that lists the mistakes in it."""
    # prime-rl's keys are checked first, since the nearest valid key to one of them is seldom the one to use.
    advice = explain_prime_rl_keys(tree, schema.__name__)
    if advice:
        raise UserError(advice)
    root = OptionType.from_annotation(schema)
    try:
        return schema.model_validate(_resolve(tree, root))
    except ValidationError as error:
        raise UserError(explain_validation_error(error, tree, root)) from None


def _resolve(node: Node, option: OptionType, key: tuple[str, ...] = ()) -> Any:
    """Return the plain value that pydantic gets for a node. `key` is the path to the node, without list indices."""
    value = node.value
    if isinstance(value, FlagText):
        value = _parse_flag_text(str(value), option)
    # pydantic would take true for 1. This check also keeps a value of the wrong kind from any "before" validator.
    has_declared_type = option.alternative_count and not option.accepts_anything
    if has_declared_type and not _is_right_kind(value, option):
        raise UserError(explain_wrong_value(node.origin, option, value))
    if isinstance(value, list):
        return [_resolve(item, option.child(0), key) for item in value]
    if isinstance(value, dict):
        return _resolve_table(node, option, key)
    if option.accepts_number:
        _check_number(key, value, option, node.origin)
    if isinstance(value, str):
        return _resolve_text(value, option, node.origin)
    return value


def _resolve_table(node: Node, option: OptionType, key: tuple[str, ...]) -> dict[str, Any]:
    tag = node.tag(option)
    # The tags are listed because the user's `type` may be a value that cannot be hashed.
    if option.is_discriminated and tag not in list(option.members):
        raise UserError(explain_unknown_tag(node.value[TYPE_KEY], option))
    _pass_types_to_sources(node)
    table = {}
    for name, child in node.value.items():
        table[name] = _resolve(child, option.child(name, tag), (*key, str(name)))
    if EnvConfig in option.models:
        builtin = BUILTINS.get(table.get("id", ""))
        if builtin:
            table["args"] = _validate_builtin_args(builtin.args, node)
    if option.is_discriminated:
        table[TYPE_KEY] = str(tag)
    return table


def _pass_types_to_sources(group: Node) -> None:
    """Give a source's table, such as its `algo`, the `type` that its group has under the same key, if it names none.

    A group is a table with a `source` list. Without this step, the source's table would get the default type.
    """
    sources = group.value.get("source")
    if not sources or not isinstance(sources.value, list):
        return
    for source in sources.value:
        for key, table in source.children().items():
            group_table = group.value.get(key)
            if isinstance(table.value, dict) and group_table and TYPE_KEY in group_table.children():
                table.value.setdefault(TYPE_KEY, group_table.value[TYPE_KEY])


def _validate_builtin_args(schema: type[BaseModel], env: Node) -> dict[str, Any]:
    """Validate `env.args` against the schema of a built-in environment, and fill in its defaults.

    While files and flags are merged, `env.args` takes anything, because its schema depends on the final `env.id`.
    """
    args = env.value.get("args") or Node({}, env.origin / "args")
    # Now that the keys belong to a schema, a flag's dashes stand for underscores.
    args.value = {key.replace("-", "_") if child.origin.is_flag else key: child for key, child in args.value.items()}
    return validate(schema, args).model_dump(mode="json")


def _is_right_kind(value: Any, option: OptionType) -> bool:
    """Return whether the option takes this kind of value: null, a boolean, a list, a table or another scalar."""
    if value is None:
        return option.accepts_none
    if isinstance(value, bool):
        return option.accepts_bool
    if isinstance(value, list):
        return option.item is not None
    if isinstance(value, dict):
        return bool(option.models or option.entry)
    return isinstance(value, BaseModel) or bool(option.scalars or option.choices)


def _parse_flag_text(text: str, option: OptionType) -> Any:
    """Return the boolean or the number that a flag's text spells, if the option may take one, and else the text."""
    may_be_parsed = option.accepts_anything or option.accepts_number or option.accepts_bool
    if text in option.choices or not may_be_parsed:
        return text
    if text.lower() in ("true", "false") and (option.accepts_bool or str not in option.scalars):
        return text.lower() == "true"
    if "#" in text:  # TOML would drop the rest of the text as a comment.
        return text
    with_leading_zero = re.sub(r"^(-?)\.(?=\d)", r"\g<1>0.", text)  # Neither TOML nor JSON takes ".5".
    try:
        value = parse_literal(with_leading_zero)
    except ValueError:
        return text
    is_finite_float = isinstance(value, float) and math.isfinite(value)
    return value if isinstance(value, int | str) or is_finite_float else text


def _check_number(key: tuple[str, ...], value: Any, option: OptionType, origin: Origin) -> None:
    """Refuse a number that is beyond the limits of its key. A value that is not a number is left to pydantic."""
    name = key[-1]
    number = value
    if isinstance(value, str) and str not in option.scalars:
        with suppress(ValueError):
            number = float(value)  # pydantic takes a number in quotes.
    if name in _UNLIMITED_OPTIONS or not isinstance(number, int | float):
        return

    general_limit = MAX_FLOAT if float in option.scalars else MAX_INTEGER
    name_with_table = ".".join(key[-2:])
    largest = _MAX_SIZES.get(name_with_table) or _MAX_SIZES.get(name) or MAX_BOUNDS.get(name, general_limit)
    if largest < number < float("inf"):  # pydantic has its own message for infinity.
        limit = f"{largest:,}" if isinstance(largest, int) else f"{largest:g}"
        raise UserError(f"{origin}: must be at most {limit}, not {str(value)[:60]}.")
    if 0 < number < _MIN_POSITIVE.get(name, 0):
        raise UserError(f"{origin}: must be at least {_MIN_POSITIVE[name]:g}, not {value}.")


def _resolve_text(text: str, option: OptionType, origin: Origin) -> str:
    """Check a text that is a path, and make it absolute if its option has a marker. Other text is left as it is."""
    if Path in option.scalars or option.markers & {Marker.IMPORT_PATH, Marker.LOCATION}:
        _check_path(text, origin)
    directory = origin.file.parent if origin.file else Path()
    if Marker.IMPORT_PATH in option.markers:
        return _absolute_import_path(text, directory)
    if Marker.LOCATION in option.markers:
        location = ResolvedLocation(_absolute_location(text, directory))
        location.typed = text
        return location
    return text


def _check_path(text: str, origin: Origin) -> None:
    """Refuse a path that no file system takes."""
    path = text.encode(errors="replace")
    if b"\0" in path:
        raise UserError(f"{origin}: a path cannot hold a null character.")
    longest_name = max(map(len, path.split(os.sep.encode())))
    if len(path) > MAX_PATH_BYTES or longest_name > MAX_FILE_NAME_BYTES:
        raise UserError(
            f"{origin}: too long for a path, which may have at most {MAX_PATH_BYTES:,} bytes, "
            f"and {MAX_FILE_NAME_BYTES} in each name."
        )


def _absolute_import_path(text: str, directory: Path) -> str:
    """Make the file in `file.py` or `file.py:object` absolute. The name of a module is left as it is."""
    file = text if text.endswith(".py") else text.rpartition(":")[0]
    if not file.endswith(".py"):
        return text
    absolute_file = os.path.realpath(directory / os.path.expanduser(file))
    return absolute_file + text.removeprefix(file)


def _absolute_location(text: str, directory: Path) -> str:
    """Make a path absolute if it exists in `directory` or in the working directory. Otherwise it may be a hub id."""
    text = os.path.expanduser(text)
    for candidate in (directory / text, Path(text)):
        if text and os.path.exists(candidate):
            # A link keeps its own name where it can, since the name's suffix may tell the file's format.
            return os.path.realpath(candidate) if ".." in candidate.parts else str(candidate.absolute())
    return text
