"""Letting the model call Python functions until it has an answer."""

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
from ramet.env.error_reports import caught, report
from ramet.env.policy import Policy
from ramet.env.tool_schemas import BadArguments, FunctionTool
from ramet.errors import UserError
from ramet.files.json_values import to_jsonable
from ramet.rollouts import Message


async def tool_loop(
    policy: Policy, messages: Sequence[Message], tools: Sequence[Callable[..., Any]], *, max_turns: int = 10
) -> list[Message]:
    """Run the model's calls to `tools` until it makes none, has had `max_turns` replies, or fills its context.

    Returns the whole conversation. It ends with the model's last reply, whose calls, if it has any, were not run.
    A call that fails is answered with its error. The run counts it, and prints the first traceback of each cause.
    """
    if max_turns < 1:
        raise UserError(f"max_turns must be at least 1, not {max_turns}.")
    by_name = {tool.name: tool for tool in map(FunctionTool, tools)}
    if len(by_name) < len(tools):
        raise UserError(f"Each tool needs a name of its own, and {len(tools)} tools have only {list(by_name)}.")
    conversation, schemas = list(messages), [tool.schema for tool in by_name.values()]
    for turn in range(1, max_turns + 1):
        reply = await policy.chat(conversation, tools=schemas)
        conversation.append(reply.message)
        calls = reply.message.get("tool_calls") or []
        if not (calls or reply.tool_errors) or turn == max_turns or reply.finish_reason == "context":
            break
        for call in calls:  # in order, since one may depend on what another did
            name, arguments = call["function"]["name"], call["function"].get("arguments")
            # A file name can hold lone surrogates, which no tokenizer takes.
            content = (await _outcome(by_name, name, arguments)).encode(errors="replace").decode()
            conversation.append({"role": "tool", "tool_call_id": call.get("id"), "name": name, "content": content})
        for why in reply.tool_errors:
            _report_bad_call("UnparsedCall", None, why)
        if reply.tool_errors:  # as the user: templates and endpoints refuse a tool's message that answers no call
            conversation.append({"role": "user", "content": "\n".join(f"Error: {why}" for why in reply.tool_errors)})
    return conversation


async def _outcome(tools: Mapping[str, FunctionTool], name: str, arguments: Any) -> str:
    """Run one call, and return what the model is told."""
    if name not in tools:
        message = f"Error: there is no tool named {name!r}. The tools are: {', '.join(tools)}."
        _report_bad_call("UnknownTool", None, message)
        return message
    try:
        call = tools[name].bind(arguments)
        result = call() if inspect.iscoroutinefunction(call) else await _in_a_thread(call)
        text = _as_text(await result if inspect.isawaitable(result) else result)
    except BadArguments as error:
        message = f"Error: wrong arguments for {name}. {error}"
        _report_bad_call("BadArguments", name, message)
        return message
    except (Exception, SystemExit) as error:
        report(caught("tool_bug" if _is_a_bug(error) else "tool_error", error, name))
        return f"Error: {name} raised {type(error).__name__}: {error}"
    report(ToolSuccess(name))
    return text


def _report_bad_call(cause: str, tool: str | None, message: str) -> None:
    report(CaughtError("bad_call", cause, tool, text=truncate_middle(message)))


def _is_a_bug(error: BaseException) -> bool:
    """Tell whether the exception points at the tool's own code, and not at the input that the model gave it."""
    frames = traceback.extract_tb(error.__traceback__)
    if any(frame.name == "<module>" and frame.filename.startswith("<") for frame in frames):
        return False  # It came from text that the tool gave to `eval` or `exec`, which the model may have written.
    if isinstance(error, TypeError):
        return not (frames[-1].line or "").startswith("raise ")
    return isinstance(error, NameError | AttributeError | ImportError | NotImplementedError)


async def _in_a_thread(call: Callable[[], Any]) -> Any:
    """A thread of its own: in a pool, calls that never return would leave no thread for other episodes."""
    future: Future[tuple[Any, BaseException | None]] = Future()
    future.set_running_or_notify_cancel()

    # The exception travels as a value. asyncio would replace a TimeoutError by one without a traceback.
    def work() -> None:
        try:
            future.set_result((call(), None))
        except StopIteration as stop:  # A coroutine cannot raise this one.
            future.set_result((None, RuntimeError("StopIteration").with_traceback(stop.__traceback__)))
        except BaseException as error:
            future.set_result((None, error))

    threading.Thread(target=contextvars.copy_context().run, args=(work,), daemon=True).start()
    result, failure = await asyncio.wrap_future(future)
    if failure is not None:
        raise failure
    return result


def _as_text(result: Any) -> str:
    if hasattr(result, "model_dump"):
        result = result.model_dump()
    elif dataclasses.is_dataclass(result) and not isinstance(result, type):
        result = dataclasses.asdict(result)
    if isinstance(result, Mapping | list | tuple | bool | None):
        return json.dumps(to_jsonable(result), ensure_ascii=False)
    return str(result)
