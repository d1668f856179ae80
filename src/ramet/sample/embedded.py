"""The embedded engine as a `Sampler`: requests come in on the event loop, and steps run on the device's thread."""

import asyncio
import time

from ramet.model import packed
from ramet.model.device import Device
from ramet.records import Completion, Request
from ramet.sample.engine import Engine
from ramet.sample.scheduler import Job


class EmbeddedSampler:
    def __init__(self, engine: Engine, device: Device) -> None:
        self._engine, self._device = engine, device
        self._arrivals: list[tuple[Request, asyncio.Future[Completion]]] = []
        self._futures: dict[Job, asyncio.Future[Completion]] = {}
        self._stepping = asyncio.Lock()  # the engine is touched only between steps
        self._wake = asyncio.Event()
        self._paused = True
        self._idle_total, self._idle_since = 0.0, time.monotonic()

    @property
    def idle_seconds(self) -> float:
        idle_now = not (self._paused or self._futures or self._arrivals)
        return self._idle_total + idle_now * (time.monotonic() - self._idle_since)

    async def sample(self, request: Request) -> Completion:
        self._settle_idle_time()
        future = asyncio.get_running_loop().create_future()
        self._arrivals.append((request, future))
        self._wake.set()
        return await future

    async def pause(self) -> None:
        """Give up the device and the weights, until the next `publish` or `resume`."""
        self._settle_idle_time()
        self._paused = True
        async with self._stepping:
            packed.drop_trained_copies(self._engine.model)

    async def resume(self) -> None:
        """Go on after a pause in which the weights did not change."""
        async with self._stepping:
            await self._device.run(packed.pack, self._engine.model)
        self._settle_idle_time()
        self._paused = False
        self._wake.set()

    async def publish(self, version: int) -> None:
        async with self._stepping:
            await self._device.run(self._engine.publish, version)
        await self.resume()

    async def serve(self) -> None:
        """Step whenever there is work, until cancelled."""
        while True:
            await self._wake.wait()
            async with self._stepping:
                self._take_arrivals_and_departures()
                if self._paused or not self._engine.busy:
                    self._wake.clear()
                    continue
                finished = await self._device.run(self._engine.step)
            self._settle_idle_time()
            for job in finished:
                if not (future := self._futures.pop(job)).done():
                    future.set_result(job.completion)

    def _take_arrivals_and_departures(self) -> None:
        self._settle_idle_time()
        for request, future in self._arrivals:
            self._futures[self._engine.add(request)] = future
        self._arrivals.clear()
        for job in [job for job, future in self._futures.items() if future.cancelled()]:
            self._engine.scheduler.remove(job)
            del self._futures[job]

    def _settle_idle_time(self) -> None:
        self._idle_total, self._idle_since = self.idle_seconds, time.monotonic()
