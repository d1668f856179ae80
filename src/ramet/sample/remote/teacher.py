"""A frozen teacher on a server with vLLM's token route. It samples, and scores tokens."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from ramet.chat.renderer import Renderer
from ramet.errors import RunError
from ramet.records import Completion, Request, Sample
from ramet.sample.remote.client import EngineClient, EngineFailed
from ramet.sample.remote.token_format import ExtraOutputs
from ramet.system.concurrency import gather_or_cancel
from ramet.web.client import Retrier
from ramet.web.config import EndpointConfig, server_root

T = TypeVar("T")

MAX_SCORING_REQUESTS = 64
_PROBE = "Is 1,234.5 more than x_y?\n\tZürich 東京 🙂 "


class RemoteTeacher:
    def __init__(self, name: str, config: EndpointConfig) -> None:
        self.name = name
        self._client = EngineClient(server_root(config.base_url or ""), config.credentials(), config.timeout)
        self._failed = f"The teacher {name} at {self._client.url} failed: "
        self._retrier = Retrier(config.max_retries, self._failed)
        self._scoring = asyncio.Semaphore(MAX_SCORING_REQUESTS)
        self.seq_len: int | None = None
        """The server's longest context. `shares_vocabulary` learns it."""

    async def aclose(self) -> None:
        await self._client.aclose()

    async def shares_vocabulary(self, policy: Renderer) -> bool:
        """On one text and the stop tokens, since the server does not list its vocabulary."""
        text = _PROBE + policy.decode(sorted(policy.stop_ids))
        theirs = await self._retried(lambda: self._client.tokenize(text, model=self.name))
        self.seq_len = theirs.seq_len
        return theirs.token_ids == policy.tokenizer.encode(text, add_special_tokens=False)

    async def sample(self, request: Request) -> Completion:
        completion = await self._retried(lambda: self._client.generate(request, ExtraOutputs(), model=self.name))
        completion.versions = []  # they are not the policy's
        return completion

    def release(self, episode_id: str) -> None:
        pass

    async def score(self, samples: Sequence[Sample]) -> list[NDArray[np.float32]]:
        return await gather_or_cancel(map(self._score, samples))

    async def _score(self, sample: Sample) -> NDArray[np.float32]:
        tokens = sample.token_ids.tolist()
        score = self._client.full_context_logprobs if len(tokens) == self.seq_len else self._client.prompt_logprobs
        async with self._scoring:
            logprobs = await self._retried(lambda: score(tokens, sample.images, model=self.name))
        return np.array(logprobs, np.float32)[sample.targets["index"] - 1]

    async def _retried(self, call: Callable[[], Awaitable[T]]) -> T:
        try:
            return await self._retrier.run(call)
        except EngineFailed as failure:
            raise RunError(f"{self._failed}{failure}.") from None
