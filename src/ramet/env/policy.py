"""Sending only what a call adds to an earlier one, and getting back only the prompt ids that it adds.

This is the worker's side. `orchestrate.conversation` puts the whole call together again.
"""

import asyncio
import base64
import json
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from itertools import count
from operator import is_
from typing import Any, Self

from ramet.env.jobs import RolloutJob
from ramet.env.tool_schemas import tool_schema
from ramet.errors import UserError
from ramet.files.images import image_sources, with_data_urls
from ramet.files.json_values import to_jsonable
from ramet.rollouts import DEFAULT_SEAT, ChatCall, Message, Reply, StoredReply, with_prompt_ids
from ramet.shared_lists import BackingStore, SharedList

REMEMBERED_CALLS = 16


@dataclass(frozen=True, eq=False)
class AnsweredCall:
    number: int
    given: list[Message]
    """The rollout's own message objects, which it may since have changed."""
    sent: list[Message]
    """The copies of them that the launcher has."""
    prompt_ids: SharedList[int]

    def is_start_of(self, messages: list[Message]) -> bool:
        start = messages[: len(self.sent)]
        try:
            if start[-1:] != self.sent[-1:] or start != self.sent:
                return False
        except Exception:  # A message may hold an array, which is neither equal nor unequal.
            return False
        # Other objects may be equal and still be written otherwise, as 1 and True are, or dicts in another order.
        return all(map(is_, start, self.given)) or repr(start) == repr(self.sent)


class CallHistory:
    """The latest answered calls of an episode."""

    def __init__(self) -> None:
        self._calls: deque[AnsweredCall] = deque(maxlen=REMEMBERED_CALLS)  # the latest is first
        self._numbers = count()

    def next_number(self) -> int:
        return next(self._numbers)

    def continued_by(self, messages: list[Message]) -> AnsweredCall | None:
        return next((call for call in self._calls if call.is_start_of(messages)), None)

    def record(
        self, number: int, earlier: AnsweredCall | None, given: list[Message], sent: Sequence[Message], reply: Reply
    ) -> Reply:
        """Remember a call that sent these messages after those of `earlier`, and return its whole reply."""
        if not isinstance(reply, StoredReply):
            return reply
        if earlier and reply.continued:
            prompt_ids = earlier.prompt_ids.extended(reply.prompt_ids)
        else:
            prompt_ids = SharedList(BackingStore(list(reply.prompt_ids)), len(reply.prompt_ids))
        call = AnsweredCall(number, given, [*(earlier.sent if earlier else ()), *sent], prompt_ids)
        self._calls.appendleft(call)
        return with_prompt_ids(reply, prompt_ids)


class Policy:
    """The model, as one episode sees it."""

    def __init__(
        self,
        rollout: RolloutJob,
        ask: Callable[[ChatCall], Awaitable[Reply]],
        seat: str = DEFAULT_SEAT,
        model: str | None = None,
        history: CallHistory | None = None,
    ) -> None:
        self._rollout, self._ask, self._seat, self._model = rollout, ask, seat, model
        self._history = history or CallHistory()
        self.episode_id = rollout.episode_id
        self.seed = rollout.seed
        """For the environment's own randomness. It is the same if the episode is run again."""
        self.base_url = rollout.base_url
        """An OpenAI-compatible endpoint. Calls to it with `api_key` are this seat's, as those to `chat` are."""

    @property
    def api_key(self) -> str:
        """The episode's secret, a dot, and the seat with its model."""
        seat = base64.urlsafe_b64encode(json.dumps([self._seat, self._model]).encode()).decode()
        return f"{self._rollout.secret}.{seat}"

    def seat(self, name: str, model: str | None = None) -> Self:
        """Another agent of this episode. `model` names a frozen `[models.<name>]`, which is never trained."""
        if not isinstance(name, str) or not name:
            raise ValueError("a seat's name must be a string")
        if model is not None and not isinstance(model, str):
            raise ValueError("a seat's model must be the name of a [models.<name>] table, or None")
        return type(self)(self._rollout, self._ask, name, model, self._history)

    async def chat(
        self,
        messages: Sequence[Message],
        *,
        tools: Sequence[Any] | None = None,
        max_completion_tokens: int | None = None,
        stop: str | Sequence[str] | None = None,
        train: bool = True,
    ) -> Reply:
        """Sample the assistant's next message. With `train=False`, its tokens get no gradient."""
        async with self._counting_refusals():
            given = list(messages) if isinstance(messages, Iterable) else []
            earlier = self._history.continued_by(given)
            added = given[len(earlier.sent) :] if earlier else given
            if not given or not all(isinstance(message, Mapping) and "role" in message for message in added):
                raise TypeError('messages must be a list like [{"role": "user", "content": "..."}]')
            if max_completion_tokens is not None and max_completion_tokens < 1:
                raise ValueError("max_completion_tokens must be at least 1")
            stops = (stop,) if isinstance(stop, str) else tuple(stop or ())
            if not all(isinstance(text, str) and text for text in stops):
                raise ValueError("stop must be a string or a list of strings, none of them empty")
            cap = None if max_completion_tokens is None else int(max_completion_tokens)
            schemas = [tool_schema(tool) for tool in tools or ()]
            own = [dict(message) for message in added]
            if image_sources(own):
                own = await asyncio.to_thread(with_data_urls, own)
            sent = to_jsonable(own)
        number = self._history.next_number()
        continues = earlier.number if earlier else None
        call = ChatCall(
            sent, schemas, cap, stops, bool(train), self._seat, self._model, number=number, continues=continues
        )
        return self._history.record(number, earlier, given, sent, await self._ask(call))

    @asynccontextmanager
    async def _counting_refusals(self) -> AsyncIterator[None]:
        """Tell the launcher of a call that fails here. A loop that retries it then yields, and meets its budget."""
        try:
            yield
        except Exception as error:
            fault = to_jsonable(f"{type(error).__name__}: {error}")
            with suppress(UserError):
                await self._ask(ChatCall([], [], None, (), False, self._seat, None, worker_error=fault))
            raise
