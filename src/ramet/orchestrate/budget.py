"""What one attempt at an episode may spend on model calls, so that a loop that never ends is ended."""

from collections import Counter
from typing import NamedTuple

from ramet.env.config import BudgetConfig
from ramet.env.jobs import JobResult
from ramet.errors import UserError
from ramet.records import Turn
from ramet.rollouts import ChatCall

OVER_BUDGET = "budget"
"""The cause of an episode that its budget ended. Its outcome is that of a timeout."""
CHARACTERS_PER_TOKEN = 4
REFUSED_OVERFLOW_WEIGHT = 8
"""A game may play on with the empty replies of `policy.chat`, but a client of the gateway has ignored an error."""


class _Size(NamedTuple):
    messages: int
    last_characters: int


class Budget:
    def __init__(self, config: BudgetConfig) -> None:
        self._config = config
        self._calls = 0
        self._tokens = 0
        # These are by seat, since a judge may have a longer context, and they last until the seat gets a reply.
        self._overflows: Counter[str] = Counter()
        self._overflowed_size: dict[str, _Size] = {}
        self._failure: UserError | None = None

    def begin_call(self, call: ChatCall) -> JobResult | None:
        """Count a call, or return how the episode ends if it has nothing left for one."""
        limits = self._config
        spent = {
            "calls": (self._calls, limits.calls),
            "tokens": (self._tokens, limits.tokens),
            "overflows": (self._overflows[call.seat], limits.overflows),
        }
        for name, (amount, limit) in spent.items():
            if limit is not None and amount >= limit:
                return self._ending(f"It used up env.budget.{name} ({limit:,}), and went on calling the model.")
        self._calls += 1
        return None

    def note_reply(self, call: ChatCall, turn: Turn) -> None:
        self._failure = None
        self._tokens += turn.completion_tokens
        if turn.reply.finish_reason == "context" and not (turn.completion_tokens or turn.reply.text):
            self._note_overflow(call, turn)
        else:
            self._overflows.pop(call.seat, None)
            self._overflowed_size.pop(call.seat, None)

    def note_failure(self, error: UserError) -> None:
        self._failure = error

    def _note_overflow(self, call: ChatCall, turn: Turn) -> None:
        """Only a conversation that keeps growing counts. An agent that shortens it is on its way back."""
        size = _Size(len(turn.messages), len(str(turn.messages[-1])))
        earlier = self._overflowed_size.get(call.seat)
        if earlier and size <= earlier:
            return
        self._overflowed_size[call.seat] = size
        through_the_gateway = call.number is None
        self._overflows[call.seat] += REFUSED_OVERFLOW_WEIGHT if through_the_gateway else 1
        if earlier:  # No context bounds what is added now, and all of it is kept.
            added = size.last_characters - (earlier.last_characters if size.messages == earlier.messages else 0)
            self._tokens += added // CHARACTERS_PER_TOKEN

    def _ending(self, why: str) -> JobResult:
        if self._failure is None:
            return JobResult("timeout", cause=OVER_BUDGET, error=why)
        # A rollout that keeps retrying a call that fails, as in an outage, shows nothing about the policy.
        cause = type(self._failure).__name__
        return JobResult("error", cause=cause, error=f"{why} Its last call had failed: {self._failure}")
