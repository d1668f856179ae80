"""Defines `ramet.tool_loop`, which lets the model call Python functions until it has an answer.

It runs inside a user's rollout, and uses nothing but `policy.chat`. A tool call that fails does not end the episode:
the model is shown the error, and the run counts it (see `ramet.caught_errors`).
"""

import asyncio
import contextvars
import dataclasses
import inspect
import json
import threading
import traceback
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any

from ramet.caught_errors import CaughtError, ToolSuccess, truncate_middle
from ramet.env.error_reports import describe_exception, report
from ramet.env.policy import Policy
from ramet.env.tool_schemas import BadArguments, FunctionTool
from ramet.errors import UserError
from ramet.files.json_values import to_jsonable
from ramet.rollouts import Message


async def tool_loop(
    policy: Policy, messages: Sequence[Message], tools: Sequence[Callable[..., Any]], *, max_turns: int = 10
) -> list[Message]:
    """Run the model's calls to `tools` until it makes none, has had `max_turns` replies, or fills its context.

    Returns the whole conversation. It ends with the model's last reply, and any tool calls in that reply were not run.
    A call that fails is answered with its error. The run counts it, and prints the first traceback of each cause.
    """
    if max_turns < 1:
        raise UserError(f"max_turns must be at least 1, not {max_turns}.")
    tools_by_name = {tool.name: tool for tool in map(FunctionTool, tools)}
    if len(tools_by_name) < len(tools):
        raise UserError(
            f"Each tool needs a name of its own, but {len(tools)} tools share the names {list(tools_by_name)}."
        )
    schemas = [tool.schema for tool in tools_by_name.values()]

    conversation = list(messages)
    for turn in range(1, max_turns + 1):
        reply = await policy.chat(conversation, tools=schemas)
        conversation.append(reply.message)
        tool_calls = reply.message.get("tool_calls") or []
        has_answered = not tool_calls and not reply.tool_errors
        if has_answered or turn == max_turns or reply.finish_reason == "context":
            break
        # The calls run one after another, since one may depend on what another did.
        for tool_call in tool_calls:
            conversation.append(await _answer_tool_call(tools_by_name, tool_call))
        if reply.tool_errors:
            conversation.append(_answer_unparsed_calls(reply.tool_errors))
    return conversation


async def _answer_tool_call(tools: Mapping[str, FunctionTool], tool_call: dict[str, Any]) -> Message:
    """Run one tool call, and return the `tool` message that holds its result or its error."""
    name = tool_call["function"]["name"]
    text = await _run_tool(tools, name, tool_call["function"].get("arguments"))
    # A result such as a file name can hold lone surrogates, which no tokenizer accepts.
    content = text.encode(errors="replace").decode()
    return {"role": "tool", "tool_call_id": tool_call.get("id"), "name": name, "content": content}


def _answer_unparsed_calls(parse_errors: list[str]) -> Message:
    """Return the message that tells the model which of its tool calls could not be parsed."""
    for parse_error in parse_errors:
        _report_bad_call("UnparsedCall", None, parse_error)
    # The role is "user", because templates and endpoints refuse a tool message that answers no call.
    return {"role": "user", "content": "\n".join(f"Error: {parse_error}" for parse_error in parse_errors)}


async def _run_tool(tools: Mapping[str, FunctionTool], name: str, arguments: Any) -> str:
    """Call a tool, report whether it worked, and return the text that the model is shown."""
    if name not in tools:
        message = f"Error: there is no tool named {name!r}. The tools are: {', '.join(tools)}."
        _report_bad_call("UnknownTool", None, message)
        return message
    try:
        call = tools[name].bind(arguments)
        result = call() if inspect.iscoroutinefunction(call) else await _run_in_new_thread(call)
        if inspect.isawaitable(result):
            result = await result
        text = _result_as_text(result)
    except BadArguments as error:
        message = f"Error: wrong arguments for {name}. {error}"
        _report_bad_call("BadArguments", name, message)
        return message
    except (Exception, SystemExit) as error:
        report(describe_exception("tool_bug" if _is_bug_in_tool(error) else "tool_error", error, name))
        return f"Error: {name} raised {type(error).__name__}: {error}"
    report(ToolSuccess(name))
    return text


def _report_bad_call(cause: str, tool: str | None, message: str) -> None:
    report(CaughtError("bad_call", cause, tool, text=truncate_middle(message)))


def _is_bug_in_tool(error: BaseException) -> bool:
    """Tell whether the exception points at the tool's own code, and not at the input that the model gave it."""
    frames = traceback.extract_tb(error.__traceback__)
    if any(frame.name == "<module>" and frame.filename.startswith("<") for frame in frames):
        return False  # It came from text that the tool gave to `eval` or `exec`, which the model may have written.
    if isinstance(error, TypeError):
        is_raised_on_purpose = (frames[-1].line or "").startswith("raise ")
        return not is_raised_on_purpose
    return isinstance(error, NameError | AttributeError | ImportError | NotImplementedError)


async def _run_in_new_thread(call: Callable[[], Any]) -> Any:
    """Run a blocking call in a thread of its own. In a pool, calls that never return would starve other episodes."""
    future: Future[tuple[Any, BaseException | None]] = Future()
    future.set_running_or_notify_cancel()

    # An exception is passed back as a value, because asyncio would replace a TimeoutError by one without a traceback.
    def run() -> None:
        try:
            future.set_result((call(), None))
        except StopIteration as stop:  # A coroutine cannot raise StopIteration.
            future.set_result((None, RuntimeError("StopIteration").with_traceback(stop.__traceback__)))
        except BaseException as error:
            future.set_result((None, error))

    threading.Thread(target=contextvars.copy_context().run, args=(run,), daemon=True).start()
    result, failure = await asyncio.wrap_future(future)
    if failure is not None:
        raise failure
    return result


def _result_as_text(result: Any) -> str:
    """Write a structured result as JSON, and any other result with `str`."""
    if hasattr(result, "model_dump"):
        result = result.model_dump()
    elif dataclasses.is_dataclass(result) and not isinstance(result, type):
        result = dataclasses.asdict(result)
    if isinstance(result, Mapping | list | tuple | bool | None):
        return json.dumps(to_jsonable(result), ensure_ascii=False)
    return str(result)
