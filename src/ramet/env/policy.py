from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

from ramet.env.wire import Chat
from ramet.records import Message, Reply


class Policy:
    """The model, as one episode sees it."""

    def __init__(self, episode_id: str, seed: int, ask: Callable[[Chat], Awaitable[Any]]) -> None:
        self.episode_id = episode_id
        self.seed = seed
        """For the environment's own randomness. It is the same if the episode is run again."""
        self._ask = ask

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
        if not messages or not all(isinstance(message, Mapping) and "role" in message for message in messages):
            raise TypeError('messages must be a list like [{"role": "user", "content": "..."}]')
        if max_completion_tokens is not None and max_completion_tokens < 1:
            raise ValueError("max_completion_tokens must be at least 1")
        stops = (stop,) if isinstance(stop, str) else tuple(stop or ())
        if not all(isinstance(text, str) and text for text in stops):
            raise ValueError("stop must be a string or a list of strings, none of them empty")
        cap = None if max_completion_tokens is None else int(max_completion_tokens)
        return await self._ask(Chat([dict(message) for message in messages], list(tools or ()), cap, stops, train))
