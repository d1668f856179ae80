"""A frozen teacher for distillation, which runs on a vLLM or `ramet serve` server.

It is asked in token ids, through vLLM's `/inference/v1/generate`, so it must have the policy's vocabulary.
"""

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
_VOCABULARY_TEST_TEXT = "Is 1,234.5 more than x_y?\n\tZürich 東京 🙂 "


class RemoteTeacher:
    """Samples from a teacher and scores tokens with it. A call that still fails after its retries ends the run."""

    def __init__(self, name: str, config: EndpointConfig) -> None:
        self.name = name
        self._client = EngineClient(server_root(config.base_url or ""), config.credentials(), config.timeout)
        self._failure_prefix = f"The teacher {name} at {self._client.url} failed: "
        self._retrier = Retrier(config.max_retries, self._failure_prefix)
        self._scoring_permits = asyncio.Semaphore(MAX_SCORING_REQUESTS)
        self.seq_len: int | None = None
        """The server's longest context. It is known once `shares_vocabulary` has been called."""

    async def aclose(self) -> None:
        await self._client.aclose()

    async def shares_vocabulary(self, policy: Renderer) -> bool:
        """Return whether the teacher tokenizes as the policy does.

        A server does not list its vocabulary, so this compares one text and the policy's stop tokens.
        """
        text = _VOCABULARY_TEST_TEXT + policy.decode(sorted(policy.stop_ids))
        tokenized = await self._with_retries(lambda: self._client.tokenize(text, model=self.name))
        self.seq_len = tokenized.seq_len
        return tokenized.token_ids == policy.tokenizer.encode(text, add_special_tokens=False)

    async def sample(self, request: Request) -> Completion:
        """Sample one completion from the teacher."""
        completion = await self._with_retries(lambda: self._client.generate(request, ExtraOutputs(), model=self.name))
        # The server's weight versions are not the policy's, so they must not count towards staleness.
        completion.versions = []
        return completion

    def release(self, episode_id: str) -> None:
        """Do nothing, since the teacher keeps no state for an episode."""

    async def score(self, samples: Sequence[Sample]) -> list[NDArray[np.float32]]:
        """Return the teacher's log-probabilities of each sample's targets, at temperature 1."""
        return await gather_or_cancel(map(self._score_sample, samples))

    async def _score_sample(self, sample: Sample) -> NDArray[np.float32]:
        tokens = sample.token_ids.tolist()
        score = self._client.full_context_logprobs if len(tokens) == self.seq_len else self._client.prompt_logprobs
        async with self._scoring_permits:
            logprobs = await self._with_retries(lambda: score(tokens, sample.images, model=self.name))
        # The first token has no log-probability, so the list is shifted by one.
        return np.array(logprobs, np.float32)[sample.targets["index"] - 1]

    async def _with_retries(self, call: Callable[[], Awaitable[T]]) -> T:
        try:
            return await self._retrier.run(call)
        except EngineFailed as failure:
            raise RunError(f"{self._failure_prefix}{failure}.") from None
