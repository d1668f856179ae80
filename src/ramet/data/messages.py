"""Converts chat messages, from the many forms that datasets use, to one form, so that equal rows give equal tokens.

A canonical message has a `role` and a `content`, and may have `reasoning_content`, `tool_calls`, `tool_call_id` and
`name`. Any other keys are kept for the chat template.

Frameworks also have keys that say whether a message is trained, such as `"weight": 0`. We call them *marks*. Each mark
is either turned into `"train": true` or `false`, or refused by name. None is silently ignored.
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

_SPELLINGS_OF_ROLE = {
    "system": ("system",),
    "developer": ("developer",),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "chatgpt", "model", "bot", "ai", "function_call"),
    "tool": ("tool", "function", "observation", "function_response", "ipython"),
}
_ROLE_OF_SPELLING = {spelling: role for role, spellings in _SPELLINGS_OF_ROLE.items() for spelling in spellings}
_STANDARD_KEYS = {
    "role": "role",
    "from": "role",
    "content": "content",
    "value": "content",
    "reasoning_content": "reasoning_content",
    "tool_calls": "tool_calls",
    "function_call": "tool_calls",
    "tool_call_id": "tool_call_id",
    "name": "name",
}
"""Maps each spelling of a message's standard keys to the canonical one."""
_TEXT_PART_TYPES = ("text", "input_text", "output_text")
_REASONING_NAMES = ("reasoning", "thinking")
_START_OF_OBJECTS = re.compile(r"""\s*(\[\s*)?\{\s*["']""")
_ROLE_IN_TEXT = re.compile(rf"""["'](role|from)["']\s*:\s*["']({"|".join(_ROLE_OF_SPELLING)})["']""", re.IGNORECASE)

_SWITCH_MARKS = ("train", "training", "trainable", "loss_weight", "loss_mask", "has_loss", "compute_loss")
"""These turn training on or off for a message of any role, as in Axolotl and LLaMA-Factory."""
_INVERTED_SWITCH_MARKS = ("masked",)
"""These are switches for which true means untrained, as in torchtune."""
_VETO_MARKS = ("weight", "loss", "loss_scale", "step_loss_mask", "output_with_loss")
"""These can only turn training off, as in OpenAI's format, ms-swift, slime and XTuner. At 1, the role decides."""
_MARK_WORDS = {
    *("loss", "weight", "weights", "mask", "masks", "masked", "unmask", "label", "labels"),
    *("train", "training", "trained", "trainable", "learn", "learnable", "supervise", "supervised"),
    *("ignore", "ignored", "skip", "exclude", "excluded"),
}
"""An unknown key that has one of these words may be a mark too."""
_FLAG_OF_TEXT = dict.fromkeys(("true", "yes", "1", "1.0"), True) | dict.fromkeys(("false", "no", "0", "0.0"), False)


def as_text(value: Any, subject: str) -> str:
    """Return a string or a whole number as text, and refuse anything else. `subject` names the value in the error.

    A fraction or a boolean is refused because its spelling is lost: `1.50` would be trained as `1.5`.
    """
    if isinstance(value, str) or type(value) is int:
        return str(value)
    raise BadRow(f"{subject} must be text, but is {short_json(value)}. Write it as a string.")


def as_flag(value: Any) -> bool | None:
    """Read true or false, or 1 or 0, which may be spelled as text. Return None for anything else."""
    if not isinstance(value, str | int | float):
        return None
    return _FLAG_OF_TEXT.get(fold_case(str(value)))


def holds_messages(cell: Any, all_strings: bool) -> bool:
    """Tell whether a cell holds one or more messages, and not a text. `all_strings` is true for a CSV table.

    Messages may be spelled out as JSON in a string, while any other JSON is a text. A list of messages that does not
    parse still counts, so that it is refused and not trained as text.
    """
    if not isinstance(cell, str):
        return isinstance(cell, list) or _is_message(cell)
    if not _START_OF_OBJECTS.match(cell) or not _ROLE_IN_TEXT.search(cell):
        return False
    try:
        value = parse_cell(cell, "the messages")
    except BadRow:
        return cell.lstrip().startswith("[") and (all_strings or cell.rstrip().endswith("]"))
    first = value[0] if isinstance(value, list) else value
    return _is_message(first) and any(_standard_key(key) in ("content", "tool_calls") for key in first)


def canonical_messages(value: Any, column: str, ignored: Collection[str] | None = None) -> list[Message]:
    """Return the messages in a cell of `column`, in the canonical form.

    `ignored` are the keys to drop from each message, in snake case. Marks are read only if it is given.
    """
    value = parse_cell(value, f"the column {column!r}")
    if _is_message(value):
        value = [value]
    if not isinstance(value, list) or not value:
        raise BadRow(f"the column {column!r} must be a list of messages, but is {short_json(value)}.")
    messages = []
    for number, item in enumerate(value, start=1):
        try:
            messages.append(_canonical_message(parse_cell(item, "a message"), ignored))
        except BadRow as error:
            raise BadRow(f"in message {number} of {column!r}, {error}") from None
    return messages


def with_system_prompt(messages: list[Message], text: str, subject: str) -> list[Message]:
    """Return `messages` with the system prompt `text` first. Refuse them if they start with a different one."""
    if messages[0]["role"] not in ("system", "developer"):
        return [{"role": "system", "content": text}, *messages]
    if messages[0]["content"] != text:
        raise BadRow(f"{subject} and the first message are two different system prompts. Keep one.")
    return messages


def _standard_key(key: str) -> str | None:
    return _STANDARD_KEYS.get(fold_case(key))


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and any(_standard_key(key) == "role" for key in value)


def _canonical_message(item: Any, ignored: Collection[str] | None) -> Message:
    if not isinstance(item, dict):
        raise BadRow(f'there must be an object with "role" and "content", not {short_json(item)}.')
    standard, extra = _split_keys(item)
    if "role" not in standard:
        raise BadRow(f'there is no "role" (or "from"). Its keys are {short_json(list(item))}.')
    spelling = fold_case(str(standard["role"]))
    if spelling not in _ROLE_OF_SPELLING:
        raise BadRow(
            f"the role {short_json(standard['role'])} is unknown. Use one of: {', '.join(_SPELLINGS_OF_ROLE)}."
        )
    role = _ROLE_OF_SPELLING[spelling]
    if spelling == "function_call" and "tool_calls" not in standard:
        standard["tool_calls"] = standard.pop("content", None)  # ShareGPT puts the call where the text would be.

    mark = None
    if ignored is not None:
        extra = {key: value for key, value in extra.items() if snake_case(key) not in ignored}
        # A tool's result may be any JSON, so the keys inside it are not marks.
        content = None if role == "tool" else standard.get("content")
        mark = _message_mark(extra, content, role, ignored)
    extra.pop("train", None)

    message = _standard_fields(role, standard, extra)
    if mark is not None:
        extra["train"] = mark
    return message | extra


def _split_keys(item: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Split a message into its standard keys, under their canonical names, and all other keys.

    A standard key that is null is left out, since templates test `"tool_calls" in message`.
    """
    standard: dict[str, Any] = {}
    extra = {}
    for key, value in item.items():
        name = _standard_key(key)
        if name is None:
            extra[key] = value
        elif value is not None and standard.setdefault(name, value) != value:
            raise BadRow(f"two keys give different values for {short_json(name)}: {short_json(list(item))}. Keep one.")
    return standard, extra


def _standard_fields(role: str, standard: dict[str, Any], extra: dict[str, Any]) -> Message:
    """Return a message with only the standard keys, each in its canonical form."""
    if role == "assistant" and isinstance(standard.get("content"), list):
        standard = _extract_reasoning_and_calls(standard)
    message: Message = {"role": role, "content": _canonical_content(standard.get("content"), role)}

    reasoning = standard.get("reasoning_content") or _reasoning_under_synonym(extra)
    if reasoning:
        message["reasoning_content"] = as_text(reasoning, "the reasoning")
    calls = canonical_calls(standard.get("tool_calls"))
    if calls:
        if role != "assistant":
            raise BadRow(f"the {role} makes tool calls, which only the assistant can.")
        message["tool_calls"] = calls

    if "content" not in standard and not reasoning and not calls:
        for key, value in extra.items():
            if value and isinstance(value, str | list):
                raise BadRow(f'there is no "content" (or "value"). If {short_json(key)} holds the text, rename it.')
    for key in ("tool_call_id", "name"):
        if key in standard:
            message[key] = standard[key]
    return message


def _extract_reasoning_and_calls(standard: dict[str, Any]) -> dict[str, Any]:
    """Move the reasoning and the calls among an assistant's content parts, as in LLaMA-Factory, to their own keys."""
    remaining_parts = []
    reasoning = []
    calls = []
    for part in standard["content"]:
        part_type = part.get("type") if isinstance(part, dict) else None
        if part_type in _REASONING_NAMES and "reasoning_content" not in standard:
            text = part.get(part_type, part.get("value", part.get("text")))
            reasoning.append(as_text(text, "the reasoning"))
        elif part_type == "tool_call" and "tool_calls" not in standard:
            calls.append(part.get("value", part))
        else:
            remaining_parts.append(part)
    return {"reasoning_content": "".join(reasoning), "tool_calls": calls} | standard | {"content": remaining_parts}


def _reasoning_under_synonym(extra: dict[str, Any]) -> str | None:
    return next((extra[key] for key in _REASONING_NAMES if isinstance(extra.get(key), str)), None)


def _canonical_content(value: Any, role: str) -> str | list[dict[str, Any]]:
    """Return a message's content as one string, or as a list of text and image parts if it has an image."""
    if value is None:
        return ""
    if role == "tool" and not isinstance(value, str) and not _is_list_of_parts(value):
        return json.dumps(value, ensure_ascii=False, default=str)
    if not isinstance(value, list):
        return as_text(value, "the content")
    if any(is_image_part(part) for part in value):
        return [_canonical_part(part) for part in value]
    return "".join(_part_text(part) for part in value)


def _is_list_of_parts(value: Any) -> bool:
    """Tell content parts from a tool's JSON result, which may be a list of objects with a "type" of their own."""
    part_types = (*_TEXT_PART_TYPES, *PART_TYPES)
    return isinstance(value, list) and any(isinstance(part, dict) and part.get("type") in part_types for part in value)


def _canonical_part(part: Any) -> dict[str, Any]:
    if is_image_part(part):
        return image_part(image_source(part) or part.get("value"))
    return {"type": "text", "text": _part_text(part)}


def _part_text(part: Any) -> str:
    if isinstance(part, str):
        return part
    text = None
    if isinstance(part, dict):
        part_type = part.get("type", "text")
        if part_type not in _TEXT_PART_TYPES:
            raise BadRow(f"the content has a part of type {short_json(part_type)}. Only text and images are supported.")
        text = part.get("text", part.get("value"))
    if not isinstance(text, str):
        raise BadRow(f'a part of the content needs a "text", but is {short_json(part)}.')
    return text


def _message_mark(extra: dict[str, Any], content: Any, role: str, ignored: Collection[str]) -> bool | None:
    """Tell whether a message is marked as trained, by its `extra` keys or by the keys of its content's parts.

    Return None if it has no mark, which leaves the choice to `data.loss_mask`.
    """
    message_mark = _read_marks(extra, role, ignored)
    if not isinstance(content, list):
        return message_mark
    parts = [part for part in content if isinstance(part, dict)]
    part_marks = {_read_marks(part, role, ignored) for part in parts}
    # An assistant's unmarked parts are trained too, so they do not conflict with parts that are marked as trained.
    if len(part_marks) > 1 and (False in part_marks or role != "assistant"):
        keys: list[str] = []
        for part in parts:
            keys.extend(key for key, value in part.items() if _read_mark(key, value, role, ignored) is not None)
        raise _mark_error(min(keys), "marks only some parts of the content as trained")
    return _combine_marks([message_mark, *part_marks])


def _read_marks(fields: dict[str, Any], role: str, ignored: Collection[str]) -> bool | None:
    return _combine_marks([_read_mark(key, value, role, ignored) for key, value in fields.items()])


def _read_mark(key: str, value: Any, role: str, ignored: Collection[str]) -> bool | None:
    """Return whether one key says that the message is trained, or None if it does not say."""
    name = snake_case(key)
    if _MARK_WORDS.isdisjoint(name.split("_")) or name in ignored or is_blank(value):
        return None
    flag = as_flag(value)
    if name not in _SWITCH_MARKS + _INVERTED_SWITCH_MARKS + _VETO_MARKS:
        # Frameworks disagree on whether `mask: 1` trains a message or hides it, and `train_detail` splits a message.
        if flag is not None or not isinstance(value, str) or (name in ("label", "mask") and role == "assistant"):
            raise _mark_error(
                key, f"is {short_json(value)}, which seems to say what is trained in a way that is not supported"
            )
        return None
    if flag is None:
        raise _mark_error(key, f"is {short_json(value)}, and not true, false, 1 or 0")
    if name in _INVERTED_SWITCH_MARKS:
        return not flag
    if name in _VETO_MARKS and flag:
        return None
    return flag


def _combine_marks(marks: Collection[bool | None]) -> bool | None:
    """Multiply marks as if they were weights, so that a mark that says untrained wins."""
    present = [mark for mark in marks if mark is not None]
    return all(present) if present else None


def _mark_error(key: str, problem: str) -> BadRow:
    return BadRow(
        f"the key {short_json(key)} {problem}. A message is trained whole or not at all: mark it with "
        f'"train": true or false. To ignore the key on purpose, set ignore = [{short_json(key)}] under [data.columns].'
    )
