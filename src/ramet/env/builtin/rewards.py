"""The rewards of the built-in `dataset` environment.

The reward of a reply is a weighted sum of functions, which `Rubric` computes. Each function is `exact`, `math` (see
`math_check.py`), or the user's own, which takes either `(task, reply)` or the keywords that TRL's `GRPOTrainer` passes.
This module also reads and checks a row's expected answer, which `exact` and `math` compare with.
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
from ramet.env.validation import BadReward, checked_numbers
from ramet.errors import UserError
from ramet.rollouts import Message, Reply, Result, Task
from ramet.system.user_code import import_object

_TRL_BATCH_KEYWORDS = {"prompts", "completions", "completion_ids"}
_TRL_OTHER_KEYWORDS = {"trainer_state", "log_metric", "log_extra"}

_SPREADSHEET_ERROR = re.compile(r"#(?:N/[A-Z]|NV|[A-Z/0]+[!?]|#{3,})|Err:\d+")
_LIST_OF_ONE_STRING = re.compile(r"""\[\s*(?:(?P<double>"(?:[^"\\]|\\.)*")|'(?P<single>[^'\\]*)')\s*\]""")
"""The text `["4"]` or `['4']`, which is how a CSV file holds a list of one answer."""
_WORKED_SOLUTION = re.compile(r"\S\s*\n####[ \t]*\S+$|\w\s.*\\boxed", re.DOTALL)
"""Text that is followed by a final answer, in GSM8K's `#### 42` or in a box."""


@dataclass
class RewardInput:
    """Everything that the reward functions may look at in one episode, and what they log about it."""

    task: Task
    prompt: str | list[Message]
    """The prompt as text or as messages, whichever the row has."""
    messages: list[Message]
    """The messages that the model saw."""
    answer: str
    """The expected answer."""
    reply: Reply
    metrics: dict[str, float] = field(default_factory=dict)
    info: dict[str, Any] = field(default_factory=dict)

    @property
    def question(self) -> str:
        """The text of the last message, to which the model replied."""
        content = self.messages[-1]["content"]
        return content if isinstance(content, str) else "\n".join(part.get("text", "") for part in content)


_RewardFunction = Callable[[RewardInput], Awaitable[Any]]
"""A reward in the one form that `Rubric` calls. It returns a number, or None if it does not apply to the row."""


class Rubric:
    """A list of reward functions with their weights."""

    def __init__(self, rewards: list[RewardConfig], columns: list[str]) -> None:
        """Import the functions, and check that each can be called for a dataset with these columns."""
        self._functions = {reward.part: _load_reward_function(reward, columns) for reward in rewards}
        self._weights = {reward.part: reward.weight for reward in rewards}
        self._answer_checks = [reward.part for reward in rewards if reward.function in ANSWER_CHECKS]

    async def score(self, episode: RewardInput) -> Result:
        """Return the weighted sum of the functions that apply, with each unweighted value as a part."""
        values = {part: await function(episode) for part, function in self._functions.items()}
        applicable = {part: value for part, value in values.items() if value is not None}
        if not applicable:
            raise BadReward(f"Every reward function returned None: {', '.join(values)}.")
        parts = checked_numbers(applicable, "part")
        reward = sum(self._weights[part] * value for part, value in parts.items())
        # A right answer passes whatever its weight, and a bonus for the format does not make up for a wrong one.
        passed = any(parts[part] for part in self._answer_checks) if self._answer_checks else None
        return Result(reward, parts, episode.metrics, episode.info, passed)


def _load_reward_function(reward: RewardConfig, columns: list[str]) -> _RewardFunction:
    """Return the function that `reward` names, adapted to the way in which its signature asks to be called."""
    if reward.function == "exact":
        return lambda episode: _call(_is_same_text, episode.answer, final_text(episode.reply))
    if reward.function == "math":
        math_check = MathCheck()
        return lambda episode: _call(math_check, episode.answer, final_text(episode.reply), episode.question)

    function = import_object(reward.function)
    if not callable(function):
        raise UserError(f"The reward {reward.function} must be a function, not a {type(function).__name__}.")
    signature = inspect.signature(function)
    names = signature.parameters.keys()
    if "reply" not in names and (names & _TRL_BATCH_KEYWORDS or _takes_any_keyword(signature)):
        return _TrlRewardFunction(function, reward, columns)
    try:
        signature.bind("task", "reply")
    except TypeError:
        raise UserError(
            f"The reward {reward.function} takes {signature}. "
            "It must take (task, reply), or (completions, **kwargs) as in TRL."
        ) from None
    return lambda episode: _call(function, deepcopy(episode.task), episode.reply)


class _TrlRewardFunction:
    """Calls a function as TRL's `GRPOTrainer` does, but on a batch of one, so that a failure costs only one episode."""

    def __init__(self, function: Callable[..., Any], reward: RewardConfig, columns: list[str]) -> None:
        self._function = function
        self._config = reward
        self._columns = [column for column in columns if column not in ("prompt", "completion")]
        signature = inspect.signature(function)
        offered = {*self._columns, *_TRL_BATCH_KEYWORDS, *_TRL_OTHER_KEYWORDS}
        self._keywords = offered if _takes_any_keyword(signature) else offered & signature.parameters.keys()
        try:
            signature.bind(**dict.fromkeys(self._keywords))
        except TypeError as error:
            raise UserError(
                f"The reward {reward.function} cannot be called: {error}. It may take: {', '.join(sorted(offered))}."
            ) from None

    async def __call__(self, episode: RewardInput) -> Any:
        def log_metric(name: str, value: float) -> None:
            episode.metrics[name] = value

        def log_extra(column: str, values: list[Any]) -> None:
            (episode.info[column],) = values

        offered: dict[str, Any] = {name: [deepcopy(value)] for name, value in self._batch_item(episode).items()}
        offered |= {"trainer_state": _NoTrainerState(), "log_metric": log_metric, "log_extra": log_extra}
        rewards = await _call(self._function, **{name: offered[name] for name in self._keywords})
        if not isinstance(rewards, Sized) or isinstance(rewards, str | dict) or len(rewards) != 1:
            raise BadReward(
                f"{self._config.part} must return a list of one reward per completion, not {rewards!r:.80}."
            )
        return rewards[0]  # type: ignore[index]

    def _batch_item(self, episode: RewardInput) -> dict[str, Any]:
        """Return this episode's entry in each of the lists that TRL would pass."""
        conversational = self._config.conversational
        if conversational is None:
            conversational = not isinstance(episode.prompt, str)
        item = {column: episode.task.get(column) for column in self._columns}
        if conversational:
            item["prompts"] = episode.messages
            item["completions"] = [{"role": "assistant", "content": episode.reply.text}]
        else:
            item["prompts"] = episode.messages[-1]["content"]
            item["completions"] = episode.reply.text
        item["completion_ids"] = episode.reply.token_ids
        return item


class _NoTrainerState:
    """Stands in for TRL's `trainer_state`, and raises an error when it is read.

    Passing None instead would let a reward schedule that checks for None stay at its first value unnoticed.
    """

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        raise UserError(f"A reward function reads trainer_state.{name}, but rewards are computed apart from training.")


def _takes_any_keyword(signature: inspect.Signature) -> bool:
    return any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values())


async def _call(function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    """Call a sync or async function. A sync one stays on the main thread, since it may set an alarm signal."""
    value = function(*arguments, **keywords)
    return await value if inspect.isawaitable(value) else value


def final_text(reply: Reply) -> str:
    """Return the reply's text without its reasoning, in which the model also tries out wrong answers."""
    return (reply.message.get("content") or "").strip()


def _is_same_text(answer: str, text: str) -> bool:
    """Compute the `exact` reward. It ignores the style of line endings, and the way in which accents are encoded."""
    return unicodedata.normalize("NFC", answer).splitlines() == unicodedata.normalize("NFC", text).splitlines()


def answer_text(value: Any, label: str, exact: bool) -> str:
    """Return the expected answer in a cell as text, or raise `BadRow`.

    `label` names the column in error messages. `exact` says that the answer will be compared by its spelling, and not
    by its value.
    """
    if isinstance(value, list):
        if len(value) != 1:
            raise BadRow(
                f"{label} lists {len(value)} answers, which may be alternatives or parts of one. "
                "Write one answer, or score the list with a reward function of your own."
            )
        value = value[0]
    if exact:
        # `as_text` refuses a float, whose spelling is lost: the file may have had 1.5 or 1.50.
        return as_text(value, label).strip()
    if isinstance(value, float) and math.isfinite(value):
        return format(Decimal(repr(value)), "f")
    text = as_text(value, label).strip()
    listed = _LIST_OF_ONE_STRING.fullmatch(text)
    if listed is None:
        return text
    if listed["double"] is None:
        return listed["single"]
    return listed["double"][1:-1].replace("\\\\", "\\")


def check_answer(text: str, exact: bool) -> None:
    """Raise `BadRow` for an expected answer that no right reply would match."""
    if not text:
        raise BadRow("the answer is empty.")
    if _SPREADSHEET_ERROR.fullmatch(text):
        raise BadRow(f"the answer {short_json(text)} is a spreadsheet's error.")
    if exact and _WORKED_SOLUTION.search(text):
        raise BadRow(
            f"the answer {short_json(text)} is a worked solution, which `exact` would want word for word. "
            'To compare its final answer, set env.args.reward = "math".'
        )
