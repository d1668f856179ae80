"""The embedded engine as a `Sampler`: requests come in on the event loop, and steps run on the device's thread."""

import asyncio
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, TypeVar

from ramet.errors import UserError
from ramet.model import packed_weights
from ramet.model.device import Device
from ramet.records import Completion, Load, Request
from ramet.sample.engine.core import Engine
from ramet.sample.engine.scheduler import Client, SequenceState

T = TypeVar("T")
Watcher = Callable[[Completion], None]
"""Is shown an unfinished completion after each step. It must copy what it wants to keep."""


class _Caller(NamedTuple):
    future: asyncio.Future[SequenceState]
    watcher: Watcher | None


class EmbeddedSampler:
    def __init__(self, engine: Engine, device: Device) -> None:
        self.engine, self._device = engine, device
        self._arrivals: list[tuple[Callable[[], SequenceState], _Caller]] = []
        self._callers: dict[SequenceState, _Caller] = {}
        self._stepping = asyncio.Lock()  # the engine is touched only between steps
        self._wake = asyncio.Event()
        self._paused = True
        self.held_back = 0
        """How many requests wait outside the engine, because their client has its share of jobs in it."""
        self._idle_total, self._idle_since = 0.0, time.monotonic()

    @property
    def idle_seconds(self) -> float:
        idle_now = not (self._paused or self.open_requests)
        return self._idle_total + idle_now * (time.monotonic() - self._idle_since)

    @property
    def open_requests(self) -> int:
        return len(self._callers) + len(self._arrivals)

    async def sample(self, request: Request) -> Completion:
        return (await self.run(request)).completion

    def new_client(self) -> Client:
        return Client(self.engine.scheduler.shares)

    async def run(
        self,
        request: Request,
        watcher: Watcher | None = None,
        client: Client | None = None,
        targets: Sequence[int] = (),
    ) -> SequenceState:
        """Returns the finished job. If this is cancelled, the job leaves the engine and frees its cache.

        A client's job may have `targets`, whose log-probabilities after the prompt's tokens become its `scores`.
        """
        if client is None:
            return await self._run(partial(self.engine.add, request), watcher)
        self.held_back += 1
        try:
            await client.places.acquire()
        finally:
            self.held_back -= 1
        try:
            return await self._run(partial(self.engine.add, request, client, targets), watcher)
        finally:
            client.places.release()

    async def _run(self, add_job: Callable[[], SequenceState], watcher: Watcher | None) -> SequenceState:
        self._settle_idle_time()
        future = asyncio.get_running_loop().create_future()
        self._arrivals.append((add_job, _Caller(future, watcher)))
        self._wake.set()
        try:
            return await future
        finally:
            self._wake.set()

    def release(self, episode_id: str) -> None:
        pass

    async def load(self) -> Load:
        scheduler = self.engine.scheduler
        return Load(1 - scheduler.cache.available / scheduler.cache.capacity, scheduler.preemptions)

    async def between_steps(self, work: Callable[[], T]) -> T:
        async with self._stepping:
            return await self._device.run(work)

    async def pause(self) -> None:
        """Give up the device and the weights, until the next `publish` or `resume`."""
        self._settle_idle_time()
        self._paused = True
        async with self._stepping:
            packed_weights.drop_trained(self.engine.model)

    async def resume(self) -> None:
        """Go on after a pause in which the weights did not change."""
        await self.between_steps(lambda: packed_weights.build_missing(self.engine.model))
        self._settle_idle_time()
        self._paused = False
        self._wake.set()

    async def publish(self, version: int) -> None:
        await self.between_steps(lambda: self.engine.publish(version))
        await self.resume()

    async def serve(self) -> None:
        """Step whenever there is work, until cancelled."""
        while True:
            await self._wake.wait()
            async with self._stepping:
                self._take_arrivals_and_departures()
                if self._paused or not self.engine.busy:
                    self._wake.clear()
                    continue
                finished = await self._device.run(self.engine.step)
            self._settle_idle_time()
            for job in finished:
                if not (future := self._callers.pop(job).future).done():
                    future.set_result(job)
            for job in self.engine.scheduler.running:
                if watcher := self._callers[job].watcher:
                    watcher(job.completion)

    def _take_arrivals_and_departures(self) -> None:
        self._settle_idle_time()
        for add_job, caller in self._arrivals:
            try:
                self._callers[add_job()] = caller
            except UserError as error:  # This request alone fails.
                if not caller.future.done():
                    caller.future.set_exception(error)
        self._arrivals.clear()
        for job in [job for job, caller in self._callers.items() if caller.future.cancelled()]:
            self.engine.scheduler.remove(job)
            del self._callers[job]

    def _settle_idle_time(self) -> None:
        self._idle_total, self._idle_since = self.idle_seconds, time.monotonic()
