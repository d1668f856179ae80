"""The keys with which frameworks mark a message as trained or untrained. Each is followed, or refused by name.

Messages, from the forms that datasets use to one, so that equivalent rows give the same tokens.
"""

import json
import re
from collections.abc import Collection
from typing import Any

from ramet.data.column_names import is_blank, snake_case
from ramet.data.tools import canonical_calls
from ramet.data.values import BadRow, fold_case, parse_cell, short_json
from ramet.files.images import PART_TYPES, image_part, image_source, is_image_part
from ramet.rollouts import Message

_SWITCHES = ("train", "training", "trainable", "loss_weight", "loss_mask", "has_loss", "compute_loss")
"""These decide for a message of any role, as in Axolotl and LLaMA-Factory."""
_VETOES = ("weight", "loss", "loss_scale", "step_loss_mask", "output_with_loss")
"""These only take a message out, as in OpenAI's format, ms-swift, slime and XTuner. At 1, the role decides."""
_INVERTED_SWITCHES = ("masked",)
"""As in torchtune."""
_TELLING_WORDS = {
    *("loss", "weight", "weights", "mask", "masks", "masked", "unmask", "label", "labels"),
    *("train", "training", "trained", "trainable", "learn", "learnable", "supervise", "supervised"),
    *("ignore", "ignored", "skip", "exclude", "excluded"),
}
"""An unknown key with one of these words may be a mark too."""
_SPELLED_FLAGS = dict.fromkeys(("true", "yes", "1", "1.0"), True) | dict.fromkeys(("false", "no", "0", "0.0"), False)


def as_flag(value: Any) -> bool | None:
    """Read true or false, or 1 or 0, also as a table spells them. Anything else gives None."""
    return _SPELLED_FLAGS.get(fold_case(str(value))) if isinstance(value, str | int | float) else None


def mark_of(fields: dict[str, Any], content: Any, role: str, ignored: Collection[str]) -> bool | None:
    """Tell whether a message is marked as trained, by its own `fields` or by the parts of its content.

    None leaves it to `loss_mask`. `ignored` holds normalized keys.
    """
    own = _mark_among(fields, role, ignored)
    if not isinstance(content, list):
        return own
    parts = [part for part in content if isinstance(part, dict)]
    marks = {_mark_among(part, role, ignored) for part in parts}
    if len(marks) > 1 and (False in marks or role != "assistant"):
        keys = {key for part in parts for key in part if _mark_among({key: part[key]}, role, ignored) is not None}
        raise _refusal(min(keys), "marks only some parts of the content as trained")
    return _together([own, *marks])


def _mark_among(fields: dict[str, Any], role: str, ignored: Collection[str]) -> bool | None:
    marks = []
    for key, value in fields.items():
        name = snake_case(key)
        if _TELLING_WORDS.isdisjoint(name.split("_")) or name in ignored or is_blank(value):
            continue
        flag = as_flag(value)
        if name in _SWITCHES + _VETOES + _INVERTED_SWITCHES:
            if flag is None:
                raise _refusal(key, f"is {short_json(value)}, and not true, false, 1 or 0")
            if name in _INVERTED_SWITCHES:
                marks.append(not flag)
            elif name in _SWITCHES or not flag:
                marks.append(flag)
        elif flag is not None or not isinstance(value, str) or (name in ("label", "mask") and role == "assistant"):
            # Frameworks disagree on whether `mask: 1` trains a message or hides it, and `train_detail` splits one.
            raise _refusal(
                key, f"is {short_json(value)}, which seems to say what is trained in a way that is not supported"
            )
    return _together(marks)


def _together(marks: Collection[bool | None]) -> bool | None:
    """Marks multiply, as weights do: one that says untrained wins."""
    given = [mark for mark in marks if mark is not None]
    return all(given) if given else None


def _refusal(key: str, problem: str) -> BadRow:
    return BadRow(
        f"the key {short_json(key)} {problem}. A message is trained whole or not at all: mark it with "
        f'"train": true or false. To ignore the key on purpose, set ignore = [{short_json(key)}] under [data.columns].'
    )


_ROLES = {
    "system": ("system",),
    "developer": ("developer",),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "chatgpt", "model", "bot", "ai", "function_call"),
    "tool": ("tool", "function", "observation", "function_response", "ipython"),
}
_ROLE_OF = {spelling: role for role, spellings in _ROLES.items() for spelling in spellings}
_KEYS = {"from": "role", "value": "content", "function_call": "tool_calls"} | {
    key: key for key in ("role", "content", "reasoning_content", "tool_calls", "tool_call_id", "name")
}
_TEXT_PARTS = ("text", "input_text", "output_text")
_REASONING_PARTS = ("reasoning", "thinking")
_SPELLED_OBJECTS = re.compile(r"""\s*(\[\s*)?\{\s*["']""")
_SPELLED_ROLE = re.compile(rf"""["'](role|from)["']\s*:\s*["']({"|".join(_ROLE_OF)})["']""", re.IGNORECASE)


def holds_messages(cell: Any, all_strings: bool) -> bool:
    """Tell messages, or one message, from a text. They may be spelled out in a string, as they must be in CSV.

    Other JSON is a text. Messages that do not parse still count, so that they are refused rather than trained.
    """
    if not isinstance(cell, str):
        return isinstance(cell, list) or _is_message(cell)
    if not (_SPELLED_OBJECTS.match(cell) and _SPELLED_ROLE.search(cell)):
        return False
    try:
        value = parse_cell(cell, "the messages")
    except BadRow:
        return cell.lstrip().startswith("[") and (all_strings or cell.rstrip().endswith("]"))
    first = value[0] if isinstance(value, list) else value
    return _is_message(first) and any(_KEYS.get(fold_case(key)) in ("content", "tool_calls") for key in first)


def canonical_messages(value: Any, column: str, ignored: Collection[str] | None = None) -> list[Message]:
    """Given the normalized keys that are `ignored`, this also turns each message's marks into a `train` flag."""
    value = parse_cell(value, f"the column {column!r}")
    if _is_message(value):
        value = [value]
    if not isinstance(value, list) or not value:
        raise BadRow(f"the column {column!r} must be a list of messages, but is {short_json(value)}.")
    messages = []
    for number, item in enumerate(value, start=1):
        try:
            messages.append(_message(parse_cell(item, "a message"), ignored))
        except BadRow as error:
            raise BadRow(f"in message {number} of {column!r}, {error}") from None
    return messages


def with_system_prompt(messages: list[Message], text: str, what: str) -> list[Message]:
    if messages[0]["role"] not in ("system", "developer"):
        return [{"role": "system", "content": text}, *messages]
    if messages[0]["content"] != text:
        raise BadRow(f"{what} and the first message are two different system prompts. Keep one.")
    return messages


def as_text(value: Any, what: str) -> str:
    """A whole number has one spelling. 1.50 or true may have had another before it was parsed."""
    if isinstance(value, str) or type(value) is int:
        return str(value)
    raise BadRow(f"{what} must be text, but is {short_json(value)}. Write it as a string.")


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and any(_KEYS.get(fold_case(key)) == "role" for key in value)


def _message(item: Any, ignored: Collection[str] | None) -> Message:
    if not isinstance(item, dict):
        raise BadRow(f'there must be an object with "role" and "content", not {short_json(item)}.')
    known, others = _sort_fields(item)
    if "role" not in known:
        raise BadRow(f'there is no "role" (or "from"). Its keys are {short_json(list(item))}.')
    spelling = fold_case(str(known["role"]))
    if spelling not in _ROLE_OF:
        raise BadRow(f"the role {short_json(known['role'])} is unknown. Use one of: {', '.join(_ROLES)}.")
    role = _ROLE_OF[spelling]
    if spelling == "function_call" and "tool_calls" not in known:  # ShareGPT puts the call where the text would be
        known["tool_calls"] = known.pop("content", None)
    mark = None
    if ignored is not None:
        others = {key: value for key, value in others.items() if snake_case(key) not in ignored}
        mark = mark_of(others, None if role == "tool" else known.get("content"), role, ignored)
    others.pop("train", None)
    if role == "assistant" and isinstance(known.get("content"), list):
        known = _with_parts_sorted(known)

    message: Message = {"role": role, "content": _content(known.get("content"), role)}
    if reasoning := known.get("reasoning_content") or _reasoning_among(others):
        message["reasoning_content"] = as_text(reasoning, "the reasoning")
    if calls := canonical_calls(known.get("tool_calls")):
        if role != "assistant":
            raise BadRow(f"the {role} makes tool calls, which only the assistant can.")
        message["tool_calls"] = calls
    says_nothing = "content" not in known and len(message) == 2
    if says_nothing and (strays := [key for key, value in others.items() if value and isinstance(value, str | list)]):
        raise BadRow(f'there is no "content" (or "value"). If {short_json(strays[0])} holds the text, rename it.')
    if mark is not None:
        others["train"] = mark
    return message | {key: known[key] for key in ("tool_call_id", "name") if key in known} | others


def _sort_fields(item: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The fields that we know, under our names, and the rest as they are.

    A known field that is null is left out, since templates ask `"tool_calls" in message`.
    """
    known: dict[str, Any] = {}
    others = {}
    for key, value in item.items():
        name = _KEYS.get(fold_case(key))
        if name is None:
            others[key] = value
        elif value is not None and known.setdefault(name, value) != value:
            raise BadRow(f"two keys give different values for {short_json(name)}: {short_json(list(item))}. Keep one.")
    return known, others


def _with_parts_sorted(known: dict[str, Any]) -> dict[str, Any]:
    """Move the reasoning and the calls that an assistant's content has as parts, as in LLaMA-Factory, to their keys."""
    rest, reasoning, calls = [], [], []
    for part in known["content"]:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind in _REASONING_PARTS and "reasoning_content" not in known:
            reasoning.append(as_text(part.get(kind, part.get("value", part.get("text"))), "the reasoning"))
        elif kind == "tool_call" and "tool_calls" not in known:
            calls.append(part.get("value", part))
        else:
            rest.append(part)
    return {"reasoning_content": "".join(reasoning), "tool_calls": calls} | known | {"content": rest}


def _reasoning_among(others: dict[str, Any]) -> str | None:
    return next((others[key] for key in ("reasoning", "thinking") if isinstance(others.get(key), str)), None)


def _content(value: Any, role: str) -> str | list[dict[str, Any]]:
    if value is None:
        return ""
    if role == "tool" and not isinstance(value, str) and not _is_parts(value):
        return json.dumps(value, ensure_ascii=False, default=str)
    if isinstance(value, list) and any(map(is_image_part, value)):
        return [
            image_part(image_source(part) or part.get("value"))
            if is_image_part(part)
            else {"type": "text", "text": _part_text(part)}
            for part in value
        ]
    if isinstance(value, list):
        return "".join(map(_part_text, value))
    return as_text(value, "the content")


def _is_parts(value: Any) -> bool:
    """A tool's result may be any JSON, even a list of objects with a "type" of their own."""
    kinds = (*_TEXT_PARTS, *PART_TYPES)
    return isinstance(value, list) and any(isinstance(part, dict) and part.get("type") in kinds for part in value)


def _part_text(part: Any) -> str:
    if isinstance(part, str):
        return part
    kind = part.get("type", "text") if isinstance(part, dict) else "text"
    if kind not in _TEXT_PARTS:
        raise BadRow(f"the content has a part of type {short_json(kind)}. Only text and images are supported.")
    text = part.get("text", part.get("value")) if isinstance(part, dict) else None
    if not isinstance(text, str):
        raise BadRow(f'a part of the content needs a "text", but is {short_json(part)}.')
    return text
