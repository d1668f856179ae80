"""Counts the errors of tools that ran outside `ramet.tool_loop`: in an agent SDK, an MCP server or the user's own loop.

`tool_loop` reports the outcome of each tool call itself. Other code catches a tool's exception, perhaps in another
process, and all that ramet sees is the message that tells the model about it. So once an episode has finished, this
module reads the tool messages in its prompts, and recognises errors by the way that they begin.
"""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ramet.caught_errors import CaughtError, RolloutEvent, ToolSuccess, error_location, truncate_middle
from ramet.monitor.formatting import display_text
from ramet.records import Episode, Turn
from ramet.rollouts import Message

_ERROR_PREFIX = re.compile(
    # The OpenAI Agents SDK writes this.
    r"An error occurred while [^.]*tool[^.]*\.( Please try again[^.]*\.)?( Error:)?"
    # LangGraph and MCP servers write this, and so do the tools of the verifiers library.
    r"|Error (executing|invoking) tool \S+"
    # Hand-written loops tend to write this.
    r"|(?i:error):"
)
_BAD_ARGUMENTS = re.compile(r"validation errors? for|[Ii]nvalid JSON|parsing tool arguments|Error invoking tool")


class _ToolMessage(NamedTuple):
    """The result of one tool call, as a prompt shows it to the model."""

    position: int
    """The message's index in its conversation."""
    tool: str
    text: str


def count_sdk_tool_errors(episode: Episode) -> None:
    """Add the successes and errors of a finished episode's tool calls to `episode.caught`.

    Nothing is added if `tool_loop` has already reported the episode's calls.
    """
    caught = episode.caught
    if caught.tool_successes or any(error.tool or error.kind == "bad_call" for error in caught.counts):
        return
    offered_tools = {name for turn in episode.turns for name in tool_names(turn)}
    if not offered_tools:
        return

    counted = set()
    # The first turn is skipped, because a tool's result in the first prompt is part of the task.
    for turn in episode.turns[1:]:
        for message in _latest_tool_messages(turn.messages):
            # An agent may ask for several replies to one prompt, and the prompt's results must count only once.
            key = (turn.seat, message.position, message.text)
            if key not in counted:
                counted.add(key)
                caught.add(_classify(message, offered_tools))
                caught.inferred_from_messages = True


def tool_names(turn: Turn) -> list[str]:
    """Return the names of the tools that the model was offered in a turn."""
    functions = [schema.get("function", schema) for schema in turn.tools if isinstance(schema, dict)]
    return [str(function.get("name")) for function in functions if isinstance(function, dict)]


def _latest_tool_messages(messages: Sequence[Message]) -> Iterator[_ToolMessage]:
    """Yield the tool messages that answer the calls of the last assistant message."""
    reply_index = _last_assistant_index(messages)
    if reply_index is None:
        return
    calls = messages[reply_index].get("tool_calls")
    if not isinstance(calls, list) or not all(isinstance(call, dict) for call in calls):
        return

    positions = [index for index in range(reply_index + 1, len(messages)) if messages[index]["role"] == "tool"]
    for number, position in enumerate(positions):
        message = messages[position]
        call_id = message.get("tool_call_id")
        calls_with_id = [call for call in calls if call_id and call.get("id") == call_id]
        # If no id matches, the results are taken to be in the order of the calls.
        candidates = calls_with_id or calls[number:]
        match candidates:
            case [{"function": {"name": str(name)}}, *_]:
                yield _ToolMessage(position, name, display_text(message.get("content")))


def _last_assistant_index(messages: Sequence[Message]) -> int | None:
    for index in reversed(range(len(messages))):
        if messages[index]["role"] == "assistant":
            return index
    return None


def _classify(message: _ToolMessage, offered_tools: set[str]) -> RolloutEvent:
    """Decide from its text whether a tool message reports a success, a bad call by the model, or a tool's failure."""
    text = message.text
    if message.tool not in offered_tools:
        return CaughtError("bad_call", "UnknownTool", text=truncate_middle(text))
    prefix = _ERROR_PREFIX.match(text)
    if not prefix:
        return ToolSuccess(message.tool)
    if _BAD_ARGUMENTS.search(text):
        return CaughtError("bad_call", "BadArguments", message.tool, text=truncate_middle(text))
    location = error_location(text[prefix.end() :])
    return CaughtError("tool_error", "ErrorMessage", message.tool, location, truncate_middle(text))
