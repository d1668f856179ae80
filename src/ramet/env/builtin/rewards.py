"""A row's expected answer, and the text of a reply that is compared with it.

A weighted list of reward functions, each called in the way that its signature asks for.
"""

import inspect
import math
import re
import unicodedata
from collections.abc import Awaitable, Callable, Sized
from copy import deepcopy
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, NoReturn

from ramet.data.messages import as_text
from ramet.data.values import BadRow, short_json
from ramet.env.builtin.config import ANSWER_CHECKS, RewardConfig
from ramet.env.builtin.math_check import MathCheck
from ramet.env.validation import BadReward, checked_result
from ramet.errors import UserError
from ramet.rollouts import Message, Reply, Result, Task
from ramet.system.user_code import import_object

_SPREADSHEET_ERROR = re.compile(r"#(?:N/[A-Z]|NV|[A-Z/0]+[!?]|#{3,})|Err:\d+")
_SPELLED_LIST_OF_ONE = re.compile(r"""\[\s*(?:("(?:[^"\\]|\\.)*")|'([^'\\]*)')\s*\]""")
_WORKED_SOLUTION = re.compile(r"\S\s*\n####[ \t]*\S+$|\w\s.*\\boxed", re.DOTALL)


def answer_text(value: Any, what: str, exactly: bool) -> str:
    """Return a cell's answer as text. `exactly` says that it will be compared by its spelling, not by its value."""
    if isinstance(value, list):
        if len(value) != 1:
            raise BadRow(
                f"{what} lists {len(value)} answers, which may be alternatives or parts of one. "
                "Write one answer, or score the list with a reward function of your own."
            )
        value = value[0]
    if isinstance(value, float) and math.isfinite(value) and not exactly:  # 1.50 has lost its spelling
        return format(Decimal(repr(value)), "f")
    text = as_text(value, what).strip()
    if not exactly and (listed := _SPELLED_LIST_OF_ONE.fullmatch(text)):  # as a CSV file holds ["4"]
        return listed[2] if listed[1] is None else listed[1][1:-1].replace("\\\\", "\\")
    return text


def check_answer(text: str, exactly: bool) -> None:
    """Raise `BadRow` for an answer that no right reply would match."""
    if not text:
        raise BadRow("the answer is empty.")
    if _SPREADSHEET_ERROR.fullmatch(text):
        raise BadRow(f"the answer {short_json(text)} is a spreadsheet's error.")
    if exactly and _WORKED_SOLUTION.search(text):
        raise BadRow(
            f"the answer {short_json(text)} is a worked solution, which `exact` would want word for word. "
            'To compare its final answer, set env.args.reward = "math".'
        )


def same_text(answer: str, text: str) -> bool:
    """The `exact` reward. How a line ends, and how an accent is encoded, are not differences in the text."""
    return unicodedata.normalize("NFC", answer).splitlines() == unicodedata.normalize("NFC", text).splitlines()


def final_text(reply: Reply) -> str:
    """Without the reasoning, where wrong answers are tried out too."""
    return (reply.message.get("content") or "").strip()


_TRL_BATCHES = {"prompts", "completions", "completion_ids"}
_TRL_EXTRAS = {"trainer_state", "log_metric", "log_extra"}


@dataclass
class Exchange:
    """A prompt with its reply, and what the reward functions log about them."""

    task: Task
    prompt: str | list[Message]
    """In the form that the row has."""
    messages: list[Message]
    """As the model saw it."""
    answer: str
    reply: Reply
    metrics: dict[str, float] = field(default_factory=dict)
    info: dict[str, Any] = field(default_factory=dict)

    @property
    def question(self) -> str:
        """The text of the last message, to which the model replied."""
        content = self.messages[-1]["content"]
        return content if isinstance(content, str) else "\n".join(part.get("text", "") for part in content)


Scorer = Callable[[Exchange], Awaitable[Any]]
"""Returns a number, or None where it does not apply."""


class Rubric:
    def __init__(self, rewards: list[RewardConfig], columns: list[str]) -> None:
        self._scorers = {reward.part: _scorer(reward, columns) for reward in rewards}
        self._weights = {reward.part: reward.weight for reward in rewards}
        self._checks = [reward.part for reward in rewards if reward.function in ANSWER_CHECKS]

    async def score(self, exchange: Exchange) -> Result:
        values = {part: await scorer(exchange) for part, scorer in self._scorers.items()}
        applicable = {part: value for part, value in values.items() if value is not None}
        if not applicable:
            raise BadReward(f"Every reward function returned None: {', '.join(values)}.")
        parts = checked_result(Result(0, applicable)).parts
        reward = sum(self._weights[part] * value for part, value in parts.items())
        # A right answer passes whatever its weight, and a bonus for the format does not make up for a wrong one.
        passed = any(parts[part] for part in self._checks) if self._checks else None
        return Result(reward, parts, exchange.metrics, exchange.info, passed)


def _scorer(reward: RewardConfig, columns: list[str]) -> Scorer:
    if reward.function == "exact":
        return lambda exchange: _called(same_text, exchange.answer, final_text(exchange.reply))
    if reward.function == "math":
        check = MathCheck()
        return lambda exchange: _called(check, exchange.answer, final_text(exchange.reply), exchange.question)
    function = import_object(reward.function)
    if not callable(function):
        raise UserError(f"The reward {reward.function} must be a function, not a {type(function).__name__}.")
    signature = inspect.signature(function)
    names = signature.parameters.keys()
    if "reply" not in names and (names & _TRL_BATCHES or _takes_any_keyword(signature)):
        return _TrlFunction(function, reward, columns)
    try:
        signature.bind("task", "reply")
    except TypeError:
        raise UserError(
            f"The reward {reward.function} takes {signature}. "
            "It must take (task, reply), or (completions, **kwargs) as in TRL."
        ) from None
    return lambda exchange: _called(function, deepcopy(exchange.task), exchange.reply)


class _TrlFunction:
    """Calls it as `GRPOTrainer` does, on a batch of one, so that a failure costs one episode."""

    def __init__(self, function: Callable[..., Any], reward: RewardConfig, columns: list[str]) -> None:
        self._function, self._reward = function, reward
        self._columns = [column for column in columns if column not in ("prompt", "completion")]
        signature = inspect.signature(function)
        offered = {*self._columns, *_TRL_BATCHES, *_TRL_EXTRAS}
        self._keywords = offered if _takes_any_keyword(signature) else offered & signature.parameters.keys()
        try:
            signature.bind(**dict.fromkeys(self._keywords))
        except TypeError as error:
            raise UserError(
                f"The reward {reward.function} cannot be called: {error}. It may take: {', '.join(sorted(offered))}."
            ) from None

    async def __call__(self, exchange: Exchange) -> Any:
        def log_extra(column: str, values: list[Any]) -> None:
            (exchange.info[column],) = values

        keywords: dict[str, Any] = {name: [deepcopy(value)] for name, value in self._row(exchange).items()}
        keywords |= {"trainer_state": _NoTrainerState(), "log_metric": exchange.metrics.__setitem__}
        keywords |= {"log_extra": log_extra}
        values = await _called(self._function, **{name: keywords[name] for name in self._keywords})
        if not isinstance(values, Sized) or isinstance(values, str | dict) or len(values) != 1:
            raise BadReward(f"{self._reward.part} must return a list of one reward per completion, not {values!r:.80}.")
        return values[0]  # type: ignore[index]

    def _row(self, exchange: Exchange) -> dict[str, Any]:
        conversational = self._reward.conversational
        if conversational is None:
            conversational = not isinstance(exchange.prompt, str)
        text = exchange.reply.text
        return {column: exchange.task.get(column) for column in self._columns} | {
            "prompts": exchange.messages if conversational else exchange.messages[-1]["content"],
            "completions": [{"role": "assistant", "content": text}] if conversational else text,
            "completion_ids": exchange.reply.token_ids,
        }


class _NoTrainerState:
    """None would let a schedule that checks for it stay at its start, unnoticed."""

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        raise UserError(f"A reward function reads trainer_state.{name}, but rewards are computed apart from training.")


def _takes_any_keyword(signature: inspect.Signature) -> bool:
    return any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values())


async def _called(function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    """A plain function stays on the main thread: many call math-verify, or set alarms of their own."""
    value = function(*arguments, **keywords)
    return await value if inspect.isawaitable(value) else value
