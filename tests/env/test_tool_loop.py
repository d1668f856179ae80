"""Python functions as tools, and the loop that runs them."""

import asyncio
import json
import threading
from dataclasses import dataclass
from functools import partial
from typing import Literal

import pytest
from transformers.utils import get_json_schema

from ramet import Policy, Reply, UserError, tool_loop
from ramet.env.error_reports import reporting_to
from ramet.env.jobs import RolloutJob
from ramet.env.tool_schemas import tool_schema

QUESTION = [{"role": "user", "content": "How much?"}]


def add(a: int, b: int) -> int:
    """Add two numbers.

    Args:
        a: The first number,
            note: it may be negative.
        b: The second.
    """
    return a + b


@dataclass
class Point:
    x: int
    y: int


async def mirror(point: "Point", /, axis: Literal["x", "y"] = "x", schema: str | None = None):
    return Point(point.x, -point.y) if axis == "x" else Point(-point.x, point.y)


def calls(*pairs, errors=(), finish_reason="stop"):
    """Return a reply that makes a tool call for each pair of a name and arguments."""
    made = [
        {"id": f"c{n}", "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
        for n, (name, arguments) in enumerate(pairs)
    ]
    message = {"role": "assistant", "content": ""} | ({"tool_calls": made} if made else {})
    return Reply("", message, finish_reason, [], [], [], list(errors))


ANSWER = Reply("Five.", {"role": "assistant", "content": "Five."}, "stop", [], [], [])


def scripted(*replies):
    """Return a policy that gives these replies in turn, and the list of the calls that it gets."""
    asked = []

    async def ask(chat):
        asked.append(chat)
        return replies[len(asked) - 1]

    return Policy(RolloutJob({}, "episode", 0, "", ""), ask), asked


async def results(tools, *pairs):
    """Have the model make these tool calls, and return the text of each tool message."""
    conversation = await tool_loop(scripted(calls(*pairs), ANSWER)[0], QUESTION, tools)
    assert conversation[-1] == ANSWER.message
    return [message["content"] for message in conversation if message["role"] == "tool"]


def test_a_schema_is_the_one_that_transformers_makes():
    def forecast(city: str, days: list[int], hourly: bool) -> str:
        """The weather.

        Args:
            city: Its name, in
                any language.
            days: Counted from today.
            hourly: Or daily.

        Returns:
            A report.
        """

    expected = get_json_schema(forecast)
    del expected["function"]["return"]
    assert tool_schema(forecast) == expected == tool_schema(expected)


def test_schemas_of_defaults_methods_and_partials():
    class Shop:
        def buy(self, item, *others, **options):
            """Buy it."""

    def parameters(tool):
        return tool_schema(tool)["function"]["parameters"]

    assert parameters(add)["properties"]["a"]["description"] == "The first number, note: it may be negative."
    assert parameters(mirror)["required"] == ["point"] and "Point" in parameters(mirror)["$defs"]
    assert parameters(mirror)["properties"]["axis"] == {"default": "x", "enum": ["x", "y"], "type": "string"}
    assert list(parameters(Shop().buy)["properties"]) == ["item"]
    assert list(parameters(partial(add, b=1))["properties"]) == ["a"]


@pytest.mark.parametrize(
    ("docstring", "description", "of_a"),
    [
        (None, "", None),
        ("Add.\nTwice.\n\nReturns: The sum.", "Add.\nTwice.", None),
        ("Add.\n\nExample:\n    f(1)\n\nArgs:\n    a (int): One.", "Add.\n\nExample:\n    f(1)", "One."),
        ("Add.\n\nParameters:\n    a:\n        One,\n\n        or two.\n\nRaises:\n    Never", "Add.", "One, or two."),
        ("\nArgs:\n    a: One.\n    b: Two.", "", "One."),
        ("Add.\n\nArgs:\n    a is a number", "Add.\n\nArgs:\n    a is a number", None),
    ],
)
def test_descriptions_come_from_the_docstring(docstring, description, of_a):
    def tool(a: int):
        pass

    tool.__doc__ = docstring
    function = tool_schema(tool)["function"]
    assert function["description"] == description
    assert function["parameters"]["properties"]["a"].get("description") == of_a


async def test_what_cannot_be_a_tool_is_refused():
    def wait(event: threading.Event):
        pass

    for tools, words in [([lambda: 1], "with a name"), (["add"], "function"), ([wait], "wait"), ([add, add], "own")]:
        with pytest.raises(UserError, match=words):
            await tool_loop(scripted()[0], QUESTION, tools)


async def test_calls_are_run_until_the_model_answers():
    first = calls(("add", {"a": 2, "b": "3"}))
    second = calls(("mirror", {"point": {"x": 1, "y": 2}, "axis": "y"}))
    policy, asked = scripted(first, second, ANSWER)
    conversation = await tool_loop(policy, QUESTION, [add, mirror])
    assert conversation == [
        *QUESTION,
        first.message,
        {"role": "tool", "tool_call_id": "c0", "name": "add", "content": "5"},
        second.message,
        {"role": "tool", "tool_call_id": "c0", "name": "mirror", "content": '{"x": -1, "y": 2}'},
        ANSWER.message,
    ]
    assert [chat.messages for chat in asked] == [conversation[:1], conversation[:3], conversation[:5]]
    assert all(chat.tools == [tool_schema(add), tool_schema(mirror)] for chat in asked) and len(QUESTION) == 1


async def test_a_bad_call_is_an_error_message_to_the_model():
    def fail(how: str):
        raise {"value": ValueError("no \ud800"), "exit": SystemExit(3), "stop": StopIteration()}[how]

    expected = [
        (("subtract", {}), "no tool named 'subtract'. The tools are: add, fail"),
        (("add", {}), "a: Field required"),
        (("add", {"a": "two"}), "a: Input should be a valid integer"),
        (("add", {"a": 1, "b": 9}), "b: Extra inputs"),
        (("add", [1]), "arguments: Input should be an object"),
        (("fail", {"how": "value"}), "fail raised ValueError: no ?"),
        (("fail", {"how": "exit"}), "SystemExit"),
        (("fail", {"how": "stop"}), "StopIteration"),
    ]
    told = await results([partial(add, b=1), fail], *(call for call, _ in expected))
    for text, (_, words) in zip(told, expected, strict=True):
        assert text.startswith("Error: ") and words in text

    policy, _ = scripted(calls(errors=["The call is not JSON."]), ANSWER)
    conversation = await tool_loop(policy, QUESTION, [add])
    assert conversation[2:] == [{"role": "user", "content": "Error: The call is not JSON."}, ANSWER.message]


async def test_a_tools_bug_is_told_from_an_error_that_its_input_explains():
    def fail(how: str):
        if how == "rejects":
            raise TypeError("Give me a list.")
        if how == "times out":
            raise TimeoutError
        if how == "misuses":
            return len(5)
        if how == "misspells":
            return how.lowercase()
        return eval(how)

    reports = []
    with reporting_to(reports.append):
        await results(
            [fail], *(("fail", {"how": how}) for how in ("rejects", "times out", "x", "misuses", "misspells"))
        )
        await tool_loop(scripted(calls(errors=["The call is not JSON."]), ANSWER)[0], QUESTION, [fail])
    assert [(report.kind, report.cause) for report in reports] == [
        ("tool_error", "TypeError"),
        ("tool_error", "TimeoutError"),
        ("tool_error", "NameError"),
        ("tool_bug", "TypeError"),
        ("tool_bug", "AttributeError"),
        ("bad_call", "UnparsedCall"),
    ]
    assert all("test_tool_loop.py" in report.location for report in reports[:-1])


@pytest.mark.parametrize(("finish_reason", "replies"), [("stop", 3), ("context", 1)])
async def test_the_turn_limit_and_a_full_context_end_it_on_the_models_message(finish_reason, replies):
    again = calls(("add", {"a": 1, "b": 1}), finish_reason=finish_reason)
    conversation = await tool_loop(scripted(*[again] * 9)[0], QUESTION, [add], max_turns=3)
    assert [message["role"] for message in conversation] == ["user", *["assistant", "tool"] * replies][:-1]


async def test_blocked_tools_hold_up_neither_the_loop_nor_other_tools():
    loop = asyncio.get_running_loop()
    started = asyncio.Semaphore(0)
    release = threading.Event()

    def block():
        loop.call_soon_threadsafe(started.release)
        release.wait()

    blocked = [asyncio.create_task(results([block], ("block", {}))) for _ in range(40)]  # more than any default pool
    try:
        for _ in blocked:
            await asyncio.wait_for(started.acquire(), 60)
        blocked[0].cancel()
        assert await results([add], ("add", {"a": 2, "b": 3})) == ["5"]
    finally:
        release.set()
    assert await asyncio.gather(*blocked[1:]) == [["null"]] * 39 and blocked[0].cancelled()
