"""Finding the errors of tools that ran outside `tool_loop`: in an agent SDK, an MCP server or the user's own loop.

Those catch a tool's exception themselves, perhaps in another process. All that is left is their message to the model.
"""

import re
from collections.abc import Iterator, Sequence

from ramet.caught_errors import CaughtError, RolloutEvent, ToolSuccess, error_location, truncate_middle
from ramet.monitor.formatting import display_text
from ramet.records import Episode, Turn
from ramet.rollouts import Message

_ERROR_OPENING = re.compile(
    r"An error occurred while [^.]*tool[^.]*\.( Please try again[^.]*\.)?( Error:)?"  # the OpenAI Agents SDK
    r"|Error (executing|invoking) tool \S+"  # MCP servers, and so verifiers' tools; LangGraph
    r"|(?i:error):"
)
_BAD_ARGUMENTS = re.compile(r"validation errors? for|[Ii]nvalid JSON|parsing tool arguments|Error invoking tool")


def count_sdk_tool_errors(episode: Episode) -> None:
    """Count the tool results of a finished episode, unless `tool_loop` has reported its calls."""
    caught = episode.caught
    if caught.tool_successes or any(error.tool or error.kind == "bad_call" for error in caught.counts):
        return
    offered = {name for turn in episode.turns for name in tool_names(turn)}
    if not offered:
        return
    seen = set()
    for turn in episode.turns[1:]:  # A tool's result in the first prompt is part of the task.
        for position, tool, text in _latest_results(turn.messages):
            if (turn.seat, position, text) not in seen:  # The agent may ask for several replies to one prompt.
                seen.add((turn.seat, position, text))
                caught.add(_classified(tool if tool in offered else None, text))
                caught.inferred_from_messages = True


def tool_names(turn: Turn) -> list[str]:
    """Return the names of the tools that the model was offered."""
    functions = (schema.get("function", schema) for schema in turn.tools if isinstance(schema, dict))
    return [str(function.get("name")) for function in functions if isinstance(function, dict)]


def _latest_results(messages: Sequence[Message]) -> Iterator[tuple[int, str, str]]:
    """Yield the position, the tool and the text of each result that answers a call of the last reply."""
    replies = (index for index in reversed(range(len(messages))) if messages[index]["role"] == "assistant")
    last_reply = next(replies, None)
    if last_reply is None:
        return
    calls = messages[last_reply].get("tool_calls")
    if not isinstance(calls, list) or not all(isinstance(call, dict) for call in calls):
        return
    results = [index for index in range(last_reply + 1, len(messages)) if messages[index]["role"] == "tool"]
    for number, index in enumerate(results):
        call_id = messages[index].get("tool_call_id")
        match [call for call in calls if call_id and call.get("id") == call_id] or calls[number:]:
            case [{"function": {"name": str(name)}}, *_]:
                yield index, name, display_text(messages[index].get("content"))


def _classified(tool: str | None, text: str) -> RolloutEvent:
    if tool is None:
        return CaughtError("bad_call", "UnknownTool", text=truncate_middle(text))
    opening = _ERROR_OPENING.match(text)
    if not opening:
        return ToolSuccess(tool)
    if _BAD_ARGUMENTS.search(text):
        return CaughtError("bad_call", "BadArguments", tool, text=truncate_middle(text))
    return CaughtError("tool_error", "ErrorMessage", tool, error_location(text[opening.end() :]), truncate_middle(text))
