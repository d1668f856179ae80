"""Refusing a conversation of which the template leaves a part out, unless `renderer.allow_omitted` names that part.

Refusing messages that would teach the wrong thing although the template writes them: empty or already templated.
"""

import re
from collections import Counter
from collections.abc import Collection
from typing import Any

from ramet.chat.config import Omission
from ramet.chat.messages import is_trained, reasoning_of, split_inline_reasoning, text_of, with_text
from ramet.chat.template import Render
from ramet.chat.template_traits import TemplateTraits
from ramet.errors import UserError
from ramet.files.images import image_sources
from ramet.rollouts import Message

_LANDMARK = "QzOmitted"
_REASONING_KEYS = frozenset({"thought", "thoughts", "thinking_blocks", "reasoning_details"})
_CONTENT_KEYS = _REASONING_KEYS | {
    *("text", "refusal", "system", "instruction", "input", "output", "context", "documents", "chosen", "rejected"),
    *("image", "images", "audio", "audios", "video", "videos", "file", "files", "attachments"),
    *("tools", "functions", "tool_call", "function_calls", "tool_result", "tool_results", "tool_responses"),
}
"""Keys under which datasets put more of what a message says. A few templates read one or another of them."""


class Omissions:
    def __init__(self, allowed: Collection[Omission]) -> None:
        self._allowed = allowed

    def refuse(self, part: Omission, problem: str) -> None:
        """Raise, unless that part of a conversation may be left out."""
        if part not in self._allowed:
            raise UserError(f'{problem} To go without it on purpose, add "{part}" to renderer.allow_omitted.')

    def check_kinds(self, messages: list[Message], tools: list[Any] | None, dialect: TemplateTraits) -> None:
        """Check for the parts that the template is known never to write. This takes no render."""
        has_system = any(message.get("role") in ("system", "developer") for message in messages[:1])
        if tools and not (dialect.shows_tools_after_system if has_system else dialect.shows_tools):
            self._left_out("tools", "the list of tools")
        for message in messages:
            if message.get("tool_calls") and not dialect.shows_calls:
                self._left_out("tool_calls", "tool calls")
            if message.get("role") in dialect.omitted_roles and text_of(message).strip():
                self._left_out("messages", f"{message['role']} messages")

    def check_context(self, render: Render, messages: list[Message], places: range, prompt: str) -> None:
        """Check that `prompt`, which is the text of the messages, holds those at these places."""
        for index in places:
            message = messages[index]
            if message.get("role") == "assistant":
                continue
            self._check_other_keys(message, prompt)
            if "messages" in self._allowed or _shows(text_of(message), prompt):
                continue
            # A template may take a switch such as /no_think out of a message, and write the rest.
            marked = with_text(message, text_of(message) + _LANDMARK)
            if _LANDMARK not in render([*messages[:index], marked, *messages[index + 1 :]], True):
                self._left_out("messages", f"message {index + 1}, whose role is {message.get('role')}")

    def check_reply(self, message: Message, reply: str) -> None:
        """Check that `reply`, which is what will be trained, holds all of the assistant's message."""
        inline, answer = split_inline_reasoning(text_of(message))
        if not _shows(reasoning_of(message) or inline, reply):
            self._left_out("reasoning", "the assistant's reasoning")
        if not _shows(answer, reply):
            self._left_out("text", "the text beside a tool call" if "tool_calls" in message else "the assistant's text")
        if "tool_calls" in message:
            names = Counter(str(call["function"].get("name", "")) for call in message["tool_calls"])
            if any(reply.count(name) < count for name, count in names.items()):
                self._left_out("tool_calls", "some of a message's tool calls")
        self._check_other_keys(message, reply)

    def _check_other_keys(self, message: Message, text: str) -> None:
        for key in sorted(_CONTENT_KEYS.intersection(message)):
            if key in _REASONING_KEYS and reasoning_of(message):
                continue
            if not _shows_value(message[key], text):
                self.refuse(
                    "text",
                    f'A message has the key "{key}", which the chat template does not write. Move what it holds into '
                    f'"content", "reasoning_content", "tool_calls" or a column, or list it in data.columns.ignore.',
                )

    def _left_out(self, part: Omission, what: str) -> None:
        self.refuse(
            part,
            f"The chat template leaves out {what}, so the model would never see that part of the conversation. "
            "Check the [renderer] arguments, or set renderer.chat_template to a template that writes it.",
        )


def _shows(field: str, text: str) -> bool:
    """Go by the field's words where it is not there as it stands, since templates quote and escape what they write."""
    if field.strip() in text:
        return True
    place = 0
    for word in dict.fromkeys(match[0] for match in re.finditer(r"\w+", field)):
        # The words mostly come in order, so searching on from the last one reads a long text only once.
        place = text.find(word, place)
        if place < 0:
            place = text.find(word)
        if place < 0:
            return False
    return True


def _shows_value(value: Any, text: str) -> bool:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        return all(_shows_value(item, text) for item in value)
    return not isinstance(value, str | bytes) or _shows(str(value), text)


_ALLOW_MARKERS = "To train on it as it stands, set renderer.allow_markers = true."


def refuse_empty_messages(messages: list[Message], roles: Collection[str]) -> None:
    """An empty system prompt or tool result is ordinary, and so is an empty reply that is not trained."""
    for index, message in enumerate(messages):
        role = message.get("role")
        is_trained_reply = role == "assistant" and index > 0 and is_trained(message, roles)
        if role != "user" and not is_trained_reply:
            continue
        if text_of(message).strip() or message.get("tool_calls") or image_sources([message]):
            continue
        if is_trained_reply and reasoning_of(message) and _is_followed_by_the_assistant(messages, index):
            continue
        lesson = "to say nothing" if is_trained_reply else "to answer a question that it cannot see"
        raise UserError(
            f"The {role}'s message (number {index + 1}) has no content, which would teach the model {lesson}. "
            "Fill it in, or set renderer.allow_empty_messages = true."
        )


def refuse_markers(messages: list[Message], dialect: TemplateTraits) -> None:
    """The tokenizer would turn a marker in a message into the template's own token."""
    for number, message in enumerate(messages, start=1):
        text = _all_text(message)
        marker = dialect.marker.search(f"{text} {reasoning_of(message)} {message.get('tool_calls', '')}")
        if marker:
            raise UserError(
                f"Message {number} holds {marker[0]}, which is a marker of the chat template, so the template would be "
                "applied twice. Give the plain message, or put text that is already templated in a `text` column. "
                + _ALLOW_MARKERS
            )
        if message.get("tool_calls") and "<tool_call>" in text:
            raise UserError(
                f"Message {number} has tool calls both in its content and under tool_calls. Keep one. {_ALLOW_MARKERS}"
            )
        if dialect.form.writes_think_tags and reasoning_of(message) and split_inline_reasoning(text)[0]:
            raise UserError(
                f"Message {number} has reasoning both in its content and under a key. Keep one. {_ALLOW_MARKERS}"
            )


def refuse_a_trained_opening(messages: list[Message], roles: Collection[str]) -> None:
    """A greeting that opens a conversation is context, which is no fault unless it is what the row means to train."""
    if not messages or messages[0].get("role") != "assistant" or not is_trained(messages[0], roles):
        return
    if messages[0].get("train") or not any(is_trained(message, roles) for message in messages[1:]):
        raise UserError(
            "The assistant's message that opens the conversation is meant to be trained, but it has no prompt. "
            'Put a system or user message before it, make it a `text` row, or mark it with "train": false.'
        )


def _is_followed_by_the_assistant(messages: list[Message], index: int) -> bool:
    return index + 1 < len(messages) and messages[index + 1].get("role") == "assistant"


def _all_text(message: Message) -> str:
    """Also of a message with images, for which `text_of` gives nothing."""
    content = message["content"]
    if isinstance(content, list):
        return "".join(part.get("text", "") for part in content)
    return str(content)
