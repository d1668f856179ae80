"""Checks the two things that a user's rollout hands to ramet: its model calls and its result.

A value that could not be rendered, sampled or written to `episodes.jsonl` is refused here, so that it fails one
episode and not the whole run.
"""

import math
from collections.abc import Mapping
from typing import Any, SupportsFloat

from ramet.errors import UserError
from ramet.files.json_values import to_jsonable
from ramet.rollouts import ChatCall, Message, Result

# Every stop string is searched for after every token, while the other episodes wait.
MAX_STOP_STRINGS = 1024
MAX_STOP_CHARACTERS = 4096

MAX_DEPTH = 100
"""How deeply the lists and dicts in a value may be nested."""
MAX_INTEGER_BITS = 10_000
"""Python refuses to write an integer of more than 4,300 digits, and this limit stays below that."""


class BadCall(UserError):
    """A model call has an argument that cannot be used."""


class BadReward(UserError):
    """A rollout or a reward function returned something that is not a usable result."""


def check_call(call: ChatCall) -> None:
    """Raise `BadCall` if this call could not be rendered, sampled or recorded."""
    if len(call.stop) > MAX_STOP_STRINGS:
        raise BadCall(f"stop has {len(call.stop):,} strings. It may have at most {MAX_STOP_STRINGS:,}.")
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
        problem = _serialization_problem(value)
        if problem:
            raise BadCall(f"{name} cannot be used: {problem}.")
    for message in call.messages:
        _check_message(message)


def _check_message(message: Message) -> None:
    if not isinstance(message["role"], str):
        raise BadCall(f"messages cannot be used: a role must be a string, not {message['role']!r:.80}.")
    tool_calls = message.get("tool_calls") or []
    if not isinstance(tool_calls, list) or not all(isinstance(tool_call, dict) for tool_call in tool_calls):
        raise BadCall(f"messages cannot be used: tool_calls must be a list of dicts, not {tool_calls!r:.80}.")


def checked_result(returned: Any) -> Result:
    """Turn what a rollout returned into a `Result` of plain data, or raise `BadReward`.

    The run's main process can unpickle plain data without importing the user's modules.
    """
    result = returned if isinstance(returned, Result) else Result(returned)
    reward: float | dict[str, float]
    if isinstance(result.reward, Mapping) and result.reward:
        reward = checked_numbers(result.reward, "reward")
    else:
        reward = _checked_number(result.reward, "reward")
    plain = Result(
        reward=reward,
        parts=checked_numbers(result.parts, "part"),
        metrics=checked_numbers(result.metrics, "metric"),
        info=to_jsonable(dict(result.info)),
        passed=None if result.passed is None else bool(result.passed),
    )
    for name, value in vars(plain).items():
        problem = _serialization_problem(value)
        if problem:
            raise BadReward(f"The result's {name} cannot be recorded: {problem}.")
    return plain


def checked_numbers(numbers: Mapping[str, Any], label: str) -> dict[str, float]:
    """Return named values as floats, or raise `BadReward`. `label` says in the message what they are."""
    return {str(name): _checked_number(value, f"{label} {name!r}") for name, value in numbers.items()}


def _checked_number(value: Any, label: str) -> float:
    if not isinstance(value, SupportsFloat) or not math.isfinite(value):
        raise BadReward(f"The {label} is {value!r:.80}. It must be a finite number.")
    return float(value)


def _serialization_problem(value: Any, depth: int = 0) -> str | None:
    """Return the reason why a JSON value cannot be written as UTF-8, or None if it can."""
    if depth > MAX_DEPTH:
        return f"it is nested more than {MAX_DEPTH} levels deep"
    if isinstance(value, str) and not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError as error:
            return f"{value[error.start]!a} is a lone surrogate, which is not a valid character"
    if isinstance(value, int) and value.bit_length() > MAX_INTEGER_BITS:
        return "it holds an integer with thousands of digits"
    if isinstance(value, dict):
        value = [*value, *value.values()]
    if isinstance(value, list | tuple):
        for item in value:
            problem = _serialization_problem(item, depth + 1)
            if problem:
                return problem
    return None
