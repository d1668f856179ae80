"""Reads the fields of a chat message, and rewrites a message in the format that a chat template expects.

Datasets and clients write the same message in many ways: content as a string or as parts, reasoning under one of
several keys or inline, and a call's arguments as an object or as JSON text. A template understands only some of those.
`MessageFormat.normalize` converts them all to the one that it does, so that equivalent messages give the same tokens.
"""

import json
import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from ramet.errors import UserError
from ramet.files.images import is_image_part
from ramet.rollouts import REASONING_KEYS, Message

_INLINE_REASONING = re.compile(r"\s*<think>(.*?)</think>\n*(.*)", re.DOTALL)


@dataclass(frozen=True)
class MessageFormat:
    """How one chat template expects its messages. `template_traits` finds this out."""

    content_as_parts: bool = False
    """The template expects content as a list of parts, even if it is only text."""
    arguments_as_text: bool = False
    """The template expects a tool call's arguments as JSON text, and not as a dict."""
    writes_think_tags: bool = False
    """The template wraps reasoning in `<think>` itself, so such a block must move from the content to a key."""
    tool_result_tag: str | None = None
    """The name of the tag in which the template wraps a tool's result. A result that already has it must lose it."""
    developer_as_system: bool = False
    """The template does not know the role `developer`, which is OpenAI's newer name for `system`."""

    def normalize_all(self, messages: list[Message]) -> list[Message]:
        """Normalize a conversation, and raise a `UserError` if it is not a list of messages."""
        try:
            return [self.normalize(message) for message in messages]
        except (AttributeError, TypeError):
            raise UserError("Messages, and the tool_calls of a message, must be lists of dicts.") from None

    def normalize(self, message: Message) -> Message:
        """Return a copy of a message in this format."""
        message = {key: value for key, value in message.items() if value is not None}
        content = _join_text_parts(message.get("content", ""))
        if isinstance(content, list):
            # The template only writes a placeholder for an image, so it does not need the image itself.
            content = [{"type": "image"} if is_image_part(part) else part for part in content]
        message["content"] = content

        role = message.get("role")
        if role == "assistant":
            message = self._normalize_reasoning(message)
        elif role == "tool" and self.tool_result_tag and isinstance(content, str):
            message["content"] = _strip_outer_tags(content, self.tool_result_tag)
        elif role == "developer" and self.developer_as_system:
            message["role"] = "system"

        calls = message.pop("tool_calls", None)
        if calls:
            message["tool_calls"] = [self._normalize_call(call) for call in calls]
        if self.content_as_parts and isinstance(message["content"], str):
            message["content"] = [{"type": "text", "text": message["content"]}]
        return message

    def _normalize_reasoning(self, message: Message) -> Message:
        reasoning = reasoning_of(message)
        if self.writes_think_tags:
            inline_reasoning, answer = split_inline_reasoning(message["content"])
            # If the message has different reasoning in both places, both stay, and `checks` refuses it.
            if not reasoning or inline_reasoning.strip() == reasoning.strip():
                return with_reasoning(message | {"content": answer}, inline_reasoning)
        return with_reasoning(message, reasoning)

    def _normalize_call(self, call: dict[str, Any]) -> dict[str, Any]:
        """Return a tool call in OpenAI's layout, which has the name and the arguments under `function`."""
        function = call.get("function")
        if not isinstance(function, dict):
            function = {key: call[key] for key in ("name", "arguments") if key in call}
            call = {key: value for key, value in call.items() if key not in function}
        arguments = function.get("arguments") or {}
        with suppress(ValueError, TypeError):  # Malformed arguments stay as they were written.
            if isinstance(arguments, str):
                arguments = json.loads(arguments)
            if self.arguments_as_text:
                arguments = json.dumps(arguments, ensure_ascii=False)
        return {"type": "function"} | call | {"function": function | {"arguments": arguments}}


def is_trained(message: Message, roles: Collection[str]) -> bool:
    """Return whether a message is trained: as its own `train` key says, or else if its role is among `roles`."""
    return message.get("train", message.get("role") in roles)


def text_of(message: Message) -> str:
    """Return a message's content as one string, or "" if the content has anything but text, such as an image."""
    content = _join_text_parts(message.get("content", ""))
    return content if isinstance(content, str) else ""


def with_text(message: Message, text: str) -> Message:
    """Return a copy of a message with other content, which is a list of parts if the old content was."""
    content = [{"type": "text", "text": text}] if isinstance(message["content"], list) else text
    return message | {"content": content}


def reasoning_of(message: Message) -> str:
    """Return the reasoning that a message has under any of the usual keys, or ""."""
    return next((message[key] for key in REASONING_KEYS if message.get(key)), "")


def with_reasoning(message: Message, reasoning: str) -> Message:
    """Return a copy of a message with this reasoning under every key that templates read, or under none if it is ""."""
    copy = {key: value for key, value in message.items() if key not in REASONING_KEYS}
    if reasoning:
        copy |= dict.fromkeys(REASONING_KEYS, reasoning)
    return copy


def split_inline_reasoning(content: Any) -> tuple[str, Any]:
    """Return the text of the `<think>` block with which content starts, or "", and the rest of the content."""
    match = _INLINE_REASONING.fullmatch(content) if isinstance(content, str) else None
    if match is None:
        return "", content
    return match[1].strip("\n"), match[2]


def _strip_outer_tags(text: str, tag: str) -> str:
    """Remove the first opening tag and the last closing tag, which the template will write again.

    Several results in one message keep the tags between them, so each still ends up with one pair.
    """
    match = re.fullmatch(rf"\s*<{tag}>\n?(.*?)\n?</{tag}>\s*", text, re.DOTALL)
    return match[1] if match else text


def _join_text_parts(content: Any) -> Any:
    """Join a list of parts that are all text into one string. Any other content is returned as it is."""
    if not isinstance(content, list):
        return content
    if all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
        return "".join(part["text"] for part in content)
    return content
