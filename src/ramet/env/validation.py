"""Refusing a model call that the launcher could not render, sample or record. The rollout gets the error.

Checking what a rollout returned.
"""

import math
from collections.abc import Mapping
from typing import Any, SupportsFloat

from ramet.errors import UserError
from ramet.files.json_values import to_jsonable
from ramet.rollouts import ChatCall, Result

MAX_STOP_STRINGS = 1024
MAX_STOP_CHARACTERS = 4096
"""Every stop string is looked for after every token, while the other episodes wait."""
MAX_DEPTH = 100
MAX_INTEGER_BITS = 10_000
"""Python writes no integer of more than 4,300 digits."""


class BadCall(UserError):
    pass


def check_call(call: ChatCall) -> None:
    if len(call.stop) > MAX_STOP_STRINGS:
        raise BadCall(f"stop has {len(call.stop):,} strings. It may have {MAX_STOP_STRINGS:,}.")
    if any(len(text) > MAX_STOP_CHARACTERS for text in call.stop):
        raise BadCall(f"A stop string may have at most {MAX_STOP_CHARACTERS:,} characters.")
    if not isinstance(call.model, str | None):
        raise BadCall(f"A seat's model must be the name of a [models.<name>], not a {type(call.model).__name__}.")
    if not isinstance(call.train, bool):
        raise BadCall(f"train must be True or False, not a {type(call.train).__name__}.")
    arguments = {
        "messages": call.messages,
        "tools": call.tools,
        "stop": call.stop,
        "The seat": [call.seat, call.model],
        "chat_template_kwargs": call.template_args,
    }
    for name, value in arguments.items():
        if fault := unwritable(value):
            raise BadCall(f"{name} cannot be used: {fault}.")
    for message in call.messages:
        if fault := _fault_of_message(message):
            raise BadCall(f"messages cannot be used: {fault}.")


def unwritable(value: Any, depth: int = 0) -> str | None:
    """Say what keeps this JSON value from being written as UTF-8, if anything does."""
    if depth > MAX_DEPTH:
        return f"it is nested more than {MAX_DEPTH} levels deep"
    if isinstance(value, str) and not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError as error:
            return f"{value[error.start]!a} is a lone surrogate, which is no character"
    if isinstance(value, int) and value.bit_length() > MAX_INTEGER_BITS:
        return "it holds an integer with thousands of digits"
    if isinstance(value, dict):
        value = [*value, *value.values()]
    if isinstance(value, list | tuple):
        for item in value:
            if fault := unwritable(item, depth + 1):
                return fault
    return None


def _fault_of_message(message: dict[str, Any]) -> str | None:
    if not isinstance(message["role"], str):
        return f"a role must be a string, not {message['role']!r:.80}"
    calls = message.get("tool_calls") or []
    if not isinstance(calls, list) or not all(isinstance(call, dict) for call in calls):
        return f"tool_calls must be a list of dicts, not {calls!r:.80}"
    return None


class BadReward(UserError):
    pass


def checked_result(returned: Any) -> Result:
    """As plain data, which the launcher can unpickle without the user's modules."""
    result = returned if isinstance(returned, Result) else Result(returned)
    reward = result.reward
    return Result(
        _numbers(reward, "reward") if isinstance(reward, Mapping) and reward else _number(reward, "reward"),
        _numbers(result.parts, "part"),
        _numbers(result.metrics, "metric"),
        to_jsonable(dict(result.info)),
        None if result.passed is None else bool(result.passed),
    )


def _numbers(named: Mapping[str, Any], what: str) -> dict[str, float]:
    return {str(name): _number(value, f"{what} {name!r}") for name, value in named.items()}


def _number(value: Any, what: str) -> float:
    if not isinstance(value, SupportsFloat) or not math.isfinite(value):
        raise BadReward(f"The {what} is {value!r:.80}. It must be a finite number.")
    return float(value)
