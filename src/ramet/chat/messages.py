"""Equivalent messages, brought to the one form that a template reads."""

import json
import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from ramet.files.images import is_image_part
from ramet.rollouts import REASONING_KEYS, Message

_INLINE_REASONING = re.compile(r"\s*<think>(.*?)</think>\n*(.*)", re.DOTALL)


@dataclass(frozen=True)
class Form:
    """How a template wants its messages."""

    content_as_parts: bool = False
    arguments_as_text: bool = False
    writes_think_tags: bool = False
    """It wraps reasoning in `<think>` itself, so a block in the content has to move to the reasoning field."""
    result_tag: str | None = None
    """The name of the tags that it writes around a tool's result, so a result that has them has to lose them."""
    developer_as_system: bool = False
    """It does not know the role `developer`, which is OpenAI's newer name for `system`."""

    def adapt(self, message: Message) -> Message:
        message = {key: value for key, value in message.items() if value is not None}
        content = message["content"] = _joined(message.get("content", ""))
        if isinstance(content, list):
            message["content"] = [{"type": "image"} if is_image_part(part) else part for part in content]
        if message.get("role") == "assistant":
            reasoning = reasoning_of(message)
            if self.writes_think_tags:
                inline, answer = split_inline_reasoning(message["content"])
                if not reasoning or inline.strip() == reasoning.strip():
                    reasoning = inline
                    message["content"] = answer
            message = with_reasoning(message, reasoning)
        if message.get("role") == "tool" and self.result_tag and isinstance(content, str):
            message["content"] = _without_outer_tags(content, self.result_tag)
        if message.get("role") == "developer" and self.developer_as_system:
            message["role"] = "system"
        if calls := message.pop("tool_calls", None):
            message["tool_calls"] = [self._call(call) for call in calls]
        if self.content_as_parts and isinstance(message["content"], str):
            message["content"] = [{"type": "text", "text": message["content"]}]
        return message

    def _call(self, call: dict[str, Any]) -> dict[str, Any]:
        if not isinstance(function := call.get("function"), dict):
            function = {key: call[key] for key in ("name", "arguments") if key in call}
            call = {key: value for key, value in call.items() if key not in function}
        arguments = function.get("arguments") or {}
        try:
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
            arguments = json.dumps(arguments, ensure_ascii=False) if self.arguments_as_text else arguments
        except (ValueError, TypeError):
            pass  # a malformed call stays as it was written
        return {"type": "function"} | call | {"function": function | {"arguments": arguments}}


def is_trained(message: Message, roles: Collection[str]) -> bool:
    """A message's own `train` key comes before its role."""
    return message.get("train", message.get("role") in roles)


def reasoning_of(message: Message) -> str:
    return next((message[key] for key in REASONING_KEYS if message.get(key)), "")


def with_reasoning(message: Message, reasoning: str) -> Message:
    """Under every name that templates have for it, or under none if it is empty."""
    bare = {key: value for key, value in message.items() if key not in REASONING_KEYS}
    return bare | dict.fromkeys(REASONING_KEYS, reasoning) if reasoning else bare


def split_inline_reasoning(content: Any) -> tuple[str, Any]:
    """The `<think>` block that the content starts with, if any, and the rest."""
    match = _INLINE_REASONING.fullmatch(content) if isinstance(content, str) else None
    return (match[1].strip("\n"), match[2]) if match else ("", content)


def text_of(message: Message) -> str:
    content = _joined(message.get("content", ""))
    return content if isinstance(content, str) else ""


def with_text(message: Message, text: str) -> Message:
    return message | {"content": [{"type": "text", "text": text}] if isinstance(message["content"], list) else text}


def _without_outer_tags(text: str, tag: str) -> str:
    """Several results in one message keep the tags between them, so that each still has one pair."""
    match = re.fullmatch(rf"\s*<{tag}>\n?(.*?)\n?</{tag}>\s*", text, re.DOTALL)
    return match[1] if match else text


def _joined(content: Any) -> Any:
    """Parts that are all text, as one string."""
    if isinstance(content, list) and all(
        isinstance(part, dict) and isinstance(part.get("text"), str) for part in content
    ):
        return "".join(part["text"] for part in content)
    return content
