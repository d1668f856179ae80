"""Limits the model calls of one episode, so that a rollout which loops for ever is ended.

`env.budget` limits three things: the number of calls, the number of sampled tokens, and the number of *overflows* in a
row. An overflow is a call whose prompt fills the model's context, and leaves no room for a reply. The `RolloutRunner`
makes a new `Budget` for each attempt at an episode, and reports every call to it.
"""

from collections import Counter
from typing import NamedTuple

from ramet.env.config import BudgetConfig
from ramet.env.jobs import JobResult
from ramet.errors import UserError
from ramet.records import Turn
from ramet.rollouts import ChatCall

OVER_BUDGET = "budget"
"""The `cause` of an episode that used up its budget. Such an episode has the outcome of a timeout."""

CHARACTERS_PER_TOKEN = 4
"""The ratio by which the tokens of a message are estimated, if it was never tokenised."""

GATEWAY_OVERFLOW_WEIGHT = 8
"""An overflow through the OpenAI-compatible gateway counts this many times.

`policy.chat` answers an overflow with an empty reply, and a game may reasonably go on with that. The gateway answers
with an error, so a client that keeps calling is ignoring errors.
"""


class _PromptSize(NamedTuple):
    """A cheap measure of a conversation's length. Comparing two of these tells whether the conversation has grown."""

    message_count: int
    last_message_characters: int


class Budget:
    """Counts what one attempt at an episode has spent, against the limits in `env.budget`."""

    def __init__(self, config: BudgetConfig) -> None:
        self._config = config
        self._calls = 0
        self._tokens = 0
        # Overflows are counted for each seat (agent), because a judge may have a longer context than the policy.
        # A seat's count is reset when it gets a real reply.
        self._overflows: Counter[str] = Counter()
        self._last_overflow_size: dict[str, _PromptSize] = {}
        self._last_failure: UserError | None = None

    def begin_call(self, call: ChatCall) -> JobResult | None:
        """Count a call and return None. If the budget is used up, return the result that ends the episode instead."""
        usage = [
            ("calls", self._calls, self._config.calls),
            ("tokens", self._tokens, self._config.tokens),
            ("overflows", self._overflows[call.seat], self._config.overflows),
        ]
        for name, spent, limit in usage:
            if limit is not None and spent >= limit:
                return self._over_budget(name, limit)
        self._calls += 1
        return None

    def record_reply(self, call: ChatCall, turn: Turn) -> None:
        """Count the tokens of an answered call, and whether its prompt overflowed."""
        self._last_failure = None
        self._tokens += turn.completion_tokens
        is_empty = not (turn.completion_tokens or turn.reply.text)
        if turn.reply.finish_reason == "context" and is_empty:
            self._record_overflow(call, turn)
        else:
            self._overflows.pop(call.seat, None)
            self._last_overflow_size.pop(call.seat, None)

    def record_failure(self, error: UserError) -> None:
        """Remember that the latest call failed, in case the rollout uses up its budget by retrying it."""
        self._last_failure = error

    def _record_overflow(self, call: ChatCall, turn: Turn) -> None:
        """Count an overflow if the conversation has grown. An agent that is shortening it may be about to recover."""
        size = _PromptSize(len(turn.messages), len(str(turn.messages[-1])))
        previous = self._last_overflow_size.get(call.seat)
        if previous and size <= previous:
            return
        self._last_overflow_size[call.seat] = size

        # Only `policy.chat` numbers its calls.
        came_through_gateway = call.number is None
        self._overflows[call.seat] += GATEWAY_OVERFLOW_WEIGHT if came_through_gateway else 1

        if previous:
            # The context no longer limits what the rollout adds, yet every message is stored. So the added text is
            # counted against the limit on tokens.
            added_characters = size.last_message_characters
            if size.message_count == previous.message_count:
                added_characters -= previous.last_message_characters
            self._tokens += added_characters // CHARACTERS_PER_TOKEN

    def _over_budget(self, name: str, limit: int) -> JobResult:
        """Return the result of an episode that has used up the limit with this name."""
        message = f"The episode used up env.budget.{name} ({limit:,}), and went on calling the model."
        if self._last_failure is None:
            return JobResult("timeout", cause=OVER_BUDGET, error=message)
        # A rollout that keeps retrying a failing call, as in an outage, says nothing about the policy. So it ends as
        # an error, which is not trained on, and not as a timeout, which gets the lowest reward.
        cause = type(self._last_failure).__name__
        return JobResult("error", cause=cause, error=f"{message} Its last call had failed: {self._last_failure}")
