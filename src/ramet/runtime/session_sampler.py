"""Keeps a session's engine in step with its trainer, so that a request is always answered from the current weights.

Publishing is what gives an engine a new version of the weights. An embedded engine repacks its copies of them, and
engines in other processes are sent them. That takes time, so it happens right after an update only while the sampler
is in use. Otherwise it waits for the next request, and a loop that never samples never pays for it.

An embedded engine shares its device with the trainer, so it is also paused while the trainer works.
"""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from ramet.records import Completion, Load, Metrics, Request
from ramet.runtime.background import Background
from ramet.sample.engine.embedded import EmbeddedSampler
from ramet.sample.remote.pool import EnginePool


class SessionSampler:
    """The `Sampler` of a session. It passes each request to the engine once the engine has the right weights."""

    def __init__(self, engine: EmbeddedSampler | EnginePool, background: Background, version: int | None) -> None:
        """`version` is that of the weights now, or None for a frozen model, whose replies record no version."""
        self._engine = engine
        self._background = background
        self._version = version
        self._trainer_lock = asyncio.Lock()
        """The trainer and publishing take turns to hold this."""
        self._is_ready = asyncio.Event()
        """While this is clear, requests wait, because the engine is paused or has not been given the weights."""
        self._publishing: asyncio.Task[None] | None = None
        self._open_requests = 0
        self._was_used = False
        """Whether there has been a request since the latest update."""

    @property
    def idle_seconds(self) -> float:
        return self._engine.idle_seconds

    async def sample(self, request: Request) -> Completion:
        self._was_used = True
        self._open_requests += 1
        try:
            async with self._background.unless_failed():
                if not self._is_ready.is_set() and not self._trainer_lock.locked():
                    self._start_publishing()
                await self._is_ready.wait()
                return await self._engine.sample(request)
        finally:
            self._open_requests -= 1

    def release(self, episode_id: str) -> None:
        self._engine.release(episode_id)

    async def load(self) -> Load:
        return await self._engine.load()

    async def catch_up(self) -> None:
        if not self._is_ready.is_set():
            await self._wait_for_publishing()

    async def reset_prefix_cache(self) -> None:
        await self._wait_for_publishing()  # Publishing starts an empty cache.

    @asynccontextmanager
    async def trainers_turn(self) -> AsyncIterator[None]:
        """Let the trainer use the weights. Requests to an embedded engine wait, and go on afterwards."""
        try:
            async with self._trainer_lock:
                if isinstance(self._engine, EmbeddedSampler):
                    self._is_ready.clear()
                    await self._engine.pause()
                yield
        finally:
            # If the caller goes straight on to `optim_step`, that gets the lock first, and the engine stays paused.
            if self._open_requests and not self._is_ready.is_set():
                self._start_publishing()

    def set_version(self, version: int) -> None:
        """Note that the weights have changed. Call this during the trainer's turn, and `publish_if_used` after it."""
        self._version = version
        if not self._is_in_use:
            self._is_ready.clear()

    async def publish_if_used(self) -> Metrics:
        """Bring the engine up to date if it is in use, and return how long that took.

        This never raises, because the update has happened, and the caller must get to record it.
        A failure is raised by the next request, and a cancellation takes effect at the caller's next wait.
        """
        if not self._is_in_use:
            return {}
        self._was_used = False
        started = time.monotonic()
        try:
            await asyncio.wait([self._start_publishing()])
        except asyncio.CancelledError:
            self._is_ready.clear()
            caller = asyncio.current_task()
            assert caller
            caller.uncancel()
            caller.cancel()
        return {"time/publish": time.monotonic() - started}

    @property
    def _is_in_use(self) -> bool:
        return self._was_used or self._open_requests > 0

    def _start_publishing(self) -> asyncio.Task[None]:
        # A task that is still waiting for the lock will read the latest version when it gets it.
        if self._publishing is None or self._publishing.done():
            self._publishing = self._background.spawn(self._publish())
        return self._publishing

    async def _wait_for_publishing(self) -> None:
        async with self._background.unless_failed():
            await asyncio.shield(self._start_publishing())

    async def _publish(self) -> None:
        async with self._trainer_lock:
            if self._version is not None:
                await self._engine.publish(self._version)
            elif isinstance(self._engine, EmbeddedSampler):
                await self._engine.resume()
            self._is_ready.set()
