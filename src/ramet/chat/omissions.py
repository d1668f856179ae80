"""Saying, once, what part of the data a template leaves out."""

import logging
import re

from ramet.chat.dialect import Dialect
from ramet.chat.messages import reasoning_of, split_inline_reasoning, text_of
from ramet.rollouts import Message

logger = logging.getLogger(__name__)


class Omissions:
    def __init__(self) -> None:
        self._said: set[str] = set()

    def warn(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            logger.warning(text)

    def left_out(self, what: str) -> None:
        self.warn(
            f"The chat template leaves out {what}, so the model never sees that part of the data. "
            "Check the [renderer] arguments, or set renderer.chat_template to a template that writes it."
        )

    def check_context(self, messages: list[Message], prompt: str) -> None:
        for message in messages:
            if message.get("role") != "assistant" and not _shows(text_of(message), prompt):
                self.left_out(f"{message.get('role')} messages")

    def check_reply(self, message: Message, reply: str, dialect: Dialect) -> None:
        inline, answer = split_inline_reasoning(text_of(message))
        if not _shows(reasoning_of(message) or inline, reply):
            self.left_out("the assistant's reasoning")
        if not _shows(answer, reply):
            self.left_out("the text beside a tool call" if "tool_calls" in message else "the assistant's text")
        for call in message.get("tool_calls", []):
            if not dialect.shows_calls or not _shows(str(call["function"].get("name", "")), reply):
                self.left_out("tool calls")


def _shows(field: str, text: str) -> bool:
    """Goes by the field's last words, since templates trim, quote and escape what they write."""
    return all(word in text for word in re.findall(r"\w+", field[-80:]))
