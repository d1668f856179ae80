"""Turns the merged tree into the schema's instance: flag texts get their types, and paths become absolute.

Values that no machine could honour are refused before anything is allocated for them.

The limits are far above what the largest clusters use. They catch a slip, such as 1e9 for 1e3.
"""

import math
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from ramet.config.errors import explain, explain_prime_rl_keys, wrong_type_name, wrong_value
from ramet.config.option_types import TYPE_KEY, Shape, shape_of
from ramet.config.tree import FlagText, Node, Origin, parse_literal
from ramet.env.builtin.config import BUILTINS
from ramet.env.config import EnvConfig
from ramet.errors import UserError
from ramet.options import Marker, ResolvedLocation

T = TypeVar("T", bound=BaseModel)


def validate(schema: type[T], tree: Node) -> T:
    # First, since the nearest key or value to one of these is seldom the one to use.
    if advice := explain_prime_rl_keys(tree, schema.__name__):
        raise UserError(advice)
    shape = shape_of(schema)
    try:
        return schema.model_validate(_resolve(tree, shape))
    except ValidationError as error:
        raise UserError(explain(error, tree, shape)) from None


def _resolve(node: Node, shape: Shape, key: tuple[str, ...] = ()) -> Any:
    value = node.value
    if isinstance(value, FlagText):
        value = _read_flag_text(str(value), shape)
    # Pydantic would take true for 1. Kinds are checked here too so that no "before" validator meets a wrong one.
    if shape.alternatives and not shape.free and not _is_right_kind(value, shape):
        raise UserError(wrong_value(node.origin, shape, value))
    if isinstance(value, list):
        return [_resolve(item, shape.child(0), key) for item in value]
    if isinstance(value, dict):
        return _resolve_table(node, shape, key)
    if shape.numeric:
        check_number(key, value, shape, node.origin)
    if isinstance(value, str):
        if Path in shape.scalars or shape.markers & {Marker.IMPORT_PATH, Marker.LOCATION}:
            check_path(value, node.origin)
        directory = node.origin.file.parent if node.origin.file else Path()
        if Marker.IMPORT_PATH in shape.markers:
            return _absolute_import_path(value, directory)
        if Marker.LOCATION in shape.markers:
            location = ResolvedLocation(_absolute_location(value, directory))
            location.typed = value
            return location
    return value


def _resolve_table(node: Node, shape: Shape, key: tuple[str, ...]) -> dict[str, Any]:
    tag = node.chosen_type(shape)
    if shape.discriminated and tag not in list(shape.members):
        raise UserError(wrong_type_name(node.value[TYPE_KEY], shape))
    _hand_down_types(node)
    table = {name: _resolve(child, shape.child(name, tag), (*key, str(name))) for name, child in node.value.items()}
    if EnvConfig in shape.models and (builtin := BUILTINS.get(table.get("id", ""))):
        table["args"] = _builtin_args(builtin.args, node)
    return table | {TYPE_KEY: str(tag)} if shape.discriminated else table


def _hand_down_types(group: Node) -> None:
    """A source's block that names no `type` is of the type of its group's block, and not of the default one."""
    sources = group.value.get("source")
    for source in sources.value if sources and isinstance(sources.value, list) else ():
        for key, block in source.children().items():
            if isinstance(block.value, dict) and key in group.value and TYPE_KEY in group.value[key].children():
                block.value.setdefault(TYPE_KEY, group.value[key].value[TYPE_KEY])


def _builtin_args(schema: type[BaseModel], env: Node) -> dict[str, Any]:
    """`env.args` is a free table while files and flags are merged: only then is `env.id`, and so its schema, known."""
    args = env.value.get("args") or Node({}, env.origin / "args")
    # Among a schema's keys, a flag's dashes stand for underscores.
    args.value = {key.replace("-", "_") if child.origin.flag else key: child for key, child in args.value.items()}
    return validate(schema, args).model_dump(mode="json")


def _is_right_kind(value: Any, shape: Shape) -> bool:
    if value is None:
        return shape.nullable
    if isinstance(value, bool):
        return shape.boolean
    if isinstance(value, list):
        return shape.item is not None
    if isinstance(value, dict):
        return bool(shape.models or shape.entry)
    return isinstance(value, BaseModel) or bool(shape.scalars or shape.choices)


def _read_flag_text(text: str, shape: Shape) -> Any:
    if text in shape.choices or not (shape.free or shape.numeric or shape.boolean):
        return text
    if text.lower() in ("true", "false") and (shape.boolean or str not in shape.scalars):
        return text.lower() == "true"
    try:
        # TOML and JSON want a digit before the point, and would take a comment after the value.
        value = text if "#" in text else parse_literal(re.sub(r"^(-?)\.(?=\d)", r"\g<1>0.", text))
    except ValueError:
        return text
    return value if isinstance(value, int | str) or (isinstance(value, float) and math.isfinite(value)) else text


def _absolute_import_path(text: str, directory: Path) -> str:
    file, colon, name = (text, "", "") if text.endswith(".py") else text.rpartition(":")
    if not file.endswith(".py"):
        return text
    return f"{os.path.realpath(directory / os.path.expanduser(file))}{colon}{name}"


def _absolute_location(text: str, directory: Path) -> str:
    text = os.path.expanduser(text)
    for candidate in (directory / text, Path(text)):
        if text and os.path.exists(candidate):
            # A link keeps its own name, since the suffix may tell the format.
            return os.path.realpath(candidate) if ".." in candidate.parts else str(candidate.absolute())
    return text


MAX_SECONDS = 10**9
"""About 31 years. The system's timers overflow at nine times that."""
MAX_INTEGER = 2**63 - 1
MAX_FLOAT = 1e38
"""Near the largest that fp32 holds."""
MAX_FILE_NAME_BYTES = 255
MAX_PATH_BYTES = 3800
"""Leaves room for the files under a folder, within the system's 4,096."""

CAPS: dict[str, float] = {
    **dict.fromkeys(["timeout", "rollout", "idle", "max_outage", "ready_timeout", "request_timeout"], MAX_SECONDS),
    **dict.fromkeys(["warn_after", "fail_after", "rank_silence", "gauge_interval", "health_interval"], MAX_SECONDS),
    "interval_minutes": MAX_SECONDS,
    **dict.fromkeys(["max_completion_tokens", "top_k"], 2**24),
    **dict.fromkeys(["max_inflight", "min_inflight", "initial_inflight", "max_off_policy_steps"], 2**20),
    **dict.fromkeys(["retries", "max_retries"], 2**20),
}
"""By key, the largest value of a bound that a run never reaches. Any larger one would act the same."""
_SIZES: dict[str, float] = {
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
"""By key, the largest value of what costs memory or processes."""
_SMALLEST = {"gauge_interval": 0.001, "health_interval": 0.001, "warn_after": 0.001, "tasks_per_minute": 1e-6}
_UNLIMITED = ("seed", "ids", "max_norm")


def check_number(key: tuple[str, ...], value: Any, shape: Shape, origin: Origin) -> None:
    """Refuse a number beyond the limits of its key. What is no number at all is left for the schema to refuse."""
    name = key[-1]
    number = value
    if isinstance(value, str) and str not in shape.scalars:
        with suppress(ValueError):
            number = float(value)  # The schema takes a number in quotes.
    if name in _UNLIMITED or not isinstance(number, int | float):
        return
    general = MAX_FLOAT if float in shape.scalars else MAX_INTEGER
    largest = _SIZES.get(".".join(key[-2:])) or _SIZES.get(name) or CAPS.get(name, general)
    if largest < number < float("inf"):
        limit = f"{largest:,}" if isinstance(largest, int) else f"{largest:g}"
        raise UserError(f"{origin}: must be at most {limit}, not {str(value)[:60]}.")
    if 0 < number < _SMALLEST.get(name, 0):
        raise UserError(f"{origin}: must be at least {_SMALLEST[name]:g}, not {value}.")


def check_path(text: str, origin: Origin) -> None:
    """Refuse a path that no file system takes."""
    path = text.encode(errors="replace")
    if b"\0" in path:
        raise UserError(f"{origin}: a path cannot hold a null character.")
    if len(path) > MAX_PATH_BYTES or max(map(len, path.split(os.sep.encode()))) > MAX_FILE_NAME_BYTES:
        raise UserError(
            f"{origin}: too long for a path, which may have at most {MAX_PATH_BYTES:,} bytes, "
            f"and {MAX_FILE_NAME_BYTES} in each name."
        )
