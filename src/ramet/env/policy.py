"""Defines `Policy`, the handle through which a rollout calls the model.

A policy lives in a worker process. It forwards each call to the launcher, the main process of the run, which renders,
samples and records it. An episode may have several agents, called *seats*, and each seat has a `Policy` of its own.

Sending the whole history with every call would cost the square of a conversation's length. So a call sends only the
messages that it adds to an earlier call, and gets back only the new prompt ids. `ramet.orchestrate.conversation` is the
launcher's side of that exchange.
"""

import asyncio
import base64
import itertools
import json
import operator
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any, Self

from ramet.env.jobs import RolloutJob
from ramet.env.tool_schemas import tool_schema
from ramet.errors import UserError
from ramet.files.images import image_sources, with_data_urls
from ramet.files.json_values import to_jsonable
from ramet.rollouts import DEFAULT_SEAT, ChatCall, Message, Reply, StoredReply, with_prompt_ids
from ramet.shared_lists import BackingStore, SharedList

REMEMBERED_CALLS = 16
"""How many of an episode's latest calls a new call may continue."""


class Policy:
    """The model, as one episode sees it. ramet creates it and passes it to the environment's `rollout`."""

    def __init__(
        self,
        job: RolloutJob,
        send_call: Callable[[ChatCall], Awaitable[Reply]],
        seat: str = DEFAULT_SEAT,
        model: str | None = None,
        history: "_CallHistory | None" = None,
    ) -> None:
        self._job = job
        self._send_call = send_call
        self._seat = seat
        self._model = model
        self._history = history or _CallHistory()
        self.episode_id = job.episode_id
        """The id under which the episode is recorded."""
        self.seed = job.seed
        """A seed for the environment's own randomness. It is the same if the episode is run again."""
        self.base_url = job.base_url
        """An OpenAI-compatible endpoint. Calls to it with `api_key` are recorded just as calls to `chat` are."""

    @property
    def api_key(self) -> str:
        """The key for `base_url`. It identifies this episode and this seat, and works until the episode ends."""
        # `ramet.env.gateway` reads this format.
        seat_and_model = json.dumps([self._seat, self._model])
        encoded = base64.urlsafe_b64encode(seat_and_model.encode()).decode()
        return f"{self._job.secret}.{encoded}"

    def seat(self, name: str, model: str | None = None) -> Self:
        """Return the policy of another agent in this episode, which can be given a reward of its own.

        With `model`, the agent is the frozen model `[models.<model>]` of the config, and is never trained.
        """
        if not isinstance(name, str) or not name:
            raise ValueError("a seat's name must be a string")
        if model is not None and not isinstance(model, str):
            raise ValueError("a seat's model must be the name of a [models.<name>] table, or None")
        return type(self)(self._job, self._send_call, name, model, self._history)

    async def chat(
        self,
        messages: Sequence[Message],
        *,
        tools: Sequence[Any] | None = None,
        max_completion_tokens: int | None = None,
        stop: str | Sequence[str] | None = None,
        train: bool = True,
    ) -> Reply:
        """Sample the assistant's next message.

        Args:
            messages: The conversation so far, in OpenAI's format.
            tools: The tools to offer, as Python functions or as OpenAI tool schemas. This method does not run them.
            max_completion_tokens: A limit on the reply's length, in place of the one in the config.
            stop: A string, or several, at which the reply ends.
            train: If false, the reply's tokens get no gradient.
        """
        async with self._reporting_rejected_call():
            conversation = list(messages) if isinstance(messages, Iterable) else []
            earlier = self._history.find_continued_call(conversation)
            added = conversation[len(earlier.sent_messages) :] if earlier else conversation
            if not conversation or not all(isinstance(message, Mapping) and "role" in message for message in added):
                raise TypeError('messages must be a list like [{"role": "user", "content": "..."}]')
            token_limit = _checked_token_limit(max_completion_tokens)
            stop_strings = _checked_stop_strings(stop)
            schemas = [tool_schema(tool) for tool in tools or ()]
            new_messages = await _as_plain_data(added)

        number = self._history.next_number()
        call = ChatCall(
            messages=new_messages,
            tools=schemas,
            max_completion_tokens=token_limit,
            stop=stop_strings,
            train=bool(train),
            seat=self._seat,
            model=self._model,
            number=number,
            continues=earlier.number if earlier else None,
        )
        reply = await self._send_call(call)
        return self._history.record(number, earlier, conversation, new_messages, reply)

    @asynccontextmanager
    async def _reporting_rejected_call(self) -> AsyncIterator[None]:
        """Tell the launcher about a call whose arguments are rejected in this block, and then let the error through.

        Otherwise a rollout that retries such a call forever would never yield its event loop or use up its budget.
        """
        try:
            yield
        except Exception as error:
            reason = to_jsonable(f"{type(error).__name__}: {error}")
            rejected_call = ChatCall(
                messages=[],
                tools=[],
                max_completion_tokens=None,
                stop=(),
                train=False,
                seat=self._seat,
                model=None,
                worker_error=reason,
            )
            with suppress(UserError):
                await self._send_call(rejected_call)
            raise


def _checked_token_limit(max_completion_tokens: int | None) -> int | None:
    if max_completion_tokens is None:
        return None
    if max_completion_tokens < 1:
        raise ValueError("max_completion_tokens must be at least 1")
    return int(max_completion_tokens)


def _checked_stop_strings(stop: str | Sequence[str] | None) -> tuple[str, ...]:
    stop_strings = (stop,) if isinstance(stop, str) else tuple(stop or ())
    if not all(isinstance(text, str) and text for text in stop_strings):
        raise ValueError("stop must be a string or a list of strings, none of them empty")
    return stop_strings


async def _as_plain_data(messages: list[Message]) -> list[Message]:
    """Return copies of the messages that hold only JSON values, with each image turned into a data URL."""
    copies = [dict(message) for message in messages]
    if image_sources(copies):
        copies = await asyncio.to_thread(with_data_urls, copies)
    return to_jsonable(copies)


@dataclass(frozen=True, eq=False)
class _AnsweredCall:
    """A call that the launcher has stored, so that a later call may continue it."""

    number: int
    original_messages: list[Message]
    """The rollout's own message objects, which it may have changed since the call."""
    sent_messages: list[Message]
    """The copies of those messages that the launcher has."""
    prompt_ids: SharedList[int]

    def is_prefix_of(self, messages: list[Message]) -> bool:
        """Tell whether `messages` starts with exactly the messages of this call."""
        prefix = messages[: len(self.sent_messages)]
        try:
            # The last message is compared first, because that rules out most calls cheaply.
            if prefix[-1:] != self.sent_messages[-1:] or prefix != self.sent_messages:
                return False
        except Exception:  # A message may hold an array, which is neither equal nor unequal to another.
            return False
        if all(map(operator.is_, prefix, self.original_messages)):
            return True
        # Equal values can still render differently, as 1 and True do, or dicts with their keys in another order.
        return repr(prefix) == repr(self.sent_messages)


class _CallHistory:
    """The latest answered calls of an episode, over all of its seats."""

    def __init__(self) -> None:
        self._newest_first: deque[_AnsweredCall] = deque(maxlen=REMEMBERED_CALLS)
        self._numbers = itertools.count()

    def next_number(self) -> int:
        return next(self._numbers)

    def find_continued_call(self, messages: list[Message]) -> _AnsweredCall | None:
        """Return the latest call whose messages `messages` starts with, if there is one."""
        return next((call for call in self._newest_first if call.is_prefix_of(messages)), None)

    def record(
        self,
        number: int,
        earlier: _AnsweredCall | None,
        conversation: list[Message],
        new_messages: list[Message],
        reply: Reply,
    ) -> Reply:
        """Remember a call that sent `new_messages` to follow `earlier`, and return its reply with the whole prompt."""
        if not isinstance(reply, StoredReply):
            return reply
        if earlier and reply.continued:
            prompt_ids = earlier.prompt_ids.extended(reply.prompt_ids)
        else:
            prompt_ids = SharedList(BackingStore(list(reply.prompt_ids)), len(reply.prompt_ids))
        earlier_messages = earlier.sent_messages if earlier else []
        self._newest_first.appendleft(_AnsweredCall(number, conversation, earlier_messages + new_messages, prompt_ids))
        return with_prompt_ids(reply, prompt_ids)
