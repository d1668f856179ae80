"""Refuses conversations that would silently teach a model the wrong thing.

There are two kinds. A chat template may leave out a part of a conversation, such as its tool calls, which
`OmissionChecker` detects. Or the template writes everything, but a message is empty or already templated, which the
`refuse_` functions detect. Each refusal names the key of `[renderer]` that allows it, where there is one.

The functions here take messages that `MessageFormat` has normalized, unless they say otherwise.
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

_SENTINEL = "QzOmitted"
_OTHER_REASONING_KEYS = frozenset({"thought", "thoughts", "thinking_blocks", "reasoning_details"})
_OTHER_CONTENT_KEYS = _OTHER_REASONING_KEYS | {
    *("text", "refusal", "system", "instruction", "input", "output", "context", "documents", "chosen", "rejected"),
    *("image", "images", "audio", "audios", "video", "videos", "file", "files", "attachments"),
    *("tools", "functions", "tool_call", "function_calls", "tool_result", "tool_results", "tool_responses"),
}
"""Keys under which datasets put more of what a message says. Most templates ignore them, but a few read some."""
_HOW_TO_ALLOW_MARKERS = "To train on it as it stands, set renderer.allow_markers = true."


class OmissionChecker:
    """Refuses a conversation of which the template leaves a part out, unless `renderer.allow_omitted` names it."""

    def __init__(self, allowed: Collection[Omission]) -> None:
        self._allowed = allowed

    def refuse_unless_allowed(self, part: Omission, problem: str) -> None:
        """Raise a `UserError` that states the problem, unless this part of a conversation may be left out."""
        if part not in self._allowed:
            raise UserError(f'{problem} To go without it on purpose, add "{part}" to renderer.allow_omitted.')

    def check_traits(self, messages: list[Message], tools: list[Any] | None, traits: TemplateTraits) -> None:
        """Check for the parts that the template is known never to write. The messages need not be normalized."""
        has_system = bool(messages) and messages[0].get("role") in ("system", "developer")
        writes_tools = traits.writes_tools_with_system if has_system else traits.writes_tools
        if tools and not writes_tools:
            self._report("tools", "the list of tools")
        for message in messages:
            if message.get("tool_calls") and not traits.writes_calls:
                self._report("tool_calls", "tool calls")
            if message.get("role") in traits.omitted_roles and text_of(message).strip():
                self._report("messages", f"{message['role']} messages")

    def check_prompt(self, render: Render, messages: list[Message], indices: range, prompt: str) -> None:
        """Check that `prompt`, the text of the messages, holds those at these indices that are not the assistant's."""
        for index in indices:
            message = messages[index]
            if message.get("role") == "assistant":
                continue
            self._check_other_keys(message, prompt)
            if "messages" in self._allowed or _contains_words(prompt, text_of(message)):
                continue
            # A template may take a switch such as /no_think out of a message and write the rest, which is fine.
            marked = with_text(message, text_of(message) + _SENTINEL)
            if _SENTINEL not in render([*messages[:index], marked, *messages[index + 1 :]], True):
                self._report("messages", f"message {index + 1}, whose role is {message.get('role')}")

    def check_reply(self, message: Message, reply: str) -> None:
        """Check that `reply`, the text that will be trained, holds all of the assistant's message."""
        inline_reasoning, answer = split_inline_reasoning(text_of(message))
        if not _contains_words(reply, reasoning_of(message) or inline_reasoning):
            self._report("reasoning", "the assistant's reasoning")
        if not _contains_words(reply, answer):
            self._report("text", "the text beside a tool call" if "tool_calls" in message else "the assistant's text")
        if "tool_calls" in message:
            call_counts = Counter(str(call["function"].get("name", "")) for call in message["tool_calls"])
            if any(reply.count(name) < count for name, count in call_counts.items()):
                self._report("tool_calls", "some of a message's tool calls")
        self._check_other_keys(message, reply)

    def _check_other_keys(self, message: Message, rendered: str) -> None:
        """Check that the rendered text holds what a message has under keys such as `documents` or `thought`."""
        for key in sorted(_OTHER_CONTENT_KEYS.intersection(message)):
            if key in _OTHER_REASONING_KEYS and reasoning_of(message):
                continue  # The key is taken for another copy of the reasoning.
            if not _contains_all_strings(rendered, message[key]):
                self.refuse_unless_allowed(
                    "text",
                    f'A message has the key "{key}", which the chat template does not write. Move what it holds into '
                    f'"content", "reasoning_content", "tool_calls" or a column, or list it in data.columns.ignore.',
                )

    def _report(self, part: Omission, description: str) -> None:
        self.refuse_unless_allowed(
            part,
            f"The chat template leaves out {description}, so the model would never see that part of the conversation. "
            "Check the [renderer] arguments, or set renderer.chat_template to a template that writes it.",
        )


def _contains_words(rendered: str, original: str) -> bool:
    """Return whether rendered text holds the original, or at least all its words, since templates quote and escape."""
    if original.strip() in rendered:
        return True
    position = 0
    for word in dict.fromkeys(match[0] for match in re.finditer(r"\w+", original)):
        # The words mostly come in order, so searching on from the last one reads a long text only once.
        position = rendered.find(word, position)
        if position < 0:
            position = rendered.find(word)
        if position < 0:
            return False
    return True


def _contains_all_strings(rendered: str, value: Any) -> bool:
    """Return whether rendered text holds every string in a value, at any depth of its lists and dicts."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        return all(_contains_all_strings(rendered, item) for item in value)
    if isinstance(value, str | bytes):
        return _contains_words(rendered, str(value))
    return True


def refuse_trained_greeting(messages: list[Message], roles: Collection[str]) -> None:
    """Refuse a conversation whose point is to train an assistant's message that comes first, and so has no prompt.

    Such a greeting is ordinarily just context. It is refused if it is marked as trained, or if nothing else is trained.
    """
    if not messages or messages[0].get("role") != "assistant" or not is_trained(messages[0], roles):
        return
    if messages[0].get("train") or not any(is_trained(message, roles) for message in messages[1:]):
        raise UserError(
            "The assistant's message that opens the conversation is meant to be trained, but it has no prompt. "
            'Put a system or user message before it, make it a `text` row, or mark it with "train": false.'
        )


def refuse_empty_messages(messages: list[Message], roles: Collection[str]) -> None:
    """Refuse an empty user message or an empty trained reply. An empty system prompt or tool result is ordinary."""
    for index, message in enumerate(messages):
        role = message.get("role")
        is_trained_reply = role == "assistant" and index > 0 and is_trained(message, roles)
        if role != "user" and not is_trained_reply:
            continue
        if text_of(message).strip() or message.get("tool_calls") or image_sources([message]):
            continue
        # Some datasets give the reasoning a message of its own, before the one that has the answer.
        answer_follows = index + 1 < len(messages) and messages[index + 1].get("role") == "assistant"
        if is_trained_reply and reasoning_of(message) and answer_follows:
            continue
        lesson = "to say nothing" if is_trained_reply else "to answer a question that it cannot see"
        raise UserError(
            f"The {role}'s message (number {index + 1}) has no content, which would teach the model {lesson}. "
            "Fill it in, or set renderer.allow_empty_messages = true."
        )


def refuse_templated_messages(messages: list[Message], traits: TemplateTraits) -> None:
    """Refuse a message that already has markup which the template would write again.

    That is one of the template's markers, which the tokenizer would turn into the special token, or reasoning or tool
    calls that are both in the content and under their keys.
    """
    for number, message in enumerate(messages, start=1):
        text = _text_parts_of(message)
        reasoning = reasoning_of(message)
        marker = traits.marker_pattern.search(f"{text} {reasoning} {message.get('tool_calls', '')}")
        if marker:
            raise UserError(
                f"Message {number} holds {marker[0]}, which is a marker of the chat template, so the template would be "
                "applied twice. Give the plain message, or put text that is already templated in a `text` column. "
                + _HOW_TO_ALLOW_MARKERS
            )
        if message.get("tool_calls") and "<tool_call>" in text:
            raise UserError(
                f"Message {number} has tool calls both in its content and under tool_calls. Keep one. "
                + _HOW_TO_ALLOW_MARKERS
            )
        if traits.message_format.writes_think_tags and reasoning:
            inline_reasoning, _ = split_inline_reasoning(text)
            if inline_reasoning:
                raise UserError(
                    f"Message {number} has reasoning both in its content and under a key. Keep one. "
                    + _HOW_TO_ALLOW_MARKERS
                )


def _text_parts_of(message: Message) -> str:
    """Return all the text in a message's content. Unlike `text_of`, this also reads content that has images."""
    content = message["content"]
    if isinstance(content, list):
        return "".join(part.get("text", "") for part in content)
    return str(content)
